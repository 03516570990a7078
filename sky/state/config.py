"""Reads and edits the user's config.yaml. The `clusters` section is declared here, and others where they are used."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar

from msgspec import Struct

from sky.common.atomic import write_private
from sky.model.errors import InvalidInputError, SkyError
from sky.model.jobs import GRACE_SECONDS, IDLE_GPU_SECONDS, LOG_LIMIT
from sky.model.units import parse_bytes, parse_seconds
from sky.state import home
from sky.state.cache import CacheFile, are_unchanged, stamp_to_keep
from sky.task.decode import Node, TableEntry, decode, deep_merged, entries_of, is_null, node_of, plain, unknown_key
from sky.task.options import LONGEST_GRACE_SECONDS, check_on_end
from sky.task.text import decode_text, read_bytes, read_text

T = TypeVar("T")

_LOCK_SECONDS = 30
SECTION = "clusters"  # ClusterSettings is read from this section.
_SHORTEST_LEASE = 5
_SMALLEST_LOG, _LARGEST_LOG = 1 << 10, 1 << 50

file_name = "config.yaml"  # A controller of managed jobs reads its own client's copy instead.
overrides: dict[str, Any] = {}  # These settings of `--config` win over the file, in this process alone.


def config_path() -> str:
    return os.path.join(home.home(), file_name)


def read_section(name: str, type_: type[T]) -> T | None:
    """Returns the section, or None if it or the file is missing. A section with nothing in it reads as empty."""
    entry = _sections().get(name)
    if name in overrides:
        stored = plain(entry.value) if entry else None
        return decode(node_of(deep_merged(stored, overrides[name]), f"--config {name}"), type_, name)
    return None if entry is None else decode(entry.value, type_, name)


def check_sections(known: Iterable[str]) -> None:
    """Refuses a top-level key that nothing reads. Keys that start with `x-` are for anchors."""
    known = list(known)
    for name, entry in _sections().items():
        if name not in known and not name.startswith("x-"):
            raise unknown_key(entry.key, known)


def read_file(path: str, type_: type[T]) -> T | None:
    """Reads any YAML file, and returns None if it is missing or empty."""
    root = _read_root(path)
    return None if root is None or is_null(root) else decode(root, type_)


def remove_entry(section: str, name: str) -> bool:
    """Removes an entry from a section, and returns whether it was there."""
    return _edit(section, lambda entries: {key: value for key, value in entries.items() if key != name})


def update_entry(section: str, name: str, change: Callable[[Any], Any]) -> None:
    """Sets an entry from its present value (plain data, or None), with no other writer in between."""
    _edit(section, lambda entries: entries | {name: change(entries.get(name))})


def _read_root(path: str) -> Node | None:
    if not os.path.lexists(os.path.expanduser(path)):
        return None
    return _parse(read_text(path), path)


@lru_cache(maxsize=4)
def _parse(text: str, path: str) -> Node:
    """The result is cached, since one command reads many sections."""
    from sky.task.documents import parse_document  # YAML is slow to load, and many users have no config.yaml.

    return parse_document(text, path)


def _sections() -> dict[str, TableEntry]:
    root = _read_root(config_path())
    return {} if root is None else entries_of(root, "")


def _edit(section: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> bool:
    import filelock  # It is slow to load, and only an edit needs it.

    path = config_path()
    try:
        with filelock.FileLock(os.path.join(home.folder(), "config.lock"), _LOCK_SECONDS, mode=0o600):
            before = read_bytes(path) if os.path.exists(path) else b""
            after = _edited(before, path, section, change)
            if after != before:
                write_private(os.path.realpath(path), after)
            return after != before
    except filelock.Timeout:
        raise SkyError(f"another command has held {path} for {_LOCK_SECONDS} s; end it, then retry") from None
    except OSError as error:
        raise SkyError(
            f"cannot write {path}: {error.strerror}; check its folder's permissions and free space"
        ) from None


def _edited(data: bytes, path: str, section: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> bytes:
    # These are slow to load, and only an edit needs them.
    import json

    from sky.state.yaml_edit import rewrite

    text = decode_text(data, path)
    sections = entries_of(_parse(text, path), "")
    present = entries_of(sections[section].value, section) if section in sections else {}
    entries = change({name: plain(entry.value) for name, entry in present.items()})
    # The old entries are built again, since `change` may have altered the ones that it was given.
    if repr(entries) == repr({name: plain(entry.value) for name, entry in present.items()}):
        return data
    wanted = {name: plain(entry.value) for name, entry in sections.items()} | {section: entries or None}
    return rewrite(text, path, wanted).encode(json.detect_encoding(data))


def is_enabled(cloud: str) -> bool:
    """Whether `sky check` found this cloud to work, or config.yaml has a section for it."""
    return os.path.exists(f"{home.home()}/enabled/{cloud}") or read_section(cloud, dict[str, Any]) is not None


def set_enabled(cloud: str, enabled: bool) -> None:
    if enabled:
        open(f"{home.folder('enabled')}/{cloud}", "w").close()
    else:
        with suppress(FileNotFoundError):
            os.unlink(f"{home.home()}/enabled/{cloud}")


class ClusterSettings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `clusters` section of config.yaml."""

    # How long a node may be cut off from the head before it ends the jobs that could be run again.
    lease_seconds: float = 120
    # How long the head waits for a silent node before it gives up the node's other jobs.
    give_up_hours: float = 24
    # How long a rented node stays on after a boot if no cluster comes up on it.
    boot_deadline_minutes: float = 30
    # A cloud cluster copies its logs to this bucket before it terminates itself.
    logs_bucket: str | None = None
    # A job that is submitted without --grace-period gets this many seconds between TERM and KILL.
    grace_period: Annotated[float, parse_seconds] = GRACE_SECONDS
    # This many bytes of output are kept for each rank of each attempt.
    log_limit: Annotated[int, parse_bytes] = LOG_LIMIT
    # A job with --gpu-memory may then use what processes outside sky leave free on a GPU.
    share_busy_gpus: bool = False
    # This command runs on the head after each job or sweep that is submitted without --on-end.
    on_end: str | None = None
    # A job is flagged once one of its GPUs has been idle for this many seconds.
    idle_gpu_warning: Annotated[float, parse_seconds] = IDLE_GPU_SECONDS
    # A job is ended once one of its GPUs has been idle for this many seconds.
    idle_gpu_limit: Annotated[float, parse_seconds] | None = None
    # A job is ended if it exceeds its share of memory or of GPU memory.
    end_over_share: bool = False
    # A job that is submitted without --no-enforce-limits is held to the CPUs and memory that it asks for.
    enforce_limits: bool = False
    # A job with a terminal ends once it has been idle for this many seconds. 0 means never.
    terminal_idle_limit: Annotated[float, parse_seconds] = 3600


