"""Turns part of a log into lines as a terminal would show them: coloured, and with each progress bar drawn once."""

import math
import re
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct
from rich.ansi import AnsiDecoder
from rich.color import Color
from rich.style import Style

from sky.protocol.wire import BLOCK

MOST_LINES = 500
_USUAL_BYTES = 1 << 16
_FEW_LINES = 100  # If the usual amount has so few short lines, it is mostly progress bars, and more is read.
_REDRAWN_LINES = 12  # A job that moves the cursor up may still change this many of the last lines.
_LINE_BYTES = 1 << 14  # A longer line is shown as several.
_MOVES = re.compile(rb"(\r+\n?|\n|\x1b\[[0-9]{0,3}[AF])")
# These are the escapes that set no colour, and the control characters other than backspace, tab and escape.
_UNSHOWN = re.compile(
    r"\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b\[(?![0-9;]{0,64}m)[0-?]*[ -/]*[@-~]?|\x1b(?!\[)[ -/]*[0-~]?"
    r"|[\x00-\x07\x0b-\x1a\x1c-\x1f\x7f]"
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_COLOURS_AND_LETTERS = re.compile(f"{_COLOURS.pattern}|.", re.DOTALL)
_PLAIN_TEXT_COLOUR = 7
Read = Callable[[int, int], bytes]  # It takes an offset and a limit.


class LogQuery(Struct, frozen=True):
    """The page begins at `start`, or else ends at `end`."""

    stream: str
    start: Annotated[int, Meta(ge=0, le=1 << 60)] | None = None
    end: Annotated[int, Meta(ge=0, le=1 << 60)] = 0


class Span(Struct, omit_defaults=True):
    """A colour is one of the terminal's sixteen by its number, which the page's theme defines, or else "#rrggbb"."""

    text: str
    color: int | str | None = None
    background: int | str | None = None
    styles: tuple[str, ...] = ()


class Line(Struct):
    offset: int
    spans: list[Span]


class LogPage(Struct, kw_only=True):
    start: int
    end: int
    lines: list[Line]
    settled: int  # This many lines are final. The page that begins at `resume` replaces the others.
    resume: int


class _Row(Struct):
    offset: int
    data: bytes = b""


def log_page(read: Read, query: LogQuery) -> LogPage:
    if query.start is not None:
        return render(read(query.start, 4 * _USUAL_BYTES), query.start)
    for size in (_USUAL_BYTES, BLOCK):
        start = max(0, query.end - size)
        data = read(start, query.end - start)
        cut = data.find(b"\n", 0, -1) + 1 if start else 0  # The first line is left out if it may have begun earlier.
        rows, _ = _draw(data[cut:], cut)
        if not start or len(rows) > _FEW_LINES or sum(len(row.data) for row in rows) > _LINE_BYTES:
            break
    first = rows[-MOST_LINES:][0].offset
    return render(data[first:], start + first)


def render(data: bytes, start: int) -> LogPage:
    """Returns a page of the data's first lines."""
    rows, end = _draw(data, start, MOST_LINES)
    # The next page begins a few rows back, so that it sees all of what the job may yet redraw.
    open_rows = [row for row in rows[-_REDRAWN_LINES:] if end - row.offset <= _USUAL_BYTES]
    if open_rows:
        final, resume = rows[: len(rows) - len(open_rows)], open_rows[0].offset
    elif 0 <= (bar := data.rfind(b"\r", -_USUAL_BYTES, -1)) > data.rfind(b"\n"):
        final, resume = rows[:-1], start + bar + 1
    else:
        final, resume = rows, end
    if not rows[-1].data:
        rows.pop()
    decoder = AnsiDecoder()
    lines: list[Line] = []
    settled = 0
    for number, row in enumerate(rows):
        for at in range(0, len(row.data) or 1, _LINE_BYTES):
            lines.append(Line(row.offset + at, _spans(decoder, row.data[at : at + _LINE_BYTES])))
        settled = len(lines) if number < len(final) else settled
    return LogPage(start=start, end=end, lines=lines, settled=settled, resume=resume)


def _draw(data: bytes, offset: int, most_rows: float = math.inf) -> tuple[list[_Row], int]:
    """Plays the data on a screen where new text replaces its whole row. Returns the rows, and where it stopped."""
    rows, cursor = [_Row(offset)], 0
    for number, part in enumerate(_MOVES.split(data)):
        offset += len(part)
        if number % 2 == 0:
            if part and (not rows[cursor].data or _is_visible(part)):
                rows[cursor].data = part
        elif part.endswith(b"\n"):
            cursor += 1
            if cursor == len(rows):
                rows.append(_Row(offset))
                if len(rows) > most_rows:
                    break
        elif not part.endswith(b"\r"):
            cursor = max(0, cursor - int(part[2:-1] or 1))
    return rows, offset


def _is_visible(part: bytes) -> bool:
    return not part.startswith((b"\x1b", b"\b")) or bool(plain_text(part))


def plain_text(data: bytes) -> str:
    return _COLOURS.sub("", _shown(data))


def _shown(data: bytes) -> str:
    text = _UNSHOWN.sub("", data.decode(errors="replace")).rstrip("\b")
    return _without_backspaces(text) if "\b" in text else text


def _without_backspaces(text: str) -> str:
    """Each backspace erases a letter, once other text has followed it. Spinners are drawn that way."""
    kept: list[str] = []
    to_erase, is_followed = 0, False
    for piece in reversed(_COLOURS_AND_LETTERS.findall(text)):
        is_letter = len(piece) == 1
        if piece == "\b":
            to_erase += is_followed
        elif is_letter and to_erase:
            to_erase -= 1
        else:
            kept.append(piece)
            is_followed |= is_letter
    return "".join(reversed(kept))


def _spans(decoder: AnsiDecoder, data: bytes) -> list[Span]:
    shown = _shown(data)
    if "\x1b" not in shown and not decoder.style:
        return [Span(shown)] if shown else []
    text, spans, at = decoder.decode_line(shown), [], 0
    for start, end, style in text.spans:
        assert isinstance(style, Style)
        styles = tuple(name for name in ("bold", "dim", "italic", "underline") if getattr(style, name))
        color, background = _css(style.color), _css(style.bgcolor)
        if style.reverse:
            color, background = background, _PLAIN_TEXT_COLOUR if color is None else color
        spans += [Span(text.plain[at:start]), Span(text.plain[start:end], color, background, styles)]
        at = end
    return [span for span in (*spans, Span(text.plain[at:])) if span.text]


def _css(color: Color | None) -> int | str | None:
    if color is None or color.is_default:
        return None
    return color.number if color.number is not None and color.number < 16 else color.get_truecolor().hex
