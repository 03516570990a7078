"""Puts a task in a running cluster's queue."""

import os
import re
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, structs

from sky.model.cluster import Cluster, digest_of_roster
from sky.model.companions import companion_number, first_job_id, main_name
from sky.model.errors import ClusterNotUpError, HostUnreachableError, InvalidInputError, SkyError
from sky.model.host_names import names_in_cluster
from sky.model.jobs import Console, Job, JobSpec, ShellContext, UsagePolicy, as_ranges
from sky.model.reporter import Reporter
from sky.model.shell import encode_text
from sky.model.snapshot import Mount
from sky.model.states import ClusterStatus
from sky.model.task import Task, opening_of, run_script, setup_script, typed_run
from sky.operations.clusters.drift import warn_once_of_changed_config
from sky.operations.jobs.files import TaskFiles, gather_files, send_snapshot, tell_of_files, tell_of_unsent_edits
from sky.operations.jobs.fit import cluster_for_job, demands_of, require_fit
from sky.operations.jobs.notices import tell_of_container, tell_of_exec, tell_of_task, tell_of_wall_time
from sky.operations.jobs.release_1 import for_release_1
from sky.protocol.messages import (
    ChangeRoster,
    CheckMounts,
    Done,
    Jobs,
    ListJobs,
    NeedSnapshots,
    PutSnapshot,
    RosterStatus,
    Submit,
    Submitted,
)
from sky.protocol.wire import Wire
from sky.providers.registry import provider
from sky.remote.files.last_sent import LastSent
from sky.remote.session import ConnectionBrokeError, Session
from sky.state.cache import Notices
from sky.state.config import ClusterSettings, read_settings
from sky.state.home import user_name
from sky.state.lookup import record_command
from sky.task.load import require_runnable
from sky.task.options import Queueing

if TYPE_CHECKING:
    from sky.operations.jobs.images import TaskImages
    from sky.remote.files.snapshot import LocalSnapshot

# In an allocation these describe the login node or the scheduler's job, so the compute node's own values stand.
_OF_THE_LOGIN_NODE = re.compile(
    rb"(SLURM|SLURMD|LSB|LSF|LS|PMI|PMIX|SSH|DBUS|XDG_SESSION)_.*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    rb"|HOST|HOSTNAME|DISPLAY|TMPDIR|XDG_RUNTIME_DIR|KRB5CCNAME"
)
_umask_lock = threading.Lock()  # Two threads that read the umask at once would leave it changed.


class Submission(Struct, frozen=True):
    """The jobs that one launch or exec queued: one, one for each point of a sweep, or none."""

    cluster: str
    job_ids: tuple[int, ...]

    @property
    def job_id(self) -> int | None:
        return self.job_ids[0] if self.job_ids else None


class PreparedSubmission(NamedTuple):
    """A submission that is ready to be sent."""

    request: Submit
    files: TaskFiles
    with_buckets: Task | None = None  # A bucket's store may depend on the cluster, so buckets are resolved last.
    images: "TaskImages | None" = None  # Which image is used may depend on the cluster too.

    def with_spec(self, **changes: object) -> "PreparedSubmission":
        spec = structs.replace(self.request.spec, **changes)
        return self._replace(request=structs.replace(self.request, spec=spec))


