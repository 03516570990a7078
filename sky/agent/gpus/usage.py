"""Reads what each GPU is doing now, and makes the variables that show a job only its own GPUs."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from sky.agent.gpus import amd, nvidia
from sky.agent.gpus.tools import HostTools, leading_number, normal_address
from sky.model.gpus import Gpu, GpuUsage

# These parts of a desktop open a compute context, and so are listed beside real work.
_DISPLAY = re.compile(
    r"(?:^|/)(?:Xorg|Xwayland|gnome-shell|gnome-remote-desktop-daemon|kwin_\w+|plasmashell)(?: |$)"
    r"|--type=gpu-process"
)
_last_listed: dict[str, frozenset[str]] = {}


def last_listed() -> frozenset[str] | None:
    """Returns the ids and indexes of the GPUs that the drivers listed when this process last read usage, if it has."""
    return frozenset().union(*_last_listed.values()) if _last_listed else None


def read_usage(gpus: Sequence[Gpu], host: HostTools | None = None) -> dict[str, GpuUsage]:
    """Returns usage by GPU id. A GPU that no tool reports on is left out, as are MIG slices."""
    host = host or HostTools(time_limit=10)
    usage = {}
    for vendor, read in (("nvidia", _read_nvidia), ("amd", _read_amd)):
        if own := [gpu for gpu in gpus if gpu.vendor == vendor]:
            known = read(host)
            _last_listed[vendor] = frozenset(known)
            for gpu in own:
                # A declared GPU has no UUID or address; its selector is the tool's index.
                found = known.get(gpu.id) or known.get(gpu.selector)
                if found is not None:
                    usage[gpu.id] = found
    return usage


def _read_nvidia(host: HostTools) -> dict[str, GpuUsage]:
    """Returns usage by UUID and by index."""
    rows = nvidia.query_rows(nvidia.query(host, "index,uuid,utilization.gpu,memory.used"), 4)
    processes: dict[str, dict[int, int]] = {}
    listing = nvidia.query(host, "gpu_uuid,pid,used_memory,process_name", "compute-apps")
    for uuid, pid, memory, name in nvidia.query_rows(listing, 4):
        if pid.isdecimal() and not _DISPLAY.search(name):
            # Processes of another PID namespace may all be listed under one pid.
            own = processes.setdefault(uuid, {})
            own[int(pid)] = own.get(int(pid), 0) + (leading_number(memory) or 0)
    known = {uuid: _usage(None, None, found) for uuid, found in processes.items()}
    for index, uuid, load, memory in rows:
        known[index] = known[uuid] = _usage(leading_number(load), leading_number(memory), processes.get(uuid, {}))
    return known


def _usage(load: int | None, memory_mib: int | None, processes: dict[int, int]) -> GpuUsage:
    """`processes` gives each pid's MiB, or 0 where the driver does not say."""
    return GpuUsage(load, memory_mib, tuple(sorted(processes)), {pid: mib for pid, mib in processes.items() if mib})


def _read_amd(host: HostTools) -> dict[str, GpuUsage]:
    """Returns usage by PCI address and by index."""
    processes = {node.address: _amd_processes(host, node.gpu_id) for node in amd.compute_nodes(host)}
    known = {address: _usage(None, None, found) for address, found in processes.items()}
    answer = host.run("rocm-smi", "--showuse", "--showbus", "--showmeminfo", "vram", "--json")
    for number, facts in amd.rocm_smi_gpus(answer).items() if answer else ():
        address = normal_address(facts.get("pci bus", "")) or ""
        known[str(number)] = known[address] = _usage(
            leading_number(facts.get("gpu use (%)", "")),
            amd.mib_from_bytes(facts.get("vram total used memory (b)", "")),
            processes.get(address, {}),
        )
    return known | {str(number): known[address] for number, address in enumerate(processes)}


def _amd_processes(host: HostTools, gpu_id: str) -> dict[int, int]:
    processes = {}
    for path in Path(host.root, "sys/class/kfd/kfd/proc").glob(f"[0-9]*/vram_{gpu_id}"):
        with contextlib.suppress(OSError, ValueError):  # The process may have just ended.
            if size := int(path.read_text()):
                processes[int(path.parent.name)] = size >> 20
    return processes


def visibility_variables(gpus: Sequence[Gpu]) -> dict[str, str]:
    """A rank's GPUs are all of one type, and so of one vendor."""
    selectors = ",".join(gpu.selector for gpu in gpus)
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": selectors}
    if gpus and gpus[0].vendor == "nvidia":
        # AMD's variables stay unset, since some libraries take them as a sign of AMD's GPUs.
        return variables
    # ROCm filters first. HIP then applies its own variable, or else CUDA's, to the GPUs that are left.
    renumbered = ",".join(map(str, range(len(gpus))))
    return variables | {
        "ROCR_VISIBLE_DEVICES": selectors,
        "HIP_VISIBLE_DEVICES": renumbered,
        "CUDA_VISIBLE_DEVICES": renumbered,
    }
