"""Chooses which of a split pool's clusters gets a new job. Only a cluster that has companions loads this."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Cluster, RosterEntry
from sky.model.companions import main_name
from sky.model.demand import Capacity, Demand
from sky.model.errors import InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.fit import may_fit_later, why_never_fits
from sky.model.gpu_names import serves
from sky.model.host_names import is_among, why_unknown
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.protocol.messages import GpuState, GpuStates, Jobs, ListJobs, ReadGpus
from sky.remote.files.last_sent import LastSent
from sky.remote.parallel import try_each
from sky.remote.session import Session
from sky.state.latest_submission import LatestSubmission
from sky.state.lookup import holder_among
from sky.task.options import Queueing


class Load(NamedTuple):
    free_gpus: tuple[GpuState, ...]
    unfinished_jobs: int


def choose_cluster(
    clusters: Sequence[Cluster], task: Task, demands: tuple[Demand, ...], queueing: Queueing, reporter: Reporter
) -> Cluster:
    """`clusters` are the one that the user named, and then its companions."""
    job, name = _Needs(demands, task.num_nodes, queueing), clusters[0].name
    hosts = [name for cluster in clusters for entry in cluster.offer.roster for name in (entry.name, str(entry.host))]
    if why := why_unknown((*queueing.hosts, *queueing.exclude_hosts), list(dict.fromkeys(hosts)), name):
        raise InvalidInputError(why)
    fitting = [cluster for cluster in clusters if job.may_fit(cluster)]
    if parents := (*queueing.after, *queueing.after_any):
        fitting = [_beside_parents(clusters, parents, fitting)]
    if not fitting:
        raise ResourcesUnavailableError(f"{name}: {job.why_it_fits_nowhere(clusters)}")
    with_code = clusters if task.workdir else _with_latest_code(clusters)
    ready = [cluster for cluster in fitting if cluster.status == ClusterStatus.UP and job.fits_now(cluster)] or fitting
    candidates = [cluster for cluster in ready if cluster in with_code] or ready
    chosen = candidates[0] if len(candidates) == 1 else _least_busy(candidates, job)
    if chosen not in with_code:
        reporter.warn(
            f"The job goes to {chosen.name}, which lacks the files that were last sent to {with_code[0].name}. "
            "To send them, add --workdir."
        )
    if queueing.sweep and len(fitting) > 1:
        reporter.note(
            f"A sweep stays in one queue, so it uses only the hosts of {chosen.name}. "
            "`sky jobs launch` spreads its points over the whole pool."
        )
    return chosen


class _Needs(NamedTuple):
    demands: tuple[Demand, ...]
    num_nodes: int
    queueing: Queueing

    def allowed(self, cluster: Cluster) -> tuple[RosterEntry, ...]:
        def is_named(entry: RosterEntry, names: Sequence[str]) -> bool:
            return any(is_among(name, tuple(names)) for name in (entry.name, str(entry.host)))

        wanted, excluded = self.queueing.hosts, self.queueing.exclude_hosts
        members = (entry for entry in cluster.offer.roster if entry.may_stay and not is_named(entry, excluded))
        return tuple(entry for entry in members if not wanted or is_named(entry, wanted))

    def fits(self, nodes: Sequence[Capacity]) -> bool:
        return why_never_fits(self.demands, self.num_nodes, nodes) is None

    def may_fit(self, cluster: Cluster) -> bool:
        return may_fit_later(self.demands, self.num_nodes, self.allowed(cluster))

    def fits_now(self, cluster: Cluster) -> bool:
        return self.fits([node for e in self.allowed(cluster) if e.takes_jobs and (node := e.working_capacity)])

    def finds_free_gpus(self, cluster: Cluster, free: Sequence[GpuState]) -> bool:
        nodes = [
            structs.replace(entry.capacity, gpus=tuple(state.gpu for state in free if state.node == entry.id))
            for entry in self.allowed(cluster)
            if entry.takes_jobs and entry.capacity
        ]
        return self.fits(nodes)

    def slots(self, cluster: Cluster) -> float:
        """The number of suitable GPUs, or of CPUs for a job that needs no GPU."""
        nodes = [entry.capacity for entry in self.allowed(cluster) if entry.capacity]
        if not (types := [demand.gpu_type for demand in self.demands if demand.gpus]):
            return sum(node.cpus for node in nodes)
        return sum(any(name is None or serves(gpu, name) for name in types) for node in nodes for gpu in node.gpus)

    def why_it_fits_nowhere(self, clusters: Sequence[Cluster]) -> str:
        nodes = [entry.capacity for cluster in clusters for entry in self.allowed(cluster) if entry.capacity]
        groups = "; ".join(f"{c.name} has {', '.join(map(str, c.offer.hosts))}" for c in clusters)
        return why_never_fits(self.demands, self.num_nodes, nodes) or (
            f"The job's {self.num_nodes} nodes must reach each other, and no group of hosts has enough: {groups}. "
            "`sky check` names the blocked links."
        )


def _beside_parents(clusters: Sequence[Cluster], parents: Sequence[int], fitting: Sequence[Cluster]) -> Cluster:
    holders = {holder.id: holder for holder in (holder_among(clusters, job_id) for job_id in parents)}
    holder, *others = holders.values()
    if others or (fitting and holder not in fitting):
        where = f"some of those are on {others[0].name}" if others else f"this one fits only on {fitting[0].name}"
        raise InvalidInputError(
            f"A job can wait only for jobs of its own queue. It waits for jobs on {holder.name}, but {where}. "
            "Use `sky wait` before you submit it, or `sky jobs launch --after`."
        )
    return holder


def _with_latest_code(clusters: Sequence[Cluster]) -> Sequence[Cluster]:
    """A job without a workdir runs the files that its cluster got last."""
    latest = LatestSubmission(main_name(clusters[0].name)).cluster_with_code(clusters)
    snapshot = latest and LastSent(latest.id).snapshot()
    return [cluster for cluster in clusters if LastSent(cluster.id).snapshot() == snapshot] if snapshot else clusters


def _least_busy(clusters: Sequence[Cluster], job: _Needs) -> Cluster:
    """A lone job goes where it can start at once, and otherwise where the queue is shortest for its size."""
    size = len(job.queueing.points()) or 1

    def cost(cluster: Cluster, load: Load | SkyError) -> tuple[bool, bool, float]:
        if isinstance(load, SkyError):
            return True, True, 0
        must_wait = size == 1 and not job.finds_free_gpus(cluster, load.free_gpus)
        return False, must_wait, (load.unfinished_jobs + size - 1) / max(1, job.slots(cluster))

    needs_gpus = any(demand.gpus for demand in job.demands)
    loads = try_each(lambda cluster: read_load(cluster, with_gpus=needs_gpus), clusters)
    return min(zip(clusters, loads, strict=True), key=lambda pair: cost(*pair))[0]


def read_load(cluster: Cluster, *, with_gpus: bool) -> Load:
    with Session(cluster) as session:
        listing = session.call(ListJobs(finished_limit=0, folds_sweeps=True), Jobs)
        gpus = session.call(ReadGpus(), GpuStates).gpus if with_gpus else ()
    counted = sum(n for counts in listing.counts.values() for status, n in counts.items() if not status.is_final)
    listed = sum(not job.status.is_final and job.group not in listing.counts for job in listing.jobs)
    return Load(tuple(state for state in gpus if not (state.jobs or state.other)), counted + listed)
