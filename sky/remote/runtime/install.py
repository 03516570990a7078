"""Chooses a cluster's Python, installs the runtime on each host, and probes a host's GPUs."""

import os
import posixpath
import sys
from collections.abc import Sequence
from typing import overload

import msgspec
from msgspec import Struct

from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpus import Inventory
from sky.model.host_facts import PYTHON_MINORS, HostFacts, inventory_from
from sky.model.reporter import Reporter
from sky.remote.runtime import on_host
from sky.remote.runtime.layer import ArchiveMember, Layer, deliver, digest
from sky.remote.runtime.packages import packages_layer
from sky.remote.runtime.standalone import given_archive, python_layer
from sky.remote.runtime.survey import MACHINES, findings
from sky.transport.base import Completed, Transport

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_RAY_COMMAND = b'#!/bin/sh\nexec "${0%/*}/python" -I -m ray.scripts.scripts "$@"\n'
# A driver that is starting, or has lost a GPU, answers slowly.
_TIMEOUT_SECONDS = 180
_OLDEST_MINOR = 9
# These are the GPU probe's modules and their files, in the order in which they must be loaded.
_PROBE = {
    "sky.agent.gpus": "__init__.py",
    "sky.agent.gpus.tools": "tools.py",
    "sky.agent.gpus.amd": "amd.py",
    "sky.agent.gpus.nvidia": "nvidia.py",
    "__main__": "probe.py",
}


def host_code(*folders: str) -> dict[str, bytes]:
    """Returns sky's files that run on hosts, by their paths from "sky/" on."""
    paths = [os.path.join(_PACKAGE, "__init__.py")]
    for top in folders:
        for folder, subfolders, files in os.walk(os.path.join(_PACKAGE, top)):
            subfolders[:] = [name for name in subfolders if name != "__pycache__" and name[0] != "."]
            paths += (os.path.join(folder, name) for name in files if name[0] != ".")
    code = {}
    for path in sorted(paths):
        with open(path, "rb") as file:
            code["sky" + path.removeprefix(_PACKAGE)] = file.read()
    return code


def _client_code() -> dict[str, bytes]:
    code = {path: content for path, content in host_code("").items() if not path.startswith("sky/dashboard/")}
    beside = f"{os.path.dirname(_PACKAGE)}/templates"  # A wheel has them inside the package instead.
    for name in () if os.path.isdir(f"{_PACKAGE}/templates") else sorted(os.listdir(beside)):
        with open(f"{beside}/{name}", "rb") as file:
            code[f"sky/templates/{name}"] = file.read()
    return code


def environment_layer(minor: int, interpreter: str, packages: str, *, whole_client: bool = False) -> Layer:
    code = _client_code() if whole_client else host_code("model", "protocol", "common", "agent")
    site = f"lib/python3.{minor}/site-packages"
    settings = f"home = {posixpath.dirname(interpreter)}\ninclude-system-site-packages = false\n"
    members = [
        ArchiveMember("pyvenv.cfg", os.fsencode(settings)),
        ArchiveMember("bin/python", link_target=interpreter),
        ArchiveMember("bin/ray", _RAY_COMMAND, executable=True),
        ArchiveMember(f"{site}/packages.pth", f"../../../../{packages}\n".encode()),
        *(ArchiveMember(f"{site}/{name}", content) for name, content in code.items()),
    ]
    check = ("bin/python", "-I", "-m", "compileall", "-q", f"{site}/sky")
    return Layer(f"sky-{digest(members)}", "sky", lambda _: members, check)


class PythonChoice(Struct, frozen=True):
    """The Python of a whole cluster. Patch versions may differ between its hosts."""

    minor: int

    def __str__(self) -> str:
        return f"3.{self.minor}"


def choose_python(all_facts: Sequence[HostFacts]) -> PythonChoice:
    """Chooses the version that the fewest hosts lack. A tie goes to the client's own, which needs no download."""
    named = [facts for facts in all_facts if facts.requested_python and facts.usable_pythons]
    if len({facts.usable_pythons[0].minor for facts in named}) > 1:
        versions = ", ".join(f"3.{facts.usable_pythons[0].minor} on {facts.name}" for facts in named)
        raise InvalidInputError(
            f"Ray needs one version of Python on all hosts, but config.yaml names {versions}. "
            "Make the `python` settings agree, or remove them."
        )
    if named:
        return PythonChoice(named[0].usable_pythons[0].minor)

    def cost(minor: int) -> tuple[int, bool, int, int]:
        positions = [_position(facts, minor) for facts in all_facts]
        return positions.count(None), minor != sys.version_info.minor, sum(filter(None, positions)), minor

    best = min(PYTHON_MINORS, key=cost)
    if cost(best)[0] and (archive := given_archive()):
        return PythonChoice(archive.minor)
    return PythonChoice(best)


