"""Copies files between the client and the nodes of a cluster."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec import structs

from sky.common.file_copy import (
    Destination,
    find,
    has_wildcard,
    local_place,
    needs_folder,
    place_of,
    read_sources,
    receive_stream,
    send_stream,
    travelling_names,
    with_sizes,
)
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotFoundError, ClusterNotUpError, InvalidInputError, SkyError
from sky.model.jobs import as_ranges
from sky.model.reporter import Meter, Reporter
from sky.model.snapshot import name_some, printable
from sky.model.states import ClusterStatus
from sky.model.units import size_in_words
from sky.operations.clusters.roster import up_to_date
from sky.protocol.messages import (
    Attempts,
    Chunk,
    Describe,
    Description,
    Done,
    GetAttempts,
    GetSlots,
    GetSpec,
    Pack,
    Reply,
    Slots,
    Spec,
)
from sky.protocol.transfers import (
    FindFiles,
    FindTarget,
    FoundFiles,
    FoundTarget,
    Match,
    Omission,
    ReadCode,
    ReadFiles,
    StreamItem,
    TransferRequest,
    WriteFiles,
    Written,
)
from sky.remote.download import NodeRoute, TarStream, request_tar
from sky.remote.parallel import try_each
from sky.remote.session import Session
from sky.state.cache import Notices
from sky.state.lookup import reference, with_companions
from sky.transport.connect import transport_to

_FAILURES_SHOWN = 20
_RELEASE_1_FOUND_NOTHING = "Nothing on the host matches"  # That release has no other way to say so.
_R = TypeVar("_R", bound=Reply)


class Copied(NamedTuple):
    paths: list[str]  # These are the local paths of the copies.
    files: int  # Links are included.
    size: int


def copy(
    cluster: Cluster, source: str, target: str, node: int | None, reporter: Reporter, *, job_id: int | None = None
) -> Copied:
    """Gathers from one node, a job's nodes or all. Whatever can be copied is, before an error names the rest."""
    reporter.step(f"Looking for {source} on {cluster.name}")
    report = _Omissions(reporter)
    if node is None and job_id is None:
        _tell_of_removed_hosts(cluster, reporter)
    with _routes(cluster, node, job_id) as routes:
        gather = _gather_from_release_1 if cluster.runs_release_1 else _gather
        destination = gather(routes, os.fsencode(source), target, report)
    if destination is None or not destination.paths:
        report.conclude()
        where = cluster.name if node is None and job_id is None else ", ".join(route.name for route in routes)
        raise SkyError(f"No file or folder on {where} matches {printable(source)}. Look for it with `sky ssh`.")
    return report.conclude_download(destination, target)


def _tell_of_removed_hosts(cluster: Cluster, reporter: Reporter) -> None:
    with Notices(cluster.id) as notices:
        for entry in cluster.offer.roster:
            if entry.node and not entry.is_member and notices.is_new("removed", entry.id, entry.setup_round):
                reporter.note(f"{entry.host} has left {cluster.name}, so only --node {entry.id} copies from there.")


def copy_code(cluster: Cluster, job_id: int, target: str, reporter: Reporter) -> Copied:
    """Writes the files that a job was submitted with into the folder `target`."""
    _refuse_release_1(cluster, "send a job's code")
    report = _Omissions(reporter)
    with _routes(cluster, 0, None) as (head,):
        spec = head.first(lambda session, _: session.wire.call(GetSpec(job_id), Spec)).spec
        if spec.snapshot is None:
            raise SkyError(f"Job {job_id} had no workdir. `sky show {cluster.name} {job_id}` gives its command.")
        destination = Destination(local_place(target, must_be_folder=True))
        with reporter.showing(Meter(f"Copying the code of job {job_id} from", head.name)) as meter:
            head.then(partial(_receive, ReadCode(spec.snapshot), destination, meter, report))
    return report.conclude_download(destination, target)


def upload(
    source: str, cluster: Cluster, target: str, node: int | None, reporter: Reporter, *, job_id: int | None = None
) -> None:
    """Sends to one node, a job's nodes or all. Nodes that share the target are sent to once."""
    _refuse_release_1(cluster, "take uploads")
    if cluster.status == ClusterStatus.ENDED:
        raise ClusterNotFoundError(f"Cluster {cluster.name} has ended, so it takes no files. Launch it again.")
    report, found = _Omissions(reporter), find(os.getcwdb(), os.path.expanduser(os.fsencode(source)))
    report.add(found.omissions)
    if all(os.path.exists(m.path) and not (os.path.isfile(m.path) or os.path.isdir(m.path)) for m in found.matches):
        report.conclude()
        raise InvalidInputError(f"No file or folder on this machine matches {printable(source)}. Check the path.")
    names = travelling_names(found.matches)
    sources = {names[match.name]: match.path for match in found.matches}
    must_be_folder, done = needs_folder(sources) or target.endswith("/"), set()
    size = _total_size(with_sizes(found.matches))
    with _routes(cluster, node, job_id) as routes:
        for route, there in _ask_each(routes, FindTarget(os.fsencode(target)), FoundTarget, report):
            if there.identity in done:
                continue
            place = place_of(there.path, is_folder=there.is_folder, must_be_folder=must_be_folder)
            with report.failures_of(route):
                with reporter.showing(Meter(f"Copying {source} to", route.name, size)) as meter:
                    written = route.then(partial(_send, place, sources, meter))
                report.add(written.omissions, route.name)
                if written.paths:
                    where = printable(written.paths[0] if len(written.paths) == 1 else there.path)
                    reporter.note(f"Copied {_amount(written.files, written.size)} to {where} on {route.name}.")
                done |= {there.identity} - {None}
    report.conclude()


