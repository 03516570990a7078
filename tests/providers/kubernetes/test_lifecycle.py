"""What every provider must do, on a real Kubernetes."""

import json
import signal

import pytest

from tests.bed import wait_for
from tests.providers.kubernetes.site import H100, REGISTRY_LOGIN

pytestmark = [pytest.mark.heavy, pytest.mark.empty_hosts]
# Rank 1 greets rank 0 over the pod network.
GREETING = """
import os, socket, time
rank, first = os.environ["SKY_NODE_RANK"], os.environ["SKY_NODE_IPS"].split()[0]
if rank == "0":
    print("heard", socket.create_server(("", 7000)).accept()[0].recv(100).decode())
else:
    while (connection := socket.socket()).connect_ex((first, 7000)):
        time.sleep(0.1)
    connection.send(os.environ["NVIDIA_VISIBLE_DEVICES"].encode())
print("GPUs", os.environ["CUDA_VISIBLE_DEVICES"])
open(f"result-{rank}", "w").close()
"""


def test_a_two_node_gpu_job_and_the_life_of_its_cluster(ada):
    assert "4x H100" in ada.sky("check", "k8s").stdout
    assert [row["count"] for row in ada.sky_json("gpus", "list", "H100", "--infra", "kubernetes")] == [2, 2]
    ada.laptop.write("~/code/greet.py", GREETING)
    pod_config = {"spec": {"containers": [{"env": [{"name": "FROM_POD_CONFIG", "value": "1"}]}], "priority": 0}}
    task = {
        "resources": {"accelerators": "H100:2", "labels": {"team": "vision"}},
        "num_nodes": 2,
        "workdir": "code",
        "setup": "sudo -E sh -c 'echo installed > /tmp/by-setup'",
        "run": "python3 greet.py; whoami; echo shm $FROM_POD_CONFIG $(df --output=size /dev/shm | tail -1)",
        "config": {"kubernetes": {"pod_config": pod_config}},
    }
    assert "kind: Pod" in ada.launch("pair", "--dryrun", **task).stdout
    assert ada.leftovers() == []

    output = ada.launch("pair", **task).stdout
    assert "heard GPU-node" in output and output.count("GPUs 0,1") == output.count("the image comes first") == 2
    assert min(int(line.split()[-1]) for line in output.splitlines() if " shm 1 " in line) > 1 << 20
    head, worker = pods = ada.pods()
    assert {pod["spec"]["nodeName"] for pod in pods} == {"node1", "node2"}
    assert head["metadata"]["labels"].items() >= {"team": "vision", "sky/cluster": "pair"}.items()
    assert ada.leftovers() == [f"pod/{name}" for name in ada.pod_names()]
    assert "ownerReferences" not in head["metadata"]
    assert ada.status("pair")["status"] == "UP"

    ada.sky("exec", "pair", "-d", "--num-nodes", "2", "--gpus", "H100:2", "--", "sleep 1000")
    ada.sky("exec", "pair", "-d", "--gpus", "H100:1", "--", "echo next")
    wait_for(lambda: [ada.jobs("pair")[job]["status"] for job in (2, 3)] == ["RUNNING", "PENDING"])
    ada.sky("cancel", "-y", "pair", "2")
    assert "next" in ada.sky("logs", "pair", "3").stdout
    assert ada.sky("ssh", "pair", "--node", "1", "--", "cat /etc/hostname").stdout == f"{worker['metadata']['name']}\n"
    ada.sky("cp", "pair:", "results")
    assert {path.name for path in ada.laptop.path("~/results").rglob("result-*")} == {"result-0", "result-1"}
    assert "give the task `volumes`" in ada.sky("stop", "-y", "pair", check=False).stderr

    # An evicted worker is replaced, and runs setup again.
    follower = ada.laptop.sky_popen("exec", "pair", "--num-nodes", "2", "--", "echo begun; sleep 1000")
    assert "begun" in follower.stdout.readline()
    ada.site.evict(worker["metadata"]["name"], ada.namespace)
    assert f"pod {worker['metadata']['name']} was evicted" in follower.communicate(timeout=120)[1]
    assert ada.jobs("pair")[4]["end_reason"] == "lost"
    wait_for(lambda: len(ada.pods()) == 1, 60)
    assert "`sky start pair` replaces it" in ada.status("pair")["reason"]
    ada.sky("start", "-y", "pair")
    assert ada.pods()[0]["metadata"]["uid"] == head["metadata"]["uid"]
    assert ada.sky("exec", "pair", "--num-nodes", "2", "--", "cat /tmp/by-setup").stdout.count("installed") == 2

    ada.sky("down", "-y", "pair")
    assert ada.leftovers() == []
    assert "heard" in ada.sky("logs", "pair", "1").stdout
    wait_for(lambda: not any("kubectl" in " ".join(process.argv) for process in ada.laptop.processes()))


