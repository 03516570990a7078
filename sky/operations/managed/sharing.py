"""What the jobs of one controller share: their clusters, the connections to those, and a sweep's budget.

A cluster that a controller provisioned is released once no job's journal names it. Other clusters are the user's.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from sky.common import interruption
from sky.model.cluster import Cluster, Offer
from sky.model.errors import ResourcesUnavailableError
from sky.model.managed import ManagedStatus
from sky.operations.clusters.cost import spent_on
from sky.operations.managed.journal import Journal, Order
from sky.operations.managed.places import ManagedPlace
from sky.operations.managed.watch import ClusterLink
from sky.state.lookup import clusters_named, find_cluster

_PROVISIONED = re.compile(r"job\d+-[0-9a-f]{1,4}-\d+")
_CANCEL_CHECK_SECONDS = 1.0
_HAND_ON_SECONDS = 10
_ALLOCATIONS_PER_SWEEP = 8
# A cluster terminates a little before its budget is spent, and what is left is too little for another.
_BUDGET_USED_UP = 0.85


class BudgetSpentError(Exception):
    """What is left of --max-cost is too little for another cluster."""


class SweepIsFullError(ResourcesUnavailableError):
    """The sweep has all the clusters that it may have at a place, so this point waits for one of them."""


def name_for_cluster(journal: Journal, number: int) -> str:
    return f"job{journal.job_id}-{journal.order.token[:4]}-{number}"


def is_provisioned(name: str) -> bool:
    """Whether a controller provisioned the cluster of this name."""
    return _PROVISIONED.fullmatch(name) is not None


class Provisioning(NamedTuple):
    """A cluster that is being provisioned, and so may have no record yet."""

    offer: Offer
    budget: float | None


class ClusterClaim(NamedTuple):
    """A job is about to be submitted to this cluster, or waits in its queue."""

    cluster: str
    gpus: float


class SharedClusters:
    """Hold `lock` while a decision depends on what other jobs have recorded, and never across a remote call."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.claims: dict[Journal, ClusterClaim] = {}
        self.provisioning: dict[str, Provisioning] = {}
        self.closed: set[str] = set()  # No job may join these clusters, since they are lost or being released.
        self._plans: dict[bytes, tuple[float, list[Offer]]] = {}
        self._sweeps: dict[str, list[Journal]] = {}  # The key is the order's token.
        self._holders: set[Journal] = set()  # These jobs have begun, and have not released their clusters.
        self._lines: dict[tuple[str, int], set[int]] = defaultdict(set)
        self._turns: dict[tuple[str, int], Journal] = {}
        self._links: dict[str, ClusterLink] = {}
        self._place_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def add(self, order: Order, journals: list[Journal]) -> None:
        with self.lock:
            self._sweeps[order.token] = journals
            self._holders.update(journal for journal in journals if journal.clusters)

    def remove(self, order: Order) -> None:
        with self.lock:
            self._holders.difference_update(self._sweeps.pop(order.token))

    def begin(self, journal: Journal) -> None:
        with self.lock:
            self._holders.add(journal)

    def end(self, journal: Journal) -> bool:
        """Returns whether the job was the last of its sweep to need any cluster."""
        with self.lock:
            self._holders.discard(journal)
            self.claims.pop(journal, None)
            sweep = self._sweeps[journal.order.token]
            return all(other.state.outcome and other not in self._holders for other in sweep)

    # Who holds what

    def holders_of(self, name: str, *, but: Journal | None = None) -> list[Journal]:
        with self.lock:
            return [journal for journal in self._holders if journal is not but and name in journal.clusters]

    def held_by_sweep(self, journal: Journal) -> set[str]:
        """Returns the clusters that were provisioned for this job, or for other points of its sweep."""
        with self.lock:
            held = {name for other in self._holders if other.order is journal.order for name in other.clusters}
        return set(filter(is_provisioned, held))

    def share_of_budget(self, journal: Journal, place: ManagedPlace) -> float | None:
        """Returns what a new cluster may cost. Raises if the job's sweep may have no more clusters at this place."""
        order, names = journal.order, self.held_by_sweep(journal)
        points = [other.state for other in self._sweeps[order.token]]
        held = [self.provisioning.get(name) or find_cluster(name) for name in names]
        most = order.queueing.max_parallel or (1 if place.first.paid else _ALLOCATIONS_PER_SWEEP)
        most = min(most, sum(point.outcome is None for point in points))
        if (free := most - sum(1 for cluster in held if cluster and place.has(cluster.offer))) <= 0:
            raise SweepIsFullError
        if (limit := order.max_cost) is None or not place.first.paid:
            return None
        # A cluster's cost reaches a journal only when it is released, which may be well after it has ended.
        ended = (one for name in names - self.provisioning.keys() for one in clusters_named(name) if one.ended_at)
        spent = sum(point.cost for point in points) + sum(map(spent_on, ended))
        if spent and spent >= _BUDGET_USED_UP * limit:
            raise BudgetSpentError(f"its budget of ${limit:.2f} is spent")
        left = limit - spent - sum(cluster.budget or 0 for cluster in held if cluster)
        if left <= (1 - _BUDGET_USED_UP) * limit / most:
            raise SweepIsFullError
        return left / free

    def await_successor(self, journal: Journal, name: str) -> None:
        """Gives the points of the job's sweep that still need machines a moment to take this cluster over."""

        def is_decided() -> bool:
            others = (other.state for other in self._sweeps[journal.order.token] if other is not journal)
            has_need = any(state.outcome is None and state.status != ManagedStatus.RUNNING for state in others)
            return not has_need or bool(self.holders_of(name, but=journal))

        with self.lock:
            self.lock.notify_all()
            self.lock.wait_for(is_decided, _HAND_ON_SECONDS)

    # Waiting

    def wait(self, seconds: float) -> None:
        """Waits until a job has taken or freed a cluster, for at most this long."""
        with self.lock:
            self.lock.wait(min(seconds, _CANCEL_CHECK_SECONDS))
        interruption.sleep(0)

    @contextmanager
    def turn(self, journal: Journal, *, may_wait: bool = True) -> Iterator[bool]:
        """The points of a sweep choose their places one at a time, in order. Yields whether this one may."""
        key = journal.order.token, journal.state.task
        line = self._lines[key]
        try:
            with self.lock:
                line.add(journal.job_id)
                while not (is_next := key not in self._turns and min(line) == journal.job_id) and may_wait:
                    self.wait(_CANCEL_CHECK_SECONDS)
                if is_next:
                    self._turns[key] = journal
            yield is_next
        finally:
            self.pass_turn(journal)

    def pass_turn(self, journal: Journal) -> None:
        key = journal.order.token, journal.state.task
        with self.lock:
            self._lines[key].discard(journal.job_id)
            if self._turns.get(key) is journal:
                del self._turns[key]
                self.lock.notify_all()

    def place_lock(self, infra: str) -> threading.Lock:
        """Only one job at a time may provision a pool's cluster, or all would provision their own."""
        with self.lock:
            return self._place_locks[infra]

    # Connections

    def link(self, cluster: Cluster) -> ClusterLink:
        with self.lock:
            if cluster.name not in self._links or self._links[cluster.name].cluster.id != cluster.id:
                self._links[cluster.name] = ClusterLink(cluster)
            return self._links[cluster.name]

    def disconnect(self, name: str) -> None:
        with self.lock:
            link = self._links.pop(name, None)
        if link:
            link.close()

    def cached_plan(self, key: bytes, seconds: float, plan: Callable[[], list[Offer]]) -> Sequence[Offer]:
        """Planning asks every host, so jobs with the same needs use one answer for a while."""
        with self.place_lock(key.hex()):
            now = time.monotonic()
            if key not in self._plans or now - self._plans[key][0] > seconds:
                self._plans[key] = now, plan()
            return self._plans[key][1]
