"""The commands that reach a cluster's nodes directly: port-forward, cp and ssh-config."""

import gc
import threading
from contextlib import ExitStack, closing, suppress

import click

from sky.cli.command import Command
from sky.cli.options import PortPair, parse_ports
from sky.cli.terminal import terminal
from sky.state.lookup import cluster_of_job


@click.command("port-forward", cls=Command, short_help="Reach a cluster's port from this machine.")
@click.argument("cluster")
@click.argument("ports", nargs=-1, required=True, callback=parse_ports, metavar="[LOCAL:]PORT...")
@click.option("--node", type=click.IntRange(0), metavar="N", help="Which node; by default, the one that listens.")
@click.option("--job", "job_id", type=click.IntRange(1), metavar="ID", help="Only this job's nodes.")
def port_forward(cluster: str, ports: tuple[PortPair, ...], node: int | None, job_id: int | None) -> None:
    """Reach a notebook or dashboard on any node from this machine's loopback, until Ctrl-C.

    \b
    Examples:
      sky port-forward thomas 8888
      sky port-forward hpc 16006:6006 --job 3
    """
    from sky.operations.clusters.access import forwarded
    from sky.protocol.streams import FindPort
    from sky.remote.streams import Streams

    if node is not None and job_id is not None:
        raise click.UsageError("Pass --node or --job, not both.")
    gc.enable()
    with closing(Streams(cluster_of_job(cluster, job_id))) as streams, ExitStack() as stack:
        chosen = [
            stack.enter_context(forwarded(streams, FindPort(port, node, job_id), local, terminal))
            for local, port in ports
        ]
        with suppress(KeyboardInterrupt):
            for local_port, (_, port) in zip(chosen, ports, strict=True):
                click.echo(f"http://127.0.0.1:{local_port} -> {cluster}:{port}")
            terminal.note("Forwarding until Ctrl-C.")
            threading.Event().wait()


def _split_remote(text: str) -> tuple[str, str] | None:
    """Splits CLUSTER:PATH, or returns None for a local path. A local name with a colon is written ./NAME."""
    cluster, colon, path = text.partition(":")
    return (cluster, path or ".") if colon and cluster and "/" not in cluster else None


@click.command(cls=Command, short_help="Copy files from or to a cluster.")
@click.argument("source")
@click.argument("target", default=".")
@click.option("--node", type=click.IntRange(0), metavar="N", help="Only this node; 0 is the head.")
@click.option("--job", "job_id", type=click.IntRange(1), metavar="ID", help="Only this job's nodes.")
@click.option("--code", is_flag=True, help="Fetch the code that the job of --job ran.")
def cp(source: str, target: str, node: int | None, job_id: int | None, code: bool) -> None:
    """Gather a file, a folder or a glob from every node of a cluster, or send one to every node.

    One side is written CLUSTER:PATH. A relative PATH lies in the cluster's work folder.

    \b
    Examples:
      sky cp thomas:checkpoints ./results
      sky cp labels.csv thomas:data/
      sky cp --job 25 --code thomas: ./job-25
    """
    from sky.operations.jobs.results import copy, copy_code, upload

    remote = _split_remote(source) or _split_remote(target)
    if remote is None or (_split_remote(source) and _split_remote(target)):
        raise click.UsageError("Write exactly one side as CLUSTER:PATH. Write a local name with a colon as ./NAME.")
    if node is not None and job_id is not None:
        raise click.UsageError("Pass --node or --job, not both.")
    if code and (job_id is None or not _split_remote(source) or remote[1] != "."):
        raise click.UsageError("--code fetches all of one job's code: sky cp --job ID --code CLUSTER: FOLDER")
    cluster, path = cluster_of_job(remote[0], job_id, or_ended=True), remote[1]
    if code and job_id is not None:
        copy_code(cluster, job_id, target, terminal)
    elif _split_remote(source):
        copy(cluster, path, target, node, terminal, job_id=job_id)
    else:
        upload(source, cluster, path, node, terminal, job_id=job_id)


@click.command("ssh-config", cls=Command, short_help="Make `ssh CLUSTER` work, for VS Code and the like.")
@click.option("--install", is_flag=True, help="Have ~/.ssh/config include the entries, and keep them current.")
def ssh_config(install: bool) -> None:
    """Print an SSH entry for each node: CLUSTER, CLUSTER-worker1 and so on. Allocations have none.

    \b
    Example:
      sky ssh-config --install
    """
    from sky.remote import ssh_entries

    if install:
        path = ssh_entries.install_entries()
        terminal.note(f"{path} now includes {ssh_entries.entries_path()}. Delete that file to turn this off.")
    else:
        click.echo(ssh_entries.entries(), nl=False)