def exec_task(
    session: Session,
    task: Task,
    queueing: Queueing,
    command: str,
    reporter: Reporter,
    flags: Collection[str] = (),
    call: "LocalSnapshot | None" = None,
    console: Console | None = None,
) -> Submission:
    """Queues a task's command on a running cluster.

    `flags` are the keys of the task that were typed as flags. `call` holds the files of a Python call.
    If the job goes to a companion of the cluster, the session is turned to that.
    """
    cluster = session.cluster
    if task.run is None:
        raise InvalidInputError(f"There is nothing to run. Give a command: sky exec {cluster.name} -- COMMAND")
    # An executor has chosen its cluster already.
    if call is None and (chosen := cluster_for_job(cluster, task, queueing, reporter)).id != cluster.id:
        session.close()
        cluster = session.cluster = chosen
    if cluster.status == ClusterStatus.STOPPED and not cluster.offer.is_ephemeral:
        from sky.operations.clusters.observe import refresh  # Another client may have started the cluster.

        cluster = session.cluster = refresh(cluster, reporter)
    if cluster.status == ClusterStatus.STOPPED:
        why = f" ({cluster.reason})" if cluster.reason else ""
        raise ClusterNotUpError(f"Cluster {cluster.name} is stopped{why}. Run `sky start {cluster.name}`.")
    tell_of_task(task, queueing, cluster, reporter)
    require_runnable(structs.replace(task, file_mounts={}, bucket_mounts={}))
    tell_of_exec(task, cluster, flags, reporter)
    session.connect()  # Logging in and reading the files take about as long, so they go side by side.
    prepared = pack_task(task, queueing_for(console, queueing), reporter, with_setup=False, with_mounts=False)
    if "image_id" in flags and not prepared.images:
        prepared = prepared.with_spec(leaves_container="once")
    if call:
        prepared.files.snapshots[call.id] = call
        prepared = prepared.with_spec(call=call.id)
    if console:
        prepared = prepared.with_spec(console=console)
    require_fit(cluster, prepared.request.spec.demands, task.num_nodes)
    try:
        submission = send(session, prepared, reporter)
    except ClusterNotUpError:
        if cluster.offer.roster:
            from sky.operations.clusters.observe import refresh  # Another client may have stopped the cluster.

            with suppress(SkyError):
                refresh(cluster, reporter)
        raise
    except HostUnreachableError as error:
        # An exec that succeeds need not load saved history.
        from sky.operations.jobs.queue import require_off, status_with_reason

        off = require_off(cluster, error, Reporter())
        status = status_with_reason(off)
        raise ClusterNotUpError(f"Cluster {off.name} is {status}. `sky launch -c {off.name}` starts it.") from None
    record_command(cluster, command)
    warn_once_of_changed_config(cluster, reporter)
    return submission


def pack_task(
    task: Task, queueing: Queueing, reporter: Reporter, *, with_setup: bool, with_mounts: bool
) -> PreparedSubmission:
    """Reads the task's files and builds its request, without contacting the cluster."""
    files = gather_files(task, reporter, with_mounts=with_mounts)
    settings = _job_settings(reporter)
    priorities = (queueing.priority, *(resources.priority for resources in task.resources), 0)
    spec = JobSpec(
        submission=os.urandom(16).hex(),
        name=_printable(task.name) if task.name else None,
        user=user_name(),
        script=run_script(task),
        arguments=tuple(map(encode_text, task.run)) if isinstance(task.run, tuple) else (),
        setup=setup_script(task) if with_setup else None,
        envs=_encoded(task.envs.items()),
        secret_names=tuple(task.secrets),
        demands=demands_of(task, queueing),
        num_nodes=task.num_nodes,
        snapshot=files.workdir,
        brought_files=files.workdir is not None,
        mounts=files.mounts,
        volumes=task.volumes if with_mounts else {},
        priority=next(priority for priority in priorities if priority is not None),
        time_limit=queueing.time_limit,
        retries=queueing.retries,
        after=tuple(queueing.after),
        max_parallel=queueing.max_parallel,
        framework=task.framework,
        activation=_activation(task) if task.framework else b"",
        command=typed_run(task),
        git_commit=files.git.commit,
        git_dirty=files.git.dirty,
        grace_seconds=settings.grace_period if queueing.grace_period is None else queueing.grace_period,
        log_limit=settings.log_limit,
        after_any=tuple(sorted(set(queueing.after_any) - set(queueing.after))),
        hosts=tuple(queueing.hosts),
        excluded_hosts=tuple(queueing.exclude_hosts),
        is_preemptible=queueing.preemptible,
        shares_busy_gpus=settings.share_busy_gpus and queueing.gpu_memory_gib is not None,
        on_end=_on_end(task, queueing, settings),
        usage_policy=_usage_policy(task, queueing, settings, reporter),
    )
    request = Submit(spec, _encoded(task.secrets.items()), queueing.points())
    with_buckets = task if with_mounts and task.bucket_mounts else None
    return PreparedSubmission(request, files, with_buckets, _images_of(task, is_launch=with_mounts))


