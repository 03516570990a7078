"""How jobs are searched, folded, sorted and paged, in the list of jobs and in a sweep."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sky.dashboard.job_list import PAGE_SIZE, JobQuery, Source, search
from sky.dashboard.sweep import MOST_PLOTTED, SweepQuery, sweep_table
from sky.model.jobs import Job
from sky.model.states import REACHABLE_JOB_STATUSES, JobStatus

SORTS = ["id", "name", "cluster", "status", "resources", "user", "submitted", "duration"]


def job(job_id, name=None, status="SUCCEEDED", **fields):
    unset = dict.fromkeys(("reason", "exit_code", "placement_group", "started_at", "ended_at"))
    defaults = {"submitted_at": job_id, "resources": "1x[CPU:0.5]", **unset}
    return Job(job_id=job_id, name=name, status=JobStatus(status), **(defaults | fields))


SOURCES = [
    Source("lab", [job(7, "Train-big", "RUNNING", user="vision", hosts=("gpu_b",)), job(8, "pretrain", "TIMED_OUT")]),
    Source("old@abc", [job(7, "a.b"), *(job(n, "grid", group=21, point={"LR": f"0.{n - 20}"}) for n in (21, 22))]),
]


def found(**query):
    return [(row.cluster, row.job_id, row.last_job_id) for row in search(SOURCES, JobQuery(**query)).rows]


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        ({"q": "TRAIN"}, [("lab", 8, 8), ("lab", 7, 7)]),
        ({"q": "train*"}, [("lab", 7, 7)]),
        ({"q": "7"}, [("old@abc", 7, 7), ("lab", 7, 7)]),
        ({"q": "#8"}, [("lab", 8, 8)]),
        ({"q": "#2"}, []),
        ({"q": "8-21"}, [("old@abc", 21, 21), ("lab", 8, 8)]),
        ({"q": "21\N{EN DASH}22 lr=0.2"}, [("old@abc", 22, 22)]),
        ({"q": "vision gpu_b"}, [("lab", 7, 7)]),
        ({"q": "lr=0.2"}, [("old@abc", 22, 22)]),
        ({"q": "grid"}, [("old@abc", 22, 22), ("old@abc", 21, 21)]),
        ({"q": "t.ain [(*"}, []),
        ({"status": "failed"}, [("lab", 8, 8)]),
        ({}, [("old@abc", 21, 22), ("lab", 8, 8), ("old@abc", 7, 7), ("lab", 7, 7)]),
    ],
)
def test_a_query_finds_its_jobs(query, rows):
    assert found(**query) == rows


def test_the_counts_of_statuses_ignore_the_chosen_one():
    page = search(SOURCES, JobQuery(q="train", status="running"))
    assert (page.counts, page.matching) == ({"running": 1, "failed": 1}, 1)


@pytest.mark.parametrize(
    ("statuses", "shown"),
    [
        (["SUCCEEDED", "FAILED", "PENDING", "RUNNING"], "RUNNING"),
        (["SUCCEEDED", "FAILED", "PENDING"], "PENDING"),
        (["SUCCEEDED", "CANCELLED", "FAILED"], "FAILED"),
    ],
)
def test_a_folded_sweep_has_the_status_that_matters_most(statuses, shown):
    points = [job(number, status=status, group=1) for number, status in enumerate(statuses, 1)]
    [row] = search([Source("lab", points)], JobQuery()).rows
    assert row.status == shown and sum(row.counts.values()) == len(statuses)


@given(
    st.lists(st.tuples(st.sampled_from([None, "a", "B"]), st.sampled_from(REACHABLE_JOB_STATUSES)), min_size=1),
    st.sampled_from(SORTS),
    st.sampled_from(["ascending", "descending"]),
)
def test_the_pages_hold_every_job_once_in_any_order(kinds, sort, order):
    jobs = [job(n, *kinds[n % len(kinds)], group=1, started_at=n % 3, ended_at=5) for n in range(1, 2 * PAGE_SIZE + 9)]
    pages = [search([Source("lab", jobs)], JobQuery(sort=sort, order=order, points=True, page=n)) for n in (1, 2, 99)]
    assert sorted(row.job_id for page in pages for row in page.rows) == [one.job_id for one in jobs]
    assert (pages[-1].page, pages[-1].pages) == (3, 3)


SWEEP = [
    job(1, group=1, point={"model": "m", "lr": "10"}, metrics={"step": 5, "loss": 0.5, "accuracy": 0.7}),
    job(2, group=1, point={"model": "m", "lr": "9"}, metrics={"step": 5, "loss": 0.2, "accuracy": 0.6}),
    job(3, status="FAILED", group=1, point={"model": "m", "lr": "auto"}),
    job(4, group=1, point={"model": "m", "lr": "1e-3"}, metrics={"step": 5, "loss": 0.9, "accuracy": 0.8}),
]


@pytest.mark.parametrize(
    ("query", "order"),
    [
        ({}, [2, 1, 4, 3]),
        ({"sort": "metric.loss", "order": "descending"}, [4, 1, 2, 3]),
        ({"sort": "metric.accuracy"}, [4, 1, 2, 3]),
        ({"sort": "parameter.lr"}, [4, 2, 1, 3]),
        ({"sort": "metric.gone", "status": "failed"}, [3]),
    ],
)
def test_a_sweep_puts_the_best_first_and_sorts_numbers_as_numbers(query, order):
    table = sweep_table(SWEEP, SweepQuery(**query))
    assert [row.job_id for row in table.rows] == order and (table.best.job_id, table.best_by) == (2, "loss")


def test_the_first_plot_is_of_the_main_metric_against_a_parameter_that_varies():
    plot = sweep_table(SWEEP, SweepQuery()).plot
    assert (plot.x, plot.y, plot.points) == ("parameter.lr", "metric.loss", [(1, 10, 0.5), (2, 9, 0.2), (4, 1e-3, 0.9)])


def test_the_plot_of_a_large_grid_samples_every_value_of_a_parameter():
    grid = [job(n, group=1, point={"seed": str(n % 2)}, metrics={"loss": n}) for n in range(1, 2 * MOST_PLOTTED + 1)]
    plot = sweep_table(grid, SweepQuery()).plot
    assert len(plot.points) == plot.left_out == MOST_PLOTTED and {x for _, x, _ in plot.points} == {0, 1}
