"""Makes an offer from a task and the settings of a site. Nothing is contacted."""

import math
import os
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Struct, structs

from sky.model.cluster import Host, Offer
from sky.model.demand import Capacity, demand_of
from sky.model.errors import InvalidInputError
from sky.model.fit import why_never_fits
from sky.model.gpu_names import declared_gpus, matches, type_of
from sky.model.gpus import Gpu
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.protocol.node_config import OWN_MEMORY_MIB
from sky.providers.base import keys_without_effect, why_it_needs_a_cloud
from sky.providers.batch.adapt import adapt
from sky.providers.batch.config import (
    AllocationRequest,
    BatchSettings,
    SiteSettings,
    merged,
    plain_word,
    read_sites,
    read_task_settings,
)
from sky.providers.batch.dialect import Dialect, Grant, SiteFacts

UNTYPED = "GPU"  # The type of a GPU whose model is not known.
_SIZES = ("accelerator", "cpus", "memory", "memory_per_cpu")


class AllocationDetails(Struct, frozen=True, kw_only=True):
    """A cluster keeps these in `Offer.details`, so it can be ended even after its site has left config.yaml."""

    host: Host
    request: AllocationRequest
    interface: str | None = None
    task_config: Any = None  # The cluster's next allocation reuses the task's `config:`.
    asked: AllocationRequest | None = None  # This is the request before it was adapted to the site.
    cpu_types: tuple[str, ...] = ()


def details_of(offer: Offer) -> AllocationDetails:
    return msgspec.convert(offer.details, AllocationDetails)


def sites_named(dialect: Dialect, name: str | None) -> dict[str, SiteSettings]:
    sites = read_sites(dialect.name, dialect.settings_type)
    if name not in sites:
        theirs = dialect.skypilot_logins()
        sites |= {key: SiteSettings(Host(login=login)) for key, login in theirs.items() if key not in sites}
    if name is None or name in sites:
        return {key: site for key, site in sites.items() if name in (None, key)}
    raise _no_such_site(dialect, name, list(sites))


def check_parts(infra: Infra) -> None:
    if len(infra.path) > 2:
        raise InvalidInputError(f"{infra} has too many parts. Write {'/'.join([infra.provider, *infra.path[:2]])}.")


def offer_for(dialect: Dialect, task: Task, resources: Resources) -> Offer | str:
    """Returns an offer, or the reason why there is none."""
    infra = resources.infra or Infra(provider=dialect.name)
    check_parts(infra)
    if why := why_it_needs_a_cloud(resources):
        return f"{infra}: {why}"
    name, site, grant = _choose_site(dialect, infra.part(0))
    of_task = read_task_settings(task.config, dialect.name, dialect.settings_type)
    settings = merged(dialect.read_options(site.defaults), dialect.read_options(of_task))
    if grant:
        place = "/".join(filter(None, (dialect.name, name, infra.part(1))))
        return _borrowed_offer(grant, place, site.host, settings, task, resources)
    request = _request(dialect, settings, infra.part(1), task.num_nodes, resources)
    gpu_type = (resources.accelerator and resources.accelerator.type) or UNTYPED
    node = Capacity(request.cpus, (request.memory_mib or 0) / 1024, expected_gpus(gpu_type, request.gpus))
    details = AllocationDetails(
        host=site.host,
        request=request,
        interface=settings.interface,
        task_config=task.config.get(dialect.name),
        cpu_types=(settings.cpu_type,) if settings.cpu_type else (),
    )
    return Offer(
        infra="/".join(filter(None, (dialect.name, name, request.queue))),
        nodes=(node,) * task.num_nodes,
        request=resources,
        in_allocation=True,
        walltime=request.minutes and request.minutes * 60,
        warnings=_unused_keys(resources),
        details=msgspec.to_builtins(details),
    )


