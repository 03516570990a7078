"""The cluster's queue on disk. Only processes of the head write it."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

from msgspec import json, msgpack, structs

from sky.agent.head import actions
from sky.agent.head.actions import Action, NodeView, SetupState, StoredJob, StoredSubmission
from sky.agent.head.fair_share import Account, RecentUse
from sky.agent.head.queue_reader import QueueReader, as_json, decode_slots
from sky.agent.head.setups import setups_to_replay
from sky.agent.layout import NodeFolder
from sky.agent.outcomes import Ending
from sky.agent.rank_files import add_notes
from sky.common.atomic import write_private
from sky.model.demand import Slot
from sky.model.jobs import AttemptRecord, JobSpec, ShellContext, summarize
from sky.model.states import EndReason, JobStatus, job_may_move
from sky.protocol.messages import Submit, Submitted

_RESERVE_BYTES = 8 << 20  # This is twice what the log reaches between checkpoints.
_NOT_CANCELLED = {"cancel_reason": None, "end_reason": None}  # A job that has yielded has neither any longer.


class Queue(QueueReader):
    def __init__(self, node: NodeFolder) -> None:
        super().__init__(node)
        self._finished_setups: tuple[object, list[StoredSubmission]] | None = None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock:
            if self._database.in_transaction:
                yield
                return
            self._query("BEGIN IMMEDIATE")
            try:
                yield
                self._query("COMMIT")
            except BaseException:
                self._database.rollback()
                raise

    def reserve_disk_space(self) -> None:
        """Grows the write-ahead log, so that jobs can end on a full disk.

        SQLite reuses that file, and so needs no new space.
        """
        with suppress(OSError), self.transaction(), open(f"{self._node.queue_file}-wal", "r+b") as log:
            os.posix_fallocate(log.fileno(), 0, _RESERVE_BYTES)

    def add(self, request: Submit) -> Submitted:
        spec = request.spec
        for parent in spec.parents:
            self.job(parent)
        for name, private in (("secrets", request.secrets), ("shell", request.shell)):
            if private:
                self.write_private(spec.submission, name, private)
        if spec.on_end and (request.secrets or request.shell):  # The command runs after the files above are dropped.
            os.makedirs(self._node.on_end_secrets, mode=0o700, exist_ok=True)
            content = msgpack.encode((request.secrets, request.shell))
            write_private(f"{self._node.on_end_secrets}/{os.path.basename(spec.submission)}", content)
        with self.transaction():
            spec = self._completed(spec)
            first = max(self.latest_job_id() + 1, request.lowest_id)
            points: list[str | None] = [json.encode(point).decode() for point in request.points] or [None]
            self._query(
                "INSERT INTO submissions VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                spec.submission,
                first,
                len(points),
                spec.snapshot,
                not spec.needs_setup,
                msgpack.encode(spec),
                spec.setup is not None,
                spec.rerun_of is not None or spec.takes_notice,  # Neither's snapshot becomes the latest.
            )
            if spec.on_end:
                self._query("INSERT INTO on_end_commands VALUES (?, ?)", first, first + len(points) - 1)
            resources = summarize(spec.demands, spec.num_nodes)
            shared = (spec.submission, spec.name, spec.user, time.time(), resources, first if request.points else None)
            self._database.executemany(
                "INSERT INTO jobs (id, point, submission, name, user, submitted_at, resources, sweep, is_controller) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                [(first + offset, point, *shared, spec.is_controller) for offset, point in enumerate(points)],
            )
        return Submitted(first, len(points))

    def _completed(self, spec: JobSpec) -> JobSpec:
        """Fills in what follows from the earlier submissions."""
        if not spec.brought_files and spec.rerun_of is None and (latest := self._latest_spec()):
            spec = structs.replace(
                spec, snapshot=latest.snapshot, git_commit=latest.git_commit, git_dirty=latest.git_dirty
            )
        # A setup can exit 0 with half of its work undone, so it is not trusted once a job has failed after it.
        last_setup = "SELECT coalesce(max(first_job), 0) FROM submissions WHERE has_setup"
        if spec.setup and self._query(f"SELECT 1 FROM jobs WHERE id >= ({last_setup}) AND status = 'FAILED' LIMIT 1"):
            spec = structs.replace(spec, force_setup=True)
        return spec

    def spec(self, submission: str) -> JobSpec:
        blob = self._query("SELECT spec FROM submissions WHERE id = ?", submission)[0][0]
        return msgpack.decode(blob, type=JobSpec)

    def secrets(self, submission: str) -> dict[bytes, bytes]:
        content = self._read_private(submission, "secrets")
        return msgpack.decode(content, type=dict[bytes, bytes]) if content else {}

    def shell(self, submission: str) -> ShellContext | None:
        content = self._read_private(submission, "shell")
        return msgpack.decode(content, type=ShellContext) if content else None

    def latest_snapshot(self) -> str | None:
        latest = self._latest_spec()
        return latest.snapshot if latest else None

    def _latest_spec(self) -> JobSpec | None:
        rows = self._query("SELECT spec FROM submissions WHERE NOT is_rerun ORDER BY first_job DESC LIMIT 1")
        return msgpack.decode(rows[0][0], type=JobSpec) if rows else None

    def spec_of(self, job_id: int) -> JobSpec:
        return self.spec(self._query("SELECT submission FROM jobs WHERE id = ?", self.job(job_id).job_id)[0][0])

    def stored_submissions(self, first_job: int = 0) -> list[StoredSubmission]:
        """Returns all that the dispatcher core needs to know, from this job on."""
        jobs: dict[int, list[StoredJob]] = defaultdict(list)
        setups: dict[int, dict[int, SetupState]] = defaultdict(dict)
        found = []
        with self._lock:
            columns = "id, coalesce(sweep, id), status, attempt, slots, started_at, cancel_reason, end_reason"
            columns += ", earlier_attempts"
            rows = self._query(f"SELECT {columns} FROM jobs WHERE ended_at IS NULL AND id >= ? ORDER BY id", first_job)
            for job_id, first, status, attempt, slots, started_at, cancel_text, end_reason, earlier in rows:
                reason = EndReason(end_reason or EndReason.CANCELLED_BY_USER)
                cancellation = Ending(reason, cancel_text) if cancel_text else None
                jobs[first].append(
                    StoredJob(
                        job_id,
                        JobStatus(status),
                        attempt,
                        decode_slots(slots),
                        started_at,
                        cancellation,
                        _preemptions(earlier),
                    )
                )
            for first, node, state in self._query("SELECT * FROM setups WHERE first_job >= ?", first_job):
                setups[first][node] = SetupState(state)
            for first in sorted(jobs.keys() | setups.keys()):
                ((blob, is_set_up),) = self._query("SELECT spec, set_up FROM submissions WHERE first_job = ?", first)
                spec = msgpack.decode(blob, type=JobSpec)
                ended, nodes = self._ended_parents(spec)
                found.append(StoredSubmission(first, spec, bool(is_set_up), jobs[first], setups[first], ended, nodes))
        return found

    def setups_for_new_node(self) -> list[StoredSubmission]:
        unfinished = self._query("SELECT DISTINCT coalesce(sweep, id) FROM jobs WHERE ended_at IS NULL")
        return setups_to_replay(self.finished_setups(), (first_job for (first_job,) in unfinished))

    def finished_setups(self) -> list[StoredSubmission]:
        """Returns the submissions whose setups have succeeded, the newest first, without their jobs."""
        # Decoding every spec of a long history is slow, so the answer is kept until the table changes.
        state = self._query("SELECT max(first_job), sum(set_up) FROM submissions")
        if self._finished_setups is None or self._finished_setups[0] != state:

            def if_setup(row: tuple[int, bytes]) -> StoredSubmission | None:
                spec = msgpack.decode(row[1], type=JobSpec)
                return StoredSubmission(row[0], spec, True, []) if spec.needs_setup else None

            rows = "SELECT first_job, spec FROM submissions WHERE set_up AND NOT is_rerun ORDER BY first_job DESC"
            self._finished_setups = state, list(filter(None, self._query(rows, convert=if_setup)))
        return self._finished_setups[1]

    def setups_on(self, node: int) -> dict[int, SetupState]:
        """Returns the setups that the node owes or has failed, by their first jobs."""
        rows = self._query("SELECT first_job, state FROM setups WHERE node = ? ORDER BY first_job", node)
        return {first_job: SetupState(state) for first_job, state in rows}

    def recent_use(self) -> dict[Account, RecentUse]:
        rows = self._query("SELECT user, is_preemptible, amount, at FROM recent_use")
        return {Account(user, bool(is_preemptible)): RecentUse(*use) for user, is_preemptible, *use in rows}

    def _ended_parents(self, spec: JobSpec) -> tuple[dict[int, JobStatus], frozenset[int]]:
        """Returns the status of each parent that has ended, and the nodes on which those parents ran."""
        ended: dict[int, JobStatus] = {}
        nodes: set[int] = set()
        for parent in spec.parents:
            ((status, slots),) = self._query("SELECT status, slots FROM jobs WHERE id = ?", parent)
            if JobStatus(status).is_final:
                ended[parent] = JobStatus(status)
                nodes.update(slot.node for slot in decode_slots(slots))
        return ended, frozenset(nodes)

    @contextmanager
    def sharing_next_flush(self) -> Iterator[None]:
        """What is written here outlives any process at once, and a loss of power after the next ordinary write."""
        with self._lock:
            self._query("PRAGMA synchronous = NORMAL")
            try:
                yield
            finally:
                self._query("PRAGMA synchronous = FULL")

    def apply(self, changes: Sequence[Action], nodes: Mapping[int, NodeView]) -> None:
        """Carries out what the dispatcher core has decided, all of it or none. Attempts are the caller's to run."""
        if not changes:
            return
        # Notes come first, since a follower stops reading once the job has ended.
        for note in (change for change in changes if isinstance(change, actions.AddNote)):
            add_notes(self._node, note.job_id, (note.text,))
        with self.transaction():
            # A cancel may end 100,000 waiting points, so those that end alike share one statement.
            for ending, alike in groupby(changes, key=_plain_cancellation):
                if ending:
                    self._record_cancelled([end.job_id for end in alike if isinstance(end, actions.MarkEnded)], ending)
                else:
                    for change in alike:
                        self._apply(change, nodes)
        for first_job in {change.first_job for change in changes if isinstance(change, actions.MarkNodeSetup)}:
            self._drop_private_mounts_if_done(first_job)
        for drop in (change for change in changes if isinstance(change, actions.DropPrivateFiles)):
            shutil.rmtree(self._node.private(drop.submission), ignore_errors=True)

    def _drop_private_mounts_if_done(self, first_job: int) -> None:
        """The head sends these files to each node for its setup, so it keeps them until the last has run."""
        with suppress(OSError):
            if not self._query("SELECT 1 FROM setups WHERE first_job = ? AND state != 'failed'", first_job):
                for (submission,) in self._query("SELECT id FROM submissions WHERE first_job = ?", first_job):
                    shutil.rmtree(self._node.private_store(submission), ignore_errors=True)

    def _apply(self, change: Action, nodes: Mapping[int, NodeView]) -> None:
        match change:
            case actions.MarkRunning(attempt, placement_group):
                self.move(
                    attempt.job_id,
                    JobStatus.RUNNING,
                    attempt=attempt.number,
                    slots=msgpack.encode(attempt.slots),
                    hosts=as_json([nodes[slot.node].name for slot in attempt.slots]),
                    gpus=as_json([gpu for slot in attempt.slots for gpu in _describe_gpus(slot, nodes[slot.node])]),
                    placement_group=placement_group,
                    started_at=attempt.started_at,
                    reason=None,
                )
            case actions.MarkSettingUp(job_id, started_at):
                self.move(job_id, JobStatus.SETTING_UP, started_at=started_at)
            case actions.MarkWaiting(job_id, attempts, None):
                self.move(job_id, JobStatus.PENDING, attempt=attempts, hosts=None, gpus=None, **_NOT_CANCELLED)
            case actions.MarkWaiting(job_id, _, Ending() as failure):
                self._record_retry(job_id, failure)
            case actions.MarkCancelling(job_id, cancellation):
                self.update(job_id, cancel_reason=cancellation.text, end_reason=cancellation.reason.value)
            case actions.MarkEnded(job_id, ending):
                self._record_end(job_id, ending)
            case actions.AddUse(account, use):
                stored = self._query(
                    "SELECT amount, at FROM recent_use WHERE user = ? AND is_preemptible = ?", *account
                )
                total = use.plus(RecentUse(*stored[0])) if stored else use
                self._query("INSERT OR REPLACE INTO recent_use VALUES (?, ?, ?, ?)", *account, total.amount, total.at)
            case actions.MarkSetUp(first_job):
                self._query("UPDATE submissions SET set_up = 1 WHERE first_job = ?", first_job)
            case actions.MarkNodeSetup(first_job, node, None):
                self._query("DELETE FROM setups WHERE first_job = ? AND node = ?", first_job, node)
            case actions.MarkNodeSetup(first_job, node, state):
                self._query("INSERT OR REPLACE INTO setups VALUES (?, ?, ?)", first_job, node, str(state))

    def _record_retry(self, job_id: int, failure: Ending) -> None:
        *earlier, last = self.attempts_of(job_id)
        last = structs.replace(
            last,
            ended_at=failure.ended_at or time.time(),
            end_reason=failure.reason.value,
            reason=failure.text,
            exit_code=failure.exit_code,
            usage=failure.usage,
        )
        self.set_metrics(job_id, failure.metrics)
        self.move(job_id, JobStatus.PENDING, earlier_attempts=as_json([*earlier, last]), **_NOT_CANCELLED)

    def _record_end(self, job_id: int, ending: Ending) -> None:
        if self._status(job_id).is_final:
            return  # The keeper cancelled it while the dispatcher was starting.
        self.set_metrics(job_id, ending.metrics)
        self.move(
            job_id,
            ending.reason.status,
            end_reason=ending.reason.value,
            reason=ending.text,
            exit_code=ending.exit_code,
            ended_at=ending.ended_at,
            was_lost=ending.reason.is_loss,
            usage=as_json(ending.usage) if ending.usage else None,
        )

    def _record_cancelled(self, job_ids: list[int], ending: Ending) -> None:
        self._query(
            "UPDATE jobs SET status = 'CANCELLED', end_reason = ?, reason = ?, ended_at = ?, exit_code = NULL, "
            "was_lost = 0, usage = NULL, alerts = NULL "
            "WHERE id IN (SELECT value FROM json_each(?)) AND ended_at IS NULL",
            ending.reason.value,
            ending.text,
            time.time(),
            as_json(job_ids),
        )

    def set_metrics(self, job_id: int, metrics: dict[str, float] | None) -> None:
        """An attempt that has reported nothing leaves the metrics of the one before."""
        if metrics is not None:
            self.update(job_id, metrics=as_json(metrics))

    def set_alerts(self, job_id: int, alerts: dict[str, str]) -> None:
        """The alerts last until they are replaced, or the job's status changes."""
        self.update(job_id, alerts=as_json(alerts) if alerts else None)

    def owed_on_end_commands(self, *, only_due: bool) -> list[range]:
        """Returns the job ids of each submission whose --on-end command has yet to finish, the oldest first."""
        unfinished = "SELECT 1 FROM jobs WHERE ended_at IS NULL AND id BETWEEN first_job AND last_job"
        rows = self._query(
            f"SELECT first_job, last_job FROM on_end_commands WHERE NOT (? AND EXISTS ({unfinished})) ORDER BY 1",
            only_due,
        )
        return [range(first, last + 1) for first, last in rows]

    def forget_on_end_command(self, first_job: int) -> None:
        self._query("DELETE FROM on_end_commands WHERE first_job = ?", first_job)

    def _status(self, job_id: int) -> JobStatus:
        return JobStatus(self._query("SELECT status FROM jobs WHERE id = ?", job_id)[0][0])

    def move(self, job_id: int, status: JobStatus, **columns: str | float | bytes | None) -> None:
        with self.transaction():
            old = self._status(job_id)
            if not job_may_move(old, status):
                raise ValueError(f"Job {job_id} cannot go from {old} to {status}")
            if status.is_final:
                columns["ended_at"] = columns.get("ended_at") or time.time()
            self.update(job_id, status=status.value, alerts=None, **columns)

    def update(self, job_id: int, **columns: str | float | bytes | None) -> None:
        assignments = ", ".join(f"{name} = ?" for name in columns)
        self._query(f"UPDATE jobs SET {assignments} WHERE id = ?", *columns.values(), job_id)

    def write_private(self, submission: str, name: str, value: object) -> None:
        os.makedirs(self._node.private(submission), mode=0o700, exist_ok=True)
        write_private(f"{self._node.private(submission)}/{name}", msgpack.encode(value))

    def _read_private(self, submission: str, name: str) -> bytes | None:
        try:
            with open(f"{self._node.private(submission)}/{name}", "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None


def _plain_cancellation(change: Action) -> Ending | None:
    """Returns the ending of a job that is cancelled with nothing more to record, as a waiting job is."""
    if isinstance(change, actions.MarkEnded) and (ending := change.ending).reason.status == JobStatus.CANCELLED:
        details = (ending.usage, ending.metrics, ending.ended_at, ending.exit_code)
        return ending if all(detail is None for detail in details) else None
    return None


def _describe_gpus(slot: Slot, node: NodeView) -> list[str]:
    gpus = node.capacity.gpus if node.capacity else ()
    return [f"{node.name}:{gpu.selector} ({gpu.type})" for gpu in gpus if gpu.id in slot.gpus]


def _preemptions(earlier_attempts: str | None) -> int:
    attempts = json.decode(earlier_attempts, type=list[AttemptRecord]) if earlier_attempts else []
    return sum(attempt.end_reason == EndReason.PREEMPTED for attempt in attempts)