def install_runtime(
    transport: Transport, facts: HostFacts, choice: PythonChoice, reporter: Reporter, *, whole_client: bool = False
) -> str:
    """Sends the layers that the host lacks. Returns the path of the runtime's `python`. A `ray` lies beside it."""
    if errors := [finding for finding in findings(facts) if finding.level == "error"]:
        raise SkyError("\n".join(f"{facts.name}: {error.text} {error.remedy}" for error in errors))
    layers = _layers(facts, choice.minor, whole_client)
    for layer in layers:
        if layer.name not in facts.runtimes:
            deliver(transport, facts, layer, reporter)
    return f"{facts.root}/runtimes/{layers[-1].name}/bin/python"


def install_for_other_cpu(transport: Transport, facts: HostFacts, machine: str, reporter: Reporter) -> str:
    """Installs a runtime for a site's compute nodes through its login node, which cannot run it to check it."""
    if machine not in MACHINES:
        raise SkyError(f"The site's nodes have {machine} CPUs, for which Ray has no build. Choose another partition.")
    nodes = msgspec.structs.replace(facts, name=f"the site's {machine} nodes", machine=machine, pythons=())
    layers = _layers(nodes, choose_python([facts]).minor, whole_client=False)
    for layer in layers:
        if layer.name not in facts.runtimes:
            deliver(transport, facts, layer._replace(check=("true",)), reporter)
    return f"{facts.root}/runtimes/{layers[-1].name}/bin/python"


def _position(facts: HostFacts, minor: int) -> int | None:
    return next((place for place, python in enumerate(facts.usable_pythons) if python.minor == minor), None)


def _layers(facts: HostFacts, minor: int, whole_client: bool) -> list[Layer]:
    """Returns the runtime's layers. Each needs those before it."""
    layers = []
    position = _position(facts, minor)
    if position is None:
        layers.append(python_layer(facts, minor))
        interpreter = f"{facts.root}/runtimes/{layers[0].name}/bin/python3.{minor}"
    else:
        interpreter = facts.usable_pythons[position].path
    packages = packages_layer(facts, minor, interpreter, whole_client=whole_client)
    return [*layers, packages, environment_layer(minor, interpreter, packages.name, whole_client=whole_client)]


@overload
def probe_gpus(transport: Transport, facts: HostFacts, python: str) -> Inventory: ...
@overload
def probe_gpus(transport: Transport, facts: HostFacts, python: None = None) -> Inventory | None: ...
def probe_gpus(transport: Transport, facts: HostFacts, python: str | None = None) -> Inventory | None:
    """`python` is the runtime's. Without it the host's own is used, and None means that none will do."""
    if python:
        return _inventory(facts, _run_probe(transport, python))

    candidates = [(python.minor, python.path) for python in facts.pythons if python.minor >= _OLDEST_MINOR]
    for minor in PYTHON_MINORS:
        sent_earlier = (name for name in facts.runtimes if name.startswith(f"python-3.{minor}-{facts.machine}-"))
        candidates += ((minor, f"{facts.root}/runtimes/{name}/bin/python3.{minor}") for name in sent_earlier)
    if not candidates:
        return None
    minor, path = max(candidates, key=lambda candidate: min(candidate[0], PYTHON_MINORS[0]))

    done = _run_probe(transport, path)
    return None if done.exit_code != 0 and minor < PYTHON_MINORS[0] else _inventory(facts, done)


def _run_probe(transport: Transport, python: str) -> Completed:
    code = host_code("agent/gpus")
    sources = msgspec.json.encode({name: code[f"sky/agent/gpus/{file}"].decode() for name, file in _PROBE.items()})
    command = [python, "-I", "-S", "-B", "-c", on_host.source("probe_in_memory.py")]
    return transport.run(command, stdin=sources, timeout=_TIMEOUT_SECONDS)


def _inventory(facts: HostFacts, done: Completed) -> Inventory:
    try:
        return inventory_from(msgspec.json.decode(done.stdout))
    except msgspec.DecodeError as error:
        raise SkyError(
            f"{facts.name}: the GPU probe failed: {done.stderr.strip() or error}\n"
            "Declare the host's `accelerators` in config.yaml, which needs no probe."
        ) from error
