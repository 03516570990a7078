"""Estimates what rented clusters have cost, and says when a failure leaves one costing more."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from sky.model.cluster import Cluster, price_in_words
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.state.lookup import all_clusters, find_cluster


class ClusterCost(Struct, frozen=True, kw_only=True):
    """What a cluster has cost, in US dollars for all its nodes. Disks and traffic are not counted."""

    name: str
    status: ClusterStatus
    infra: str
    instance_type: str | None
    use_spot: bool
    resources: list[dict[str, int]]
    launched_at: float
    ended_at: float | None
    seconds: float  # The cluster was paid for this long.
    hourly_price: float | None
    cost: float | None  # This is None if a price was unknown.
    is_upper_bound: bool  # The cluster shut down unobserved, and its cloud does not say when.


def cost_report() -> list[ClusterCost]:
    """Returns every cluster that was ever paid for, the latest first."""
    now = time.time()
    return [_cost_of(cluster, now) for cluster in reversed(all_clusters()) if cluster.rentals]


def spent_on(cluster: Cluster) -> float:
    return sum(seconds / 3600 * (price or 0) for seconds, price in _spans(cluster, time.time()))


@contextmanager
def telling_of_cost(name: str, reporter: Reporter) -> Iterator[None]:
    """Surrounds a launch or start. If that fails or is interrupted, it says what the nodes that it left on cost."""
    began_at = time.time()
    try:
        yield
    except BaseException:
        cluster = find_cluster(name)
        if cluster and (cluster.status != ClusterStatus.UP or any(r.began_at >= began_at for r in cluster.rentals)):
            warn_of_cost(cluster, reporter)
        raise


def warn_of_cost(cluster: Cluster, reporter: Reporter) -> None:
    if not cluster.offer.paid or cluster.status.is_off:
        return
    name, price = cluster.name, price_in_words(cluster.offer.hourly_price)
    if cluster.status != ClusterStatus.UP:
        reporter.warn(f"Nodes of {name} may be on, at {price}. Launching again resumes; `sky down {name}` ends them.")
    else:
        until = f", until it has been idle for {cluster.autostop.idle_minutes} minutes" if cluster.autostop else ""
        reporter.warn(f"Cluster {name} is still on, at {price}{until}. `sky down {name}` ends it.")


def _spans(cluster: Cluster, now: float) -> list[tuple[float, float | None]]:
    """Returns the seconds and the hourly price of each rental."""
    return [
        (max(0, (rental.ended_at or cluster.ended_at or now) - rental.began_at), rental.hourly_price)
        for rental in cluster.rentals
    ]


def _cost_of(cluster: Cluster, now: float) -> ClusterCost:
    spans = _spans(cluster, now)
    costs = [seconds / 3600 * price for seconds, price in spans if price is not None]
    offer = cluster.offer
    return ClusterCost(
        name=cluster.name,
        status=cluster.status,
        infra=cluster.rentals[-1].infra,
        instance_type=offer.machine.instance_type if offer.machine else None,
        use_spot=bool(offer.request.use_spot),
        resources=offer.resources,
        launched_at=cluster.launched_at,
        ended_at=cluster.ended_at,
        seconds=sum(seconds for seconds, _ in spans),
        hourly_price=cluster.rentals[-1].hourly_price,
        cost=sum(costs) if len(costs) == len(spans) else None,
        is_upper_bound=any(rental.end_is_unknown for rental in cluster.rentals),
    )
