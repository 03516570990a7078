"""Ranks the points of a sweep by a metric, and tells from a metric's name whether lower is better."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from sky.model.errors import InvalidInputError
from sky.model.jobs import Job

_TIMES = {"seconds", "secs", "sec", "s", "ms", "us", "minutes", "hours", "time", "latency", "duration"}
_ERRORS = {"err", "error", "errors", "perplexity", "ppl", "nll", "mse", "rmse", "mae", "mape", "wer", "cer", "fid"}
_COSTS = {"cost", "memory", "regret", "bpb", "bpc"}
_COUNTERS = {"step", "steps", "global_step", "epoch", "epochs", "iter", "iteration", "iterations", "seed", "lr"}


def names_a_time(name: str) -> bool:
    """Whether a metric's name is that of a time: `ms_per_step` is, and `rows_per_s` is not."""
    return not _TIMES.isdisjoint(_words(name))


def is_lower_better(name: str) -> bool:
    """Whether the name is that of a loss, an error, a cost or a time."""
    # A slash is read both ways: `val/loss` is a loss, and `images/s` is a rate.
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return names_a_time(name) or any(word in _ERRORS | _COSTS or word.endswith("loss") for word in words)


def is_counter(name: str) -> bool:
    """Whether the name tells how far a job has come or how it was set, rather than how well it did."""
    return name.lower().rpartition("/")[2] in _COUNTERS


def _words(name: str) -> list[str]:
    words = re.split(r"[^a-z0-9]+", name.lower().replace("/", "_per_"))
    return words[: words.index("per")] if "per" in words else words


class Ranking(NamedTuple):
    metric: str
    higher_is_better: bool

    def sort(self, jobs: Sequence[Job]) -> list[Job]:
        """Puts the best job first, and those that lack the metric last. Equals go by id."""
        sign = -1 if self.higher_is_better else 1
        return sorted(
            jobs, key=lambda job: (self.metric not in job.metrics, sign * job.metrics.get(self.metric, 0), job.job_id)
        )


def metric_names(jobs: Sequence[Job]) -> list[str]:
    """Returns the names that the jobs reported, as first printed, but with counters such as `epoch` last."""
    oldest_first = sorted(jobs, key=lambda job: job.job_id)
    return sorted(dict.fromkeys(name for job in oldest_first for name in job.metrics), key=is_counter)


def choose_ranking(jobs: Sequence[Job], metric: str | None, higher_is_better: bool | None) -> Ranking | None:
    """Chooses the metric and the direction if the user did not. Returns None while no job has reported a metric."""
    if not (names := metric_names(jobs)):
        return None
    if metric is not None and metric not in names:
        raise InvalidInputError(f"No job of the sweep has reported {metric!r}. --metric can be: {', '.join(names)}.")
    metric = metric or names[0]
    return Ranking(metric, not is_lower_better(metric) if higher_is_better is None else higher_is_better)
