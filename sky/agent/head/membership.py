"""The head's knowledge of its nodes: which belong to it, what each holds, and whose lease has run out."""

import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from msgspec import DecodeError, json, structs

from sky.agent.head.roster import changed, member_ids, read_roster, with_report, write_roster
from sky.agent.layout import NodeFolder
from sky.agent.messages import Lease, Member, Members, NodeReport, RayHead
from sky.agent.worker.supervisor import clock
from sky.common.atomic import write_private
from sky.model.cluster import HostState, Roster
from sky.model.jobs import GRACE_SECONDS
from sky.protocol.messages import ChangeRoster, Shutdown
from sky.protocol.node_config import NodeConfig

RENEW_SECONDS = 1.0
_SILENT_SECONDS = 8.0
_REMOVAL = Shutdown(0, down=False, reason="it was removed from its cluster", is_removal=True)


class Membership:
    """Lives in the head's keeper, which takes the nodes' reports. The dispatcher follows it through nodes.py."""

    def __init__(self, node: NodeFolder, config: NodeConfig) -> None:
        self._node, self._config = node, config
        self._changed = threading.Condition()
        self._ray: RayHead | None = None
        self._roster = read_roster(node)
        self._reports = {report.index: report for report in self._stored()}
        # A lease that an earlier keeper granted may still be running.
        self._heard_at = dict.fromkeys(self._reports, clock())
        self._losses: dict[int, str] = {}
        self._refreshed_at = clock()
        self.shutdown: Shutdown | None = None  # Every lease carries this.
        self.jobs_wait = False
        self._view = Members(0, None, ())

    @property
    def roster(self) -> Roster:
        return self._roster

    @property
    def node_ids(self) -> Sequence[int]:
        return member_ids(self._roster) or self._config.node_ids

    @property
    def expected_ids(self) -> list[int]:
        """The nodes that should be running. The cluster is ready without those that are absent or leaving."""
        excused = {entry.id for entry in self._roster if entry.is_absent or entry.state == HostState.LEAVING}
        return [node_id for node_id in self.node_ids if node_id not in excused]

    @property
    def has_silent_nodes(self) -> bool:
        return any(member.is_silent for member in self._view.members)

    @property
    def lost_hosts(self) -> tuple[int, ...]:
        """The nodes of a pool that a client should try to start again."""
        return tuple(member.report.index for member in self._view.members if member.lost and self._roster)

    def set_ray(self, ray: RayHead | None) -> None:
        with self._changed:
            self._ray = ray
            self._refresh()

    def renew(self, report: NodeReport) -> Lease:
        """Takes a node's report, and answers with its new lease."""
        with self._changed:
            if self._roster and report.index not in self.node_ids:
                return Lease(None, _REMOVAL)
            self._losses.pop(report.index, None)
            known = self._reports.get(report.index)
            self._reports[report.index], self._heard_at[report.index] = report, clock()
            if known is None or (known.endpoint, known.capacity) != (report.endpoint, report.capacity):
                self._store_reports()
            if report.index in self._absent_ids or known != report:
                self._hear_of(report)
            if known != report or report.index == 0:
                self._refresh()
            return Lease(self._ray, self.shutdown, self.jobs_wait)

    def give_up(self, causes: Mapping[int, str]) -> None:
        """A loss counts only while its node is silent, since the node may have been replaced meanwhile."""
        with self._changed:
            self._losses |= causes
            self._refresh()

    def change(self, request: ChangeRoster) -> None:
        with self._changed:
            self._set_roster(changed(self._roster, request))

    def release(self, node_ids: Collection[int]) -> None:
        """Lets these nodes go, unless a client has resumed them meanwhile. Each hears of it with its next lease."""
        with self._changed:
            leaving = (entry.id for entry in self._roster if entry.state == HostState.LEAVING and entry.id in node_ids)
            self.change(ChangeRoster(states=dict.fromkeys(leaving, HostState.LEFT)))

    def await_leaving(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: any(entry.state == HostState.LEAVING for entry in self._roster))

    def watch(self, seen_version: int = -1, timeout: float = 0) -> Members:
        """Returns the members as soon as they differ from `seen_version`, or else after `timeout`."""
        with self._changed:
            self._refresh()
            self._changed.wait_for(lambda: self._view.version != seen_version, timeout)
            return self._view

    @property
    def _absent_ids(self) -> set[int]:
        return {entry.id for entry in self._roster if entry.is_absent}

    def _hear_of(self, report: NodeReport) -> None:
        roster = with_report(self._roster, report)
        try:
            self._set_roster(roster)
        except OSError:  # A full disk must not keep a node out.
            self._roster = roster

    def _set_roster(self, roster: Roster) -> None:
        if roster == self._roster:
            return
        write_roster(self._node, roster)
        self._roster = roster
        if gone := self._reports.keys() - set(self.node_ids):
            for node_id in gone:
                del self._reports[node_id]
            self._store_reports()
        self._refresh()

    def _store_reports(self) -> None:
        with suppress(OSError):
            write_private(self._node.members_file, json.encode(list(self._reports.values())))

    def _refresh(self) -> None:
        self._discount_own_pause()
        members = tuple(self._member(report) for _, report in sorted(self._reports.items()))
        if (self._ray, members, self._roster) != (self._view.ray, self._view.members, self._view.roster):
            self._view = Members(self._view.version + 1, self._ray, members, self._roster)
            self._changed.notify_all()

    def _discount_own_pause(self) -> None:
        """While the head itself was frozen or suspended, the other nodes had nobody to answer to."""
        pause, self._refreshed_at = clock() - self._refreshed_at, clock()
        if pause > _SILENT_SECONDS / 2:
            self._heard_at = {index: min(clock(), heard_at + pause) for index, heard_at in self._heard_at.items()}

    def _member(self, report: NodeReport) -> Member:
        silence = clock() - self._heard_at[report.index] if report.index else 0
        is_silent = silence > min(_SILENT_SECONDS, self._config.lease_seconds)
        has_ray = self._ray is not None and report.ray_epoch == self._ray.epoch
        problem = report.disk_problem or (None if has_ray else report.ray_problem)
        if is_silent:
            problem = "it does not answer"
        is_starting = not (problem or has_ray)
        loss = self._losses.get(report.index) if is_silent else None
        return Member(
            report,
            "Ray is starting" if is_starting else problem,
            lost=silence > self._config.lease_seconds + GRACE_SECONDS + 3,
            is_starting=is_starting,
            is_silent=is_silent,
            is_given_up=loss is not None or silence > self._config.give_up_seconds,
            loss=loss,
        )

    def _stored(self) -> list[NodeReport]:
        try:
            with open(self._node.members_file, "rb") as file:
                reports = json.decode(file.read(), type=list[NodeReport])
        except (OSError, DecodeError):
            return []
        return [
            structs.replace(report, ray_epoch=None, ray_problem=None, blocked={}, disk_problem=None, failed_gpus=())
            for report in reports
            if report.index in self.node_ids
        ]
