"""The work folder on NFS, where each host caches names and sizes for up to a minute."""

import json

import pytest

from tests.bed.bed import CHECKOUT

pytestmark = pytest.mark.heavy
SUITE_FOLDER = CHECKOUT / "tests/agent/workdir"
SUITE = sorted(path.name for path in SUITE_FOLDER.glob("test_*.py") if "properties" not in path.name)
OLD = {"src/main.py": b"old", "gone.py": b"gone"}
NEW = {"src/main.py": b"much newer", "src/added.py": b"added"}


class Remote:
    """Calls the methods of a `host_agent.Node` on a machine."""

    def __init__(self, machine):
        self.process = machine.popen(machine.in_checkout("-m", "tests.nfs.host_agent"), stderr=None)

    def evaluate(self, code):
        print(code, file=self.process.stdin, flush=True)
        answer = json.loads(self.process.stdout.readline())
        assert "error" not in answer, answer["error"]
        return answer["result"]

    def __getattr__(self, method):
        return lambda *arguments: self.evaluate(f"node.{method}(*{arguments!r})")


@pytest.fixture(scope="module")
def agents(machines):
    remotes = [Remote(machine) for machine in machines]
    yield remotes
    for remote in remotes:
        remote.process.communicate()


@pytest.fixture
def nodes(agents, request):
    for index, agent in enumerate(agents):
        agent.evaluate(f"(node := Node('/home/ubuntu/{request.node.name}', 'node-{index}-'))")
    return agents


def test_a_job_gets_the_code_that_another_host_has_just_written(nodes):
    first, second = nodes
    assert second.enter(1, OLD) == ["workdir", []]
    assert [second.read(f"workdir/{name}") for name in (*OLD, "src/added.py")] == ["old", "gone", None]
    second.leave(1)
    assert first.enter(2, NEW) == second.enter(2, NEW) == ["workdir", []]
    assert [second.read(f"workdir/{name}") for name in (*OLD, "src/added.py")] == ["much newer", None, "added"]


def test_another_hosts_code_is_not_taken_for_a_conflict(nodes):
    for job, tree in enumerate([OLD, NEW, OLD, NEW, NEW, OLD]):
        node = nodes[job % 2]
        assert node.enter(job, tree) == ["workdir", []]
        assert node.read("workdir/src/main.py") == tree["src/main.py"].decode()
        assert node.leave(job) == []


def test_a_job_sees_the_results_of_one_that_has_just_ended_elsewhere(nodes):
    first, second = nodes
    second.enter(1, OLD)
    second.shell("workdir", "mkdir -p out/run; echo 1 > out/run/step")
    names = ("model", "out/run/model", "out/run/step")
    assert [second.read(f"workdir/{name}") for name in names] == [None, None, "1\n"]
    second.leave(1)
    first.enter(2, OLD)
    first.shell("workdir", "echo m | tee model > out/run/model; echo 200 > t; mv t out/run/step")
    first.leave(2)
    second.enter(3, OLD)
    assert [second.read(f"workdir/{name}") for name in names] == ["m\n", "m\n", "200\n"]


def test_a_copy_that_another_host_has_made_is_shared_and_its_results_arrive(nodes):
    first, second = nodes
    second.enter(1, OLD)
    assert first.enter(2, NEW) == second.enter(2, NEW) == ["job-workdirs/2", []]
    second.shell("job-workdirs/2", "mkdir out; echo second > out/result")
    assert first.read("workdir/out/result") is None
    assert second.leave(2) == first.leave(2) == []
    assert first.enter(3, OLD) == ["workdir", []]
    assert first.read("workdir/out/result") == "second\n"
    first.shell("workdir", "rm out/result; echo first > out/other")
    first.leave(3)
    assert second.enter(4, NEW) == ["job-workdirs/2", []]
    assert [second.read(f"job-workdirs/2/out/{name}") for name in ("result", "other")] == [None, "first\n"]


def test_a_snapshot_that_another_host_has_stored_is_found(nodes):
    first, second = nodes
    assert not second.has(NEW)
    first.enter(1, NEW)
    assert second.has(NEW)


def test_each_host_applies_the_same_mount(nodes):
    first, second = nodes
    assert second.read("workdir/data/set") is None  # A launch checks the destination on every host first.
    for tree in (OLD, NEW, OLD):
        first.mount(tree)
        second.mount(tree)
        assert second.read("workdir/data/set/src/main.py") == tree["src/main.py"].decode()


@pytest.mark.parametrize("name", SUITE)
def test_the_work_folders_own_tests_pass_there(machines, name):
    arguments = ["-q", "-p", "no:cacheprovider", "--tb=short", "--basetemp=/home/pytest", f"{SUITE_FOLDER}/{name}"]
    print(machines[1].run(machines[1].in_checkout("-m", "pytest", *arguments), user="root", timeout=560).stdout)
