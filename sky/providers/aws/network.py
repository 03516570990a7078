"""A cluster's network on EC2: its subnet and interfaces, and its own security group and placement group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sky.model.reporter import Reporter
from sky.providers.aws.api import Api, AwsError, Json, filters, polls
from sky.providers.aws.catalog import describe_type
from sky.providers.aws.ledger import CONSISTENCY_SECONDS, AwsLedger
from sky.providers.cloud.provider import ProvisionError

GROUP_NOT_FOUND = ("InvalidGroup.NotFound", "InvalidSecurityGroupID.NotFound")
PLACEMENT_GROUP_NOT_FOUND = "InvalidPlacementGroup.Unknown"
_OUR_RULE = "sky"
_DELETE_SECONDS = 600


def usable_subnets(ec2: Api, vpc: str | None, subnet_ids: Sequence[str]) -> list[Json]:
    wanted: dict[str, str | list[str]] = {"subnet_id": list(subnet_ids)} if subnet_ids else {}
    if vpc or not subnet_ids:
        wanted["vpc_id"] = _vpc_id(ec2, vpc)
    if subnets := ec2.list("describe_subnets", "Subnets", Filters=filters(**wanted)):
        return subnets
    message = f"{ec2.region} has no subnet to use. Create one, or fix aws.vpc and aws.subnets in config.yaml."
    raise ProvisionError(message, "region", any_machine=True)


def choose_subnet(ec2: Api, provider: Json) -> Json:
    """Chooses a subnet in the zone that the `provider` section of the Ray cluster YAML names."""
    zone = provider["availability_zone"]
    subnets = usable_subnets(ec2, provider["vpc"], provider["subnets"])
    if not (in_zone := [s for s in subnets if s["AvailabilityZone"] == zone and s.get("CidrBlock")]):
        raise ProvisionError(f"There is no IPv4 subnet to use in {zone}. Create one.", "zone", any_machine=True)
    wants_public = not provider["use_internal_ips"]
    routes = _default_routes(ec2, in_zone)

    def reaches_internet(subnet: Json) -> bool:
        """A node needs an internet gateway if it has a public address, and another way out if it has none."""
        route = routes.get(subnet["SubnetId"]) if routes else None
        return route is not None and route.get("GatewayId", "").startswith("igw-") == wants_public

    def preference(subnet: Json) -> tuple[bool, bool, int]:
        is_likely = subnet.get("MapPublicIpOnLaunch") == wants_public
        return reaches_internet(subnet), is_likely, subnet["AvailableIpAddressCount"]

    best = max(in_zone, key=preference)
    # A subnet that config.yaml names is trusted, since its route may lead through a firewall.
    if wants_public and provider["vpc"] and not provider["subnets"] and routes and not reaches_internet(best):
        raise ProvisionError(
            f"No subnet of the VPC {provider['vpc']} in {zone} has a route to an internet gateway, so its nodes could "
            "not be reached. Add one, or set aws.use_internal_ips in config.yaml.",
            "zone",
            any_machine=True,
        )
    return best


def _default_routes(ec2: Api, subnets: list[Json]) -> dict[str, Json | None] | None:
    """Returns each subnet's route to the internet, or None if the route tables may not be read."""
    try:
        wanted = filters(vpc_id=sorted({subnet["VpcId"] for subnet in subnets}))
        tables = ec2.list("describe_route_tables", "RouteTables", Filters=wanted)
    except AwsError as error:
        if error.is_transient:
            raise
        return None  # A policy that was written for an earlier sky lacks this permission.
    routes = {}
    for table in tables:
        active = (route for route in table["Routes"] if route.get("State") != "blackhole")
        default = next((route for route in active if route.get("DestinationCidrBlock") == "0.0.0.0/0"), None)
        for link in table.get("Associations", ()):
            routes[table["VpcId"] if link.get("Main") else link.get("SubnetId")] = default
    # A subnet without a table of its own uses the VPC's main one.
    return {subnet["SubnetId"]: routes.get(subnet["SubnetId"], routes.get(subnet["VpcId"])) for subnet in subnets}


