"""The commands that follow or end jobs: logs, cancel and wait."""

import time
from collections.abc import Callable, Sequence

import click

from sky.cli.attach import MOST_JOBS_NAMED, outcome, show_log, show_logs, show_progress
from sky.cli.command import Command
from sky.cli.options import amount_from, async_option, config_option, group_option, yes_option
from sky.cli.output import printable
from sky.cli.terminal import terminal
from sky.model.companions import main_name
from sky.model.errors import SkyError
from sky.model.jobs import Job
from sky.model.states import JobStatus
from sky.model.units import parse_seconds
from sky.operations.jobs import queue
from sky.operations.jobs.holders import HeldJobs, holders, unfinished_jobs
from sky.operations.jobs.logs import sync_down as save_log
from sky.operations.jobs.queue import is_job_id, named_jobs
from sky.protocol.messages import Cancel, Follow, JobCounts, Jobs, ListJobs
from sky.remote.session import Session
from sky.state.lookup import get_cluster, matching_clusters


@click.command(cls=Command, common="--tail --follow --group", short_help="Print or follow the output of jobs.")
@click.argument("cluster")
@click.argument("jobs", nargs=-1)
@group_option
@click.option("--follow/--no-follow", default=True, help="Stay until the jobs end. This is the default.")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start at each rank's last N lines.")
@click.option("--status", "only_status", is_flag=True, help="Print each job's state, not its output.")
@click.option("-s", "--sync-down", is_flag=True, help="Save the log files on this machine, and print where.")
@click.option(
    "--provision", is_flag=True, help="Print the Ray YAML that the cluster started from, and the head's own log."
)
@config_option()
def logs(
    cluster: str,
    jobs: tuple[str, ...],
    group: int | None,
    follow: bool,
    tail: int,
    only_status: bool,
    sync_down: bool,
    provision: bool,
) -> int:
    """Print the output of JOBS, which are ids, ranges, names or `*`; with none, of the latest.

    It works after `sky down`. The exit code is the jobs' state: 0 succeeded, 100 failed, 101 not finished,
    102 no such job, 103 cancelled.

    \b
    Examples:
      sky logs thomas 3 --tail 20
      sky logs thomas train eval
      sky logs thomas -g 12 --tail 1
    """
    if jobs and group is not None:
        raise click.UsageError("Give jobs or --group, not both.")
    # Each of these flags prints something in place of what the later ones would.
    modes = {"--provision": provision, "--sync-down": sync_down, "--status": only_status, "--tail": tail}
    if len(given := [flag for flag, value in modes.items() if value]) > 1:
        terminal.warn(f"{given[0]} leaves {' and '.join(given[1:])} without effect.")
    if provision:
        from sky.operations.clusters.provision import provision_log

        if jobs or group is not None:
            terminal.warn("--provision prints the cluster's log, and none of a job.")
        click.echo(provision_log(get_cluster(cluster, or_ended=True)), nl=False)
        return 0

    def show(session: Session, jobs: tuple[str, ...]) -> int:
        if not (sync_down or only_status) and group is None and len(jobs) <= 1 and all(map(is_job_id, jobs)):
            return show_log(session, Follow(int(jobs[0]) if jobs else None, until_end=follow, tail=tail or None))
        found = _find_jobs(session, jobs, group)
        if sync_down:
            for job in found:
                click.echo(save_log(session, job.job_id, terminal))
            return 0
        if only_status:
            click.echo("\n".join(printable(outcome(job)) for job in found))
            return JobCounts.of(found).exit_code
        if len(found) == 1:
            return show_log(session, Follow(found[0].job_id, until_end=follow, tail=tail or None))
        return show_logs(session, found, follow=follow, tail=tail or None)

    return _on_each(holders(cluster, jobs, group, or_ended=True, only_latest=True), show)


