"""Gets a managed job onto a cluster. While it waits there, it watches its other places, and moves to a free one.

A job is in one queue at a time. To move, it is withdrawn, which the cluster allows only if the job has not begun.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

from msgspec import msgpack, structs

from sky.common import interruption
from sky.common.backoff import pauses
from sky.model.cluster import Cluster
from sky.model.errors import InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.fit import why_never_fits
from sky.model.host_names import is_among, names_on_head
from sky.model.jobs import Job, ShellContext
from sky.model.states import ClusterStatus, JobStatus
from sky.model.task import Task
from sky.operations.clusters.launch import launch
from sky.operations.jobs.fit import demands_of
from sky.operations.managed.host import read_settings
from sky.operations.managed.journal import Journal
from sky.operations.managed.places import AUTODOWN, ManagedPlace, candidates, places_of, running_clusters
from sky.operations.managed.sharing import (
    BudgetSpentError,
    ClusterClaim,
    Provisioning,
    SharedClusters,
    SweepIsFullError,
    is_provisioned,
    name_for_cluster,
)
from sky.operations.managed.watch import confirm_submission
from sky.protocol.messages import Cancel, GpuState, Jobs
from sky.state.lookup import find_cluster, get_cluster, live_clusters
from sky.task.options import Launching

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
_PLAN_SECONDS = 30
_WATCH_SECONDS = 2.0  # A waiting job asks about its other places this often.
_SITE_PATIENCE = 60  # A site has this long to grant an allocation, before machines are rented in its place.
_LEAST_WALL_TIME = 600  # A job joins an allocation only if it has this much time left, or the job's time limit.


class Placer:
    """Places one task of a job. `release` lets go of one of the job's clusters."""

    def __init__(self, task: Task, journal: Journal, shared: SharedClusters, release: Callable[[str], None]) -> None:
        self._task, self._journal, self._shared, self._release = task, journal, shared, release
        self._order = journal.order
        # The controller has seen to the sweep, the dependencies and --on-end. The point's values that setup does not
        # get reach `run` as a sweep of one point.
        for_run = {name: (value,) for name, value in journal.state.point.items() if task.envs.get(name) != value}
        self._queueing = structs.replace(
            self._order.queueing, sweep=for_run, max_parallel=None, after=(), after_any=(), on_end=""
        )
        self._demands = demands_of(task, self._queueing)
        self._waits_since = time.monotonic()
        self._watch_at = self._waits_since + _WATCH_SECONDS
        self._move_pauses = pauses(_WATCH_SECONDS, _LONGEST_PAUSE)  # A place can seem free and yet not start the job.
        self._provision_at = 0.0
        self._provision_pauses = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)

    def place(self) -> None:
        """Raises ResourcesUnavailableError when it gives up, and InvalidInputError if the task is at fault."""
        journal, shared = self._journal, self._shared
        if self._was_queued():
            return None
        claim = shared.claims.get(journal)
        if name := journal.state.cluster or (claim and claim.cluster):
            with suppress(ResourcesUnavailableError):
                if cluster := find_cluster(name):
                    return self._submit(name, ManagedPlace((cluster.offer,)), cluster.budget)
                self._release(name)
        # A spare that cannot run the task would count against the job's limit at its place, and be awaited for ever.
        self._release_spares_but(cluster.name for cluster in running_clusters(self._task, self._queueing))
        deadline = time.monotonic() + 60 * read_settings().give_up_minutes
        delays = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            with shared.turn(journal):
                try:
                    return self._try_each_place()
                except SweepIsFullError:
                    deadline = time.monotonic() + 60 * read_settings().give_up_minutes
                    if journal.state.reason != (reason := "waits for machines that its sweep holds"):
                        journal.step(reason)
                    shared.wait(_WATCH_SECONDS)
                except ResourcesUnavailableError as error:
                    if time.monotonic() + (pause := next(delays)) > deadline:
                        raise
                    journal.note(str(error))
                    journal.step(f"no machines are available; trying again in {pause:.0f} s")
                    interruption.sleep(pause)

    def _release_spares_but(self, kept: Iterable[str]) -> None:
        names = set(kept) if self._journal.state.spares else set()
        for name in self._journal.state.spares:
            if name not in names:
                self._release(name)

    def _try_each_place(self) -> None:
        places = self._places()
        pools = [place for place in places if place.first.is_pool]
        # A busy pool is passed over at first. If nothing else can be had, the job waits in its queue.
        tries = [(place, False) for place in places if len(places) > 1 or not pools] + [(pool, True) for pool in pools]
        refusals: list[ResourcesUnavailableError] = []
        for place, may_wait in tries:
            try:
                return self._try(place, may_wait=may_wait)
            except ResourcesUnavailableError as error:
                refusals.append(error)
                if not isinstance(error, SweepIsFullError):
                    self._journal.note(str(error))
        if any(isinstance(error, SweepIsFullError) for error in refusals):
            raise SweepIsFullError
        why = "\n".join(dict.fromkeys(map(str, refusals)))
        raise ResourcesUnavailableError(why or "Only paid machines fit, and this job was not allowed any.")

    def _try(self, place: ManagedPlace, *, may_wait: bool) -> None:
        if place.first.is_pool:
            self._require_pool_cluster(place)
        for cluster in self._clusters_at(place):
            if self._claim(cluster, since=time.monotonic(), only_if_free=not may_wait):
                return self._submit(cluster.name, ManagedPlace((cluster.offer,)), cluster.budget)
        if place.first.is_pool:
            raise ResourcesUnavailableError(f"{place.first.infra}: its GPUs are in use.")
        name, budget = self._reserve_name(place)
        return self._submit(name, place, budget)

    # While the job waits

    def move_if_free_elsewhere(self) -> Job | None:
        """Returns the job on its cluster, if that was withdrawn in favour of another place."""
        journal = self._journal
        if time.monotonic() < self._watch_at:
            return None
        self._watch_at = time.monotonic() + _WATCH_SECONDS
        here = find_cluster(str(journal.state.cluster))
        if here is None or here.runs_release_1:
            return None
        with self._shared.turn(journal, may_wait=False) as has_turn, suppress(SkyError, BudgetSpentError):
            others = [place for place in self._places() if not place.has(here.offer)] if has_turn else []
            if journal.state.is_moving or any(map(self._claim_at, others)):
                return self._withdraw(here)
            self._provision_spares(others, here)
        return None

    def _claim_at(self, place: ManagedPlace) -> bool:
        since = time.monotonic() - _WATCH_SECONDS
        for name in self._journal.state.spares:
            if (spare := find_cluster(name)) and spare.status == ClusterStatus.PENDING and place.has(spare.offer):
                self._shared.link(spare).refreshed(since - (time.monotonic() - self._waits_since) / 10)
        return any(self._claim(cluster, since=since, only_if_free=True) for cluster in self._clusters_at(place))

    def _withdraw(self, here: Cluster) -> Job | None:
        journal = self._journal
        assert journal.state.job_on_cluster is not None
        self._watch_at = time.monotonic() + next(self._move_pauses)
        journal.record(is_moving=True)
        with self._shared.link(here).session() as session:
            (job,) = session.call(Cancel((journal.state.job_on_cluster,), only_waiting=True), Jobs).jobs
        if job.status == JobStatus.CANCELLED:
            return job
        journal.record(is_moving=False)
        with self._shared.lock:
            self._shared.claims[journal] = ClusterClaim(here.name, self._gpus_needed)
        return None

    def _provision_spares(self, places: list[ManagedPlace], here: Cluster) -> None:
        """Only a cluster can say whether its place is free, so the job asks for one at each place that has none."""
        if time.monotonic() < self._provision_at:
            return
        self._provision_at = time.monotonic() + next(self._provision_pauses)
        self._release_spares_but(
            spare.name for spare in live_clusters() if not (spare.status.is_off or spare.status == ClusterStatus.INIT)
        )
        held = list(filter(None, map(find_cluster, self._journal.state.spares)))
        has_site = here.offer.in_allocation or any(place.first.in_allocation for place in places)
        may_rent = not has_site or time.monotonic() - self._waits_since > _SITE_PATIENCE
        if not may_rent:
            self._provision_at = min(self._provision_at, self._waits_since + _SITE_PATIENCE)
        for place in places:
            if any(place.has(spare.offer) for spare in held) or (place.first.paid and not may_rent):
                continue
            try:
                if place.first.is_pool:
                    self._require_pool_cluster(place)
                else:
                    self._provision(place)
                    if place.first.paid:
                        return
            except SweepIsFullError:
                pass
            except ResourcesUnavailableError as error:
                self._journal.note(str(error))

    # Clusters that are there already

    def _places(self) -> list[ManagedPlace]:
        task, order, avoid = self._task, self._order, self._journal.state.avoid
        hosts = (*order.queueing.hosts, *order.queueing.exclude_hosts)
        key = msgpack.encode((task.resources, task.ordered, task.num_nodes, task.config, order.max_cost, hosts, avoid))
        offers = self._shared.cached_plan(
            key, _PLAN_SECONDS, lambda: candidates(task, order.max_cost, self._journal, order.queueing, avoid)
        )
        return places_of([offer for offer in offers if order.may_pay or not offer.paid])

    def _clusters_at(self, place: ManagedPlace) -> Iterator[Cluster]:
        """Yields the running clusters there that the job may join. Machines are rented for one sweep alone."""
        shared, least_left = self._shared, self._queueing.time_limit or _LEAST_WALL_TIME
        held_by_sweep = shared.held_by_sweep(self._journal)
        for cluster in running_clusters(self._task, self._queueing):
            if not place.has(cluster.offer) or cluster.name in shared.closed or cluster.name in shared.provisioning:
                continue
            if cluster.offer.is_pool or cluster.offer.in_allocation:
                # Another controller would release its cluster with no regard for this job.
                may_join = not is_provisioned(cluster.name) or bool(shared.holders_of(cluster.name))
            else:
                may_join = cluster.name in held_by_sweep
            has_time = cluster.ends_at is None or cluster.ends_at - time.time() > least_left
            if may_join and (has_time or cluster.name in self._journal.state.spares):
                yield cluster

    def _claim(self, cluster: Cluster, *, since: float, only_if_free: bool) -> bool:
        """Makes the cluster one of the job's, and keeps other jobs from counting on the same GPUs."""
        journal, shared = self._journal, self._shared
        link = shared.link(cluster)
        link.update(cluster)
        try:
            gpus = link.gpus(since) if only_if_free else ()
        except SkyError:
            with suppress(SkyError):
                link.refreshed(since)  # A cluster that is found off makes way for a new one.
            return False
        with shared.lock:
            if cluster.name in shared.closed or (only_if_free and not self._is_free(cluster, gpus)):
                return False
            shared.claims[journal] = ClusterClaim(cluster.name, self._gpus_needed)
            if cluster.name not in journal.clusters:
                journal.record(spares=(*journal.state.spares, cluster.name))
            shared.lock.notify_all()
        return True

    def _is_free(self, cluster: Cluster, gpus: Sequence[GpuState]) -> bool:
        running = {job_id for state in gpus for job_id in state.jobs}
        others = [
            (other.state.job_on_cluster, claim)
            for other, claim in self._shared.claims.items()
            if claim.cluster == cluster.name and other is not self._journal
        ]
        if not self._gpus_needed:
            return cluster.offer.is_pool or not others
        free = [state for state in gpus if not (state.other or state.jobs) and self._may_use(state.host, cluster)]
        promised = sum(claim.gpus for job_id, claim in others if job_id not in running)
        nodes = [
            structs.replace(cluster.offer.nodes[0], gpus=tuple(state.gpu for state in free if state.node == node))
            for node in {state.node for state in free}
        ]
        shapes = tuple(structs.replace(demand, cpus=0, memory_gib=0) for demand in self._demands)
        return len(free) - promised >= self._gpus_needed and not why_never_fits(shapes, self._task.num_nodes, nodes)

    def _may_use(self, host: str, cluster: Cluster) -> bool:
        wanted = names_on_head(self._queueing.hosts, cluster.offer.roster)
        excluded = names_on_head(self._queueing.exclude_hosts, cluster.offer.roster)
        return (not wanted or is_among(host, wanted)) and not is_among(host, excluded)

    @property
    def _gpus_needed(self) -> float:
        return min(demand.gpus for demand in self._demands) * self._task.num_nodes

    # New clusters

    def _require_pool_cluster(self, place: ManagedPlace) -> None:
        with self._shared.place_lock(place.first.infra):
            if next(self._clusters_at(place), None) is None:
                cluster = get_cluster(self._provision(place))
                if why := why_never_fits(self._demands, self._task.num_nodes, cluster.offer.nodes):
                    self._release(cluster.name)  # Each try would otherwise leave one more.
                    raise ResourcesUnavailableError(f"{place.first.infra}: {why}")

    def _provision(self, place: ManagedPlace) -> str:
        """Provisions a spare cluster, which has no job yet, and returns its name."""
        name, budget = self._reserve_name(place)
        idle = structs.replace(self._task, run=None, setup=None, workdir=None, file_mounts={}, bucket_mounts={})
        self._launch(idle, name, Launching(autostop=AUTODOWN, offers=place.offers, budget=budget))
        return name

    def _reserve_name(self, place: ManagedPlace) -> tuple[str, float | None]:
        """Records a new cluster as a spare, and returns its name and its share of the budget."""
        journal, shared = self._journal, self._shared
        with shared.lock:
            budget = None if place.first.is_pool else shared.share_of_budget(journal, place)
            name = name_for_cluster(journal, journal.state.clusters_made + 1)
            journal.record(spares=(*journal.state.spares, name), clusters_made=journal.state.clusters_made + 1)
            shared.provisioning[name] = Provisioning(place.first, budget)
        if not place.first.is_pool:
            shared.pass_turn(journal)  # The next point need not wait for these machines to boot.
        return name, budget

    # Submitting

    def _submit(self, name: str, place: ManagedPlace, budget: float | None) -> None:
        journal, order, task = self._journal, self._order, self._task
        if journal.state.cluster != name:
            spares = tuple(spare for spare in journal.state.spares if spare != name)
            is_new = name in self._shared.provisioning
            journal.record(cluster=name, spares=spares, clusters_made=journal.state.clusters_made + (not is_new))
        with self._shared.lock:
            self._shared.claims[journal] = ClusterClaim(name, self._gpus_needed)
        point = "" if journal.job_id == journal.first_job else f"-{journal.job_id}"
        submission, is_joining = f"{order.token}{point}-{journal.state.clusters_made}", self._is_joining(name)

        def record_intent(cluster: Cluster) -> None:
            # A cluster that is started for this job is terminated if the submission fails.
            journal.record(cluster_id=cluster.id, submission=submission if is_joining else None)

        launching = Launching(
            autostop=None if is_joining else AUTODOWN,
            may_provision=not is_joining,
            before_sending=record_intent,
            user=order.user,
            offers=place.offers,
            budget=budget,
            submission=submission,
            shell=self._shell(),
            git=order.git_states.get(task.workdir) if isinstance(task.workdir, str) else None,
        )
        with self._shared.place_lock(name):  # A host allows only a few sessions at once.
            job_id = self._launch(task, name, launching)
        journal.record(job_on_cluster=job_id, submission=None, offsets={}, seen_at=time.time())
        self._watch_at = max(self._watch_at, time.monotonic() + _WATCH_SECONDS)
        if not is_provisioned(name):
            journal.note(f"It is job {job_id} on your cluster {name}, and its results stay in that work folder.")

    def _launch(self, task: Task, name: str, launching: Launching) -> int | None:
        """Raises ResourcesUnavailableError, after letting go of the cluster, if another place should be tried."""
        # The cluster may be the user's, whose autostop the task must not change.
        task = structs.replace(task, resources=tuple(structs.replace(one, autostop=None) for one in task.resources))
        command = f"sky jobs launch (job {self._journal.job_id})"
        try:
            try:
                return launch(task, name, launching, self._queueing, command, self._journal).job_id
            finally:
                self._shared.provisioning.pop(name, None)
        except InvalidInputError:
            raise
        except SkyError as error:
            if name == self._journal.state.cluster and self._was_queued():
                return self._journal.state.job_on_cluster
            with suppress(SkyError):  # A cluster that is found off makes way for a new one.
                if not launching.may_provision and (cluster := find_cluster(name)):
                    self._shared.link(cluster).refreshed(since=time.monotonic())
            self._release(name)
            raise ResourcesUnavailableError(str(error)) from None

    def _was_queued(self) -> bool:
        """Whether the cluster has taken a submission whose reply was lost. The journal then names its job."""
        journal = self._journal
        if not journal.state.submission:
            return False
        confirm_submission(journal, self._shared.link(journal.cluster_of_job()))
        return journal.state.job_on_cluster is not None

    def _shell(self) -> ShellContext | None:
        """Returns the submitter's variables. A controller on another machine was given none."""
        if self._order.umask is None:
            return None
        variables = {os.fsencode(name): os.fsencode(value) for name, value in self._order.environment.items()}
        return ShellContext(variables, self._order.umask)

    @staticmethod
    def _is_joining(name: str) -> bool:
        """Whether the job joins the cluster as it is. If it were started anew, nothing would ever end it."""
        if not is_provisioned(name):
            return True
        cluster = find_cluster(name)
        return cluster is not None and cluster.status == ClusterStatus.UP and not cluster.runs_release_1
