"""Applies `sky hosts add`, `drain`, `resume` and `remove` to the clusters on a pool. No running job is disturbed."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from msgspec import json, structs

from sky.model.cluster import Cluster, Host, HostState, Node, RosterEntry
from sky.model.companions import main_name
from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpus import describe_gpus
from sky.model.jobs import as_ranges
from sky.model.reporter import Reporter
from sky.model.shell import encode_text
from sky.model.snapshot import name_some
from sky.model.states import ClusterStatus
from sky.operations.clusters.absent import attend_to_absent_hosts
from sky.operations.clusters.join import join_hosts
from sky.operations.clusters.lifecycle import describe
from sky.operations.clusters.roster import ask_head, follow, record
from sky.protocol.messages import ChangeRoster, Description, Jobs, ListJobs, NodeActivity, RosterStatus
from sky.providers.pool.provider import hosts_named
from sky.providers.registry import pool_editor
from sky.remote.bootstrap import inspect_node, run_script, run_verb
from sky.remote.parallel import raise_failures, try_each
from sky.remote.session import Session
from sky.state.clusters import change_cluster
from sky.state.drained import mark_drained
from sky.state.locks import cluster_lock
from sky.state.lookup import all_clusters, cluster_by_id, live_clusters, reference

_SETUP_WAIT_SECONDS = 30
_POLL_SECONDS = 0.3
_JOBS_SEARCHED = 10_000


def join_clusters(pool: str, names: Sequence[str], secrets: Mapping[str, str], reporter: Reporter) -> list[str]:
    """Has hosts that config.yaml lists join the pool's clusters. Returns the names of those clusters.

    `secrets` are for the setups that the hosts repeat.
    """
    hosts = [host for host in pool_editor().pools()[pool] if str(host) in names]
    clusters = [cluster for cluster in _clusters_on(pool) if cluster.offer.infra == pool_editor().infra(pool)]
    joined: dict[str, list[Cluster]] = defaultdict(list)
    failures: list[tuple[Cluster, str, SkyError]] = []

    def join(cluster: Cluster, head: Description) -> None:
        cluster = _with_logins(without_refusals(cluster, hosts), hosts)
        if leaving := [e.id for e in _entries(cluster, hosts) if e.state == HostState.LEAVING]:
            request = ChangeRoster(states=dict.fromkeys(leaving, HostState.ACTIVE))
            cluster = follow(cluster, ask_head(cluster, request).roster, reporter)
        if not head.running:
            if new := [str(host) for host in hosts if not _entries(cluster, [host])]:
                reporter.note(f"{cluster.name} is not running. `sky start {cluster.name}` takes in {', '.join(new)}.")
            return
        retried = _prepare_setups(cluster, hosts, secrets)
        cluster, started, failed = join_hosts(cluster, hosts, reporter)
        for name in set(map(str, hosts)) - failed.keys():
            joined[name].append(cluster)
        failures.extend((cluster, name, error) for name, error in failed.items())
        attend_to_absent_hosts(cluster, reporter)
        _await_setups(cluster, [*started, *retried], reporter)

    errors = _change_each(clusters, join, reporter, is_new=lambda c: not set(names) <= set(map(str, c.offer.hosts)))
    # A firewall may split a pool, so that a host can join only the clusters of its own group.
    for cluster, name, failure in failures:
        main = main_name(cluster.name)
        if any(main_name(other.name) == main for other in joined.get(name, ())):
            continue  # The cluster's name covers the host all the same.
        if name in joined:
            reporter.warn(str(failure))
        elif main == cluster.name or not any(other.name == main for other, *_ in failures):
            _record_refusal(cluster, name, reporter)
            errors.append(SkyError(f"{failure}\n{name} stays in config.yaml. The same command tries again."))
    raise_failures(errors)
    return [cluster.name for cluster in clusters]


def drain_hosts(pool: str, names: Sequence[str], reporter: Reporter) -> None:
    _set_state(pool, names, HostState.DRAINED, reporter)


def resume_hosts(pool: str, names: Sequence[str], reporter: Reporter) -> None:
    _set_state(pool, names, HostState.ACTIVE, reporter)


def remove_hosts(pool: str, names: Sequence[str], reporter: Reporter) -> None:
    """Removes these hosts, or with none the whole pool. A host that runs jobs leaves once they have ended."""
    editor, clusters = pool_editor(), _clusters_on(pool)
    configured = editor.pools().get(pool, ())
    hosts = _resolve(pool, names, clusters) if names and configured else configured
    listed = [str(host) for host in hosts if str(host) in map(str, configured)]
    if len(listed) == len(configured) and clusters and configured:
        raise InvalidInputError(f"Pool {pool} is in use. Run `sky down {' '.join(c.name for c in clusters)}` first.")
    for cluster in clusters:
        is_running = cluster.status != ClusterStatus.STOPPED and not cluster.runs_release_1
        if is_running and str(head := cluster.offer.hosts[0]) in map(str, hosts):
            raise InvalidInputError(
                f"{head} is the head of {cluster.name}, and holds its queue. Nothing was changed. "
                f"`sky hosts drain {pool} {head}` keeps jobs off it; to remove it, run `sky down {cluster.name}` first."
            )
    if listed or not hosts:
        editor.remove(pool, listed)
    mark_drained(editor.infra(pool), [str(host) for host in hosts], False)

    def remove(cluster: Cluster, head: Description) -> None:
        cluster = without_refusals(cluster, hosts)
        _remove_from(cluster, _entries(cluster, hosts), reporter, is_running=head.running)

    errors = _change_each(_holding(clusters, hosts), remove, reporter)
    _tell_of_ended_clusters(hosts, reporter)
    raise_failures(errors)


def _clusters_on(pool: str) -> list[Cluster]:
    prefix = f"{pool_editor().infra(pool)}/"
    return [cluster for cluster in live_clusters() if f"{cluster.offer.infra}/".startswith(prefix)]


def _holding(clusters: Sequence[Cluster], hosts: Sequence[Host]) -> list[Cluster]:
    """Returns the clusters that may have one of these hosts. Another client may have added it to any whole pool's."""
    names = set(map(str, hosts))
    return [
        cluster
        for cluster in clusters
        if names & set(map(str, cluster.offer.hosts)) or (cluster.offer.roster and cluster.offer.infra.count("/") == 1)
    ]


