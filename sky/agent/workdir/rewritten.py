"""Data files of a snapshot that jobs have rewritten, such as a checkpoint that the user fetched into the project.

The host's version of such a file is a result. It stands until the user brings other content under that name.
The caller holds the lock.
"""

import os
import stat
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from sky.agent.workdir import disk, entries
from sky.agent.workdir.checkout import Checkout
from sky.model.snapshot import Entry, Manifest, name_some


class _RewrittenRecord(Struct):
    digests: dict[bytes, set[str]] = {}  # Jobs have been given these contents, by path.
    reported: set[bytes] = set()


class RewrittenFiles:
    def __init__(self, shared: Checkout, records: str) -> None:
        self._shared, self._root = shared, os.fsencode(shared.path) + b"/"
        self._path = os.path.join(records, "rewritten")

    def remember(self, given: Iterable[Entry]) -> None:
        """Records files that a job was given, so that the host's later versions of them take their place."""
        if data_files := [entry for entry in given if not entries.is_source(entry)]:
            record = disk.load(self._path, _RewrittenRecord)
            if new := [entry for entry in data_files if entry.digest not in record.digests.get(entry.path, ())]:
                for entry in new:
                    record.digests.setdefault(entry.path, set()).add(entry.digest)
                disk.replace(self._path, msgspec.msgpack.encode(record))

    def has_missing_files(self) -> bool:
        """Whether one of these files has been deleted on the host, so that the user's version is needed again."""
        return not all(os.path.lexists(self._root + path) for path in disk.load(self._path, _RewrittenRecord).digests)

    def leave_out(self, manifest: Manifest) -> tuple[Manifest, list[bytes]]:
        """Returns a snapshot without the files that jobs have rewritten, and the paths of those files."""
        digests = disk.load(self._path, _RewrittenRecord).digests
        if not digests:
            return manifest, []
        known = (entry for entry in manifest.entries if entry.digest in digests.get(entry.path, ()))
        paths = {entry.path for entry in known if self._is_rewritten(entry)}
        rest = tuple(entry for entry in manifest.entries if entry.path not in paths)
        return msgspec.structs.replace(manifest, entries=rest), sorted(paths)

    def report(self, paths: list[bytes]) -> list[str]:
        """Returns a note on those of the paths that no job's log has named yet."""
        record = disk.load(self._path, _RewrittenRecord)
        new = [path for path in paths if path not in record.reported]
        if not new:
            return []
        record.reported.update(new)
        disk.replace(self._path, msgspec.msgpack.encode(record))
        return [
            f"Rewritten on the host since you sent them: {name_some(new)}. Jobs get the host's version. "
            "To use yours, change it or delete the host's."
        ]

    def _is_rewritten(self, entry: Entry) -> bool:
        full = self._root + entry.path
        status, placed = entries.status_of(full), self._shared.placed().get(entry.path)
        if status is None or not stat.S_ISREG(status.st_mode) or entries.is_source(entry):
            return False
        if os.path.realpath(full) != os.path.join(os.path.realpath(self._root), entry.path):
            return False  # A link has taken the place of one of its folders.
        return not (placed and placed.is_unchanged(full, status)) and not entries.matches(entry, full, status)
