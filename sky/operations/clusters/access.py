"""Reaches a cluster's nodes outside the queue, through a shell or a forwarded port."""

import shlex
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, InvalidInputError, SkyError
from sky.model.jobs import as_ranges
from sky.model.reporter import Reporter
from sky.model.states import JobStatus
from sky.operations.clusters.roster import up_to_date
from sky.protocol.messages import GetSlots, Jobs, ListJobs, Slots
from sky.protocol.streams import FindPort, OpenPort, Stream, splice
from sky.remote.session import Session
from sky.remote.streams import StreamRefusedError, Streams, shell_through_keeper
from sky.transport.base import STANDARD_OUTPUTS, Outputs
from sky.transport.connect import transport_to
from sky.transport.forwarding import listen

# $1 is shell text that adds the cluster's Python to PATH. A login shell resets PATH, so it runs that at its prompt.
_IN_THE_WORK_FOLDER = (
    'cd "$0" 2>/dev/null; [ $# = 1 ] && export PROMPT_COMMAND="$1" && exec "${SHELL:-bash}" -l; '
    'eval "$1"; shift; exec "$@"'
)
_ADD_PYTHON = '[ -n "${_sky_path-}" ] || { _sky_path=$(%s 2>/dev/null || echo "$PATH"); PATH=$_sky_path; }'


def _with_node(cluster: Cluster, index: int) -> Cluster:
    """Another client may have added the node."""
    return cluster if index in cluster.nodes_by_id else up_to_date(cluster, Reporter())


def check_node(cluster: Cluster, index: int) -> None:
    if not cluster.nodes:
        raise ClusterNotUpError(f"Cluster {cluster.name} is {cluster.status}. Run `sky start {cluster.name}`.")
    ids = cluster.offer.node_ids if cluster.offer.in_allocation else cluster.nodes_by_id
    if index not in ids:
        raise InvalidInputError(f"{cluster.name} has no node {index}: its nodes are {as_ranges(ids)}.")


def require_current_runtime(cluster: Cluster, feature: str) -> None:
    if cluster.runs_release_1:
        raise InvalidInputError(cluster.upgrade_advice(f"lacks {feature}"))


def shell(
    cluster: Cluster,
    command: str | Sequence[str],
    index: int | None,
    *,
    terminal: bool,
    outputs: Outputs = STANDARD_OUTPUTS,
    job_id: int | None = None,
) -> int:
    """Runs text in bash, or a sequence as an exact argv. If the command is empty, the user's shell runs.

    With no node, it runs on the head, or with `job_id` where that job's first rank does.
    """
    argv = ["bash", "-c", command] if isinstance(command, str) and command else list(command)
    if job_id is not None:
        index = _node_of_job(cluster, job_id, index)
        return shell_through_keeper(cluster, argv, index, outputs, terminal=terminal, job_id=job_id)
    cluster = _with_node(cluster, index := index or 0)
    check_node(cluster, index)
    if cluster.offer.in_allocation:
        return shell_through_keeper(cluster, argv, index, outputs, terminal=terminal)
    node = cluster.nodes_by_id[index]
    add_python = _ADD_PYTHON % shlex.join([node.python, "-I", "-m", "sky.agent.shims.cluster_python", node.folder])
    return transport_to(node.login).interact(
        ["sh", "-c", _IN_THE_WORK_FOLDER, node.work_folder, add_python, *argv], terminal=terminal, outputs=outputs
    )


def _node_of_job(cluster: Cluster, job_id: int, wanted: int | None) -> int:
    require_current_runtime(cluster, "`sky ssh --job`")
    with Session(cluster) as session:
        job = session.call(ListJobs((job_id,)), Jobs).jobs[0]
        slots = session.call(GetSlots(job_id), Slots).slots
    if job.status.is_final:
        raise InvalidInputError(
            f"Job {job_id} has ended as {job.status}, so it cannot be entered. "
            f"`sky ssh {cluster.name}` reaches its results, and with --gpus 1 holds a GPU too."
        )
    if job.status != JobStatus.RUNNING or not slots:
        why = f" ({job.reason})" if job.reason else ""
        raise InvalidInputError(f"Job {job_id} is {job.status}{why}. Enter it once it runs.")
    nodes = [slot.node for slot in slots]
    if wanted not in (None, *nodes):
        raise InvalidInputError(f"Job {job_id} does not run on node {wanted}. Give --node one of: {as_ranges(nodes)}.")
    return nodes[0] if wanted is None else wanted


