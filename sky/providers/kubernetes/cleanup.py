"""Has Kubernetes delete a cluster's objects while the client is away, with no credentials in any pod.

A pod can end itself, but its object stays. A Job that has finished is deleted, and with it all that it owns. So:

- A launch guard is a Job that runs nothing and has a deadline. It owns what a launch makes, until the cluster is up.
- With autodown, each running pod is adopted by a Job of its own, which finishes when that pod does.

A user who may not make Jobs does without both. The pods still end, and sky's next command deletes them.
A launch that is killed on a machine that stays on needs neither: a process there deletes what it made at once.
"""

import math
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import repeat

from sky.model.cluster import Cluster
from sky.model.errors import SkyError
from sky.providers.cloud.polling import polls
from sky.providers.kubernetes.api import KubernetesApi, KubernetesError
from sky.providers.kubernetes.manifests import (
    ID_LABEL,
    NODE_LABEL,
    Manifest,
    boot_seconds,
    details_of,
    labels_of,
    pod_names,
    prefix_of,
    selector_of,
)
from sky.providers.kubernetes.objects import KubernetesJob
from sky.providers.kubernetes.pod_config import CONTAINER, merged
from sky.transport.kubectl_command import kubectl_argv

_KEPT_SECONDS = 15  # A client that is watching has this long to see how a pod ended.
_RELEASE_SECONDS = 60
_NEVER = 2**31 - 1
# A later command may resume a killed launch, so this label tells what each process has made.
_LAUNCH_LABEL, _THIS_PROCESS = "sky/launch", os.urandom(4).hex()
# The pause lets a kubectl that the launch had started finish its work.
_UNLESS_DISMISSED = 'read -r _ && exit; sleep 1; "$@" pods --now; "$@" jobs'


@contextmanager
def deleting_if_killed(api: KubernetesApi, cluster: Cluster) -> Iterator[None]:
    """Deletes the pods and the launch guard that the block makes, if it is interrupted or this process dies in it."""
    selector = f"{selector_of(cluster)},{_LAUNCH_LABEL}={_THIS_PROCESS}"
    delete = kubectl_argv(api.namespace, "--request-timeout=20s", "delete", selector, "--wait=false")
    with subprocess.Popen(
        ["/bin/sh", "-c", _UNLESS_DISMISSED, "sh", *delete],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watcher:
        try:
            yield
        except SkyError:
            watcher.communicate(b"\n")  # The launch rolls back by itself.
            raise
        watcher.communicate(b"\n")


class LaunchGuard:
    def __init__(self, api: KubernetesApi, cluster: Cluster) -> None:
        self._api, self._name = api, f"{prefix_of(cluster)}-launch"
        self._renewed_at = time.monotonic()
        spec = {"parallelism": 0, "activeDeadlineSeconds": boot_seconds(), "ttlSecondsAfterFinished": 0}
        self._job: KubernetesJob | None = None
        with suppress(KubernetesError):
            api.create([self.owning(_job(cluster, self._name, "none", spec))], action="create a Job")
            self._job = api.get("jobs", self._name, KubernetesJob)
        self._deadline = self._job.spec.active_deadline_seconds if self._job else 0

    def owning(self, manifest: Manifest) -> Manifest:
        labelled = merged(manifest, {"metadata": {"labels": {_LAUNCH_LABEL: _THIS_PROCESS}}})
        owned: Manifest = merged(labelled, _owned_by(self._job)) if self._job else labelled
        return owned

    @property
    def is_due_for_renewal(self) -> bool:
        return time.monotonic() - self._renewed_at > boot_seconds() / 3

    def renew(self) -> None:
        """Gives the launch its whole time again, which it needs after waiting in a queue."""
        now = time.monotonic()
        self._deadline += math.ceil(now - self._renewed_at)
        self._renewed_at = now
        if self._job:
            self._api.patch("jobs", self._name, {"spec": {"activeDeadlineSeconds": self._deadline}})

    def delete_with_all_it_owns(self) -> None:
        if self._job:
            self._api.delete("jobs", self._name)


def delete_with_pods(api: KubernetesApi, cluster: Cluster, companions: Sequence[tuple[str, str]]) -> bool:
    """Has the running pods deleted once they end, and with the head its `companions`. Returns whether that works."""
    names, jobs = pod_names(cluster), []
    for index, name in enumerate(names):
        # A head that is lost must not take the cluster's volumes along, so only its own end finishes that Job.
        retries = _NEVER if index == 0 and details_of(cluster.offer).state_mount else 0
        spec = {"backoffLimit": retries, "ttlSecondsAfterFinished": _KEPT_SECONDS}
        jobs.append(_job(cluster, name, str(index), spec))
    try:
        # Kueue may suspend every new Job of a namespace, and a suspended Job deletes the pod that it adopts.
        if details_of(cluster.offer).queue or api.try_out(jobs[0], KubernetesJob).spec.suspend:
            return False
    except KubernetesError:
        return False
    api.create(jobs, action="prepare autodown")
    if companions and (head := api.get("jobs", names[0], KubernetesJob)):
        for resource, name in companions:
            with suppress(KubernetesError):
                api.patch(resource, name, _owned_by(head))
    return True


def jobs_of(api: KubernetesApi, cluster: Cluster) -> list[KubernetesJob]:
    return api.find_if_allowed("jobs", KubernetesJob, selector_of(cluster)) or []


def disown(api: KubernetesApi, cluster: Cluster) -> None:
    """Deletes the cluster's Jobs and keeps all that they own."""
    if not (jobs := jobs_of(api, cluster)):
        return
    api.delete("jobs", *(job.name for job in jobs), "--cascade=orphan")
    for _ in polls(_RELEASE_SECONDS, repeat(0.3)):
        if not jobs_of(api, cluster):
            return
    raise SkyError(f"Kubernetes has not deleted the Job {jobs[0].name} in {_RELEASE_SECONDS} s. Try again.")


def _owned_by(job: KubernetesJob) -> Manifest:
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": job.metadata.uid}
    return {"metadata": {"ownerReferences": [owner]}}


def _job(cluster: Cluster, name: str, node: str, spec: Manifest) -> Manifest:
    """The Job selects the pod of that node. A pod that it makes in place of a lost one has a gate, and never runs."""
    selector = {ID_LABEL: cluster.id, NODE_LABEL: node}
    pod = {
        "restartPolicy": "Never",
        "schedulingGates": [{"name": "sky/never"}],
        "automountServiceAccountToken": False,
        "containers": [{"name": CONTAINER, "image": details_of(cluster.offer).image}],
    }
    template = {"metadata": {"labels": labels_of(cluster) | selector}, "spec": pod}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels_of(cluster)},
        "spec": spec
        | {"completions": 1, "manualSelector": True, "selector": {"matchLabels": selector}, "template": template},
    }
