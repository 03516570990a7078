"""The life of a cluster's EC2 instances: create, observe, stop, terminate and discover.

Every step may be interrupted and repeated. EC2's reads are eventually consistent, so an instance that is not listed
counts as ended only once `CONSISTENCY_SECONDS` have passed since the latest create.
"""

import base64
import re
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import partial
from typing import Literal

import msgspec
import yaml
from msgspec import structs

from sky.model.cluster import Cluster, Host
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.resources import PortRange, Resources
from sky.model.states import ClusterStatus
from sky.providers.aws import catalog, network
from sky.providers.aws.api import Api, AwsError, Json, account, enabled_regions, filters, polls
from sky.providers.aws.config import ID_TAG, NAME_TAG, OWNER_TAG, PORTS_TAG, SSH_USER_TAG, read_config, tags_of
from sky.providers.aws.ledger import CONSISTENCY_SECONDS, AwsLedger, AwsState
from sky.providers.base import ObservedState
from sky.providers.cloud.discovery import recovered_cluster, recovered_offer, search_regions
from sky.providers.cloud.hosts import boot_limit, boot_script, node_config_of, public_key, rented_host
from sky.providers.cloud.provider import ProvisionError, machine_of
from sky.remote.render import RayConfig

_SHUTDOWN_SECONDS = 1800  # Bare-metal and large GPU instances take many minutes.
_ENDED_STATES = ("shutting-down", "terminated")
_STOPPED_STATES = ("stopping", "stopped")
_SHUTDOWN_CAUSES = {
    "Server.SpotInstanceTermination": "AWS reclaimed the spot capacity",
    "Client.InstanceInitiatedShutdown": "switched off from within",
    "Client.UserInitiatedShutdown": "switched off through EC2",
}
# cloud-init runs user data only once, but it runs the scripts in this folder at every boot, the first included.
_PER_BOOT_SCRIPT = "/var/lib/cloud/scripts/per-boot/sky.sh"
_NOTICE_COMMAND = """base=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254}
token=$(curl -fsS -m 5 --noproxy '*' -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$base/latest/api/token") &&
curl -fs -m 5 --noproxy '*' -H @- "$base/latest/meta-data/spot/instance-action" <<< "X-aws-ec2-metadata-token: $token"
"""


# Creating and starting