def _images_of(task: Task, *, is_launch: bool) -> "TaskImages | None":
    if not any(resources.image_id for resources in task.resources):
        return None
    from sky.operations.jobs.images import TaskImages  # A job without an image need not load the providers.

    return TaskImages(task, is_launch=is_launch)


def queueing_for(console: Console | None, queueing: Queueing) -> Queueing:
    """Whoever sits at a job's terminal need not be told of its end, so it gets no default on_end."""
    is_interactive = console is not None and console.has_terminal
    return structs.replace(queueing, on_end="") if is_interactive and queueing.on_end is None else queueing


def _on_end(task: Task, queueing: Queueing, settings: ClusterSettings) -> bytes | None:
    """The default is not for a launch that only starts a cluster or sends files."""
    default = settings.on_end if task.run is not None or task.setup else None
    command = default if queueing.on_end is None else queueing.on_end
    return encode_text(command) if command and command.strip() else None


def _usage_policy(task: Task, queueing: Queueing, settings: ClusterSettings, reporter: Reporter) -> UsagePolicy | None:
    is_enforced = settings.enforce_limits if queueing.enforce_limits is None else queueing.enforce_limits
    # The half CPU that a job counts as by default is not a request, so it is never enforced.
    asks_for_cpus = all(resources.cpus and resources.cpus.value for resources in task.resources)
    asks_for_memory = any(demand.memory_gib for demand in demands_of(task, queueing))
    if queueing.enforce_limits and not (asks_for_cpus or asks_for_memory):
        reporter.warn("--enforce-limits has no effect without --cpus or --memory. Give one of them.")
    policy = UsagePolicy(
        idle_gpu_warning=settings.idle_gpu_warning,
        idle_gpu_limit=settings.idle_gpu_limit,
        ends_over_share=settings.end_over_share,
        enforces_memory=is_enforced and asks_for_memory,
        enforces_cpus=is_enforced and asks_for_cpus,
    )
    return None if policy == UsagePolicy() else policy


def _job_settings(reporter: Reporter) -> ClusterSettings:
    """A mistake in config.yaml does not keep a job from a cluster that is already running."""
    try:
        return read_settings()
    except InvalidInputError as error:
        reporter.warn(f"{str(error).rstrip('.')}. Until then, jobs get the default settings of `clusters`.")
        return ClusterSettings()


def _activation(task: Task) -> bytes:
    """Returns the opening lines of the command that set up its environment, which a framework's daemons need too."""
    opening = opening_of(task.run) if isinstance(task.run, str) else ""
    return run_script(structs.replace(task, run=opening)) or b""


def _encoded(variables: Iterable[tuple[str, str]]) -> dict[bytes, bytes]:
    return {encode_text(name): encode_text(value) for name, value in variables}


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def send(session: Session, prepared: PreparedSubmission, reporter: Reporter) -> Submission:
    """Queues the job, and uploads whatever files the head lacks."""
    try:
        return _send(session, prepared, reporter)
    except ClusterNotUpError:
        if session.cluster.status != ClusterStatus.PENDING:
            raise
    from sky.operations.clusters.allocation import require_allocation  # A usual exec need not load the providers.

    # The allocation has just begun: it is too late to stage the job, and too soon for the head to take it.
    session.close()
    session.cluster = require_allocation(session.cluster, reporter)
    return _send(session, prepared, reporter)


