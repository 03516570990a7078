"""The calls that check the places where jobs can run, list their GPUs, and change the hosts of a pool."""

import os
from collections.abc import Iterable, Mapping, Sequence

from sky.api.arguments import (
    FilePath,
    checked,
    texts,
)
from sky.api.reporter import LogReporter
from sky.api.results import (
    Diagnosis,
    GpuListing,
    HostInfo,
    RentedGpus,
    Rows,
    rows_of,
)
from sky.model.errors import InvalidInputError
from sky.operations import inventory
from sky.planning import machine_fit


@checked
def check(infra: str | Iterable[str] | None = None) -> Rows[Diagnosis]:
    """Diagnose these places, or each that is set up."""
    places = [infra] if infra is None or isinstance(infra, str) else [*texts(infra, "infra")]
    return rows_of(Diagnosis, (line for place in places for line in inventory.check(place, LogReporter())))


@checked
def list_gpus(gpu: str | None = None, *, infra: str | None = None) -> Rows[GpuListing]:
    """Return the GPUs that can be reached."""
    listings = inventory.list_gpus(gpu, infra, LogReporter())
    return Rows((RentedGpus if isinstance(one, machine_fit.RentedGpus) else GpuListing)._of(one) for one in listings)


@checked
def add_hosts(
    pool: str,
    *destinations: str | Iterable[str],
    identity_file: FilePath | None = None,
    proxy_jump: str | None = None,
    password: str | None = None,
    accelerators: Mapping[str, int] | None = None,
    secrets: Mapping[str, str] | None = None,
) -> Rows[HostInfo]:
    """Probe hosts, each `[user@]host[:port]`, and add them to a pool in config.yaml and to its clusters."""
    from sky.operations.clusters.hosts import join_clusters  # It loads the installer.

    settings: dict[str, object] = {
        "identity_file": None if identity_file is None else os.fspath(identity_file),
        "proxy_jump": proxy_jump,
        "password": password,
        "accelerators": None if accelerators is None else dict(accelerators),
    }
    values = dict(zip(texts(secrets or {}, "secrets"), texts((secrets or {}).values(), "secrets"), strict=True))
    added = inventory.add_hosts(pool, _hosts(destinations), settings, LogReporter())
    join_clusters(added[0].pool, [host.host for host in added], values, LogReporter())
    return rows_of(HostInfo, added)


@checked
def list_hosts() -> Rows[HostInfo]:
    """Return the hosts of every pool, without contacting them."""
    return rows_of(HostInfo, inventory.list_hosts())


@checked
def remove_hosts(pool: str, *destinations: str | Iterable[str]) -> None:
    """Remove these hosts from a pool, or with none the whole pool. Their running jobs finish first."""
    from sky.operations.clusters import hosts  # It loads the installer.

    hosts.remove_hosts(pool, _hosts(destinations), LogReporter())


@checked
def drain_hosts(pool: str, *destinations: str | Iterable[str]) -> None:
    """Let the jobs on these hosts finish, and start no more there."""
    from sky.operations.clusters import hosts  # It loads the installer.

    hosts.drain_hosts(pool, _hosts(destinations), LogReporter())


@checked
def resume_hosts(pool: str, *destinations: str | Iterable[str]) -> None:
    """Let jobs start on these drained hosts again."""
    from sky.operations.clusters import hosts  # It loads the installer.

    hosts.resume_hosts(pool, _hosts(destinations), LogReporter())


def _hosts(destinations: Sequence[str | Iterable[str]]) -> list[str]:
    hosts = [host for one in destinations for host in ([one] if isinstance(one, str) else texts(one, "destinations"))]
    if destinations and not hosts:  # An empty list must not come to mean the whole pool.
        raise InvalidInputError("destinations is an empty list. Name at least one host.")
    return hosts
