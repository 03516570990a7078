"""Which jobs a listing holds. The head's own handlers answer, from a real queue on disk."""

import io
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sky.agent.head.offline import OfflineHandlers
from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.cli.commands import jobs as commands
from sky.model.cluster import REVISION, Cluster, Node, Offer
from sky.model.errors import JobNotFoundError
from sky.model.jobs import NOTES, JobSpec
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus, JobStatus
from sky.operations.jobs import logs
from sky.operations.jobs.queue import RECENT, JobFilter, matching_jobs, named_jobs, recent_jobs
from sky.protocol.messages import Cancel, Follow, Jobs, JobUpdate, ListJobs, LogChunk, Submit
from tests.operations.test_tables import job

NODE = Node(user="u", address="a", python="python", folder="/", revision=REVISION)
CLUSTER = Cluster(
    id="1", name="c", status=ClusterStatus.UP, offer=Offer(infra="local", nodes=()), launched_at=1, nodes=(NODE,)
)


@pytest.fixture(autouse=True, scope="module")
def _home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKY_HOME", str(tmp_path_factory.mktemp("home")))
        yield


class Head:
    """A session without the connection. Each submission is a name and the states of its jobs."""

    cluster = CLUSTER

    def __init__(self, folder, submissions):
        node, self.fetched = NodeFolder(str(folder)), 0
        queue = Queue(node)
        with queue.transaction():
            for at, (name, states) in enumerate(submissions):
                points = tuple({"n": str(n)} for n in range(len(states))) if len(states) > 1 else ()
                queue.add(Submit(JobSpec(submission=str(at), name=name, script=b"true"), points=points))
        states = [state for _, states in submissions for state in states]
        rows = [(state.value, 1 if state.is_final else None, at + 1) for at, state in enumerate(states)]
        with closing(sqlite3.connect(node.queue_file)) as database, database:
            database.executemany("UPDATE jobs SET status = ?, ended_at = ? WHERE id = ?", rows)
        self._handlers = OfflineHandlers(node).table()

    def call(self, request, _):
        reply = self._handlers[type(request)](request, None)
        self.fetched += len(getattr(reply, "jobs", ()))
        return reply


class RecordingReporter(Reporter):
    def __init__(self):
        self.lines = []
        self.note = self.warn = self.lines.append


OK, FAILED, PENDING = JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.PENDING
runs = st.tuples(st.sampled_from([OK, OK, FAILED, PENDING]), st.sampled_from([1, 1, 12, 49, 50, 120]))
submitted = st.lists(runs, min_size=1, max_size=3).map(lambda runs: [s for s, count in runs for _ in range(count)])


@settings(max_examples=60)
@given(st.lists(st.lists(submitted, max_size=1) | st.just([[OK]] * 30), max_size=8))
def test_every_row_counts_its_whole_sweep_and_no_unfinished_job_is_left_out(batches):
    everything = [states for batch in batches for states in batch]
    expected, first = {}, 1
    for states in everything:
        expected[first, first + len(states) - 1] = Counter(states)
        first += len(states)
    with tempfile.TemporaryDirectory() as folder:
        overview = recent_jobs(Head(folder, [(None, states) for states in everything]), Reporter())
    rows = {(entry.jobs[-1].job_id, entry.jobs[0].job_id): entry.counts for entry in overview.entries}
    assert rows == {span: expected.get(span) for span in rows}
    assert all(span in rows for span, counts in expected.items() if counts[PENDING])
    assert overview.left_out == sum(counts.total() for span, counts in expected.items() if span not in rows)
    finished = [span for span in reversed(expected) if not expected[span][PENDING]]
    shown = [span for span in rows if span in finished]
    assert shown == finished[: len(shown)] and len(shown) <= RECENT


def test_a_large_sweep_hides_no_earlier_job_and_is_not_fetched_whole(tmp_path):
    head = Head(tmp_path, [("early", [FAILED]), ("large", [FAILED] + [OK] * 5000)])
    overview = recent_jobs(head, Reporter())
    assert [entry.counts for entry in overview.entries] == [{FAILED: 1, OK: 5000}, {FAILED: 1}]
    assert overview.left_out == 0 and head.fetched < 100