def connect(ledger: AwsLedger, provider: Json, request: Json, reporter: Reporter) -> Json:
    """Creates what the nodes' network needs, and returns the fields of RunInstances that use it."""
    subnet, tags = choose_subnet(ledger.ec2, provider), request["TagSpecifications"][0]["Tags"]
    _create_group(ledger, subnet["VpcId"], tags)
    open_ports(ledger, provider["security_group"]["IpPermissions"])
    group_id, is_public = ledger.state.group_id, not provider["use_internal_ips"]
    shared = {"SubnetId": subnet["SubnetId"], "Groups": [group_id], "DeleteOnTermination": True}
    primary = shared | {"DeviceIndex": 0}
    others: list[Json] = []
    fields: Json = {}
    if provider["efa"]:
        described = describe_type(ledger.ec2, request["InstanceType"])
        if cards := _efa_cards(described, is_public, reporter):
            with _unless_denied("EFA, so they talk over plain TCP", reporter):
                # EFA's traffic is not IP, so the rule that lets all IP traffic out does not cover it.
                peers = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}
                _change_rule(ledger, "authorize_security_group_egress", peers, harmless="InvalidPermission.Duplicate")
                primary |= {"InterfaceType": "efa"} if 0 in cards else {}
                efa_only = shared | {"DeviceIndex": 1, "InterfaceType": "efa-only"}
                others = [efa_only | {"NetworkCardIndex": card} for card in cards if card]
        # A reservation has already placed its machines.
        strategies = described.get("PlacementGroupInfo", {}).get("SupportedStrategies", ())
        if "cluster" in strategies and not ledger.cluster.offer.reservation:
            with _unless_denied("placement group", reporter):
                fields["Placement"] = {"GroupName": _create_placement_group(ledger, tags)}
    if not others:  # EC2 refuses this field beside a second interface, whatever its value.
        primary["AssociatePublicIpAddress"] = is_public
    return fields | {"NetworkInterfaces": [primary, *others]}


@contextmanager
def _unless_denied(lost: str, reporter: Reporter) -> Iterator[None]:
    """A policy that was written for an earlier sky lacks these permissions, and its launches must still work."""
    try:
        yield
    except AwsError as error:
        if not error.is_denial:
            raise
        reporter.warn(f"The nodes get no {lost}. {error}")


def _efa_cards(described: Json, is_public: bool, reporter: Reporter) -> range:
    """Returns the indexes of the network cards that get an EFA."""
    name, network = described["InstanceType"], described["NetworkInfo"]
    most = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1) if network.get("EfaSupported") else 0
    first = 1 if network.get("MaximumNetworkCards", 1) > most > 1 else 0  # Such a type keeps its first card for IP.
    cards = range(first, min(1, most) if is_public else first + most)
    if not most:
        reporter.warn(f"{name} has no EFA, so the nodes talk over plain TCP. Name a larger size with instance_type.")
    elif len(cards) < most:
        reporter.warn(
            f"The nodes get {len(cards)} of the {most} EFAs of {name}, since EC2 gives no public address to a node "
            "with several interfaces. For all of them, set aws.use_internal_ips in config.yaml."
        )
    return cards


def group_name(cluster_name: str, cluster_id: str) -> str:
    return f"sky-{cluster_name}-{cluster_id}"


def _create_placement_group(ledger: AwsLedger, tags: list[Json]) -> str:
    name, earlier = group_name(ledger.cluster.name, ledger.cluster.id), ledger.state.placement_group
    tagging = [{"ResourceType": "placement-group", "Tags": tags}]
    request = {"GroupName": name, "Strategy": "cluster", "TagSpecifications": tagging}
    ledger.change(placement_group=name)
    with ledger.sending("placement_group", is_repeat=earlier is not None):
        ledger.ec2.call_unless(["InvalidPlacementGroup.Duplicate"], "create_placement_group", **request)
    return name


def _create_group(ledger: AwsLedger, vpc_id: str, tags: list[Json]) -> None:
    request = {
        "GroupName": group_name(ledger.cluster.name, ledger.cluster.id),
        "Description": "The nodes of one sky cluster",
        "VpcId": vpc_id,
        "TagSpecifications": [{"ResourceType": "security-group", "Tags": tags}],
    }
    is_repeat = ledger.state.group_request is not None
    ledger.open("group_request", request)
    _send_group_request(ledger, request, is_repeat=is_repeat)


