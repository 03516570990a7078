"""Where this client last sent a job, among a cluster and its companions."""

from collections.abc import Sequence

from msgspec import Struct

from sky.model.cluster import Cluster
from sky.state.cache import CacheFile


class _Latest(Struct):
    job: str  # This is the id of the cluster that got the latest job.
    code: str | None  # This is the id of the cluster that got the latest workdir.


class LatestSubmission:
    """The client remembers this, since the clocks of the clusters' heads may differ."""

    def __init__(self, name: str) -> None:
        self._file = CacheFile("companions", name.encode(), _Latest)
        self._latest = self._file.load() or _Latest("", None)

    def record(self, cluster: Cluster, *, has_workdir: bool) -> None:
        self._file.save(_Latest(cluster.id, cluster.id if has_workdir else self._latest.code))

    def cluster_with_job(self, clusters: Sequence[Cluster]) -> Cluster:
        return next((cluster for cluster in clusters if cluster.id == self._latest.job), clusters[0])

    def cluster_with_code(self, clusters: Sequence[Cluster]) -> Cluster | None:
        return next((cluster for cluster in clusters if cluster.id == self._latest.code), None)
