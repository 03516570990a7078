"""Locks and writes that hold up under threads, several hosts and a loss of power."""

import ctypes
import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, AnyStr, TypeVar

import msgspec

from sky.common.file_locks import try_lock
from sky.model.errors import SkyError
from sky.model.snapshot import printable

_FEW_FILES = 16

_Record = TypeVar("_Record", bound=msgspec.Struct)


class Lock:
    """Excludes threads, processes and hosts. Threads queue in memory, since a file lock is polled.

    Its holder sees the names that the last holder left in the lock's own folder, and in `folders`.
    """

    def __init__(self, path: str, *folders: str) -> None:
        self._folders = (os.path.dirname(path), *folders)
        self._threads = threading.Lock()
        self._path = path

    @contextmanager
    def held(self) -> Iterator[None]:
        # Every job takes this lock twice, and the filelock package would add a tenth to a short job's cost.
        with self._threads, self._open() as file:
            while not try_lock(file):  # On NFS, the kernel would retry a waiting lock only after long pauses.
                time.sleep(0.005)
            refresh(*self._folders)
            yield

    def _open(self) -> IO[bytes]:
        try:
            return open(self._path, "ab", buffering=0)
        except FileNotFoundError:
            os.makedirs(self._folders[0], exist_ok=True)
            return open(self._path, "ab", buffering=0)


def refresh(*folders: str | bytes) -> None:
    """Makes NFS forget the names that it has cached in these folders, if another host has changed them.

    It otherwise trusts them for up to a minute, a missing name included. Opening a folder makes it ask the server.
    """
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns a refusal by the file system into an error for the user."""
    try:
        yield
    except OSError as error:
        path = error.filename2 or error.filename
        place = f" at {printable(path)}" if isinstance(path, str | bytes) else ""
        raise SkyError(
            f"Cannot {action}: {error.strerror or error}{place}. "
            "Check the permissions and the free space on the host, then try again."
        ) from error


def remove(path: str | bytes) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def load(path: str, kind: type[_Record]) -> _Record:
    """Reads a record. One that is missing or damaged has its default values."""
    try:
        return msgspec.msgpack.decode(read(path), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return kind()


def grant(folder: str | bytes, bits: int) -> None:
    """Gives a folder's owner back the permissions that a job has taken away."""
    with suppress(OSError):
        status = os.lstat(folder)
        if stat.S_ISDIR(status.st_mode) and status.st_mode & bits != bits:
            os.chmod(folder, stat.S_IMODE(status.st_mode) | bits)


@contextmanager
def writable(folder: bytes) -> Iterator[None]:
    """Lets sky write in a folder that a job has made read-only, and then restores the folder's mode."""
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if mode & 0o700 == 0o700:
        yield
        return
    grant(folder, 0o700)
    try:
        yield
    finally:
        with suppress(OSError):
            os.chmod(folder, mode)


def remove_tree(folder: str) -> None:
    """Deletes as much of a folder as it can, read-only parts included. It never enters a mount."""
    with suppress(OSError):
        grant(folder, 0o700)
        for child in list(os.scandir(folder)):
            with suppress(OSError):
                if not child.is_dir(follow_symlinks=False):
                    os.unlink(child)
                elif not os.path.ismount(child):
                    remove_tree(child.path)
        os.rmdir(folder)


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def replace(path: str, content: bytes, *, durable: bool = True) -> None:
    """Readers see the old content or the new. The caller holds a lock."""
    partial = path + ".partial"
    with open(partial, "wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(partial, path)
    if durable:
        flush_one(os.path.dirname(path))


def flush(paths: Sequence[AnyStr], folder: AnyStr) -> None:
    """Makes files in `folder` durable.

    One syncfs beats many fsyncs, but it also waits for the checkpoints of every running job, so the few
    files of an ordinary edit are flushed singly.
    """
    if len(paths) <= _FEW_FILES:
        for path in paths:
            with suppress(FileNotFoundError):
                flush_one(path)
    else:
        flush_file_system(folder)


def flush_file_system(folder: str | bytes) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(handle) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), folder)
    finally:
        os.close(handle)


def flush_one(path: str | bytes) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not os.path.isdir(path):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(handle)
