"""What the user can reach: providers, their GPUs and catalogs, and the hosts in config.yaml."""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from sky.model.cluster import Host, HostState
from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpu_names import matches
from sky.model.gpus import count_by_type
from sky.model.reporter import Reporter
from sky.model.resources import ANY, Infra
from sky.planning.catalog import Catalog, cached_catalog, cloud_named, cloud_names, fetch_catalog
from sky.planning.choose import check_config
from sky.planning.machine_fit import RentedGpus, rented_gpus
from sky.providers.base import Diagnosis, GpuListing, OfferSource
from sky.providers.registry import PROVIDERS, pool_editor, provider
from sky.remote.parallel import do_each, try_each
from sky.state.config import set_enabled
from sky.state.drained import drained_hosts
from sky.state.lookup import live_clusters
from sky.task.resources import parse_infra


def check(infra: str | None, reporter: Reporter) -> list[Diagnosis]:
    """Diagnoses one place or all. It also enables each cloud that works, and disables each that does not."""
    named = _named_place(infra)
    wanted = [named] if named else _places_set_up()
    possible = [name for name in PROVIDERS if name in cloud_names() or provider(name).has_credentials()]
    others = [] if named else [place for name in possible if (place := Infra(provider=name)) not in wanted]
    found = do_each(lambda place: _check(place, reporter, is_wanted=place in wanted), wanted + others)
    return [line for lines in found for line in lines]


def check_deeply(infra: str | None, reporter: Reporter) -> list[Diagnosis]:
    """Runs the plain check, and then a test job at each HPC site that passes it."""
    from sky.operations.clusters.site_check import check_compute_node  # It loads all that a launch needs.

    named = _named_place(infra)
    if named is None or PROVIDERS[named.provider].kind != "site":
        raise InvalidInputError("--deep submits a job to an HPC site, so name one: sky check slurm --deep")
    lines = check(infra, reporter)
    failing = {line.infra for line in lines if line.level in ("error", "off")}
    sites = [site.split("/")[1] for site in dict.fromkeys(line.infra for line in lines) if site not in failing]
    places = [structs.replace(named, path=(site, *named.path[1:])) for site in sites]
    # One at a time, so that Ctrl-C cancels the job that is waiting.
    return lines + [line for place in places for line in check_compute_node(place, reporter)]


def list_gpus(
    gpu: str | None, infra: str | None, reporter: Reporter, *, all_regions: bool = False, region: str | None = None
) -> list[GpuListing]:
    """Lists the user's own GPUs first. `gpu` is a type, or TYPE:COUNT for the machines with at least that many."""
    named = _named_place(infra)
    places = [named] if named else _places_set_up()
    if region:
        clouds = [place for place in places if place.provider in cloud_names()]
        places = [structs.replace(place, path=(region, *place.path[1:])) for place in clouds]
    gpu, least = _type_and_count(gpu)
    results = try_each(lambda place: _gpus_of(place, gpu, reporter, all_regions), places)
    listings: list[GpuListing] = []
    for place, result in zip(places, results, strict=True):
        if not isinstance(result, SkyError):
            listings += [listing for listing in result if listing.count >= least]
        elif named or place.provider not in cloud_names():
            raise result
        else:
            reporter.warn(f"{place.provider} is left out: {result}")
    own = [listing for listing in listings if not isinstance(listing, RentedGpus)]
    rented = [listing for listing in listings if isinstance(listing, RentedGpus)]
    return [*own, *sorted(rented, key=lambda one: (one.gpu, one.count, one.hourly_price or math.inf, one.cpus))]


def _check(place: Infra, reporter: Reporter, *, is_wanted: bool) -> list[Diagnosis]:
    name = place.provider
    lines = _check_cloud(place, reporter) if name in cloud_names() else provider(name).check(place, reporter)
    return [structs.replace(line, level="off") if line.level == "error" and not is_wanted else line for line in lines]


def _check_cloud(place: Infra, reporter: Reporter) -> list[Diagnosis]:
    name = place.provider
    try:
        lines = provider(name).check(place, reporter)
    except SkyError as error:
        lines = [Diagnosis(name, "access", "error", str(error))]
    works = not any(line.level == "error" for line in lines)
    if works or not place.path:  # Trouble in one region says nothing of the others.
        set_enabled(name, works)
    return lines


def _gpus_of(place: Infra, gpu: str | None, reporter: Reporter, all_regions: bool) -> list[GpuListing]:
    if isinstance(source := provider(place.provider), OfferSource):
        return [found for found in source.list_gpus(place, reporter) if gpu is None or matches(gpu, found.gpu)]
    return rented_gpus(cloud_named(place.provider), gpu, place, reporter, all_regions=all_regions)


def _type_and_count(gpu: str | None) -> tuple[str | None, int]:
    name, colon, count = (gpu or "").rpartition(":")
    if not (colon and count.isdecimal()):
        return gpu, 0
    return None if name in ("", ANY) else name, int(count)


