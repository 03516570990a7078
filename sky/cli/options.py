"""The flags and argument types that several commands share. Those that describe a task are in task_options.py."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_args

import click

from sky.cli.terminal import terminal
from sky.model.errors import InvalidInputError
from sky.model.resources import Autostop, IdleRule

_F = TypeVar("_F", bound=Callable[..., Any])


def combine(*decorators: Callable[[Any], Any]) -> Callable[[_F], _F]:
    """Returns one decorator that adds all these options to a command, in this order."""

    def decorate(command: _F) -> _F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _apply_config(_: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    if not values:
        return None
    from sky.operations.skypilot_config import apply_config_flags  # Most commands are given no --config.

    for_task = apply_config_flags(values, terminal)
    for section in () if option.expose_value else for_task:
        terminal.warn(f"--config {section} has no effect here: it sets a task's `config`. Give it to `sky launch`.")
    return for_task


def config_option(*, for_task: bool = False) -> Callable[[_F], _F]:
    """A command that takes a task receives what belongs in that task's `config:`."""
    return click.option(
        "--config",
        multiple=True,
        metavar="KEY=VALUE|FILE",
        callback=_apply_config,
        expose_value=for_task,
        hidden=not for_task,
        help="A setting for this command alone: slurm.partition=gpu or aws.vpc=lab.",
    )


def _tell_of_async(_: click.Context, __: click.Parameter, is_async: bool) -> None:
    if is_async:
        terminal.note("--async has no effect here: with no server to hand the work to, the command waits for it.")


class PortPair(NamedTuple):
    local: int | None
    remote: int


def parse_ports(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> tuple[PortPair, ...]:
    pairs = []
    for text in texts:
        match = re.fullmatch(r"(?:([0-9]{1,5}):(?:localhost:|127\.0\.0\.1:)?)?([0-9]{1,5})", text)
        if not match or not 0 < int(match[2]) <= 65535 or int(match[1] or 0) > 65535:
            raise click.UsageError(f"{text!r} is not PORT or LOCAL:PORT, with numbers from 1 to 65535.")
        pairs.append(PortPair(int(match[1]) if match[1] else None, int(match[2])))
    return tuple(pairs)


forward_option = click.option(
    "-L",
    "--forward",
    "forwards",
    multiple=True,
    callback=parse_ports,
    metavar="[LOCAL:]PORT",
    help="Reach this port from this machine while the terminal is open.",
)
terminal_options = combine(
    forward_option,
    click.option("--idle-limit", metavar="DURATION", help="End a job whose terminal is idle this long; 0 means never."),
)
JOB_ID = click.IntRange(0, 2**62)
JOB_ID.name = "job id"  # Errors name the type, which would be "integer range".
group_option = click.option(
    "-g", "--group", type=JOB_ID, metavar="ID", help="The whole sweep that this job belongs to."
)
detach_option = click.option(
    "-d", "--detach-run", "--async/--no-async", "detach_run", help="Return once the job is in the queue."
)
async_option = click.option("--async/--no-async", hidden=True, expose_value=False, callback=_tell_of_async)
# SkyPilot hides other users' clusters and jobs unless it is given this flag. sky always lists them.
all_users_option = click.option("-u", "--all-users", is_flag=True, hidden=True, expose_value=False)
yes_option = click.option("-y", "--yes", is_flag=True, help="Answer yes to every question.")
output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    metavar="FORMAT",
    help="Print the result as a table, or as json.",
)
autostop_options = combine(
    click.option(
        "-i",
        "--idle-minutes-to-autostop",
        "--idle-minutes",
        "idle_minutes",
        type=click.IntRange(-1, 10**7),
        metavar="MINUTES",
        help="Stop the cluster after it has been idle for this long; -1 turns autostop off.",
    ),
    click.option("--down", is_flag=True, help="Terminate the idle cluster instead of stopping it."),
    click.option(
        "--wait-for",
        type=click.Choice(get_args(IdleRule)),
        metavar="RULE",
        help="What keeps the cluster from being idle: jobs_and_ssh, jobs or none.",
    ),
)


def autostop_from(flags: dict[str, Any], default_minutes: int | None = None) -> Autostop | None:
    """Removes the autostop flags from `flags`. Without a default, `--down` alone means as soon as the jobs are done."""
    minutes, down, wait_for = flags.pop("idle_minutes"), flags.pop("down"), flags.pop("wait_for")
    if minutes is None:
        minutes = 0 if down and default_minutes is None else default_minutes
    if minutes is None:
        if wait_for:
            raise click.UsageError("--wait-for goes with -i or --down.")
        return None
    return Autostop(idle_minutes=minutes, down=down, wait_for=wait_for or "jobs_and_ssh")


def amount_from(flag: str, text: str | None, parse: Callable[[str], float]) -> float | None:
    """Parses a flag's value, if it was given. An error names the flag."""
    try:
        return None if text is None else parse(text)
    except InvalidInputError as error:
        raise InvalidInputError(f"{flag}: {error}") from None
