"""Answers the requests that every keeper takes about its own ranks and files."""

import os
import time
from contextlib import suppress

from msgspec import structs

from sky.agent.containers.records import image_handlers
from sky.agent.disk_space import disk_problem
from sky.agent.frameworks.plan import log_tail
from sky.agent.layout import NodeFolder
from sky.agent.messages import (
    Collect,
    FindPeer,
    KeepOnly,
    MustWaitError,
    Prepare,
    Prepared,
    ProbedGpus,
    ProbeGpus,
    RankEnded,
    RankProgress,
    StartRank,
    StopRank,
    WatchRank,
)
from sky.agent.outcomes import SUCCESS, diagnose
from sky.agent.peers.keeper import PeerHandler
from sky.agent.rank_files import RankFiles, RankRecord, read_progress, read_record
from sky.agent.rpc import Handlers, heartbeats
from sky.agent.workdir.uploads import collect, missing_snapshots, receive_snapshot
from sky.agent.worker.gpu_watch import GpuWatch
from sky.agent.worker.ranks import Ranks
from sky.agent.worker.staging import Staging
from sky.agent.worker.streams import StreamHandlers
from sky.agent.worker.transfers import transfer_handlers
from sky.agent.worker.usage_monitor import UsageMonitor
from sky.model.errors import SkyError
from sky.model.jobs import SETUP_ATTEMPT
from sky.protocol.messages import CheckMounts, Chunk, FindRuntime, Heartbeat, NeedSnapshots, PutSnapshot, RuntimeFound
from sky.protocol.wire import BLOCK, HEARTBEAT_SECONDS, Wire

_LOG_POLL_SECONDS = 0.05
_PROGRESS_POLL_SECONDS = 0.5
_REPLY_SECONDS = 0.1  # A reply is sent only after its handler has returned.


class NodeHandlers:
    def __init__(self, node: NodeFolder, ranks: Ranks, staging: Staging, gpu_watch: GpuWatch) -> None:
        self._node, self._ranks, self._staging = node, ranks, staging
        self._gpu_watch = gpu_watch
        self.usage = UsageMonitor(node)
        self._watchers: set[Wire] = set()

    def table(self) -> Handlers:
        return {
            **StreamHandlers(self._node, self._staging.login).table(),
            Prepare: self._prepare,
            StartRank: lambda request, _: self._ranks.start(request.rank),
            StopRank: lambda request, _: self._ranks.stop(request.rank),
            WatchRank: self._watch,
            FindPeer: PeerHandler(self._node, self._ranks).find,
            KeepOnly: self._keep_only,
            Collect: self._collect,
            ProbeGpus: self._probe_gpus,
            PutSnapshot: lambda request, wire: receive_snapshot(self._node, request, wire),
            CheckMounts: self._check_mounts,
            FindRuntime: self._find_runtime,
            **transfer_handlers(self._node),
            **image_handlers(self._node),
        }

    def await_last_reports(self) -> None:
        """Returns once the head has been told how each rank that it watches has ended."""
        while self._watchers:
            time.sleep(_LOG_POLL_SECONDS)
        time.sleep(_REPLY_SECONDS)

    def _prepare(self, request: Prepare, wire: Wire) -> Prepared | NeedSnapshots:
        is_setup = request.rank.attempt == SETUP_ATTEMPT
        if problem := disk_problem(self._node, probe=request.follows_failure):
            return Prepared(disk_problem=problem)
        if missing := missing_snapshots(self._node, request.spec, with_mounts=is_setup):
            return NeedSnapshots(missing)
        try:
            with heartbeats(wire):
                prepared = self._ranks.prepare(request)
                if request.gpus and (failed := self._gpu_watch.obstacles(request.gpus)):
                    self._ranks.stop(request.rank)
                    return Prepared(blocked=failed)
                return prepared
        except MustWaitError as obstacle:
            return Prepared(waits_for=str(obstacle))
        except (OSError, SkyError):
            if not (problem := disk_problem(self._node, probe=True)):
                raise
            return Prepared(disk_problem=problem)

    def _probe_gpus(self, _: ProbeGpus, wire: Wire) -> ProbedGpus:
        with heartbeats(wire):
            return self._gpu_watch.check()

    def _keep_only(self, request: KeepOnly, wire: Wire) -> None:
        with heartbeats(wire):
            self._ranks.keep_only(request)

    def _collect(self, request: Collect, wire: Wire) -> None:
        with heartbeats(wire):
            collect(self._node, self._staging.store, request)

    def _check_mounts(self, request: CheckMounts, wire: Wire) -> None:
        if request.in_container or request.mounts:
            with heartbeats(wire):
                self._staging.check(request)

    def _find_runtime(self, _: FindRuntime, wire: Wire) -> RuntimeFound:
        with heartbeats(wire):
            return RuntimeFound(self._staging.container_runtime())

    def _watch(self, request: WatchRank, wire: Wire) -> RankEnded:
        self._watchers.add(wire)
        try:
            return self._report_until_end(request, wire)
        finally:
            self._watchers.discard(wire)

    def _report_until_end(self, request: WatchRank, wire: Wire) -> RankEnded:
        if request.starts:
            self._ranks.start(request.rank)
        rank, files = self._ranks.find(request.rank), RankFiles(self._node, request.rank)
        offset, last_sent = request.log_offset, None
        pause = _LOG_POLL_SECONDS if offset is not None or request.is_in_gang else _PROGRESS_POLL_SECONDS
        silence = 0.0
        monitored, last_usage = self.usage.track(rank, request), None
        while True:
            has_ended = rank.ended.wait(pause)
            if offset is not None:
                offset = _send_log(files.log, offset, wire)
            if has_ended and rank.result:
                outcome = self.usage.with_verdict(rank.id, rank.result.outcome)
                sampled = self.usage.last_report(rank.id, monitored)
                return _with_details(structs.replace(rank.result, outcome=outcome, sampled=sampled), rank.record, files)
            if monitored and (usage := monitored.report) and usage is not last_usage:
                wire.send(last_usage := usage)
            progress = read_progress(files.record)
            if request.is_in_gang and (record := read_record(files.record)) and record.is_lingering:
                progress = structs.replace(progress or RankProgress(), is_lingering=True)
            if progress and progress != last_sent:
                wire.send(last_sent := progress)
            if (silence := silence + pause) >= HEARTBEAT_SECONDS:
                wire.send(Heartbeat())
                silence = 0


def _with_details(ended: RankEnded, record: RankRecord | None, files: RankFiles) -> RankEnded:
    outcome = ended.outcome if ended.outcome == SUCCESS else diagnose(ended.outcome, log_tail(files.log))
    record = record or read_record(files.record) or RankRecord()
    ago = time.time() - record.ended_at if record.ended_at else 0
    progress = read_progress(files.record)
    return structs.replace(ended, outcome=outcome, progress=progress, usage=record.usage, seconds_ago=ago)


def _send_log(path: str, offset: int, wire: Wire) -> int:
    with suppress(FileNotFoundError):
        if os.stat(path).st_size > offset:
            with open(path, "rb") as log:
                log.seek(offset)
                while data := log.read(BLOCK):
                    wire.send(Chunk(data))
                    offset += len(data)
    return offset
