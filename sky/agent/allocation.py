"""A batch job runs this one task on each of its hosts. It becomes the guardian, and so owns every process there."""

import argparse
import os
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import closing, suppress

import psutil
from msgspec import json, structs

from sky.agent import rank_files
from sky.agent.gpus.probe import probe
from sky.agent.head.offline import end_staging
from sky.agent.layout import NodeFolder
from sky.agent.processes import OWNER_VARIABLE, owner_label
from sky.agent.site_scripts import GPU_VARIABLES, write_srun_scripts
from sky.agent.worker import lifecycle
from sky.model.demand import Capacity
from sky.model.errors import SkyError
from sky.model.gpu_names import matches
from sky.model.gpus import Gpu, Inventory
from sky.model.host_facts import inventory_from
from sky.model.resources import Accelerator
from sky.protocol.node_config import OWN_MEMORY_MIB, AllocationPlan, Endpoint

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_HEAD_LIMIT = 300
_CONNECT_SECONDS = 20


def granted_gpus(
    found: Inventory, environment: Mapping[str, str], asked: Accelerator | None, *, takes_all: bool = False
) -> tuple[Gpu, ...]:
    """Returns the GPUs among those `found` that the site's scheduler gave to this job.

    With `takes_all`, the scheduler does not manage GPUs, and they come with the host.
    """
    listed = next((environment[name] for name in _VISIBILITY if environment.get(name)), "")
    entries = [entry.strip() for entry in listed.split(",") if entry.strip() not in ("", "NoDevFiles", "-1")]
    if not entries and not asked:
        return ()
    if asked and not found.gpus and (takes_all or found.problems):
        raise SkyError(f"{socket.gethostname()} has no GPU that works. {' '.join(found.problems)}")
    if takes_all or len(found.gpus) == (len(entries) or (asked and max(1, asked.count))):
        gpus = found.gpus  # The job has the whole host, or a cgroup hides the rest and counts from 0.
    elif entries:
        gpus = tuple(_gpu_named(entry, found) for entry in entries)
    else:
        raise SkyError(
            f"The job asked for {asked}, but the scheduler named no GPUs in CUDA_VISIBLE_DEVICES, "
            f"and the host shows {len(found.gpus)}. {' '.join(found.problems)}"
        )
    if asked and asked.type:
        name = asked.type
        gpus = tuple(gpu if matches(name, gpu.type) else structs.replace(gpu, granted_for=name) for gpu in gpus)
    return gpus


def _gpu_named(entry: str, found: Inventory) -> Gpu:
    for gpu in found.gpus:
        if entry == gpu.selector or (not entry.isdigit() and gpu.id.startswith(entry)):
            return gpu
    return Gpu(id=f"granted-{entry}", type="GPU-unknown", selector=entry)


def own_address(interface: str | None) -> str:
    addresses = {
        name: address.address
        for name, found in psutil.net_if_addrs().items()
        for address in reversed(found)
        if address.family == socket.AF_INET and not address.address.startswith("127.")
    }
    if interface:
        if interface not in addresses:
            raise SkyError(f"{socket.gethostname()} has no interface {interface}; it has {', '.join(addresses)}.")
        return addresses[interface]
    with suppress(OSError):
        # The scheduler reaches hosts by name, so the others can too.
        if (named := socket.gethostbyname(socket.gethostname())) in addresses.values():
            return named
    # Debian gives a host's own name the address 127.0.1.1, which tells nothing.
    candidates = [*filter(None, map(addresses.get, _default_interfaces())), *addresses.values()]
    return min(candidates, key=lambda address: address.startswith("169.254."), default="127.0.0.1")