def _send(session: Session, prepared: PreparedSubmission, reporter: Reporter) -> Submission:
    cluster, files, spec = session.cluster, prepared.files, prepared.request.spec
    if cluster.offer.is_ephemeral:
        from sky.remote.history import note_submission  # An exec on any other cluster need not load it.

        note_submission(cluster)
    if prepared.images:
        container = prepared.images.deliver(session, reporter, is_managed=spec.takes_notice)
        spec = structs.replace(spec, container=container)
    if spec.volumes and cluster.offer.is_ephemeral:
        if why := provider(cluster.offer.provider).why_no_volumes():
            raise InvalidInputError(f"{cluster.name}: {why}")
        spec = structs.replace(spec, volumes={})  # The provider has mounted them.
    elif spec.volumes:
        from sky.remote.volumes import record_volumes  # An exec has no volumes, and need not load their records.

        record_volumes(spec.volumes, cluster, reporter)
    if prepared.with_buckets:
        from sky.remote.buckets import deliver_buckets  # An exec has no buckets, and need not load rclone's code.

        store = provider(cluster.offer.provider).bucket_store
        buckets = deliver_buckets(prepared.with_buckets, cluster, store, reporter, is_managed=spec.takes_notice)
        spec = structs.replace(spec, buckets=buckets)
    if spec.hosts or spec.excluded_hosts:
        hosts, excluded = (names_in_cluster(names, cluster.offer) for names in (spec.hosts, spec.excluded_hosts))
        hosts = hosts or spec.hosts  # If none of them is here, the head refuses the job.
        spec = structs.replace(spec, hosts=hosts, excluded_hosts=excluded)
    request = for_cluster(structs.replace(prepared.request, spec=spec), cluster, reporter)
    tell_of_wall_time(cluster, spec.time_limit, reporter)
    if not spec.takes_notice:  # The user of a managed job was told of its files when they submitted it.
        tell_of_files(files, cluster.id, reporter)
    # The mount point of a bucket or a volume gets the same checks as a copied folder.
    points = (
        *(bucket.destination for bucket in spec.buckets if bucket.mode != "COPY"),
        *map(os.fsencode, spec.volumes),
    )
    places = (*spec.mounts, *(Mount(point, "", False) for point in points))

    def exchange(wire: Wire) -> Submitted:
        if places:
            wire.call(CheckMounts(places, in_container=spec.container is not None), Done)
        wire.send(request)
        reply = wire.expect(Submitted, NeedSnapshots)
        if isinstance(reply, Submitted):
            return reply
        owners = spec.snapshots(with_mounts=True)
        if not owners.keys() >= set(reply.snapshots):
            raise SkyError(
                f"{cluster.name} has lost layers of its image. `sky launch` with that image sends them again."
            )
        for snapshot in reply.snapshots:
            source = files.snapshots[snapshot]
            send_snapshot(
                wire, source, PutSnapshot(source.manifest_bytes(), owners[snapshot]), cluster.head_name, reporter
            )
        return wire.call(request, Submitted)

    # The head knows a submission by its id, so one whose reply was lost is not queued twice.
    try:
        submitted = session.repeatable(exchange)
    except HostUnreachableError as error:
        if not session.may_have_heard:
            raise
        advice = f"The job may have been accepted: look at `sky queue {cluster.name}` before you repeat it."
        # A broken connection's own advice is to try again, which could queue the job twice.
        cause = f"The connection to {cluster.name} broke." if isinstance(error, ConnectionBrokeError) else error
        raise HostUnreachableError(f"{cause} {advice}") from None
    _attend_to_hosts(session, spec, submitted, reporter)
    if spec.takes_notice or spec.is_controller:  # A managed job's files are not those of the cluster's next job.
        return Submission(cluster.name, submitted.job_ids)
    if spec.script is not None and (cluster.offer.cut_off or companion_number(cluster.name)):
        from sky.state.latest_submission import LatestSubmission  # Most clusters have no companions.

        LatestSubmission(main_name(cluster.name)).record(cluster, has_workdir=bool(files.workdir))
    if submitted.image:
        tell_of_container(cluster, submitted.image, Reporter() if spec.container else reporter)
    if files.workdir:
        LastSent(cluster.id).record(files.snapshots[files.workdir], is_fetched=files.is_fetched)
    elif spec.script is not None:
        tell_of_unsent_edits(cluster, reporter)
    if spec.parents:
        _warn_of_partial_sweeps(session, set(spec.parents), "--after" if spec.after else "--after-any", reporter)
    return Submission(cluster.name, submitted.job_ids)


