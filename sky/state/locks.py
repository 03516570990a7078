"""One command at a time may create, stop or end a cluster of a given name."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.state import home

_WAIT_SECONDS = 30 * 60


@contextmanager
def cluster_lock(name: str, reporter: Reporter, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether this process got the lock. With `wait`, it always does, or else raises."""
    lock = FileLock(f"{home.folder('locks')}/{name}.lock")
    try:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            if wait:
                reporter.step(f"Waiting for another command that is changing {name}")
                lock.acquire(timeout=_WAIT_SECONDS)
    except Timeout:
        raise SkyError(f"Another command has been changing {name} for 30 minutes. End it, and try again.") from None
    except OSError:
        if error := home.lock_error():
            raise error from None
        raise
    try:
        yield lock.is_locked
    finally:
        lock.release()
