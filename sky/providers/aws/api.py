"""Calls to AWS through boto3, and what their errors mean for the user and for failover."""

import re
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError, ParamValidationError
from botocore.exceptions import ConnectionError as NoConnectionError

from sky.common.backoff import pauses
from sky.model.errors import SkyError
from sky.providers.aws.config import read_config
from sky.providers.cloud import polling
from sky.providers.cloud.provider import ApiError, Scope

Json = dict[str, Any]

_TRIES = 3
_TRIES_IF_THROTTLED = 10
_CONFIG = Config(retries={"mode": "standard", "total_max_attempts": 1}, connect_timeout=10)
# The Price List API allows a burst of 10 calls and then 5 a second, for all regions together.
_RATE_LIMITS = {"pricing": polling.RateLimit(per_second=4.8, burst=8)}
_session_lock = threading.Lock()  # Clients are thread-safe, but the session that makes them is not.

# These two error codes are sky's own, for failures where AWS gave none.
_UNANSWERED = "Unanswered"
_NO_CREDENTIALS = "NoCredentials"
_THROTTLED = ("RequestLimitExceeded", "Throttling", "ThrottlingException", "TooManyRequestsException")
_NO_CAPACITY = (
    *("InsufficientInstanceCapacity", "InsufficientCapacity", "UnfulfillableCapacity", "InsufficientHostCapacity"),
    "ReservationCapacityExceeded",
)
_DENIED = ("UnauthorizedOperation", "AccessDenied", "AccessDeniedException")
_BAD_CREDENTIALS = (
    *(_NO_CREDENTIALS, "InvalidClientTokenId", "UnrecognizedClientException", "SignatureDoesNotMatch"),
    *("ExpiredToken", "ExpiredTokenException", "RequestExpired"),
)
_FAULTS = (_UNANSWERED, "InternalError", "InternalFailure", "ServerInternal", "ServiceUnavailable", "Unavailable")
_QUOTAS = ("VcpuLimitExceeded", "InstanceLimitExceeded", "MaxSpotInstanceCountExceeded")
_ACCOUNT_LIMITS = ("PendingVerification", "SecurityGroupLimitExceeded", "VolumeLimitExceeded")
_LOG_IN = "Run `aws configure` or `aws sso login`, or set AWS_PROFILE."
_ENABLE_REGION = f"Enable the region for this account, or renew the credentials. {_LOG_IN}"


class _ErrorKind(NamedTuple):
    codes: tuple[str, ...]
    scope: Scope
    remedy: str = ""
    any_machine: bool = False


_ERROR_KINDS = (
    _ErrorKind((*_NO_CAPACITY, "Unsupported", "SpotMaxPriceTooLow", "InsufficientVolumeCapacity"), "zone"),
    _ErrorKind(("InsufficientFreeAddressesInSubnet",), "zone", any_machine=True),
    _ErrorKind(_QUOTAS, "region", "Ask for more in the Service Quotas console."),
    _ErrorKind(("AuthFailure",), "region", _ENABLE_REGION, any_machine=True),
    _ErrorKind((*_THROTTLED, *_FAULTS), "region", "Try again later.", any_machine=True),
    _ErrorKind(_ACCOUNT_LIMITS, "region", any_machine=True),
    _ErrorKind(_BAD_CREDENTIALS, "cloud", _LOG_IN, any_machine=True),
    _ErrorKind(("Blocked", "OptInRequired"), "cloud", any_machine=True),
    # With these codes the request itself is wrong, wherever it is sent.
    _ErrorKind(("InvalidParameterValue", "InvalidParameterCombination", "InvalidBlockDeviceMapping"), "cloud"),
)


