"""The `sky` command group, which finds each subcommand and turns errors into messages and exit codes.

A command imports its operation when it runs. That keeps `--help` and Tab completion, which load every file here,
from loading SQLAlchemy and the providers, and keeps each quick command from loading what its neighbours need.
"""

import signal
import sys
from collections.abc import Iterable
from importlib import import_module

import click

from sky.cli.terminal import terminal
from sky.model.errors import SkyError

# --help lists the commands under these titles, in this order. Each command maps to its file in this package.
_SECTIONS = {
    "Run jobs": {
        "launch": "launch",
        "exec": "exec",
        "jobs": "managed",
        "scale": "scale",
        "rerun": "records",
    },
    "Follow jobs": {
        "queue": "queue",
        "logs": "jobs",
        "show": "records",
        "top": "top",
        "dashboard": "dashboard",
        "wait": "jobs",
        "cancel": "jobs",
    },
    "Reach a cluster": {
        "ssh": "shells",
        "attach": "shells",
        "cp": "access",
        "port-forward": "access",
        "ssh-config": "access",
    },
    "Manage clusters": {
        "status": "status",
        "stop": "clusters",
        "start": "clusters",
        "down": "clusters",
        "autostop": "clusters",
        "clean": "clean",
        "recover": "clusters",
        "history": "records",
        "cost-report": "clusters",
        "storage": "storage",
    },
    "Set up": {
        "hosts": "hosts",
        "check": "infra",
        "gpus": "infra",
        "show-gpus": "infra",
        "catalog": "infra",
        "validate": "launch",
        "completion": "completion",
    },
}
_COMMANDS = {name: file for section in _SECTIONS.values() for name, file in section.items()}


class _LazyGroup(click.Group):
    """Loads a command's file, and the code for completion and suggestions, only when it is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = import_module(f"sky.cli.commands.{_COMMANDS[cmd_name]}")
        command = next(c for c in vars(module).values() if isinstance(c, click.Command) and c.name == cmd_name)
        if ctx.resilient_parsing:
            from sky.cli.commands.completion import add_completion

            add_completion(command)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from sky.cli.flag_help import write_sections

        def rows(names: Iterable[str]) -> list[tuple[str, str]]:
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            return [(str(command.name), command.short_help or "") for command in commands if not command.hidden]

        write_sections({title: rows(names) for title, names in _SECTIONS.items()}, formatter)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        is_unknown = args[0] not in _COMMANDS and not args[0].startswith("-")
        if (is_unknown or args[0] in ("ssh", "jobs", "gpus")) and not ctx.resilient_parsing:
            from sky.cli.commands.skypilot import stand_in_for

            if stand_in := stand_in_for(args):
                return args[0], stand_in, args[1:]
        if is_unknown and not ctx.resilient_parsing:
            from difflib import get_close_matches

            near = get_close_matches(args[0], _COMMANDS, n=1)
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean {near[0]!r}?" if near else ""))
        return super().resolve_command(ctx, args)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="`sky COMMAND --help` gives a command's flags and examples.",
)
@click.version_option(package_name="sky-orchestrator", prog_name="sky")
def sky() -> None:
    """Run a command on the right GPUs, wherever they are.

    \b
    Examples:
      sky hosts add thomas ubuntu@gpu1
      sky launch -c thomas --workdir . --gpus 1 -- python train.py
    """


def run_command_line() -> int:
    """Runs the command in `sys.argv`, and returns its exit code once all its output is written."""
    exit_code = _invoke()
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        terminal.error(f"Cannot write the output: {error.strerror}.")
        return 1
    return exit_code


def _invoke() -> int:
    try:
        result = sky.main(prog_name="sky", standalone_mode=False)
        return result if isinstance(result, int) else 0
    except click.ClickException as error:
        terminal.pause()
        error.show()
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        terminal.note("Interrupted.")
        return 128 + signal.SIGINT
    except SkyError as error:
        terminal.error(str(error))
        return error.exit_code
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        terminal.error(f"{error.strerror or error}{place}.")
        return 1
    finally:
        terminal.pause()
