"""Runs one attempt, from its chosen slots to the end of its last rank."""

import logging
import os
import threading
import time
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec import structs

from sky.agent.head.actions import Attempt, Postponed
from sky.agent.head.logs import LogCopy
from sky.agent.head.nodes import Nodes
from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.agent.messages import (
    Outcome,
    Prepare,
    Prepared,
    RankEnded,
    RankId,
    RankPlace,
    RankProgress,
    RankUsage,
    Rendezvous,
    StopRank,
)
from sky.agent.outcomes import SUCCESS, Ending, conclude, conclude_setup
from sky.agent.rank_files import RankFiles, add_notes
from sky.agent.ray.placement import Group, Placement
from sky.agent.rpc import spawn
from sky.agent.workdir.uploads import missing_snapshots, send_snapshots
from sky.model.errors import HostUnreachableError, SkyError
from sky.model.jobs import GRACE_SECONDS, JobUsage
from sky.model.states import EndReason
from sky.protocol.messages import Done, NeedSnapshots
from sky.protocol.node_config import NodeConfig

_PLACEMENT_LIMIT = 60
_GANG_START_LIMIT = 60  # The ranks that have begun wait this long for one whose disk has just failed.
_LATE_SECONDS = 5  # An end that is heard of this much later is recorded at the time that its node gives.
_log = logging.getLogger(__name__)


class HeadContext(NamedTuple):
    node: NodeFolder
    config: NodeConfig
    queue: Queue
    nodes: Nodes
    placement: Placement