def _default_interfaces() -> list[str]:
    """Returns the interfaces that have a default route, the preferred one first."""
    with open("/proc/net/route") as table:
        columns, *rows = map(str.split, table)
    routes = [dict(zip(columns, row, strict=True)) for row in rows]
    defaults = [route for route in routes if route["Mask"] == "00000000"]
    return [route["Iface"] for route in sorted(defaults, key=lambda route: int(route["Metric"]))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="run-node")
    parser.add_argument("folder")
    parser.add_argument("--rank", type=int)
    parser.add_argument("--cpus", type=float)
    parser.add_argument("--memory-mib", type=float, default=0)
    parser.add_argument("--all-gpus", action="store_true")
    parser.add_argument("--signal", help="only pass this signal on to the jobs of a node that runs")
    given = parser.parse_args()
    if given.signal:
        _signal_jobs(
            NodeFolder(f"{given.folder}/node-{os.environ['SLURM_PROCID']}"), signal.Signals[f"SIG{given.signal}"]
        )
        return
    head, node = (NodeFolder(f"{given.folder}/node-{index}") for index in (0, given.rank))
    with open(head.allocation_file, "rb") as file:
        plan = json.decode(file.read(), type=AllocationPlan)
    if given.rank >= plan.head.num_nodes:
        raise SkyError(f"The site granted more than the {plan.head.num_nodes} hosts that were asked for.")
    granted_mib = given.memory_mib or psutil.virtual_memory().total >> 20
    memory_gib = max(granted_mib - OWN_MEMORY_MIB, granted_mib / 10) / 1024  # Ray refuses a node with no memory.
    address = own_address(plan.interface)
    gpus = granted_gpus(inventory_from(probe()), os.environ, plan.accelerator, takes_all=given.all_gpus)
    config = structs.replace(
        plan.head,
        index=given.rank,
        host_name=os.environ.pop("SKY_HOST_NAME", ""),
        address=address,
        interface=plan.interface,
        capacity=Capacity(given.cpus, round(memory_gib, 3), gpus),
    )
    if given.rank:
        config = structs.replace(config, start_commands=plan.worker_commands, head=_await_head(head))
    else:
        end_staging(head)
    lifecycle.configure(node, config)
    if "SLURMD_NODENAME" in os.environ:
        write_srun_scripts(node, is_head=not given.rank)
    if gpus and all(gpu.vendor == "nvidia" for gpu in gpus):
        for name in GPU_VARIABLES[1:]:  # Slurm sets every vendor's variable, and some libraries go by which are set.
            os.environ.pop(name, None)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # `scancel --signal=USR1` is meant for jobs, but reaches us too.
    log = os.open(node.log_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    for stream, source in enumerate((os.open(os.devnull, os.O_RDONLY), log, log)):
        os.dup2(source, stream)
    os.chdir("/")
    os.execve(sys.executable, lifecycle.guard_command(node), os.environ | {OWNER_VARIABLE: owner_label(config)})


def _await_head(head: NodeFolder) -> Endpoint:
    deadline = time.monotonic() + _HEAD_LIMIT
    while time.monotonic() < deadline:
        os.listdir(head.path)  # This makes an NFS client refresh its cache.
        if endpoint := head.read_endpoint():
            _require_route(endpoint)
            return endpoint
        time.sleep(0.05)
    raise SkyError(f"The head did not start within {_HEAD_LIMIT} s; see {head.log_file}.")


def _require_route(head: Endpoint) -> None:
    """Without this check, the allocation would wait for a node that can never join."""
    try:
        socket.create_connection((head.address, head.port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise SkyError(
            f"{socket.gethostname()} cannot reach the head at {head.address}:{head.port} ({error.strerror or error}). "
            "Set the site's `interface` to a network on which compute nodes reach each other."
        ) from None


def _signal_jobs(node: NodeFolder, number: int) -> None:
    """Signals each process of a job that handles the signal. It would kill the others, the job's shell among them."""
    for rank in rank_files.find_all(node).values():
        with closing(rank), suppress(psutil.Error):
            supervisor = rank.supervisor_pid()
            for process in psutil.Process(supervisor).children(recursive=True) if supervisor else ():
                with suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
                    handled = int(status.read().partition(b"\nSigCgt:")[2].split()[0], 16)
                    if handled & 1 << (number - 1):
                        os.kill(process.pid, number)


if __name__ == "__main__":
    try:
        main()
    except (SkyError, OSError) as error:
        sys.exit(f"sky: {error}")
