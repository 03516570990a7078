"""Lists and cancels a cluster's jobs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import structs

from sky.model.cluster import Cluster, digest_of_roster
from sky.model.errors import HostUnreachableError, JobNotFoundError, SkyError
from sky.model.jobs import Job
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus, JobStatus
from sky.protocol.messages import Cancel, Jobs, ListJobs
from sky.remote.history import completed, derive_records, saved_jobs
from sky.remote.session import Session
from sky.state.lookup import cluster_by_id, earlier_cluster, reference

_NAMED_ONE_BY_ONE = 10
RECENT = 50


def only_history_is_left(cluster: Cluster) -> bool:
    """Whether the cluster has no head to ask, so that its jobs are read from the client's saved copy."""
    return cluster.status == ClusterStatus.ENDED or not cluster.nodes


def require_off(cluster: Cluster, silence: HostUnreachableError, reporter: Reporter) -> Cluster:
    """Returns a cluster that did not answer if it has stopped or ended. Otherwise raises `silence`."""
    if cluster.offer.is_ephemeral and not cluster.status.is_off:
        from sky.operations.clusters.observe import refresh  # A head that answers spares loading the providers.

        cluster = refresh(cluster, reporter)
    if not cluster.status.is_off:
        raise silence
    reporter.note(f"Cluster {cluster.name} is {status_with_reason(cluster)}, so this is what was last saved of it.")
    return cluster


def status_with_reason(cluster: Cluster) -> str:
    """Pods end for reasons that the user has not seen."""
    return f"{cluster.status} ({cluster.reason})" if cluster.offer.in_pods and cluster.reason else cluster.status


def _has_just_lost_allocation(session: Session) -> bool:
    """Asks the site. If the allocation has ended, its jobs are given their final states."""
    if not session.cluster.offer.in_allocation or session.cluster.status.is_off:
        return False
    from sky.operations.clusters.observe import refresh  # A head that answers spares loading the providers.

    session.cluster = refresh(cluster_by_id(session.cluster.id), Reporter())
    return session.cluster.status.is_off


def check_pods_of(jobs: list[Job], cluster: Cluster) -> None:
    """Asks Kubernetes if a running job cannot be seen. The head then hears of any pod that has gone."""
    running = (job for job in jobs if job.status in (JobStatus.RUNNING, JobStatus.SETTING_UP))
    if cluster.offer.in_pods and len(cluster.nodes) > 1 and any(job.reason for job in running):
        from sky.operations.clusters.observe import refresh  # Healthy jobs spare loading the providers.

        refresh(cluster_by_id(cluster.id), Reporter())


def fall_back_on_history(session: Session, silence: HostUnreachableError, reporter: Reporter) -> None:
    """Makes the session read saved history from now on, if its cluster is off. Otherwise raises `silence`."""
    session.cluster = structs.replace(require_off(session.cluster, silence, reporter), nodes=())


def pointer_to_earlier(cluster: Cluster) -> str | None:
    """Tells the user how to reach the jobs of the cluster that had this name before."""
    if earlier := earlier_cluster(cluster):
        return f"An earlier cluster had this name: `sky queue {reference(earlier)}`; see `sky history`."
    return None


def with_pointer_to_earlier(error: JobNotFoundError, cluster: Cluster) -> JobNotFoundError:
    pointer = pointer_to_earlier(cluster)
    return JobNotFoundError(f"{error} {pointer}") if pointer else error


def list_jobs(session: Session, request: ListJobs, reporter: Reporter) -> Jobs:
    try:
        return _list_jobs(session, request, reporter)
    except JobNotFoundError as error:
        raise with_pointer_to_earlier(error, session.cluster) from None


def _list_jobs(session: Session, request: ListJobs, reporter: Reporter) -> Jobs:
    if not only_history_is_left(session.cluster):
        try:
            listing = session.call(request, Jobs)
            if listing.is_stale and _has_just_lost_allocation(session):
                listing = session.call(request, Jobs)
            check_pods_of(listing.jobs, session.cluster)
            return _with_end_of_allocation(listing, session.cluster)
        except HostUnreachableError as error:
            fall_back_on_history(session, error, reporter)
    return saved_jobs(session.cluster, request)


