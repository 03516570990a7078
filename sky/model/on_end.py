"""The variables that tell an --on-end command how its job or sweep ended."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct, json, structs

from sky.model.jobs import Job, as_ranges
from sky.model.shell import encode_text
from sky.model.states import JobStatus

ON_END_SECONDS = 300.0  # The command is ended after this long.
# The kernel allows one variable 128 KiB.
_LONGEST_TEXT = 2000
_MOST_METRICS = 100
_WORST_FIRST = (JobStatus.FAILED, JobStatus.FAILED_SETUP, JobStatus.TIMED_OUT, JobStatus.CANCELLED, JobStatus.SUCCEEDED)


class EndSummary(Struct, frozen=True, kw_only=True):
    """How a job or a sweep ended. The command also gets these fields as JSON."""

    cluster: str | None  # This is None for a managed job.
    job_id: int  # A sweep has the id of its first job.
    job_ids: str
    name: str | None
    user: str
    status: str
    reason: str | None
    end_reason: str | None = None
    exit_code: int | None = None
    seconds: int = 0
    counts: dict[str, int]  # This many of the jobs ended with each status.
    hosts: tuple[str, ...] = ()
    metrics: dict[str, float] = {}


def worst_job(jobs: Sequence[Job]) -> Job:
    """Returns the job that speaks for a sweep: the first of those that fared worst."""
    return min(jobs, key=lambda job: (_WORST_FIRST.index(job.status), job.job_id))


def summarize_end(cluster: str, jobs: Sequence[Job]) -> EndSummary:
    """`jobs` are all those of one submission, and have ended."""
    worst, is_sweep = worst_job(jobs), len(jobs) > 1
    starts = [job.started_at for job in jobs if job.started_at is not None]
    counts = Counter(job.status for job in jobs)
    return EndSummary(
        cluster=cluster,
        job_id=min(job.job_id for job in jobs),
        job_ids=as_ranges(job.job_id for job in jobs),
        name=worst.name,
        user=worst.user,
        status=worst.status.value,
        reason=f"job {worst.job_id}: {worst.reason}" if is_sweep and worst.reason else worst.reason,
        end_reason=worst.end_reason,
        exit_code=worst.exit_code,
        seconds=round(max(job.ended_at or 0 for job in jobs) - min(starts)) if starts else 0,
        counts={status.value: counts[status] for status in _WORST_FIRST if counts[status]},
        hosts=worst.hosts,
        metrics={} if is_sweep else worst.metrics,
    )


def on_end_variables(summary: EndSummary, log: str) -> dict[bytes, bytes]:
    """`log` is the path of the job's output on the machine that runs the command."""
    summary = structs.replace(
        summary,
        name=_bounded(summary.name),
        reason=_bounded(summary.reason),
        metrics=dict(islice(summary.metrics.items(), _MOST_METRICS)),
    )
    sentence = _sentence(summary)
    variables = {
        "SKY_CLUSTER": summary.cluster,
        "SKY_JOB_ID": summary.job_id,
        "SKY_JOB_IDS": summary.job_ids,
        "SKY_JOB_NAME": summary.name,
        "SKY_JOB_USER": summary.user,
        "SKY_JOB_STATUS": summary.status,
        "SKY_JOB_END_REASON": summary.end_reason,
        "SKY_JOB_REASON": summary.reason,
        "SKY_JOB_EXIT_CODE": summary.exit_code,
        "SKY_JOB_SECONDS": summary.seconds,
        "SKY_JOB_COUNT": sum(summary.counts.values()),
        "SKY_JOB_SUCCEEDED": summary.counts.get(JobStatus.SUCCEEDED, 0),
        "SKY_JOB_LOG": log,
        "SKY_JOB_SUMMARY": sentence,
        # A Slack webhook shows the field `text`.
        "SKY_JOB_JSON": json.encode({"text": sentence} | structs.asdict(summary)).decode(),
    }
    return {name.encode(): b"" if value is None else encode_text(str(value)) for name, value in variables.items()}


def _sentence(summary: EndSummary) -> str:
    """The sentence is one line, so that it can be a mail's subject."""
    is_sweep = sum(summary.counts.values()) > 1
    kind = "Managed job" if summary.cluster is None else "Sweep" if is_sweep else "Job"
    name = f" ({summary.name})" if summary.name else ""
    place = f" on {summary.cluster}" if summary.cluster else ""
    counts = ", ".join(f"{count} {status}" for status, count in summary.counts.items())
    cause = f" ({summary.reason})" if summary.reason else ""
    return " ".join(f"{kind} {summary.job_ids}{name}{place}: {counts if is_sweep else summary.status}{cause}".split())


def _bounded(text: str | None) -> str | None:
    return text and text.replace("\0", "")[:_LONGEST_TEXT]
