"""Observes, deletes and finds a cluster's pods. Every function may be interrupted and repeated."""

import re
from collections.abc import Sequence
from contextlib import suppress

from msgspec import DecodeError, Struct, convert, json, structs, to_builtins

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, check_name
from sky.model.errors import InvalidInputError, SkyError
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.providers.base import ObservedState
from sky.providers.cloud.polling import polls
from sky.providers.kubernetes import cleanup
from sky.providers.kubernetes.api import KubernetesApi, KubernetesError, read_kubeconfig
from sky.providers.kubernetes.config import PodPlace
from sky.providers.kubernetes.manifests import (
    ID_LABEL,
    MOST_PODS,
    RECORD_ANNOTATION,
    ClusterRecord,
    claim_name,
    details_of,
    has_secret,
    pod_name,
    pod_names,
    prefix_of,
    selector_of,
)
from sky.providers.kubernetes.objects import ApiObject, Event, Pod
from sky.providers.kubernetes.states import PodPhase, PodState, state_of_cluster, state_of_pod
from sky.state.clusters import change_cluster
from sky.transport.kubectl_command import typed_kubectl

_DELETE_SECONDS = 90


class PodsState(Struct, frozen=True, omit_defaults=True):
    """A cluster's `provider_state`."""

    is_deleted_with_head: bool = False  # Jobs have adopted the pods, for autodown.


def api_of(cluster: Cluster) -> KubernetesApi:
    return KubernetesApi(details_of(cluster.offer).namespace)


def list_pods(cluster: Cluster) -> dict[str, Pod]:
    return {pod.name: pod for pod in api_of(cluster).find("pods", Pod, selector_of(cluster))}


def states_of(cluster: Cluster, pods: dict[str, Pod]) -> dict[str, PodState]:
    """Returns the state of each pod that the cluster should have. Events are read for the first that does not run."""
    states = {name: state_of_pod(pods.get(name)) for name in pod_names(cluster)}
    if name := next((name for name, state in states.items() if state.phase != PodPhase.RUNNING), None):
        states[name] = state_of_pod(pods.get(name), _events_of(api_of(cluster), name, pods.get(name)))
    return states


def _events_of(api: KubernetesApi, name: str, pod: Pod | None) -> list[Event]:
    selector = f"--field-selector=involvedObject.kind=Pod,involvedObject.name={name}"
    events = sorted(api.find_if_allowed("events", Event, selector) or (), key=lambda event: event.name)
    # An event's name ends in its time. A pod that replaces another has the same name, but not the same uid.
    uid = pod.metadata.uid if pod else events[-1].involved_object.uid if events else ""
    return [event for event in events if event.involved_object.uid in (uid, "")]


def observe(cluster: Cluster) -> ObservedState:
    pods, head = list_pods(cluster), pod_name(cluster, 0)
    keeps_queue = details_of(cluster.offer).state_mount is not None
    if not pods:
        _require_same_server(cluster)
    if head not in pods and cluster.status == ClusterStatus.STOPPED:
        return ObservedState(ClusterStatus.STOPPED, cluster.reason)
    is_adopted = convert(cluster.provider_state, PodsState).is_deleted_with_head
    if head not in pods and is_adopted and (how := _how_adopted_head_ended(cluster, keeps_queue)):
        return ObservedState(ClusterStatus.ENDED, how)
    return state_of_cluster(cluster, states_of(cluster, pods), keeps_queue=keeps_queue)


def _how_adopted_head_ended(cluster: Cluster, keeps_queue: bool) -> str | None:
    """Returns None if the head is known to have been lost. A Job's events outlive it, as a rule by an hour."""
    api, head = api_of(cluster), pod_name(cluster, 0)
    if any(job.name == head for job in cleanup.jobs_of(api, cluster)):
        return None
    selector = f"--field-selector=involvedObject.kind=Job,involvedObject.name={head}"
    reasons = {event.reason for event in api.find_if_allowed("events", Event, selector) or ()}
    # Another client's `sky stop` deletes the Job too, but keeps the record.
    if "Completed" in reasons or (
        keeps_queue and api.find_if_allowed("configmaps", ApiObject, selector_of(cluster)) == []
    ):
        return "it ended itself when idle"
    return (
        None
        if keeps_queue or "BackoffLimitExceeded" in reasons
        else "it ended itself when idle, or its head pod was lost"
    )


def _require_same_server(cluster: Cluster) -> None:
    """Many kubeconfigs use the same names, and in another Kubernetes cluster the pods would seem to be gone."""
    details = details_of(cluster.offer)
    context = read_kubeconfig(details.namespace.kubeconfig).contexts.get(details.namespace.context)
    if context and context.server != details.server:
        raise SkyError(
            f"Cluster {cluster.name} was made at {details.server}, but the context {details.namespace.context} now "
            f"leads to {context.server}. Restore your kubeconfig, or forget it with `sky down -p {cluster.name}`."
        )


