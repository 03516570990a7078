"""Brings a cluster's hosts up, and starts, inspects and ends our processes on each.

The installer is slow to load, so it is imported on use: a plan, a stop or a copy installs nothing.
"""

import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

from msgspec import json, structs

from sky.model.cluster import REVISION, Cluster, Host, Node, Offer, RosterEntry
from sky.model.errors import ClusterNotUpError, InvalidInputError, SkyError
from sky.model.host_facts import HostFacts
from sky.model.host_names import name_hosts
from sky.model.reporter import Meter, Reporter
from sky.protocol.messages import Describe, Description, Done, Resume, SetAutostop
from sky.protocol.node_config import AllocationPlan, Endpoint, NodeConfig
from sky.remote.credentials import credentials_of
from sky.remote.parallel import do_each
from sky.remote.render import RayConfig
from sky.remote.runtime.survey import findings, survey
from sky.remote.session import Session
from sky.state.clusters import change_cluster
from sky.state.config import read_settings
from sky.task.options import LONGEST_GRACE_SECONDS
from sky.transport.connect import transport_to

# `stop` keeps all files; `end` keeps results and logs; `delete` keeps nothing.
Ending = Literal["stop", "end", "delete"]
_TIME_LIMIT = 120
_IN_A_SCOPE = 'scope="systemd-run --user --scope --quiet"; $scope true 2>/dev/null || scope=; exec $scope "$@"'
_INSPECT = """
"$2" -I -c 'import msgspec, sky' 2>/dev/null && echo has_runtime
[ -d "${1%/*}" ] && echo has_folder
[ -f "$1/node.json" ] && echo has_config
[ -f "${1%/*}/ended" ] && echo was_ended
[ -n "$(ls -A "${1%/*}/workdir" 2>/dev/null)" ] && echo has_results
[ -d "$1/buckets" ] && echo has_buckets
for file in $(grep -lszxF -e "$1" /proc/[0-9]*/cmdline); do grep -qszx guard "$file" && echo is_running; done
true
"""
_READY_LIMIT = 90
_SILENT_POD_SECONDS = 300  # After this long, Kubernetes itself evicts the pods of a node that does not answer.
# Nodes that are still starting get this much more. The head's Ray and then a worker's may each take three minutes.
SLOW_START_SECONDS = 300


class Installation(NamedTuple):
    """What a host holds of one node. A shell alone finds this out, since the runtime may be gone."""

    has_runtime: bool
    has_folder: bool  # The cluster's folder exists.
    has_config: bool
    was_ended: bool
    has_results: bool
    has_buckets: bool
    is_running: bool

    @property
    def was_wiped(self) -> bool:
        """Whether something other than `sky down` removed the node's files, as re-imaging its host does."""
        return not (self.has_config or self.was_ended)


def host_name(node: Node) -> str:
    return str(node.login or "this machine")


def inspect_node(node: Node) -> Installation:
    found = run_script(node, "inspect sky's files", _INSPECT, node.python).decode(errors="replace").split()
    return Installation(*(field in found for field in Installation._fields))


def run_verb(
    node: Node, verb: Ending | Literal["start", "stage", "revive", "leave", "results"], stdin: bytes = b""
) -> bytes:
    command = [node.python, "-I", "-m", "sky.agent", verb, node.folder]
    if node.needs_scope and verb in ("start", "revive"):
        # Lingering keeps the user's own systemd alive, but not the login session that we would be part of.
        command = ["sh", "-c", _IN_A_SCOPE, "sh", *command]
    # Shutting down waits out the grace period of any job that the head could not drain.
    limit = _TIME_LIMIT + (LONGEST_GRACE_SECONDS if verb in get_args(Ending) else 0)
    return _run(node, f"{verb} sky", command, stdin, limit)


def run_script(node: Node, purpose: str, script: str, *arguments: str, stdin: bytes = b"") -> bytes:
    """Runs a shell script with the node's folder as $1. If it fails, the error says "Cannot `purpose`"."""
    return _run(node, purpose, ["sh", "-c", script, "sky", node.folder, *arguments], stdin)


def read_config(node: Node) -> NodeConfig:
    return json.decode(run_script(node, "read sky's settings", 'cat "$1/node.json"'), type=NodeConfig)


def read_endpoint(node: Node) -> Endpoint:
    address, port = run_script(node, "read sky's address", 'cat "$1/endpoint"').decode().split()
    return Endpoint(address, int(port))


