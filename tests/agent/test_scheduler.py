from sky.agent.scheduler.ledger import Running, SchedulerNode, Waiting
from sky.agent.scheduler.plan import plan
from sky.model.demand import Capacity, Demand, Slot
from sky.model.gpus import Gpu


def node(*types, index=0, cpus=8, groups=None, memory=24576, **state):
    gpus = tuple(
        Gpu(f"c{i}", name, str(i), memory_mib=memory, group=groups and groups[i]) for i, name in enumerate(types)
    )
    return SchedulerNode(index, Capacity(cpus, 64, gpus), **state)


def want(job_id, gpu_type=None, gpus=0, *, nodes=1, priority=0, limit=None, cpus=0, **more):
    return Waiting(job_id, (Demand(gpu_type, gpus, cpus=cpus, **more),), nodes, priority, limit)


def holds(job_id, *gpus, on=0, ends_by=None, share=1000, cpus=0):
    demand = Demand(None, len(gpus) * share / 1000, cpus=cpus)
    return Running(job_id, (Slot(on, demand, gpus, None, share),), ends_by)


def placed(result):
    return {job: [(slot.node, *slot.gpus) for slot in slots] for job, slots in result.starts.items()}


def test_a_job_gets_gpus_of_its_type():
    result = plan([node("1080", "2080")], [], [want(1, "RTX2080", 1), want(2, "gtx 1080", 1)], 0)
    assert placed(result) == {1: [(0, "c1")], 2: [(0, "c0")]}
    assert result.starts[1][0].gpu_type == "2080"


def test_any_two_gpus_are_of_one_type():
    assert placed(plan([node("1080", "2080", "2080")], [], [want(1, None, 2)], 0)) == {1: [(0, "c1", "c2")]}


def test_any_gpu_is_a_whole_one_before_a_mig_slice():
    assert placed(plan([node("A100-1g.5gb", "A100", "A100")], [], [want(1, None, 1)], 0)) == {1: [(0, "c1")]}


def test_priority_comes_before_age():
    queue = [want(1, None, 1), want(2, None, 1, priority=5), want(3, None, 1, priority=5)]
    assert list(plan([node("T4")], [], queue, 0).starts) == [2]


def test_alternatives_are_tried_in_order():
    either = (Demand("V100", 1), Demand("T4", 1))
    result = plan([node("T4", "V100")], [], [Waiting(1, either), Waiting(2, either), Waiting(3, either)], 0)
    assert placed(result) == {1: [(0, "c1")], 2: [(0, "c0")]}
    assert "one is held by job 1; or 1x T4" in result.reasons[3]


def test_eight_gpus_on_two_cores_run_eight_jobs():
    result = plan([node(*["T4"] * 8, cpus=2)], [holds(1, cpus=2)], [want(i, "T4", 1) for i in range(2, 11)], 0)
    assert list(result.starts) == list(range(2, 10))


def test_thirds_fill_a_gpu_whether_asked_as_a_share_or_as_memory():
    queue = [want(1, None, 1 / 3), *(want(i, None, 1, gpu_memory_mib=8192) for i in (2, 3, 4))]
    result = plan([node("3090", "3090")], [], queue, 0)
    assert placed(result) == {1: [(0, "c0")], 2: [(0, "c0")], 3: [(0, "c0")], 4: [(0, "c1")]}


def test_a_share_joins_a_shared_gpu_on_another_node():
    nodes = [node("T4", "T4"), node("T4", "T4", "T4", index=1)]
    running = [holds(1, "c0"), holds(2, "c2", on=1, share=500)]
    assert placed(plan(nodes, running, [want(3, "T4", 0.5)], 0)) == {3: [(1, "c2")]}


def test_gpus_come_from_one_group_even_on_another_node():
    nodes = [node(*["A100"] * 4, index=i, groups="aabb") for i in (0, 1)]
    running = [holds(1, "c0", "c2"), holds(2, "c1", on=1)]
    assert placed(plan(nodes, running, [want(3, "A100", 2)], 0)) == {3: [(1, "c2", "c3")]}


def test_one_gpu_does_not_break_up_a_whole_group():
    result = plan([node(*["A100"] * 4, groups="aabb")], [holds(1, "c3")], [want(2, "A100", 1)], 0)
    assert placed(result) == {2: [(0, "c2")]}


def test_whole_nodes_stay_free_and_cpu_jobs_avoid_gpus():
    nodes = [node("T4", "T4"), node(*["T4"] * 4, index=1), node(index=2)]
    result = plan(nodes, [holds(1, "c0", on=1)], [want(2, "T4", 1), want(3, cpus=1)], 0)
    assert placed(result) == {2: [(1, "c1")], 3: [(2,)]}


