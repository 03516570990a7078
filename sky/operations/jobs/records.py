"""Answers what a job ran, and queues it again with the same code."""

import os
import shlex
from collections.abc import Mapping
from enum import Enum, auto

from msgspec import Struct, structs

from sky.common.job_reports import OnEndResult, on_end_result, read_reports, usage_series
from sky.model.errors import InvalidInputError, SkyError
from sky.model.jobs import AttemptRecord, Job, JobSpec
from sky.model.reporter import Reporter
from sky.model.shell import JOB_SHELL, encode_text
from sky.model.states import JobStatus
from sky.model.usage import UsageReport, usage_report, with_sampled_usage
from sky.operations.jobs.queue import find_job, list_jobs, only_history_is_left
from sky.operations.jobs.submit import Submission, for_cluster
from sky.protocol.messages import (
    GetSpec,
    ListJobs,
    ListRecords,
    NeedSnapshots,
    ReadReports,
    Records,
    Reports,
    Spec,
    Submit,
    Submitted,
)
from sky.protocol.wire import Wire
from sky.remote.history import folder_of, note_submission, read_records, saved_records
from sky.remote.session import Session
from sky.state.home import user_name
from sky.state.lookup import reference

_ARGV_SCRIPT = b'exec -- "$@"'


class JobRecord(Struct, frozen=True, kw_only=True):
    """One job's record. What release 1 did not record is None. Times are epoch seconds."""

    cluster: str
    job_id: int
    name: str | None
    status: JobStatus
    reason: str | None
    end_reason: str | None
    exit_code: int | None
    command: str | None  # This is shell text, so an argv is quoted.
    setup: str | None
    envs: dict[str, str] | None  # These include its values in a sweep, but no secrets.
    secret_names: tuple[str, ...] | None
    user: str | None
    resources: str
    hosts: tuple[str, ...] | None  # These are the hosts of its last attempt, in rank order.
    gpus: tuple[str, ...] | None
    git_commit: str | None
    git_dirty: bool | None
    snapshot: str | None  # This identifies the files of its workdir.
    group: int | None
    point: dict[str, str]
    after: tuple[int, ...] | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    metrics: dict[str, float] | None
    usage: UsageReport | None
    attempts: tuple[AttemptRecord, ...]
    after_any: tuple[int, ...] = ()
    preemptible: bool = False
    alerts: dict[str, str] = {}
    on_end: str | None = None
    on_end_result: OnEndResult | None = None  # This is None until the command has finished.
    image: str | None = None  # The job's container image is named with its digest.


def show(session: Session, job_id: int | None, reporter: Reporter) -> JobRecord:
    """Returns the record of the job with this id, or with no id of the latest."""
    job = find_job(session, job_id, reporter)
    records = _records(session, job)
    spec, attempts = records.specs.get(job.group or job.job_id), records.attempts.get(job.job_id, ())
    if spec is None:
        reporter.note("This history was saved by release 1, which kept no commands, variables or hosts.")
    reports = _reports(session, job)
    series = usage_series(reports)
    attempts = tuple(with_sampled_usage(attempt, series) for attempt in attempts)
    knows_place = bool(attempts) or not job.attempt
    knows_metrics = spec is not None and not session.cluster.runs_release_1
    return JobRecord(
        cluster=reference(session.cluster),
        job_id=job.job_id,
        name=job.name,
        status=job.status,
        reason=job.reason,
        end_reason=job.end_reason,
        exit_code=job.exit_code,
        command=_command(spec) if spec else None,
        setup=_text(spec.setup) if spec and spec.setup else None,
        envs=_envs(spec, job) if spec else None,
        secret_names=spec.secret_names if spec else None,
        user=(spec.user if spec else job.user) or None,
        resources=job.resources,
        hosts=attempts[-1].hosts if attempts else job.hosts or (() if knows_place else None),
        gpus=attempts[-1].gpus if attempts else () if knows_place else None,
        image=str(spec.container.image) if spec and spec.container else None,
        git_commit=spec.git_commit if spec else None,
        git_dirty=spec.git_dirty if spec else None,
        snapshot=spec.snapshot if spec else None,
        group=job.group,
        point=job.point,
        after=spec.after if spec else None,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        metrics=job.metrics if job.metrics or knows_metrics else None,
        usage=usage_report(attempts, series),
        attempts=attempts,
        after_any=spec.after_any if spec else (),
        preemptible=bool(spec and spec.is_preemptible),
        alerts=job.alerts,
        on_end=_text(spec.on_end) if spec and spec.on_end else None,
        on_end_result=on_end_result(reports),
    )


def _records(session: Session, job: Job) -> Records:
    if only_history_is_left(session.cluster):
        return saved_records(session.cluster)
    return read_records(session, [job], ListRecords((job.job_id,)))


def _reports(session: Session, job: Job) -> dict[str, bytes]:
    if only_history_is_left(session.cluster):
        return read_reports(f"{folder_of(session.cluster)}/jobs", job)
    return {} if session.cluster.runs_release_1 else session.call(ReadReports(job.job_id), Reports).files


def _command(spec: JobSpec) -> str | None:
    if spec.script is None:
        return None
    if spec.arguments and spec.script.endswith(_ARGV_SCRIPT):
        return shlex.join(map(_text, spec.arguments))
    text = _text(spec.script if spec.command is None else spec.command)
    return "$SHELL" if text == JOB_SHELL else text


def _envs(spec: JobSpec, job: Job) -> dict[str, str]:
    envs = {_text(name): _text(value) for name, value in spec.envs.items()}
    return {name: value for name, value in envs.items() if name not in spec.secret_names} | job.point


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


