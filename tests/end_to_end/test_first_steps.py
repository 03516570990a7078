"""What a new user does first, on SSH hosts and on this machine."""

import json
import os
import pty
import re
import select
import subprocess
from importlib.resources import files

import jsonschema
import pytest
import yaml

from tests.clusters import V100, Cluster, processes_of_ours


def ray_schema():
    from importlib.util import find_spec

    folder = os.path.dirname(find_spec("ray").origin)
    with open(f"{folder}/autoscaler/ray-schema.json") as file:
        return json.load(file)


@pytest.mark.empty_hosts
def test_launch_exec_and_status(bed, laptop, thomas):
    with bed.add_host("shelby", gpus=[V100]) as shelby:
        added = laptop.sky("hosts", "add", "shelby")
        assert "V100:1" in added.stdout
        assert "Added to the new pool shelby" in added.stderr
        assert "instead:  sky hosts remove shelby && sky hosts add " in added.stderr
        assert laptop.sky("launch", "-c", "thomas", "--gpus", "1080:1", "--", "echo hi").stdout == "hi\n"
        assert laptop.sky("launch", "-c", "shelby", "--gpus", "V100:1", "--", "echo hi").stdout == "hi\n"
        assert thomas.exec("--gpus", "2080:1", "--", "echo $CUDA_VISIBLE_DEVICES $SKY_NUM_GPUS").stdout == "1 1\n"

        table = [re.split(r"  +", line) for line in laptop.sky("status", "shelby", "thomas").stdout.splitlines()]
        assert table == [
            ["Local clusters:"],
            ["NAME", "USER", "HEAD_IP", "RESOURCES", "STATUS", "COMMAND"],
            ["shelby", "ubuntu", shelby.ip, "[{'V100': 1}]", "UP", "sky launch -c shelby --gpus..."],
            ["thomas", "ubuntu", thomas.head.ip, "[{'1080': 1, '2080': 1}]", "UP", "sky exec thomas --gpus 2080..."],
        ]
        assert laptop.sky_json("status", "shelby")[0]["hosts"] == ["shelby"]
        assert "in use" in laptop.sky("hosts", "remove", "shelby", check=False).stderr
        laptop.sky("down", "-y", "shel*")
        laptop.sky("hosts", "remove", "shelby")
        assert processes_of_ours(shelby) == []


def test_status_is_drawn_with_colour_only_on_a_terminal(laptop, thomas):
    ours, theirs = pty.openpty()
    laptop.sky_popen("status", stdout=theirs, stderr=subprocess.DEVNULL, env={"TERM": "xterm"}).wait()
    drawn = ""
    while select.select([ours], [], [], 0.5)[0]:  # A terminal may pass its output on in several parts.
        drawn += os.read(ours, 1 << 16).decode()
    assert "\x1b[32mUP" in drawn
    assert "\x1b" not in laptop.sky("status").stdout


@pytest.mark.empty_hosts
def test_dryrun_prints_a_valid_ray_yaml_and_changes_nothing(bed):
    with (
        bed.add_host("dry1", gpus=[V100, V100]) as first,
        bed.add_host("dry2", gpus=["NVIDIA A40"]),
        bed.add_client("dry-client") as client,
    ):
        client.write_config({"ssh": {"007": {"hosts": ["dry1", "dry2"]}}})
        before = first.run("find ~ /tmp").stdout
        printed = client.sky("launch", "-c", "007", "--gpus", "a40", "--dryrun", "--", "true").stdout
        config = yaml.safe_load(printed.partition("\n---\n")[2])
        jsonschema.validate(config, ray_schema())
        assert (config["cluster_name"], config["provider"]["head_ip"]) == ("007", first.ip)
        (head,), (worker,) = config["head_start_ray_commands"], config["worker_start_ray_commands"]
        assert "SKY_NUM_GPUS=2;" in head and "--num-gpus=$SKY_NUM_GPUS" in head and '"V100": 2' in head
        assert '"A40": 1' in worker and "V100" not in worker

        refused = client.sky("launch", "--gpus", "H100", "--dryrun", "--", "true", check=False)
        assert refused.returncode == 1 and "2x V100" in refused.stderr and refused.stdout == ""
        assert first.run("find ~ /tmp").stdout == before
        assert client.sky_json("status") == []
        assert client.run("ls ~/.local/share/sky").stdout.split() == ["config.yaml"]


@pytest.fixture(scope="module")
def workstation(bed):
    with bed.add_client("workstation") as client:
        yield client


def test_this_machine_works_with_no_gpu_and_no_configuration(workstation):
    assert workstation.sky("launch", "-c", "here", "--", "echo $MINE", env={"MINE": "first"}).stdout == "first\n"
    cluster = Cluster(workstation, "here", [workstation])
    assert cluster.exec("--", "echo $MINE", env={"MINE": "second"}).stdout == "second\n"
    assert cluster.status()["infra"] == "local" and cluster.status()["resources"] == [{}]
    assert "no GPUs" in workstation.sky("launch", "--gpus", "1", "--", "true", check=False).stderr
    workstation.sky("down", "-y", "here")
    assert processes_of_ours(workstation) == []
    assert workstation.run("ls -A ~/.sky ~/.ray", check=False).stdout == ""


def test_the_python_api_and_its_example(workstation):
    workstation.write_config({"local": {"accelerators": {"1080": 1, "2080": 1}}})
    example = (files("tests").parent / "examples" / "python_api.py").read_text()
    assert workstation.python(example).stdout.splitlines() == [
        "seed 1 on GPU 1",
        "seed 2 on GPU 1",
        "[('SUCCEEDED', 0), ('SUCCEEDED', 0)]",
    ]
    assert workstation.sky_json("status") == []


def test_a_warm_exec_loads_nothing_heavy(laptop, thomas):
    thomas.exec("--", "true")  # The first exec after config.yaml has changed parses that file.
    imports = thomas.exec("--gpus", "1080:1", "--", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "click" in loaded
    assert not loaded & {"ray", "sqlalchemy", "paramiko", "rich", "yaml", "jinja2", "boto3", "google"}
