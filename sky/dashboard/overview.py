"""The overview: each cluster with its hosts and GPUs, the jobs that wait, and what is being paid for."""

import time
from collections.abc import Iterator, Sequence

from msgspec import Struct

from sky.dashboard.cluster_watch import ClusterWatch
from sky.dashboard.fleet import Fleet
from sky.model.cluster import HostState
from sky.model.companions import main_name
from sky.model.demand import Capacity
from sky.model.gpus import Gpu, GpuUsage
from sky.model.managed import ManagedStatus
from sky.model.states import JobStatus
from sky.operations.clusters.cost import cost_report
from sky.operations.clusters.info import ClusterInfo, info_of
from sky.operations.inventory import HostInfo, list_hosts
from sky.operations.jobs.queue import QueueRow
from sky.protocol.messages import GpuHolder, GpuState, UserShare
from sky.remote.history import host_name_of
from sky.state.lookup import live_clusters

_MOST_WAITING = 50
_MOST_PAST_COSTS = 10
_MANAGED_WAITS = (ManagedStatus.PENDING, ManagedStatus.STARTING, ManagedStatus.RECOVERING)


class HolderView(Struct, kw_only=True):
    job_id: int
    name: str | None
    user: str
    share: float
    preemptible: bool
    cluster: str
    is_outside: bool  # The job belongs to another cluster on the host, so it has no page here.
    alerts: list[str]


class GpuView(Struct, kw_only=True):
    device: str
    type: str
    utilization: int | None
    memory_used_mib: int | None
    memory_mib: int | None
    holders: list[HolderView]
    other: str | None  # This says what else keeps jobs off the GPU.
    is_observed: bool  # If this is false, its load is unknown, and its holders are those that were last seen.


class HostView(Struct, kw_only=True):
    name: str
    state: str
    problem: str | None
    cpus: float
    memory_gib: float
    gpus: list[GpuView]
    pool_name: str | None  # `sky hosts drain` takes this name. It is None if the host cannot be drained.


class ClusterView(Struct, kw_only=True):
    id: str
    info: ClusterInfo
    problem: str | None
    heard_at: float | None
    is_loading: bool
    companions: list[str]  # They stop and end with it.
    is_stopping: bool
    is_ephemeral: bool  # Its disks end with it.
    hosts: list[HostView]
    users: tuple[UserShare, ...]
    running: int
    waiting: int


class HeldCluster(Struct):
    """A cluster that a managed job has started. Only its controller can reach it."""

    info: ClusterInfo
    job_id: int


class WaitingView(Struct, kw_only=True):
    cluster: str | None  # A managed job has none.
    job_id: int
    group: int | None
    name: str | None
    count: int  # This many points of the sweep wait.
    resources: str
    submitted_at: float
    reason: str | None


class CostView(Struct, kw_only=True):
    name: str
    infra: str | None
    machine: str | None
    is_billed: bool
    hourly_price: float | None
    cost: float | None


class Overview(Struct, kw_only=True):
    clusters: list[ClusterView]
    held: list[HeldCluster]
    waiting: list[WaitingView]
    waiting_jobs: int
    running_jobs: int
    costs: list[CostView]
    hourly_price: float
    spent: float
    has_unknown_price: bool
    has_history: bool
    managed_problem: str | None


