"""Follows jobs: writes out their logs with no gap or repeat, and waits for their end."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from msgspec import structs

from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, HostUnreachableError, JobNotFoundError
from sky.model.jobs import NOTES, SETUP_ATTEMPT, Job, parse_stream, streams_in_order
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus, JobStatus
from sky.operations.jobs.queue import (
    check_pods_of,
    fall_back_on_history,
    find_job,
    list_jobs,
    only_history_is_left,
    with_pointer_to_earlier,
)
from sky.protocol.messages import AwaitJobs, Follow, JobCounts, JobUpdate, ListJobs, LogChunk
from sky.remote.history import folder_of, saved_log
from sky.remote.session import Session
from sky.state.lookup import cluster_by_id

RECONNECT_LIMIT = 600
_LINE_LIMIT = 1 << 16


def write_log(
    session: Session, request: Follow, out: BinaryIO, reporter: Reporter, on_update: Callable[[Job], None] | None = None
) -> Job:
    """Writes one job's log to `out`, and returns the job as it was when the log ended."""
    printer, trouble, told = LogPrinter(out, reporter), TroubleReporter(reporter), None
    if session.cluster.status == ClusterStatus.PENDING and request.until_end:
        _await_allocation(session, request, reporter)
    for event in events(session, request, reporter):
        if isinstance(event, LogChunk):
            printer.write(event)
            continue
        job = event.job
        if on_update:
            on_update(job)
        if event.last:
            printer.finish()
        elif job.status == JobStatus.PENDING and job.reason not in (None, told):
            told = job.reason
            reporter.step(f"Job {job.job_id} is pending: {told}")
        elif job.status != JobStatus.PENDING:
            reporter.pause()
            if request.until_end:
                trouble.observe(job)
                check_pods_of([job], session.cluster)
    if session.cluster.offer.in_allocation and not job.status.is_final:
        if request.until_end and not session.cluster.status.is_off:
            _await_allocation(session, request, reporter)  # The head fell silent; the site will say why.
        job = find_job(session, job.job_id, reporter)
    return job


def _await_allocation(session: Session, request: Follow, reporter: Reporter) -> None:
    from sky.operations.clusters.allocation import await_allocation  # A usual `sky logs` need not load the providers.

    if not find_job(session, request.job_id, reporter).status.is_final:
        session.close()
        was_queued = session.cluster.status == ClusterStatus.PENDING
        session.cluster = await_allocation(session.cluster, reporter)
        if was_queued and session.cluster.status.is_off:
            job = find_job(session, request.job_id, reporter)
            if job.status == JobStatus.PENDING:
                raise _never_ran(session.cluster)


def _never_ran(cluster: Cluster) -> ClusterNotUpError:
    return ClusterNotUpError(
        f"The allocation of {cluster.name} ended before the job could run: {cluster.reason}\n"
        f"The job stays queued: `sky start {cluster.name}` tries again, and `sky down {cluster.name}` gives up."
    )


def events(
    session: Session, request: Follow, reporter: Reporter, reconnect_seconds: float = RECONNECT_LIMIT
) -> Iterator[LogChunk | JobUpdate]:
    """Yields a job's log and its changes of status, from the head or else from the saved history."""
    try:
        if not only_history_is_left(session.cluster):
            try:
                yield from _live_events(session, request, reporter, reconnect_seconds)
                return
            except HostUnreachableError as error:
                if session.has_answered:
                    raise
                fall_back_on_history(session, error, reporter)
        yield from saved_log(session.cluster, request)
    except JobNotFoundError as error:
        raise with_pointer_to_earlier(error, session.cluster) from None


def _live_events(
    session: Session, request: Follow, reporter: Reporter, reconnect_seconds: float
) -> Iterator[LogChunk | JobUpdate]:
    offsets, failures, broke_at = dict(request.offsets), 0, 0.0
    while True:
        try:
            session.wire.send(structs.replace(request, offsets=offsets))
            while True:
                event = session.wire.expect(LogChunk, JobUpdate)
                failures = 0
                if isinstance(event, LogChunk):
                    offsets[event.stream] = event.offset + len(event.data)
                elif request.job_id is None:
                    request = structs.replace(request, job_id=event.job.job_id)
                yield event
                if isinstance(event, JobUpdate) and event.last:
                    return
        except HostUnreachableError:
            session.close()
            if not failures:
                broke_at = time.monotonic()
            failures += 1
            if (failures > 1 and not session.has_answered) or time.monotonic() - broke_at >= reconnect_seconds:
                raise
            if session.has_answered:
                if failures > 1 and session.cluster.offer.in_pods:
                    _require_head_pod(session)
                reporter.step(f"Lost the connection to {session.cluster.name}; the job goes on. Reconnecting")
                time.sleep(min(failures - 1, 5))


