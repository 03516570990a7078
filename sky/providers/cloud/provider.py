"""A provider that rents machines by the hour: its settings, its errors, and the modules that each cloud supplies.

Loading a cloud's provider, and everything that a plan asks of it, must import no SDK and make no network call.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from importlib import import_module
from ipaddress import IPv4Network
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar, cast

from msgspec import Struct

from sky.model.cluster import Cluster, Host, Machine, Offer
from sky.model.errors import InvalidInputError, SkyError
from sky.model.images import without_prefix
from sky.model.reporter import Reporter
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.providers.base import Diagnosis, ObservedState, Provider
from sky.remote.render import RayConfig
from sky.state.config import config_path, is_enabled, read_section

Scope = Literal["zone", "region", "cloud"]


class ProvisionError(SkyError):
    """A cloud refused a request. Failover skips this machine in all of `scope`.

    With `same_gpu` it skips every machine with that type of GPU, and with `any_machine` it skips them all.
    `was_billed` means that the nodes had been rented before the request failed.
    """

    def __init__(
        self,
        message: str,
        scope: Scope = "cloud",
        *,
        any_machine: bool = False,
        same_gpu: bool = False,
        was_billed: bool = False,
    ) -> None:
        super().__init__(message)
        self.scope = scope
        self.any_machine = any_machine
        self.same_gpu = same_gpu
        self.was_billed = was_billed


class ApiError(ProvisionError):
    """A call to a cloud's API failed. The ledger asks what the failure proves about a create."""

    tries = 1  # A call that fails in this way is made this many times in all.
    retry_after = 0  # The cloud asks for a pause of this many seconds before the next try.

    @property
    def is_transient(self) -> bool:
        return self.tries > 1

    @property
    def may_have_acted(self) -> bool:
        """Whether the call may have taken effect although it failed."""
        return True

    @property
    def may_hide_earlier_call(self) -> bool:
        """Whether an earlier call with the same idempotency token may have taken effect, despite this failure."""
        return True


class CloudConfig(Struct, frozen=True, kw_only=True):
    """The keys that every cloud's section of config.yaml has."""

    regions: tuple[str, ...] | None = None


class VmConfig(CloudConfig, frozen=True, kw_only=True):
    """The further keys of a cloud that rents virtual machines in a network of the account's own."""

    use_internal_ips: bool = False
    proxy_jump: str | None = None
    ssh_user: str = "ubuntu"
    ssh_source_ranges: tuple[str, ...] = ("0.0.0.0/0",)
    specific_reservations: tuple[str, ...] = ()


_Config = TypeVar("_Config", bound=CloudConfig)


def read_cloud_section(name: str, config_type: type[_Config]) -> _Config:
    config = read_section(name, config_type) or config_type()
    for key in (key for key in config.__struct_fields__ if key.endswith("_source_ranges")):
        try:
            ranges = list(map(IPv4Network, getattr(config, key)))
        except ValueError:
            ranges = []
        if not ranges:  # A rule with no source admits nobody on one cloud, and everybody on another.
            raise InvalidInputError(f"{config_path()}: {name}.{key} must list IPv4 ranges, such as [203.0.113.0/24].")
    return config


class FetchedMachines(NamedTuple):
    machines: list[Machine]
    incomplete: tuple[str, ...] = ()  # These regions' machines or prices are missing for a reason that may pass.


class Reservation(NamedTuple):
    """Machines that the cloud holds for this account."""

    id: str
    zone: str
    instance_type: str
    free: int
    details: dict[str, Any]  # These become the details of the offer that uses it.
    attached_gpus: tuple[str, int] | None = None  # This is set where the instance type does not fix the GPUs.
    warnings: tuple[str, ...] = ()


class ConfigModule(Protocol):
    """A cloud's config.py. It imports no SDK."""

    def read_config(self) -> CloudConfig: ...

    def template_values(self, cluster: Cluster) -> dict[str, Any]: ...

    def refusal(self, resources: Resources, machine: Machine) -> str | None:
        """Why this machine cannot serve these resources, by the rules of this cloud alone."""


