"""Refusals and losses on a real Kubernetes each show as what they are."""

import json
import os
import sys
import tarfile

import pytest

from sky.providers.kubernetes.pod_config import _typed
from tests.bed import wait_for
from tests.providers.cloud.runpod import FakeRunpod
from tests.providers.kubernetes import images

pytestmark = [pytest.mark.heavy, pytest.mark.empty_hosts]
KUEUE_GATE = "kueue.x-k8s.io/admission"


def refusal(user, **task):
    done = user.launch("refused", check=False, **task)
    assert done.returncode == 1 and user.status("refused") is None
    return done.stderr


def test_no_pod_stays_when_one_cannot_be_scheduled(ada):
    ada.configure(provision_timeout="5s")
    ada.apply("Pod", "other", spec={"containers": [ada.site.holder_of_gpus(2)], "terminationGracePeriodSeconds": 0})
    said = refusal(ada, resources={"accelerators": "H100:2"}, num_nodes=2)
    assert "is pending (0/2 nodes are available: 2 Insufficient nvidia.com/gpu)" in said and "-r keeps trying" in said
    assert said.count("Ask for less") == 1 and ada.leftovers() == ["pod/other"]
    assert "its nodes are: 2 with 2x H100" in refusal(ada, resources={"accelerators": "H100:4"})


def test_a_full_kubernetes_fails_over_to_the_next_alternative_and_asks_before_paying(ada):
    ada.apply("ResourceQuota", "full", spec={"hard": {"pods": "0"}})
    wait_for(lambda: ada.site.get("quota", "full", "-n", ada.namespace).get("status"))
    ada.laptop.write(
        "~/task.yaml", "resources: {ordered: [{infra: k8s}, {infra: runpod}]}\nrun: echo $SKYPILOT_CLUSTER_INFO"
    )
    with FakeRunpod(ada.site.bed) as runpod:
        runpod.equip(ada.laptop)
        unasked = ada.sky("launch", "-c", "c", "task.yaml", check=False).stderr
        assert unasked.count("refuses a pod") == 1 and "an hour?" in unasked and runpod.pods() == []
        assert '"cloud": "runpod"' in ada.sky("launch", "-y", "-c", "c", "task.yaml").stdout
        ada.sky("down", "-y", "c")
        assert runpod.leftovers() == ada.leftovers() == []


def test_no_pod_stays_when_the_quota_refuses_one(ada):
    ada.apply("ResourceQuota", "gpus", spec={"hard": {"requests.nvidia.com/gpu": "1"}})
    wait_for(lambda: ada.site.get("quota", "gpus", "-n", ada.namespace).get("status"))
    said = refusal(ada, resources={"accelerators": "H100:1"}, num_nodes=2)
    assert f"The quota of the namespace {ada.namespace} refuses a pod" in said and "requests.nvidia.com/gpu=1" in said
    assert ada.leftovers() == []


def test_an_image_that_cannot_be_pulled_or_started(ada):
    for image, cause in (
        (ada.site.image("mistyped"), "not found"),
        (f"{ada.site.private_registry}/python:1", "authoriz"),
    ):
        said = refusal(ada, resources={"image_id": f"docker:{image}"})
        assert "cannot pull its image" in said and cause in said.lower(), said
    for image in ("pause", "busybox"):  # The first has no shell, like a distroless image. The second is like Alpine.
        said = refusal(ada, resources={"image_id": f"docker:{ada.site.image(image)}"})
        assert said.count("Use an image that is based on") == 1 and "-r keeps trying" not in said, said
    assert ada.leftovers() == []


def test_a_mistake_in_pod_config_is_named(ada):
    said = refusal(ada, config={"kubernetes": {"pod_config": {"spec": {"tolerashuns": []}}}})
    assert 'unknown field "spec.tolerashuns"' in said and "Correct `pod_config`" in said
    assert ada.leftovers() == []


