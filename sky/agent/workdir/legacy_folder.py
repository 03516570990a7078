"""Closes the folder of links that release 1 made for a job, when that job ends under this release."""

import os
import stat
from collections.abc import Iterable, Set
from contextlib import suppress

from msgspec import Struct

from sky.agent.workdir import disk, entries
from sky.agent.workdir.entries import Placed
from sky.model.snapshot import name_some, printable


class _Record(Struct):
    notes: list[str] = []
    links: list[bytes] = []
    placed: list[Placed] = []


def close_legacy_folder(path: str, shared: str, records: str, tracked: Set[bytes]) -> list[str]:
    """Moves results to the shared folder, whose snapshot has the paths in `tracked`. Returns notes for the log."""
    record = disk.load(_record(path, records), _Record)
    merge = _Merge(os.fsencode(path), os.fsencode(shared), record.placed, tracked)
    merge.run()
    if not merge.stayed:
        return []
    return [
        f"Kept in {printable(path)}, since they are edits to the snapshot or their names are "
        f"taken in the work folder: {name_some(merge.stayed)}. `sky cp` fetches them."
    ]


def forget_legacy_folder(path: str, records: str) -> None:
    for suffix in ("", ".keeps-path", ".merging"):
        disk.remove(_record(path, records) + suffix)


def is_legacy_folder(path: str, records: str) -> bool:
    return os.path.exists(_record(path, records))


def _record(path: str, records: str) -> str:
    return os.path.join(records, "job-" + os.path.basename(path))


class _Merge:
    """A merge may be cut short and repeated."""

    def __init__(self, own: bytes, shared: bytes, placed: Iterable[Placed], tracked: Set[bytes]) -> None:
        self._own = own
        self._shared = shared
        self._placed = {item.entry.path: item for item in placed}
        self._tracked = tracked
        self.stayed: list[bytes] = []

    def run(self) -> None:
        # After an earlier run, it is a link into the shared folder.
        if entries.is_folder(entries.status_of(self._own)):
            self._empty(b"")
            with suppress(OSError):
                os.rmdir(self._own)
        self._link_back(self._own, self._shared, b"")

    def _empty(self, folder: bytes) -> None:
        for name in sorted(os.listdir(os.path.join(self._own, folder))):
            path = os.path.join(folder, name)
            try:
                is_merged = self._merge(path)
            except OSError:
                is_merged = False
            if not is_merged:
                self.stayed.append(path)

    def _merge(self, path: bytes) -> bool:
        source, destination = os.path.join(self._own, path), os.path.join(self._shared, path)
        status, placed = os.lstat(source), self._placed.get(path)
        if stat.S_ISDIR(status.st_mode):
            if placed and placed.entry.kind != "folder":
                return False
            if not placed and os.path.basename(path) != b"__pycache__":
                if self._is_free(path):
                    os.rename(source, destination)  # It cannot replace a file, or a folder that holds any.
                    return True
                if not entries.is_folder(entries.status_of(destination)):
                    return False
            self._empty(path)
            with suppress(OSError):
                os.rmdir(source)
            return True
        is_our_link = stat.S_ISLNK(status.st_mode) and os.readlink(source) == destination
        is_compiled = path.endswith(b".pyc") and os.path.basename(os.path.dirname(path)) == b"__pycache__"
        if is_our_link or (placed.is_unchanged(source, status) if placed else is_compiled):
            os.unlink(source)
            return True
        return not placed and self._move_file(path, status)

    def _move_file(self, path: bytes, status: os.stat_result) -> bool:
        source, destination = os.path.join(self._own, path), os.path.join(self._shared, path)
        there = entries.status_of(destination)
        if there and os.path.samestat(there, status) and self._make_parents(path):
            os.unlink(source)  # A move was cut short between its two steps.
        elif not self._is_free(path):
            return False
        else:
            try:
                # Unlike a rename, this cannot replace what a running job wrote a moment ago.
                os.link(source, destination, follow_symlinks=False)
            except OSError:
                if os.path.lexists(destination):
                    return False
                os.rename(source, destination)  # This file system has no hard links.
            else:
                os.unlink(source)
        return True

    def _is_free(self, path: bytes) -> bool:
        taken = path in self._tracked or os.path.lexists(os.path.join(self._shared, path))
        return not taken and self._make_parents(path)

    def _make_parents(self, path: bytes) -> bool:
        """Returns False if a file or a link stands where one of them belongs."""
        parent = os.path.dirname(path)
        if not parent:
            return True
        if not self._make_parents(parent):
            return False
        folder = os.path.join(self._shared, parent)
        with suppress(FileExistsError):
            os.mkdir(folder, os.stat(os.path.join(self._own, parent)).st_mode & 0o777 | 0o700)
        return entries.is_folder(entries.status_of(folder))

    def _link_back(self, own: bytes, shared: bytes, path: bytes) -> None:
        status = entries.status_of(own)
        if status is None:
            with suppress(OSError):  # The job made its folder read-only.
                os.symlink(shared, own)
        elif entries.is_folder(status):
            # The snapshot's names are linked too, and resolve once the shared folder has that code.
            names = {os.path.basename(known) for known in self._placed if os.path.dirname(known) == path}
            with suppress(OSError):
                names.update(os.listdir(shared))
            for name in names:
                self._link_back(os.path.join(own, name), os.path.join(shared, name), os.path.join(path, name))
