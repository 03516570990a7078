"""What a slow step shows on a terminal and in a pipe."""

import io
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sky.cli import progress
from sky.cli.progress import ProgressBars, ProgressLines, merged
from sky.cli.terminal import Terminal
from sky.model.reporter import Meter
from tests.bed import wait_for

MB = 10**6


class Tty(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    return now


def drawn(monkeypatch, meters, columns):
    """Returns the lines that a terminal of this width shows."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen := Tty())
        patch.setenv("COLUMNS", str(columns))
        patch.setenv("TERM", "xterm-256color")
        bars = ProgressBars()
        bars.show(meters)
        shown = screen.getvalue()
        bars.close()
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", shown).splitlines()


def test_a_pipe_gets_a_few_lines_of_an_hours_upload_to_many_hosts(clock, capsys):
    lines, meters = ProgressLines(), [Meter("Sending data to", f"gpu{n}", 3600 * MB) for n in range(5)]
    for _ in range(3600):
        clock[0] += 1
        for meter in meters:
            meter.advance(MB)
        lines.show(meters)
    printed = capsys.readouterr().err.splitlines()
    assert printed[:2] == [
        "Sending data to gpu0, gpu1, gpu2 and 2 more (18.0 GB)...",
        "Sending data to gpu0, gpu1, gpu2 and 2 more (55.0 MB of 18.0 GB)...",
    ]
    assert 10 < len(printed) < 20


def test_a_pipe_gets_nothing_of_a_brief_step_and_one_line_of_a_long_wait(clock, capsys):
    lines = ProgressLines()
    lines.show([Meter("Reading")])
    waiting = Meter("Waiting for", "gpu1")
    for _ in range(1000):
        clock[0] += 1
        lines.show([waiting])
    assert capsys.readouterr().err == "Waiting for gpu1...\n"


@pytest.mark.parametrize("columns", [80, 120])
def test_a_terminal_gets_a_bar_for_each_host(clock, monkeypatch, columns):
    meters = [Meter("Installing Ray on", f"ubuntu@{host}", 200 * MB) for host in ("gpu2", "gpu1")]
    meters[0].advance(50 * MB)
    clock[0] += 10
    first, second = drawn(monkeypatch, meters, columns)
    assert re.search(r"Installing Ray on ubuntu@gpu1 .*━.* 0 B of 200.0 MB", first)
    assert re.search(r"Installing Ray on ubuntu@gpu2 .*━.* 50.0 MB of 200.0 MB, (5.0 MB/s, )?10s", second)
    assert ("5.0 MB/s" in second) == (columns == 120)
    assert max(len(first), len(second)) <= columns


def test_many_hosts_share_one_bar(monkeypatch):
    [line] = drawn(monkeypatch, [Meter("Installing Ray on", f"n{n}", MB) for n in range(10)], 120)
    assert "n0, n1, n2 and 7 more" in line
    assert "of 10.0 MB" in line


def test_a_path_stays_text(monkeypatch):
    [line] = drawn(monkeypatch, [Meter("Sending [bold]a\x1b[2J to", "gpu1")], 80)
    assert r"Sending [bold]a\x1b[2J to gpu1" in line


@given(st.lists(st.tuples(st.sampled_from("ab"), st.none() | st.integers(0, 10**13), st.integers(0, 10**13))))
def test_merging_loses_no_byte_and_invents_no_total(parts):
    meters = [Meter(action, f"host{at}", size) for at, (action, size, _) in enumerate(parts)]
    for meter, (_, _, done) in zip(meters, parts, strict=True):
        meter.advance(done)
    totals = merged(meters)
    assert sum(total.done for total in totals) == sum(done for _, _, done in parts)
    assert {t.action for t in totals if t.size is None} == {action for action, size, _ in parts if size is None}


def test_a_meter_outlives_a_warning(monkeypatch):
    monkeypatch.setattr(sys, "stderr", said := io.StringIO())
    terminal = Terminal()
    with terminal.showing(Meter("Copying data from", "gpu1", 5 * MB)):
        terminal.warn("Careful.")
        wait_for(lambda: "Copying" in said.getvalue(), what="the meter")
    terminal.pause()
    assert said.getvalue() == "Warning: Careful.\nCopying data from gpu1 (5.0 MB)...\n"
