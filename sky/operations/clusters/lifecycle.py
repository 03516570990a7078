"""The interface of a kind of cluster, and the steps that all kinds share.

The lifecycles are loaded by `sky status` and by a launch on a running cluster. They therefore import SQLAlchemy,
and the modules that install or remove sky on hosts, only where they need them.
"""

import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from sky.model.cluster import Cluster, Offer
from sky.model.errors import ClusterNotFoundError, ClusterNotUpError, SkyError
from sky.model.reporter import Reporter
from sky.model.resources import Autostop, Resources
from sky.model.states import ClusterEvent, ClusterStatus, cluster_may_move
from sky.model.task import Task
from sky.protocol.messages import Describe, Description, Done, Drain, Shutdown
from sky.providers.base import ObservedState, Provider
from sky.providers.cloud.provider import Cloud
from sky.providers.registry import provider
from sky.remote.bootstrap import Ending, run_verb
from sky.remote.credentials import forget_credentials
from sky.remote.history import has_history, save_history
from sky.remote.parallel import try_each
from sky.remote.session import Session
from sky.state.locks import cluster_lock
from sky.state.lookup import cluster_by_id

UNFINISHED_STOP = "a stop has begun: `sky stop` finishes it, and `sky start` undoes it"
TAKEN_DOWN_ELSEWHERE = "another client took it down"
NOT_STARTED = ObservedState(ClusterStatus.INIT, "its nodes are on, but sky is not running there")
_CLOCK_NOISE_SECONDS = 90
_SHUTDOWN_WAIT_SECONDS = 300


