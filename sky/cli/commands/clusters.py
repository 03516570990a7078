"""The commands that manage existing clusters: stop, start, down, autostop, recover and cost-report."""

import sys
import time
from collections.abc import Callable
from typing import Any

import click

from sky.cli.command import Command
from sky.cli.options import (
    async_option,
    autostop_from,
    autostop_options,
    combine,
    config_option,
    output_option,
    yes_option,
)
from sky.cli.output import dollars, duration
from sky.cli.terminal import terminal
from sky.model.cluster import describe_machines
from sky.model.errors import SkyError
from sky.model.resources import Autostop
from sky.remote.parallel import try_each
from sky.remote.ssh_entries import update_entries
from sky.state.home import user_name
from sky.state.lookup import matching_clusters, reference

_DEFAULT_IDLE_MINUTES = 5
_RECENT_DAYS = 30


_cluster_arguments = combine(
    click.argument("clusters", nargs=-1),
    click.option("-a", "--all", "everything", is_flag=True, help="Every cluster."),
    yes_option,
    async_option,
    config_option(),
)


@click.command(cls=Command, short_help="Stop clusters, keeping their files and queues.")
@_cluster_arguments
def stop(clusters: tuple[str, ...], everything: bool, yes: bool) -> int:
    """Stop clusters. Running jobs are cancelled; files, history and waiting jobs stay for `sky start`.

    \b
    Example:
      sky stop thomas
    """
    from sky.operations.clusters.teardown import stop

    def stop_one(name: str) -> None:
        stop(name, terminal)
        terminal.note(f"Cluster {name} is stopped.")

    return _for_each_cluster(clusters, everything, yes, "Stop {}, and cancel what runs there?", stop_one)


@click.command(cls=Command, short_help="Start stopped clusters again.")
@_cluster_arguments
@autostop_options
def start(clusters: tuple[str, ...], everything: bool, yes: bool, **flags: Any) -> int:
    """Start clusters again after a stop, an interrupted stop or a reboot, and bring lost nodes back.

    \b
    Example:
      sky start thomas
    """
    from sky.operations.clusters.launch import start

    ends_at_once, question = flags["down"] and flags["idle_minutes"] is None, None
    if ends_at_once:
        terminal.warn("Without -i MINUTES, --down terminates a cluster as soon as it is idle, which may be at once.")
        question = "Start {} all the same?" if sys.stdin and sys.stdin.isatty() else None
    autostop = autostop_from(flags)
    return _for_each_cluster(clusters, everything, yes, question, lambda name: start(name, autostop, terminal))


@click.command(cls=Command, short_help="Terminate clusters.")
@_cluster_arguments
@click.option(
    "-p", "--purge", is_flag=True, help="Go on even if a host cannot be reached, or bucket writes would be lost."
)
@click.option("--delete-files", is_flag=True, help="Also delete its work folder, with your results, on your own hosts.")
def down(clusters: tuple[str, ...], everything: bool, yes: bool, purge: bool, delete_files: bool) -> int:
    """Terminate clusters and their jobs. `sky queue` and `sky logs` still work, and results on your own hosts stay.

    \b
    Example:
      sky down thomas
    """
    from sky.operations.clusters.teardown import down

    def down_one(name: str) -> None:
        down(name, terminal, purge=purge, delete_files=delete_files)
        terminal.note(f"Cluster {name} is down.")

    question = "End {}, and delete all results there?" if delete_files else "End {}, and cancel all jobs there?"
    return _for_each_cluster(clusters, everything, yes, question, down_one, deletes_files=delete_files)


@click.command(cls=Command, short_help="Stop or terminate clusters when they are idle.")
@autostop_options
@click.option("--cancel", is_flag=True, help="Turn autostop off.")
@_cluster_arguments
def autostop(clusters: tuple[str, ...], everything: bool, yes: bool, cancel: bool, **flags: Any) -> int:
    """Stop or terminate clusters after 5 idle minutes, or as many as -i says. This machine need not be on.

    \b
    Example:
      sky autostop mine -i 30 --down
    """
    from sky.operations.clusters.autostop import set_autostop

    if cancel and (flags["down"] or flags["wait_for"] or flags["idle_minutes"] not in (None, -1)):
        terminal.warn("--cancel turns autostop off, and leaves -i, --down and --wait-for without effect.")
    wanted = autostop_from(flags, _DEFAULT_IDLE_MINUTES)
    setting = Autostop(idle_minutes=None) if cancel or wanted is None else wanted

    def set_one(name: str) -> None:
        set_autostop(name, setting, terminal)
        if setting.if_on():
            what = "end" if setting.down else "stop"
            terminal.note(f"Cluster {name} will {what} after {setting.idle_minutes} idle minutes.")
        else:
            terminal.note(f"Cluster {name} stays on until you stop it.")

    return _for_each_cluster(clusters, everything, yes, None, set_one)


