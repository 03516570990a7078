"""The commands that list and delete named buckets and volumes."""

import time

import click

from sky.cli.command import Group
from sky.cli.options import async_option, output_option, yes_option
from sky.cli.output import duration
from sky.cli.terminal import terminal
from sky.model.errors import SkyError


@click.group(cls=Group, short_help="List or delete named buckets and volumes.")
def storage() -> None:
    """Manage the named buckets and volumes that your tasks have used.

    \b
    Example:
      sky storage ls
    """


@storage.command(short_help="List the named buckets and volumes.")
@click.option("-v", "--verbose", is_flag=True, hidden=True, expose_value=False)
@output_option
def ls(output: str) -> None:
    """List the named buckets and volumes that this client's tasks have used.

    \b
    Example:
      sky storage ls
    """
    from sky.operations.storage import list_storage

    found, now = list_storage(), time.time()
    if output == "json":
        terminal.print_json(found)
    elif found:
        rows = [
            (
                one.name,
                one.kind,
                one.place,
                "until deleted" if one.persistent else "until its clusters end",
                ", ".join(one.clusters) or None,
                f"{duration(now - one.used_at)} ago",
            )
            for one in found
        ]
        terminal.print_table(["NAME", "KIND", "PLACE", "KEPT", "CLUSTERS", "LAUNCHED"], rows)
    else:
        terminal.note("No launch from this client has named a bucket or a volume.")


@storage.command()
@click.argument("names", nargs=-1)
@click.option("-a", "--all", "everything", is_flag=True, help="Delete all of them.")
@click.option("--place", metavar="PLACE", help="Only those in this place, as `sky storage ls` shows it.")
@yes_option
@async_option
def delete(names: tuple[str, ...], everything: bool, place: str | None, yes: bool) -> int:
    """Delete buckets and volumes, with all that they hold. Names take globs.

    \b
    Example:
      sky storage delete my-run-7
    """
    from sky.operations.storage import delete_storage, matching_storage, title_of

    if bool(names) == everything:
        raise click.UsageError("Name the buckets or volumes, or pass --all.")
    terminal.assume_yes = yes
    records, exit_code = matching_storage(names or ["*"], place), 0
    titles = ", ".join(title_of(record) for record in records if record.is_ours)
    if not records:
        terminal.note("There are no buckets or volumes.")
    elif titles and not terminal.confirm(f"Delete {titles}, and all files there?", default=False):
        return 1
    for record in records:
        try:
            delete_storage(record, terminal)
        except SkyError as error:
            terminal.error(str(error))
            exit_code = 1
    return exit_code
