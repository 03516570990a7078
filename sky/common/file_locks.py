"""Takes file locks without waiting, and finds out whether a file system has the locks that SQLite and sky need."""

import errno
import fcntl
import os
import threading
from contextlib import suppress
from typing import IO, Any

# NFS gives the first without its lock daemon, and Lustre the second unless it is mounted with `flock`.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_ANSWER_SECONDS = 10


def try_lock(file: int | IO[Any], *, shared: bool = False) -> bool:
    """Locks an open file until it is closed. Returns False at once if another holder is in the way."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def why_no_locks(folder: str) -> str | None:
    """Returns a sentence that names the folder, or None if locks work there or if that cannot be tried."""
    cause: str | None = f"the file server did not answer a lock request within {_ANSWER_SECONDS} s"

    def ask(descriptor: int) -> None:
        nonlocal cause
        try:
            try_lock(descriptor, shared=True)
            cause = None
        except OSError as error:
            cause = error.strerror if error.errno in _NO_LOCKS else None
        finally:
            os.close(descriptor)

    try:
        descriptor = os.open(f"{folder}/.lock-test", os.O_RDONLY | os.O_CREAT, 0o600)
    except OSError:
        return None
    # NFS 3 waits for ever on a server that has no lock daemon, even for a lock that is not to be waited for.
    asking = threading.Thread(target=ask, args=(descriptor,), daemon=True)
    asking.start()
    asking.join(_ANSWER_SECONDS)
    return cause and f"Files under {folder} cannot be locked ({cause}), and sky needs that."


def needs_lock_daemon(folder: str) -> bool:
    """Whether the folder is on NFS 3, whose locks are a separate service. Linux calls later versions "nfs4"."""
    with suppress(OSError):
        device = os.stat(folder).st_dev
        if os.major(device) == 0:  # A file system on a disk has that disk's number.
            with open("/proc/self/mountinfo", "rb") as mounts:
                return any(line.split()[2] == b"0:%d" % os.minor(device) and b" - nfs " in line for line in mounts)
    return False
