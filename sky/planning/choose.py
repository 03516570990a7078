"""Chooses the offers that fit a task, and the order in which they are tried as errors rule some of them out."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Machine, Offer
from sky.model.demand import Capacity
from sky.model.errors import InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.gpu_names import declared_gpus
from sky.model.gpus import Gpu
from sky.model.reporter import Reporter
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.planning.catalog import Catalog, cached_catalog, catalog_of, cloud_named, cloud_names
from sky.planning.machine_fit import best_machines, place_of, rank
from sky.providers.base import OfferRequest, Offers, OfferSource
from sky.providers.cloud.provider import Cloud, ProvisionError
from sky.providers.registry import FALLBACK, PROVIDERS, provider
from sky.remote.parallel import do_each
from sky.state.config import SECTION, check_sections, is_enabled

# An error of each scope rules out the offers whose infra starts with this many of the same parts.
_DEPTH = {"cloud": 1, "region": 2, "zone": 3}


def check_config() -> None:
    check_sections([*PROVIDERS, SECTION, "jobs"])


def choose(
    task: Task, cluster_name: str, reporter: Reporter, *, dryrun: bool, every_tier: bool = False, without: str = ""
) -> list[Offer]:
    """Returns the offers that fit, in the order in which to try them. Raises if there are none.

    If the first offer costs nothing, no paid offer follows it. The exceptions are `every_tier`, which asks for all,
    and a dry run, which compares with the catalogs that are already cached. `without` names a provider to leave out.
    """
    check_config()
    alternatives = _with_claimed_place(_in_known_places(task, reporter), cluster_name)
    market = Market(task, reporter)
    offers: list[Offer] = []
    refusals: list[str] = []

    def add(found: Offers) -> None:
        offers.extend(found.fitting)
        refusals.extend(found.refusals)

    def is_decided() -> bool:
        return bool(offers) and not offers[0].paid and not every_tier

    def is_worth_asking(name: str) -> bool:
        # Whether pods can be had shows only when they are made, so their later alternatives are kept for failover.
        return not is_decided() or (offers[0].in_pods and offers[0].provider == name)

    for tier in [(one,) for one in alternatives] if task.ordered else [alternatives]:
        wanted = _providers_for(tier)
        wanted.pop(without, None)
        clouds = {name: wanted.pop(name) for name in cloud_names() if name in wanted}
        for name in list(clouds) if task.volumes else ():
            if why := provider(name).why_no_volumes():
                refusals.append(f"{name}: {why}")
                del clouds[name]
        for name, allowed in wanted.items():
            if is_worth_asking(name) and isinstance(source := provider(name), OfferSource):
                offer_request = OfferRequest(task=task, alternatives=allowed, cluster_name=cluster_name, dryrun=dryrun)
                add(source.offers(offer_request, reporter))
        if dryrun or not is_decided():
            add(market.offers(clouds, may_fetch=not is_decided()))
    if not offers:
        refusals += [f"{name}: {why}" for name, why in sorted(market.failures.items())]
        raise ResourcesUnavailableError(_nothing_fits(list(dict.fromkeys(refusals))))
    for name, why in sorted(market.failures.items()):
        reporter.warn(f"{name} is left out: {why}")
    for name in sorted(market.on_demand_instead):
        reporter.warn(f"{name} sells no spot machines, so the prices there are on demand. Leave out use_spot.")
    return _without_repeats(offers)


class Market:
    """The clouds as one plan sees them. Each catalog is read once, and a failure to read it is remembered."""

    def __init__(self, task: Task, reporter: Reporter) -> None:
        self._task = task
        self._reporter = reporter
        self._catalogs: dict[str, Catalog] = {}
        self.failures: dict[str, str] = {}
        self.on_demand_instead: set[str] = set()  # These clouds were asked for spot machines, and sell none.

    def offers(self, wanted: Mapping[str, tuple[Resources, ...]], *, may_fetch: bool) -> Offers:
        """Returns the offers of all these clouds together, cheapest first."""
        ranked: list[tuple[tuple[float, ...], Offer]] = []
        refusals = []
        # A first plan fetches every cloud's catalog, so the clouds are asked together.
        catalogs = do_each(lambda name: self._catalog(cloud_named(name), wanted[name], may_fetch), list(wanted))
        for (name, alternatives), catalog in zip(wanted.items(), catalogs, strict=True):
            if catalog is None:
                continue
            cloud = cloud_named(name)
            for resources in self._as_sold(cloud, alternatives):
                try:
                    machines = best_machines(cloud, catalog, resources)
                except SkyError as why:
                    refusals.append(f"{name}: {why}")
                    continue
                for machine in machines:
                    try:
                        offers = list(self._offers_of(cloud, machine, resources))
                    except ResourcesUnavailableError as why:
                        refusals.append(f"{name}: {why}")
                    else:
                        ranked += [(rank(machine, resources), offer) for offer in offers]
        return Offers([offer for _, offer in sorted(ranked, key=lambda pair: pair[0])], refusals)

    def _as_sold(self, cloud: Cloud, alternatives: tuple[Resources, ...]) -> list[Resources]:
        """A task that names a cloud without any spot market is served there on demand."""
        if cloud.sells_spot or not any(one.use_spot and one.infra for one in alternatives):
            return list(alternatives)
        self.on_demand_instead.add(cloud.name)
        return [structs.replace(one, use_spot=None) if one.infra else one for one in alternatives]

    def _catalog(self, cloud: Cloud, alternatives: tuple[Resources, ...], may_fetch: bool) -> Catalog | None:
        if not may_fetch:
            return cached_catalog(cloud.name)
        if cloud.name not in self._catalogs and cloud.name not in self.failures:
            try:
                for_spot = any(resources.use_spot for resources in alternatives)
                self._catalogs[cloud.name] = catalog_of(cloud, self._reporter, for_spot=for_spot)
            except SkyError as error:
                self.failures[cloud.name] = str(error)
        return self._catalogs.get(cloud.name)

    def _offers_of(self, cloud: Cloud, machine: Machine, resources: Resources) -> Iterator[Offer]:
        gpus = _gpus(machine.gpu, machine.gpu_count, machine.gpu_memory_mib) if machine.gpu else ()
        nodes = (Capacity(machine.cpus, machine.memory_gib, gpus),) * self._task.num_nodes
        if isinstance(resources.image_id, dict):
            resources = structs.replace(resources, image_id=resources.image_id[machine.region])
        region = f"{cloud.name}/{machine.region}"
        zone = place_of(cloud, resources).zone
        zones = [zone] if zone else machine.zones
        for infra in [f"{region}/{name}" for name in zones] or [region]:
            yield cloud.adapt(Offer(infra=infra, nodes=nodes, machine=machine, request=resources), self._task)


@cache
def _gpus(gpu: str, count: int, memory_mib: int | None) -> tuple[Gpu, ...]:
    gpus = declared_gpus({gpu: count})
    return tuple(structs.replace(device, memory_mib=memory_mib or device.memory_mib) for device in gpus)


def _in_known_places(task: Task, reporter: Reporter) -> tuple[Resources, ...]:
    """Returns the task's alternatives, without those whose provider, pool or site does not exist here."""
    places = dict.fromkeys(resources.infra for resources in task.resources if resources.infra)
    unknown = {place: error for place in places if (error := _why_unknown(place))}
    known = tuple(resources for resources in task.resources if resources.infra not in unknown)
    if not known:
        place, first = next(iter(unknown.items()))
        if place.provider in PROVIDERS:
            raise first
        from sky.planning.other_places import describe_other_places  # Only this error needs it.

        reporter.step("Finding where else the task could run")
        places_that_fit = describe_other_places(task, lambda moved: choose(moved, "", Reporter(), dryrun=True))
        raise InvalidInputError(f"{first}\n{places_that_fit}")
    for place, error in unknown.items():
        reporter.warn(f"{place} is left out: {error}")
    return known


