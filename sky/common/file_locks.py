"""Takes file locks without waiting, and finds out whether a file system has the locks that SQLite and sky need."""

import errno
import fcntl
import os
from typing import IO, Any

# NFS gives the first without its lock daemon, and Lustre the second unless it is mounted with `flock`.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def try_lock(file: int | IO[Any], *, shared: bool = False) -> bool:
    """Locks an open file until it is closed. Returns False at once if another holder is in the way."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def why_no_locks(folder: str) -> str | None:
    """Returns a sentence that names the folder, or None if locks work there or if that cannot be tried."""
    try:
        with open(os.open(f"{folder}/.lock-test", os.O_RDONLY | os.O_CREAT, 0o600)) as file:
            try_lock(file, shared=True)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return f"Files under {folder} cannot be locked ({error.strerror}), and sky needs that."
    return None
