"""The command line against the stand-in for AWS, whose instances are test hosts."""

import re

import pytest
from msgspec import json

from sky.agent.buckets.mount import MountedBucket, MountSpec
from sky.agent.layout import NodeFolder
from tests.bed import wait_for
from tests.bed.bed import CHECKOUT
from tests.clusters import Cluster
from tests.providers.cloud.aws import FakeAws


@pytest.fixture(scope="module")
def _laptop(bed):
    with bed.add_client("aws-laptop") as client:
        yield client


@pytest.fixture
def cloud(bed):
    with FakeAws(bed, regions=("us-east-1",)) as fake:
        yield fake
    documented = re.findall(r'"(\w+:[A-Z]\w+)"', (CHECKOUT / "docs/reference/aws.md").read_text())
    assert {call.action for call in fake.calls} <= {*documented, "sts:GetCallerIdentity"}


@pytest.fixture
def laptop(_laptop, cloud):
    cloud.configure(_laptop)
    _laptop.write_config({"aws": {}})
    return _laptop


def test_two_nodes_run_a_job_stop_start_and_end_by_themselves(laptop, cloud):
    cluster = Cluster(laptop, "pair")
    job = 'echo "rank $SKY_NODE_RANK has $SKY_NUM_GPUS"; python -m pip --version; echo kept > ~/result'
    output = cluster.launch("--gpus", "T4:1", "--num-nodes", "2", "--", job).stdout
    assert "rank 0 has 1" in output and "rank 1 has 1" in output and output.count("site-packages/pip") == 2
    assert [(i.instance_type, i.shutdown_behavior) for i in cloud.instances()] == [("g4dn.xlarge", "stop")] * 2
    first_address = cluster.status()["head_ip"]

    refused = laptop.sky("down", "-y", "pair", env=cloud.other_env, check=False)
    assert refused.returncode == 1 and cloud.account in refused.stderr

    laptop.sky("stop", "-y", "pair")
    assert [instance.state for instance in cloud.instances()] == ["stopped"] * 2
    laptop.sky("start", "-y", "pair")
    assert cluster.status()["head_ip"] == cloud.instances()[0].host.ip != first_address
    assert cluster.job(1)["status"] == "SUCCEEDED"
    assert cluster.exec("--num-nodes", "2", "--", "cat ~/result").stdout.count("kept") == 2

    laptop.sky("autostop", "-y", "pair", "-i", "0", "--down")
    laptop.power_off()
    try:
        wait_for(lambda: not cloud.instances(), timeout=90, what="the nodes to end by themselves")
    finally:
        laptop.power_on()
    assert laptop.sky_json("status", "-r") == []
    assert cloud.leftovers() == []


def test_a_cluster_is_recovered_after_the_state_is_lost_and_keeps_unsent_writes(laptop, cloud):
    cloud.no_capacity("us-east-1a")
    cluster = Cluster(laptop, "lost")
    cluster.launch("--infra", "aws", "-i", "30", "--", "echo first")
    # Following another job fetches that job's log alone, and a setup that fails says what is still being paid for.
    laptop.run("sed -i s/first/saved/ $(grep -rlx first ~/.local/share/sky/logs/lost-*/jobs/1)")
    laptop.write("~/broken.yaml", "setup: echo second; exit 1\nrun: 'true'")
    assert "lost is still on, at $0.10 an hour" in cluster.launch("broken.yaml", check=False).stderr
    saved = laptop.run("grep -rhx -e first -e saved -e second ~/.local/share/sky/logs/lost-*/jobs").stdout
    assert sorted(saved.split()) == ["saved", "second"]
    laptop.run("rm ~/.local/share/sky/state.db*")
    assert [found["name"] for found in laptop.sky_json("recover", "--infra", "aws")] == ["lost"]
    laptop.sky("recover", "-y", "--infra", "aws")
    assert (cluster.status()["status"], cluster.status()["infra"]) == ("UP", "aws/us-east-1/us-east-1b")
    assert cluster.job(1)["status"] == "SUCCEEDED"
    rules_added = len(cloud.calls_to("ec2:AuthorizeSecurityGroupIngress"))
    assert "no effect: use_spot." in cluster.launch("--ports", "8080", "--use-spot").stderr
    assert len(cloud.calls_to("ec2:AuthorizeSecurityGroupIngress")) == rules_added + 1
    assert laptop.sky_json("status", "--endpoints", "lost") == [f"{cluster.status()['head_ip']}:8080"]
    check_that_down_keeps_cached_writes_that_never_reached_their_bucket(laptop, cloud, cluster)


def check_that_down_keeps_cached_writes_that_never_reached_their_bucket(laptop, cloud, cluster):
    # These files are what a cached mount leaves when its rclone dies before an upload.
    mount = MountedBucket(NodeFolder("node-0"), MountSpec(b"/out", "s3://results", True, {}, ()))
    cluster.hosts = [cloud.instances()[0].host]
    folder = cluster.node_folder() + mount.folder.removeprefix("node-0")
    cluster.head.write(f"{folder}/cache/vfsMeta/model.pt", '{"Dirty": true}')
    cluster.head.write(f"{folder}/rclone.log", "")
    cluster.head.write(f"{folder}/mount.json", json.encode(mount.wanted).decode())

    def assert_refused(state):
        refused = laptop.sky("down", "-y", "lost", check=False)
        assert refused.returncode == 1 and "s3://results" in refused.stderr and "sky down -p lost" in refused.stderr
        assert [instance.state for instance in cloud.instances()] == [state]

    assert_refused("running")
    assert "s3://results" in laptop.sky("stop", "-y", "lost").stderr
    assert_refused("stopped")
    laptop.sky("down", "-y", "-p", "lost")
    assert cloud.leftovers() == []


def test_a_node_whose_gpus_do_not_work_is_released_and_its_image_is_not_tried_again(laptop, cloud):
    cloud.break_gpus("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    failed = Cluster(laptop, "broken").launch("--infra", "aws", "--gpus", "T4", "-r", "--", "true", check=False)
    assert failed.returncode == 1 and "couldn't communicate" in failed.stderr and "is up" not in failed.stderr
    assert len(cloud.instances(terminated=True)) == 1 and cloud.leftovers() == []


def test_an_abandoned_launch_ends_at_its_boot_deadline(laptop, cloud):
    laptop.write_config({"aws": {}, "clusters": {"boot_deadline_minutes": 0.04}})
    launch = laptop.sky_popen("launch", "-y", "-c", "abandoned", "--infra", "aws")
    wait_for(cloud.instances, timeout=60)
    launch.kill()
    wait_for(lambda: not cloud.instances(), what="the node to end by itself")
    laptop.sky("down", "-y", "abandoned")
    assert cloud.leftovers() == []