def _attend_to_hosts(session: Session, spec: JobSpec, submitted: Submitted, reporter: Reporter) -> None:
    """Follows what has changed among a pool's hosts, and says so if the job must wait for one."""
    cluster, roster = session.cluster, session.cluster.offer.roster
    has_lost_more = not {entry.id for entry in roster if entry.is_absent}.issuperset(submitted.lost_nodes)
    is_stale = has_lost_more or submitted.roster_digest not in (0, digest_of_roster(roster))
    if not (is_stale or cluster.news or any(entry.trouble for entry in roster)):
        return
    # An exec on a cluster whose hosts are all well need not load these.
    from sky.operations.clusters.absent import attend_to_absent_hosts
    from sky.operations.clusters.roster import follow_if_free, warn_if_job_must_wait

    with suppress(SkyError):  # The job is queued by now.
        if is_stale:
            found = session.call(ChangeRoster(absent=submitted.lost_nodes), RosterStatus)
            cluster = session.cluster = follow_if_free(cluster, found.roster, reporter)
        attend_to_absent_hosts(cluster, reporter)
        warn_if_job_must_wait(cluster, spec, reporter)


def _warn_of_partial_sweeps(session: Session, parents: set[int], flag: str, reporter: Reporter) -> None:
    """Elsewhere one job of a sweep names the whole of it, so a user may expect that of `--after` too."""

    def listed(request: ListJobs) -> list[Job]:
        return session.repeatable(lambda wire: wire.call(request, Jobs)).jobs

    # The job is queued by now, so a failure here must not look like a failure to submit it.
    with suppress(SkyError), Notices(session.cluster.id) as notices:
        for group in sorted({job.group for job in listed(ListJobs(tuple(parents))) if job.group}):
            if not notices.is_new("after", group):
                continue
            if not parents >= (points := {job.job_id for job in listed(ListJobs(group=group))}):
                reporter.warn(
                    f"{flag} names only {as_ranges(parents & points)} of a sweep. "
                    f"To wait for all of it, give {flag} {as_ranges(points)}."
                )


def for_cluster(request: Submit, cluster: Cluster, reporter: Reporter) -> Submit:
    """Adapts a request: a cluster on this machine gets the submitter's shell, and an old one no newer fields."""
    if cluster.runs_release_1:
        return for_release_1(request, cluster, _job_settings(Reporter()), reporter)
    request = structs.replace(request, lowest_id=first_job_id(cluster.launched_as or cluster.name))
    # A managed job's controller brings its own environment.
    if cluster.nodes and cluster.nodes[0].login is None and not request.spec.is_controller:
        return structs.replace(request, shell=_shell_context(request.shell, cluster.offer.in_allocation))
    return structs.replace(request, shell=None)


def _shell_context(stored: ShellContext | None, in_allocation: bool) -> ShellContext:
    """Returns this process's shell, or else the stored one of a managed job's submitter."""
    variables = stored.variables if stored else dict(os.environb)
    if in_allocation:
        variables = {name: value for name, value in variables.items() if not _OF_THE_LOGIN_NODE.fullmatch(name)}
    return ShellContext(variables, stored.umask if stored else current_umask())


def current_umask() -> int:
    # The umask can be read only by setting it, so a file that another thread makes meanwhile is kept private.
    with _umask_lock:
        umask = os.umask(0o077)
        os.umask(umask)
    return umask
