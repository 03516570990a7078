"""Deals with nodes that rebooted, were re-imaged, lost their Python or left their pool."""

import os
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import DecodeError, json, structs

from sky.model.cluster import Cluster, Host, Node, Offer
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.operations.clusters.plan import ray_config_of
from sky.protocol.node_config import NodeConfig
from sky.providers.pool.probing import ProbedHost, probe
from sky.remote.bootstrap import (
    Ending,
    Installation,
    address_of,
    examine,
    host_name,
    inspect_node,
    node_config,
    node_of,
    read_config,
    read_endpoint,
    run_script,
    run_verb,
)
from sky.remote.credentials import save_credentials
from sky.remote.history import folder_of, has_history
from sky.remote.parallel import do_each, try_each
from sky.remote.runtime.install import PythonChoice, choose_python, install_runtime
from sky.state.clusters import change_cluster
from sky.state.lookup import cluster_by_id
from sky.transport.connect import transport_to

_LEND_CONFIG = 'umask 077; mkdir -p "$1" && cat > "$1/node.json"'


def inspect_nodes(cluster: Cluster, reporter: Reporter) -> tuple[Cluster, list[Installation | SkyError]]:
    """Finds what each host holds of the cluster, or why it cannot be asked.

    A node that has files or processes but no runtime gets one again, so that it can be drained and ended.
    """
    nodes = list(cluster.nodes)

    def inspect(index: int) -> Installation:
        found, node = inspect_node(nodes[index]), nodes[index]
        if found.has_runtime or not (found.has_folder or found.is_running):
            return found
        facts = examine(Host(login=node.login, root=node.root), Reporter())
        python = install_runtime(transport_to(node.login), facts, choose_python([facts]), reporter)
        nodes[index] = structs.replace(node, python=python)
        return found._replace(has_runtime=True)

    results = try_each(inspect, range(len(nodes)))
    if pythons := {new.folder: new.python for new, old in zip(nodes, cluster.nodes, strict=True) if new != old}:
        stored = cluster_by_id(cluster.id).nodes
        change_cluster(cluster, nodes=tuple(structs.replace(n, python=pythons.get(n.folder, n.python)) for n in stored))
    return structs.replace(cluster, nodes=tuple(nodes)), results


def end_node(cluster: Cluster, node: Node, found: Installation, ending: Ending | Literal["leave"]) -> None:
    if found.is_running and not found.has_config:
        # A node recognises its processes by its configuration, so it is lent one.
        index = int(node.folder.rpartition("-")[2])
        config = structs.replace(node_config(cluster, 0, ray_config_of(cluster)), index=index)
        run_script(node, "stop sky", _LEND_CONFIG, stdin=json.encode(config))
        run_verb(node, "stop")
        run_script(node, "stop sky", 'rm "$1/node.json"')
    if found.has_runtime:
        run_verb(node, ending)


def end_stale_nodes(cluster: Cluster, offer: Offer, reporter: Reporter) -> Offer:
    """Before a pool's cluster starts again with this offer, ends the nodes that were wiped or have left.

    Returns the offer, in which the workers that were wiped owe the cluster's setups.
    """
    planned = {entry.id: entry for entry in offer.roster}
    # A key or a jump host may have changed.
    nodes = {at: structs.replace(node, login=planned[at].host.login) for at, node in cluster.nodes_by_id.items()}
    present = [at for at in nodes if not planned[at].is_awaited]
    inspected, results = inspect_nodes(structs.replace(cluster, nodes=tuple(nodes[at] for at in present)), reporter)
    nodes, installations = dict(zip(present, inspected.nodes, strict=True)), dict(zip(present, results, strict=True))
    if isinstance(head := installations[0], SkyError):
        raise head
    with suppress(SkyError, DecodeError):
        save_credentials(cluster, read_config(nodes[0]).credentials)  # Another client may have started it last.

    def end_if_stale(node_id: int) -> None:
        found, node, entry = installations[node_id], nodes[node_id], planned[node_id]
        if not entry.is_member and (isinstance(found, SkyError) or found.has_results):
            reporter.warn(f"{entry.host} has left {cluster.name}. Its results stay in {node.work_folder} there.")
        if isinstance(found, SkyError):
            if head.was_wiped and entry.may_stay:
                raise found
            return
        if entry.may_stay and (head.was_wiped or found.was_wiped):
            end_node(cluster, node, found, "stop")
        elif not entry.may_stay and (head.was_wiped or not (entry.is_member and found.is_running)):
            end_node(cluster, node, found, "leave" if node.revision > 1 else "stop")
        if head.was_wiped:
            # Job ids start again at 1, and a new job must not be taken for the old one that had its id.
            run_script(node, "set old logs aside", '[ ! -d "$1/jobs" ] || mv "$1/jobs" "$1/jobs-$(date +%s)-$$"')
        elif found.was_wiped and entry.may_stay:
            warn_of_wiped_worker(node, reporter)
            planned[node_id] = structs.replace(entry, setup_round=entry.setup_round + 1)

    do_each(end_if_stale, present)
    if head.was_wiped:
        # An absent host's old logs cannot be set aside now, so it comes back as a new node, with a new folder.
        for entry in [entry for entry in planned.values() if entry.is_awaited and entry.node]:
            new_id = max(planned) + 1
            planned[new_id] = structs.replace(planned.pop(entry.id), id=new_id, node=None)
        kept = ""
        if has_history(cluster):
            aside = f"{folder_of(cluster)}-{int(time.time())}"
            os.rename(folder_of(cluster), aside)
            kept = f" The last copy of its logs is in {aside}."
        reporter.warn(
            f"The head, {host_name(cluster.nodes[0])}, has lost sky's files, so {cluster.name} starts with an empty "
            f"queue and its earlier jobs are ended. `sky launch -c {cluster.name}` runs setup again.{kept}"
        )
    return structs.replace(offer, roster=tuple(planned.values()))


