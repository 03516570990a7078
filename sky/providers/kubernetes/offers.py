"""Turns a task into offers of pods. An offer holds all that is needed to make its pods again."""

import sys

from msgspec import structs, to_builtins

from sky.model.cluster import Offer
from sky.model.errors import InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.images import container_image, full_image_name, registry_login
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.task import Task
from sky.providers.base import OfferRequest, Offers, how_to_reach_pod_port, keys_without_effect, why_it_needs_a_cloud
from sky.providers.kubernetes.api import KubernetesError
from sky.providers.kubernetes.catalog import NodeSize, PodSize, list_nodes, pod_sizes
from sky.providers.kubernetes.config import NAME, PodPlace, places, unread_task_keys
from sky.providers.kubernetes.manifests import MOST_PODS, QUEUE_LABEL, PodDetails, VolumeMount
from sky.providers.kubernetes.pod_config import merged
from sky.providers.kubernetes.volumes import mounts_for

# With the client's own version of Python, the runtime needs no download.
DEFAULT_IMAGE = f"python:3.{sys.version_info.minor}"


def find_offers(request: OfferRequest, reporter: Reporter) -> Offers:
    task = request.task
    if task.num_nodes > MOST_PODS:
        return Offers(refusals=[f"{NAME}: a cluster has at most {MOST_PODS:,} pods. Ask for fewer nodes."])
    offers: list[Offer] = []
    refusals: list[str] = []
    surveyed: dict[str, tuple[list[NodeSize] | None, tuple[VolumeMount, ...]]] = {}
    for resources in request.alternatives:
        if why := why_it_needs_a_cloud(resources):
            refusals.append(f"{NAME}: {why}")
            continue
        try:
            allowed = places(resources.infra, task)
        except InvalidInputError as error:
            if resources.infra:
                raise
            reporter.warn(f"{NAME} is left out: {error}")
            continue
        for place in allowed:
            try:
                if place.infra not in surveyed:
                    surveyed[place.infra] = list_nodes(place), mounts_for(task, place.namespace)
                nodes, mounts = surveyed[place.infra]
                sizes = pod_sizes(resources, task.num_nodes, nodes, place.settings)
                offers += [_offer(request, resources, place, size, mounts) for size in sizes]
            except SkyError as error:
                # A task that may run elsewhere must not go there unnoticed because a login has expired.
                if isinstance(error, KubernetesError) and (len(allowed) > 1 or not resources.infra):
                    reporter.warn(f"{place.infra} is left out: {error}")
                refusals.append(f"{place.infra}: {error}")
    return Offers(offers, refusals)


def _offer(
    request: OfferRequest, resources: Resources, place: PodPlace, size: PodSize, mounts: tuple[VolumeMount, ...]
) -> Offer:
    task, settings = request.task, place.settings
    queue = settings.kueue and settings.kueue.local_queue_name
    pod_config = merged({"metadata": {"labels": {QUEUE_LABEL: queue} if queue else {}}}, settings.pod_config)
    has_exact_memory = resources.memory is not None and not resources.memory.at_least
    details = PodDetails(
        namespace=place.namespace,
        server=place.server,
        image=_image(task, resources, place),
        has_login=registry_login(task.envs | task.secrets) is not None,
        gpu_resource=size.kind.resource if size.kind else None,
        node_selector=dict(size.kind.selector) if size.kind else {},
        limits_cpus=bool(settings.set_pod_resource_limits),
        limits_memory=bool(settings.set_pod_resource_limits) or has_exact_memory,
        pod_config=merged(pod_config, {"metadata": {"labels": resources.labels}}),
        provision_seconds=None if settings.provision_timeout is None else min(settings.provision_timeout, 1e9),
        has_autoscaler=settings.autoscaler is not None,
        mounts=mounts,
        volumes=task.volumes,
        task_config=task.config.get(NAME),
    )
    return Offer(
        infra=place.infra,
        nodes=(size.capacity,) * task.num_nodes,
        request=resources,
        in_pods=True,
        warnings=_warnings(task, resources, request.cluster_name),
        details=to_builtins(details),
    )


def _image(task: Task, resources: Resources, place: PodPlace) -> str:
    if isinstance(resources.image_id, dict):
        if (named := resources.image_id.get(place.namespace.context)) is None:
            raise ResourcesUnavailableError("image_id names no image for this context. Give one image for all.")
        resources = structs.replace(resources, image_id=named)
    # A pod has no machine image, so a name without the prefix can only mean a container's.
    image = container_image(resources) or str(resources.image_id or place.settings.image or "").removeprefix("docker:")
    return full_image_name(image, registry_login(task.envs | task.secrets)) if image else DEFAULT_IMAGE


def _warnings(task: Task, resources: Resources, cluster_name: str) -> tuple[str, ...]:
    unused = keys_without_effect(structs.replace(resources, labels={}, ports=(), image_id=None), "walltime")
    warnings = []
    if keys := ", ".join(filter(None, (unused, *unread_task_keys(task)))):
        warnings.append(f"These have no effect on Kubernetes: {keys}. `pod_config` changes the pods in other ways.")
    if resources.ports:
        warnings.append(how_to_reach_pod_port(cluster_name, resources.ports[0].ports[0]))
    return tuple(warnings)
