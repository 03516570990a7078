"""Searches a cloud's regions, and rebuilds the record of a cluster that is found there."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar

from sky.model.cluster import Cluster, Machine, Offer
from sky.model.demand import Capacity
from sky.model.errors import SkyError
from sky.model.gpu_names import declared_gpus
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.states import ClusterStatus
from sky.remote.parallel import try_each

T = TypeVar("T")


def search_regions(
    regions: Sequence[str], search: Callable[[str], list[T]], step: str, reporter: Reporter
) -> tuple[list[T], dict[str, SkyError]]:
    """Searches in parallel. Returns what was found and each failed region's error, or raises if all regions fail."""
    found: list[T] = []
    failures: dict[str, SkyError] = {}
    finished = count(1)

    def search_and_report(region: str) -> list[T]:
        try:
            return search(region)
        finally:
            reporter.progress(f"{next(finished)} of {len(regions)} regions")

    reporter.step(step)
    results = try_each(search_and_report, regions)
    for region, result in zip(regions, results, strict=True):
        if isinstance(result, SkyError):
            failures[region] = result
        else:
            found += result
    if failures and len(failures) == len(regions):
        raise failures[regions[0]]
    return found, failures


def recovered_offer(cloud: str, zone: str, machine: Machine, size: int, request: Resources, **details: Any) -> Offer:
    """The offer that `size` nodes of this machine were launched with."""
    gpus = declared_gpus({machine.gpu: machine.gpu_count}) if machine.gpu else ()
    nodes = (Capacity(machine.cpus, machine.memory_gib, gpus),) * size
    return Offer(
        infra=f"{cloud}/{machine.region}/{zone}", nodes=nodes, machine=machine, request=request, details=details
    )


def recovered_cluster(
    offer: Offer, *, cluster_id: str, name: str, launched_at: float, account: str | None, owner: str | None
) -> Cluster:
    """The record of a cluster that was found by its tags. The caller adds its status and its provider state."""
    return Cluster(
        id=cluster_id,
        name=name,
        status=ClusterStatus.INIT,
        offer=offer,
        launched_at=launched_at,
        account=account,
        owner=owner,
        has_been_up=True,  # Its disks may hold results, so it must not be treated as an abandoned launch.
    )
