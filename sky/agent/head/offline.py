"""Serves a cluster's queue while no keeper runs: after a stop, or on the login node until an allocation starts.

The relay runs these handlers in the keeper's place. They read and write the queue on disk, and start no job.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

from msgspec import json, structs

from sky.agent.containers.records import image_handlers, with_default_container
from sky.agent.head.actions import Attempt
from sky.agent.head.core import DispatcherCore
from sky.agent.head.eligibility import HEAD
from sky.agent.head.logs import QueueChanges, follow
from sky.agent.head.needs import needs_of
from sky.agent.head.on_end import SHUTDOWN_PATIENCE, OnEndCommands
from sky.agent.head.queue import Queue
from sky.agent.head.roster import member_ids, read_roster
from sky.agent.head.roster_handlers import change_stored_roster
from sky.agent.layout import NodeFolder
from sky.agent.messages import RankProgress
from sky.agent.outcomes import USER_CANCELLATION, Ending, conclude
from sky.agent.rank_files import RankFiles, RankRecord, read_progress, read_record
from sky.agent.rpc import DECODER, Handlers, converse, heartbeats
from sky.agent.site_scripts import write_run_node
from sky.agent.workdir.uploads import missing_snapshots, receive_snapshot
from sky.agent.worker import lifecycle, shutdown
from sky.agent.worker.environment import LoginEnvironment
from sky.agent.worker.lone_supervisor import run_supervisor
from sky.agent.worker.transfers import send_pack, transfer_handlers
from sky.common.atomic import write_private
from sky.common.job_reports import read_reports
from sky.common.log_ranges import log_sizes, read_log, search_log
from sky.model.cluster import digest_of_roster
from sky.model.errors import ClusterNotUpError
from sky.model.jobs import Job
from sky.model.states import JobStatus
from sky.protocol.messages import (
    Attempts,
    AwaitJobs,
    Cancel,
    ChangeRoster,
    CheckMounts,
    Chunk,
    Describe,
    Description,
    Drain,
    FindRuntime,
    Follow,
    GetAttempts,
    GetSlots,
    GetSpec,
    JobCounts,
    Jobs,
    ListJobs,
    ListLogs,
    ListNeeds,
    ListRecords,
    NeedSnapshots,
    NodesLost,
    Pack,
    PreemptionNotice,
    PutSnapshot,
    ReadGpus,
    ReadLog,
    ReadReports,
    Reports,
    Resume,
    SearchLog,
    SetAutostop,
    Slots,
    Spec,
    Submit,
    Submitted,
)
from sky.protocol.node_config import AllocationPlan
from sky.protocol.wire import Wire

_PATIENCE = 60  # A writer that holds the token for longer is taken for dead.
_RESTART_PATIENCE = 10
_Connection = TypeVar("_Connection")


def connect_or_serve(
    folder: str, connect: Callable[[str], _Connection | None], blocked_link: str | None = None
) -> _Connection | None:
    """Waits for a keeper that is being restarted. If there is none, it answers in the keeper's place."""
    node, deadline = NodeFolder(folder), time.monotonic() + _RESTART_PATIENCE
    while lifecycle.guardian_pid(node) and time.monotonic() < deadline:
        if connection := connect(folder):
            return connection
        time.sleep(0.05)
    converse(Wire(_write, lambda limit, _: os.read(0, limit), DECODER), OfflineHandlers(node, blocked_link).table())
    return None


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class OfflineHandlers:
    def __init__(self, node: NodeFolder, blocked_link: str | None = None) -> None:
        self._node, self._blocked_link = node, blocked_link
        # A folder that was wiped reads as a cluster with no jobs, which can then be ended or started.
        os.makedirs(node.path, mode=0o700, exist_ok=True)
        self._queue = Queue(node)

    def table(self) -> Handlers:
        return {
            **transfer_handlers(self._node),
            **image_handlers(self._node),
            Describe: lambda *_: Description(
                False,
                problem="sky is not running on the head",
                shutdown=shutdown.recorded_shutdown(self._node),
                blocked_link=self._blocked_link,
                roster=read_roster(self._node),
                has_ended=os.path.exists(self._node.ended_file),
            ),
            ChangeRoster: lambda request, _: change_stored_roster(self._node, self._queue, request),
            ListJobs: self._list_jobs,
            Follow: lambda request, wire: follow(
                self._node, self._queue, QueueChanges(), self._explain, structs.replace(request, until_end=False), wire
            ),
            AwaitJobs: lambda request, _: JobCounts(self._queue.count_jobs(request.which).counts, is_live=False),
            **record_handlers(self._node, self._queue),
            Resume: self._refuse,
            ReadGpus: self._refuse,
            FindRuntime: self._refuse,
            PreemptionNotice: self._refuse,
            NodesLost: self._refuse,
            Pack: self._pack,
            Cancel: self._cancel,
            Drain: self._drain,
            Submit: self._submit,
            SetAutostop: self._refuse,
            PutSnapshot: lambda request, wire: receive_snapshot(self._node, request, wire),
            # Only the hosts that a site will choose can tell; they do when the job starts.
            CheckMounts: lambda *_: None if is_staging(self._node) else self._refuse(),
        }

    def _submit(self, request: Submit, _: Wire) -> Submitted | NeedSnapshots:
        with staging_turn(self._node) as may_write:
            if not may_write:
                # The head may have gone down between accepting it and saying so.
                return self._queue.find_submission(request.spec.submission) or self._refuse()
            request = with_default_container(self._node, request)
            if missing := missing_snapshots(self._node, request.spec, with_mounts=True):
                return NeedSnapshots(missing)
            return self._queue.find_submission(request.spec.submission) or self._queue.add(request)

    def _refuse(self, *_: object) -> NoReturn:
        name = os.path.basename(self._node.cluster).rpartition("-")[0]
        if os.path.exists(self._node.ended_file):
            raise ClusterNotUpError(
                f"Cluster {name} was taken down, perhaps from another client. "
                f"`sky launch -c {name}` finds its successor, or starts one."
            )
        raise ClusterNotUpError(
            f"Cluster {name} is not running: it was stopped, or its head restarted. Run `sky start {name}`."
        )

    def _pack(self, request: Pack, wire: Wire) -> Chunk:
        return self._refuse() if request.node else send_pack(self._node, request, wire)

    def _list_jobs(self, request: ListJobs, _: Wire) -> Jobs:
        listing = self._queue.list_jobs(request)
        is_stale = any(not job.status.is_final for job in listing.jobs) and not is_staging(self._node)
        jobs, digest = list(map(self._explain, listing.jobs)), digest_of_roster(read_roster(self._node))
        return structs.replace(listing, jobs=jobs, is_stale=is_stale, is_running=False, roster_digest=digest)

    def _explain(self, job: Job) -> Job:
        if job.status.is_final:
            return job
        if is_staging(self._node):
            return structs.replace(job, reason="waits for the cluster's allocation")
        if job.status == JobStatus.RUNNING and any(slot.node for slot in self._queue.slots_of(job.job_id)):
            return structs.replace(job, reason="cannot be seen while the head is down; `sky start` finds out how it is")
        return structs.replace(job, reason="as last recorded: the cluster is not running")

    def _cancel(self, request: Cancel, wire: Wire) -> Jobs:
        targets = self._queue.targets(request)
        if {found.job.job_id for found in self._queue.unfinished(started_only=True)}.intersection(targets):
            self._refuse()
        with staging_turn(self._node) as may_write:
            if not may_write and self._node.is_in_allocation and self._node.read_endpoint():
                self._refuse()  # The head may be running, out of our reach.
            with stored_queue(self._queue, self._node_ids()) as core:
                core.cancel(targets, USER_CANCELLATION)
        if not is_staging(self._node):  # Otherwise the head may take the queue at any moment, and will run them.
            with heartbeats(wire):
                self._run_on_end_commands()
        return self._queue.after_cancel(targets, is_brief=request.is_brief)

    def end_allocation(self) -> None:
        """The head's last process calls this, so that a job which the wall time ends gets its --on-end command."""
        if self._queue.owed_on_end_commands(only_due=False):
            self._end_jobs(Drain("its allocation ended", keep_waiting=True, hosts_are_gone=True))
            self._run_on_end_commands()

    def _drain(self, request: Drain, wire: Wire) -> None:
        self._end_jobs(request)
        with heartbeats(wire):
            self._run_on_end_commands()

    def _run_on_end_commands(self) -> None:
        OnEndCommands(self._node, self._queue, LoginEnvironment(False), run_supervisor).finish_due(SHUTDOWN_PATIENCE)

    def _end_jobs(self, request: Drain) -> None:
        with stored_queue(self._queue, self._node_ids()) as core:
            for attempt in list(core.attempts.values()):
                if ending := self._recorded_ending(attempt):
                    core.attempt_ended(attempt, ending, time.time())
            core.drain(request)
            for attempt in (*core.attempts.values(), *core.setup_attempts.values()):
                assert attempt.cancellation is not None
                core.attempt_ended(attempt, attempt.cancellation, time.time())

    def _recorded_ending(self, attempt: Attempt) -> Ending | None:
        """Returns how a job that ran on the head alone ended while no dispatcher watched it."""
        if [slot.node for slot in attempt.slots] != [HEAD]:
            return None
        path = RankFiles(self._node, attempt.rank_id(0)).record
        record, progress = read_record(path) or RankRecord(), read_progress(path) or RankProgress()
        if not record.outcome or record.outcome.cause == "stopped" or (record.outcome.exit_code or 0) < 0:
            return None
        ending = conclude(attempt.spec, [(0, record.outcome)])
        return structs.replace(ending, usage=record.usage, metrics=progress.metrics, ended_at=record.ended_at)

    def _node_ids(self) -> Sequence[int]:
        with suppress(FileNotFoundError), open(self._node.allocation_file, "rb") as file:
            return json.decode(file.read(), type=AllocationPlan).head.node_ids
        with suppress(FileNotFoundError):
            return member_ids(read_roster(self._node)) or self._node.read_config().node_ids
        return [HEAD]


