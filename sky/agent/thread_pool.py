"""Threads that are kept for a moment after their work, since starting one is a large part of a short job's cost."""

import threading
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue

_IDLE_SECONDS = 1.0


class ThreadPool:
    """Unlike ThreadPoolExecutor's, its threads have no limit, end when they are idle, and never delay an exit."""

    def __init__(self) -> None:
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0  # This counts the waiting threads, less the work that is queued for them.

    def start(self, target: Callable[..., object], *arguments: object) -> None:
        if not self._take_idle_thread():
            threading.Thread(target=self._serve, daemon=True).start()
        self._work.put(partial(target, *arguments))

    def _take_idle_thread(self) -> bool:
        with self._lock:
            if not self._idle:
                return False
            self._idle -= 1
            return True

    def _serve(self) -> None:
        while True:
            try:
                work = self._work.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._take_idle_thread():
                    return
                continue  # Work is on its way to this thread.
            work()
            del work  # An idle thread must not keep a finished job in memory.
            with self._lock:
                self._idle += 1