def why_pods_were_lost(cluster: Cluster) -> str | None:
    """A job cannot tell why its pod went away, but Kubernetes can."""
    from sky.operations.clusters.observe import refresh  # A job that ends well spares loading the providers.

    cluster = refresh(cluster_by_id(cluster.id), Reporter())
    if cluster.status in (ClusterStatus.UP, ClusterStatus.UNKNOWN) or not cluster.reason:
        return None
    return f"Cluster {cluster.name} is {cluster.status}: {cluster.reason}."


def _require_head_pod(session: Session) -> None:
    """A pod that has ended never comes back, so there is no point in reconnecting."""
    if why := why_pods_were_lost(session.cluster):
        raise ClusterNotUpError(why)


class TroubleReporter:
    """Says why a running job cannot be seen: once when that begins, however its reason is worded later."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._troubled: set[int] = set()

    def observe(self, job: Job) -> None:
        if job.reason is None or job.status not in (JobStatus.RUNNING, JobStatus.SETTING_UP):
            self._troubled.discard(job.job_id)
        elif job.job_id not in self._troubled:
            self._troubled.add(job.job_id)
            self._reporter.warn(f"Job {job.job_id} is {job.status}: {job.reason.rstrip('.')}.")


class LogPrinter:
    """Writes a lone rank's output byte for byte, and a gang's line by line, each line labelled with its rank.

    With `job_id`, every line names the job too, since the output of other jobs goes to the same place.
    """

    def __init__(self, out: BinaryIO, reporter: Reporter, job_id: int | None = None) -> None:
        self._out, self._reporter = out, reporter
        self._job = [] if job_id is None else [f"job {job_id}"]
        self._partial: dict[str, bytes] = {}
        self._ranks: dict[str, int] = {}
        self._notes: set[str] = set()

    def write(self, chunk: LogChunk) -> None:
        self._reporter.pause()
        self._ranks[chunk.stream] = chunk.ranks
        if chunk.ranks == 1 and chunk.stream != NOTES and not self._job:
            self._out.write(chunk.data)
        else:
            data = self._partial.pop(chunk.stream, b"") + chunk.data
            end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
            if len(data) - end > _LINE_LIMIT:
                end = len(data)
            self._partial[chunk.stream] = data[end:]
            self._write_lines(chunk.stream, data[:end])
        self._out.flush()

    def finish(self) -> None:
        for stream, rest in self._partial.items():
            self._write_lines(stream, rest)
        self._partial.clear()
        self._out.flush()

    def _write_lines(self, stream: str, data: bytes) -> None:
        if stream == NOTES:
            for line in data.decode(errors="replace").splitlines():
                if line not in self._notes:  # Each attempt and each rank may add the same note.
                    self._notes.add(line)
                    self._reporter.note(f"({self._job[0]}) {line}" if self._job else line)
        elif data:
            attempt, rank = parse_stream(stream)
            source = f"setup, node {rank}" if attempt == SETUP_ATTEMPT else f"rank {rank}"
            labels = self._job if self._ranks[stream] == 1 else [*self._job, source]
            prefix = f"({', '.join(labels)}) ".encode()
            self._out.write(prefix + prefix.join(data.splitlines(keepends=True)))
            if not data.endswith((b"\n", b"\r")):
                self._out.write(b"\n")


def wait(session: Session, which: ListJobs, timeout: float | None, reporter: Reporter) -> JobCounts:
    """Waits until the jobs have ended, the time is up, or the cluster is not running.

    If no jobs are named, it waits for those that are unfinished now.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    job_ids = which.job_ids
    if not job_ids and which.group is None:
        job_ids = tuple(job.job_id for job in list_jobs(session, ListJobs(finished_limit=0), reporter).jobs)
        if not job_ids:
            return JobCounts({})
    which = ListJobs(job_ids, which.group)
    was_queued = session.cluster.status == ClusterStatus.PENDING
    for tally in tallies(session, which, deadline, reporter):
        if tally.are_all_final or time.monotonic() >= deadline:
            return tally
        _show_tally(session, tally, reporter)
    jobs = list_jobs(session, which, reporter).jobs
    if was_queued and session.cluster.status.is_off and all(job.status == JobStatus.PENDING for job in jobs):
        raise _never_ran(session.cluster)
    return JobCounts.of(jobs)


