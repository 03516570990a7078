"""The command that shows and frees disk space on a cluster's hosts."""

import sys
from functools import partial
from typing import TYPE_CHECKING

import click

from sky.cli.command import Command
from sky.cli.options import amount_from, output_option, yes_option
from sky.cli.output import duration
from sky.cli.terminal import terminal
from sky.model.units import parse_seconds
from sky.state.lookup import get_cluster

if TYPE_CHECKING:
    from sky.operations.clusters.clean import Cleaning

_NAMED_CLUSTERS = 5
_LOSSES = {
    "logs": "all but the last lines of ended jobs' logs",
    "snapshots": "the code that `sky rerun` needs for ended jobs",
    "results": "the results that match",
}


@click.command(cls=Command, short_help="Show and free disk space on a cluster's hosts.")
@click.argument("cluster")
@click.option("--dryrun", is_flag=True, help="Only show what would be freed.")
@click.option("--only", multiple=True, metavar="KINDS", help="Free only these: runtimes, snapshots, images or logs.")
@click.option("--older-than", metavar="DURATION", help="Free only what was last used this long ago: 7d.")
@click.option("--results", multiple=True, metavar="GLOB", help="Also delete these results: 'checkpoints/*' or '*'.")
@yes_option
@output_option
def clean(
    cluster: str,
    dryrun: bool,
    only: tuple[str, ...],
    older_than: str | None,
    results: tuple[str, ...],
    yes: bool,
    output: str,
) -> int:
    """Free the old runtimes, snapshots, images and logs that no cluster or unfinished job needs.

    Results stay, unless --results names them.

    \b
    Examples:
      sky clean thomas --dryrun
      sky clean thomas --only logs --older-than 7d
    """
    from sky.operations.clusters.clean import Cleaning, CleanOptions

    terminal.assume_yes = yes
    seconds = amount_from("--older-than", older_than, partial(parse_seconds, bare_unit="d"))
    options = CleanOptions(only=only, results=results, older_than=seconds or 0)
    cleaning = Cleaning(get_cluster(cluster, or_ended=True), options, terminal)
    ended_clusters, frees = cleaning.ended_clusters, not dryrun and _total(cleaning) > 0
    # A script may free what can be sent again or is only a log, but results always need a yes.
    asks = frees and not yes and (bool(results) or bool(sys.stdin and sys.stdin.isatty()))
    if asks:
        if output != "json":
            _print_table(cleaning, "TO FREE")
        if not terminal.confirm(_question(cleaning), default=not results):
            return 1
    if frees:
        cleaning.free()
    if output == "json":
        terminal.print_json(cleaning.spaces)
    elif not asks:
        _print_table(cleaning, "TO FREE" if dryrun else "FREED")
    _summarize(cleaning, dryrun, ended_clusters)
    if results and not any(space.freed_bytes for space in cleaning.spaces if space.kind == "results"):
        finding = "No result matches --results"
        if seconds:
            finding = f"Nothing that matches --results is older than {duration(seconds)}"
        terminal.warn(f"{finding}. Code, mounts and Python environments are never deleted.")
    cleaning.raise_problems()
    return 0


def _total(cleaning: "Cleaning") -> int:
    return sum(space.freed_bytes for space in cleaning.spaces)


def _print_table(cleaning: "Cleaning", last_title: str) -> None:
    rows = [
        [
            space.hosts[0] + (f" +{len(space.hosts) - 1}" if len(space.hosts) > 1 else ""),
            space.kind,
            "over " * space.is_partial + _size(space.size_bytes),
            _size(space.freed_bytes) if space.freed_bytes else None,
        ]
        for space in cleaning.spaces
    ]
    terminal.print_table(["HOST", "KIND", "SIZE", last_title], rows)


def _question(cleaning: "Cleaning") -> str:
    kinds = {space.kind for space in cleaning.spaces if space.freed_bytes}
    losses = ", and ".join(loss for kind, loss in _LOSSES.items() if kind in kinds)
    return f"Free {_size(_total(cleaning))}?" + (f" That deletes {losses}." if losses else "")


def _summarize(cleaning: "Cleaning", dryrun: bool, ended_clusters: dict[str, int]) -> None:
    total = _total(cleaning)
    done = f"{'Would free' if dryrun else 'Freed'} {_size(total)}" if total else "There is nothing to free"
    fullest = min(cleaning.free_bytes.items(), key=lambda pair: pair[1], default=None)
    least = ", the least of any host" if len(cleaning.free_bytes) > 1 else ""
    terminal.note(f"{done}." + (f" {fullest[0]} has {_size(fullest[1])} free{least}." if fullest else ""))
    if ended_clusters:
        largest = sorted(ended_clusters.items(), key=lambda pair: -pair[1])[:_NAMED_CLUSTERS]
        names = ", ".join(f"{name} ({_size(size)})" for name, size in largest)
        more = f" and {len(ended_clusters) - len(largest)} more" if len(ended_clusters) > len(largest) else ""
        terminal.note(
            f"Ended clusters keep their results there: {names}{more}. `sky down --delete-files` deletes them."
        )


def _size(size: int) -> str:
    for unit, shift in (("TiB", 40), ("GiB", 30), ("MiB", 20)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size >> 10} KiB"
