"""The workdir that was last sent to a cluster, which is what a job without one of its own runs."""

import hashlib
import os
import time
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, msgpack, structs

from sky.model.snapshot import Entry, Manifest, stamp
from sky.state.cache import CacheFile

if TYPE_CHECKING:
    from sky.remote.files.snapshot import LocalSnapshot

# Checking a larger folder would slow every command of a loop, so it is checked only now and then.
_ALWAYS_CHECKED_ENTRIES = 1000
_SECONDS_BETWEEN_CHECKS = 10
_HASHED_BYTES = 32 << 20  # Past this many, a file whose stamp has changed counts as changed.


class _Summary(Struct):
    snapshot: str
    folder: bytes | None  # It is None for a fetched repository, which the user does not edit.
    entries: int
    checked_at: float = 0


class _Files(Struct):
    snapshot: str
    manifest: bytes
    stamps: list[int]


class UnsentChanges(NamedTuple):
    snapshot: str
    folder: bytes
    paths: list[bytes]


class LastSent:
    def __init__(self, cluster_id: str) -> None:
        self._summary = CacheFile("sent", cluster_id.encode(), _Summary)
        self._files = CacheFile("sent", f"{cluster_id} files".encode(), _Files)

    def record(self, snapshot: "LocalSnapshot", *, is_fetched: bool) -> None:
        summary = _Summary(snapshot.id, None if is_fetched else snapshot.given, len(snapshot.scan.stamps))
        if summary != self._summary.load():
            self._files.save(_Files(snapshot.id, snapshot.scan.manifest, snapshot.scan.stamps))
            self._summary.save(summary)

    def snapshot(self) -> str | None:
        summary = self._summary.load()
        return summary.snapshot if summary else None

    def changes(self) -> UnsentChanges | None:
        """Returns the sent files that were since edited or deleted. New files are often results, so do not count."""
        summary = self._summary.load()
        if summary is None or summary.folder is None or not os.path.isdir(summary.folder):
            return None
        if summary.entries > _ALWAYS_CHECKED_ENTRIES:
            if 0 <= time.time() - summary.checked_at < _SECONDS_BETWEEN_CHECKS:
                return None
            self._summary.save(structs.replace(summary, checked_at=time.time()))
        files = self._files.load()
        if files is None or files.snapshot != summary.snapshot:
            return None
        paths = _changed_paths(summary.folder, files)
        return UnsentChanges(summary.snapshot, summary.folder, paths) if paths else None


def _changed_paths(folder: bytes, files: _Files) -> list[bytes]:
    changed, bytes_left = [], _HASHED_BYTES
    for entry, known in zip(msgpack.decode(files.manifest, type=Manifest).entries, files.stamps, strict=False):
        path = b"%s/%s" % (folder, entry.path)
        try:
            if entry.kind == "folder" or stamp(status := os.lstat(path)) == known:
                continue
            bytes_left -= entry.size
            if bytes_left < 0 or not _has_same_content(path, status, entry):
                changed.append(entry.path)
        except OSError:
            changed.append(entry.path)
    return changed


def _has_same_content(path: bytes, status: os.stat_result, entry: Entry) -> bool:
    if entry.kind == "link":
        return os.readlink(path) == entry.target
    if status.st_size != entry.size or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == entry.digest
