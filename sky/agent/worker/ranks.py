"""Prepares, starts and stops this host's ranks. Every request may be repeated, and a new keeper adopts what runs."""

import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from sky.agent import processes, rank_files
from sky.agent.disk_space import disk_problem
from sky.agent.frameworks.plan import reserve_port
from sky.agent.layout import NodeFolder
from sky.agent.messages import KeepOnly, Outcome, Prepare, Prepared, RankEnded, RankId
from sky.agent.outcomes import SUCCESS
from sky.agent.rank_files import RankFiles, RankLiveness, RankRecord, read_progress, read_record, write_record
from sky.agent.rpc import spawn
from sky.agent.thread_pool import ThreadPool
from sky.agent.workdir.disk import boot_id
from sky.agent.worker.bucket_mounts import BucketStaging, Mounter
from sky.agent.worker.claims import Claim, Claims
from sky.agent.worker.drivers import with_cause
from sky.agent.worker.gpu_users import RunningRank
from sky.agent.worker.guardian import GuardianLink
from sky.agent.worker.staging import Staged, Staging
from sky.agent.worker.supervisor import PREEMPTION_SIGNAL, Launch
from sky.model.errors import SkyError
from sky.model.gpus import Gpu
from sky.model.jobs import SETUP_ATTEMPT
from sky.protocol.node_config import NodeConfig

_RECENT_LIMIT = 1000
_DISK_CHECK_SECONDS = 1.0
_SHORT_SECONDS = 0.1
_NEVER_BEGAN = Outcome("lost", detail="its host, or sky there, restarted before it began")
_log = logging.getLogger(__name__)


class Rank:
    """One node's part of one attempt, from the time it is prepared until it has ended."""

    def __init__(self, rank_id: RankId, gpus: Sequence[Gpu] = ()) -> None:
        self.id = rank_id
        self.gpus = gpus
        self.lock = threading.Lock()  # This is held while the rank is staged, started or dropped.
        self.staged: Staged | None = None
        self.started = False
        self.prepared_at = time.monotonic()
        self.liveness: RankLiveness | None = None  # This is set from the rank's start to its end.
        self.liveness_lock = threading.Lock()  # This keeps the file from being closed while it is read.
        self.ended = threading.Event()
        self.result: RankEnded | None = None
        self.record: RankRecord | None = None  # This is set if the rank ran to its end under this keeper.

    @property
    def was_short_point(self) -> bool:
        """Whether the rank was a sweep's point, and ended too soon for a shell to have opened its liveness file."""
        is_point = self.staged is not None and self.staged.launch.is_sweep_point and self.record is not None
        return is_point and time.monotonic() - self.prepared_at < _SHORT_SECONDS

    def supervisor_pid(self) -> int | None:
        with self.liveness_lock:
            return self.liveness.supervisor_pid() if self.liveness else None

    def signal(self, number: int) -> None:
        if pid := self.supervisor_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close_liveness(self) -> None:
        with self.liveness_lock:
            if self.liveness:
                self.liveness.close()
                self.liveness = None