def prepare_autostop(cluster: Cluster) -> None:
    """Ends the launch guard, and has the pods deleted when they end if the cluster has autodown."""
    disown(cluster)
    wants_down = cluster.autostop is not None and cluster.autostop.down
    if wants_down and cleanup.delete_with_pods(api_of(cluster), cluster, _companions(cluster)):
        change_cluster(cluster, provider_state=to_builtins(PodsState(is_deleted_with_head=True)))


def disown(cluster: Cluster) -> None:
    change_cluster(cluster, provider_state=to_builtins(PodsState()))
    cleanup.disown(api_of(cluster), cluster)


def _companions(cluster: Cluster) -> list[tuple[str, str]]:
    """The kind and name of each object, apart from pods and Jobs, that ends with the cluster."""
    details, prefix = details_of(cluster.offer), prefix_of(cluster)
    own = [claim_name(cluster, at) for at, mount in enumerate(details.mounts) if mount.claim is None]
    companions = [("persistentvolumeclaims", name) for name in own]
    companions += [("configmaps", prefix)] * (details.state_mount is not None)
    return [*companions, ("secrets", prefix)] if has_secret(cluster) else companions


def stop(cluster: Cluster, reporter: Reporter) -> None:
    disown(cluster)
    if pods := list_pods(cluster):
        reporter.step(f"Deleting the pods of {cluster.name}")
    else:
        _require_same_server(cluster)
    delete_pods(cluster, list(pods))


def release(cluster: Cluster, reporter: Reporter) -> None:
    stop(cluster, reporter)
    for resource, name in _companions(cluster):
        try:
            api_of(cluster).delete(resource, name)
        except KubernetesError as error:
            if not error.is_forbidden:  # A user who may not delete such an object could not make it either.
                raise


def delete_pods(cluster: Cluster, names: Sequence[str]) -> None:
    """Returns once they are gone. Their jobs have been ended already, so the pods get no grace period."""
    if not names:
        return
    api = api_of(cluster)
    api.delete("pods", *names, "--now")
    for _ in polls(_DELETE_SECONDS, pauses(0.3, 2, factor=1.3)):
        if not (left := [pod for name, pod in list_pods(cluster).items() if name in names]):
            return
    pod = left[0]
    cause = f"Its node, {pod.spec.node_name}, may be down"
    if pod.metadata.finalizers:
        cause = f"It waits for {', '.join(pod.metadata.finalizers)}"
    raise SkyError(
        f"Pod {pod.name} is still there {_DELETE_SECONDS} s after it was deleted. {cause}. Try again later. "
        f"If you know that it no longer runs, use `{typed_kubectl(api.namespace)} delete pod {pod.name} --force`."
    )


def discover(place: PodPlace) -> list[Cluster]:
    api, selector = KubernetesApi(place.namespace), f"--selector={ID_LABEL}"
    pods, found = api.find("pods", Pod, selector), dict[str, Cluster]()
    nodes = [pod for pod in pods if RECORD_ANNOTATION in pod.metadata.annotations]  # A Job's gated pod has none.
    live = {pod.metadata.labels[ID_LABEL] for pod in nodes if not state_of_pod(pod).phase.is_over}
    for carrier in (*(api.find_if_allowed("configmaps", ApiObject, selector) or ()), *nodes):
        with suppress(KeyError, DecodeError, InvalidInputError):
            cluster = _recorded_in(carrier, place)
            is_stopped = cluster.id not in live and details_of(cluster.offer).state_mount
            found[cluster.id] = structs.replace(cluster, status=ClusterStatus.STOPPED) if is_stopped else cluster
    return list(found.values())


def _recorded_in(carrier: ApiObject, place: PodPlace) -> Cluster:
    """Others in the namespace can write the record, and this client may call the context by another name."""
    record = json.decode(carrier.metadata.annotations[RECORD_ANNOTATION], type=ClusterRecord)
    is_whole = re.fullmatch(r"[0-9a-f]{32}", record.id) and len(record.offer.nodes) == 1 and record.offer.in_pods
    if not is_whole or not 0 < record.num_nodes <= MOST_PODS:
        raise InvalidInputError(f"{carrier.name} has a damaged record.")
    details = structs.replace(details_of(record.offer), namespace=place.namespace, server=place.server)
    nodes = record.offer.nodes * record.num_nodes
    return Cluster(
        id=record.id,
        name=check_name(record.name),
        status=ClusterStatus.INIT,
        offer=structs.replace(record.offer, infra=place.infra, nodes=nodes, hosts=(), details=to_builtins(details)),
        launched_at=record.launched_at,
        owner=record.owner,
        has_been_up=True,
    )
