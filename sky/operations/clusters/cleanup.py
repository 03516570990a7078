"""Removes sky from hosts that stay on after their cluster: those of a pool, and a site's login node."""

from typing import NamedTuple

from sky.model.cluster import Cluster, Node
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.states import ClusterEvent, ClusterStatus
from sky.operations.clusters.lifecycle import Teardown, drain_and_save_logs, set_status, unsaved_logs_message
from sky.operations.clusters.repair import end_node, inspect_nodes
from sky.remote.bootstrap import Ending, Installation, host_name, run_verb
from sky.remote.buckets import flush_hosts
from sky.remote.credentials import forget_credentials
from sky.remote.parallel import try_each
from sky.state.clusters import change_cluster, remove_cluster


class _Outcome(NamedTuple):
    problems: list[str]  # Each names something that could not be done.
    holders: list[Node]  # These nodes hold results, or could not be asked.


def clean_up_hosts(cluster: Cluster, request: Teardown, reporter: Reporter, *, head_needs_config: bool) -> Cluster:
    """Ends the jobs, saves their logs, ends sky's processes, and records the cluster as STOPPED or ENDED.

    With `head_needs_config`, a head without its node.json has been wiped, and has no logs to save.
    """
    name, outcome = cluster.name, _Outcome([], [])
    if cluster.nodes:
        outcome = _drain_and_end(cluster, request, reporter, head_needs_config=head_needs_config)
    if request.is_stop:
        if outcome.problems:
            raise record_failure(cluster, outcome.problems, f"Run `sky stop {name}` again when it is back.")
        return set_status(cluster, ClusterEvent.TORN_DOWN, ClusterStatus.STOPPED, teardown=None)
    if outcome.problems and not request.purge:
        remedy = f"Try again when it is back, or forget it with `sky down -p {name}`."
        raise record_failure(cluster, outcome.problems, remedy)
    for problem in outcome.problems:
        reporter.warn(problem)
    forget_credentials(cluster)
    if outcome.holders and request.ending != "delete":
        reporter.note(
            f"The results of {name} stay in {_places(outcome.holders)}. `sky cp {name}: FOLDER` gathers them."
        )
    return set_status(cluster, ClusterEvent.TORN_DOWN, ClusterStatus.ENDED)


def delete_files_of_ended(cluster: Cluster, reporter: Reporter) -> Cluster:
    cluster, installations = inspect_nodes(cluster, reporter)
    if failures := _end_nodes(cluster, installations, "delete"):
        raise SkyError("\n".join(map(str, failures)))
    return change_cluster(cluster, nodes=())


def discard(cluster: Cluster) -> None:
    """Removes the files and the record of a cluster that was staged, but that its site refused."""
    try_each(lambda node: run_verb(node, "delete"), cluster.nodes[:1])
    forget_credentials(cluster)
    remove_cluster(cluster)


def record_failure(cluster: Cluster, problems: list[str], remedy: str) -> SkyError:
    """Records that a teardown could not be finished, and returns the error to raise."""
    set_status(cluster, ClusterEvent.TEARDOWN_FAILED, ClusterStatus.UNKNOWN, reason=problems[0])
    return SkyError("\n".join([*problems, remedy]))


def _drain_and_end(cluster: Cluster, request: Teardown, reporter: Reporter, *, head_needs_config: bool) -> _Outcome:
    cluster, installations = inspect_nodes(cluster, reporter)
    head, head_error = installations[0], None
    if isinstance(head, SkyError):
        head_error = head
    elif not head.has_runtime or (head_needs_config and head.was_wiped):
        reporter.warn(unsaved_logs_message(cluster, f"the head, {host_name(cluster.nodes[0])}, has lost sky's files."))
    else:
        head_error = drain_and_save_logs(cluster, request, reporter)
    if head_error:
        problems = [unsaved_logs_message(cluster, head_error)]
    else:
        problems, cluster = [], change_cluster(cluster, teardown="ending")
    reporter.step(f"Ending sky's processes on {cluster.name}")
    # A host that was already known to be absent does not hold up a stop, since the next start deals with it.
    absent = [
        found for node, found in zip(cluster.nodes, installations, strict=True) if node not in cluster.present_nodes
    ]
    excused = [found for found in absent if request.is_stop and isinstance(found, SkyError)]
    for error in excused:
        reporter.warn(f"An absent host could not be stopped, so sky may still run there. {error}")
    # Logs that the client has no copy of must not be deleted.
    failures = _end_nodes(cluster, installations, "stop" if head_error else request.ending)
    failures = [failure for failure in failures if failure not in excused]
    problems += [str(failure) for failure in failures if not head_error or failure.args != head_error.args]
    if not problems and any(isinstance(found, Installation) and found.has_buckets for found in installations):
        for unsent in flush_hosts(cluster):  # The mounts are gone, so this only names what their caches still hold.
            reporter.warn(unsent)
    pairs = zip(cluster.nodes, installations, strict=True)
    return _Outcome(problems, [node for node, found in pairs if isinstance(found, SkyError) or found.has_results])


def _end_nodes(cluster: Cluster, installations: list[Installation | SkyError], ending: Ending) -> list[SkyError]:
    def end(index: int) -> None:
        if isinstance(found := installations[index], SkyError):
            raise found
        end_node(cluster, cluster.nodes[index], found, ending)

    return [failure for failure in try_each(end, range(len(cluster.nodes))) if failure]


def _places(nodes: list[Node]) -> str:
    hosts: dict[str, dict[str, None]] = {}
    for node in nodes:
        hosts.setdefault(node.work_folder, {})[host_name(node)] = None
    return ", and in ".join(f"{folder} on {', '.join(names)}" for folder, names in hosts.items())
