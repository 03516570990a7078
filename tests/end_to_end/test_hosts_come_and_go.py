"""Hosts join, drain and leave under running jobs, and two clients share the cluster. The tests run in order."""

import pytest

from tests.bed import wait_for
from tests.clusters import GTX_1080, RTX_2080, V100, Cluster, job_id_in, processes_of_ours

TASK = """
workdir: project
file_mounts: {~/data.txt: data.txt}
setup: echo "$SKY_NODE_RANK of $SKY_NUM_NODES" >> ~/setup-ran
"""
HOLD = "echo began; until [ -e ~/release ]; do sleep 0.1; done; hostname | tee held.txt"


@pytest.fixture(scope="module")
def lab(bed):
    """The cluster starts on one host, and `lab.other` is a second client that has never heard of it."""
    with (
        bed.add_host("first", gpus=[V100]) as first,
        bed.add_host("second", gpus=[GTX_1080]) as second,
        bed.add_host("third", gpus=[RTX_2080]) as third,
        bed.add_client("desk") as desk,
        bed.add_client("train") as train,
    ):
        desk.write("~/project/code.py", "")
        desk.write("~/data.txt", "mounted\n")
        desk.write("~/task.yaml", TASK)
        desk.sky("hosts", "add", "lab", "first")
        cluster = Cluster(desk, "lab", [first, second, third])
        cluster.launch("task.yaml")
        cluster.other = Cluster(train, "lab", cluster.hosts)
        yield cluster


def states(cluster):
    return {host["host"]: host["state"] for host in cluster.client.sky_json("hosts", "list")}


def test_a_one_host_cluster_grows_under_a_followed_job(lab):
    first = lab.head
    with lab.client.sky_popen("exec", "lab", "--gpus", "V100", "--", HOLD) as followed:
        assert followed.stdout.readline() == "began\n"
        assert "second has joined lab as node 1" in lab.client.sky("hosts", "add", "lab", "second").stderr
        ran = lab.exec("--gpus", "1080", "--", "hostname; cat ~/setup-ran ~/data.txt; ls")
        first.write("~/release", "")
        assert followed.stdout.read() == "first\n" and followed.wait() == 0
    assert ran.stdout == "second\n1 of 2\nmounted\ncode.py\n"
    assert first.run("cat ~/setup-ran").stdout == "0 of 1\n"


def test_a_second_client_with_other_names_for_the_pool_and_its_head_attaches(lab):
    other = lab.other
    other.client.write_config({"ssh": {"gpus": {"hosts": [f"ubuntu@{lab.head.ip}", "second"]}}})
    assert "Recovered lab" in other.client.sky("recover", "--infra", "ssh/gpus", "-y").stderr
    assert other.exec("--gpus", "1080", "--", "echo $SKY_JOB_ID").stdout == "4\n"


@pytest.mark.heavy
def test_a_host_is_drained_resumed_and_removed_from_either_client(lab):
    other, second = lab.other, lab.hosts[1]
    held = other.submit("--gpus", "1080:0.5", "--", HOLD)
    lab.wait(held, "RUNNING")
    assert f"Job {held} of lab will finish" in other.client.sky("hosts", "drain", "gpus", "second").stderr
    queued = lab.exec("-d", "--host", "second", "--", "true")
    assert "The job waits" in queued.stderr and states(lab)["second"] == "drained"
    waiting = job_id_in(queued)
    assert "second: it is drained" in lab.job(waiting)["reason"]
    assert lab.status("-r")["reason"] == "second is drained"
    assert "drained" in lab.client.sky("top", "lab", "--once").stdout.splitlines()[2]
    lab.client.sky("hosts", "resume", "lab", "second")
    assert other.wait(waiting)["status"] == "SUCCEEDED"

    said = lab.client.sky("hosts", "remove", "lab", "second").stderr
    assert f"job {held} will finish there first" in said and lab.status()["reason"] == "second is leaving"
    second.write("~/release", "")
    assert lab.wait(held)["status"] == "SUCCEEDED"
    wait_for(lambda: not processes_of_ours(second), what="the removed node to end")
    assert lab.status()["resources"] == [{"V100": 1}]
    assert other.exec("--host", lab.head.ip, "--", "hostname").stdout == "first\n"
    other.client.sky("cp", "lab:held.txt", "fetched", "--node", "1")
    assert other.client.run("cat fetched").stdout == "second\n"


