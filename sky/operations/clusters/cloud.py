"""The lifecycle of a cluster on rented hosts, which cost money while they are on and take their disks with them."""

import time
from contextlib import suppress
from typing import Any

from msgspec import structs

from sky.model.cluster import Cluster, Rental, price_in_words
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.resources import Autostop, Resources
from sky.model.states import ClusterEvent, ClusterStatus, JobStatus
from sky.model.task import Task
from sky.operations.clusters.lifecycle import (
    NOT_STARTED,
    ClusterEndedError,
    Lifecycle,
    Teardown,
    begin_teardown,
    change_cluster,
    describe,
    drain_and_save_logs,
    provider_of,
    set_status,
    state_of_head,
    state_of_shutdown,
    unsaved_logs_message,
)
from sky.protocol.messages import Done, ListJobs, NodesLost, Resume
from sky.providers.base import ObservedState
from sky.providers.cloud.provider import Cloud, ProvisionError
from sky.providers.registry import provider
from sky.remote.credentials import forget_credentials
from sky.remote.history import idle_since, restore_history, saved_jobs
from sky.remote.session import Session
from sky.state.lookup import get_cluster


class CloudLifecycle(Lifecycle):
    def provision(self, cluster: Cluster, reporter: Reporter) -> Cluster:
        from sky.operations.clusters import provision  # These two are too heavy for `sky status`.
        from sky.providers.cloud.hosts import await_boot

        offer, rentals, cloud = cluster.offer, cluster.rentals, provider(cluster.offer.provider)
        assert isinstance(cloud, Cloud)
        ray_config = provision.prepare(cluster, reporter)
        if not _is_billed(cluster):
            cluster = change_cluster(cluster, rentals=(*rentals, Rental(offer.infra, offer.hourly_price, time.time())))
        try:
            hosts = cloud.create(cluster, ray_config, reporter)
        except ProvisionError as error:
            if not (cluster.has_been_up or error.was_billed):
                change_cluster(cluster, rentals=rentals)
            raise
        await_boot(cloud, cluster, hosts, reporter)
        hosts = cloud.complete_hosts(cluster, hosts)
        return provision.start_on_hosts(cluster, hosts, ray_config, reporter)

    def provision_again(
        self, cluster: Cluster, autostop: Autostop | None, task: Task | None, reporter: Reporter
    ) -> Cluster:
        from sky.operations.clusters import provision  # These two are too heavy for `sky status`.
        from sky.operations.clusters.autostop import warn_of_lost_logs, warn_of_lost_writes

        if cluster.has_been_up:
            cluster = self._refresh_after_shutdown(cluster, reporter)
        name, offer, old_status = cluster.name, cluster.offer, cluster.status
        if old_status == ClusterStatus.STOPPED and offer.paid:
            require_consent(f"Start {name} again on {offer.label} at {price_in_words(offer.hourly_price)}?", reporter)
        cluster = provision.record_intent(cluster, provider(offer.provider).renew(cluster, task, reporter), autostop)
        warn_of_lost_logs(cluster, reporter)
        warn_of_lost_writes(cluster, reporter)
        try:
            return self.provision(cluster, reporter)
        except ProvisionError as error:
            if not cluster.has_been_up:
                provision.roll_back(cluster, error, reporter)
                raise ClusterEndedError(f"The launch of {name} could not be resumed: {error}") from None
            _record_failed_start(cluster, error)
            raise

    def has_final_offer(self, cluster: Cluster) -> bool:
        return True

    def is_being_stopped(self, cluster: Cluster) -> bool:
        # The head goes on answering for a while after its cloud was told to stop it.
        return provider_of(cluster).inspect(cluster).status != ClusterStatus.UP

    def open_ports(self, cluster: Cluster, asked: Resources, reporter: Reporter) -> Cluster:
        request = cluster.offer.request
        if set(asked.ports) <= set(request.ports):
            return cluster
        if isinstance(cloud := provider(cluster.offer.provider), Cloud) and not cloud.can_open_ports_later:
            closed = ", ".join(str(ports) for ports in asked.ports if ports not in request.ports)
            reporter.warn(
                f"{cloud.name} opens ports only when a cluster is created, so these stay closed: {closed}. "
                f"`sky port-forward {cluster.name} PORT` reaches any port."
            )
            return cluster
        from sky.operations.clusters.plan import ray_config_of  # Planning is too heavy for `sky status`.

        request = structs.replace(request, ports=tuple(dict.fromkeys((*request.ports, *asked.ports))))
        opened = structs.replace(cluster, offer=structs.replace(cluster.offer, request=request))
        provider(cluster.offer.provider).create(opened, ray_config_of(opened), reporter)
        return change_cluster(cluster, offer=opened.offer)

    def observe(self, cluster: Cluster) -> ObservedState:
        try:
            hosts = provider_of(cluster).inspect(cluster)
            if hosts.status != ClusterStatus.UP:
                return hosts
            if not cluster.nodes:
                return NOT_STARTED
            head = describe(cluster)
        except SkyError as error:
            return ObservedState(ClusterStatus.UNKNOWN, str(error))
        # The hosts are on and being paid for, so nothing that the head says makes the cluster STOPPED.
        if head.shutdown:
            return state_of_shutdown(head.shutdown, is_finished=False)
        return state_of_head(cluster, head, status_if_dead=ClusterStatus.INIT)

    def _reconcile(self, cluster: Cluster, observed: ObservedState, reporter: Reporter) -> Cluster:
        if observed.lost_workers and cluster.nodes:
            # The head cannot ask the provider, and would take such a node for one that is only cut off.
            with suppress(SkyError), Session(cluster) as session:
                session.call(NodesLost(observed.lost_workers), Done)
        return super()._reconcile(cluster, observed, reporter)

    def _save_final_history(self, cluster: Cluster, observed: ObservedState, reporter: Reporter) -> None:
        if observed.status == ClusterStatus.ENDED and cluster.autostop and cluster.autostop.down:
            try:
                restore_history(cluster)
            except SkyError as error:
                reporter.warn(f"The logs of {cluster.name} could not be fetched from their bucket: {error}")

    def _changes_for(self, cluster: Cluster, observed: ObservedState) -> dict[str, Any]:
        changes = super()._changes_for(cluster, observed)
        if observed.status.is_off:
            changes["nodes"] = ()
            if observed.since is None and _is_billed(cluster):
                changes |= _estimate_end_of_rental(cluster)
        if observed.status == ClusterStatus.STOPPED and _may_hold_unsent_writes(cluster):
            changes["unsent_writes"] = "It stopped before sky could see that all of them were uploaded."
        return changes

    def teardown(self, cluster: Cluster, request: Teardown, reporter: Reporter) -> Cluster:
        # Hosts that are already off are not contacted, since their addresses may be someone else's by now.
        with suppress(SkyError):
            if cluster.has_been_up and (hosts := provider(cluster.offer.provider).inspect(cluster)).status.is_off:
                cluster = self._reconcile(cluster, hosts, reporter)
        return _stop(cluster, request, reporter) if request.is_stop else _terminate(cluster, request, reporter)


