"""The list of jobs: searches, filters and sorts those of every cluster, the managed ones and the history."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from sky.dashboard.cluster_watch import ClusterWatch
from sky.dashboard.fleet import Fleet
from sky.model.jobs import Job
from sky.model.managed import ManagedJob

PAGE_SIZE = 50
MANAGED = "~managed"  # This stands for the managed jobs where a cluster is named, since no cluster can have the name.
_UNFOLDED_MATCHES = 10  # Under a filter, up to this many points of a sweep get a row each.
_IDS = re.compile(r"#?(?P<first>[0-9]+)(?:[-\N{EN DASH}](?P<last>[0-9]+))?")  # The pages write ids in these ways.
AnyJob = Job | ManagedJob

StatusGroup = Literal["running", "waiting", "succeeded", "failed", "cancelled"]
_STATUS_GROUPS: dict[str, StatusGroup] = {
    **dict.fromkeys(("RUNNING", "SETTING_UP", "CANCELLING"), "running"),
    **dict.fromkeys(("PENDING", "STARTING", "RECOVERING"), "waiting"),
    "SUCCEEDED": "succeeded",
    "CANCELLED": "cancelled",
}
_SWEEP_ORDER: tuple[StatusGroup, ...] = ("running", "waiting", "failed", "cancelled", "succeeded")


def status_group(status: str) -> StatusGroup:
    return _STATUS_GROUPS.get(status, "failed")


def count_by_group(statuses: Iterable[tuple[str, int]]) -> dict[StatusGroup, int]:
    counts: Counter[StatusGroup] = Counter()
    for status, count in statuses:
        counts[status_group(status)] += count
    return counts


class JobQuery(Struct, frozen=True):
    q: Annotated[str, Meta(max_length=200)] = ""
    cluster: str = ""
    status: StatusGroup | Literal[""] = ""
    sort: Literal["id", "name", "cluster", "status", "resources", "user", "submitted", "duration"] = "submitted"
    order: Literal["ascending", "descending"] = "descending"
    points: bool = False  # Every point of a sweep gets a row.
    page: Annotated[int, Meta(ge=1)] = 1


class Source(NamedTuple):
    """The jobs of one cluster, or the managed jobs."""

    name: str
    jobs: Iterable[AnyJob]


class Row(Struct, gc=False):
    source: str
    jobs: Sequence[AnyJob]  # A folded sweep has several.


class RowView(Struct, kw_only=True):
    cluster: str
    job_id: int
    last_job_id: int
    name: str | None
    status: str
    counts: dict[StatusGroup, int] | None  # Only a folded sweep has them.
    group: int | None
    point: dict[str, str]
    resources: str
    hosts: tuple[str, ...]
    user: str
    reason: str | None
    submitted_at: float
    seconds: float | None


class JobPage(Struct, kw_only=True):
    rows: list[RowView]
    page: int
    pages: int
    matching: int  # This many jobs match the whole query.
    counts: dict[StatusGroup, int]  # These count the jobs that match all of it but the status.


class SourceView(Struct, kw_only=True):
    name: str
    has_ended: bool = False
    problem: str | None = None
    is_loading: bool = False


class JobList(Struct, kw_only=True):
    jobs: JobPage
    sources: list[SourceView]
    total: int  # The clusters have this many jobs in all, some of which may be yet to be fetched.


def job_list(fleet: Fleet, query: JobQuery) -> JobList:
    watches, managed = fleet.watches(), fleet.managed
    chosen = [watch for watch in watches if query.cluster in ("", watch.reference)]
    fleet.observe(chosen)
    for watch in chosen:
        watch.want_all_jobs()
    sources = [Source(watch.reference, _own_jobs(watch, fleet)) for watch in chosen]
    total = sum(watch.queue.total for watch in chosen)
    views = [source_view(watch) for watch in watches]
    if managed.controller:
        is_loading = not managed.poller.heard_at and not managed.poller.problem
        views.append(SourceView(name=MANAGED, problem=managed.poller.problem, is_loading=is_loading))
        if query.cluster in ("", MANAGED):
            sources.append(Source(MANAGED, managed.jobs.values()))
    return JobList(jobs=search(sources, query), sources=views, total=total)


def source_view(watch: ClusterWatch) -> SourceView:
    problem = watch.problem
    is_loading = not problem and (watch.queue.is_behind or not watch.queue_poller.heard_at)
    has_ended = watch.cluster.ended_at is not None
    return SourceView(name=watch.reference, has_ended=has_ended, problem=problem, is_loading=is_loading)


def _own_jobs(watch: ClusterWatch, fleet: Fleet) -> Iterable[Job]:
    jobs = watch.queue.jobs.values()
    if watch is not fleet.managed.controller:
        return jobs
    return [job for job in jobs if not fleet.managed.is_controller(watch, job)]


def search(sources: Iterable[Source], query: JobQuery) -> JobPage:
    admits = _matcher(query.q)
    most_unfolded = _UNFOLDED_MATCHES if query.q or query.status else 1
    statuses: Counter[str] = Counter()
    rows: list[Row] = []
    for source in sources:
        jobs = [job for job in source.jobs if admits(source.name, job)] if query.q.strip() else list(source.jobs)
        statuses.update([job.status for job in jobs])
        if query.status:
            jobs = [job for job in jobs if status_group(job.status) == query.status]
        sweeps: dict[int | None, list[AnyJob]] = defaultdict(list)
        for job in jobs:
            sweeps[job.group].append(job)
        for group, points in sweeps.items():
            if group and len(points) > most_unfolded and not query.points:
                rows.append(Row(source.name, points))
            else:
                rows += [Row(source.name, (job,)) for job in points]
    for column in ("id", "cluster", query.sort):  # Each sort keeps the order of equal rows.
        rows.sort(key=_sort_key(column), reverse=query.order == "descending")
    pages = max(1, -(-len(rows) // PAGE_SIZE))
    page, counts = min(query.page, pages), count_by_group(statuses.items())
    return JobPage(
        rows=[_view(row) for row in rows[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]],
        page=page,
        pages=pages,
        matching=counts.get(query.status, 0) if query.status else statuses.total(),
        counts=counts,
    )


def _matcher(text: str) -> Callable[[str, AnyJob], bool]:
    """Each word must name the job's id, or be a glob that fits its name or part of a field that the list shows."""
    words = text.lower().split()
    globs = {word: re.compile(translate(word)) for word in words if "*" in word}
    ids = {word: _ids_in(word) for word in words}

    def admits(source: str, job: AnyJob) -> bool:
        name = (job.name or "").lower()
        point = " ".join([f"{key}={value}" for key, value in job.point.items()])
        if isinstance(job, Job):
            place = f"{job.resources} {job.user} {' '.join(job.hosts)}"
        else:
            place = f"{_resources(job)} {job.cluster or ''} {job.infra or ''}"
        fields = f"{name} {source} {job.status} {point} {place} {job.reason or ''}".lower()
        for word in words:
            if word not in fields and job.job_id not in ids[word] and not (word in globs and globs[word].match(name)):
                return False
        return True

    return admits


