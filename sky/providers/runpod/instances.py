"""The life of a cluster's pods: create, observe, stop, terminate and discover. Every step may be repeated."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, structs

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, Host, Machine, price_in_words
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.states import ClusterStatus
from sky.providers.base import ObservedState
from sky.providers.cloud.discovery import recovered_cluster, recovered_offer
from sky.providers.cloud.hosts import node_config_of
from sky.providers.cloud.polling import polls
from sky.providers.cloud.provider import ProvisionError, machine_of, wants_fast_network, zone_of
from sky.providers.runpod import api, catalog, container, network, volumes
from sky.providers.runpod.api import Named, RentedPod, RunpodError
from sky.providers.runpod.config import details_of, why_disk_is_not_kept, with_assumed_size
from sky.providers.runpod.ledger import Kind, RunpodLedger, RunpodState
from sky.remote.credentials import registry_login_of
from sky.remote.render import RayConfig
from sky.state.clusters import change_cluster
from sky.state.lookup import all_clusters, cluster_by_id

_LABEL = "SKY_CLUSTER"  # A pod has no tags, so this variable holds its PodLabel.
_START_SECONDS = 1800  # A large image takes many minutes to pull.
_ADDRESS_SECONDS = 120.0  # A container that has run for this long without a public port will not get one.
_END_SECONDS = 600
_LAG_SECONDS = 30  # A pod may read as stopped for this long after it was told to start.
_POLLS_PER_LOG = 4
_FAILED_PULL = re.compile(r"(?=.*(pull|image|manifest)).*(denied|unauthorized|not found|manifest unknown)", re.I)


class PodLabel(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that is needed to rebuild a cluster's record from one of its pods."""

    id: str
    name: str
    owner: str | None
    infra: str
    size: int
    index: int  # The pods of an Instant Cluster share one label, and have ranks instead.
    machine: Machine
    request: Resources
    details: dict[str, Any]


def _label_of(pod: RentedPod) -> PodLabel | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode((pod.env or {}).get(_LABEL, ""), type=PodLabel)
    return None


def _labelled(cluster: Cluster) -> list[RentedPod]:
    pods = (pod for pod in api.list_pods() if pod.status != "TERMINATED")
    return [pod for pod in pods if (label := _label_of(pod)) and label.id == cluster.id]


def _polls(seconds: float, awaited: str) -> Iterator[int]:
    yield from (number for number, _ in enumerate(polls(seconds, pauses(1, 5)), start=1))
    raise ProvisionError(f"RunPod took more than {seconds / 60:g} minutes to {awaited}.", "zone", was_billed=True)


# Creating and starting


