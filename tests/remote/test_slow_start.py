"""A host on a busy file server may take minutes to start Ray."""

import pytest

from sky.model.cluster import Cluster, Offer
from sky.model.errors import ClusterNotUpError
from sky.model.states import ClusterStatus
from sky.protocol.messages import Description
from sky.remote import bootstrap

CLUSTER = Cluster(id="1", name="c", status=ClusterStatus.INIT, offer=Offer(infra="ssh/lab", nodes=()), launched_at=0)
STARTING = Description(True, problem="node 1: Ray is starting", is_starting=True)


@pytest.fixture
def answers(monkeypatch):
    answers = []
    monkeypatch.setattr(bootstrap.Session, "call", lambda *_: answers.pop(0))
    monkeypatch.setattr(bootstrap, "change_cluster", lambda *_, **__: None)
    return answers


def test_a_launch_waits_for_as_long_as_ray_is_starting(answers):
    answers += [STARTING, STARTING, Description(True)]
    assert bootstrap.await_ready(CLUSTER) == CLUSTER and answers == []


def test_it_does_not_wait_on_for_a_node_that_has_failed(answers):
    answers += [STARTING, Description(True, problem="node 1: Ray did not start"), Description(True)]
    with pytest.raises(ClusterNotUpError, match="Ray did not start"):
        bootstrap.await_ready(CLUSTER)