def test_a_gang_prefers_one_type_and_mixes_only_what_its_name_covers():
    nodes = [node("A100"), node("A100-80GB", index=1), node("A100-80GB", index=2)]
    assert placed(plan(nodes, [], [want(1, "A100", 1, nodes=2)], 0)) == {1: [(1, "c0"), (2, "c0")]}
    assert list(plan(nodes, [], [want(1, "A100-80GB", 1, nodes=3), want(2, "A100", 1, nodes=3)], 0).starts) == [2]


def test_a_gang_of_any_gpus_mixes_types_only_if_it_must():
    gang = [want(2, None, 1, nodes=2)]
    mixed = [node("1080"), node("V100", index=1)]
    assert placed(plan(mixed, [], gang, 0)) == {2: [(0, "c0"), (1, "c0")]}
    assert "held by job 1" in plan(mixed, [holds(1, "c0")], gang, 0).reasons[2]
    assert not plan([node("V100", "1080"), node("V100", index=1)], [holds(1, "c0")], gang, 0).starts


def test_only_a_job_that_ends_in_time_borrows_a_reserved_gpu():
    queue = [want(2, "T4", 2), want(3, "T4", 1), want(4, "T4", 1, limit=91), want(5, "T4", 1, limit=90)]
    result = plan([node("T4", "T4")], [holds(1, "c0", ends_by=100)], queue, 10)
    assert list(result.starts) == [5]
    assert result.reasons[3] == "needs 1x T4: one is held by job 1, one is reserved for job 2"


def test_nothing_is_lent_while_the_holder_has_no_time_limit():
    result = plan([node("T4", "T4")], [holds(1, "c0")], [want(2, "T4", 2), want(3, "T4", 1, limit=1)], 0)
    assert not result.starts


def test_small_jobs_use_the_node_that_a_large_job_does_not_wait_for():
    nodes = [node(*["T4"] * 3, index=i) for i in (0, 1)]
    running = [holds(1, "c0"), holds(2, "c0", "c1", on=1)]
    assert placed(plan(nodes, running, [want(3, "T4", 3), want(4, "T4", 1)], 0)) == {4: [(1, "c2")]}


def test_a_wait_for_one_type_holds_up_no_other():
    queue = [want(2, "1080", 1, cpus=8), want(3, "2080", 1, cpus=1), want(4, cpus=1)]
    assert list(plan([node("1080", "2080")], [holds(1, "c0")], queue, 0).starts) == [3, 4]


def test_a_job_that_has_its_gpus_keeps_the_cpus_it_waits_for():
    queue = [want(2, "1080", 1, cpus=8), want(3, cpus=1), want(4, "2080", 1), want(5, cpus=1, limit=5)]
    result = plan([node("1080", "2080")], [holds(1, cpus=2, ends_by=5)], queue, 0)
    assert list(result.starts) == [4, 5]
    assert result.reasons == {
        2: "needs 1x 1080 and 8 CPUs: 6 of 8 CPUs free, the rest held by job 1",
        3: "needs 1 CPU: 6 of 8 CPUs free, but reserved for job 2",
    }


def test_the_reason_names_every_holder():
    host = node("1080", "1080", blocked={"c1": "pid 812 of another user"})
    result = plan([host], [holds(4, "c0")], [want(5, "1080", 2)], 0)
    assert result.reasons == {5: "needs 2x 1080: one is held by job 4, one by pid 812 of another user"}


def test_a_foreign_process_does_not_idle_the_other_gpus():
    host = node("T4", "T4", blocked={"c0": "pid 9"})
    assert placed(plan([host], [], [want(1, "T4", 2), want(2, "T4", 1)], 0)) == {2: [(0, "c1")]}


def test_a_node_that_is_down_does_not_idle_the_others():
    nodes = [node("T4"), node("T4", index=1, up=False)]
    result = plan(nodes, [], [want(1, "T4", 1, nodes=2), want(2, "T4", 1)], 0)
    assert list(result.starts) == [2]
    assert result.reasons == {1: "needs 1x T4 on each of 2 nodes: 1 has space; node 1 is not ready"}
    nodes[1] = node("T4", index=1, up=False, name="gpu2")
    assert plan(nodes, [], [want(1, "T4", 1, nodes=2)], 0).reasons[1].endswith("gpu2 is not ready")


def test_a_job_whose_gpu_is_gone_is_told_so_and_holds_up_nothing():
    result = plan([node("T4")], [holds(1, "lost")], [want(2, "T4", 2), want(3, "T4", 1)], 0)
    assert list(result.starts) == [3]
    assert "1 node with 1x T4" in result.reasons[2]
