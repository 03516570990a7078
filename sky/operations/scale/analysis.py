"""Reads a study's metrics, computes their statistics, and writes them as CSV."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from msgspec import Struct, structs

from sky.model.jobs import metrics_in
from sky.operations.jobs.ranking import names_a_time
from sky.operations.scale.study import RUNS, SUMMARY, Design, Run, Study

WALL = "wall_seconds"
_RANK = re.compile(rb"\(rank (\d{1,9})\) ")
SLOW_BY = 0.1
_RUN_COLUMNS = ("repeat", "job_id", "status", "reason", "started_at", "wall_seconds")


class Metric(NamedTuple):
    name: str
    is_rate: bool  # Higher is better for a rate. Any other metric is a time.

    def of(self, run: Run) -> float | None:
        """Returns the run's value, or None if it cannot be compared: ratios need a success, and a value above 0."""
        value = run.wall_seconds if self.name == WALL else run.metrics.get(self.name)
        return value if run.succeeded and value is not None and value > 0 else None


def read_metrics(log: Iterable[bytes]) -> dict[str, float]:
    """Returns for each name the last value from the lowest rank that gave one."""
    found: dict[str, tuple[int, float]] = {}
    for line in log:
        for name, value in metrics_in(line):
            rank = int(prefix[1]) if (prefix := _RANK.match(line)) else 0
            if math.isfinite(value) and (name not in found or rank <= found[name][0]):
                found[name] = rank, value
    return {name: value for name, (_, value) in found.items()}


def reported_names(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs if run.succeeded for name in run.metrics if name != WALL))


def choose_metric(runs: Iterable[Run], name: str | None, higher_is_better: bool | None) -> Metric:
    name = name or next(iter(reported_names(runs)), WALL)
    return Metric(name, not names_a_time(name) if higher_is_better is None else higher_is_better)


class SizeSummary(Struct, frozen=True, kw_only=True):
    size: int
    runs: int  # Only the runs that succeeded and gave the metric are counted.
    left_out: int
    median: float | None = None
    lowest: float | None = None
    highest: float | None = None
    spread: float | None = None  # This is the range, as a share of the median.
    speedup: float | None = None
    efficiency: float | None = None
    wall_seconds: float | None = None


class SlowRuns(Struct, frozen=True):
    job_ids: tuple[int, ...]
    common_hosts: tuple[str, ...]  # These hosts took part in every slow run.
    suspects: tuple[str, ...]  # These are the common hosts that some faster run of the same size did not use.

    def in_words(self) -> str:
        if not self.job_ids:
            return f"No run was over {SLOW_BY:.0%} slower than the best of its size."
        jobs = f"job{'s' * (len(self.job_ids) > 1)} {', '.join(map(str, self.job_ids))}"
        slow = f"Over {SLOW_BY:.0%} slower than the best of their size: {jobs}."
        if self.suspects:
            return f"{slow} All ran on {', '.join(self.suspects)}, unlike some faster runs."
        if self.common_hosts:
            return f"{slow} All ran on {', '.join(self.common_hosts)}, but so did the faster runs."
        return f"{slow} They have no host in common."


def summarize(design: Design, runs: Sequence[Run], metric: Metric) -> list[SizeSummary]:
    """Speed-up is measured from the smallest size that has a result."""
    summaries, base = [], None
    for size in design.sizes:
        scored = _scored(runs, size, metric)
        left_out = sum(run.size == size for run in runs) - len(scored)
        if not scored:
            summaries.append(SizeSummary(size=size, runs=0, left_out=left_out))
            continue
        values = [value for _, value in scored]
        middle = median(values)
        base_size, base_value = base = base or (size, middle)
        ideal = ideal_value(design, metric, base_value, size / base_size)
        efficiency = middle / ideal if metric.is_rate else ideal / middle
        summaries.append(
            SizeSummary(
                size=size,
                runs=len(values),
                left_out=left_out,
                median=middle,
                lowest=min(values),
                highest=max(values),
                spread=(max(values) - min(values)) / middle if len(values) > 1 else None,
                speedup=efficiency * size / base_size,
                efficiency=efficiency,
                wall_seconds=median(run.wall_seconds or 0 for run, _ in scored),
            )
        )
    return summaries


def ideal_value(design: Design, metric: Metric, base_value: float, growth: float) -> float:
    if metric.is_rate:
        return base_value * growth
    return base_value / growth if design.mode == "strong" else base_value


def find_slow_runs(design: Design, runs: Sequence[Run], metric: Metric) -> SlowRuns:
    slow: list[Run] = []
    peers: list[Run] = []
    for size in design.sizes:
        costs = [(run, 1 / value if metric.is_rate else value) for run, value in _scored(runs, size, metric)]
        limit = min((cost for _, cost in costs), default=0) * (1 + SLOW_BY)
        if lagging := [run for run, cost in costs if cost > limit]:
            slow += lagging
            peers += [run for run, cost in costs if cost <= limit]
    common = sorted(set.intersection(*(set(run.hosts) for run in slow))) if slow else []
    suspects = (host for host in common if any(run.hosts and host not in run.hosts for run in peers))
    return SlowRuns(tuple(sorted(run.job_id for run in slow)), tuple(common), tuple(suspects))


def _scored(runs: Sequence[Run], size: int, metric: Metric) -> list[tuple[Run, float]]:
    return [(run, value) for run in runs if run.size == size and (value := metric.of(run)) is not None]


def write_tables(folder: Path, study: Study, metric: Metric, summaries: Sequence[SizeSummary]) -> None:
    axis = study.design.axis
    _write(
        folder / RUNS,
        ("name", axis, *_RUN_COLUMNS, "metric", "value", "hosts", "cards"),
        (_run_row(study, run, metric) for run in study.runs),
    )
    _write(
        folder / SUMMARY,
        (axis, *SizeSummary.__struct_fields__[1:], "metric"),
        ((*structs.astuple(summary), metric.name) for summary in summaries),
    )


def _run_row(study: Study, run: Run, metric: Metric) -> Sequence[object]:
    gpus = ";".join(" ".join(place.gpus) for place in run.places) if any(p.gpus for p in run.places) else ""
    facts = (getattr(run, column) for column in _RUN_COLUMNS)
    return (study.name, run.size, *facts, metric.name, metric.of(run), ";".join(run.hosts), gpus)


def _write(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with open(path, "w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows(map(_escape_formula, row) for row in (header, *rows))


def _escape_formula(cell: object) -> object:
    """Quotes text that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