class Ranks:
    def __init__(self, node: NodeFolder, config: NodeConfig, guardian: GuardianLink, staging: Staging) -> None:
        self._node, self._config, self._guardian, self._staging = node, config, guardian, staging
        self.claims = Claims(config, self._running)
        self._threads = ThreadPool()
        self._lock = threading.Lock()
        self._ranks: dict[RankId, Rank] = {}
        self._recent: dict[RankId, Rank] = {}  # A short rank may end before anyone watches it.
        self._uncleaned: set[RankId] = set()  # These ended while the disk could not be written.
        self._cleanup_lock = threading.Lock()
        # A loss of power can take a record with it, so a missing one proves nothing after a reboot.
        self._boot_file = f"{node.run}/boot-{boot_id()}"
        self._same_boot = os.path.exists(self._boot_file)
        mounter = Mounter(node, config, staging.login.get, self.start_supervisor)
        self._buckets = BucketStaging(node, mounter, staging.store, staging.mounts.resolve)
        self._adopt()
        spawn(mounter.restore_at_start)

    def prepare(self, request: Prepare) -> Prepared:
        gpus = [gpu for gpu in self._config.capacity.gpus if gpu.id in request.gpus]
        rank = Rank(request.rank, gpus)
        self.stop(request.rank)  # An earlier try may have prepared it with other GPUs.
        self._finish_cleanups()
        if request.rendezvous and request.rank.rank == 0:
            request = structs.replace(request, rendezvous=structs.replace(request.rendezvous, port=reserve_port()))
        if blocked := self.claims.take(gpus, Claim(rank.id, request.demand, request.spec.shares_busy_gpus)):
            return Prepared(blocked=blocked)
        with rank.lock:
            with self._lock:
                self._ranks[rank.id] = rank
            try:
                rank.staged = self._staging.stage(request, gpus, self._buckets)
            except BaseException:
                self._finish(rank, Outcome("stopped"))
                raise
        return Prepared(rank.staged.notes, rendezvous_port=request.rendezvous.port if request.rendezvous else 0)

    def start(self, rank_id: RankId) -> None:
        if (rank := self._ranks.get(rank_id)) is None:
            return  # Whoever watches it learns what became of it.
        with rank.lock:
            if rank.started or rank.staged is None or rank.ended.is_set():
                return
            rank.started = True
            try:
                self._start(rank, rank.staged.launch)
            except OSError as error:
                self._finish(rank, Outcome("not started", 126, f"could not be started: {error}"))

    def _start(self, rank: Rank, launch: Launch) -> None:
        # While the liveness file names no pid, the record that is written next counts for nothing.
        locked = rank_files.create(self._node, rank.id, (gpu.id for gpu in rank.gpus), launch.grace_seconds)
        try:
            rank.liveness = liveness = RankLiveness(f"/proc/self/fd/{locked}")
            if not _record_start(launch.record):
                problem = disk_problem(self._node, probe=True) or "its record could not be written"
                self._finish(rank, Outcome("lost", detail=problem), never_began=True)
                return
            # If the guardian has died, only the pid tells whether it had forked.
            with suppress(ConnectionError):
                self._guardian.start_supervisor(launch, locked, self.claims.descriptors(rank.id, rank.gpus))
        finally:
            os.close(locked)
        self._threads.start(self._await_end, rank, liveness)

    def stop(self, rank_id: RankId) -> None:
        if (rank := self._ranks.get(rank_id)) is None:
            return
        with rank.lock:
            if rank.ended.is_set():
                return
            if not rank.started:
                self._finish(rank, Outcome("stopped"))
                return
            self._signal(rank, signal.SIGTERM)

    def give_preemption_notice(self) -> None:
        for rank in list(self._ranks.values()):
            self._signal(rank, PREEMPTION_SIGNAL)

    def _signal(self, rank: Rank, number: int) -> None:
        # Otherwise the supervisor could take a sweep's next point between being found and being signalled.
        with self._guardian.between_launches():
            rank.signal(number)

    def record_boot(self) -> None:
        _touch(self._boot_file)

    def _running(self) -> list[RunningRank]:
        return [
            RunningRank(rank.id, {gpu.id for gpu in rank.gpus}, rank.supervisor_pid())
            for rank in list(self._ranks.values())
        ]

    def keep_only(self, request: KeepOnly) -> None:
        stale = [rank for rank in list(self._ranks.values()) if rank.id not in request.ranks]
        for rank in stale:
            self.stop(rank.id)
        for rank in stale:
            rank.ended.wait()

    def find(self, rank_id: RankId) -> Rank:
        """Returns the running rank, or else an ended one that is rebuilt from its record."""
        with self._lock:
            rank = self._ranks.get(rank_id) or self._recent.get(rank_id)
        if rank is None:
            rank = Rank(rank_id)
            never_began = os.path.exists(self._never_began_file(rank_id)) and not self._has_record(rank_id)
            rank.result = RankEnded(self._recorded_outcome(rank_id), never_began=never_began)
            rank.ended.set()
        return rank

    def _recorded_outcome(self, rank_id: RankId) -> Outcome:
        record = read_record(RankFiles(self._node, rank_id).record)
        if record is None:
            return _NEVER_BEGAN
        if self._had_finished(rank_id, record):
            return SUCCESS
        return record.outcome or Outcome("lost", detail="its host restarted")

    def _had_finished(self, rank_id: RankId, record: RankRecord) -> bool:
        """Whether the rank was only waiting for the rest of its gang."""
        if not record.is_lingering:
            return False
        progress = read_progress(RankFiles(self._node, rank_id).record)
        return not (progress and progress.is_serving)

    def _has_record(self, rank_id: RankId) -> bool:
        return os.path.exists(RankFiles(self._node, rank_id).record)

    def _never_began_file(self, rank_id: RankId) -> str:
        """This file tells the next keeper, should this one die before the dispatcher asks."""
        return f"{self._boot_file}-never-began-{rank_id}"

    def start_supervisor(self, launch: Launch, liveness: int) -> None:
        """Starts a command that is no rank, such as a bucket's mount."""
        self._guardian.start_supervisor(launch, liveness, [])

    def _await_end(self, rank: Rank, liveness: RankLiveness) -> None:
        """Waits for the rank's supervisor to exit, and works out how the rank ended."""
        liveness.await_end()
        is_of_this_boot = self._same_boot or rank.staged is not None
        path = RankFiles(self._node, rank.id).record
        stored = _stored_record(path)
        record = liveness.record() or stored
        if (is_of_this_boot and not liveness.was_forked()) or self._failed_on_disk(record):
            with suppress(OSError):
                os.unlink(path)
            with rank.lock:
                self._finish(rank, _NEVER_BEGAN, never_began=True)
            return
        if record.outcome is None:
            with suppress(OSError):
                self._guardian.end_strays()
            label = processes.owner_label(self._config, rank.id)
            processes.end_all(lambda: processes.labelled(label), grace=0)
            is_done = self._had_finished(rank.id, stored)
            outcome = SUCCESS if is_done else Outcome("lost", detail="its supervisor was killed")
        else:
            outcome = with_cause(record.outcome, self._node, rank.id)
        record, is_recorded = structs.replace(record, outcome=outcome), True
        rank.record = record
        if record != stored:
            try:
                write_record(path, record)
            except OSError:
                is_recorded = False
        with rank.lock:
            self._finish(rank, outcome, is_recorded=is_recorded)

    def _failed_on_disk(self, record: RankRecord) -> bool:
        """Whether the rank's command never ran because the disk went bad just as its supervisor started."""
        has_not_started = record.outcome is not None and record.outcome.cause == "not started"
        return has_not_started and disk_problem(self._node, probe=True) is not None

    def _finish(self, rank: Rank, outcome: Outcome, *, never_began: bool = False, is_recorded: bool = True) -> None:
        notes: tuple[str, ...] = ()
        if never_began:
            _touch(self._never_began_file(rank.id))
        rank.close_liveness()
        if is_recorded:  # Otherwise the liveness file is all that tells the next keeper how the rank ended.
            rank_files.remove(self._node, rank.id, keeps_as_spare=rank.was_short_point)
        try:
            notes = self._staging.clear(rank.id)
            if rank.id.attempt == SETUP_ATTEMPT and rank.staged and rank.started and not never_began:
                if self._config.index:  # The head keeps its copy until no node needs it.
                    shutil.rmtree(self._node.private_store(rank.staged.submission), ignore_errors=True)
                if rank.staged.setup_fingerprint and outcome == Outcome("exited", 0):
                    self._staging.remember_setup(rank.staged.setup_fingerprint)
        except Exception as error:
            if disk_problem(self._node, probe=True):
                self._clean_up_when_disk_recovers(rank.id)
            else:
                _log.exception("Cannot clean up after rank %s", rank.id)
                notes += (f"The job's folder could not be cleaned up, and stays as it is: {error}",)
        self.claims.release(rank.id, rank.gpus)
        rank.result, rank.staged = RankEnded(outcome, notes, never_began), None
        with self._lock:
            self._ranks.pop(rank.id, None)
            self._recent[rank.id] = rank
            if len(self._recent) > _RECENT_LIMIT:
                del self._recent[next(iter(self._recent))]
        rank.ended.set()

    def _clean_up_when_disk_recovers(self, rank_id: RankId) -> None:
        """Until the disk recovers, the rank still holds its work folder, and its results may not have been gathered."""

        def wait_and_clean_up() -> None:
            while disk_problem(self._node):
                time.sleep(_DISK_CHECK_SECONDS)
            self._finish_cleanups()

        with self._cleanup_lock:
            if not self._uncleaned:
                spawn(wait_and_clean_up)
            self._uncleaned.add(rank_id)

    def _finish_cleanups(self) -> None:
        with self._cleanup_lock:
            while self._uncleaned:
                rank_id = self._uncleaned.pop()
                try:
                    self._staging.clear(rank_id)
                except (OSError, SkyError):
                    _log.exception("Cannot clean up after rank %s", rank_id)

    def _adopt(self) -> None:
        """Takes over the ranks that an earlier keeper started, and finishes those that it only staged."""
        for rank_id, liveness in rank_files.find_all(self._node).items():
            held = liveness.gpu_ids()
            gpus = [gpu for gpu in self._config.capacity.gpus if gpu.id in held]
            rank = Rank(rank_id, gpus)
            rank.liveness = liveness
            self.claims.adopt(rank_id, gpus)
            rank.started = True
            self._ranks[rank.id] = rank
        for rank_id in self._staging.staged_ranks():
            if rank_id not in self._ranks:
                never_began = self._same_boot and not self._has_record(rank_id)
                self._finish(Rank(rank_id), self._recorded_outcome(rank_id), never_began=never_began)
        self.record_boot()
        for rank in list(self._ranks.values()):
            self._threads.start(self._await_end, rank, rank.liveness)


def _touch(path: str) -> None:
    with suppress(OSError):
        open(path, "w").close()


def _record_start(path: str) -> bool:
    try:
        write_record(path, RankRecord())
    except OSError:
        with suppress(OSError):
            os.unlink(path)
        return False
    return True


def _stored_record(path: str) -> RankRecord:
    with suppress(OSError):  # The disk may fail reads too.
        return read_record(path) or RankRecord()
    return RankRecord()
