"""The rules of a cluster's queue, with no threads, clock or I/O.

Each public method is an event. What should follow from it collects in a list of actions, which the caller takes and
carries out in order. The live dispatcher does that, and so do the fallbacks that answer while it is down.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping

from msgspec import structs

from sky.agent.head.actions import (
    Action,
    AddNote,
    AddUse,
    Attempt,
    DropPrivateFiles,
    MarkCancelling,
    MarkEnded,
    MarkNodeSetup,
    MarkRunning,
    MarkSettingUp,
    MarkSetUp,
    MarkWaiting,
    NodeView,
    Postponed,
    SetupState,
    StartAttempt,
    StopAttempt,
    StoredSubmission,
)
from sky.agent.head.backlog import Backlog, QueuedSubmission
from sky.agent.head.eligibility import Eligibility, describe_choice
from sky.agent.head.fair_share import Account, RecentUse, size_of
from sky.agent.head.planner import Planner
from sky.agent.head.setups import NodeSetups
from sky.agent.outcomes import Ending
from sky.agent.scheduler.ledger import OWN_CLUSTER
from sky.model.demand import Capacity, Demand, Slot
from sky.model.jobs import SETUP_ATTEMPT, JobSpec, as_ranges
from sky.model.states import EndReason, JobStatus
from sky.protocol.messages import Drain

_OBSTACLE_SECONDS = 2.0
_NODES_NAMED = 3
_OVER_IN_ANY_CASE = (EndReason.SUCCEEDED, EndReason.TIME_LIMIT)  # The job ended so before it could yield.


class DispatcherCore:
    """Holds the unfinished jobs and the nodes in memory, and decides what each event means for them."""

    def __init__(self, node_ids: Iterable[int], tag: int = 0) -> None:
        """`tag` names this cluster to the others on its hosts."""
        self.attempts: dict[int, Attempt] = {}  # The key is the job's id.
        self.setup_attempts: dict[int, Attempt] = {}  # The key is the node, which runs one setup at a time.
        self.drain_reason: str | None = None
        self._nodes = {node: NodeView(f"node {node}") for node in node_ids}
        self._backlog = Backlog()
        self.planner = Planner(self._backlog, self.attempts, tag)
        self._actions: list[Action] = []
        self._setups = NodeSetups(self._actions)
        self._eligibility = Eligibility(self._nodes, self._setups)
        # At this time a submission's obstacles are forgotten, and its jobs are tried on those nodes again.
        self._obstacles_end: dict[QueuedSubmission, float] = {}
        self._must_review_fit = False  # A node has lost the setup that might have released it.
        self._held_for: str | None = None  # This says why nothing may start at present.

    def take_actions(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    # Events

    def add(self, stored: list[StoredSubmission]) -> None:
        """Takes in new submissions, or all that an earlier dispatcher left."""
        for found in stored:
            self._add_submission(found)
        # These may end jobs, so they wait until every dependant is known.
        for found in stored:
            for job in found.jobs:
                if job.cancellation:
                    self.cancel([job.job_id], job.cancellation)
            for parent, status in found.ended_parents.items():
                self._end_jobs(self._tell_dependants(parent, status))

    def restore_use(self, stored: Mapping[Account, RecentUse]) -> None:
        for account, use in stored.items():
            self.planner.add_use(account, use)

    def nodes_changed(self, nodes: Mapping[int, NodeView]) -> None:
        """Takes the present state of every node. A new id joins the cluster, and one that is missing has left it."""
        departed = {node: view for node, view in nodes.items() if view.has_left}
        nodes = {node: view for node, view in nodes.items() if not view.has_left}
        before, self._nodes = self._nodes, nodes
        self._eligibility.nodes_changed(nodes, departed)
        self.planner.nodes_changed(nodes)
        for node in sorted(nodes.keys() - before.keys()):
            self._node_joined(node)
        for node in sorted(before.keys() - nodes.keys()):
            self._node_left(node)
        if _capacities(before) != _capacities(nodes):
            self._end_what_cannot_run()
        for submission in self._setups.owed_anywhere():
            self._review_setup(submission)

    def replay_setups(self, node: int, stored: list[StoredSubmission]) -> None:
        """Has a node that is new, or has lost its files, run these earlier setups and those of the unfinished jobs."""
        self._setups.forget_failure(node)
        for found in stored:
            if found.spec.submission not in self._backlog.submissions:
                self._backlog.add(QueuedSubmission(found.first_job, found.spec, is_set_up=True))
        self._node_joined(node)

    def schedule(self, now: float, held_for: str | None = None) -> None:
        """Starts what can start. With `held_for`, nothing does, and waiting jobs give that as their reason."""
        while self._must_review_fit:
            self._must_review_fit = False
            self._end_what_cannot_run()
        self._held_for = self.drain_reason or held_for
        if self._held_for:
            self.planner.forget()
            return
        for submission in [submission for submission, end in self._obstacles_end.items() if end <= now]:
            self._review_setup(submission)
            submission.obstacles.clear()
            del self._obstacles_end[submission]
        for node, submission in self._setups.next_on_each().items():
            is_free = node not in self.setup_attempts and self._nodes[node].is_up
            if is_free and node not in submission.obstacles:
                self._start_setup(submission, node, now)
        decided = self.planner.choose(self._eligibility.excluded_nodes, now)
        for victim, for_whom in decided.displaced.items():
            if victim.cluster == OWN_CLUSTER:
                self._stop(self.attempts[victim.job_id], Ending(EndReason.PREEMPTED, f"was preempted for {for_whom}"))
        for job_id, slots in decided.starts.items():
            submission = self._backlog.by_job[job_id]
            self._start(Attempt(submission.spec, job_id, submission.waiting[job_id] + 1, slots, now))

    def attempt_is_ready(self, attempt: Attempt, placement_group: str | None, now: float) -> bool:
        """Every rank is prepared. Returns whether they may start, once the actions have been carried out."""
        if attempt.cancellation:
            return False
        attempt.is_recorded, attempt.started_at = True, now
        submission = self._backlog.submissions[attempt.spec.submission]
        if not attempt.is_setup:
            self._actions.append(MarkRunning(attempt, placement_group))
            self._note_move(submission, attempt)
            return True
        self._actions.append(MarkNodeSetup(attempt.job_id, attempt.slots[0].node, SetupState.RUNNING))
        if not (submission.is_set_up or submission.is_setting_up) and attempt.job_id in submission.waiting:
            submission.is_setting_up = True
            self._actions.append(MarkSettingUp(attempt.job_id, now))
        return True

    def attempt_ended(self, attempt: Attempt, result: Ending | Postponed, now: float) -> None:
        submission = self._backlog.submissions.get(attempt.spec.submission)
        if submission and isinstance(result, Postponed) and result.obstacles:
            submission.obstacles |= result.obstacles
            submission.obstructed_at = now
            self._obstacles_end[submission] = now + _OBSTACLE_SECONDS
        if attempt.is_setup:
            self._setup_ended(attempt, submission, result)
        else:
            assert submission is not None
            if attempt.is_recorded and isinstance(result, Ending):
                self._count_use(attempt, result.ended_at or now)
            self._run_ended(attempt, submission, result)

    def cancel(self, job_ids: Iterable[int], cancellation: Ending) -> None:
        """Waiting jobs end at once, and running ones when their attempts do. Jobs that have ended stay as they are."""
        waiting = []
        for job_id in job_ids:
            if attempt := self.attempts.get(job_id):
                self._stop(attempt, cancellation)
            else:
                waiting.append((job_id, cancellation))
        self._end_jobs(waiting)

    def drain(self, request: Drain) -> None:
        """Ends what runs, and starts nothing more until `resume`."""
        self.drain_reason = request.reason
        stopped = run_ending = setup_ending = Ending(EndReason.CLUSTER_STOPPED, request.reason)
        if request.hosts_are_gone:
            run_ending = Ending(EndReason.LOST, request.reason)
            setup_ending = Ending(EndReason.SETUP_LOST, request.reason)
        setting_up = [s.first_job for s in self._backlog.submissions.values() if s.is_setting_up]
        self.cancel(list(self.attempts), run_ending)
        for attempt in self.setup_attempts.values():
            self._stop(attempt, setup_ending)
        self.cancel(setting_up, setup_ending)
        if not request.keep_waiting:
            self.cancel(list(self._backlog.by_job), stopped)

    def resume(self) -> None:
        self.drain_reason = None

    def compact(self) -> None:
        """A dict keeps the size that it once had, and its copy does not."""
        self._backlog.by_job = dict(self._backlog.by_job.items())

    # Questions

    @property
    def queue_length(self) -> int:
        return len(self._backlog.by_job)

    @property
    def specs(self) -> list[JobSpec]:
        """The specs of the submissions whose files are still needed."""
        return [submission.spec for submission in self._backlog.submissions.values()]

    def is_due(self, now: float) -> bool:
        """Whether time alone may let a job start."""
        return bool(self._obstacles_end) or now >= self.planner.review_at

    def refusal(self, spec: JobSpec, *, is_new: bool = True) -> Ending | None:
        return self._eligibility.refusal(spec, is_new=is_new)

    def explain(self, job_id: int) -> str | None:
        """Why a job waits, or why a running one cannot be seen."""
        if attempt := self.attempts.get(job_id):
            return self._explain_attempt(attempt)
        if (submission := self._backlog.by_job.get(job_id)) is None:
            return None
        if submission.is_setting_up and job_id == submission.first_job:
            return next(iter(submission.obstacles.values()), None)
        if self._held_for:
            return self._held_for
        if self._eligibility.needs_departed_node(submission.spec):
            names = ", ".join(view.name for view in self._eligibility.departed.values())
            return f"it needs a host that was removed ({names}); `sky hosts add` brings that back"
        if submission.parents:
            return f"waits for job {as_ranges(submission.parents)} to succeed"
        if submission.parents_of_any_outcome:
            return f"waits for job {as_ranges(submission.parents_of_any_outcome)} to end"
        if submission.is_set_up and not submission.startable:
            return f"its sweep runs at most {submission.spec.max_parallel} at once"
        cause = self.planner.reason(submission, job_id) if submission.is_set_up else ""
        causes = [*filter(None, [cause]), *self._eligibility.why_not_on_nodes(submission)[:_NODES_NAMED]]
        if self._eligibility.nodes_with_its_files(submission, job_id):
            earlier = "its last attempt" if job_id in submission.retry_nodes else "the job before it"
            causes.append(f"it stays where {earlier} left its files")
        if job_id in submission.preemptions:
            causes.insert(0, "it was preempted")
        if causes and (choice := describe_choice(submission.spec)):
            causes.append(f"it has {choice}")
        if cause and (ahead := self.planner.who_goes_first(submission, job_id)):
            causes.append(ahead)
        return "; ".join(causes) or "starting"

    # Jobs

    def _add_submission(self, found: StoredSubmission) -> None:
        submission = QueuedSubmission(found.first_job, found.spec, is_set_up=found.is_set_up)
        submission.waiting = OrderedDict((job.job_id, job.attempt) for job in found.jobs)
        submission.preemptions = {job.job_id: job.preemptions for job in found.jobs if job.preemptions}
        submission.parent_nodes, submission.is_single = set(found.parent_nodes), len(found.jobs) == 1
        self._backlog.add(submission)
        for job in found.jobs:
            if job.status == JobStatus.RUNNING:
                started_at = job.started_at or 0
                self._start(Attempt(found.spec, job.job_id, job.attempt, job.slots, started_at, is_recorded=True))
            elif job.status == JobStatus.SETTING_UP:
                submission.is_setting_up = True
            elif job.attempt and job.slots:
                submission.retry_nodes[job.job_id] = frozenset(slot.node for slot in job.slots)
        self._add_setups(submission, found.setups)
        self._forget_if_done(submission)

    def _start(self, attempt: Attempt) -> None:
        submission = self._backlog.by_job[attempt.job_id]
        del submission.waiting[attempt.job_id]
        submission.running += 1
        self.attempts[attempt.job_id] = attempt
        self._actions.append(StartAttempt(attempt))

    def _stop(self, attempt: Attempt, cancellation: Ending) -> None:
        """The first cause stands, except that a job which was only yielding can still be cancelled."""
        if attempt.cancellation and (not attempt.is_yielding or cancellation.reason == EndReason.PREEMPTED):
            return
        attempt.cancellation = cancellation
        # A job that is still recorded as waiting must stay so, if the dispatcher restarts as it yields.
        if not attempt.is_setup and (attempt.is_recorded or not attempt.is_yielding):
            self._actions.append(MarkCancelling(attempt.job_id, cancellation))
        self._actions.append(StopAttempt(attempt))

    def _count_use(self, attempt: Attempt, ended_at: float) -> None:
        account = Account(attempt.spec.user, attempt.spec.is_preemptible)
        if size := size_of(attempt.slots):
            use = RecentUse.of_run(size, attempt.started_at, ended_at)
            self.planner.add_use(account, use)
            self._actions.append(AddUse(account, use))

    def _run_ended(self, attempt: Attempt, submission: QueuedSubmission, result: Ending | Postponed) -> None:
        job_id, cancellation = attempt.job_id, None if attempt.is_yielding else attempt.cancellation
        tries = attempt.number - submission.preemptions.get(job_id, 0)
        del self.attempts[job_id]
        submission.running -= 1
        if isinstance(result, Postponed):
            submission.put_back(job_id, attempt.number - 1)
            if attempt.is_recorded:
                self._actions.append(MarkWaiting(job_id, attempt.number - 1))
            if ending := cancellation or self.refusal(attempt.spec, is_new=False):
                self._end_jobs([(job_id, ending)])
        elif cancellation and result.reason != EndReason.SUCCEEDED:
            self._end_jobs([(job_id, structs.replace(cancellation, usage=result.usage, metrics=result.metrics))])
        elif attempt.cancellation and attempt.is_recorded and result.reason not in _OVER_IN_ANY_CASE:
            submission.preemptions[job_id] = submission.preemptions.get(job_id, 0) + 1
            preempted = structs.replace(
                result, reason=EndReason.PREEMPTED, text=attempt.cancellation.text, exit_code=None
            )
            self._queue_again(attempt, submission, preempted, "It is back in the queue, and has used no retry.")
        elif result.reason.allows_retry and attempt.is_recorded and tries <= attempt.spec.retries:
            self._queue_again(attempt, submission, result, "Trying again.")
        else:
            self._backlog.record_nodes(job_id, {slot.node for slot in attempt.slots})
            self._end_jobs([(job_id, result)])

    def _queue_again(self, attempt: Attempt, submission: QueuedSubmission, result: Ending, outlook: str) -> None:
        submission.put_back(attempt.job_id, attempt.number)
        submission.retry_nodes[attempt.job_id] = frozenset(slot.node for slot in attempt.slots)
        self._actions.append(AddNote(attempt.job_id, f"Attempt {attempt.number} {result.text}. {outlook}"))
        self._actions.append(MarkWaiting(attempt.job_id, attempt.number, result))
        if ending := self.refusal(attempt.spec, is_new=False):
            self._end_jobs([(attempt.job_id, ending)])

    def _end_jobs(self, endings: Iterable[tuple[int, Ending]]) -> None:
        """Ends jobs that have no attempt, and then those that waited for them. A chain may be of any length."""
        pending = deque(endings)
        while pending:
            job_id, ending = pending.popleft()
            if (submission := self._backlog.by_job.pop(job_id, None)) is None:
                continue
            submission.waiting.pop(job_id, None)
            submission.retry_nodes.pop(job_id, None)
            submission.is_setting_up &= job_id != submission.first_job
            self._actions.append(MarkEnded(job_id, ending))
            if submission.is_over and not submission.is_set_up:
                self._drop_setups(submission, ending)
            self._forget_if_done(submission)
            cause = ending if ending.reason == EndReason.DEPENDENCY_FAILED else None
            pending += self._tell_dependants(job_id, ending.reason.status, cause)

    def _end_waiting(self, submission: QueuedSubmission, ending: Ending) -> None:
        self._end_jobs([(job_id, ending) for job_id in submission.waiting])

    def _tell_dependants(self, parent: int, status: JobStatus, cause: Ending | None = None) -> list[tuple[int, Ending]]:
        """Returns the jobs that must now end. Along a chain they share its `cause`, which names the job that failed."""
        doomed = []
        for submission in self._backlog.take_dependants(parent):
            if status == JobStatus.SUCCEEDED or parent not in submission.parents:
                submission.parents.discard(parent)
                submission.parents_of_any_outcome.discard(parent)
                self._backlog.review(submission)
                self._review_setup(submission)
            else:
                ending = Ending(EndReason.DEPENDENCY_FAILED, f"job {parent}, which it waited for, ended {status}")
                doomed += [(job_id, cause or ending) for job_id in submission.waiting]
        return doomed

    def _end_what_cannot_run(self) -> None:
        fitting = set()  # A check reads every node, so it is made once for submissions that ask the same.
        for submission in list(self._backlog.submissions.values()):
            spec = submission.spec
            if (
                submission.waiting
                and (asked := (spec.demands, spec.num_nodes, spec.hosts, spec.excluded_hosts)) not in fitting
            ):
                if ending := self.refusal(spec, is_new=False):
                    self._end_waiting(submission, ending)
                else:
                    fitting.add(asked)

    def _forget_if_done(self, submission: QueuedSubmission) -> None:
        is_known = submission.spec.submission in self._backlog.submissions
        if is_known and submission.is_over and not submission.setup_nodes:
            self._backlog.remove(submission)
            self._actions.append(DropPrivateFiles(submission.spec.submission))

    # Setups

    def _add_setups(self, submission: QueuedSubmission, states: dict[int, SetupState]) -> None:
        if not (submission.is_set_up or states):
            for node in self._nodes:
                self._setups.add(submission, node)
        for node, state in states.items():
            if node not in self._nodes:
                continue
            self._setups.restore(submission, node, state)
            if state == SetupState.RUNNING:
                self._start_setup(submission, node, 0).is_recorded = True

    def _node_joined(self, node: int) -> None:
        """A new node owes the setup of each submission in the backlog."""
        for submission in self._backlog.submissions.values():
            if submission.spec.needs_setup and node not in submission.setup_nodes:
                self._setups.add(submission, node)

    def _node_left(self, node: int) -> None:
        """The node's running ranks are given up by their runners, and then end like any others."""
        self._setups.forget_failure(node)
        for submission in self._setups.owed_by(node):
            self._setups.remove(submission, node)
            self._review_setup(submission)
            self._forget_if_done(submission)
        self._setups.forget_node(node)

    def _start_setup(self, submission: QueuedSubmission, node: int, now: float) -> Attempt:
        slots = (Slot(node, Demand(cpus=0)),)
        attempt = self.setup_attempts[node] = Attempt(submission.spec, submission.first_job, SETUP_ATTEMPT, slots, now)
        self._actions.append(StartAttempt(attempt))
        return attempt

    def _setup_ended(self, attempt: Attempt, submission: QueuedSubmission | None, result: Ending | Postponed) -> None:
        node = attempt.slots[0].node
        del self.setup_attempts[node]
        if submission is None or node not in submission.setup_nodes:
            return
        if isinstance(result, Postponed) or _was_interrupted(attempt, result, is_late=submission.is_set_up):
            if attempt.is_recorded:
                self._actions.append(MarkNodeSetup(attempt.job_id, node, SetupState.OWED))
            self._review_setup(submission)
        elif result.reason == EndReason.SUCCEEDED:
            self._setups.remove(submission, node)
            self._setups.forget_failure(node)
            self._review_setup(submission)
        elif not submission.is_set_up:
            self._end_waiting(submission, result)
        else:
            self._hold_back(node, submission, result)
        self._forget_if_done(submission)

    def _hold_back(self, node: int, submission: QueuedSubmission, failure: Ending) -> None:
        """A node failed a setup that it ran late. Jobs would fail there one after another, so it takes none."""
        self._setups.fail(submission, node)
        cause = (failure.text or "setup failed").rstrip(".")
        self._actions.append(AddNote(submission.first_job, f"{cause[:1].upper()}{cause[1:]}."))
        self._end_what_cannot_run()

    def _drop_setups(self, submission: QueuedSubmission, ending: Ending) -> None:
        for node in sorted(submission.setup_nodes):
            self._setups.remove(submission, node)
            if (attempt := self.setup_attempts.get(node)) and attempt.job_id == submission.first_job:
                self._stop(attempt, ending)
        self._must_review_fit |= bool(self._setups.failed)

    def _review_setup(self, submission: QueuedSubmission) -> None:
        """Lets the jobs start once their setup has run somewhere, and on every node that is well."""
        if submission.is_set_up or submission.is_over or submission.setup_nodes >= self._nodes.keys():
            return
        delays = {node: self._why_setup_is_delayed(node) for node in sorted(submission.setup_nodes)}
        if not all(delays.values()):
            return
        submission.is_set_up = True
        self._actions.append(MarkSetUp(submission.first_job))
        for node, delay in delays.items():
            note = f"Setup runs later on {self._nodes[node].name}, and no later job starts there before that: {delay}."
            self._actions.append(AddNote(submission.first_job, note))
        if submission.spec.script is None:
            self._end_waiting(submission, Ending(EndReason.SUCCEEDED, exit_code=0))
        elif submission.is_setting_up:
            submission.is_setting_up = False
            self._actions.append(MarkWaiting(submission.first_job, SETUP_ATTEMPT))
        self._backlog.review(submission)

    def _why_setup_is_delayed(self, node: int) -> str | None:
        view, setup = self._nodes.get(node), self._setups.next_on(node)
        return (view.problem or setup.obstacles.get(node)) if view and setup else None

    # Notes and reasons

    def _note_move(self, submission: QueuedSubmission, attempt: Attempt) -> None:
        nodes = {slot.node for slot in attempt.slots}
        if left := submission.retry_nodes.get(attempt.job_id, frozenset()) - nodes:
            cause = f"Attempt {attempt.number} cannot use {self._names(left)}, so it lacks"
        elif left := frozenset(submission.parent_nodes - nodes):
            also = "also " if submission.parent_nodes & nodes else ""
            cause = f"What this job waited for {also}ran on {self._names(left)}, so it lacks"
            submission.parent_nodes = set()  # A sweep says this only once.
        else:
            return
        self._actions.append(AddNote(attempt.job_id, f"{cause} the files there unless homes are shared."))

    def _names(self, nodes: Iterable[int]) -> str:
        return ", ".join(self._nodes[node].name if node in self._nodes else f"node {node}" for node in sorted(nodes))

    def _explain_attempt(self, attempt: Attempt) -> str | None:
        if not attempt.is_recorded:
            return "starting"
        if attempt.cancellation and attempt.is_yielding:
            return f"{attempt.cancellation.text}, and is stopping"
        views = (self._nodes.get(slot.node) for slot in attempt.slots)
        if not (silent := [view.name for view in views if view and view.is_silent]):
            return None
        if attempt.cancellation:
            return f"{silent[0]} does not answer, so it cannot be stopped there yet"
        if attempt.spec.needs_lease:
            return f"{silent[0]} does not answer, so it cannot be seen; it is ended if its lease runs out"
        return f"{silent[0]} does not answer, so it cannot be seen; it may still be running there"


def _capacities(nodes: Mapping[int, NodeView]) -> dict[int, Capacity | None]:
    return {node: view.capacity for node, view in nodes.items()}


def _was_interrupted(attempt: Attempt, result: Ending, *, is_late: bool) -> bool:
    """Whether a setup is to be run again: sky stopped it, or its node went down with no job waiting for it."""
    is_unfinished = result.reason != EndReason.SUCCEEDED
    return is_unfinished and (attempt.cancellation is not None or (is_late and result.reason.is_loss))