def overview(fleet: Fleet) -> Overview:
    watches = fleet.watches()
    live = sorted(
        (watch for watch in watches if watch.cluster.ended_at is None),
        key=lambda watch: (watch.cluster.status.is_off, -_count_gpus(watch), watch.cluster.name),
    )
    fleet.observe(live, with_gpus=True)
    names = [watch.cluster.name for watch in live]
    clusters = [_cluster(fleet, watch, names) for watch in live]
    # A managed job in one of these clusters is counted as a job of that cluster.
    elsewhere = [job for job in fleet.managed.jobs.values() if not job.status.is_final and job.cluster not in names]
    running_elsewhere = sum(job.status == ManagedStatus.RUNNING for job in elsewhere)
    holders = {job.cluster: job.job_id for job in elsewhere}
    waiting = sorted([*_managed_waiting(fleet), *_waiting(fleet, live)], key=lambda row: row.submitted_at)
    costs = sorted(_costs(fleet), key=lambda row: not row.is_billed)
    billed = [row for row in costs if row.is_billed]
    return Overview(
        clusters=clusters,
        held=[HeldCluster(info, holders[info.name]) for info in fleet.managed.clusters if info.name in holders],
        waiting=waiting[:_MOST_WAITING],
        waiting_jobs=sum(row.count for row in waiting),
        running_jobs=sum(one.running for one in clusters) + running_elsewhere,
        costs=costs[: len(billed) + _MOST_PAST_COSTS],
        hourly_price=sum(row.hourly_price or 0 for row in billed),
        spent=sum(row.cost or 0 for row in costs),
        has_unknown_price=any(row.cost is None for row in costs),
        has_history=len(watches) > len(live),
        managed_problem=fleet.managed.poller.problem,
    )


def unused_hosts() -> list[HostInfo]:
    """Returns the hosts of the user's pools that are in no cluster."""
    offers = [cluster.offer for cluster in live_clusters()]
    used = {str(host) for offer in offers for host in (*offer.hosts, *(e.host for e in offer.roster if e.is_member))}
    return [info for info in list_hosts() if info.host not in used]


def _count_gpus(watch: ClusterWatch) -> int:
    return sum(len(node.gpus) for node in watch.cluster.offer.nodes)


def _active(fleet: Fleet, watch: ClusterWatch) -> list[QueueRow]:
    return [row for row in watch.queue.active if not fleet.managed.is_controller(watch, row.jobs[-1])]


def _cluster(fleet: Fleet, watch: ClusterWatch, names: Sequence[str]) -> ClusterView:
    counts = [row.counts for row in _active(fleet, watch)]
    running = sum(one.get(JobStatus.RUNNING, 0) + one.get(JobStatus.SETTING_UP, 0) for one in counts)
    has_gpus = watch.gpu_poller.heard_at or watch.gpu_poller.problem
    return ClusterView(
        id=watch.cluster.id,
        info=info_of(watch.cluster),
        problem=watch.problem,
        heard_at=watch.queue_poller.heard_at,
        is_loading=not watch.problem and not (watch.queue_poller.heard_at and has_gpus),
        companions=[name for name in names if name != watch.cluster.name == main_name(name)],
        is_stopping=watch.cluster.teardown is not None and not watch.cluster.status.is_off,
        is_ephemeral=watch.cluster.offer.is_ephemeral,
        hosts=list(_hosts(watch)),
        users=watch.gpus.users if watch.is_running and not watch.problem else (),
        running=running if watch.is_running else 0,
        waiting=sum(one.get(JobStatus.PENDING, 0) for one in counts),
    )


def _hosts(watch: ClusterWatch) -> Iterator[HostView]:
    cluster, head = watch.cluster, watch.head if watch.is_running else None
    is_current = head is not None and not watch.problem and not watch.gpu_poller.problem
    nodes = {node.index: node for node in head.nodes} if head else {}
    recorded = {entry.id: entry for entry in cluster.offer.roster}
    roster = {entry.id: entry for entry in head.roster} if head and head.roster else recorded
    capacities: dict[int, Capacity | None] = dict(zip(cluster.offer.node_ids, cluster.offer.nodes, strict=False))
    capacities |= {entry.id: entry.capacity for entry in roster.values()}
    capacities |= {index: node.capacity for index, node in nodes.items()}
    states = {(state.node, state.gpu.id): state for state in watch.gpus.gpus} if head else {}
    names = {state.node: state.host for state in watch.gpus.gpus}
    for index, capacity in sorted(capacities.items()):
        entry, node = roster.get(index), nodes.get(index)
        if entry and not entry.is_member:
            continue
        problem = node.problem if node else None
        if entry and entry.is_absent:
            problem = "It could not be reached, and joins when it returns."
        elif head and not node:
            problem = "It has not reached the head."
        is_observed = is_current and not problem
        gpus = capacity.gpus if capacity else ()
        own_entry = recorded.get(index)
        yield HostView(
            name=entry.name if entry else names.get(index) or host_name_of(cluster, index),
            state=entry.state if entry else HostState.ACTIVE,
            problem=problem,
            cpus=capacity.cpus if capacity else 0,
            memory_gib=capacity.memory_gib if capacity else 0,
            gpus=[_gpu(watch, gpu, states.get((index, gpu.id)), is_current=is_observed) for gpu in gpus],
            pool_name=str(own_entry.host) if own_entry and own_entry.host.login and own_entry.may_stay else None,
        )


