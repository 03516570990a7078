"""The top command: each GPU and its holders, everyone's share, and the queue."""

import gc
import sys
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

import click
from msgspec import structs

from sky.cli.command import Command
from sky.cli.job_table import cut_reasons, is_styled, print_lines, queue_table
from sky.cli.options import output_option
from sky.cli.output import as_cells, is_rich, output_width, printable, rich_table
from sky.cli.terminal import terminal
from sky.model.jobs import Job
from sky.model.states import JobStatus
from sky.operations.jobs.queue import fold_sweeps, with_hosts_and_users
from sky.protocol.messages import GpuHolder, GpuState, GpuStates, Jobs, ListJobs, ReadGpus, UserShare
from sky.remote.history import host_name_of
from sky.remote.session import Session
from sky.state.lookup import get_cluster, live_clusters

if TYPE_CHECKING:
    from rich.console import Group

_GPU_COLUMNS = ["HOST", "GPU", "TYPE", "LOAD", "MEMORY", "HOLDER"]
_USER_COLUMNS = ["USER", "CLUSTER", "RECENT USE", "HOLDS", "WAITING"]
_BAR_WIDTH = 10
_HOSTS_NAMED = 4


@click.command(cls=Command, short_help="Watch the GPUs, who holds and awaits them, and the queue.")
@click.argument("cluster", required=False)
@click.option("--once", is_flag=True, help="Print it once, as in a pipe.")
@output_option
def top(cluster: str | None, once: bool, output: str) -> None:
    """Show each GPU's load, memory and holders, what everyone holds and awaits, and the queue, until Ctrl-C.

    \b
    Example:
      sky top thomas
    """
    if cluster is None and len(found := live_clusters()) != 1:
        raise click.UsageError("Name a cluster: sky top CLUSTER")
    with Session(found[0] if cluster is None else get_cluster(cluster)) as session:
        if is_rich(sys.stdout) and not once and output != "json":
            _show_live(session)
            return
        gpus, jobs = _read_gpus_and_jobs(session)
    if output == "json":
        terminal.print_json({"cards": [_gpu_json(state) for state in gpus.gpus], "users": gpus.users, "jobs": jobs})
        return
    terminal.print_table(_GPU_COLUMNS, [_gpu_row(state, bar=False) for state in gpus.gpus])
    if gpus.users:
        click.echo()
        terminal.print_table(_USER_COLUMNS, list(map(_user_row, gpus.users)))
    table = queue_table(fold_sweeps(jobs), output_width(), styled=is_styled())
    print_lines("", table.lines)
    for sentence in cut_reasons(jobs, table):
        terminal.note(sentence)


def _read_gpus_and_jobs(session: Session) -> tuple[GpuStates, list[Job]]:
    gpus = session.call(ReadGpus(), GpuStates)
    # A cluster of release 1 does not name its hosts.
    named = (
        structs.replace(state, host=state.host or host_name_of(session.cluster, state.node)) for state in gpus.gpus
    )
    jobs = session.call(ListJobs(finished_limit=0), Jobs).jobs
    return structs.replace(gpus, gpus=tuple(named)), with_hosts_and_users(session, jobs)


def _show_live(session: Session) -> None:
    from rich.console import Console
    from rich.live import Live

    gc.enable()
    live = Live(_screen(session), console=Console(highlight=False), screen=True, auto_refresh=False)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        cleanup.callback(live.stop)  # Even for a Ctrl-C in the middle of its start.
        live.start()
        while True:
            live.refresh()
            time.sleep(1)
            live.update(_screen(session))


def _screen(session: Session) -> "Group":
    from rich.console import Group
    from rich.text import Text

    gpus, jobs = _read_gpus_and_jobs(session)
    oldest_running_first = sorted(fold_sweeps(jobs), key=lambda entry: set(entry.counts) != {JobStatus.PENDING})[::-1]
    table = queue_table(oldest_running_first[:200], output_width(), styled=is_styled())
    users = Group(rich_table(_USER_COLUMNS, as_cells(list(map(_user_row, gpus.users)))), Text())
    return Group(
        Text(f"{session.cluster.name}  {time.strftime('%H:%M:%S')}  Ctrl-C quits\n", style="bold"),
        rich_table(_GPU_COLUMNS, as_cells([_gpu_row(state, bar=True) for state in gpus.gpus])),
        Text(),
        users if gpus.users else Group(),
        Text.from_ansi("\n".join([*table.lines, "", *map(printable, cut_reasons(jobs, table))])),
    )


def _gpu_row(state: GpuState, *, bar: bool) -> list[object]:
    percent, used, size = state.usage.utilization, state.usage.memory_used_mib, state.gpu.memory_mib
    load = None if percent is None else f"{percent:3d}%"
    if bar and percent is not None:
        load = f"{'█' * round(percent * _BAR_WIDTH / 100):·<{_BAR_WIDTH}} {load}"
    memory = f"{used / 1024:.1f}/{size / 1024:.0f} GiB" if used is not None and size else None
    return [state.host, state.gpu.selector[:12], state.gpu.type, load, memory, ", ".join(_holders(state)) or "free"]


def _holders(state: GpuState) -> list[str]:
    names = list(map(_holder, state.holders))
    known = {holder.job_id for holder in state.holders if not holder.is_outside}
    names += [f"job {job_id}" for job_id in state.jobs if job_id not in known]
    if state.other and not any(
        f"cluster {holder.cluster} of" in state.other for holder in state.holders if holder.is_outside
    ):
        names.append(state.other)
    return names


def _holder(holder: GpuHolder) -> str:
    job = (
        f"job {holder.job_id}" + f" of {holder.user}" * bool(holder.user) + f" in {holder.cluster}" * holder.is_outside
    )
    details = [f"{holder.share:g} GPU"] * (holder.share < 1) + ["preemptible"] * holder.preemptible
    return job + (f" [{', '.join(details)}]" if details else "")


def _user_row(share: UserShare) -> list[object]:
    holds = _some([f"{count:g} on {host}" for host, count in share.holds.items()])
    waiting = None
    if share.waiting_jobs:
        waiting = f"{share.waiting_jobs} job{'s' * (share.waiting_jobs != 1)}"
        if share.waiting_gpus:
            waiting += f" for {share.waiting_gpus:g} GPU{'s' * (share.waiting_gpus != 1)}"
        if share.waiting_on:
            waiting += f" on {_some(list(share.waiting_on))}"
    return [share.user or None, share.cluster, f"{share.recent_gpu_hours:.2f} GPU h", holds or None, waiting]


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _HOSTS_NAMED} more" if len(items) > _HOSTS_NAMED else ""
    return ", ".join(items[:_HOSTS_NAMED]) + more


def _gpu_json(state: GpuState) -> dict[str, object]:
    return {
        "node": state.node,
        "host": state.host,
        "card": state.gpu.selector,
        "type": state.gpu.type,
        "utilization": state.usage.utilization,
        "memory_used_mib": state.usage.memory_used_mib,
        "memory_mib": state.gpu.memory_mib,
        "jobs": state.jobs,
        "other": state.other,
        "holders": state.holders,
    }
