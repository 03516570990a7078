"""Calls to GCP: credentials, retries, and what errors mean for the user and for failover.

Each call has an `action`, which completes the sentence "GCP could not ...". The slow part of the SDK is in `compute`.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from typing import Any, TypeVar

import google.auth
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import Credentials
from google.auth.exceptions import GoogleAuthError, RefreshError
from google.auth.transport.requests import AuthorizedSession

from sky.providers.cloud import polling
from sky.providers.cloud.provider import ApiError, ProvisionError, Scope
from sky.providers.gcp.config import configured_project

T = TypeVar("T")

_THROTTLED = {"rateLimitExceeded", "userRateLimitExceeded", "RATE_LIMIT_EXCEEDED", "RESOURCE_OPERATION_RATE_EXCEEDED"}
_DENIED = {"SERVICE_ACCOUNT_ACCESS_DENIED", "PERMISSIONS_ERROR", "PERMISSION_DENIED"}
_BUSY = {"resourceNotReady", "RESOURCE_NOT_READY"}
_NO_CAPACITY = ("ZONE_RESOURCE_POOL_EXHAUSTED", "RESOURCE_POOL_EXHAUSTED", "insufficientCapacity")
BULK_SUMMARY = "VM_MIN_COUNT_NOT_REACHED"  # A bulk insert adds this code to any failure, whatever its cause.
_SKUS = "v1/services/6F81-5844-456A/skus"  # This is Compute Engine's service id.
_CLOSED_LOCATION = re.compile(r"Location \S+ is not found|Permission denied on 'locations/")
_PERMISSION = re.compile(r"\b(?:compute|iam|serviceusage)\.[a-zA-Z]+\.(?!com\b)[a-zA-Z]+\b")
_ZONAL_RESOURCE = re.compile(r"machine ?type|accelerator|disk ?type|\bzone\b", re.IGNORECASE)

TIMEOUT = 60
_TRIES_IF_ANSWERED = 9  # These tries take about a minute, which is the period of GCP's rate quotas.
_TRIES_IF_UNANSWERED = 3


class GcpError(ApiError):
    def __init__(
        self,
        message: str,
        scope: Scope = "cloud",
        *,
        status: int | None,
        codes: Collection[str],
        any_machine: bool = False,
        same_gpu: bool = False,
        is_denial: bool = False,
    ) -> None:
        super().__init__(message, scope, any_machine=any_machine, same_gpu=same_gpu)
        self.codes = codes
        self.status = status  # This is the HTTP status, or None if there was no answer.
        self.is_denial = is_denial
        self.is_throttling = _is_throttling(status, codes)
        if self.is_throttling or self.may_have_acted or not _BUSY.isdisjoint(codes):
            self.tries = _TRIES_IF_ANSWERED if status else _TRIES_IF_UNANSWERED

    @property
    def may_have_acted(self) -> bool:
        return self.status is None or (self.status >= 500 and not _lacks_capacity(self.codes))


def explain(action: str, status: int | None, codes: Collection[str], detail: str) -> GcpError:
    """Makes the error for a failed call. `codes` are an operation's error codes, or a reply's reasons."""
    detail = detail.strip().rstrip(".")
    error = partial(GcpError, status=status, codes=codes)
    if status is None:
        text = f"GCP did not answer the request to {action}: {detail}. Check the network, then retry."
        return error(text, any_machine=True)
    if _is_throttling(status, codes):
        return error(f"GCP kept throttling the request to {action}: {detail}. Retry later.", "region", any_machine=True)
    if "QUOTA_EXCEEDED" in codes or "quotaExceeded" in codes or re.search(r"Quota '\w+' exceeded", detail):
        text = f"GCP has too little quota to {action}: {detail}. Ask for more under IAM & Admin, Quotas."
        has_no_gpu_quota = re.search(r"GPUS\w*' exceeded\.\s+Limit: 0\.0", detail) is not None
        return error(
            text, "cloud" if re.search("ALL_REGIONS|globally", detail) else "region", same_gpu=has_no_gpu_quota
        )
    if _CLOSED_LOCATION.search(detail):
        return error(f"The project may not use this zone: {detail}.", "zone", any_machine=True)
    if "LOCATION_POLICY_VIOLATED" in codes or "resourceLocations" in detail:
        return error(f"A policy forbids this region: {detail}. Set gcp.regions.", "region", any_machine=True)
    if "accessNotConfigured" in codes or "SERVICE_DISABLED" in codes:
        return error(f"An API that is needed to {action} is not enabled: {detail}.", any_machine=True, is_denial=True)
    if status == 401:
        text = f"GCP refused the credentials: {detail}. Run `gcloud auth application-default login`."
        return error(text, any_machine=True)
    if status == 403 or not _DENIED.isdisjoint(codes) or re.search(r"Required '\S+' permission", detail):
        text = f"GCP denied {_denied_permission(codes, detail)} to {action}: {detail}."
        return error(f"{text} docs/reference/gcp.md lists the permissions to grant.", any_machine=True, is_denial=True)
    if _lacks_capacity(codes):
        return error(f"GCP has no capacity to {action}: {detail}.", "zone")
    text = f"GCP could not {action}: {detail}."
    if "subnetwork" in detail.lower():
        return error(text, "region", any_machine=True)
    return error(text, "zone" if status >= 500 or _ZONAL_RESOURCE.search(detail) else "cloud")


def _lacks_capacity(codes: Collection[str]) -> bool:
    return any(code.startswith(_NO_CAPACITY) for code in codes) or set(codes) == {BULK_SUMMARY}


def _is_throttling(status: int | None, codes: Collection[str]) -> bool:
    return status == 429 or not _THROTTLED.isdisjoint(codes)


def _denied_permission(codes: Collection[str], detail: str) -> str:
    if names := dict.fromkeys(_PERMISSION.findall(detail)):
        return f"the permission {', '.join(names)}"
    return "the permission iam.serviceAccounts.actAs" if "SERVICE_ACCOUNT_ACCESS_DENIED" in codes else "permission"


def credentials() -> Credentials:
    return _default_credentials(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))[0]


def project() -> str:
    found = configured_project() or _default_credentials(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"))[1]
    if not found:
        raise ProvisionError("No GCP project is chosen. Set gcp.project in config.yaml.", any_machine=True)
    return found


def endpoint(service: str) -> str:
    """Returns a service's scheme and host. gcloud's variable overrides them, and may end in the API's path."""
    url = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", f"https://{service}.googleapis.com")
    return url.rstrip("/").removesuffix(f"/{service}/v1")


