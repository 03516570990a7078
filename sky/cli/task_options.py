"""What a command takes as a task: its file or command, the flags that describe and queue it, and piped input."""

import fcntl
import os
import shlex
import stat
import sys
import termios
from typing import Any

import click

from sky.cli.command import Command
from sky.cli.options import amount_from, combine, config_option
from sky.cli.terminal import terminal
from sky.model.task import Task
from sky.model.units import parse_gib, parse_seconds
from sky.state.cache import Notices
from sky.task.load import load_task
from sky.task.mistakes import plain_secrets
from sky.task.options import Queueing, parse_hosts, parse_job_ids, parse_sweep

_AFTER_DASHES = "sky.after_dashes"

task_options = combine(
    click.option("-n", "--name", metavar="NAME", help="A name for the job."),
    click.option("--workdir", metavar="FOLDER", help="A folder to send; the job runs in a copy of it."),
    click.option("--git-url", metavar="URL", help="A repository to send in place of a folder."),
    click.option("--git-ref", metavar="REF", help="Its branch, tag or commit."),
    click.option("--infra", metavar="PLACE", help="Where to run: local, ssh/POOL, slurm, k8s or CLOUD/REGION."),
    click.option("--cloud", hidden=True),
    click.option("--region", hidden=True),
    click.option("--zone", hidden=True),
    click.option("--num-nodes", metavar="N", help="How many nodes the job runs on."),
    click.option("--framework", metavar="NAME", help="What to start on the nodes: ray, torch, spark or ps-lite."),
    click.option(
        "--gpus", metavar="[TYPE:]N", help="GPUs on each node: 1080:1, A100:0.5, or 2 for any two of one type."
    ),
    click.option("--cpus", metavar="N", help="CPUs on each node: 8 or 8+."),
    click.option("--memory", metavar="SIZE", help="Memory on each node: 16, 16+ or 16GB."),
    click.option("-t", "--instance-type", metavar="TYPE", help="A cloud's machine type."),
    click.option("--use-spot/--no-use-spot", default=None, help="Rent spot machines, which may be preempted."),
    click.option("--image-id", metavar="IMAGE", help="A container, as docker:IMAGE, or a cloud's disk image."),
    click.option("--disk-size", metavar="SIZE", help="Each rented node's disk: 256 or 256GB."),
    click.option("--disk-tier", metavar="TIER", help="The disk's speed: low, medium, high, ultra or best."),
    click.option("--disk-iops", metavar="N", help="The disk's I/O operations per second."),
    click.option("--disk-throughput", metavar="MB/S", help="The disk's throughput."),
    click.option("--ports", multiple=True, metavar="PORTS", help="Ports to open on rented nodes: 8080 or 9000-9010."),
    click.option("--max-hourly-cost", metavar="DOLLARS", help="The most to pay for one node, by the hour."),
    click.option("--walltime", metavar="DURATION", help="How long an HPC allocation lasts: 15h, 90m or 1-00:00:00."),
    click.option("--env", "envs", multiple=True, metavar="NAME[=VALUE]", help="A variable for the job."),
    click.option("--env-file", metavar="FILE", help="A file of variables."),
    click.option("--secret", "secrets", multiple=True, metavar="NAME[=VALUE]", help="A variable that is never shown."),
    click.option("--secret-file", metavar="FILE", help="A file of secrets."),
    config_option(for_task=True),
)
queue_options = combine(
    click.option("--priority", type=int, metavar="N", help="Jobs with a higher one go first; the default is 0."),
    click.option("--time-limit", metavar="DURATION", help="End the job after this long: 90s, 10m or 2h."),
    click.option("--grace-period", metavar="DURATION", help="Time from TERM to KILL when the job is stopped: 90s."),
    click.option(
        "--retries",
        type=click.IntRange(0),
        default=0,
        metavar="N",
        help="Run the job again if it fails, up to N times.",
    ),
    click.option(
        "--after", multiple=True, metavar="IDS", help="Start only once these jobs have succeeded: 3,4 or 7-12."
    ),
    click.option("--after-any", multiple=True, metavar="IDS", help="Start only once these jobs have ended in any way."),
    click.option("--host", "hosts", multiple=True, metavar="NAME", help="Run only on these hosts: gpu1 or gpu1,gpu2."),
    click.option("--exclude-host", "exclude_hosts", multiple=True, metavar="NAME", help="Never run on these hosts."),
    click.option("--preemptible", is_flag=True, help="Use idle GPUs, and go back to the queue when others need them."),
    click.option(
        "--sweep", multiple=True, metavar="NAME=VALUES", help="Run one job for each value: lr=0.1,0.01 or seed=1..5."
    ),
    click.option("--max-parallel", type=click.IntRange(1), metavar="N", help="How many jobs of a sweep run at once."),
    click.option("--gpu-memory", metavar="SIZE", help="Reserve this much of each GPU, and share it: 8GB."),
    click.option("--on-end", metavar="COMMAND", help="Run this on the head when the job or sweep has ended."),
    click.option("--enforce-limits/--no-enforce-limits", default=None, help="Hold the job to its CPUs and memory."),
)


