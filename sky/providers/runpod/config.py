"""Turns a task and the `runpod` section of config.yaml into an offer, and into the values of runpod-ray.yml.j2."""

import math
import os
import posixpath
import re
from typing import Any

import msgspec
from msgspec import Struct, structs

from sky.model.cluster import Cluster, Machine, Offer
from sky.model.demand import demand_of
from sky.model.errors import InvalidInputError, ResourcesUnavailableError
from sky.model.images import container_image, full_image_name, registry_login, without_prefix
from sky.model.resources import Resources
from sky.model.task import Task, Volume
from sky.providers.cloud.provider import CloudConfig, machine_of, read_cloud_section, wants_fast_network
from sky.state.config import config_path

ANYWHERE = "anywhere"  # In this region, RunPod chooses the data center.
COMMUNITY = "_COMMUNITY"  # An instance type ends with this or with _SECURE, unless it has no GPU.
_NVIDIA_IMAGE, _ITS_CUDA_VERSION = "runpod/pytorch:1.0.2-cu1281-torch280-ubuntu2404", "12.8"
_PLAIN_IMAGE = "runpod/base:1.0.2-ubuntu2204"
_VOLUME_PATH = "/runpod-volume"
_DEFAULT_DISK_GB, _DISK_GB_PER_CPU, _SMALLEST_DISK_GB = 100, 5, 10
_MOST_PORTS = 100
_MOST_INSTANT_NODES = 8
# RunPod does not say beforehand how many CPUs and how much memory come with a GPU. Larger requests are refused at once.
_MOST_CPUS_PER_GPU, _MOST_GIB_PER_GPU = 64, 512
_WITHOUT_EFFECT = ("disk_tier", "disk_iops", "disk_throughput", "labels")


class RunpodConfig(CloudConfig, frozen=True, kw_only=True):
    community: bool = False  # Whether plans may choose hardware that third parties host.
    min_cuda_version: str | None = None  # The host's driver must support this version, such as 12.4.


