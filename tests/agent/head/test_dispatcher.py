"""The live dispatcher over the real queue, when several attempts report at once. The attempts run nothing."""

import queue
import time
from types import SimpleNamespace

import pytest

from sky.agent.head import dispatcher as module
from sky.agent.head.attempt import HeadContext
from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.model.jobs import JobSpec
from sky.model.states import JobStatus
from sky.protocol.messages import Submit
from tests.agent.head.harness import SETUP_FAILS, fake_node
from tests.agent.support import CONFIG


@pytest.fixture
def head(tmp_path, monkeypatch):
    """A dispatcher of two nodes. `recorded` gets each attempt's runner, which ends when it is given a result."""
    recorded, exits = queue.Queue(), []

    class Runner:
        def __init__(self, _, attempt, record):
            self.attempt, self._record, self.results = attempt, record, queue.Queue()
            self.was_stopped = False

        def run(self):
            assert self._record(self.attempt, None)
            recorded.put(self)
            return self.results.get(timeout=60)

        def stop(self):
            self.was_stopped = True

    monkeypatch.setattr(module, "AttemptRunner", Runner)
    monkeypatch.setattr(module, "os", SimpleNamespace(_exit=exits.append))
    node, views = NodeFolder(str(tmp_path / "c-1/node-0")), {index: fake_node(index, 1) for index in range(2)}
    node.make()
    nodes = SimpleNamespace(ids=[0, 1], views=views.copy, is_closed=lambda _: False, disk_problem=lambda _: None)
    context = HeadContext(node, CONFIG, Queue(node), nodes, None)
    dispatcher = module.Dispatcher(context)
    dispatcher.open()
    return SimpleNamespace(dispatcher=dispatcher, queue=context.queue, recorded=recorded, exits=exits)


def test_a_setup_that_fails_on_two_nodes_at_once_ends_the_job_and_not_the_dispatcher(head):
    dispatcher = head.dispatcher
    job_id = dispatcher.submit(Submit(JobSpec(submission="s", script=b"run", setup=b"false"))).first_job
    runners = [head.recorded.get(timeout=60) for _ in range(2)]
    with dispatcher._lock:  # Both reports are then taken in together.
        for runner in runners:
            runner.results.put(SETUP_FAILS)
        while len(dispatcher._ended) < 2:
            time.sleep(0.001)
        dispatcher._take_reports()
    assert head.exits == []
    assert head.queue.job(job_id).status == JobStatus.FAILED_SETUP
    assert not any(runner.was_stopped for runner in runners)
