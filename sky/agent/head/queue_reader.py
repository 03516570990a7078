"""Reads the jobs in a cluster's queue: listings, counts and attempts."""

import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, json, msgpack

from sky.agent.head.schema import open_database
from sky.agent.layout import NodeFolder
from sky.model.demand import Slot
from sky.model.errors import JobNotFoundError
from sky.model.jobs import AttemptRecord, Job, JobSpec, JobUsage
from sky.model.states import JobStatus
from sky.protocol.messages import Cancel, JobCounts, Jobs, ListJobs, ListRecords, Records, Submitted

_MOST_LISTED = 50  # A summary lists this many of a large sweep's waiting points, and as many of its finished ones.
_JOB_COLUMNS = (
    "id, name, status, reason, exit_code, placement_group, submitted_at, started_at, ended_at, "
    "resources, attempt, sweep, point, was_lost, hosts, user, end_reason, metrics, alerts"
)


class Unfinished(Struct):
    job: Job
    submission: str
    slots: tuple[Slot, ...]  # A job that is not running has none.


class QueueReader:
    def __init__(self, node: NodeFolder) -> None:
        self._node = node
        self._database = open_database(node.queue_file, stays_on_this_host=not node.is_in_allocation)
        self._lock = threading.RLock()

    def job(self, job_id: int | None) -> Job:
        """Returns that job, or with None the latest."""
        found = self._jobs("id = ?", self.latest_job_id() if job_id is None else job_id)
        if not found:
            what = "no jobs yet" if job_id is None else f"no job {job_id}; `sky queue` lists its jobs"
            raise JobNotFoundError(f"The cluster has {what}.")
        return found[0]

    def latest_job_id(self) -> int:
        return int(self._query("SELECT coalesce(max(id), 0) FROM jobs")[0][0])

    def _job_count(self) -> int:
        """Ids have no gaps, but need not begin at 1. Counting the rows would read them all."""
        return self.latest_job_id() + 1 - int(self._query("SELECT coalesce(min(id), 1) FROM jobs")[0][0])

    def find_submission(self, submission: str) -> Submitted | None:
        rows = self._query("SELECT first_job, count FROM submissions WHERE id = ?", submission)
        return Submitted(*rows[0]) if rows else None

    def list_jobs(self, request: ListJobs) -> Jobs:
        if request.job_ids:
            return Jobs([self.job(job_id) for job_id in request.job_ids])
        if request.submission:
            found = self.find_submission(request.submission)
            return Jobs([self.job(found.first_job)] if found else [])
        if request.only_controllers:
            return Jobs(self._jobs("is_controller ORDER BY id DESC"))
        if request.group is not None:
            first = self.job(request.group)
            return Jobs(self._jobs("sweep = ? ORDER BY id DESC", first.group) if first.group else [first])
        limit = -1 if request.finished_limit is None else request.finished_limit
        if request.folds_sweeps:
            return self._folded(limit)
        with self._lock:
            jobs = self._jobs("ended_at IS NULL") + self._jobs("ended_at NOT NULL ORDER BY id DESC LIMIT ?", limit)
            left_out = self._job_count() - len(jobs)
        return Jobs(sorted(jobs, key=lambda job: -job.job_id), left_out)

    def _folded(self, finished_limit: int) -> Jobs:
        """Lists the submissions that have unfinished jobs, and the latest of the others."""
        unfinished = "SELECT DISTINCT coalesce(sweep, id) FROM jobs WHERE ended_at IS NULL"
        jobs: dict[int, Job] = {}
        counts = {}
        with self._lock:
            spans = dict(
                self._query(
                    f"WITH live AS ({unfinished}) SELECT first_job, count FROM submissions "
                    "WHERE first_job IN live OR first_job IN "
                    "(SELECT first_job FROM submissions WHERE first_job NOT IN live ORDER BY 1 DESC LIMIT ?)",
                    finished_limit,
                )
            )
            whole = [first + at for first, count in spans.items() if count <= _MOST_LISTED for at in range(count)]
            for first, count in spans.items():
                if count > _MOST_LISTED:
                    counts[first] = self.count_jobs(ListJobs(group=first)).counts
                    jobs |= {job.job_id: job for job in self._sample(first, first + count - 1, counts[first])}
                    whole += first, first + count - 1
            jobs |= {job.job_id: job for job in self._jobs("id IN (SELECT value FROM json_each(?))", as_json(whole))}
            left_out = self._job_count() - sum(spans.values())
        return Jobs([jobs[job_id] for job_id in sorted(jobs, reverse=True)], left_out, counts=counts)

    def _sample(self, first: int, last: int, counts: Mapping[JobStatus, int]) -> Iterator[Job]:
        """Yields a sweep's running points, those that start next, and the last that have ended."""
        for status, count in counts.items():
            most = _MOST_LISTED if status == JobStatus.PENDING or status.is_final else count
            order = "ended_at NOT NULL ORDER BY id DESC" if status.is_final else "ended_at IS NULL ORDER BY id"
            condition = f"id BETWEEN ? AND ? AND status = ? AND {order} LIMIT ?"
            yield from self._jobs(condition, first, last, status.value, min(most, count))

    def unfinished(self, *, started_only: bool = False) -> list[Unfinished]:
        rows = self._query(
            f"SELECT {_JOB_COLUMNS}, submission, CASE status WHEN 'RUNNING' THEN slots END "
            "FROM jobs WHERE ended_at IS NULL AND NOT (? AND status = 'PENDING') ORDER BY id",
            started_only,
        )
        return [Unfinished(_job(row), submission, decode_slots(slots)) for *row, submission, slots in rows]

    def has_work(self, *, counting_waiting: bool) -> bool:
        condition = "ended_at IS NULL AND (? OR status != 'PENDING')"
        return bool(self._query(f"SELECT 1 FROM jobs WHERE {condition} LIMIT 1", counting_waiting))

    def has_waiting(self) -> bool:
        return bool(self._query("SELECT 1 FROM jobs WHERE ended_at IS NULL AND status = 'PENDING' LIMIT 1"))

    def any_unfinished(self, which: ListJobs) -> bool:
        condition, values = self._selection(which)
        # Left to itself, SQLite would step over every point of a sweep that has ended.
        unfinished = "jobs INDEXED BY unfinished_jobs WHERE ended_at IS NULL"
        return bool(self._query(f"SELECT 1 FROM {unfinished} AND {condition} LIMIT 1", *values))

    def count_jobs(self, which: ListJobs) -> JobCounts:
        condition, values = self._selection(which)
        rows = self._query(f"SELECT status, count(*) FROM jobs WHERE {condition} GROUP BY status", *values)
        return JobCounts({JobStatus(status): count for status, count in rows})

    def targets(self, request: Cancel) -> tuple[int, ...]:
        """Returns the ids of the jobs that the request names."""
        if request.job_ids:
            self._selection(ListJobs(request.job_ids))  # This refuses an id that does not exist.
            return request.job_ids
        if request.group is None and not request.everything:
            return ()
        condition, values = (
            ("ended_at IS NULL", ()) if request.everything else self._selection(ListJobs(group=request.group))
        )
        return tuple(job_id for (job_id,) in self._query(f"SELECT id FROM jobs WHERE {condition} ORDER BY id", *values))

    def after_cancel(self, job_ids: tuple[int, ...], *, is_brief: bool) -> Jobs:
        if not is_brief or len(job_ids) <= _MOST_LISTED:
            return Jobs([self.job(job_id) for job_id in job_ids])
        condition, values = self._selection(ListJobs(job_ids))
        counts = self.count_jobs(ListJobs(job_ids)).counts
        has_unended = not all(status.is_final for status in counts)
        unended = self._jobs(f"ended_at IS NULL AND {condition}", *values) if has_unended else []
        return Jobs(unended, counts={job_ids[0]: counts})

    def slots_of(self, job_id: int) -> tuple[Slot, ...]:
        return decode_slots(self._query("SELECT slots FROM jobs WHERE id = ?", self.job(job_id).job_id)[0][0])

    def records(self, request: ListRecords) -> Records:
        condition, values = self._selection(ListJobs(request.job_ids)) if request.job_ids else ("1", ())
        specs = self._query(
            f"SELECT first_job, spec FROM submissions WHERE id IN (SELECT submission FROM jobs WHERE {condition})",
            *values,
        )
        return Records(
            {first_job: msgpack.decode(spec, type=JobSpec) for first_job, spec in specs},
            self._attempts(condition, *values),
        )

    def attempts_of(self, job_id: int) -> tuple[AttemptRecord, ...]:
        return self._attempts("id = ?", self.job(job_id).job_id)[job_id]

    def _attempts(self, condition: str, *values: object) -> dict[int, tuple[AttemptRecord, ...]]:
        """The row of a job describes its last attempt, and lists those that were retried."""
        found = {}
        columns = f"{_JOB_COLUMNS}, gpus, usage, earlier_attempts"
        for *row, gpus, usage, earlier in self._query(f"SELECT {columns} FROM jobs WHERE {condition}", *values):
            job = _job(row)
            attempts = json.decode(earlier, type=list[AttemptRecord]) if earlier else []
            if job.attempt > (attempts[-1].number if attempts else 0):
                last = AttemptRecord(
                    number=job.attempt,
                    hosts=job.hosts,
                    gpus=tuple(json.decode(gpus or "[]")),
                    started_at=job.started_at,
                    ended_at=job.ended_at,
                    end_reason=job.end_reason,
                    reason=job.reason,
                    exit_code=job.exit_code,
                    usage=json.decode(usage, type=JobUsage) if usage else None,
                )
                attempts.append(last)
            found[job.job_id] = tuple(attempts)
        return found

    def _selection(self, which: ListJobs) -> tuple[str, tuple[object, ...]]:
        if which.group is not None:
            bounds = "SELECT first_job, first_job + count - 1 FROM submissions WHERE first_job = ?"
            return "id BETWEEN ? AND ?", self._query(bounds, self.job(which.group).group or which.group)[0]
        for extreme in (min(which.job_ids), max(which.job_ids)):
            self.job(extreme)  # Ids have no gaps, so this finds any that does not exist.
        return "id IN (SELECT value FROM json_each(?))", (json.encode(which.job_ids).decode(),)

    def _jobs(self, condition: str, *values: object) -> list[Job]:
        return self._query(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {condition}", *values, convert=_job)

    def _query(self, sql: str, *values: object, convert: Callable[[Any], Any] = tuple) -> list[Any]:
        """Converts each row as it is read, so that a long listing is not held in memory twice."""
        with self._lock:
            try:
                return list(map(convert, self._database.execute(sql, values)))
            except OverflowError:
                return []
            except sqlite3.OperationalError as error:
                raise OSError(f"Cannot use the queue {self._node.queue_file}: {error}") from error


def as_json(value: object) -> str:
    return json.encode(value).decode()


def decode_slots(blob: bytes | None) -> tuple[Slot, ...]:
    return msgpack.decode(blob, type=tuple[Slot, ...]) if blob else ()


def _job(row: Sequence[Any]) -> Job:
    return Job(
        job_id=row[0],
        name=row[1],
        status=JobStatus(row[2]),
        reason=row[3],
        exit_code=row[4],
        placement_group=row[5],
        submitted_at=row[6],
        started_at=row[7],
        ended_at=row[8],
        resources=row[9],
        attempt=row[10],
        group=row[11],
        point=json.decode(row[12]) if row[12] else {},
        was_lost=bool(row[13]),
        hosts=tuple(json.decode(row[14])) if row[14] else (),
        user=row[15],
        end_reason=row[16] if row[8] else None,  # A job that is being cancelled has one before it ends.
        metrics=json.decode(row[17]) if row[17] else {},
        alerts=json.decode(row[18]) if row[18] else {},
    )
