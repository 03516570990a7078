"""A controller's restarts and lost replies. The queues are real, and are read through a relay with no keeper."""

import itertools
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec import structs

from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.agent.worker.lifecycle import stop
from sky.model.cluster import Host, Offer, Rental, RosterEntry
from sky.model.demand import Capacity
from sky.model.errors import HostUnreachableError, ResourcesUnavailableError
from sky.model.gpus import Gpu, GpuUsage
from sky.model.jobs import JobSpec
from sky.model.managed import ManagedStatus
from sky.model.reporter import Reporter
from sky.model.resources import Accelerator, Infra, Resources
from sky.model.states import ClusterStatus
from sky.model.task import Pipeline, Task
from sky.operations.clusters import launch as launching
from sky.operations.clusters.plan import plan
from sky.operations.managed import controller, placement, runner, service, watch
from sky.operations.managed.host import read_settings
from sky.operations.managed.journal import VARIABLE, ControllerFolder, Journal, Order
from sky.operations.managed.placement import Placer
from sky.operations.managed.places import ManagedPlace, candidates
from sky.operations.managed.runner import ManagedJobRunner
from sky.operations.managed.sharing import SharedClusters
from sky.operations.managed.submit import submit
from sky.protocol.messages import GpuState, ListJobs, Submit
from sky.state import config
from sky.state.clusters import add_cluster, change_cluster, remove_cluster
from sky.state.lookup import live_clusters
from sky.task.options import Launching, Queueing
from tests.model.support import cluster_on
from tests.planning.support import machine

TASK = Task(run="true", resources=(Resources(infra=Infra(provider="local")),))


