"""The life of a cluster's Compute Engine instances: create, observe, stop, delete and discover.

Every step may be interrupted and repeated. A node's name follows from its cluster, so nodes are found by name.
"""

import json
from collections import defaultdict
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import repeat

import msgspec
from google.cloud import compute_v1 as gce
from msgspec import structs

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, Host
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.providers.base import ObservedState
from sky.providers.cloud import polling
from sky.providers.cloud.discovery import recovered_cluster, recovered_offer
from sky.providers.cloud.hosts import boot_script, node_config_of, public_key, rented_host
from sky.providers.cloud.provider import ProvisionError, machine_of, zone_of
from sky.providers.gcp import api, config, network
from sky.providers.gcp.api import GcpError
from sky.providers.gcp.compute import NO_RETRY, Compute, finish_arrived_creates, is_in_progress, resolve_intents
from sky.providers.gcp.config import ClusterMetadata, node_names
from sky.providers.gcp.ledger import GcpLedger, GcpState
from sky.remote.render import RayConfig

Nodes = dict[str, gce.Instance]  # The key is the instance's name.

_TRIES_IF_THROTTLED = 6
_TRANSITION_SECONDS = 40 * 60  # Bare metal and machines with many GPUs are slow to start and to stop.
_STOPPED_STATES = ("TERMINATED", "STOPPED", "SUSPENDED")  # A TERMINATED instance keeps its disk, and can start again.
_END_REASONS = {"compute.instances.preempted": "GCP took back its spot nodes", "delete": "its nodes were deleted"}
_DELETE_COMMAND = r"""set -eo pipefail
ask() {
    curl -fsS -m 10 --noproxy '*' -H 'Metadata-Flavor: Google' \
        "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/$1"
}
token=$(ask service-accounts/default/token | sed -E 's/.*"access_token" *: *"([^"]*)".*/\1/')
api=${CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE:-https://compute.googleapis.com/compute/v1/}
url=${api%/}/$(ask zone)/instances/$(ask name)
curl -fsS -m 60 -X DELETE -H @- "$url" <<< "Authorization: Bearer $token"
"""
_NOTICE_COMMAND = r"""curl -fs -m 5 --noproxy '*' -H 'Metadata-Flavor: Google' \
    "http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1/instance/preempted" | grep -q TRUE
"""


# Creating and starting