def _why_unknown(place: Infra) -> InvalidInputError | None:
    if place.provider in PROVIDERS and PROVIDERS[place.provider].kind != "cloud":
        provider(place.provider).is_set_up()  # A mistake in config.yaml is an error, and no reason to go elsewhere.
    try:
        provider(place.provider).require_place(place)
    except InvalidInputError as error:
        return error
    return None


def _without_repeats(offers: list[Offer]) -> list[Offer]:
    """Keeps the first of equal offers, since several alternatives may lead to the same machines."""
    first: dict[object, Offer] = {}
    for offer in offers:
        pod = offer.in_pods and offer.nodes[0]
        is_spot = offer.paid and bool(offer.request.use_spot)
        first.setdefault((offer.infra, offer.machine, pod, is_spot, *offer.cut_off), offer)
    return list(first.values())


def _with_claimed_place(alternatives: tuple[Resources, ...], cluster_name: str) -> tuple[Resources, ...]:
    """A cluster that is named after a pool goes to that pool, unless the task says where."""
    if all(resources.infra for resources in alternatives):
        return alternatives
    own = (name for name, entry in PROVIDERS.items() if entry.kind == "own" and _is_set_up(name))
    place = next(filter(None, (provider(name).claims(cluster_name) for name in own)), None)
    return tuple(
        resources if resources.infra else structs.replace(resources, infra=place) for resources in alternatives
    )


