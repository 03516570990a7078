"""Says what state a pod is in and why, and what the states of its pods make of a cluster. It does no I/O."""

import re
import time
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from sky.model.cluster import Cluster
from sky.model.states import ClusterStatus
from sky.providers.base import ObservedState
from sky.providers.kubernetes.objects import ContainerState, Event, Pod, StateDetail
from sky.providers.kubernetes.pod_config import CONTAINER


class PodPhase(Enum):
    QUEUED = auto()  # Kueue, or another holder of a scheduling gate, has not admitted it.
    UNSCHEDULABLE = auto()
    AWAITING_NODE = auto()  # An autoscaler or a preemption is making space for it.
    STARTING = auto()
    RETRYING = auto()  # Its start has failed for a reason that may pass.
    CANNOT_START = auto()
    RUNNING = auto()
    TERMINATING = auto()
    LOST = auto()
    # The pod's own command ends it in these three ways.
    STOPPED_ITSELF = auto()
    ENDED_ITSELF = auto()
    NEVER_USED = auto()

    @property
    def is_over(self) -> bool:
        return self in (PodPhase.LOST, *_OWN_ENDS.values())


class PodState(NamedTuple):
    phase: PodPhase
    text: str = ""  # This goes after "pod NAME".
    since: float | None = None


_OWN_ENDS = {"stop": PodPhase.STOPPED_ITSELF, "down": PodPhase.ENDED_ITSELF, "unused": PodPhase.NEVER_USED}
_DISRUPTIONS = {
    "PreemptionByScheduler": "was preempted by a pod of higher priority",
    "EvictionByEvictionAPI": "was evicted, as when its node is drained",
    "DeletionByTaintManager": "was evicted, since its node is tainted or does not answer",
    "DeletionByPodGC": "was lost with its node",
    "TerminationByKubelet": "was evicted by its node",
}
_EVENTS = {
    "Preempted": _DISRUPTIONS["PreemptionByScheduler"],
    "TaintManagerEviction": _DISRUPTIONS["DeletionByTaintManager"],
    "Evicted": _DISRUPTIONS["TerminationByKubelet"],
    "Stopped": "was evicted by Kueue",
}
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_LASTING_PULL_FAILURE = r"(?i)not ?found|unauthorized|denied|forbidden|authoriz|no basic auth|manifest unknown|no match"
_PULL_REMEDY = (
    "Check the image's name. A private one needs SKYPILOT_DOCKER_USERNAME and SKYPILOT_DOCKER_PASSWORD, or "
    "imagePullSecrets in `pod_config`"
)
IMAGE_REMEDY = "Use an image that is based on Debian, Ubuntu or RHEL, not Alpine or a distroless one"
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError", "CrashLoopBackOff")
_SETBACK_EVENTS = ("FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox", "NetworkNotReady")
_SCALE_UP_EVENTS = ("TriggeredScaleUp", "Nominated")
_EXIT_AFTER_TERM = 143
_SHUTDOWN_SECONDS = 60  # A cluster that shuts down ends its workers first, and its head within this time.


def state_of_pod(pod: Pod | None, events: Sequence[Event] = ()) -> PodState:
    """`events` are the pod's own, oldest first. They only refine the answer."""
    if pod is None:
        return PodState(PodPhase.LOST, _disruption_in(events) or "is gone: it was evicted or deleted")
    state, status = _main_container(pod), pod.status
    ended = state.terminated
    since = ended.finished_at.timestamp() if ended and ended.finished_at else None
    if ended and ended.exit_code == 0 and (own_end := _OWN_ENDS.get(ended.message.strip())):
        return PodState(own_end, "ended by itself", since)
    if ended and ended.reason in ("StartError", "ContainerCannotRun"):
        text = _with_detail("could not start; its image needs /bin/sh, bash and glibc", ended.message)
        return PodState(PodPhase.CANNOT_START, f"{text}. {IMAGE_REMEDY}")
    if ended or status.phase in ("Failed", "Succeeded"):
        return PodState(PodPhase.LOST, _why_it_ended(pod, ended, events), since)
    if pod.metadata.deletion_timestamp:
        return PodState(PodPhase.TERMINATING, _disruption_of(pod, events) or "was deleted")
    if state.running and status.pod_ips:
        return PodState(PodPhase.RUNNING)
    return _while_starting(pod, events) if pod.spec.node_name else _while_unscheduled(pod, events)


def _main_container(pod: Pod) -> ContainerState:
    return next((one.state for one in pod.status.container_statuses if one.name == CONTAINER), ContainerState())


def _with_detail(text: str, detail: str) -> str:
    return f"{text} ({detail})" if (detail := " ".join(detail.split()).rstrip(".")) else text


def _disruption_of(pod: Pod, events: Sequence[Event]) -> str | None:
    status = pod.status
    if by_kueue := status.condition("TerminationTarget", "True"):
        return _with_detail(_EVENTS["Stopped"], by_kueue.message)
    if status.reason == "Evicted":
        return _with_detail(_EVENTS["Evicted"], status.message)
    if target := status.condition("DisruptionTarget", "True"):
        is_telling = target.reason == "TerminationByKubelet" or target.reason not in _DISRUPTIONS
        return _with_detail(_DISRUPTIONS.get(target.reason, "was evicted"), target.message if is_telling else "")
    return _disruption_in(events)