def open_ports(ledger: AwsLedger, permissions: list[Json]) -> None:
    """Makes sky's rules in the group match `permissions`. Rules that someone else added stay."""
    group_id = ledger.state.group_id
    assert group_id is not None
    rules = _await_group(ledger.ec2, group_id=group_id).get("IpPermissions", [])
    wanted = {_rule_key(rule, source) for rule in permissions for source in rule["IpRanges"]}
    present = {_rule_key(r, source): source.get("Description") for r in rules for source in r.get("IpRanges", ())}
    missing = [_rule(*key) for key in sorted(wanted - present.keys())]
    if not any(pair.get("GroupId") == group_id for rule in rules for pair in rule.get("UserIdGroupPairs", ())):
        missing.append({"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]})
    # Each rule has its own call, because a duplicate that a stale read hid would fail a whole batch.
    for rule in missing:
        _change_rule(ledger, "authorize_security_group_ingress", rule, harmless="InvalidPermission.Duplicate")
    for key in present.keys() - wanted:
        if present[key] == _OUR_RULE:
            _change_rule(ledger, "revoke_security_group_ingress", _rule(*key), harmless="InvalidPermission.NotFound")


def delete_groups(ledger: AwsLedger) -> None:
    if ledger.state.group_request and ledger.state.reads_may_be_stale:
        # A listing may not show the group yet, but EC2 refuses a second group of the same name at once.
        try:
            _send_group_request(ledger, ledger.state.group_request, is_repeat=True)
        except AwsError as error:
            if error.may_hide_earlier_call:
                raise
    tagged = ledger.ec2.list("describe_security_groups", "SecurityGroups", Filters=ledger.tag_filter)
    for group_id in {ledger.state.group_id, *(group["GroupId"] for group in tagged)} - {None}:
        _delete_when_unused(ledger.ec2, "delete_security_group", GroupId=group_id)
    if name := ledger.state.placement_group:
        _delete_when_unused(ledger.ec2, "delete_placement_group", GroupName=name)
    ledger.change(group_request=None, group_id=None, placement_group=None)


def _delete_when_unused(ec2: Api, operation: str, **group: str | None) -> None:
    for _ in polls(_DELETE_SECONDS, f"nothing to use the group {next(iter(group.values()))}"):
        try:
            ec2.call_unless((*GROUP_NOT_FOUND, PLACEMENT_GROUP_NOT_FOUND), operation, **group)
            return
        except AwsError as error:
            # Network interfaces outlive their instances briefly.
            if error.code not in ("DependencyViolation", "InvalidPlacementGroup.InUse"):
                raise


def _vpc_id(ec2: Api, vpc: str | None) -> str:
    if vpc is None:
        wanted = filters(is_default="true")
    else:
        wanted = [{"Name": "vpc-id" if vpc.startswith("vpc-") else "tag:Name", "Values": [vpc]}]
    found = ec2.list("describe_vpcs", "Vpcs", Filters=wanted)
    if len(found) == 1:
        return str(found[0]["VpcId"])
    cause = f"{len(found) or 'no'} VPCs called {vpc}" if vpc else "no default VPC"
    message = f"{ec2.region} has {cause}. Set aws.vpc in config.yaml to the id of one."
    raise ProvisionError(message, "region", any_machine=True)


def _send_group_request(ledger: AwsLedger, request: Json, *, is_repeat: bool) -> None:
    with ledger.sending("group_request", is_repeat=is_repeat):
        ledger.ec2.call_unless(["InvalidGroup.Duplicate"], "create_security_group", **request)
    # The group's id is stored only once reads show it, so that a later "not found" means deleted.
    group = _await_group(ledger.ec2, group_name=request["GroupName"], vpc_id=request["VpcId"])
    ledger.change(group_request=None, group_id=group["GroupId"])


def _await_group(ec2: Api, **wanted: str) -> Json:
    for _ in polls(CONSISTENCY_SECONDS, f"EC2 to list the security group {next(iter(wanted.values()))}"):
        if found := ec2.list("describe_security_groups", "SecurityGroups", Filters=filters(**wanted)):
            break
    group: Json = found[0]
    return group


def _change_rule(ledger: AwsLedger, operation: str, rule: Json, *, harmless: str) -> None:
    for _ in polls(CONSISTENCY_SECONDS, f"EC2 to know the security group {ledger.state.group_id}"):
        try:
            ledger.ec2.call(operation, GroupId=ledger.state.group_id, IpPermissions=[rule])
            return
        except AwsError as error:
            if error.code == harmless:
                return
            if error.code not in GROUP_NOT_FOUND:
                raise


def _rule_key(rule: Json, source: Json) -> tuple[str, int, int, str]:
    return rule["IpProtocol"], rule.get("FromPort", -1), rule.get("ToPort", -1), source["CidrIp"]


def _rule(protocol: str, first: int, last: int, source: str) -> Json:
    ranges = [{"CidrIp": source, "Description": _OUR_RULE}]
    return {"IpProtocol": protocol, "FromPort": first, "ToPort": last, "IpRanges": ranges}