class AttemptRunner:
    """Talks to Ray and the keepers for one attempt.

    `record` writes the attempt to the queue, given its placement group, and says whether it may still start.
    """

    def __init__(self, context: HeadContext, attempt: Attempt, record: Callable[[Attempt, str | None], bool]) -> None:
        self.attempt = attempt
        self._context, self._nodes, self._record = context, context.nodes, record
        self._spec, self._slots = attempt.spec, attempt.slots
        self._is_adopted = attempt.is_recorded  # An earlier dispatcher began it.
        self._is_gang = len(attempt.slots) > 1
        self._rendezvous = Rendezvous(os.urandom(32).hex()) if attempt.spec.framework and not attempt.is_setup else None
        self._stopping = False
        self._lock = threading.Lock()
        self._ended: dict[int, RankEnded] = {}  # The ranks are in the order in which they ended.
        self._last_end = attempt.started_at
        self._lingering: set[int] = set()  # These ranks have succeeded, and only their background processes run.
        self._serving: set[int] = set()  # Other ranks run commands in these, so their loss is the job's.
        self._released: set[int] = set()
        self._metrics: dict[int, dict[str, float]] = {}
        self._alerts: dict[int, dict[str, str]] = {}
        self._group: Group | None = None
        self._group_lock = threading.Lock()
        self._is_over = False

    def run(self) -> Ending | Postponed:
        try:
            if not self._is_adopted and (postponed := self._prepare_and_record()):
                return postponed
            self._for_each_rank(self._follow)
            if not all(ended.never_began for ended in self._ended.values()):
                return self._conclude()
            for slot in self._slots:
                self._nodes.suspect(slot.node)
            return Postponed()
        except SkyError as error:
            return Ending(EndReason.SETUP_FAILED if self.attempt.is_setup else EndReason.START_FAILED, str(error))
        finally:
            self._release_group()

    def stop(self) -> None:
        already, self._stopping = self._stopping, True
        if not already:
            spawn(self._for_each_rank, self._stop_rank)

    def ranks_on(self, node: int) -> list[RankId]:
        return [self.attempt.rank_id(rank) for rank, slot in enumerate(self._slots) if slot.node == node]

    def rebuild_group(self) -> None:
        """An adopted attempt needs a new placement group, since its own ended with the earlier dispatcher."""
        placement = self._context.placement
        with self._group_lock:
            if self._is_over or self.attempt.is_setup or not self._is_adopted:
                return
            members = self._nodes.members
            if not all(slot.node in members for slot in self._slots):
                return  # One of its nodes has left, so it is about to be given up.
            group = self._group = placement.request(self._slots, self._nodes.capacities())
            with suppress(OSError):
                self._context.queue.update(self.attempt.job_id, placement_group=group.id)
        if all(members[slot.node].problem is None for slot in self._slots):
            placement.wait(group, 5)

    # Before any rank starts

    def _prepare_and_record(self) -> Postponed | None:
        """Returns None if the ranks may now start."""
        is_recorded = False
        try:
            if self.attempt.is_setup:
                self._require_inputs_of_setup()
            if postponed := self._prepare_all():
                return postponed
            if self.attempt.is_setup or self._reserve():
                self._make_logs()
                is_recorded = self._record(self.attempt, self._group.id if self._group else None)
        except OSError as error:
            _log.error("Cannot start job %s: %s", self.attempt.job_id, error)
            time.sleep(1)
        finally:
            if not is_recorded:
                self._for_each_rank(self._stop_rank)
        return None if is_recorded else Postponed()

    def _require_inputs_of_setup(self) -> None:
        """A host that joins later runs an earlier setup, whose secrets the head did not keep."""
        spec, lost = self._spec, None
        if spec.secret_names and not self._context.queue.secrets(spec.submission):
            lost = f"its secrets ({', '.join(spec.secret_names)}) are not kept once its jobs have ended"
        elif missing := missing_snapshots(self._context.node, spec, with_mounts=True):
            is_private = any(spec.snapshots(with_mounts=True)[snapshot] for snapshot in missing)
            lost = "the credentials among its mounts are not kept" if is_private else "its files are gone from the head"
        if lost:
            name = self._nodes.name(self._slots[0].node)
            raise SkyError(f"setup cannot run on {name}, since {lost}")

    def _prepare_all(self) -> Postponed | None:
        replies: dict[int, Prepared | SkyError] = {}

        def prepare(rank: int) -> None:
            try:
                replies[rank] = self._prepare(rank)
            except SkyError as error:
                replies[rank] = error

        if self._rendezvous:
            prepare(0)  # The other ranks need rank 0's port.
            if isinstance(first := replies[0], Prepared) and first.is_ready:
                self._rendezvous = Rendezvous(self._rendezvous.secret, first.rendezvous_port)
                self._for_each_rank(lambda rank: prepare(rank) if rank else None)
        else:
            self._for_each_rank(prepare)
        notes: list[str] = []
        obstacles: dict[int, str] = {}
        for rank, reply in sorted(replies.items()):
            node = self._slots[rank].node
            if isinstance(reply, HostUnreachableError):
                self._nodes.suspect(node)
            elif isinstance(reply, SkyError):
                raise SkyError(f"on {self._nodes.name(node)}: {reply}") if len(self._nodes.ids) > 1 else reply
            elif reply.disk_problem:
                self._nodes.suspect(node, reply.disk_problem)
            elif reply.blocked:
                self._nodes.refuse(node, reply.blocked)
            elif reply.waits_for:
                obstacles[node] = reply.waits_for
            else:
                notes += reply.notes
        if not all(isinstance(reply, Prepared) and reply.is_ready for reply in replies.values()):
            return Postponed(obstacles)
        self._add_notes(*notes)
        return None

    def _places(self) -> tuple[RankPlace, ...]:
        capacities = self._nodes.capacities()
        return tuple(
            RankPlace(
                self._nodes.name(slot.node), tuple(gpu for gpu in capacities[slot.node].gpus if gpu.id in slot.gpus)
            )
            for slot in self._slots
        )

    def _prepare(self, rank: int) -> Prepared:
        queue, spec, slot = self._context.queue, self._spec, self._slots[rank]
        job = queue.job(self.attempt.job_id)
        began = time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime(job.submitted_at))
        nodes = [slot.node for slot in self._slots]
        if self.attempt.is_setup:
            nodes = sorted({slot.node, *self._nodes.present_ids()})
        request = Prepare(
            rank=self.attempt.rank_id(rank),
            spec=spec,
            gpus=slot.gpus,
            node_addresses=tuple(map(self._nodes.address, nodes)),
            keepers=tuple(self._nodes.members[node].report.endpoint for node in nodes) if self._is_gang else (),
            task_id=f"sky-{began}_{self._context.config.cluster_name}_{job.job_id}",
            secrets=queue.secrets(spec.submission),
            point=job.point,
            rendezvous=self._rendezvous,
            setup_position=nodes.index(slot.node) if self.attempt.is_setup else None,
            demand=slot.demand,
            shell=queue.shell(spec.submission),
            places=() if self._context.config.shares_gpus or self.attempt.is_setup else self._places(),
        )
        with self._nodes.keeper(slot.node).conversation() as wire:
            wire.send(request)
            reply = wire.expect(Prepared, NeedSnapshots)
            if isinstance(reply, Prepared):
                return reply
            try:
                send_snapshots(self._context.node, spec, reply.snapshots, wire)
            except SkyError:
                # Asked again, the node says whether its disk was the cause.
                with self._nodes.keeper(slot.node).conversation() as second:
                    second.send(structs.replace(request, follows_failure=True))
                    reply = second.expect(Prepared, NeedSnapshots)
                if isinstance(reply, Prepared):
                    return reply
                raise
            return wire.call(request, Prepared)

    def _reserve(self) -> bool:
        placement, deadline = self._context.placement, time.monotonic() + _PLACEMENT_LIMIT
        group = self._group = placement.request(self._slots, self._nodes.capacities())
        while not placement.wait(group, 1):
            if self._stopping or not self._all_nodes_are_up() or time.monotonic() > deadline:
                return False
        return True

    def _make_logs(self) -> None:
        """Makes every rank's log, so that readers can tell from the first line on that there are several."""
        ranks = self._nodes.present_ids() if self.attempt.is_setup else range(len(self._slots))
        if len(ranks) > 1:
            with suppress(OSError):
                os.makedirs(self._context.node.job(self.attempt.job_id), exist_ok=True)
                for rank in ranks:
                    rank_id = RankId(self.attempt.job_id, self.attempt.number, rank)
                    open(RankFiles(self._context.node, rank_id).log, "ab").close()

    # While the ranks run

    def _follow(self, rank: int) -> None:
        """Starts one rank and waits for its end, however often its node goes silent meanwhile."""
        node = self._slots[rank].node
        log = LogCopy(self._context.node, node, self.attempt.rank_id(rank))
        is_started, lost_at, has_warned = False, None, False
        while True:
            lost_at = (lost_at or time.monotonic()) if self._nodes.is_lost(node) else None
            if self._gives_up(node, lost_at):
                ended = self._give_up(rank, log)
                break
            try:
                is_started = is_started or self._start_in_bundle(rank)
                ended = self._watch(rank, log, starts=not is_started)
                if not (ended.never_began and self._prepare_again(rank)):
                    break
                is_started = False
            except (SkyError, OSError) as error:
                if not has_warned:  # A node may be silent for a day.
                    _log.warning("Cannot follow rank %s: %s", self.attempt.rank_id(rank), error)
                has_warned = True
                time.sleep(0.5)
        if ended.never_began and self._stopping:  # Whatever stopped the attempt is the cause of its end.
            ended = structs.replace(ended, outcome=Outcome("stopped"))
        if log.is_incomplete:
            name = self._nodes.name(node)
            self._add_notes(f"The head has no space for all of the log. It stays on {name}, and is fetched later.")
        self._note_progress(rank, ended.progress)
        if ended.sampled:
            self._note_usage(rank, structs.replace(ended.sampled, alerts={}))
        self._add_notes(*ended.notes)
        with self._lock:
            self._ended[rank] = ended
            self._last_end = max(self._last_end, time.time() - ended.seconds_ago)
        if ended.outcome != SUCCESS and self._is_gang:
            self.stop()
        self._release_lingering()

    def _gives_up(self, node: int, lost_at: float | None) -> bool:
        """Whether to stop waiting for a node. `lost_at` is when its lease ran out, if it has."""
        if self._spec.needs_lease and not self.attempt.is_setup:
            # The node has ended the rank by now, if the grace period is the usual one.
            return lost_at is not None and time.monotonic() - lost_at >= self._spec.grace_seconds - GRACE_SECONDS
        return (self._stopping and lost_at is not None) or self._nodes.is_given_up(node)

    def _give_up(self, rank: int, log: LogCopy) -> RankEnded:
        node = self._slots[rank].node
        name, loss = self._nodes.name(node), self._nodes.loss_of(node)
        log.owe()
        self._nodes.suspect(node)  # If it is back already, it must still be told to end the rank.
        if not (loss or self._spec.needs_lease):
            self._add_notes(f"{name} does not answer. Whatever is left of this job there is ended when it returns.")
        is_done = rank in self._lingering - self._serving
        return RankEnded(SUCCESS if is_done else Outcome("lost", detail=loss or f"{name} stopped answering"))

    def _start_in_bundle(self, rank: int) -> bool:
        """Returns False if the rank's keeper must be asked to start it.

        Setup holds no group, an adopted rank must not wait for Ray, and a sweep's bundle needs only one task. A rank
        whose Ray failed after its group was placed starts that way too, since its gang may be running already.
        """
        group = None if self._is_adopted else self._group
        if self._stopping or group is None or group.opened_for == self._spec.submission:
            return False
        is_up = partial(self._nodes.is_up, self._slots[rank].node)
        if is_started := self._context.placement.start(group, self.attempt.rank_id(rank), is_up):
            group.opened_for = None if self._is_gang else self._spec.submission
        return is_started

    def _prepare_again(self, rank: int) -> bool:
        """Prepares a gang's rank that never began, as its keeper restarted or its disk filled. True means ready."""
        # A framework's ranks agreed on a port when they were prepared, so one of them cannot do that alone.
        if self._stopping or self._rendezvous or not self._is_gang:
            return False
        deadline = time.monotonic() + _GANG_START_LIMIT
        try:
            while not (is_ready := self._prepare(rank).is_ready):
                if self._stopping or time.monotonic() > deadline:
                    break
                time.sleep(0.5)
            return is_ready
        except HostUnreachableError:
            raise
        except SkyError as error:
            self._add_notes(f"Rank {rank} could not be prepared again: {error}")
            return False

    def _watch(self, rank: int, log: LogCopy, *, starts: bool) -> RankEnded:
        def on_news(progress: RankProgress | RankUsage | None) -> None:
            if isinstance(progress, RankUsage):
                self._note_usage(rank, progress)
            elif progress:
                self._note_progress(rank, progress)
                with suppress(OSError):
                    self._context.queue.set_metrics(self.attempt.job_id, self._job_metrics())
            elif self._stopping:
                self._stop_rank(rank)
            self._release_lingering()

        with self._nodes.keeper(self._slots[rank].node).conversation() as wire:
            if self._stopping:
                wire.call(StopRank(self.attempt.rank_id(rank)), Done)
            demand = None if self.attempt.is_setup or self._spec.is_controller else self._slots[rank].demand
            policy = self._spec.usage_policy
            return log.watch(wire, on_news, is_in_gang=self._is_gang, demand=demand, policy=policy, starts=starts)

    def _note_usage(self, rank: int, usage: RankUsage) -> None:
        place = f"on {self._nodes.name(self._slots[rank].node)}, " if self._is_gang else ""
        self._add_notes(*(f"Job {self.attempt.job_id}: {place}{note}" for note in usage.notes))
        alerts = {kind: place + text for kind, text in usage.alerts.items()}
        with self._lock, suppress(OSError):
            # An earlier dispatcher may have left alerts that no longer hold.
            if alerts != self._alerts.get(rank, None if self._is_adopted else {}):
                self._alerts[rank] = alerts
                # Of each kind, the lowest rank's alert is shown.
                merged = ChainMap(*(self._alerts[rank] for rank in sorted(self._alerts)))
                self._context.queue.set_alerts(self.attempt.job_id, dict(merged))

    def _note_progress(self, rank: int, progress: RankProgress | None) -> None:
        if progress:
            self._add_notes(*progress.notes)
            with self._lock:
                if progress.metrics is not None and not self.attempt.is_setup:
                    self._metrics[rank] = progress.metrics
                if progress.is_lingering:
                    self._lingering.add(rank)
                if progress.is_serving:
                    self._serving.add(rank)

    def _job_metrics(self) -> dict[str, float] | None:
        metrics: dict[str, float] = {}
        with self._lock:
            for rank in sorted(self._metrics):
                metrics |= {name: value for name, value in self._metrics[rank].items() if name not in metrics}
            return metrics if self._metrics else None

    def _release_lingering(self) -> None:
        """Once every rank's command has exited, the background processes end too."""
        with self._lock:
            if len(self._lingering | self._ended.keys()) < len(self._slots):
                return
            ranks = self._lingering - self._ended.keys() - self._released
            self._released |= ranks
        for rank in ranks:
            if not self._stop_rank(rank):
                with self._lock:
                    self._released.discard(rank)

    def _stop_rank(self, rank: int) -> bool:
        node = self._slots[rank].node
        try:
            self._nodes.keeper(node).call(StopRank(self.attempt.rank_id(rank)), Done)
        except (SkyError, KeyError):
            self._nodes.suspect(node)
            return False
        return True

    # After the ranks have ended

    def _conclude(self) -> Ending:
        if self.attempt.is_setup:
            host = self._nodes.name(self._slots[0].node) if len(self._nodes.ids) > 1 else None
            return conclude_setup(self._ended[0].outcome, host)
        ending = conclude(self._spec, [(rank, ended.outcome) for rank, ended in self._ended.items()])
        usages = [ended.usage for ended in self._ended.values() if ended.usage]
        cpu_seconds = round(sum(usage.cpu_seconds for usage in usages), 3)
        usage = JobUsage(cpu_seconds, max(usage.peak_memory_mib for usage in usages)) if usages else None
        ended_at = self._last_end if time.time() - self._last_end > _LATE_SECONDS else None
        return structs.replace(ending, usage=usage, metrics=self._job_metrics(), ended_at=ended_at)

    def _release_group(self) -> None:
        with self._group_lock:
            self._is_over = True
            if self._group:
                self._context.placement.release(self._group, reusable=self._all_nodes_are_up())

    def _all_nodes_are_up(self) -> bool:
        return all(self._nodes.is_up(slot.node) for slot in self._slots)

    def _add_notes(self, *notes: str) -> None:
        add_notes(self._context.node, self.attempt.job_id, notes)

    def _for_each_rank(self, work: Callable[[int], object]) -> None:
        """Waits for all, then raises the first error: a rank whose thread died must not pass for a success."""
        errors: list[Exception] = []

        def guarded(rank: int) -> None:
            try:
                work(rank)
            except Exception as error:
                errors.append(error)

        others = [spawn(guarded, rank) for rank in range(1, len(self._slots))]
        guarded(0)
        for thread in others:
            thread.join()
        if errors:
            raise errors[0]
