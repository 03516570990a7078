"""The client's side of running managed jobs: lists them, follows their logs, and cancels them."""

import io
import os
import tarfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import json, structs

from sky.model.cluster import Cluster
from sky.model.errors import HostUnreachableError, JobNotFoundError, SkyError
from sky.model.jobs import Job
from sky.model.managed import ManagedJob, ManagedStatus, PipelineTask, Progress
from sky.model.reporter import Reporter
from sky.model.resources import Infra
from sky.model.states import JobStatus
from sky.operations.clusters.info import ClusterInfo
from sky.operations.managed.host import controller_cluster, managed_folder, running_controller_cluster
from sky.operations.managed.journal import RESUME_VARIABLE, ControllerFolder
from sky.protocol.messages import Follow, GetSpec, Jobs, ListJobs, LogChunk, Pack, Spec, Submit, Submitted
from sky.remote.session import Session
from sky.transport.base import PromptNeededError, may_prompt
from sky.transport.connect import transport_to

_CANCEL_SECONDS = 600
_STATUS_SECONDS = 5
_SHORTEST_POLL, _LONGEST_POLL = 0.03, 0.5
_LISTING_SECONDS = 10


class ManagedFilter(NamedTuple):
    """Times are epoch seconds, and bound the submission."""

    states: frozenset[ManagedStatus] = frozenset(ManagedStatus)
    name: str | None = None  # This is a name or a glob.
    infra: Infra | None = None
    after: float | None = None
    before: float | None = None

    def admits(self, job: ManagedJob) -> bool:
        if self.name not in (None, job.name) and not fnmatchcase(job.name or "", self.name or ""):
            return False
        if self.infra and not any(map(self._is_wanted_place, [job.infra, *(task.infra for task in job.pipeline)])):
            return False
        is_early = self.after is not None and job.submitted_at < self.after
        is_late = self.before is not None and job.submitted_at > self.before
        return job.status in self.states and not (is_early or is_late)

    def _is_wanted_place(self, place: str | None) -> bool:
        assert self.infra is not None
        provider, *path = (place or "").split("/")
        is_within = all(self.infra.part(at) in (None, part) for at, part in enumerate(path))
        return provider == self.infra.provider and is_within


def list_managed(reporter: Reporter, *, restarts_controllers: bool = True) -> list[ManagedJob]:
    """Returns the managed jobs, the newest first. Controllers that a reboot interrupted are started again."""
    cluster = controller_cluster()
    if cluster is None or not cluster.nodes:
        return []
    with Session(cluster) as session:
        # The queue is read first, so a controller that it shows as ended has already written its last record.
        listing = session.call(ListJobs(only_controllers=True), Jobs)
        recorded = read_progress(session)
    queued = {job.job_id: job for job in listing.jobs}
    jobs, abandoned = [], {}
    for job in listing.jobs:
        if RESUME_VARIABLE in job.point:
            continue
        progress = recorded.get(job.job_id) or Progress()
        first = queued[job.group or job.job_id]
        if progress.controller is None:
            jobs.append(_managed_job(job, progress, first))
            continue
        jobs.append(_managed_job(job, progress))
        controller = queued.get(progress.controller)
        if controller and controller.status.is_final and not progress.status.is_final:
            abandoned[controller.job_id] = first.job_id
    if not restarts_controllers:
        return jobs
    if listing.is_stale or abandoned:
        cluster = running_controller_cluster(reporter)
    if not any(RESUME_VARIABLE in job.point and job.status == JobStatus.PENDING for job in listing.jobs):
        for first_job in abandoned.values():
            _resume(cluster, first_job)
    return jobs


def _resume(cluster: Cluster, first_job: int) -> None:
    """Queues a controller for the stored order of this job, whose own controller was cancelled or stopped."""
    order = ControllerFolder(managed_folder(cluster)).order(first_job)
    with Session(cluster) as session:
        spec = session.call(GetSpec(first_job), Spec).spec
        spec = structs.replace(spec, submission=os.urandom(16).hex(), secret_names=(), mounts=(), max_parallel=None)
        session.call(Submit(spec, points=({RESUME_VARIABLE: order},)), Submitted)


def find_managed(job_id: int | None, name: str | None, reporter: Reporter) -> ManagedJob:
    """Returns the job with this id, or else the latest with this name, or else the latest of all."""
    for job in list_managed(reporter):
        if job_id in (None, job.job_id) and name in (None, job.name):
            return job
    raise JobNotFoundError(f"There is no managed job {job_id or name or 'yet'}. `sky jobs queue` lists them.")


def write_managed_log(request: Follow, out: BinaryIO, reporter: Reporter) -> ManagedJob:
    """Writes a managed job's log to `out`, and returns the job as it was when the log ended."""
    from sky.operations.jobs.logs import LogPrinter, events  # `sky status` loads this module too.

    cluster, job_id = controller_cluster(), request.job_id
    assert cluster is not None
    assert job_id is not None
    printer, offsets, tail = LogPrinter(out, reporter), dict(request.offsets), request.tail
    heard_at = listed_at = time.monotonic()
    with Session(cluster) as session:
        while True:
            # The journal is read before the log, which is whole once the job has ended.
            is_last, progress = not request.until_end, None
            with suppress(HostUnreachableError):  # `events` reconnects, and knows when to give up.
                progress = session.repeatable(lambda _: read_progress(session, job_id)).get(job_id)
                if time.monotonic() - listed_at > _LISTING_SECONDS:  # Only a listing finds a dead controller.
                    is_last, listed_at = find_managed(job_id, None, reporter).status.is_final, time.monotonic()
            for event in events(session, Follow(job_id, offsets, until_end=False, tail=tail), reporter):
                if isinstance(event, LogChunk):
                    printer.write(event)
                    offsets[event.stream], heard_at = event.offset + len(event.data), time.monotonic()
                else:
                    job = event.job
            if progress and progress.status.is_final:
                printer.finish()
                return _managed_job(job, progress)
            if is_last:
                printer.finish()
                return find_managed(job_id, None, reporter)
            if progress and progress.reason and progress.status != ManagedStatus.RUNNING:
                reporter.step(f"Managed job {job_id} is {progress.status}: {progress.reason}")
            else:
                reporter.pause()
            tail = None
            time.sleep(min(_SHORTEST_POLL + (time.monotonic() - heard_at) / 10, _LONGEST_POLL))


