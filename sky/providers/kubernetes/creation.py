"""Makes the pods that a cluster lacks, and waits until they run. Either all of them start, or none is left."""

import math
import os
import re
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, Host, Login
from sky.model.errors import SkyError
from sky.model.gpu_names import matches
from sky.model.gpus import Gpu, describe_gpus
from sky.model.reporter import Reporter
from sky.providers.cloud.hosts import node_config_of
from sky.providers.cloud.polling import polls
from sky.providers.cloud.provider import ProvisionError
from sky.providers.kubernetes import manifests
from sky.providers.kubernetes.api import KubernetesError
from sky.providers.kubernetes.catalog import UNKNOWN_GPU
from sky.providers.kubernetes.cleanup import LaunchGuard
from sky.providers.kubernetes.instances import api_of, delete_pods, disown, list_pods, states_of
from sky.providers.kubernetes.manifests import GROUP_LABEL, WATCHDOG_FILE, Manifest, details_of, pod_names
from sky.providers.kubernetes.objects import Pod, Workload
from sky.providers.kubernetes.states import IMAGE_REMEDY, PodPhase, PodState, state_of_pod
from sky.remote.bootstrap import examine, install_on
from sky.remote.credentials import registry_login_of
from sky.remote.parallel import do_each, try_each
from sky.remote.render import RayConfig
from sky.remote.runtime.install import probe_gpus
from sky.remote.runtime.survey import OLDEST_GLIBC, survey
from sky.state.clusters import change_cluster
from sky.transport.connect import transport_to
from sky.transport.kubectl_command import typed_kubectl

_SCHEDULING_SECONDS = 30.0
_NEW_NODE_SECONDS = 900.0  # A new node or a new disk takes minutes.
_RETRY_SECONDS = 180.0
_START_SECONDS = 3600.0  # An image may have tens of gigabytes.
_OUTAGE_SECONDS = 120.0  # A wait in a queue outlasts an API server that is silent for this long.
_EXTEND_DEADLINE = """
read -r now _ < /proc/uptime
read -r _ action < "$0"
[ "$action" != unused ] || echo "$((${now%.*} + $1)) unused" > "$0"
"""


class _Adaptation(NamedTuple):
    """A way to meet a rule of the namespace, which only a refusal makes known."""

    refusal: str
    change: Callable[[Manifest], Manifest]
    notice: str


_ADAPTATIONS = (
    _Adaptation(
        r'violates PodSecurity "restricted',
        manifests.as_restricted,
        "The namespace allows only restricted pods, so these do not run as root. They run as user 1000, unless "
        "`pod_config` sets spec.securityContext.runAsUser.",
    ),
    _Adaptation(
        r"must specify .*limits\.|less than or equal to \w+ limit|No limit is specified",
        manifests.with_limits,
        "The namespace demands limits, so each pod is held to the CPUs and memory that it requests. "
        "--cpus and --memory raise them.",
    ),
)