class TakesCommand(Command):
    """Keeps what follows `--` apart from the other arguments, which click would not."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        ctx.meta[_AFTER_DASHES] = args[cut + 1 :]
        return super().parse_args(ctx, args[:cut])


def command_from(words: tuple[str, ...]) -> str | tuple[str, ...] | None:
    """Returns the command to run. One word is shell text; several are an exact argv."""
    words = (*words, *click.get_current_context().meta[_AFTER_DASHES])
    return words[0] if len(words) == 1 else words or None


def split_entrypoint(words: tuple[str, ...]) -> tuple[str | None, str | tuple[str, ...] | None]:
    """Returns the task file and the command, either of which may be missing."""
    if not words or not _names_task_file(words[0]):
        return None, command_from(words)
    if len(words) > 1:
        raise click.UsageError(f"Unexpected {words[1]!r} after the task file. A command goes after `--`.")
    return words[0], command_from(())


def task_from(words: tuple[str, ...], flags: dict[str, Any]) -> Task:
    file, run = split_entrypoint(words)
    return load_task(file, run=run, **flags)


def typed_keys(flags: dict[str, Any]) -> frozenset[str]:
    """Returns the names of the flags that the user gave."""
    return frozenset(key for key, value in flags.items() if value not in (None, ()))


def typed_command(task: Task) -> str:
    """Returns this command line without the values of secrets, so that it can be stored and shown."""
    words = sys.argv[1:]
    hidden = [*task.secrets.values(), *(task.envs[name] for name in plain_secrets(task))]
    for value in sorted(filter(None, hidden), key=len, reverse=True):
        words = [word.replace(value, "***") if len(value) > 3 or word.endswith(f"={value}") else word for word in words]
    return shlex.join(["sky", *words])


def _names_task_file(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and (os.path.exists(word) or len(word.split()) == 1)


def queueing_from(flags: dict[str, Any]) -> Queueing:
    """Removes the queueing flags from `flags`, and returns what they ask for."""
    sweep, after = parse_sweep(flags.pop("sweep")), parse_job_ids(flags.pop("after"))
    if flags["max_parallel"] and not sweep:
        raise click.UsageError("--max-parallel goes with --sweep.")
    return Queueing(
        priority=flags.pop("priority"),
        time_limit=amount_from("--time-limit", flags.pop("time_limit"), parse_seconds),
        retries=flags.pop("retries"),
        after=after,
        after_any=parse_job_ids(flags.pop("after_any"), "--after-any"),
        hosts=parse_hosts(flags.pop("hosts")),
        exclude_hosts=parse_hosts(flags.pop("exclude_hosts")),
        preemptible=flags.pop("preemptible"),
        sweep=sweep,
        max_parallel=flags.pop("max_parallel"),
        gpu_memory_gib=amount_from("--gpu-memory", flags.pop("gpu_memory"), parse_gib),
        grace_period=amount_from("--grace-period", flags.pop("grace_period"), parse_seconds),
        on_end=flags.pop("on_end"),
        enforce_limits=flags.pop("enforce_limits"),
    )


def warn_of_unread_input(cluster_id: str | None) -> None:
    """Warns that piped input does not reach the job. Nothing is read, so a script's next command still gets it."""
    try:
        status = os.fstat(0)
        if not _holds_data(status):
            return
    except OSError:
        return
    with Notices(cluster_id) as notices:
        # Every command in a `... | while read` loop has the same pipe.
        if stat.S_ISREG(status.st_mode) or notices.is_new("input", status.st_dev, status.st_ino):
            terminal.warn(
                "Standard input is not passed on to this job. "
                "Send it as a file with --workdir, or pipe it to `sky exec -i CLUSTER -- COMMAND`."
            )


def _holds_data(status: os.stat_result) -> bool:
    if stat.S_ISREG(status.st_mode):
        # A file that is partly read is the input of the shell or loop that started us.
        return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
    if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    return False
