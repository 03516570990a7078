import json
import time

import pytest

from sky.cli.plans import print_choices
from sky.model.cluster import Cluster, Rental
from sky.model.errors import SkyError
from sky.model.states import ClusterStatus
from sky.operations.clusters.cost import cost_report
from sky.operations.inventory import check, list_gpus
from sky.providers.base import Diagnosis
from sky.state.clusters import add_cluster
from sky.state.config import is_enabled


def test_a_plan_from_an_imported_file_loads_no_sdk(home):
    home.configure(aws={})
    text = "InstanceType,vCPUs,MemoryGiB,GpuName,GpuCount,Region,Price\ng4dn.xlarge,4,16,T4,1,us-east-1,0.5\n"
    assert home.sky("catalog", "update", home.write("aws.csv", text)).returncode == 0
    done = home.sky("launch", "--gpus", "T4:1", "--infra", "aws", "--dryrun", flags=["-v"])
    assert "g4dn.xlarge" in done.stdout and "0.500" in done.stdout and "aws from aws.csv" in done.stdout
    loaded = {line.split("'")[1] for line in done.stderr.splitlines() if line.startswith("import '")}
    assert "jinja2" in loaded and not loaded & {"boto3", "botocore", "google", "sqlalchemy", "paramiko"}
    anywhere = home.sky("launch", "-t", "g4dn.xlarge", "--dryrun", flags=["-v"])
    assert "g4dn.xlarge" in anywhere.stdout and "import 'sky.providers.pool.probing'" in anywhere.stderr
    assert "import 'sky.remote.runtime.install'" not in anywhere.stderr
    assert "import 'sky.providers.kubernetes" not in anywhere.stderr


def test_the_choices_show_each_clouds_best_and_what_failover_may_cost(stocked, capsys):
    print_choices(stocked.choose("{accelerators: T4}", num_nodes=2), to_stderr=True)
    printed = capsys.readouterr()
    _, first, second, ages, rest = printed.err.splitlines()
    assert printed.out == ""
    assert " ".join(first.split()).endswith("g4dn.xlarge 2 2 nodes with 1x T4 4 16 GiB 1.00 yes")
    assert second.startswith("gcp/") and second.endswith("1.10")
    assert "aws from its API" in ages and "3 more" in rest and "$1.20" in rest


def test_gpus_are_listed_in_their_cheapest_region_unless_all_are_asked_for(stocked):
    def listed(gpu, infra=None, **options):
        return [(g.infra, g.count, g.hourly_price) for g in list_gpus(gpu, infra, stocked.reporter, **options)]

    assert listed("a100") == [("gcp/us-central1", 1, 3.7), ("aws/us-east-1", 8, 22)]
    assert listed("A100:2") == [("aws/us-east-1", 8, 22)]
    assert listed("T4", "aws") == [("aws/us-east-1", 1, 0.5), ("aws/us-east-1", 4, 4)]
    assert ("aws/eu-west-1", 1, 0.6) in listed("T4", "aws", all_regions=True)
    assert listed(None, "aws/eu-west-1") == listed(None, region="eu-west-1") == [("aws/eu-west-1", 1, 0.6)]
    row = stocked.sky("gpus", "list", "T4", "--cloud", "aws", "-v").stdout.splitlines()[1]
    assert " ".join(row.split()) == "T4 1 16 GiB aws/us-east-1 g4dn.xlarge 0.500 0.100 4 16 GiB us-east-1a us-east-1b"


def test_check_enables_clouds_that_work_and_fails_only_for_those_that_are_wanted(home):
    def levels(infra=None):
        return {line.infra: line.level for line in check(infra, home.reporter)}

    home.configure()
    home.stand_in("aws", "check", [Diagnosis("aws", "account", "ok", "fine")])
    home.stand_in("gcp", "check", SkyError("No credentials."))
    home.stand_in("runpod", "check", SkyError("No key."))
    assert levels() == {"aws": "ok", "gcp": "off", "runpod": "off"}
    assert (is_enabled("aws"), is_enabled("gcp")) == (True, False)
    assert levels("gcp") == {"gcp": "error"}
    home.stand_in("aws", "check", [Diagnosis("aws", "credentials", "error", "expired")])
    assert levels()["aws"] == "error" and not is_enabled("aws")


def test_costs_add_up_the_rentals_of_live_and_ended_clusters(stocked):
    offer, now, hour = stocked.choose("{accelerators: T4}")[0], time.time(), 3600

    def add(name, began, *rentals, ended_at=None):
        status = ClusterStatus.ENDED if ended_at else ClusterStatus.UP
        rented = tuple(Rental(offer.infra, *rental) for rental in rentals)
        fields = {"launched_at": began, "ended_at": ended_at, "rentals": rented}
        add_cluster(Cluster(id=name, name=name, status=status, offer=offer, **fields))

    add("old", 1, (2, hour), ended_at=4 * hour)
    add("restarted", 2, (1, now - 9 * hour, now - 7 * hour), (3, now - hour))
    add("unpriced", 3, (None, now - hour))
    add("own", 4)
    costs = {one.name: one.cost for one in cost_report()}
    assert costs == {"unpriced": None, "restarted": pytest.approx(5, abs=0.1), "old": 6}
    table = stocked.sky("cost-report")
    assert "1 of unknown cost" in table.stdout and "without disks and traffic" in table.stdout
    assert "old" not in table.stdout and "-a shows them" in table.stderr
    assert len(json.loads(stocked.sky("cost-report", "-a", "-o", "json").stdout)) == 3