def _disruption_in(events: Sequence[Event]) -> str | None:
    # The taint manager reports under the same reason that it has changed its mind.
    telling = [event for event in events if event.reason in _EVENTS and not event.message.startswith("Cancelling")]
    return _with_detail(_EVENTS[telling[-1].reason], telling[-1].message) if telling else None


def _why_it_ended(pod: Pod, ended: StateDetail | None, events: Sequence[Event]) -> str:
    if disruption := _disruption_of(pod, events):
        return disruption
    # A container also gets this reason if the kernel has ever killed one of its processes.
    if ended and ended.reason == "OOMKilled" and ended.exit_code != _EXIT_AFTER_TERM:
        return "ran out of memory, and was killed (OOMKilled); ask for more with --memory"
    if pod.metadata.deletion_timestamp:
        return "was deleted"
    if pod.status.reason:
        return _with_detail(f"failed with {pod.status.reason}", pod.status.message)
    for init in pod.status.init_container_statuses:
        if init.state.terminated and init.state.terminated.exit_code and not ended:
            return f"failed, since its init container {init.name} exited with {init.state.terminated.exit_code}"
    return _with_detail(f"exited with {ended.exit_code}", ended.message[-300:]) if ended else "has failed"


def _while_unscheduled(pod: Pod, events: Sequence[Event]) -> PodState:
    if gates := [gate.get("name", "") for gate in pod.spec.scheduling_gates]:
        holder = "Kueue" if any(gate.startswith("kueue.") for gate in gates) else ", ".join(gates)
        return PodState(PodPhase.QUEUED, f"waits to be admitted by {holder}")
    if pod.status.nominated_node_name or any(event.reason in _SCALE_UP_EVENTS for event in events):
        return PodState(PodPhase.AWAITING_NODE, "waits for a node that is being added or cleared for it")
    if refusal := pod.status.condition("PodScheduled", "False"):
        # The scheduler goes on to say why preempting others would not help, which is seldom news.
        message = re.split(r"\. +(?:no new claims to deallocate|preemption:)", refusal.message)[0]
        return PodState(PodPhase.UNSCHEDULABLE, _with_detail("is pending", message))
    return PodState(PodPhase.STARTING, "waits for the scheduler")


def _while_starting(pod: Pod, events: Sequence[Event]) -> PodState:
    containers = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    for waiting in filter(None, (container.state.waiting for container in containers)):
        if waiting.reason in _PULL_FAILURES:
            causes = [event.message for event in events if event.message.startswith("Failed to pull")]
            cause = causes[-1] if causes and waiting.reason == "ImagePullBackOff" else waiting.message
            may_pass = waiting.reason in _PULL_FAILURES[:2] and not re.search(_LASTING_PULL_FAILURE, cause)
            text = f"{_with_detail('cannot pull its image', cause)}. {_PULL_REMEDY}"
            return PodState(PodPhase.RETRYING if may_pass else PodPhase.CANNOT_START, text)
        if waiting.reason in _START_FAILURES:
            return PodState(PodPhase.CANNOT_START, _with_detail("cannot start", waiting.message or waiting.reason))
    if events and events[-1].reason in _SETBACK_EVENTS:
        return PodState(PodPhase.RETRYING, _with_detail("cannot start yet", events[-1].message))
    is_pulling = bool(events) and events[-1].reason == "Pulling"
    return PodState(PodPhase.STARTING, "pulls its image" if is_pulling else f"starts on {pod.spec.node_name}")


def state_of_cluster(cluster: Cluster, pods: dict[str, PodState], *, keeps_queue: bool) -> ObservedState:
    """`pods` has the head first. With `keeps_queue`, a volume lets the cluster outlive its head pod."""
    troubled = [(name, state) for name, state in pods.items() if state.phase != PodPhase.RUNNING]
    if not troubled:
        return ObservedState(ClusterStatus.UP)
    head, (name, first) = next(iter(pods.values())), troubled[0]
    reason, can_restart = f"pod {name} {first.text}", keeps_queue and cluster.has_been_up
    off = ClusterStatus.STOPPED if can_restart else ClusterStatus.ENDED
    if head.phase == PodPhase.ENDED_ITSELF:
        return ObservedState(ClusterStatus.ENDED, "it ended itself when idle", head.since)
    if head.phase == PodPhase.STOPPED_ITSELF:
        return ObservedState(off, "it stopped itself when idle", head.since)
    if head.phase.is_over and (head.phase == PodPhase.NEVER_USED or not cluster.has_been_up):
        return ObservedState(off, "its launch was never finished", head.since)
    if head.phase.is_over and (not can_restart or all(state.phase.is_over for state in pods.values())):
        return ObservedState(off, reason, head.since)
    has_just_ended = first.phase in _OWN_ENDS.values() and time.time() - (first.since or 0) < _SHUTDOWN_SECONDS
    lost = _lost_workers(pods) if head.phase == PodPhase.RUNNING and not has_just_ended else {}
    if first.phase == PodPhase.TERMINATING or has_just_ended:
        return ObservedState(ClusterStatus.INIT, reason, is_shutting_down=True, lost_workers=lost)
    remedy = f"; `sky start {cluster.name}` replaces it" if first.phase.is_over else ""
    return ObservedState(ClusterStatus.INIT, reason + remedy, lost_workers=lost)


def _lost_workers(pods: dict[str, PodState]) -> dict[int, str]:
    """A pod on a node that is down stays terminating for ever, so that counts too."""
    return {
        index: f"pod {name} {state.text}"
        for index, (name, state) in enumerate(pods.items())
        if state.phase.is_over or state.phase == PodPhase.TERMINATING
    }
