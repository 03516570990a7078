"""Observes one cluster in the background, and lends connections to its head."""

import heapq
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import msgpack, structs

from sky.dashboard.poller import Poller
from sky.dashboard.queue_mirror import QueueMirror
from sky.model.cluster import Cluster
from sky.model.errors import HostUnreachableError
from sky.model.jobs import Job
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.operations.jobs.queue import only_history_is_left
from sky.protocol.messages import ClientReply, Describe, Description, GetSpec, GpuStates, ReadGpus, Spec
from sky.protocol.streams import StreamReply
from sky.remote.session import Session
from sky.state.lookup import cluster_by_id

MOST_IN_TIMELINE = 1000  # A timeline shows this many of each cluster's latest jobs.
_DECODER = msgpack.Decoder(ClientReply | StreamReply)
_QUEUE_SECONDS, _SLOW_QUEUE_SECONDS, _CATCH_UP_SECONDS = 1, 5, 0.05
_GPU_SECONDS, _OFF_SECONDS = 2, 30
_PROVIDER_SECONDS = 30  # A site or a cloud is asked no more often than this.
_WANTED_SECONDS = 15  # What a view has asked for is kept current for this long.
# sshd allows ten sessions on a connection by default, and the user's commands share the dashboard's connection.
_MOST_LENT = 2
_LENDING_SECONDS = 20


