"""The exec command. It has a file to itself, since building the flags of `launch` would slow it."""

from typing import Any

import click

from sky.cli.job_input import follow_with_input, piped_console
from sky.cli.options import PortPair, detach_option, terminal_options
from sky.cli.task_options import (
    TakesCommand,
    queue_options,
    queueing_from,
    task_from,
    task_options,
    typed_command,
    typed_keys,
)
from sky.cli.terminal import terminal
from sky.operations.jobs.submit import exec_task
from sky.remote.session import Session
from sky.state.lookup import get_cluster


class _Exec(TakesCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Reads `-i -t` as `-it`, though `-t` alone names an instance type."""
        end = args.index("--") if "--" in args else len(args)
        for at in range(end - 1):
            if {args[at], args[at + 1]} == {"-i", "-t"}:
                return super().parse_args(ctx, [*args[:at], "-it", *args[at + 2 :]])
        return super().parse_args(ctx, args)


@click.command(
    "exec",
    cls=_Exec,
    common="--gpus --workdir --num-nodes --env --name --sweep --detach-run --tty",
    short_help="Run a task on a cluster that is up.",
)
@click.argument("entrypoint", nargs=-1, metavar="CLUSTER [TASK.yaml] [-- COMMAND]")
@click.option("-c", "--cluster", hidden=True)
@task_options
@queue_options
@detach_option
@click.option("-it", "-ti", "--tty", is_flag=True, help="Give the job a terminal. With no command, run a shell.")
@click.option("-i", "--stdin", "pass_input", is_flag=True, help="Pass standard input on, even from a terminal.")
@terminal_options
def exec_(
    entrypoint: tuple[str, ...],
    cluster: str | None,
    detach_run: bool,
    tty: bool,
    pass_input: bool,
    idle_limit: str | None,
    forwards: tuple[PortPair, ...],
    **flags: Any,
) -> int:
    """Queue a task on a cluster that is up, and follow its output. Setup and mounts are left out.

    After `--`, one argument is run by a shell, and several are run as they are. Piped input goes to the job.

    \b
    Examples:
      sky exec thomas --gpus 2080:1 -- python eval.py
      sky exec thomas --workdir . --gpus 1 --sweep lr=0.1,0.01 -- './fit $lr'
      sky exec -it thomas --gpus 1 -- python -m pdb train.py
    """
    if cluster is None:
        if not entrypoint:
            raise click.UsageError("Name a cluster: sky exec CLUSTER -- COMMAND")
        cluster, entrypoint = entrypoint[0], entrypoint[1:]
    if not tty and (forwards or idle_limit is not None):
        raise click.UsageError("-L and --idle-limit go with -it. `sky port-forward --job ID` reaches any job's port.")
    if forwards and detach_run:
        raise click.UsageError("-L forwards only while this command runs, so it cannot go with -d.")
    with Session(get_cluster(cluster)) as session:
        queueing, task = queueing_from(flags), task_from(entrypoint, flags)
        command, keys = typed_command(task), typed_keys(flags)
        if not tty:
            console = piped_console(queueing, detach=detach_run, is_asked=pass_input)
            submission = exec_task(session, task, queueing, command, terminal, keys, console=console)
            return follow_with_input(session, submission, console, detach=detach_run, is_asked=pass_input)
        from sky.cli import interactive  # A job without a terminal need not load the streams.

        console = interactive.terminal_console(queueing, idle_limit, forwards)
        submission = exec_task(session, interactive.as_shell(task), queueing, command, terminal, keys, console=console)
        if task.num_nodes > 1:
            terminal.note("Rank 0 gets the terminal. `sky logs` shows the output of all ranks.")
        return interactive.follow_terminal(session, submission, forwards, detach=detach_run)
