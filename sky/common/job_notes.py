"""Records where in a job's output each of sky's notes belongs, so that a replay can show it there.

The notes are one stream of the job. A file beside it has a line for each batch of them: "OFFSET STREAM SIZE" says
that the notes from that offset on were written when the job's last log was that stream, and had that size.
"""

import os
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from sky.model.jobs import NOTES, streams_in_order

_PLACES = "note-places"


class NotePlace(NamedTuple):
    stream: str | None  # None means before all output.
    size: int  # The notes follow this many bytes of that stream.
    notes_end: int  # They end at this offset of the notes' own stream.


def append_notes(folder: str, file: BinaryIO, data: bytes) -> None:
    """Appends to the job's open file of notes. The place is written first, so that no reader finds a note without."""
    logs = [name for name in streams_in_order(os.listdir(folder)) if name != NOTES]
    if data and logs:
        with open(f"{folder}/{_PLACES}", "a") as places:
            print(file.seek(0, os.SEEK_END), logs[-1], os.path.getsize(f"{folder}/{logs[-1]}"), file=places)
    file.write(data)


def read_places(folder: str, notes_size: int) -> list[NotePlace]:
    """Returns the places of the first `notes_size` bytes of notes, in order. Release 1 recorded none."""
    places, stream, size = [], None, 0
    # A full disk may have cut a line short. The later notes then share the last place that is whole.
    with suppress(FileNotFoundError, ValueError), open(f"{folder}/{_PLACES}") as file:
        for offset, next_stream, next_size in map(str.split, file):
            if int(offset) < notes_size:
                places.append(NotePlace(stream, size, int(offset)))
                stream, size = next_stream, int(next_size)
    return [*places, NotePlace(stream, size, notes_size)]
