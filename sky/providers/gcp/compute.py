"""Compute Engine's clients and operations. This part of the SDK takes seconds to load.

Every change is an operation that finishes later. A create is sent under an intent, by whose request id its operation
can be found again if the reply is lost.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import repeat
from typing import Any

from google.cloud import compute_v1 as gce

from sky.providers.cloud import polling
from sky.providers.gcp import api
from sky.providers.gcp.api import GcpError, explain
from sky.providers.gcp.ledger import GcpLedger, Intent

# The SDK would retry some calls for ten minutes. `api.call` decides about retries instead.
NO_RETRY: dict[str, Any] = {"retry": None, "timeout": api.TIMEOUT}
_OPERATION_SECONDS = 40 * 60
_WAIT_TIMEOUT = 150  # The server holds a wait for up to two minutes.


class Compute:
    def __init__(self, project: str | None = None) -> None:
        self.project = project or api.project()
        self._options: dict[str, Any] = {
            "credentials": api.credentials(),
            "client_options": {"api_endpoint": api.endpoint("compute")},
        }

    @cached_property
    def instances(self) -> gce.InstancesClient:
        return gce.InstancesClient(**self._options)

    @cached_property
    def firewalls(self) -> gce.FirewallsClient:
        return gce.FirewallsClient(**self._options)

    @cached_property
    def images(self) -> gce.ImagesClient:
        return gce.ImagesClient(**self._options)

    @cached_property
    def resource_policies(self) -> gce.ResourcePoliciesClient:
        return gce.ResourcePoliciesClient(**self._options)

    @cached_property
    def _region_operations(self) -> gce.RegionOperationsClient:
        return gce.RegionOperationsClient(**self._options)

    @cached_property
    def _zone_operations(self) -> gce.ZoneOperationsClient:
        return gce.ZoneOperationsClient(**self._options)

    @cached_property
    def _global_operations(self) -> gce.GlobalOperationsClient:
        return gce.GlobalOperationsClient(**self._options)

    def nodes(self, zone: str, names: list[str]) -> dict[str, gce.Instance]:
        """Returns the named instances that exist, in order.

        A listing may be stale, so each one that it lacks is looked up.
        """
        request = gce.ListInstancesRequest(project=self.project, zone=zone, filter=f'name eq "{"|".join(names)}"')
        listing = api.call(f"list the instances in {zone}", lambda: list(self.instances.list(request, **NO_RETRY)))
        listed = {instance.name: instance for instance in listing}
        found = {name: listed.get(name) or self._node(zone, name) for name in names}
        return {name: instance for name, instance in found.items() if instance is not None}

    def operations(self, zone: str | None, condition: str) -> list[gce.Operation]:
        client, place = self._operations_in(zone)
        return api.call("list operations", lambda: list(client.list(place | {"filter": condition}, **NO_RETRY)))

    def wait(self, action: str, operation: gce.Operation) -> GcpError | None:
        """Waits for an operation and returns its failure, if any. It raises only if the outcome is unknown."""
        client, place = self._operations_in(operation.zone.rpartition("/")[2], operation.region.rpartition("/")[2])
        request = place | {"operation": operation.name}
        for _ in polling.polls(_OPERATION_SECONDS, repeat(0.5)):
            if not _is_done(operation):
                operation = api.call(action, lambda: client.wait(request, retry=None, timeout=_WAIT_TIMEOUT))
            if _is_done(operation):
                return _failure_of(action, operation)
        raise explain(action, 504, (), f"it was still at work after {_OPERATION_SECONDS // 60} minutes")

    def run_all(self, requests: Mapping[str, Callable[[], gce.Operation]]) -> None:
        """Runs operations in parallel, each keyed by its action. A resource that is already gone is not a failure."""
        failures: list[GcpError] = []
        started = {}
        for action, request in requests.items():
            try:
                started[action] = api.call_if_found(action, request)
            except GcpError as error:
                failures.append(error)
        for action, operation in started.items():
            if operation is not None and (failure := self.wait(action, operation)) and failure.status != 404:
                failures.append(failure)
        if failures:
            raise failures[0]

    def start_create(
        self, ledger: GcpLedger, name: str, zone: str | None, action: str, request: Callable[[str], gce.Operation]
    ) -> gce.Operation:
        """Calls `request` with the request id of the intent `name`, which stays open until `finish_create`."""

        def attempt() -> gce.Operation:
            is_repeat = name in ledger.state.intents
            request_id = ledger.open(name, self.project, zone)
            with ledger.sending(name, is_repeat=is_repeat):
                return api.call_once(action, lambda: request(request_id))

        return api.call(action, attempt)

    def finish_create(self, ledger: GcpLedger, name: str, action: str, operation: gce.Operation) -> GcpError | None:
        failure = self.wait(action, operation)
        ledger.close(name)
        return failure

    def _node(self, zone: str, name: str) -> gce.Instance | None:
        request = gce.GetInstanceRequest(project=self.project, zone=zone, instance=name)
        return api.call_if_found(f"look up {name}", lambda: self.instances.get(request, **NO_RETRY))

    def _operations_in(self, zone: str | None, region: str = "") -> tuple[Any, dict[str, str]]:
        """Returns the client for zonal, regional or global operations, and the fields that its requests need."""
        if zone:
            return self._zone_operations, {"project": self.project, "zone": zone}
        if region:
            return self._region_operations, {"project": self.project, "region": region}
        return self._global_operations, {"project": self.project}


def finish_arrived_creates(ledger: GcpLedger) -> None:
    """Closes each intent that reached GCP, once it is done. The others stay open, so that a repeat reuses their ids."""
    for name, intent in ledger.state.intents.items():
        if operations := _operations_of(intent):
            for operation in operations:
                Compute(intent.project).wait(f"create {name}", operation)
            ledger.close(name)


def resolve_intents(ledger: GcpLedger) -> None:
    """Waits until every intent has finished or can no longer arrive. Afterwards no more resources can appear."""
    while ledger.state.intents:
        overdue = [name for name, intent in ledger.state.intents.items() if not intent.may_still_arrive]
        finish_arrived_creates(ledger)
        for name in overdue:
            ledger.close(name)
        if ledger.state.intents:
            polling.sleep(1)


def is_in_progress(intent: Intent) -> bool:
    may_still_arrive = intent.may_still_arrive  # This is read first, since the request may arrive during the listing.
    operations = _operations_of(intent)
    return not all(map(_is_done, operations)) if operations else may_still_arrive


def _operations_of(intent: Intent) -> list[gce.Operation]:
    return Compute(intent.project).operations(intent.zone, f'clientOperationId = "{intent.request_id}"')


def _is_done(operation: gce.Operation) -> bool:
    return bool(operation.status == gce.Operation.Status.DONE)


def _failure_of(action: str, operation: gce.Operation) -> GcpError | None:
    if not (errors := operation.error.errors):
        return None
    status = operation.http_error_status_code or 400
    if (causes := [error for error in errors if error.code != api.BULK_SUMMARY]) and len(causes) < len(errors):
        # The status is the summary's, and says nothing of the cause.
        status = 500 if any(error.code == "INTERNAL_ERROR" for error in causes) else 400
    detail = " ".join(dict.fromkeys(error.message for error in causes or errors))
    return explain(action, status, [error.code for error in causes or errors], detail)
