"""The commands that use the records of past jobs and clusters: show, history and rerun."""

import shlex
import sys
import time
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import click

from sky.cli.attach import follow_submission
from sky.cli.command import Command
from sky.cli.options import JOB_ID, output_option
from sky.cli.output import duration, printable
from sky.cli.terminal import terminal
from sky.cli.usage_text import usage_charts, usage_totals
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotFoundError
from sky.model.jobs import SETUP_ATTEMPT, AttemptRecord, as_ranges
from sky.model.states import ClusterStatus
from sky.operations.jobs import records
from sky.operations.jobs.holders import holder
from sky.operations.jobs.queue import named_jobs
from sky.operations.jobs.records import JobRecord, RerunScope
from sky.protocol.messages import ListJobs
from sky.remote.history import has_history, saved_jobs
from sky.remote.session import Session
from sky.state.lookup import all_clusters, cluster_of_job, reference
from sky.task.load import load_task

_LABEL_WIDTH = 12
_ON_END_LINES = 10


@click.command(cls=Command, short_help="Show what a job ran, where, and how it ended.")
@click.argument("cluster")
@click.argument("job", required=False)
@output_option
def show(cluster: str, job: str | None, output: str) -> None:
    """Show one job's record: its command, variables, code, hosts, attempts, usage and metrics.

    JOB is an id or a name; with none, it is the latest. It works after `sky down` too.

    \b
    Example:
      sky show thomas 25
    """
    with Session(holder(cluster, job, or_ended=True)) as session:
        named = [] if job is None else named_jobs(session, [job], terminal)
        if len(named) > 1:
            raise click.UsageError(f"That names jobs {named[0].job_id}-{named[-1].job_id}. Give the id of one of them.")
        record = records.show(session, named[0].job_id if named else None, terminal)
    if output == "json":
        terminal.print_json(record)
        return
    terminal.pause()
    for label, text in _fields(record, session.cluster):
        if text:
            lines = printable(text.expandtabs(4).rstrip("\n")).replace("\n", "\n" + " " * _LABEL_WIDTH)
            click.echo(f"{label:<{_LABEL_WIDTH - 1}} {lines}")


def _fields(record: JobRecord, cluster: Cluster) -> Iterator[tuple[str, str | None]]:
    job = f"{record.cluster} {record.job_id}"
    yield "Job", f"{record.job_id}{f' ({record.name})' if record.name else ''} on {record.cluster}"
    yield "Status", ": ".join(filter(None, [record.status, record.reason]))
    yield "Warning", "\n".join(record.alerts.values())
    yield "Command", record.command
    yield "Setup", record.setup
    yield (
        "Variables",
        "\n".join(f"{name}={shlex.quote(value)}" for name, value in (record.envs or record.point).items()),
    )
    yield "Secrets", ", ".join(record.secret_names or ())
    yield "Sweep", f"sky queue {record.cluster} -g {record.group}" if record.group else None
    yield "After", f"job {as_ranges(record.after)}" if record.after else ""
    yield "After any", f"job {as_ranges(record.after_any)}" if record.after_any else ""
    yield "Submitted", _local_time(record.submitted_at) + (f" by {record.user}" if record.user else "")
    state = {True: " (dirty: with uncommitted changes)", False: " (clean)", None: ""}[record.git_dirty]
    yield "Image", record.image
    yield "Git commit", record.git_commit and record.git_commit + state
    yield "Resources", record.resources + ", preemptible" * record.preemptible
    yield "Hosts", ", ".join(record.hosts or ())
    yield "GPUs", "\n".join(record.gpus or ())
    for attempt in record.attempts:
        yield "Setup ran" if attempt.number == SETUP_ATTEMPT else f"Attempt {attempt.number}", _attempt(attempt)
    if record.usage:
        yield "Usage", usage_totals(record.usage)
        yield "Over time", usage_charts(record.usage, in_unicode=sys.stdout.encoding.lower() == "utf-8")
    yield "On end", _on_end(record)
    yield "Metrics", "\n".join(f"{name}={value:.12g}" for name, value in (record.metrics or {}).items())
    yield "Output", f"sky logs {job}"
    if record.snapshot and cluster.status != ClusterStatus.ENDED and cluster.nodes and not cluster.runs_release_1:
        yield "Code", f"sky cp --job {record.job_id} --code {record.cluster}: job-{record.job_id}"
    if cluster.ended_at is None:
        yield "Run again", f"sky rerun {job} --only" + "".join(f" --secret {n}" for n in record.secret_names or ())