def create(cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> list[Host]:
    ledger = RunpodLedger(cluster)
    ledger.resolve(reporter)
    if not cluster.has_been_up and len(ledger.ids("pods")) < len(cluster.offer.nodes):
        had_volume = bool(ledger.ids("network-volumes"))
        try:
            _launch(ledger, node_config_of(ray_config), reporter)
        except RunpodError:
            if ledger.ids("network-volumes") and not (had_volume or ledger.state.intent):
                # A volume that was made a moment ago is empty, and would tie the task to this data center.
                _terminate(ledger)
                _delete_all(ledger, "network-volumes")
            raise
    pods, hosts = _await_running(ledger, reporter)
    ledger.adopt_key()
    _terminate_late_pods(ledger, reporter)
    _record_price(cluster, pods, reporter)
    return hosts


def _terminate_late_pods(ledger: RunpodLedger, reporter: Reporter) -> None:
    """A pod may appear after its create was given up, and even after its cluster was taken down."""
    ended = {cluster.id for cluster in all_clusters() if cluster.status == ClusterStatus.ENDED and _gave_up(cluster)}
    for pod in api.list_pods():
        label = _label_of(pod)
        if label is None or pod.status == "TERMINATED" or pod.id in ledger.ids("pods"):
            continue
        if label.id == ledger.cluster.id or label.id in ended:
            reporter.warn(f"RunPod created {pod.name} long after the request, so it is not needed and is terminated.")
            _delete_pod(pod)


def _gave_up(cluster: Cluster) -> bool:
    return cluster.offer.provider == "runpod" and RunpodLedger(cluster).state.has_given_up


def _launch(ledger: RunpodLedger, request: dict[str, Any], reporter: Reporter) -> None:
    cluster, offer = ledger.cluster, ledger.cluster.offer
    machine, details = machine_of(offer), details_of(offer)
    reporter.step(f"Asking RunPod for {machine.instance_type}")
    if "gpu" in request:
        request["gpu"]["id"] = catalog.gpu_id(machine.instance_type)
    if "compute" in request:
        request["compute"]["gpuTypeId"] = catalog.gpu_id(machine.instance_type)
    if details.network_volume:
        request["mounts"]["network"][0]["volumeId"] = volumes.volume_id(ledger, details.network_volume, reporter)
    if details.has_login:
        request["registry"] = _registry_id(ledger, request["name"], reporter)
    request |= container.start_settings(cluster, reporter)

    def send(kind: Kind, index: int, name: str) -> None:
        label = PodLabel(
            id=cluster.id,
            name=cluster.name,
            owner=cluster.owner,
            infra=offer.infra,
            size=len(offer.nodes),
            index=index,
            machine=machine,
            request=offer.request,
            details=offer.details,
        )
        body = request | {"name": name, "env": request["env"] | {_LABEL: msgspec.json.encode(label).decode()}}
        ledger.create(f"provide {machine.instance_type}", kind, body, reporter)

    if not wants_fast_network(offer):
        for index in range(len(ledger.ids("pods")), len(offer.nodes)):
            send("pods", index, f"{request['name']}-{index}")
        return
    if not ledger.ids("clusters"):
        send("clusters", 0, request["name"])
    ledger.record("pods", _await_members(ledger))


def _await_members(ledger: RunpodLedger) -> tuple[str, ...]:
    """Returns the ids of an Instant Cluster's pods in the order of their ranks."""
    for _ in _polls(_START_SECONDS, "place the pods"):
        members = api.list_all(f"clusters/{ledger.ids('clusters')[0]}/pods", RentedPod)
        ranked = {pod.cluster.rank: pod.id for pod in members if pod.cluster and pod.cluster.rank is not None}
        if len(ranked) == len(ledger.cluster.offer.nodes):
            break
    return tuple(ranked[rank] for rank in sorted(ranked))


def _registry_id(ledger: RunpodLedger, name: str, reporter: Reporter) -> str:
    if ids := ledger.ids("registries"):
        return ids[0]
    if (login := registry_login_of(ledger.cluster)) is None:
        raise ProvisionError("The login to the image's registry is no longer stored. Launch again.", any_machine=True)
    body = {"name": name, "username": login.username, "password": login.password}
    return ledger.create("store the registry's login", "registries", body, reporter)


def _await_running(ledger: RunpodLedger, reporter: Reporter) -> tuple[list[RentedPod], list[Host]]:
    cluster, size, zone = ledger.cluster, len(ledger.cluster.offer.nodes), zone_of(ledger.cluster.offer)
    reporter.step("Waiting for RunPod to start the pods")
    started_at: dict[str, float] = {}
    running_since: dict[str, float] = {}
    for number in _polls(_START_SECONDS, "start the pods"):
        may_be_stale = ledger.state.reads_may_be_stale and not cluster.has_been_up and not running_since
        if len(pods := ledger.pods()) < size:
            if may_be_stale:
                continue
            remedy = f" Take the rest down with `sky down {cluster.name}`." if cluster.has_been_up else ""
            raise ProvisionError(f"{size - len(pods)} of the {size} pods of {cluster.name} ended.{remedy}", "zone")
        hosts = [network.host_of(pod, cluster.offer) for pod in pods]
        for pod, host in zip(pods, hosts, strict=True):
            if zone and pod.data_center_id not in (None, zone) and not cluster.has_been_up:
                raise ProvisionError(f"RunPod placed the pod in {pod.data_center_id} instead.", "zone")
            is_off = pod.status in ("EXITED", "ERROR")
            if is_off and cluster.has_been_up and pod.id not in started_at:
                _start(ledger, pod, reporter)
                started_at[pod.id] = time.monotonic()
            elif is_off and (pod.id not in started_at or time.monotonic() > started_at[pod.id] + _LAG_SECONDS):
                log = _read_system_log(pod)
                cause = log[-1].rstrip(".") if log else "RunPod gives no cause"
                raise ProvisionError(f"The pod failed to start: {cause}.", "zone", was_billed=True)
            elif host is None:
                if pod.runtime:
                    running_since.setdefault(pod.id, time.monotonic())
                _require_progress(pod, running_since.get(pod.id), number % _POLLS_PER_LOG == 0, reporter)
        if all(hosts):
            break
    return pods, list(filter(None, hosts))


def _require_progress(pod: RentedPod, running_since: float | None, is_time_for_log: bool, reporter: Reporter) -> None:
    """Raises if a pod that is not ready yet never will be."""
    if running_since is not None and time.monotonic() > running_since + _ADDRESS_SECONDS:
        lack = "private address" if pod.ssh.direct else "public port, which SSH needs. Some community hosts have none"
        raise ProvisionError(f"The pod got no {lack}.", "zone", was_billed=True)
    if is_time_for_log and (log := _read_system_log(pod)):
        reporter.progress(log[-1])


def _read_system_log(pod: RentedPod) -> list[str]:
    """Raises if the log shows an image that cannot be pulled, since RunPod would go on trying."""
    log = api.log_of(pod, "system")
    if failure := next(filter(_FAILED_PULL.match, log), None):
        raise ProvisionError(
            f"RunPod could not pull the image: {failure.rstrip('.')}. Correct image_id, or give the registry's login "
            "in SKYPILOT_DOCKER_USERNAME and SKYPILOT_DOCKER_PASSWORD.",
            any_machine=True,
            was_billed=True,
        )
    return log


def _start(ledger: RunpodLedger, pod: RentedPod, reporter: Reporter) -> None:
    name = ledger.cluster.name
    try:
        api.change(f"start {name}", "POST", f"pods/{pod.id}/action", {"action": "start"}, ignored=409)
    except RunpodError as error:
        if error.status != 400:
            raise
        _stop(ledger)  # The pods that did start would be billed for nothing.
        raise ProvisionError(
            f"{error} A stopped pod is tied to its machine, whose GPUs others may rent meanwhile. Its files are kept. "
            "Try again later, or start it without GPUs in RunPod's console to copy them.",
            "zone",
        ) from None
    if why_disk_is_not_kept(ledger.cluster.offer):
        reporter.warn(f"RunPod stopped {name} and erased its disk, so it starts with an empty queue and work folder.")
    elif pod.id == ledger.ids("pods")[0]:
        reporter.note(f"{name} starts from its image again, with its home, so it repeats its earlier setups.")


def _record_price(cluster: Cluster, pods: list[RentedPod], reporter: Reporter) -> None:
    """Budgets and cost reports go by what RunPod bills, which may differ from the catalog's price."""
    cluster = cluster_by_id(cluster.id)
    offer, machine = cluster.offer, machine_of(cluster.offer)
    price = round(sum(pod.cost for pod in pods) / len(pods), 6)
    has_all_gpus = all((pod.gpu.count if pod.gpu else 0) == machine.gpu_count for pod in pods)
    if not (has_all_gpus and all(pod.cost for pod in pods)) or price == machine.price:
        return
    billed = structs.replace(offer, machine=structs.replace(machine, price=price))
    rentals = tuple(r if r.ended_at else structs.replace(r, hourly_price=billed.hourly_price) for r in cluster.rentals)
    change_cluster(cluster, offer=billed, rentals=rentals)
    text = f"RunPod bills {cluster.name} at {price_in_words(billed.hourly_price)}"
    if not cluster.has_been_up and price > (offer.request.max_hourly_cost or price):
        raise ProvisionError(f"{text}, which is above max_hourly_cost.", was_billed=True)
    if price > 1.01 * (machine.price or 0):
        reporter.warn(f"{text}, not {price_in_words(offer.hourly_price)}. `sky catalog update` refreshes the prices.")


# Observing


def observe(cluster: Cluster) -> ObservedState:
    ledger, size = RunpodLedger(cluster), len(cluster.offer.nodes)
    if not cluster.has_been_up and len(ledger.ids("pods")) < size:
        return ObservedState(ClusterStatus.INIT, "its launch did not finish, and some of its pods may exist")
    may_be_stale = ledger.state.reads_may_be_stale and not cluster.has_been_up
    pods = ledger.pods()
    if len(pods) < size and may_be_stale:
        return ObservedState(ClusterStatus.INIT, "RunPod does not list all its pods yet")
    if not pods:
        return ObservedState(ClusterStatus.ENDED, "RunPod no longer has its pods")
    lost = _lost_workers(ledger.ids("pods"), pods)
    if len(pods) < size:
        return ObservedState(ClusterStatus.INIT, f"{size - len(pods)} of its {size} pods ended", lost_workers=lost)
    counts = Counter(pod.status for pod in pods)
    if counts.keys() == {"EXITED"}:
        return ObservedState(ClusterStatus.STOPPED)
    if counts.keys() == {"RUNNING"}:
        return ObservedState(ClusterStatus.UP)
    states = ", ".join(f"{count} {status.lower()}" for status, count in counts.items())
    return ObservedState(ClusterStatus.INIT, f"its pods: {states}", lost_workers=lost)


def _lost_workers(ids: tuple[str, ...], pods: list[RentedPod]) -> dict[int, str]:
    running = {pod.id for pod in pods if pod.status == "RUNNING"}
    if ids[0] not in running:
        return {}
    return {index: f"RunPod no longer runs pod {one}" for index, one in enumerate(ids) if one not in running}


# Stopping and terminating


def stop(cluster: Cluster, reporter: Reporter) -> None:
    ledger = RunpodLedger(cluster)
    ledger.resolve(reporter)
    reporter.step("Stopping the pods")
    _stop(ledger)
    reporter.note(f"RunPod keeps only the home and /workspace of {cluster.name}. A start repeats its setups.")


def _stop(ledger: RunpodLedger) -> None:
    for _ in _polls(_END_SECONDS, "stop the pods"):
        # RunPod cannot stop a pod whose container has failed.
        if not (left := [pod for pod in ledger.pods() if pod.status != "EXITED"]):
            return
        if all(pod.status == "ERROR" for pod in left):
            name = ledger.cluster.name
            raise SkyError(f"RunPod cannot stop a pod that has failed. Run `sky start {name}` or `sky down {name}`.")
        for pod in left:
            api.change(f"stop {pod.name}", "POST", f"pods/{pod.id}/action", {"action": "stop"}, ignored=409)


def release(cluster: Cluster, reporter: Reporter) -> None:
    ledger = RunpodLedger(cluster)
    ledger.resolve(reporter)
    _terminate(ledger)
    _delete_all(ledger, "registries")


def _terminate(ledger: RunpodLedger) -> None:
    if not (ledger.ids("pods") or ledger.ids("clusters")):
        return  # RunPod may be refusing every call.
    if ledger.pods():  # This raises if the key may be another account's.
        ledger.adopt_key()
    # A pod that no read shows yet is deleted by its id.
    _delete_all(ledger, "clusters" if ledger.ids("clusters") else "pods")
    for _ in _polls(_END_SECONDS, "terminate the pods"):
        if not (left := {pod.id: pod for pod in (*ledger.pods(), *_labelled(ledger.cluster))}):
            break
        for pod in left.values():
            _delete_pod(pod)


def _delete_all(ledger: RunpodLedger, kind: Kind) -> None:
    for each in ledger.ids(kind):
        api.change(f"delete {kind}/{each}", "DELETE", f"{kind}/{each}", ignored=404)


def _delete_pod(pod: RentedPod) -> None:
    path = f"clusters/{pod.cluster.id}" if pod.cluster else f"pods/{pod.id}"
    api.change(f"terminate {pod.name}", "DELETE", path, ignored=404)


# Discovering


def discover(reporter: Reporter) -> list[Cluster]:
    reporter.step("Looking for clusters on RunPod")
    members: defaultdict[str, list[tuple[RentedPod, PodLabel]]] = defaultdict(list)
    for pod in sorted(api.list_pods(), key=lambda pod: pod.created_at):
        if pod.status != "TERMINATED" and (label := _label_of(pod)):
            members[label.id].append((pod, label))
    registries = api.list_all("registries", Named) if members else []
    return [_rebuild(found, registries) for found in members.values()]


def _rebuild(members: list[tuple[RentedPod, PodLabel]], registries: list[Named]) -> Cluster:
    by_index: dict[int, RentedPod] = {}
    for pod, label in members:
        by_index.setdefault(pod.cluster.rank or 0 if pod.cluster else label.index, pod)
    pods, label = [by_index[index] for index in sorted(by_index)], members[0][1]
    offer = recovered_offer("runpod", "", label.machine, label.size, label.request, **label.details)
    cluster = recovered_cluster(
        with_assumed_size(structs.replace(offer, infra=label.infra)),
        cluster_id=label.id,
        name=label.name,
        launched_at=(pods[0].started_at or pods[0].created_at).timestamp(),
        account=None,
        owner=label.owner,
    )
    ids: dict[Kind, tuple[str, ...]] = {
        "pods": tuple(pod.id for pod in pods),
        "clusters": tuple({pod.cluster.id for pod in pods if pod.cluster}),
        "registries": tuple(one.id for one in registries if one.name == f"sky-{cluster.folder_name}"),
    }
    status = ClusterStatus.STOPPED if all(pod.status == "EXITED" for pod in pods) else ClusterStatus.INIT
    state = RunpodState(ids=ids, key=api.key_fingerprint())
    return structs.replace(cluster, status=status, provider_state=msgspec.to_builtins(state))
