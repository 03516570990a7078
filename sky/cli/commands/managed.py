"""The commands for managed jobs: jobs launch, queue, logs and cancel."""

import math
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click

from sky.cli.command import Group
from sky.cli.options import JOB_ID, all_users_option, config_option, detach_option, output_option, yes_option
from sky.cli.output import duration
from sky.cli.task_options import (
    TakesCommand,
    queue_options,
    queueing_from,
    split_entrypoint,
    task_options,
    warn_of_unread_input,
)
from sky.cli.terminal import terminal
from sky.model.errors import InvalidInputError
from sky.model.jobs import as_ranges
from sky.model.managed import ManagedJob, ManagedStatus, PipelineTask
from sky.model.units import parse_seconds
from sky.operations.jobs.logs import sync_down as save_log
from sky.operations.managed.host import controller_cluster
from sky.operations.managed.listing import (
    ManagedFilter,
    await_managed,
    cancel_managed,
    find_managed,
    list_managed,
    write_managed_log,
)
from sky.protocol.messages import Follow
from sky.remote.session import Session
from sky.task.load import load_tasks
from sky.task.resources import parse_infra

_COLUMNS = ["ID", "NAME", "SUBMITTED", "DURATION", "INFRA", "RECOVERIES", "STATUS", "REASON"]
_JOBS_NAMED = 10


@click.group(cls=Group, short_help="Run jobs that outlive their machines.")
def jobs() -> None:
    """A managed job runs wherever is free first, restarts elsewhere if its machines are lost, and releases them.

    \b
    Example:
      sky jobs launch task.yaml --use-spot --max-cost 20
    """


def _refuse_cluster(_: click.Context, __: click.Parameter, name: str | None) -> None:
    if name is not None:
        raise InvalidInputError(
            "A managed job chooses its own cluster, so `sky jobs launch` takes no -c. --infra says where it may run, "
            f"and -n names the job. `sky launch -c {shlex.quote(name)}` runs an ordinary job on that cluster."
        )


@jobs.command(
    cls=TakesCommand,
    common="--gpus --workdir --infra --use-spot --max-cost --env --name --detach-run --yes",
    short_help="Launch a managed job, a pipeline or a sweep.",
)
@click.argument("entrypoint", nargs=-1, metavar="[TASK.yaml] [-- COMMAND]")
@click.option("-c", "--cluster", hidden=True, expose_value=False, callback=_refuse_cluster)
@task_options
@queue_options
@click.option(
    "--job-recovery", metavar="STRATEGY", help="Where to restart: EAGER_NEXT_REGION, the default, or FAILOVER."
)
@click.option(
    "--max-cost",
    type=click.FloatRange(0, min_open=True),
    metavar="DOLLARS",
    help="A budget for the whole job or sweep.",
)
@detach_option
@yes_option
def launch(entrypoint: tuple[str, ...], max_cost: float | None, detach_run: bool, yes: bool, **flags: Any) -> int:
    """Launch a managed job. A file of several tasks runs as a pipeline.

    \b
    Example:
      sky jobs launch task.yaml --use-spot --max-cost 20
    """
    from sky.operations.managed.submit import submit

    terminal.assume_yes = yes
    file, run = split_entrypoint(entrypoint)
    queueing = queueing_from(flags)
    pipeline = load_tasks(file, run=run, **flags)
    warn_of_unread_input(None)
    job_ids = submit(pipeline, queueing, max_cost, terminal)
    if queueing.sweep:
        return _follow_sweep(job_ids, detach_run)
    terminal.note(f"Managed job {job_ids[0]} submitted.")
    if detach_run:
        terminal.note(_how_to_follow(job_ids[0]))
        return 0
    return _show_log(Follow(job_ids[0]))


def _follow_sweep(job_ids: tuple[int, ...], detach: bool) -> int:
    advice = f"  See them:     sky jobs queue\n  Cancel them:  sky jobs cancel -g {job_ids[0]}"
    terminal.note(f"Managed jobs {as_ranges(job_ids)} submitted.")
    if detach:
        terminal.note(advice)
        return 0
    try:
        terminal.step("Waiting for the sweep")
        statuses = [job.status for job in await_managed(job_ids, math.inf, terminal)]
    except KeyboardInterrupt:
        terminal.note(f"\nDetached: the jobs go on.\n{advice}")
        return 128 + signal.SIGINT
    terminal.note(f"{_counts(statuses)}. `sky jobs logs ID` prints a job's output.")
    return min((status.exit_code for status in statuses if status.exit_code), default=0)