def create(cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> list[Host]:
    provider, user = ray_config.data["provider"], ray_config.data["auth"]["ssh_user"]
    compute, ledger = Compute(cluster.account), GcpLedger(cluster)
    zone, names = provider["availability_zone"], node_names(cluster)
    finish_arrived_creates(ledger)
    nodes = _await_steady(compute, zone, names)
    missing = [name for name in names if name not in nodes]
    properties = _properties(cluster, compute, ray_config) if missing else None
    if provider["firewall_rules"]:
        reporter.step("Setting the firewall rules")
        network.ensure_rules(ledger, provider["firewall_project"] or compute.project, provider["firewall_rules"])
    policy = config.own_placement_policy(cluster)
    if properties is not None and policy and not network.ensure_placement_policy(ledger, policy, reporter):
        del properties.resource_policies
    stopped = [node for node in nodes.values() if node.status != "RUNNING"]
    try:
        if stopped:
            reporter.step(f"Starting {_count(len(stopped))} in {zone}")
            compute.run_all({f"start {node.name}": partial(_start, compute, zone, node) for node in stopped})
        if properties is not None:
            if cluster.has_been_up:
                reporter.warn(f"{', '.join(missing)} no longer exists, and is replaced by a node with an empty disk.")
            reporter.step(f"Creating {_count(len(missing))} in {zone}")
            _insert(compute, ledger, zone, missing, properties)
    except GcpError:
        # A cluster needs all its nodes, so those that did start would be billed for nothing.
        _stop_nodes(compute, zone, [node.name for node in stopped])
        raise
    nodes = _await_steady(compute, zone, names)
    ledger.change(instance_ids=ledger.state.instance_ids | _ids(nodes), deletes_itself=_can_delete_themselves(nodes))
    if lost := [name for name in names if name not in nodes or nodes[name].status != "RUNNING"]:
        raise ProvisionError(f"GCP reclaimed {', '.join(lost)} as soon as it had started.", "zone")
    return [_as_host(node, user, provider["use_internal_ips"]) for node in nodes.values()]


def _await_steady(compute: Compute, zone: str, names: list[str]) -> Nodes:
    """Waits until each node that exists is either running or stopped."""
    for _ in polling.polls(_TRANSITION_SECONDS, repeat(2)):
        nodes = compute.nodes(zone, names)
        changing = [node for node in nodes.values() if node.status not in ("RUNNING", *_STOPPED_STATES)]
        if not changing:
            return nodes
    raise ProvisionError(f"{changing[0].name} is stuck in the state {changing[0].status}. Retry later.", "zone")


def _start(compute: Compute, zone: str, node: gce.Instance) -> gce.Operation:
    start = compute.instances.resume_unary if node.status == "SUSPENDED" else compute.instances.start_unary
    return start(project=compute.project, zone=zone, instance=node.name, **NO_RETRY)


def _properties(cluster: Cluster, compute: Compute, ray_config: RayConfig) -> gce.InstanceProperties:
    properties: gce.InstanceProperties = gce.InstanceProperties.from_json(json.dumps(node_config_of(ray_config)))
    _pin_image(cluster, compute, properties.disks[0].initialize_params)
    user = ray_config.data["auth"]["ssh_user"]
    delete_command = _DELETE_COMMAND if properties.service_accounts else ""
    install_driver = ray_config.data["provider"]["install_driver"]
    metadata = {
        "ssh-keys": f"{user}:{public_key()}",
        "startup-script": boot_script(cluster, user, delete_command, _NOTICE_COMMAND, install_driver=install_driver),
        config.METADATA_KEY: config.metadata_of(cluster, ray_config.data["provider"]["firewall_project"]),
    }
    properties.metadata.items.extend(gce.Items(key=key, value=value) for key, value in metadata.items())
    return properties


def _pin_image(cluster: Cluster, compute: Compute, disk: gce.AttachedDiskInitializeParams) -> None:
    """Replaces an image family with its current image, and makes the disk large enough for that image."""
    remedy = "Set image_id in the task, or gcp.images in config.yaml, to a current image or family."
    path = config.IMAGE_PATH.fullmatch(disk.source_image)
    if path is None:
        raise ProvisionError(f"{disk.source_image} is not like projects/PROJECT/global/images/NAME. {remedy}")
    if path["family"]:
        look_up = partial(compute.images.get_from_family, project=path["project"], family=path["name"], **NO_RETRY)
    else:
        look_up = partial(compute.images.get, project=path["project"], image=path["name"], **NO_RETRY)
    image = api.call_if_found(f"look up the image {disk.source_image}", look_up)
    if image is None:
        raise ProvisionError(f"GCP has no image {disk.source_image}. {remedy}")
    machine = machine_of(cluster.offer)
    if image.architecture in ("ARM64", "X86_64") and (image.architecture == "ARM64") != (machine.arch == "aarch64"):
        raise ProvisionError(f"The image is for {image.architecture}, which {machine.instance_type} is not. {remedy}")
    if cluster.offer.request.disk_size and disk.disk_size_gb < image.disk_size_gb:
        raise ProvisionError(
            f"The image {image.name} needs a larger disk. Set disk_size to {image.disk_size_gb} or more."
        )
    disk.disk_size_gb = max(disk.disk_size_gb, image.disk_size_gb)
    disk.source_image = f"projects/{path['project']}/global/images/{image.name}"


def _insert(
    compute: Compute, ledger: GcpLedger, zone: str, names: list[str], properties: gce.InstanceProperties
) -> None:
    """Creates all the named nodes or none."""
    resource = gce.BulkInsertInstanceResource(
        count=len(names),
        min_count=len(names),
        instance_properties=properties,
        per_instance_properties={name: gce.BulkInsertInstanceResourcePerInstanceProperties() for name in names},
    )

    def request(request_id: str) -> gce.Operation:
        message = gce.BulkInsertInstanceRequest(
            project=compute.project, zone=zone, request_id=request_id, bulk_insert_instance_resource_resource=resource
        )
        return compute.instances.bulk_insert_unary(message, **NO_RETRY)

    action = f"create {len(names)}x {properties.machine_type} in {zone}"
    ledger.change(asked_for_nodes=True)
    for tries, pause in enumerate(pauses(1, 20), start=1):
        operation = compute.start_create(ledger, "nodes", zone, action, request)
        failure = compute.finish_create(ledger, "nodes", action, operation)
        if failure is None:
            return
        if not failure.is_throttling or tries == _TRIES_IF_THROTTLED:
            raise failure
        polling.sleep(pause)


def _as_host(node: gce.Instance, user: str, use_internal_ips: bool) -> Host:
    interface = node.network_interfaces[0]
    public = next((access.nat_i_p for access in interface.access_configs if not use_internal_ips), None)
    return rented_host(
        instance_id=f"gcp-{node.id}",
        user=user,
        address=public or interface.network_i_p,
        private_address=interface.network_i_p,
        proxy_jump=config.read_config().proxy_jump,
    )


def _count(nodes: int) -> str:
    return f"{nodes} node{'s' * (nodes > 1)}"


def _ids(nodes: Nodes) -> dict[str, str]:
    return {name: str(node.id) for name, node in nodes.items()}


def _can_delete_themselves(nodes: Nodes) -> bool:
    return all(node.service_accounts for node in nodes.values())


# Observing


def observe(cluster: Cluster) -> ObservedState:
    state, zone, names = GcpLedger(cluster).state, zone_of(cluster.offer), node_names(cluster)
    # The intent is checked before the listing, or a create that finished between the two would be missed by both.
    if not zone or ("nodes" in state.intents and is_in_progress(state.intents["nodes"])):
        return ObservedState(ClusterStatus.INIT, "its nodes are being created")
    compute = Compute(cluster.account)
    if nodes := compute.nodes(zone, names):
        return _state_of(names, nodes)
    if not state.asked_for_nodes and not cluster.has_been_up:
        return ObservedState(ClusterStatus.INIT, "its nodes have not been created")
    return _ended_state(compute, zone, state.instance_ids.get(names[0]))


def _state_of(names: list[str], nodes: Nodes) -> ObservedState:
    """Returns the state of a cluster that should have the nodes `names`, and has at least one of them."""
    if gone := [name for name in names if name not in nodes]:
        return ObservedState(ClusterStatus.INIT, f"{len(gone)} of its {len(names)} nodes are gone: {', '.join(gone)}")
    states = {n: "stopped" if node.status in _STOPPED_STATES else node.status.lower() for n, node in nodes.items()}
    if set(states.values()) == {"running"}:
        return ObservedState(ClusterStatus.UP)
    if set(states.values()) == {"stopped"}:
        times = [t for node in nodes.values() for t in (node.last_stop_timestamp, node.last_suspended_timestamp) if t]
        return ObservedState(ClusterStatus.STOPPED, since=max(map(_epoch, times), default=None))
    reason = ", ".join(f"{name} is {state}" for name, state in states.items() if state != "running")
    return ObservedState(ClusterStatus.INIT, reason)


def _ended_state(compute: Compute, zone: str, head_id: str | None) -> ObservedState:
    with suppress(GcpError):  # The cluster has ended even if the cause and the time cannot be read.
        operations = compute.operations(zone, f'targetId = "{head_id}"') if head_id else []
        for kind, reason in _END_REASONS.items():
            if ends := [each.end_time for each in operations if each.operation_type == kind and each.end_time]:
                return ObservedState(ClusterStatus.ENDED, reason, max(map(_epoch, ends)))
    return ObservedState(ClusterStatus.ENDED, "its nodes no longer exist")


def _epoch(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


# Stopping and deleting


def stop(cluster: Cluster, reporter: Reporter) -> None:
    reporter.step("Stopping the nodes")
    resolve_intents(GcpLedger(cluster))
    if zone := zone_of(cluster.offer):
        _stop_nodes(Compute(cluster.account), zone, node_names(cluster))


def release(cluster: Cluster, reporter: Reporter) -> None:
    ledger = GcpLedger(cluster)
    reporter.step("Deleting the nodes")
    try:
        resolve_intents(ledger)
        if zone := zone_of(cluster.offer):
            _delete_nodes(Compute(cluster.account), zone, node_names(cluster))
        reporter.step("Deleting the firewall rules")
        network.delete_rules(ledger)
        network.delete_placement_policy(ledger)
    except GcpError:
        # A launch that never requested anything can be forgotten, even while GCP still refuses every call.
        state = ledger.state
        if state.asked_for_nodes or state.firewall_project or state.placement_policy or cluster.has_been_up:
            raise


def _stop_nodes(compute: Compute, zone: str, names: list[str]) -> None:
    if names:
        running = [node for node in compute.nodes(zone, names).values() if node.status not in _STOPPED_STATES]
        compute.run_all({f"stop {node.name}": partial(_stop_node, compute, zone, node) for node in running})


def _stop_node(compute: Compute, zone: str, node: gce.Instance) -> gce.Operation:
    request = gce.StopInstanceRequest(project=compute.project, zone=zone, instance=node.name)
    if any(disk.type_ == "SCRATCH" for disk in node.disks):
        request.discard_local_ssd = True
    return compute.instances.stop_unary(request, **NO_RETRY)


def _delete_nodes(compute: Compute, zone: str, names: list[str]) -> None:
    if nodes := compute.nodes(zone, names):
        delete = partial(compute.instances.delete_unary, project=compute.project, zone=zone, **NO_RETRY)
        compute.run_all({f"delete {name}": partial(delete, instance=name) for name in nodes})
        if left := compute.nodes(zone, names):
            raise SkyError(f"GCP still has {', '.join(left)} in {zone} after deleting it. Run `sky down` again.")


# Discovering


def discover(reporter: Reporter) -> list[Cluster]:
    project, silent = api.project(), set[str]()
    reporter.step(f"Looking for clusters in the GCP project {project}")
    groups: defaultdict[tuple[str, str], Nodes] = defaultdict(dict)
    for zone, found in api.across_zones(project, "instances", f"labels.{config.ID_LABEL}:*", silent):
        node = gce.Instance.from_json(json.dumps(found), ignore_unknown_fields=True)
        groups[zone, node.labels[config.ID_LABEL]][node.name] = node
    if silent:
        reporter.warn(f"Clusters may be missing from this list: {', '.join(sorted(silent))} did not answer.")
    clusters = []
    for (zone, _), nodes in groups.items():
        if cluster := _rebuild(project, zone, nodes):
            clusters.append(cluster)
        else:
            reporter.warn(f"{', '.join(nodes)} in {zone} has sky's labels, but is not a node that sky can take over.")
    return clusters


def _rebuild(project: str, zone: str, labelled: Nodes) -> Cluster | None:
    metadata = next(filter(None, map(_metadata_in, labelled.values())), None)
    if metadata is None or metadata.machine is None:
        return None
    cluster = recovered_cluster(
        recovered_offer("gcp", zone, metadata.machine, metadata.num_nodes, metadata.request, prefix=metadata.prefix),
        cluster_id=metadata.id,
        name=metadata.name,
        launched_at=metadata.launched_at,
        account=project,
        owner=metadata.owner,
    )
    names = node_names(cluster)
    # A clone made in the console has the same labels and metadata, so only the expected names count.
    nodes = {name: labelled[name] for name in names if name in labelled}
    if not nodes:
        return None
    state = GcpState(
        instance_ids=_ids(nodes),
        asked_for_nodes=True,
        firewall_project=metadata.firewall_project,
        deletes_itself=_can_delete_themselves(nodes),
        placement_policy=metadata.prefix if _is_placed_by(metadata.prefix, nodes) else None,
    )
    seen = _state_of(names, nodes)
    return structs.replace(cluster, status=seen.status, reason=seen.reason, provider_state=msgspec.to_builtins(state))


def _is_placed_by(policy: str, nodes: Nodes) -> bool:
    return any(url.rpartition("/")[2] == policy for node in nodes.values() for url in node.resource_policies)


def _metadata_in(node: gce.Instance) -> ClusterMetadata | None:
    text = next((item.value for item in node.metadata.items if item.key == config.METADATA_KEY), "")
    try:
        return msgspec.json.decode(text, type=ClusterMetadata)
    except msgspec.DecodeError:
        return None
