"""Answers the requests about one job or one sweep. Each runs in a thread of its own, and may wait for a head."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Annotated, NamedTuple
from urllib.parse import quote, unquote_to_bytes

from msgspec import Meta, Struct
from starlette.responses import RedirectResponse, Response

from sky.dashboard.cluster_watch import ClusterWatch
from sky.dashboard.downloads import download_response
from sky.dashboard.fleet import Fleet
from sky.dashboard.job_list import MANAGED, AnyJob, SourceView, count_by_group, source_view
from sky.dashboard.log_pages import LogPage, LogQuery, log_page, plain_text
from sky.dashboard.metric_history import MetricHistory, MetricsView
from sky.dashboard.ports import Forwards, PortView
from sky.dashboard.sweep import SweepQuery, SweepTable, sweep_table
from sky.model.errors import InvalidInputError, JobNotFoundError
from sky.model.jobs import NOTES
from sky.model.managed import ManagedJob
from sky.model.reporter import Reporter
from sky.model.snapshot import printable
from sky.model.states import JobStatus
from sky.operations.jobs.log_parts import JobLogs
from sky.operations.jobs.queue import find_job
from sky.operations.jobs.records import JobRecord, show
from sky.operations.jobs.work_folder import Download, list_folder, open_download, route_to
from sky.protocol.messages import SearchLog
from sky.protocol.wire import BLOCK
from sky.remote.history import host_name_of

_MOST_MATCHES = 100
_NOTES_BYTES = 1 << 14
_FIRST_SECONDS = 0.8
_NEW_JOB_SECONDS = 3
Port = Annotated[int, Meta(ge=1, le=65535)]


class JobName(NamedTuple):
    cluster: str
    job_id: int


class NoQuery(Struct):
    pass


class SearchQuery(Struct):
    stream: str
    text: Annotated[str, Meta(min_length=1, max_length=200)]
    start: Annotated[int, Meta(ge=0, le=1 << 60)] = 0


class StreamQuery(Struct):
    stream: str


class FileQuery(Struct):
    node: Annotated[int, Meta(ge=0)] = 0
    path: str = ""  # It is percent-encoded, since a file's name need not be UTF-8.


class PortQuery(Struct):
    port: Port


class JobView(Struct, kw_only=True):
    record: JobRecord
    managed: ManagedJob | None
    cluster_id: str
    cluster_status: str
    streams: dict[str, int]
    notes: list[str]
    nodes: dict[int, str]  # These nodes have a work folder, and each maps to its host's name.


class SearchView(Struct):
    matches: list[tuple[int, str]]  # Each has an offset and a line.
    resume: int | None  # The search continues from here, unless it is complete.


class FileView(Struct):
    name: str
    path: str
    is_folder: bool
    size: int
    modified_at: float


class FolderView(Struct):
    entries: list[FileView]
    left_out: int


class SweepView(Struct, kw_only=True):
    table: SweepTable | None  # This is None until the cluster has answered.
    source: SourceView
    group: int
    cluster_id: str
    secret_names: tuple[str, ...] = ()  # A rerun needs their values again.


class JobRoutes:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._forwards = Forwards()
        self._history = lru_cache(maxsize=16)(lambda _cluster_id, _job_id: MetricHistory())

    def _watch(self, name: JobName) -> ClusterWatch:
        """A managed job's log is that of the job with the same id on the controllers' cluster."""
        if name.cluster != MANAGED:
            return self._fleet.watch(name.cluster)
        self._fleet.watches()
        self._fleet.observe(())
        if self._fleet.managed.controller is None:
            raise JobNotFoundError("There are no managed jobs. `sky jobs launch` starts one.")
        if name.job_id not in self._fleet.managed.jobs:  # It may have been submitted a moment ago.
            self._fleet.managed.controller.hurry(_NEW_JOB_SECONDS)
            self._fleet.managed.poller.hurry(_NEW_JOB_SECONDS)
        return self._fleet.managed.controller

    def record(self, name: JobName, _: NoQuery) -> JobView:
        watch = self._watch(name)
        cluster = watch.cluster
        managed = self._fleet.managed.job(name.job_id) if name.cluster == MANAGED else None
        with watch.session() as session:
            record, logs = show(session, name.job_id, Reporter()), JobLogs(session, name.job_id)
            streams = logs.sizes()
            size = streams.pop(NOTES, 0)
            notes = logs.read(NOTES, max(0, size - _NOTES_BYTES), _NOTES_BYTES) if size else b""
        if record.status.is_final:
            self._forwards.close(cluster, name.job_id)
        names = {entry.id: entry.name for entry in cluster.offer.roster}
        return JobView(
            record=record,
            managed=managed,
            cluster_id=cluster.id,
            cluster_status=cluster.status,
            streams=streams,
            notes=list(dict.fromkeys(map(plain_text, notes.splitlines()))),
            nodes={index: names.get(index) or host_name_of(cluster, index) for index in cluster.nodes_with_files},
        )

    def log(self, name: JobName, query: LogQuery) -> LogPage:
        with self._watch(name).session() as session:
            logs = JobLogs(session, name.job_id)
            return log_page(lambda offset, limit: logs.read(query.stream, offset, limit), query)

    def search(self, name: JobName, query: SearchQuery) -> SearchView:
        request = SearchLog(name.job_id, query.stream, query.text.encode(), _MOST_MATCHES, query.start, True)
        with self._watch(name).session() as session:
            found = JobLogs(session, name.job_id).search(request)
        matches = [(match.offset, plain_text(match.line)) for match in found.matches]
        return SearchView(matches, None if found.is_complete else found.offset)

    def download_log(self, name: JobName, query: StreamQuery) -> Response:
        with ExitStack() as stack:
            logs = JobLogs(stack.enter_context(self._watch(name).new_session()), name.job_id)
            if (size := logs.sizes().get(query.stream)) is None:
                raise InvalidInputError(f"The job has no log named {query.stream!r}.")

            def chunks() -> Iterator[bytes]:
                for offset in range(0, size, BLOCK):
                    yield logs.read(query.stream, offset, min(BLOCK, size - offset))

            file_name = os.fsencode(f"job-{name.job_id}.{query.stream}")
            return download_response(Download(file_name, size, chunks()), stack.pop_all())

    def metrics(self, name: JobName, _: NoQuery) -> MetricsView:
        watch = self._watch(name)
        with watch.session() as session:
            job = self._fleet.managed.job(name.job_id) if name.cluster == MANAGED else None
            has_ended = (job or find_job(session, name.job_id, Reporter())).status.is_final
            history = self._history(watch.cluster.id, name.job_id)
            return history.read(JobLogs(session, name.job_id), has_ended=has_ended)

    def files(self, name: JobName, query: FileQuery) -> FolderView:
        path = unquote_to_bytes(query.path)
        listing = list_folder(self._watch(name).answering_cluster(), query.node, path)
        entries = [
            FileView(printable(one.name), quote(os.path.join(path, one.name)), one.is_folder, one.size, one.modified_at)
            for one in listing.entries
        ]
        return FolderView(entries, listing.left_out)

    def download(self, name: JobName, query: FileQuery) -> Response:
        with ExitStack() as stack:
            route = stack.enter_context(closing(route_to(self._watch(name).answering_cluster(), query.node)))
            return download_response(open_download(route, unquote_to_bytes(query.path)), stack.pop_all())

    def ports(self, name: JobName, _: NoQuery) -> list[PortView]:
        watch = self._watch(name)
        with watch.session() as session:
            is_running = find_job(session, name.job_id, Reporter()).status == JobStatus.RUNNING
            return self._forwards.ports(session, name.job_id) if is_running else []

    def open_port(self, name: JobName, query: PortQuery) -> Response:
        local_port = self._forwards.open(self._watch(name).cluster, name.job_id, query.port)
        return RedirectResponse(f"http://127.0.0.1:{local_port}/", 303)

    def close_port(self, name: JobName, query: PortQuery) -> None:
        self._forwards.close(self._watch(name).cluster, name.job_id, query.port)

    def sweep(self, name: JobName, query: SweepQuery) -> SweepView:
        watch = self._watch(name)
        watch.queue_poller.await_first(_FIRST_SECONDS)
        watch.want_all_jobs()
        if name.job_id > watch.queue.latest_id and not watch.problem:  # It may have been submitted a moment ago.
            watch.hurry(_NEW_JOB_SECONDS)
        source = source_view(watch)
        known: dict[int, AnyJob] = dict(self._fleet.managed.jobs if name.cluster == MANAGED else watch.queue.jobs)
        if (named := known.get(name.job_id)) is None:
            if not (source.is_loading or source.problem):
                raise JobNotFoundError(f"There is no sweep {name.job_id} on {name.cluster}.")
            return SweepView(table=None, source=source, group=name.job_id, cluster_id=watch.cluster.id)
        group = named.group or named.job_id
        table = sweep_table([job for job in known.values() if job.group == group] or [named], query)
        if name.cluster != MANAGED and (counts := watch.queue.sweep_counts.get(group)):
            table.counts = count_by_group(counts.items())
        view = SweepView(table=table, source=source, group=group, cluster_id=watch.cluster.id)
        if name.cluster != MANAGED:
            view.secret_names = watch.secret_names(group)
        return view