class ClusterWatch:
    def __init__(self, cluster: Cluster, reference: str) -> None:
        self.cluster, self.reference = cluster, reference
        self.queue = QueueMirror()
        self.head: Description | None = None  # This is None until the head has answered.
        self.gpus = GpuStates(())
        self.timeline: list[Job] | None = None  # These jobs have their attempts in the queue's copy.
        self._queue_session, self._gpu_session = Session(cluster), Session(cluster)
        # The GPUs have a poller of their own, since a head waits several seconds for a node that has just gone down.
        self.queue_poller = Poller(self._poll_queue, self._disconnect)
        self.gpu_poller = Poller(self._poll_gpus, lambda: self._gpu_session.close())
        self._saved_as_of: Cluster | None = None  # With this record, the jobs came from the client's saved history.
        self._secret_names: dict[int, tuple[str, ...] | None] = {}
        self._idle: list[Session] = []
        self._lending = threading.Semaphore(_MOST_LENT)
        self._refreshed_at = self._timeline_wanted_at = self._all_jobs_wanted_at = -math.inf

    @property
    def is_running(self) -> bool:
        return bool(self.head and self.head.running) and not self.cluster.status.is_off

    @property
    def problem(self) -> str | None:
        """Says why what is shown of the cluster may be out of date, or is None if it is current."""
        if self.queue_poller.problem or self.cluster.status != ClusterStatus.UP or self.cluster.teardown:
            return self.queue_poller.problem
        if self.head and not self.head.running:
            return f"sky is not running on its head. `sky start {self.cluster.name}` starts it."
        return None

    def follow(self, cluster: Cluster, reference: str) -> None:
        """Takes the cluster's latest record, which any command may have changed."""
        has_moved = not _has_same_head(cluster, self.cluster)
        self.cluster, self.reference = cluster, reference
        if has_moved:
            self.head = None
            self.hurry()

    def hurry(self, wait_seconds: float = 0) -> None:
        self.gpu_poller.hurry()
        self.queue_poller.hurry(wait_seconds)

    def want_all_jobs(self) -> None:
        """Has the older jobs fetched too. The overview and a job's page do not need them."""
        if self.queue.is_behind and not self._wants_all_jobs:
            self.queue_poller.hurry()
        self._all_jobs_wanted_at = time.monotonic()

    @property
    def _wants_all_jobs(self) -> bool:
        return time.monotonic() - self._all_jobs_wanted_at < _WANTED_SECONDS

    def want_timeline(self) -> None:
        self.want_all_jobs()
        last, self._timeline_wanted_at = self._timeline_wanted_at, time.monotonic()
        if self._timeline_wanted_at - last > _WANTED_SECONDS:
            self.timeline = None
            self.queue_poller.hurry()

    def secret_names(self, job_id: int) -> tuple[str, ...]:
        """Returns the names of a submission's secrets, which the first call has the poller fetch."""
        if job_id not in self._secret_names:
            self._secret_names[job_id] = None
            self.queue_poller.hurry()
        return self._secret_names[job_id] or ()

    def answering_cluster(self) -> Cluster:
        """Returns the cluster's record, or raises at once if its head is known not to answer."""
        if problem := self.queue_poller.problem:
            raise HostUnreachableError(f"{self.cluster.name}: {problem}")
        return self.cluster

    def new_session(self) -> Session:
        """Returns a session that the caller closes."""
        return Session(self._source(self.answering_cluster()), _DECODER)

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Lends a connection for one short exchange."""
        session = self.new_session()
        if not self._lending.acquire(timeout=_LENDING_SECONDS):
            raise HostUnreachableError(f"{self.cluster.name} is slow to answer. The dashboard keeps trying.")
        try:
            session = self._take_idle() or session
            yield session
        except BaseException:
            session.close()
            raise
        else:
            # A relay that answers in a keeper's place would go on doing so after the cluster has started.
            if self.is_running:
                self._idle.append(session)
            else:
                session.close()
        finally:
            self._lending.release()

    def _source(self, cluster: Cluster) -> Cluster:
        """Leaves out the head of a cluster that is off and did not answer, so that it is not waited for again."""
        is_saved = self._saved_as_of is not None and _has_same_head(self._saved_as_of, cluster)
        return structs.replace(cluster, nodes=()) if is_saved else cluster

    def _take_idle(self) -> Session | None:
        while True:
            try:
                session = self._idle.pop()
            except IndexError:
                return None
            if _has_same_head(session.cluster, self.cluster):
                return session
            session.close()

    def _disconnect(self) -> None:
        self._queue_session.close()
        while session := self._take_idle():
            session.close()

    def _poll_queue(self) -> float:
        began_at, cluster = time.monotonic(), cluster_by_id(self.cluster.id)
        session = self._queue_session = _reused(self._queue_session, self._source(cluster))
        if _is_in_transition(cluster):
            self.timeline = self.timeline or []
            self._disconnect()
            return _QUEUE_SECONDS
        try:
            if not (cluster.status.is_off or only_history_is_left(cluster)):
                self.head = session.call(Describe(), Description)
            if self._source(cluster) is cluster:
                self.queue.update(session, catches_up=self._wants_all_jobs)
            self._update_timeline(session)
            self._fetch_secret_names(session)
        except HostUnreachableError:
            if not cluster.offer.is_pool:  # A cloud or a site may know why, but a pool has only its hosts to ask.
                self._refresh_record(cluster)
            raise
        self._saved_as_of = cluster if only_history_is_left(session.cluster) else None
        if cluster.status == ClusterStatus.ENDED:
            return math.inf
        if not cluster.status.is_off and not (self.is_running and cluster.status == ClusterStatus.UP):
            self._refresh_record(cluster)
        if self.queue.is_behind and self._wants_all_jobs:
            return _CATCH_UP_SECONDS
        if self.is_running:
            return max(_QUEUE_SECONDS, min(4 * (time.monotonic() - began_at), _SLOW_QUEUE_SECONDS))
        session.close()
        return _OFF_SECONDS if cluster.status.is_off else _SLOW_QUEUE_SECONDS

    def _update_timeline(self, session: Session) -> None:
        if time.monotonic() - self._timeline_wanted_at < _WANTED_SECONDS:
            begun = (job for job in self.queue.jobs.values() if job.attempt)
            latest = heapq.nlargest(MOST_IN_TIMELINE, begun, key=lambda job: job.ended_at or math.inf)
            self.queue.update_attempts(session, latest)
            self.timeline = latest

    def _fetch_secret_names(self, session: Session) -> None:
        for job_id, names in list(self._secret_names.items()):
            if names is None and job_id in self.queue.jobs and not only_history_is_left(session.cluster):
                self._secret_names[job_id] = session.call(GetSpec(job_id), Spec).spec.secret_names

    def _refresh_record(self, cluster: Cluster) -> None:
        """Does what `sky status -r` does. A command that is starting a cluster keeps the record itself."""
        from sky.operations.clusters.observe import refresh  # A head that answers spares loading the providers.

        if cluster.status != ClusterStatus.INIT and time.monotonic() - self._refreshed_at > _PROVIDER_SECONDS:
            self._refreshed_at = time.monotonic()
            refresh(cluster, Reporter())

    def _poll_gpus(self) -> float:
        cluster = cluster_by_id(self.cluster.id)
        session = self._gpu_session = _reused(self._gpu_session, cluster)
        is_down = self.head is not None and not self.head.running
        if is_down or cluster.status.is_off or not cluster.nodes or _is_in_transition(cluster):
            session.close()
            self.gpus = GpuStates(())
        else:
            self.gpus = session.call(ReadGpus(), GpuStates)
        return _GPU_SECONDS


def _has_same_head(one: Cluster, other: Cluster) -> bool:
    return (one.status, one.nodes) == (other.status, other.nodes)


def _reused(session: Session, cluster: Cluster) -> Session:
    if _has_same_head(session.cluster, cluster):
        return session
    session.close()
    return Session(cluster)


def _is_in_transition(cluster: Cluster) -> bool:
    """Whether a command is making or removing the head's files, which a connection would make again."""
    is_ending = cluster.teardown == "ending" and not cluster.status.is_off
    return is_ending or (cluster.status == ClusterStatus.INIT and not cluster.has_been_up)