def _resolve(pool: str, names: Sequence[str], clusters: Sequence[Cluster]) -> list[Host]:
    """A name may be one of the pool's in config.yaml, or that of a host which only a cluster still has."""
    pools = pool_editor().pools()
    if pool not in pools:
        raise InvalidInputError(f"There is no pool {pool!r}. `sky hosts list` shows the pools and their hosts.")
    members = {str(e.host): e.host for cluster in clusters for e in cluster.offer.roster if e.is_member}
    known = list((members | {str(host): host for host in pools[pool]}).values())
    for name in names:
        if not hosts_named(name, known):
            raise InvalidInputError(f"Pool {pool} has no host {name!r}; it has {', '.join(map(str, known))}.")
    return [host for host in known if any(hosts_named(name, [host]) for name in names)]


def _entries(cluster: Cluster, hosts: Sequence[Host]) -> list[RosterEntry]:
    names = set(map(str, hosts))
    return [entry for entry in cluster.offer.roster if entry.is_member and str(entry.host) in names]


def _change_each(
    clusters: Sequence[Cluster],
    change: Callable[[Cluster, Description], None],
    reporter: Reporter,
    is_new: Callable[[Cluster], bool] = lambda _: True,
) -> list[SkyError]:
    """Calls `change` under each cluster's lock, with its record up to date. Returns the errors.

    A cluster that takes the change from config.yaml when it next starts is left alone.
    """

    def change_one(cluster: Cluster) -> None:
        with cluster_lock(cluster.name, reporter):
            cluster = cluster_by_id(cluster.id)
            if cluster.status == ClusterStatus.ENDED or not (cluster.has_been_up and cluster.nodes):
                return
            try:
                head = describe(cluster)
            except SkyError as error:
                if cluster.status == ClusterStatus.STOPPED:
                    return
                raise SkyError(f"{cluster.name} was not changed: {error} The same command tries again.") from None
            if head.roster and not head.has_ended:
                change(follow(cluster, head.roster, reporter), head)
            elif head.running and is_new(cluster):
                reporter.warn(
                    f"{cluster.name} was started by an older sky, and its hosts cannot change while it runs. "
                    f"`sky stop {cluster.name}` and `sky start {cluster.name}` apply the change."
                )

    return [error for error in try_each(change_one, clusters) if error]


def _record_refusal(cluster: Cluster, name: str, reporter: Reporter) -> None:
    """`sky status` names a host that could not join, until it is added again or removed."""
    with cluster_lock(cluster.name, reporter):
        cluster = cluster_by_id(cluster.id)
        change_cluster(
            cluster, offer=structs.replace(cluster.offer, refused_hosts=(*cluster.offer.refused_hosts, name))
        )


def without_refusals(cluster: Cluster, hosts: Sequence[Host]) -> Cluster:
    others = tuple(name for name in cluster.offer.refused_hosts if name not in map(str, hosts))
    if others == cluster.offer.refused_hosts:
        return cluster
    return change_cluster(cluster, offer=structs.replace(cluster.offer, refused_hosts=others))