@contextmanager
def stored_queue(queue: Queue, node_ids: Sequence[int]) -> Iterator[DispatcherCore]:
    """Yields a core that holds the queue, and writes what it has decided. It starts and stops no process."""
    with queue.transaction():
        core = DispatcherCore(node_ids)
        core.add(queue.stored_submissions())
        yield core
        queue.apply(core.take_actions(), {})


def record_handlers(node: NodeFolder, queue: Queue) -> Handlers:
    """Returns the handlers that read jobs' records and parts of their logs. A running head uses the same ones."""
    return {
        GetSpec: lambda request, _: Spec(queue.spec_of(request.job_id)),
        GetSlots: lambda request, _: Slots(queue.slots_of(request.job_id)),
        GetAttempts: lambda request, _: Attempts(queue.attempts_of(request.job_id)),
        ListRecords: lambda request, _: queue.records(request),
        ListNeeds: lambda *_: needs_of(node, queue),
        ReadReports: lambda request, _: Reports(read_reports(node.jobs, queue.job(request.job_id))),
        ListLogs: lambda request, _: log_sizes(node.job(request.job_id)),
        ReadLog: lambda request, _: read_log(node.job(request.job_id), request),
        SearchLog: lambda request, _: search_log(node.job(request.job_id), request),
    }


