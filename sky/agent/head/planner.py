"""Puts the backlog to the scheduler, in the order of fair share, and keeps what the last pass found."""

from collections.abc import Mapping
from math import inf

from sky.agent.head.actions import Attempt, NodeView
from sky.agent.head.backlog import Backlog, Batch, ExcludedNodes, JobKind, Line, QueuedSubmission
from sky.agent.head.fair_share import Account, ActiveRun, FairShare, FirstJob, RecentUse, Turns, size_asked, size_of
from sky.agent.head.neighbours import Neighbours
from sky.agent.scheduler.ledger import OWN_CLUSTER, Running, Schedule, SchedulerNode, Waiting
from sky.agent.scheduler.plan import plan
from sky.agent.sharing import JobKey, Turn
from sky.model.demand import Slot
from sky.model.jobs import JobSpec

# Neighbours must compare the same numbers, so turns stay as they were published for this long, unless the line moves.
_TURNS_SECONDS = 5.0
_REVIEW_SECONDS = 2.5  # While people compete, time alone can change the order, so a pass is made this often.
# A job that got its GPUs and still could not start would displace another at every try, so it pauses for this long.
_OBSTRUCTED_SECONDS = 300.0
_PEOPLE_NAMED = 3
_NOTHING = Schedule({}, {})