class AwsError(ApiError):
    def __init__(self, code: str, detail: str, action: str, region: str) -> None:
        self.code = code
        self.is_denial = code in _DENIED
        self.tries = _TRIES_IF_THROTTLED if code in _THROTTLED else _TRIES if self.may_have_acted else 1
        if self.is_denial:
            # RunInstances needs several permissions, and AWS's message says which one was missing.
            named = re.search(r"to perform: ([\w-]+:\w+)", detail)
            message = (
                f"AWS denied the permission {named[1] if named else action} in {region}. "
                "Allow it for these credentials; docs/reference/aws.md lists all that sky needs."
            )
            # Organizations use service control policies to close whole regions.
            super().__init__(message, "region" if "service control policy" in detail else "cloud", any_machine=True)
        else:
            kind = next((kind for kind in _ERROR_KINDS if code in kind.codes), _ErrorKind((), "region"))
            message = f"{action} failed in {region} ({code}): {detail.rstrip('.')}. {kind.remedy}"
            has_no_quota = code in _QUOTAS and "limit of 0 " in detail
            super().__init__(message.rstrip(), kind.scope, any_machine=kind.any_machine, same_gpu=has_no_quota)

    @property
    def may_have_acted(self) -> bool:
        """Throttling counts too, because one of the earlier tries may have taken effect."""
        return self.code in (*_FAULTS, *_THROTTLED) or self.code.isdigit()

    @property
    def may_hide_earlier_call(self) -> bool:
        """A failure says nothing about an earlier call if AWS failed before it looked at the request."""
        return self.may_have_acted or self.code in (*_DENIED, *_BAD_CREDENTIALS, "AuthFailure")


class Api:
    """One AWS service in one region. Calls are retried where that helps, and fail only with AwsError."""

    def __init__(self, service: str, region: str) -> None:
        self.service = service
        self.region = region

    def call(self, operation: str, **parameters: Any) -> Json:
        return polling.retrying(lambda: self._call_once(operation, parameters))

    def list(self, operation: str, key: str, **parameters: Any) -> list[Any]:
        """Reads every page. A retry repeats only the page that failed."""
        items = []
        while True:
            page = self.call(operation, **parameters)
            items += page.get(key, ())
            if not page.get("NextToken"):
                return items
            parameters["NextToken"] = page["NextToken"]

    def call_unless(self, harmless: Container[str], operation: str, **parameters: Any) -> Json | None:
        """Returns None if the call fails with one of the `harmless` codes."""
        try:
            return self.call(operation, **parameters)
        except AwsError as error:
            if error.code not in harmless:
                raise
            return None

    def _call_once(self, operation: str, parameters: Json) -> Json:
        with self._translating(operation):
            client = self._client()  # The first takes a while to make, and calls would bunch up behind it.
            if limit := _RATE_LIMITS.get(self.service):
                limit.wait()
            reply: Json = getattr(client, operation)(**parameters)
        return reply

    def _client(self) -> Any:
        with _session_lock:
            return _client(_session(), self.service, self.region)

    @contextmanager
    def _translating(self, operation: str) -> Iterator[None]:
        action = f"{self.service.replace('-', '')}:{operation.title().replace('_', '')}"
        try:
            yield
        except ClientError as error:
            fault = error.response.get("Error", {})
            raise AwsError(fault.get("Code") or _UNANSWERED, fault.get("Message") or "", action, self.region) from None
        except (NoConnectionError, HTTPClientError) as error:
            raise AwsError(_UNANSWERED, str(error), action, self.region) from None
        except ParamValidationError as error:
            raise AwsError("InvalidParameterValue", str(error), action, self.region) from None
        except BotoCoreError as error:
            raise AwsError(_NO_CREDENTIALS, str(error), action, self.region) from None


def filters(**values: str | list[str]) -> list[Json]:
    return [
        {"Name": name.replace("_", "-"), "Values": [value] if isinstance(value, str) else value}
        for name, value in values.items()
    ]


def home_region() -> str:
    """The region to ask for facts that are the same in every region."""
    if regions := read_config().regions:
        return regions[0]
    try:
        return _session().region_name or "us-east-1"
    except BotoCoreError:
        return "us-east-1"  # The first call says what is wrong with the profile.


def enabled_regions() -> list[str]:
    return sorted(region["RegionName"] for region in Api("ec2", home_region()).call("describe_regions")["Regions"])


def account() -> str:
    return str(Api("sts", home_region()).call("get_caller_identity")["Account"])


def polls(seconds: float, awaited: str) -> Iterator[None]:
    """Yields at growing intervals, and raises if the caller has not left the loop after `seconds`."""
    yield from polling.polls(seconds, pauses(0.15, 4, factor=1.5))
    raise SkyError(f"Waited {seconds / 60:g} minutes for {awaited}. Look in the EC2 console, then try again.")


@cache
def _session() -> Any:
    return boto3.Session()


@cache
def _client(session: Any, service: str, region: str) -> Any:
    return session.client(service, region_name=region, config=_CONFIG)
