"""Writes one entry of a snapshot to disk, and compares one with what is there."""

import hashlib
import os
import stat
from contextlib import suppress

from msgspec import Struct

from sky.agent.workdir import disk
from sky.agent.workdir.store import Store
from sky.model.snapshot import Entry, stamp

# The name is fixed, so that repeating a killed write clears what it left. Writers hold a lock.
PARTIAL = b".sky-partial"
BYTECODE_FOLDER = b"__pycache__"
_SOURCE_ENDINGS = tuple(
    b".py .pyx .sh .bash .c .cc .cpp .cu .h .hpp .cuh .f90 .go .rs .java .scala .jl .lua .pl .r .js .ts "
    b".yaml .yml .toml .cfg .ini .mk .cmake makefile cmakelists.txt".split()
)


class Placed(Struct, frozen=True, array_like=True, gc=False):
    """An entry as it was last seen on disk."""

    entry: Entry
    stamp: int
    # It was there already with the same content: a later version may replace it, but it is never deleted.
    adopted: bool = False

    def is_unchanged(self, path: bytes, status: os.stat_result) -> bool:
        return stamp(status) == self.stamp or matches(self.entry, path, status)


def status_of(path: bytes) -> os.stat_result | None:
    """Returns the status of a path without following a link, or None if nothing is there."""
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_source(entry: Entry) -> bool:
    """Whether an entry is a program or its configuration, as opposed to data that a job may well rewrite."""
    return entry.kind != "file" or bool(entry.mode & 0o100) or entry.path.lower().endswith(_SOURCE_ENDINGS)


def is_program(path: bytes, status: os.stat_result) -> bool:
    """Whether a file is a compiled executable or a shared object."""
    if not stat.S_ISREG(status.st_mode):
        return False
    return path.endswith(b".so") or (bool(status.st_mode & 0o100) and starts_with(path, b"\x7fELF"))


def starts_with(path: bytes, header: bytes) -> bool:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(len(header)) == header
    return False


def file_digest(path: bytes) -> str:
    """Returns an empty digest, which matches nothing, for a file that cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""


def matches(entry: Entry, path: bytes, status: os.stat_result) -> bool:
    """Compares kind and content, but not permissions."""
    if entry.kind == "folder":
        return stat.S_ISDIR(status.st_mode)
    if entry.kind == "link":
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == entry.target
    return stat.S_ISREG(status.st_mode) and status.st_size == entry.size and file_digest(path) == entry.digest


def put(entry: Entry, path: bytes, store: Store, mtime_ns: int | None = None) -> None:
    """Makes `entry` in place of any file or link at `path`. A reader never sees half a file.

    Without `mtime_ns`, a new file keeps the entry's time, and one that replaces another gets the present time.
    """
    try:
        _put(entry, path, store, mtime_ns)
    except PermissionError:
        with disk.writable(os.path.dirname(path)):
            _put(entry, path, store, mtime_ns)


def _put(entry: Entry, path: bytes, store: Store, mtime_ns: int | None) -> None:
    if entry.kind == "folder":
        disk.remove(path)
        os.mkdir(path, entry.mode | 0o700)
        return
    old = status_of(path)
    if mtime_ns is None:
        mtime_ns = 0 if old else entry.mtime_ns
    partial = path[: path.rfind(b"/") + 1] + PARTIAL
    try:
        try:
            _create(entry, partial, store, mtime_ns, old)
        except FileExistsError:
            disk.remove(partial)
            _create(entry, partial, store, mtime_ns, old)
        if old:
            remove_bytecode(path)
        os.replace(partial, path)
    except BaseException:
        disk.remove(partial)
        raise


def remove_bytecode(path: bytes) -> None:
    """Deletes what Python compiled from a source file, since Python checks only its size and its whole second."""
    folder, name = os.path.split(path)
    if name.endswith(b".py"):
        cache = os.path.join(folder, BYTECODE_FOLDER)
        with suppress(OSError), disk.writable(cache):
            for compiled in os.listdir(cache):
                if compiled.startswith(name[:-2]) and compiled.endswith(b".pyc"):
                    os.unlink(os.path.join(cache, compiled))


def _create(entry: Entry, path: bytes, store: Store, mtime_ns: int, old: os.stat_result | None) -> None:
    if entry.kind == "link":
        os.symlink(entry.target, path)
        return
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.writelines(store.read(entry.digest))
        file.flush()
        os.fchmod(file.fileno(), entry.mode)
        # The present time is moved by a nanosecond, so that an edit within this clock tick still changes the stamp.
        mtime_ns = mtime_ns or os.fstat(file.fileno()).st_mtime_ns + 1
        is_same_to_python = old and (old.st_size, old.st_mtime_ns // 10**9) == (entry.size, mtime_ns // 10**9)
        if is_same_to_python and entry.path.endswith(b".py"):
            mtime_ns += 10**9  # PYTHONPYCACHEPREFIX may keep bytecode where sky cannot delete it.
        os.utime(file.fileno(), ns=(mtime_ns, mtime_ns))
