"""The command that lists a cluster's jobs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import click
from msgspec import structs

from sky.cli.command import Command
from sky.cli.job_table import cut_reasons, is_styled, points_table, print_lines, queue_table
from sky.cli.options import JOB_ID, all_users_option, config_option, output_option
from sky.cli.output import output_width
from sky.cli.terminal import terminal
from sky.model.cluster import Cluster
from sky.model.errors import SkyError
from sky.model.jobs import Job
from sky.model.states import REACHABLE_JOB_STATUSES, JobStatus
from sky.operations.jobs.queue import (
    RECENT,
    JobFilter,
    Overview,
    fold_sweeps,
    keep_recent,
    matching_jobs,
    pointer_to_earlier,
    recent_jobs,
)
from sky.operations.jobs.ranking import choose_ranking, metric_names
from sky.protocol.messages import JobCounts
from sky.remote.parallel import try_each
from sky.remote.session import Session
from sky.state.lookup import holder_among, matching_clusters, reference

_LISTED_ONE_BY_ONE = 10  # With --status, a sweep with up to this many matches gets a row for each.
_T = TypeVar("_T")


def _parse_states(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> frozenset[JobStatus]:
    words = [word.strip().upper().replace("-", "_") for value in values for word in value.split(",")]
    if unknown := [word for word in words if word not in REACHABLE_JOB_STATUSES]:
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(REACHABLE_JOB_STATUSES)}.")
    return frozenset(map(JobStatus, words))


@click.command(
    cls=Command,
    common="--skip-finished --status --name --group --limit --all --output",
    short_help="List a cluster's jobs.",
)
@click.argument("clusters", nargs=-1)
@click.option("-s", "--skip-finished", is_flag=True, help="Only the jobs that wait or run.")
@click.option("-n", "--name", metavar="GLOB", help="Only the jobs with this name.")
@click.option(
    "--status",
    "--state",
    "states",
    multiple=True,
    callback=_parse_states,
    metavar="STATES",
    help="Only those states: failed,cancelled.",
)
@click.option("-a", "--all", "everything", is_flag=True, help=f"A row for every job, not just the last {RECENT} rows.")
@click.option(
    "-l", "--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the newest N jobs; with -g, the best N."
)
@click.option("-g", "--group", type=JOB_ID, metavar="ID", help="The points of this job's sweep, the best first.")
@click.option("--metric", metavar="NAME", help="The SKY_METRIC by which -g sorts. The default is the first printed.")
@click.option(
    "--better",
    type=click.Choice(["higher", "lower"]),
    help="Which values come first. The default goes by the metric's name.",
)
@click.option("-v", "--verbose", is_flag=True, help="Cut nothing to fit the width.")
@output_option
@all_users_option
@config_option()
def queue(
    clusters: tuple[str, ...],
    skip_finished: bool,
    name: str | None,
    states: frozenset[JobStatus],
    everything: bool,
    limit: int | None,
    group: int | None,
    metric: str | None,
    better: str | None,
    verbose: bool,
    output: str,
) -> int:
    """List the jobs of these clusters, or of all, with where each runs, why it waits or how it ended.

    \b
    Examples:
      sky queue thomas
      sky queue thomas --name 'train*' --status failed,timed_out
      sky queue thomas -g 12 --metric val_loss --limit 3
    """
    if group is None and (metric or better):
        raise click.UsageError("--metric and --better sort a sweep, so they go with -g.")
    allowed = frozenset(state for state in states or JobStatus if not (skip_finished and state.is_final))
    if not allowed:
        raise click.UsageError("--skip-finished leaves out every state that --status names.")
    which, width = JobFilter(group, name, allowed), None if verbose else output_width()
    found = matching_clusters(list(clusters), or_ended=True, or_earlier=True)
    if group is not None and len(clusters) == 1 and len(found) > 1 and found[0].name == clusters[0]:
        found = [holder_among(found, group)]
    failures: list[SkyError] = []

    def fetch(read: Callable[[Session], _T]) -> list[tuple[Cluster, _T]]:
        def ask(cluster: Cluster) -> tuple[Cluster, _T]:
            with Session(cluster) as session:
                return cluster, read(session)

        results = try_each(ask, found)
        failures.extend(result for result in results if isinstance(result, SkyError))
        return [result for result in results if not isinstance(result, SkyError)]

    def read_jobs(session: Session) -> list[Job]:
        return matching_jobs(session, which, terminal, limit if group is None else None)  # A ranking needs every point.

    def read_overview(session: Session) -> Overview:
        if which == JobFilter() and not (everything or limit):
            return recent_jobs(session, terminal)
        jobs = read_jobs(session)
        if everything or limit:
            return Overview(fold_sweeps(jobs, over=len(jobs)))
        return keep_recent(fold_sweeps(jobs, over=_LISTED_ONE_BY_ONE if states else 1))

    if output == "json":
        listings = fetch(read_jobs)
        if listings or not failures:
            terminal.print_json(
                [row for cluster, jobs in listings for row in _json_rows(cluster, jobs, metric, better, limit, group)]
            )
    elif not found:
        terminal.note("No clusters. `sky launch -c NAME -- COMMAND` starts one, and `sky history` lists ended ones.")
    elif group is not None:
        for cluster, jobs in fetch(read_jobs):
            _print_sweep(cluster, jobs, metric, better, width, everything, limit)
    else:
        for cluster, overview in fetch(read_overview):
            _print_overview(cluster, overview, width, mention_earlier=bool(clusters) and not skip_finished)
    for failure in failures:
        terminal.error(str(failure))
    return failures[0].exit_code if failures else 0


def _json_rows(
    cluster: Cluster, jobs: Sequence[Job], metric: str | None, better: str | None, limit: int | None, group: int | None
) -> list[object]:
    if metric or better or (limit and group is not None):
        ranking = choose_ranking(jobs, metric, _is_higher(better))
        jobs = ranking.sort(jobs) if ranking else jobs
    name = reference(cluster)
    return [structs.asdict(job) | {"cluster": name} for job in jobs[:limit]]


def _print_overview(cluster: Cluster, overview: Overview, width: int | None, *, mention_earlier: bool) -> None:
    table = queue_table(overview.entries, width, styled=is_styled())
    print_lines(f"Jobs on {reference(cluster)}:", table.lines)
    for sentence in cut_reasons((job for entry in overview.entries for job in entry.jobs), table):
        terminal.note(sentence)
    if overview.left_out:
        terminal.note(f"{overview.left_out} earlier jobs are left out; --all lists them.")
    elif mention_earlier and (pointer := pointer_to_earlier(cluster)):
        terminal.note(pointer)


def _print_sweep(
    cluster: Cluster,
    jobs: list[Job],
    metric: str | None,
    better: str | None,
    width: int | None,
    everything: bool,
    limit: int | None,
) -> None:
    title, metrics, rows = f"Jobs on {reference(cluster)}", metric_names(jobs), jobs[::-1]
    if ranking := choose_ranking(jobs, metric, _is_higher(better)):
        title += f", {'highest' if ranking.higher_is_better else 'lowest'} {ranking.metric} first"
        metrics, rows = list(dict.fromkeys([ranking.metric, *metrics])), ranking.sort(jobs)
    rows = rows[:limit]
    waiting = [job.job_id for job in rows if job.status == JobStatus.PENDING and not job.metrics]
    left_out = set() if everything or limit else set(waiting[RECENT:])
    table = points_table([job for job in rows if job.job_id not in left_out], metrics, width, styled=is_styled())
    print_lines(f"{title}:", table.lines)
    for sentence in cut_reasons(jobs, table):
        terminal.note(sentence)
    terminal.note(f"{JobCounts.of(jobs).in_words()}." if jobs else "No job of the sweep matches.")
    if left_out:
        terminal.note(f"{len(left_out)} waiting points are left out; --all lists them.")
    if hidden := [name for name in [*(jobs[0].point if jobs else ()), *metrics] if name not in table.titles]:
        terminal.note(f"No space for {', '.join(hidden)}; -v shows every column.")
    if ranking is None and cluster.runs_release_1 and (metric or better):
        terminal.warn(
            f"{cluster.name} runs release 1, which records no metrics. `sky stop` and `sky start` upgrade it."
        )
    elif ranking is None and (metric or better):
        terminal.warn("No job of the sweep has printed a line such as `SKY_METRIC loss=0.3`, so nothing is sorted.")


def _is_higher(better: str | None) -> bool | None:
    return None if better is None else better == "higher"
