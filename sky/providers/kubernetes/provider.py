"""Runs clusters as pods. Only a launch needs the modules that plan and make them, so those are loaded there."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

from sky.model.cluster import Cluster, Host, Offer
from sky.model.errors import InvalidInputError
from sky.model.reporter import Reporter
from sky.model.resources import Infra
from sky.model.task import Task
from sky.providers.base import Diagnosis, GpuListing, ObservedState, OfferRequest, Offers, OfferSource
from sky.providers.kubernetes import catalog, check, cleanup, instances, manifests, offers
from sky.providers.kubernetes.api import kubeconfig_files
from sky.providers.kubernetes.config import NAME, places, task_settings
from sky.providers.kubernetes.pod_config import read_pod_config
from sky.providers.kubernetes.volumes import check_volume
from sky.remote.parallel import do_each
from sky.remote.render import RayConfig
from sky.state.config import is_enabled, set_enabled


class KubernetesProvider(OfferSource):
    template = "kubernetes-ray.yml.j2"
    nodes_run_image = True
    mounts_volumes = True

    def is_set_up(self) -> bool:
        return is_enabled(NAME)

    def has_credentials(self) -> bool:
        return bool(kubeconfig_files())

    def objections(self, task: Task) -> list[str]:
        try:
            read_pod_config(task_settings(task).pod_config)
            for path, volume in task.volumes.items():
                check_volume(path, volume)
        except InvalidInputError as error:
            return [str(error)]
        return []

    def require_place(self, infra: Infra) -> None:
        places(infra)

    def offers(self, offer_request: OfferRequest, reporter: Reporter) -> Offers:
        reporter.step("Asking Kubernetes what it has")
        return offers.find_offers(offer_request, reporter)

    def list_gpus(self, infra: Infra, reporter: Reporter) -> list[GpuListing]:
        listings = []
        for place in places(infra):
            nodes = catalog.list_nodes(place)
            found = [(node.kind, node.gpu_count, node.name) for node in nodes or () if node.kind]
            if nodes is None:
                reporter.warn(
                    f"You may not list the nodes of {place.infra}, so only kubernetes.gpus tells of its GPUs."
                )
            seen = {kind.type for kind, _, _ in found}
            found += [
                (kind, 1, "(declared)") for kind in catalog.declared_kinds(place.settings) if kind.type not in seen
            ]
            for kind, count, name in found:
                memory = round(kind.memory_mib / 1024) if kind.memory_mib else None
                listings.append(
                    GpuListing(gpu=kind.type, count=count, infra=place.infra, machine=name, memory_gib=memory)
                )
        return listings

    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]:
        try:
            results = do_each(check.check, places(infra))
        except InvalidInputError as error:
            results = [[Diagnosis(NAME, "access", "error", str(error))]]
        if not infra.path:  # One context says nothing of the one that a task without a place would use.
            set_enabled(NAME, any(all(line.level != "error" for line in lines) for lines in results))
        return [line for lines in results for line in lines]

    def template_values(self, cluster: Cluster) -> dict[str, Any]:
        return manifests.template_values(cluster)

    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        from sky.providers.kubernetes import creation  # It loads the installer, which `sky status` does without.

        return creation.create(cluster, ray_config, reporter)

    def guarding_launch(self, cluster: Cluster) -> AbstractContextManager[None]:
        return nullcontext() if cluster.has_been_up else cleanup.deleting_if_killed(instances.api_of(cluster), cluster)

    def why_cannot(self, offer: Offer, ending: Literal["stop", "autostop", "autodown"]) -> str | None:
        if ending == "autodown" or manifests.details_of(offer).state_mount:
            return None
        remedy = "Use `sky down`" if ending == "stop" else "Add --down"
        return f"Pods that stop lose their files and their queue. {remedy}, or give the task `volumes` to keep them."

    def lasting_folder(self, cluster: Cluster) -> str | None:
        mount = manifests.details_of(cluster.offer).state_mount
        if mount is None or mount.claim is None:
            return None
        folder = f"{manifests.root_of(cluster)}/clusters/{cluster.folder_name}/workdir".removeprefix(f"{mount.path}/")
        return f"{'/'.join(filter(None, (mount.sub_path, folder)))} in the claim {mount.claim}"

    def prepare_autostop(self, cluster: Cluster) -> None:
        instances.prepare_autostop(cluster)

    def inspect(self, cluster: Cluster) -> ObservedState:
        return instances.observe(cluster)

    def stop(self, cluster: Cluster, reporter: Reporter) -> None:
        instances.stop(cluster, reporter)

    def release(self, cluster: Cluster, reporter: Reporter) -> None:
        instances.release(cluster, reporter)

    def discover(self, reporter: Reporter) -> list[Cluster]:
        return self.discover_in(Infra(provider=NAME), reporter)

    def discover_in(self, infra: Infra, reporter: Reporter) -> list[Cluster]:
        return [cluster for found in do_each(instances.discover, places(infra)) for cluster in found]
