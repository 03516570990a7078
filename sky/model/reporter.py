"""The interface through which a long operation reports its progress and asks for confirmation."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sky.model.cluster import Offer


class Meter:
    """How far an action has come on one host. The code that acts writes to it, and a display reads it."""

    def __init__(self, action: str, host: str = "", size: int | None = None) -> None:
        self.action = action  # The host's name completes it, as in "Installing Ray on".
        self.host = host
        self.size = size  # This is the number of bytes to move, or None if it is unknown.
        self.done = 0
        self.detail = ""
        self.began_at = time.monotonic()

    @property
    def title(self) -> str:
        return f"{self.action} {self.host}".rstrip()

    def advance(self, size: int) -> None:
        self.done += size


class Reporter:
    """This base class shows nothing and confirms nothing. The command line overrides it."""

    def step(self, text: str) -> None:
        """Shows what is being done now, in place of the previous step."""

    def progress(self, text: str) -> None:
        """Adds how far the step has come, such as "2 of 4 ready". A pipe is shown few of these."""

    @contextmanager
    def showing(self, meter: Meter) -> Iterator[Meter]:
        """Shows the meter while the block runs, in place of the previous step and beside any other meters."""
        self.step(meter.title)
        yield meter

    def note(self, text: str) -> None:
        """Shows a line that stays on the screen."""

    def warn(self, text: str) -> None:
        """Shows a problem that the user may want to fix."""

    def choices(self, offers: Sequence[Offer]) -> None:
        """Shows the offers for a cluster, before the user is asked to pay for the first."""

    def confirm(self, question: str) -> bool:
        return False

    def pause(self) -> None:
        """Stops drawing the current step, because other output follows."""
