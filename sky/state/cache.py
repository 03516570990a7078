"""What the client keeps between commands: cached values, and which notices the user has seen."""

import os
from contextlib import suppress
from functools import cached_property
from typing import Generic, Self, TypeVar

import msgspec

from sky.common.atomic import write_private
from sky.model.snapshot import digest_of, stamp, trusted_stamp
from sky.state.home import folder, home

T = TypeVar("T")

ABSENT = 0  # This is the stamp of a file that does not exist.
_KEPT_FILES = 200
_KEPT_KEYS = 10_000


class CacheFile(Generic[T]):
    """Holds one value. Losing it costs only time, so a failure to read or write it is never an error."""

    def __init__(self, kind: str, key: bytes, type_: type[T]) -> None:
        self._kind = kind
        self._path = os.path.join(home(), "cache", kind, digest_of(key))
        self._type = type_

    def load(self) -> T | None:
        try:
            with open(self._path, "rb") as file:
                return msgspec.msgpack.decode(file.read(), type=self._type)
        except (OSError, msgspec.DecodeError):
            return None

    def save(self, value: T) -> None:
        with suppress(OSError):
            cache = folder("cache", self._kind)
            write_private(self._path, msgspec.msgpack.encode(value), durably=False)
            files = list(os.scandir(cache))
            if len(files) > _KEPT_FILES:
                for old in sorted(files, key=lambda file: file.stat().st_mtime)[: _KEPT_FILES // 2]:
                    os.unlink(old)


def stamp_to_keep(path: bytes, read_at_ns: int) -> int:
    """Returns the stamp to store beside a value that was computed from this file."""
    try:
        return trusted_stamp(os.stat(path), read_at_ns)
    except OSError:
        return ABSENT


def are_unchanged(stamps: dict[bytes, int]) -> bool:
    """Whether each of these files still has the stamp that was stored for it."""
    return all(_present_stamp(path) == known for path, known in stamps.items())


def _present_stamp(path: bytes) -> int:
    try:
        return stamp(os.stat(path))
    except OSError:
        return ABSENT


class Notices:
    """Stores the notices shown in its `with` block, unless the block fails. With no cluster, it stores nothing."""

    def __init__(self, cluster_id: str | None) -> None:
        self._file = CacheFile("notices", cluster_id.encode(), list[str]) if cluster_id else None
        self._has_changed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._file and self._has_changed and error_type is None:
            self._file.save(list(self._shown)[-_KEPT_KEYS:])

    def is_new(self, *subject: object) -> bool:
        """Returns whether the user has yet to see a notice on this subject, and records that they now have."""
        key = digest_of(ascii(subject).encode())[:16]
        if key in self._shown:
            return False
        self._shown[key] = None
        self._has_changed = True
        return True

    @cached_property
    def _shown(self) -> dict[str, None]:
        return dict.fromkeys((self._file and self._file.load()) or ())