def test_a_narrow_role_is_enough(add_user):
    context = "arn:aws:eks:us-east-1:123456789012:cluster/lab"
    nora = add_user("nora", context=context)
    checked = nora.sky("check", "k8s").stdout
    assert "may not list nodes" in checked and "may not create jobs" in checked
    task = {"resources": {"infra": f"k8s/{context}", "accelerators": "H100:1"}, "run": "echo $NVIDIA_VISIBLE_DEVICES"}
    assert "You may not list its nodes" in nora.launch("narrow", check=False, **task).stderr

    nora.configure(gpus={"H100": {"nvidia.com/gpu.product": H100}})
    assert "GPU-node" in nora.launch("narrow", **task).stdout
    nora.sky("autostop", "narrow", "-i", "0", "--down")
    nora.laptop.power_off()
    wait_for(lambda: nora.pods()[0]["status"]["phase"] == "Succeeded", 90, what="the pod to end itself")
    nora.laptop.power_on()
    assert "it ended itself when idle" in nora.sky("status", "-r").stderr
    assert nora.leftovers() == []


def test_the_pods_name_their_gpus_when_nothing_else_does(add_user):
    nora = add_user("nora")
    nora.configure(image=nora.site.image("nvidia-smi"), gpus=["A100"])
    refused = nora.launch("wrong", check=False, resources={"accelerators": "A100:1"}).stderr
    assert "was given 1x H100, not A100" in refused
    assert nora.leftovers() == []
    nora.configure(image=nora.site.image("nvidia-smi"))
    nora.launch("any", "--gpus", "1")
    assert nora.sky("exec", "any", "--gpus", "H100:1", "--", "echo $SKY_NUM_GPUS").stdout == "1\n"
    nora.sky("down", "-y", "any")


def test_autodown_leaves_nothing_with_the_laptop_off(ada):
    user, password = REGISTRY_LOGIN
    ada.site.add_volume(f"{ada.namespace}-spare", None, ada.namespace)
    launched = ada.launch(
        *("brief", "-d", "-i", "0", "--down"),
        resources={"image_id": f"docker:{ada.site.private_registry}/python:1"},
        num_nodes=2,
        volumes={"/scratch": {"size": "1GB"}},
        envs={"SKYPILOT_DOCKER_USERNAME": user},
        secrets={"SKYPILOT_DOCKER_PASSWORD": password},
        run="sleep 5",
    )
    ada.laptop.power_off()
    kinds = {name.partition("/")[0] for name in ada.leftovers()}
    assert kinds == {"pod", "job.batch", "secret", "configmap", "persistentvolumeclaim"}
    assert "its logs go with" in launched.stderr
    assert password not in launched.stderr + json.dumps(ada.pods())
    ada.await_nothing_left(timeout=150)
    ada.laptop.power_on()
    assert "it ended itself when idle" in ada.sky("status", "-r").stderr


def test_a_volume_keeps_the_queue_and_results_through_stop_a_lost_head_and_a_lost_laptop(ada):
    folder = ada.add_claim("data", "ReadWriteOnce")
    task = {
        "volumes": {"/data": "data"},
        "setup": "touch /tmp/by-setup",
        "run": "echo kept > result; touch /data/direct",
    }
    assert "2 pods cannot share it" in ada.launch("kept", check=False, num_nodes=2, **task).stderr
    assert "has no claim other" in ada.launch("kept", check=False, volumes={"/data": "other"}).stderr
    ada.launch("kept", **task)
    assert (folder / "direct").exists()

    def queue_two_jobs():
        ada.sky("exec", "kept", "-d", "--", "sleep 1000")
        ada.sky("exec", "kept", "-d", "--", "ls /tmp/by-setup && cat result")
        wait_for(lambda: any(job["status"] == "RUNNING" for job in ada.jobs("kept").values()))

    queue_two_jobs()
    ada.sky("stop", "-y", "kept")
    assert ada.pods() == []
    ada.laptop.run("rm -r ~/.local/share/sky/{state.db*,keys,logs}")
    assert "Recovered kept" in ada.sky("recover", "-y", "--infra", "k8s").stderr
    assert ada.status("kept")["status"] == "STOPPED"
    ada.sky("start", "-y", "kept", "-i", "60", "--down")
    assert "kept" in ada.sky("logs", "kept", "3").stdout

    queue_two_jobs()
    [head] = ada.pod_names()
    ada.site.evict(head, ada.namespace)
    wait_for(lambda: head not in ada.pod_names(), 60)
    wait_for(lambda: ada.pods(), 60, what="the gated pod that keeps the Job from finishing")
    assert ada.status("kept")["status"] == "STOPPED"
    ada.sky("start", "-y", "kept")
    assert "kept" in ada.sky("logs", "kept", "5").stdout
    assert ada.jobs("kept")[4]["end_reason"] == "lost"

    ada.sky("autostop", "kept", "-i", "0")
    wait_for(lambda: ada.status("kept")["status"] == "STOPPED", 90)
    assert ada.status("kept")["reason"] == "it stopped itself when idle"
    ada.sky("start", "-y", "kept", "-i", "60")
    assert "in the claim data" in ada.sky("down", "-y", "kept").stderr
    assert ada.leftovers() == ["persistentvolumeclaim/data"]
    assert [path.read_text() for path in folder.glob(".sky/*/clusters/*/workdir/result")] == ["kept\n"]
    assert not list(folder.glob(".sky/*/clusters/*/node-0/node.json"))