def _with_logins(cluster: Cluster, hosts: Sequence[Host]) -> Cluster:
    """A host that is added again may have a new key or password, and is wanted even if another client removed it."""
    logins = {str(host): host.login for host in hosts}
    roster = tuple(
        structs.replace(e, host=structs.replace(e.host, login=logins.get(str(e.host), e.host.login)))
        for e in cluster.offer.roster
    )
    dropped = [name for name in cluster.offer.details.get("dropped", ()) if name not in logins]
    offer = structs.replace(cluster.offer, roster=roster, details=cluster.offer.details | {"dropped": dropped})
    return record(structs.replace(cluster, offer=offer), roster)


def _prepare_setups(cluster: Cluster, hosts: Sequence[Host], secrets: Mapping[str, str]) -> list[int]:
    """Gives the head the secrets, and has the members whose setup failed try again. Returns the ids of those."""
    entries, activity = _entries(cluster, hosts), ask_head(cluster).activity
    failed = [entry for entry in entries if entry.id in activity and activity[entry.id].failed_setup is not None]
    if failed or (secrets and sum(not entry.is_absent for entry in entries) < len(hosts)):
        encoded = {encode_text(name): encode_text(value) for name, value in secrets.items()}
        ask_head(cluster, ChangeRoster(setup_rounds={e.id: e.setup_round + 1 for e in failed}, secrets=encoded))
    return [entry.id for entry in failed]


def _await_setups(cluster: Cluster, node_ids: Sequence[int], reporter: Reporter) -> None:
    """Says how each new node stands, once its setups have ended or have run for a while. Raises if one failed."""
    deadline, name, failures = time.monotonic() + _SETUP_WAIT_SECONDS, cluster.name, []
    entries = [entry for entry in cluster.offer.roster if entry.id in node_ids]
    while True:
        activity = ask_head(cluster).activity if entries else {}
        busy = [e for e in entries if e.takes_jobs and e.id in activity and _is_setting_up(activity[e.id])]
        if not busy or time.monotonic() > deadline:
            break
        reporter.step(f"Running setup on {', '.join(str(entry.host) for entry in busy)}")
        time.sleep(_POLL_SECONDS)
    for entry in (entry for entry in entries if entry.id in activity):
        joined = f"{entry.host} has joined {name} as node {entry.id}"
        owed, failed = activity[entry.id].owed_setups, activity[entry.id].failed_setup
        if entry.state == HostState.DRAINED:
            reporter.note(f"{joined}. It is drained until `sky hosts resume`.")
        elif owed:
            reporter.note(f"{joined}. It takes jobs once its setup has ended; `sky logs {name} {owed[0]}` shows that.")
        elif problem := activity[entry.id].problem:
            failures.append(SkyError(f"{entry.host} is not ready for {name}: {problem}. The same command tries again."))
        elif failed is not None:
            failures.append(
                SkyError(
                    f"{joined}, but takes no jobs, since the setup of job {failed} failed there. "
                    f"{_last_note(cluster, failed)}\n"
                    f"`sky logs {name} {failed}` has more. The same command tries again, and takes --secret NAME; "
                    f"or launch your task again."
                )
            )
        else:
            reporter.note(f"{joined}, with {describe_gpus(entry.capacity.gpus if entry.capacity else ())}.")
    raise_failures(failures)


def _is_setting_up(activity: NodeActivity) -> bool:
    return bool(activity.owed_setups or activity.problem)


def _last_note(cluster: Cluster, job_id: int) -> str:
    script = 'tail -n 1 "$1/jobs/$2/notes" || :'
    return run_script(cluster.nodes[0], "read a log", script, str(job_id)).decode(errors="replace").strip()


def _set_state(pool: str, names: Sequence[str], state: HostState, reporter: Reporter) -> None:
    if not names:
        raise InvalidInputError(f"Name at least one host of {pool}. `sky hosts list` shows them.")
    clusters = _clusters_on(pool)
    hosts = _resolve(pool, names, clusters)
    clusters, is_drained = _holding(clusters, hosts), state == HostState.DRAINED
    for cluster in clusters:
        if is_drained and cluster.runs_release_1 and cluster.status == ClusterStatus.UP:
            raise InvalidInputError(cluster.upgrade_advice("cannot drain a host"))
        for entry in _entries(cluster, hosts):
            if entry.state == HostState.LEAVING:
                raise InvalidInputError(f"{entry.host} was removed. `sky hosts add {pool} {entry.host}` undoes that.")
    mark_drained(pool_editor().infra(pool), [str(host) for host in hosts], is_drained)

    def change(cluster: Cluster, head: Description) -> None:
        if not (entries := [entry for entry in _entries(cluster, hosts) if entry.may_stay]):
            return
        status = ask_head(cluster, ChangeRoster(states={entry.id: state for entry in entries}))
        cluster = record(cluster, status.roster)
        attend_to_absent_hosts(cluster, reporter)
        for entry in entries:
            if is_drained and (running := status.activity[entry.id].running):
                reporter.note(f"{_jobs(running)} of {cluster.name} will finish on {entry.host}.")
            elif not is_drained and (problem := status.activity[entry.id].problem) and head.running:
                reporter.warn(f"{entry.host} is not well: {problem}. `sky start {cluster.name}` brings it back.")
        if is_drained:
            _tell_of_stranded_jobs(cluster, status, "`sky hosts resume`", reporter)

    raise_failures(_change_each(clusters, change, reporter, is_new=lambda _: is_drained))