class ClusterEndedError(ClusterNotFoundError):
    """A cluster that was to be started turns out to have ended. The message is `cause` followed by `remedy`."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}" if remedy else cause)
        self.cause = cause


class Teardown(NamedTuple):
    """A request to stop a cluster, or to end it for good."""

    ending: Ending
    purge: bool = False  # The cluster is forgotten even if something is lost or left behind.

    @property
    def is_stop(self) -> bool:
        return self.ending == "stop"

    @property
    def drain(self) -> Drain:
        reason = "the cluster was stopped" if self.is_stop else "the cluster was taken down"
        return Drain(reason, keep_waiting=self.is_stop)


class Lifecycle(ABC):
    """How one kind of cluster is provisioned, observed and torn down.

    The caller of every method but `observe` and `refresh` holds the cluster's lock.
    """

    @abstractmethod
    def provision(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        """Gets hosts for a cluster that is recorded as INIT, and installs sky on them."""

    @abstractmethod
    def provision_again(
        self, cluster: Cluster, autostop: Autostop | None, task: Task | None, reporter: Reporter
    ) -> Cluster:
        """Provisions a recorded cluster whose head is not running. Raises ClusterEndedError if it has ended."""

    @abstractmethod
    def observe(self, cluster: Cluster) -> ObservedState:
        """Asks the provider and the head, and changes nothing. No answer never means that the cluster is gone."""

    @abstractmethod
    def teardown(self, cluster: Cluster, request: Teardown, reporter: Reporter) -> Cluster:
        """Ends the jobs, saves their logs and releases the hosts. If it is interrupted, it can be repeated."""

    # A launch or start on an existing cluster uses the methods from here to `open_ports`.

    def has_final_offer(self, cluster: Cluster) -> bool:
        """Whether starting the cluster cannot change its GPUs, so that a task that does not fit is refused first."""
        return False

    def is_being_stopped(self, cluster: Cluster) -> bool:
        """Whether an interrupted teardown has already told the provider to stop the hosts."""
        return False

    def has_hosts_to_replace(self, cluster: Cluster) -> bool:
        """Whether a cluster whose head runs has lost hosts that provisioning it again would replace."""
        return False

    def finish_stop(self, cluster: Cluster, reporter: Reporter) -> None:
        """Ends the processes that an interrupted stop left on a drained cluster."""
        reporter.step(f"Finishing the interrupted stop of {cluster.name}")
        try_each(lambda node: run_verb(node, "stop"), cluster.nodes)

    def can_rejoin_workers(self) -> bool:
        """Whether the client can log in to the workers, to start those that are not running."""
        return True

    def open_ports(self, cluster: Cluster, asked: Resources, reporter: Reporter) -> Cluster:
        """Opens the ports that a later task asks for, if the provider manages a firewall."""
        return cluster

    def refresh(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        """Observes the cluster and records the result, unless another command has changed it meanwhile."""
        observed = self.observe(cluster)
        # The lock is not held while asking, so that a hung host holds up no other command.
        with cluster_lock(cluster.name, reporter, wait=False) as is_held:
            current = cluster_by_id(cluster.id)
            return self._reconcile(current, observed, reporter) if is_held and current == cluster else current

    def refresh_while_locked(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        return self._reconcile(cluster, self.observe(cluster), reporter)

    def _refresh_after_shutdown(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        """Waits for a shutdown that is under way, and records the status. Raises if the cluster has ended."""
        name, deadline = cluster.name, time.monotonic() + _SHUTDOWN_WAIT_SECONDS
        while (observed := self.observe(cluster)).is_shutting_down:
            if time.monotonic() > deadline:
                raise ClusterNotUpError(f"Cluster {name} is still shutting down: {observed.reason}. Try again later.")
            reporter.step(f"Waiting for {name} to shut down: {observed.reason}")
            time.sleep(1)
        cluster = self._reconcile(cluster, observed, reporter)
        if cluster.status == ClusterStatus.ENDED:
            why = f" ({cluster.reason})" if cluster.reason else ""
            raise ClusterEndedError(f"Cluster {name} has ended{why}.", "`sky launch` starts a new one.")
        return cluster

    def _reconcile(self, cluster: Cluster, observed: ObservedState, reporter: Reporter) -> Cluster:
        """Brings the record in line with the observed state, and cleans up after a cluster that has ended."""
        if observed.status == cluster.status and (observed.status.is_off or _has_same_details(observed, cluster)):
            return cluster
        if observed.status.is_off:
            self._save_final_history(cluster, observed, reporter)
        if observed.status == ClusterStatus.ENDED:
            try:
                provider(cluster.offer.provider).release(cluster, reporter)  # Firewall rules outlive the nodes.
            except SkyError as error:
                reason = f"it has ended, but {error}"
                return set_status(cluster, ClusterEvent.TEARDOWN_FAILED, ClusterStatus.UNKNOWN, reason=reason)
            forget_credentials(cluster)
        changes = self._changes_for(cluster, observed)
        cluster = set_status(
            cluster, ClusterEvent.OBSERVED, observed.status, reason=observed.reason, ends_at=observed.ends_at, **changes
        )
        release_storage(cluster, reporter)
        return cluster

    @abstractmethod
    def _save_final_history(self, cluster: Cluster, observed: ObservedState, reporter: Reporter) -> None:
        """Saves what can still be had of the jobs and logs of a cluster that stopped or ended by itself."""

    def _changes_for(self, cluster: Cluster, observed: ObservedState) -> dict[str, Any]:
        """Returns the arguments of `change_cluster` that go with the observed status."""
        return {"since": observed.since}


def _has_same_details(observed: ObservedState, cluster: Cluster) -> bool:
    drift = abs((observed.ends_at or 0) - (cluster.ends_at or 0))
    return observed.reason == cluster.reason and drift < _CLOCK_NOISE_SECONDS


def account_for(offer: Offer) -> str | None:
    source = provider(offer.provider)
    return source.account() if isinstance(source, Cloud) else None


def provider_of(cluster: Cluster) -> Provider:
    """Raises if the present credentials are for another account, in which the cluster would seem to be gone."""
    if cluster.account and (present := account_for(cluster.offer)) != cluster.account:
        raise SkyError(
            f"Cluster {cluster.name} lives in {cluster.offer.provider} account {cluster.account}, but the present "
            f"credentials are for {present}. Switch to that account, and try again."
        )
    return provider(cluster.offer.provider)


def change_cluster(cluster: Cluster, **changes: Any) -> Cluster:
    from sky.state import clusters  # Most observations change nothing, and need not load SQLAlchemy.

    return clusters.change_cluster(cluster, **changes)


def set_status(cluster: Cluster, event: ClusterEvent, status: ClusterStatus, **changes: Any) -> Cluster:
    """Every change of status is made here, under the cluster's lock, and checked against the transition table."""
    old = cluster_by_id(cluster.id).status
    if old == ClusterStatus.ENDED:
        raise ClusterEndedError(f"Cluster {cluster.name} has ended meanwhile.", "Launch it again.")
    if not cluster_may_move(old, status, event):
        raise SkyError(f"Cluster {cluster.name} cannot go from {old} to {status} ({event.name}). Try again.")
    return change_cluster(cluster, status=status, **changes)


