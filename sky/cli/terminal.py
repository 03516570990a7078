"""What a command shows its user. Results go to stdout, and messages and progress go to stderr.

A thread shows the progress. It waits a moment first, so a quick command shows none, and loads nothing to draw it.
"""

import gc
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
from msgspec import json

from sky.cli.output import is_rich, printable, write_table
from sky.model.cluster import Offer
from sky.model.reporter import Meter, Reporter

if TYPE_CHECKING:
    from sky.cli.progress import ProgressBars, ProgressLines

_FIRST_DELAY = 0.3
_REDRAW_SECONDS = 0.1


class Terminal(Reporter):
    def __init__(self) -> None:
        self.assume_yes = False
        self._lock = threading.RLock()
        self._step: Meter | None = None
        self._meters: list[Meter] = []
        self._painter: threading.Thread | None = None  # A thread ends once it is no longer this one.
        self._display: ProgressBars | ProgressLines | None = None
        self._warnings: set[str] = set()

    def step(self, text: str) -> None:
        with self._lock:
            if self._step is None or text != self._step.title:
                self._step = Meter(text)
            self._start_painting()

    def progress(self, text: str) -> None:
        with self._lock:
            if self._step:
                self._step.detail = text

    @contextmanager
    def showing(self, meter: Meter) -> Iterator[Meter]:
        with self._lock:
            self._step = None
            self._meters.append(meter)
            self._start_painting()
        try:
            yield meter
        finally:
            with self._lock:
                self._meters.remove(meter)

    def note(self, text: str) -> None:
        self._print_message(text)

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._print_message(text, "Warning: ", "yellow")

    def error(self, text: str) -> None:
        self._print_message(text, "Error: ", "red")

    def choices(self, offers: Sequence[Offer]) -> None:
        from sky.cli.plans import print_choices  # It loads the planner, which most commands do not need.

        self.pause()
        print_choices(offers, to_stderr=True)

    def print_table(self, columns: Sequence[str], rows: Sequence[Sequence[object]], title: str | None = None) -> None:
        self.pause()
        write_table(columns, rows, title)

    def print_json(self, value: object) -> None:
        self.pause()
        sys.stdout.buffer.write(json.format(json.encode(value)) + b"\n")

    def confirm(self, question: str, *, default: bool = True) -> bool:
        """`default` is what Enter alone answers. It should be False if a yes deletes the user's files."""
        if self.assume_yes:
            return True
        self.pause()
        if not (sys.stdin and sys.stdin.isatty()):
            self._print_message(f"{question} No: there is no terminal to ask. Pass -y to say yes.")
            return False
        with self._lock:  # Threads that work on different clusters must ask one at a time.
            return click.confirm(printable(question), default=default, err=True)

    def pause(self) -> None:
        with self._lock:
            if self._display:
                self._display.close()
            self._step = self._painter = self._display = None
            if self._meters:  # Their work goes on, so they return below whatever is printed now.
                self._start_painting()

    def _start_painting(self) -> None:
        if self._painter is None:
            self._painter = threading.Thread(target=self._paint, daemon=True)
            self._painter.start()

    def _paint(self) -> None:
        time.sleep(_FIRST_DELAY)
        gc.enable()  # The command is turning out to be a long one.
        while True:
            with self._lock:
                if threading.current_thread() is not self._painter:
                    return
                if not (meters := [*filter(None, [self._step]), *self._meters]):
                    self.pause()
                    return
                if self._display is None:
                    from sky.cli.progress import ProgressBars, ProgressLines

                    self._display = ProgressBars() if is_rich(sys.stderr) else ProgressLines()
                self._display.show(meters)
            time.sleep(_REDRAW_SECONDS)

    def _print_message(self, text: str, label: str = "", colour: str | None = None) -> None:
        with self._lock:
            self.pause()
            if colour and not os.environ.get("NO_COLOR"):
                label = click.style(label, fg=colour, bold=True)
            click.echo(label + printable(text), err=True)


terminal = Terminal()