def adapted_offer(offer: Offer, facts: SiteFacts) -> Offer:
    """Returns the offer in the site's own terms. It starts from what was asked, so it can be repeated."""
    details = details_of(offer)
    asked = details.asked or details.request
    found = adapt(asked, facts)
    cpu_types = tuple(sorted({*details.cpu_types, *found.cpu_types}))
    return structs.replace(
        offer,
        warnings=(*_unused_keys(offer.request), *found.warnings),
        walltime=found.wall_minutes and found.wall_minutes * 60,
        details=msgspec.to_builtins(structs.replace(details, request=found.request, asked=asked, cpu_types=cpu_types)),
    )


def _unused_keys(resources: Resources) -> tuple[str, ...]:
    ignored = keys_without_effect(resources)
    return (f"These have no effect in an allocation: {ignored}.",) if ignored else ()


def renewed_offer(dialect: Dialect, old: Offer, task: Task) -> Offer:
    """The allocation to ask for when a launch finds that its cluster's last one has ended.

    What the task leaves open stays as it was. So do sizes that suffice, since jobs may be waiting for them.
    """
    fitting = [one for one in task.resources if not why_never_fits([demand_of(one)], 1, old.nodes)]
    asked = (fitting or task.resources)[0]
    keys = ("walltime",) if fitting else ("walltime", *_SIZES)
    given = {key: value for key in keys if (value := getattr(asked, key))}
    if "memory_per_cpu" in given:
        given["memory"] = asked.memory
    _, site, *queue = old.infra.split("/")
    if asked.infra and (named := asked.infra.part(1)):
        queue = [named]
    config = task.config.get(dialect.name, details_of(old).task_config)
    resources = structs.replace(old.request, **given, infra=Infra(provider=dialect.name, path=(site, *queue)))
    whole = Task(num_nodes=max(task.num_nodes, len(old.nodes)), config={dialect.name: config})
    offer = offer_for(dialect, whole, resources)
    return offer if isinstance(offer, Offer) else old


def expected_gpus(gpu_type: str | None, count: int) -> tuple[Gpu, ...]:
    if gpu_type not in (None, UNTYPED):
        return declared_gpus({str(gpu_type): count})
    return tuple(Gpu(f"declared-{index}", UNTYPED, str(index)) for index in range(count))


def with_grant(offer: Offer, grant: Grant) -> Offer:
    """Returns the offer with the nodes and job id of an allocation that the user holds."""
    sizes = {"num_nodes": len(grant.nodes), "cpus": int(grant.nodes[0].cpus), "borrowed_job": grant.job_id}
    least = min((node.memory_gib * 1024 for node in grant.nodes if node.memory_gib), default=math.inf)
    warning = (
        f"Job {grant.job_id} has only {least:.0f} MiB on a node, and sky sets aside {OWN_MEMORY_MIB} MiB for itself. "
        "The site may kill it: ask for more memory when you allocate."
    )
    warnings = (warning,) if least <= OWN_MEMORY_MIB else ()
    details = offer.details | {"request": offer.details["request"] | sizes}
    return structs.replace(offer, nodes=grant.nodes, warnings=warnings, details=details)


def _no_such_site(dialect: Dialect, name: str | None, known: list[str]) -> InvalidInputError:
    others = f" (it has {', '.join(known)})" if known else ""
    return InvalidInputError(
        f"config.yaml has no {dialect.title} site{f' {name!r}' if name else ''}{others}. "
        f"Add `{dialect.name}: {{{name or 'NAME'}: {{login: USER@HOST}}}}`, with no `login` on the login node itself."
    )


