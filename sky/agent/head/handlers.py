"""The requests that only the head answers. Logs, listings and cancels work while the dispatcher is down."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import structs

from sky.agent.containers.records import default_container, with_default_container
from sky.agent.head.autostop import Autostopper
from sky.agent.head.gpu_states import ClusterGpus
from sky.agent.head.logs import QueueChanges, follow
from sky.agent.head.membership import Membership
from sky.agent.head.offline import record_handlers, stored_queue
from sky.agent.head.on_end import SHUTDOWN_PATIENCE, OnEndCommands
from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.agent.messages import Announce, Member, RenewLease, StopRank, WatchMembers
from sky.agent.outcomes import USER_CANCELLATION
from sky.agent.rpc import Handler, Handlers, Keepers, Peer, connect_unix, heartbeats, spawn
from sky.agent.workdir.uploads import missing_snapshots
from sky.agent.worker.claims import Claims
from sky.agent.worker.services import Services
from sky.agent.worker.transfers import transfer_handlers
from sky.model.cluster import digest_of_roster
from sky.model.demand import NodeState
from sky.model.errors import ClusterNotUpError, HostUnreachableError, InvalidInputError, SkyError
from sky.model.jobs import Job, as_ranges
from sky.model.states import JobStatus
from sky.protocol.messages import (
    AwaitJobs,
    Cancel,
    CheckMounts,
    Chunk,
    Describe,
    Description,
    Done,
    Drain,
    FetchLayer,
    Follow,
    JobCounts,
    Jobs,
    ListJobs,
    NeedSnapshots,
    NodesLost,
    Pack,
    PutLayer,
    PutSnapshot,
    ReadGpus,
    Reply,
    Request,
    Resume,
    SetAutostop,
    Submit,
    Submitted,
)
from sky.protocol.node_config import NodeConfig
from sky.protocol.streams import Attach, Deliver, Events, FindPort, ListPorts, PortFound, Ports
from sky.protocol.wire import HEARTBEAT_SECONDS, Wire

_NODES_AT_ONCE = 32
_DISPATCHER_PATIENCE = 60
_ROLL_CALL_SECONDS = 3
_R = TypeVar("_R", bound=Reply)
_AWAIT_SECONDS = 0.5


class HeadHandlers:
    """Answers clients and other nodes in the head's keeper, and passes changes of the queue to the dispatcher."""

    def __init__(
        self,
        node: NodeFolder,
        config: NodeConfig,
        own: Handlers,
        membership: Membership,
        services: Services,
        on_end: OnEndCommands,
    ) -> None:
        self._on_end = on_end
        self._node, self._config, self._own = node, config, own
        self._membership, self._services = membership, services
        self._queue = Queue(node)
        self.changes = QueueChanges()
        self._dispatcher = Peer(lambda: connect_unix(node.dispatcher_socket))
        self._keepers = Keepers(node)
        self.autostopper = Autostopper(node, config, self._queue, membership, services.dispatcher_ready, on_end)

    def table(self) -> Handlers:
        streams = StreamRouter(self._own, self._keeper, self._queue, lambda: self._membership.node_ids)
        return {
            **self._own,
            **{kind: self._as_transfer(self._own[kind]) for kind in transfer_handlers(self._node)},
            PutLayer: self._as_transfer(self._own[PutLayer]),
            FetchLayer: self._as_transfer(self._own[FetchLayer]),
            RenewLease: lambda request, _: self._membership.renew(request.report),
            WatchMembers: lambda request, _: self._membership.watch(request.seen_version, HEARTBEAT_SECONDS),
            NodesLost: lambda request, _: self._membership.give_up(request.causes),
            Announce: self._announce,
            Submit: self._submit,
            ListJobs: self._list_jobs_for_client,
            PutSnapshot: self._as_transfer(self._own[PutSnapshot]),
            Follow: self._follow,
            SetAutostop: lambda request, _: self.autostopper.set_policy(request),
            Cancel: self._cancel,
            Drain: self._drain,
            Resume: lambda request, wire: self._ask_dispatcher(request, Done, wire),
            CheckMounts: self._check_mounts,
            Pack: self._as_transfer(self._pack),
            Describe: self._describe,
            Attach: self._as_transfer(streams.attach),
            Deliver: streams.deliver,
            FindPort: streams.find_port,
            ListPorts: streams.list_ports,
        }

    def _as_transfer(self, handler: Handler) -> Handler:
        def handle(request: Request, wire: Wire) -> Reply | None:
            with self.autostopper.transfer():
                return handler(request, wire)

        return handle

    def _follow(self, request: Follow, wire: Wire) -> Reply:
        return follow(self._node, self._queue, self.changes, self._explain, request, wire)

    def _announce(self, request: Announce, _: Wire) -> None:
        if request.ready:
            self._services.dispatcher_ready.set()
        self.changes.announce()

    def _submit(self, request: Submit, wire: Wire) -> Submitted | NeedSnapshots:
        known = self._queue.find_submission(request.spec.submission)
        request = request if known else with_default_container(self._node, request)
        if not known and (missing := missing_snapshots(self._node, request.spec, with_mounts=True)):
            return NeedSnapshots(missing)
        submitted = known or self._ask_dispatcher(request, Submitted, wire)
        image = request.spec.container.image.name if request.spec.container else None
        lost, digest = self._membership.lost_hosts, digest_of_roster(self._membership.roster)
        return Submitted(submitted.first_job, submitted.count, lost_nodes=lost, image=image, roster_digest=digest)

    def _list_jobs_for_client(self, request: ListJobs, _: Wire) -> Jobs:
        digest = digest_of_roster(self._membership.roster)
        return structs.replace(self._list_jobs(request), is_running=True, roster_digest=digest)

    def _list_jobs(self, request: ListJobs) -> Jobs:
        # A summary of a large sweep takes a while, so it is not made twice.
        listing = None if request.folds_sweeps and self._queue.has_waiting() else self._queue.list_jobs(request)
        if listing is None or any(map(self._needs_explaining, listing.jobs)):
            with suppress(HostUnreachableError):
                return self._dispatcher.call(request, Jobs)  # Only the dispatcher knows why they wait.
        return listing or self._queue.list_jobs(request)

    def _explain(self, job: Job) -> Job:
        return self._list_jobs(ListJobs((job.job_id,))).jobs[0] if self._needs_explaining(job) else job

    def _needs_explaining(self, job: Job) -> bool:
        return job.status == JobStatus.PENDING or (not job.status.is_final and self._membership.has_silent_nodes)

    def _cancel(self, request: Cancel, wire: Wire) -> Jobs:
        request = structs.replace(request, job_ids=self._queue.targets(request), group=None, everything=False)
        if not request.job_ids:
            return Jobs([])
        with suppress(HostUnreachableError), heartbeats(wire):
            return self._dispatcher.call(request, Jobs)
        if not request.only_waiting:
            self._cancel_without_dispatcher(request.job_ids)
        return self._ask_dispatcher(request, Jobs, wire)

    def _drain(self, request: Drain, wire: Wire) -> None:
        self._ask_dispatcher(request, Done, wire)
        with heartbeats(wire):
            self._on_end.finish_due(SHUTDOWN_PATIENCE)

    def _cancel_without_dispatcher(self, job_ids: tuple[int, ...]) -> None:
        with stored_queue(self._queue, self._membership.node_ids) as core:
            core.cancel(job_ids, USER_CANCELLATION)
        for attempt in (*core.attempts.values(), *core.setup_attempts.values()):
            for rank, slot in enumerate(attempt.slots if attempt.cancellation else ()):
                with suppress(SkyError):
                    self._keeper(slot.node).call(StopRank(attempt.rank_id(rank)), Done)

    def _ask_dispatcher(self, request: Request, kind: type[_R], wire: Wire) -> _R:
        deadline = time.monotonic() + _DISPATCHER_PATIENCE
        with heartbeats(wire):
            while time.monotonic() < deadline:
                with suppress(HostUnreachableError):
                    return self._dispatcher.call(request, kind)
                time.sleep(0.05)
        warning = " The job may have been accepted: look at `sky queue` first." if isinstance(request, Submit) else ""
        raise ClusterNotUpError(
            f"The cluster's dispatcher does not answer; see {self._node.log_file} on the head.{warning}"
        )

    def _check_mounts(self, request: CheckMounts, wire: Wire) -> None:
        if request.mounts and default_container(self._node):
            request = structs.replace(request, in_container=True)
        self._own[CheckMounts](request, wire)
        with heartbeats(wire):
            for member in self._membership.watch().members[1:]:
                if member.problem is None:
                    self._keeper(member.report.index).call(request, Done)

    def _pack(self, request: Pack, wire: Wire) -> Reply | None:
        if request.node == 0:
            return self._own[Pack](request, wire)
        with self._keeper(request.node).conversation() as source:
            source.send(request)
            for data in source.chunks():
                wire.send(Chunk(data))
        return Chunk(b"", last=True)

    def _keeper(self, index: int) -> Peer:
        for member in self._membership.watch().members:
            if member.report.index == index:
                return self._keepers.at(index, member.report.endpoint)
        if index in (node_ids := self._membership.node_ids):
            raise ClusterNotUpError(f"Node {index} has not reached the head. `sky start` brings it in.")
        raise InvalidInputError(f"The cluster has no node {index}. Its nodes are {as_ranges(node_ids)}.")

    def _describe(self, request: Describe, wire: Wire) -> Description:
        deadline = time.monotonic() + request.wait_seconds
        with heartbeats(wire):
            while True:
                members = self._membership.watch().members
                problem = self._problem(members)
                if problem is None or time.monotonic() >= deadline:
                    break
                time.sleep(0.02)
            well = {member.report.index for member in members if member.is_starting or not member.problem}
            is_starting = problem is not None and well.issuperset(self._membership.expected_ids)
            if problem is None and request.ask_nodes and (silent := self._find_silent()):
                problem = f"node {silent[0]} does not answer"
        nodes = (NodeState(m.report.index, m.report.endpoint.address, m.report.capacity, m.problem) for m in members)
        policy = self.autostopper.policy
        autostop = policy.autostop if policy else None
        shutdown, roster = self.autostopper.shutdown, self._membership.roster
        description = Description(True, tuple(nodes), problem, autostop, shutdown, self._is_drained(), roster=roster)
        return structs.replace(description, is_starting=is_starting)

    def _is_drained(self) -> bool:
        if self._services.dispatcher_ready.is_set():
            with suppress(SkyError):
                return self._dispatcher.call(Describe(), Description).is_drained
        return False

    def _find_silent(self) -> list[int]:
        answered = set()

        def ask(index: int) -> None:
            with suppress(SkyError):
                self._keeper(index).call(CheckMounts(()), Done)
                answered.add(index)

        deadline, indexes = time.monotonic() + _ROLL_CALL_SECONDS, self._membership.expected_ids[1:]
        for thread in [spawn(ask, index) for index in indexes]:
            thread.join(max(0.0, deadline - time.monotonic()))
        return [index for index in indexes if index not in answered]

    def _problem(self, members: tuple[Member, ...]) -> str | None:
        by_index = {member.report.index: member for member in members}
        for index in self._membership.expected_ids:
            if (member := by_index.get(index)) is None:
                return f"node {index} has not reached the head at {self._config.address}"
            if member.problem:
                return f"node {index} ({member.report.endpoint.address}): {member.problem}"
        if not self._services.dispatcher_ready.is_set():
            return f"the dispatcher is starting; see {self._node.log_file}"
        return None


