"""The names, labels and manifests of all that a cluster has in its namespace."""

import base64
import copy
import math
import re
import textwrap
from collections.abc import Callable
from typing import Any

from msgspec import Struct, convert, json, structs

from sky.model.cluster import Cluster, Namespace, Offer
from sky.model.images import RegistryLogin, parse_image_name
from sky.model.task import Volume
from sky.providers.kubernetes.pod_config import CONTAINER, merged
from sky.remote.credentials import registry_login_of
from sky.state.config import read_settings

Manifest = dict[str, Any]

MANAGED_BY = {"app.kubernetes.io/managed-by": "sky"}
ID_LABEL = "sky/cluster-id"
NODE_LABEL = "sky/node"
RECORD_ANNOTATION = "sky/cluster"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
POD_FOLDER = "/.sky"  # Each pod has a folder of its own here, which any user can write to.
WATCHDOG_FILE = f"{POD_FOLDER}/deadline"
MOST_PODS = 1000
_ORDINARY_USER = 1000


class VolumeMount(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A persistent volume claim, and where the pods mount it."""

    path: str
    claim: str | None = None  # None means a claim that is made for this cluster, and ends with it.
    sub_path: str = ""
    is_read_only: bool = False
    spec: dict[str, Any] | None = None  # If the claim does not exist, it is made with this.


class PodDetails(Struct, frozen=True, kw_only=True):
    """The `details` of an offer of pods."""

    namespace: Namespace
    server: str
    image: str
    has_login: bool = False  # A Secret holds the task's registry login.
    gpu_resource: str | None = None
    node_selector: dict[str, str] = {}
    limits_cpus: bool = False
    limits_memory: bool = False
    pod_config: dict[str, Any] = {}
    provision_seconds: float | None = None
    has_autoscaler: bool = False
    mounts: tuple[VolumeMount, ...] = ()
    volumes: dict[str, Volume] = {}  # These are as the task wrote them, and so is `task_config`.
    task_config: Any = None

    @property
    def state_mount(self) -> VolumeMount | None:
        """The volume that holds the queue, the logs and the work folder."""
        return next((mount for mount in self.mounts if not mount.is_read_only), None)

    @property
    def queue(self) -> str | None:
        """The pods wait in this LocalQueue of Kueue's."""
        queue: str | None = self.pod_config.get("metadata", {}).get("labels", {}).get(QUEUE_LABEL)
        return queue


class ClusterRecord(Struct, frozen=True, kw_only=True):
    """Each pod carries this, so that `sky recover` can rebuild the cluster's record."""

    id: str
    name: str
    owner: str | None
    launched_at: float
    num_nodes: int
    offer: Offer  # It lists only the first node.


def details_of(offer: Offer) -> PodDetails:
    return convert(offer.details, PodDetails)


def prefix_of(cluster: Cluster) -> str:
    """A pod's name is its hostname too, so it has at most 63 lower-case letters, digits and hyphens."""
    words = re.findall(r"[a-z0-9]+", cluster.name.lower().removeprefix("sky-"))
    return f"sky-{'-'.join(words)[:34].strip('-')}-{cluster.id[:8]}"


def pod_name(cluster: Cluster, index: int) -> str:
    return f"{prefix_of(cluster)}-{index}"


def pod_names(cluster: Cluster) -> list[str]:
    return [pod_name(cluster, index) for index in cluster.offer.node_ids]


def claim_name(cluster: Cluster, position: int) -> str:
    return details_of(cluster.offer).mounts[position].claim or f"{prefix_of(cluster)}-volume-{position}"


def selector_of(cluster: Cluster) -> str:
    return f"--selector={ID_LABEL}={cluster.id}"


def labels_of(cluster: Cluster) -> dict[str, str]:
    names = {"sky/cluster": cluster.name, "sky/owner": cluster.owner or ""}
    return MANAGED_BY | {ID_LABEL: cluster.id} | {key: _label_value(text) for key, text in names.items()}


def _label_value(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "-", text)[:63].strip("._-")


def has_secret(cluster: Cluster) -> bool:
    """A later launch may have given a login, and a client that recovered the cluster does not have it."""
    return details_of(cluster.offer).has_login or registry_login_of(cluster) is not None


def root_of(cluster: Cluster) -> str:
    """sky's folder is private to its user, so each user of a shared volume has one."""
    mount = details_of(cluster.offer).state_mount
    return f"{mount.path}/.sky/{_label_value(cluster.owner or '') or 'user'}" if mount else f"{POD_FOLDER}/root"


def boot_seconds() -> int:
    return math.ceil(read_settings().boot_deadline_minutes * 60)


def template_values(cluster: Cluster) -> dict[str, Any]:
    details, node = details_of(cluster.offer), cluster.offer.nodes[0]
    requests = {"cpu": f"{node.cpus:g}", "memory": _in_binary_units(node.memory_gib)}
    is_limited = {"cpu": details.limits_cpus, "memory": details.limits_memory}
    gpus = {details.gpu_resource: str(len(node.gpus))} if details.gpu_resource else {}
    mounts = [structs.replace(mount, claim=claim_name(cluster, at)) for at, mount in enumerate(details.mounts)]
    return {
        "details": details,
        "name": prefix_of(cluster),
        "labels": labels_of(cluster),
        "container": CONTAINER,
        "requests": requests | gpus,
        "limits": {key: value for key, value in requests.items() if is_limited[key]} | gpus,
        "mounts": mounts,
        "claims": list(dict.fromkeys(mount.claim for mount in mounts)),  # A pod that names a claim twice hangs.
        "has_login": has_secret(cluster),
        "folder": POD_FOLDER,
        "root": root_of(cluster),
        "boot_seconds": boot_seconds(),
        "with_pod_config": _merger(merged(details.pod_config, {"metadata": {"labels": labels_of(cluster)}})),
    }


def _in_binary_units(gib: float) -> str:
    return f"{int(gib)}Gi" if gib == int(gib) else f"{math.ceil(gib * 1024)}Mi"


def _merger(pod_config: Manifest) -> Callable[..., str]:
    """Returns the template's block call, so that the rendered YAML shows the very pod that is made."""
    import yaml  # `sky status` loads this module.

    class Dumper(yaml.SafeDumper):
        def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
            return super().represent_scalar(tag, value, "|" if "\n" in value else style)

        def ignore_aliases(self, data: Any) -> bool:
            return True

    def merge(indent: int, caller: Callable[[], str]) -> str:
        pod = merged(yaml.safe_load(caller()), pod_config)
        return textwrap.indent(yaml.dump(pod, Dumper=Dumper, sort_keys=False, width=1_000_000), " " * indent)

    return merge


def pod_manifest(cluster: Cluster, template: Manifest, index: int) -> Manifest:
    """`template` is the Ray cluster YAML's `node_config`."""
    metadata = {"name": pod_name(cluster, index), "labels": {NODE_LABEL: str(index)}, "annotations": _record(cluster)}
    container = {"name": CONTAINER, "args": [f"{root_of(cluster)}/clusters/{cluster.folder_name}/node-{index}"]}
    pod: Manifest = merged(template, {"metadata": metadata, "spec": {"containers": [container]}})
    return copy.deepcopy(pod)


def _record(cluster: Cluster) -> dict[str, str]:
    record = ClusterRecord(
        id=cluster.id,
        name=cluster.name,
        owner=cluster.owner,
        launched_at=cluster.launched_at,
        num_nodes=len(cluster.offer.nodes),
        offer=structs.replace(cluster.offer, nodes=cluster.offer.nodes[:1], warnings=()),
    )
    return {RECORD_ANNOTATION: json.encode(record).decode()}


def with_limits(pod: Manifest) -> Manifest:
    """Returns the pod with limits that equal its requests, as a quota or a LimitRange may demand."""
    resources = pod["spec"]["containers"][0]["resources"]
    container = {"name": CONTAINER, "resources": {"limits": resources["requests"] | resources["limits"]}}
    limited: Manifest = merged(pod, {"spec": {"containers": [container]}})
    return limited


def as_restricted(pod: Manifest) -> Manifest:
    """Returns the pod as the Restricted Pod Security Standard wants it. What `pod_config` sets is kept."""
    of_pod = {"runAsNonRoot": True, "runAsUser": _ORDINARY_USER, "seccompProfile": {"type": "RuntimeDefault"}}
    of_container = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    spec = {"securityContext": of_pod, "containers": [{"name": CONTAINER, "securityContext": of_container}]}
    restricted: Manifest = merged({"spec": spec}, pod)
    return restricted


def record_manifest(cluster: Cluster) -> Manifest:
    """A cluster with a volume outlives its pods, so a ConfigMap carries its record too."""
    metadata = {"name": prefix_of(cluster), "labels": labels_of(cluster), "annotations": _record(cluster)}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata}


def secret_manifest(cluster: Cluster, login: RegistryLogin) -> Manifest:
    server = login.server or parse_image_name(details_of(cluster.offer).image).registry or "docker.io"
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": prefix_of(cluster), "labels": labels_of(cluster)},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": json.encode({"auths": {server: {"auth": auth}}}).decode()},
    }


def claim_manifest(cluster: Cluster, position: int) -> Manifest:
    """A claim with a name of the user's outlives the cluster, so it does not get the cluster's labels."""
    mount = details_of(cluster.offer).mounts[position]
    metadata = {"name": claim_name(cluster, position), "labels": MANAGED_BY if mount.claim else labels_of(cluster)}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": mount.spec}
