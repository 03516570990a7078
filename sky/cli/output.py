"""Formats values and tables for stdout: a rich table on a terminal, and plain columns in a pipe.

Rich is imported only where it draws, because it takes longer to load than most commands take to run.
"""

import os
import sys
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.table import Table
    from rich.text import Text

STATUS_COLOURS = {
    **dict.fromkeys(["UP", "SUCCEEDED", "ok"], "green"),
    **dict.fromkeys(["RUNNING", "SETTING_UP"], "cyan"),
    **dict.fromkeys(["INIT", "PENDING", "STOPPED", "CANCELLED", "warning"], "yellow"),
    **dict.fromkeys(["FAILED", "FAILED_SETUP", "TIMED_OUT", "UNKNOWN", "error"], "red"),
}
_WRAPPING_COLUMNS = {"COMMAND", "REASON", "DETAIL", "RESOURCES", "GPUS", "HOLDER", "HOLDS", "WAITING"}
_LEAST_WRAP = 10  # Text that is wrapped to fewer columns than these cannot be read.
_PIPE_WIDTH = 80


class Lines(tuple[str, ...]):
    """A cell of several lines, which are never wrapped. Only a terminal's table may have one."""


def output_width() -> int:
    """Returns $COLUMNS, or else the terminal's width, or else a fixed width for a pipe."""
    if (given := os.environ.get("COLUMNS", "")).isdecimal() and int(given):
        return int(given)
    return (sys.stdout.isatty() and os.get_terminal_size(sys.stdout.fileno()).columns) or _PIPE_WIDTH


def is_rich(stream: object) -> bool:
    """Whether the stream is a terminal that can show colours and move its cursor."""
    return bool(getattr(stream, "isatty", bool)()) and os.environ.get("TERM") != "dumb"


def printable(text: str) -> str:
    """Escapes text from users and hosts, so that it cannot move the cursor or break the output's encoding."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3].rstrip()}..."


def duration(seconds: float) -> str:
    seconds = max(0, round(seconds))
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if seconds >= size:
            return f"{seconds // size}{unit} {seconds % size // part_size}{part}"
    return f"{seconds}s"


def dollars(amount: float | None) -> str:
    if amount is None:
        return "unknown"
    return f"{amount:.3f}" if 0 < amount < 1 else f"{amount:.2f}"


def as_cells(rows: Sequence[Sequence[object]]) -> list[list[str]]:
    return [list(map(_cell, row)) for row in rows]


def _cell(value: object) -> str:
    if isinstance(value, Lines):
        return "\n".join(map(_cell, value))
    return "-" if value is None else printable(str(value).replace("\n", " "))


def cell_width(value: object) -> int:
    return max(map(len, _cell(value).split("\n")))


def write_table(columns: Sequence[str], rows: Sequence[Sequence[object]], title: str | None = None) -> None:
    """Commands call `terminal.print_table` instead, which first stops the spinner."""
    cells = as_cells(rows)
    widths = [max(map(cell_width, column)) for column in zip(columns, *rows, strict=True)]
    if not is_rich(sys.stdout):
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in [columns, *cells]]
        click.echo("\n".join([title, *lines] if title is not None else lines))
        return
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    if title is not None:
        console.print(title, style="bold")
    has_lines = {name for row in rows for name, value in zip(columns, row, strict=True) if isinstance(value, Lines)}
    wrapping = _WRAPPING_COLUMNS - has_lines
    narrowest = [
        min(width, _LEAST_WRAP) if name in wrapping else width for name, width in zip(columns, widths, strict=True)
    ]
    fits = sum(2 + width for width in narrowest) - 2 <= console.width
    console.print(rich_table(columns, cells, wrapping) if fits else _stacked_table(columns, cells))


def rich_table(
    columns: Sequence[str], cells: Sequence[Sequence[str]], wrapping: Set[str] = _WRAPPING_COLUMNS
) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(column, no_wrap=column not in wrapping, overflow="fold")
    for row in cells:
        table.add_row(*map(_styled_cell, columns, row))
    return table


def _stacked_table(columns: Sequence[str], cells: Sequence[Sequence[str]]) -> "Table":
    """Shows each row as a block of lines, for a terminal that is too narrow for the columns."""
    from rich.table import Table

    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for row in cells:
        for name, cell in zip(columns, row, strict=True):
            grid.add_row(_styled_cell("", name), _styled_cell(name, cell))
        grid.add_row()
    return grid


def _styled_cell(column: str, text: str) -> "Text":
    from rich.text import Text

    return Text(text, STATUS_COLOURS.get(text, "") if column == "STATUS" else "")