@contextmanager
def port_forward(
    cluster: Cluster,
    port: int,
    *,
    node: int | None = None,
    local_port: int | None = None,
    job_id: int | None = None,
    reporter: Reporter | None = None,
) -> Iterator[int]:
    """Yields the local port: `local_port`, or else the same number if it is free, or else any.

    With no node, the port is looked for on the job's nodes, or on all. Nothing need listen there yet.
    """
    with closing(Streams(cluster)) as streams:
        request = FindPort(port, node, job_id)
        with forwarded(streams, request, local_port, reporter or Reporter()) as chosen:
            yield chosen


@contextmanager
def forwarded(streams: Streams, request: FindPort, local_port: int | None, reporter: Reporter) -> Iterator[int]:
    """Forwards one port, and yields the local port. Several forwarded ports may share `streams`."""
    cluster, port = streams.cluster, request.port
    _check_request(cluster, request, local_port)
    target = _Target(streams, request, reporter)
    if local_port is None and _is_this_machine(cluster):
        local_port = 0
    with ExitStack() as stack:
        try:
            chosen = stack.enter_context(listen(port if local_port is None else local_port, target.serve))
        except SkyError:
            if local_port is not None:
                raise
            chosen = stack.enter_context(listen(0, target.serve))
            reporter.note(f"Local port {port} is not free, so {chosen} is used.")
        yield chosen


def _check_request(cluster: Cluster, request: FindPort, local_port: int | None) -> None:
    for number, lowest in ((request.port, 1), (local_port or 0, 0)):
        if not lowest <= number <= 65535:
            raise InvalidInputError(f"{number} is not a port. Use a number from 1 to 65535.")
    if request.node is not None and request.job_id is not None:
        raise InvalidInputError("Name a node or a job, not both.")
    check_node(_with_node(cluster, request.node or 0), request.node or 0)
    if local_port == request.port and not request.node and _is_this_machine(cluster):
        raise InvalidInputError(
            f"{cluster.name} runs on this machine, so port {local_port} would lead to itself. Use another local port."
        )


def _is_this_machine(cluster: Cluster) -> bool:
    head, here = cluster.nodes[0], socket.gethostname()
    return head.address in ("localhost", "127.0.0.1", here) or not (head.login or cluster.offer.in_allocation)


class _Target:
    """The far end of a forwarded port. It is looked for again whenever it is not where it last was."""

    def __init__(self, streams: Streams, request: FindPort, reporter: Reporter) -> None:
        self._streams, self._request, self._reporter = streams, request, reporter
        self._node: int | None = None
        self._find()
        if self._node is None:
            reporter.note(f"{self._nothing_listens()} yet. Connections will work once something does.")

    def serve(self, connection: socket.socket) -> None:
        try:
            splice(self._open(), connection)
        except StreamRefusedError as error:
            self._reporter.warn(f"{self._nothing_listens()} ({error}). Check that the server runs, and its port.")
        except SkyError as error:
            self._reporter.warn(f"A connection to port {self._request.port} was not forwarded. {error}")

    def _open(self) -> Stream:
        if self._node is not None:
            try:
                return self._open_on(self._node)
            except SkyError:
                if self._request.node is not None:
                    raise
        node = self._find()
        if node is None and self._request.job_id is not None:
            raise StreamRefusedError("it may still be waiting or starting")
        return self._open_on(node if node is not None else self._request.node or 0)

    def _open_on(self, node: int) -> Stream:
        return self._streams.open(node, lambda number: OpenPort(number, self._request.port), repeatable=True)

    def _find(self) -> int | None:
        found, port = self._streams.find_port(self._request), self._request.port
        if found.node not in (None, self._node):
            if found.node and self._request.node is None:
                self._reporter.note(f"Port {port} is on node {found.node}.")
            if not found.is_own:
                self._reporter.warn(f"What listens on port {port} of node {found.node} belongs to another user.")
        self._node = found.node
        return found.node

    def _nothing_listens(self) -> str:
        request, place = self._request, self._streams.cluster.name
        if request.node is not None:
            place = f"node {request.node} of {place}"
        elif request.job_id is not None:
            place = f"job {request.job_id}'s nodes"
        return f"Nothing listens on port {request.port} of {place}"
