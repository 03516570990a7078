"""A replayed log shows each of sky's notes where it was written."""

import os
import tempfile

from hypothesis import given
from hypothesis import strategies as st

from sky.agent.layout import NodeFolder
from sky.agent.rank_files import add_notes
from sky.common.log_reader import LogReader
from sky.model.jobs import NOTES, stream_name
from sky.model.task import Task
from sky.operations.managed.journal import Journal, Order


def write(folder, stream, text):
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{stream}", "a") as file:
        file.write(text)


def replay(folder, **settings):
    return b"".join(chunk.data for chunk in LogReader(str(folder), {}, **settings).read_new()).decode()


def test_a_preemption_is_noted_between_the_attempts(tmp_path):
    node = NodeFolder(str(tmp_path / "node-0"))
    folder = node.job(1)
    add_notes(node, 1, ("Before.",))
    for rank in (0, 1):
        write(folder, stream_name(1, rank), f"first, rank {rank}\n")
    add_notes(node, 1, ("Preempted.",))
    write(folder, stream_name(2, 0), "second\n")
    assert replay(folder) == "Before.\nfirst, rank 0\nfirst, rank 1\nPreempted.\nsecond\n"
    assert replay(folder, tail=1) == "first, rank 0\nfirst, rank 1\nPreempted.\nsecond\n"


def test_a_managed_jobs_recovery_is_noted_within_its_one_log(tmp_path):
    order = Order(
        token="t", tasks=(Task(),), folder=str(tmp_path), may_pay=False, max_cost=None, environment={}, config=""
    )
    journal = Journal(order, 1, folder := str(tmp_path / "job"))
    journal.note("Began.")
    write(folder, stream_name(1, 0), "first\n")
    journal.note("Preempted.")
    write(folder, stream_name(1, 0), "second\n")
    assert [line.split()[-1] for line in replay(folder).splitlines()] == ["Began.", "first", "Preempted.", "second"]


def test_a_note_waits_for_the_end_of_a_line(tmp_path):
    node = NodeFolder(str(tmp_path / "node-0"))
    write(node.job(1), stream_name(1, 0), "half a ")
    add_notes(node, 1, ("Noted.",))
    write(node.job(1), stream_name(1, 0), "line\nmore\n")
    assert replay(node.job(1)) == "half a line\nNoted.\nmore\n"


def test_the_notes_of_an_earlier_release_come_first(tmp_path):
    write(tmp_path, stream_name(1, 0), "output\n")
    write(tmp_path, NOTES, "Noted.\n")
    assert replay(tmp_path) == "Noted.\noutput\n"


@given(st.lists(st.sampled_from(["output", "note", "attempt", "read"]), max_size=25), st.none() | st.integers(1, 30))
def test_a_follower_sees_everything_once_and_in_the_order_of_writing(events, limit):
    with tempfile.TemporaryDirectory() as top:
        node, attempt, written, seen = NodeFolder(f"{top}/node-0"), 1, "", b""
        reader = LogReader(node.job(1), {})
        for number, event in enumerate(events):
            attempt += event == "attempt"
            if event == "output":
                write(node.job(1), stream_name(attempt, 0), f"<output {number}>\n")
            elif event == "note":
                add_notes(node, 1, (f"<note {number}>",))
            elif event == "read":
                seen += b"".join(chunk.data for chunk in reader.read_new(limit))
            written += f"<{event} {number}>\n" * (event in ("output", "note"))
        seen += b"".join(chunk.data for chunk in reader.read_new())
        assert seen.decode() == written
