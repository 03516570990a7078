"""The machines that Compute Engine sells, the zones that have them, and their prices."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import structs

from sky.model.cluster import Machine, Offer
from sky.model.reporter import Reporter
from sky.providers.cloud.provider import FetchedMachines, machine_of
from sky.providers.gcp import api, hardware
from sky.providers.gcp.api import GcpError
from sky.remote.parallel import try_each

_STEP = "Fetching machines and prices from GCP"
_HOURS_A_MONTH = 730
_SPOT = r"(?:Spot )?(?:Preemptible )?"
_PLACE = r"(?: attached to (?:Spot )?Preemptible VMs)?(?: running)?(?: in .+)?"
_CORE_OR_RAM = re.compile(
    rf"{_SPOT}(?:(?P<series>[A-Z]\d\w*)(?: AMD| Arm| Intel| Predefined| Memory-optimized)? Instance"
    rf"|(?P<old_name>Compute optimized|Memory-optimized)(?: Instance)?) (?P<part>Core|Ram) running in .+"
)
_GPU = re.compile(
    rf"{_SPOT}(?:A4X? )?(?P<model>(?:Nvidia )?(?:Tesla )?(?:[A-Z]+\d+|RTX (?:(?i:PRO) )?6000)(?: \d+GB| Plus| Mega)*)"
    rf"(?: GPU| \(1 gpu slice\))?{_PLACE}"
)
_LOCAL_DISK = re.compile(rf"SSD backed Local Storage{_PLACE}")
_OLD_NAMES = {"Compute optimized": "c2", "Memory-optimized": "m1"}
_BILLED_AS = {"a3-megagpu": "a3plus", "a3-ultragpu": "a3ultra"}
_PRICED_BY_GPU = ("a4", "a4x")  # The price of each GPU includes its share of the rest of the machine.

# Rates are in US dollars an hour. The key is the part, the region, and whether the rate is for spot.
Rates = dict[tuple[str, str, bool], float]
_LOCAL_DISK_GIB = 375


def fetch_rates(reporter: Reporter) -> Rates:
    rates: Rates = {}
    for sku in _skus(reporter):
        usage, description = sku.get("category", {}).get("usageType"), sku.get("description", "")
        if (part := _part_sold(description)) and usage in ("OnDemand", "Preemptible") and (rate := _hourly_rate(sku)):
            is_spot = usage == "Preemptible" or "Preemptible" in description  # Some spot SKUs are filed as OnDemand.
            rates.update({(part, region, is_spot): rate for region in sku.get("serviceRegions", ())})
    return rates


def price_of(machine: Machine, local_disk_gib: int, rates: Rates, *, spot: bool) -> float | None:
    """Adds up the prices of a machine's parts. Returns None if any part has no price."""
    name, series = machine.instance_type, hardware.series_of(machine.instance_type)
    variant = _BILLED_AS.get(name.rpartition("-")[0])
    if variant and (f"{variant} core", machine.region, spot) in rates:
        series = variant
    amounts: dict[str, float] = {f"{machine.gpu}{' mega' * (variant == 'a3plus')}": machine.gpu_count}
    if series not in _PRICED_BY_GPU:
        amounts[f"{series} core"] = hardware.SHARED_CORES.get(name, machine.cpus)
        amounts[f"{series} ram"] = machine.memory_gib
        amounts["local disk"] = local_disk_gib
    try:
        return round(sum(rates[part, machine.region, spot] * amount for part, amount in amounts.items() if amount), 6)
    except KeyError:
        return None


def _skus(reporter: Reporter) -> Iterator[dict[str, Any]]:
    token, count = None, 0
    while True:
        page = api.price_page(5000, token)
        yield from page.get("skus", ())
        count += len(page.get("skus", ()))
        reporter.progress(f"{count:,} prices read")
        if not (token := page.get("nextPageToken")):
            return


def _part_sold(description: str) -> str | None:
    """The part that a SKU sells, or None for commitments, reservations, custom shapes, sole tenancy and the rest."""
    if found := _CORE_OR_RAM.fullmatch(description):
        return f"{found['series'] or _OLD_NAMES[found['old_name']]} {found['part']}".lower()
    if found := _GPU.fullmatch(description):
        model = found["model"].replace("RTX 6000", "RTX PRO 6000")
        return hardware.gpu_of(model) + " mega" * ("Plus" in model or "Mega" in model)
    return "local disk" if _LOCAL_DISK.fullmatch(description) else None


def _hourly_rate(sku: dict[str, Any]) -> float | None:
    try:
        expression = sku["pricingInfo"][-1]["pricingExpression"]
        price = expression["tieredRates"][-1]["unitPrice"]
    except (KeyError, IndexError):
        return None
    rate = int(price.get("units", 0)) + int(price.get("nanos", 0)) / 1e9
    return rate / _HOURS_A_MONTH if expression.get("usageUnit", "").endswith("mo") else rate


