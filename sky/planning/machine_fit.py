"""Finds the machines in a cloud's catalog that serve a task or belong in a GPU listing, or says why none does."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from sky.model.cluster import Machine
from sky.model.errors import ResourcesUnavailableError
from sky.model.gpu_names import comparable, has_size, matches
from sky.model.reporter import Reporter
from sky.model.resources import Amount, Infra, Resources
from sky.planning.catalog import NO_GPU, Catalog, catalog_of
from sky.providers.base import GpuListing
from sky.providers.cloud.provider import Cloud

_TYPES_PER_REGION = 3
_LEAST_MEMORY_GIB = 2  # A smaller machine cannot hold Ray and a job.
# A task that gives no size gets a machine of at least this size, if there is one.
_USUAL_CPUS = 2
_USUAL_CPUS_PER_GPU = 4
_USUAL_GIB_PER_CPU = 3.5
_NAMES_SHOWN = 6
_cpus, _memory = attrgetter("cpus"), attrgetter("memory_gib")


class Place(NamedTuple):
    region: str | None
    zone: str | None


class RentedGpus(GpuListing, frozen=True, kw_only=True):
    cpus: float  # The CPUs and the memory are 0 if the cloud does not say.
    host_memory_gib: float
    zones: tuple[str, ...]


def place_of(cloud: Cloud, resources: Resources) -> Place:
    infra = resources.infra
    region, zone = (infra.part(0), infra.part(1)) if infra else (resources.region, resources.zone)
    if infra and len(infra.path) > 2:
        raise ResourcesUnavailableError(f"{infra} has too many parts. Write {cloud.name}/REGION/ZONE.")
    if region and not zone and cloud.is_zone(region):
        region, zone = None, region
    if zone and region not in (None, cloud.region_of(zone)):
        raise ResourcesUnavailableError(f"zone {zone} is not in region {region}. Correct one, or give the zone alone.")
    return Place(cloud.region_of(zone) if zone else region, zone)


def rank(machine: Machine, resources: Resources) -> tuple[float, ...]:
    """Returns a sort key that puts the cheapest machine first. Machines of unknown price come last, smallest first."""
    price = _price_of(machine, resources)
    prices = (math.inf if price is None else price, math.inf if machine.price is None else machine.price)
    return (*prices, machine.gpu_count, machine.cpus, machine.memory_gib)


def _price_of(machine: Machine, resources: Resources) -> float | None:
    return machine.spot_price if resources.use_spot else machine.price


def best_machines(cloud: Cloud, catalog: Catalog, resources: Resources) -> list[Machine]:
    """Returns the best few machines of each region. A filter that leaves no machine raises, and says why."""
    machines = _of_kind(catalog, resources)
    machines = _of_size(machines, resources)
    machines = _in_place(machines, cloud, catalog, resources)
    machines = _within_budget(machines, resources)
    refusal = None
    groups = _by_preference(machines, resources)
    # A refusal of one GPU is no reason to rent eight, so only the machines with the fewest are considered.
    for group in (group for group in groups if group[0].gpu_count <= groups[0][0].gpu_count):
        best: dict[str, list[Machine]] = {}
        for machine in sorted(group, key=lambda machine: rank(machine, resources)):
            if len(best.get(machine.region, ())) < _TYPES_PER_REGION:
                if why := cloud.refusal(resources, machine):
                    refusal = refusal or why
                else:
                    best.setdefault(machine.region, []).append(machine)
        if found := [machine for of_region in best.values() for machine in of_region]:
            return found
    raise ResourcesUnavailableError(refusal)


def rented_gpus(
    cloud: Cloud, gpu: str | None, infra: Infra, reporter: Reporter, *, all_regions: bool
) -> list[GpuListing]:
    """Lists each type of machine with GPUs in its cheapest region, or in all regions."""
    catalog, allowed = catalog_of(cloud, reporter), cloud.regions()
    region, zone = place_of(cloud, Resources(infra=infra))
    machines = catalog.machines(name for name in catalog.gpus if gpu is None or matches(gpu, name))
    cheapest: dict[object, Machine] = {}
    for machine in sorted(machines, key=lambda machine: (machine.price or math.inf, machine.region)):
        in_region = machine.region == region if region else not allowed or machine.region in allowed
        if in_region and (not zone or not machine.zones or zone in machine.zones):
            key = (machine.instance_type, machine.gpu, machine.gpu_count, all_regions and machine.region)
            cheapest.setdefault(key, machine)
    return [_listing(cloud, machine) for machine in cheapest.values()]


def _listing(cloud: Cloud, machine: Machine) -> RentedGpus:
    return RentedGpus(
        gpu=machine.gpu or "",
        count=machine.gpu_count,
        infra=f"{cloud.name}/{machine.region}",
        machine=machine.instance_type,
        memory_gib=round(machine.gpu_memory_mib / 1024, 1) if machine.gpu_memory_mib else None,
        hourly_price=machine.price if "on-demand" in cloud.markets(machine) else None,
        spot_price=machine.spot_price,
        cpus=machine.cpus,
        host_memory_gib=machine.memory_gib,
        zones=machine.zones,
    )


def _of_kind(catalog: Catalog, resources: Resources) -> list[Machine]:
    accelerator, named = resources.accelerator, resources.instance_type
    if named:
        return _of_instance_type(catalog, named, resources)
    if accelerator is None:
        return _require_any(
            catalog.machines([NO_GPU]), lambda: "its catalog has only machines with GPUs. Ask for --gpus."
        )
    types = [gpu for gpu in catalog.gpus if accelerator.type is None or matches(accelerator.type, gpu)]
    machines = _require_any(catalog.machines(types), lambda: _no_such_gpu(accelerator.type, catalog.gpus))
    machines = _of_gpu_size(machines, accelerator.type)
    return _require_any(
        [machine for machine in machines if machine.gpu_count >= accelerator.count],
        lambda: (
            f"a node has at most {max(machine.gpu_count for machine in machines)}x {accelerator.type or 'GPU'}, "
            f"not {accelerator.count:g}. Spread the job with --num-nodes."
        ),
    )


def _of_instance_type(catalog: Catalog, name: str, resources: Resources) -> list[Machine]:
    everything, wanted = catalog.machines(), resources.accelerator
    machines = _require_any(
        [machine for machine in everything if machine.instance_type == name],
        lambda: (
            f"it has no instance type {name}.{_suggestion(name, {machine.instance_type for machine in everything})}"
        ),
    )
    if wanted is None:
        return machines
    machines = _require_any(
        [m for m in machines if m.gpu and m.gpu_count >= wanted.count and matches(wanted.type or m.gpu, m.gpu)],
        lambda: (
            f"{name} comes with {_listed((f'{m.gpu}:{m.gpu_count}' if m.gpu else 'no GPU' for m in machines), 'or')}, "
            f"not {wanted}. Leave out the instance type or the GPUs."
        ),
    )
    return _of_gpu_size(machines, wanted.type)


def _of_gpu_size(machines: list[Machine], gpu_type: str | None) -> list[Machine]:
    """A machine whose GPU has no size in the catalog is taken to have the largest that is known."""
    largest = max(machine.gpu_memory_mib or 0 for machine in machines)
    return _require_any(
        [machine for machine in machines if gpu_type is None or has_size(machine.gpu_memory_mib or largest, gpu_type)],
        lambda: (
            f"its largest such GPU has {largest / 1024:.0f} GiB, "
            f"which is less than {gpu_type}. Ask for a smaller size, or for none."
        ),
    )


def _of_size(machines: list[Machine], resources: Resources) -> list[Machine]:
    if not all(machine.cpus for machine in machines):
        return machines  # The cloud checks the size of such a machine once it runs.
    if cpus := resources.cpus:
        machines = _with_amount(machines, "cpus", Amount(value=math.ceil(cpus.value), at_least=cpus.at_least), _cpus)
    if memory := resources.memory:
        return _with_amount(machines, "memory", memory, _memory)
    if ratio := resources.memory_per_cpu:
        return _require_any(
            [machine for machine in machines if machine.memory_gib >= ratio * machine.cpus],
            lambda: (
                f"such machines have at most {max(m.memory_gib / m.cpus for m in machines):.3g} GiB a CPU, "
                f"not {ratio:g}. Ask for less memory."
            ),
        )
    if resources.instance_type:
        return machines
    return _with_amount(machines, "memory", Amount(value=_LEAST_MEMORY_GIB, at_least=True), _memory)


def _with_amount(machines: list[Machine], key: str, amount: Amount, size: Callable[[Machine], float]) -> list[Machine]:
    least, most = amount.value, math.inf if amount.at_least else amount.value * 1.01  # Catalogs round sizes.
    if fitting := [machine for machine in machines if least <= size(machine) <= most]:
        return fitting
    sizes = sorted({size(machine) for machine in machines})
    if larger := next((value for value in sizes if value > amount.value), None):
        why = f"no such machine has exactly {key}: {amount}; the next has {larger:g}. Write {key}: {amount}+."
    else:
        why = f"such machines have at most {key}: {sizes[-1]:g}, not {amount}. Ask for less."
    raise ResourcesUnavailableError(why)


def _in_place(machines: list[Machine], cloud: Cloud, catalog: Catalog, resources: Resources) -> list[Machine]:
    region, zone = place_of(cloud, resources)
    allowed = cloud.regions()
    if region and allowed and region not in allowed:
        raise ResourcesUnavailableError(f"config.yaml limits it to {_listed(allowed)}. Add {region} to its `regions`.")
    if region and region not in catalog.regions:
        hint = _suggestion(region, catalog.regions) or f" It has {_listed(catalog.regions)}."
        raise ResourcesUnavailableError(f"its catalog has no {f'zone {zone}' if zone else f'region {region}'}.{hint}")
    regions = set([region] if region else allowed or catalog.regions)
    where = zone or region or (allowed and f"the regions of config.yaml ({_listed(allowed)})")
    in_regions = _require_any(
        [machine for machine in machines if machine.region in regions],
        lambda: f"such machines are not in {where}, but in {_listed(machine.region for machine in machines)}.",
    )
    if isinstance(images := resources.image_id, dict):
        in_regions = _require_any(
            [machine for machine in in_regions if machine.region in images],
            lambda: f"image_id has no image for {_listed((m.region for m in in_regions), 'or')}. Add one.",
        )
    if zone is None:
        return in_regions
    return _require_any(
        [machine for machine in in_regions if not machine.zones or zone in machine.zones],
        lambda: f"such machines are not in {zone}, but in {_listed(z for m in in_regions for z in m.zones)}.",
    )


def _within_budget(machines: list[Machine], resources: Resources) -> list[Machine]:
    if (limit := resources.max_hourly_cost) is None:
        return machines
    priced = [(price, machine) for machine in machines if (price := _price_of(machine, resources)) is not None]
    if not priced:
        raise ResourcesUnavailableError(
            "its prices are unknown, so max_hourly_cost cannot be held. Remove that, or run `sky catalog update`."
        )
    least, cheapest = min(priced, key=lambda pair: pair[0])
    return _require_any(
        [machine for price, machine in priced if price <= limit],
        lambda: (
            f"the cheapest fit, {cheapest.instance_type} in {cheapest.region}, costs ${least:.4g} an hour. "
            f"Raise max_hourly_cost from {limit:g}."
        ),
    )


def _by_preference(machines: list[Machine], resources: Resources) -> list[list[Machine]]:
    """Groups the machines, best group first: x86-64, then the fewest GPUs, then at least the usual size."""
    gpus = math.ceil(resources.accelerator.count) if resources.accelerator else 0
    usual_cpus = gpus * _USUAL_CPUS_PER_GPU or _USUAL_CPUS
    least_cpus = 0 if resources.cpus else usual_cpus
    least_gib = _USUAL_GIB_PER_CPU * min(usual_cpus, resources.cpus.value if resources.cpus else usual_cpus)
    if resources.memory or resources.memory_per_cpu:
        least_gib = 0
    groups: dict[tuple[bool, int, bool], list[Machine]] = {}
    for machine in machines:
        is_small = machine.cpus < least_cpus or machine.memory_gib < least_gib
        groups.setdefault((machine.arch != "x86_64", machine.gpu_count, is_small), []).append(machine)
    return [groups[key] for key in sorted(groups)]


def _require_any(machines: list[Machine], why: Callable[[], str]) -> list[Machine]:
    if not machines:
        raise ResourcesUnavailableError(why())
    return machines


def _no_such_gpu(wanted: str | None, types: list[str]) -> str:
    if wanted is None or not types:
        return "its catalog has no machine with GPUs."
    close = _close_matches(comparable(wanted), {comparable(name) for name in types}, n=3, cutoff=0.7)
    near = [name for name in types if comparable(name) in close or comparable(name).startswith(comparable(wanted))]
    hint = f"Did you mean {_listed(near, 'or')}?" if near else f"It has {', '.join(types)}."
    return f"it has no {wanted}. {hint}"


def _suggestion(name: str, known: Iterable[str]) -> str:
    near = _close_matches(name.lower(), known, n=1, cutoff=0.8)
    return f" Did you mean {near[0]}?" if near else ""


def _close_matches(name: str, known: Iterable[str], *, n: int, cutoff: float) -> list[str]:
    from difflib import get_close_matches  # Only a refusal needs it, so a plan does not load it.

    return get_close_matches(name, known, n=n, cutoff=cutoff)


def _listed(names: Iterable[str], word: str = "and") -> str:
    *first, last = unique = sorted(set(names))
    if len(unique) > _NAMES_SHOWN:
        first, last = unique[: _NAMES_SHOWN - 1], f"{len(unique) - _NAMES_SHOWN + 1} more"
    return f"{', '.join(first)} {word} {last}" if first else last