def test_pod_config_gives_every_field_of_a_pod_the_type_in_the_servers_schema(kubernetes):
    schemas = json.loads(kubernetes.kubectl("get", "--raw=/openapi/v3/api/v1"))["components"]["schemas"]
    kinds = {"string": ("1", str), "integer": ("1", int), "boolean": ("true", bool)}
    wrong, checked = [], 0

    def visit(schema, path):
        nonlocal checked
        if reference := schema.get("$ref") or schema.get("allOf", [{}])[0].get("$ref"):
            visit(schemas[reference.rpartition("/")[2]], path)
        elif "items" in schema:
            visit(schema["items"], path)
        elif "properties" in schema:
            for name, inner in schema["properties"].items():
                visit(inner, f"{path}.{name}")
        elif "additionalProperties" in schema and schema["additionalProperties"].get("type") == "string":
            wrong.extend([path] * (_typed({"port": "1"}, path) != {"port": "1"}))
        elif schema.get("type") in kinds and not path.endswith("metadata.generation"):
            text, kind = kinds[schema["type"]]
            checked += 1
            wrong.extend([path] * (type(_typed(text, path)) is not kind))

    visit(schemas["io.k8s.api.core.v1.PodSpec"], "spec")
    assert checked > 500 and wrong == []


def test_a_bare_image_in_a_namespace_that_demands_restricted_pods_with_limits(add_user):
    """The image has no Python, tar, gzip or grep, and its user has neither a name nor a home."""
    nora = add_user("nora", labels={"pod-security.kubernetes.io/enforce": "restricted"})
    nora.apply("ResourceQuota", "sizes", spec={"hard": {"limits.cpu": "4", "limits.memory": "8Gi"}})
    wait_for(lambda: nora.site.get("quota", "sizes", "-n", nora.namespace).get("status"))
    name = f"python3.{sys.version_info.minor}"
    extensions = list(images.STANDARD_LIBRARY.rglob("*.so"))
    with tarfile.open(nora.laptop.write("~/python.tar", ""), "w", dereference=True) as archive:
        archive.add(images.PYTHON, f"python/bin/{name}")
        for module in images.standard_modules():
            archive.add(module, f"python/lib/{name}/{module.relative_to(images.STANDARD_LIBRARY)}")
        for library in images.libraries_of([images.PYTHON, *extensions]):
            archive.add(library, f"python/lib/{os.path.basename(library)}")
    # A standalone Python has its libraries built in, and this one finds them through the variable.
    libraries = {"name": "LD_LIBRARY_PATH", "value": "$ORIGIN/../lib"}
    nora.configure(image=nora.site.image("bare"), pod_config={"spec": {"containers": [{"env": [libraries]}]}})
    nora.laptop.write("~/notes.txt", "mounted\n")
    launched = nora.launch(
        "bare",
        env={"SKY_PYTHON_ARCHIVE": "~/python.tar"},
        resources={"cpus": 1},
        file_mounts={"~/notes.txt": "notes.txt"},
        run="id -u; cat ~/notes.txt; command -v tar || echo no tar",
    )
    assert launched.stdout.split("\n")[-4:] == ["1000", "mounted", "no tar", ""]
    assert "only restricted pods" in launched.stderr and "demands limits" in launched.stderr
    nora.sky("down", "-y", "bare")
    assert nora.leftovers() == []


def test_running_out_of_memory(ada):
    """With cgroup v1 the kernel kills one process. With v2 it kills the container, as the second half makes it do."""
    task = {"resources": {"memory": 1}, "run": "python3 -c 'data = b\"x\" * (2 << 30)'"}
    assert "ran out of memory" in ada.launch("small", check=False, **task).stderr
    assert ada.jobs("small")[1]["end_reason"] == "out_of_memory"
    follower = ada.laptop.sky_popen("exec", "small", "--", "echo begun; sleep 1000")
    assert follower.stdout.readline() == "begun\n"
    fill = "echo 1000 > /proc/1/oom_score_adj; while :; do cat /dev/zero >> /dev/shm/filler; done"
    ada.site.kubectl("exec", "-n", ada.namespace, *ada.pod_names(), "--", "sh", "-c", fill, check=False)
    assert "ran out of memory, and was killed (OOMKilled)" in follower.communicate(timeout=120)[1]
    assert ada.status("small") is None and ada.leftovers() == []


def test_an_eviction_by_the_kubelet(ada):
    volume, mount = {"name": "small", "emptyDir": {"sizeLimit": "1Mi"}}, {"name": "small", "mountPath": "/small"}
    ada.configure(pod_config={"spec": {"volumes": [volume], "containers": [{"volumeMounts": [mount]}]}})
    ada.launch("full", "-d", run="head -c 5M /dev/zero > /small/file; sleep 1000")
    wait_for(lambda: ada.pods()[0]["status"]["phase"] == "Failed", 120)
    said = ada.sky("exec", "full", "--", "true", check=False).stderr
    assert 'was evicted by its node (Usage of EmptyDir volume "small" exceeds the limit' in said
    assert ada.leftovers() == []


