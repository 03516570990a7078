"""The controller: one process that takes submissions, and runs each managed job in a thread once it may start."""

import os
import threading
import time
import traceback
from contextlib import suppress
from itertools import islice

from sky.common.atomic import write_private
from sky.common.backoff import pauses
from sky.model.jobs import CANCELLED_BY_USER, as_ranges
from sky.model.managed import ManagedStatus
from sky.operations.managed.ending import conclude_order
from sky.operations.managed.journal import ControllerFolder, Journal, Order, read_journal
from sky.operations.managed.runner import ManagedJobRunner
from sky.operations.managed.sharing import SharedClusters
from sky.state import config, home
from sky.state.upgrade import exit_if_upgraded

_TICK_SECONDS = 0.05
_PARENTS_SECONDS = 0.5
_LONGEST_PAUSE = 300
_LINGER_SECONDS = 30  # The next job then finds a controller that has loaded its modules and made its plans.
_MOST_ACTIVE = 200  # A sweep has at most this many points in queues at once, unless --max-parallel says otherwise.


class _ManagedSubmission:
    """The jobs of one order: a single job, or the points of a sweep."""

    def __init__(self, order: Order, journals: list[Journal]) -> None:
        self.order, self.journals = order, journals
        self.parents = {*order.queueing.after, *order.queueing.after_any}
        self.parents_read_at = 0.0
        self.has_named_parents = False
        unfinished = [journal for journal in journals if not journal.state.status.is_final]
        self.unstarted = {one.job_id: one for one in unfinished if one.state.status == ManagedStatus.PENDING}
        self.interrupted = [one for one in unfinished if one.job_id not in self.unstarted]  # An earlier run began them.
        self.threads: dict[Journal, threading.Thread] = {}
        self.conclusion: threading.Thread | None = None

    @property
    def has_free_slot(self) -> bool:
        # A job that has its outcome frees its slot at once, so that the next point can take over its cluster.
        busy = sum(journal.state.outcome is None for journal in self.threads)
        return busy < (self.order.queueing.max_parallel or _MOST_ACTIVE)