def create(cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> list[Host]:
    kept = _clear_the_way(cluster, reporter)
    missing = [name for name in pod_names(cluster) if name not in kept]
    guard = LaunchGuard(api_of(cluster), cluster)
    try:
        if missing:
            reporter.step(f"Making the pods of {cluster.name}")
            _create_companions(cluster, guard)
            _create_pods(cluster, node_config_of(ray_config), missing, guard, reporter)
        pods = _await_running(cluster, guard, reporter)
    except (SkyError, KeyboardInterrupt):
        with suppress(SkyError):  # The guard, the pods' own deadline and `sky down` each remove what this cannot.
            guard.delete_with_all_it_owns()
            delete_pods(cluster, missing)
        raise
    hosts = [_host(cluster, pods[name]) for name in pod_names(cluster)]
    if not cluster.has_been_up:
        _require_usable_image(cluster, hosts[0])
    if cluster.offer.nodes[0].gpus and not details_of(cluster.offer).node_selector:
        _identify_gpus(cluster, hosts, reporter)
    if missing and cluster.has_been_up:
        _tell_of_new_pods(cluster, missing, reporter)
    return hosts


def _host(cluster: Cluster, pod: Pod) -> Host:
    address = next((entry["ip"] for entry in pod.status.pod_ips if "." in entry["ip"]), None)
    if address is None and len(cluster.offer.nodes) > 1:
        raise ProvisionError(
            "The pods have only IPv6 addresses, and nodes talk over IPv4. Use one node.", any_machine=True
        )
    return Host(
        login=Login(pod.name, namespace=details_of(cluster.offer).namespace),
        address=address,
        root=manifests.root_of(cluster),
        watchdog_file=WATCHDOG_FILE,
        setup_round=1 + zlib.crc32(pod.metadata.uid.encode()),
    )


def _require_usable_image(cluster: Cluster, head: Host) -> None:
    facts = survey(transport_to(head.login), head.root, head.python)
    lacking = list(facts.missing_tools)
    if facts.glibc is None or facts.glibc < OLDEST_GLIBC:
        lacking.append("glibc {}.{} or later, which Ray needs".format(*OLDEST_GLIBC))
    if lacking:
        image = details_of(cluster.offer).image
        raise ProvisionError(f"The image {image} lacks {' and '.join(lacking)}. {IMAGE_REMEDY}.", any_machine=True)


def _clear_the_way(cluster: Cluster, reporter: Reporter) -> set[str]:
    """Deletes the pods that are of no more use. Returns the names of the others."""
    details, names = details_of(cluster.offer), pod_names(cluster)
    disown(cluster)
    pods = list_pods(cluster)
    phases = {name: state_of_pod(pods.get(name)).phase for name in names}
    # A pod of a launch that never finished holds nothing, and a new one is under the new guard.
    usable = (
        name
        for name, phase in phases.items()
        if not phase.is_over and phase not in (PodPhase.TERMINATING, PodPhase.CANNOT_START)
    )
    kept = {name for name in usable if cluster.has_been_up}
    if details.queue and kept and len(kept) < len(names):
        if not details.state_mount:
            raise ProvisionError(
                f"Cluster {cluster.name} has lost a pod, and Kueue admits only whole groups. Save its results with "
                f"`sky cp`, run `sky down {cluster.name}`, and launch it again."
            )
        reporter.warn(f"Kueue admits only whole groups, so all pods of {cluster.name} are replaced, and its jobs end.")
        kept = set()
    delete_pods(cluster, [name for name in pods if name not in kept])
    return kept


def _create_companions(cluster: Cluster, guard: LaunchGuard) -> None:
    api, details = api_of(cluster), details_of(cluster.offer)
    for position, mount in enumerate(details.mounts):
        if mount.spec and not cluster.has_been_up:  # An empty claim must not stand in for one that was deleted.
            claim = manifests.claim_manifest(cluster, position)
            api.create([claim if mount.claim else guard.owning(claim)], action=f"make the claim for {mount.path}")
    if login := registry_login_of(cluster):
        api.delete("secrets", manifests.prefix_of(cluster))  # The password may have changed.
        api.create([guard.owning(manifests.secret_manifest(cluster, login))], action="store the registry login")
    if details.state_mount:
        with suppress(KubernetesError):  # Without it, `sky recover` finds the cluster only while it has pods.
            api.create([guard.owning(manifests.record_manifest(cluster))], action="store the cluster's record")


def _create_pods(cluster: Cluster, pod: Manifest, missing: list[str], guard: LaunchGuard, reporter: Reporter) -> None:
    api, untried = api_of(cluster), list(_ADAPTATIONS)
    if GROUP_LABEL in (labels := pod["metadata"]["labels"]):
        labels[GROUP_LABEL] += f"-{os.urandom(3).hex()}"  # Kueue never admits a group again that has finished.
    indexes = [index for index, name in enumerate(pod_names(cluster)) if name in missing]
    notices = []
    while True:
        try:
            api.create([guard.owning(manifests.pod_manifest(cluster, pod, at)) for at in indexes], action="make a pod")
            break
        except KubernetesError as error:
            adaptation = next((one for one in untried if re.search(one.refusal, error.complaint)), None)
            if adaptation is None:
                raise _refusal(cluster, error) from None
            untried.remove(adaptation)
            pod = adaptation.change(pod)
            notices.append(adaptation.notice)
    for notice in notices:
        reporter.warn(notice)


def _refusal(cluster: Cluster, error: KubernetesError) -> ProvisionError:
    namespace = api_of(cluster).namespace
    if quota := re.search(r"exceeded quota: (.*)", error.complaint):
        return ProvisionError(
            f"The quota of the namespace {namespace.name} refuses a pod ({quota[1]}). Ask for less, or end other "
            f"pods; `{typed_kubectl(namespace)} describe quota` shows what is in use."
        )
    if re.search(r"is invalid|BadRequest|error validating", error.complaint):
        return ProvisionError(f"{error} Correct `pod_config` or `labels`; --dryrun shows the pod.", any_machine=True)
    return error


def _await_running(cluster: Cluster, guard: LaunchGuard, reporter: Reporter) -> dict[str, Pod]:
    since: dict[tuple[str, PodPhase], float] = {}
    shown, answered_at, has_checked_kueue = "", time.monotonic(), False
    pods: dict[str, Pod] = {}
    for _ in polls(math.inf, pauses(0.3, 5, factor=1.15)):
        try:
            states = states_of(cluster, pods := list_pods(cluster))
            if guard.is_due_for_renewal:
                _renew(cluster, guard, [name for name, state in states.items() if state.phase == PodPhase.RUNNING])
        except KubernetesError:
            if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                raise
            continue
        answered_at = time.monotonic()
        if not has_checked_kueue:
            has_checked_kueue = True
            _warn_unless_queued(cluster, pods, reporter)
        if not (waiting := {name: state for name, state in states.items() if state.phase != PodPhase.RUNNING}):
            break
        for name, state in waiting.items():
            if answered_at - since.setdefault((name, state.phase), answered_at) >= _patience(cluster, states, state):
                raise _failure(cluster, name, state)
        name, state = next(iter(waiting.items()))
        reason = (
            f"pod {name} {state.text}{_kueues_reason(cluster, pods[name]) if state.phase == PodPhase.QUEUED else ''}"
        )
        if reason != shown:
            reporter.step(f"Waiting: {(shown := reason)}")
            change_cluster(cluster, reason=reason)
    return pods


def _patience(cluster: Cluster, states: dict[str, PodState], state: PodState) -> float:
    """The seconds for which a pod may stay in this phase."""
    details = details_of(cluster.offer)
    given = details.provision_seconds
    if state.phase == PodPhase.QUEUED:
        return math.inf if given is None else given
    if state.phase in (PodPhase.UNSCHEDULABLE, PodPhase.AWAITING_NODE):
        is_growing = details.has_autoscaler or any(one.phase == PodPhase.AWAITING_NODE for one in states.values())
        awaits_disk = any(mount.spec for mount in details.mounts) and not cluster.has_been_up
        usual = _NEW_NODE_SECONDS if is_growing or awaits_disk or details.queue else _SCHEDULING_SECONDS
        return usual if given is None else given
    return {PodPhase.STARTING: _START_SECONDS, PodPhase.RETRYING: _RETRY_SECONDS}.get(state.phase, 0)


def _failure(cluster: Cluster, name: str, state: PodState) -> ProvisionError:
    if state.phase in (PodPhase.QUEUED, PodPhase.UNSCHEDULABLE, PodPhase.AWAITING_NODE):
        return ProvisionError(
            f"Pod {name} {state.text}. Ask for less, or wait longer with --config kubernetes.provision_timeout=1h."
        )
    return ProvisionError(f"Pod {name} {state.text}.", any_machine=state.phase == PodPhase.CANNOT_START)


def _renew(cluster: Cluster, guard: LaunchGuard, running: list[str]) -> None:
    """Shows the guard, and the pods that already run, that the launch has not been killed."""
    guard.renew()
    command = ["sh", "-c", _EXTEND_DEADLINE, WATCHDOG_FILE, str(manifests.boot_seconds())]
    try_each(lambda name: transport_to(Login(name, namespace=api_of(cluster).namespace)).run(command), running)


def _warn_unless_queued(cluster: Cluster, pods: dict[str, Pod], reporter: Reporter) -> None:
    is_managed = any(
        pod.spec.scheduling_gates or "kueue.x-k8s.io/managed" in pod.metadata.labels for pod in pods.values()
    )
    if (queue := details_of(cluster.offer).queue) and not is_managed:
        reporter.warn(
            f"Kueue did not take the pods, so they bypass the queue {queue}. "
            "Its administrator must enable the `pod` integration for this namespace."
        )


def _kueues_reason(cluster: Cluster, pod: Pod) -> str:
    api, workload = api_of(cluster), None
    if group := pod.metadata.labels.get(GROUP_LABEL):
        with suppress(KubernetesError):
            workload = api.get("workloads.kueue.x-k8s.io", group, Workload)
    refusal = workload.status.condition("QuotaReserved", "False") if workload else None
    if refusal and "doesn't exist" in refusal.message:
        remedy = f"`{typed_kubectl(api.namespace)} get localqueues` lists the queues."
        raise ProvisionError(f"Kueue cannot admit the pods: {refusal.message}. {remedy}", any_machine=True)
    return f" ({refusal.message})" if refusal else ""


def _identify_gpus(cluster: Cluster, hosts: list[Host], reporter: Reporter) -> None:
    """Asks the pods what they were given, when no label has chosen their nodes."""
    expected, asked = cluster.offer.nodes[0].gpus, cluster.offer.request.accelerator

    def probe(host: Host) -> tuple[Gpu, ...]:
        transport, facts = transport_to(host.login), examine(host, Reporter())
        found = probe_gpus(transport, facts) or probe_gpus(transport, facts, install_on([host], [facts], reporter)[0])
        if len(found.gpus) != len(expected):  # The image may lack nvidia-smi, or see the node's other GPUs too.
            return expected
        if asked and asked.type and not all(matches(asked.type, gpu.type) for gpu in found.gpus):
            raise ProvisionError(
                f"Pod {host} was given {describe_gpus(found.gpus)}, not {asked.type}. "
                f"Give the label of the right nodes under kubernetes.gpus.{asked.type} in config.yaml."
            )
        return found.gpus

    reporter.step("Checking the GPUs")
    nodes = tuple(structs.replace(cluster.offer.nodes[0], gpus=gpus) for gpus in do_each(probe, hosts))
    if any(gpu.type == UNKNOWN_GPU for node in nodes for gpu in node.gpus):
        reporter.warn("Neither a node label nor nvidia-smi names the GPUs, so ask for them by number, as in --gpus 1.")
    change_cluster(cluster, offer=structs.replace(cluster.offer, nodes=nodes))


def _tell_of_new_pods(cluster: Cluster, names: list[str], reporter: Reporter) -> None:
    which = f"The pods of {cluster.name} are" if len(names) > 1 else f"Pod {names[0]} is"
    reporter.note(f"{which} new, so what was written outside a volume is gone, and setup runs again.")
