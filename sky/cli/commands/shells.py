"""The commands that give the user a terminal on a cluster: ssh and attach."""

import os
from typing import Any

import click

from sky.cli.command import Command
from sky.cli.options import JOB_ID, PortPair, amount_from, forward_option, terminal_options
from sky.cli.task_options import TakesCommand, command_from, typed_command, typed_keys
from sky.cli.terminal import terminal
from sky.model.cluster import Cluster
from sky.model.states import JobStatus
from sky.model.units import parse_gib, parse_seconds
from sky.protocol.messages import GetSpec, Spec
from sky.remote.session import Session
from sky.state.lookup import cluster_of_job
from sky.task.load import load_task
from sky.task.options import Queueing, parse_hosts


@click.command(
    cls=TakesCommand,
    common="--gpus --job --node --forward",
    short_help="Open a shell on a cluster, on a GPU or in a job.",
)
@click.argument("cluster")
@click.argument("words", nargs=-1, metavar="[-- COMMAND]")
@click.option("--node", type=click.IntRange(0), metavar="N", help="Which node; 0 is the head.")
@click.option("--job", "job_id", type=JOB_ID, metavar="ID", help="Enter this running job, with its GPUs.")
@click.option("--gpus", metavar="[TYPE:]N", help="Wait for these GPUs, and hold them: 1, 1080:1 or A100:0.5.")
@click.option("--gpu-memory", metavar="SIZE", help="Reserve this much of each GPU, and share it: 8GB.")
@click.option("--cpus", metavar="N", help="Hold this many CPUs.")
@click.option("--memory", metavar="SIZE", help="Hold this much memory: 16 or 16GB.")
@click.option("--host", "hosts", multiple=True, metavar="NAME", help="Hold them on one of these hosts.")
@click.option("--time-limit", metavar="DURATION", help="Release them after this long: 30m or 2h.")
@terminal_options
def ssh(
    cluster: str,
    words: tuple[str, ...],
    node: int | None,
    job_id: int | None,
    forwards: tuple[PortPair, ...],
    **flags: Any,
) -> int:
    """Open a shell in a cluster's work folder, or run a command there.

    By itself it holds no GPU. With --gpus it is a job: it waits its turn, and `sky attach` returns to it.

    \b
    Examples:
      sky ssh thomas --gpus 1
      sky ssh thomas --job 7
      sky ssh thomas --node 1 -- nvidia-smi
      sky ssh thomas --gpus 1 -L 8888 -- jupyter lab --no-browser --port 8888 --port-retries 0
    """
    from sky.cli.interactive import forwarding
    from sky.operations.clusters.access import shell

    found, command, is_terminal = cluster_of_job(cluster, job_id), command_from(words), os.isatty(0) and os.isatty(1)
    if given := typed_keys(flags):
        flag = "--" + min(given).replace("_", "-").replace("hosts", "host")
        if job_id is not None:
            raise click.UsageError(f"--job enters a job that runs, and {flag} is for a new one. Give only one of them.")
        if node is not None:
            raise click.UsageError(f"With {flag} the queue picks the node. Use --host NAME in place of --node.")
        return _shell_as_job(found, command, forwards, flags, is_terminal=is_terminal)
    if job_id is None and (command is None or os.isatty(2)):
        terminal.note(
            "This shell is outside the queue and holds no GPU, so jobs may be using any that it sees. "
            f"`sky ssh {found.name} --gpus 1` holds one."
        )
    if job_id is not None and command is None and is_terminal:
        _point_to_terminal(found, job_id)
    with forwarding(found, forwards, node=node or 0 if job_id is None else None, job_id=job_id):
        return shell(found, command or (), node, terminal=is_terminal, job_id=job_id)


def _point_to_terminal(cluster: Cluster, job_id: int) -> None:
    """Someone who has lost a job's terminal may expect `--job` to bring it back."""
    with Session(cluster) as session:
        console = session.call(GetSpec(job_id), Spec).spec.console
    if console and console.has_terminal:
        terminal.note(f"This is a new shell. `sky attach {cluster.name} {job_id}` returns to the job's own terminal.")


def _shell_as_job(
    cluster: Cluster,
    command: str | tuple[str, ...] | None,
    forwards: tuple[PortPair, ...],
    flags: dict[str, Any],
    *,
    is_terminal: bool,
) -> int:
    """Returns the command's own exit code, as every `sky ssh` does, or else the code for the job's status."""
    from sky.cli.interactive import as_shell, follow_terminal, terminal_console
    from sky.cli.job_input import follow_with_input, piped_console
    from sky.operations.jobs.queue import find_job
    from sky.operations.jobs.submit import exec_task

    idle_limit = flags.pop("idle_limit")
    queueing = Queueing(
        hosts=parse_hosts(flags.pop("hosts")),
        time_limit=amount_from("--time-limit", flags.pop("time_limit"), parse_seconds),
        gpu_memory_gib=amount_from("--gpu-memory", flags.pop("gpu_memory"), parse_gib),
    )
    task = as_shell(load_task(run=command, **flags))
    has_terminal = is_terminal or bool(forwards) or idle_limit is not None
    console = (
        terminal_console(queueing, idle_limit, forwards) if has_terminal else piped_console(queueing, detach=False)
    )
    with Session(cluster) as session:
        submission = exec_task(session, task, queueing, typed_command(task), terminal, console=console)
        if has_terminal:
            exit_code = follow_terminal(session, submission, forwards, detach=False)
        else:
            exit_code = follow_with_input(session, submission, console, detach=False)
        if exit_code == JobStatus.FAILED.exit_code:
            return find_job(session, submission.job_id, terminal).exit_code or exit_code
        return exit_code


@click.command(cls=Command, short_help="Return to a job's terminal.")
@click.argument("cluster")
@click.argument("job_id", type=JOB_ID, required=False, metavar="[JOB]")
@forward_option
def attach(cluster: str, job_id: int | None, forwards: tuple[PortPair, ...]) -> int:
    """Return to the terminal of a job from `sky exec -it` or `sky ssh --gpus`. With no JOB, to your only one.

    To leave the job running, press Enter and type ~. The exit code is the job's state, as for `sky logs`.

    \b
    Example:
      sky attach thomas 7
    """
    from sky.cli.interactive import show_terminal
    from sky.operations.clusters.access import require_current_runtime
    from sky.operations.jobs.holders import holder
    from sky.operations.jobs.interactive import only_terminal_job

    with Session(holder(cluster, job_id, or_ended=False)) as session:
        require_current_runtime(session.cluster, "jobs with a terminal")
        return show_terminal(session, only_terminal_job(session) if job_id is None else job_id, forwards, is_new=False)
