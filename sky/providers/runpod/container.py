"""What runs in a pod: the boot script that replaces its image's command, and what that script reports."""

import base64
import json
import posixpath
import shlex
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from sky.model.cluster import Cluster, Host
from sky.model.demand import demand_of
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.providers.cloud.hosts import WATCHDOG_FOLDER, boot_values, public_key
from sky.providers.cloud.provider import ProvisionError, machine_of
from sky.providers.runpod import api
from sky.providers.runpod.config import Details, api_url, details_of, volume_path, why_disk_is_not_kept
from sky.providers.runpod.ledger import RunpodLedger
from sky.remote.bootstrap import examine
from sky.remote.credentials import registry_login_of
from sky.remote.parallel import do_each
from sky.remote.render import render
from sky.state.clusters import change_cluster
from sky.state.lookup import cluster_by_id
from sky.transport.connect import transport_to

_FAILURE = "sky cannot boot: "  # The boot script logs this before a cause that keeps sshd from starting.
_SIZE_FILE = "/run/sky/size"
_START = ("/bin/sh", "-c", 'eval "$(echo "$SKY_BOOT_SCRIPT" | base64 -d)"')
_NVIDIA_ENTRYPOINT = ["/opt/nvidia/nvidia_entrypoint.sh"]  # It prints a banner, and then runs its arguments.


def start_settings(cluster: Cluster, reporter: Reporter) -> dict[str, Any]:
    """The `args` and `env` of a pod. They hold no secret: a pod ends itself with the key that RunPod gives it."""
    script = render(
        "runpod-boot.sh.j2",
        api_url=api_url(),
        public_key=public_key(),
        failure=_FAILURE,
        size_file=_SIZE_FILE,
        has_volume_disk=why_disk_is_not_kept(cluster.offer) is None,
        has_peers=len(cluster.offer.nodes) > 1,
        links=_volume_links(details_of(cluster.offer)),
        **boot_values(cluster),
    )
    # The API describes only arguments to the entrypoint. The JSON form, which replaces it, is from RunPod's guides.
    as_json = json.dumps({"entrypoint": _START[:-1], "cmd": _START[-1:]})
    return {
        "args": as_json if _has_own_entrypoint(cluster, reporter) else shlex.join(_START),
        "env": {"SKY_BOOT_SCRIPT": base64.b64encode(script.encode()).decode()},
    }


def _has_own_entrypoint(cluster: Cluster, reporter: Reporter) -> bool:
    """Whether the image has an entrypoint that may not run its arguments, as a model server's does not."""
    if (image := details_of(cluster.offer).image) is None:
        return False
    from sky.remote.images.registry import Repository  # The default images need no registry client.

    try:
        return Repository(image, registry_login_of(cluster)).entrypoint("x86_64") not in ([], _NVIDIA_ENTRYPOINT)
    except SkyError as error:
        reporter.warn(f"{error} The pod boots only if the image has no entrypoint, or one that runs its arguments.")
        return False


def _volume_links(details: Details) -> dict[str, str]:
    """Maps each destination to the folder that it links to. A volume without a name is a folder on the pod's disk."""
    links, mount_point = {}, volume_path(details)
    for number, (path, volume) in enumerate(details.volumes_by_path.items()):
        if not volume.name:
            links[path] = f"{WATCHDOG_FOLDER}/volumes/{number}"
        elif path != mount_point:
            links[path] = posixpath.join(mount_point, volume.sub_path)
    return dict(sorted(links.items()))


def boot_failure(cluster: Cluster) -> str | None:
    logs = do_each(lambda pod: api.log_of(pod, "container"), RunpodLedger(cluster).pods())
    return next((line.partition(_FAILURE)[2] for log in logs for line in log if _FAILURE in line), None)


def complete_hosts(cluster: Cluster, hosts: Sequence[Host]) -> list[Host]:
    """Records the CPUs and memory that came with the GPUs, and returns the hosts with their private interfaces."""
    offer = cluster_by_id(cluster.id).offer
    if not machine_of(offer).gpu:
        return list(hosts)
    demand, nodes, completed = demand_of(offer.request), [], []
    reports = do_each(lambda host: (examine(host, Reporter()), _size_of(host)), hosts)
    for host, node, (facts, size) in zip(hosts, offer.nodes, reports, strict=True):
        cpus, memory = size or (facts.cpus, facts.memory_gib)
        if (cpus < demand.cpus or memory < demand.memory_gib) and not cluster.has_been_up:
            raise ProvisionError(
                f"The pod came with {cpus:g} CPUs and {memory:g} GiB of memory, less than the task asks for. "
                "RunPod gives more with more GPUs, or with another type.",
                "zone",
            )
        nodes.append(structs.replace(node, cpus=cpus, memory_gib=memory))
        # NCCL would choose the interface to the internet, over which pods cannot reach each other.
        interface = next((name for name, address in facts.interfaces.items() if address == host.address), None)
        completed.append(structs.replace(host, interface=interface))
    change_cluster(cluster, offer=structs.replace(offer, nodes=tuple(nodes)))
    return completed


def _size_of(host: Host) -> tuple[int, int] | None:
    """The CPUs and memory that RunPod says the pod has, if it says."""
    words = transport_to(host.login).run(["cat", _SIZE_FILE]).stdout.split()
    return (int(words[0]), int(words[1])) if len(words) == 2 and all(map(bytes.isdigit, words)) else None
