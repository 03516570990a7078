"""Gives a submission its container: pins the task's image, and makes sure that the cluster has it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import structs

from sky.model.cluster import Cluster, Node, Offer
from sky.model.errors import InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.images import (
    IMAGE_PREFIX,
    Image,
    JobContainer,
    container_image,
    full_image_name,
    registry_login,
    without_prefix,
)
from sky.model.reporter import Reporter
from sky.model.resources import Resources
from sky.model.task import Task
from sky.protocol.messages import CheckMounts, ContainerFound, Done, FindContainer, KeepContainer
from sky.providers.registry import PROVIDERS, provider
from sky.remote.parallel import try_each
from sky.remote.session import Session
from sky.task.run_options import read_run_options
from sky.transport.connect import transport_to

if TYPE_CHECKING:
    from sky.remote.images.registry import Repository


class TaskImages:
    """The images of one submission. Each tag is pinned once, however often it is asked for."""

    def __init__(self, task: Task, *, is_launch: bool) -> None:
        self._task, self._is_launch = task, is_launch
        self._login = registry_login(task.envs | task.secrets)
        self._volumes = read_run_options(task).volumes
        self._repositories: dict[str, Repository] = {}
        self._pinned: dict[str, Image] = {}

    def usable_offers(self, offers: Sequence[Offer], reporter: Reporter) -> list[Offer]:
        """Asks the registry before anything is started. Returns the offers whose CPU the image was built for."""
        usable, problem = [], ""
        for offer in offers if offers[0].paid else offers[:1]:
            name = None if provider(offer.provider).nodes_run_image else container_image(offer.request)
            image = self.pin(name, reporter) if name else None
            if image and offer.machine and offer.machine.arch not in image.variants:
                problem = problem or _not_built_for(image, offer.machine.arch)
            else:
                usable.append(offer)
        if not usable:
            raise ResourcesUnavailableError(problem)
        return usable

    def deliver(self, session: Session, reporter: Reporter, *, is_managed: bool) -> JobContainer | None:
        """Returns the job's container once the head has its layers, or None if the job needs none of its own."""
        cluster = session.cluster
        if not (name := self._name_at(cluster)):
            return None
        if cluster.runs_release_1:
            raise InvalidInputError(cluster.upgrade_advice("lacks containers"))
        name = full_image_name(name, self._login)
        known = session.call(FindContainer(name), ContainerFound).container
        # An exec stays in the container where `setup` ran, even if the tag has moved.
        if known and not self._is_launch:
            return structs.replace(known, volumes=self._volumes or known.volumes)
        session.call(CheckMounts((), in_container=True), Done)
        container = JobContainer(self._pull(session, name, known.image if known else None, reporter), self._volumes)
        session.call(KeepContainer(container, is_default=self._is_launch and not is_managed), Done)
        return structs.replace(container, is_new=True)

    def _name_at(self, cluster: Cluster) -> str | None:
        if provider(cluster.offer.provider).nodes_run_image:
            return None
        alternatives = self._task.resources
        with suppress(InvalidInputError):  # An exec runs on its cluster, wherever the task would have gone.
            alternatives = cluster.alternatives_here(self._task)
        served = cluster.offer.request
        chosen = min(
            alternatives, key=lambda one: (one.image_id != served.image_id, one.accelerator != served.accelerator)
        )
        if isinstance(chosen.image_id, dict):
            return (
                without_prefix(chosen.image_id.get(cluster.offer.machine.region, "")) if cluster.offer.machine else None
            )
        return container_image(chosen)

    def _pull(self, session: Session, name: str, known: Image | None, reporter: Reporter) -> Image:
        from sky.remote.images.delivery import deliver_layers  # An exec with a known image need not load requests.
        from sky.remote.images.registry import RegistryUnreachableError

        try:
            image = self.pin(name, reporter)
        except RegistryUnreachableError as error:
            if known is None:
                raise
            reporter.warn(f"{error} This job uses the image that {session.cluster.name} has, {known}.")
            return known
        if known and known.digest != image.digest:
            reporter.warn(
                f"{name} has changed, so jobs now get a new container, without what earlier ones installed. "
                f"To go back, give --image-id docker:{known}."
            )
        machines = _machines_of(session.cluster)
        if not (variants := [image.variants[machine] for machine in machines if machine in image.variants]):
            raise ResourcesUnavailableError(_not_built_for(image, " and ".join(machines)))
        layers = [layer for variant in variants for layer in variant.layers]
        deliver_layers(session, self._repositories[name], name, layers, reporter)
        return image

    def pin(self, name: str, reporter: Reporter) -> Image:
        from sky.remote.images.registry import Repository  # An exec with a known image need not load requests.

        name = full_image_name(name, self._login)
        if name not in self._pinned:
            reporter.step(f"Looking up {name}")
            repository = self._repositories[name] = Repository(name, self._login)
            self._pinned[name] = repository.pin()
            if repository.scheme == "http" and not repository.is_on_this_machine:
                reporter.note(f"{repository.host} has no TLS, so it is read over plain HTTP.")
        return self._pinned[name]


def with_pinned_images(task: Task, reporter: Reporter) -> Task:
    """Names each image by its digest, so that every attempt of a managed job runs the image that was submitted."""
    images = TaskImages(task, is_launch=True)

    def pinned(resources: Resources) -> Resources:
        name, infra = container_image(resources), resources.infra
        if not name or (infra and infra.provider in PROVIDERS and provider(infra.provider).nodes_run_image):
            return resources
        return structs.replace(resources, image_id=f"{IMAGE_PREFIX}{images.pin(name, reporter)}")

    return structs.replace(task, resources=tuple(map(pinned, task.resources)))


def _not_built_for(image: Image, machine: str) -> str:
    return (
        f"{image.name} is built for {' and '.join(image.variants)}, but the nodes are {machine}. Use an image for them."
    )


def _machines_of(cluster: Cluster) -> list[str]:
    """Returns the kinds of CPU that the cluster's nodes have."""
    if cluster.offer.machine:
        return [cluster.offer.machine.arch]
    if cpu_types := cluster.offer.details.get("cpu_types"):
        return list(cpu_types)

    def ask(node: Node) -> str:
        return transport_to(node.login).run(["uname", "-m"]).stdout.decode().strip()

    found = try_each(ask, list({node.login: node for node in cluster.nodes}.values()))
    if isinstance(found[0], SkyError):
        raise found[0]
    return sorted({machine for machine in found if isinstance(machine, str)})
