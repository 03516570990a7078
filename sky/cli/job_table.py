"""Tables of jobs and sweeps, which keep each row on one line of a given width, on a terminal and in a pipe alike."""

import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from sky.cli.output import STATUS_COLOURS, duration, is_rich, printable, shorten
from sky.cli.terminal import terminal
from sky.model.jobs import Job
from sky.model.states import EndReason, JobStatus
from sky.operations.jobs.queue import QueueRow

_GAP = "  "
_CUT = ".."

# A cell holds its text, or several wordings of it from the longest to the shortest.
Cell = str | tuple[str, ...]
_REASONS_IN_FULL = 5
_SHORTENED_REASONS = (72, 56, 44, 34, 26)  # A reason cut to fewer characters than these says nothing useful.


class Column(NamedTuple):
    title: str
    min_width: int | None = None  # With None, the column's cells are never cut.
    drop_order: int = 0  # If the table is still too wide, the highest is dropped first. 0 is never dropped.
    is_prose: bool = False  # Prose loses its end when it is cut, and a name its middle.


class JobTable(NamedTuple):
    titles: list[str]  # These are the titles of the columns that fitted.
    lines: list[str]  # The header comes first.


_ID, _STATUS = Column("ID"), Column("STATUS")
_QUEUE_COLUMNS = [
    _ID,
    Column("NAME", min_width=10),
    Column("HOST", min_width=8, drop_order=1),
    Column("RESOURCES", min_width=9, drop_order=4),
    Column("AGE", drop_order=5),
    Column("TIME", drop_order=3),
    _STATUS,
    Column("REASON", min_width=10, drop_order=2, is_prose=True),
]
# A sweep's row takes the first of these states that any of its points is in.
_SWEEP_STATES = {
    JobStatus.RUNNING: "running",
    JobStatus.SETTING_UP: "setting up",
    JobStatus.PENDING: "waiting",
    JobStatus.FAILED: "failed",
    JobStatus.FAILED_SETUP: "failed setup",
    JobStatus.TIMED_OUT: "timed out",
    JobStatus.CANCELLED: "cancelled",
    JobStatus.SUCCEEDED: "ok",
}
_SHORT_REASONS: dict[str | None, str] = {
    EndReason.SIGNAL: "signal",
    EndReason.OUT_OF_MEMORY: "memory",
    EndReason.GPU_OUT_OF_MEMORY: "GPU memory",
    EndReason.START_FAILED: "no start",
    EndReason.LOST: "lost",
    EndReason.TIME_LIMIT: "time limit",
    EndReason.SETUP_FAILED: "setup",
    EndReason.SETUP_LOST: "lost",
    EndReason.DOES_NOT_FIT: "too large",
    EndReason.CANCELLED_BY_USER: "by user",
    EndReason.DEPENDENCY_FAILED: "dependency",
    EndReason.CLUSTER_STOPPED: "shutdown",
    EndReason.IDLE_GPU: "idle GPU",
    EndReason.OVER_SHARE: "over share",
}
_SHORT_ALERTS = {
    "idle_gpu": "idle GPU",
    "over_gpu_memory": "over share",
    "over_memory": "over share",
    "on_end_failed": "on-end failed",
}


def queue_table(entries: Sequence[QueueRow], width: int | None, *, styled: bool) -> JobTable:
    rows = [_job_row(entry.jobs[0]) if entry.size == 1 else _sweep_row(entry) for entry in entries]
    return _lay_out(_QUEUE_COLUMNS, rows, width, styled=styled)


