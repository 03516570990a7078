"""All the clusters and managed jobs that this client knows, each observed in the background."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from sky.dashboard.cluster_watch import ClusterWatch
from sky.dashboard.poller import Poller
from sky.model.errors import ClusterNotFoundError, JobNotFoundError, SkyError
from sky.model.jobs import Job
from sky.model.managed import ManagedJob
from sky.model.reporter import Reporter
from sky.operations.clusters.info import ClusterInfo
from sky.operations.managed.host import LOCAL_CONTROLLER, controller_name
from sky.operations.managed.journal import RESUME_VARIABLE
from sky.operations.managed.listing import clusters_managed_from, list_managed
from sky.state.lookup import all_clusters, get_cluster, reference

_FIRST_SECONDS = 0.6  # The heads get this long to be in the first paint, counted from when they were first asked.
_MANAGED_SECONDS = 2


class Fleet:
    def __init__(self) -> None:
        self._watches: dict[str, ClusterWatch] = {}
        self._lock = threading.Lock()
        self.managed = ManagedWatch()

    def watches(self) -> list[ClusterWatch]:
        """Returns a watch for each cluster on record, the latest first. It contacts no host."""
        with self._lock:
            clusters = all_clusters()[::-1]
            has_changed = [cluster.id for cluster in clusters] != list(self._watches)
            watches = {}
            for cluster in clusters:
                watch = self._watches.get(cluster.id) or ClusterWatch(cluster, cluster.name)
                watch.follow(cluster, reference(cluster) if has_changed else watch.reference)
                watches[cluster.id] = watch
            self._watches = watches
        live = [watch for watch in watches.values() if watch.cluster.ended_at is None]
        controllers = [w for w in live if w.cluster.controls_jobs or w.cluster.name == LOCAL_CONTROLLER]
        self.managed.controller = next((w for w in controllers if w.cluster.name == controller_name()), None)
        return list(watches.values())

    def warm_up(self) -> None:
        """Begins to ask the running clusters, so that they answer while the browser loads the page's scripts."""
        with suppress(SkyError, OSError):  # The page's first request meets the same error, and shows it.
            for watch in self.watches():
                if not watch.cluster.status.is_off:
                    watch.queue_poller.want()
                    watch.gpu_poller.want()

    def watch(self, name: str) -> ClusterWatch:
        """Returns the watch of the cluster that the user calls this, and keeps its queue current."""
        cluster_id = get_cluster(name, or_ended=True).id
        for watch in self.watches():
            if watch.cluster.id == cluster_id:
                watch.queue_poller.want()
                return watch
        raise ClusterNotFoundError(f"There is no cluster {name!r}.")

    def observe(self, watches: Iterable[ClusterWatch], *, with_gpus: bool = False) -> None:
        """Keeps these clusters and the managed jobs current for a while."""
        pollers = [self.managed.poller]
        if self.managed.controller:
            pollers.append(self.managed.controller.queue_poller)
        for watch in watches:
            pollers += [watch.queue_poller, watch.gpu_poller] if with_gpus else [watch.queue_poller]
        for poller in pollers:
            poller.want()
        for poller in pollers:
            poller.await_first(_FIRST_SECONDS)


class ManagedWatch:
    def __init__(self) -> None:
        self.controller: ClusterWatch | None = None
        self.jobs: dict[int, ManagedJob] = {}
        self.clusters: list[ClusterInfo] = []  # The managed jobs hold these clusters, which are not on record here.
        self.poller = Poller(self._poll)
        self._listed_for: dict[int, Job] | None = None  # The controller's queue was this at the last listing.

    @property
    def has_own_state(self) -> bool:
        """Whether the controller is on another machine, so that this client has no record of the clusters it starts."""
        return self.controller is not None and self.controller.cluster.controls_jobs

    def job(self, job_id: int) -> ManagedJob:
        if job_id not in self.jobs:
            raise JobNotFoundError(f"There is no managed job {job_id}. `sky jobs queue` lists them.")
        return self.jobs[job_id]

    def is_controller(self, watch: ClusterWatch, job: Job) -> bool:
        """Whether this job of a cluster only serves a managed job, and so is shown as that one or not at all."""
        return watch is self.controller and (job.job_id in self.jobs or RESUME_VARIABLE in job.point)

    def _poll(self) -> float:
        if (controller := self.controller) is None:
            self.jobs, self.clusters, self._listed_for = {}, [], None
            return _MANAGED_SECONDS
        queue = controller.queue.jobs
        may_change = controller.is_running and not all(job.status.is_final for job in self.jobs.values())
        # A listing counts as activity, and would keep an idle controller from stopping itself.
        if (queue is not self._listed_for or may_change) and not controller.cluster.teardown:
            jobs = {job.job_id: job for job in list_managed(Reporter(), restarts_controllers=False)}
            holds_clusters = self.has_own_state and any(
                job.cluster and not job.status.is_final for job in jobs.values()
            )
            self.clusters = clusters_managed_from(controller.cluster, Reporter()) if holds_clusters else []
            self.jobs, self._listed_for = jobs, queue
        return _MANAGED_SECONDS