def _providers_for(alternatives: tuple[Resources, ...]) -> dict[str, tuple[Resources, ...]]:
    """Returns the alternatives that each provider may serve, in the order of the registry."""
    set_up = []
    if not all(resources.infra for resources in alternatives):
        set_up = [name for name, entry in PROVIDERS.items() if entry.kind != "site" and _is_set_up(name)]

    def allows(resources: Resources, name: str) -> bool:
        if resources.infra:
            return resources.infra.provider == name
        if name == FALLBACK:
            # The user works on this machine, so it gets only jobs that need GPUs or have nowhere else to go.
            return set(set_up) <= {FALLBACK} or (name in set_up and resources.accelerator is not None)
        return name in set_up

    allowed = {name: tuple(resources for resources in alternatives if allows(resources, name)) for name in PROVIDERS}
    return {name: resources for name, resources in allowed.items() if resources}


def _is_set_up(name: str) -> bool:
    """Does not load a provider that is not enabled, since most users have few of them."""
    entry = PROVIDERS[name]
    return is_enabled(name) if entry.kind == "cloud" or entry.must_be_enabled else provider(name).is_set_up()


def _nothing_fits(refusals: list[str]) -> str:
    if len(refusals) == 1:
        return refusals[0]
    lines = "".join(f"\n  {refusal}" for refusal in refusals)
    return f"Nothing fits the task.{lines}\n`sky gpus list` shows what there is, and `sky hosts add` adds a host."


class _RuledOut(NamedTuple):
    place: list[str]  # The first parts of an infra.
    kind: object  # This comes from `_kind` or `_gpu_kind`. None stands for every kind of machine.

    def covers(self, offer: Offer) -> bool:
        is_there = offer.infra.split("/")[: len(self.place)] == self.place
        return is_there and self.kind in (None, _kind(offer), _gpu_kind(offer))


class Failover:
    def __init__(self, offers: Sequence[Offer]) -> None:
        self._offers = offers
        self._ruled_out: list[_RuledOut] = []
        self.attempts: list[str] = []
        self.is_worth_repeating = False  # Whether anything failed for lack of capacity or quota.

    def __iter__(self) -> Iterator[Offer]:
        for offer in self._offers:
            if self._is_open(offer):
                yield from filter(self._is_open, self._in_each_zone(offer))

    def failed(self, offer: Offer, error: SkyError) -> None:
        """An error that names no scope, such as nodes that cannot be reached, rules out their whole provider."""
        scoped = error if isinstance(error, ProvisionError) else ProvisionError("", any_machine=True)
        depth = _DEPTH[scoped.scope] if offer.paid else None
        kind = None if scoped.any_machine else _gpu_kind(offer) if scoped.same_gpu else _kind(offer)
        self._ruled_out.append(_RuledOut(offer.infra.split("/")[:depth], kind))
        self.is_worth_repeating |= not (scoped.any_machine or scoped.same_gpu)
        self.attempts.append(f"{offer.label}: {error}")

    def _is_open(self, offer: Offer) -> bool:
        return not any(ruled_out.covers(offer) for ruled_out in self._ruled_out)

    def _in_each_zone(self, offer: Offer) -> list[Offer]:
        cloud = provider(offer.provider)
        if not isinstance(cloud, Cloud) or offer.infra.count("/") == 2:
            return [offer]
        try:
            zones = cloud.zones(offer)
        except SkyError as error:
            self.failed(offer, error)
            return []
        if zones is None:
            return [offer]
        if not zones:
            self.failed(offer, ProvisionError("No zone of the region has this machine.", "region"))
        return [structs.replace(offer, infra=f"{offer.infra}/{zone}") for zone in zones]


def _kind(offer: Offer) -> object:
    """A cloud counts capacity separately for each type of machine, for spot, and for each reservation."""
    machine = offer.machine
    if offer.in_pods:
        return offer.nodes[0]
    return machine and (machine.instance_type, machine.gpu_count, _gpu_kind(offer))


def _gpu_kind(offer: Offer) -> object:
    return offer.machine and (offer.machine.gpu, bool(offer.request.use_spot), offer.reservation)