class _Listing(NamedTuple):
    zone: str
    machine: Machine
    local_disk_gib: int = 0


def fetch_machines(regions: tuple[str, ...] | None, reporter: Reporter) -> FetchedMachines:
    reporter.step(_STEP)
    silent: set[str] = set()
    zones_of: defaultdict[tuple[Machine, int], list[str]] = defaultdict(list)
    rates: Rates = {}

    def list_machines() -> None:
        for zone, machine, local_disk_gib in _on_sale(regions, silent):
            zones_of[machine, local_disk_gib].append(zone)

    reads: list[Callable[[], None]] = [list_machines, lambda: rates.update(fetch_rates(reporter))]
    listing_error, price_error = try_each(lambda read: read(), reads)
    if listing_error:
        raise listing_error
    incomplete = {zone.rpartition("-")[0] for zone in silent}
    incomplete &= set(regions or incomplete)
    if incomplete:
        reporter.warn(f"The catalog may lack machines: zones of {', '.join(sorted(incomplete))} did not answer.")
    if price_error:
        reporter.warn(f"GCP's prices are unknown. {price_error}")
    if isinstance(price_error, GcpError) and price_error.is_transient:
        incomplete.update(machine.region for machine, _ in zones_of)
    machines = [
        structs.replace(
            machine,
            zones=tuple(sorted(its_zones)),
            price=price_of(machine, local_disk_gib, rates, spot=False),
            spot_price=price_of(machine, local_disk_gib, rates, spot=True),
        )
        for (machine, local_disk_gib), its_zones in zones_of.items()
    ]
    return FetchedMachines(machines, tuple(sorted(incomplete)))


def zones(offer: Offer) -> list[str]:
    wanted = machine_of(offer)
    found = _on_sale((wanted.region,), set(), wanted.instance_type)
    if hardware.attaches_gpus(wanted):
        found = (each for each in found if (each.machine.gpu, each.machine.gpu_count) == (wanted.gpu, wanted.gpu_count))
    return sorted({each.zone for each in found})


def _on_sale(regions: tuple[str, ...] | None, silent: set[str], name: str | None = None) -> Iterator[_Listing]:
    """Lists each machine in each zone. An N1 appears once more for each set of GPUs that can be attached to it."""
    project = api.project()
    attachable: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
    if name is None or hardware.series_of(name) == "n1":
        for zone, accelerator in api.across_zones(project, "acceleratorTypes", "", silent):
            if accelerator["name"] in hardware.attachable_types() and _is_current(accelerator):
                attachable[zone].append(accelerator)
    in_regions = f'zone eq ".*({"|".join(regions)})-[a-z0-9]+"' if regions else ""
    condition = f'name = "{name}"' if name else in_regions
    for zone, kind in api.across_zones(project, "machineTypes", condition, silent):
        region = zone.rpartition("-")[0]
        if (regions and region not in regions) or not _is_current(kind) or not _can_run_our_nodes(kind):
            continue
        machine = Machine(
            instance_type=kind["name"],
            region=region,
            cpus=kind["guestCpus"],
            memory_gib=kind["memoryMb"] / 1024,
            arch=hardware.arch_of(kind["name"]),
        )
        for built_in in kind.get("accelerators", ()):
            machine = _with_gpus(machine, built_in["guestAcceleratorType"], built_in["guestAcceleratorCount"])
        yield _Listing(zone, machine, kind.get("bundledLocalSsds", {}).get("partitionCount", 0) * _LOCAL_DISK_GIB)
        for accelerator in attachable[zone] if hardware.series_of(kind["name"]) == "n1" else ():
            for count in range(1, accelerator["maximumCardsPerInstance"] + 1):
                if hardware.attached_type(with_gpus := _with_gpus(machine, accelerator["name"], count)):
                    yield _Listing(zone, with_gpus)


def _with_gpus(machine: Machine, accelerator_type: str, count: int) -> Machine:
    gpu = hardware.gpu_of(accelerator_type)
    return structs.replace(machine, gpu=gpu, gpu_count=count, gpu_memory_mib=hardware.gpu_memory_mib(gpu))


def _is_current(kind: dict[str, Any]) -> bool:
    return kind.get("deprecated", {}).get("state") in (None, "ACTIVE")


def _can_run_our_nodes(kind: dict[str, Any]) -> bool:
    """TPUs and fractions of a GPU need images of their own."""
    whole_gpus = all(
        each["guestAcceleratorType"].startswith("nvidia") and each.get("guestAcceleratorCount")
        for each in kind.get("accelerators", ())
    )
    return whole_gpus and not kind["name"].startswith(("ct", "tpu")) and kind["name"] not in hardware.GPU_SLICES
