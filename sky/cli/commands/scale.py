"""The scale command, which runs a scaling study and reports on it."""

import gc
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import structs

from sky.cli.options import amount_from, output_option
from sky.cli.output import printable
from sky.cli.task_options import TakesCommand, split_entrypoint, task_from, task_options, typed_keys
from sky.cli.terminal import terminal
from sky.model.errors import InvalidInputError
from sky.model.states import JobStatus
from sky.model.units import parse_seconds
from sky.operations.jobs.notices import tell_of_exec, tell_of_task
from sky.state.lookup import get_cluster
from sky.task.options import Queueing

if TYPE_CHECKING:
    from sky.operations.scale.analysis import Metric, SizeSummary
    from sky.operations.scale.runner import StudyRequest
    from sky.operations.scale.study import Study


@click.command(
    cls=TakesCommand,
    common="--over --mode --repeat --metric --better --out --gpus --workdir",
    short_help="Run a task at several sizes, and compare.",
)
@click.argument("cluster")
@click.argument("entrypoint", nargs=-1, metavar="[TASK.yaml] [-- COMMAND]")
@click.option("--over", required=True, metavar="WHAT=SIZES", help="Required: nodes=1,2,4, or gpus=1,2,4 for each node.")
@click.option(
    "--mode",
    type=click.Choice(["strong", "weak"]),
    default="strong",
    help="In a weak study the work grows with the size. The default is strong.",
)
@click.option("--repeat", type=click.IntRange(1, 1000), default=3, metavar="N", help="Runs of each size; 3 by default.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), metavar="DIR", help="Where the results go.")
@click.option("--metric", metavar="NAME", help="The metric to compare: a SKY_METRIC name, or wall_seconds.")
@click.option("--better", type=click.Choice(["higher", "lower"]), help="Whether the metric is a rate or a time.")
@click.option("--time-limit", metavar="DURATION", help="End a run after this long: 90s, 10m or 2h.")
@click.option("--retry-failed", is_flag=True, help="Run again what failed or was cancelled before.")
@click.option("--no-setup", is_flag=True, help="Leave out the task's setup.")
@task_options
@output_option
def scale(
    cluster: str, entrypoint: tuple[str, ...], metric: str | None, better: str | None, output: str, **flags: Any
) -> int:
    """Run a scaling study, one run at a time. The same command resumes it after an interruption.

    A job reports a metric by printing `SKY_METRIC name=value`; without one, wall time is compared.
    In a weak study it should multiply its work by $SKY_SCALE_FACTOR.

    \b
    Example:
      sky scale lab task.yaml --over nodes=1,2,4 --mode weak
    """
    from sky.operations.scale.analysis import choose_metric
    from sky.operations.scale.runner import run_study
    from sky.remote.session import Session

    gc.enable()
    typed = typed_keys(flags)
    request = _request_from(entrypoint, flags)
    with Session(get_cluster(cluster, or_ended=True)) as session:
        run_only = structs.replace(request.task, setup=None, file_mounts={}, bucket_mounts={}, volumes={})
        tell_of_exec(run_only, session.cluster, typed, terminal)
        try:
            study = run_study(session, request, terminal)
        except KeyboardInterrupt:
            terminal.note("A run that has begun goes on. Repeat this command to resume the study.")
            raise
    compared = choose_metric(study.runs, metric, None if better is None else better == "higher")
    _report(study, compared, request.folder, output)
    return _report_failures(study, compared, cluster)


def _request_from(entrypoint: tuple[str, ...], flags: dict[str, Any]) -> "StudyRequest":
    from sky.operations.scale.runner import StudyRequest
    from sky.operations.scale.study import parse_design

    design = parse_design(flags.pop("over"), flags.pop("mode"))
    if design.axis == "nodes" and flags["num_nodes"] is not None:
        raise click.UsageError("--over nodes= sets the number of nodes; leave out --num-nodes.")
    repeats, folder, limit, retry_failed = map(flags.pop, ("repeat", "out", "time_limit", "retry_failed"))
    no_setup = flags.pop("no_setup")
    task = task_from(entrypoint, flags)
    tell_of_task(task, Queueing(), None, terminal)
    name = printable(task.name or Path(split_entrypoint(entrypoint)[0] or "task").stem)
    slug = re.sub(r"[^\w.]+", "-", name)[:60].strip("-")
    return StudyRequest(
        name=name,
        task=structs.replace(task, setup=None) if no_setup else task,
        design=design,
        repeats=repeats,
        folder=folder or Path(f"scale-{slug}-{design.axis}-{design.mode}"),
        queueing=Queueing(time_limit=amount_from("--time-limit", limit or None, parse_seconds), on_end=""),
        retry_failed=retry_failed,
    )


def _report(study: "Study", metric: "Metric", folder: Path, output: str) -> None:
    from sky.operations.scale.analysis import find_slow_runs, summarize, write_tables
    from sky.operations.scale.plot import draw
    from sky.operations.scale.study import PLOT, RUNS, SUMMARY

    design, better = study.design, "higher" if metric.is_rate else "lower"
    summaries, slow = summarize(design, study.runs, metric), find_slow_runs(design, study.runs, metric)
    write_tables(folder, study, metric, summaries)
    draw(folder / PLOT, study, metric, summaries)
    if output == "json":
        head = {"name": study.name, "over": design.axis, "mode": design.mode, "metric": metric.name, "better": better}
        results = {"sizes": summaries, "runs": study.runs, "slow_runs": slow, "folder": printable(str(folder))}
        terminal.print_json(head | results)
    else:
        columns = [design.axis.upper(), "RUNS", "MEDIAN", "SPREAD", "SPEED-UP", "EFFICIENCY", "WALL"]
        title = f"{design.mode.capitalize()} scaling of {study.name}: {printable(metric.name)}, {better} is better"
        terminal.print_table(columns, [_row(summary) for summary in summaries], title)
        if any(summary.runs > 1 for summary in summaries):
            click.echo(printable(slow.in_words()))
    terminal.note(f"{RUNS}, {SUMMARY} and {PLOT} are in {folder}.")


def _row(summary: "SizeSummary") -> list[object]:
    statistics = (
        (summary.median, "{:,.0f}" if (summary.median or 0) >= 1000 else "{:.4g}"),
        (summary.spread, "{:.1%}"),
        (summary.speedup, "{:.2f}x"),
        (summary.efficiency, "{:.0%}"),
        (summary.wall_seconds, "{:.1f} s"),
    )
    runs = f"{summary.runs} of {summary.runs + summary.left_out}" if summary.left_out else summary.runs
    return [summary.size, runs, *(None if value is None else form.format(value) for value, form in statistics)]


def _report_failures(study: "Study", metric: "Metric", cluster: str) -> int:
    from sky.operations.scale.analysis import WALL, reported_names

    if failed := [run for run in study.runs if not run.succeeded]:
        for run in failed:
            what = f"{study.design.axis}={run.size}, repeat {run.repeat}"
            terminal.error(f"{what}: {run.status} ({run.reason}). See `sky logs {cluster} {run.job_id}`.")
        terminal.note("Those runs are left out. Add --retry-failed to run them again.")
        return min(run.status.exit_code for run in failed)
    if silent := [str(run.job_id) for run in study.runs if metric.of(run) is None]:
        raise InvalidInputError(
            f"These jobs printed no `SKY_METRIC {metric.name}=VALUE` above 0, and are left out: {', '.join(silent)}. "
            f"--metric can be: {', '.join([*reported_names(study.runs), WALL])}."
        )
    return JobStatus.SUCCEEDED.exit_code
