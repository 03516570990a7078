"""The interface of a provider: it provisions hosts and reports their status. Everything else is shared."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Literal

from msgspec import Struct, structs

from sky.model.cluster import Cluster, Host, Offer, Roster
from sky.model.demand import NodeState
from sky.model.images import UNPREFIXED_IMAGE, container_image
from sky.model.reporter import Reporter
from sky.model.resources import Infra, Resources
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.remote.render import RayConfig

_ONLY_IN_A_CLOUD = ("instance_type", "image_id", "region", "zone")
_WITHOUT_EFFECT = (
    "use_spot",
    "disk_size",
    "disk_tier",
    "disk_iops",
    "disk_throughput",
    "network_tier",
    "ports",
    "labels",
)


class OfferRequest(Struct, frozen=True, kw_only=True):
    task: Task
    alternatives: tuple[Resources, ...]  # These are the task's alternatives that allow this provider.
    cluster_name: str
    dryrun: bool = False  # Nothing may be changed, on any host.


class Offers(Struct, frozen=True):
    fitting: Sequence[Offer] = ()  # The best is first.
    refusals: Sequence[str] = ()  # Each says why another place does not fit.


class ObservedState(Struct, frozen=True):
    """What a provider sees of a cluster's hosts. UP says only that they are there to be asked."""

    status: ClusterStatus
    reason: str | None = None
    since: float | None = None  # When they stopped or ended, if the provider knows.
    ends_at: float | None = None  # When they will be taken away, if that is fixed.
    nodes: tuple[NodeState, ...] = ()  # What an allocation turned out to hold.
    is_shutting_down: bool = False  # The cluster has begun to stop or terminate by itself.
    roster: Roster = ()  # The head of a pool's cluster has these hosts now.
    lost_workers: dict[int, str] = {}  # These nodes are gone while their head runs. Each maps to the cause.


class Diagnosis(Struct, frozen=True):
    infra: str
    subject: str
    level: Literal["ok", "off", "warning", "error"]
    text: str
    remedy: str = ""


class GpuListing(Struct, frozen=True, kw_only=True):
    gpu: str
    count: int  # The number of GPUs on one node.
    infra: str
    machine: str  # A host or an instance type.
    memory_gib: float | None = None
    hourly_price: float | None = None
    spot_price: float | None = None
    site_name: str | None = None  # An HPC site's scheduler calls the GPU this.