class Details(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an offer needs from its task beyond the resources."""

    image: str | None = None  # None means the default.
    has_login: bool = False
    volumes: dict[str, Volume] = {}

    @property
    def volumes_by_path(self) -> dict[str, Volume]:
        return {posixpath.normpath(re.sub("^~/", "/root/", path)): volume for path, volume in self.volumes.items()}

    @property
    def network_volume(self) -> Volume | None:
        named = [volume for volume in self.volumes.values() if volume.name]
        return max(named, key=lambda volume: volume.size_gib or 0, default=None)


def read_config() -> RunpodConfig:
    config = read_cloud_section("runpod", RunpodConfig)
    if odd := [region for region in config.regions or () if not re.fullmatch(r"[A-Z]{2}", region)]:
        raise InvalidInputError(f"{config_path()}: runpod.regions lists countries, such as US or RO, not {odd[0]!r}.")
    if config.min_cuda_version is not None and not re.fullmatch(r"[0-9]+\.[0-9]+", config.min_cuda_version):
        raise InvalidInputError(f"{config_path()}: runpod.min_cuda_version must be MAJOR.MINOR, such as 12.4.")
    return config


def api_url() -> str:
    return (os.environ.get("SKY_RUNPOD_API_URL") or "https://api.runpod.io").rstrip("/")


def country_of(data_center: str) -> str:
    """A data center's name starts with its country, as US-CA-2 does, or with a continent, as EU-RO-1 does."""
    first, _, rest = data_center.partition("-")
    return rest.partition("-")[0] if first in ("EU", "OC", "AP") or len(first) == 3 else first


def details_of(offer: Offer) -> Details:
    return msgspec.convert(offer.details, Details)


def has_nvidia_gpus(offer: Offer) -> bool:
    return any(gpu.vendor == "nvidia" for gpu in offer.nodes[0].gpus)


def why_disk_is_not_kept(offer: Offer) -> str | None:
    """Why these pods have no volume disk, which is all of a pod that outlives a stop, or None if they have one."""
    if wants_fast_network(offer):
        return "the pods of an Instant Cluster (network_tier: best)"
    if details_of(offer).network_volume:
        return "a pod with a network volume"
    return None if machine_of(offer).gpu else "a pod without GPUs"


def community_refusal(resources: Resources, machine: Machine) -> str | None:
    if not machine.instance_type.endswith(COMMUNITY) or resources.instance_type or read_config().community:
        return None
    return (
        "only community pods fit, which run on third parties' hardware. To allow them, set "
        f"`runpod: {{community: true}}` in config.yaml, or pass --instance-type {machine.instance_type}."
    )


def refusal(resources: Resources, machine: Machine) -> str | None:
    name, demand = machine.instance_type, demand_of(resources)
    # sky's GPU types leave out the form factor, but RunPod sells each at its own price.
    asked, sold = _form_factor(demand.gpu_type or ""), _form_factor(name)
    if asked and asked != (sold or ("PCIE" if re.match("[AH]100", machine.gpu or "") else asked)):
        return f"it has no {demand.gpu_type} there, but {name}. Ask for {machine.gpu}."
    most_cpus, most_gib = _MOST_CPUS_PER_GPU * machine.gpu_count, _MOST_GIB_PER_GPU * machine.gpu_count
    if machine.gpu and (demand.cpus > most_cpus or demand.memory_gib > most_gib):
        return f"{name} has no more than {most_cpus} CPUs and {most_gib} GiB. Ask for less, or for more GPUs."
    image = resources.image_id[machine.region] if isinstance(resources.image_id, dict) else resources.image_id
    if image and not without_prefix(image):
        return f"a pod is a container, so image_id must be docker:IMAGE. Write docker:{image}, or pass --image-id none."
    if sum(len(span.ports) for span in resources.ports) > _MOST_PORTS:
        return f"sky maps at most {_MOST_PORTS} ports of a pod. List fewer; `sky port-forward` reaches any port."
    return None


def _form_factor(name: str) -> str | None:
    found = re.search("SXM|NVL|PCIE", name.upper())
    return found[0] if found else None


def adapt(offer: Offer, task: Task) -> Offer:
    request = offer.request
    image = container_image(request)
    login = registry_login(task.envs | task.secrets) if image else None
    details = Details(image=image and full_image_name(image, login), has_login=bool(login), volumes=task.volumes)
    if why := next(iter(objections(task)), None) or _why_not_several(offer, details):
        raise ResourcesUnavailableError(why)
    warnings = []
    if unused := [key for key in _WITHOUT_EFFECT if getattr(request, key)]:
        warnings.append(f"These have no effect on RunPod: {', '.join(unused)}.")
    if wants_fast_network(offer):
        warnings.append(
            "An Instant Cluster cannot end by itself. It is billed until `sky down`, even if this launch is killed."
        )
    return structs.replace(with_assumed_size(offer), details=msgspec.to_builtins(details), warnings=tuple(warnings))


def with_assumed_size(offer: Offer) -> Offer:
    """Until a GPU pod runs and can be asked, it is taken to have the CPUs and memory that the task needs."""
    if machine_of(offer).cpus:
        return offer
    demand = demand_of(offer.request)
    node = structs.replace(offer.nodes[0], cpus=max(1, math.ceil(demand.cpus)), memory_gib=demand.memory_gib)
    return structs.replace(offer, nodes=(node,) * len(offer.nodes))


def objections(task: Task) -> list[str]:
    found = [
        f"a RunPod pod has no FUSE, so it cannot mount the bucket at {path}. Use `mode: COPY`, or a network volume."
        for path, bucket in task.bucket_mounts.items()
        if bucket.mode != "COPY"
    ]
    found += (
        f"RunPod cannot mount a volume at {path}. Begin the path with / or ~/."
        for path in task.volumes
        if not path.startswith(("/", "~/"))
    )
    if len(names := sorted({volume.name for volume in task.volumes.values() if volume.name})) > 1:
        found.append(f"a RunPod pod mounts one network volume, not {' and '.join(names)}. Use one, with `sub_path`.")
    return found


def _why_not_several(offer: Offer, details: Details) -> str | None:
    if len(offer.nodes) > 1 and not has_nvidia_gpus(offer):
        return "only pods with NVIDIA GPUs can reach each other. Ask for such GPUs, or for one node."
    if not wants_fast_network(offer):
        return None
    remedy = "Leave out `network_tier: best`."
    if len(offer.nodes) > _MOST_INSTANT_NODES:
        return f"an Instant Cluster has at most {_MOST_INSTANT_NODES} nodes. {remedy}"
    if machine_of(offer).instance_type.endswith(COMMUNITY):
        return f"an Instant Cluster has no community pods. {remedy}"
    return f"an Instant Cluster cannot log in to a registry. {remedy}" if details.has_login else None


def volume_path(details: Details) -> str:
    """Where RunPod mounts the network volume. The boot script links the task's other destinations to it."""
    whole = (path for path, volume in details.volumes_by_path.items() if volume.name and not volume.sub_path)
    return next(whole, _VOLUME_PATH)


def template_values(cluster: Cluster) -> dict[str, Any]:
    offer, machine, details = cluster.offer, machine_of(cluster.offer), details_of(cluster.offer)
    is_nvidia = has_nvidia_gpus(offer)
    disk = offer.request.disk_size or (_DEFAULT_DISK_GB if machine.gpu else _DISK_GB_PER_CPU * int(machine.cpus))
    disk += math.ceil(sum(volume.size_gib or 0 for volume in details.volumes.values() if not volume.name))
    cuda_version = read_config().min_cuda_version or (None if details.image else _ITS_CUDA_VERSION)
    ports = dict.fromkeys([22, *(port for span in offer.request.ports for port in span.ports)])
    return {
        "name": f"sky-{cluster.folder_name}",
        "machine": machine,
        "tier": "COMMUNITY" if machine.instance_type.endswith(COMMUNITY) else "SECURE",
        "is_instant_cluster": wants_fast_network(offer),
        "image": details.image or (_NVIDIA_IMAGE if is_nvidia else _PLAIN_IMAGE),
        "cuda_version": cuda_version if is_nvidia else None,
        "disk": max(disk, _SMALLEST_DISK_GB),
        "has_volume_disk": why_disk_is_not_kept(offer) is None,
        "network_volume": details.network_volume,
        "volume_path": volume_path(details),
        "ports": [f"{port}/tcp" for port in ports],
    }
