"""Records which rank uses which folder, so that no folder's code changes under a job. Writers hold the lock."""

import os
import time
from collections.abc import Set
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

from sky.agent.workdir import disk

_FRESH_SECONDS = 60.0  # A hold this young may be newer than the head's list of submissions.


class FolderHold(NamedTuple):
    job_id: int
    place: str  # This is the name of the work folder or of a copy.
    holder: str


class Holds:
    """Each hold is stored as the name of a link to its submission, since a link is made in one step."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._last_submission = self._last_path = ""

    def find(self, job_id: int | None = None) -> list[FolderHold]:
        prefix = "" if job_id is None else f"{job_id},"
        names = (name.split(",") for name in os.listdir(self.folder) if name.startswith(prefix))
        # NFS leaves files of its own, named .nfs*, beside ours.
        return [FolderHold(int(parts[0]), parts[1], unquote(parts[2])) for parts in names if len(parts) == 3]

    def places(self) -> set[str]:
        return {hold.place for hold in self.find()}

    def add(self, hold: FolderHold, submission: str, *, needs_own_time: bool = True) -> None:
        """Without `needs_own_time`, a sweep's holds share one inode, since ext4 is slow to reuse those just freed."""
        path, last_path = self._path(hold), self._last_path
        is_alike = submission == self._last_submission and not needs_own_time
        self._last_submission, self._last_path = submission, path
        if is_alike:
            with suppress(OSError):  # The last hold has ended, or the file system has no hard links.
                os.link(last_path, path, follow_symlinks=False)
                return
        with suppress(FileExistsError):
            os.symlink(submission or "unknown", path)

    def drop(self, hold: FolderHold) -> None:
        disk.remove(self._path(hold))

    def drop_ended(self, unfinished: Set[str], own_prefix: str) -> None:
        """Drops other nodes' holds whose submissions are not among `unfinished`."""
        for hold in self.find():
            path = self._path(hold)
            if hold.holder.startswith(own_prefix) or not os.path.islink(path):
                continue  # A hold of release 1 is a file, and does not name its submission.
            is_fresh = time.time() - os.lstat(path).st_mtime < _FRESH_SECONDS
            if not is_fresh and os.readlink(path) not in unfinished:
                self.drop(hold)

    def added_at_ns(self, hold: FolderHold) -> int:
        return os.lstat(self._path(hold)).st_mtime_ns

    def changed_at_ns(self) -> int:
        """Returns when a rank last took or gave up a folder."""
        return os.stat(self.folder).st_mtime_ns

    def _path(self, hold: FolderHold) -> str:
        return f"{self.folder}/{hold.job_id},{hold.place},{quote(hold.holder, safe='')}"
