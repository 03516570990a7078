"""Lists a command's flags for --help: the common ones first, and then the others by topic."""

from collections.abc import Sequence

import click

_TOPICS = {
    "Resources": "--infra --gpus --gpu-memory --cpus --memory --num-nodes --framework --walltime --enforce-limits",
    "Code and setup": "--workdir --git-url --git-ref --image-id --no-setup --force-setup",
    "Variables and secrets": "--env --env-file --secret --secret-file",
    "Queueing": (
        "--priority --after --after-any --host --exclude-host --preemptible --sweep --max-parallel "
        "--time-limit --grace-period --retries --on-end"
    ),
    "Rented machines": (
        "--instance-type --use-spot --max-hourly-cost --disk-size --disk-tier --disk-iops --disk-throughput "
        "--ports --retry-until-up"
    ),
    "Autostop": "--idle-minutes-to-autostop --down --wait-for",
    "Terminal and input": "--tty --stdin --forward --idle-limit",
}
_FEW_FLAGS = 12  # Topics would not make a list of this length easier to read.
_NAME_WIDTH = 24  # A longer name has a line of its own, so that the text keeps its width on a narrow terminal.


def write_flags(
    parameters: Sequence[click.Parameter], common: Sequence[str], ctx: click.Context, formatter: click.HelpFormatter
) -> None:
    options = {_long_name(one): one for one in parameters if isinstance(one, click.Option) and not one.hidden}
    sections = {"Common options": [options.pop(name) for name in common]}
    if common and len(options) > _FEW_FLAGS:
        for topic, names in _TOPICS.items():
            sections[topic] = [options.pop(name) for name in names.split() if name in options]
    sections["Other options" if common else "Options"] = list(options.values())
    rows = {title: [(_usage(one, ctx), one.help or "") for one in listed] for title, listed in sections.items()}
    write_sections(rows, formatter)


def write_sections(sections: dict[str, list[tuple[str, str]]], formatter: click.HelpFormatter) -> None:
    """Writes each section that has rows. The text of all of them starts in the same column."""
    width = max(len(name) for rows in sections.values() for name, _ in rows if len(name) <= _NAME_WIDTH)
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in rows], col_max=width)


def _long_name(option: click.Option) -> str:
    return next(name for name in option.opts if name.startswith("--"))


def _usage(option: click.Option, ctx: click.Context) -> str:
    """Leaves out the other spellings of a flag, which exist for the sake of SkyPilot's scripts."""
    name = _long_name(option)
    if f"--no-{name[2:]}" in option.secondary_opts:
        name = f"--[no-]{name[2:]}"
    names = name if option.opts[0].startswith("--") else f"{option.opts[0]}, {name}"
    return names if option.is_flag else f"{names} {option.make_metavar(ctx)}"
