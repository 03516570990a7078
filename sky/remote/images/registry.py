"""Reads an image from its registry. The ORAS library does the logins, and reads those that `docker login` stored."""

import hashlib
import ipaddress
import logging
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import msgspec
import oras.auth
import oras.container
import oras.defaults
import oras.logger
import requests
from msgspec import Struct, field
from requests.adapters import HTTPAdapter
from urllib3 import Retry

from sky.model.errors import InvalidInputError, SkyError
from sky.model.images import (
    DIGEST,
    LOGIN_VARIABLES,
    Image,
    ImageLayer,
    ImageVariant,
    RegistryLogin,
    parse_image_name,
)

_HUB = oras.defaults.registry
_HUB_NAMES = (None, _HUB.index_name, _HUB.index_hostname, _HUB.default_v2_registry["host"])
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NETWORK_SECONDS = 10, 60  # A request may take the first to connect, and be silent for the second.
# A registry that limits its rate may ask for a wait of hours, which the user should hear of instead.
_RETRIES = Retry(
    3,
    connect=1,
    other=0,
    backoff_factor=0.3,
    status_forcelist=(500, 502, 503, 504),
    raise_on_status=False,
    respect_retry_after_header=False,
)
_LARGEST_DOCUMENT = 16 << 20
_MOST_LAYERS = 500
_BLOCK = 1 << 20
_Document = TypeVar("_Document")


class _Platform(Struct):
    architecture: str = ""
    os: str = "linux"


class _Descriptor(Struct):
    digest: str
    size: int
    platform: _Platform | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(DIGEST, self.digest):
            raise ValueError(f"{self.digest[:80]!r} is not a SHA-256 digest")


