"""The tables of `sky status`.

Scripts split a piped table into its columns, so those never change. A terminal's table also has the hosts.
"""

import sys
import time
from collections.abc import Sequence

from sky.cli.output import Lines, cell_width, duration, is_rich, output_width, shorten
from sky.cli.terminal import terminal
from sky.model.snapshot import list_first
from sky.operations.clusters.info import ClusterInfo
from sky.providers.registry import PROVIDERS

_PIPED_COMMAND_WIDTH = 30
_LEAST_COMMAND_WIDTH = 10
_NODES_SHOWN = 8
_TABLES = {
    "own": ("Local clusters:", ["NAME", "USER", "HEAD_IP", "RESOURCES", "STATUS"]),
    "kubernetes": ("Kubernetes clusters:", ["NAME", "INFRA", "HEAD_IP", "RESOURCES", "STATUS"]),
    "site": ("HPC clusters:", ["NAME", "INFRA", "HEAD_IP", "RESOURCES", "STATUS", "TIME_LEFT"]),
    "cloud": ("Cloud clusters:", ["NAME", "INFRA", "MACHINE", "RESOURCES", "STATUS", "$/HOUR", "AUTOSTOP"]),
}
Row = dict[str, object]


def print_clusters(found: Sequence[ClusterInfo], *, verbose: bool) -> None:
    for kind, (title, usual) in _TABLES.items():
        if clusters := [info for info in found if _table_of(info) == kind]:
            optional = ["INFRA"] * verbose
            optional += ["AUTOSTOP"] * any(info.autostop_minutes is not None for info in clusters)
            optional += ["REASON"] * any(info.reason for info in clusters)
            columns = list(dict.fromkeys([*usual, *optional, "COMMAND"]))
            print_table = _print_for_terminal if is_rich(sys.stdout) else _print_for_pipe
            print_table(title, columns, clusters, verbose)


def _print_for_pipe(title: str, columns: list[str], clusters: Sequence[ClusterInfo], verbose: bool) -> None:
    _print(title, columns, list(map(_row, clusters)), None if verbose else _PIPED_COMMAND_WIDTH)
    _note_hosts(clusters, verbose)


def _print_for_terminal(title: str, columns: list[str], clusters: Sequence[ClusterInfo], verbose: bool) -> None:
    """Gives each node a line. The optional columns that do not fit become sentences below the table."""
    rows = [_row(info) | _node_cells(info, verbose) for info in clusters]
    shown = _with_hosts(columns) if any(info.hosts for info in clusters) else list(columns)
    if verbose:
        _print(title, shown, rows, None)
        return

    def left_for_command() -> int:
        widths = (max(len(name), *(cell_width(row[name]) for row in rows)) + 2 for name in shown if name != "COMMAND")
        return output_width() - sum(widths)

    for optional in ("REASON", "AUTOSTOP", "HOSTS"):
        if optional in shown and left_for_command() < _LEAST_COMMAND_WIDTH:
            shown.remove(optional)
    if left_for_command() >= _LEAST_COMMAND_WIDTH:
        _print(title, shown, rows, left_for_command())
    else:  # The resources must wrap.
        _print(title, shown, list(map(_row, clusters)), _LEAST_COMMAND_WIDTH)
    if "HOSTS" not in shown:
        _note_hosts(clusters, verbose)
    for info in clusters:
        if info.reason and "REASON" not in shown:
            terminal.note(f"{info.name} is {info.status}: {info.reason.rstrip('.')}.")
        if info.autostop_minutes is not None and "AUTOSTOP" not in shown:
            what = "ends" if info.autodown else "stops"
            terminal.note(f"{info.name} {what} once it has been idle for {info.autostop_minutes} minutes.")


def _with_hosts(columns: Sequence[str]) -> list[str]:
    at = columns.index("RESOURCES")
    return [*columns[:at], "HOSTS", *columns[at:]]


def _print(title: str, columns: Sequence[str], rows: Sequence[Row], command_width: int | None) -> None:
    if command_width is not None:
        rows = [row | {"COMMAND": shorten(str(row["COMMAND"]), command_width)} for row in rows]
    terminal.print_table(columns, [[row[column] for column in columns] for row in rows], title)


def _note_hosts(clusters: Sequence[ClusterInfo], verbose: bool) -> None:
    for info in clusters:
        if names := _host_names(info):
            terminal.note(f"Hosts of {info.name}: {list_first(names, len(names) if verbose else _NODES_SHOWN)}")


def _host_names(info: ClusterInfo) -> list[str]:
    return [host.removeprefix(f"{info.user}@") for host in info.hosts]


def _node_cells(info: ClusterInfo, verbose: bool) -> Row:
    hosts, nodes = _host_names(info), list(map(str, info.resources))
    if not verbose and len(nodes) > _NODES_SHOWN + 1:
        hosts, nodes = hosts[:_NODES_SHOWN], [*nodes[:_NODES_SHOWN], f"and {len(nodes) - _NODES_SHOWN} more"]
    resources = "[" + ",\n ".join(nodes) + "]"
    return {"HOSTS": Lines(hosts) or None, "RESOURCES": Lines(resources.split("\n"))}


def _table_of(info: ClusterInfo) -> str:
    provider = info.infra.partition("/")[0]
    return provider if provider in _TABLES else PROVIDERS[provider].kind


def _row(info: ClusterInfo) -> Row:
    autostop = None if info.autostop_minutes is None else f"{info.autostop_minutes}m{' (down)' * info.autodown}"
    return {
        "NAME": info.name,
        "USER": info.user,
        "INFRA": info.infra,
        "MACHINE": info.machine,
        "HEAD_IP": info.head_ip,
        "RESOURCES": info.resources,
        "STATUS": info.status,
        "$/HOUR": "unknown" if info.hourly_price is None else f"{info.hourly_price:.2f}",
        "AUTOSTOP": autostop,
        "TIME_LEFT": duration(info.ends_at - time.time()) if info.ends_at else None,
        "REASON": info.reason,
        "COMMAND": info.command,
    }