def points_table(jobs: Sequence[Job], metrics: Sequence[str], width: int | None, *, styled: bool) -> JobTable:
    """Lists a sweep's points with their values and metrics. The first metric's column is never dropped."""
    variables = list(dict.fromkeys(name for job in jobs for name in job.point))
    # A variable with one value tells the points apart least, so it is the first to lose its column.
    is_constant = {name: len(jobs) > 1 and len({job.point.get(name) for job in jobs}) == 1 for name in variables}
    columns = [
        _ID,
        *(Column(name, 8, (2000 if is_constant[name] else 1) + at) for at, name in enumerate(variables)),
        *(Column(name, 12, 1000 + at if at else 0) for at, name in enumerate(metrics)),
        Column("HOST", min_width=8, drop_order=900),
        Column("TIME", drop_order=3000),
        _STATUS,
        Column("REASON", min_width=10, drop_order=4000, is_prose=True),
    ]
    rows: list[list[Cell]] = [
        [
            str(job.job_id),
            *(job.point.get(name, "") for name in variables),
            *(f"{job.metrics[name]:.6g}" if name in job.metrics else "" for name in metrics),
            _hosts(job.hosts),
            _run_time([job]),
            job.status,
            _reason(job),
        ]
        for job in jobs
    ]
    return _lay_out(columns, rows, width, styled=styled)


def cut_reasons(jobs: Iterable[Job], table: JobTable) -> list[str]:
    """Returns a sentence for each alert or unfinished job's reason that the table could not show in full."""
    by_reason: dict[tuple[JobStatus, str], list[int]] = {}
    for job in jobs:
        if reason := _with_alerts(job.reason if job.alerts or not job.status.is_final else None, job):
            by_reason.setdefault((job.status, reason), []).append(job.job_id)
    shown = "\n".join(table.lines)
    cut = sorted((min(ids), len(ids), *key) for key, ids in by_reason.items() if key[1] not in shown)
    sentences = [
        f"Job {first} {f'and {count - 1} more are' if count > 1 else 'is'} {status}: {reason.rstrip('.')}."
        for first, count, status, reason in cut[:_REASONS_IN_FULL]
    ]
    return sentences + ["`sky show` gives the reasons of the others."] * (len(cut) > _REASONS_IN_FULL)


def is_styled() -> bool:
    return is_rich(sys.stdout) and not os.environ.get("NO_COLOR")


def print_lines(title: str, lines: Sequence[str]) -> None:
    terminal.pause()
    click.echo("\n".join([click.style(printable(title), bold=True) if is_styled() else printable(title), *lines]))


def _job_row(job: Job) -> list[Cell]:
    values = " ".join(f"{key}={value}" for key, value in job.point.items())
    name = (f"{job.name or ''} {values}".strip(), values or job.name or "")
    return [str(job.job_id), name, _hosts(job.hosts), *_request(job), _run_time([job]), job.status, _reason(job)]


def _sweep_row(entry: QueueRow) -> list[Cell]:
    last, first = entry.jobs[0], entry.jobs[-1]
    name = first.name or ",".join(first.point)
    states = [state for state in _SWEEP_STATES if entry.counts.get(state)]
    running = [job for job in entry.jobs if job.status == JobStatus.RUNNING]
    counts = ", ".join(f"{entry.counts[state]} {_SWEEP_STATES[state]}" for state in states)
    ended = sum(count for state, count in entry.counts.items() if state.is_final)
    good = entry.counts.get(JobStatus.SUCCEEDED, 0)
    progress = f"{good}/{entry.size} ok" if ended == entry.size else f"{ended}/{entry.size} ended"
    alerts = _short_alerts(entry.jobs)
    flagged = (f"{counts}; {alerts}", f"{progress}; {alerts}", alerts, "see below")
    return [
        f"{first.job_id}-{last.job_id}",
        (f"{name} ({entry.size} points)", f"{name} ({entry.size})", name),
        _hosts(sorted({host for job in running or entry.jobs for host in job.hosts})),
        *_request(first),
        _run_time(entry.jobs),
        states[0],
        flagged if alerts else (counts, progress, progress.partition(" ")[0]),
    ]


def _hosts(hosts: Sequence[str]) -> Cell:
    names = [host.rpartition("@")[2] for host in hosts]
    more = f"+{len(names) - 1}" if len(names) > 1 else ""
    return (",".join(hosts), ",".join(names), names[0] + more) if hosts else ""


