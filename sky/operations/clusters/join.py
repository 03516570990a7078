"""Starts sky on hosts for a pool's running cluster: new hosts, and members that are not running.

No running job is disturbed. Every step may be repeated, by this client or another.
"""

import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import json, structs

from sky.model.cluster import Cluster, Host, HostState, RosterEntry
from sky.model.companions import main_name
from sky.model.errors import SkyError
from sky.model.gpus import describe_gpus
from sky.model.host_names import name_hosts
from sky.model.reporter import Reporter
from sky.operations.clusters import provision, repair
from sky.operations.clusters.lifecycle import describe
from sky.operations.clusters.roster import ask_head, record
from sky.protocol.messages import ChangeRoster, RosterStatus
from sky.protocol.node_config import NodeConfig
from sky.providers.pool.links import REMEDY, LinkEnd, find_links
from sky.providers.pool.probing import ProbedHost, identity_of, inventory_of, link_end
from sky.providers.pool.roster import entry_of
from sky.remote.bootstrap import (
    SLOW_START_SECONDS,
    examine,
    for_head,
    host_config,
    inspect_node,
    node_of,
    read_config,
    read_endpoint,
    run_verb,
)
from sky.remote.buckets import send_rclone
from sky.remote.credentials import credentials_of, save_credentials
from sky.remote.parallel import try_each
from sky.remote.runtime.install import install_runtime
from sky.remote.runtime.tools import send_tools
from sky.state.clusters import change_cluster
from sky.state.drained import drained_hosts
from sky.transport.base import PromptNeededError, may_prompt
from sky.transport.connect import transport_to

_READY_SECONDS = 90
_POLL_SECONDS = 0.2
_BRIEF_SECONDS = 2.5
_NO_ID = -1


class _BlockedLinkError(SkyError):
    """A host and the head cannot reach each other."""


class JoinResult(NamedTuple):
    cluster: Cluster
    started: list[int]  # These nodes were started, and are ready.
    failures: dict[str, SkyError]  # The key is the host's name.


class _Candidate(NamedTuple):
    """A host that has the runtime, and reaches the head."""

    probed: ProbedHost
    python: str
    known: RosterEntry | None
    owes_setups: bool


def join_hosts(cluster: Cluster, hosts: Sequence[Host], reporter: Reporter) -> JoinResult:
    """Leaves alone the hosts that run already. The caller holds the cluster's lock, and has followed its roster."""
    if stalled := cluster.offer.stalled_hosts:
        others = tuple(name for name in stalled if name not in map(str, hosts))
        cluster = change_cluster(cluster, offer=structs.replace(cluster.offer, stalled_hosts=others))
    failures: dict[str, SkyError] = {}
    candidates: list[_Candidate] = []
    for host, result in zip(hosts, try_each(lambda host: _prepare(cluster, host, reporter), hosts), strict=True):
        if isinstance(result, SkyError):
            failures[str(host)] = result
        elif result:
            candidates.append(result)
    if blocked := [name for name, error in failures.items() if isinstance(error, _BlockedLinkError)]:
        details = cluster.offer.details | {"cut_off": list(dict.fromkeys([*cluster.offer.cut_off, *blocked]))}
        cluster = change_cluster(cluster, offer=structs.replace(cluster.offer, details=details))
    candidates = list({identity_of(*one.probed[:2]): one for one in candidates}.values())
    started: dict[int, str] = {}
    if candidates:
        head = _listening_head(cluster, reporter)
        enrolled = _enrol(cluster, candidates)
        cluster = enrolled.cluster
        for node_id, failure in _start_nodes(enrolled, head, reporter).items():
            if failure:
                failures[str(enrolled.candidates[node_id].probed.host)] = failure
            else:
                started[node_id] = str(enrolled.candidates[node_id].probed.host)
    if not (started or failures):
        return JoinResult(cluster, [], {})
    status = _await_ready(cluster, started)
    for node_id, name in list(started.items()):
        if problem := _why_not_ready(status, node_id):
            failures[name] = SkyError(f"{name} did not come up: {problem}. `sky check` tries its links to the others.")
            del started[node_id]
    # If the head still hears from a node that this client cannot reach, it takes the mark off again.
    if absent := tuple(entry.id for entry in cluster.offer.roster if str(entry.host) in failures and entry.may_stay):
        status = ask_head(cluster, ChangeRoster(absent=absent))
    cluster = record(cluster, status.roster)
    return JoinResult(cluster, list(started), failures)


