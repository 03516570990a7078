"""How jobs and sweeps are laid out and ranked."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from sky.cli.job_table import cut_reasons, points_table, queue_table
from sky.model.errors import InvalidInputError
from sky.model.jobs import Job
from sky.model.states import REACHABLE_JOB_STATUSES, EndReason, JobStatus
from sky.operations.jobs.queue import fold_sweeps
from sky.operations.jobs.ranking import choose_ranking, is_lower_better, metric_names


def job(job_id, status=JobStatus.SUCCEEDED, **fields):
    now = time.time()
    usual = {"name": None, "reason": None, "exit_code": None, "placement_group": None, "resources": "1x[V100:1]"}
    times = {"submitted_at": now - 9e6, "started_at": now - 8e6, "ended_at": now if status.is_final else None}
    return Job(job_id=job_id, status=status, **(usual | times | fields))


texts = st.text(max_size=60) | st.text("訓練データ", max_size=60) | st.just("x" * 200)
jobs = st.builds(
    job,
    st.integers(1, 999_999),
    st.sampled_from(REACHABLE_JOB_STATUSES),
    name=texts,
    reason=texts,
    resources=texts,
    end_reason=st.sampled_from([None, "from_a_newer_release", *EndReason]),
    hosts=st.lists(texts, max_size=4).map(tuple),
    group=st.sampled_from([None, 1, 2]),
    point=st.dictionaries(texts, texts, max_size=4),
    metrics=st.dictionaries(texts, st.floats(allow_nan=False, allow_infinity=False), max_size=4),
)


@given(st.lists(jobs, max_size=4, unique_by=lambda job: job.job_id), st.sampled_from([50, 80, 120]))
def test_any_job_takes_one_line_of_the_width_with_its_id_and_state_whole(listed, width):
    entries = fold_sweeps(listed)
    queue = queue_table(entries, width, styled=False).lines
    points = points_table(listed, metric_names(listed), width, styled=False).lines
    assert (len(queue), len(points)) == (1 + len(entries), 1 + len(listed))
    assert all(cell_len(line) <= width and line.isprintable() for line in queue + points)
    for one, line in zip(listed, points[1:], strict=True):
        assert line.startswith(f"{one.job_id} ") and f" {one.status}" in line
    assert width < 80 or "HOST" in queue[0]


def test_long_names_stay_distinct_and_a_cut_reason_is_given_once_in_full():
    reason = "1x V100: on node 1, one is held by job 3 and one by pid 4242 of another user"
    waiting = [job(n, JobStatus.PENDING, reason=reason, name=f"resnet50-imagenet-long-run-seed{n}") for n in (5, 4)]
    failed = job(3, JobStatus.FAILED, reason="x" * 50, end_reason="gpu_out_of_memory", hosts=("ubuntu@gpu-17",))
    table = queue_table(fold_sweeps([*waiting, failed]), 80, styled=False)
    assert "seed5" in table.lines[1] and "seed4" in table.lines[2]
    assert "gpu-17" in table.lines[3] and table.lines[3].endswith("GPU memory")
    assert cut_reasons([*waiting, failed], table) == [f"Job 4 and 1 more are PENDING: {reason}."]
    assert cut_reasons(waiting, queue_table(fold_sweeps(waiting), None, styled=False)) == []


@pytest.mark.parametrize("width", range(70, 140, 5))
def test_a_reason_is_never_cut_to_a_few_letters(width):
    reason = "as last recorded: the cluster is not running"
    running = job(2, JobStatus.RUNNING, reason=reason, name="resnet50-imagenet-long-run", hosts=("ubuntu@gpu-17",))
    table = queue_table(fold_sweeps([running]), width, styled=False)
    shown = table.lines[1].partition("RUNNING")[2].strip()
    assert shown == "see below" or shown.startswith("as last recorded: the c")
    assert bool(cut_reasons([running], table)) == (shown != reason)


def test_a_sweep_with_one_failure_does_not_read_as_a_success():
    points = [job(n, JobStatus.FAILED if n == 2 else JobStatus.SUCCEEDED, group=1, point={"n": "1"}) for n in (3, 2, 1)]
    [row] = queue_table(fold_sweeps(points), 80, styled=False).lines[1:]
    assert row.startswith("1-3") and "FAILED" in row and row.endswith("1 failed, 2 ok")


@pytest.mark.parametrize("name", ["loss", "val/loss", "valLoss", "logloss", "top1_error", "RMSE", "ms_per_step"])
def test_lower_is_better(name):
    assert is_lower_better(name)


@pytest.mark.parametrize("name", ["acc", "score", "val/f1", "images/s", "rows_per_s", "reward", "lossless_ratio"])
def test_higher_is_better(name):
    assert not is_lower_better(name)


def test_points_are_ranked_by_number_and_those_without_the_metric_come_last():
    values = {1: {"step": 1, "loss": 10}, 2: {}, 3: {"step": 2, "loss": 9}, 4: {"loss": -1}, 5: {"step": 3}}
    points = [job(job_id, metrics=metrics) for job_id, metrics in values.items()]

    def order(metric=None, higher=None):
        return [point.job_id for point in choose_ranking(points, metric, higher).sort(points)]

    assert order() == [4, 3, 1, 2, 5]
    assert order(higher=True) == [1, 3, 4, 2, 5]
    assert order("step") == [5, 3, 1, 2, 4]
    with pytest.raises(InvalidInputError, match="loss, step"):
        order("los")


def test_a_flag_shows_in_a_narrow_row_of_a_job_or_a_sweep_and_in_full_below():
    alerts = {"idle_gpu": "GPU 0 has been idle for 12 min"}
    flagged = [job(n, JobStatus.RUNNING, name="x" * 40, alerts=alerts, group=group) for n, group in ((3, None), (2, 1))]
    listed = [*flagged, job(1, name="x" * 40, group=1)]
    table = queue_table(fold_sweeps(listed), 80, styled=False)
    assert [line.endswith("idle GPU") for line in table.lines] == [False, True, True]
    assert cut_reasons(listed, table) == ["Job 2 and 1 more are RUNNING: GPU 0 has been idle for 12 min."]


def test_a_flag_is_not_given_as_the_reason_why_a_job_failed():
    alerts = {"on_end_failed": "its --on-end command exited with code 127"}
    failed = [job(9, JobStatus.FAILED, name="x" * 40, reason="exited with code 3", alerts=alerts)]
    table = queue_table(fold_sweeps(failed), 80, styled=False)
    assert cut_reasons(failed, table) == [f"Job 9 is FAILED: exited with code 3; {alerts['on_end_failed']}."]
