"""Plans a launch: its offers, the new cluster's record and its Ray cluster YAML. A dry run shows this plan."""

import os
import time
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Cluster, Offer, check_name
from sky.model.companions import main_name
from sky.model.errors import ResourcesUnavailableError
from sky.model.host_names import why_not_among
from sky.model.reporter import Reporter
from sky.model.resources import Autostop
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.operations.clusters.host_support import why_hosts_cannot
from sky.operations.jobs.files import preview_left_out, preview_workdir
from sky.operations.jobs.fit import cluster_for_job, demands_of, require_fit
from sky.operations.jobs.notices import tell_of_launch, tell_of_reuse, tell_of_task, tell_of_wall_time
from sky.operations.skypilot_config import warn_of_skypilot_settings
from sky.planning.choose import choose
from sky.providers.base import OfferSource
from sky.providers.batch.interface import Site
from sky.providers.registry import provider
from sky.remote.render import RayConfig, render_ray_config
from sky.state.home import user_name
from sky.state.lookup import find_cluster
from sky.task.load import require_runnable
from sky.task.options import Launching, Queueing


class LaunchPlan(NamedTuple):
    cluster: str
    exists: bool
    offers: list[Offer]  # They would be tried in this order.
    ray_yaml: str  # This is for the first offer.
    batch_script: str | None
    left_out: list[bytes]  # These paths of the workdir would not be sent.


def plan(task: Task, name: str, launching: Launching, queueing: Queueing, reporter: Reporter) -> LaunchPlan:
    tell_of_task(task, queueing, None, reporter)
    require_runnable(task)
    if existing := cluster_to_launch_on(name, task, queueing, reporter):
        task_here = structs.replace(task, resources=existing.alternatives_here(task))
        if existing.offer.in_allocation and existing.status == ClusterStatus.STOPPED:
            next_offer = provider(existing.offer.provider).renew(existing, task_here, reporter)
            existing = structs.replace(existing, offer=next_offer)
        require_fit(existing, demands_of(task, queueing), task.num_nodes)
        if why := why_hosts_cannot(task, structs.replace(existing.offer, request=task_here.resources[0])):
            raise ResourcesUnavailableError(why)
        tell_of_reuse(task, existing, launching.flags, reporter, is_dryrun=True)
        # A running cluster's warnings were true when it started, and a launch does not repeat them.
        is_up = existing.status == ClusterStatus.UP
        offers = [structs.replace(existing.offer, warnings=()) if is_up else existing.offer]
    else:
        offers = workable_offers(task, name, launching, queueing, reporter, dryrun=True)
    cluster = existing or new_cluster(name, offers[0], launching)
    source = provider(cluster.offer.provider)
    if not existing and cluster.offer.roster and isinstance(source, OfferSource):
        for other in source.namesakes(cluster.offer, name, reporter):
            reporter.warn(f"Cluster {name} is on {other.offer.infra} already. A launch attaches to it instead.")
    script = source.batch_script(cluster) if isinstance(source, Site) else None
    tell_of_launch(task, launching, queueing, offers[0], None, reporter)
    if offers[0].paid and not existing:
        from sky.planning.preflight import warn_of_plain_tcp  # It loads the code for clouds.

        warn_of_plain_tcp(offers[0], reporter)
    tell_of_wall_time(cluster, queueing.time_limit, reporter)
    left_out = preview_left_out(preview_workdir(task), reporter)
    return LaunchPlan(name, existing is not None, offers, ray_config_of(cluster).text, script, left_out)


def cluster_to_launch_on(name: str, task: Task, queueing: Queueing, reporter: Reporter) -> Cluster | None:
    """Returns the cluster of that name, or the companion that suits the task. None means that the name is new."""
    cluster = find_cluster(name)
    check_name(main_name(name) if cluster else name)
    return cluster_for_job(cluster, task, queueing, reporter) if cluster and task.run is not None else cluster


def workable_offers(
    task: Task,
    name: str,
    launching: Launching,
    queueing: Queueing,
    reporter: Reporter,
    *,
    dryrun: bool,
    without: str = "",
) -> list[Offer]:
    """Returns the offers that can honour the autostop. A task that cannot run is refused before anything is made."""
    offers, refusals = [], []
    for offer in choose(task, name, reporter, dryrun=dryrun, without=without):
        why = why_impossible(offer, launching.autostop_for(offer.request)) or _why_not_those_hosts(offer, queueing)
        if why := why or why_hosts_cannot(task, offer):
            refusals.append(why)
        else:
            offers.append(offer)
    if not offers:
        raise ResourcesUnavailableError("\n".join(dict.fromkeys(refusals)))
    require_fit(new_cluster(name, offers[0], launching), demands_of(task, queueing), task.num_nodes)
    # A dry run lists paid offers beside a free one only to compare them.
    warn_of_skypilot_settings((offer.provider for offer in (offers if offers[0].paid else offers[:1])), reporter)
    return offers


def _why_not_those_hosts(offer: Offer, queueing: Queueing) -> str | None:
    """A job that names a host would be refused by the new cluster, and only after that had been paid for."""
    if not (queueing.hosts or queueing.exclude_hosts):
        return None
    if offer.in_allocation or not offer.hosts:
        return (
            f"The hosts on {offer.infra} have no names until the cluster is up. "
            "Launch it without --host and --exclude-host, and give those to `sky exec`."
        )
    return why_not_among(queueing.hosts, queueing.exclude_hosts, offer)


def why_impossible(offer: Offer, autostop: Autostop | None) -> str | None:
    """Why a cluster with this offer cannot honour the autostop, or None if it can."""
    if autostop is None or autostop.idle_minutes is None:
        return None
    return provider(offer.provider).why_cannot(offer, "autodown" if autostop.down else "autostop")


def new_cluster(name: str, offer: Offer, launching: Launching) -> Cluster:
    autostop = launching.autostop_for(offer.request)
    return Cluster(
        id=os.urandom(16).hex(),
        name=name,
        status=ClusterStatus.INIT,
        offer=offer,
        launched_at=time.time(),
        autostop=autostop and autostop.if_on(),
        owner=user_name(),
        budget=launching.budget,
    )


def ray_config_of(cluster: Cluster) -> RayConfig:
    source = provider(cluster.offer.provider)
    return render_ray_config(source.template, cluster, source.template_values(cluster))
