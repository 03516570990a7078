"""Faults at moments that the campaign meets only by chance, and the bounds on a host's disk."""

import os
import time

import pytest

from tests.bed import wait_for
from tests.faults.subject import ONLY_ON_HEAD, ONLY_ON_WORKER, PATIENCE, pids_of

DAY = 86400


def test_a_gang_runs_once_though_two_keepers_died_between_preparing_and_starting(subject):
    worker = subject.worker
    subject.exec("--gpus", ONLY_ON_WORKER, "--", "true")
    # Ray's worker is what starts a rank, so the gang is held just before that.
    idle = wait_for(lambda: pids_of(worker, "ray::IDLE"), what="Ray's worker")
    worker.run(f"kill -STOP {' '.join(map(str, idle))}")
    subject.place(order := subject.order(nodes=2))
    subject.wait(order.first_job, "RUNNING")
    worker.run(f"kill -KILL {pids_of(worker, 'sky.agent.keeper')[0]}")
    wait_for(lambda: pids_of(worker, "sky.agent.ray.command"), PATIENCE, "the next keeper to start Ray")
    worker.run(f"kill -KILL {pids_of(worker, 'sky.agent.keeper')[0]}")
    assert subject.wait(order.first_job, timeout=PATIENCE)["status"] == "SUCCEEDED"
    assert sorted((run.attempt, run.rank) for run in subject.runs() if run.key == order.key) == [(1, 0), (1, 1)]


@pytest.mark.parametrize("with_keeper", [False, True])
def test_a_guardian_that_dies_leaves_no_ray_and_loses_no_job_that_it_was_starting(subject, with_keeper):
    head = subject.head
    subject.exec("--gpus", ONLY_ON_HEAD, "--", "true")  # Ray is up.
    orphans = {*pids_of(head, "gcs_server"), *pids_of(head, "raylet")}
    assert len(orphans) == 2
    agents = set(pids_of(head, "sky.agent.dispatch"))
    guardian, keeper = subject.guardian_of(head), pids_of(head, "sky.agent.keeper")[0]
    head.run(f"kill -STOP {guardian}")  # The job's supervisor is then requested, but never forked.
    subject.place(order := subject.order(gpus=ONLY_ON_HEAD))
    wait_for((subject.folder_of(head) / f"jobs/{order.first_job}/1.0.json").exists, PATIENCE, "its start")
    head.run(f"kill -KILL {keeper if with_keeper else ''} {guardian}")
    if with_keeper:
        subject.client.sky("start", subject.name)
    else:
        wait_for(lambda: set(pids_of(head, "sky.agent.dispatch")) - agents, PATIENCE, "a new agent")
    assert subject.wait(order.first_job, timeout=PATIENCE)["status"] == "SUCCEEDED"
    assert [run.attempt for run in subject.runs() if run.key == order.key] == [1]
    assert not orphans & {*pids_of(head, "gcs_server"), *pids_of(head, "raylet")}


def test_a_worker_that_shuts_down_tells_the_head_how_its_jobs_ended_though_its_keeper_is_slow(subject):
    worker = subject.worker
    job_id = subject.submit("--gpus", ONLY_ON_WORKER, "--", "echo begun; sleep 601")
    subject.wait_for_output(job_id, "begun")
    guardian, keeper = subject.guardian_of(worker), pids_of(worker, "sky.agent.keeper")[0]
    try:
        worker.run(f"kill -STOP {keeper}; kill -TERM {guardian}; sleep 1; kill -CONT {keeper}", check=False)
        assert subject.wait(job_id, timeout=20)["end_reason"] == "lost"
    finally:
        wait_for(lambda: not pids_of(worker, "sky.agent"), PATIENCE, "the worker to shut down")
        subject.client.sky("start", subject.name)


def test_on_a_full_head_jobs_end_wait_and_are_cancelled_without_a_restart(subject):
    running = subject.start_job(gpus=ONLY_ON_HEAD, ticks=4 * PATIENCE).first_job
    agent = pids_of(subject.head, "sky.agent.dispatch")
    with subject.disks[subject.head].full():
        waiting = subject.submit("--gpus", ONLY_ON_HEAD, "--", "echo space")
        subject.cancel(running)
        assert subject.job(running)["status"] == "CANCELLED"
        wait_for(lambda: "full" in subject.job(waiting)["reason"], what="the reason")
    assert subject.wait(waiting)["status"] == "SUCCEEDED"
    assert subject.log(waiting) == "space\n"
    assert pids_of(subject.head, "sky.agent.dispatch") == agent


def test_what_a_lost_rank_printed_reaches_the_head_when_its_node_is_back(subject):
    script = "[ -e /tmp/lost ] && exit; echo early; until [ -e /tmp/lost ]; do sleep 0.1; done; echo late; sleep 600"
    job_id = subject.submit("--gpus", ONLY_ON_WORKER, "--retries", "1", "--", script)
    subject.wait_for_output(job_id, "early")
    subject.worker.cut_link()
    try:
        subject.worker.write("/tmp/lost", "")
        subject.wait(job_id, "PENDING")
        assert "late" not in subject.log(job_id)
    finally:
        subject.worker.heal_link()
    wait_for(lambda: "early\nlate\n" in subject.log(job_id), PATIENCE, "the rest of the log")
    assert subject.wait(job_id, timeout=PATIENCE)["status"] == "SUCCEEDED"


def test_old_snapshots_are_collected_on_every_node_and_results_are_not(subject):
    def submit(version, *arguments):
        subject.client.write("~/project/version", version)
        return subject.submit("--workdir", "project", "--num-nodes", "2", *arguments)

    def stored(host):
        return {blob.read_text() for blob in (subject.folder_of(host).parent / "store/blobs").iterdir()}

    old = submit("old", "--", "echo result > result; echo said")
    subject.wait(old)
    subject.wait(submit("latest", "--", "true"))  # A job that brings no files uses the latest.
    gate = subject.submit("--gpus", ONLY_ON_HEAD, "--", "until [ -e /tmp/go ]; do sleep 0.1; done")
    waiting = submit("awaited", "--after", str(gate), "--", "cat version")
    subject.wait(submit("latest", "--", "true"))
    private = subject.folder_of(subject.head) / "private"
    for name in ("abandoned", "arriving"):
        subject.head.run(["mkdir", "-p", f"{subject.node_folder()}/private/{name}/store"])
    long_ago = (time.time() - 8 * DAY,) * 2
    os.utime(private / "abandoned", long_ago)
    for host in subject.hosts:
        assert "old" in stored(host)
        for snapshot in (subject.folder_of(host).parent / "store/snapshots").iterdir():
            os.utime(snapshot, long_ago)

    # A new dispatcher collects at once.
    subject.head.run(f"kill -KILL {pids_of(subject.head, 'sky.agent.dispatch')[0]}")
    wait_for(lambda: stored(subject.head) == {"awaited", "latest"}, PATIENCE, "the head to collect")
    wait_for(lambda: stored(subject.worker) == {"latest"}, PATIENCE, "the worker to collect")
    assert [folder.name for folder in private.iterdir()] == ["arriving"]
    subject.head.write("/tmp/go", "")
    assert subject.wait(waiting)["status"] == "SUCCEEDED"
    assert subject.log(waiting).count("awaited") == 2
    assert "said" in subject.log(old)
    assert (subject.folder_of(subject.head).parent / "workdir/result").read_text() == "result\n"
