"""The locks by which clusters on one host divide a GPU. The kernel ends each lock with its holder.

Every holder has a shared `flock` on the GPU's file, which keeps out release 1 and its exclusive one. It also locks a
range of bytes, whose place names its job and its share, and whose length gives its memory. An abstract Unix socket
stands for the GPU too. That has no file, so it holds even if /tmp is emptied.
"""

import fcntl
import os
import pwd
import socket
import struct
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple, Self

from sky.agent.sharing import JOB_BITS
from sky.common.file_locks import try_lock
from sky.model.demand import WHOLE
from sky.model.gpus import Gpu

SHARED_FOLDER = "/tmp"
UNNAMED_HOLDER = "another cluster"
_LABEL_BYTES = 200
_LABELS = 1000
_RANGE_BITS = 21
_MOST_MIB = (1 << 20) - 1
_END = (1 << 63) - 1
_FLOCK = struct.Struct("hhqqi4x")


class Share(NamedTuple):
    cluster: int
    job: int  # These are the low bits of the job's id.
    thousandths: int
    memory_mib: int


def host_key(gpu: Gpu) -> str:
    """Returns the name that all clusters on the host have for a GPU, whatever ids they gave it."""
    return f"{gpu.vendor}-{gpu.selector.replace('/', '-')}"


class LockFile:
    """One opening of a GPU's file. Its locks last until it is released, or until every copy of it is closed."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def open(cls, gpu: Gpu) -> Self | None:
        """Returns None if the file cannot be used safely. The socket then guards the GPU alone."""
        path = f"{SHARED_FOLDER}/sky-card-{host_key(gpu)}"
        flags = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            try:
                # In a sticky folder, O_CREAT is refused on another user's file.
                descriptor = os.open(path, flags)
            except FileNotFoundError:
                descriptor = os.open(path, flags | os.O_CREAT)
                os.fchmod(descriptor, 0o666)
        except OSError:
            return None
        if (found := os.fstat(descriptor)).st_nlink == 1 and found.st_mode == 0o100666:
            return cls(descriptor)
        os.close(descriptor)
        return None

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self.descriptor).st_nlink

    def enter(self) -> bool:
        """Takes the shared lock. Returns False if someone holds the whole file, as release 1 does."""
        return try_lock(self.descriptor, shared=True)

    def label(self, cluster: int | None = None) -> str:
        """Returns the name of the cluster with this tag, or with no tag of the last one that locked the GPU."""
        offset = 0 if cluster is None else _label_offset(cluster)
        holder = os.pread(self.descriptor, _LABEL_BYTES, offset).decode(errors="replace").strip()
        return holder if holder and holder.isprintable() else UNNAMED_HOLDER

    def set_label(self, cluster: int, cluster_name: str) -> None:
        label = f"cluster {cluster_name} of {user_name(os.getuid())}".encode().ljust(_LABEL_BYTES)
        with suppress(OSError):
            for offset in (0, _label_offset(cluster)):  # Release 1 reads only the first.
                os.pwrite(self.descriptor, label, offset)

    def shares(self) -> list[Share]:
        """Returns the shares that are locked through other openings, or none if a lock is not one of sky's."""
        found: list[Share] = []
        unsearched = [(0, _END)]
        while unsearched and len(found) <= WHOLE:
            first, end = unsearched.pop()
            kind, start, length = self._control(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, first, end - first)
            if kind == fcntl.F_UNLCK:
                continue
            owner, thousandths = divmod(start, 1 << _RANGE_BITS)
            if not (0 < thousandths <= WHOLE and 0 < length <= _MOST_MIB + 1):
                return []
            found.append(Share(*divmod(owner, 1 << JOB_BITS), thousandths, length - 1))
            unsearched += [(low, high) for low, high in ((first, start), (start + length, end)) if low < high]
        return sorted(found)

    def add(self, share: Share) -> None:
        start = ((share.cluster << JOB_BITS | share.job) << _RANGE_BITS) + share.thousandths
        self._control(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start, min(share.memory_mib, _MOST_MIB) + 1)

    def remove(self) -> None:
        self._control(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)

    def replace_with(self, other: Self) -> None:
        """The descriptor's number stays valid, since another thread may be handing it to a supervisor."""
        os.dup2(other.descriptor, self.descriptor, inheritable=False)
        os.close(other.descriptor)

    def release(self) -> None:
        """Unlocks before it closes, since an exiting supervisor may still have a copy."""
        self.remove()
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        os.close(self.descriptor)

    def _control(self, command: int, kind: int, start: int, length: int) -> tuple[int, int, int]:
        """If a range cannot be locked, the socket still keeps other clusters off the whole GPU."""
        try:
            answer = fcntl.fcntl(self.descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except OSError:
            return fcntl.F_UNLCK, 0, 0
        kind, _, start, length, _ = _FLOCK.unpack(answer)
        return kind, start, length


def _label_offset(cluster: int) -> int:
    """The file is sparse. Two clusters rarely share a place in it, and then only a message is wrong."""
    return (1 + cluster % _LABELS) * _LABEL_BYTES


def bind_socket(gpu: Gpu, tries: int = 1) -> int | None:
    """Returns the descriptor of the GPU's socket, or None if another process has it."""
    with socket.socket(socket.AF_UNIX) as claim:
        for attempt in range(tries):
            if attempt:
                time.sleep(0.005)
            with suppress(OSError):
                claim.bind(f"{_socket_prefix()}-{gpu.vendor}-{gpu.selector}")
                return claim.detach()
    return None


@cache
def _socket_prefix() -> str:
    """Containers on one network may each have a GPU 0, so a socket's name is scoped to the PID namespace."""
    return f"\0sky-gpu-{os.stat('/proc/self/ns/pid').st_ino}"


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
