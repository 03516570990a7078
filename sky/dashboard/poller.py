"""Repeats a slow question in the background while the page wants its answer, so that no request waits for a host."""

import logging
import threading
import time
from collections.abc import Callable

from sky.model.errors import SkyError
from sky.transport.base import PromptNeededError, may_prompt

_UNWANTED_SECONDS = 15  # Polling stops this long after the last request, so a closed page costs the hosts nothing.
_SLOW_SECONDS = 8  # A poll that has taken this long counts as a host that does not answer.
_SHORTEST_RETRY, _LONGEST_RETRY = 2, 10
NEEDS_LOGIN = "The host wants a password or a code. Run `sky status -r` in a terminal to log in."
log = logging.getLogger(__name__)


class Poller:
    """`poll` returns the seconds until its next call. `rest` is called whenever polling stops or fails."""

    def __init__(self, poll: Callable[[], float], rest: Callable[[], None] = lambda: None) -> None:
        self._poll, self._rest = poll, rest
        self._changed = threading.Condition()
        self._is_running = self._is_due = False
        self._wanted_at = self._due_at = 0.0
        self._began_at: float | None = None  # The poll that is under way began at this time.
        self._error: str | None = None
        self._polls_begun = self._polls_finished = 0
        self._polls_before_waking = 0  # What those polls found may be very old.
        self._woken_at = 0.0
        self.heard_at: float | None = None  # The last poll that succeeded ended at this epoch time.

    @property
    def problem(self) -> str | None:
        began_at = self._began_at
        is_slow = began_at is not None and time.monotonic() - began_at > _SLOW_SECONDS
        return self._error or ("It does not answer. The dashboard keeps trying." if is_slow else None)

    def want(self) -> None:
        with self._changed:
            self._wanted_at = time.monotonic()
            if not self._is_running and (self._is_due or self._wanted_at >= self._due_at):
                self._is_running, self._woken_at, self._polls_before_waking = True, self._wanted_at, self._polls_begun
                threading.Thread(target=self._run, daemon=True).start()

    def hurry(self, wait_seconds: float = 0) -> None:
        """Has the next poll come at once, because something is known to have changed, and waits this long for it."""
        with self._changed:
            self._is_due, begun = True, self._polls_begun
            self._changed.notify_all()
            if wait_seconds:
                self.want()
                self._changed.wait_for(lambda: self._polls_finished > begun, wait_seconds)

    def await_first(self, seconds: float) -> None:
        """Waits for the first poll since polling began or resumed, but only until this long after that."""
        with self._changed:
            left = self._woken_at + seconds - time.monotonic()
            self._changed.wait_for(lambda: self._polls_finished > self._polls_before_waking, left)

    def _run(self) -> None:
        may_prompt.set(False)
        retry = _SHORTEST_RETRY
        while True:
            with self._changed:
                self._is_due, self._began_at = False, time.monotonic()
                self._polls_begun += 1
            if (pause := self._poll_once()) is None:
                self._rest()
                pause, retry = retry, min(2 * retry, _LONGEST_RETRY)
            else:
                retry = _SHORTEST_RETRY
            with self._changed:
                self._began_at, self._due_at = None, time.monotonic() + pause
                self._polls_finished += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._is_due, min(pause, _UNWANTED_SECONDS))
                is_early = not self._is_due and pause > _UNWANTED_SECONDS
                if is_early or time.monotonic() - self._wanted_at > _UNWANTED_SECONDS:
                    self._rest()
                    self._is_running = False
                    return

    def _poll_once(self) -> float | None:
        try:
            pause = self._poll()
        except PromptNeededError:
            self._error = NEEDS_LOGIN
        except (SkyError, OSError) as error:
            self._error = str(error)
        except Exception as error:
            log.exception("The dashboard could not read a cluster.")
            self._error = f"sky failed to read it ({error!r}). The terminal has the details."
        else:
            self._error, self.heard_at = None, time.time()
            return pause
        return None
