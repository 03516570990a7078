"""The classes of sky's commands, which differ from click's in how --help lists the flags."""

from typing import Any

import click


class Command(click.Command):
    """`common` names the flags that --help lists first, with spaces between them."""

    def __init__(self, *arguments: Any, common: str = "", **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.common = common.split()

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from sky.cli.flag_help import write_flags  # Only --help needs it.

        write_flags(self.get_params(ctx), self.common, ctx, formatter)


class Group(click.Group):
    command_class = Command

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Keeps the order of their definitions, in which the most used come first."""
        return list(self.commands)