def test_a_job_ends_when_its_worker_is_killed_without_a_word(ada):
    """All processes of the pod end at once, as when its node fails or its container runs out of memory."""
    ada.launch("pair", num_nodes=2)
    worker, job = ada.pod_names()[1], ("exec", "pair", "--num-nodes", "2")

    def kill_worker():
        # Inside the pod, -1 means the processes of its own PID namespace.
        ada.site.kubectl("exec", "-n", ada.namespace, worker, "--", "sh", "-c", "kill -KILL -1", check=False)
        ada.site.kubectl("delete", "pod", "-n", ada.namespace, worker, "--force")

    follower = ada.laptop.sky_popen(*job, "--", "echo begun; sleep 1000")
    assert "begun" in follower.stdout.readline()
    kill_worker()
    assert f"rank 1 was lost: pod {worker} " in follower.communicate(timeout=120)[1]

    ada.sky("start", "-y", "pair")
    ada.sky(*job, "-d", "--", "echo begun; sleep 1000")
    wait_for(lambda: ada.sky("logs", "pair", "2", "--no-follow", check=False).stdout.count("begun") == 2, 60)
    kill_worker()
    wait_for(lambda: ada.jobs("pair")[2]["end_reason"] == "lost", 120)
    ada.sky("down", "-y", "pair")


def test_a_managed_job_recovers_from_an_eviction(ada):
    folder = ada.add_claim("checkpoints")
    run = "echo $HOSTNAME >> /checkpoints/starts; [ $(wc -l < /checkpoints/starts) = 2 ] || sleep 1000"
    ada.sky("jobs", "launch", "-y", "-d", ada.task(volumes={"/checkpoints": "checkpoints"}, run=run))
    wait_for((folder / "starts").exists, 180)
    ada.site.evict(*[name for name in ada.pod_names() if name.endswith("-0")], ada.namespace)
    wait_for(lambda: ada.sky_json("jobs", "queue")[0]["status"] not in ("STARTING", "RUNNING", "RECOVERING"), 240)
    [job] = ada.sky_json("jobs", "queue")
    assert (job["status"], job["recoveries"]) == ("SUCCEEDED", 1)
    assert "was evicted" in ada.sky("jobs", "logs", "1").stderr
    wait_for(lambda: ada.leftovers() == ["persistentvolumeclaim/checkpoints"], 90)


def test_pods_wait_as_one_group_until_kueue_admits_them(ada):
    """Kueue does not run here. As its documents describe, the pods get a gate, which is lifted to admit them."""
    gated = {"spec": {"schedulingGates": [{"name": KUEUE_GATE}]}}
    ada.configure(kueue={"local_queue_name": "team"}, pod_config=gated)
    launch = ada.laptop.sky_popen("launch", "-y", "-c", "queued", ada.task(num_nodes=2, run="echo admitted"))
    wait_for(lambda: "waits to be admitted by Kueue" in ((ada.status("queued") or {}).get("reason") or ""), 90)
    first, second = (pod["metadata"] for pod in ada.pods())
    assert first["labels"] | {"sky/node": "1"} == second["labels"]
    assert first["labels"]["kueue.x-k8s.io/pod-group-name"].startswith("sky-queued-")
    for name in ada.pod_names():
        ada.patch_pod(name, {"spec": {"schedulingGates": None}})
    assert launch.communicate(timeout=240)[0].count("admitted") == 2
    ada.site.evict(second["name"], ada.namespace)
    wait_for(lambda: len(ada.pods()) == 1, 60)
    assert "Kueue admits only whole groups" in ada.sky("start", "-y", "queued", check=False).stderr
    assert ada.sky("exec", "queued", "--", "echo the head goes on").stdout == "the head goes on\n"
    ada.sky("down", "-y", "queued")
    assert ada.leftovers() == []

    ada.configure(kueue={"local_queue_name": "team"})
    assert "Kueue did not take the pods" in refusal(ada, resources={"image_id": f"docker:{ada.site.image('none')}"})
