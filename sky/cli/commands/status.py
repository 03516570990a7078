"""The status command."""

import click

from sky.cli.cluster_table import print_clusters
from sky.cli.command import Command
from sky.cli.options import all_users_option, config_option, output_option
from sky.cli.terminal import terminal
from sky.model.companions import main_name
from sky.model.errors import ClusterNotUpError
from sky.operations.clusters import status as operation
from sky.operations.clusters.info import ClusterInfo


@click.command(cls=Command, short_help="List the clusters.")
@click.argument("clusters", nargs=-1)
@click.option("-r", "--refresh", is_flag=True, help="Ask each cluster, instead of trusting the local records.")
@click.option("-v", "--verbose", is_flag=True, help="Show where each runs, all its hosts, and whole commands.")
@click.option("--ip", is_flag=True, help="Print only the address of one cluster's head.")
@click.option("--endpoints", is_flag=True, help="Print where one cluster's open ports are reached.")
@click.option(
    "--endpoint", type=click.IntRange(1, 65535), metavar="PORT", help="Print where this port of one cluster is reached."
)
@output_option
@all_users_option
@config_option()
def status(
    clusters: tuple[str, ...],
    refresh: bool,
    verbose: bool,
    ip: bool,
    endpoints: bool,
    endpoint: int | None,
    output: str,
) -> None:
    """List the clusters, as last recorded. Names may be globs.

    \b
    Example:
      sky status -r
    """
    found = operation.status(clusters, terminal, refresh=refresh)
    if ip and output == "json":
        terminal.print_json(_only_cluster(found).head_ip)
    elif ip:
        click.echo(_only_cluster(found).head_ip)
    elif endpoints or endpoint:
        info = _only_cluster(found)
        if not (ports := [str(endpoint)] if endpoint else info.ports):
            terminal.note(f"{info.name} was launched with no --ports.")
        mapped = operation.mapped_endpoints(info.name, [endpoint] if endpoint else None)
        addresses = list(mapped.values()) if mapped else [f"{info.head_ip}:{port}" for port in ports]
        if output == "json":
            terminal.print_json(addresses)
        else:
            click.echo("".join(f"{address}\n" for address in addresses), nl=False)
    elif output == "json":
        terminal.print_json(found)
    elif not found:
        terminal.note("No clusters. `sky launch -c NAME -- COMMAND` starts one.")
    else:
        print_clusters(found, verbose=verbose)


def _only_cluster(found: list[ClusterInfo]) -> ClusterInfo:
    if len({main_name(info.name) for info in found}) != 1:  # A cluster comes before its companions.
        raise click.UsageError("This needs exactly one cluster, as in: sky status --ip NAME")
    if found[0].head_ip is None:
        raise ClusterNotUpError(f"Cluster {found[0].name} has no address while it is {found[0].status}.")
    return found[0]
