"""What the page can do to jobs, clusters and hosts. Each action is the operation of the command that it names."""

from typing import Annotated

from msgspec import Meta, Struct

from sky.dashboard.fleet import Fleet
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotFoundError, InvalidInputError
from sky.model.jobs import as_ranges
from sky.model.reporter import Reporter
from sky.model.states import JobStatus
from sky.operations.jobs.queue import cancel
from sky.operations.jobs.records import RerunScope, rerun
from sky.operations.managed.listing import cancel_managed
from sky.protocol.messages import Cancel, JobCounts
from sky.remote.parallel import do_each
from sky.remote.session import Session
from sky.state.lookup import get_cluster, matching_clusters

_RESULT_SECONDS = 0.5  # The reply waits this long for a poll, so that the page's next request shows the result.
JobId = Annotated[int, Meta(ge=1, le=1 << 60)]


class _OnCluster(Struct, tag_field="action", forbid_unknown_fields=True, kw_only=True):
    cluster: str
    cluster_id: str  # The user confirmed the action for this cluster, and not for a later one of the same name.


class CancelJobs(_OnCluster, tag="cancel"):
    job_id: JobId
    whole_sweep: bool = False


class RerunJobs(_OnCluster, tag="rerun"):
    job_id: JobId
    whole_sweep: bool = False  # The points that failed or were cancelled run again.
    secrets: dict[str, str] = {}


class StopCluster(_OnCluster, tag="stop"):
    pass


class EndCluster(_OnCluster, tag="down"):
    pass


class DrainHost(_OnCluster, tag="drain"):
    host: str


class ResumeHost(_OnCluster, tag="resume"):
    host: str


class CancelManaged(Struct, tag_field="action", tag="cancel-managed", forbid_unknown_fields=True):
    job_id: JobId
    whole_sweep: bool = False


Action = CancelJobs | RerunJobs | StopCluster | EndCluster | DrainHost | ResumeHost | CancelManaged


class Outcome(Struct):
    message: str
    notes: list[str] = []  # The command would have printed these too.
    job_ids: tuple[int, ...] = ()  # The action queued these jobs.


class _Notes(Reporter):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        self.lines.append(text)

    warn = note


class Actions:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.under_way: list[str] = []  # Each is the command that finishes a stop or a down.

    def run(self, action: Action) -> Outcome:
        notes = _Notes()
        try:
            if isinstance(action, CancelManaged):
                outcome = self._cancel_managed(action, notes)
            else:
                outcome = self._run_on(_confirmed_cluster(action), action, notes)
        finally:
            self._fleet.managed.poller.hurry()
            for watch in self._fleet.watches():
                if watch.cluster.name == getattr(action, "cluster", None):
                    watch.hurry(_RESULT_SECONDS)
        return Outcome(outcome.message, notes.lines, outcome.job_ids)

    def _run_on(self, cluster: Cluster, action: _OnCluster, reporter: Reporter) -> Outcome:
        if isinstance(action, CancelJobs):
            return _cancel(cluster, action, reporter)
        if isinstance(action, RerunJobs):
            return _rerun(cluster, action, reporter)
        if isinstance(action, DrainHost | ResumeHost):
            return _change_host(cluster, action, reporter)
        return self._tear_down(cluster.name, reporter, keeps_files=isinstance(action, StopCluster))

    def _tear_down(self, name: str, reporter: Reporter, *, keeps_files: bool) -> Outcome:
        # These load the providers, which the first paint need not wait for.
        from sky.operations.clusters.teardown import down, stop
        from sky.remote.ssh_entries import update_entries

        command = f"sky {'stop' if keeps_files else 'down'} {name}"
        self.under_way.append(command)
        try:
            names = [cluster.name for cluster in matching_clusters([name])]  # A name stands for its companions too.
            do_each(lambda one: (stop if keeps_files else down)(one, reporter), names)
        finally:
            self.under_way.remove(command)
            update_entries()
        return Outcome(f"Cluster {name} is {'stopped' if keeps_files else 'down'}.")

    def _cancel_managed(self, action: CancelManaged, reporter: Reporter) -> Outcome:
        managed = self._fleet.managed
        job = managed.job(action.job_id)
        sweep = [one for one in managed.jobs.values() if one.group == job.group] if job.group else [job]
        jobs = cancel_managed([one.job_id for one in (sweep if action.whole_sweep else [job])], reporter)
        if len(jobs) == 1:
            return Outcome(f"Managed job {job.job_id} is {jobs[0].status.lower()}.")
        return Outcome(f"{sum(one.status.is_final for one in jobs)} of {len(jobs)} managed jobs have ended.")


def _confirmed_cluster(action: _OnCluster) -> Cluster:
    cluster = get_cluster(action.cluster)
    if cluster.id != action.cluster_id:
        raise ClusterNotFoundError(f"Another cluster has the name {cluster.name} now, so nothing was done.")
    return cluster


def _cancel(cluster: Cluster, action: CancelJobs, reporter: Reporter) -> Outcome:
    is_brief = not cluster.runs_release_1
    request = Cancel(group=action.job_id, is_brief=is_brief) if action.whole_sweep else Cancel((action.job_id,))
    with Session(cluster) as session:
        listing = cancel(session, request, reporter)
    if action.whole_sweep:
        counts = next(iter(listing.counts.values()), JobCounts.of(listing.jobs).counts)
        return Outcome(f"The sweep has {counts.get(JobStatus.CANCELLED, 0)} cancelled jobs.")
    status = listing.jobs[0].status
    if status.is_final and status != JobStatus.CANCELLED:
        return Outcome(f"Job {action.job_id} had already ended: {status}.")
    return Outcome(f"Job {action.job_id} is {'cancelled' if status.is_final else 'being cancelled'}.")


def _rerun(cluster: Cluster, action: RerunJobs, reporter: Reporter) -> Outcome:
    scope = RerunScope.FAILURES if action.whole_sweep else RerunScope.JOB
    with Session(cluster) as session:
        job_ids = rerun(session, action.job_id, scope, action.secrets, reporter).job_ids
    if not job_ids:
        return Outcome("Nothing was queued, since no job of the sweep has failed or was cancelled.")
    return Outcome(f"Queued job{'s' * (len(job_ids) > 1)} {as_ranges(job_ids)}.", job_ids=job_ids[:1])


def _change_host(cluster: Cluster, action: DrainHost | ResumeHost, reporter: Reporter) -> Outcome:
    from sky.operations.clusters.hosts import drain_hosts, resume_hosts  # It loads the providers.

    provider, _, path = cluster.offer.infra.partition("/")
    if not (cluster.offer.is_pool and path):
        raise InvalidInputError(f"Cluster {cluster.name} is on {provider}, and only a pool's hosts can be drained.")
    pool = path.partition("/")[0]
    if isinstance(action, DrainHost):
        drain_hosts(pool, [action.host], reporter)
        return Outcome(f"{action.host} is drained. Its jobs finish, and no others start there.")
    resume_hosts(pool, [action.host], reporter)
    return Outcome(f"{action.host} takes jobs again.")
