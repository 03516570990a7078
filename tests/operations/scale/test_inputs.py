import pytest
from hypothesis import given
from hypothesis import strategies as st

from sky.model.errors import InvalidInputError
from sky.model.resources import Accelerator, Resources
from sky.model.task import Task
from sky.operations.scale.analysis import choose_metric, read_metrics
from sky.operations.scale.study import parse_design


@pytest.mark.parametrize("over", ["nodes", "nodes=2", "nodes=0,1", "nodes=2,2", "gpus=0.5,1", "cpus=1,2", "gpus=1,"])
def test_bad_sizes_are_refused_with_an_example(over):
    with pytest.raises(InvalidInputError, match="=1,2,4"):
        parse_design(over, "strong")


@pytest.mark.parametrize(("mode", "factor"), [("strong", "1"), ("weak", "1.5")])
def test_a_study_over_gpus_keeps_their_type_and_the_nodes(mode, factor):
    task = Task(num_nodes=4, resources=(Resources(accelerator=Accelerator(type="V100")), Resources()))
    sized = parse_design("gpus=3, 2", mode).task_at(task, 3)
    assert [str(each.accelerator) for each in sized.resources] == ["V100:3", "any:3"]
    assert (sized.num_nodes, sized.envs) == (4, {"SKY_SCALE_SIZE": "3", "SKY_SCALE_FACTOR": factor})


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["", "(rank 3) ", "\x1b[36m(pid=7)\x1b[0m "]))
def test_any_printed_number_is_read_back(value, prefix):
    assert read_metrics([f"{prefix}SKY_METRIC GiB/s={value}\r\n".encode()]) == {"GiB/s": value}


def test_the_last_value_of_the_lowest_rank_counts():
    log = b"(rank 1) SKY_METRIC a=1|(rank 0) SKY_METRIC a=2|(rank 0) SKY_METRIC a=3|(rank 1) SKY_METRIC a=4"
    junk = b"SKY_METRIC b=nan|SKY_METRIC c=1e999|SKY_METRIC d=1,500|SKY_METRIC e=|NOT_SKY_METRIC f=1"
    assert read_metrics(log.split(b"|") + junk.split(b"|")) == {"a": 3}


@pytest.mark.parametrize(
    ("name", "is_rate"),
    [("rows_per_s", True), ("GiB/s", True), ("score", True), ("train_seconds", False), ("ms_per_step", False)],
)
def test_a_name_tells_a_rate_from_a_time_unless_the_user_does(name, is_rate):
    assert choose_metric([], name, None).is_rate is is_rate
    assert choose_metric([], name, not is_rate).is_rate is not is_rate
