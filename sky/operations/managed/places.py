"""The places where a managed job may run, in the order in which it prefers them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Cluster, Offer
from sky.model.errors import ResourcesUnavailableError
from sky.model.fit import why_never_fits
from sky.model.host_names import why_not_among
from sky.model.reporter import Reporter
from sky.model.resources import Autostop
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.operations.jobs.fit import demands_of
from sky.operations.managed.host import LOCAL_CONTROLLER
from sky.state.lookup import live_clusters
from sky.task.options import Queueing

# With this, a cluster outlives neither its job nor, for long, its controller.
AUTODOWN = Autostop(idle_minutes=10, down=True, wait_for="jobs")


class ManagedPlace(NamedTuple):
    """A pool, a site, or the clouds together, so that one offer's error can rule out others."""

    offers: tuple[Offer, ...]

    @property
    def first(self) -> Offer:
        return self.offers[0]

    def has(self, offer: Offer) -> bool:
        """Whether a cluster with this offer is one of this place's."""
        if self.first.is_ephemeral:  # Machines are not compared, since their prices change.
            return any((one.provider, one.request) == (offer.provider, offer.request) for one in self.offers)
        # Each group of a split pool is a place of its own.
        is_in_group = not self.first.cut_off or not set(map(str, offer.hosts)).isdisjoint(map(str, self.first.hosts))
        return offer.infra == self.first.infra and is_in_group


def places_of(offers: Sequence[Offer]) -> list[ManagedPlace]:
    groups = groupby(offers, key=lambda offer: offer.paid or (offer.infra, offer.cut_off))
    return [ManagedPlace(tuple(group)) for _, group in groups]


def candidates(
    task: Task, max_cost: float | None, reporter: Reporter, queueing: Queueing, avoid: str | None = None
) -> list[Offer]:
    """Returns one or more offers, in the order in which to try them. The region `avoid` comes last among its kind."""
    if len(task.resources) == 1:
        for cluster in running_clusters(task, Queueing()):
            is_its_place = cluster.offer.is_pool and cluster.offer.infra == str(task.resources[0].infra)
            if is_its_place and not cluster.offer.cut_off and not _why_lacks_hosts(cluster.offer, queueing):
                return [structs.replace(cluster.offer, warnings=())]  # Those were true when the cluster started.
    # A job whose only place is running need not load planning, nor ask any host.
    from sky.operations.clusters.plan import why_impossible
    from sky.planning.choose import choose

    offers, refusals = [], []
    for offer in choose(task, "", reporter, dryrun=False, every_tier=True):
        if why := why_impossible(offer, AUTODOWN):
            refusals.append(f"A managed job's cluster must be able to end by itself. {why}")
        elif why := _why_lacks_hosts(offer, queueing):
            refusals.append(why)
        elif offer.paid and max_cost is not None and offer.hourly_price is None:
            refusals.append(f"{offer.provider} has no price to hold --max-cost against; see `sky catalog update`.")
        else:
            offers.append(offer)
    if not offers:
        raise ResourcesUnavailableError("\n".join(dict.fromkeys(refusals)))

    def preference(offer: Offer) -> tuple[int, bool]:
        if task.ordered and offer.request in task.resources:
            tier = task.resources.index(offer.request)
        elif offer.paid:
            tier = 2 if offer.request.use_spot else 3
        else:
            tier = 1 if offer.in_allocation else 0
        return tier, region_of(offer) == avoid

    return sorted(offers, key=preference)


def _why_lacks_hosts(offer: Offer, queueing: Queueing) -> str | None:
    """A cluster refuses a job that names a host which it lacks, and a rented one would have been paid for by then."""
    if not (queueing.hosts or queueing.exclude_hosts):
        return None
    if not offer.is_pool:
        return f"--host and --exclude-host name the hosts of a pool, which {offer.provider} is not. Leave them out."
    return why_not_among(queueing.hosts, queueing.exclude_hosts, offer)


def region_of(offer: Offer) -> str:
    return "/".join(offer.infra.split("/")[:2])


def running_clusters(task: Task, queueing: Queueing) -> Iterator[Cluster]:
    """Yields the clusters that are up and large enough for the task, the oldest first."""
    for cluster in sorted(live_clusters(), key=lambda cluster: cluster.launched_at):
        is_open = cluster.status == ClusterStatus.UP and not cluster.teardown and not cluster.runs_release_1
        # The ids of a controller's cluster are those of the managed jobs, which should have no gaps.
        is_controllers = cluster.name == LOCAL_CONTROLLER or cluster.controls_jobs
        fits = why_never_fits(demands_of(task, queueing), task.num_nodes, cluster.offer.nodes) is None
        if is_open and fits and not is_controllers:
            yield cluster