def _choose_site(dialect: Dialect, name: str | None) -> tuple[str, SiteSettings, Grant | None]:
    """Returns the site's name and settings, and the allocation to borrow there if this shell is in one."""
    sites = read_sites(dialect.name, dialect.settings_type)
    grant = dialect.grant_in(os.environ)
    # SkyPilot's sites count only where config.yaml has no answer, so that they never make a choice ambiguous.
    if (name and name not in sites) or not (sites or grant):
        sites = sites_named(dialect, None)
    if grant and name in sites and sites[name].host.login and name != grant.site:
        grant = None  # The user asks for another site than the one that this shell is in.
    if grant and name is None:
        here = [key for key, site in sites.items() if key == grant.site or site.host.login is None]
        name = here[0] if len(here) == 1 else grant.site or "allocation"
    if name is None and len(sites) > 1:
        raise InvalidInputError(f"Name a site: --infra {' or '.join(f'{dialect.name}/{key}' for key in sites)}.")
    name = name or next(iter(sites), None)
    if name is None or not (grant or name in sites):
        raise _no_such_site(dialect, name, list(sites))
    return name, sites.get(name, SiteSettings()), grant


def _borrowed_offer(
    grant: Grant, infra: str, host: Host, settings: BatchSettings, task: Task, resources: Resources
) -> Offer | str:
    if task.num_nodes > len(grant.nodes):
        return (
            f"{infra}: the task needs {task.num_nodes} nodes, but this shell is inside job {grant.job_id}, "
            f"which has {len(grant.nodes)}. Ask for fewer, or launch from outside the allocation."
        )
    # The environment seldom names the GPUs, and may not count them. The nodes report them later.
    demand = demand_of(resources)
    nodes = tuple(
        node
        if any(gpu.type != UNTYPED for gpu in node.gpus)
        else structs.replace(node, gpus=expected_gpus(demand.gpu_type, len(node.gpus) or demand.gpu_count))
        for node in grant.nodes
    )
    grant = structs.replace(grant, nodes=nodes)
    details = msgspec.to_builtins(
        AllocationDetails(
            host=structs.replace(host, login=None),
            request=AllocationRequest(num_nodes=0, cpus=0, gpu_option=settings.gpu_option or "gres"),
            interface=settings.interface,
            cpu_types=(settings.cpu_type,) if settings.cpu_type else (),
        )
    )
    return with_grant(Offer(infra=infra, nodes=(), request=resources, in_allocation=True, details=details), grant)


def _request(
    dialect: Dialect, settings: BatchSettings, queue: str | None, num_nodes: int, resources: Resources
) -> AllocationRequest:
    demand = demand_of(resources)
    cpus = math.ceil(resources.cpus.value) if resources.cpus else settings.cpus or max(1, demand.gpu_count)
    memory_gib = resources.memory.value if resources.memory else cpus * (resources.memory_per_cpu or 0)
    seconds = resources.walltime or settings.walltime
    gpu_type, model, constraint = demand.gpu_type, None, None
    if gpu_type:
        named, constrained = (_key_for(gpu_type, table) for table in (settings.gpu_names, settings.gpu_constraints))
        constraint = settings.gpu_constraints[constrained] if constrained else None
        if named or constrained:  # The user has said how to ask for it.
            gpu_type, model = None, settings.gpu_names[named] if named else None
        else:
            model = dialect.spell_gpu(gpu_type.replace(" ", "_"))
    return AllocationRequest(
        num_nodes=num_nodes,
        cpus=cpus,
        memory_mib=math.ceil((memory_gib or settings.memory or 0) * 1024) or None,
        gpus=demand.gpu_count,
        gpu_model=_word(model, "a site's name for a GPU"),
        gpu_type=gpu_type,
        gpu_constraint=_word(constraint, "a node feature"),
        gpu_option=settings.gpu_option or "gres",
        memory_option=settings.memory_option or "mem",
        site_cluster=settings.clusters,
        queue=_word(queue or settings.queue, "a queue or partition"),
        account=_word(settings.account, "an account"),
        minutes=math.ceil(seconds / 60) if seconds else None,
        options=settings.options,
    )


def _word(text: str | None, what: str) -> str | None:
    return plain_word(text, what) if text else None


def _key_for(asked: str, names: Collection[str]) -> str | None:
    """Returns the name that stands for this type of GPU, or else for one that serves as well."""
    same = [ours for ours in names if type_of(ours) == type_of(asked)]
    serving = [ours for ours in names if matches(asked, type_of(ours))]
    return next(iter(same or serving), None)