def _named_place(infra: str | None) -> Infra | None:
    check_config()
    return parse_infra(infra) if infra else None


def _places_set_up() -> list[Infra]:
    return [Infra(provider=name) for name in PROVIDERS if provider(name).is_set_up()]


class CatalogSummary(Struct, frozen=True, kw_only=True):
    cloud: str
    machines: int  # Each kind counts once for each of its regions.
    regions: tuple[str, ...]
    gpus: tuple[str, ...]
    file: str | None  # The catalog was imported from this file, or fetched if it is None.
    updated_at: float


def update_catalog(cloud: str | None, file: str | None, reporter: Reporter) -> list[CatalogSummary]:
    """Imports `file`, or else fetches the catalog of the named cloud or of every enabled one."""
    check_config()
    cloud = cloud_named(cloud.lower()).name if cloud else None
    if file:
        from sky.planning.price_list import import_catalog  # `sky --help` loads this module.

        catalogs = [import_catalog(cloud, file, reporter)]
    else:
        catalogs = _fetch([cloud] if cloud else _enabled_clouds(), reporter)
    for catalog in catalogs:
        if not cloud_named(catalog.cloud).is_set_up():
            reporter.note(f"Plans use {catalog.cloud} only when it is named, until `sky check` enables it.")
    return [_summary(catalog) for catalog in catalogs]


def list_catalogs() -> list[CatalogSummary]:
    return [_summary(catalog) for catalog in map(cached_catalog, cloud_names()) if catalog]


def _enabled_clouds() -> list[str]:
    if names := [name for name in cloud_names() if cloud_named(name).is_set_up()]:
        return names
    raise InvalidInputError(
        f"No cloud is enabled. Run `sky check`, name one ({', '.join(cloud_names())}), or import --from FILE.csv."
    )


def _fetch(names: list[str], reporter: Reporter) -> list[Catalog]:
    results = dict(zip(names, try_each(lambda name: fetch_catalog(cloud_named(name), reporter), names), strict=True))
    updated = [result for result in results.values() if isinstance(result, Catalog)]
    if failures := [f"The catalog of {name} was not updated: {r}" for name, r in results.items() if r not in updated]:
        raise SkyError("\n".join([*failures, *(f"That of {catalog.cloud} was." for catalog in updated)]))
    return updated


def _summary(catalog: Catalog) -> CatalogSummary:
    return CatalogSummary(
        cloud=catalog.cloud,
        machines=catalog.size,
        regions=catalog.regions,
        gpus=tuple(catalog.gpus),
        file=catalog.file,
        updated_at=catalog.updated_at,
    )


class HostInfo(Struct, frozen=True, kw_only=True):
    pool: str
    host: str
    gpus: dict[str, int] | None  # It is None until the host has been probed.
    problems: tuple[str, ...] = ()
    state: str = "active"  # The others are "drained" and "absent".


def add_hosts(pool: str, hosts: Sequence[str], settings: dict[str, object], reporter: Reporter) -> list[HostInfo]:
    """Probes the hosts and adds them to the pool. With no hosts, `pool` names the host too."""
    if not hosts:
        hosts, pool = [pool], pool.rpartition("@")[2].partition(":")[0]
    return [
        HostInfo(pool=pool, host=str(host), gpus=count_by_type(inventory.gpus), problems=inventory.problems)
        for host, _, inventory in pool_editor().add(pool, hosts, settings, reporter)
    ]


def list_hosts() -> list[HostInfo]:
    """Lists the hosts without contacting them. Their GPUs are those declared, or those that a live cluster found."""
    editor, clusters = pool_editor(), live_clusters()
    known = {
        host: node.gpus
        for cluster in clusters
        for host, node in zip(cluster.offer.hosts, cluster.offer.nodes, strict=False)
    }

    def infos(pool: str, hosts: Sequence[Host]) -> Iterator[HostInfo]:
        infra = editor.infra(pool)
        rosters = (cluster.offer.roster for cluster in clusters if f"{cluster.offer.infra}/".startswith(f"{infra}/"))
        members = {str(entry.host): entry for roster in rosters for entry in roster if entry.may_stay}
        drained = drained_hosts(infra)
        # A cluster may have a host that another client added.
        for name, host in ({str(host): host for host in hosts} | {n: e.host for n, e in members.items()}).items():
            entry, devices = members.get(name), known.get(host, host.gpus)
            state = entry.state if entry else HostState.DRAINED if name in drained else HostState.ACTIVE
            yield HostInfo(
                pool=pool,
                host=name,
                gpus=None if devices is None else count_by_type(devices),
                state="absent" if entry and entry.is_absent and state == HostState.ACTIVE else state.value,
            )

    return [info for pool, hosts in editor.pools().items() for info in infos(pool, hosts)]
