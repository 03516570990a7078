"""The dispatcher's view of the nodes: which may take new ranks, and how their keepers are reached."""

import threading
import time
from collections import Counter
from collections.abc import Sequence

from msgspec import structs

from sky.agent.head.actions import NodeView
from sky.agent.head.roster import member_ids
from sky.agent.messages import FAILED_GPU, Member, NodeReport
from sky.agent.rpc import Keepers, Peer
from sky.model.cluster import HostState, Roster, RosterEntry
from sky.model.demand import WHOLE, Capacity

_SUSPECT_SECONDS = 2.0  # By then the node's own report says the same.
_DISK_SECONDS = 10.0  # The node's own report may miss a disk that refuses only large files.
_START_SECONDS = 60.0  # A node that takes longer than this to come up counts as unwell.
_ABSENT = "it is absent, and joins when it returns"
_SILENT = "it does not answer, and joins again when it returns"
_WHY_CLOSED = {
    HostState.DRAINED: "it is drained until `sky hosts resume`",
    HostState.LEAVING: "it is being removed",
}


class Nodes:
    """A node takes ranks once it is admitted, which means that ranks which the head gave up on have ended there."""

    def __init__(self, keepers: Keepers, ids: Sequence[int]) -> None:
        self._keepers = keepers
        self.ids = ids
        self.members: dict[int, Member] = {}
        self.roster: dict[int, RosterEntry] = {}
        # An attempt that was being prepared as its node left may still ask about that node.
        self._last_reports: dict[int, NodeReport] = {}
        # This names the keeper and the Ray with which each node was last reconciled.
        self._admitted: dict[int, tuple[str, str | None]] = {}
        self._lock = threading.Lock()
        self._suspicions: Counter[int] = Counter()
        # Each entry has the time at which it expires, and perhaps a cause.
        self._suspected: dict[int, tuple[float, str | None]] = {}
        self._refused: dict[int, tuple[float, dict[str, str]]] = {}
        self._down_since: dict[int, float] = {}

    def update(self, members: tuple[Member, ...], roster: Roster = ()) -> None:
        self._last_reports = self._last_reports | {member.report.index: member.report for member in members}
        self.members = {member.report.index: member for member in members}
        self.roster = {entry.id: entry for entry in roster}
        self.ids = member_ids(roster) or self.ids
        for node_id, member in self.members.items():
            if member.problem:
                self._admitted.pop(node_id, None)

    def awaiting_admission(self) -> list[Member]:
        return [m for node_id, m in self.members.items() if m.problem is None and not self.is_admitted(node_id)]

    def suspicions_of(self, node_id: int) -> int:
        return self._suspicions[node_id]

    def admit(self, member: Member, suspicions_before: int) -> None:
        """A node that became suspect while it was being reconciled has to go through that again."""
        with self._lock:
            if self._suspicions[member.report.index] == suspicions_before:
                self._admitted[member.report.index] = (member.report.keeper_id, member.report.ray_epoch)

    def is_admitted(self, node_id: int) -> bool:
        member = self.members.get(node_id)
        return member is not None and self._admitted.get(node_id) == (member.report.keeper_id, member.report.ray_epoch)

    def is_up(self, node_id: int) -> bool:
        return self.is_admitted(node_id) and self._suspected.get(node_id, (0, None))[0] <= time.monotonic()

    def is_closed(self, node_id: int) -> bool:
        """Whether the user wants nothing new to start on the node."""
        return node_id in self.roster and self.roster[node_id].state != HostState.ACTIVE

    def present_ids(self) -> list[int]:
        """The nodes that a setup is told of. Those that are absent have no address yet."""
        return [node_id for node_id in self.ids if not (node_id in self.roster and self.roster[node_id].is_absent)]

    def is_lost(self, node_id: int) -> bool:
        return node_id not in self.ids or (node_id in self.members and self.members[node_id].lost)

    def is_given_up(self, node_id: int) -> bool:
        return node_id not in self.ids or (node_id in self.members and self.members[node_id].is_given_up)

    def loss_of(self, node_id: int) -> str | None:
        return self.members[node_id].loss if node_id in self.members else None

    def disk_problem(self, node_id: int) -> str | None:
        return self.members[node_id].report.disk_problem if node_id in self.members else None

    def suspect(self, node_id: int, disk_problem: str | None = None) -> None:
        """The node did not answer, refused a rank or holds one that nobody watches, so it must be reconciled."""
        with self._lock:
            self._suspicions[node_id] += 1
            seconds = _DISK_SECONDS if disk_problem else _SUSPECT_SECONDS
            self._suspected[node_id] = time.monotonic() + seconds, disk_problem
            self._admitted.pop(node_id, None)

    def refuse(self, node_id: int, blocked: dict[str, str]) -> None:
        with self._lock:
            self._refused[node_id] = (time.monotonic() + _SUSPECT_SECONDS, self._lately_refused(node_id) | blocked)

    def keeper(self, node_id: int) -> Peer:
        return self._keepers.at(node_id, self._last_reports[node_id].endpoint)

    def name(self, node_id: int) -> str:
        entry, report = self.roster.get(node_id), self._last_reports.get(node_id)
        return (entry and entry.name) or (report and report.host_name) or f"node {node_id}"

    def address(self, node_id: int) -> str:
        """The address is empty for a node that has never reported."""
        return self.members[node_id].report.endpoint.address if node_id in self.members else ""

    def capacities(self) -> dict[int, Capacity]:
        return {node_id: report.capacity for node_id, report in self._last_reports.items()}

    def views(self) -> dict[int, NodeView]:
        """The caller holds the dispatcher's lock."""
        if not self.roster:
            return {node_id: self._view(node_id) for node_id in self.ids}
        return {node_id: self._view_of_host(entry) for node_id, entry in self.roster.items()}

    def _view_of_host(self, entry: RosterEntry) -> NodeView:
        if entry.is_absent or not entry.is_member:
            self._down_since.pop(entry.id, None)
            is_silent = entry.id in self.members and self.members[entry.id].is_silent
            problem = _WHY_CLOSED.get(entry.state, _SILENT if is_silent else _ABSENT)
            return NodeView(entry.name, entry.capacity, False, {}, problem, is_silent, has_left=not entry.is_member)
        view = self._view(entry.id)
        if view.capacity is None:
            view = structs.replace(view, capacity=entry.capacity)
        if entry.state in _WHY_CLOSED:
            view = structs.replace(view, is_up=False, problem=_WHY_CLOSED[entry.state])
        return view

    def _view(self, node_id: int) -> NodeView:
        now, is_up, member = time.monotonic(), self.is_up(node_id), self.members.get(node_id)
        if is_up:
            self._down_since.pop(node_id, None)
        is_overdue = not is_up and now - self._down_since.setdefault(node_id, now) > _START_SECONDS
        if member is None:
            return NodeView(self.name(node_id), problem="it has not reached the head" if is_overdue else None)
        suspected_until, problem = self._suspected.get(node_id, (0, None))
        problem = problem if suspected_until > now else None
        if member.problem and not member.is_starting:
            problem = member.problem
        elif is_overdue:
            problem = problem or member.problem or "it does not take jobs"
        # A refusal stands in only until the node reports the holder. Unlike a blocked GPU, a held one can be reserved.
        for hold in member.report.sharing.holds:
            if hold.share == WHOLE:
                self._lately_refused(node_id).pop(hold.gpu, None)
        blocked = member.report.blocked | self._lately_refused(node_id)
        blocked |= dict.fromkeys(member.report.failed_gpus, FAILED_GPU)
        name, report = self.name(node_id), member.report
        return NodeView(name, report.capacity, is_up, blocked, problem, member.is_silent, sharing=report.sharing)

    def _lately_refused(self, node_id: int) -> dict[str, str]:
        until, blocked = self._refused.get(node_id, (0.0, {}))
        return blocked if until > time.monotonic() else {}
