"""Turns a task and the `gcp` section of config.yaml into the values of gcp-ray.yml.j2. It imports no SDK."""

import os
import re
from typing import Any

from msgspec import Struct, json

from sky.model.cluster import Cluster, Machine
from sky.model.errors import InvalidInputError
from sky.model.resources import Resources
from sky.protocol.node_config import ray_resources
from sky.providers.cloud.provider import (
    VmConfig,
    machine_of,
    read_cloud_section,
    requested_image,
    wants_fast_network,
)
from sky.providers.gcp import hardware
from sky.state.config import config_path

ID_LABEL = "sky-cluster-id"
METADATA_KEY = "sky-cluster"
IMAGE_PATH = re.compile(r"(?:.*?/)??projects/(?P<project>[^/]+)/global/images/(?P<family>family/)?(?P<name>[^/]+)")
_DEFAULT_DISK_GIB = 256
# Each tier gives the IOPS and MiB/s of a balanced Hyperdisk, whose price rises with both.
_HYPERDISK_TIERS = {"low": (3000, 140), "high": (6000, 400), "ultra": (20_000, 1200), "best": (20_000, 1200)}


class Images(Struct, frozen=True, kw_only=True):
    cpu: str = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"
    arm: str = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-arm64"
    gpu: str = (
        "projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580"
    )


class GcpConfig(VmConfig, frozen=True, kw_only=True):
    project: str | None = None
    network: str = "default"
    subnet: str | None = None
    ports_source_ranges: tuple[str, ...] = ("0.0.0.0/0",)
    manage_firewall: bool = True
    service_account: str | None = None
    images: Images = Images()
    labels: dict[str, str] = {}


def read_config() -> GcpConfig:
    config = read_cloud_section("gcp", GcpConfig)
    if config.service_account is not None and "@" not in config.service_account:
        raise InvalidInputError(
            f"{config_path()}: gcp.service_account must be an address, such as NAME@PROJECT.iam.gserviceaccount.com."
        )
    return config


def configured_project() -> str | None:
    """The project that the user has chosen over the one that comes with the credentials."""
    return read_config().project or os.environ.get("CLOUDSDK_CORE_PROJECT")


def refusal(resources: Resources, machine: Machine) -> str | None:
    if machine.instance_type in hardware.GPU_SLICES:
        return f"{machine.instance_type} has only a part of a GPU; use g4-standard-48"
    asked_gpu = resources.accelerator and resources.accelerator.type
    if asked_gpu and "MEGA" in asked_gpu.upper() and not machine.instance_type.startswith("a3-megagpu"):
        return f"only a3-megagpu-8g has the {asked_gpu}; ask for {asked_gpu}:8"
    if hardware.attaches_gpus(machine) and hardware.attached_type(machine) is None:
        return f"{machine.instance_type} cannot hold {machine.gpu_count}x {machine.gpu}"
    if resources.disk_iops or resources.disk_throughput:
        if not hardware.takes_hyperdisk(machine.instance_type):
            return "disk_iops and disk_throughput need a series with Hyperdisk, such as C3, N4 or A3; use disk_tier"
        if not 3000 <= (resources.disk_iops or 3000) <= 160_000:
            return "a balanced Hyperdisk has 3,000 to 160,000 IOPS"
        if not 140 <= (resources.disk_throughput or 140) <= 2400:
            return "a balanced Hyperdisk has a throughput of 140 to 2,400 MB/s"
    if image := requested_image(resources, machine.region):
        if not IMAGE_PATH.fullmatch(image):
            return f"image_id {image} is not a GCP image, such as projects/PROJECT/global/images/NAME"
    elif machine.gpu and hardware.arch_of(machine.instance_type) == "aarch64":
        return "there is no default image for Arm machines with GPUs; set image_id"
    return label_refusal(resources.labels)


def template_values(cluster: Cluster) -> dict[str, Any]:
    config, machine, request = read_config(), machine_of(cluster.offer), cluster.offer.request
    if problem := label_refusal(config.labels):
        raise InvalidInputError(f"{config_path()}: {problem}.")
    project = cluster.account or config.project
    network = config.network if "/" in config.network else f"global/networks/{config.network}"
    network_project = found[1] if (found := re.search(r"projects/([^/]+)/", network)) else None
    gpus = cluster.offer.nodes[0].gpus
    policy = own_placement_policy(cluster) or cluster.offer.details.get("placement_policy")
    return {
        "project": project,
        "network": network,
        "subnet": _subnet_path(config.subnet, network_project, machine.region),
        "firewall_project": (network_project or project) if config.manage_firewall else None,
        "tag": prefix_of(cluster),
        "ports": [str(ports) for ports in request.ports],
        "labels": config.labels | request.labels | labels_of(cluster),
        "attached_type": hardware.attached_type(machine) if hardware.attaches_gpus(machine) else None,
        "gpu_count": machine.gpu_count,
        "placement_policy": policy,
        "install_driver": _needs_own_driver(machine, request, config),
        "can_migrate": hardware.can_migrate(machine) and not request.use_spot and not policy,
        "fast_network": request.network_tier == "best",
        "disk": _disk(machine, request, config),
        "resources": {"CPU": max(1, int(machine.cpus)), "GPU": len(gpus)} | ray_resources(None, gpus),
    }


