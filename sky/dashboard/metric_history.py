"""The values that a job's metrics have had, which are read from its log a part at a time."""

import math
import threading
import time
from collections.abc import Mapping

from msgspec import Struct

from sky.model.jobs import METRIC_KEYWORD, NOTES, SETUP_ATTEMPT, metric_reports, parse_stream
from sky.operations.jobs.log_parts import JobLogs
from sky.protocol.messages import SearchLog

MOST_VALUES = 1000  # Past this, a series keeps every second value, then every fourth, and so on.
_MOST_NAMES = 48
_MOST_RANKS = 8
_MATCHES_AT_ONCE = 5000
_READ_SECONDS = 0.5
_STEP_NAMES = ("step", "global_step", "steps", "iteration", "iter", "epoch")


class SeriesView(Struct):
    name: str
    axis: str  # This is the counter that was printed with each value, or else "report".
    x: list[float]
    y: list[float | None]  # None stands for a value that is not finite.


class MetricsView(Struct):
    series: list[SeriesView]
    unread: int  # This many bytes of the logs are yet to be searched.


class _Sample(Struct):
    number: int
    step: float | None
    value: float


class _Series:
    def __init__(self, axis: str | None) -> None:
        self._axis = axis
        self._kept: list[_Sample] = []
        self._last: _Sample | None = None
        self._stride = 1

    def add(self, value: float, report: Mapping[str, float]) -> None:
        last, step = self._last, report.get(self._axis or "")
        if step is None or not math.isfinite(step) or (last and last.step is not None and step <= last.step):
            self._axis = None  # Only a counter that rises with every value can be an axis.
        self._last = _Sample(last.number + 1 if last else 1, step, value)
        if (self._last.number - 1) % self._stride == 0:
            self._kept.append(self._last)
            if len(self._kept) > MOST_VALUES:
                self._kept, self._stride = self._kept[::2], 2 * self._stride

    def view(self, name: str) -> SeriesView:
        samples = self._kept if self._last in (None, self._kept[-1]) else [*self._kept, self._last]
        x = [(one.step or 0) if self._axis else one.number for one in samples if one]
        y = [one.value if math.isfinite(one.value) else None for one in samples if one]
        return SeriesView(name, self._axis or "report", x, y)


class _Stream:
    def __init__(self) -> None:
        self.series: dict[str, _Series] = {}
        self.offset = 0
        self.searched_size = 0  # The stream had this size when it was last searched to its end.

    def add(self, line: bytes) -> None:
        for report in metric_reports(line):
            values = dict(report.values)
            axis = next((name for name in _STEP_NAMES if name in values), None) if len(values) > 1 else None
            for name, value in values.items():
                if name != axis and (name in self.series or len(self.series) < _MOST_NAMES):
                    if name not in self.series:
                        self.series[name] = _Series(axis)
                    self.series[name].add(value, values)


class MetricHistory:
    """The history covers the job's last attempt. Each metric comes from the lowest rank that gave it."""

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}
        self._lock = threading.Lock()

    def read(self, logs: JobLogs, *, has_ended: bool) -> MetricsView:
        sizes = logs.sizes()
        attempts = {name: parse_stream(name)[0] for name in sizes if name != NOTES}
        last = max(attempts.values(), default=SETUP_ATTEMPT)
        names = [name for name, attempt in attempts.items() if attempt == last != SETUP_ATTEMPT][:_MOST_RANKS]
        deadline, unread = time.monotonic() + _READ_SECONDS, 0
        series: dict[str, SeriesView] = {}
        with self._lock:
            for name in names:
                stream = self._streams.setdefault(name, _Stream())
                is_done = stream.offset >= sizes[name] if has_ended else stream.searched_size == sizes[name]
                while not is_done and time.monotonic() < deadline:
                    request = SearchLog(
                        logs.job_id,
                        name,
                        METRIC_KEYWORD,
                        _MATCHES_AT_ONCE,
                        stream.offset,
                        skips_unended_line=not has_ended,
                    )
                    found = logs.search(request)
                    for match in found.matches:
                        stream.add(match.line)
                    stream.offset, is_done = found.offset, found.is_complete
                if is_done:
                    stream.searched_size = sizes[name]
                else:
                    unread += max(1, sizes[name] - stream.offset)
                series |= {metric: one.view(metric) for metric, one in stream.series.items() if metric not in series}
        return MetricsView(list(series.values()), unread)
