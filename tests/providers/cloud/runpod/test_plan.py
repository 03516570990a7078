"""Which pods a task gets, and what is refused before anything is rented."""

import re
import subprocess
import sys

import pytest

from sky.model.errors import InvalidInputError, ResourcesUnavailableError
from sky.operations.inventory import check, list_gpus, update_catalog
from sky.providers.runpod.config import country_of
from tests.providers.cloud.runpod.support import CREATE


def picks(offers):
    return [(offer.infra, offer.machine.instance_type, offer.hourly_price) for offer in offers]


def test_the_data_center_with_most_stock_is_first_and_runpods_own_choice_is_last(user):
    assert picks(user.offers(accelerators="RTX4090:3")) == [
        (infra, "3x_RTX4090_SECURE", 2.1) for infra in ("runpod/RO/EU-RO-1", "runpod/US/US-KS-2", "runpod/anywhere")
    ]


def test_the_number_of_pods_is_set_apart_from_the_number_of_gpus_in_their_type(user):
    assert user.offers(accelerators="RTX4090:3")[0].label == "runpod/RO/EU-RO-1 (1 node of 3x_RTX4090_SECURE)"


@pytest.mark.parametrize(
    ("resources", "instance_type"),
    [
        ({"accelerators": "A100-80GB"}, "1x_A100-80GB_SECURE"),
        ({"accelerators": "A100-80GB-SXM"}, "1x_A100-80GB-SXM_SECURE"),
        ({"accelerators": "H100:8"}, "8x_H100_SECURE"),
        ({"accelerators": "H100-SXM"}, "1x_H100-SXM_SECURE"),
        ({"accelerators": "RTXPRO4500"}, "1x_RTXPRO4500_SECURE"),
        ({"accelerators": "RTX6000-Ada"}, "1x_RTX6000-Ada_SECURE"),
        ({"accelerators": "A40:0.5", "cpus": "16+", "memory": 64}, "1x_A40_SECURE"),
        ({"accelerators": "MI300X"}, "1x_MI300X_SECURE"),
        ({"accelerators": None, "cpus": "3+"}, "cpu3g-4-16"),
        ({"accelerators": None, "instance_type": "2x_RTX4090_COMMUNITY"}, "2x_RTX4090_COMMUNITY"),
    ],
)
def test_each_kind_of_pod_is_found_and_can_be_rented(user, runpod, resources, instance_type):
    cluster = user.launch(**resources)
    assert cluster.offer.machine.instance_type == instance_type
    assert [pod["cost"] for pod in runpod.pods()] == [cluster.offer.hourly_price] and not user.heard_of("bills")


@pytest.mark.parametrize("infra", ["runpod/RO", "runpod/RO/EU-RO-1", "runpod/EU-RO-1", "runpod/*/EU-RO-1"])
def test_a_place_is_a_country_or_a_data_center(user, infra):
    cluster = user.launch(infra=infra)
    assert [offer.infra for offer in user.offers(infra=infra)] == [cluster.offer.infra] == ["runpod/RO/EU-RO-1"]
    assert cluster.alternatives_here(user.task(infra=infra))
    with pytest.raises(InvalidInputError, match="is on runpod/RO/EU-RO-1"):
        cluster.alternatives_here(user.task(infra="runpod/US-KS-2"))


def test_a_data_center_is_in_the_country_that_its_name_gives():
    names = ["US-CA-2", "CA-MTL-3", "EU-CZ-1", "EUR-IS-2", "OC-AU-1", "AP-JP-1", "SEA-SG-1"]
    assert list(map(country_of, names)) == ["US", "CA", "CZ", "IS", "AU", "JP", "SG"]


def test_community_pods_are_chosen_only_once_they_are_allowed(user, runpod):
    with pytest.raises(ResourcesUnavailableError, match="community: true"):
        user.offers(accelerators="RTX3070")
    user.configure(runpod={"community": True})
    assert picks([user.launch().offer]) == [("runpod/anywhere", "1x_RTX4090_COMMUNITY", 0.3)]
    assert [(body["cloud"], body["dataCenterIds"]) for body in runpod.bodies(CREATE)] == [("COMMUNITY", [])]


def test_the_regions_of_config_yaml_also_rule_out_runpods_own_choice(user):
    user.configure(runpod={"regions": ["US"]})
    assert [offer.infra for offer in user.offers()] == ["runpod/US/US-KS-2"]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"regions": ["US-KS-2"]}, "lists countries"),
        ({"min_cuda_version": "twelve"}, "MAJOR.MINOR"),
        ({"ssh_user": "me"}, "ssh_user"),
    ],
)
def test_a_mistake_in_config_yaml_is_named(user, section, message):
    user.configure(runpod=section)
    with pytest.raises(ResourcesUnavailableError, match=message):
        user.offers()


def test_spot_is_served_on_demand_only_if_the_task_names_runpod(user):
    [offer, *_] = user.offers(use_spot=True)
    assert offer.hourly_price == 0.7 and user.heard_of("sells no spot")
    user.configure(runpod={})
    with pytest.raises(ResourcesUnavailableError, match="--no-use-spot"):
        user.offers(infra=None, use_spot=True)