def call(action: str, request: Callable[[], T]) -> T:
    """Repeats `request` while its failure is transient, so it must be safe to repeat."""
    return polling.retrying(lambda: call_once(action, request))


def call_if_found(action: str, request: Callable[[], T]) -> T | None:
    try:
        return call(action, request)
    except GcpError as error:
        if error.status != 404:
            raise
        return None


def call_json(action: str, method: str, service: str, path: str, **options: Any) -> dict[str, Any]:
    """Calls a REST API directly, for the APIs that google-cloud-compute does not cover."""

    def request() -> dict[str, Any]:
        session: Any = AuthorizedSession(credentials())  # type: ignore[no-untyped-call]
        with session:
            response = session.request(method, f"{endpoint(service)}/{path}", timeout=TIMEOUT, **options)
        if response.status_code >= 400:
            raise from_http_response(response)  # type: ignore[no-untyped-call]
        return dict(response.json())

    return call(action, request)


def pages(action: str, path: str, **query: str) -> Iterator[dict[str, Any]]:
    """Yields each page of a listing of Compute Engine. Plain JSON is read much faster than the SDK's messages."""
    while True:
        yield (page := call_json(action, "GET", "compute", f"compute/v1/{path}", params=query))
        if not page.get("nextPageToken"):
            return
        query["pageToken"] = page["nextPageToken"]


def across_zones(project: str, kind: str, condition: str, silent: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each resource of a kind, such as "instances", with its zone. Zones that do not answer join `silent`."""
    query = {"returnPartialSuccess": "true"} | ({"filter": condition} if condition else {})
    for page in pages(f"list the {kind}", f"projects/{project}/aggregated/{kind}", **query):
        silent.update(scope.rpartition("/")[2] for scope in page.get("unreachables", ()))
        for scope, found in page.get("items", {}).items():
            zone = scope.rpartition("/")[2]
            if found.get("warning", {}).get("code") == "UNREACHABLE":
                silent.add(zone)
            yield from ((zone, item) for item in found.get(kind, ()))


def price_page(size: int, token: str | None = None) -> dict[str, Any]:
    query = {"currencyCode": "USD", "pageSize": size, "pageToken": token}
    return call_json("read prices", "GET", "cloudbilling", _SKUS, params=query)


def call_once(action: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except GoogleAPICallError as error:
        reasons = [part.get("reason", "") for part in (*error.errors, *error.details) if isinstance(part, dict)]
        detail = error.message.split(": ", 1)[-1]  # The message starts with the method and the URL.
        raise explain(action, int(error.code or 500), reasons, detail) from error
    except RefreshError as error:
        raise explain(action, 503 if error.retryable else 401, (), str(error.args[0])) from error
    except (GoogleAuthError, OSError) as error:  # All errors of `requests` are OSErrors.
        raise explain(action, None, (), str(error)) from error


@cache
def _default_credentials(key_file: str | None) -> tuple[Credentials, str | None]:
    try:
        found: tuple[Credentials, str | None] = google.auth.default(
            scopes=["https://www.googleapis.com/auth/cloud-platform"]
        )
    except GoogleAuthError as error:
        cause = f"The GCP credentials in {key_file} cannot be read ({error.args[0]})" if key_file else None
        raise ProvisionError(
            f"{cause or 'No GCP credentials were found'}. Run `gcloud auth application-default login`, "
            "or set GOOGLE_APPLICATION_CREDENTIALS to a service account's key file.",
            any_machine=True,
        ) from error
    return found
