"""What is sent to RunPod for a cluster, and how its pods are observed, stopped, started, found and released."""

import base64
import json
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import structs

from sky.model.errors import ClusterNotUpError, ResourcesUnavailableError, SkyError
from sky.model.states import ClusterStatus
from sky.model.task import Task, Volume
from sky.operations.clusters.cost import cost_report
from sky.operations.clusters.plan import new_cluster, ray_config_of
from sky.operations.clusters.recover import adopt, find_unrecorded
from sky.operations.clusters.status import mapped_endpoints
from sky.operations.jobs.notices import unmet_keys
from sky.providers.cloud.hosts import node_config_of
from sky.providers.runpod import config, container
from sky.remote.images.registry import Repository
from sky.state.clusters import remove_cluster
from sky.state.lookup import get_cluster
from sky.task.options import Launching
from tests.providers.cloud.runpod import description
from tests.providers.cloud.runpod.containers import command_of
from tests.providers.cloud.runpod.support import ACT, CREATE

LOGIN = {"SKYPILOT_DOCKER_USERNAME": "me", "SKYPILOT_DOCKER_PASSWORD": "hunter2", "SKYPILOT_DOCKER_SERVER": "reg.test"}


def test_the_request_has_the_tasks_image_disk_and_ports_and_no_secret(user, runpod):
    runpod.fleet.private_images["reg.test/team/app:1"] = ("me", "hunter2")
    cluster = user.launch({"secrets": LOGIN}, image_id="docker:team/app:1", disk_size=60, ports=["22", "80-81"])
    [body] = runpod.bodies(CREATE)
    assert (body["image"], body["disk"], body["mounts"]["persistent"]["size"]) == ("reg.test/team/app:1", 60, 60)
    assert body["ports"] == ["22/tcp", "80/tcp", "81/tcp"] and body["gpu"] == {
        "id": "NVIDIA GeForce RTX 4090",
        "count": 1,
    }
    sent = json.dumps(body) + base64.b64decode(body["env"]["SKY_BOOT_SCRIPT"]).decode()
    for text in (sent, repr(get_cluster("c")), ray_config_of(cluster).text):
        assert "hunter2" not in text and runpod.key not in text
    user.down()
    assert runpod.leftovers() == []


def test_only_the_default_image_asks_for_a_cuda_version_unless_config_yaml_does(user, runpod):
    user.launch(name="default")
    user.launch(name="own", image_id="docker:ubuntu")
    user.configure(runpod={"min_cuda_version": "12.10"})
    user.launch(name="configured", image_id="docker:ubuntu")
    user.launch(name="amd", accelerators="MI300X")
    assert [body["gpu"].get("minCudaVersion") for body in runpod.bodies(CREATE)] == ["12.8", None, "12.10", None]


def test_mapped_ports_are_read_from_the_pod(user, runpod):
    user.launch(ports="80-81")
    mapped = {one["private"]: f"{one['ip']}:{one['public']}" for one in runpod.pods()[0]["runtime"]["ports"]}
    assert mapped_endpoints("c", None) == {80: mapped[80], 81: mapped[81]}
    with pytest.raises(ClusterNotUpError, match="sky port-forward c 90"):
        mapped_endpoints("c", [90])


def test_the_billed_price_replaces_the_catalogs_in_budgets_and_reports(user, runpod):
    runpod.fleet.markup = 2
    cluster = user.launch({"num_nodes": 2}, budget=2.8)
    assert round(cluster.affordable_seconds) == 3600 and [one.hourly_price for one in cost_report()] == [2.8]
    assert user.heard_of("at $2.80 an hour, not $1.40 an hour")


def test_a_pod_that_costs_more_than_max_hourly_cost_is_released(user, runpod):
    runpod.fleet.markup = 2
    with pytest.raises(ResourcesUnavailableError, match="above max_hourly_cost"):
        user.launch(max_hourly_cost=1)
    assert runpod.leftovers() == [] and len(runpod.fleet.created) == len(cost_report()) == 1


def test_a_network_volume_pins_the_data_center_and_outlives_the_cluster(user, runpod):
    volume = runpod.add_volume("datasets", "US-KS-2")
    assert user.launch({"volumes": {"~/data": "datasets"}}).offer.infra == "runpod/US/US-KS-2"
    assert runpod.bodies(CREATE)[0]["mounts"] == {"network": [{"volumeId": volume, "path": "/root/data"}]}
    user.down()
    assert list(runpod.fleet.volumes) == [volume]


def test_a_later_task_is_told_that_it_cannot_add_a_volume(user, runpod):
    runpod.add_volume("datasets", "US-KS-2")
    same, other = ({"volumes": {path: "datasets"}} for path in ("~/data", "/other"))
    with_volume, without = user.launch(same), user.launch(name="plain")
    for cluster, more, unmet in [
        (with_volume, same, []),
        (with_volume, other, ["volumes"]),
        (without, same, ["volumes"]),
    ]:
        task = user.task(more)
        assert list(unmet_keys(task.resources[0], task, cluster)) == unmet


def test_a_new_volume_ends_up_only_where_the_pod_is(user, runpod):
    runpod.fleet.stock["EU-RO-1"] = 1
    user.launch({"num_nodes": 2, "volumes": {"/data": {"name": "new", "size": 20}}})
    user.down()
    assert [(one["name"], one["size"], one["dataCenter"]) for one in runpod.fleet.volumes.values()] == [
        ("new", 20, "US-KS-2")
    ]


def test_stop_and_start_keep_the_pods(user, runpod):
    user.launch({"num_nodes": 2})
    assert user.stop().status == user.observe().status == ClusterStatus.STOPPED
    assert user.heard_of("keeps only the home and /workspace")
    assert user.start().status == user.observe().status == ClusterStatus.UP
    assert len(runpod.fleet.created) == len(get_cluster("c").rentals) == 2


