"""A pool whose hosts accept only SSH from each other, and a range of ports once the pool names it."""

import re

import pytest

from tests.clusters import GTX_1080, RTX_2080, Cluster

OPEN_PORTS = "21000-21019"


@pytest.fixture(scope="module")
def walled(bed):
    with (
        bed.add_host("east", [GTX_1080]) as east,
        bed.add_host("west", [RTX_2080]) as west,
        bed.add_client("visitor") as client,
    ):
        east.close_ports(west, but=[OPEN_PORTS])
        west.close_ports(east, but=[OPEN_PORTS])
        yield Cluster(client, "walled", [east, west])


def test_each_host_takes_jobs_and_the_blocked_link_is_named(walled):
    east, sky = walled.head, walled.client.sky
    walled.client.write_config({"ssh": {"walled": {"hosts": ["east", "west"]}}})
    walled.client.write("~/project/code", "code")
    walled.client.write("~/task.yaml", "workdir: ~/project\nsetup: echo ready > state\nrun: hostname | tee west")
    launched = walled.launch("task.yaml", "--gpus", "2080")
    assert launched.stdout == "west\n"
    assert re.search(rf"leaves out east, since west cannot reach east at {east.ip}, port \d+", launched.stderr)
    assert sky("logs", "walled").stdout == "west\n"

    assert walled.exec("--gpus", "1080", "--", "cat state code; hostname | tee east").stdout == "ready\ncodeeast\n"
    jobs = {job_id: (job["cluster"], job["hosts"]) for job_id, job in walled.jobs().items()}
    assert jobs[1] == ("walled", ["west"]) and jobs[10_000_002] == ("walled+1", ["east"])
    assert "left out" not in sky("queue", "walled").stderr
    sky("cp", "walled:??st", "gathered/")
    assert walled.client.run("cat gathered/*").stdout == "east\nwest\n"

    sky("down", "-y", "walled")
    assert walled.client.sky_json("status") == []
    assert sky("logs", "walled", "1", "10000002").stdout == "west\nready\ncodeeast\n"


@pytest.mark.heavy
@pytest.mark.empty_hosts
def test_a_host_that_cannot_join_is_refused_before_the_install_and_status_says_so(bed, walled):
    client = walled.client
    client.write_config({"ssh": {"walled": {"hosts": ["east"]}}})
    walled.launch("--", "true")
    with bed.add_host("north") as north:
        north.close_ports(walled.head)
        refused = client.sky("hosts", "add", "walled", "north", check=False)
        assert refused.returncode == 1 and "north cannot join walled" in refused.stderr
        assert north.run("ls ~/.local/share/sky/runtimes", check=False).stdout == ""
        assert walled.status()["reason"] == walled.status("-r")["reason"] == "north could not join"
        client.sky("hosts", "remove", "walled", "north")
        assert walled.status()["reason"] is None
    client.sky("down", "-y", "walled")


def test_a_port_range_is_enough_for_one_cluster(walled):
    pool = {"hosts": ["east", "west"], "port_range": OPEN_PORTS, "interface": "eth0"}
    walled.client.write_config({"ssh": {"walled": pool}})
    launched = walled.launch("--num-nodes", "2", "--", "echo $(hostname) $NCCL_SOCKET_IFNAME")
    assert "east =eth0" in launched.stdout and "west =eth0" in launched.stdout
    assert "Only sky keeps to `port_range`" in launched.stderr
    # A rank that Ray cannot start is started by its keeper, which would hide a blocked port.
    assert "Ray did not start" not in walled.head.run(f"cat {walled.node_folder()}/keeper.log").stdout
    walled.client.sky("down", "-y", "walled")
