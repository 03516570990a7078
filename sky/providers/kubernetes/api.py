"""Calls the Kubernetes API through kubectl, which knows every kind of login."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import DecodeError, Struct, json

from sky.model.cluster import Namespace
from sky.model.errors import HostUnreachableError, InvalidInputError
from sky.providers.cloud.polling import retrying
from sky.providers.cloud.provider import ApiError
from sky.transport.kubectl_command import complaint_in, kubectl_argv, remedy_for, require_kubectl

T = TypeVar("T")

_REQUEST_SECONDS = 20
_COMMAND_SECONDS = 180  # A login may wait for the user at a browser.
_TRANSIENT = r"TooManyRequests|ServiceUnavailable|\(InternalError\)|\(Conflict\)|etcdserver|connection reset|: EOF"


class KubernetesError(ApiError):
    """A call failed. `complaint` is what kubectl said."""

    def __init__(self, namespace: Namespace, action: str, output: str) -> None:
        self.complaint = re.sub(r'error when creating "STDIN": ', "", complaint_in(output))
        message = f"Cannot {action} in {namespace.context}: {self.complaint}. {remedy_for(namespace, output)}"
        super().__init__(message.strip(), any_machine=True)
        self.tries = 4 if re.search(_TRANSIENT, output) else 1

    @property
    def is_forbidden(self) -> bool:
        return "(Forbidden)" in self.complaint


class _Listing(Struct, Generic[T]):
    items: list[T]


class KubernetesApi:
    """Each call may be repeated, and is if it fails for a reason that may pass."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace

    def find(self, resource: str, kind: type[T], *selectors: str) -> list[T]:
        output = self._call(f"list {resource}", "get", resource, *selectors, "--output=json")
        return json.decode(output, type=_Listing[kind]).items  # type: ignore[valid-type]

    def find_if_allowed(self, resource: str, kind: type[T], *selectors: str) -> list[T] | None:
        try:
            return self.find(resource, kind, *selectors)
        except KubernetesError as error:
            if error.is_forbidden:
                return None
            raise

    def get(self, resource: str, name: str, kind: type[T]) -> T | None:
        output = self._call(f"read {resource}/{name}", "get", resource, name, "--ignore-not-found", "--output=json")
        return json.decode(output, type=kind) if output.strip() else None

    def create(self, manifests: Sequence[Mapping[str, Any]], *, action: str) -> None:
        """Objects that exist already are left as they are."""
        documents = b"\n".join(map(json.encode, manifests))  # For a List, kubectl would fetch the whole schema.
        self._call(action, "create", "--filename=-", stdin=documents, harmless="(AlreadyExists)")

    def try_out(self, manifest: Mapping[str, Any], kind: type[T]) -> T:
        """Returns the object as the server would store it, and creates nothing."""
        arguments = ("create", "--filename=-", "--dry-run=server", "--output=json")
        return json.decode(self._call("check an object", *arguments, stdin=json.encode(manifest)), type=kind)

    def patch(self, resource: str, name: str, changes: Mapping[str, Any]) -> None:
        patch = f"--patch={json.encode(changes).decode()}"
        self._call(f"change {resource}/{name}", "patch", resource, name, "--type=merge", patch)

    def delete(self, resource: str, *arguments: str) -> None:
        """Does not wait for the objects to go."""
        self._call(f"delete {resource}", "delete", resource, *arguments, "--ignore-not-found", "--wait=false")

    def may(self, verb: str, resource: str) -> bool:
        resource, _, part = resource.partition("/")
        arguments = ("auth", "can-i", verb, resource, f"--subresource={part}")
        done = self._run("ask for permissions", arguments, b"")
        if not done.stdout.startswith((b"yes", b"no")):
            raise KubernetesError(self.namespace, "ask for permissions", done.stderr.decode(errors="replace"))
        return done.stdout.startswith(b"yes")

    def _call(self, action: str, *arguments: str, stdin: bytes = b"", harmless: str | None = None) -> bytes:
        def call() -> bytes:
            done = self._run(action, arguments, stdin)
            lines = done.stderr.decode(errors="replace").splitlines()
            errors = [line for line in lines if not line.startswith("Warning:")]
            serious = [line for line in errors if not (harmless and harmless in line)]
            if done.returncode != 0 and (serious or not errors):
                # kubectl complains once for each object, and the first complaint stands for them all.
                first = re.split(r"\n(?=Error from server)", "\n".join(serious))[0]
                raise KubernetesError(self.namespace, action, first)
            return done.stdout

        return retrying(call)

    def _run(self, action: str, arguments: Sequence[str], stdin: bytes) -> "subprocess.CompletedProcess[bytes]":
        argv = kubectl_argv(self.namespace, f"--request-timeout={_REQUEST_SECONDS}s", *arguments)
        try:
            return subprocess.run(argv, input=stdin, capture_output=True, timeout=_COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            raise KubernetesError(self.namespace, action, f"timeout after {_COMMAND_SECONDS} s") from None


class Context(NamedTuple):
    namespace: str
    server: str


class Kubeconfig(NamedTuple):
    files: tuple[str, ...]
    current: str
    contexts: dict[str, Context]


def kubeconfig_files() -> tuple[str, ...]:
    named = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    return tuple(os.path.abspath(path) for path in named.split(os.pathsep) if os.path.isfile(path))


def read_kubeconfig(files: Sequence[str] = ()) -> Kubeconfig:
    """Reads these files, or else the user's present ones. Nothing is contacted."""
    try:
        kubectl = require_kubectl()
    except HostUnreachableError as error:
        raise InvalidInputError(str(error)) from None
    files = tuple(filter(os.path.exists, files)) or kubeconfig_files()
    if not files:
        raise InvalidInputError("There is no kubeconfig. Put yours at ~/.kube/config, or name it in KUBECONFIG.")
    environment = os.environ | {"KUBECONFIG": os.pathsep.join(files)}
    command = [kubectl, "config", "view", "--output=json"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    try:
        view = json.decode(done.stdout)
    except DecodeError:
        complaint = complaint_in(done.stderr.decode(errors="replace"))
        raise InvalidInputError(f"kubectl cannot read your kubeconfig: {complaint}. Correct that file.") from None
    servers = {entry["name"]: entry["cluster"].get("server", "") for entry in view.get("clusters") or ()}
    contexts = {
        entry["name"]: Context(
            entry["context"].get("namespace") or "default", servers.get(entry["context"]["cluster"], "")
        )
        for entry in view.get("contexts") or ()
    }
    return Kubeconfig(tuple(files), view.get("current-context", ""), contexts)
