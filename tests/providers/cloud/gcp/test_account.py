"""Machines, prices and `check`."""

import pytest

from sky.model.errors import ResourcesUnavailableError
from sky.model.resources import Accelerator, Infra, Resources
from sky.planning.catalog import fetch_catalog
from sky.planning.machine_fit import best_machines
from tests.bed.bed import CHECKOUT
from tests.providers.cloud.gcp.support import GCP, L4, QUIET, T4, Warnings, configure, create, created, stored


def check():
    return {each.subject: each for each in GCP.check(Infra(provider="gcp"), QUIET)}


def test_machines_are_priced_from_their_parts(gcp):
    found = {(m.instance_type, m.gpu, m.gpu_count, m.region): m for m in GCP.fetch_machines(None, QUIET).machines}
    attached = found["n1-standard-4", "T4", 2, "us-central1"]
    price = 4 * 0.02 + 15 * 0.005 + 2 * 0.35
    assert (attached.price, attached.spot_price) == pytest.approx((price, price / 4))
    assert attached.zones == ("us-central1-a", "us-central1-b")
    assert found["n1-standard-4", "T4", 2, "europe-west4"].price == pytest.approx(price * 1.5)
    with_local_disk = found["a2-ultragpu-1g", "A100-80GB", 1, "us-central1"]
    assert with_local_disk.price == pytest.approx(12 * 0.02 + 170 * 0.005 + 4 + 375 * 0.0001)
    arm = found["t2a-standard-4", None, 0, "us-central1"]
    assert (arm.arch, arm.price) == ("aarch64", None)
    assert sorted(count for name, gpu, count, _ in found if (name, gpu) == ("n1-standard-16", "V100")) == [2, 4, 8]
    assert not [name for name, *_ in found if name in ("n1-retired-2", "ct5lp-hightpu-1t")]


def test_prices_are_unknown_without_permission(gcp):
    gcp.denied.add("billing")
    machines = GCP.fetch_machines(("europe-west4",), warnings := Warnings()).machines
    assert {(machine.region, machine.price) for machine in machines} == {("europe-west4", None)}
    assert "prices are unknown" in warnings.texts[0]
    assert {name: each.level for name, each in check().items()} == {"access": "ok", "prices": "warning"}


def test_zones_have_both_the_machine_and_the_gpu(gcp):
    for machine in (T4, L4):
        offer = stored(machine, name=machine.gpu, zone=None).offer
        assert GCP.zones(offer) == ["us-central1-a", "us-central1-b"]


def test_check_names_what_is_missing(gcp, monkeypatch):
    assert [each.level for each in check().values()] == ["ok"] and GCP.account() == gcp.project
    gcp.denied.add("compute.firewalls.delete")
    assert check()["permissions"].level == "error" and "compute.firewalls.delete" in check()["permissions"].text
    configure(project="another")
    assert GCP.account() == "another" and "projects/another" in check()["access"].text
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", "/nowhere.json")
    assert check()["access"].level == "error" and "gcloud auth" in check()["access"].text


def test_the_permissions_in_use_are_those_that_are_checked_and_documented(gcp):
    from sky.providers.gcp.check import needed_permissions
    from sky.providers.gcp.config import read_config

    configure(service_account=gcp.service_account)
    gcp.lose_reply("compute.firewalls.create", 3)
    with pytest.raises(Exception, match="did not answer"):
        create(unsure := stored(name="unsure"))
    GCP.release(unsure, QUIET)
    GCP.fetch_machines(None, QUIET)
    GCP.stop(cluster := created(), QUIET)
    create(cluster)
    GCP.release(cluster, QUIET)
    GCP.inspect(cluster)
    needed = needed_permissions(read_config())
    assert sorted(name for name in gcp.used_permissions if "." in name) == needed
    manual = (CHECKOUT / "docs/reference/gcp.md").read_text()
    assert [name for name in needed if name not in manual] == []


def test_a_machine_is_planned_only_as_it_is_sold_and_at_its_price(gcp):
    catalog = fetch_catalog(GCP, QUIET)

    def best(name, count, spot=False):
        resources = Resources(accelerator=Accelerator(type=name, count=count), use_spot=spot)
        machine = best_machines(GCP, catalog, resources)[0]
        return machine.instance_type, pytest.approx(machine.spot_price if spot else machine.price)

    assert best("RTXPRO6000", 1) == ("g4-standard-48", 48 * 0.02 + 180 * 0.005 + 2)
    assert best("H100-MEGA", 8) == ("a3-megagpu-8g", 208 * 0.02 + 1872 * 0.005 + 88)
    assert best("H100", 8) == ("a3-highgpu-8g", 208 * 0.02 + 1872 * 0.005 + 80)
    assert best("H100", 1, spot=True) == ("a3-highgpu-1g", (26 * 0.02 + 234 * 0.005 + 10) / 4)
    assert best("H200", 8, spot=True) == ("a3-ultragpu-8g", (224 * 0.02 + 2952 * 0.005 + 96) / 4)
    assert best("B200", 8, spot=True) == ("a4-highgpu-8g", 8 * 16 / 4)
    for gpus in (("H100", 1), ("H200", 8), ("B200", 8)):
        with pytest.raises(ResourcesUnavailableError, match=r"not sold on demand\. Pass --use-spot"):
            best(*gpus)
    with pytest.raises(ResourcesUnavailableError, match="ask for H100-MEGA:8"):
        best("H100-MEGA", 1, spot=True)


def test_a_zone_that_does_not_answer_spoils_only_its_own_region(gcp):
    gcp.unreachable_zones.append("europe-west4-a")
    machines, incomplete = GCP.fetch_machines(None, warnings := Warnings())
    assert ({machine.region for machine in machines}, incomplete) == ({"us-central1"}, ("europe-west4",))
    assert GCP.discover(warnings) == [] and ["europe-west4" in text for text in warnings.texts] == [True, True]