def _counts(statuses: list[ManagedStatus]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())


def _parse_states(values: tuple[str, ...]) -> frozenset[ManagedStatus]:
    words = [word.strip().upper().replace("-", "_") for value in values for word in value.split(",")]
    if unknown := [word for word in words if word not in ManagedStatus.__members__]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(ManagedStatus)}.", param_hint="--status")
    return frozenset(map(ManagedStatus, words or ManagedStatus))


def _local_time(text: str) -> float:
    try:
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"expected a time such as 2026-01-13 or '2026-01-13 15:30', not {text!r}") from None


def _parsed_by(parse: Callable[[str], object]) -> Callable[[click.Context, click.Parameter, str | None], object]:
    def callback(_: click.Context, __: click.Parameter, text: str | None) -> object:
        try:
            return None if text is None else parse(text)
        except (InvalidInputError, ValueError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


@jobs.command(common="--skip-finished --status --name --limit --output", short_help="List the managed jobs.")
@click.argument("words", nargs=-1, metavar="")
@click.option("-s", "--skip-finished", is_flag=True, help="Only the jobs that have not ended.")
@click.option("--status", "states", multiple=True, metavar="STATES", help="Only those states: failed,cancelled.")
@click.option("-n", "--name", metavar="GLOB", help="Only the jobs with this name.")
@click.option(
    "--infra", metavar="PLACE", callback=_parsed_by(parse_infra), help="Only those that ran there: aws or ssh/POOL."
)
@click.option(
    "--since",
    metavar="DURATION",
    callback=_parsed_by(parse_seconds),
    help="Only those submitted within this time: 48h.",
)
@click.option("--after", metavar="TIME", callback=_parsed_by(_local_time), help="Only those submitted from then on.")
@click.option("--before", metavar="TIME", callback=_parsed_by(_local_time), help="Only those submitted until then.")
@click.option("-l", "--limit", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@click.option("-a", "--all", "-v", "--verbose", "-r", "--refresh", is_flag=True, hidden=True, expose_value=False)
@output_option
@all_users_option
@config_option()
def queue(
    words: tuple[str, ...],
    skip_finished: bool,
    states: tuple[str, ...],
    since: float | None,
    limit: int | None,
    output: str,
    **filters: Any,
) -> None:
    """List the managed jobs, with a row for each task of a pipeline.

    \b
    Examples:
      sky jobs queue
      sky jobs queue --status failed --since 2d
    """
    if words and not skip_finished:
        raise click.UsageError(f"Unexpected {words[0]!r}. Filter with --name or --status.")
    if since is not None:
        if filters["after"] is not None:
            raise click.UsageError("Give --since or --after, not both.")
        filters["after"] = time.time() - since
    allowed = _parse_states((*states, *words))
    # In SkyPilot, -s is short for --status when states follow it.
    if skip_finished and not words and not (allowed := frozenset(state for state in allowed if not state.is_final)):
        raise click.UsageError("--skip-finished leaves out every state that --status names.")
    every = list_managed(terminal)
    found = list(filter(ManagedFilter(allowed, **filters).admits, every))
    if output == "json":
        terminal.print_json(found[:limit])
    elif found:
        terminal.print_table(_COLUMNS, [row for job in found[:limit] for row in _rows(job)])
    elif every:
        terminal.note(f"None of the {len(every)} managed jobs matches.")
    else:
        terminal.note("No managed jobs. `sky jobs launch TASK.yaml` starts one.")


@jobs.command(short_help="Print or follow the output of a managed job.")
@click.argument("job_id", type=JOB_ID, required=False)
@click.option("-n", "--name", metavar="NAME", help="The latest job of this name.")
@click.option("--follow/--no-follow", default=True, help="Stay until the job ends. This is the default.")
@click.option("--tail", type=click.IntRange(0), default=0, metavar="N", help="Start at the last N lines.")
@click.option("-s", "--sync-down", is_flag=True, help="Save the log files on this machine, and print where.")
# The controller's notes always show, and a stopped controller is always started.
@click.option("--controller", "-r", "--refresh", is_flag=True, hidden=True, expose_value=False)
@config_option()
def logs(job_id: int | None, name: str | None, follow: bool, tail: int, sync_down: bool) -> int:
    """Print the output of every attempt of a managed job; with no id, of the latest.

    \b
    Example:
      sky jobs logs 3
    """
    job_id = find_managed(job_id, name, terminal).job_id
    if not sync_down:
        return _show_log(Follow(job_id, until_end=follow, tail=tail or None))
    if tail:
        terminal.warn("--sync-down leaves --tail without effect.")
    with _controller_session() as session:
        click.echo(save_log(session, job_id, terminal))
    return 0


@jobs.command(short_help="Cancel managed jobs.")
@click.argument("job_ids", nargs=-1, type=JOB_ID)
@click.option("-n", "--name", metavar="NAME", help="The latest job of this name.")
@click.option("-g", "--group", type=JOB_ID, metavar="ID", help="Every job of the sweep that this job belongs to.")
@click.option("-a", "--all", "everything", is_flag=True, help="Every managed job that has not ended.")
@yes_option
@config_option()
def cancel(job_ids: tuple[int, ...], name: str | None, group: int | None, everything: bool, yes: bool) -> int:
    """Cancel managed jobs, and wait until their clusters are released.

    \b
    Example:
      sky jobs cancel 3
    """
    if bool(job_ids) + everything + (name is not None) + (group is not None) != 1:
        raise click.UsageError("Give the ids of the jobs to cancel, or --name, --group or --all.")
    terminal.assume_yes = yes
    if everything and not terminal.confirm("Cancel every managed job?"):
        return 1
    if everything:
        targets = [job for job in list_managed(terminal) if not job.status.is_final]
    elif group is not None:
        member = find_managed(group, None, terminal)
        targets = [job for job in list_managed(terminal) if job.group == member.group] if member.group else [member]
    else:
        targets = [find_managed(job_id, name, terminal) for job_id in job_ids or [None]]
    ended = cancel_managed([job.job_id for job in targets], terminal)
    for line in map(_outcome, ended) if len(ended) <= _JOBS_NAMED else [f"{_counts([job.status for job in ended])}."]:
        terminal.note(line)
    return 0 if all(job.status.is_final for job in ended) else 1


def _controller_session() -> Session:
    cluster = controller_cluster()
    assert cluster is not None
    return Session(cluster)


def _show_log(request: Follow) -> int:
    assert request.job_id is not None
    try:
        job = write_managed_log(request, sys.stdout.buffer, terminal)
    except KeyboardInterrupt:
        terminal.note(f"\nDetached: the job goes on.\n{_how_to_follow(request.job_id)}")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    if job.status != ManagedStatus.SUCCEEDED:
        terminal.note(_outcome(job))
    return job.status.exit_code


def _outcome(job: ManagedJob) -> str:
    return f"Managed job {job.job_id} is {job.status}{f': {job.reason}' if job.reason else ''}".rstrip(".") + "."


def _how_to_follow(job_id: int) -> str:
    return f"  Follow it:  sky jobs logs {job_id}\n  Cancel it:  sky jobs cancel {job_id}"


def _rows(job: ManagedJob) -> list[list[object]]:
    """A pipeline has a row for the whole job, and then one for each task."""
    is_pipeline, age = job.tasks > 1, f"{duration(time.time() - job.submitted_at)} ago"
    words = [job.name, *(f"{variable}={value}" for variable, value in job.point.items())]
    name = " ".join(filter(None, [*words, f"(task {job.task} of {job.tasks})" if is_pipeline else None])) or None
    rows: list[list[object]] = [[job.job_id, name, age, *_progress_cells(job), job.reason]]
    for number, task in enumerate(job.pipeline if is_pipeline else (), 1):
        rows.append([f"{job.job_id}.{number}", task.name, None, *_progress_cells(task), None])
    return rows


def _progress_cells(run: ManagedJob | PipelineTask) -> list[object]:
    ran = duration((run.ended_at or time.time()) - run.started_at) if run.started_at else None
    return [ran, run.infra, run.recoveries, run.status]
