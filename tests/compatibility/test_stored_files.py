"""Files that an earlier version stored open whole. The folders in formats/ never change."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import sky
from sky.agent.head.queue import Queue
from sky.agent.head.roster import read_roster
from sky.agent.layout import NodeFolder
from sky.model.states import ClusterStatus
from sky.operations.managed.host import read_settings
from sky.operations.managed.journal import ControllerFolder, Order, read_journal
from sky.state.clusters import change_cluster
from sky.state.lookup import get_cluster

FORMATS = sorted(Path(__file__).with_name("formats").iterdir(), key=lambda folder: int(folder.name))
since_version_2 = pytest.mark.parametrize("stored", FORMATS[1:], ids=lambda folder: folder.name, indirect=True)


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request, tmp_path, monkeypatch):
    home = shutil.copytree(request.param, tmp_path / "home")
    for dump in home.rglob("*.sql"):
        with closing(sqlite3.connect(dump.with_suffix(".db"))) as database:
            database.executescript(dump.read_text())
    monkeypatch.setenv("SKY_HOME", str(home))
    monkeypatch.setenv("HOME", str(tmp_path))
    return home


def test_clusters_and_their_history(stored, capfdbinary):
    (live,) = sky.status()
    assert (live.name, live.status, live.resources) == ("kept", "STOPPED", [{"1080": 1, "2080": 1}])
    assert change_cluster(get_cluster("kept"), status=ClusterStatus.INIT).nodes[0].login.host == "box"
    assert [(job.status, job.exit_code) for job in sky.queue("ended")] == [("FAILED", 3)]
    sky.logs("ended", 1)
    assert capfdbinary.readouterr().out == b"remembered\n"


def test_configuration(stored):
    assert [(host.pool, host.gpus) for host in sky.list_hosts()] == [("kept", {"1080": 1, "2080": 1})]
    assert read_settings().give_up_minutes == 90


def test_a_queue_with_waiting_jobs(stored):
    queue = Queue(NodeFolder(str(stored / "node-0")))
    waiting = queue.unfinished()
    assert [found.job.point for found in waiting] == [{"seed": "1"}, {"seed": "2"}]
    spec = queue.spec(waiting[0].submission)
    assert (spec.script, spec.demands[0].gpu_type, spec.priority, spec.time_limit) == (b"echo $seed", "1080", 2, 3600)
    assert queue.job(1).status == "CANCELLED"


@since_version_2
def test_the_records_of_a_sweep(stored):
    record = sky.show("study", 2)
    assert (record.status, record.command, record.setup) == ("SUCCEEDED", "bash train.sh", "echo ready")
    assert (record.envs, record.metrics, record.preemptible) == ({"EPOCHS": "3", "lr": "0.2"}, {"loss": 0.2}, True)
    assert [attempt.end_reason for attempt in record.attempts] == ["exit_code", "succeeded"]
    assert record.hosts == ("ubuntu@box",) and record.usage.series[-1].seconds


@since_version_2
def test_a_head_with_running_and_dependent_jobs(stored):
    head = NodeFolder(str(stored / "study/node-0"))
    queue = Queue(head)
    running, dependent, controller = queue.stored_submissions()
    assert running.jobs[0].slots[0].gpu_type == "1080" and controller.spec.is_controller
    assert (dependent.spec.after_any, dependent.spec.grace_seconds) == ((3,), 5)
    assert [found.spec.setup for found in queue.finished_setups() if found.spec.setup] == [b"echo ready"]
    assert {account.user for account in queue.recent_use()} == {"ubuntu"}
    assert [entry.name for entry in read_roster(head)] == ["ubuntu@box"]


@since_version_2
def test_a_running_managed_job(stored):
    folder = ControllerFolder(str(stored / "study/managed"))
    order, progress = Order.decode(Path(folder.order(5)).read_text()), read_journal(folder.progress(5))
    assert (order.name, order.tasks[0].run, order.queueing.priority) == ("slow", ("sleep", "600"), 3)
    assert (progress.status, progress.controller, progress.job_on_cluster) == ("RUNNING", 5, 1)
