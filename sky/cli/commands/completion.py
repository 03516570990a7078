"""Tab completion: the command that prints the shell's script, and what is offered for each argument."""

import click
from click.shell_completion import CompletionItem, shell_complete

from sky.cli.command import Command
from sky.model.errors import SkyError
from sky.state.lookup import live_clusters


@click.command(cls=Command, short_help="Print a shell's completion script.")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and cluster names. Add the example to your ~/.bashrc.

    \b
    Example:
      eval "$(sky completion bash)"
    """
    shell_complete(click.get_current_context().find_root().command, {}, "sky", "_SKY_COMPLETE", f"{shell}_source")


def _complete_cluster(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    try:
        return [cluster.name for cluster in live_clusters() if cluster.name.startswith(typed)]
    except SkyError:
        return []


def _complete_entrypoint(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    """Offers task files, except for the first argument of `exec`, which is a cluster."""
    if context.command.name == "exec" and not context.params.get("entrypoint"):
        return list(map(CompletionItem, _complete_cluster(context, parameter, typed)))
    return [CompletionItem(typed, type="file")]


def add_completion(command: click.Command) -> click.Command:
    for parameter in command.params:
        if parameter.name in ("cluster", "clusters"):
            parameter._custom_shell_complete = _complete_cluster
        elif parameter.name in ("entrypoint", "file"):
            parameter._custom_shell_complete = _complete_entrypoint
    return command