class WatchHandlers:
    """Answers the requests that observe a cluster: how far its jobs have come, and what its GPUs are doing."""

    def __init__(
        self, node: NodeFolder, config: NodeConfig, claims: Claims, membership: Membership, changes: QueueChanges
    ) -> None:
        self._membership, self._changes = membership, changes
        self._node = node
        self._queue = Queue(node)
        self._gpus = ClusterGpus(node, config, claims, self._queue)

    def table(self) -> Handlers:
        return {
            AwaitJobs: self._await_jobs,
            **record_handlers(self._node, self._queue),
            ReadGpus: lambda *_: self._gpus.read(self._membership.watch().members),
        }

    def note_waiting_jobs(self) -> None:
        self._membership.jobs_wait = self._queue.has_waiting()
        time.sleep(1)

    def _await_jobs(self, request: AwaitJobs, _: Wire) -> JobCounts:
        deadline = time.monotonic() + _AWAIT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            seen = self._changes.count
            if not self._queue.any_unfinished(request.which):
                break
            self._changes.wait(seen, left)
        return self._queue.count_jobs(request.which)


class StreamRouter:
    """Passes each shell or forwarded port on to its node, and finds the node that listens on a port."""

    def __init__(
        self, own: Handlers, keeper: Callable[[int], Peer], queue: Queue, node_ids: Callable[[], Sequence[int]]
    ) -> None:
        self._own, self._keeper, self._queue, self._node_ids = own, keeper, queue, node_ids

    def attach(self, request: Attach, wire: Wire) -> Reply | None:
        if request.node == 0:
            return self._own[Attach](request, wire)
        try:
            with self._keeper(request.node).conversation() as source:
                source.send(request)
                while not (events := source.expect(Events)).last:
                    wire.send(events)
        except HostUnreachableError as error:
            raise _not_answering(request.node, error) from None
        return events

    def deliver(self, request: Deliver, wire: Wire) -> Reply | None:
        if request.node == 0:
            return self._own[Deliver](request, wire)
        try:
            return self._keeper(request.node).call(request, Done)
        except HostUnreachableError as error:
            raise _not_answering(request.node, error) from None

    def find_port(self, request: FindPort, wire: Wire) -> PortFound:
        """Returns the first node where the user listens, or else the first where anyone does."""

        def ask(index: int) -> PortFound:
            if index == 0:
                found = self._own[FindPort](request, wire)
                assert isinstance(found, PortFound)
                return found
            with suppress(SkyError):
                return self._keeper(index).call(request, PortFound)
            return PortFound()

        nodes = self._candidates(request)
        if 0 in nodes[:1] and (on_head := ask(0)).is_own:
            return on_head
        with heartbeats(wire), ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
            answers = [found for found in pool.map(ask, nodes) if found.node is not None]
        return max(answers, key=lambda found: found.is_own, default=PortFound())

    def list_ports(self, request: ListPorts, wire: Wire) -> Ports:
        """Leaves out the ports of a node that does not answer."""

        def ask(index: int) -> list[int]:
            with suppress(SkyError):
                found = self._keeper(index).call(request, Ports) if index else self._own[ListPorts](request, wire)
                assert isinstance(found, Ports)
                return found.ports
            return []

        nodes = {slot.node for slot in self._queue.slots_of(request.job_id)}
        with heartbeats(wire), ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
            return Ports(sorted({port for ports in pool.map(ask, nodes) for port in ports}))

    def _candidates(self, request: FindPort) -> list[int]:
        if request.node is not None:
            return [request.node]
        if request.job_id is None:
            return list(self._node_ids())
        for found in self._queue.unfinished():
            if found.job.job_id == request.job_id:
                return [slot.node for slot in found.slots]
        job = self._queue.job(request.job_id)
        raise InvalidInputError(f"Job {job.job_id} has ended as {job.status}. Name a running job, or leave out --job.")


def _not_answering(node: int, error: HostUnreachableError) -> HostUnreachableError:
    return HostUnreachableError(f"The head has lost touch with node {node} ({error}). See `sky status --refresh`.")
