"""Facts about Compute Engine's machine series that its API does not give."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Machine
from sky.model.gpu_names import type_of
from sky.model.resources import Resources


class _AttachableGpu(NamedTuple):
    accelerator_type: str
    limits: dict[int, tuple[int, int]]  # Each GPU count on sale maps to the most CPUs and GiB that its N1 may have.


_ATTACHABLE = {
    "T4": _AttachableGpu("nvidia-tesla-t4", {1: (48, 312), 2: (48, 312), 4: (96, 624)}),
    "P4": _AttachableGpu("nvidia-tesla-p4", {1: (24, 156), 2: (48, 312), 4: (96, 624)}),
    "P100": _AttachableGpu("nvidia-tesla-p100", {1: (16, 104), 2: (32, 208), 4: (64, 208)}),
    "V100": _AttachableGpu("nvidia-tesla-v100", {1: (12, 78), 2: (24, 156), 4: (48, 312), 8: (96, 624)}),
}
_MEMORY_GIB = {
    "T4": 16, "P4": 8, "P100": 16, "V100": 16, "L4": 24, "A100": 40, "A100-80GB": 80,
    "H100": 80, "H200": 141, "B200": 180, "RTXPRO6000": 96,
}  # fmt: skip
_BUILT_IN = {
    "a2-highgpu": "A100", "a2-megagpu": "A100", "a2-ultragpu": "A100-80GB", "a3-highgpu": "H100", "a3-megagpu": "H100",
    "a3-edgegpu": "H100", "a3-ultragpu": "H200", "a4-highgpu": "B200", "g2-standard": "L4", "g4-standard": "RTXPRO6000",
}  # fmt: skip
SHARED_CORES = {"f1-micro": 0.2, "g1-small": 0.5, "e2-micro": 0.25, "e2-small": 0.5, "e2-medium": 1.0}
# The API counts the part of a GPU that each of these has as one GPU.
GPU_SLICES = ("g4-standard-6", "g4-standard-12", "g4-standard-24")
_NOT_ON_DEMAND = re.compile(r"a3-highgpu-[124]g|a3-ultragpu-|a4-")
_TAKES_COMPACT_PLACEMENT = re.compile(r"(a[234]|g[24]|c[234]d?|h3|h4d|n2d?)-")
_ARM = re.compile(r"(t2a|c4a|n4a|a4x)-")
_HYPERDISK_ONLY = re.compile(r"[a-z]4[a-z]?-|a3-ultragpu-")
_TAKES_HYPERDISK = re.compile(r"([a-z][34][a-z]?|m1|m2)-")
_NO_STANDARD_DISK = re.compile(r"([a-z]3[a-z]?|g2)-")
_CANNOT_MIGRATE = re.compile(r"h3-|h4d-|z3-|.*-metal$")


def series_of(instance_type: str) -> str:
    return instance_type.partition("-")[0]


def arch_of(instance_type: str) -> str:
    return "aarch64" if _ARM.match(instance_type) else "x86_64"


def gpu_of(accelerator_type: str) -> str:
    return type_of(accelerator_type.replace("-", " "))


def gpu_memory_mib(gpu: str) -> int | None:
    return _MEMORY_GIB[gpu] * 1024 if gpu in _MEMORY_GIB else None


def attaches_gpus(machine: Machine) -> bool:
    """Whether the machine's GPUs must be requested separately. Every series but N1 has its GPUs built in."""
    return machine.gpu is not None and series_of(machine.instance_type) == "n1"


def attachable_types() -> list[str]:
    return [gpu.accelerator_type for gpu in _ATTACHABLE.values()]


def attached_type(machine: Machine) -> str | None:
    """Returns the accelerator type to request for an N1 machine, or None if it cannot hold its GPUs."""
    gpu = _ATTACHABLE.get(machine.gpu or "")
    if gpu is None or machine.gpu_count not in gpu.limits:
        return None
    cpus, memory_gib = gpu.limits[machine.gpu_count]
    return gpu.accelerator_type if machine.cpus <= cpus and machine.memory_gib <= memory_gib else None


def can_migrate(machine: Machine) -> bool:
    return machine.gpu is None and not _CANNOT_MIGRATE.match(machine.instance_type)


def markets(instance_type: str) -> tuple[str, ...]:
    if series_of(instance_type) == "a4x":
        return ()
    return ("spot",) if _NOT_ON_DEMAND.match(instance_type) else ("on-demand", "spot")


def takes_compact_placement(machine: Machine) -> bool:
    return bool(_TAKES_COMPACT_PLACEMENT.match(machine.instance_type))


def takes_hyperdisk(instance_type: str) -> bool:
    return bool(_TAKES_HYPERDISK.match(instance_type))


def disk_type(instance_type: str, resources: Resources) -> str:
    if resources.disk_iops or resources.disk_throughput or _HYPERDISK_ONLY.match(instance_type):
        return "hyperdisk-balanced"
    if resources.disk_tier in ("high", "ultra", "best") and series_of(instance_type) != "h3":
        return "pd-ssd"
    if resources.disk_tier == "low" and not _NO_STANDARD_DISK.match(instance_type):
        return "pd-standard"
    return "pd-balanced"


def variants(row: Machine) -> Iterator[Machine]:
    """The machines that a price list's row can stand for."""
    arch = arch_of(row.instance_type)
    for gpu, count in _gpu_choices(row):
        memory = row.gpu_memory_mib or gpu_memory_mib(gpu or "")
        variant = structs.replace(row, arch=arch, gpu=gpu, gpu_count=count, gpu_memory_mib=memory)
        if not attaches_gpus(variant) or attached_type(variant):
            yield variant


def _gpu_choices(row: Machine) -> list[tuple[str | None, int]]:
    """The GPUs that a price list's row can stand for. Some lists leave a machine's GPUs out, or misname them."""
    if row.instance_type in GPU_SLICES:
        return []
    if gpu := _BUILT_IN.get("-".join(row.instance_type.split("-")[:2])):
        named = re.search(r"-(\d+)g\b", row.instance_type)
        by_cpus = {24: 2, 48: 4, 96: 8}.get(int(row.cpus), 1) if gpu == "L4" else int(row.cpus) // 48
        count = row.gpu_count or (int(named[1]) if named else by_cpus)
        return [(gpu, count)] if count else []
    if row.gpu is None and series_of(row.instance_type) == "n1":
        return [(None, 0), *((gpu, count) for gpu, device in _ATTACHABLE.items() for count in device.limits)]
    return [(row.gpu, row.gpu_count)]
