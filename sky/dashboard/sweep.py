"""One sweep: its progress, a page of its points in any order, and the points of a plot."""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sky.dashboard.job_list import PAGE_SIZE, AnyJob, StatusGroup, count_by_group, run_seconds, status_group
from sky.model.jobs import Job
from sky.operations.jobs.ranking import Ranking, choose_ranking, metric_names

MOST_PLOTTED = 5000
Value = float | str | None


class SweepQuery(Struct, frozen=True):
    """Each of `sort`, `x` and `y` is the key of a column. An empty or unknown one means the default."""

    sort: str = ""
    order: Literal["ascending", "descending", ""] = ""
    status: StatusGroup | Literal[""] = ""
    x: str = ""
    y: str = ""
    page: Annotated[int, Meta(ge=1)] = 1


class Column(Struct, frozen=True):
    kind: Literal["parameter", "metric", "job"]
    name: str
    key: str


class PointView(Struct, kw_only=True):
    job_id: int
    status: str
    reason: str | None
    point: dict[str, str]
    metrics: dict[str, float]
    seconds: float | None


class Plot(Struct, kw_only=True):
    x: str
    y: str
    points: list[tuple[int, Value, Value]]  # Each has a job's id, its x and its y.
    left_out: int


class SweepTable(Struct, kw_only=True):
    name: str | None
    counts: dict[StatusGroup, int]
    seconds: float | None
    columns: list[Column]
    sort: str
    order: str
    rows: list[PointView]
    page: int
    pages: int
    best: PointView | None
    best_by: str | None
    plot: Plot | None


def _column(kind: Literal["parameter", "metric", "job"], name: str) -> Column:
    return Column(kind, name, f"{kind}.{name}")


_ID, _STATUS, _DURATION = (_column("job", name) for name in ("id", "status", "duration"))


def sweep_table(jobs: Sequence[AnyJob], query: SweepQuery) -> SweepTable:
    """`jobs` holds at least one job."""
    now, jobs = time.time(), sorted(jobs, key=lambda job: job.job_id)
    measured = [job for job in jobs if isinstance(job, Job) and job.metrics]
    parameters = [_column("parameter", name) for name in jobs[0].point]
    metrics = [_column("metric", name) for name in metric_names(measured)]
    columns = {column.key: column for column in (_ID, _STATUS, *parameters, *metrics, _DURATION)}
    ranking = choose_ranking(measured, None, None)
    sort = columns.get(query.sort) or (metrics[0] if ranking else _ID)
    by_metric = choose_ranking(measured, sort.name, None) if sort.kind == "metric" else None
    order = query.order or ("descending" if by_metric and by_metric.higher_is_better else "ascending")
    shown = [job for job in jobs if query.status in ("", status_group(job.status))]
    pages = max(1, -(-len(shown) // PAGE_SIZE))
    page = min(query.page, pages)
    in_order = _sorted(shown, sort, now, is_descending=order == "descending")
    x = columns.get(query.x) or max(parameters, key=lambda one: _varies(jobs, one), default=_ID)
    y = columns.get(query.y) or (metrics[0] if metrics else _DURATION)
    return SweepTable(
        name=jobs[0].name,
        counts=count_by_group(Counter([job.status for job in jobs]).items()),
        seconds=run_seconds(jobs, now),
        columns=list(columns.values()),
        sort=sort.key,
        order=order,
        rows=[_view(job, now) for job in in_order[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]],
        page=page,
        pages=pages,
        best=_view(_best(measured, ranking), now) if ranking else None,
        best_by=ranking.metric if ranking else None,
        plot=_plot(shown, x, y, now),
    )


def _best(measured: Sequence[Job], ranking: Ranking) -> Job:
    return ranking.sort(measured)[0]


def _varies(jobs: Sequence[AnyJob], parameter: Column) -> bool:
    return any(job.point.get(parameter.name) != jobs[0].point[parameter.name] for job in jobs)


def _value(job: AnyJob, column: Column, now: float) -> Value:
    """A parameter that reads as a number counts as one, so that 10 sorts after 9 and 1e-3 before 0.1."""
    if column.kind == "metric":
        return job.metrics.get(column.name) if isinstance(job, Job) else None
    if column.kind == "job":
        return job.job_id if column == _ID else job.status if column == _STATUS else run_seconds((job,), now)
    text = job.point.get(column.name)
    try:
        return number if math.isfinite(number := float(text or "")) else text
    except ValueError:
        return text


def _sorted(jobs: Sequence[AnyJob], column: Column, now: float, *, is_descending: bool) -> list[AnyJob]:
    """Jobs that lack the value come last in either order, and equal ones stay in the order of their ids."""
    values = [(_value(job, column, now), job) for job in jobs]
    known = [pair for pair in values if pair[0] is not None]
    known.sort(key=lambda pair: (isinstance(pair[0], str), pair[0]), reverse=is_descending)
    return [job for _, job in known] + [job for value, job in values if value is None]


def _plot(jobs: Sequence[AnyJob], x: Column, y: Column, now: float) -> Plot:
    pairs = [(job, value) for job in jobs if (value := _value(job, y, now)) is not None]
    left_out = max(0, len(pairs) - MOST_PLOTTED)
    if left_out:  # Every nth point of a grid could all have one value of a parameter.
        pairs = random.Random(0).sample(pairs, MOST_PLOTTED)
    points = [(job.job_id, across, up) for job, up in pairs if (across := _value(job, x, now)) is not None]
    return Plot(x=x.key, y=y.key, points=list(points), left_out=left_out)


def _view(job: AnyJob, now: float) -> PointView:
    return PointView(
        job_id=job.job_id,
        status=job.status,
        reason=job.reason,
        point=job.point,
        metrics=job.metrics if isinstance(job, Job) else {},
        seconds=run_seconds((job,), now),
    )
