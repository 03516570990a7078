"""One of the two folders between which results are exchanged: the work folder, or a copy of it."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from sky.agent.workdir import databases, disk, entries
from sky.agent.workdir.checkout import Checkout
from sky.agent.workdir.entries import Placed

_ENVIRONMENT_FILES = (b"pyvenv.cfg", b"conda-meta")


class Side:
    def __init__(self, checkout: Checkout, link_prefix: str, *, is_in_use: bool) -> None:
        """`link_prefix` starts the target of each symbolic link by which the other side reaches a file here."""
        self.checkout, self.link_prefix, self.is_in_use = checkout, os.fsencode(link_prefix), is_in_use
        self.root = os.fsencode(checkout.path) + b"/"
        self.device = os.stat(self.root).st_dev

    @cached_property
    def placed(self) -> dict[bytes, Placed]:
        return self.checkout.placed()

    def is_code(self, path: bytes, status: os.stat_result | None) -> bool:
        """Whether the snapshot's own file, link or folder is still at `path`."""
        placed = self.placed.get(path)
        return bool(status and placed and not placed.adopted and placed.is_unchanged(self.root + path, status))

    def folder_status(self, path: bytes) -> os.stat_result | None:
        flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
        try:
            # Opening a folder makes NFS ask the server, where a plain stat may answer from its cache.
            handle = os.open(self.root + path, flags)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            status = os.fstat(handle)
        finally:
            os.close(handle)
        if status.st_dev != self.device:
            raise OSError(errno.EXDEV, "It has become a mount")
        return status

    def make_folder(self, path: bytes, model: "Side") -> None:
        """Makes a folder and its parents. It fails if a file or a link stands in the place of one."""
        if path:
            self.make_folder(parent := os.path.dirname(path), model)
            if not entries.is_folder(entries.status_of(self.root + path)):
                with disk.writable(self.root + parent):
                    os.mkdir(self.root + path, os.stat(model.root + path).st_mode & 0o777 | 0o700)

    def remove(self, path: bytes) -> None:
        with disk.writable(os.path.dirname(self.root + path)):
            disk.remove(self.root + path)

    def link_target(self, path: bytes, status: os.stat_result | None) -> bytes:
        """Returns the target of a symbolic link, and an empty one for anything else."""
        return os.readlink(self.root + path) if status and stat.S_ISLNK(status.st_mode) else b""

    def is_database(self, path: bytes, status: os.stat_result | None) -> bool:
        return status is not None and databases.is_database(self.root + path, status)

    def is_built_program(self, path: bytes, status: os.stat_result | None) -> bool:
        """Whether a file is a compiled program other than an installed package's, which must match its package."""
        if status is None or b"/site-packages/" in path or not entries.is_program(self.root + path, status):
            return False
        while path := os.path.dirname(path):
            if any(os.path.lexists(os.path.join(self.root, path, name)) for name in _ENVIRONMENT_FILES):
                return False
        return True


def files_below(root: bytes) -> Iterator[os.DirEntry[bytes]]:
    """Yields every file and link below a folder, without entering links or mounts."""
    with suppress(OSError):
        for child in list(os.scandir(root)):
            if not child.is_dir(follow_symlinks=False):
                yield child
            elif not os.path.ismount(child):
                yield from files_below(child.path)
