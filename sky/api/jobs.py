"""The calls that queue jobs, follow them and end them, on a cluster or under a controller."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from msgspec import structs

from sky.api.arguments import (
    Duration,
    FilePath,
    checked,
    cluster_named,
    fitted,
    seconds,
    texts,
    within,
)
from sky.api.output import binary_output
from sky.api.reporter import LogReporter, log
from sky.api.results import DryRun, Job, JobRecord, ManagedJob, Rows, Submission, rows_of
from sky.api.task import AnyTask, Dag, read_task, tasks_in_order
from sky.model.errors import InvalidInputError, JobNotFoundError, SkyError
from sky.model.resources import Autostop
from sky.model.states import JobStatus
from sky.model.task import Pipeline
from sky.model.units import parse_gib
from sky.operations.clusters.autostop import require_possible, set_autostop
from sky.operations.jobs import logs as following
from sky.operations.jobs import queue as jobs
from sky.operations.jobs import records
from sky.operations.jobs.fit import cluster_for_job, demands_of, require_fit
from sky.operations.jobs.holders import holders
from sky.operations.jobs.submit import exec_task
from sky.operations.managed import listing as managed
from sky.operations.managed.host import controller_name
from sky.operations.managed.submit import submit as submit_managed
from sky.protocol.messages import Cancel, Follow, ListJobs
from sky.remote.session import Session
from sky.state import home
from sky.state.lookup import get_cluster, with_companions
from sky.task import options
from sky.task.decode import Scalar, parsed
from sky.task.load import require_runnable

OneJob = int | str | Submission | Job | JobRecord | ManagedJob
JobIds = OneJob | Iterable[OneJob]

_LARGEST_ID = 10**15


class _Ids(tuple[int, ...]):
    """Job ids that remember the clusters of the submissions that they came from."""

    clusters: frozenset[str] = frozenset()

    def on(self, cluster: str) -> Self:
        if others := self.clusters - {cluster, cluster.partition("@")[0]}:
            raise InvalidInputError(f"These jobs belong to cluster {min(others)}, not to {cluster}.")
        return self


def job_ids_in(given: object, name: str) -> _Ids:
    """Returns each id once, from any mix of ids, lists, submissions and jobs."""
    found: dict[int, None] = {}
    clusters: set[str] = set()

    def add(item: object) -> None:
        if isinstance(item, Submission | JobRecord):
            clusters.add(item.cluster.partition("@")[0])
        clusters.update(getattr(item, "clusters", ()))
        if isinstance(item, Submission):
            found.update(dict.fromkeys(item.job_ids))
        elif isinstance(item, Job | JobRecord | ManagedJob):
            found[item.job_id] = None
        elif isinstance(item, Iterable) and not isinstance(item, str | bytes | Mapping):
            for part in item:
                add(part)
        else:
            job_id = int(item) if isinstance(item, str) and jobs.is_job_id(item) else fitted(item, int, name)
            within(job_id, name, 0, _LARGEST_ID)
            found[job_id] = None
        if len(found) > 10 * options.POINTS_LIMIT:
            raise InvalidInputError(f"{name} takes at most {10 * options.POINTS_LIMIT:,} jobs.")

    add(() if given is None else given)
    ids = _Ids(found)
    ids.clusters = frozenset(clusters)
    return ids


def only_job(ids: Sequence[int], name: str) -> int:
    if len(ids) != 1:
        raise InvalidInputError(f"{name} must name one job, and it names {len(ids)}. Give one id.")
    return ids[0]


def _named_jobs(
    cluster: str | Submission | None, cluster_name: str | None, given: Sequence[object], name: str
) -> tuple[str, _Ids | None]:
    """Returns the cluster, and the ids or None if none were asked for. A submission alone gives both."""
    if isinstance(cluster, Submission):
        cluster, given = cluster.cluster, [cluster, *given]
    cluster = cluster_named(cluster, cluster_name)
    named = [item for item in given if item is not None]
    return cluster, job_ids_in(named, name).on(cluster) if named else None


class Queueing(options.Queueing, frozen=True, kw_only=True):
    """How a job is queued. A duration is seconds, a timedelta, or text such as `2h`."""

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            priority: int | None = None,
            time_limit: Duration | None = None,
            retries: int = 0,
            after: JobIds | None = (),
            sweep: Mapping[str, Iterable[object]] | None = None,
            max_parallel: int | None = None,
            gpu_memory_gib: float | str | None = None,
            grace_period: Duration | None = None,
            after_any: JobIds | None = (),
            hosts: str | Sequence[str] = (),
            exclude_hosts: str | Sequence[str] = (),
            preemptible: bool = False,
            on_end: str | None = None,
            enforce_limits: bool | None = None,
        ) -> None: ...

    def __post_init__(self) -> None:
        def given(name: str, hint: object) -> Any:
            return fitted(getattr(self, name), hint, f"Queueing: {name}")

        values: dict[str, object] = {name: given(name, int | None) for name in ("priority", "max_parallel")}
        values |= {name: seconds(given(name, Duration | None), name) for name in ("time_limit", "grace_period")}
        values["retries"] = given("retries", int)
        if isinstance(memory := given("gpu_memory_gib", float | str | None), str):
            memory = parsed(Scalar(where="Queueing", text=memory), "gpu_memory_gib", parse_gib)
        values["gpu_memory_gib"] = memory
        for name in ("after", "after_any"):
            ids, was_list = job_ids_in(getattr(self, name), f"Queueing: {name}"), type(getattr(self, name)) is list
            # Plain ids stay the plain list or tuple that they were.
            values[name] = ids if ids.clusters else list(ids) if was_list else tuple(ids)
        for name in ("hosts", "exclude_hosts"):
            hosts = given(name, str | Sequence[str])
            values[name] = options.parse_hosts([hosts] if isinstance(hosts, str) else hosts)
        values["preemptible"] = given("preemptible", bool)
        values["on_end"] = given("on_end", str | None)
        values["enforce_limits"] = None if self.enforce_limits is None else given("enforce_limits", bool)
        sweep = given("sweep", Mapping | None) or {}
        values["sweep"] = {fitted(name, str, "Queueing: a name in sweep"): _axis(name, sweep[name]) for name in sweep}
        for name, value in values.items():
            structs.force_setattr(self, name, value)


def _axis(name: str, values: object) -> Sequence[object]:
    values = fitted(values, Iterable, f"Queueing: sweep[{name!r}]")
    return values if isinstance(values, Sequence) else list(islice(values, options.POINTS_LIMIT + 1))


def queueing_on(cluster: str, queueing: Queueing | None) -> options.Queueing:
    # An older msgspec does not run __post_init__ in `replace`, so the values are converted once more.
    queueing = Queueing(**structs.asdict(queueing)) if queueing else Queueing()
    after = job_ids_in(queueing.after, "Queueing: after").on(cluster)
    after_any = job_ids_in(queueing.after_any, "Queueing: after_any").on(cluster)
    return structs.replace(options.Queueing(**structs.asdict(queueing)), after=tuple(after), after_any=tuple(after_any))


@checked
def exec(
    task: AnyTask,
    cluster: str | None = None,
    dryrun: bool = False,
    down: bool = False,
    *,
    queueing: Queueing | None = None,
    cluster_name: str | None = None,
) -> Submission:
    """Queue the task on a cluster that is up, without its mounts and setup. It does not wait for the job.

    With `down`, the cluster terminates once it is idle. `dryrun` only checks that the task fits.
    """
    name, read, reporter = cluster_named(cluster, cluster_name), read_task(task), LogReporter()
    found, how = get_cluster(name), queueing_on(name, queueing)
    autodown = Autostop(idle_minutes=0, down=True) if down else None
    require_possible(found, autodown)
    if dryrun:
        how.points()
        require_runnable(structs.replace(read, file_mounts={}, bucket_mounts={}))
        require_fit(cluster_for_job(found, read, how, reporter), demands_of(read, how), read.num_nodes)
        return DryRun(name, ())
    with Session(found) as session:
        submission = Submission(name, exec_task(session, read, how, "sky.exec(...)", reporter).job_ids)
    if autodown:
        try:
            for one in with_companions(name):
                set_autostop(one.name, autodown, reporter)
        except SkyError as error:
            raise SkyError(f"Job {submission.job_id} is queued, but {name} will not terminate. {error}") from error
    return submission


@checked
def queue(
    cluster: str | None = None, skip_finished: bool = False, all_users: bool = False, *, cluster_name: str | None = None
) -> Rows[Job]:
    """Return the cluster's jobs, the newest first. Every user's jobs are listed, whatever `all_users` says."""
    request = ListJobs(finished_limit=0 if skip_finished else None)
    found = _from_each(cluster_named(cluster, cluster_name), None, lambda session, _: _listed(session, request))
    return Rows(found)


def _session(cluster: str, ids: Sequence[int] | None, *, or_ended: bool = True) -> Session:
    """Connects to the cluster, or to the companion that holds these jobs or the latest one."""
    first, *others = holders(cluster, tuple(map(str, ids or ())), None, or_ended=or_ended, only_latest=True)
    if others:
        names = f"{first.cluster.name} and {others[0].cluster.name}"
        raise InvalidInputError(f"These jobs are in the queues of {names}. Make one call for each.")
    return Session(first.cluster)


def _from_each(
    cluster: str,
    ids: Sequence[int] | None,
    ask: Callable[[Session, tuple[int, ...]], Iterable[Job]],
    *,
    or_ended: bool = True,
) -> list[Job]:
    """Asks each of the cluster and its companions that holds some of these jobs, or with no ids all of them."""
    found: list[Job] = []
    for holder, words in holders(cluster, tuple(map(str, ids or ())), None, or_ended=or_ended, only_latest=False):
        with Session(holder) as session:
            found += ask(session, tuple(map(int, words)))
    return found


def _listed(session: Session, request: ListJobs) -> Rows[Job]:
    return rows_of(Job, jobs.with_hosts_and_users(session, jobs.list_jobs(session, request, LogReporter()).jobs))


@checked
def job_status(cluster_name: str | Submission, job_ids: JobIds | None = None) -> dict[int | None, JobStatus | None]:
    """Return the status of each job, or of the latest. That of a job that does not exist is None."""
    name, ids = _named_jobs(cluster_name, None, [job_ids], "sky.job_status: job_ids")
    if ids is None:
        with _session(name, None) as session:
            latest = jobs.list_jobs(session, ListJobs(finished_limit=1), LogReporter()).jobs
        return {latest[0].job_id: latest[0].status} if latest else {None: None}

    def existing(session: Session, wanted: tuple[int, ...]) -> Rows[Job]:
        try:
            return _listed(session, ListJobs(wanted)) if wanted else Rows()
        except JobNotFoundError:
            return _listed(session, ListJobs())

    statuses = {job.job_id: job.status for job in _from_each(name, ids, existing)}
    return {job_id: statuses.get(job_id) for job_id in ids}


@checked
def show(cluster: str | Submission, job_id: OneJob | None = None) -> JobRecord:
    """Return the record of a job, or of the latest: its command, variables, code, hosts, usage and metrics."""
    name, ids = _named_jobs(cluster, None, [job_id], "sky.show: job_id")
    with _session(name, ids) as session:
        wanted = None if ids is None else only_job(ids, "sky.show: job_id")
        return JobRecord._of(records.show(session, wanted, LogReporter()))


@checked
def logs(
    cluster: str | Submission,
    job_id: JobIds | None = None,
    *,
    follow: bool = True,
    tail: int | None = None,
    output: Any = None,
) -> Job:
    """Write the output of jobs, or of the latest, to the open file `output` or to stdout, until they end if `follow`.

    Returns the job. Of several, it returns the first that did not succeed, or else the last.
    """
    name, ids = _named_jobs(cluster, None, [job_id], "sky.logs: job_id")
    within(tail, "tail", 0)
    out, reporter = binary_output(output, "sky.logs: output"), LogReporter()
    with _session(name, ids) as session:
        if ids is None or len(ids) == 1:
            request = Follow(ids[0] if ids else None, until_end=follow, tail=tail)
            return Job._of(following.write_log(session, request, out, reporter))
        if not ids:
            raise JobNotFoundError("There is no log to show: the submission or the list holds no job.")
        listed = sorted(jobs.list_jobs(session, ListJobs(tuple(ids)), reporter).jobs, key=lambda job: job.job_id)
        ended = following.write_logs(session, listed, out, reporter, follow=follow, tail=tail)
    return Job._of(next((job for job in ended if job.status != JobStatus.SUCCEEDED), ended[-1]))


@checked
def tail_logs(
    cluster_name: str | Submission,
    job_id: JobIds | None = None,
    follow: bool = True,
    tail: int | None = 0,
    output_stream: Any = None,
) -> int:
    """Do what `logs` does, and return the exit code of `sky logs`. A `tail` of 0 gives the whole log."""
    output = binary_output(output_stream, "sky.tail_logs: output_stream", is_text=True)
    try:
        return logs(cluster_name, job_id, follow=follow, tail=tail or None, output=output).status.exit_code
    except JobNotFoundError as error:
        log.warning("%s", error)
        return error.exit_code


@checked
def download_logs(
    cluster_name: str | Submission, job_ids: JobIds | None = None, local_dir: FilePath | None = None
) -> dict[str, str]:
    """Save what each job, or the latest, has printed as `run.log` in a folder of its own. Returns the folders by id."""
    name, ids = _named_jobs(cluster_name, None, [job_ids], "sky.download_logs: job_ids")
    root = home.folder("downloads") if local_dir is None else os.path.abspath(os.path.expanduser(local_dir))
    folders = {}
    with _session(name, ids) as session:
        for job_id in (None,) if ids is None else ids:
            job = jobs.find_job(session, job_id, LogReporter())
            folder = folders[str(job.job_id)] = f"{root}/{session.cluster.folder_name}/{job.job_id}"
            with _new_log(folder) as out:
                following.write_log(session, Follow(job.job_id, until_end=False), out, LogReporter())
    return folders


def _new_log(folder: str) -> Any:
    try:
        os.makedirs(folder, exist_ok=True)
        return open(f"{folder}/run.log", "wb")
    except OSError as error:
        raise SkyError(f"Cannot write in {folder}: {error.strerror}. Choose another local_dir.") from None


@checked
def cancel(
    cluster: str | Submission | None = None,
    *ids_or_jobs: JobIds,
    all: bool = False,
    all_users: bool = False,
    job_ids: JobIds | None = None,
    cluster_name: str | None = None,
) -> Rows[Job]:
    """Cancel these jobs, or those of all users, and wait until their processes are gone.

    A job whose node is silent comes back unfinished, with a warning and its `reason`.
    """
    name, ids = _named_jobs(cluster, cluster_name, [*ids_or_jobs, job_ids], "sky.cancel: job_ids")
    everything = all or (all_users and ids is None)
    if bool(ids) if everything else ids is None:
        raise InvalidInputError("Give the ids of the jobs to cancel, or all=True.")

    def cancel_there(session: Session, wanted: tuple[int, ...]) -> Rows[Job]:
        if not (wanted or everything):
            return Rows()
        return rows_of(Job, jobs.cancel(session, Cancel(wanted, everything=everything), LogReporter()).jobs)

    return Rows(_from_each(name, ids, cancel_there, or_ended=False))


@checked
def wait(cluster: str | Submission, *job_ids: JobIds, timeout: Duration | None = None) -> Rows[Job]:
    """Wait for these jobs, or for all that are unfinished, for at most `timeout`. Returns them as they then are."""
    name, ids = _named_jobs(cluster, None, job_ids, "sky.wait: job_ids")
    limit, began = seconds(timeout, "timeout"), time.monotonic()

    def wait_there(session: Session, wanted: tuple[int, ...]) -> Rows[Job]:
        if not wanted:
            return Rows()
        left = None if limit is None else max(0.0, began + limit - time.monotonic())
        following.wait(session, ListJobs(wanted), left, LogReporter())
        return _listed(session, ListJobs(wanted))

    wanted = [job.job_id for job in queue(name, skip_finished=True)] if ids is None else ids
    return Rows(_from_each(name, wanted, wait_there))


@checked
def rerun(
    cluster: str | Submission,
    job_id: OneJob | None = None,
    *,
    secrets: Mapping[str, str] | None = None,
    only: bool = False,
) -> Submission:
    """Queue again what failed or was cancelled of this job or its sweep, which may be nothing.

    With `only`, queue just this job again, whatever its outcome.
    """
    name, ids = _named_jobs(cluster, None, [job_id], "sky.rerun: job_id")
    # Any job of a sweep stands for all of it.
    first = only_job((ids or ()) if only else (ids or ())[:1], "sky.rerun: job_id")
    values = dict(zip(texts(secrets or {}, "secrets"), texts((secrets or {}).values(), "secrets"), strict=True))
    scope = records.RerunScope.JOB if only else records.RerunScope.FAILURES
    with _session(name, [first], or_ended=False) as session:
        return Submission(name, records.rerun(session, first, scope, values, LogReporter()).job_ids)


@checked
def jobs_launch(
    *tasks: AnyTask,
    name: str | None = None,
    max_cost: float | None = None,
    yes: bool = False,
    queueing: Queueing | None = None,
) -> int:
    """Start a managed job of these tasks, one after another, and return its id. Paid machines need `yes`.

    A sweep has a managed job for each point, with ids that follow the one returned.
    """
    return launch_managed(tasks, name, max_cost, yes, queueing)[0]


def launch_managed(
    tasks: Sequence[AnyTask], name: str | None, max_cost: float | None, yes: bool, queueing: Queueing | None
) -> tuple[int, ...]:
    if not tasks:
        raise InvalidInputError("Give at least one task.")
    if max_cost is not None and not max_cost >= 0:
        raise InvalidInputError(f"max_cost must be a number of dollars, 0 or more, not {max_cost}.")
    chain = [task for given in tasks for task in (tasks_in_order(given) if isinstance(given, Dag) else [given])]
    pipeline = Pipeline(name=name or tasks[0].name, tasks=tuple(map(read_task, chain)))
    return submit_managed(pipeline, queueing_on(controller_name(), queueing), max_cost, LogReporter(yes))


@checked
def jobs_queue() -> Rows[ManagedJob]:
    """Return the managed jobs, the newest first."""
    return rows_of(ManagedJob, managed.list_managed(LogReporter()))


@checked
def jobs_logs(
    job_id: OneJob | None = None, *, follow: bool = True, tail: int | None = None, output: Any = None
) -> ManagedJob:
    """Write the output of every attempt, until the job ends if `follow`. Returns the job."""
    wanted = None if job_id is None else only_job(job_ids_in(job_id, "sky.jobs_logs: job_id"), "job_id")
    within(tail, "tail", 0)
    wanted = managed.find_managed(wanted, None, LogReporter()).job_id
    request = Follow(wanted, until_end=follow, tail=tail)
    return ManagedJob._of(
        managed.write_managed_log(request, binary_output(output, "sky.jobs_logs: output"), LogReporter())
    )


@checked
def jobs_cancel(*job_ids: JobIds) -> Rows[ManagedJob]:
    """Cancel managed jobs, and wait until their clusters are released."""
    ids = job_ids_in(job_ids, "sky.jobs_cancel: job_ids").on(controller_name())
    known = [managed.find_managed(job_id, None, LogReporter()).job_id for job_id in ids]
    return rows_of(ManagedJob, managed.cancel_managed(known, LogReporter()))
