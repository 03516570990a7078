"""The dashboard's copy of a queue, against the real queue and dispatcher core."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from sky.dashboard.queue_mirror import QueueMirror
from sky.model.cluster import REVISION, Cluster, Node, Offer
from sky.model.jobs import JobSpec
from sky.model.states import ClusterStatus, JobStatus
from sky.protocol.messages import ListJobs, Submit
from tests.agent.head.harness import FAILS, SUCCEEDS, Harness

HEAD = Node(user="u", address="host0", python="python", folder="/c/node-0", revision=REVISION)


class QueueSession:
    """Passes listings straight to the queue, and counts the jobs that they return."""

    def __init__(self, head):
        offer = Offer(infra="ssh/lab", nodes=())
        self.cluster = Cluster(id="1", name="c", status=ClusterStatus.UP, offer=offer, launched_at=0, nodes=(HEAD,))
        self._head, self.fetched = head, 0

    def call(self, request, _):
        listing = self._head.queue.list_jobs(request)
        self.fetched += len(listing.jobs)
        return listing


def catch_up(mirror, session):
    mirror.update(session)
    while mirror.is_behind:
        mirror.update(session)


def comparable(jobs):
    return {job.job_id: structs.replace(job, reason=None) if job.status == JobStatus.PENDING else job for job in jobs}


STEPS = st.one_of(
    st.tuples(st.just("submit"), st.sampled_from([0, 3, 60, 400])),
    st.tuples(st.just("end"), st.sampled_from([1, 2, 70])),
    st.tuples(st.just("cancel"), st.floats(0, 1)),
    st.tuples(st.just("many"), st.just(55)),
    st.tuples(st.just("update"), st.none()),
)


@settings(max_examples=25)
@given(st.lists(STEPS, min_size=4, max_size=12))
def test_the_copy_catches_up_with_whatever_happened(steps):
    with tempfile.TemporaryDirectory() as folder:
        head, mirror = Harness(Path(folder), [2]), QueueMirror()
        session = QueueSession(head)
        for step, amount in [("submit", 400), ("update", None), *steps, ("update", None)]:
            if step == "submit":
                head.submit(points=amount)
            elif step == "end":
                for number in range(amount):
                    if head.core.attempts:
                        head.end(min(head.core.attempts), FAILS if number % 3 else SUCCEEDS)
            elif step == "cancel":
                head.cancel(max(1, round(amount * head.queue.latest_job_id())))
            elif step == "many":
                head.cancel(*(head.submit() for _ in range(amount)))
            else:
                catch_up(mirror, session)
                assert comparable(mirror.jobs.values()) == comparable(head.queue.list_jobs(ListJobs()).jobs)


def test_a_queue_whose_ids_do_not_begin_at_one_is_copied_whole(tmp_path):
    head, mirror = Harness(tmp_path, [2]), QueueMirror()
    head.queue.add(Submit(JobSpec(submission="a", script=b"run"), points=({"n": "1"},) * 300, lowest_id=10_000_001))
    catch_up(mirror, QueueSession(head))
    assert sorted(mirror.jobs) == list(range(10_000_001, 10_000_301)) and mirror.total == 300


def test_a_large_sweep_is_shown_before_it_is_fetched_and_is_fetched_only_once(tmp_path):
    head, mirror = Harness(tmp_path, [2]), QueueMirror()
    session = QueueSession(head)
    head.submit(points=10_000)
    mirror.update(session)
    assert mirror.active[0].counts == {JobStatus.RUNNING: 2, JobStatus.PENDING: 9998}
    mirror.update(session, catches_up=False)
    assert session.fetched < 200 and mirror.is_behind
    catch_up(mirror, session)
    assert len(mirror.jobs) == 10_000
    for _ in range(120):
        head.end(min(head.core.attempts))
    session.fetched = 0
    catch_up(mirror, session)
    assert session.fetched < 500
    assert sum(job.status == JobStatus.SUCCEEDED for job in mirror.jobs.values()) == 120
