"""What is asked of a site: its entry in config.yaml, a task's `config:` block, and the request made from them.

Users' text passes `plain_word` or `directive_text`, so that it cannot become a directive or a command.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Struct, defstruct, structs

from sky.model.cluster import Host
from sky.model.errors import InvalidInputError
from sky.model.images import ContainerRuntime
from sky.model.units import parse_count, parse_gib, parse_seconds
from sky.protocol.node_config import OWN_MEMORY_MIB
from sky.providers import host_settings
from sky.state.config import read_section
from sky.task.decode import Items, Node, Scalar, Table, TableEntry, decode

_Part = TypeVar("_Part", bound=Struct)
GpuOption = Literal["gres", "gpus-per-node", "none"]
MemoryOption = Literal["mem", "mem-per-cpu", "none"]
MEMORY_SIZE = re.compile(r"[1-9][0-9]*([KMGT]B?)?", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.,:+@/=-]*")
_NEVER_IN_A_DIRECTIVE = "\"'`$\\"


def _parse_walltime(text: str) -> float:
    if seconds := parse_seconds(text, bare_unit="m"):
        return seconds
    raise InvalidInputError(f"expected a duration above 0, such as 30m or 15h, not {text!r}")


class BatchSettings(Struct, frozen=True, kw_only=True):
    """Both a site and a task may set these. A dialect's subclass gives `queue` and `options` their names in YAML."""

    queue: str | None = None
    account: str | None = None
    walltime: Annotated[float, _parse_walltime] | None = None
    cpus: Annotated[int, parse_count] | None = None
    memory: Annotated[float, parse_gib] | None = None
    options: dict[str, str | None] = {}  # Extra directives.
    gpu_names: dict[str, str | None] = {}  # Maps our name to the site's. None asks for GPUs of any type.
    gpu_constraints: dict[str, str] = {}  # Maps our name to a feature of the nodes that have such GPUs.
    interface: str | None = None  # The network over which the nodes talk.
    cpu_type: Literal["x86_64", "aarch64"] | None = None  # The compute nodes' CPU, if the site does not say.
    # Only Slurm has the settings below.
    clusters: str | None = None
    gpu_option: GpuOption | None = None
    memory_option: MemoryOption | None = None


class SiteAccess(Struct, frozen=True, kw_only=True):
    """Only a site may set these."""

    login: str | None = None
    identity_file: str | None = None
    proxy_jump: str | None = None
    root: str | None = None
    python: str | None = None
    container_runtime: ContainerRuntime | None = None


class SiteSettings(Struct, frozen=True):
    host: Host = Host()
    defaults: BatchSettings = BatchSettings()


class AllocationRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Amounts are for each node. Names that the user gave have passed `plain_word`."""

    num_nodes: int
    cpus: int
    memory_mib: int | None = None  # This much is for jobs.
    overlap_mib: int = 0  # The node is too small for both, so jobs and sky's own share have this much in common.
    gpus: int = 0
    gpu_model: str | None = None  # The model as the site spells it.
    gpu_type: str | None = None  # While this is set, `gpu_model` may give way to the site's own name for this type.
    gpu_constraint: str | None = None
    gpu_option: GpuOption = "gres"
    memory_option: MemoryOption = "mem"
    site_cluster: str | None = None  # The login node serves several clusters, and every command names this one.
    queue: str | None = None
    account: str | None = None
    minutes: int | None = None  # This is the wall time.
    options: dict[str, str | None] = {}  # These have passed `Dialect.read_options`.
    borrowed_job: str | None = None  # The id of the allocation that the user already holds.

    @property
    def total_memory_mib(self) -> int | None:
        """The memory to ask for on each node, which includes sky's own share."""
        if not self.memory_mib or self.memory_option == "none":
            return None
        return self.memory_mib + OWN_MEMORY_MIB - self.overlap_mib


def read_sites(section: str, settings_type: type[BatchSettings]) -> dict[str, SiteSettings]:
    access = [(field.name, field.type, field.default) for field in structs.fields(SiteAccess)]
    entry: Any = defstruct("Site", access, bases=(settings_type,), frozen=True, kw_only=True)
    sites: dict[str, Any] = read_section(section, dict[str, entry | None]) or {}
    return {
        name: SiteSettings(_host_of(_part(site, SiteAccess)), _part(site, BatchSettings)) if site else SiteSettings()
        for name, site in sites.items()
    }


def read_task_settings(config: dict[str, Any], section: str, settings_type: type[BatchSettings]) -> BatchSettings:
    if config.get(section) is None:
        return BatchSettings()
    node = _as_node(config[section], f"the task's config.{section}")
    return _part(decode(node, settings_type, section), BatchSettings)


def merged(site: BatchSettings, task: BatchSettings) -> BatchSettings:
    """The task's settings override the site's, key by key."""
    given = {name: value for name, value in structs.asdict(task).items() if value is not None}
    tables = {name: getattr(site, name) | getattr(task, name) for name in ("options", "gpu_names", "gpu_constraints")}
    return structs.replace(site, **(given | tables))


def mebibytes(size: str) -> int:
    """Reads a MEMORY_SIZE, in which a bare number counts MiB."""
    return round(parse_gib(f"{size}M" if size.isdecimal() else size) * 1024)


def plain_word(text: str, what: str) -> str:
    """Returns the text if it needs no quotes in a directive or a command, and raises otherwise."""
    if not _WORD.fullmatch(text):
        raise InvalidInputError(f"{text!r} cannot be {what}. Use letters, digits and _ . , : + @ / = - only.")
    return text


def directive_text(text: str, what: str) -> str:
    """Returns the text if it stays one value between double quotes, and raises otherwise."""
    if not (text.isascii() and text.isprintable()) or any(letter in text for letter in _NEVER_IN_A_DIRECTIVE):
        raise InvalidInputError(
            f"{text!r} cannot be {what}. Write one line of ASCII, without quotes, dollar signs or backslashes."
        )
    return text


def _part(whole: Struct, part: type[_Part]) -> _Part:
    return part(**{name: getattr(whole, name) for name in part.__struct_fields__})


def _host_of(access: SiteAccess) -> Host:
    if access.login is None:
        return Host(root=access.root, python=access.python, container_runtime=access.container_runtime)
    shared = host_settings.HostAccess(
        identity_file=access.identity_file,
        proxy_jump=access.proxy_jump,
        root=access.root,
        python=access.python,
        container_runtime=access.container_runtime,
    )
    return host_settings.host_of(host_settings.parse_destination(access.login), shared)


def _as_node(value: Any, where: str) -> Node:
    if isinstance(value, dict):
        entries = {key: TableEntry(Scalar(where=where, text=key), _as_node(item, where)) for key, item in value.items()}
        return Table(where=where, entries=entries)
    if isinstance(value, list):
        return Items(where=where, items=tuple(_as_node(item, where) for item in value))
    return Scalar(where=where, text=None if value is None else str(value))
