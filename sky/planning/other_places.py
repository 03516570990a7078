"""Says where else a task could run, when it names only providers that sky lacks."""

import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import structs

from sky.model.cluster import Offer, price_in_words
from sky.model.errors import SkyError
from sky.model.images import container_image
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.providers.registry import FALLBACK, PROVIDERS, provider
from sky.remote.parallel import try_each
from sky.state.config import read_section


class _Option(NamedTuple):
    flags: str
    offer: Offer


def describe_other_places(task: Task, plan: Callable[[Task], list[Offer]]) -> str:
    """`plan` returns the offers for a task without changing anything, or raises if there are none."""
    places = list(_places())
    results = try_each(lambda place: _options_at(place, task, plan), places)
    options = [option for found in results if isinstance(found, list) for option in found]
    if not options:
        refusals = "".join("\n  " + str(why).replace("\n", "\n  ") for why in results)
        return f"None of your own places fits the task.{refusals}\n`sky check` shows which are set up."
    options.sort(key=lambda option: (option.offer.paid, option.offer.hourly_price or 0))
    width = max(len(option.flags) for option in options)
    lines = "".join(f"\n  {flags:{width}}   {_describe(offer)}" for flags, offer in options)
    lacks_gpus = any(one.instance_type and not one.accelerator for one in task.resources)
    hint = "\nIf the task's instance_type has GPUs, ask for them with --gpus." if lacks_gpus else ""
    return f"These places of yours could run the task:{lines}{hint}"


def _places() -> Iterator[Infra]:
    for name, entry in PROVIDERS.items():
        if entry.kind == "site":  # A site is used only by name.
            yield from (Infra(provider=name, path=(site,)) for site in read_section(name, dict[str, Any]) or ())
        elif name == FALLBACK or provider(name).is_set_up():
            yield Infra(provider=name)


def _options_at(place: Infra, task: Task, plan: Callable[[Task], list[Offer]]) -> list[_Option]:
    def offers_without(keys: list[str]) -> list[Offer]:
        cleared: dict[str, Any] = dict.fromkeys(["region", "zone", *keys])
        moved = (structs.replace(resources, infra=place, **cleared) for resources in task.resources)
        return plan(structs.replace(task, resources=tuple(moved)))

    keys: list[str] = []
    try:
        offers = offers_without(keys)
    except SkyError:
        if not (keys := sorted({key for resources in task.resources for key in _keys_of_one_cloud(resources)})):
            raise
        offers = offers_without(keys)
    more = "".join(f" --{key.replace('_', '-')} none" for key in keys)
    best: dict[str, Offer] = {}
    for offer in offers:
        best.setdefault(offer.provider if offer.paid else offer.infra, offer)
    return [_Option(f"--infra {shlex.quote(infra)}{more}", offer) for infra, offer in best.items()]


def _keys_of_one_cloud(resources: Resources) -> list[str]:
    """Returns the keys whose values mean nothing outside the cloud that the task was written for."""
    has_machine_image = bool(resources.image_id) and not container_image(resources)
    return ["instance_type"] * bool(resources.instance_type) + ["image_id"] * has_machine_image


def _describe(offer: Offer) -> str:
    if offer.machine:
        return f"{offer.summary}, from {price_in_words(offer.hourly_price)}"
    return f"{offer.summary}, if the site grants that" if offer.in_allocation else offer.summary