class _CachedSettings(Struct):
    stamps: dict[bytes, int]
    settings: ClusterSettings


def read_settings() -> ClusterSettings:
    """Every submission reads the settings, so they are cached: the YAML parser is slow to load."""
    path = os.fsencode(config_path())
    if SECTION in overrides:
        return _parse_settings()
    if not os.path.lexists(path):
        return ClusterSettings()
    cache = CacheFile("settings", " ".join(ClusterSettings.__struct_fields__).encode(), _CachedSettings)
    if (cached := cache.load()) and path in cached.stamps and are_unchanged(cached.stamps):
        return cached.settings
    stamps = {path: stamp_to_keep(path, time.time_ns())}
    settings = _parse_settings()
    cache.save(_CachedSettings(stamps, settings))
    return settings


def _parse_settings() -> ClusterSettings:
    settings = read_section(SECTION, ClusterSettings) or ClusterSettings()
    if settings.lease_seconds < _SHORTEST_LEASE:
        raise InvalidInputError(f"{config_path()}: lease_seconds must be at least {_SHORTEST_LEASE}.")
    if settings.give_up_hours * 3600 < settings.lease_seconds:
        raise InvalidInputError(f"{config_path()}: give_up_hours must be at least as long as lease_seconds.")
    if settings.grace_period > LONGEST_GRACE_SECONDS:
        raise InvalidInputError(f"{config_path()}: grace_period must be at most a day.")
    if not _SMALLEST_LOG <= settings.log_limit <= _LARGEST_LOG:
        raise InvalidInputError(f"{config_path()}: log_limit must lie between 1KB and 1PB.")
    if 0 in (settings.idle_gpu_warning, settings.idle_gpu_limit):
        raise InvalidInputError(f"{config_path()}: idle_gpu_warning and idle_gpu_limit must be above 0, or left out.")
    check_on_end(settings.on_end or "", f"{config_path()}: on_end")
    return settings
