"""How a log is read in pages, drawn, searched, and turned into the history of its metrics."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sky.common import log_ranges
from sky.dashboard.log_pages import MOST_LINES, LogQuery, Span, log_page, render
from sky.dashboard.metric_history import MOST_VALUES, MetricHistory
from sky.model.errors import InvalidInputError
from sky.protocol.messages import ReadLog, SearchLog
from sky.protocol.wire import BLOCK

PIECES = [b"a", b"bc", b"\n", b"\r", b"\r\n", "é".encode(), b"\x1b[K", b"\xff", b"\t", b"\b"]


def texts(lines):
    return ["".join(span.text for span in line.spans) for line in lines]


def page_of(data, **query):
    return log_page(lambda offset, limit: data[offset : offset + min(limit, BLOCK)], LogQuery("1.0.log", **query))


def follow(data, sizes):
    """Does what the page does while a log grows through these sizes, and returns its lines."""
    lines, settled, resume = [], 0, 0
    for size in (*sizes, len(data)):
        end = -1
        while end < size:
            page = page_of(data[:size], start=resume)
            assert page.end > end
            lines, settled, resume, end = lines[:settled] + page.lines, settled + page.settled, page.resume, page.end
    return texts(lines)


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"one\r\ntwo\r\r\n\nthree", ["one", "two", "", "three"]),
        (b"\r 10%|#  |\r 50%|## |\r100%|###|\ndone\n", ["100%|###|", "done"]),
        (b"50%\r", ["50%"]),
        (b"Solving: - \b\b| \b\b/ \b\bdone\n", ["Solving: done"]),
        (b"\b\ba\x1b[1mb\x1b[0m\b\bc", ["c"]),
        (b"1/9\b\b\b\r2/9\b\b\b\x1b[0m\r\b", ["2/9"]),
        (b"\r\x1b[2Kfirst\r\x1b[2Ksecond\x1b[?25h\n", ["second"]),
        (b"\router 0\n\rinner 1\x1b[A\n\rinner 2\x1b[A\router 1\n\rinner 3\x1b[A", ["outer 1", "inner 3"]),
        (b"a 1\nb 1\r\x1b[2K\x1b[1A\x1b[2Ka 2\nb 2\n", ["a 2", "b 2"]),
        (b"\x1b]8;;javascript:x\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07end\x07\x00", ["link end"]),
        (b"<b>&amp; [bold]x[/bold] \xff", ["<b>&amp; [bold]x[/bold] \ufffd"]),
    ],
)
def test_lines_read_as_on_a_terminal(data, shown):
    assert texts(render(data, 0).lines) == shown


def test_colours_become_spans_and_carry_over_lines():
    first, second = render(b"a\x1b[1;31mb\nc\x1b[0m\x1b[38;2;1;2;3;48;5;231md\x1b[me", 0).lines
    assert first.spans == [Span("a"), Span("b", 1, None, ("bold",))]
    assert second.spans == [Span("c", 1, None, ("bold",)), Span("d", "#010203", "#ffffff"), Span("e")]


def test_reverse_video_swaps_the_colours():
    [line] = render(b"\x1b[7ma\x1b[31;44mb\x1b[27mc", 0).lines
    assert line.spans == [Span("a", None, 7), Span("b", 4, 1), Span("c", 1, 4)]


@given(st.lists(st.sampled_from([*PIECES, b"\x1b", b"[", b"]", b"38;5;", b"38;2;", b"999", b";", b"m", b"A"])))
def test_no_control_character_reaches_the_page(pieces):
    shown = "".join(texts(render(b"".join(pieces), 0).lines))
    assert all(letter >= " " or letter == "\t" for letter in shown)


@given(st.lists(st.sampled_from(PIECES), max_size=120), st.data())
def test_following_a_growing_log_gives_what_reading_it_whole_does(pieces, data):
    log = b"".join(pieces)
    sizes = sorted(data.draw(st.lists(st.integers(0, len(log)), max_size=6)))
    assert follow(log, sizes) == texts(render(log, 0).lines)


def test_a_progress_bar_of_many_pages_stays_one_line():
    log = b"start\n" + b"".join(b"\r%d of many" % number for number in range(100_000))
    assert follow(log, range(0, len(log), 50_001)) == ["start", "99999 of many"]
    assert texts(page_of(log, end=len(log)).lines) == ["99999 of many"]


def test_nested_progress_bars_neither_stall_a_reader_nor_hide_earlier_lines():
    log = b"start\nouter" + b"".join(b"\n\rinner %d\x1b[A" % number for number in range(2000))
    assert follow(log, [10_000]) == texts(page_of(log, end=len(log)).lines) == ["start", "outer", "inner 1999"]


@pytest.mark.parametrize("width", [1, 300, 9000])
def test_pages_in_either_direction_cover_every_line_once(width):
    lines = [f"{number:0{width}}" for number in range(1300 if width < 1000 else 300)]
    log, backwards = "".join(f"{line}\n" for line in lines).encode(), []
    end = len(log)
    while end:
        page = page_of(log, end=end)
        assert 0 < len(page.lines) <= MOST_LINES
        backwards, end = texts(page.lines) + backwards, page.start
    assert backwards == follow(log, []) == lines


def test_a_log_with_no_line_break_is_read_in_bounded_pages():
    log = b"x" * (3 * BLOCK)
    assert 2 * BLOCK < page_of(log, end=len(log)).start < len(log)
    assert "".join(follow(log, [])) == log.decode()


def search_all(folder, text, **options):
    found, offset = [], 0
    while True:
        reply = log_ranges.search_log(str(folder), SearchLog(1, "1.0.log", text, 3, offset, **options))
        found, offset = found + reply.matches, reply.offset
        if reply.is_complete:
            return found


@given(st.lists(st.text("abAB ", max_size=12), max_size=30), st.sampled_from("\n\r"))
def test_a_search_finds_each_line_once_across_blocks(lines, separator):
    log = separator.join(lines).encode()
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_ranges, "BLOCK", 16)
        Path(folder, "1.0.log").write_bytes(log)
        found = search_all(folder, b"aB", ignores_case=True)
    assert [match.line.decode() for match in found] == [line for line in lines if "ab" in line.lower()]
    assert all(log.startswith(match.line, match.offset) for match in found)


@pytest.mark.parametrize("before", range(BLOCK - 7, BLOCK + 1))
def test_a_match_in_a_huge_line_is_found_at_the_edge_of_a_block(tmp_path, before):
    (tmp_path / "1.0.log").write_bytes(b"x" * before + b"needle" + b"x" * BLOCK)
    [match] = search_all(tmp_path, b"needle")
    assert b"needle" in match.line and len(match.line) < 5000


def test_only_a_stream_of_the_job_can_be_read(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "1.0.log").write_text("another job's")
    with pytest.raises(InvalidInputError):
        log_ranges.read_log(str(tmp_path / "job"), ReadLog(1, "../1.0.log", 0, 10))


def read_metrics(history, folder, *, has_ended):
    logs = SimpleNamespace(
        job_id=1,
        sizes=lambda: log_ranges.log_sizes(str(folder)).sizes,
        search=lambda request: log_ranges.search_log(str(folder), request),
    )
    while (view := history.read(logs, has_ended=has_ended)).unread:
        pass
    return {series.name: (series.axis, series.x, series.y) for series in view.series}


def test_metrics_are_charted_against_their_counter_and_half_a_line_waits(tmp_path):
    history = MetricHistory()
    (tmp_path / "1.0.log").write_text("SKY_METRIC loss=9\n")
    (tmp_path / "2.1.log").write_text("SKY_METRIC loss=8 own=1\n")
    (tmp_path / "2.0.log").write_text(text := "SKY_METRIC step=10 loss=nan\nSKY_METRIC step=20 loss=0.2")
    assert read_metrics(history, tmp_path, has_ended=False) == {
        "loss": ("step", [10], [None]),
        "own": ("report", [1], [1]),
    }
    (tmp_path / "2.0.log").write_text(text + "5")
    assert read_metrics(history, tmp_path, has_ended=True)["loss"] == ("step", [10, 20], [None, 0.25])


def test_a_counter_that_repeats_is_no_axis(tmp_path):
    (tmp_path / "1.0.log").write_text("SKY_METRIC epoch=1 loss=3\nSKY_METRIC epoch=1 loss=2\n")
    assert read_metrics(MetricHistory(), tmp_path, has_ended=True) == {"loss": ("report", [1, 2], [3, 2])}


def test_a_long_history_is_thinned_evenly_and_keeps_its_ends(tmp_path):
    (tmp_path / "1.0.log").write_text("".join(f"SKY_METRIC step={n} loss={2 * n}\n" for n in range(12_346)))
    _, x, y = read_metrics(MetricHistory(), tmp_path, has_ended=True)["loss"]
    assert MOST_VALUES // 2 <= len(x) <= MOST_VALUES + 1 and (x[0], x[-1]) == (0, 12_345)
    assert y == [2 * step for step in x] and x[:-1] == list(range(0, 12_346, 16))


def test_a_mebibyte_of_carriage_returns_is_drawn_in_one_pass():
    """A pattern that tried again at each one would take many minutes, and hold up every other request."""
    log = b"first\n" + b"\r" * BLOCK + b"last\n"
    assert texts(page_of(log, end=len(log)).lines) == ["last"]
