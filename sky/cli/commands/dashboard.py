"""The dashboard command."""

import click

from sky.cli.command import Command
from sky.cli.terminal import terminal


@click.command(cls=Command, short_help="Watch clusters, jobs and sweeps in a browser.")
@click.option("--port", type=click.IntRange(0, 65535), metavar="N", help="Listen on this port. [default: any free one]")
@click.option("--no-open", is_flag=True, help="Only print the address, and open no browser.")
def dashboard(port: int | None, no_open: bool) -> None:
    """Serve a page of your clusters, jobs and sweeps on this machine, until Ctrl-C.

    The address that it prints holds a token, so keep it to yourself.

    \b
    Examples:
      sky dashboard
      sky dashboard --port 8000 --no-open
    """
    from sky.dashboard.server import serve

    def announce(address: str) -> None:
        click.echo(address)
        terminal.note("Serving the dashboard until Ctrl-C. Its address holds a token, so keep it to yourself.")

    serve(port, announce, terminal, opens_browser=not no_open)
