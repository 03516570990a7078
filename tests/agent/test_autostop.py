"""Tests when waiting jobs keep a cluster on, with a fake clock."""

import threading

from msgspec import structs

from sky.agent.head import autostop, membership
from sky.agent.head.on_end import OnEndCommands
from sky.agent.head.queue import Queue
from sky.agent.layout import NodeFolder
from sky.agent.messages import NodeReport, RayHead
from sky.model.jobs import JobSpec
from sky.model.resources import Autostop
from sky.protocol.messages import SetAutostop, Submit
from sky.protocol.node_config import Endpoint
from tests.agent.support import CONFIG


def test_jobs_that_wait_for_a_disk_that_stays_full_do_not_keep_it_on(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(autostop, "clock", lambda: now[0])
    node = NodeFolder(str(tmp_path / "c-1/node-0"))
    node.make()
    queue, members = Queue(node), membership.Membership(node, CONFIG)
    queue.add(Submit(JobSpec(submission="s", script=b"true")))
    members.set_ray(RayHead(epoch="e", port=1))
    stopper = autostop.Autostopper(
        node, CONFIG, queue, members, threading.Event(), OnEndCommands(node, queue, None, None)
    )
    stopper.set_policy(SetAutostop(Autostop(idle_minutes=1, down=True)))

    def is_due_after(minutes, disk_is_full):
        problem = "its disk is full" if disk_is_full else None
        members.renew(NodeReport(0, Endpoint("", 0), CONFIG.capacity, "k", "e", disk_problem=problem))
        for _ in range(minutes):
            now[0] += 60
            due = stopper._due()
        return due is not None

    assert not is_due_after(60, disk_is_full=False)
    assert not is_due_after(9, disk_is_full=True)
    assert not is_due_after(1, disk_is_full=False)
    assert not is_due_after(9, disk_is_full=True)
    assert is_due_after(2, disk_is_full=True)


def test_a_head_that_was_frozen_does_not_blame_its_workers(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(membership, "clock", lambda: now[0])
    node = NodeFolder(str(tmp_path / "c-1/node-0"))
    node.make()
    members = membership.Membership(node, structs.replace(CONFIG, num_nodes=2, give_up_seconds=600))
    members.renew(NodeReport(1, Endpoint("", 0), CONFIG.capacity, "k"))

    def worker_after(seconds, step):
        for _ in range(seconds // step):
            now[0] += step
            (worker,) = members.watch().members
        return worker.is_silent, worker.lost, worker.is_given_up

    assert worker_after(3 * 86400, step=3 * 86400) == (False, False, False)
    assert worker_after(140, step=1) == (True, True, False)
    assert worker_after(500, step=1) == (True, True, True)


def test_a_node_that_its_provider_has_lost_is_given_up_only_while_it_is_silent(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(membership, "clock", lambda: now[0])
    node = NodeFolder(str(tmp_path / "c-1/node-0"))
    node.make()
    members = membership.Membership(node, structs.replace(CONFIG, num_nodes=2))
    members.renew(report := NodeReport(1, Endpoint("", 0), CONFIG.capacity, "k"))

    def worker_after(seconds):
        for _ in range(seconds):
            now[0] += 1
            (worker,) = members.watch().members
        return worker.is_given_up, worker.loss

    members.give_up({1: "was evicted"})
    assert worker_after(1) == (False, None)
    assert worker_after(10) == (True, "was evicted")
    members.renew(report)
    assert worker_after(20) == (False, None)


def test_minus_one_turns_autostop_off():
    assert Autostop(idle_minutes=-1, down=True).if_on() is None