@pytest.fixture
def order(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SKY_HOME", str(tmp_path / "sky"))
    (tmp_path / "sky").mkdir()
    (tmp_path / "sky/config.yaml").write_text("jobs: {give_up_minutes: 0}")
    folder = str(tmp_path / "managed")
    return Order(token="abcd", tasks=(TASK,), folder=folder, may_pay=False, max_cost=None, environment={}, config=None)


def running(name, infra="local", **offer):
    """Records a cluster as being up, and returns it with its queue."""
    cluster, identity = cluster_on(infra, **offer), os.urandom(16).hex()
    node = NodeFolder(os.path.expanduser(f"~/clusters/{name}-{identity[:8]}/node-0"))
    node.make()
    head = structs.replace(cluster.nodes[0], python=sys.executable, folder=node.path)
    return add_cluster(structs.replace(cluster, id=identity, name=name, nodes=(head,), has_been_up=True)), Queue(node)


def started(order):
    """Returns what a controller has after it has read the journal from the disk."""
    journal, shared = Journal(order, 1, f"{order.folder}/job"), SharedClusters()
    shared.add(order, [journal])
    return journal, ManagedJobRunner(journal, shared)


def statuses(queue):
    return [job.status for job in queue.list_jobs(ListJobs()).jobs]


def queue_then_raise(monkeypatch, cluster, queue, error):
    def launch(task, name, options, *_):
        if options.before_sending:
            options.before_sending(cluster)
        if not queue.find_submission(options.submission):
            queue.add(Submit(JobSpec(submission=options.submission, script=b"true", user=options.user or "")))
        raise error

    monkeypatch.setattr(placement, "launch", launch)


class Killed(BaseException):
    pass


def test_a_job_whose_acceptance_was_lost_is_followed_and_not_queued_again(order, monkeypatch):
    cluster, queue = running("dev")
    queue_then_raise(monkeypatch, cluster, queue, HostUnreachableError("The connection broke."))
    journal, job = started(structs.replace(order, user="submitter"))
    job._step()
    assert (journal.state.outcome, journal.state.cluster, journal.state.job_on_cluster) == (None, "dev", 1)
    assert [found.user for found in queue.list_jobs(ListJobs()).jobs] == ["submitter"]


def test_a_cancel_ends_the_job_that_a_killed_controller_had_just_queued(order, monkeypatch):
    cluster, queue = running("dev")
    queue_then_raise(monkeypatch, cluster, queue, Killed())
    with pytest.raises(Killed):
        started(order)[1]._step()
    journal, job = started(order)
    journal.cancelled.set()
    job.run()
    assert journal.state.status == ManagedStatus.CANCELLED and statuses(queue) == ["CANCELLED"]


def test_a_cancel_spares_the_job_with_the_same_id_in_a_later_cluster_of_that_name(order, monkeypatch):
    cluster, queue = running("dev")
    queue_then_raise(monkeypatch, cluster, queue, Killed())
    journal, job = started(order)
    with pytest.raises(Killed):
        job._step()
    journal.record(job_on_cluster=1)
    remove_cluster(cluster)
    _, later = running("dev")
    later.add(Submit(JobSpec(submission="the user's own", script=b"true")))
    journal, job = started(order)
    journal.cancelled.set()
    job.run()
    assert journal.state.status == ManagedStatus.CANCELLED and statuses(later) == ["PENDING"]


def test_a_cluster_that_has_stopped_unnoticed_is_not_started_for_a_managed_job(order, monkeypatch):
    cluster, _ = running("dev")
    monkeypatch.setattr(launching, "provider_of", lambda _: pytest.fail("It is being provisioned."))
    journal, job = started(order)
    with pytest.raises(ResourcesUnavailableError):
        job._placer()._submit("dev", ManagedPlace((cluster.offer,)), None)
    assert [one.status for one in live_clusters()] == [ClusterStatus.STOPPED] and journal.clusters == ()


def test_a_job_that_waits_in_a_cluster_that_has_stopped_leaves_its_queue(order, monkeypatch):
    _, queue = running("dev")
    queue.add(Submit(JobSpec(submission="waits", script=b"true")))
    journal, job = started(order)
    journal.record(cluster="dev", job_on_cluster=1, status=ManagedStatus.STARTING, seen_at=time.time())
    polls = itertools.count()

    def wait_in_place(_):
        assert next(polls) < 20, "It would wait for ever."

    monkeypatch.setattr(watch, "_LIVE_POLL", 0)
    monkeypatch.setattr(Placer, "move_if_free_elsewhere", wait_in_place)
    job._step()
    assert journal.state.status == ManagedStatus.RECOVERING
    job._step()
    assert journal.state.cluster is None and statuses(queue) == ["CANCELLED"]


def test_what_was_said_when_a_cluster_started_is_not_repeated_for_later_jobs(order, monkeypatch):
    monkeypatch.setattr("sky.operations.clusters.plan.ray_config_of", lambda _: SimpleNamespace(text=""))
    cluster, _ = running("dev")
    change_cluster(cluster, offer=structs.replace(cluster.offer, warnings=("gpu3 is drained.",)))
    [for_managed_job] = candidates(TASK, None, Reporter(), Queueing())
    [for_dryrun] = plan(TASK, "dev", Launching(), Queueing(), Reporter()).offers
    assert for_managed_job.warnings == for_dryrun.warnings == ()


def test_a_mistake_in_the_settings_does_not_keep_a_finished_job_from_ending(order):
    running("dev")
    journal, job = started(order)
    journal.record(cluster="dev", task=1, is_releasing=True)
    Path(os.environ["SKY_HOME"], "config.yaml").write_text("jobs: {unreachable_minutes: soon}")
    job.run()
    assert journal.state.status == ManagedStatus.SUCCEEDED


def test_a_rented_cluster_belongs_to_its_place_whatever_it_is_billed_at():
    listed = Offer(infra="runpod/EU", nodes=(), machine=machine("1x_T4", "EU", 4, 16, 0.5))
    billed = structs.replace(listed, machine=structs.replace(listed.machine, price=0.52))
    assert ManagedPlace((listed,)).has(billed)
    assert not ManagedPlace((listed,)).has(structs.replace(billed, request=Resources(use_spot=True)))
    assert not ManagedPlace((Offer(infra="k8s/lab", nodes=(), in_pods=True),)).has(Offer(infra="ssh/lab", nodes=()))


def test_a_job_does_not_wait_for_its_own_spare_allocation(order, monkeypatch):
    spare, _ = running("job1-abcd-1", "slurm/site", in_allocation=True)
    change_cluster(spare, status=ClusterStatus.PENDING)
    monkeypatch.setattr(runner, "down", lambda *_, **__: remove_cluster(spare))
    monkeypatch.setattr(Placer, "_places", lambda _: [ManagedPlace((spare.offer,))])
    monkeypatch.setattr(Placer, "_submit", lambda _, name, *__: submitted.append(name))
    monkeypatch.setattr(SharedClusters, "wait", lambda *_: pytest.fail("Nothing would end this wait."))
    journal, job = started(order)
    journal.record(spares=(spare.name,), clusters_made=1)
    submitted = []
    job._step()
    assert submitted == ["job1-abcd-2"] and live_clusters() == []


def test_a_pool_that_is_too_small_does_not_get_one_more_cluster_with_each_try(order, monkeypatch):
    def launch(task, name, *_):
        running(name)
        return launching.Submission(name, ())

    monkeypatch.setattr(placement, "launch", launch)
    monkeypatch.setattr(runner, "down", lambda *_, **__: remove_cluster(live_clusters()[0]))
    _, job = started(structs.replace(order, tasks=(structs.replace(TASK, num_nodes=2),)))
    for _ in range(2):
        with pytest.raises(ResourcesUnavailableError) as refusal:
            job._placer()._try(ManagedPlace((Offer(infra="local", nodes=()),)), may_wait=True)
    assert live_clusters() == [] and "in use" not in str(refusal.value)


def test_a_restarted_controller_does_not_run_on_end_again(order, monkeypatch):
    order = structs.replace(order, queueing=Queueing(on_end="echo ended >> ~/told"))
    folder = ControllerFolder(order.folder)
    folder.make()
    Path(folder.cancel_label(1)).touch()
    monkeypatch.setattr(controller, "exit_on_upgrade", lambda: None)
    monkeypatch.setattr(service, "_LINGER_SECONDS", 0.2)
    monkeypatch.setenv("SKY_JOB_ID", "1")
    for _ in range(2):
        monkeypatch.setenv(VARIABLE, order.encode())
        controller.main(f"{order.folder}/jobs/1")
    assert Path("~/told").expanduser().read_text() == "ended\n"


def test_a_journal_that_a_loss_of_power_left_empty_counts_as_new(order):
    ControllerFolder(order.folder).make()
    Path(ControllerFolder(order.folder).progress(1)).touch()
    assert started(order)[0].state.status == ManagedStatus.PENDING


def test_a_sweeps_budget_counts_a_cluster_that_has_ended_but_is_not_yet_released(order):
    order = structs.replace(order, max_cost=20, queueing=Queueing(sweep={"n": range(2)}, max_parallel=2))
    cluster, _ = running("job1-abcd-1", "aws", machine=machine("large", "us-east-1", 4, 16, 6))
    change_cluster(cluster, status=ClusterStatus.ENDED, ended_at=7200, rentals=(Rental("aws", 6, 0, 7200),))
    journals, shared = [Journal(order, job_id, f"{order.folder}/job", 1) for job_id in (1, 2)], SharedClusters()
    journals[0].record(cluster=cluster.name)
    shared.add(order, journals)
    assert shared.share_of_budget(journals[1], ManagedPlace((cluster.offer,))) == (20 - 12) / 2


def test_a_job_that_names_a_host_rents_nothing_and_a_wrong_name_is_refused(order, monkeypatch):
    roster = (RosterEntry(id=0, name="gpu1", identity="gpu1", host=Host(), address="gpu1"),)
    pool = Offer(infra="ssh/lab", nodes=(), roster=roster)
    rented = Offer(infra="aws", nodes=(), machine=machine("large", "us-east-1", 4, 16, 6))
    monkeypatch.setattr("sky.planning.choose.choose", lambda *_, **__: [pool, rented])
    monkeypatch.setattr("sky.operations.clusters.plan.why_impossible", lambda *_: None)
    _, job = started(structs.replace(order, may_pay=True, queueing=Queueing(hosts=("gpu1",))))
    assert job._placer()._places() == [ManagedPlace((pool,))]
    with pytest.raises(ResourcesUnavailableError, match="ssh/lab has no host gpu2"):
        submit(Pipeline(tasks=(TASK,)), Queueing(hosts=("gpu2",)), None, Reporter())


def test_an_ended_cluster_keeps_no_orders_since_they_hold_secrets(order):
    node = NodeFolder(running("dev")[0].nodes[0].folder)
    (folder := ControllerFolder(f"{node.cluster}/managed")).make()
    Path(folder.order(1)).write_text(order.encode())
    stop(node, for_good=False, delete_files=False)
    assert os.path.exists(folder.order(1))
    stop(node, for_good=True, delete_files=False)
    assert not os.path.exists(folder.order(1))


def test_a_job_whose_release_fails_unexpectedly_tries_again_by_itself(order, tmp_path, monkeypatch):
    journal, shared, failures = Journal(order, 1, str(tmp_path / "job")), SharedClusters(), [OSError("no space")]
    shared.add(order, [journal])
    journal.record(outcome=ManagedStatus.SUCCEEDED, spares=("job1-abcd-1",))

    def terminate(*_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(ManagedJobRunner, "_terminate", terminate)
    monkeypatch.setattr(service, "_LONGEST_PAUSE", 0)
    service._run(ManagedJobRunner(journal, shared), journal)
    assert (journal.state.status, journal.clusters) == (ManagedStatus.SUCCEEDED, ())
    assert "no space" in (tmp_path / "job/notes").read_text()


def test_another_clients_settings_do_not_replace_those_that_a_controller_reads(order, monkeypatch):
    monkeypatch.setattr(config, "file_name", config.file_name)
    ours = structs.replace(order, config="jobs: {give_up_minutes: 7}")
    folder = ControllerFolder(order.folder)
    folder.make()
    Path(folder.order(1)).write_text(ours.encode())
    assert service.Controller(folder, ours.fingerprint(), 1, f"{order.folder}/jobs")._take(1)
    Path(os.environ["SKY_HOME"], "config.yaml").write_text("jobs: {give_up_minutes: 9}")
    assert read_settings().give_up_minutes == 7


@pytest.mark.parametrize(
    ("choice", "is_free"),
    [({}, True), ({"hosts": ("b",)}, True), ({"hosts": ("a",)}, False), ({"exclude_hosts": ("b",)}, False)],
)
def test_a_gpu_on_a_host_that_the_job_may_not_use_is_not_free_for_it(order, choice, is_free):
    gpu = Gpu(id="0", type="1080", selector="0")
    task = structs.replace(TASK, resources=(Resources(accelerator=Accelerator()),))
    placer = started(structs.replace(order, tasks=(task,), queueing=Queueing(**choice)))[1]._placer()
    cluster = SimpleNamespace(name="lab", offer=Offer(infra="ssh/lab", nodes=(Capacity(cpus=4, memory_gib=8),)))
    states = [GpuState(0, gpu, GpuUsage(), jobs=(3,), host="a"), GpuState(1, gpu, GpuUsage(), host="b")]
    assert placer._is_free(cluster, states) == is_free
