"""`python -m sky.agent.dispatch NODE_FOLDER`: the dispatcher's process, which the head's keeper starts and restarts."""

import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import json

from sky.agent.head import logs
from sky.agent.head.attempt import HeadContext
from sky.agent.head.dispatcher import Dispatcher
from sky.agent.head.nodes import Nodes
from sky.agent.head.queue import Queue
from sky.agent.head.roster import read_setup_rounds
from sky.agent.head.share_publisher import SharePublisher
from sky.agent.layout import NodeFolder
from sky.agent.memory import collect_garbage_less_often, limit_free_memory
from sky.agent.messages import Announce, KeepOnly, Member, Members, ReadShares, SyncMembers, WatchMembers
from sky.agent.ray.placement import Placement
from sky.agent.ray.service import ray_address
from sky.agent.rpc import Handler, Handlers, Keepers, heartbeats, listen_unix, serve, spawn
from sky.common.atomic import write_private
from sky.model.errors import SkyError
from sky.protocol.messages import Cancel, Describe, Description, Done, Drain, ListJobs, Reply, Request, Resume, Submit
from sky.protocol.node_config import Endpoint
from sky.protocol.wire import Wire

_ANNOUNCE_SECONDS, _BURST_SECONDS = 0.03, 0.2
_COLLECT_SECONDS = 600
_FETCH_SECONDS = 2  # Logs that the head had no space for are tried again this often.
_log = logging.getLogger(__name__)