def _with_end_of_allocation(listing: Jobs, cluster: Cluster) -> Jobs:
    """The login node cannot know that the allocation for which these jobs wait has ended."""
    if not (cluster.offer.in_allocation and cluster.status == ClusterStatus.STOPPED):
        return listing
    reason = f"waits for `sky start {cluster.name}`, since its allocation has ended; `sky status` says why"
    jobs = [structs.replace(job, reason=reason) if job.status == JobStatus.PENDING else job for job in listing.jobs]
    return structs.replace(listing, jobs=jobs)


def with_hosts_and_users(session: Session, jobs: list[Job]) -> list[Job]:
    """Fills in what release 1 did not record of the jobs that it ran."""
    return jobs if only_history_is_left(session.cluster) else completed(jobs, derive_records(session, jobs))


def cancel(session: Session, request: Cancel, reporter: Reporter) -> Jobs:
    """Returns once the jobs' processes are gone, or warns of each job that the head could not end.

    A job that had ended stays as it was.
    """
    reporter.step(f"Cancelling on {session.cluster.name}")
    listing = session.call(request, Jobs)
    unended = [job for job in listing.jobs if not job.status.is_final]
    for job in unended[:_NAMED_ONE_BY_ONE]:
        reason = (job.reason or "its processes have not been seen to end").rstrip(".")
        reporter.warn(
            f"Job {job.job_id} is still {job.status}: {reason}. It stays marked for cancelling; "
            f"`sky wait {session.cluster.name} {job.job_id}` waits for its end."
        )
    if len(unended) > _NAMED_ONE_BY_ONE:
        reporter.warn(f"{len(unended) - _NAMED_ONE_BY_ONE} more jobs have not ended either.")
    return listing


def find_job(session: Session, job_id: int | None, reporter: Reporter) -> Job:
    """Returns the job with this id, or with no id the latest."""
    request = ListJobs(finished_limit=1) if job_id is None else ListJobs((job_id,))
    if jobs := list_jobs(session, request, reporter).jobs:
        return jobs[0]
    raise with_pointer_to_earlier(JobNotFoundError(f"Cluster {session.cluster.name} has no jobs yet."), session.cluster)


class JobFilter(NamedTuple):
    group: int | None = None
    name: str | None = None  # This is a name or a glob.
    states: frozenset[JobStatus] = frozenset(JobStatus)

    def admits(self, job: Job) -> bool:
        if job.status not in self.states:
            return False
        return self.name is None or self.name == job.name or fnmatchcase(job.name or "", self.name)


class QueueRow(NamedTuple):
    """One row of a queue: a lone job, or points of one sweep."""

    jobs: list[Job]  # The newest is first. A large sweep may list only some, but always its first and its last.
    counts: dict[JobStatus, int]  # These count all the jobs that the row stands for.

    @property
    def size(self) -> int:
        return sum(self.counts.values())


class Overview(NamedTuple):
    entries: list[QueueRow]
    left_out: int = 0  # This many finished jobs are older than the entries.


def matching_jobs(session: Session, which: JobFilter, reporter: Reporter, limit: int | None = None) -> list[Job]:
    """Returns every job that the filter admits, however old, or only the newest `limit`. The newest is first."""
    finished_limit = limit if which == JobFilter() else None
    if not any(state.is_final for state in which.states):
        finished_limit = 0
    listing = list_jobs(session, ListJobs(group=which.group, finished_limit=finished_limit), reporter)
    _follow_other_clients(session.cluster, listing, reporter)
    return with_hosts_and_users(session, list(filter(which.admits, listing.jobs))[:limit])