def _run(node: Node, purpose: str, command: list[str], stdin: bytes, limit: float = _TIME_LIMIT) -> bytes:
    done = transport_to(node.login).run(command, stdin=stdin, timeout=limit)
    if done.exit_code != 0:
        cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.exit_code}"
        raise SkyError(f"Cannot {purpose} on {host_name(node)}: {cause}")
    return done.stdout


def bring_up(cluster: Cluster, hosts: Sequence[Host], ray_config: RayConfig, reporter: Reporter) -> Cluster:
    from sky.remote.runtime.tools import sending_tools

    facts = do_each(lambda host: examine(host, reporter), hosts)
    pythons = install_on(hosts, facts, reporter)
    ids = cluster.offer.node_ids if cluster.offer.roster else range(len(hosts))
    nodes = tuple(node_of(cluster, *parts) for parts in zip(ids, hosts, facts, pythons, strict=True))
    by_id = dict(zip(ids, nodes, strict=True))
    roster = tuple(structs.replace(entry, node=by_id.get(entry.id, entry.node)) for entry in cluster.offer.roster)
    cluster = change_cluster(cluster, nodes=nodes, offer=structs.replace(cluster.offer, roster=roster))
    configs = [host_config(cluster, *parts, ray_config) for parts in zip(ids, hosts, facts, strict=True)]

    def start(position: int, **settings: Any) -> Endpoint | None:
        config = structs.replace(configs[position], **settings)
        endpoint: Endpoint | None = json.decode(
            run_verb(nodes[position], "start", json.encode(config)), type=Endpoint | None
        )
        return endpoint

    starting = Meter("Starting Ray on", name_hosts(hosts))
    with sending_tools(hosts, facts, reporter), reporter.showing(starting):
        head = start(0, roster=tuple(map(for_head, roster)))
        do_each(lambda position: start(position, head=head), range(1, len(hosts)))
        return await_ready(cluster)


def for_head(entry: RosterEntry) -> RosterEntry:
    """Leaves out the paths of this client's key and password, which mean nothing to another client."""
    login = entry.host.login and structs.replace(entry.host.login, identity_file=None, password_at=None)
    node = entry.node and structs.replace(entry.node, login=login)
    return structs.replace(entry, host=structs.replace(entry.host, login=login), node=node)


def await_ready(cluster: Cluster) -> Cluster:
    with Session(cluster) as session:
        found, deadline = session.call(Describe(_READY_LIMIT), Description), time.monotonic() + SLOW_START_SECONDS
        while found.is_starting and time.monotonic() < deadline:
            found = session.call(Describe(wait_seconds=5), Description)
        if found.is_drained:  # The head has outlived a stop that was interrupted.
            session.call(Resume(), Done)
    if problem := found.problem:
        change_cluster(cluster, reason=problem)
        between = " The hosts must reach each other; `sky check` tries that." if len(cluster.offer.hosts) > 1 else ""
        raise ClusterNotUpError(
            f"Cluster {cluster.name} did not come up: {problem}.{between} "
            f"`sky start {cluster.name}` tries again, and `sky down {cluster.name}` removes it."
        )
    return cluster


def examine(host: Host, reporter: Reporter) -> HostFacts:
    """Surveys the host. Raises if sky cannot run there, and warns of lesser problems."""
    facts = survey(transport_to(host.login), host.root, host.python)
    for finding in findings(facts):
        text = f"{host}: {finding.text} {finding.remedy}"
        if finding.level == "error":
            raise SkyError(text)
        reporter.warn(text)
    return facts


def install_on(hosts: Sequence[Host], facts: Sequence[HostFacts], reporter: Reporter) -> list[str]:
    from sky.remote.runtime.install import choose_python, install_runtime

    choice = choose_python(facts)
    return do_each(
        lambda index: install_runtime(transport_to(hosts[index].login), facts[index], choice, reporter),
        range(len(hosts)),
    )


def node_of(cluster: Cluster, index: int, host: Host, facts: HostFacts, python: str) -> Node:
    is_numeric = host.login is not None and host.login.host.replace(".", "").isdigit()
    return Node(
        login=host.login,
        user=facts.user,
        address=host.login.host if host.login and is_numeric else address_of(host, facts),
        python=python,
        folder=f"{facts.root}/clusters/{cluster.folder_name}/node-{index}",
        needs_scope=facts.logind_kills_sessions and facts.lingers,
        revision=REVISION,
        id=index,
    )