def _remove_from(cluster: Cluster, entries: Sequence[RosterEntry], reporter: Reporter, *, is_running: bool) -> None:
    if not entries:
        return
    states = {entry.id: HostState.LEAVING if entry.id else HostState.DRAINED for entry in entries}
    if 0 in states:
        reporter.warn(f"{cluster.name} keeps {entries[0].host}, drained, since its queue is there.")
    if not is_running:  # No head will release a node, but one that runs on may still have jobs.
        states |= {entry.id: HostState.LEFT for entry in entries if entry.id and not _has_processes(entry.node)}
    status = ask_head(cluster, ChangeRoster(states=states))
    cluster = record(cluster, status.roster)
    details = cluster.offer.details
    dropped = [name for name in details["dropped"] if name not in (str(entry.host) for entry in entries)]
    cluster = change_cluster(cluster, offer=structs.replace(cluster.offer, details=details | {"dropped": dropped}))
    for entry in (entry for entry in cluster.offer.roster if entry.id and entry.id in states):
        running = status.activity[entry.id].running if entry.is_member else ()
        if entry.is_member:
            until = f"{_jobs(running).lower()} will finish there first" if running else "it is idle first"
            reporter.note(f"{entry.host} takes no more jobs, and leaves {cluster.name} by itself: {until}.")
        if entry.node is None:
            continue
        try:
            if not entry.is_member:
                run_verb(entry.node, "leave")
                reporter.note(f"{entry.host} has left {cluster.name}.")
            reporter.note(_results_on(cluster, entry, entry.node))
        except SkyError as error:
            reporter.warn(
                f"{entry.host} cannot be asked for its results, which stay in {entry.node.work_folder} there. "
                f"If sky runs there, it ends when it next reaches the head. {error}"
            )
    _tell_of_stranded_jobs(cluster, status, "`sky hosts add`", reporter)


def _has_processes(node: Node | None) -> bool:
    with suppress(SkyError):
        return node is not None and inspect_node(node).is_running
    return False


def _results_on(cluster: Cluster, entry: RosterEntry, node: Node) -> str:
    if run_script(node, "check its files", '[ ! -f "${1%/*}/node-0/node.json" ] || echo shared'):
        return f"{entry.host} shares its work folder with the head, so its results are in {node.work_folder} there too."
    paths = json.decode(run_verb(node, "results"), type=list[bytes])
    with Session(cluster) as session:
        jobs = session.call(ListJobs(finished_limit=_JOBS_SEARCHED), Jobs).jobs
    ran = [job.job_id for job in jobs if entry.name in job.hosts]
    if not (paths or entry.is_member):
        return f"No results of {cluster.name} lie in {node.work_folder} on {entry.host}."
    whose = f"The results of {_jobs(ran).lower()}" if ran else "Its results"
    so_far = f": {name_some(paths)}" if paths else ""
    return (
        f"{whose} stay in {node.work_folder} on {entry.host}{so_far}. "
        f"`sky cp {cluster.name}: FOLDER --node {entry.id}` fetches them, also after it has left."
    )


def _tell_of_stranded_jobs(cluster: Cluster, status: RosterStatus, remedy: str, reporter: Reporter) -> None:
    if status.stranded:
        jobs = _jobs(status.stranded)
        reporter.warn(f"{jobs} of {cluster.name} cannot run on the other hosts, and will wait for {remedy}.")


def _tell_of_ended_clusters(hosts: Sequence[Host], reporter: Reporter) -> None:
    names = set(map(str, hosts))
    ended = [c for c in all_clusters() if c.status == ClusterStatus.ENDED and not c.offer.is_ephemeral]
    for name in sorted(names):
        if held := [(c, node) for c in ended for node in c.nodes if str(node.login) == name]:
            cluster, node = held[-1]
            reporter.note(
                f"Ended clusters may have results in {node.root}/clusters on {name}. "
                f"`sky cp {reference(cluster)}: FOLDER` gathers the latest one's."
            )


def _jobs(job_ids: Sequence[int]) -> str:
    ranges = as_ranges(job_ids).split(", ")
    shown = ", ".join(ranges[:10]) + " and others" * (len(ranges) > 10)
    return f"Job{'s' * (len(job_ids) > 1)} {shown}"