def release_storage(cluster: Cluster, reporter: Reporter) -> None:
    """Deletes the temporary buckets of a cluster that has ended."""
    if cluster.status == ClusterStatus.ENDED:
        from sky.operations.storage import delete_temporary_buckets  # It loads the code for buckets.

        delete_temporary_buckets(cluster, reporter)


def describe(cluster: Cluster) -> Description:
    with Session(cluster) as session:
        return session.call(Describe(), Description)


def problem_of(head: Description) -> str | None:
    return UNFINISHED_STOP if head.is_drained else head.problem


def state_of_head(cluster: Cluster, head: Description, status_if_dead: ClusterStatus) -> ObservedState:
    """Returns the state of a cluster whose head host has answered, and has not begun to shut down."""
    if head.running:
        return ObservedState(ClusterStatus.UP if cluster.has_been_up else ClusterStatus.INIT, problem_of(head))
    if cluster.status in (ClusterStatus.STOPPED, ClusterStatus.INIT):
        return ObservedState(cluster.status, cluster.reason)
    return ObservedState(status_if_dead, f"{head.problem}; it may have restarted, or been stopped from another client")


def state_of_shutdown(shutdown: Shutdown, *, is_finished: bool) -> ObservedState:
    if not is_finished:
        return ObservedState(ClusterStatus.INIT, shutdown.reason, is_shutting_down=True)
    return ObservedState(ClusterStatus.ENDED if shutdown.down else ClusterStatus.STOPPED, shutdown.reason)


def state_of_silence(cluster: Cluster, error: SkyError) -> ObservedState:
    """Returns the state of a cluster that costs nothing, and did not answer. If it was stopped, that is no surprise."""
    if cluster.status == ClusterStatus.STOPPED:
        return ObservedState(cluster.status, cluster.reason)
    return ObservedState(ClusterStatus.UNKNOWN, str(error))


def begin_teardown(cluster: Cluster) -> Cluster:
    """Writes the intent first, so that `sky start` can deal with an interruption at any later point."""
    if cluster.status != ClusterStatus.UP:
        return cluster
    return change_cluster(cluster, teardown=cluster.teardown or "draining", reason=UNFINISHED_STOP)


def drain_and_save_logs(cluster: Cluster, request: Teardown, reporter: Reporter) -> SkyError | None:
    """Returns the error, if it fails. Only silence has a time limit, so every job gets its whole grace period."""
    reporter.step(f"Ending the jobs of {cluster.name} and saving their logs")
    try:
        with Session(cluster) as session:
            session.call(request.drain, Done)
            save_history(session)
    except SkyError as error:
        return error
    return None


def unsaved_logs_message(cluster: Cluster, cause: object) -> str:
    loss = "Only an earlier copy of its logs is kept" if has_history(cluster) else "Its logs were not saved"
    return f"{loss}: {cause}"
