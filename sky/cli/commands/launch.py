"""The commands that launch a task, or check that it could be launched: launch and validate."""

from typing import Any

import click
from msgspec import structs

from sky.cli.command import Command
from sky.cli.options import autostop_from, autostop_options, detach_option, output_option, yes_option
from sky.cli.output import printable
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
from sky.model.cluster import new_cluster_name
from sky.model.resources import Accelerator
from sky.model.states import ClusterStatus
from sky.model.units import plain_number
from sky.state.lookup import get_cluster
from sky.task.load import describe
from sky.task.options import Launching


@click.command(
    cls=TakesCommand,
    common="--cluster --gpus --workdir --infra --num-nodes --env --name --detach-run --yes --dryrun",
    short_help="Run a task, starting a cluster if need be.",
)
@click.argument("entrypoint", nargs=-1, metavar="[TASK.yaml] [-- COMMAND]")
@click.option("-c", "--cluster", metavar="NAME", help="The cluster to use or to start.")
@task_options
@queue_options
@detach_option
@autostop_options
@click.option("-r", "--retry-until-up", is_flag=True, help="Keep trying while no machine is available.")
@click.option("--dryrun", is_flag=True, help="Print the plan and the Ray YAML, and change nothing.")
@click.option("--no-setup", is_flag=True, help="Leave out the task's setup.")
@click.option("--force-setup", is_flag=True, help="Run the setup even if nothing has changed since it last ran.")
@click.option("--fast", is_flag=True, hidden=True, expose_value=False)  # Every launch skips what is done.
@yes_option
def launch(
    entrypoint: tuple[str, ...], cluster: str | None, detach_run: bool, dryrun: bool, yes: bool, **flags: Any
) -> int:
    """Run a task with its mounts and setup, on a cluster that is started if need be.

    After `--`, one argument is run by a shell, and several are run as they are.

    \b
    Examples:
      sky launch -c thomas --gpus 1080:1 -- python train.py
      sky launch -c thomas task.yaml
      sky launch -c thomas --workdir . --gpus 1 -d -- python train.py
    """
    terminal.assume_yes = yes
    launching = Launching(
        setup=not flags.pop("no_setup"),
        force_setup=flags.pop("force_setup"),
        autostop=autostop_from(flags),
        retry_until_up=flags.pop("retry_until_up"),
        flags=typed_keys(flags),
    )
    queueing, task = queueing_from(flags), task_from(entrypoint, flags)
    name = new_cluster_name() if cluster is None else cluster
    if dryrun:
        from sky.cli.plans import print_plan
        from sky.operations.clusters.plan import plan

        planned = plan(task, name, launching, queueing, terminal)
        for warning in planned.offers[0].warnings:
            terminal.warn(warning)
        terminal.pause()
        print_plan(planned)
        return 0
    from sky.cli.attach import follow_submission
    from sky.cli.job_input import follow_with_input, piped_console
    from sky.operations.clusters.launch import launch
    from sky.remote.session import Session

    console = piped_console(queueing, detach=detach_run) if task.run else None
    submission = launch(
        task, name, structs.replace(launching, console=console), queueing, typed_command(task), terminal
    )
    with Session(get_cluster(submission.cluster, or_ended=True)) as session:
        if session.cluster.status == ClusterStatus.PENDING and submission.job_id is None and not detach_run:
            from sky.operations.clusters.allocation import require_allocation

            require_allocation(session.cluster, terminal)
        if task.run:
            return follow_with_input(session, submission, console, detach=detach_run)
        return follow_submission(session, submission, detach_run)


@click.command(cls=Command, common="--output --env --secret", short_help="Check a task file.")
@click.argument("file")
@task_options
@output_option
def validate(file: str, output: str, **flags: Any) -> None:
    """Read a task file and say how it is understood. Its files, credentials and cloud are not needed.

    \b
    Example:
      sky validate task.yaml -o json
    """
    from sky.operations.jobs.validate import validate

    checked = validate(file, **flags)
    for warning in checked.warnings:
        terminal.warn(warning)
    described = [describe(task) | {"warnings": checked.warnings} for task in checked.tasks]
    if output == "json":
        terminal.print_json(described[0] if len(described) == 1 else described)
        return
    for task in checked.tasks:
        gpus = " or ".join(dict.fromkeys(_gpus_in_words(resources.accelerator) for resources in task.resources))
        nodes = f"{task.num_nodes} node{'s' * (task.num_nodes > 1)}"
        click.echo(printable(f"{file} is valid: {task.name or 'a task'} on {nodes} with {gpus}."))


def _gpus_in_words(accelerator: Accelerator | None) -> str:
    """Names GPUs of any type as `sky queue` does."""
    return f"{accelerator.type or 'GPU'}:{plain_number(accelerator.count)}" if accelerator else "no GPUs"