class _Manifest(Struct):
    """An image for one platform, or an index of such images."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class _RunSettings(Struct):
    env: list[str] | None = field(name="Env", default=None)
    user: str | None = field(name="User", default=None)
    entrypoint: list[str] | None = field(name="Entrypoint", default=None)


class _Configuration(_Platform):
    config: _RunSettings | None = None


class RegistryUnreachableError(SkyError):
    """The registry does not answer, as opposed to refusing."""


class Repository:
    """One image's place in a registry."""

    def __init__(self, image: str, login: RegistryLogin | None) -> None:
        self._image, self._name = image, parse_image_name(image)
        is_on_hub = self._name.registry in _HUB_NAMES
        self.host: str = _HUB.default_v2_registry["host"] if is_on_hub else str(self._name.registry)
        path = self._name.repository
        self._path = f"library/{path}" if is_on_hub and "/" not in path else path
        self._login_key: str = _HUB.index_server if is_on_hub else self.host
        # A password goes only to the registry that it was given for.
        server = login.server.partition("/")[0] if login and login.server else self._name.registry
        self._login = login if server == self._name.registry or (is_on_hub and server in _HUB_NAMES) else None
        self.scheme = "https"
        self._headers: dict[str, str] = {}
        self._session = requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(max_retries=_RETRIES))

    @property
    def is_on_this_machine(self) -> bool:
        return any(address.is_loopback for address in self._addresses())

    def pin(self) -> Image:
        """Returns what the image's tag names now."""
        name = self._name
        manifest, digest = self._document(f"manifests/{name.digest or name.tag or 'latest'}", name.digest, _Manifest)
        variants: dict[str, ImageVariant] = {}
        if manifest.manifests is None:
            variants |= self._variant(manifest, digest)
        for entry in manifest.manifests or ():
            machine = _machine_of(entry.platform) if entry.platform else None
            if machine and machine not in variants:
                variants |= self._variant(*self._document(f"manifests/{entry.digest}", entry.digest, _Manifest))
        if not variants:
            raise InvalidInputError(f"{self._image} has no image for Linux on x86-64 or aarch64. Name one that has.")
        return Image(self._image, digest, variants)

    def entrypoint(self, machine: str) -> list[str]:
        """Returns the entrypoint of the image for this CPU. It is empty if there is none, or no such image."""
        if (variant := self.pin().variants.get(machine)) is None:
            return []
        config = self._document(f"manifests/{variant.digest}", variant.digest, _Manifest)[0].config
        assert config is not None
        settings = self._document(f"blobs/{config.digest}", config.digest, _Configuration)[0].config
        return (settings and settings.entrypoint) or []

    def read(self, layer: ImageLayer) -> Iterator[bytes]:
        with self._explained(), self._get(f"blobs/{layer.digest}") as response:
            yield from response.iter_content(_BLOCK)

    def download_of(self, layer: ImageLayer) -> tuple[str, str | None] | None:
        """Returns a layer's URL, and a fresh Authorization header with which another machine can download it.

        Returns None if that header would be the user's password, which must stay on this machine.
        """
        self._headers = {}
        with self._explained():
            self._get(f"blobs/{layer.digest}").close()
        authorization = self._headers.get("Authorization")
        if authorization and not authorization.startswith("Bearer "):
            return None
        return self._url(f"blobs/{layer.digest}"), authorization

    def _variant(self, manifest: _Manifest, digest: str) -> dict[str, ImageVariant]:
        if manifest.config is None or not manifest.layers or len(manifest.layers) > _MOST_LAYERS:
            raise InvalidInputError(
                f"{self._image} is not an OCI or Docker image of 1 to {_MOST_LAYERS} layers. Push it again."
            )
        found, _ = self._document(f"blobs/{manifest.config.digest}", manifest.config.digest, _Configuration)
        settings, layers = found.config or _RunSettings(), (ImageLayer(one.digest, one.size) for one in manifest.layers)
        env = tuple(entry for entry in settings.env or () if "\0" not in entry)
        machine = _machine_of(found)
        return {machine: ImageVariant(digest, tuple(layers), env, settings.user or "")} if machine else {}

    def _document(self, path: str, digest: str | None, kind: type[_Document]) -> tuple[_Document, str]:
        content = b""
        with self._explained(), self._get(path) as response:
            for block in response.iter_content(_BLOCK):
                if len(content := content + block) > _LARGEST_DOCUMENT:
                    raise SkyError(
                        f"{self.host} describes {self._image} in over {_LARGEST_DOCUMENT >> 20} MB. Check the name."
                    )
        found = f"sha256:{hashlib.sha256(content).hexdigest()}"
        if digest not in (None, found):
            raise SkyError(f"What {self.host} sent for {self._image} does not match its digest. Push the image again.")
        try:
            return msgspec.json.decode(content, type=kind), found
        except msgspec.DecodeError as error:
            raise InvalidInputError(
                f"{self._image} is not an image that sky can read ({error}). Check the name."
            ) from None

    def _url(self, path: str) -> str:
        return f"{self.scheme}://{self.host}/v2/{self._path}/{path}"

    def _get(self, path: str) -> requests.Response:
        response = self._request(path)
        if response.status_code == 401:  # There is no token yet, or it has expired.
            response.close()
            self._headers = self._authenticate(response)
            response = self._request(path)
        if not response.ok:
            response.close()
            raise self._refusal(response)
        return response

    def _request(self, path: str) -> requests.Response:
        headers = {"Accept": ", ".join(_MANIFEST_TYPES), **self._headers}
        # An `auth` that does nothing keeps requests from replacing the header by an entry of ~/.netrc.
        get = partial(self._session.get, headers=headers, stream=True, timeout=_NETWORK_SECONDS, auth=lambda same: same)
        try:
            return get(self._url(path))
        except requests.exceptions.SSLError as error:
            # A lab's own registry often has no TLS. One that has a bad certificate is never used without it.
            addresses = self._addresses()
            is_private = bool(addresses) and all(address.is_private for address in addresses)
            if self.scheme == "http" or "CERTIFICATE_VERIFY_FAILED" in str(error) or not is_private:
                raise
        self.scheme = "http"
        return get(self._url(path))

    def _authenticate(self, challenge: requests.Response) -> dict[str, str]:
        is_basic = challenge.headers.get("WWW-Authenticate", "").lower().startswith("basic")
        # The library sets no time limit on its own requests.
        limited = {name: partial(getattr(self._session, name), timeout=_NETWORK_SECONDS) for name in ("get", "request")}
        backend: Any = oras.auth.get_auth_backend(
            "basic" if is_basic else "token", SimpleNamespace(**limited), insecure=self.scheme == "http"
        )
        oras.logger.logger.logger.setLevel(logging.CRITICAL)  # It would print advice about its own command line.
        # The library raises these if there is no login to answer with, or a stored one is damaged.
        with suppress(AttributeError, KeyError, ValueError):
            if self._login:
                backend.set_basic_auth(self._login.username, self._login.password)
            else:
                place = oras.container.Container(self._path)
                place.registry = self._login_key
                backend.load_configs(place)
        with suppress(AttributeError, ValueError):
            return dict(backend.authenticate_request(challenge, {})[0])
        return {}

    def _refusal(self, response: requests.Response) -> SkyError:
        status = response.status_code
        if status in (401, 403) and self._login:
            return InvalidInputError(
                f"{self.host} refuses {self._image} to {self._login.username}. "
                f"Check the image's name, {LOGIN_VARIABLES[0]} and {LOGIN_VARIABLES[1]}."
            )
        if status in (401, 403):
            return InvalidInputError(
                f"{self.host} has no public image {self._image}. Check the name. For a private one, "
                f"run `docker login`, or give --secret {LOGIN_VARIABLES[0]} and --secret {LOGIN_VARIABLES[1]}."
            )
        if status == 404:
            return InvalidInputError(
                f"{self.host} has no image {self._image}, or lacks a part of it. Check the name and the tag."
            )
        remedy = "Log in for a higher limit, or wait" if status == 429 else "Try again later"
        return RegistryUnreachableError(f"{self.host} answers {status} {response.reason} for {self._image}. {remedy}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise SkyError(
                    f"The certificate of {self.host} is not trusted. Set REQUESTS_CA_BUNDLE to its authority's file."
                ) from None
            cause = re.findall(r"\[Errno -?\d+\] ([\w ]+)|(timed out)", str(error))
            words = "".join(cause[-1]) if cause else type(error).__name__
            raise RegistryUnreachableError(
                f"Cannot read {self._image} from {self.host} ({words}). "
                "Check the name, and this machine's network or HTTPS_PROXY."
            ) from None

    def _addresses(self) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
        with suppress(OSError, ValueError):
            return [
                ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(self.host.partition(":")[0], None)
            ]
        return []


def _machine_of(platform: _Platform) -> str | None:
    return _MACHINES.get(platform.architecture) if platform.os == "linux" else None
