"""The head's logs: they are copied from the other nodes, and streamed to clients as they grow."""

import errno
import glob
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.agent.messages import RankEnded, RankId, RankProgress, RankUsage, WatchRank
from sky.agent.rank_files import RankFiles
from sky.agent.rpc import Peer
from sky.common.atomic import write_private
from sky.common.backoff import pauses
from sky.common.job_reports import usage_file
from sky.common.log_reader import LogReader
from sky.model.demand import Demand
from sky.model.errors import SkyError
from sky.model.jobs import Job, UsagePolicy
from sky.model.states import JobStatus
from sky.protocol.messages import Chunk, Follow, Heartbeat, JobUpdate
from sky.protocol.wire import BLOCK, HEARTBEAT_SECONDS, Wire

# One job's output must not fill the disk that holds the queue, since that would hold up every node.
_SPARE_BYTES = 4 << 20
_fetching: dict[int, threading.Lock] = defaultdict(threading.Lock)
_unrecorded: set[tuple[int, RankId]] = set()  # These logs are owed, but the head's disk could not record that.
_owing: set[int] = set()  # These nodes hold logs that have become owed since they were last fetched.
_LONGEST_PAUSE = 0.1
_TURN = 16 * BLOCK  # This much of one rank is sent before the others get a turn.


class LogCopy:
    """Copies one rank's log from its node to the head. What the head could not copy is owed, and fetched later."""

    def __init__(self, head: NodeFolder, node: int, rank: RankId, *, is_catching_up: bool = False) -> None:
        self._head, self._node, self._rank = head, node, rank
        self._is_catching_up = is_catching_up  # The rank has ended, so nobody waits for its outcome.
        self._files = RankFiles(head, rank)
        self.is_incomplete = False  # The head's disk has refused some of the log.

    def watch(
        self,
        wire: Wire,
        on_news: Callable[[RankProgress | RankUsage | None], None],
        *,
        is_in_gang: bool = False,
        demand: Demand | None = None,
        policy: UsagePolicy | None = None,
        starts: bool = False,
    ) -> RankEnded:
        """Waits for the rank's end, copying its log from where the last copy stopped. A heartbeat is passed as None."""
        self.is_incomplete = False
        offset = self._append(b"") if self._node else None
        wire.send(WatchRank(self._rank, offset, is_in_gang, demand, policy, starts))
        while not isinstance(reply := wire.receive(2 * HEARTBEAT_SECONDS), RankEnded):
            if isinstance(reply, Chunk):
                self._append(reply.data)
                if self.is_incomplete and self._is_catching_up:
                    raise OSError(errno.ENOSPC, "The rest of the log would be sent in vain")
            elif isinstance(reply, RankUsage):
                self._store_usage(reply)
                on_news(reply)
            elif isinstance(reply, Heartbeat | RankProgress):
                on_news(reply if isinstance(reply, RankProgress) else None)
            else:
                raise SkyError(str(reply))
        if reply.sampled:
            self._store_usage(reply.sampled)
        if self.is_incomplete:
            self.owe()
        return reply

    def owe(self) -> None:
        """Records that the node may hold more of the log than the head does."""
        try:
            os.makedirs(self._head.owed_logs(self._node), exist_ok=True)
            open(f"{self._head.owed_logs(self._node)}/{self._rank}", "w").close()
            _unrecorded.discard((self._node, self._rank))
        except OSError:
            _unrecorded.add((self._node, self._rank))
        _owing.add(self._node)

    def _store_usage(self, usage: RankUsage) -> None:
        if self._node:  # The head's own keeper has written this very file.
            with suppress(OSError):
                path = usage_file(self._files.folder, self._rank.attempt, self._rank.rank)
                write_private(path, usage.series, durably=False)

    def _append(self, data: bytes) -> int | None:
        """Returns the size of the copy. After one refusal nothing more is added, since that would leave a gap."""
        if not self.is_incomplete:
            with suppress(OSError):
                os.makedirs(self._files.folder, exist_ok=True)
                disk = shutil.disk_usage(self._files.folder)
                if not data or not disk.total or disk.free >= len(data) + _SPARE_BYTES:
                    with open(self._files.log, "ab") as copy:
                        copy.write(data)
                        return copy.tell()
        self.is_incomplete = True
        return None


def is_owing(node: int) -> bool:
    """Whether the node holds logs that the head lacks, and that nobody is fetching."""
    return node in _owing and not _fetching[node].locked()


def fetch_owed(head: NodeFolder, node: int, keeper: Peer) -> None:
    """Completes the logs of ranks that have ended. What still cannot be written stays owed."""
    with _fetching[node]:
        for owner, rank in list(_unrecorded):
            if owner == node:
                LogCopy(head, node, rank).owe()
        if not any(owner == node for owner, _ in list(_unrecorded)):
            _owing.discard(node)
        for path in glob.glob(f"{glob.escape(head.owed_logs(node))}/*"):
            log = LogCopy(head, node, RankId.parse(os.path.basename(path)), is_catching_up=True)
            try:
                with keeper.conversation() as wire:
                    log.watch(wire, lambda _: None)
                if not log.is_incomplete:
                    os.unlink(path)
            except OSError:
                _owing.add(node)
            except SkyError:
                _owing.add(node)
                raise


class QueueChanges:
    """Wakes followers when the queue has changed, so that they need not wait out their pause."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self.count = 0

    def announce(self) -> None:
        with self._condition:
            self.count += 1
            self._condition.notify_all()

    def wait(self, seen: int, timeout: float) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self.count != seen, timeout)


def follow(
    node: NodeFolder,
    queue: Queue,
    changes: QueueChanges,
    explain: Callable[[Job], Job],
    request: Follow,
    wire: Wire,
) -> JobUpdate:
    """Sends a job's log and its changes of status, and returns its last update."""
    job = queue.job(request.job_id)
    reader = LogReader(node.job(job.job_id), request.offsets, request.tail)

    def send_new(limit: int | None) -> bool:
        has_sent = False
        for chunk in reader.read_new(limit):
            wire.send(chunk)
            has_sent = True
        return has_sent

    wire.send(JobUpdate(job))
    told, told_at, waits = job.status, time.monotonic(), _poll_pauses()
    while True:
        seen = changes.count
        job = queue.job(job.job_id)  # The job is read before its logs, which are whole once it has ended.
        if job.status.is_final or not request.until_end:
            send_new(limit=None)
            return JobUpdate(explain(job), last=True)
        quiet_limit = 0.5 if job.status == JobStatus.PENDING else HEARTBEAT_SECONDS
        if job.status != told or time.monotonic() - told_at > quiet_limit:
            wire.send(JobUpdate(explain(job)))
            told, told_at = job.status, time.monotonic()
        if send_new(limit=_TURN):
            waits = _poll_pauses()
        else:
            changes.wait(seen, next(waits))


def _poll_pauses() -> Iterator[float]:
    return pauses(0.005, _LONGEST_PAUSE, factor=1.5)