class CatalogModule(Protocol):
    """A cloud's catalog.py."""

    def fetch_machines(self, regions: tuple[str, ...] | None, reporter: Reporter) -> FetchedMachines:
        """Reads the catalog from the cloud's APIs. If it may not read prices, it warns and leaves them unknown."""

    def zones(self, offer: Offer) -> list[str] | None:
        """Returns the zones of the offer's region that sell its machine, or None if the cloud chooses the zone."""


class CheckModule(Protocol):
    """A cloud's check.py. It only reads."""

    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]: ...

    def account_refusals(self, offers: Sequence[Offer]) -> list[str | None]:
        """Why the account's quotas or permissions rule out each offer. What cannot be read rules out nothing."""

    def reservations(self, regions: Sequence[str]) -> list[Reservation]:
        """Returns the reservations that config.yaml names and that are ready, in these regions at least."""


class InstancesModule(Protocol):
    """A cloud's instances.py. Every function may be interrupted and repeated."""

    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> list[Host]: ...

    def observe(self, cluster: Cluster) -> ObservedState: ...

    def stop(self, cluster: Cluster, reporter: Reporter) -> None: ...

    def release(self, cluster: Cluster, reporter: Reporter) -> None: ...

    def discover(self, reporter: Reporter) -> list[Cluster]:
        """Rebuilds from tags the record of every cluster in this account, well enough to start or terminate it."""


CloudModules = tuple[ConfigModule, CatalogModule, CheckModule, InstancesModule]


