"""The commands that show and change where jobs can run: check, gpus and catalog."""

import time
from collections.abc import Sequence

import click

from sky.cli.command import Command, Group
from sky.cli.options import config_option, output_option
from sky.cli.output import dollars, duration
from sky.cli.plans import describe_catalogs
from sky.cli.terminal import terminal
from sky.model.errors import SkyError
from sky.operations import inventory
from sky.planning.machine_fit import RentedGpus
from sky.providers.base import Diagnosis, GpuListing
from sky.remote.parallel import do_each

_infra_option = click.option(
    "--infra", metavar="PLACE", help="Only this provider or place, such as ssh/POOL or aws/us-east-1."
)


@click.command(cls=Command, short_help="Check that hosts and providers work.")
@click.argument("places", nargs=-1, metavar="[INFRA]...")
@_infra_option
@click.option("-v", "--verbose", is_flag=True, hidden=True, expose_value=False)  # Every finding is shown.
@click.option("--deep", is_flag=True, help="Also run a tiny job at an HPC site, and report from its compute node.")
@output_option
@config_option()
def check(places: tuple[str, ...], infra: str | None, deep: bool, output: str) -> int:
    """Check these places, or each that is set up and every cloud, with a remedy for each finding.

    Nothing is changed there. Clouds that work are enabled for later launches.

    \b
    Examples:
      sky check ssh/thomas
      sky check aws gcp
      sky check slurm --deep
    """
    named = list(dict.fromkeys(filter(None, (*places, infra))))
    if deep:
        found = [line for place in named or [""] for line in inventory.check_deeply(place, terminal)]
    elif len(named) > 1:
        found = [line for lines in do_each(_check_among_others, named) for line in lines]
    else:
        found = inventory.check(next(iter(named), None), terminal)
    if output == "json":
        terminal.print_json(found)
    else:
        rows = [(line.infra, line.subject, line.level, f"{line.text} {line.remedy}".strip()) for line in found]
        terminal.print_table(["INFRA", "SUBJECT", "STATUS", "DETAIL"], rows)
    return 1 if any(line.level == "error" for line in found) else 0


def _check_among_others(place: str) -> list[Diagnosis]:
    """A place that sky does not know must not keep the others from being checked."""
    try:
        return inventory.check(place, terminal)
    except SkyError as error:
        return [Diagnosis(place, "settings", "error", str(error))]


@click.group(cls=Group, short_help="See which GPUs there are.")
def gpus() -> None:
    """See which GPUs there are.

    \b
    Example:
      sky gpus list
    """


@gpus.command("list", short_help="List the GPUs that can be reached, with their prices.")
@click.argument("gpu", required=False, metavar="[GPU[:COUNT]]")
@_infra_option
@click.option("--cloud", hidden=True)
@click.option("--region", hidden=True)
@click.option("-a", "--all", "--all-regions", "all_regions", is_flag=True, help="Every region, not just the cheapest.")
@click.option("-v", "--verbose", is_flag=True, help="Add each cloud machine's CPUs, memory and zones.")
@output_option
@config_option()
def list_gpus(
    gpu: str | None,
    infra: str | None,
    cloud: str | None,
    region: str | None,
    all_regions: bool,
    verbose: bool,
    output: str,
) -> None:
    """List the GPUs that can be reached, by the names that --gpus takes, with the clouds' prices.

    \b
    Example:
      sky gpus list A100
    """
    if infra and (cloud or region):
        raise click.UsageError("--cloud and --region cannot go with --infra. Write --infra CLOUD/REGION.")
    found = inventory.list_gpus(gpu, infra or cloud, terminal, all_regions=all_regions, region=region)
    if output == "json":
        terminal.print_json(found)
    elif not found:
        terminal.note(f"No {gpu or 'GPUs'} found. `sky hosts add` adds a host, and `sky check` enables the clouds.")
    else:
        _print_gpus(found, verbose=verbose)


show_gpus = Command("show-gpus", callback=list_gpus.callback, params=list_gpus.params, help=list_gpus.help, hidden=True)


def _print_gpus(listings: Sequence[GpuListing], *, verbose: bool) -> None:
    clouds = [one.infra.partition("/")[0] for one in listings if isinstance(one, RentedGpus)]
    columns = ["GPU", "COUNT", "MEMORY", "INFRA", "MACHINE"]
    at_a_site = any(one.site_name for one in listings)
    columns += ["SITE'S NAME"] * at_a_site
    if clouds:
        columns += ["$/HOUR", "SPOT $/HOUR", *["CPUS", "HOST MEMORY", "ZONES"] * verbose]
    rows = []
    for one in listings:
        row = [one.gpu, one.count, one.memory_gib and f"{one.memory_gib:g} GiB", one.infra, one.machine]
        row += [one.site_name] * at_a_site
        if isinstance(one, RentedGpus):
            row += [dollars(one.hourly_price), dollars(one.spot_price)]
            row += [f"{one.cpus:g}", f"{one.host_memory_gib:g} GiB"] if one.cpus else [None, None]
            row += [" ".join(one.zones) or None]
        rows.append((row + [None] * len(columns))[: len(columns)])
    terminal.print_table(columns, rows)
    if clouds:
        terminal.note(describe_catalogs(clouds))


@click.group(cls=Group, short_help="Refresh or import the clouds' prices.")
def catalog() -> None:
    """Manage the cached lists of the clouds' machines and prices.

    \b
    Example:
      sky catalog update
    """


@catalog.command(short_help="Fetch the clouds' prices, or import them from a file.")
@click.argument("arguments", nargs=-1, metavar="[CLOUD] [FILE.csv]")
@click.option("--from", "file", metavar="FILE.csv", help="Import this file instead of asking the cloud.")
@click.option("--infra", "--cloud", "cloud", hidden=True)
@output_option
def update(arguments: tuple[str, ...], file: str | None, cloud: str | None, output: str) -> None:
    """Fetch the catalog of a cloud, or of all that are enabled; or replace one with a CSV file.

    \b
    Examples:
      sky catalog update
      sky catalog update aws --from vms.csv
    """
    files = [*filter(None, [file]), *(text for text in arguments if "." in text or "/" in text)]
    clouds = [*filter(None, [cloud]), *(text for text in arguments if text not in files)]
    if len(files) > 1 or len(clouds) > 1:
        raise click.UsageError("Give at most one cloud and one file: sky catalog update CLOUD --from FILE.csv")
    _print_catalogs(inventory.update_catalog(next(iter(clouds), None), next(iter(files), None), terminal), output)


@catalog.command("list")
@output_option
def list_(output: str) -> None:
    """List the cached catalogs, with their source and age.

    \b
    Example:
      sky catalog list
    """
    if (found := inventory.list_catalogs()) or output == "json":
        _print_catalogs(found, output)
    else:
        terminal.note("No catalog is cached. `sky catalog update` fetches or imports one.")


def _print_catalogs(catalogs: list[inventory.CatalogSummary], output: str) -> None:
    if output == "json":
        terminal.print_json(catalogs)
        return
    rows = [
        (
            c.cloud,
            c.machines,
            len(c.regions),
            c.file or "its API",
            duration(time.time() - c.updated_at),
            " ".join(c.gpus),
        )
        for c in catalogs
    ]
    terminal.print_table(["CLOUD", "MACHINES", "REGIONS", "SOURCE", "AGE", "GPUS"], rows)
