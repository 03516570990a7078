"""The live dispatcher: it feeds events to the core, writes what the core decides, and runs attempts in threads."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from msgspec import Struct, structs

from sky.agent.head.actions import (
    Action,
    Attempt,
    MarkEnded,
    MarkNodeSetup,
    MarkRunning,
    Postponed,
    StartAttempt,
    StopAttempt,
)
from sky.agent.head.attempt import AttemptRunner, HeadContext
from sky.agent.head.core import DispatcherCore
from sky.agent.head.eligibility import HEAD
from sky.agent.head.share_reports import describe_shares, share_records
from sky.agent.memory import LARGE_SWEEP, release_free_memory
from sky.agent.messages import Collect, RankId, Shares
from sky.agent.outcomes import USER_CANCELLATION, Ending
from sky.agent.sharing import ShareRecord, cluster_tag
from sky.agent.thread_pool import ThreadPool
from sky.model.errors import ClusterNotUpError, ResourcesUnavailableError, SkyError
from sky.model.jobs import Job
from sky.protocol.messages import Cancel, Drain, Jobs, ListJobs, Submit, Submitted

_STOP_PATIENCE = 20  # A cancel waits this many seconds beyond the job's grace period.
_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class _Readiness(Struct):
    """An attempt's report that its ranks are prepared. The dispatcher fills in the answer."""

    attempt: Attempt
    placement_group: str | None
    may_start: bool = False