def _gather(routes: Sequence[NodeRoute], path: bytes, target: str, report: "_Omissions") -> Destination | None:
    answers = _ask_each(routes, FindFiles(path), FoundFiles, report)
    for route, found in answers:
        report.add(found.omissions, route.name)
    if not (names := travelling_names(match for _, found in answers for match in found.matches)):
        return None
    destination = Destination(local_place(target, must_be_folder=needs_folder(names.values())))
    done: set[tuple[bytes, str | None]] = set()
    for route, found in answers:
        if matches := [match for match in found.matches if (match.name, match.identity) not in done]:
            request = ReadFiles({names[match.name]: match.path for match in matches})
            meter = Meter(f"Copying {os.fsdecode(path)} from", route.name, _total_size(matches))
            with report.failures_of(route), report.reporter.showing(meter):
                route.then(partial(_receive, request, destination, meter, report))
                done.update((match.name, match.identity) for match in matches if match.identity)
    return destination


def _gather_from_release_1(
    routes: Sequence[NodeRoute], path: bytes, target: str, report: "_Omissions"
) -> Destination | None:
    destination = None
    must_be_folder = has_wildcard(path) and len(routes) > 1  # Later nodes may hold other matches.

    def fetch(route: NodeRoute, session: Session, node: int) -> None:
        nonlocal destination
        try:
            archive = TarStream(request_tar(session, Pack(path, node)))
        except SkyError as error:
            if str(error).startswith(_RELEASE_1_FOUND_NOTHING):
                return
            raise
        if destination is None:
            destination = Destination(local_place(target, must_be_folder=must_be_folder or archive.has_several_sources))
        with report.reporter.showing(Meter(f"Copying {os.fsdecode(path)} from", route.name)) as meter:
            report.add(destination.add(_counted(archive.items(), meter), route.name), route.name)

    for route in routes:
        with report.failures_of(route):
            if routes[0].index or not route.index or path[:1] in b"/~" or not _shares_the_heads_folder(route):
                route.first(partial(fetch, route))
    return destination


def _shares_the_heads_folder(route: NodeRoute) -> bool:
    return transport_to(route.node.login).run(["test", "-d", f"{route.node.cluster_folder}/node-0"]).exit_code == 0


def _receive(
    request: TransferRequest, destination: Destination, meter: Meter, report: "_Omissions", session: Session, node: int
) -> None:
    session.wire.send(structs.replace(request, node=node))
    report.add(destination.add(_counted(receive_stream(session.wire), meter), meter.host), meter.host)


def _send(place: WriteFiles, sources: dict[bytes, bytes], meter: Meter, session: Session, node: int) -> Written:
    session.wire.send(structs.replace(place, node=node))
    send_stream(session.wire, _counted(read_sources(sources), meter))
    session.wire.send(Done())
    return session.wire.expect(Written)


def _counted(items: Iterable[StreamItem], meter: Meter) -> Iterator[StreamItem]:
    for item in items:
        yield item
        if isinstance(item, Chunk):
            meter.advance(len(item.data))


def _total_size(matches: Sequence[Match]) -> int | None:
    sizes = [match.size for match in matches if match.size is not None]
    return sum(sizes) if len(sizes) == len(matches) else None


def _ask_each(
    routes: Sequence[NodeRoute], request: TransferRequest, kind: type[_R], report: "_Omissions"
) -> list[tuple[NodeRoute, _R]]:
    """The answers of the nodes that could be reached."""

    def ask(route: NodeRoute) -> _R:
        with closing(route):  # A server allows only so many open sessions.
            return route.first(lambda session, node: session.wire.call(structs.replace(request, node=node), kind))

    answers = []
    for route, answer in zip(routes, try_each(ask, routes), strict=True):
        with report.failures_of(route):
            if isinstance(answer, SkyError):
                raise answer
            answers.append((route, answer))
    return answers


@contextmanager
def _routes(cluster: Cluster, node: int | None, job_id: int | None) -> Iterator[list[NodeRoute]]:
    """With neither a node nor a job, the nodes of the cluster's companions are included."""
    clusters = [cluster]
    if node is None and job_id is None and cluster.offer.roster:
        has_ended = cluster.status == ClusterStatus.ENDED
        clusters += [one for one in with_companions(reference(cluster), or_ended=has_ended) if one.id != cluster.id]
    current = [up_to_date(one, Reporter()) for one in clusters]
    with ExitStack() as stack:
        routes = (NodeRoute(one, index) for one in current for index in node_indexes(one, node, job_id))
        yield [stack.enter_context(closing(route)) for route in routes]