@pytest.mark.parametrize(
    ("more", "resources", "message"),
    [
        ({}, {"image_id": "ami-123"}, "must be docker:IMAGE"),
        ({}, {"ports": "1000-2000"}, "at most 100 ports"),
        ({}, {"cpus": "200+"}, "for more GPUs"),
        ({}, {"accelerators": "H100-NVL"}, "no H100-NVL"),
        ({}, {"accelerators": "RTX4090:9"}, "at most 8x"),
        ({}, {"infra": "runpod/JP"}, "not in JP"),
        ({}, {"accelerators": None, "autostop": 5}, "stopped a pod without GPUs. Add --down"),
        ({"volumes": {"/data": "v"}}, {"autostop": 5}, "a pod with a network volume"),
        ({"file_mounts": {"/data": {"source": "s3://bucket"}}}, {}, "mode: COPY"),
        ({"volumes": {"/a": "one", "/b": "two"}}, {}, "one network volume, not one and two"),
        ({"volumes": {"data": "one"}}, {}, "Begin the path"),
        ({"num_nodes": 2}, {"accelerators": "MI300X"}, "only pods with NVIDIA GPUs"),
        ({"num_nodes": 9}, {"network_tier": "best"}, "at most 8 nodes"),
        ({"num_nodes": 2}, {"network_tier": "best", "autostop": {"down": True}}, "neither stop nor end"),
        ({"num_nodes": 2}, {"infra": "runpod/US-TX-3", "accelerators": "L40S"}, "lacks global networking"),
        ({"volumes": {"/data": "typo"}}, {}, "no network volume typo. It has datasets, twin, twin."),
        ({"volumes": {"/data": "twin"}}, {}, "Name one by its id"),
        ({"volumes": {"/data": "datasets"}}, {"accelerators": "H100"}, "datasets is in EU-RO-1"),
        ({"volumes": {"/data": {"name": "new", "size": 5000}}}, {}, "at most 4096 GB"),
    ],
)
def test_what_runpod_cannot_do_is_refused_before_anything_is_created(user, runpod, more, resources, message):
    for name in ("datasets", "twin", "twin"):
        runpod.add_volume(name, "EU-RO-1")
    with pytest.raises(ResourcesUnavailableError, match=re.escape(message)):
        user.launch(more, **resources)
    assert {call.split()[0] for call, _, _ in runpod.calls} == {"GET"}


def test_keys_without_effect_are_named(user):
    user.launch(disk_tier="best", labels={"team": "a"})
    assert user.heard_of("no effect on RunPod: disk_tier, labels")


def test_gpus_are_listed_with_the_price_of_each_tier(user):
    listed = [(one.machine, one.infra, one.hourly_price) for one in list_gpus("4090", "runpod", user) if one.count == 1]
    assert listed == [("1x_RTX4090_COMMUNITY", "runpod/anywhere", 0.3), ("1x_RTX4090_SECURE", "runpod/RO", 0.7)]


def test_an_imported_price_list_can_be_launched_from(user, runpod):
    (path := user.home / "runpod.csv").write_text(
        "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Region,Price,AvailabilityZone\n"
        "1x_RTX4090_SECURE,RTX4090,1,16,62,RO,0.7,EU-RO-1\n"
    )
    update_catalog(None, str(path), user)
    assert user.launch().offer.infra == "runpod/RO/EU-RO-1"


@pytest.mark.parametrize(
    ("variable", "file", "level", "text"),
    [
        (None, None, "error", "There is no API key"),
        ("wrong", None, "error", "Correct RUNPOD_API_KEY"),
        ("two\nlines", None, "error", "a character that no key has"),
        (None, "apikey = ", "error", "Cannot read ~/.runpod/config.toml"),
        (None, 'apikey = "KEY"', "ok", ""),
        (None, '[default]\napi_key = "KEY"', "ok", ""),
        ("KEY\n", 'apikey = "old"', "ok", ""),
    ],
)
def test_check_finds_the_key_or_says_what_is_wrong(user, runpod, monkeypatch, variable, file, level, text):
    monkeypatch.setenv("RUNPOD_API_KEY", (variable or "").replace("KEY", runpod.key))
    (user.home / ".netrc").write_text("default login someone password other\n")
    if file:
        (user.home / ".runpod").mkdir()
        (user.home / ".runpod/config.toml").write_text(file.replace("KEY", runpod.key))
    [line] = check("runpod", user)
    assert line.level == level and text in line.text and runpod.key not in line.text


def test_a_dry_run_from_the_cached_catalog_loads_no_http_client(user, runpod):
    user.offers()
    calls = len(runpod.calls)
    command = [sys.executable, "-X", "importtime", "-m", "sky", "launch", "--dryrun", "--infra=runpod", "--gpus=A40"]
    done = subprocess.run([*command, "--", "true"], capture_output=True, text=True, check=True)
    assert "1x_A40_SECURE" in done.stdout and "--num-gpus=$SKY_NUM_GPUS" in done.stdout
    assert len(runpod.calls) == calls and " requests\n" not in done.stderr