class Provider(ABC):
    template: ClassVar[str]  # The file name of the template for its Ray cluster YAML.
    bucket_store: ClassVar[str] = "s3"  # Where a named bucket is made, unless the task says.
    mounts_volumes: ClassVar[bool] = False  # Whether it mounts a task's volumes itself, as it provisions the hosts.
    # The provider starts each node from the task's `docker:` image, so jobs need no container of sky's.
    nodes_run_image: ClassVar[bool] = False

    @abstractmethod
    def is_set_up(self) -> bool:
        """Whether this provider is considered for a task that names none. This does not use the network."""

    def has_credentials(self) -> bool:
        """Whether `sky check` and `sky recover` try it even if it is not set up. This does not use the network."""
        return False

    def claims(self, cluster_name: str) -> Infra | None:
        """Returns the place that a cluster of this name belongs in, if config.yaml gives it one."""
        return None

    def objections(self, task: Task) -> list[str]:
        """What this provider would refuse in the task. This uses neither config.yaml nor the network."""
        return []

    def why_no_volumes(self) -> str | None:
        """Why hosts that this provider makes for a cluster cannot have a task's volumes, or None if they can."""
        if self.mounts_volumes:
            return None
        return "its disks end with their cluster, so it has no `volumes`. Name a bucket under file_mounts instead."

    def require_place(self, infra: Infra) -> None:
        """Raises InvalidInputError if `infra` names a pool or site that is not set up. Nothing is contacted."""

    def renew(self, cluster: Cluster, task: Task | None, reporter: Reporter) -> Offer:
        """The offer with which a cluster that is not running starts again, perhaps for a new task."""
        return cluster.offer

    @abstractmethod
    def template_values(self, cluster: Cluster) -> dict[str, Any]: ...

    @abstractmethod
    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        """Provisions the hosts, or starts them again. Repeating the call provisions no more."""

    def guarding_launch(self, cluster: Cluster) -> AbstractContextManager[None]:
        """Surrounds the provisioning of pods, so that what it has made can be released if the client is killed."""
        return nullcontext()

    def prepare_autostop(self, cluster: Cluster) -> None:
        """Makes the hosts able to honour `cluster.autostop`. It is called when they are up, and when that changes."""

    def why_cannot(self, offer: Offer, ending: Literal["stop", "autostop", "autodown"]) -> str | None:
        """Why a cluster with this offer cannot end this way, or None if it can. This does not use the network."""
        return None

    def why_cannot_end_itself(self, cluster: Cluster) -> str | None:
        """Why the cluster's existing hosts cannot terminate themselves, or None if they can."""
        return None

    def lasting_folder(self, cluster: Cluster) -> str | None:
        """Where the cluster's results stay after its hosts are released, in words, or None if they go with them."""
        return None

    def inspect(self, cluster: Cluster) -> ObservedState:
        """Asks for the status of the cluster's hosts. Raises if there is no answer."""
        return ObservedState(ClusterStatus.UP)

    def discover(self, reporter: Reporter) -> list[Cluster]:
        """Finds the clusters that exist at this provider, whether or not state.db knows them."""
        return []

    def discover_in(self, infra: Infra, reporter: Reporter) -> list[Cluster]:
        """Finds the clusters in a place that the user names, which `discover` may not search."""
        return self.discover(reporter)

    def can_reconnect(self) -> bool:
        """Whether this client can reach the hosts of a cluster that `discover` found."""
        return True

    def endpoints(self, cluster: Cluster, ports: Sequence[int]) -> dict[int, str] | None:
        """The `host:port` at which each port of the head is reached, or None if the provider does not map ports."""
        return None

    def stop(self, cluster: Cluster, reporter: Reporter) -> None:
        """Stops the hosts, so that they cost nothing but their disks."""

    def release(self, cluster: Cluster, reporter: Reporter) -> None:
        """Releases everything that was created for the cluster."""

    @abstractmethod
    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]: ...


class OfferSource(Provider):
    """A provider that says for itself what it has. A cloud's offers come from the catalog instead."""

    @abstractmethod
    def offers(self, offer_request: OfferRequest, reporter: Reporter) -> Offers: ...

    def namesakes(self, offer: Offer, name: str, reporter: Reporter) -> list[Cluster]:
        """Finds the clusters of this name on the hosts that the offer would use, whoever started them."""
        return []

    @abstractmethod
    def list_gpus(self, infra: Infra, reporter: Reporter) -> list[GpuListing]: ...


def why_it_needs_a_cloud(resources: Resources) -> str | None:
    """Why only a cloud will do. A request that names its place is served there, without the keys of a cloud."""
    if resources.infra:
        return None
    if container_image(resources):
        resources = structs.replace(resources, image_id=None)
    key = next((key for key in _ONLY_IN_A_CLOUD if getattr(resources, key)), None)
    if not key:
        return None
    return f"{_in_words(key)} can be honoured only by a cloud. Remove it, or pass --{key.replace('_', '-')} none."


def keys_without_effect(resources: Resources, *others: str) -> str:
    if container_image(resources):
        resources = structs.replace(resources, image_id=None)
    keys = [key for key in (*_ONLY_IN_A_CLOUD, *_WITHOUT_EFFECT, *others) if getattr(resources, key)]
    if resources.instance_type and not resources.accelerator:
        keys[0] += " (so any GPUs that it has must be asked for with --gpus)"
    return ", ".join(map(_in_words, keys))


def how_to_reach_pod_port(cluster_name: str, port: int) -> str:
    return (
        "`ports` makes no Service, so only other pods reach the addresses that `sky status --endpoints` prints. "
        f"From this machine, use `sky port-forward {cluster_name or 'CLUSTER'} {port}`."
    )


def _in_words(key: str) -> str:
    return UNPREFIXED_IMAGE if key == "image_id" else key
