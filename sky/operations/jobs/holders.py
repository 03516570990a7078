"""Finds which cluster holds the jobs that a command names: the cluster itself, or one of its companions."""

from collections.abc import Sequence
from typing import NamedTuple

from sky.model.cluster import Cluster
from sky.model.reporter import Reporter
from sky.operations.jobs.queue import is_job_id, list_jobs
from sky.protocol.messages import ListJobs
from sky.remote.parallel import do_each
from sky.remote.session import Session
from sky.state.latest_submission import LatestSubmission
from sky.state.lookup import holder_among, with_companions


class HeldJobs(NamedTuple):
    cluster: Cluster
    words: tuple[str, ...]  # These are the ids, ranges and names that belong to it.


def holders(name: str, words: Sequence[str], group: int | None, *, or_ended: bool, only_latest: bool) -> list[HeldJobs]:
    """Divides `words` among the clusters. If no job is named, all are returned, or the one with the latest job."""
    clusters = with_companions(name, or_ended=or_ended)
    if len(clusters) == 1 or "*" in words:
        return [HeldJobs(cluster, tuple(words)) for cluster in clusters]
    if group is not None:
        return [HeldJobs(holder_among(clusters, group), ())]
    if not words and only_latest:
        return [HeldJobs(LatestSubmission(name).cluster_with_job(clusters), ())]
    if not words:
        return [HeldJobs(cluster, ()) for cluster in clusters]
    found = [(_holder_of(word, clusters), word) for word in words]
    held = (HeldJobs(cluster, tuple(word for owner, word in found if owner is cluster)) for cluster in clusters)
    return [one for one in held if one.words]


def holder(name: str, word: str | int | None, *, or_ended: bool) -> Cluster:
    """Returns the cluster that holds one job, or with None the latest."""
    return holders(name, () if word is None else (str(word),), None, or_ended=or_ended, only_latest=True)[0].cluster


def unfinished_jobs(clusters: Sequence[Cluster], reporter: Reporter) -> list[HeldJobs]:
    """Returns the ids of the jobs that are unfinished now, for each of these clusters that has any."""

    def ask(cluster: Cluster) -> HeldJobs:
        with Session(cluster) as session:
            jobs = list_jobs(session, ListJobs(finished_limit=0), reporter).jobs
        return HeldJobs(cluster, tuple(str(job.job_id) for job in jobs))

    return [held for held in do_each(ask, clusters) if held.words]


def _holder_of(word: str, clusters: Sequence[Cluster]) -> Cluster:
    """A name stands for the latest job that has it."""
    if all(map(is_job_id, ends := word.split("-", 1))):
        return holder_among(clusters, int(ends[0]))

    def submitted_at(cluster: Cluster) -> float:
        with Session(cluster) as session:
            jobs = list_jobs(session, ListJobs(), Reporter()).jobs
        return max((job.submitted_at for job in jobs if job.name == word), default=0)

    times = do_each(submitted_at, clusters)
    return clusters[times.index(max(times))]