def _gpu(watch: ClusterWatch, gpu: Gpu, state: GpuState | None, *, is_current: bool) -> GpuView:
    current = state if is_current else None
    usage = current.usage if current else GpuUsage()
    holders = list(state.holders if state else ())
    known = {holder.job_id for holder in holders if not holder.is_outside}
    holders += [GpuHolder("", watch.cluster.name, job, 1) for job in (state.jobs if state else ()) if job not in known]
    return GpuView(
        device=gpu.selector,
        type=gpu.type,
        utilization=usage.utilization,
        memory_used_mib=usage.memory_used_mib,
        memory_mib=gpu.memory_mib,
        holders=[_holder(watch, holder) for holder in holders],
        other=current.other if current and not any(holder.is_outside for holder in holders) else None,
        is_observed=current is not None,
    )


def _holder(watch: ClusterWatch, holder: GpuHolder) -> HolderView:
    job = None if holder.is_outside else watch.queue.jobs.get(holder.job_id)
    return HolderView(
        job_id=holder.job_id,
        name=job.name if job else None,
        user=holder.user or (job.user if job else ""),
        share=holder.share,
        preemptible=holder.preemptible,
        cluster=holder.cluster,
        is_outside=holder.is_outside,
        alerts=list(job.alerts.values()) if job else [],
    )


def _waiting(fleet: Fleet, watches: list[ClusterWatch]) -> Iterator[WaitingView]:
    for watch in watches:
        for row in _active(fleet, watch):
            waiting = [job for job in row.jobs if job.status == JobStatus.PENDING]
            if first := min(waiting, key=lambda job: job.job_id, default=None):
                yield WaitingView(
                    cluster=watch.reference,
                    job_id=first.job_id,
                    group=first.group,
                    name=first.name,
                    count=row.counts.get(JobStatus.PENDING, len(waiting)),
                    resources=first.resources,
                    submitted_at=first.submitted_at,
                    reason=first.reason,
                )


def _managed_waiting(fleet: Fleet) -> Iterator[WaitingView]:
    submissions: dict[int, WaitingView] = {}
    for job in reversed(fleet.managed.jobs.values()):
        if job.status in _MANAGED_WAITS:
            view = WaitingView(
                cluster=None,
                job_id=job.job_id,
                group=job.group,
                name=job.name,
                count=0,
                resources=job.pipeline[job.task - 1].resources if job.pipeline else "",
                submitted_at=job.submitted_at,
                reason=job.reason or job.status.lower(),
            )
            submissions.setdefault(job.group or job.job_id, view).count += 1
    return iter(submissions.values())


def _costs(fleet: Fleet) -> Iterator[CostView]:
    """Yields this client's rented clusters, and those that its managed jobs hold or have released."""
    own = cost_report()
    for paid in own:
        yield CostView(
            name=paid.name,
            infra=paid.infra,
            machine=paid.instance_type,
            is_billed=not paid.status.is_off,
            hourly_price=paid.hourly_price,
            cost=paid.cost,
        )
    live_names = {paid.name for paid in own if paid.ended_at is None}
    for held in fleet.managed.clusters:
        if held.machine and held.name not in live_names:
            hours = max(0, time.time() - held.launched_at) / 3600
            yield CostView(
                name=held.name,
                infra=held.infra,
                machine=held.machine,
                is_billed=not held.status.is_off,
                hourly_price=held.hourly_price,
                cost=None if held.hourly_price is None else held.hourly_price * hours,
            )
    if fleet.managed.has_own_state and (released := sum(job.cost for job in fleet.managed.jobs.values())):
        name = "Released by managed jobs"
        yield CostView(name=name, infra=None, machine=None, is_billed=False, hourly_price=None, cost=released)