def require_consent(question: str, reporter: Reporter) -> None:
    if not reporter.confirm(question):
        raise SkyError("Nothing was started: paid machines need a yes.")


def _record_failed_start(cluster: Cluster, error: SkyError) -> None:
    """The error may have come after the nodes started, so only the cloud's word makes the cluster STOPPED again."""
    try:
        is_stopped = provider(cluster.offer.provider).inspect(cluster).status == ClusterStatus.STOPPED
        status = ClusterStatus.STOPPED if is_stopped else ClusterStatus.INIT
    except SkyError:
        status = ClusterStatus.UNKNOWN
    # `cluster` is the record from before this start added its rental.
    changes: dict[str, Any] = {"rentals": cluster.rentals, "nodes": ()} if status.is_off else {}
    set_status(cluster, ClusterEvent.PROVISION_FAILED, status, reason=str(error), **changes)


def _is_billed(cluster: Cluster) -> bool:
    return bool(cluster.rentals) and cluster.rentals[-1].ended_at is None


def _estimate_end_of_rental(cluster: Cluster) -> dict[str, Any]:
    """For a cloud that does not say when the hosts shut down, autostop gives the time, or else the budget a bound."""
    *earlier, last = cluster.rentals
    if cluster.autostop and (idle := idle_since(cluster)) and idle > last.began_at:
        return {"since": idle + 60 * (cluster.autostop.idle_minutes or 0)}
    affordable = cluster.affordable_seconds
    return {
        "since": None if affordable is None else last.began_at + affordable,
        "rentals": (*earlier, structs.replace(last, end_is_unknown=True)),
    }