# Staging an allocation
#
# Until its allocation starts, the login node writes the queue. A token file says who may write.
# The token moves by rename, which is atomic between hosts where locks may not be.


def stage(head: NodeFolder, plan: AllocationPlan) -> None:
    """Writes what the batch job needs on the shared file system, and gives the queue to the login node."""
    head.make()
    write_private(head.allocation_file, json.encode(plan))
    write_private(head.tls_file, plan.head.credentials.tls_identity.encode())
    write_private(head.autostop_file, json.encode(plan.autostop))
    for node_id in plan.head.node_ids:
        node = NodeFolder(f"{head.cluster}/node-{node_id}")
        shutdown.forget_shutdown(node)
        for stale in (node.endpoint_file, node.members_file):
            with suppress(FileNotFoundError):
                os.unlink(stale)
    write_run_node(head, plan.other_pythons)
    write_private(_token(head), b"")


def is_staging(head: NodeFolder) -> bool:
    return os.path.exists(_token(head)) or os.path.exists(f"{_token(head)}.held")


@contextmanager
def staging_turn(head: NodeFolder) -> Iterator[bool]:
    """Yields whether the queue may be written: it may not once the allocation has taken it."""
    held = _take(head, f"{_token(head)}.held")
    try:
        yield held
    finally:
        if held:
            with suppress(FileNotFoundError):
                os.rename(f"{_token(head)}.held", _token(head))


def end_staging(head: NodeFolder) -> None:
    """Takes the queue from the login node, once the allocation has begun."""
    _take(head, f"{_token(head)}.ended")


def _take(head: NodeFolder, name: str) -> bool:
    """Renames the token to `name` as soon as no writer holds it. Returns False if staging has ended."""
    deadline, held = time.monotonic() + _PATIENCE, f"{_token(head)}.held"
    while True:
        with suppress(FileNotFoundError):
            os.rename(_token(head) if time.monotonic() < deadline else held, name)
            return True
        if not {"staging", "staging.held"} & set(os.listdir(head.path)):
            return False
        deadline = deadline if os.path.exists(held) else time.monotonic() + _PATIENCE
        time.sleep(0.02)


def _token(head: NodeFolder) -> str:
    return f"{head.path}/staging"
