"""Reads a job's folder of logs, on the head or in the client's saved history."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial

from sky.common.job_notes import NotePlace, read_places
from sky.model.jobs import NOTES, parse_stream, streams_in_order, tail_offset
from sky.protocol.messages import LogChunk
from sky.protocol.wire import BLOCK

_LONGEST_LINE = 1 << 16


class LogReader:
    """Remembers how far it has read each stream. It starts from `offsets`, or else from the last `tail` lines."""

    def __init__(self, folder: str, offsets: dict[str, int], tail: int | None = None) -> None:
        self._folder = folder
        self._offsets = ({stream: self._tail(stream, tail) for stream in self._streams()} if tail else {}) | offsets

    def read_new(self, limit: int | None = None) -> Iterator[LogChunk]:
        """Yields at most `limit` bytes of each log, and no later attempt while an earlier one has more.

        Each note comes after the output that was there when it was written.
        """
        places = self._places_of_new_notes()
        attempts = {stream: parse_stream(stream)[0] for stream in self._streams() if stream != NOTES}
        ranks = Counter(attempts.values())
        unfinished_attempt = None
        for place in places:
            if place.stream is None:
                yield from self._read(NOTES, place.notes_end)
        for stream, attempt in attempts.items():
            if unfinished_attempt is not None and attempt > unfinished_attempt:
                return
            size = os.stat(f"{self._folder}/{stream}").st_size
            end = size if limit is None else min(size, self._offsets.get(stream, 0) + limit)
            for place in (place for place in places if place.stream == stream):
                if (cut := min(self._end_of_line(stream, place.size), size)) <= end:
                    yield from self._read(stream, cut, ranks[attempt])
                    yield from self._read(NOTES, place.notes_end)
            yield from self._read(stream, end, ranks[attempt])
            if end < size:
                unfinished_attempt = attempt
        if places and unfinished_attempt is None:  # The log that a note follows may be gone.
            yield from self._read(NOTES, places[-1].notes_end)

    def _read(self, stream: str, end: int, ranks: int = 1) -> Iterator[LogChunk]:
        if (offset := self._offsets.get(stream, 0)) < end:
            with open(f"{self._folder}/{stream}", "rb", buffering=0) as file:
                while data := os.pread(file.fileno(), min(BLOCK, end - offset), offset):
                    yield LogChunk(stream, offset, data, ranks)
                    offset = self._offsets[stream] = offset + len(data)

    def _places_of_new_notes(self) -> list[NotePlace]:
        try:
            size, offset = os.stat(f"{self._folder}/{NOTES}").st_size, self._offsets.get(NOTES, 0)
        except FileNotFoundError:
            return []
        return [one for one in read_places(self._folder, size) if one.notes_end > offset] if size > offset else []

    def _end_of_line(self, stream: str, offset: int) -> int:
        """Returns the first offset from this one on where a line begins, or this one if none is near."""
        if not offset:
            return 0
        with open(f"{self._folder}/{stream}", "rb", buffering=0) as file:
            return offset + max(0, os.pread(file.fileno(), _LONGEST_LINE, offset - 1).find(b"\n"))

    def _streams(self) -> list[str]:
        try:
            return streams_in_order(os.listdir(self._folder))
        except FileNotFoundError:
            return []

    def _tail(self, stream: str, lines: int) -> int:
        with open(f"{self._folder}/{stream}", "rb") as file:
            return tail_offset(partial(os.pread, file.fileno()), file.seek(0, os.SEEK_END), lines)
