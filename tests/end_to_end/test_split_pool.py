"""A pool whose hosts cannot reach each other at all, used through one name from the first command to the last."""

import pytest

from tests.bed import wait_for
from tests.bed.host import ip
from tests.clusters import GTX_1080, RTX_2080, V100, Cluster, job_id_in

pytestmark = pytest.mark.heavy
SECOND = 10_000_000


@pytest.fixture(scope="module")
def lab(bed):
    with (
        bed.add_host("north", [GTX_1080]) as north,
        bed.add_host("south", [RTX_2080]) as south,
        bed.add_host("island", [V100]) as island,
        bed.add_client("traveller", runs_jobs=True) as client,
    ):
        for host in (north, south, island):
            others = (other for other in (north, south, island) if other is not host)
            ip(*(f"route add unreachable {other.ip}" for other in others), inside=host._running_pid())
        client.sky("hosts", "add", "lab", "north", "south")
        yield Cluster(client, "lab", [north, south])


def clusters(lab):
    return {row["name"]: row["status"] for row in lab.client.sky_json("status") if row["name"].startswith("lab")}


def test_a_managed_sweep_uses_every_host_without_a_cluster_of_the_users(lab):
    wait_for_file = "until test -e ~/go; do sleep 0.2; done"
    flags = ("--infra", "ssh/lab", "--gpus", "1", "--sweep", "N=1,2")
    lab.client.sky("jobs", "launch", "-y", "-d", *flags, "--", f"touch ~/began; {wait_for_file}")
    wait_for(lambda: all(host.path("~/began").exists() for host in lab.hosts), timeout=180, what="a point on each host")
    for host in lab.hosts:
        host.write("~/go", "")
    wait_for(lambda: {job["status"] for job in lab.client.sky_json("jobs", "queue")} == {"SUCCEEDED"}, timeout=90)


def test_jobs_go_where_they_fit_and_then_where_a_gpu_is_free(lab):
    assert "Commands for lab cover lab+1 too" in lab.launch().stderr
    assert clusters(lab) == {"lab": "UP", "lab+1": "UP"}
    assert lab.exec("--gpus", "2080", "--", "hostname").stdout == "south\n"
    assert lab.launch("--gpus", "2080", "--", "hostname").stdout == "south\n"
    assert lab.exec("--exclude-host", "north", "--", "hostname").stdout == "south\n"
    assert lab.exec("--host", "north,south", "--gpus", "1080", "--", "hostname").stdout == "north\n"
    held = []
    for name in ("one", "two"):
        held.append(lab.submit("--gpus", "1", "-n", name, "--", "sleep 600"))
        lab.wait(held[-1], "RUNNING")
    assert [lab.job(job_id)["hosts"] for job_id in held] == [["north"], ["south"]]
    assert lab.client.sky_json("show", "lab", "two")["job_id"] == held[1]
    assert lab.client.sky("ssh", "lab", "--job", str(held[1]), "--", "hostname").stdout == "south\n"
    assert lab.client.sky("wait", "lab", "--timeout", "1s", check=False).returncode == 101
    lab.cancel(*held)
    assert [lab.job(job_id)["status"] for job_id in held] == ["CANCELLED"] * 2


def test_what_would_span_hosts_is_refused(lab):
    assert "must reach each other" in lab.exec("--num-nodes", "2", "--", "true", check=False).stderr
    assert "own queue" in lab.exec("--after", "1", "--gpus", "2080", "--", "true", check=False).stderr
    assert lab.exec("--after", str(SECOND + 1), "--", "hostname").stdout == "south\n"


def test_a_sweep_is_followed_and_repeated_under_the_clusters_name(lab):
    assert "spreads its points" in lab.exec("--gpus", "1", "--sweep", "N=1,2", "--", "true").stderr
    lab.exec("--gpus", "2080", "--sweep", "N=0,1", "--", "exit $N", check=False)
    failed = max(lab.jobs())
    assert len(lab.client.sky_json("queue", "lab", "-g", str(failed))) == 2
    assert job_id_in(lab.client.sky("rerun", "lab", str(failed), "-d")) == failed + 1


def test_the_python_api_covers_the_companion(lab):
    printed = lab.client.python("""
import socket, sky
tasks = [sky.Task(run="true").set_resources(sky.Resources(accelerators=gpu)) for gpu in ("1080", "2080")]
submitted = [sky.exec(task, "lab") for task in tasks]
print(*(f"{job.hosts[0]}:{job.status}" for job in sky.wait("lab", *submitted)))
print({job.job_id for job in sky.queue("lab")} >= {one.job_id for one in submitted}, sky.show(submitted[1]).cluster)
with sky.Executor("lab", gpus="2080") as executor:
    print(executor.submit(socket.gethostname).result())
""")
    assert printed.stdout == "north:SUCCEEDED south:SUCCEEDED\nTrue lab+1\nsouth\n"


def test_a_host_that_is_added_later_gets_a_companion_at_the_next_launch(lab):
    added = lab.client.sky("hosts", "add", "lab", "island", check=False)
    assert added.stderr.count("`sky launch -c lab` starts a companion") == 1
    launched = lab.launch("--gpus", "V100", "--", "hostname")
    assert (launched.stdout, job_id_in(launched)) == ("island\n", 2 * SECOND + 1)
    assert "could not join" not in lab.client.sky("status").stdout
    assert "cannot" not in lab.client.sky("hosts", "add", "lab", "island").stderr
    assert lab.client.sky("status", "lab", "--ip").stdout == f"{lab.head.ip}\n"


def test_stop_start_and_down_cover_the_companions(lab):
    lab.client.sky("stop", "-y", "lab")
    assert clusters(lab) == dict.fromkeys(("lab", "lab+1", "lab+2"), "STOPPED")
    lab.client.sky("start", "-y", "lab")
    assert lab.exec("--gpus", "2080", "--", "hostname").stdout == "south\n"
    lab.client.sky("down", "-y", "--delete-files", "lab")
    assert clusters(lab) == {}
