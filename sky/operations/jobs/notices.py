"""Warns of the parts of a task that a launch, an exec or a managed job will not use."""

import time
from collections.abc import Collection, Iterator

from msgspec import structs, to_builtins

from sky.model.cluster import Cluster, Offer
from sky.model.errors import InvalidInputError
from sky.model.images import UNPREFIXED_IMAGE, container_image, without_prefix
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.providers.registry import PROVIDERS, provider
from sky.state.cache import Notices
from sky.task.mistakes import likely_mistakes
from sky.task.options import Launching, Queueing

_FIXED_AT_THE_START = (
    "instance_type",
    "use_spot",
    "image_id",
    "disk_size",
    "disk_tier",
    "disk_iops",
    "disk_throughput",
    "network_tier",
    "labels",
    "walltime",
)
_PLACE_FLAGS = {"infra", "cloud", "region", "zone"}
_STRATEGIES = (None, "EAGER_NEXT_REGION", "FAILOVER")


def tell_of_task(task: Task, queueing: Queueing, cluster: Cluster | None, reporter: Reporter) -> None:
    """Says what holds for this task under any command, unless it has been said for this cluster."""
    with Notices(cluster.id if cluster else None) as notices:
        for warning in (*task.notes, *unread_config(task)):
            if notices.is_new(warning):
                reporter.warn(warning)
        for mistake in likely_mistakes(task, queueing.sweep):
            if notices.is_new(*mistake):
                reporter.warn(mistake.message)


def tell_of_exec(task: Task, cluster: Cluster, flags: Collection[str], reporter: Reporter) -> None:
    """Says what an exec does not use.

    `flags` are the keys that were typed. The keys of a file come with every job, so they are named only once.
    """
    name, offer = cluster.name, cluster.offer
    with Notices(cluster.id) as notices:
        try:
            allowed = cluster.alternatives_here(task)
        except InvalidInputError:
            place = task.resources[0].infra
            allowed = tuple(structs.replace(resources, infra=None) for resources in task.resources)
            if notices.is_new("infra", place) or _PLACE_FLAGS.intersection(flags):
                reporter.warn(
                    f"The job runs on {name}, which is on {offer.infra} and not {place}. "
                    f"To run it there, use `sky launch --infra {place}`."
                )
        keys = min((_unmet_by_exec(one, task, cluster) for one in allowed), key=len)
        if keys and (notices.is_new("exec", list(keys)) or _were_typed(keys, flags)):
            remedy = "use `sky jobs launch`" if list(keys) == ["job_recovery"] else "use `sky launch`"
            if not set(keys).isdisjoint(_FIXED_AT_THE_START):
                remedy += " with a new cluster's name"
            reporter.warn(
                f"{name} is used as it is, so these have no effect: {', '.join(keys.values())}. "
                f"Leave them out, or {remedy}."
            )
        parts: dict[str, object] = {"setup": task.setup, "file_mounts": task.file_mounts | task.bucket_mounts}
        if not offer.is_ephemeral:
            parts["volumes"] = task.volumes
        if skipped := [key for key, value in parts.items() if value and notices.is_new(key, value)]:
            reporter.note(f"exec leaves out {' and '.join(skipped)}, which `sky launch` applies.")


def tell_of_container(cluster: Cluster, image: str, reporter: Reporter) -> None:
    """Says that a job which names no image runs in one, unless this client has met that image on this cluster."""
    with Notices(cluster.id) as notices:
        if notices.is_new("container", image):
            reporter.note(f"Jobs on {cluster.name} run in its container of {image}. --image-id none runs on the host.")


def remember_setup(task: Task, cluster: Cluster) -> None:
    """Records that the task's setup was launched on the cluster, so that an exec need not say that it is left out."""
    if task.setup:
        with Notices(cluster.id) as notices:
            notices.is_new("setup", task.setup)