@pytest.mark.heavy
def test_a_host_that_one_client_adds_is_used_and_kept_by_the_other(lab):
    other, third = lab.other, lab.hosts[2]
    assert "as node 2" in lab.client.sky("hosts", "add", "lab", "third").stderr
    assert third.run("cat ~/setup-ran").stdout == "1 of 2\n"
    assert other.exec("--gpus", "2080", "--", "mkdir out; hostname | tee out/a").stdout == "third\n"
    other.client.sky("stop", "-y", "lab")
    assert processes_of_ours(third) == []
    assert lab.exec("--", "true", check=False).returncode == 1
    assert lab.status()["status"] == "STOPPED"
    other.client.sky("start", "lab")
    lab.jobs()
    assert lab.status()["status"] == "UP"
    other.client.sky("stop", "-y", "lab")
    assert "lab is STOPPED" in lab.client.sky("queue", "lab").stderr
    assert lab.status()["status"] == "STOPPED"
    other.client.sky("start", "lab")
    assert lab.exec("--num-nodes", "2", "--", "hostname").stdout.count("\n") == 2
    assert other.status()["resources"] == [{"V100": 1}, {"2080": 1}]


@pytest.mark.heavy
def test_the_head_cannot_be_removed_and_a_removed_host_names_its_results_and_returns(lab):
    third = lab.hosts[2]
    refused = lab.client.sky("hosts", "remove", "lab", "first", check=False)
    assert refused.returncode == 1 and "sky hosts drain lab first" in refused.stderr
    lab.client.sky("hosts", "drain", "lab", "third")
    queued = lab.exec("-d", "--gpus", "2080", "--", "cat out/a")
    assert "The job waits" in queued.stderr
    said = lab.client.sky("hosts", "remove", "lab", "third").stderr
    assert "on third: out/." in said and "will wait for `sky hosts add`" in said
    assert processes_of_ours(third) == [] and list(states(lab)) == ["first"]
    assert "third was removed" in lab.other.client.sky("queue", "lab").stderr
    assert lab.other.status()["resources"] == [{"V100": 1}]
    job = max(lab.jobs())
    assert "removed" in lab.job(job)["reason"]
    assert lab.exec("--gpus", "2080", "--", "true", check=False).returncode == 1
    assert "as node 2" in lab.client.sky("hosts", "add", "lab", "third").stderr
    assert lab.wait(job)["status"] == "SUCCEEDED" and lab.log(job) == "third\n"


@pytest.mark.heavy
def test_gpus_that_appear_and_fail_are_noticed(lab):
    first, _, third = lab.hosts
    first.run("rm ~/release")
    held = lab.submit("--gpus", "V100", "--", HOLD)
    lab.wait(held, "RUNNING")
    for host, gpus in ((first, [V100, GTX_1080]), (third, [RTX_2080, RTX_2080])):
        host.set_gpus(gpus)
    assert lab.exec("--gpus", "1080", "--", "echo $CUDA_VISIBLE_DEVICES").stdout == "1\n"
    assert lab.exec("--gpus", "2080:2", "--", "echo $CUDA_VISIBLE_DEVICES").stdout == "0,1\n"
    third.set_gpus([RTX_2080])
    lab.exec("--", "sleep 2")  # A node reuses the driver's last answer for this long.
    waiting = lab.submit("--gpus", "2080:2", "--", "true")
    wait_for(lambda: "no longer shows" in (lab.job(waiting)["reason"] or ""), what="the failed GPU to be named")
    assert lab.status("-r")["reason"] == "1x 2080 of third has failed"
    assert lab.exec("--gpus", "2080", "--", "echo $CUDA_VISIBLE_DEVICES").stdout == "0\n"
    third.set_gpus([RTX_2080, RTX_2080])
    first.write("~/release", "")
    assert [lab.wait(job)["status"] for job in (held, waiting)] == ["SUCCEEDED"] * 2