class Controller:
    """Serves the orders that have this fingerprint. `own_id` is its own job in the queue."""

    def __init__(self, folder: ControllerFolder, fingerprint: str, own_id: int, jobs_folder: str) -> None:
        self._folder, self._fingerprint, self._own_id, self._jobs_folder = folder, fingerprint, own_id, jobs_folder
        self._submissions: dict[int, _ManagedSubmission] = {}  # The key is the id of the first job.
        self._journals: dict[int, Journal] = {}
        self._shared = SharedClusters()

    def serve(self) -> None:
        # Every journal is read before any job goes on, since a cluster is released once no journal names it.
        for name in sorted(os.listdir(self._folder.orders), key=int):
            self._take(int(name))
        busy_at = time.monotonic()
        while time.monotonic() - busy_at < _LINGER_SECONDS:
            new, cancelled = self._folder.requests()
            for first_job in new:
                if self._take(first_job):
                    os.unlink(self._folder.new_label(first_job))
            for job_id in cancelled & self._journals.keys():
                self._cancel(job_id)
            for first_job, submission in list(self._submissions.items()):
                self._advance(first_job, submission)
                busy_at = time.monotonic()
            time.sleep(_TICK_SECONDS)

    def _take(self, first_job: int) -> bool:
        """Returns whether the order needs no other controller."""
        if first_job in self._submissions:
            return True
        exit_if_upgraded()
        try:
            with open(self._folder.order(first_job)) as file:
                order = Order.decode(file.read())
        except FileNotFoundError:
            return True
        if order.fingerprint() != self._fingerprint:
            return False
        if order.config is not None:
            home.folder()
            config.file_name = f"config-{self._fingerprint}.yaml"  # Other clients' controllers share this home.
            write_private(config.config_path(), order.config.encode())
        journals = []
        for job_id, point in enumerate(order.queueing.points() or ({},), first_job):
            journals.append(journal := Journal(order, job_id, f"{self._jobs_folder}/{job_id}", first_job))
            if not journal.state.status.is_final:
                journal.record(controller=self._own_id, point=point, durably=False)
                self._journals[job_id] = journal
        self._shared.add(order, journals)
        self._submissions[first_job] = _ManagedSubmission(order, journals)
        return True

    def _advance(self, first_job: int, submission: _ManagedSubmission) -> None:
        for journal in [journal for journal, thread in submission.threads.items() if not thread.is_alive()]:
            del submission.threads[journal]
            self._forget(journal)
        while submission.interrupted:
            self._start(submission, submission.interrupted.pop(0))
        self._review_parents(submission)
        while submission.unstarted and not submission.parents and submission.has_free_slot:
            self._start(submission, submission.unstarted.pop(next(iter(submission.unstarted))))
        if not (submission.unstarted or submission.threads):
            self._finish(first_job, submission)

    def _start(self, submission: _ManagedSubmission, journal: Journal) -> None:
        runner = ManagedJobRunner(journal, self._shared)
        submission.threads[journal] = thread = threading.Thread(target=_run, args=(runner, journal), daemon=True)
        thread.start()

    def _cancel(self, job_id: int) -> None:
        journal = self._journals[job_id]
        submission = self._submissions[journal.first_job]
        if job_id in submission.unstarted:
            self._end_unstarted(submission, job_id, CANCELLED_BY_USER)
        else:
            journal.cancelled.set()

    def _review_parents(self, submission: _ManagedSubmission) -> None:
        if not submission.parents or time.monotonic() - submission.parents_read_at < _PARENTS_SECONDS:
            return
        submission.parents_read_at = time.monotonic()
        before = len(submission.parents)
        for parent in sorted(submission.parents):
            # The parent may have another controller, so its journal is read from the disk.
            progress = read_journal(self._folder.progress(parent))
            if progress is None or not progress.status.is_final:
                continue
            submission.parents.remove(parent)
            if progress.status != ManagedStatus.SUCCEEDED and parent in submission.order.queueing.after:
                why = f"job {parent}, which it waited for, ended {progress.status}"
                for job_id in list(submission.unstarted):
                    self._end_unstarted(submission, job_id, why)
        if submission.parents and (len(submission.parents) < before or not submission.has_named_parents):
            submission.has_named_parents = True
            for journal in islice(submission.unstarted.values(), _MOST_ACTIVE):
                journal.record(reason=f"waits for job {as_ranges(submission.parents)}", durably=False)

    def _end_unstarted(self, submission: _ManagedSubmission, job_id: int, reason: str) -> None:
        journal, status = submission.unstarted.pop(job_id), ManagedStatus.CANCELLED
        journal.record(status=status, outcome=status, reason=reason, ended_at=time.time())
        self._forget(journal)

    def _forget(self, journal: Journal) -> None:
        del self._journals[journal.job_id]
        # The request stays on the disk until now, so that the next controller would see it too.
        with suppress(FileNotFoundError):
            os.unlink(self._folder.cancel_label(journal.job_id))

    def _finish(self, first_job: int, submission: _ManagedSubmission) -> None:
        if submission.conclusion is None:
            submission.conclusion = threading.Thread(target=conclude_order, args=(submission.journals,), daemon=True)
            submission.conclusion.start()
        elif not submission.conclusion.is_alive():
            self._shared.remove(submission.order)
            del self._submissions[first_job]


def _run(runner: ManagedJobRunner, journal: Journal) -> None:
    """A job that cannot release its clusters or write its journal tries again, and holds up no other job."""
    for pause in pauses(2, _LONGEST_PAUSE):
        try:
            runner.run()
            return
        except Exception:
            journal.note(traceback.format_exc())
            time.sleep(pause)