def rejoin_members(cluster: Cluster, reporter: Reporter, *, is_patient: bool) -> repair.Rejoined:
    """Starts the members that are absent or not running. Unless `is_patient`, a known absence costs little time."""
    silent = [] if is_patient else _still_silent(cluster.offer.awaited_hosts)
    hosts = [entry.host for entry in cluster.offer.roster if entry.may_stay and entry.host not in silent]
    cluster, started, failures = join_hosts(cluster, hosts, reporter)
    failures |= {str(host): SkyError(f"{host} still does not answer.") for host in silent}
    for entry in cluster.offer.roster:
        if entry.id in started and entry.capacity:
            reporter.note(f"{entry.host} has joined {cluster.name}, with {describe_gpus(entry.capacity.gpus)}.")
    return repair.Rejoined(cluster, bool(started), list(map(str, failures.values())))


def _still_silent(hosts: Sequence[Host]) -> list[Host]:
    """A host that is off would otherwise cost every launch the whole time limit of a connection."""

    def log_in(host: Host) -> None:
        may_prompt.set(False)
        with suppress(SkyError, PromptNeededError):
            transport_to(host.login).run(["true"])

    threads = [threading.Thread(target=log_in, args=(host,), daemon=True) for host in hosts]
    deadline = time.monotonic() + _BRIEF_SECONDS
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return [host for host, thread in zip(hosts, threads, strict=True) if thread.is_alive()]


def _prepare(cluster: Cluster, host: Host, reporter: Reporter) -> _Candidate | None:
    """Returns None if the host is a member that runs. Otherwise it gets the runtime, and is probed."""
    roster = cluster.offer.roster
    known = next((e for e in sorted(roster, key=lambda e: not e.is_member) if str(e.host) == str(host)), None)
    if known and known.is_member and known.node:
        host = structs.replace(host, root=known.host.root)  # Its results are there.
        if _runs(known, host):
            return None
    facts = examine(host, reporter)
    if alias := next((e for e in roster if e.identity == identity_of(host, facts) and e is not known), None):
        known = alias
        if known.is_member and _runs(known, host):
            reporter.note(f"{host} is in {cluster.name} already, as {known.host}.")
            return None
    is_new = not (known and known.is_member and known.node)
    reporter.step(f"Bringing {host} {'' if is_new else 'back '}into {cluster.name}")
    own_end = link_end(host, facts)
    _require_link(cluster, own_end)  # The install takes long, so it waits for this check if the host has any Python.
    found = inspect_node(structs.replace(known.node, login=host.login)) if known and known.node else None
    if found and known and known.node and found.has_runtime and not is_new:
        python = known.node.python  # It is the runtime that the other nodes have.
    else:
        python = install_runtime(transport_to(host.login), facts, repair.python_of(cluster.nodes[0]), reporter)
        send_tools(transport_to(host.login), facts, reporter)
    if own_end.python is None:
        _require_link(cluster, own_end._replace(python=python))
    probed = ProbedHost(host, facts, inventory_of(host, facts, lambda: python))
    for problem in probed.inventory.problems:
        reporter.warn(f"{host}: {problem}")
    if found and known and known.node:
        node = structs.replace(known.node, login=host.login, python=python)
        if not known.is_member:
            run_verb(node, "leave")  # It may have been cut off when it was removed, or be ending just now.
        elif found.was_wiped:
            repair.end_node(cluster, node, found._replace(has_runtime=True), "stop")
            repair.warn_of_wiped_worker(node, reporter)
    return _Candidate(probed, python, known, owes_setups=is_new or bool(found and found.was_wiped))


def _runs(entry: RosterEntry, host: Host) -> bool:
    """A node that the head has not heard from is started again, since it may have an old address for the head."""
    if entry.id == 0:
        return True
    if entry.node is None or entry.is_absent:
        return False
    found = inspect_node(structs.replace(entry.node, login=host.login))
    return found.is_running and found.has_config and found.has_runtime


def _require_link(cluster: Cluster, end: LinkEnd) -> None:
    head = cluster.offer.roster[0]
    links = find_links([LinkEnd(head.host, head.address, cluster.nodes[0].python), end])
    if why := links.why_unreached(0) or links.why_unreached(1):
        raise _BlockedLinkError(
            f"{end.host} cannot join {cluster.name}, since {why}. {REMEDY} "
            f"Otherwise `sky launch -c {main_name(cluster.name)}` starts a companion cluster there."
        )


