"""Keeps the dispatcher small and quick under very large sweeps."""

import ctypes
import gc

LARGE_SWEEP = 5000  # Fewer jobs than this leave too little memory behind to be worth a full collection.
_OBJECTS_PER_COLLECTION = 50_000
_LARGEST_KEPT_BLOCK = 2 << 20  # The blocks of a log are smaller, so they are not mapped anew each time.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_libc = ctypes.CDLL(None)


def collect_garbage_less_often() -> None:
    """A pass makes objects for every GPU, and by default that sets off collections which read every waiting job."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


def limit_free_memory() -> None:
    """After one large block, glibc would let each thread keep up to 64 MiB that it no longer uses."""
    _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
    _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BLOCK)


def release_free_memory() -> None:
    """Returns what has been freed to the system, which glibc does not do by itself."""
    gc.collect()
    _libc.malloc_trim(0)