def own_placement_policy(cluster: Cluster) -> str | None:
    """Returns the name of the compact placement policy that sky makes for the cluster. A reservation brings its own."""
    offer = cluster.offer
    is_wanted = wants_fast_network(offer) and hardware.takes_compact_placement(machine_of(offer))
    return prefix_of(cluster) if is_wanted and not offer.reservation else None


def _needs_own_driver(machine: Machine, request: Resources, config: GcpConfig) -> bool:
    """The default GPU image has NVIDIA's open kernel module, which needs Turing or later."""
    return machine.gpu in ("P4", "P100", "V100") and not request.image_id and config.images.gpu == Images().gpu


def _subnet_path(subnet: str | None, project: str | None, region: str) -> str | None:
    if subnet is None or "/" in subnet:
        return subnet
    return (f"projects/{project}/" if project else "") + f"regions/{region}/subnetworks/{subnet}"


def _disk(machine: Machine, request: Resources, config: GcpConfig) -> dict[str, Any]:
    images, is_arm = config.images, hardware.arch_of(machine.instance_type) == "aarch64"
    needs_gpu_image = machine.gpu and not _needs_own_driver(machine, request, config)
    default_image = images.gpu if needs_gpu_image else images.arm if is_arm else images.cpu
    kind, size = hardware.disk_type(machine.instance_type, request), request.disk_size or _DEFAULT_DISK_GIB
    iops, throughput = request.disk_iops, request.disk_throughput
    if kind == "hyperdisk-balanced" and not (iops or throughput) and request.disk_tier in _HYPERDISK_TIERS:
        iops, throughput = _HYPERDISK_TIERS[request.disk_tier]
        iops = min(iops, 500 * size)
    if throughput and not iops:
        iops = max(3000, 4 * throughput)  # Throughput may be at most a quarter of the IOPS.
    image = requested_image(request, machine.region) or default_image
    return {"image": image, "type": kind, "size": size, "iops": iops, "throughput": throughput}


class ClusterMetadata(Struct, frozen=True, kw_only=True):
    """What discovery needs to rebuild a cluster. It is in each node's metadata, since labels lose case and dots."""

    id: str
    name: str
    prefix: str
    owner: str | None
    account: str | None
    launched_at: float
    num_nodes: int
    machine: Machine | None
    request: Resources
    firewall_project: str | None


def metadata_of(cluster: Cluster, firewall_project: str | None) -> str:
    metadata = ClusterMetadata(
        id=cluster.id,
        name=cluster.name,
        prefix=prefix_of(cluster),
        owner=cluster.owner,
        account=cluster.account,
        launched_at=cluster.launched_at,
        num_nodes=len(cluster.offer.nodes),
        machine=cluster.offer.machine,
        request=cluster.offer.request,
        firewall_project=firewall_project,
    )
    return json.encode(metadata).decode()


def prefix_of(cluster: Cluster) -> str:
    """Returns the start of the name of each of the cluster's resources. It is also the network tag of its nodes."""
    if original := cluster.offer.details.get("prefix"):  # A recovered cluster may have been renamed.
        return str(original)
    name = re.sub(r"[^a-z0-9]+", "-", cluster.name.lower())[:30].strip("-")
    return f"sky-{name}-{re.sub(r'[^a-z0-9]', '', cluster.id.lower())[:12]}"


def node_names(cluster: Cluster) -> list[str]:
    """Returns the names of the cluster's nodes, with the head first."""
    return [f"{prefix_of(cluster)}-{index}" for index in range(len(cluster.offer.nodes))]


def labels_of(cluster: Cluster) -> dict[str, str]:
    values = {
        "sky-cluster": cluster.name,
        ID_LABEL: cluster.id,
        "sky-owner": cluster.owner,
        "sky-account": cluster.account,
    }
    return {key: re.sub(r"[^a-z0-9_-]", "-", value.lower())[:63] for key, value in values.items() if value}


def label_refusal(labels: dict[str, str]) -> str | None:
    for key, value in labels.items():
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", key) or not re.fullmatch(r"[a-z0-9_-]{0,63}", value):
            return (
                f"GCP cannot take the label {key}={value}: use up to 63 lower-case letters, digits, hyphens and "
                "underscores, and start the key with a letter"
            )
    return None