def _on_end(record: JobRecord) -> str | None:
    if record.on_end is None:
        return None
    if (result := record.on_end_result) is None:
        return f"{record.on_end}\n({'has not finished' if record.ended_at else 'has not run yet'})"
    outcome = f"({result.problem or 'succeeded'}, {_local_time(result.ended_at)})"
    return "\n".join([record.on_end.rstrip(), outcome, *result.output.splitlines()[-_ON_END_LINES:]])


def _attempt(attempt: AttemptRecord) -> str:
    text = f"on {', '.join(attempt.hosts)}"
    if attempt.started_at is not None:
        took = duration((attempt.ended_at or time.time()) - attempt.started_at)
        text = f"{_local_time(attempt.started_at)} {text}, {took}"
    return f"{text}: {attempt.reason or ('running' if attempt.ended_at is None else 'succeeded')}"


def _local_time(epoch: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(epoch))


@click.command(cls=Command, short_help="List every cluster so far, ended ones too.")
@click.argument("clusters", nargs=-1)
@output_option
def history(clusters: tuple[str, ...], output: str) -> None:
    """List every cluster so far, the latest first. Names may be globs.

    A cluster whose name was used again is listed as NAME@ID, which `queue`, `logs`, `show` and `cp` take.

    \b
    Example:
      sky history thomas
    """
    found = [c for c in reversed(all_clusters()) if any(fnmatchcase(c.name, glob) for glob in clusters or "*")]
    if clusters and not found:
        raise ClusterNotFoundError(f"No cluster has had the name {clusters[0]!r}. `sky history` lists them all.")
    if output == "json":
        terminal.print_json([_history_json(cluster) for cluster in found])
    elif found:
        terminal.print_table(["CLUSTER", "INFRA", "LAUNCHED", "STATUS", "JOBS"], list(map(_history_row, found)))
    else:
        terminal.note("No clusters. `sky launch -c NAME -- COMMAND` starts one.")


def _history_row(cluster: Cluster) -> list[object]:
    return [
        reference(cluster),
        cluster.offer.infra,
        _local_time(cluster.launched_at),
        cluster.status,
        _saved_count(cluster),
    ]


def _history_json(cluster: Cluster) -> dict[str, object]:
    return {
        "cluster": reference(cluster),
        "name": cluster.name,
        "infra": cluster.offer.infra,
        "status": cluster.status,
        "launched_at": cluster.launched_at,
        "ended_at": cluster.ended_at,
        "jobs": _saved_count(cluster),
    }


def _saved_count(cluster: Cluster) -> int | None:
    """Returns how many jobs the cluster has had, or None unless it is off and its history was saved."""
    return len(saved_jobs(cluster, ListJobs()).jobs) if cluster.status.is_off and has_history(cluster) else None


@click.command(cls=Command, short_help="Run a job, or the failed jobs of a sweep, again.")
@click.argument("cluster")
@click.argument("job_id", type=JOB_ID)
@click.option("--only", is_flag=True, help="Just this job, whatever its outcome and that of its sweep.")
@click.option("-a", "--all", "everything", is_flag=True, help="Every point of its sweep.")
@click.option("--secret", "secrets", multiple=True, metavar="NAME[=VALUE]", help="A secret that the jobs had.")
@click.option("--secret-file", metavar="FILE", help="A file of secrets.")
@click.option("-d", "--detach-run", is_flag=True, help="Return once the jobs are in the queue.")
def rerun(cluster: str, job_id: int, only: bool, everything: bool, detach_run: bool, **flags: Any) -> int:
    """Queue a job again, with the code that it had. If points of its sweep failed or were cancelled, queue those.

    \b
    Examples:
      sky rerun thomas 12
      sky rerun thomas 15 --only
    """
    if only and everything:
        raise click.UsageError("Give --only or --all, not both.")
    scope = RerunScope.JOB if only else RerunScope.SWEEP if everything else RerunScope.FAILURES_OR_JOB
    with Session(cluster_of_job(cluster, job_id)) as session:
        submission = records.rerun(session, job_id, scope, load_task(**flags).secrets, terminal)
        if not submission.job_ids:
            terminal.note(f"Nothing was queued: job {job_id} has not ended. --only queues a copy all the same.")
        return follow_submission(session, submission, detach_run)