class RerunScope(Enum):
    """Which jobs of the named job's submission are run again."""

    JOB = auto()
    SWEEP = auto()
    FAILURES = auto()  # Those that failed or were cancelled.
    FAILURES_OR_JOB = auto()  # The failures, or with none the named job, if it has ended.


def rerun(
    session: Session, job_id: int, scope: RerunScope, secrets: Mapping[str, str], reporter: Reporter
) -> Submission:
    """Queues jobs again with the code that they had. `job_id` is any job of a sweep, or a lone job."""
    old = _spec(session, job_id)
    jobs = list_jobs(session, ListJobs(group=job_id), reporter).jobs[::-1]
    if not (chosen := _choose(jobs, job_id, scope)):
        return Submission(session.cluster.name, ())
    if old.is_controller:
        raise InvalidInputError(f"Job {job_id} controls a managed job. Start that again with `sky jobs launch`.")
    if missing := [name for name in old.secret_names if name not in secrets]:
        flags = " ".join(f"--secret {name}" for name in missing)
        raise InvalidInputError(f"Secrets are not kept after their jobs have ended. Pass them again: {flags}")
    # Setup is repeated if it never finished, or if it is all that the job does.
    has_failed_setup = any(job.status == JobStatus.FAILED_SETUP for job in chosen)
    with_setup = has_failed_setup or not any(job.attempt for job in jobs) or old.script is None
    spec = structs.replace(
        old,
        submission=os.urandom(16).hex(),
        user=user_name(),
        rerun_of=None if session.cluster.runs_release_1 else chosen[0].job_id,
        secret_names=tuple(secrets),
        setup=old.setup if with_setup else None,
        force_setup=old.script is None and not session.cluster.runs_release_1,
        mounts=tuple(mount for mount in old.mounts if with_setup and not mount.private),
        buckets=old.buckets if with_setup else (),
        volumes=old.volumes if with_setup else {},
        after=(),
        after_any=(),
        brought_files=old.snapshot is not None,
        console=old.console if old.console and old.console.has_terminal else None,
    )
    encoded = {encode_text(name): encode_text(value) for name, value in secrets.items()}
    request = Submit(spec, encoded, tuple(job.point for job in chosen if job.group))
    replaces_code = session.cluster.runs_release_1 and _latest_snapshot(session, reporter) != old.snapshot
    reply = _submit(session, request, reporter)
    if isinstance(reply, NeedSnapshots) and old.snapshot not in reply.snapshots:
        spec = structs.replace(spec, mounts=tuple(m for m in spec.mounts if m.snapshot not in reply.snapshots))
        reply = _submit(session, structs.replace(request, spec=spec), reporter)
    if isinstance(reply, NeedSnapshots):
        raise SkyError(f"The files of job {job_id} have been collected since. Submit it anew with `sky exec`.")
    if scope == RerunScope.FAILURES_OR_JOB and len(jobs) > 1 and chosen[0].status == JobStatus.SUCCEEDED:
        reporter.note(f"No point of the sweep has failed, so only job {job_id} runs again; --all repeats every point.")
    _report_differences(session, old, spec, with_setup, reporter)
    if replaces_code and old.snapshot:
        reporter.warn("On a cluster of release 1, later jobs get this old code too, until one is given --workdir.")
    return Submission(session.cluster.name, reply.job_ids)


def _choose(jobs: list[Job], job_id: int, scope: RerunScope) -> list[Job]:
    if scope == RerunScope.SWEEP:
        return jobs
    named = [job for job in jobs if job.job_id == job_id]
    if scope == RerunScope.JOB:
        return named
    failed = [job for job in jobs if job.status.is_final and job.status != JobStatus.SUCCEEDED]
    return named if not failed and scope == RerunScope.FAILURES_OR_JOB and named[0].status.is_final else failed


def _spec(session: Session, job_id: int) -> JobSpec:
    return session.call(GetSpec(job_id), Spec).spec


def _latest_snapshot(session: Session, reporter: Reporter) -> str | None:
    return _spec(session, find_job(session, None, reporter).job_id).snapshot


def _submit(session: Session, request: Submit, reporter: Reporter) -> Submitted | NeedSnapshots:
    request = for_cluster(request, session.cluster, reporter)
    if session.cluster.offer.is_ephemeral:
        note_submission(session.cluster)

    def exchange(wire: Wire) -> Submitted | NeedSnapshots:
        wire.send(request)
        return wire.expect(Submitted, NeedSnapshots)

    return session.repeatable(exchange)


def _report_differences(session: Session, old: JobSpec, new: JobSpec, with_setup: bool, reporter: Reporter) -> None:
    """Names each part of the old submission that the new one goes without."""
    if not with_setup and old.needs_setup:
        steps = {"setup": old.setup, "mounts": old.mounts or old.buckets or old.volumes}
        names = " and ".join(name for name, value in steps.items() if value)
        reporter.note(f"The rerun leaves out its {names}, done before; `sky launch` repeats that.")
    elif lost := [os.fsdecode(mount.destination) for mount in old.mounts if mount not in new.mounts]:
        reporter.warn(f"The files for {', '.join(lost)} are no longer kept; `sky launch` sends them again.")
    if new.console:
        reporter.note(f"The rerun has a terminal too, which `sky attach {session.cluster.name}` shows.")
    elif old.console:
        reporter.warn(
            "The job could read piped input, and the rerun gets none. To give it some, pipe it to `sky exec`."
        )
    parents = list_jobs(session, ListJobs(old.after), reporter).jobs if old.after else []
    if unmet := [f"job {job.job_id} ({job.status})" for job in parents if job.status != JobStatus.SUCCEEDED]:
        reporter.warn(f"The rerun does not wait for {', '.join(unmet)}; `sky exec --after` does.")
