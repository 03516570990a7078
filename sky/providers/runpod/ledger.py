"""What has been requested from RunPod for a cluster.

RunPod has no idempotency token, so an intent is the unique name of what is being created. While one is open, nothing
more is created: the name is looked for until it appears, or until `CONSISTENCY_SECONDS` have passed without it.
"""

import time
from itertools import repeat
from typing import Any, Literal

from msgspec import Struct

from sky.model.cluster import Cluster
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.providers.cloud.ledger import Ledger
from sky.providers.cloud.polling import polls
from sky.providers.runpod import api
from sky.providers.runpod.api import Named, RentedPod, RunpodError

Kind = Literal["pods", "clusters", "registries", "network-volumes"]  # These are the API's collections.

CONSISTENCY_SECONDS = 300.0  # For this long after a create, RunPod's reads may not show what it made.
PATIENCE_SECONDS = 60.0  # One command looks for an unanswered create for this long.


class PodIntent(Struct, frozen=True):
    kind: Kind
    name: str


class RunpodState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    asked_at: float = 0  # The latest create was sent at this time.
    intent: PodIntent | None = None
    ids: dict[Kind, tuple[str, ...]] = {}  # These were created for the cluster. The head is the first of the pods.
    key: str | None = None  # This is the fingerprint of the API key that last saw them.
    has_given_up: bool = False  # A create was never answered, and what it made was never listed.

    @property
    def reads_may_be_stale(self) -> bool:
        return time.time() < self.asked_at + CONSISTENCY_SECONDS


class RunpodLedger(Ledger[RunpodState]):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, RunpodState)

    def ids(self, kind: Kind) -> tuple[str, ...]:
        return self.state.ids.get(kind, ())

    def record(self, kind: Kind, ids: tuple[str, ...]) -> None:
        self.change(intent=None, ids=self.state.ids | {kind: ids})

    def close(self, name: str) -> None:
        self.change(intent=None)

    def create(self, action: str, kind: Kind, body: dict[str, Any], reporter: Reporter) -> str:
        """Creates one thing at most, and returns its id. No intent may be open."""
        earlier = self.ids(kind)
        self.change(intent=PodIntent(kind, body["name"]), asked_at=time.time(), key=api.key_fingerprint())
        try:
            with self.sending(body["name"], is_repeat=False):
                self.record(kind, (*earlier, api.create(action, kind, body).id))
        except RunpodError as error:
            if self.state.intent:
                self.change(asked_at=time.time())  # The call itself may have taken minutes.
            self.resolve(reporter, f"{error} ")
            if self.ids(kind) == earlier:
                raise
        return self.ids(kind)[-1]

    def resolve(self, reporter: Reporter, cause: str = "") -> None:
        """Closes the intent if one is open, or raises. Afterwards what it created is recorded, or there is nothing."""
        if (intent := self.state.intent) is None:
            return None
        reporter.step(f"Finding out whether RunPod has created {intent.name}")
        for _ in polls(PATIENCE_SECONDS, repeat(3)):
            may_be_stale = self.state.reads_may_be_stale
            if found := [each.id for each in api.list_all(intent.kind, Named) if each.name == intent.name]:
                return self.record(intent.kind, (*self.ids(intent.kind), found[0]))
            if not may_be_stale:
                self._require_same_key()
                return self._give_up(intent, reporter)
        until = time.strftime("%H:%M", time.localtime(self.state.asked_at + CONSISTENCY_SECONDS + 60))
        raise SkyError(
            f"{cause}RunPod has not said whether it created {intent.name}, and does not list it yet. "
            f"So that nothing is rented twice, sky waits for it until {until}. Try again then."
        )

    def _give_up(self, intent: PodIntent, reporter: Reporter) -> None:
        self.change(intent=None, has_given_up=True)
        outlook = {
            "pods": " Should it still appear, it ends itself at its boot deadline, or at your next launch on RunPod.",
            "clusters": " Should it still appear, it runs until your next launch on RunPod, so check RunPod's console.",
        }
        reporter.warn(f"RunPod never listed {intent.name}, so it counts as not created.{outlook.get(intent.kind, '')}")

    def pods(self) -> list[RentedPod]:
        """The recorded pods that have not ended, with the head first."""
        listed = {pod.id: pod for pod in api.list_pods()} if len(self.ids("pods")) > 1 else {}
        found = [listed.get(pod_id) or api.find_pod(pod_id) for pod_id in self.ids("pods")]
        if found and not any(found):
            self._require_same_key()
        return [pod for pod in found if pod and pod.status != "TERMINATED"]

    def adopt_key(self) -> None:
        """Records the present key, once it has been seen to reach the cluster's pods."""
        if self.state.key != (present := api.key_fingerprint()):
            self.change(key=present)

    def _require_same_key(self) -> None:
        """Another account's key finds nothing, which must not be read as the cluster's end."""
        if self.state.key not in (None, api.key_fingerprint()):
            name = self.cluster.name
            raise SkyError(
                f"This RunPod key finds no pod of {name}, which another key created. Switch back to that key. "
                f"If RunPod's console shows that the pods have ended, `sky down -p {name}` forgets them."
            )
