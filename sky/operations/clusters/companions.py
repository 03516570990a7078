"""Finds the hosts of a split pool that a cluster and its companions still lack, and what a launch owes them."""

from collections.abc import Sequence
from itertools import count
from typing import cast

from msgspec import structs

from sky.model.cluster import Cluster, Host, Offer
from sky.model.companions import companion_name
from sky.model.reporter import Reporter
from sky.model.task import Task
from sky.operations.clusters.hosts import without_refusals
from sky.providers.pool.provider import PoolProvider
from sky.providers.registry import provider
from sky.state.locks import cluster_lock
from sky.state.lookup import cluster_by_id


def missing_companions(clusters: Sequence[Cluster], reporter: Reporter) -> dict[str, Offer]:
    """Returns a name and an offer for each group of hosts that none of these clusters could take."""
    main, pool = clusters[0], cast("PoolProvider", provider(clusters[0].offer.provider))
    roster = [entry for cluster in clusters for entry in cluster.offer.roster]
    taken = {str(entry.host) for entry in roster if entry.is_member and entry.node}
    left_out = set(main.offer.cut_off) - taken
    if not (hosts := [host for host in pool.configured_hosts(main.offer) if str(host) in left_out] if left_out else []):
        return {}
    used = {cluster.name for cluster in clusters}
    names = (name for number in count(1) if (name := companion_name(main.name, number)) not in used)
    return dict(zip(names, pool.offers_for_groups(main.offer, hosts, reporter), strict=False))


def forget_refusals(main: Cluster, hosts: Sequence[Host], reporter: Reporter) -> None:
    """`sky status` stops saying that these hosts could not join, now that companions have them."""
    with cluster_lock(main.name, reporter):
        without_refusals(cluster_by_id(main.id), hosts)


def preparation_of(task: Task) -> Task:
    """Returns the part of a task that every host of the pool gets, whichever of them runs its command."""
    sizes = dict.fromkeys(("accelerator", "cpus", "memory", "memory_per_cpu"))
    resources = (structs.replace(one, **sizes) for one in task.resources)
    name = f"{task.name}-setup" if task.name else "setup"
    return structs.replace(task, name=name, run=None, framework=None, num_nodes=1, resources=tuple(resources))
