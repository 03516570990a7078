"""Which cluster of a split pool gets a job, and which holds one. No host is contacted."""

import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sky.cli.commands.jobs import wait
from sky.model.cluster import Cluster, Host, HostState, Login, Offer, RosterEntry, check_name
from sky.model.companions import JOBS_PER_CLUSTER, companion_name, first_job_id, main_name, number_for_job
from sky.model.demand import Capacity
from sky.model.errors import ClusterNotFoundError, HostUnreachableError, InvalidInputError, ResourcesUnavailableError
from sky.model.gpu_names import declared_gpus
from sky.model.gpus import GpuUsage
from sky.model.reporter import Reporter
from sky.model.resources import Accelerator, Resources
from sky.model.states import ClusterStatus, JobStatus
from sky.model.task import Task
from sky.operations.clusters.companions import preparation_of
from sky.operations.jobs import routing
from sky.operations.jobs.fit import cluster_for_job
from sky.operations.jobs.holders import holders
from sky.protocol.messages import GpuState, JobCounts, Jobs
from sky.state.clusters import add_cluster, change_cluster
from sky.state.latest_submission import LatestSubmission
from sky.state.lookup import cluster_of_job, matching_clusters
from sky.task.options import Queueing

SECOND = first_job_id("lab+1")


def record(name, host, gpus, *, at=0, infra="ssh/lab", state=HostState.ACTIVE):
    capacity, machine = Capacity(4, 16, declared_gpus(gpus)), Host(login=Login(host))
    entry = RosterEntry(id=0, name=host, host=machine, capacity=capacity, state=state)
    offer = Offer(infra=infra, nodes=(capacity,), hosts=(machine,), roster=(entry,))
    return add_cluster(Cluster(id=f"{name}{at}", name=name, status=ClusterStatus.UP, offer=offer, launched_at=at))


def end(cluster):
    change_cluster(cluster, status=ClusterStatus.ENDED)


class Lab(Reporter):
    def __init__(self):
        self.said, self.jobs = [], {}
        self.clusters = [record("lab", "east", {"V100": 1}), record("lab+1", "west", {"A40": 4})]

    def warn(self, text):
        self.said.append(text)

    note = warn

    def read_load(self, cluster, *, with_gpus):
        """Each job holds one GPU, for as long as there are any."""
        if (jobs := self.jobs.get(cluster.name, 0)) is None:
            raise HostUnreachableError("It is off.")
        return routing.Load(tuple(GpuState(0, gpu, GpuUsage()) for gpu in cluster.offer.nodes[0].gpus[jobs:]), jobs)

    def choose(self, gpu=None, *, num_nodes=1, workdir=None, **queueing):
        resources = (Resources(accelerator=Accelerator(type=gpu, count=1)),)
        task = Task(run="true", resources=resources, num_nodes=num_nodes, workdir=workdir)
        return cluster_for_job(self.clusters[0], task, Queueing(**queueing), self).name


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.setenv("SKY_HOME", str(tmp_path))
    monkeypatch.setattr(routing, "read_load", (lab := Lab()).read_load)
    return lab


@given(st.from_regex(r"[a-z0-9][a-z0-9._-]{0,20}", fullmatch=True), st.integers(0, 999), st.integers(0, 9_999_999))
def test_an_id_leads_back_to_its_cluster_and_no_user_can_take_a_companions_name(name, number, offset):
    companion = companion_name(name, number)
    assert main_name(companion) == name
    assert number_for_job(first_job_id(companion) + offset) == number
    if number:
        with pytest.raises(InvalidInputError):
            check_name(companion)


def test_a_job_goes_where_it_fits(lab):
    assert [lab.choose("V100"), lab.choose("A40")] == ["lab", "lab+1"]
    assert lab.choose(hosts=["west"]) == lab.choose(exclude_hosts=["east"]) == "lab+1"
    with pytest.raises(ResourcesUnavailableError, match="1 node with 1x V100; 1 node with 4x A40"):
        lab.choose("H100")
    with pytest.raises(ResourcesUnavailableError, match=r"must reach each other.* lab has east; lab\+1 has west"):
        lab.choose(num_nodes=2)
    with pytest.raises(InvalidInputError, match=r"no host north\. Its hosts are east, west"):
        lab.choose(hosts=["north"])


@pytest.mark.parametrize(
    ("east", "west", "chosen"),
    [(0, 0, "lab"), (1, 3, "lab+1"), (0, 9, "lab"), (2, 4, "lab+1"), (2, 12, "lab"), (None, 50, "lab+1")],
)
def test_a_free_gpu_comes_first_and_then_the_shortest_queue_for_its_size(lab, east, west, chosen):
    lab.jobs = {"lab": east, "lab+1": west}
    assert lab.choose() == chosen