def await_managed(job_ids: Sequence[int], seconds: float, reporter: Reporter) -> list[ManagedJob]:
    """Returns the jobs once all have ended, or after this long."""
    wanted, began = set(job_ids), time.monotonic()
    while True:
        jobs = [job for job in list_managed(reporter) if job.job_id in wanted]
        ended, waited = sum(job.status.is_final for job in jobs), time.monotonic() - began
        if ended == len(jobs) or waited > seconds:
            return jobs
        if len(jobs) > 1:
            reporter.progress(f"{ended} of {len(jobs)} have ended")
        time.sleep(min(0.2 + waited / 10, _LISTING_SECONDS))


def read_progress(session: Session, job_id: int | None = None) -> dict[int, Progress]:
    """Returns the journal of one job, or those of all."""
    folder = ControllerFolder(managed_folder(session.cluster))
    session.wire.send(Pack(os.fsencode(folder.journals if job_id is None else folder.progress(job_id))))
    try:
        packed = b"".join(session.wire.chunks())
    except HostUnreachableError:
        raise
    except SkyError:
        return {}  # No controller has run there yet.
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        files = {member.name.rpartition("/")[2]: archive.extractfile(member) for member in archive if member.size}
        return {
            int(name): json.decode(file.read(), type=Progress)
            for name, file in files.items()
            if name.isdigit() and file
        }


def cancel_managed(job_ids: Sequence[int], reporter: Reporter) -> list[ManagedJob]:
    """Cancels the jobs, and returns them once their clusters are released or the wait has timed out."""
    cluster = controller_cluster()
    if cluster is None or not job_ids:
        return []
    _request_cancel(cluster, job_ids)
    reporter.step("Waiting for their clusters to be released")
    return await_managed(job_ids, _CANCEL_SECONDS, reporter)


def _request_cancel(cluster: Cluster, job_ids: Sequence[int]) -> None:
    # A file is better than a signal: the controller needs time to release its cluster, and may restart meanwhile.
    folder = ControllerFolder(managed_folder(cluster))
    script = 'mkdir -p "$0" && label=$1 && shift && for job; do : > "$label$job" || exit; done'
    command = ["sh", "-c", script, folder.path, folder.cancel_label(""), *map(str, job_ids)]
    done = transport_to(cluster.nodes[0].login).run(command)
    if done.exit_code:
        raise SkyError(f"Cannot tell the controllers on {cluster.name}: {done.stderr.strip()}")


def _managed_job(job: Job, progress: Progress, only_controller: Job | None = None) -> ManagedJob:
    """`only_controller` is given if no other can serve the job: it was never handed over, or is one of release 1."""
    status, reason, ended_at = progress.status, progress.reason, progress.ended_at
    if only_controller and only_controller.status.is_final and not status.is_final:
        was_cancelled = only_controller.status == JobStatus.CANCELLED
        status = ManagedStatus.CANCELLED if was_cancelled else ManagedStatus.FAILED_CONTROLLER
        left = f"; {progress.cluster} ends by itself after its job" if progress.cluster else ""
        reason, ended_at = f"its controller ended: {only_controller.reason}{left}", only_controller.ended_at
    return ManagedJob(
        job_id=job.job_id,
        name=job.name,
        status=status,
        reason=reason,
        exit_code=progress.exit_code,
        task=min(progress.task + 1, progress.tasks),
        tasks=progress.tasks,
        recoveries=progress.recoveries,
        cluster=progress.cluster,
        infra=progress.cluster_info["infra"] if progress.cluster_info else None,
        cost=round(progress.cost, 4),
        submitted_at=job.submitted_at,
        started_at=progress.started_at,
        ended_at=ended_at,
        pipeline=tuple(_tasks_of(progress, status, ended_at)),
        group=job.group,
        point=progress.point,
    )


def _tasks_of(progress: Progress, status: ManagedStatus, ended_at: float | None) -> Iterator[PipelineTask]:
    """The current task has the job's status. Those after it are cancelled if the job ends before them."""
    for index, task in enumerate(progress.pipeline or [PipelineTask()] * progress.tasks):
        if index < progress.task:
            yield structs.replace(task, status=ManagedStatus.SUCCEEDED)
        elif index == progress.task:
            yield structs.replace(task, status=status, ended_at=ended_at)
        else:
            yield structs.replace(task, status=ManagedStatus.CANCELLED if status.is_final else ManagedStatus.PENDING)


def clusters_managed_from(host: Cluster, reporter: Reporter) -> list[ClusterInfo]:
    """Returns the clusters that the controllers on `host` hold, if it answers within a few seconds."""
    answers: list[dict[int, Progress]] = []

    def ask() -> None:
        may_prompt.set(False)
        with suppress(SkyError, PromptNeededError), Session(host) as session:
            answers.append(read_progress(session))

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_STATUS_SECONDS)
    if not answers:
        reporter.warn(f"{host.name} does not answer, so the clusters of its managed jobs are left out.")
        return []
    held = {job.cluster: job.cluster_info for job in answers[0].values() if job.cluster and job.cluster_info}
    return [msgspec.convert(info, ClusterInfo) for info in held.values()]
