"""The client's copy of one cluster's queue. It is kept current without fetching finished jobs twice."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import structs

from sky.model.jobs import AttemptRecord, Job
from sky.model.reporter import Reporter
from sky.model.states import JobStatus
from sky.operations.jobs.queue import (
    RECENT,
    QueueRow,
    fold_sweeps,
    list_jobs,
    only_history_is_left,
    with_hosts_and_users,
)
from sky.protocol.messages import Jobs, ListJobs, ListRecords
from sky.remote.history import read_records, saved_records
from sky.remote.session import Session

_BATCH = 2000  # A head answers for this many jobs without holding up its queue for long.
_FETCH_SECONDS = 0.5  # One update fetches older jobs for this long, so that the newest are never far behind.


class QueueMirror:
    """One thread updates it. Each update replaces `jobs` whole, so other threads read it without a lock."""

    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.total = self.latest_id = 0  # The ids have no gaps, but a companion's do not begin at 1.
        self.active: list[QueueRow] = []  # These submissions have unfinished jobs. The oldest is first.
        self.attempts: dict[int, tuple[AttemptRecord, ...]] = {}
        self.is_behind = False  # Some jobs are yet to be fetched.
        self.sweep_counts: dict[int, dict[JobStatus, int]] = {}  # The head has counted these large sweeps whole.
        self._unfinished: set[int] = set()
        self._attempts_as_of: dict[int, Job] = {}

    def update(self, session: Session, *, catches_up: bool = True) -> None:
        """Without `catches_up`, only the unfinished jobs and the latest others are fetched."""
        is_saved = only_history_is_left(session.cluster)
        request = ListJobs(finished_limit=RECENT, folds_sweeps=not session.cluster.runs_release_1)
        listing = list_jobs(session, ListJobs() if is_saved else request, Reporter())
        if only_history_is_left(session.cluster) and not is_saved:
            listing = list_jobs(session, ListJobs(), Reporter())
        is_first, total = not self.total, _count_all(listing)
        self.latest_id = max((job.job_id for job in listing.jobs), default=0)
        if total < self.total:  # The head's folder was wiped, or the saved history is older than this copy.
            self.jobs, self._unfinished = {}, set()
        self.total, self.sweep_counts = total, listing.counts
        self._store([job for job in with_hosts_and_users(session, listing.jobs) if self.jobs.get(job.job_id) != job])
        self.active = _active_rows(listing)
        if only_history_is_left(session.cluster):
            self.total, self.is_behind = len(self.jobs), False
        elif is_first or not catches_up:  # The newest jobs are shown before the others are fetched.
            self.is_behind = len(self.jobs) < self.total or any(self._outdated(listing))
        else:
            self.is_behind = not self._catch_up(session, listing)

    def update_attempts(self, session: Session, jobs: Sequence[Job]) -> None:
        """Fetches where and when these jobs ran, unless that is known."""
        if changed := [job for job in jobs if not _has_same_attempts(self._attempts_as_of.get(job.job_id), job)]:
            if only_history_is_left(session.cluster):
                records = saved_records(session.cluster)
            else:
                records = read_records(session, changed, ListRecords(tuple(job.job_id for job in changed)))
            self.attempts = self.attempts | records.attempts
            self._attempts_as_of |= {job.job_id: job for job in changed}

    def _catch_up(self, session: Session, listing: Jobs) -> bool:
        """Fetches the jobs that the listing left out and that may have changed. Returns whether all were fetched."""
        deadline = time.monotonic() + _FETCH_SECONDS
        for job_ids in self._outdated(listing):
            if time.monotonic() > deadline:
                return False
            jobs = with_hosts_and_users(session, list_jobs(session, ListJobs(tuple(job_ids)), Reporter()).jobs)
            # Nothing would keep the reason of a point at the back of a large sweep current.
            self._store([structs.replace(job, reason=None) if job.status == JobStatus.PENDING else job for job in jobs])
        return True

    def _outdated(self, listing: Jobs) -> Iterator[Sequence[int]]:
        """Yields batches of ids. It reads the copy anew after each, and so stops once a sweep's count is right."""
        moved: list[int] = []
        waiting: dict[int, list[int]] = defaultdict(list)
        for job_id in sorted(self._unfinished - {job.job_id for job in listing.jobs}):
            job = self.jobs[job_id]
            still_waiting = listing.counts.get(job.group or 0, {}).get(JobStatus.PENDING)
            (waiting[job.group or 0] if job.status == JobStatus.PENDING and still_waiting else moved).append(job_id)
        yield from _batches(moved)
        if len(self.jobs) < self.total:
            newest_first = range(self.latest_id, self.latest_id - self.total, -1)
            yield from _batches([job_id for job_id in newest_first if job_id not in self.jobs])
        for group, job_ids in waiting.items():
            # Points start in order, so those that have left the queue are usually in the first batch.
            for batch in _batches(job_ids, first=200):
                if self._count_waiting(group) <= listing.counts[group][JobStatus.PENDING]:
                    break
                yield batch

    def _count_waiting(self, group: int) -> int:
        jobs = map(self.jobs.__getitem__, self._unfinished)
        return sum(job.group == group and job.status == JobStatus.PENDING for job in jobs)

    def _store(self, jobs: Sequence[Job]) -> None:
        if jobs:
            self.jobs = self.jobs | {job.job_id: job for job in jobs}
            self._unfinished.difference_update(job.job_id for job in jobs)
            self._unfinished.update(job.job_id for job in jobs if not job.status.is_final)


def _count_all(listing: Jobs) -> int:
    listed = sum(job.group not in listing.counts for job in listing.jobs)
    return listed + sum(sum(counts.values()) for counts in listing.counts.values()) + listing.left_out


def _active_rows(listing: Jobs) -> list[QueueRow]:
    active = {job.group or job.job_id for job in listing.jobs if job.ended_at is None}
    rows = fold_sweeps([job for job in listing.jobs if (job.group or job.job_id) in active])
    return [QueueRow(row.jobs, listing.counts.get(row.jobs[0].group or 0, row.counts)) for row in reversed(rows)]


def _has_same_attempts(before: Job | None, now: Job) -> bool:
    return before is not None and (before.status, before.attempt) == (now.status, now.attempt)


def _batches(job_ids: Sequence[int], first: int = _BATCH) -> Iterable[Sequence[int]]:
    batches = [job_ids[:first], *(job_ids[at : at + _BATCH] for at in range(first, len(job_ids), _BATCH))]
    return filter(None, batches)