@pytest.mark.parametrize(
    ("statuses", "status", "reason"),
    [
        (["RUNNING", "EXITED"], ClusterStatus.INIT, "1 exited"),
        (["RUNNING", "ERROR"], ClusterStatus.INIT, "1 error"),
        (["RUNNING", None], ClusterStatus.INIT, "1 of its 2 pods ended"),
        ([None, None], ClusterStatus.ENDED, "no longer has"),
    ],
)
def test_the_pods_give_the_status(user, runpod, statuses, status, reason):
    user.launch({"num_nodes": 2})
    for pod, theirs in zip(runpod.pods(), statuses, strict=True):
        pod.update(status=theirs) if theirs else runpod.fleet.delete_pod(pod["id"])
    observed = user.observe()
    assert observed.status == status and reason in observed.reason


def test_a_start_that_finds_the_gpus_taken_leaves_the_cluster_stopped_and_unbilled(user, runpod):
    user.launch()
    user.stop()
    runpod.fleet.gpus_are_taken = "refused"
    with pytest.raises(SkyError, match=r"not enough free GPUs.*files are kept"):
        user.start()
    cluster = get_cluster("c")
    assert cluster.status == ClusterStatus.STOPPED and all(rental.ended_at for rental in cluster.rentals)
    assert {"action": "terminate"} not in runpod.bodies(ACT) and len(runpod.pods()) == 1


@pytest.mark.parametrize("network_tier", ["standard", "best"])
def test_a_lost_record_is_rebuilt_well_enough_to_start_and_release(user, runpod, network_tier):
    more = {"num_nodes": 3} | ({"envs": LOGIN} if network_tier == "standard" else {})
    launched = user.launch(more, network_tier=network_tier, image_id="docker:app", ports=80, cpus="2+")
    runpod.pods()[0]["name"] = "renamed in the console"
    others = runpod.fleet.create_pod(runpod.pods()[0] | {"env": {"SKY_CLUSTER": "not ours"}, "registry": None})
    remove_cluster(launched)
    [found] = find_unrecorded("runpod", user)
    assert found.offer.nodes[0].cpus == 2 and found.offer.hourly_price == launched.offer.hourly_price
    assert found.provider_state["ids"]["pods"] == tuple(launched.provider_state["ids"]["pods"])
    assert ray_config_of(found).text == ray_config_of(launched).text
    assert adopt(found, user).status == ClusterStatus.UP
    user.down()
    assert runpod.leftovers() == [others["id"]]


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1, max_size=12).filter(
        lambda s: s.strip(".")
    )
)
def test_a_volumes_path_stays_text_in_the_request_and_the_boot_script(user, name):
    volumes = {f"/{name}": Volume(name="v"), f"/mnt/{name}": Volume(name="v", sub_path=name)}
    offer = config.adapt(user.offers()[0], Task(volumes=volumes))
    cluster = structs.replace(new_cluster("c", offer, Launching()), has_been_up=True)
    assert node_config_of(ray_config_of(cluster))["mounts"]["network"][0]["path"] == f"/{name}"
    script = base64.b64decode(container.start_settings(cluster, user)["env"]["SKY_BOOT_SCRIPT"])
    linking = script[script.index(b"\n    link ") : script.index(b"\n    keep_variables\n")]
    printing = b'link() { printf \'%s\\0\' "$@"; false; }; fail() { printf %s "$1"; }'
    shown = subprocess.run(["sh"], input=printing + linking, capture_output=True, check=True).stdout.decode()
    path, target, message = shown.split("\0")
    assert (path, target) == (f"/mnt/{name}", f"/{name}/{name}") and path in message


@pytest.mark.skipif(not description.IS_PRESENT, reason="RUNPOD_OPENAPI does not name RunPod's description of its API")
def test_the_description_refuses_what_runpod_would():
    pod = {"name": "a", "image": "b"}
    assert description.request_errors("POST", "/v2/pods", {}, pod) == []
    assert description.request_errors("POST", "/v2/pods", {}, pod | {"interruptible": True})
    assert description.request_errors("GET", "/v2/catalog/gpus", {"cloud": "ALL"}, None)
    assert description.request_errors("GET", "/v2/pod", {}, None)
    assert description.reply_errors("GET", "/v2/pods", 200, "application/json", {"pods": [pod]})


@pytest.mark.parametrize(
    ("image", "entrypoint", "form"),
    [
        (None, None, "/bin/sh -c "),
        ("docker:ubuntu", [], "/bin/sh -c "),
        ("docker:nvidia/cuda", ["/opt/nvidia/nvidia_entrypoint.sh"], "/bin/sh -c "),
        ("docker:team/server", ["python3", "-m", "server"], '{"entrypoint": '),
    ],
)
def test_only_an_image_with_its_own_entrypoint_gets_a_start_command_in_json(
    user, runpod, monkeypatch, image, entrypoint, form
):
    monkeypatch.setattr(Repository, "entrypoint", lambda self, machine: entrypoint)
    user.launch(image_id=image)
    [pod] = runpod.pods()
    assert pod["args"].startswith(form) and command_of(pod)[:2] == ["/bin/sh", "-c"] and len(command_of(pod)) == 3


def test_the_user_is_told_that_an_instant_cluster_cannot_end_itself_before_being_asked(user, runpod):
    user.confirm = lambda question: False
    with pytest.raises(SkyError, match="need a yes"):
        user.launch({"num_nodes": 2}, network_tier="best")
    assert user.heard_of("billed until `sky down`")