@pytest.mark.heavy
def test_a_launch_goes_on_without_a_host_and_takes_it_in_when_it_returns(lab):
    second = lab.hosts[1]
    lab.client.sky("down", "-y", "lab")
    lab.client.sky("hosts", "add", "lab", "second")
    second.power_off()
    lab.client.write("~/secret.yaml", "secrets: {TOKEN: abc}\nsetup: echo $TOKEN > ~/token\nrun: hostname\n")
    launched = lab.launch("secret.yaml")
    assert "starts without second" in launched.stderr and states(lab)["second"] == "absent"
    job = lab.submit("--host", "second", "--", "cat ~/token")
    assert "second: it is absent" in lab.job(job)["reason"]
    second.power_on()
    wait_for(second.path("~/token").exists, timeout=90, what="the host to join with no further command")
    assert lab.wait(job)["status"] == "SUCCEEDED" and lab.log(job) == "abc\n"
    wait_for(lambda: not any("await_hosts" in " ".join(p.argv) for p in lab.client.processes()), what="the waiter")
    assert "second has returned" in lab.client.sky("status").stderr


@pytest.mark.heavy
def test_a_stale_or_lost_record_never_gives_a_second_cluster(lab):
    other = lab.other
    other.client.run("cp ~/.local/share/sky/state.db stale.db")
    assert "taken down" in other.exec("--", "true", check=False).stderr
    assert other.client.sky_json("status") == []
    other.client.run("cp stale.db ~/.local/share/sky/state.db")
    said = other.launch("--infra", "ssh/gpus", "--", "true").stderr
    assert "another client took it down" in said and "on ssh/gpus already" in said
    lab.client.run("rm ~/.local/share/sky/state.db*")
    assert "on ssh/lab already" in lab.launch("--", "true").stderr
    assert list(lab.jobs()) == list(other.jobs()) == [4, 3, 2, 1]
    other.client.sky("down", "-y", "lab")
    assert [processes_of_ours(host) for host in lab.hosts] == [[], [], []]


@pytest.mark.heavy
def test_a_host_that_shares_the_home_is_recovered_rebooted_and_removed(bed):
    with (
        bed.add_host("nfs1", gpus=[V100]) as head,
        bed.add_host("nfs2", gpus=[GTX_1080], home=head) as worker,
        bed.add_client("sharer") as client,
    ):
        client.write_config({"clusters": {"lease_seconds": 10}})
        client.write("~/project/code.txt", "code\n")
        client.write(
            "~/task.yaml", "workdir: project\nsecrets: {TOKEN: abc}\nsetup: echo $(hostname) $TOKEN >> ~/ran\n"
        )
        client.sky("hosts", "add", "nfs", "nfs1")
        cluster = Cluster(client, "nfs", [head, worker])
        cluster.launch("task.yaml")
        held = client.sky("hosts", "add", "nfs", "nfs2", check=False)
        assert held.returncode == 1 and "its secrets (TOKEN) are not kept" in held.stderr
        client.sky("hosts", "add", "nfs", "nfs2", "--secret", "TOKEN", env={"TOKEN": "given-later"})
        assert head.run("cat ~/ran").stdout == "nfs1 abc\nnfs2 given-later\n"
        assert head.run("grep -rl given-later ~/.local/share/sky/clusters", check=False).stdout == ""

        client.run("rm ~/.local/share/sky/state.db*")
        assert client.python("import sky; print(sky.recover(infra='ssh/nfs'))").stdout == "['nfs']\n"
        worker.reboot()

        def runs_on_worker():
            cluster.submit("--gpus", "1080", "--", "hostname > result")
            return head.run("cat ~/sky_workdir/result", check=False).stdout == "nfs2\n"

        wait_for(runs_on_worker, timeout=120, what="an exec to bring the rebooted host back")
        client.sky("wait", "nfs")
        assert "shares its work folder" in client.sky("hosts", "remove", "nfs", "nfs2").stderr
        assert processes_of_ours(worker) == []
        assert cluster.exec("--", "cat code.txt result").stdout == "code\nnfs2\n"
        client.sky("down", "-y", "nfs")


@pytest.mark.heavy
def test_a_cluster_on_this_machine_is_recovered_whether_it_runs_or_not(bed):
    with bed.add_client("forgetful", runs_jobs=True) as client:
        cluster = Cluster(client, "mine")
        cluster.launch("--infra", "local", "--", "true")
        for status in ("UP", "STOPPED"):
            client.run("rm ~/.local/share/sky/state.db*")
            assert "sky recover" in cluster.exec("--", "true", check=False).stderr
            assert [found["status"] for found in client.sky_json("recover", "--infra", "local", "-y")] == [status]
            client.sky("start", "mine")
            cluster.exec("--", "true")
            client.sky("stop", "-y", "mine")
        assert list(cluster.jobs()) == [3, 2, 1]
        client.sky("down", "-y", "mine")
        assert client.sky_json("recover", "--infra", "local") == []
