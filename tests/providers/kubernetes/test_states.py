"""Each state of a pod shows as what it is, and decides the status of its cluster."""

import itertools
import time

import pytest

from sky.model.cluster import Cluster, Offer
from sky.model.states import ClusterStatus
from sky.providers.kubernetes.states import PodPhase, PodState, state_of_cluster, state_of_pod
from tests.providers.kubernetes.samples import RUNNING, ended, event, pod, waiting

FULL = "0/2 nodes are available: 2 Insufficient nvidia.com/gpu. no new claims to deallocate, preemption: 0/2 nodes."
UNSCHEDULABLE = pod(node="", conditions=[("PodScheduled", "False", "Unschedulable", FULL)])
DRAINED = [("DisruptionTarget", "True", "EvictionByEvictionAPI", "Eviction API: evicting")]


@pytest.mark.parametrize(
    ("found", "events", "phase", "words"),
    [
        (pod(RUNNING), [], PodPhase.RUNNING, ""),
        (pod(node=""), [], PodPhase.STARTING, "waits for the scheduler"),
        (UNSCHEDULABLE, [], PodPhase.UNSCHEDULABLE, "(0/2 nodes are available: 2 Insufficient nvidia.com/gpu)"),
        (UNSCHEDULABLE, [event("TriggeredScaleUp")], PodPhase.AWAITING_NODE, "being added"),
        (pod(node="", nominatedNodeName="n1"), [], PodPhase.AWAITING_NODE, "cleared"),
        (pod(node="", gates=["kueue.x-k8s.io/admission"]), [], PodPhase.QUEUED, "admitted by Kueue"),
        (pod(waiting("ContainerCreating")), [event("Pulling")], PodPhase.STARTING, "pulls its image"),
        (pod(waiting("ContainerCreating")), [event("MissingClusterDNS")], PodPhase.STARTING, "starts on n1"),
        (pod(waiting("ContainerCreating")), [event("FailedMount", "no secret")], PodPhase.RETRYING, "no secret"),
        (pod(waiting("ErrImagePull", "a:1: not found")), [], PodPhase.CANNOT_START, "pull its image (a:1: not found)"),
        (pod(waiting("ErrImagePull", "i/o timeout")), [], PodPhase.RETRYING, "i/o timeout"),
        (
            pod(waiting("ImagePullBackOff", "Back-off pulling image")),
            [event("Failed", "Failed to pull image: 401 Unauthorized")],
            PodPhase.CANNOT_START,
            "401 Unauthorized",
        ),
        (pod(waiting("CreateContainerConfigError", "runs as root")), [], PodPhase.CANNOT_START, "runs as root"),
        (pod(ended(128, "StartError", "no such file")), [], PodPhase.CANNOT_START, "needs /bin/sh"),
        (pod(ended(137, "OOMKilled")), [], PodPhase.LOST, "ran out of memory"),
        (pod(ended(143, "OOMKilled"), deleted=True), [], PodPhase.LOST, "was deleted"),
        (pod(ended(0, "OOMKilled", "down\n")), [], PodPhase.ENDED_ITSELF, "ended by itself"),
        (pod(ended(0, "Completed", "stop\n")), [], PodPhase.STOPPED_ITSELF, "ended by itself"),
        (pod(ended(1, message="down")), [], PodPhase.LOST, "exited with 1"),
        (pod(RUNNING, deleted=True), [], PodPhase.TERMINATING, "was deleted"),
        (pod(RUNNING, deleted=True, conditions=DRAINED), [], PodPhase.TERMINATING, "was evicted, as when"),
        (pod(ended(143), deleted=True, conditions=DRAINED), [], PodPhase.LOST, "was evicted, as when"),
        (
            pod(RUNNING, deleted=True, conditions=[("TerminationTarget", "True", "StoppedByKueue", "Preempted")]),
            [],
            PodPhase.TERMINATING,
            "evicted by Kueue (Preempted)",
        ),
        (
            pod(phase="Failed", reason="Evicted", message="low on memory."),
            [],
            PodPhase.LOST,
            "its node (low on memory)",
        ),
        (pod(phase="Failed", reason="OutOfcpu", message="full"), [], PodPhase.LOST, "OutOfcpu (full)"),
        (None, [], PodPhase.LOST, "evicted or deleted"),
        (None, [event("Preempted", "by a/b"), event("Killing")], PodPhase.LOST, "higher priority (by a/b)"),
        (None, [event("TaintManagerEviction", "Cancelling deletion of Pod")], PodPhase.LOST, "evicted or deleted"),
    ],
)
def test_a_pods_state(found, events, phase, words):
    state = state_of_pod(found, events)
    assert state.phase == phase and words in state.text