def test_recover_finds_a_running_cluster_and_its_job_runs_on(ada):
    ada.launch("found", "-d", run="until [ -e go ]; do sleep 0.2; done; echo finished")
    ada.laptop.run("rm -r ~/.local/share/sky")
    ada.apply(
        "ConfigMap",
        "foreign",
        metadata={"name": "foreign", "namespace": ada.namespace, "labels": {"sky/cluster-id": "x"}},
    )
    assert "Recovered found" in ada.sky("recover", "-y").stderr
    ada.sky("ssh", "found", "--", "touch go")
    assert "finished" in ada.sky("logs", "found", "1").stdout
    ada.sky("down", "-y", "found")
    assert ada.leftovers() == ["configmap/foreign"]


def start_a_launch_that_waits(user):
    """One pod of two gets a node. Returns once it runs."""
    user.apply("Pod", "other", spec={"containers": [user.site.holder_of_gpus(2)], "terminationGracePeriodSeconds": 0})
    task = user.task({"accelerators": "H100:2"}, num_nodes=2)
    launch = user.laptop.sky_popen("launch", "-y", "-c", "cut", task)
    wait_for(lambda: sorted(pod["status"]["phase"] for pod in user.pods()) == ["Pending", "Running", "Running"], 120)
    return launch


def test_a_launch_whose_laptop_goes_off_leaves_nothing_and_a_living_one_keeps_its_pods(ada):
    ada.configure(clusters={"boot_deadline_minutes": 0.25}, provision_timeout=-1)
    launch = start_a_launch_that_waits(ada)
    wait_for(lambda: ada.site.get("jobs", "-n", ada.namespace)["items"][0]["spec"]["activeDeadlineSeconds"] > 35, 90)
    assert "Insufficient nvidia.com/gpu" in ada.status("cut")["reason"]
    assert sorted(pod["status"]["phase"] for pod in ada.pods()) == ["Pending", "Running", "Running"]
    ada.laptop.power_off()
    launch.wait()
    wait_for(lambda: ada.leftovers() == ["pod/other"], 90)
    ada.laptop.power_on()
    assert "its launch was never finished" in ada.sky("status").stderr


@pytest.mark.parametrize(("name", "how"), [("nora", signal.SIGINT), ("nora", signal.SIGKILL), ("ada", signal.SIGKILL)])
def test_an_interrupted_launch_leaves_nothing(add_user, name, how):
    user = add_user(name)
    user.configure(provision_timeout=-1, gpus={"H100": {"nvidia.com/gpu.product": H100}})
    launch = start_a_launch_that_waits(user)
    launch.send_signal(how)
    launch.communicate(timeout=120)
    wait_for(lambda: user.leftovers() == ["pod/other"], 60)
    assert "its launch was never finished" in user.sky("status", "-r").stderr


def test_a_later_launch_adds_a_port_and_keeps_autodown(ada):
    assert "`sky port-forward web 8080`" in ada.launch("web", "-i", "60", "--down", resources={"ports": 8080}).stderr
    before = ada.leftovers()
    assert "`sky port-forward web 9000`" in ada.launch("web", resources={"ports": 9000}).stderr
    assert ada.leftovers() == before and ada.status("web")["ports"] == ["8080", "9000"]
    refused = ada.sky("exec", "web", "--cpus", "4", "--", "true", check=False).stderr
    assert "needs 4 CPUs" in refused and "port" not in refused
    ada.sky("down", "-y", "web")
