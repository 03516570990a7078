"""Runs one managed job to its end: places each task, follows it, recovers from losses, and releases its clusters."""

import re
import time
import traceback
from contextlib import suppress
from functools import partial

from msgspec import structs

from sky.common.backoff import pauses
from sky.common.interruption import Interrupted, interrupter, sleep
from sky.model.cluster import Cluster
from sky.model.errors import InvalidInputError, JobNotFoundError, ResourcesUnavailableError, SkyError
from sky.model.jobs import CANCELLED_BY_USER, Job
from sky.model.managed import ManagedStatus
from sky.model.reporter import Reporter
from sky.model.resources import JobRecovery
from sky.model.states import ClusterStatus, JobStatus
from sky.model.task import Task
from sky.operations.clusters.cost import spent_on
from sky.operations.clusters.teardown import down
from sky.operations.managed.host import read_settings
from sky.operations.managed.journal import Journal
from sky.operations.managed.placement import Placer
from sky.operations.managed.places import region_of
from sky.operations.managed.sharing import BudgetSpentError, SharedClusters, is_provisioned
from sky.operations.managed.watch import Loss, Watcher, confirm_submission
from sky.operations.storage import delete_buckets_of_job
from sky.protocol.messages import Cancel, Jobs
from sky.remote.session import Session
from sky.state.lookup import clusters_named, find_cluster

_LONGEST_PAUSE = 300