def create(cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> list[Host]:
    ledger = AwsLedger(cluster)
    _resolve_launch(ledger)
    if not cluster.has_been_up and len(_alive(_await_recorded(ledger))) < len(ledger.state.instance_ids):
        # The launch was abandoned, and some of its nodes have reached their boot deadline.
        _terminate(ledger, reporter)
        ledger.change(instance_ids=())
    if not ledger.state.instance_ids:
        _launch(ledger, ray_config, reporter)
    elif ledger.state.group_id:
        network.open_ports(ledger, ray_config.data["provider"]["security_group"]["IpPermissions"])
    return [_as_host(instance, ray_config) for instance in _await_running(ledger, reporter)]


def _launch(ledger: AwsLedger, ray_config: RayConfig, reporter: Reporter) -> None:
    provider, request = ray_config.data["provider"], node_config_of(ray_config)
    reporter.step(f"Asking EC2 for {request['InstanceType']} in {provider['availability_zone']}")
    if ledger.cluster.offer.request.network_tier == "best" and not provider["efa"]:
        reporter.warn("network_tier has no effect on a single node on AWS.")
    image = catalog.find_image(ledger.ec2, request["ImageId"])
    if (arch := image.get("Architecture")) and (arch == "arm64") != (
        machine_of(ledger.cluster.offer).arch == "aarch64"
    ):
        raise ProvisionError(f"The image is for {arch}, which {request['InstanceType']} is not. Correct image_id.")
    _fit_disk_to_image(request["BlockDeviceMappings"][0], image, reporter)
    request |= network.connect(ledger, provider, request, reporter)
    count = ray_config.data["max_workers"] + 1
    request |= {
        "ImageId": image["ImageId"],
        "MinCount": count,
        "MaxCount": count,
        "UserData": _user_data(ledger.cluster, ray_config.data["auth"]["ssh_user"]),
        "ClientToken": str(uuid.uuid4()),
    }
    _send_launch(ledger, request, is_repeat=False)


def _fit_disk_to_image(disk: Json, image: Json, reporter: Reporter) -> None:
    root = disk["DeviceName"] = image["RootDeviceName"]
    sizes = (d.get("Ebs", {}).get("VolumeSize", 0) for d in image["BlockDeviceMappings"] if d["DeviceName"] == root)
    if (least := max(sizes, default=0)) > disk["Ebs"]["VolumeSize"]:
        reporter.warn(f"The image needs a disk of {least} GiB, so it gets that and not {disk['Ebs']['VolumeSize']}.")
        disk["Ebs"]["VolumeSize"] = least


def _user_data(cluster: Cluster, user: str) -> str:
    """The login key travels in the user data, so that there is no EC2 key pair to leave behind."""
    script = base64.b64encode(boot_script(cluster, user, notice_command=_NOTICE_COMMAND).encode()).decode()
    file = {"path": _PER_BOOT_SCRIPT, "permissions": "0755", "encoding": "b64", "content": script}
    return "#cloud-config\n" + yaml.safe_dump({"ssh_authorized_keys": [public_key()], "write_files": [file]})


def _send_launch(ledger: AwsLedger, request: Json, *, is_repeat: bool) -> None:
    ledger.open("launch_request", request)
    with ledger.sending("launch_request", is_repeat=is_repeat):
        for _ in polls(CONSISTENCY_SECONDS, "EC2 to know the new groups"):
            try:
                _record_launch(ledger, ledger.ec2.call("run_instances", **request)["Instances"])
                return
            except AwsError as error:
                if is_repeat or error.code not in (*network.GROUP_NOT_FOUND, network.PLACEMENT_GROUP_NOT_FOUND):
                    raise


def _resolve_launch(ledger: AwsLedger) -> None:
    """Closes the launch intent if one is open. Afterwards its instances are recorded, or there are none."""
    if (request := ledger.state.launch_request) is None:
        return
    may_be_stale = ledger.state.reads_may_be_stale
    found = [instance for instance in _tagged(ledger) if instance.get("ClientToken") == request["ClientToken"]]
    if len(found) == request["MinCount"] or not may_be_stale:
        _record_launch(ledger, found)
        return
    # The listing proves nothing yet. Repeating the token makes EC2 say what it did, or do it now.
    try:
        _send_launch(ledger, request, is_repeat=True)
    except AwsError as error:
        if error.may_hide_earlier_call:
            raise


def _record_launch(ledger: AwsLedger, instances: list[Json]) -> None:
    ledger.change(launch_request=None, instance_ids=tuple(_ids(_in_launch_order(instances))))


def _await_running(ledger: AwsLedger, reporter: Reporter) -> list[Json]:
    reporter.step(f"Waiting for EC2 to start {_machines(ledger)}")
    started: set[str] = set()
    for _ in polls(boot_limit(machine_of(ledger.cluster.offer)), "the nodes to start"):
        found = _await_recorded(ledger)
        if len(_alive(found)) < len(ledger.state.instance_ids):
            raise _lost_nodes_error(ledger, found)
        if (running := sum(_state(instance) == "running" for instance in found)) == len(found):
            break
        reporter.progress(f"{running} of {len(found)} running")
        stopped = _ids(instance for instance in found if _state(instance) == "stopped")
        if to_start := [instance_id for instance_id in stopped if instance_id not in started]:
            started.update(_start(ledger, to_start))
    return found


def _machines(ledger: AwsLedger) -> str:
    offer = ledger.cluster.offer
    return f"{len(offer.nodes)}x {machine_of(offer).instance_type} in {offer.infra}"


def _start(ledger: AwsLedger, instance_ids: list[str]) -> list[str]:
    """Returns the ids of the instances that are now starting."""
    if ledger.cluster.has_been_up:
        # If this start is abandoned, the boot deadline must not delete the disks.
        _set_shutdown_behavior(ledger, instance_ids, "stop")
    reply = ledger.ec2.call_unless(["IncorrectInstanceState"], "start_instances", InstanceIds=instance_ids)
    return [] if reply is None else instance_ids


def _lost_nodes_error(ledger: AwsLedger, found: list[Json]) -> ProvisionError:
    name, total = ledger.cluster.name, len(ledger.state.instance_ids)
    cause = _shutdown_cause(found) or "no cause given"
    loss = f"{total - len(_alive(found))} of the {total} nodes of {name} ended ({cause})."
    remedy = f" Take the rest down with `sky down {name}`, and launch again." if ledger.cluster.has_been_up else ""
    return ProvisionError(loss + remedy, "zone")


def _as_host(instance: Json, ray_config: RayConfig) -> Host:
    private = instance["PrivateIpAddress"]
    public = None if ray_config.data["provider"]["use_internal_ips"] else instance.get("PublicIpAddress")
    return rented_host(
        instance_id=instance["InstanceId"],
        user=tags_of(instance).get(SSH_USER_TAG) or ray_config.data["auth"]["ssh_user"],
        address=public or private,
        private_address=private,
        proxy_jump=read_config().proxy_jump,
    )


# Observing


def observe(cluster: Cluster) -> ObservedState:
    ledger = AwsLedger(cluster)
    state, may_be_stale = ledger.state, ledger.state.reads_may_be_stale
    found = _recorded(ledger) if state.instance_ids else _alive(_tagged(ledger))
    total = len(state.instance_ids or cluster.offer.nodes)
    if len(found) < total and may_be_stale:
        return ObservedState(ClusterStatus.INIT, "EC2 does not list all its nodes yet")
    if not found:
        if not (state.instance_ids or state.launch_request):
            return ObservedState(ClusterStatus.INIT, "its nodes have not been created")
        _require_same_account(cluster)
    if not (left := _alive(found)):
        reason = _shutdown_cause(found) or "EC2 no longer has its nodes"
        return ObservedState(ClusterStatus.ENDED, reason, _shutdown_time(found))
    if len(left) < total:
        cause = _shutdown_cause(instance for instance in found if _state(instance) in _ENDED_STATES)
        loss = f"{total - len(left)} of its {total} nodes ended"
        return ObservedState(ClusterStatus.INIT, f"{loss}: {cause}" if cause else loss)
    counts = Counter(map(_state, left))
    if counts.keys() <= set(_STOPPED_STATES):
        return ObservedState(ClusterStatus.STOPPED, _shutdown_cause(left), _shutdown_time(left))
    if counts.keys() == {"running"}:
        return ObservedState(ClusterStatus.UP)
    return ObservedState(ClusterStatus.INIT, "its nodes: " + ", ".join(f"{n} {name}" for name, n in counts.items()))


def _require_same_account(cluster: Cluster) -> None:
    """Another account's credentials find no instances, which must not be read as the cluster's end."""
    if cluster.account and (current := account()) != cluster.account:
        raise SkyError(
            f"Cluster {cluster.name} is in the AWS account {cluster.account}, and these credentials are of {current}. "
            "Switch back, for example with AWS_PROFILE."
        )


def _shutdown_cause(instances: Iterable[Json]) -> str | None:
    reasons = (i.get("StateReason", {}) for i in instances if _state(i) in (*_ENDED_STATES, *_STOPPED_STATES))
    causes = (_SHUTDOWN_CAUSES.get(reason.get("Code", ""), reason.get("Message")) for reason in reasons)
    return "; ".join(dict.fromkeys(filter(None, causes))) or None


def _shutdown_time(instances: list[Json]) -> float | None:
    """EC2 gives the time of a shutdown only inside a sentence, and not for every cause."""
    times = [re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", i.get("StateTransitionReason") or "") for i in instances]
    return max((datetime.fromisoformat(t[0]).replace(tzinfo=UTC).timestamp() for t in times if t), default=None)


# Stopping and terminating


def prepare_autostop(cluster: Cluster) -> None:
    """Tells EC2 whether to stop or terminate an instance that shuts itself down. Spot instances always terminate."""
    if not cluster.offer.request.use_spot:
        ledger = AwsLedger(cluster)
        down = cluster.autostop and cluster.autostop.down and cluster.autostop.idle_minutes is not None
        _set_shutdown_behavior(ledger, ledger.state.instance_ids, "terminate" if down else "stop")


def stop(cluster: Cluster, reporter: Reporter) -> None:
    ledger = AwsLedger(cluster)
    reporter.step("Stopping the nodes")
    _resolve_launch(ledger)
    for _ in polls(_SHUTDOWN_SECONDS, "the nodes to stop"):
        left = [instance for instance in _alive(_await_recorded(ledger)) if _state(instance) != "stopped"]
        if not left:
            return
        # An instance that is still pending cannot be stopped.
        if running := _ids(instance for instance in left if _state(instance) == "running"):
            ledger.ec2.call("stop_instances", InstanceIds=running)


def release(cluster: Cluster, reporter: Reporter) -> None:
    ledger = AwsLedger(cluster)
    if not cluster.has_been_up and ledger.state.is_empty:
        return  # Nothing was created, and EC2 may be refusing every call.
    _resolve_launch(ledger)
    _terminate(ledger, reporter)
    network.delete_groups(ledger)


def _terminate(ledger: AwsLedger, reporter: Reporter) -> None:
    """Returns once the instances are gone, because until then they hold quota and their security group."""
    for _ in polls(_SHUTDOWN_SECONDS, "the nodes to terminate"):
        left = [i for i in (*_await_recorded(ledger), *_tagged(ledger)) if _state(i) != "terminated"]
        if not left:
            return
        reporter.step("Terminating the nodes")
        # Each instance has its own call, because one id that EC2 does not know fails a whole batch.
        for instance_id in dict.fromkeys(_ids(_alive(left))):
            ledger.ec2.call_unless(["InvalidInstanceID.NotFound"], "terminate_instances", InstanceIds=[instance_id])


def _set_shutdown_behavior(ledger: AwsLedger, ids: Iterable[str], behavior: Literal["stop", "terminate"]) -> None:
    for instance_id in ids:
        ledger.ec2.call(
            "modify_instance_attribute", InstanceId=instance_id, InstanceInitiatedShutdownBehavior={"Value": behavior}
        )


# Discovering


def discover(reporter: Reporter) -> list[Cluster]:
    """Searches every enabled region, since config.yaml may have allowed others when a cluster was launched."""
    search = partial(_clusters_in, account_id=account(), reporter=reporter)
    clusters, failures = search_regions(enabled_regions(), search, "Looking for clusters on AWS", reporter)
    for failure in failures.values():
        reporter.warn(f"Clusters may be missing from this list. {failure}")
    return clusters


def _clusters_in(region: str, account_id: str, reporter: Reporter) -> list[Cluster]:
    ec2, ours = Api("ec2", region), filters(tag_key=ID_TAG)
    nodes = defaultdict(list)
    for instance in _alive(_describe(ec2, ours)):
        nodes[tags_of(instance)[ID_TAG]].append(instance)
    groups = {tags_of(g)[ID_TAG]: g for g in ec2.list("describe_security_groups", "SecurityGroups", Filters=ours)}
    for cluster_id in groups.keys() - nodes.keys():
        group_id, name = groups[cluster_id]["GroupId"], tags_of(groups[cluster_id]).get(NAME_TAG)
        reporter.note(
            f"Cluster {name} has no nodes, but its security group remains. It costs nothing; to remove it, run "
            f"`aws ec2 delete-security-group --region {region} --group-id {group_id}`."
        )
    return [
        _rebuild(ec2, account_id, instances, groups.get(cluster_id, {}).get("GroupId"))
        for cluster_id, instances in nodes.items()
    ]


def _rebuild(ec2: Api, account_id: str, instances: list[Json], group_id: str | None) -> Cluster:
    head, tags = instances[0], tags_of(instances[0])
    machine = catalog.find_machine(ec2, head["InstanceType"])
    ranges = (text.split("-") for text in tags.get(PORTS_TAG, "").split())
    request = Resources(
        instance_type=machine.instance_type,
        image_id=head["ImageId"],
        use_spot=head.get("InstanceLifecycle") == "spot",
        ports=tuple(PortRange(first=int(ends[0]), last=int(ends[-1])) for ends in ranges),
    )
    cluster = recovered_cluster(
        recovered_offer("aws", head["Placement"]["AvailabilityZone"], machine, len(instances), request),
        cluster_id=tags[ID_TAG],
        name=tags.get(NAME_TAG, tags[ID_TAG]),
        launched_at=head["LaunchTime"].timestamp(),
        account=account_id,
        owner=tags.get(OWNER_TAG),
    )
    is_stopped = all(_state(instance) in _STOPPED_STATES for instance in instances)
    status = ClusterStatus.STOPPED if is_stopped else ClusterStatus.INIT
    ours = network.group_name(cluster.name, cluster.id)
    placement_group = ours if head["Placement"].get("GroupName") == ours else None
    state = AwsState(group_id=group_id, instance_ids=tuple(_ids(instances)), placement_group=placement_group)
    return structs.replace(cluster, status=status, provider_state=msgspec.to_builtins(state))


# Listing


def _await_recorded(ledger: AwsLedger) -> list[Json]:
    """Waits until the listing of the recorded instances can be trusted. An instance that it lacks has ended."""
    for _ in polls(2 * CONSISTENCY_SECONDS, "EC2 to list the new nodes"):
        may_be_stale = ledger.state.reads_may_be_stale
        found = _recorded(ledger)
        if len(found) == len(ledger.state.instance_ids) or not may_be_stale:
            break
    return found


def _recorded(ledger: AwsLedger) -> list[Json]:
    """Lists the instances in the ledger. It uses a filter because InstanceIds fails if any id is unknown."""
    ids = list(ledger.state.instance_ids)
    return _describe(ledger.ec2, filters(instance_id=ids)) if ids else []


def _tagged(ledger: AwsLedger) -> list[Json]:
    return _describe(ledger.ec2, ledger.tag_filter)


def _describe(ec2: Api, wanted: list[Json]) -> list[Json]:
    reservations = ec2.list("describe_instances", "Reservations", Filters=wanted, MaxResults=1000)
    return _in_launch_order(instance for reservation in reservations for instance in reservation["Instances"])


def _in_launch_order(instances: Iterable[Json]) -> list[Json]:
    return sorted(instances, key=lambda instance: (instance.get("AmiLaunchIndex", 0), instance["InstanceId"]))


def _alive(instances: Iterable[Json]) -> list[Json]:
    return [instance for instance in instances if _state(instance) not in _ENDED_STATES]


def _ids(instances: Iterable[Json]) -> list[str]:
    return [instance["InstanceId"] for instance in instances]


def _state(instance: Json) -> str:
    return str(instance["State"]["Name"])