class DispatcherProcess:
    def __init__(self, node: NodeFolder) -> None:
        # The socket is bound before the queue is read, so a cancel reaches either this process or the file it reads.
        self._listener = listen_unix(node.dispatcher_socket)
        self._config = node.read_config()
        keepers = Keepers(node)
        self._keeper = keepers.own
        self._nodes = Nodes(keepers, self._config.node_ids)
        self._placement = Placement()
        self._view = self._keeper.call(WatchMembers(-1), Members)
        self._view_lock = threading.Lock()
        self._nodes.update(self._view.members, self._view.roster)
        self._rounds_lock = threading.Lock()
        self._admitting: set[int] = set()
        self._tend_now = threading.Event()
        self._node = node
        self._announce_at = -math.inf
        self._collect_at: dict[int, float] = {}
        self._fetch_at: dict[int, float] = {}
        queue = Queue(node)
        queue.reserve_disk_space()
        self._dispatcher = Dispatcher(HeadContext(node, self._config, queue, self._nodes, self._placement))

    def run(self) -> None:
        spawn(serve, self._listener, self._handlers())
        spawn(_forever, self._follow_members)
        spawn(_forever, self._announce_changes)
        if self._config.shares_gpus:
            spawn(_forever, SharePublisher(self._dispatcher, self._nodes).tend)
        self._placement.connect(self._await_ray)
        collect_garbage_less_often()
        self._dispatcher.open()
        self._keeper.call(Announce(ready=True), Done)
        _forever(self._tend)

    def _handlers(self) -> Handlers:
        return {
            Submit: lambda request, _: self._dispatcher.submit(request),
            ListJobs: lambda request, _: self._dispatcher.list_jobs(request),
            Cancel: _with_heartbeats(self._dispatcher.cancel),
            Drain: _with_heartbeats(self._dispatcher.drain),
            Resume: lambda *_: self._dispatcher.resume(),
            SyncMembers: lambda *_: self._take_view(self._keeper.call(WatchMembers(-1), Members)),
            ReadShares: lambda *_: self._dispatcher.describe_shares(),
            Describe: lambda *_: Description(True, is_drained=self._dispatcher.is_drained),
        }

    def _await_ray(self) -> Endpoint:
        while (ray := self._view.ray) is None:
            time.sleep(0.01)
        return Endpoint(ray_address(self._config), ray.port)

    def _follow_members(self) -> None:
        self._take_view(self._keeper.call(WatchMembers(self._view.version), Members))

    def _take_view(self, view: Members) -> None:
        with self._view_lock:
            if view.version > self._view.version:
                for entry in view.roster:
                    if self._nodes.roster.get(entry.id, entry).setup_round != entry.setup_round:
                        self._nodes.suspect(entry.id)  # A node gets its setups as it is admitted.
                self._view = view
                self._nodes.update(view.members, view.roster)
                self._dispatcher.tick()
                self._tend_now.set()

    def _announce_changes(self) -> None:
        self._dispatcher.changed.wait()
        self._dispatcher.changed.clear()
        self._keeper.call(Announce(), Done)
        # One job's few changes are announced at once. A sweep's are announced together, at even intervals.
        now = time.monotonic()
        self._announce_at = max(self._announce_at, now - _BURST_SECONDS) + _ANNOUNCE_SECONDS
        time.sleep(max(0.0, self._announce_at - now))

    def _tend(self) -> None:
        self._tend_now.clear()
        for member in self._nodes.awaiting_admission():
            if member.report.index not in self._admitting:
                self._admitting.add(member.report.index)
                spawn(self._admit, member)
        for index, member in self._nodes.members.items():
            if not member.lost and self._collect_at.get(index, 0) <= time.monotonic():
                self._collect_at[index] = time.monotonic() + _COLLECT_SECONDS
                spawn(self._collect, index)
            if logs.is_owing(index) and self._nodes.is_up(index) and self._fetch_at.get(index, 0) <= time.monotonic():
                self._fetch_at[index] = time.monotonic() + _FETCH_SECONDS
                spawn(self._fetch_logs, index)
        self._placement.remove_idle()
        self._dispatcher.tick()
        self._tend_now.wait(0.5)

    def _collect(self, index: int) -> None:
        try:
            self._nodes.keeper(index).call(self._dispatcher.files_in_use(), Done)
        except SkyError as error:
            _log.warning("Cannot collect the snapshots of node %s: %s", index, error)

    def _fetch_logs(self, index: int) -> None:
        with suppress(SkyError):  # The logs stay owed.
            logs.fetch_owed(self._node, index, self._nodes.keeper(index))

    def _admit(self, member: Member) -> None:
        """A node that is new or back takes ranks only after those that we gave up on have ended."""
        index = member.report.index
        try:
            with suppress(SkyError, OSError):
                suspicions = self._nodes.suspicions_of(index)
                self._nodes.keeper(index).call(KeepOnly(self._dispatcher.ranks_on(index)), Done)
                logs.fetch_owed(self._node, index, self._nodes.keeper(index))
                self._placement.remove_idle(on_node=index)
                self._placement.warm_up(index)
                self._replay_setups_if_due(member)
                self._nodes.admit(member, suspicions)
                self._dispatcher.tick()
        finally:
            self._admitting.discard(index)

    def _replay_setups_if_due(self, member: Member) -> None:
        """A client raises a node's setup round when it installs sky there. Each round is carried out once."""
        index = member.report.index
        setup_round = self._nodes.roster.get(index, member.report).setup_round
        if not setup_round:
            return
        with self._rounds_lock:
            done = read_setup_rounds(self._node)
            if done.get(index) != setup_round:
                self._dispatcher.replay_setups(index)
                write_private(self._node.setup_rounds_file, json.encode(done | {index: setup_round}))


def _with_heartbeats(work: Callable[[Any], Reply | None]) -> Handler:
    """A grace period may be longer than the keeper waits for a silent answer."""

    def handle(request: Request, wire: Wire) -> Reply | None:
        with heartbeats(wire):
            return work(request)

    return handle


def _forever(step: Callable[[], None]) -> None:
    try:
        while True:
            step()
    except Exception:
        _log.exception("Ending, to be started afresh")
        os._exit(1)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s dispatcher: %(message)s")
    limit_free_memory()
    DispatcherProcess(NodeFolder(sys.argv[1])).run()