def _stop(cluster: Cluster, request: Teardown, reporter: Reporter) -> Cluster:
    if cluster.status.is_off:
        return get_cluster(cluster.name)  # This raises if the cluster has ended.
    cluster = begin_teardown(cluster)
    for problem in _drain(cluster, request, reporter):
        reporter.warn(problem)
    if unsent := _flush_bucket_writes(cluster, reporter):
        reporter.warn(f"{unsent} `sky start {cluster.name}` uploads them; `sky down` would delete them.")
        cluster = change_cluster(cluster, unsent_writes=unsent)
    provider(cluster.offer.provider).stop(cluster, reporter)
    return set_status(cluster, ClusterEvent.TORN_DOWN, ClusterStatus.STOPPED, nodes=(), teardown=None)


def _terminate(cluster: Cluster, request: Teardown, reporter: Reporter) -> Cluster:
    if cluster.status == ClusterStatus.ENDED:
        return cluster
    # This is checked before any job is cancelled, and again once the jobs have written their last.
    if not request.purge and (unsent := _flush_bucket_writes(cluster, reporter)):
        raise _would_lose_writes(cluster, unsent)
    cluster = begin_teardown(cluster)
    problems = _drain(cluster, request, reporter)
    if problems and _may_hold_unsent_writes(cluster):
        problems.append("Any cached bucket writes on a node that did not answer are deleted with its disk.")
    if unsent := _flush_bucket_writes(cluster, reporter):
        if not request.purge:
            _undo_drain(cluster)
            raise _would_lose_writes(cluster, unsent)
        reporter.warn(f"These writes are deleted with the disks of {cluster.name}: {unsent}")
    try:
        provider(cluster.offer.provider).release(cluster, reporter)
    except SkyError as error:
        if not request.purge:
            raise
        problems.append(f"{error} What was created for {cluster.name} may still exist, and cost money.")
    for problem in problems:
        reporter.warn(problem)
    forget_credentials(cluster)
    return set_status(cluster, ClusterEvent.TORN_DOWN, ClusterStatus.ENDED, nodes=())


def _drain(cluster: Cluster, request: Teardown, reporter: Reporter) -> list[str]:
    """Returns the problems. They do not hold up the teardown, since the hosts would go on costing money."""
    if cluster.nodes and (error := drain_and_save_logs(cluster, request, reporter)):
        return [unsaved_logs_message(cluster, error)]
    return []


def _undo_drain(cluster: Cluster) -> None:
    with suppress(SkyError), Session(cluster) as session:
        session.call(Resume(), Done)
        change_cluster(cluster, teardown=None, reason=None)


def _flush_bucket_writes(cluster: Cluster, reporter: Reporter) -> str | None:
    """Uploads the nodes' cached bucket writes. Returns why some are still only on the nodes' disks."""
    if not cluster.nodes:
        return cluster.unsent_writes
    from sky.remote.buckets import flush_hosts  # It is too heavy for `sky status`.

    if cluster.has_cached_mounts:
        reporter.step(f"Uploading the cached bucket writes of {cluster.name}")
    return " ".join(flush_hosts(cluster)) or None


def _may_hold_unsent_writes(cluster: Cluster) -> bool:
    """A job succeeds only once its writes are uploaded, so a complete history of such jobs leaves none."""
    if not cluster.has_cached_mounts:
        return False
    is_complete = idle_since(cluster) is not None
    return not (is_complete and all(job.status == JobStatus.SUCCEEDED for job in saved_jobs(cluster, ListJobs()).jobs))


def _would_lose_writes(cluster: Cluster, unsent: str) -> SkyError:
    name = cluster.name
    first = "Fix that" if cluster.nodes else f"Run `sky start {name}` to upload them"
    return SkyError(
        f"Cluster {name} was not taken down, since cached bucket writes could be lost: {unsent}\n"
        f"{first}, and try again. `sky down -p {name}` deletes them. Until then, it goes on costing money."
    )