def node_indexes(cluster: Cluster, node: int | None, job_id: int | None) -> Sequence[int]:
    name, count = cluster.name, len(cluster.nodes)
    if cluster.status == ClusterStatus.ENDED and not count:
        raise ClusterNotFoundError(f"Cluster {name} has ended, and its disks with it. `sky logs` still works.")
    if not count:
        raise ClusterNotUpError(f"Cluster {name} is {cluster.status}. Run `sky start {name}`.")
    members = list(cluster.nodes_by_id)
    if node is not None and node not in cluster.nodes_with_files:
        raise InvalidInputError(f"Cluster {name} has no node {node}: its nodes are {as_ranges(members)}.")
    with Session(cluster) as session:
        indexes = _nodes_of_job(session, job_id) if job_id else members if node is None else [node]
        if cluster.offer.in_allocation and any(indexes) and not session.call(Describe(), Description).running:
            return [0]  # Without its allocation, a cluster has only the files that the login node sees.
    return indexes


def _nodes_of_job(session: Session, job_id: int) -> list[int]:
    """The nodes of all the job's attempts. They are found by name, since a restart may have renumbered them."""
    cluster, hosts = session.cluster, set()
    if not (cluster.runs_release_1 or cluster.offer.in_allocation):
        hosts = {host for attempt in session.call(GetAttempts(job_id), Attempts).attempts for host in attempt.hosts}
    names = {index: str(node.login) for index, node in cluster.nodes_by_id.items()}
    names |= {entry.id: entry.name for entry in cluster.offer.roster}
    named = [index for index, name in names.items() if name in hosts]
    indexes = named or sorted({slot.node for slot in session.call(GetSlots(job_id), Slots).slots})
    if not indexes:
        raise SkyError(f"Job {job_id} has not run on any node. Leave out --job to use every node.")
    if not cluster.nodes_with_files.keys() >= set(indexes):
        raise SkyError(f"Job {job_id} ran on a host that has left {cluster.name}. Copy from there with scp.")
    return indexes


def _refuse_release_1(cluster: Cluster, action: str) -> None:
    if cluster.runs_release_1:
        raise SkyError(cluster.upgrade_advice(f"cannot {action}"))


def _amount(files: int, size: int) -> str:
    return f"{files} file{'s' * (files != 1)} ({size_in_words(size)})"


class _Omissions:
    """Collects what a copy left out, to say it once at the end."""

    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._lost_nodes: list[str] = []
        self._omissions: dict[tuple[str, bytes, str], list[str]] = {}  # The values are the hosts that reported each.

    def add(self, omissions: Iterable[Omission], host: str = "this machine") -> None:
        for omission in omissions:
            self._omissions.setdefault((omission.kind, omission.path, omission.cause), []).append(host)

    @contextmanager
    def failures_of(self, route: NodeRoute) -> Iterator[None]:
        try:
            with closing(route):
                yield
        except SkyError as error:
            self._lost_nodes.append(f"Node {route.index} ({route.name}) was left out, in whole or part: {error}")

    def conclude_download(self, destination: Destination, target: str) -> Copied:
        paths = [os.fsdecode(path) for path in destination.paths]
        where = printable(paths[0] if len(paths) == 1 else target)
        self.reporter.note(f"Copied {_amount(destination.files, destination.size)} to {where}.")
        if renamed := [os.path.relpath(path) for path in destination.renamed]:
            self.reporter.warn(
                "Nodes hold different files under one name, and all were kept. The first node's has the plain name, "
                f"and the others bear their host's: {name_some(renamed)}. --node or --job picks one."
            )
        self.conclude()
        return Copied(paths, destination.files, destination.size)

    def conclude(self) -> None:
        """Warns of what was skipped, and raises if anything that could be asked for was not copied."""
        if special := [path for kind, path, _ in self._omissions if kind == "special"]:
            self.reporter.warn(f"Sockets, FIFOs and devices cannot be copied, and were skipped: {name_some(special)}.")
        if growing := [path for kind, path, _ in self._omissions if kind == "growing"]:
            self.reporter.warn(f"These were still being written; copy again for the rest: {name_some(growing)}.")
        lines = [
            f"Not copied: {printable(path)}: {cause} ({', '.join(dict.fromkeys(hosts))})."
            for (kind, path, cause), hosts in self._omissions.items()
            if kind == "failed"
        ]
        if len(lines) > _FAILURES_SHOWN:
            lines[_FAILURES_SHOWN:] = [f"{len(lines) - _FAILURES_SHOWN} more were not copied."]
        if lines or self._lost_nodes:
            raise SkyError("\n".join([*self._lost_nodes, *lines, "Fix that, and copy again."]))