class Cloud(Provider):
    """Passes each call to a module in the cloud's folder, which is loaded when it is first needed."""

    name: ClassVar[str]
    # This key of the cloud's section gives the nodes credentials of their own, if the cloud has such a thing.
    identity_key: ClassVar[str | None] = None
    sells_spot: ClassVar[bool] = True
    can_open_ports_later: ClassVar[bool] = True  # A running cluster can open more ports.
    start_moves_nodes: ClassVar[bool] = True  # A stopped node starts again on whichever hardware is free.
    nodes_can_choose_to_stop: ClassVar[bool] = False  # A node that is set to end can keep its disk after all.

    @abstractmethod
    def region_of(self, zone: str) -> str: ...

    @abstractmethod
    def is_burstable(self, machine: Machine) -> bool:
        """Whether the machine has only a share of the CPUs that the catalog shows."""

    @abstractmethod
    def network_advice(self, offer: Offer) -> str | None:
        """What to do about nodes that will talk over plain TCP, or None if these will not."""

    @abstractmethod
    def account(self) -> str | None:
        """Returns the account or project of the current credentials, if the cloud says. This may use the network."""

    def is_zone(self, place: str) -> bool:
        """Whether a name that stands where a region is expected is a zone's."""
        return False

    def adapt(self, offer: Offer, task: Task) -> Offer:
        """Adds what the offer needs from the rest of the task. Raises ResourcesUnavailableError if it cannot serve."""
        return offer

    def markets(self, machine: Machine) -> tuple[str, ...]:
        """Which of "on-demand" and "spot" the machine is sold as."""
        return ("on-demand", "spot") if machine.markets is None else machine.markets

    def variants(self, machine: Machine) -> Iterable[Machine]:
        """Returns the machines that one row of an imported catalog stands for."""
        return (machine,)

    def is_set_up(self) -> bool:
        return is_enabled(self.name)

    def config(self) -> CloudConfig:
        return self._config.read_config()

    def regions(self) -> tuple[str, ...] | None:
        """Returns the regions that config.yaml allows, or None if it allows all."""
        return self.config().regions

    @property
    def identity_setting(self) -> str | None:
        return self.identity_key and f"{self.name}.{self.identity_key}"

    def nodes_have_identity(self) -> bool:
        return self.identity_key is not None and getattr(self.config(), self.identity_key) is not None

    def has_reservations(self) -> bool:
        return isinstance(config := self.config(), VmConfig) and bool(config.specific_reservations)

    def refusal(self, resources: Resources, machine: Machine) -> str | None:
        """Why this machine cannot serve these resources, apart from size and price, or None if it can."""
        if self.is_burstable(machine) and not resources.instance_type:
            name = machine.instance_type
            return f"{name} is burstable, so it is used only by name. Pass --instance-type {name}, or ask for more."
        if isinstance(resources.image_id, dict) and not resources.image_id.get(machine.region):
            return f"image_id names no image for {machine.region}"
        if why := self._config.refusal(resources, machine):
            return why
        why = self.market_refusal(resources, machine)
        # Whether a reservation has this machine is found out at launch.
        return None if why and not resources.use_spot and self.has_reservations() else why

    def market_refusal(self, resources: Resources, machine: Machine) -> str | None:
        """Why the machine cannot be rented in the way that is asked, without a reservation."""
        markets, name = self.markets(machine), machine.instance_type
        if resources.use_spot:
            return None if "spot" in markets else f"{name} is not sold as spot. Pass --no-use-spot."
        if "on-demand" in markets:
            return None
        remedy = "Pass --use-spot, or name" if "spot" in markets else "Name"
        return f"{name} is not sold on demand. {remedy} a reservation of it in {self.name}.specific_reservations."

    def template_values(self, cluster: Cluster) -> dict[str, Any]:
        offer = cluster.offer
        return self._config.template_values(cluster) | {
            "config": self.config(),
            "region": region_of(offer),
            "zone": zone_of(offer),
            "instance_type": machine_of(offer).instance_type,
            "spot": bool(offer.request.use_spot),
            "reservation": offer.reservation,
            "details": offer.details,
        }

    # The methods below may use the SDK and the network.

    def fetch_machines(self, regions: tuple[str, ...] | None, reporter: Reporter) -> FetchedMachines:
        return cast(CatalogModule, self._module("catalog")).fetch_machines(regions, reporter)

    def zones(self, offer: Offer) -> list[str] | None:
        return cast(CatalogModule, self._module("catalog")).zones(offer)

    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]:
        return self.checks.check(infra, reporter)

    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        return self._instances.create(cluster, ray_config, reporter)

    def boot_failure(self, cluster: Cluster) -> str | None:
        """Why hosts that do not answer yet never will, if the cloud can tell without a login."""
        return None

    def complete_hosts(self, cluster: Cluster, hosts: Sequence[Host]) -> Sequence[Host]:
        """Returns the hosts with what could be learned of them only once they had booted."""
        return hosts

    def inspect(self, cluster: Cluster) -> ObservedState:
        return self._instances.observe(cluster)

    def stop(self, cluster: Cluster, reporter: Reporter) -> None:
        self._instances.stop(cluster, reporter)

    def release(self, cluster: Cluster, reporter: Reporter) -> None:
        self._instances.release(cluster, reporter)

    def discover(self, reporter: Reporter) -> list[Cluster]:
        return self._instances.discover(reporter)

    @property
    def checks(self) -> CheckModule:
        return cast(CheckModule, self._module("check"))

    @property
    def _config(self) -> ConfigModule:
        return cast(ConfigModule, self._module("config"))

    @property
    def _instances(self) -> InstancesModule:
        return cast(InstancesModule, self._module("instances"))

    def _module(self, name: str) -> object:
        return import_module(f"sky.providers.{self.name}.{name}")


def region_of(offer: Offer) -> str:
    return offer.infra.split("/")[1]


def zone_of(offer: Offer) -> str:
    """Returns the offer's zone, which is empty until one has been chosen."""
    return "".join(offer.infra.split("/")[2:])


def machine_of(offer: Offer) -> Machine:
    assert offer.machine is not None
    return offer.machine


def requested_image(resources: Resources, region: str) -> str | None:
    """Returns the machine image that the task names. A `docker:` image runs on the default one."""
    image = resources.image_id.get(region) if isinstance(resources.image_id, dict) else resources.image_id
    return None if image and without_prefix(image) else image


def wants_fast_network(offer: Offer) -> bool:
    return offer.request.network_tier == "best" and len(offer.nodes) > 1