def test_a_large_waiting_sweep_is_listed_and_cancelled_without_being_fetched(tmp_path):
    head = Head(tmp_path, [("large", [OK] * 100 + [PENDING] * 5000), ("other", [PENDING])])
    assert [entry.counts for entry in recent_jobs(head, Reporter()).entries] == [{PENDING: 1}, {OK: 100, PENDING: 5000}]
    reply = head.call(Cancel(group=7, is_brief=True), Jobs)
    assert reply.counts == {1: {OK: 100, JobStatus.CANCELLED: 5000}} and head.fetched < 200
    first, last, other = head.call(ListJobs((1, 5100, 5101)), Jobs).jobs
    assert (first.status, last.end_reason, other.status) == (OK, "cancelled_by_user", PENDING)
    assert last.reason == "cancelled by the user" and last.ended_at


def test_filters_and_names_reach_the_oldest_job(tmp_path):
    head = Head(tmp_path, [("a[1]", [FAILED]), ("train", [OK]), ("train", [OK, FAILED]), *[("x", [OK])] * 200])

    def ids(jobs):
        return [job.job_id for job in jobs]

    assert ids(matching_jobs(head, JobFilter(states=frozenset([FAILED])), Reporter())) == [4, 1]
    assert ids(matching_jobs(head, JobFilter(name="a[1]"), Reporter())) == [1]
    assert ids(matching_jobs(head, JobFilter(name="tr*", states=frozenset([OK])), Reporter())) == [3, 2]
    assert ids(named_jobs(head, ["9", "train", "a[1]", "8-10"], heard := RecordingReporter())) == [9, 3, 4, 1, 8, 10]
    assert len(heard.lines) == 1 and "1 earlier" in heard.lines[0]
    for unknown in ("tra", "200-205", "5-3", "0", "", "²", "9" * 30):
        with pytest.raises(JobNotFoundError):
            named_jobs(head, [unknown], Reporter())


def test_a_follower_is_told_once_of_each_note_and_each_silent_node(monkeypatch):
    unseen = [JobUpdate(job(1, JobStatus.RUNNING, reason=f"its node has been silent for {n} s")) for n in (5, 10)]
    notes = [LogChunk(NOTES, at, b"A note.\n", 1) for at in (0, 8)]
    events = [JobUpdate(job(1, JobStatus.RUNNING)), *notes, *unseen, JobUpdate(job(1), last=True)]
    monkeypatch.setattr(logs, "events", lambda *_: events)
    logs.write_log(Head, Follow(1), io.BytesIO(), heard := RecordingReporter())
    assert heard.lines == ["A note.", "Job 1 is RUNNING: its node has been silent for 5 s."]


@pytest.mark.parametrize("cancelled", [0, 20])
def test_cancel_fails_while_a_job_still_runs(monkeypatch, capsys, cancelled):
    reply = [job(n + 2, JobStatus.CANCELLED) for n in range(cancelled)]
    reply.append(job(1, JobStatus.RUNNING, reason=f"gpu{cancelled} is silent"))
    monkeypatch.setattr(commands, "matching_clusters", lambda _: [CLUSTER])
    monkeypatch.setattr(commands, "holders", lambda *_, **__: [commands.HeldJobs(CLUSTER, ())])
    monkeypatch.setattr(commands.Session, "call", lambda *_: Jobs(reply))
    assert commands.cancel.main(["c", "--all", "-y"], standalone_mode=False) == 101
    assert f"Job 1 is still RUNNING: gpu{cancelled} is silent." in capsys.readouterr().err


def test_a_star_names_every_job_for_logs(tmp_path):
    head = Head(tmp_path, [("a", [JobStatus.SUCCEEDED]), ("b", [JobStatus.FAILED, JobStatus.PENDING])])
    assert [found.job_id for found in commands._find_jobs(head, ("*",), None)] == [1, 2, 3]


def test_a_limit_gives_the_newest_matches_without_fetching_the_rest(tmp_path):
    head = Head(tmp_path, [("old", [FAILED]), ("sweep", [OK] * 100), ("new", [PENDING])])
    assert [job.job_id for job in matching_jobs(head, JobFilter(), Reporter(), 2)] == [102, 101]
    assert head.fetched <= 3
    assert [job.job_id for job in matching_jobs(head, JobFilter(name="old"), Reporter(), 2)] == [1]