class Rejoined(NamedTuple):
    cluster: Cluster
    has_started_any: bool
    problems: list[str]  # Each says why a worker could not be started.


def rejoin_workers(cluster: Cluster, reporter: Reporter) -> Rejoined:
    """Starts the workers that are not running, in a cluster with no roster: a cloud's, or one of release 1."""
    indexes = range(1, len(cluster.nodes))
    nodes, probes = list(cluster.nodes), dict[int, ProbedHost]()
    started: list[int] = []

    def prepare(index: int) -> None:
        node = nodes[index]
        found = inspect_node(node)
        if found.is_running and found.has_config and found.has_runtime:
            return
        reporter.step(f"Bringing {host_name(node)} back into {cluster.name}")
        if found.has_config and found.has_runtime and not cluster.offer.hosts:
            run_verb(node, "revive")
            started.append(index)
            return
        if not (cluster.offer.hosts and found.has_runtime):
            raise SkyError(
                f"{host_name(node)} has lost sky's files, and cannot rejoin while {cluster.name} runs. "
                f"Run `sky stop {cluster.name}`, and start it again."
            )
        probed = probe(cluster.offer.hosts[index], reporter, may_install=True)
        nodes[index] = structs.replace(
            node_of(cluster, index, probed.host, probed.facts, node.python), revision=node.revision
        )
        if found.was_wiped:
            end_node(cluster, nodes[index], found, "stop")
            reporter.warn(f"{_loss_of_files(node)} `sky launch -c {cluster.name}` with your task runs setup there.")
        probes[index] = probed

    failures = try_each(prepare, indexes)
    if probes:
        cluster = change_cluster(cluster, nodes=tuple(nodes), offer=_with_probes(cluster.offer, probes, reporter))
        # The head's settings hold, whatever config.yaml says by now: both ends must agree on the lease.
        shared = structs.replace(read_config(nodes[0]), head=read_endpoint(nodes[0]))
        failures += try_each(lambda index: _start_worker(cluster, index, probes[index], shared), list(probes))
    return Rejoined(cluster, bool(probes or started), [str(failure) for failure in failures if failure])


def _start_worker(cluster: Cluster, index: int, probed: ProbedHost, shared: NodeConfig) -> None:
    config = structs.replace(
        shared,
        index=index,
        address=address_of(probed.host, probed.facts),
        interface=probed.host.interface,
        port_range=probed.host.port_range,
        capacity=cluster.offer.nodes[index],
        start_commands=ray_config_of(cluster).start_commands(index),
        host_name=str(probed.host),
    )
    run_verb(cluster.nodes[index], "start", json.encode(config))


def _with_probes(offer: Offer, probes: dict[int, ProbedHost], reporter: Reporter) -> Offer:
    """A host may come back with other GPUs, or at another address."""
    capacities, addresses = list(offer.nodes), list(offer.details["addresses"])
    for index, probed in probes.items():
        addresses[index] = address_of(probed.host, probed.facts)
        for problem in probed.inventory.problems:
            reporter.warn(f"{probed.host}: {problem}")
        if not probed.inventory.problems:
            capacities[index] = probed.capacity
    return structs.replace(offer, nodes=tuple(capacities), details=offer.details | {"addresses": addresses})


def python_of(head: Node) -> PythonChoice:
    """Ray needs the same version of Python on all nodes."""
    minor = run_script(head, "run Python", '"$2" -I -c "import sys; print(sys.version_info.minor)"', head.python)
    return PythonChoice(int(minor))


def warn_of_wiped_worker(node: Node, reporter: Reporter) -> None:
    reporter.warn(f"{_loss_of_files(node)} It is installed again, and runs the cluster's setup.")


def _loss_of_files(node: Node) -> str:
    return f"{host_name(node)} has lost sky's files, with its results and what setup made there."