class ManagedJobRunner:
    """Every step is recorded in the journal before it is taken, and may be repeated."""

    def __init__(self, journal: Journal, shared: SharedClusters) -> None:
        self._journal, self._shared, self._order = journal, shared, journal.order
        self._placers: dict[int, Placer] = {}  # The key is the index of a task.
        shared.begin(journal)

    def run(self) -> None:
        journal = self._journal
        try:
            interrupter.set(journal.cancelled)
            try:
                while journal.state.outcome is None:
                    sleep(0)
                    self._step()
            finally:
                interrupter.set(None)
        except Interrupted:
            if journal.state.outcome is None:
                journal.record(status=ManagedStatus.CANCELLING)
                self._conclude(ManagedStatus.CANCELLED, CANCELLED_BY_USER)
        except Exception as error:
            journal.note(traceback.format_exc())
            self._conclude(ManagedStatus.FAILED_CONTROLLER, f"{type(error).__name__}: {error}")
        reason = journal.state.reason
        for name in journal.clusters:
            self._release(name, may_hand_on=True)
        if self._shared.end(journal):
            delete_buckets_of_job(self._order.tasks, _NotesOnly(journal))
        journal.record(status=journal.state.outcome, reason=reason, ended_at=time.time())

    def _step(self) -> None:
        journal, state = self._journal, self._journal.state
        if state.task == len(self._order.tasks):
            self._conclude(ManagedStatus.SUCCEEDED, None)
        elif state.is_releasing:
            self._leave_cluster()
        elif state.job_on_cluster is not None:
            link = self._shared.link(cluster := journal.cluster_of_job())
            link.update(cluster)
            watcher = Watcher(journal, link, self._placer().move_if_free_elsewhere, self._release_spares)
            self._handle_outcome(watcher.watch())
        else:
            if state.status == ManagedStatus.PENDING:
                journal.record(status=ManagedStatus.STARTING, reason=None)
            try:
                self._placer().place()
            except BudgetSpentError as error:
                self._conclude(ManagedStatus.FAILED, str(error))
            except ResourcesUnavailableError as error:
                self._conclude(ManagedStatus.FAILED_NO_RESOURCE, str(error))
            except InvalidInputError as error:
                self._conclude(ManagedStatus.FAILED_SETUP, str(error))

    def _handle_outcome(self, outcome: Job | Loss) -> None:
        journal, state = self._journal, self._journal.state
        if state.is_moving and isinstance(outcome, Job) and outcome.status == JobStatus.CANCELLED:
            journal.note(f"Another place is free first, so the job leaves the queue of {state.cluster}.")
            journal.record(cluster=None, job_on_cluster=None, is_moving=False, spares=journal.clusters)
            return
        with self._shared.lock:
            self._shared.claims.pop(journal, None)
        if isinstance(outcome, Loss):
            self._recover_from(outcome)
            return
        recovery = self._recovery()
        # A short job may never have been seen running.
        started_at = state.started_at or (state.seen_at if outcome.started_at else None)
        record = partial(journal.record, job_on_cluster=None, is_moving=False, is_releasing=True, started_at=started_at)
        if outcome.status == JobStatus.SUCCEEDED:
            status = ManagedStatus.STARTING if state.task + 1 < state.tasks else state.status
            record(task=state.task + 1, restarts=0, exit_code=0, status=status)
        elif outcome.status == JobStatus.CANCELLED:
            record(outcome=ManagedStatus.CANCELLED, reason=f"on {state.cluster}: {outcome.reason}")
        elif outcome.exit_code in recovery.recover_on_exit_codes or state.restarts < recovery.max_restarts_on_errors:
            journal.note(f"The job {outcome.reason}. Starting it again, as job_recovery says.")
            restarts = state.restarts + (outcome.exit_code not in recovery.recover_on_exit_codes)
            record(status=ManagedStatus.RECOVERING, recoveries=state.recoveries + 1, restarts=restarts)
        else:
            status = ManagedStatus.FAILED_SETUP if outcome.status == JobStatus.FAILED_SETUP else ManagedStatus.FAILED
            record(outcome=status, reason=outcome.reason, exit_code=outcome.exit_code)

    def _recover_from(self, loss: Loss) -> None:
        journal, state = self._journal, self._journal.state
        lost = journal.cluster_of_job()
        if is_provisioned(lost.name):
            self._shared.closed.add(lost.name)
        if loss.may_have_finished:
            why = "its cluster ended while the controller was away, and no logs_bucket tells whether the job finished"
            self._conclude(ManagedStatus.FAILED_CONTROLLER, why)
            return
        journal.note(f"Recovering from a loss on {state.cluster}: {loss.reason}")
        journal.record(
            is_releasing=True,
            is_moving=False,
            status=ManagedStatus.RECOVERING,
            recoveries=state.recoveries + 1,
            reason=loss.reason,
            avoid=region_of(lost.offer) if lost.offer.paid and self._recovery().strategy != "FAILOVER" else None,
        )

    def _recovery(self) -> JobRecovery:
        return next(filter(None, (resources.job_recovery for resources in self._task().resources)), JobRecovery())

    def _task(self) -> Task:
        state = self._journal.state
        task = self._order.tasks[state.task]
        task_id = f"sky-managed-{self._order.token}_{self._journal.job_id}-{state.task}"
        # Setup runs again whenever its variables differ, so it gets only those of the point that it names.
        named = re.findall(r"\w+", task.setup or "")
        shared = {name: value for name, value in state.point.items() if not task.setup or name in named}
        return structs.replace(task, envs=task.envs | shared | {"SKYPILOT_TASK_ID": task_id})

    def _placer(self) -> Placer:
        index = self._journal.state.task
        if index not in self._placers:
            self._placers[index] = Placer(self._task(), self._journal, self._shared, self._release)
        return self._placers[index]

    def _conclude(self, outcome: ManagedStatus, reason: str | None) -> None:
        self._journal.record(outcome=outcome, reason=reason)

    # Letting go of clusters

    def _leave_cluster(self) -> None:
        """A pool's cluster costs nothing, so it stays in reserve for the job's next attempt or task."""
        journal, name = self._journal, self._journal.state.cluster
        cluster = find_cluster(name) if name else None
        if cluster and cluster.offer.is_pool and journal.state.job_on_cluster is None:
            journal.record(cluster=None, is_releasing=False, spares=journal.clusters)
        elif name:
            self._release(name)
        else:
            journal.record(is_releasing=False)

    def _release_spares(self) -> None:
        for name in self._journal.state.spares:
            self._release(name)

    def _release(self, name: str, *, may_hand_on: bool = False) -> None:
        """Takes the job off the cluster, and terminates the cluster if it was provisioned for jobs that are gone."""
        journal, shared = self._journal, self._shared
        if is_current := name == journal.state.cluster:
            journal.record(is_releasing=True)
        cluster = find_cluster(name)
        may_be_queued = is_current and (journal.state.job_on_cluster is not None or journal.state.submission)
        with shared.lock:
            goes_on = not is_provisioned(name) or shared.holders_of(name, but=journal)
            if may_be_queued and not goes_on:
                shared.closed.add(name)  # The job ends with the cluster, so no other may join that.
            is_reusable = cluster and cluster.status == ClusterStatus.UP and name not in shared.closed
        if may_be_queued and goes_on:
            self._cancel_job_on(name)
        elif may_hand_on and is_reusable and is_provisioned(name):
            shared.await_successor(journal, name)
        with shared.lock:
            if shared.claims.get(journal, (None,))[0] == name:
                del shared.claims[journal]
            if shared.holders_of(name, but=journal):
                self._forget(name, cost=0)
                return
            if is_provisioned(name):
                shared.closed.add(name)
        shared.disconnect(name)
        if is_provisioned(name):
            self._terminate(name)
        with shared.lock:
            self._forget(name, cost=sum(map(spent_on, clusters_named(name))) if is_provisioned(name) else 0)
            shared.closed.discard(name)

    def _forget(self, name: str, cost: float) -> None:
        journal, state = self._journal, self._journal.state
        left: dict[str, object] = {}
        if name == state.cluster:
            left = {"cluster": None, "job_on_cluster": None, "submission": None, "is_releasing": False}
        spares = tuple(spare for spare in state.spares if spare != name)
        journal.record(durably=True, spares=spares, cost=state.cost + cost, **left)
        self._shared.lock.notify_all()

    def _cancel_job_on(self, name: str) -> None:
        """Ends the job in a cluster that goes on. A stopped cluster would run a waiting job when it starts."""
        journal = self._journal
        if journal.state.submission and (cluster := self._live_cluster_of_job()):
            confirm_submission(journal, self._shared.link(cluster))
        job_id = journal.state.job_on_cluster
        # A job that was given up as lost has had this time already.
        is_lost = journal.state.status == ManagedStatus.RECOVERING and journal.state.outcome is None
        began, retry_pauses = time.monotonic(), pauses(2, _LONGEST_PAUSE)
        while job_id is not None and (cluster := self._live_cluster_of_job()):
            link = self._shared.link(cluster)
            try:
                # A connection of its own keeps the job's grace period from holding up the other jobs there.
                with suppress(JobNotFoundError), link.cancelling, Session(cluster) as session:
                    session.call(Cancel((job_id,)), Jobs)
                return
            except SkyError as error:
                if is_lost or time.monotonic() - began >= 60 * read_settings().unreachable_minutes:
                    journal.warn(f"{error}\nWhen {name} is back, run `sky cancel {name} {job_id}`.")
                    return
                journal.record(reason=f"cannot cancel it on {name}: {error}")
                time.sleep(next(retry_pauses))

    def _live_cluster_of_job(self) -> Cluster | None:
        """Job ids start again in a later cluster of the same name, so that one will not do."""
        state = self._journal.state
        cluster = find_cluster(str(state.cluster))
        return cluster if cluster and state.cluster_id in (None, cluster.id) else None

    def _terminate(self, name: str) -> None:
        journal, retry_pauses = self._journal, pauses(2, _LONGEST_PAUSE)
        # There is no time limit, since the job may still be running there and must not run twice.
        while cluster := find_cluster(name):
            try:
                # The user's own hosts cost nothing while unreachable, and end their processes by themselves.
                down(name, _NotesOnly(journal), purge=cluster.offer.is_pool)
            except SkyError as error:
                journal.warn(f"{error}\nNothing goes on until {name} has ended; `sky down -p {name}` gives it up.")
                journal.record(reason=f"cannot release {name}: {error}")
                time.sleep(next(retry_pauses))


class _NotesOnly(Reporter):
    """Passes notes and warnings to the journal, but not steps, which would replace the job's reason."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def note(self, text: str) -> None:
        self._journal.note(text)

    def warn(self, text: str) -> None:
        self._journal.warn(text)