def test_a_drained_host_is_used_only_if_nothing_else_fits(lab):
    record("lab+2", "north", {"H100": 8}, state=HostState.DRAINED)
    lab.jobs = {"lab": 5, "lab+1": 50}
    assert [lab.choose(), lab.choose("H100")] == ["lab", "lab+2"]


def test_a_sweep_takes_the_larger_group_and_says_so(lab):
    assert lab.choose(sweep={"N": range(8)}) == "lab+1"
    assert "uses only the hosts of lab+1" in lab.said[0]


def test_a_job_stays_with_those_that_it_waits_for(lab):
    assert lab.choose(after=[SECOND]) == "lab+1"
    with pytest.raises(InvalidInputError, match=r"waits for jobs on lab, but this one fits only on lab\+1"):
        lab.choose("A40", after=[1])
    with pytest.raises(InvalidInputError, match=r"some of those are on lab\+1"):
        lab.choose(after=[1], after_any=[SECOND])


def test_a_job_without_a_workdir_follows_the_latest_code_or_is_warned(lab, monkeypatch):
    sent = {"lab0": "old", "lab+10": "new"}
    monkeypatch.setattr(routing, "LastSent", lambda key: SimpleNamespace(snapshot=lambda: sent[key]))
    LatestSubmission("lab").record(lab.clusters[1], has_workdir=True)
    assert [lab.choose(), lab.choose(workdir="."), lab.said] == ["lab+1", "lab", []]
    assert lab.choose("V100") == "lab"
    assert "lacks the files that were last sent to lab+1" in lab.said[0]


def test_ids_and_ranges_are_divided_among_the_queues(lab):
    def held(*words, group=None, only_latest=False):
        found = holders("lab", words, group, or_ended=False, only_latest=only_latest)
        return {one.cluster.name: one.words for one in found}

    assert held("1", f"{SECOND}-{SECOND + 2}", "3-4") == {"lab": ("1", "3-4"), "lab+1": (f"{SECOND}-{SECOND + 2}",)}
    assert held(str(JOBS_PER_CLUSTER * 7)).keys() == held(only_latest=True).keys() == {"lab"}
    assert held() == {"lab": (), "lab+1": ()}
    LatestSubmission("lab").record(lab.clusters[1], has_workdir=False)
    assert held(group=SECOND) == held(only_latest=True) == {"lab+1": ()}


def test_a_name_covers_its_own_companions_alone(lab):
    def names(name, **options):
        return [cluster.id for cluster in matching_clusters([name], **options)]

    record("lab+2", "far", {}, infra="ssh/other")
    assert (names("lab"), names("lab+1")) == (["lab0", "lab+10"], ["lab+10"])
    end(lab.clusters[0])
    assert names("lab") == ["lab+10"]
    end(lab.clusters[1])
    assert cluster_of_job("lab", SECOND, or_ended=True).id == "lab+10"
    with pytest.raises(ClusterNotFoundError, match="lab has ended"):
        names("lab")
    later = record("lab", "east", {}, at=time.time() + 1)
    assert names("lab", or_ended=True) == [later.id]


def test_wait_counts_a_companions_job_that_fails_while_another_cluster_is_awaited(lab, monkeypatch):
    ids = {"lab": 1, "lab+1": SECOND}
    statuses = dict.fromkeys(ids, JobStatus.RUNNING)

    def list_jobs(session, *_):
        name = session.cluster.name
        return Jobs([] if statuses[name].is_final else [SimpleNamespace(job_id=ids[name])])

    def tallies(session, *_):
        statuses.update({"lab": JobStatus.SUCCEEDED, "lab+1": JobStatus.FAILED})
        yield JobCounts({statuses[session.cluster.name]: 1})

    monkeypatch.setattr("sky.operations.jobs.holders.list_jobs", list_jobs)
    monkeypatch.setattr("sky.operations.jobs.logs.list_jobs", list_jobs)
    monkeypatch.setattr("sky.operations.jobs.logs.tallies", tallies)
    assert wait.main(["lab"], standalone_mode=False) == JobStatus.FAILED.exit_code
    assert wait.main(["lab"], standalone_mode=False) == 0  # Nothing is unfinished now.


@pytest.mark.parametrize(("name", "shown"), [("train", "train-setup"), (None, "setup")])
def test_the_job_that_prepares_a_companion_is_not_taken_for_the_task(name, shown):
    assert preparation_of(Task(name=name, run="python train.py")).name == shown
