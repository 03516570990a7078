"""The timeline: which job held which GPU, and when."""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from sky.dashboard.cluster_watch import MOST_IN_TIMELINE, ClusterWatch
from sky.dashboard.fleet import Fleet
from sky.dashboard.job_list import SourceView, source_view
from sky.model.jobs import SETUP_ATTEMPT, AttemptRecord, Job
from sky.model.states import JobStatus
from sky.remote.history import host_name_of

_SHORTEST_SECONDS, _LONGEST_AUTOMATIC_SECONDS = 30, 24 * 3600


class TimelineQuery(Struct, frozen=True):
    cluster: str = ""
    hours: Annotated[float, Meta(ge=0, le=24 * 366)] = 0  # 0 means a period that fits the last day's jobs.


class Span(Struct, kw_only=True):
    job_id: int
    name: str | None
    status: str
    start: float
    end: float | None


class Lane(Struct, kw_only=True):
    label: str  # A GPU reads "gpu1:0 (V100)", as in a job's record.
    spans: list[Span]


class ClusterLanes(Struct, kw_only=True):
    cluster: str
    lanes: list[Lane]
    cut_before: float | None  # Jobs that ended before this time are left out, since there are too many.


class Timeline(Struct, kw_only=True):
    start: float
    end: float
    clusters: list[ClusterLanes]
    sources: list[SourceView]
    is_loading: bool


def timeline(fleet: Fleet, query: TimelineQuery) -> Timeline:
    now, watches = time.time(), fleet.watches()
    start = now - (3600 * query.hours or _LONGEST_AUTOMATIC_SECONDS)
    chosen = [
        watch
        for watch in watches
        if query.cluster in ("", watch.reference)
        and (watch.cluster.ended_at or now) >= start
        and (query.cluster or watch is not fleet.managed.controller or any(watch.cluster.offer.resources))
    ]
    for watch in chosen:
        watch.want_timeline()
    fleet.observe(chosen)
    clusters = [lanes for watch in chosen if (lanes := _lanes(watch, start)).lanes]
    if not query.hours:
        earliest = min((span.start for one in clusters for lane in one.lanes for span in lane.spans), default=now)
        start = max(start, now - max(_SHORTEST_SECONDS, 1.02 * (now - earliest)))
    is_loading = any(watch.timeline is None and not watch.problem for watch in chosen)
    sources = list(map(source_view, watches))
    return Timeline(start=start, end=now, clusters=clusters, sources=sources, is_loading=is_loading)


def _lanes(watch: ClusterWatch, start: float) -> ClusterLanes:
    cluster, jobs = watch.cluster, watch.timeline or []
    lanes: dict[str, list[Span]] = defaultdict(list)
    for job in jobs:
        for attempt in watch.queue.attempts.get(job.job_id, ()):
            if (span := _span(job, attempt)) and (span.end is None or span.end >= start):
                for label in attempt.gpus or {f"{host} (CPUs)" for host in attempt.hosts}:
                    lanes[label].append(span)
    if cluster.ended_at is None:
        for label in _gpu_labels(watch):
            lanes.setdefault(label, [])
    oldest_end = jobs[-1].ended_at if len(jobs) == MOST_IN_TIMELINE else None
    return ClusterLanes(
        cluster=watch.reference,
        lanes=[Lane(label=label, spans=sorted(spans, key=lambda span: span.start)) for label, spans in lanes.items()],
        cut_before=oldest_end if oldest_end and oldest_end > start else None,
    )


def _gpu_labels(watch: ClusterWatch) -> Iterator[str]:
    """Yields a label for every GPU whose host has a known name, so that an unused one has a lane too."""
    cluster = watch.cluster
    if cluster.offer.is_pool:
        names = {entry.id: entry.name for entry in cluster.offer.roster}
        for index, capacity in zip(cluster.offer.node_ids, cluster.offer.nodes, strict=False):
            host = names.get(index) or host_name_of(cluster, index)
            yield from (f"{host}:{gpu.selector} ({gpu.type})" for gpu in capacity.gpus)


def _span(job: Job, attempt: AttemptRecord) -> Span | None:
    if attempt.started_at is None or attempt.number == SETUP_ATTEMPT:
        return None
    is_current = attempt.number == job.attempt and job.status != JobStatus.PENDING
    earlier = "PREEMPTED" if attempt.end_reason == "preempted" else JobStatus.FAILED
    return Span(
        job_id=job.job_id,
        name=job.name,
        status=job.status if is_current else earlier,
        start=attempt.started_at,
        end=attempt.ended_at,
    )