def tell_of_reuse(
    task: Task, cluster: Cluster, flags: Collection[str], reporter: Reporter, *, is_dryrun: bool = False
) -> None:
    """Says what a launch cannot change about a cluster that exists."""
    keys = min((unmet_keys(one, task, cluster) for one in cluster.alternatives_here(task)), key=len)
    with Notices(None if is_dryrun else cluster.id) as notices:
        if keys and (notices.is_new("launch", list(keys)) or _were_typed(keys, flags)):
            reporter.warn(
                f"{cluster.name} stays as it was started, so these have no effect: {', '.join(keys.values())}. "
                f"To change them, run `sky down {cluster.name}` first, or choose another name."
            )


def tell_of_launch(
    task: Task, launching: Launching, queueing: Queueing, offer: Offer, cluster_id: str | None, reporter: Reporter
) -> None:
    """Says what a launch at this place does not use."""
    with Notices(cluster_id) as notices:
        if any(resources.job_recovery for resources in task.resources) and notices.is_new("job_recovery"):
            reporter.warn("job_recovery has no effect here; `sky jobs launch` honours it.")
        for warning in _unused_at(offer, task):
            if notices.is_new(warning):
                reporter.warn(warning)
        if launching.retry_until_up and not offer.is_ephemeral and notices.is_new("retry_until_up"):
            reporter.warn(f"--retry-until-up has no effect on {offer.infra}: it waits only for a cloud's machines.")
    if launching.force_setup and not task.setup:
        reporter.warn("--force-setup has no effect, since the task has no `setup`. Name the task file that has it.")
    if task.run is None and (unused := _needing_a_command(task, queueing)):
        reporter.warn(f"There is no command, so these have no effect: {', '.join(unused)}. Give one after `--`.")


def tell_of_managed(task: Task, offer: Offer | None, reporter: Reporter) -> None:
    """Says what a managed job does not use. `offer` is where it will first go, if that is known."""
    if any(resources.autostop for resources in task.resources):
        reporter.warn("A managed job releases its machines when it ends, so autostop has no effect. Leave it out.")
    for resources in task.resources:
        if (strategy := resources.job_recovery and resources.job_recovery.strategy) not in _STRATEGIES:
            reporter.warn(
                f"job_recovery has no strategy {strategy}, so EAGER_NEXT_REGION is used. The other is FAILOVER."
            )
    for warning in (*offer.warnings, *_unused_at(offer, task)) if offer else ():
        reporter.warn(warning)


def unread_config(task: Task) -> list[str]:
    """Warns of the keys in a task's `config:` block that no site reads."""
    sites = _sites()
    of_docker = []
    if "docker" in task.config:
        from sky.task.run_options import read_run_options  # It loads shlex, which an exec has no other use for.

        options = read_run_options(task)
        of_docker = options.warnings
        if options.volumes and not _names_a_container(task):
            of_docker.append(
                "-v in config.docker.run_options has no effect, since the task names no docker: image. "
                "Give its image_id too, even if the cluster already has that image."
            )
    return of_docker + [
        f"config.{key} has no effect: of a task's `config`, sky reads only {', '.join(sites)}. "
        "Other settings belong in config.yaml."
        for key in task.config
        if key not in (*sites, "docker")
    ]


def _names_a_container(task: Task) -> bool:
    given = [resources.image_id for resources in task.resources if resources.image_id]
    return any(without_prefix(one) for each in given for one in ([each] if isinstance(each, str) else each.values()))


def unmet_keys(asked: Resources, task: Task, cluster: Cluster) -> dict[str, str]:
    """Returns the keys in which the request differs from how the cluster was started, with their names in messages."""
    offer = cluster.offer
    instance_type = offer.machine.instance_type if offer.machine else None
    has = structs.replace(offer.request, instance_type=instance_type, use_spot=bool(offer.request.use_spot))
    keys = [key for key in _FIXED_AT_THE_START if getattr(asked, key) not in (None, {}, getattr(has, key))]
    if container_image(asked) and "image_id" in keys and not provider(offer.provider).nodes_run_image:
        keys.remove("image_id")  # Any job may bring an image of its own.
    parts = offer.infra.split("/")[1:]
    keys += [key for key in ("region", "zone") if getattr(asked, key) not in (None, *parts)]
    if asked.infra and len(asked.infra.path) > len(parts):
        keys.append("infra")
    if not offer.paid and not set(asked.ports) <= set(has.ports):
        keys.append("ports")
    if asked.max_hourly_cost is not None and (offer.hourly_price or 0) > asked.max_hourly_cost * len(offer.nodes):
        keys.append("max_hourly_cost")
    if offer.provider in _sites() and task.config.get(offer.provider) not in (None, offer.details.get("task_config")):
        keys.append(f"config.{offer.provider}")
    mounted = offer.details.get("volumes", {})
    has_new_volumes = any(mounted.get(path) != to_builtins(one) for path, one in task.volumes.items())
    if has_new_volumes and provider(offer.provider).mounts_volumes:
        keys.append("volumes")
    in_words = {"infra": f"the last part of {asked.infra}"}
    if not offer.is_ephemeral:
        in_words["image_id"] = UNPREFIXED_IMAGE
    return {key: in_words.get(key, key) for key in keys}