def _listening_head(cluster: Cluster, reporter: Reporter) -> NodeConfig:
    """Returns the head's configuration. A head that has been alone first restarts its keeper and Ray on the network."""
    config = read_config(cluster.nodes[0])
    save_credentials(cluster, config.credentials)
    if not config.listens_on_network:
        reporter.step(f"Opening the head of {cluster.name} to other hosts")
        config = structs.replace(config, num_nodes=2, credentials=credentials_of(cluster, with_tls=True))
        run_verb(cluster.nodes[0], "start", json.encode(config))
    return config


class _Enrolled(NamedTuple):
    cluster: Cluster
    candidates: dict[int, _Candidate]  # The key is the node's id.
    uses_buckets: bool


def _enrol(cluster: Cluster, candidates: Sequence[_Candidate]) -> _Enrolled:
    """Puts the hosts on the head's roster, as absent. A node's folder is named after the id that the head gives it."""
    drained = drained_hosts(cluster.offer.infra)

    def entry_for(candidate: _Candidate) -> RosterEntry:
        known, probed = candidate.known, candidate.probed
        entry = entry_of(probed, known.id if known else _NO_ID)
        state = HostState.DRAINED if str(probed.host) in drained else HostState.ACTIVE
        # A driver in trouble gives makeshift names, so a host that has been probed before keeps its GPUs.
        capacity = known.capacity if known and known.capacity and probed.inventory.problems else entry.capacity
        return structs.replace(entry, is_absent=True, state=state, capacity=capacity)

    offered = {entry.identity: entry for entry in map(entry_for, candidates)}
    reserved = ask_head(cluster, ChangeRoster(enrol=tuple(map(for_head, offered.values())))).roster
    on_head = {entry.identity: entry for entry in reserved}
    entries: dict[int, RosterEntry] = {}
    by_id: dict[int, _Candidate] = {}
    for candidate, entry in zip(candidates, offered.values(), strict=True):
        known, (host, facts, _) = on_head[entry.identity], candidate.probed
        node = node_of(cluster, known.id, host, facts, candidate.python)
        setup_round = known.setup_round + candidate.owes_setups
        entries[known.id] = structs.replace(entry, id=known.id, node=node, setup_round=setup_round)
        by_id[known.id] = candidate
    status = ask_head(cluster, ChangeRoster(enrol=tuple(map(for_head, entries.values()))))
    own = tuple(({entry.id: entry for entry in cluster.offer.roster} | entries).values())
    cluster = record(structs.replace(cluster, offer=structs.replace(cluster.offer, roster=own)), status.roster)
    return _Enrolled(cluster, by_id, status.uses_buckets)


def _start_nodes(enrolled: _Enrolled, head: NodeConfig, reporter: Reporter) -> dict[int, SkyError | None]:
    cluster, candidates = enrolled.cluster, enrolled.candidates
    ray_config, endpoint = provision.prepare(cluster, Reporter()), read_endpoint(cluster.nodes[0])

    def start(node_id: int) -> None:
        (host, facts, _), node = candidates[node_id].probed, cluster.nodes_by_id[node_id]
        if enrolled.uses_buckets:
            send_rclone(node, reporter)
        # The head's settings hold, whatever config.yaml says by now: both ends must agree on the lease.
        config = structs.replace(
            host_config(cluster, node_id, host, facts, ray_config),
            head=endpoint,
            credentials=head.credentials,
            lease_seconds=head.lease_seconds,
            give_up_seconds=head.give_up_seconds,
        )
        run_verb(node, "start", json.encode(config))

    reporter.step(f"Starting Ray on {name_hosts([candidate.probed.host for candidate in candidates.values()])}")
    return dict(zip(candidates, try_each(start, list(candidates)), strict=True))


def _await_ready(cluster: Cluster, node_ids: Collection[int]) -> RosterStatus:
    began = time.monotonic()
    while node_ids and (waited := time.monotonic() - began) < _READY_SECONDS + SLOW_START_SECONDS:
        with suppress(SkyError):  # The head's keeper may be restarting.
            status = ask_head(cluster)
            if not any(_why_not_ready(status, node_id) for node_id in node_ids):
                return status
        if waited > _READY_SECONDS and not describe(cluster).is_starting:
            break
        time.sleep(_POLL_SECONDS)
    return ask_head(cluster)


def _why_not_ready(status: RosterStatus, node_id: int) -> str | None:
    return status.activity[node_id].problem if node_id in status.activity else "another client has removed it"
