"""Shows what a slow command is doing: as bars on a terminal, and as a few lines anywhere else."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from sky.cli.output import duration, printable
from sky.model.reporter import Meter
from sky.model.snapshot import list_first
from sky.model.units import size_in_words

if TYPE_CHECKING:
    from rich.table import Table

_HOSTS_NAMED = 3
_MOST_BARS = 8
_NARROWEST_BAR, _WIDEST_BAR = 8, 24
_NUMBERS_WIDTH = len("999.9 MB of 999.9 MB, 59m 59s") + 5  # The spinner and the gaps take the rest.
_SPEED_WIDTH = len("999.9 MB/s, ")
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 300
_BRIEF_SECONDS = 0.25
_TIMED_AFTER_SECONDS = 3
_SMALL = 10**6  # Fewer bytes than these arrive too soon for their number to matter.


def merged(meters: Sequence[Meter]) -> list[Meter]:
    """Returns one meter for each action, which adds up the meters of all its hosts."""
    totals = []
    for action in dict.fromkeys(meter.action for meter in meters):
        parts = [meter for meter in meters if meter.action == action]
        sizes = [part.size for part in parts if part.size is not None]
        hosts = list_first(sorted({part.host for part in parts}), _HOSTS_NAMED)
        total = Meter(action, hosts, sum(sizes) if len(sizes) == len(parts) else None)
        total.done, total.detail = sum(part.done for part in parts), parts[0].detail
        total.began_at = min(part.began_at for part in parts)
        totals.append(total)
    return totals


def _amount(meter: Meter) -> str:
    if max(meter.size or 0, meter.done) < _SMALL:
        return ""
    if meter.size is None:
        return size_in_words(meter.done)
    return f"{size_in_words(min(meter.done, meter.size))} of {size_in_words(meter.size)}"


class ProgressLines:
    """Prints a line when an action begins. Later lines say how far it has come, after ever longer pauses."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}  # Each action that is under way maps to its latest line.
        self._due_at: dict[str, float] = {}

    def show(self, meters: Sequence[Meter]) -> None:
        now, actions = time.monotonic(), merged(meters)
        self._lines = {meter.action: self._lines[meter.action] for meter in actions if meter.action in self._lines}
        for meter in actions:
            is_new, age = meter.action not in self._lines, now - meter.began_at
            if age < _BRIEF_SECONDS or not (is_new or now >= self._due_at[meter.action]):
                continue
            size = size_in_words(meter.size) if meter.size and meter.size >= _SMALL else ""
            details = ", ".join(filter(None, [size if is_new else _amount(meter), meter.detail]))
            line = f"{meter.title} ({details})" if details else meter.title
            if line != self._lines.get(meter.action):
                self._lines[meter.action] = line
                self._due_at[meter.action] = now + min(max(age, _FIRST_PAUSE), _LONGEST_PAUSE)
                click.echo(f"{printable(line)}...", err=True)

    def close(self) -> None:
        """Lines that were printed stay."""


class ProgressBars:
    """Draws a row for each meter, and erases them all when it is closed."""

    def __init__(self) -> None:
        from rich.console import Console  # A pipe needs none of rich, which is slow to load.
        from rich.live import Live
        from rich.spinner import Spinner

        self._console = Console(stderr=True)
        self._spinner = Spinner("dots" if self._console.encoding == "utf-8" else "line", style="green")
        self._live = Live("", console=self._console, auto_refresh=False, transient=True)
        self._live.start()

    def show(self, meters: Sequence[Meter]) -> None:
        from rich.console import Group

        shown = sorted(meters, key=lambda meter: meter.title) if len(meters) <= _MOST_BARS else merged(meters)
        widest = max((len(meter.title) for meter in shown if _amount(meter)), default=0)
        self._live.update(Group(*(self._row(meter, widest) for meter in shown)), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _row(self, meter: Meter, title_width: int) -> "Table":
        """A narrow terminal loses the speed, and then the bar. Nothing moves sideways as the numbers grow."""
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        amount, seconds = _amount(meter), time.monotonic() - meter.began_at
        title = printable(f"{meter.title} ({meter.detail})" if meter.detail else meter.title)
        spare = self._console.width - title_width - _NUMBERS_WIDTH
        has_speed = bool(amount) and spare >= _WIDEST_BAR + _SPEED_WIDTH
        numbers = [amount] if amount else []
        if seconds >= _TIMED_AFTER_SECONDS:
            numbers += [f"{size_in_words(round(meter.done / seconds))}/s"] * has_speed + [duration(seconds)]
        has_bar = amount and meter.size and spare >= _NARROWEST_BAR
        bars = [ProgressBar(meter.size, meter.done, min(spare, _WIDEST_BAR))] if has_bar else []
        row = Table.grid(padding=(0, 1))
        row.add_column(no_wrap=True)
        row.add_column(overflow="fold")
        for _ in range(len(bars) + 1):
            row.add_column(no_wrap=True)
        row.add_row(
            self._spinner, Text(title.ljust(title_width * bool(bars))), *bars, Text(" " + ", ".join(numbers), "dim")
        )
        return row