def _unmet_by_exec(asked: Resources, task: Task, cluster: Cluster) -> dict[str, str]:
    offer, keys = cluster.offer, []
    if offer.paid and not set(asked.ports) <= set(offer.request.ports):
        keys.append("ports")
    if asked.autostop and asked.autostop.if_on() != cluster.autostop:
        keys.append("autostop")
    if asked.job_recovery:
        keys.append("job_recovery")
    keys += [f"config.{site}" for site in _other_sites(task, offer)]
    return unmet_keys(asked, task, cluster) | {key: key for key in keys}


def _were_typed(keys: Collection[str], flags: Collection[str]) -> bool:
    return any(key in flags for key in keys)


def _unused_at(offer: Offer, task: Task) -> Iterator[str]:
    if offer.paid and offer.request.walltime:
        yield "walltime has no effect in a cloud. Use --time-limit for the job, and -i or --down for the cluster."
    for site in _other_sites(task, offer):
        yield f"config.{site} has no effect on {offer.infra}. It applies with --infra {site}."
    if "docker" in task.config and _names_a_container(task) and provider(offer.provider).nodes_run_image:
        yield f"config.docker has no effect on {offer.infra}, since a node there is the image itself. Use `volumes`."


def _other_sites(task: Task, offer: Offer) -> list[str]:
    """Returns the kinds of site that the task has settings for, but neither runs at nor names as choices."""
    named = {offer.provider, *(resources.infra.provider for resources in task.resources if resources.infra)}
    return [key for key in task.config if key in _sites() and key not in named]


def _needing_a_command(task: Task, queueing: Queueing) -> list[str]:
    given: dict[str, object] = {
        "--time-limit": queueing.time_limit,
        "--gpu-memory": queueing.gpu_memory_gib,
        "--sweep": queueing.sweep,
        "--host": queueing.hosts,
        "--exclude-host": queueing.exclude_hosts,
        "--preemptible": queueing.preemptible,
        "--enforce-limits": queueing.enforce_limits,
        "framework": task.framework,
    }
    if not task.setup:
        given |= {
            "variables": task.envs or task.secrets,
            "modules": task.modules,
            "conda": task.conda,
            "--retries": queueing.retries,
            "--grace-period": queueing.grace_period,
        }
    if not any((task.setup, task.workdir, task.file_mounts, task.bucket_mounts, task.volumes)):
        given |= {"--after": queueing.after, "--after-any": queueing.after_any, "--priority": queueing.priority}
        given["--on-end"] = queueing.on_end
    return [name for name, value in given.items() if value]


def _sites() -> list[str]:
    """Returns the providers that read a task's `config`."""
    return [name for name, entry in PROVIDERS.items() if entry.kind == "site" or entry.reads_task_config]


def tell_of_wall_time(cluster: Cluster, time_limit: float | None, reporter: Reporter) -> None:
    is_counting_down = cluster.status == ClusterStatus.UP and cluster.ends_at
    left = (cluster.ends_at or 0) - time.time() if is_counting_down else cluster.offer.walltime
    if time_limit and left is not None and time_limit > left:
        reporter.warn(
            f"--time-limit is {time_limit / 60:.0f} min, but the allocation's wall time ends the job within "
            f"{max(0, left) / 60:.0f} min. A launch with --walltime asks for a longer allocation."
        )
