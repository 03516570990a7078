"""`sky hosts`: the pools of SSH hosts, and which of their hosts take jobs."""

import shlex
import sys
from typing import Any

import click

from sky.cli.command import Group
from sky.cli.options import output_option
from sky.cli.terminal import terminal
from sky.operations import inventory
from sky.state.config import config_path
from sky.state.home import short_path


@click.group(cls=Group, short_help="Manage your own SSH hosts.")
def hosts() -> None:
    """Manage the pools of SSH hosts in config.yaml.

    \b
    Example:
      sky hosts add thomas ubuntu@gpu1
    """


@hosts.command(
    common="--user --port --identity-file --proxy-jump", short_help="Add hosts to a pool, or start a new pool."
)
@click.argument("pool")
@click.argument("destinations", nargs=-1, metavar="[[USER@]HOST[:PORT]]...")
@click.option("-u", "--user", metavar="NAME", help="The user to log in as.")
@click.option("-p", "--port", type=click.IntRange(1, 65535), metavar="PORT", help="The SSH port.")
@click.option("-i", "--identity-file", metavar="FILE", help="A private key.")
@click.option("-J", "--proxy-jump", metavar="HOST", help="A host to jump through.")
@click.option("--password", is_flag=True, help="Ask for a password, or read it from stdin. It is kept in config.yaml.")
@click.option("--gpus", metavar="TYPE:N,...", help="Declare the GPUs, in GPU order, and do not probe.")
@click.option("--secret", "secrets", multiple=True, metavar="NAME[=VALUE]", help="A secret that the setup needs.")
@click.option("--secret-file", metavar="FILE", help="A file of such secrets.")
@output_option
def add(
    pool: str, destinations: tuple[str, ...], password: bool, gpus: str | None, output: str, **settings: Any
) -> None:
    """Probe hosts, show their GPUs, and add them to a pool. A pool that does not exist is made.

    With only a host's name, the host gets a pool of its own, which has that name. Hosts join their pool's running
    clusters, run their setup, and take jobs.

    \b
    Examples:
      sky hosts add thomas ubuntu@gpu1 ubuntu@gpu2:2222
      sky hosts add shelby
    """
    from sky.operations.clusters.hosts import join_clusters
    from sky.task.load import load_task

    secrets = load_task(secrets=settings.pop("secrets"), secret_file=settings.pop("secret_file")).secrets
    if password and sys.stdin.isatty():
        settings["password"] = click.prompt("Password", hide_input=True, err=True)
    elif password:
        settings["password"] = sys.stdin.readline().rstrip("\r\n")
    pools = list(dict.fromkeys(host.pool for host in inventory.list_hosts()))
    added = inventory.add_hosts(pool, destinations, settings | {"accelerators": _parse_declared_gpus(gpus)}, terminal)
    _print_hosts(added, output)
    for host in added:
        for problem in host.problems:
            terminal.warn(f"{host.host}: {problem}")
    pool, names = added[0].pool, [host.host for host in added]
    clusters = join_clusters(pool, names, secrets, terminal)
    terminal.note(f"Added to {'' if pool in pools else 'the new '}pool {pool}, in {short_path(config_path())}.")
    if pool not in pools and pools and not destinations:
        terminal.note(_how_to_move(pool, names[0], pools))
    if not clusters:
        terminal.note(f"  Try it:  sky launch -c {pool} -- echo hi")


def _how_to_move(pool: str, host: str, others: list[str]) -> str:
    """Someone who names only a host may have meant it for the pool that they have."""
    other = others[0] if len(others) == 1 else "POOL"
    return f"  To have it in {other} instead:  sky hosts remove {pool} && sky hosts add {other} {shlex.quote(host)}"


@hosts.command("list")
@output_option
def list_hosts(output: str) -> None:
    """List the pools and their hosts, without contacting them.

    \b
    Example:
      sky hosts list
    """
    found = inventory.list_hosts()
    if found or output == "json":
        _print_hosts(found, output)
    else:
        terminal.note("No hosts. `sky hosts add NAME USER@HOST` adds one.")


@hosts.command(short_help="Remove hosts from a pool, or the whole pool.")
@click.argument("pool")
@click.argument("destinations", nargs=-1, metavar="[HOST]...")
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
def remove(pool: str, destinations: tuple[str, ...]) -> None:
    """Remove hosts from a pool, or the whole pool, and say which results lie there.

    Running jobs finish first, and the host then leaves its clusters by itself. No result is deleted.

    \b
    Example:
      sky hosts remove thomas gpu2
    """
    from sky.operations.clusters.hosts import remove_hosts

    remove_hosts(pool, destinations, terminal)
    terminal.note(f"Removed {', '.join(destinations) or f'pool {pool}'} from {short_path(config_path())}.")


@hosts.command()
@click.argument("pool")
@click.argument("destinations", nargs=-1, required=True, metavar="HOST...")
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
def drain(pool: str, destinations: tuple[str, ...]) -> None:
    """Let the jobs on these hosts finish, and start no more there.

    \b
    Example:
      sky hosts drain thomas gpu2
    """
    from sky.operations.clusters.hosts import drain_hosts

    drain_hosts(pool, destinations, terminal)
    named = " ".join(destinations)
    terminal.note(f"Drained {', '.join(destinations)}. `sky hosts resume {pool} {named}` undoes that.")


@hosts.command()
@click.argument("pool")
@click.argument("destinations", nargs=-1, required=True, metavar="HOST...")
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
def resume(pool: str, destinations: tuple[str, ...]) -> None:
    """Let jobs start on drained hosts again.

    \b
    Example:
      sky hosts resume thomas gpu2
    """
    from sky.operations.clusters.hosts import resume_hosts

    resume_hosts(pool, destinations, terminal)
    terminal.note(f"Resumed {', '.join(destinations)}.")


def _parse_declared_gpus(text: str | None) -> dict[str, int] | None:
    if text is None:
        return None
    counts: dict[str, int] = {}
    for part in text.split(","):
        name, _, count = (word.strip() for word in part.partition(":"))
        if not name or name in counts or not (count or "1").isdecimal():
            raise click.BadParameter("name each type once, such as 1080:1,2080:2", param_hint="--gpus")
        counts[name] = int(count or "1")
    return counts


def _print_hosts(found: list[inventory.HostInfo], output: str) -> None:
    if output == "json":
        terminal.print_json(found)
        return

    def devices(gpus: dict[str, int] | None) -> str:
        return (
            "(see `sky gpus list`)" if gpus is None else ", ".join(f"{name}:{n}" for name, n in gpus.items()) or "none"
        )

    columns = ["POOL", "HOST", "GPUS", *["STATE"] * any(host.state != "active" for host in found)]
    terminal.print_table(columns, [(h.pool, h.host, devices(h.gpus), h.state)[: len(columns)] for h in found])
