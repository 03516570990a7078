"""`framework: ray`, with a real Ray: the test environment's own, and with --heavy one that has a dashboard."""

import json
import re
import sys

import pytest

from tests.agent.frameworks.environments import environment, plain_ray
from tests.agent.frameworks.support import (
    attempts_without_a_route,
    leftovers,
    listeners_beyond_loopback,
    task_file,
    with_argument,
)
from tests.bed import wait_for
from tests.clusters import Cluster, job_id_in
from tests.providers.batch.lsf_site import LsfSite

PROGRAM = """
import json, os, socket, ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
ray.init(log_to_driver=False)

@ray.remote(num_gpus=1, num_cpus=0)
def add(numbers):
    return sum(numbers), socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"], os.environ["HOME"]

count = len(ray.nodes())
group = placement_group([{"GPU": 1}] * count, strategy="STRICT_SPREAD")
on = lambda index: add.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index))
parts = ray.get([on(index).remote(ray.put(range(index, 1001, count))) for index in range(count)])
print("result", json.dumps({
    "sum": sum(part[0] for part in parts),
    "places": sorted(part[1:] for part in parts),
    "resources": ray.cluster_resources(),
}), flush=True)
"""
HOLD = "until [ -e /tmp/go-$SKY_JOB_ID ]; do sleep 0.1; done"


def ray_task(cluster, venv=sys.prefix, nodes=2, then="", **resources):
    return task_file(
        cluster,
        num_nodes=nodes,
        resources={"accelerators": "V100:1", **resources},
        framework={"name": "ray", "object_store_memory": "100MB"},
        envs={"PROGRAM": PROGRAM},
        run=f'source {venv}/bin/activate\npython -c "$PROGRAM" || exit\n{then}',
    )


def result_in(log):
    [found] = re.findall(r"result (.*)", log)
    return json.loads(found)


def wait_for_result(cluster, job):
    def printed():
        state = cluster.job(job)
        log = cluster.log(job)
        assert state["ended_at"] is None, (state, log)
        return "result {" in log and result_in(log)

    return wait_for(printed, timeout=240, what=f"job {job}'s result")


def release(cluster, job):
    cluster.head.run(f"touch /tmp/go-{job}")


def test_ray_spans_two_hosts_and_its_own_ray_stop_loses_no_other_job(duo):
    other = duo.submit("--num-nodes", "2", "--gpus", "V100:1", "--", "sleep 600")
    job = duo.submit(ray_task(duo, then=f"{HOLD}; ray stop --force"))
    result = wait_for_result(duo, job)
    assert result["sum"] == 500500
    assert result["places"] == [["duo0", "1", "/home/ubuntu"], ["duo1", "1", "/home/ubuntu"]]
    assert result["resources"]["GPU"] == 2
    assert result["resources"]["object_store_memory"] == 200 << 20

    [folder] = duo.head.path("/tmp").glob("sky-job-*")
    assert folder.stat().st_mode & 0o777 == 0o700
    token = (folder / "token").read_text()
    assert token not in duo.log(job)
    assert not [process for host in duo.hosts for process in with_argument(host, token)]

    release(duo, job)
    assert duo.wait(job)["status"] == "SUCCEEDED"
    assert duo.job(other)["status"] == "RUNNING"
    assert leftovers(duo) == []
    assert duo.exec("--num-nodes", "2", "--", "echo next").stdout.count("next") == 2
    assert duo.job(other)["status"] == "RUNNING"
    assert [attempts_without_a_route(host) for host in duo.hosts] == [0, 0]


def test_ray_without_its_extras_runs_and_ends_without_being_killed(duo):
    [venv] = {plain_ray(host) for host in duo.hosts}
    assert duo.head.run([f"{venv}/bin/python", "-c", "import grpc"], check=False).returncode == 1
    done = duo.exec(ray_task(duo, venv), "--grace-period", "20s", timeout=240)
    assert result_in(done.stdout)["sum"] == 500500 and "after TERM" not in done.stderr
    assert [attempts_without_a_route(host) for host in duo.hosts] == [0, 0]


@pytest.mark.heavy
def test_two_rays_share_hosts_and_a_dead_node_fails_its_own_job_alone(duo):
    doomed = duo.submit(ray_task(duo, then=HOLD))
    first = wait_for_result(duo, doomed)
    [raylet] = [p for p in with_argument(duo.hosts[1], "/tmp/sky-job-") if p.argv[0].endswith("/raylet")]
    spared = duo.submit(ray_task(duo, then=f'{HOLD}; python -c "$PROGRAM" | tr a-z A-Z'))
    second = wait_for_result(duo, spared)
    assert [[place[1] for place in result["places"]] for result in (first, second)] == [["0", "0"], ["1", "1"]]
    assert first["resources"]["GPU"] == second["resources"]["GPU"] == 2

    duo.hosts[1].run(f"kill -9 {raylet.pid}")
    assert duo.wait(doomed)["reason"].startswith("rank 1 lost a Ray worker node, which exited with code 1")
    assert "raylet" in duo.log(doomed)
    release(duo, spared)
    assert duo.wait(spared)["status"] == "SUCCEEDED"
    assert '"SUM": 500500' in duo.log(spared)
    assert leftovers(duo) == []


@pytest.mark.heavy
def test_on_one_node_ray_keeps_to_loopback_and_its_dashboard_is_forwarded(duo):
    before = listeners_beyond_loopback(duo.head)
    job = duo.submit(ray_task(duo, environment("ml"), nodes=1, then=HOLD, cpus=2))
    result = wait_for_result(duo, job)
    assert (result["sum"], result["resources"]["CPU"]) == (500500, 2)
    forward, show_token = re.findall(r"`(sky .*?)`", duo.log(job))
    token = duo.client.run(show_token).stdout
    with duo.client.sky_popen(*forward.split()[1:]) as forwarding:
        try:
            url = forwarding.stdout.readline().split()[0] + "/api/v0/nodes"
            assert duo.client.run(["curl", "-so/dev/null", "-w%{http_code}", url]).stdout == "401"
            answer = duo.client.run(["curl", "-sf", "-H@-", url], input=f"Authorization: Bearer {token}").stdout
        finally:
            forwarding.kill()
    [node] = json.loads(answer)["data"]["result"]["result"]
    assert node["resources_total"]["GPU"] == 1
    assert listeners_beyond_loopback(duo.head) <= before
    assert attempts_without_a_route(duo.head) == 0
    duo.cancel(job)
    duo.wait(job, "CANCELLED")
    assert leftovers(duo) == []


@pytest.mark.heavy
def test_ray_in_an_lsf_allocation(bed):
    with LsfSite(bed) as site:
        site.login.write_config({"lsf": {"ccc": None}})
        hpc = Cluster(site.login, "hpc", site.nodes)
        launched = hpc.launch(ray_task(hpc), "--infra", site.infra, timeout=240)
        result = result_in(launched.stdout)
        assert result["sum"] == 500500
        assert [place[0] for place in result["places"]] == ["lsf-node1", "lsf-node2"]
        assert result["resources"]["GPU"] == 2
        assert hpc.job(job_id_in(launched))["status"] == "SUCCEEDED"
        assert leftovers(hpc) == []