@click.command(cls=Command, short_help="Cancel jobs.")
@click.argument("cluster")
@click.argument("jobs", nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help="Every job that waits or runs.")
@group_option
@yes_option
@async_option
@config_option()
def cancel(cluster: str, jobs: tuple[str, ...], group: int | None, everything: bool, yes: bool) -> int:
    """Cancel JOBS, which are ids, ranges or names, and wait until they are gone. Exits 101 if one is not gone yet.

    \b
    Examples:
      sky cancel thomas 3 4
      sky cancel thomas --all
    """
    if bool(jobs) + everything + (group is not None) != 1:
        raise click.UsageError("Give the ids of the jobs to cancel, or --group, or --all.")
    terminal.assume_yes = yes
    held = [HeldJobs(found, jobs) for found in matching_clusters([cluster])]
    if main_name(held[-1].cluster.name) == cluster:  # It is no glob.
        held = holders(cluster, jobs, group, or_ended=False, only_latest=False)
    if everything and not terminal.confirm(f"Cancel every job on {', '.join(one.cluster.name for one in held)}?"):
        return 1

    def cancel_there(session: Session, jobs: tuple[str, ...]) -> int:
        request = Cancel(_job_ids(session, jobs), group, everything, is_brief=not session.cluster.runs_release_1)
        named = queue.cancel(session, request, terminal)
        _report_cancelled(named)
        return next((job.status.exit_code for job in named.jobs if not job.status.is_final), 0)

    return _on_each(held, cancel_there)


@click.command(cls=Command, short_help="Wait for jobs to end.")
@click.argument("cluster")
@click.argument("jobs", nargs=-1)
@group_option
@click.option("--timeout", metavar="DURATION", help="Give up after this long, with exit code 101.")
def wait(cluster: str, jobs: tuple[str, ...], group: int | None, timeout: str | None) -> int:
    """Wait for JOBS, which are ids, ranges or names, or for all unfinished ones. Exits 0 only if all succeeded.

    \b
    Example:
      sky wait thomas 3 4 && sky cp thomas:results .
    """
    if jobs and group is not None:
        raise click.UsageError("Give job ids or --group, not both.")
    seconds, began = amount_from("--timeout", timeout or None, parse_seconds), time.monotonic()

    def wait_there(session: Session, jobs: tuple[str, ...]) -> int:
        left = None if seconds is None else max(0.0, began + seconds - time.monotonic())
        return show_progress(session, ListJobs(_job_ids(session, jobs), group), left)

    held = holders(cluster, jobs, group, or_ended=True, only_latest=False)
    if len(held) > 1 and not jobs:  # A companion's job counts even if it ends while another cluster is awaited.
        held = unfinished_jobs([one.cluster for one in held], terminal) or held[:1]
    return _on_each(held, wait_there)


def _on_each(held: Sequence[HeldJobs], act: Callable[[Session, tuple[str, ...]], int]) -> int:
    """Acts on a cluster and its companions in turn. Returns the first exit code that is not 0."""
    exit_codes = []
    for cluster, words in held:
        try:
            with Session(cluster) as session:
                exit_codes.append(act(session, words))
        except SkyError as error:
            terminal.error(str(error))
            exit_codes.append(error.exit_code)
        if exit_codes[-1] > 128:  # The user has interrupted the command.
            return exit_codes[-1]
    return next(filter(None, exit_codes), 0)


def _job_ids(session: Session, words: tuple[str, ...]) -> tuple[int, ...]:
    if all(map(is_job_id, words)):
        return tuple(map(int, words))
    return tuple(job.job_id for job in named_jobs(session, words, terminal))


def _find_jobs(session: Session, words: tuple[str, ...], group: int | None) -> list[Job]:
    if group is not None:
        return queue.list_jobs(session, ListJobs(group=group), terminal).jobs[::-1]
    if "*" in words:
        return queue.list_jobs(session, ListJobs(), terminal).jobs[::-1]
    return named_jobs(session, words, terminal) if words else [queue.find_job(session, None, terminal)]


def _report_cancelled(named: Jobs) -> None:
    counts = next(iter(named.counts.values()), JobCounts.of(named.jobs).counts)
    if not 0 < sum(counts.values()) <= MOST_JOBS_NAMED:
        terminal.note(f"Cancelled {counts.get(JobStatus.CANCELLED, 0)} jobs.")
        return
    for job in named.jobs:
        if job.status == JobStatus.CANCELLED:
            terminal.note(f"Job {job.job_id} is cancelled.")
        elif job.status.is_final:
            terminal.note(f"Job {job.job_id} had already ended: {job.status}.")