def _follow_other_clients(cluster: Cluster, listing: Jobs, reporter: Reporter) -> None:
    """Updates the record of a pool's cluster if its head shows that it was stopped, started or given other hosts."""
    is_up = cluster.status == ClusterStatus.UP
    if listing.is_running is None or not cluster.offer.roster or not (is_up or cluster.status == ClusterStatus.STOPPED):
        return
    if listing.is_running != is_up or listing.roster_digest not in (0, digest_of_roster(cluster.offer.roster)):
        from sky.operations.clusters.observe import refresh  # A record that is current spares loading the providers.

        with suppress(SkyError):  # The jobs have been read by now.
            found = refresh(cluster_by_id(cluster.id), reporter)
            if found.status != cluster.status:
                reporter.note(f"Cluster {found.name} is {found.status}{f': {found.reason}' if found.reason else ''}.")


def fold_sweeps(jobs: Sequence[Job], *, over: int = 1) -> list[QueueRow]:
    """Gives each job an entry, except that the points of a sweep share one if there are more than `over`."""
    submissions: dict[int, list[Job]] = {}
    for job in jobs:
        submissions.setdefault(job.group or job.job_id, []).append(job)
    parts: list[list[Job]] = []
    for points in submissions.values():
        parts += [points] if len(points) > over else [[job] for job in points]
    return [QueueRow(part, Counter(job.status for job in part)) for part in parts]


def keep_recent(entries: Sequence[QueueRow]) -> Overview:
    """Keeps the entries that are unfinished, and the newest of the others."""
    finished = [entry for entry in entries if all(state.is_final for state in entry.counts)]
    dropped = {entry.jobs[0].job_id: entry.size for entry in finished[RECENT:]}
    return Overview([entry for entry in entries if entry.jobs[0].job_id not in dropped], sum(dropped.values()))


def recent_jobs(session: Session, reporter: Reporter) -> Overview:
    """Returns the unfinished jobs and the latest others, with each sweep counted whole but not fetched whole."""
    if not session.cluster.runs_release_1:
        listing = list_jobs(session, ListJobs(finished_limit=RECENT, folds_sweeps=True), reporter)
        _follow_other_clients(session.cluster, listing, reporter)
        if not only_history_is_left(session.cluster):
            rows = fold_sweeps(with_hosts_and_users(session, listing.jobs))
            rows = [QueueRow(row.jobs, listing.counts.get(row.jobs[-1].job_id, row.counts)) for row in rows]
            return Overview(rows, listing.left_out)
    # Saved history and a head of release 1 can only list every job.
    recent = keep_recent(fold_sweeps(list_jobs(session, ListJobs(), reporter).jobs))
    jobs = with_hosts_and_users(session, [job for row in recent.entries for job in row.jobs])
    return Overview(fold_sweeps(jobs), recent.left_out)


def named_jobs(session: Session, words: Sequence[str], reporter: Reporter) -> list[Job]:
    """Returns the jobs that these ids, ranges of ids and names stand for, each once, in the order given.

    A name stands for the latest job that has it, or for that job's whole sweep.
    """
    if all(map(is_job_id, words)):
        return list_jobs(session, ListJobs(tuple(dict.fromkeys(map(int, words)))), reporter).jobs
    jobs = list_jobs(session, ListJobs(), reporter).jobs
    try:
        return list({job.job_id: job for word in words for job in _meant_by(word, jobs, reporter)}.values())
    except JobNotFoundError as error:
        raise with_pointer_to_earlier(error, session.cluster) from None


def is_job_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 19


def _meant_by(word: str, jobs: list[Job], reporter: Reporter) -> list[Job]:
    if not is_job_id(word) and (named := fold_sweeps([job for job in jobs if job.name == word])):
        if earlier := sum(entry.size for entry in named[1:]):
            reporter.note(f"This is the latest named {word}; `sky queue --name` lists the {earlier} earlier too.")
        return named[0].jobs[::-1]
    low, dash, high = word.partition("-")
    if is_job_id(low) and is_job_id(high := high if dash else low):
        found = [job for job in reversed(jobs) if int(low) <= job.job_id <= int(high)]
        if found and len(found) == int(high) - int(low) + 1:
            return found
    raise JobNotFoundError(f"The cluster has no job {word!r}; `sky queue` lists the ids and names of its jobs.")