def tallies(session: Session, which: ListJobs, deadline: float, reporter: Reporter) -> Iterator[JobCounts]:
    """Yields a tally about twice a second, across broken connections, for as long as the jobs could change."""
    began = answered = pending_at = time.monotonic()
    while not only_history_is_left(session.cluster):
        try:
            tally = session.call(AwaitJobs(which), JobCounts)
        except HostUnreachableError:
            if not session.has_answered:
                return
            if time.monotonic() - answered > RECONNECT_LIMIT:
                raise
            time.sleep(2)
            continue
        answered = time.monotonic()
        yield tally
        if not tally.is_live:
            status = session.cluster.status
            site_is_silent = session.cluster.offer.in_allocation and status == ClusterStatus.UNKNOWN
            if status == ClusterStatus.PENDING:
                pending_at = answered
            elif not site_is_silent or answered - pending_at > RECONNECT_LIMIT:
                return
            # A wait on a running cluster need not load the providers.
            from sky.operations.clusters.allocation import pause_after
            from sky.operations.clusters.observe import refresh

            time.sleep(max(0, min(pause_after(answered - began), deadline - answered)))
            session.close()
            session.cluster = refresh(session.cluster, reporter)


class _Log:
    """How far one job's log has been written."""

    def __init__(self, job: Job, out: BinaryIO, reporter: Reporter) -> None:
        self.job = job
        self.printer = LogPrinter(out, reporter, job.job_id)
        self._reporter = reporter
        self._offsets: dict[str, int] = {}

    def catch_up(self, session: Session, tail: int | None = None) -> None:
        request = Follow(self.job.job_id, self._offsets, until_end=False, tail=tail)
        for event in events(session, request, self._reporter):
            if isinstance(event, LogChunk):
                self._offsets[event.stream] = event.offset + len(event.data)
                self.printer.write(event)
            else:
                self.job = event.job


def write_logs(
    session: Session, jobs: Sequence[Job], out: BinaryIO, reporter: Reporter, *, follow: bool, tail: int | None
) -> list[Job]:
    """Writes what each job has printed, in order, and with `follow` the rest as it comes. Returns the jobs."""
    logs = [_Log(job, out, reporter) for job in jobs]
    for log in logs:
        if log.job.status != JobStatus.PENDING or log.job.started_at:
            log.catch_up(session, tail)
        if log.job.status.is_final or not follow:
            log.printer.finish()
    if follow and (unfinished := [log for log in logs if not log.job.status.is_final]):
        _follow(session, unfinished, reporter)
    return [log.job for log in logs]


def _follow(session: Session, logs: list[_Log], reporter: Reporter) -> None:
    """Polls over one connection, since a sweep may have more running points than a host allows sessions."""
    trouble = TroubleReporter(reporter)
    for tally in tallies(session, ListJobs(tuple(log.job.job_id for log in logs)), math.inf, reporter):
        with suppress(HostUnreachableError):  # `tallies` reconnects, and knows when to give up.
            unfinished = list_jobs(session, ListJobs(finished_limit=0), reporter).jobs
            waiting = {job.job_id for job in unfinished if job.status == JobStatus.PENDING and not job.started_at}
            for log in (log for log in logs if log.job.job_id not in waiting):
                log.catch_up(session)
                trouble.observe(log.job)
                if log.job.status.is_final:
                    log.printer.finish()
            if not (logs := [log for log in logs if not log.job.status.is_final]):
                return
            if all(log.job.job_id in waiting for log in logs):
                _show_tally(session, tally, reporter)
    for log in logs:  # The cluster has stopped.
        log.catch_up(session)
        log.printer.finish()


def _show_tally(session: Session, tally: JobCounts, reporter: Reporter) -> None:
    reporter.step(f"Waiting for jobs on {session.cluster.name}")
    reporter.progress(tally.in_words())


def sync_down(session: Session, job_id: int, reporter: Reporter) -> str:
    """Copies a job's logs to the client. Returns their folder, which has a file for each rank of each attempt."""
    folder = f"{folder_of(session.cluster)}/jobs/{job_id}"
    os.makedirs(folder, mode=0o700, exist_ok=True)
    have = {name: os.path.getsize(f"{folder}/{name}") for name in streams_in_order(os.listdir(folder))}
    for event in events(session, Follow(job_id, have, until_end=False), reporter):
        if isinstance(event, LogChunk):
            with open(f"{folder}/{os.path.basename(event.stream)}", "ab") as file:
                file.write(event.data)
    return folder
