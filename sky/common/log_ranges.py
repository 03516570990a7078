"""Reads and searches parts of a job's logs, on the head or in the client's copy. No call reads a large log whole."""

import os
import time
from contextlib import suppress

from sky.model.errors import InvalidInputError
from sky.model.jobs import streams_in_order
from sky.protocol.messages import Chunk, LogMatch, LogMatches, LogSizes, ReadLog, SearchLog
from sky.protocol.wire import BLOCK

_SEARCH_SECONDS = 0.5
_LINE_LIMIT = 1 << 16  # A search takes a longer line in pieces.
_BEFORE_MATCH, _FROM_MATCH = 200, 4000  # A match comes with at most this many bytes of its line.


def log_sizes(folder: str) -> LogSizes:
    with suppress(FileNotFoundError):
        return LogSizes({name: os.path.getsize(f"{folder}/{name}") for name in streams_in_order(os.listdir(folder))})
    return LogSizes({})


def read_log(folder: str, request: ReadLog) -> Chunk:
    with open(_path(folder, request.stream), "rb", buffering=0) as file:
        return Chunk(os.pread(file.fileno(), min(request.limit, BLOCK), request.offset), last=True)


def search_log(folder: str, request: SearchLog) -> LogMatches:
    """Searches until the log ends, there are enough matches, or half a second has passed."""
    wanted = request.text.lower() if request.ignores_case else request.text
    offset, deadline = request.offset, time.monotonic() + _SEARCH_SECONDS
    matches: list[LogMatch] = []
    with open(_path(folder, request.stream), "rb", buffering=0) as file:
        while True:
            block = os.pread(file.fileno(), BLOCK, offset)
            is_last = len(block) < BLOCK
            lines_end = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
            if is_last:
                end = lines_end if request.skips_unended_line else len(block)
            else:
                end = lines_end if len(block) - lines_end < _LINE_LIMIT else len(block) - len(wanted)
            searched = block.lower() if request.ignores_case else block
            position = 0
            while 0 <= (found := searched.find(wanted, position)) < end:
                start, position = _line_around(block, found)
                matches.append(LogMatch(offset + start, block[start:position]))
                position = max(position, found + 1)
                if len(matches) >= request.limit:
                    return LogMatches(matches, offset + position)
            offset += max(end, position)
            if is_last or time.monotonic() > deadline:
                return LogMatches(matches, offset, is_complete=is_last)


def _line_around(block: bytes, position: int) -> tuple[int, int]:
    """Returns where the line begins and ends. A carriage return ends one too, as a progress bar has no other break."""
    start, end = max(0, position - _BEFORE_MATCH), min(len(block), position + _FROM_MATCH)
    for mark in (b"\n", b"\r"):
        start = max(start, block.rfind(mark, start, position) + 1)
        if (found := block.find(mark, position, end)) >= 0:
            end = found
    return start, end


def _path(folder: str, stream: str) -> str:
    if stream not in log_sizes(folder).sizes:
        raise InvalidInputError(f"The job has no log named {stream!r}.")
    return f"{folder}/{stream}"
