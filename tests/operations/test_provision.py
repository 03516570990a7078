"""How each kind of cluster comes up, comes up again, and is rolled back. Nothing is installed anywhere."""

from types import SimpleNamespace

import pytest
from msgspec import structs

from sky.model.cluster import Host, Login, RosterEntry
from sky.model.errors import ClusterNotFoundError, ResourcesUnavailableError, SkyError
from sky.model.resources import Resources
from sky.model.states import ClusterStatus as Status
from sky.model.task import Task
from sky.operations.clusters import autostop, plan, provision
from sky.operations.clusters.launch import launch, start
from sky.operations.clusters.teardown import stop
from sky.planning import preflight
from sky.protocol.messages import Description
from sky.providers.base import ObservedState
from sky.providers.batch.interface import SubmissionRefusedError
from sky.providers.cloud import hosts
from sky.providers.cloud.provider import ProvisionError
from sky.providers.registry import provider
from sky.remote import bootstrap
from sky.state.lookup import all_clusters, get_cluster
from sky.task.options import Launching, Queueing
from tests.operations.world import OFFERS


@pytest.fixture(autouse=True)
def _fake_provisioning(world, monkeypatch):
    def step(name, result=lambda cluster: cluster):
        def run(cluster, *_):
            world.perform(name)
            return result(cluster)

        return run

    for offer in OFFERS.values():
        source = provider(offer.provider)
        monkeypatch.setattr(source, "create", step("create", lambda _: [Host()]))
        monkeypatch.setattr(source, "renew", lambda cluster, *_: cluster.offer)
        monkeypatch.setattr(source, "release", step("release"))
        monkeypatch.setattr(source, "prepare_autostop", lambda _: None)
    members = (Host(login=Login("head")), Host(login=Login("worker")))
    roster = tuple(RosterEntry(id=at, name=str(host), host=host) for at, host in enumerate(members))
    renewed = structs.replace(OFFERS["pool"], hosts=members, roster=roster)
    monkeypatch.setattr(provider("ssh"), "renew", lambda *_: renewed)
    monkeypatch.setattr(provider("aws"), "account", lambda: "ours")
    monkeypatch.setattr(provider("slurm"), "submit", step("submit"))
    monkeypatch.setattr(provider("slurm"), "adapt", lambda offer, _: offer)
    monkeypatch.setattr(provider("slurm"), "cpu_types", lambda _: ())
    monkeypatch.setattr(provision, "ray_config_of", lambda _: SimpleNamespace(text=""))
    monkeypatch.setattr(provision, "bring_up", step("bring up"))
    monkeypatch.setattr(bootstrap, "stage", step("stage"))
    monkeypatch.setattr(hosts, "await_boot", step("boot"))
    monkeypatch.setattr(autostop, "send_autostop", lambda *_: None)
    world.confirm = lambda _: True


def launch_on(world, *kinds):
    offers = tuple(OFFERS[kind] for kind in kinds)
    launch(Task(), "c", Launching(offers=offers), Queueing(), "sky launch", world)
    return get_cluster("c")


OUTCOMES = [
    ("pool", ["create", "bring up"], Status.UP),
    ("cloud", ["create", "boot", "bring up"], Status.UP),
    ("allocation", ["create", "stage", "submit"], Status.PENDING),
]


@pytest.mark.parametrize(("kind", "steps", "status"), OUTCOMES)
def test_a_new_cluster(world, kind, steps, status):
    cluster = launch_on(world, kind)
    assert (world.steps, cluster.status, cluster.has_been_up) == (steps, status, True)
    assert len(cluster.rentals) == (kind == "cloud")


@pytest.mark.parametrize(("kind", "steps", "status"), OUTCOMES)
def test_a_stopped_cluster_is_provisioned_again(world, kind, steps, status):
    world.add(kind, provider_state={"submitted": True})
    stop("c", world)
    world.head = Description(running=False)
    world.steps.clear()
    cluster = launch_on(world, kind)
    assert (world.steps[-len(steps) :], cluster.status, cluster.id) == (steps, status, world.record.id)
    assert world.is_billed == (kind == "cloud")


@pytest.mark.parametrize(("kind", "step"), [(kind, step) for kind, steps, _ in OUTCOMES for step in steps])
def test_an_interrupted_launch_is_on_record_and_resumes(world, kind, step):
    world.faults[step] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        launch_on(world, kind)
    assert get_cluster("c").status == Status.INIT
    cluster = launch_on(world, kind)
    assert (all_clusters(), cluster.has_been_up, len(cluster.rentals)) == ([cluster], True, kind == "cloud")


def test_a_launch_in_a_cloud_says_once_that_walltime_has_no_effect(world, monkeypatch):
    request = Resources(walltime=3600)
    monkeypatch.setattr(plan, "workable_offers", lambda *_, **__: [structs.replace(OFFERS["cloud"], request=request)])
    monkeypatch.setattr(preflight, "preflight", lambda task, offers, reporter: offers)
    launch(Task(resources=(request,)), "c", Launching(), Queueing(), "sky launch", world)
    assert sum("walltime" in line for line in world.said) == 1


def test_a_pending_allocation_is_not_submitted_twice(world):
    world.add("allocation", Status.PENDING, provider_state={"submitted": True})
    world.hosts = ObservedState(Status.PENDING)
    assert (launch_on(world, "allocation").status, world.steps) == (Status.PENDING, [])


def test_a_refused_submission_leaves_no_record(world):
    world.faults["submit"] = SubmissionRefusedError("No such partition.")
    with pytest.raises(SubmissionRefusedError):
        launch_on(world, "allocation")
    assert all_clusters() == []


def test_rented_hosts_that_never_came_up_are_released_and_stay_in_the_cost_report(world):
    world.faults["bring up"] = SkyError("Ray did not start.")
    with pytest.raises(ResourcesUnavailableError, match="Nothing is left over"):
        launch_on(world, "cloud")
    [cluster] = all_clusters()
    assert (world.steps[-1], cluster.status, bool(cluster.rentals[-1].ended_at)) == ("release", Status.ENDED, True)


def test_a_cloud_that_refuses_fails_over_to_another_kind_of_cluster(world):
    world.faults["create"] = ProvisionError("No quota.")
    cluster = launch_on(world, "cloud", "pool")
    assert (all_clusters(), cluster.offer, world.steps) == (
        [cluster],
        OFFERS["pool"],
        ["release", "create", "bring up"],
    )


def test_a_launch_that_cannot_be_resumed_is_rolled_back(world):
    world.add("cloud", Status.INIT, has_been_up=False, nodes=())
    world.faults["create"] = ProvisionError("No quota.")
    with pytest.raises(ClusterNotFoundError, match="could not be resumed: No quota"):
        start("c", None, world)
    assert (world.steps, world.record.status, world.is_billed) == (["release"], Status.ENDED, False)


def test_paid_hosts_are_not_started_without_a_yes(world):
    world.add("cloud")
    stop("c", world)
    world.confirm = lambda _: False
    with pytest.raises(SkyError, match="need a yes"):
        start("c", None, world)
    assert "create" not in world.steps and not world.is_billed