class Planner:
    """A part of the dispatcher core, with which it shares the backlog and the attempts."""

    def __init__(self, backlog: Backlog, attempts: Mapping[int, Attempt], own_tag: int) -> None:
        self.backlog, self.attempts = backlog, attempts
        self.nodes: Mapping[int, NodeView] = {}
        self.fair_share, self.neighbours = FairShare(), Neighbours(own_tag)
        self._gpu_count = self.largest_gpu_mib = 0
        self.schedule = _NOTHING
        self.considered: list[tuple[Batch, list[Waiting]]] = []
        self.review_at = inf
        self._last_reasons: dict[Line | QueuedSubmission, str] = {}
        self._turns, self._turns_at = Turns(), -inf
        self._people_ahead: dict[tuple[Account, Turn], str | None] = {}
        self._first_jobs: dict[Account, FirstJob] = {}

    def nodes_changed(self, nodes: Mapping[int, NodeView]) -> None:
        self.nodes = nodes
        self.neighbours.update(nodes)
        gpus = [gpu for view in nodes.values() if view.capacity for gpu in view.capacity.gpus]
        self._gpu_count, self.largest_gpu_mib = len(gpus), max((gpu.memory_mib or 0 for gpu in gpus), default=0)

    def add_use(self, account: Account, use: RecentUse) -> None:
        self.fair_share.add_use(account, use)
        self._turns_at = -inf

    def forget(self) -> None:
        """Nothing may start at present, so nothing is asked of the neighbours either."""
        self.schedule, self.considered, self.review_at = _NOTHING, [], inf
        self.neighbours.note_left_idle(frozenset(), 0)

    def choose(self, excluded: ExcludedNodes, now: float) -> Schedule:
        self._people_ahead.clear()
        size, wants = self._first_batch_size(), self.neighbours.wants(now)
        batches = self.backlog.batches(size)
        if not batches and not any(want.want.displaces for want in wants):
            self.forget()
            self._first_jobs = {}
            return _NOTHING
        accounts = {Account(batch.kind.user, batch.kind.is_preemptible) for batch in batches}
        is_contested = len(accounts) > 1 or self.neighbours.have_wants
        turns = self.turns(now) if is_contested else Turns()
        nodes = [
            SchedulerNode(node, view.capacity, view.is_up, view.blocked, view.sharing, view.name)
            for node, view in self.nodes.items()
            if view.capacity
        ]
        running = list(map(_as_running, self.attempts.values()))
        yielding = {JobKey(OWN_CLUSTER, job_id) for job_id, attempt in self.attempts.items() if attempt.cancellation}
        yielding.update(key for key in self.schedule.displaced if key.cluster != OWN_CLUSTER)
        while True:
            self.considered = [(batch, _as_waiting(batch, turns, excluded, now)) for batch in batches]
            waiting = [job for _, jobs in self.considered for job in jobs]
            self.schedule = plan(nodes, running, waiting, now, wants, yielding)
            # If the last job of a batch has a place, more of its jobs might, ahead of later ones.
            if not any(batch.has_more and self.has_place(batch.jobs[-1].job_id) for batch in batches):
                break
            size *= 4
            batches = self.backlog.batches(size)
        self._last_reasons = {batch.source: self.schedule.reasons.get(batch.jobs[-1].job_id, "") for batch in batches}
        self.neighbours.note_left_idle(self.schedule.left_idle_for, now)
        self.review_at = now + _REVIEW_SECONDS if is_contested else inf
        if is_contested:
            for job_id, slots in self.schedule.starts.items():
                self.fair_share.note_run(_as_run(self.backlog.by_job[job_id].spec, slots, now))
        return self.schedule

    def _first_batch_size(self) -> int:
        """Every try reads every node, so the first is given enough jobs for the GPUs that may be idle."""
        idle = max(0, self._gpu_count - len(self.attempts))
        return max(2, 1 + idle // max(1, len(self.backlog.lines)))

    def has_place(self, job_id: int) -> bool:
        """Whether the last pass started the job, or found it a place that preemptible jobs are yielding."""
        reserved = self.schedule.reserved.get(job_id)
        return job_id in self.schedule.starts or bool(reserved and reserved.displaces)

    def turns(self, now: float) -> Turns:
        first_jobs = self._find_first_jobs()
        if first_jobs != self._first_jobs or not 0 <= now - self._turns_at < _TURNS_SECONDS:
            runs = self.runs()
            use = self.fair_share.use(runs, now)
            self.neighbours.add_use_elsewhere(use, now)
            self._turns = self.fair_share.turns(first_jobs, runs + self.neighbours.runs, use, self._gpu_count, now)
            self._first_jobs, self._turns_at = first_jobs, now
        return self._turns

    def runs(self) -> list[ActiveRun]:
        return [_as_run(attempt.spec, attempt.slots, attempt.started_at) for attempt in self.attempts.values()]

    def reason(self, submission: QueuedSubmission, job_id: int) -> str:
        """Returns what the scheduler said of a job, or of the last one like it."""
        if job_id in self.schedule.reasons:
            return self.schedule.reasons[job_id]
        return self._last_reasons.get(submission if submission.obstacles else submission.line or submission, "")

    def who_goes_first(self, submission: QueuedSubmission, job_id: int) -> str | None:
        if self.review_at == inf or self.has_place(job_id):
            return None
        account = Account(submission.spec.user, submission.spec.is_preemptible)
        turn = self._turns.of(account, job_id)
        if (account, turn) not in self._people_ahead:  # A listing asks once for each point of a sweep.
            self._people_ahead[account, turn] = self._name_people_ahead(account, turn)
        return self._people_ahead[account, turn]

    def _name_people_ahead(self, account: Account, turn: Turn) -> str | None:
        others = [
            ((other.is_preemptible, self._turns.of(other, job.job_id)), other.user)
            for other, job in self._first_jobs.items()
            if other.user != account.user
        ]
        others += [
            ((want.is_preemptible, want.turn), neighbour.person(want.user))
            for neighbour in self.neighbours.newest
            for want in neighbour.record.wants
        ]
        names = list(dict.fromkeys(name for place, name in sorted(others) if place < (account.is_preemptible, turn)))
        if not names:
            return None
        more = f" and {len(names) - _PEOPLE_NAMED} more" if len(names) > _PEOPLE_NAMED else ""
        return f"by fair share it comes after {', '.join(names[:_PEOPLE_NAMED])}{more}"

    def _find_first_jobs(self) -> dict[Account, FirstJob]:
        firsts: dict[Account, tuple[tuple[int, int], Line]] = {}
        for kind, line in self.backlog.lines.items():
            if (job_id := line.first_job()) is not None:
                account, place = Account(kind.user, kind.is_preemptible), (-kind.priority, job_id)
                if account not in firsts or place < firsts[account][0]:
                    firsts[account] = place, line
        return {account: self._first_job(job_id, line.kind) for account, ((_, job_id), line) in firsts.items()}

    def _first_job(self, job_id: int, kind: JobKind) -> FirstJob:
        preferred = kind.demands[0]
        return FirstJob(job_id, size_asked(preferred, kind.num_nodes, self.largest_gpu_mib), bool(preferred.gpus))


def _as_run(spec: JobSpec, slots: tuple[Slot, ...], started_at: float) -> ActiveRun:
    return ActiveRun(Account(spec.user, spec.is_preemptible), size_of(slots), bool(slots[0].gpus), started_at)


def _as_running(attempt: Attempt) -> Running:
    return Running(attempt.job_id, attempt.slots, attempt.ends_by, attempt.spec.is_preemptible, attempt.started_at)


def _as_waiting(batch: Batch, turns: Turns, excluded: ExcludedNodes, now: float) -> list[Waiting]:
    kind = batch.kind
    account = Account(kind.user, kind.is_preemptible)
    return [
        Waiting(
            job_id=job_id,
            alternatives=kind.demands,
            num_nodes=kind.num_nodes,
            priority=kind.priority,
            time_limit=kind.longest_run,
            excluded_nodes=excluded(submission, job_id),
            turn=turns.of(account, job_id),
            is_preemptible=kind.is_preemptible,
            shares_busy_gpus=kind.shares_busy_gpus,
            may_displace=now - submission.obstructed_at >= _OBSTRUCTED_SECONDS,
        )
        for job_id, submission in batch.jobs
    ]
