"""What a task asks of its machines."""

from typing import Literal

from msgspec import Struct, structs

from sky.model.units import plain_number

ANY = "*"
# Autostop waits this long for a launch, or the user, to submit the first job.
AWAIT_JOB_SECONDS = 120.0

DiskTier = Literal["low", "medium", "high", "ultra", "best"]
NetworkTier = Literal["standard", "best"]
IdleRule = Literal["jobs_and_ssh", "jobs", "none"]


class Accelerator(Struct, frozen=True, kw_only=True):
    """GPUs on each node. A count below 1 is a share of one GPU; any other is whole."""

    type: str | None = None  # The type is as it was typed. None means any GPUs, all of one type.
    count: float = 1

    def __str__(self) -> str:
        return f"{self.type or 'any'}:{plain_number(self.count)}"


class Amount(Struct, frozen=True, kw_only=True):
    """An exact amount such as `8`, or a lower bound such as `8+`."""

    value: float
    at_least: bool = False

    def __str__(self) -> str:
        return f"{plain_number(self.value)}{'+' if self.at_least else ''}"


class Infra(Struct, frozen=True, kw_only=True):
    """Where to run: a provider, and a path whose meaning is the provider's own."""

    provider: str  # The name is in lower case.
    path: tuple[str, ...] = ()  # ANY appears only before a part that is given.

    def part(self, index: int) -> str | None:
        """Returns one part of the path, or None where any will do."""
        return self.path[index] if index < len(self.path) and self.path[index] != ANY else None

    def __str__(self) -> str:
        return "/".join((self.provider, *self.path))


class PortRange(Struct, frozen=True, kw_only=True):
    """A range of ports that includes both ends."""

    first: int
    last: int

    @property
    def ports(self) -> range:
        return range(self.first, self.last + 1)

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


class Autostop(Struct, frozen=True, kw_only=True):
    idle_minutes: int | None = 5  # None, or a number below 0, turns autostop off.
    down: bool = False
    wait_for: IdleRule = "jobs_and_ssh"

    def __post_init__(self) -> None:
        if self.idle_minutes is not None and self.idle_minutes < 0:
            structs.force_setattr(self, "idle_minutes", None)

    def if_on(self) -> "Autostop | None":
        return None if self.idle_minutes is None else self


class JobRecovery(Struct, frozen=True, kw_only=True):
    strategy: str | None = None  # The name is in upper case.
    max_restarts_on_errors: int = 0
    recover_on_exit_codes: tuple[int, ...] = ()


class Resources(Struct, frozen=True, kw_only=True, omit_defaults=True, repr_omit_defaults=True):
    """What one alternative of a task needs on each node. None means that the task does not say.

    Memory and disk sizes are in GiB, and disk throughput is in MB/s.
    """

    accelerator: Accelerator | None = None
    cpus: Amount | None = None
    memory: Amount | None = None
    memory_per_cpu: float | None = None  # `memory: 4x` asks for at least 4 GiB for each CPU.
    infra: Infra | None = None
    # The region and the zone are set only without `infra`. Otherwise its path holds them.
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    use_spot: bool | None = None
    image_id: str | dict[str, str] | None = None  # A mapping gives one image for each region.
    disk_size: int | None = None
    disk_tier: DiskTier | None = None
    disk_iops: int | None = None
    disk_throughput: int | None = None
    network_tier: NetworkTier | None = None
    ports: tuple[PortRange, ...] = ()
    labels: dict[str, str] = {}
    max_hourly_cost: float | None = None
    autostop: Autostop | None = None
    job_recovery: JobRecovery | None = None
    priority: int | None = None
    walltime: float | None = None  # An HPC allocation lasts this many seconds.