def _for_each_cluster(
    patterns: tuple[str, ...],
    everything: bool,
    yes: bool,
    question: str | None,
    act: Callable[[str], object],
    *,
    deletes_files: bool = False,
) -> int:
    """Asks `question`, if there is one, and acts on all the clusters at once. Returns the exit code."""
    if bool(patterns) == everything:
        raise click.UsageError("Name the clusters, or pass --all.")
    terminal.assume_yes = yes
    names = list(map(reference, matching_clusters(list(patterns), or_ended=deletes_files, or_earlier=deletes_files)))
    if not names:
        terminal.note("There are no clusters.")
    elif question and not terminal.confirm(question.format(", ".join(names)), default=not deletes_files):
        return 1
    failures = [result for result in try_each(act, names) if isinstance(result, SkyError)]
    update_entries()
    for failure in failures:
        terminal.error(str(failure))
    return 1 if failures else 0


@click.command(cls=Command, short_help="Attach to clusters that this client does not know.")
@click.argument("clusters", nargs=-1)
@click.option("--infra", metavar="PLACE", help="Search only this pool, site or cloud, such as ssh/POOL.")
@click.option("-y", "--yes", is_flag=True, help="Recover your own and any named clusters without asking.")
@output_option
def recover(clusters: tuple[str, ...], infra: str | None, yes: bool, output: str) -> int:
    """Find clusters on your hosts, at your sites and in the clouds, and ask which to record here.

    Use it from a second laptop, or after state.db is lost. Their jobs run on.

    \b
    Example:
      sky recover --infra ssh/thomas
    """
    from sky.operations.clusters.recover import adopt, find_unrecorded, require_found, shown_owner

    terminal.assume_yes = yes
    found = [cluster for cluster in find_unrecorded(infra, terminal) if not clusters or cluster.name in clusters]
    columns = ["name", "owner", "infra", "account", "resources", "status"]
    rows = [(c.name, shown_owner(c), c.offer.infra, c.account, c.offer.resources, c.status) for c in found]
    if output == "json":
        terminal.print_json([dict(zip(columns, row, strict=True)) for row in rows])
        if not yes:
            return 0
    elif found:
        terminal.print_table([column.upper() for column in columns], rows)
    require_found(clusters, found)
    if not found:
        terminal.note("Found no cluster that is new to this client.")
        return 0
    recovered = 0
    for cluster in found:
        if yes and not clusters and cluster.owner != user_name():
            terminal.note(f"{cluster.name} is {cluster.owner}'s. `sky recover {cluster.name}` takes it all the same.")
        elif terminal.confirm(f"Record {cluster.name}, which belongs to {shown_owner(cluster)}?"):
            terminal.note(f"Recovered {adopt(cluster, terminal).name}.")
            recovered += 1
    return 0 if recovered or yes else 1


@click.command("cost-report", cls=Command, short_help="Estimate what cloud clusters have cost.")
@click.option("-a", "--all", "all_", is_flag=True, help=f"Also those that ended over {_RECENT_DAYS} days ago.")
@output_option
def cost_report(all_: bool, output: str) -> None:
    """Estimate what cloud clusters have cost, ended ones too. Disks and traffic are not counted.

    \b
    Example:
      sky cost-report
    """
    from sky.operations.clusters.cost import cost_report

    now, every = time.time(), cost_report()
    shown = [one for one in every if all_ or (one.ended_at or now) > now - _RECENT_DAYS * 86400]
    if output == "json":
        terminal.print_json(shown)
        return
    if shown:
        rows = [
            (
                one.name,
                one.status,
                one.infra,
                describe_machines(len(one.resources), str(one.instance_type)) + " (spot)" * one.use_spot,
                f"{duration(now - one.launched_at)} ago",
                duration(one.seconds),
                dollars(one.hourly_price),
                "unknown" if one.cost is None else f"{'at most ' * one.is_upper_bound}${one.cost:,.2f}",
            )
            for one in shown
        ]
        terminal.print_table(["NAME", "STATUS", "INFRA", "MACHINES", "LAUNCHED", "PAID FOR", "$/HOUR", "COST"], rows)
        unknown = sum(one.cost is None for one in shown)
        total = f"${sum(one.cost or 0 for one in shown):,.2f}" + f", and {unknown} of unknown cost" * bool(unknown)
        click.echo(f"Total: {total}. This is an estimate from list prices, without disks and traffic.")
    if len(shown) < len(every):
        terminal.note(f"{len(every) - len(shown)} more ended over {_RECENT_DAYS} days ago; -a shows them.")
    elif not shown:
        terminal.note("No cluster has been rented from a cloud.")