def _request(job: Job) -> list[Cell]:
    """Returns the cells that say what was asked for, and how long ago."""
    resources = job.resources[3:-1] if job.resources.startswith("1x[") else job.resources
    return [resources, duration(time.time() - job.submitted_at).partition(" ")[0]]


def _run_time(jobs: Sequence[Job]) -> str:
    starts = [job.started_at for job in jobs if job.started_at is not None and job.status != JobStatus.PENDING]
    return duration(max(job.ended_at or time.time() for job in jobs) - min(starts)) if starts else ""


def _with_alerts(reason: str | None, job: Job) -> str:
    return "; ".join(filter(None, [reason, *job.alerts.values()]))


def _short_alerts(jobs: Iterable[Job]) -> str:
    return ", ".join(dict.fromkeys(_SHORT_ALERTS.get(kind, "see below") for job in jobs for kind in job.alerts))


def _reason(job: Job) -> Cell:
    if job.alerts:
        return _with_alerts(job.reason, job), _short_alerts([job]), "see below"
    if not job.reason:
        return ""
    if job.end_reason == EndReason.EXIT_CODE:
        return job.reason, f"exit {job.exit_code}"
    if job.end_reason in _SHORT_REASONS:
        return job.reason, _SHORT_REASONS[job.end_reason]
    elsewhere = "`sky show`" if job.status.is_final else "see below"  # `cut_reasons` goes below the table.
    return job.reason, *(shorten(job.reason, width) for width in _SHORTENED_REASONS), elsewhere


def _lay_out(columns: Sequence[Column], rows: Sequence[Sequence[Cell]], width: int | None, *, styled: bool) -> JobTable:
    """Fits the rows into `width`. If it is None, nothing is cut."""
    table = [[_wordings(cell) for cell in row] for row in [[column.title for column in columns], *rows]]
    widths = {at: max(_text_width(row[at][0]) for row in table) for at in range(len(columns))}
    if width is not None:
        widths = _narrowed(columns, widths, width)
    lines: list[str] = []
    for row in table:
        cells = []
        for at, cell_width in widths.items():
            text = _fitted(row[at], cell_width, columns[at].is_prose)
            colour = STATUS_COLOURS.get(text) if styled and columns[at].title == "STATUS" else None
            cells.append((click.style(text, fg=colour) if colour else text) + " " * (cell_width - _text_width(text)))
        line = _GAP.join(cells).rstrip()
        lines.append(click.style(line, bold=True) if styled and not lines else line)
    return JobTable([columns[at].title for at in widths], lines)


def _text_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # Rich is slow to load, and most tables are ASCII.

    return cell_len(text)


def _wordings(cell: Cell) -> tuple[str, ...]:
    return tuple(printable(text.replace("\n", " ")) or "-" for text in ((cell,) if isinstance(cell, str) else cell))


def _narrowed(columns: Sequence[Column], widths: dict[int, int], width: int) -> dict[int, int]:
    narrowed = {at: min(natural, columns[at].min_width or natural) for at, natural in widths.items()}
    for at in sorted((at for at in widths if columns[at].drop_order), key=lambda at: -columns[at].drop_order):
        if sum(narrowed.values()) + len(_GAP) * (len(narrowed) - 1) > width:
            del narrowed[at]
    spare = width - sum(narrowed.values()) - len(_GAP) * (len(narrowed) - 1)
    # The spare width goes to the narrowest columns first, so that one long cell does not squeeze the others.
    while spare > 0 and (cut := [at for at in narrowed if narrowed[at] < widths[at]]):
        narrowed[min(cut, key=lambda at: narrowed[at] + 8 * columns[at].is_prose)] += 1
        spare -= 1
    return narrowed


def _fitted(wordings: tuple[str, ...], cell_width: int, is_prose: bool) -> str:
    for text in wordings:
        if _text_width(text) <= cell_width:
            return text
    for kept in range(min(cell_width - len(_CUT), len(text) - 1), 0, -1):
        end = 0 if is_prose else kept // 2
        if _text_width(cut := text[: kept - end] + _CUT + text[len(text) - end :]) <= cell_width:
            return cut
    return _CUT[:cell_width]
