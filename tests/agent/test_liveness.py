"""Guardians and supervisors are found and stopped when their files are gone. Small scripts stand in for them."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from sky.agent import rank_files
from sky.agent.layout import NodeFolder
from sky.agent.messages import RankId
from sky.agent.worker import lifecycle

# This locks a liveness file as release 1 did. On TERM it takes half a second to end, and then exits 0.
HOLDER = """
import fcntl, os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), os._exit(0)))
file = open(sys.argv[1], "w")
fcntl.flock(file, fcntl.LOCK_EX)
print(str(os.getpid()).ljust(16) + sys.argv[2], end="", file=file, flush=True)
print(flush=True)
time.sleep(60)
"""


@pytest.fixture
def node(tmp_path):
    (folder := NodeFolder(f"{tmp_path}/clusters/c-1/node-0")).make()
    os.makedirs(f"{tmp_path}/sky-run/ranks")
    os.symlink(f"{tmp_path}/sky-run", f"{folder.path}/run")
    return folder


@pytest.fixture
def hold(node):
    def start(name, content=""):
        command = [sys.executable, "-c", HOLDER, f"{node.run}/{name}", content, "-m", "sky.agent", "guard", node.path]
        process = started.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        started.callback(process.kill)
        process.stdout.readline()
        return process

    with ExitStack() as started:
        yield start


def test_the_processes_of_release_1_are_found_and_stopped_after_their_files_were_deleted(node, hold):
    guardian, supervisor = hold("guardian"), hold("ranks/7.1.0", "GPU-a\nGPU-b")
    shutil.rmtree(node.run)
    assert lifecycle.guardian_pid(node) == guardian.pid
    assert lifecycle.guardian_pid(NodeFolder(f"{node.cluster}/node-1")) is None
    [(rank, liveness)] = rank_files.find_all(node).items()
    with closing(liveness):
        assert (rank, liveness.supervisor_pid()) == (RankId(7, 1, 0), supervisor.pid)
        assert liveness.gpu_ids() == ["GPU-a", "GPU-b"]
    lifecycle.stop(node, for_good=False, delete_files=False)
    assert (guardian.poll(), supervisor.poll()) == (0, 0)


def test_no_second_guardian_starts_beside_one_whose_file_was_deleted(node, hold, monkeypatch):
    monkeypatch.setattr(lifecycle, "Guardian", lambda _: pytest.fail("A second guardian started."))
    first = hold("guardian")
    os.unlink(f"{node.run}/guardian")
    lifecycle.guard(node)
    assert lifecycle.guardian_pid(node) == first.pid


def test_a_stop_waits_out_the_longest_grace_period(node, hold, monkeypatch):
    monkeypatch.setattr(lifecycle, "GRACE_SECONDS", 0)
    monkeypatch.setattr(lifecycle, "_STOP_MARGIN", 0)
    supervisor = hold("ranks/7.1.0", "grace=30.0")
    lifecycle.stop(node, for_good=False, delete_files=False)
    assert supervisor.poll() == 0


def test_a_run_folder_comes_back_under_its_name_unless_something_else_took_it(node):
    shutil.rmtree(node.run)
    assert node.restore_run_folder() and node.existing_run_folder() == node.run
    os.rmdir(node.run)
    os.symlink(node.path, node.run)
    assert not node.restore_run_folder()


def test_a_liveness_file_that_is_passed_on_keeps_nothing_of_the_earlier_rank(node, monkeypatch):
    monkeypatch.setattr(rank_files, "_spare_files", [])
    first, second = RankId(1, 1, 0), RankId(2, 1, 0)
    descriptor = rank_files.create(node, first, ["GPU-with-a-long-name", "GPU-b"], 30)
    rank_files.write_pid(descriptor, 4242)
    inode = os.fstat(descriptor).st_ino
    os.close(descriptor)
    rank_files.remove(node, first, keeps_as_spare=True)
    assert rank_files.find_all(node) == {}
    with open(rank_files.create(node, second, ["GPU-c"], 5)) as file:
        [(rank, liveness)] = rank_files.find_all(node).items()
        with closing(liveness):
            assert (rank, liveness.gpu_ids(), liveness.grace_seconds()) == (second, ["GPU-c"], 5)
            assert not liveness.was_forked() and os.fstat(file.fileno()).st_ino == inode


def test_a_spare_liveness_file_that_is_still_locked_is_not_used(node, monkeypatch):
    monkeypatch.setattr(rank_files, "_spare_files", [])
    with open(rank_files.create(node, RankId(1, 1, 0), [], 30)) as first:
        rank_files.remove(node, RankId(1, 1, 0), keeps_as_spare=True)
        with open(rank_files.create(node, RankId(2, 1, 0), [], 30)) as second:
            assert os.fstat(first.fileno()).st_ino != os.fstat(second.fileno()).st_ino