def observed(*phases, keeps_queue=False, has_been_up=True, since=None):
    offer = Offer(infra="kubernetes/lab", nodes=(), in_pods=True)
    cluster = Cluster(id="0", name="c", status=ClusterStatus.UP, offer=offer, launched_at=0, has_been_up=has_been_up)
    pods = {f"p{at}": PodState(phase, "has trouble", since) for at, phase in enumerate(phases)}
    return state_of_cluster(cluster, pods, keeps_queue=keeps_queue)


@pytest.mark.parametrize(
    ("phases", "without_volume", "with_volume"),
    [
        ((PodPhase.RUNNING, PodPhase.RUNNING), "UP", "UP"),
        ((PodPhase.RUNNING, PodPhase.LOST), "INIT", "INIT"),
        ((PodPhase.LOST, PodPhase.RUNNING), "ENDED", "INIT"),
        ((PodPhase.LOST, PodPhase.LOST), "ENDED", "STOPPED"),
        ((PodPhase.TERMINATING, PodPhase.RUNNING), "INIT", "INIT"),
        ((PodPhase.STOPPED_ITSELF, PodPhase.STOPPED_ITSELF), "ENDED", "STOPPED"),
        ((PodPhase.ENDED_ITSELF, PodPhase.RUNNING), "ENDED", "ENDED"),
        ((PodPhase.NEVER_USED, PodPhase.NEVER_USED), "ENDED", "STOPPED"),
    ],
)
def test_a_clusters_status(phases, without_volume, with_volume):
    assert (observed(*phases).status, observed(*phases, keeps_queue=True).status) == (without_volume, with_volume)


def test_a_cluster_is_never_off_while_its_head_lives_and_only_autodown_ends_one_with_a_volume():
    for phases in itertools.product(PodPhase, repeat=2):
        found = observed(*phases, keeps_queue=True)
        assert (found.status == "ENDED") == (phases[0] == PodPhase.ENDED_ITSELF)
        assert phases[0].is_over or not observed(*phases).status.is_off
        assert bool(found.reason) == (found.status != "UP")


def test_a_launch_that_never_finished_has_no_queue_to_keep():
    assert observed(PodPhase.LOST, keeps_queue=True, has_been_up=False).status == "ENDED"


def test_a_worker_that_ended_itself_means_a_shutdown_only_for_a_while():
    assert observed(PodPhase.RUNNING, PodPhase.ENDED_ITSELF, since=time.time()).is_shutting_down
    assert (
        "`sky start c` replaces it" in observed(PodPhase.RUNNING, PodPhase.ENDED_ITSELF, since=time.time() - 600).reason
    )


def test_only_a_head_that_runs_is_told_of_lost_workers():
    workers = (PodPhase.RUNNING, PodPhase.LOST, PodPhase.STARTING, PodPhase.TERMINATING)
    assert observed(PodPhase.RUNNING, *workers).lost_workers == {2: "pod p2 has trouble", 4: "pod p4 has trouble"}
    assert observed(PodPhase.LOST, *workers, keeps_queue=True).lost_workers == {}