class Dispatcher:
    """Every call to the core is made under one lock. `_event` then stores and carries out the core's actions."""

    def __init__(self, context: HeadContext) -> None:
        self._context, self._queue, self._nodes = context, context.queue, context.nodes
        self._lock = threading.Condition()
        self._tag = cluster_tag(context.config.cluster_id)
        self._core = DispatcherCore(self._nodes.ids, self._tag)
        self._views = self._nodes.views()
        self._runners: dict[Attempt, AttemptRunner] = {}
        self._threads = ThreadPool()
        self._ready: deque[_Readiness] = deque()
        self._ended: deque[tuple[Attempt, Ending | Postponed]] = deque()
        self._unwritten: list[Action] = []  # These are kept, in order, while the disk refuses them.
        self._write_error: OSError | None = None
        self._ray_is_up = False
        self._longest_queue = 0  # This many jobs have been unfinished at once since memory was last released.
        self.changed, self.shares_changed = threading.Event(), threading.Event()
        with self._event():
            self._core.restore_use(self._queue.recent_use())
            self._core.add(self._queue.stored_submissions())
            self._core.nodes_changed(self._views)

    def open(self) -> None:
        """Ray is up. Adopted jobs get their groups back before anything new starts."""
        with self._lock:
            runners = list(self._runners.values())
        for runner in runners:
            runner.rebuild_group()
        with self._event():
            self._ray_is_up = True

    def ranks_on(self, node: int) -> tuple[RankId, ...]:
        with self._lock:
            return tuple(rank for runner in self._runners.values() for rank in runner.ranks_on(node))

    def files_in_use(self) -> Collect:
        with self._lock:
            specs, latest = self._core.specs, self._queue.latest_snapshot()
        # A host that joins later runs these setups, so their files stay.
        setups = [found.spec for found in self._queue.setups_for_new_node()] if self._nodes.roster else []
        snapshots = {s for spec in (*specs, *setups) for s in spec.snapshots(with_mounts=True)}
        return Collect(frozenset(snapshots | ({latest} if latest else set())), frozenset(s.submission for s in specs))

    def replay_setups(self, node: int) -> None:
        """Has a node run the cluster's earlier setups. Raises OSError if that cannot be recorded."""
        setups = self._queue.setups_for_new_node()
        with self._lock:
            with self._event():
                if node in self._nodes.ids:
                    self._core.replay_setups(node, setups)
            if self._unwritten and self._write_error:
                raise self._write_error

    def share_records(self) -> dict[int, ShareRecord]:
        with self._lock:
            return share_records(self._core.planner, self._tag, self._context.config.cluster_name, time.time())

    def describe_shares(self) -> Shares:
        with self._lock:
            return describe_shares(self._core.planner, self._context.config.cluster_name, time.time())

    @property
    def is_drained(self) -> bool:
        return self._core.drain_reason is not None

    def tick(self) -> None:
        """Acts on what has changed with the nodes, or with time alone."""
        with self._lock:
            if self._unwritten or self._core.is_due(time.time()) or self._nodes.views() != self._views:
                with self._event():
                    pass
            if self._longest_queue > max(LARGE_SWEEP, 10 * self._core.queue_length):
                self._longest_queue = 0
                self._core.compact()
                release_free_memory()

    def submit(self, request: Submit) -> Submitted:
        with self._lock:
            if known := self._queue.find_submission(request.spec.submission):
                return known
            if self._core.drain_reason:
                raise ClusterNotUpError(f"The job was not accepted: {self._core.drain_reason}. `sky start` resumes it.")
            if self._unwritten:
                raise SkyError(f"The job was not accepted. {self._write_error}. Fix the head's disk.")
            if refusal := self._core.refusal(request.spec):
                raise ResourcesUnavailableError(refusal.text)
            submitted = self._queue.add(request)
            with self._event():
                self._core.add(self._queue.stored_submissions(submitted.first_job))
            self._longest_queue = max(self._longest_queue, self._core.queue_length)
            return submitted

    def list_jobs(self, request: ListJobs) -> Jobs:
        with self._lock:
            return self._explained(self._queue.list_jobs(request))

    def cancel(self, request: Cancel) -> Jobs:
        with self._lock:
            named = set(request.job_ids)
            if request.only_waiting:
                named -= {attempt.job_id for attempt in self._runners}
            with self._event():
                self._core.cancel([job_id for job_id in request.job_ids if job_id in named], USER_CANCELLATION)
            self._await_stopped([attempt for attempt in self._runners if attempt.job_id in named])
            return self._explained(self._queue.after_cancel(request.job_ids, is_brief=request.is_brief))

    def drain(self, request: Drain) -> None:
        with self._lock:
            with self._event():
                self._core.drain(request)
            self._await_stopped(list(self._runners))

    def resume(self) -> None:
        with self._event():
            self._core.resume()

    def _await_stopped(self, attempts: list[Attempt]) -> None:
        if self._unwritten:
            raise SkyError(f"{self._write_error}. The jobs are being stopped, and are recorded once that is fixed.")
        attempts = [attempt for attempt in attempts if attempt.cancellation]
        patience = max((attempt.spec.grace_seconds for attempt in attempts), default=0) + _STOP_PATIENCE
        self._lock.wait_for(lambda: not any(attempt in self._runners for attempt in attempts), patience)

    def _explained(self, listing: Jobs) -> Jobs:
        return structs.replace(listing, jobs=list(map(self._explain, listing.jobs)))

    def _explain(self, job: Job) -> Job:
        reason = None if job.status.is_final else self._core.explain(job.job_id)
        return structs.replace(job, reason=reason) if reason else job

    @contextmanager
    def _event(self, *, may_start_jobs: bool = True) -> Iterator[None]:
        """Lets the body tell the core what has happened, and then carries out all that follows from it."""
        with self._lock, _exiting_on_failure():
            if (views := self._nodes.views()) != self._views:
                self._views = views
                self._core.nodes_changed(views)
            yield
            if self._unwritten:
                self._carry_out()
            if may_start_jobs:
                self._core.schedule(time.time(), self._why_held())
            self._carry_out()
            self.changed.set()
            self.shares_changed.set()
            self._lock.notify_all()

    def _why_held(self) -> str | None:
        # The head keeps the queue and every log, so nothing starts anywhere while it cannot write.
        if problem := self._nodes.disk_problem(HEAD):
            return f"waits for the head, {self._views[HEAD].name}: {problem}"
        if self._unwritten:
            return f"waits for the head: {self._write_error}"
        return None if self._ray_is_up else "Ray is starting"

    def _carry_out(self) -> None:
        actions = self._core.take_actions()
        self._unwritten += [action for action in actions if not isinstance(action, StartAttempt | StopAttempt)]
        # One job's end and the start of the next are written within moments, so one flush does for both.
        kinds = set(map(type, (*self._unwritten, *actions)))
        is_flush_due = {MarkEnded, StartAttempt} <= kinds and kinds.isdisjoint({MarkRunning, MarkNodeSetup})
        try:
            with self._queue.sharing_next_flush() if is_flush_due else nullcontext():
                self._queue.apply(self._unwritten, self._views)
            self._unwritten = []
        except OSError as error:
            self._write_error = error
        # A runner starts no rank until its attempt is written, and a job must be stoppable on a full disk.
        for action in actions:
            if isinstance(action, StartAttempt):
                runner = self._runners[action.attempt] = AttemptRunner(self._context, action.attempt, self._record)
                self._threads.start(self._run, runner)
            # An attempt that is to be stopped may have ended within the same event.
            elif isinstance(action, StopAttempt) and action.attempt in self._runners:
                self._runners[action.attempt].stop()

    def _record(self, attempt: Attempt, placement_group: str | None) -> bool:
        self._ready.append(readiness := _Readiness(attempt, placement_group))
        with self._lock:
            self._take_reports()
            self._lock.wait_for(lambda: not self._unwritten)
            return readiness.may_start

    def _run(self, runner: AttemptRunner) -> None:
        with _exiting_on_failure():
            self._ended.append((runner.attempt, runner.run()))
        with self._lock:
            self._take_reports()

    def _take_reports(self) -> None:
        """Takes in all that attempts reported while the lock was held, so that they share one pass and one commit."""
        ready, ended = _take_all(self._ready), _take_all(self._ended)
        if not (ready or ended):
            return
        with self._event(may_start_jobs=bool(ended)):
            for report in ready:
                # A node may have been drained while the attempt was being prepared.
                if not any(self._nodes.is_closed(slot.node) for slot in report.attempt.slots):
                    report.may_start = self._core.attempt_is_ready(report.attempt, report.placement_group, time.time())
            for attempt, result in ended:
                del self._runners[attempt]
                self._core.attempt_ended(attempt, result, time.time())


def _take_all(reports: deque[_T]) -> list[_T]:
    """Other threads may add to the deque meanwhile."""
    return [reports.popleft() for _ in range(len(reports))]


@contextmanager
def _exiting_on_failure() -> Iterator[None]:
    """Exits on an unexpected error. The keeper then starts a new dispatcher, which goes on from the stored queue."""
    try:
        yield
    except Exception:
        _log.exception("Ending, to be started afresh")
        os._exit(1)