def _ids_in(word: str) -> range:
    match = _IDS.fullmatch(word)
    return range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else range(0)


def _sort_key(column: str) -> Callable[[Row], Any]:
    now = time.time()
    keys: dict[str, Callable[[Row], Any]] = {
        "id": lambda row: row.jobs[0].job_id,
        "name": lambda row: (row.jobs[0].name or "").lower(),
        "cluster": lambda row: row.source,
        "status": lambda row: _SWEEP_ORDER.index(status_group(_status(row))),
        "resources": lambda row: _resources(row.jobs[0]),
        "user": lambda row: _user(row.jobs[0]),
        "submitted": lambda row: row.jobs[0].submitted_at,
        "duration": lambda row: run_seconds(row.jobs, now) or 0,
    }
    return keys[column]


def _status(row: Row) -> str:
    """A sweep is running or waiting while any point is, and has succeeded only if all have."""
    if len(row.jobs) == 1:
        return row.jobs[0].status
    return min({job.status for job in row.jobs}, key=lambda status: (_SWEEP_ORDER.index(status_group(status)), status))


def run_seconds(jobs: Sequence[AnyJob], now: float) -> float | None:
    """Returns the time from the first start to the last end, or None if no job has started."""
    if not (starts := [job.started_at for job in jobs if job.started_at]):
        return None
    return max(0, max([job.ended_at or now for job in jobs if job.started_at]) - min(starts))


def _resources(job: AnyJob) -> str:
    if isinstance(job, Job):
        return job.resources
    return job.pipeline[job.task - 1].resources if job.pipeline else ""


def _user(job: AnyJob) -> str:
    return job.user if isinstance(job, Job) else ""


def _view(row: Row) -> RowView:
    job, is_sweep = min(row.jobs, key=lambda job: job.job_id), len(row.jobs) > 1
    if isinstance(job, Job):
        hosts, alerts = job.hosts, "; ".join(job.alerts.values())
    else:
        hosts, alerts = tuple(filter(None, [job.cluster])), ""
    return RowView(
        cluster=row.source,
        job_id=job.job_id,
        last_job_id=max(job.job_id for job in row.jobs),
        name=job.name,
        status=_status(row),
        counts=count_by_group(Counter([job.status for job in row.jobs]).items()) if is_sweep else None,
        group=job.group,
        point={} if is_sweep else job.point,
        resources=_resources(job),
        hosts=() if is_sweep else hosts,
        user=_user(job),
        reason=None if is_sweep else job.reason or alerts or None,
        submitted_at=job.submitted_at,
        seconds=run_seconds(row.jobs, time.time()),
    )
