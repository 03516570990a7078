"""Works out what a task needs on each node, and refuses a task that could never run on its cluster."""

from sky.model.cluster import Cluster
from sky.model.demand import Demand, demand_of
from sky.model.errors import ResourcesUnavailableError
from sky.model.fit import why_never_fits
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.state.lookup import with_companions
from sky.task.options import Queueing


def demands_of(task: Task, queueing: Queueing) -> tuple[Demand, ...]:
    return tuple(dict.fromkeys(demand_of(resources, queueing.gpu_memory_gib) for resources in task.resources))


def require_fit(cluster: Cluster, demands: tuple[Demand, ...], num_nodes: int) -> None:
    if cluster.offer.in_allocation and cluster.status != ClusterStatus.UP:
        # Until an allocation is granted, only its number of GPUs is certain.
        demands = tuple(Demand(gpus=demand.gpus, cpus=0) for demand in demands)
    why = why_never_fits(demands, num_nodes, cluster.offer.nodes)
    if why and cluster.offer.roster:
        from sky.operations.clusters.roster import why_never_fits_pool  # A job that fits need not load it.

        why = why_never_fits_pool(cluster, demands, num_nodes)
    if why:
        lines = [f"{cluster.name}: {why}", *(cluster.offer.warnings if cluster.offer.is_pool else ())]
        if cluster.offer.hosts and not (cluster.offer.in_allocation or cluster.offer.roster):
            lines.append("If its hosts have changed since it started, `sky stop` and `sky start` probe them again.")
        raise ResourcesUnavailableError(" ".join(lines))


def cluster_for_job(cluster: Cluster, task: Task, queueing: Queueing, reporter: Reporter) -> Cluster:
    """Returns the cluster itself, or the companion that suits the task better."""
    if not cluster.offer.roster or cluster.ended_at or len(clusters := with_companions(cluster.name)) == 1:
        return cluster
    from sky.operations.jobs.routing import choose_cluster  # Most clusters have no companions.

    return choose_cluster(clusters, task, demands_of(task, queueing), queueing, reporter)