def address_of(host: Host, facts: HostFacts) -> str:
    if host.interface and host.interface not in facts.interfaces:
        known = f"; these have one: {', '.join(facts.interfaces)}" if facts.interfaces else ", or it lacks `ip`"
        raise InvalidInputError(
            f"{host} has no IPv4 address on {host.interface}{known}. Correct `interface` in config.yaml."
        )
    return host.address or (facts.interfaces[host.interface] if host.interface else facts.addresses[0])


def give_up_seconds(offer: Offer) -> float:
    settings = read_settings()
    seconds = settings.give_up_hours * 3600
    return min(seconds, max(settings.lease_seconds, _SILENT_POD_SECONDS)) if offer.in_pods else seconds


def node_config(cluster: Cluster, index: int, ray_config: RayConfig) -> NodeConfig:
    """Returns the part of a node's configuration that does not depend on its host."""
    offer, settings = cluster.offer, read_settings()
    provider, region, zone = [*offer.infra.split("/"), None, None][:3]
    name = cluster.launched_as or cluster.name
    num_nodes = sum(entry.is_member for entry in offer.roster) or len(offer.nodes)
    return NodeConfig(
        cluster_id=cluster.id,
        cluster_name=name,
        cluster_info={"cluster_name": name, "cloud": provider, "region": region, "zone": zone},
        index=index,
        num_nodes=num_nodes,
        address="",
        capacity=offer.nodes[offer.node_ids.index(index)],
        start_commands=ray_config.start_commands(index),
        credentials=credentials_of(cluster, with_tls=num_nodes > 1 or offer.in_allocation),
        lease_seconds=settings.lease_seconds,
        revision=REVISION,
        give_up_seconds=give_up_seconds(cluster.offer),
    )


def host_config(cluster: Cluster, index: int, host: Host, facts: HostFacts, ray_config: RayConfig) -> NodeConfig:
    """Returns the whole configuration of a node, apart from where its head listens."""
    return structs.replace(
        node_config(cluster, index, ray_config),
        address=address_of(host, facts),
        interface=host.interface,
        port_range=host.port_range,
        host_name=str(host.login or ""),
        watchdog_file=host.watchdog_file,
        setup_round=host.setup_round,
        may_sudo=host.may_sudo,
        container_runtime=host.container_runtime,
        inherits_environment=host.login is None or cluster.offer.in_pods,
        probes_gpus=bool(cluster.offer.roster) and host.gpus is None,
        usable_gpus=host.usable_gpus,
    )


def stage(
    cluster: Cluster, login_host: Host, cpu_types: Sequence[str], ray_config: RayConfig, reporter: Reporter
) -> Cluster:
    """Installs the runtime and the plan through a site's login node, from which the allocation will start itself."""
    from sky.remote.runtime.install import install_for_other_cpu
    from sky.remote.runtime.tools import send_tools, sending_tools

    facts = examine(login_host, reporter)
    with sending_tools([login_host], [facts], reporter):
        (python,) = install_on([login_host], [facts], reporter)
    other_pythons = []
    for cpu_type in sorted(set(cpu_types) - {facts.machine}):
        try:
            other_pythons.append(install_for_other_cpu(transport_to(login_host.login), facts, cpu_type, reporter))
            send_tools(transport_to(login_host.login), structs.replace(facts, machine=cpu_type), reporter)
        except SkyError as error:
            if facts.machine not in cpu_types:
                raise
            reporter.warn(f"The allocation will fail if the site picks its {cpu_type} nodes: {error}")
    nodes = (node_of(cluster, index, login_host, facts, python) for index in range(len(cluster.offer.nodes)))
    cluster = change_cluster(cluster, nodes=tuple(structs.replace(node, address="") for node in nodes))
    plan = AllocationPlan(
        head=structs.replace(
            node_config(cluster, 0, ray_config),
            inherits_environment=True,
            shares_gpus=False,
            container_runtime=login_host.container_runtime,
        ),
        worker_commands=ray_config.start_commands(1),
        accelerator=cluster.offer.request.accelerator,
        interface=cluster.offer.details.get("interface"),
        autostop=SetAutostop(cluster.autostop),
        other_pythons=tuple(other_pythons),
        offer=cluster.offer,
        head_node=cluster.nodes[0],
    )
    run_verb(cluster.nodes[0], "stage", json.encode(plan))
    return cluster
