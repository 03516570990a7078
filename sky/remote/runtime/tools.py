"""Builds and sends the layer that holds pip and uv for jobs. Ray does not need it, so it travels while Ray starts."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import chain

import uv

from sky.model.cluster import Host
from sky.model.errors import SkyError
from sky.model.host_facts import HostFacts
from sky.model.reporter import Meter, Reporter
from sky.remote.parallel import try_each
from sky.remote.runtime.layer import (
    ArchiveMember,
    Layer,
    cached_folder,
    deliver,
    digest,
    file_member,
    folder_members,
)
from sky.remote.runtime.packages import fetch_wheels, fits, installed_distributions
from sky.transport.base import Transport
from sky.transport.connect import transport_to


def tools_layer(facts: HostFacts) -> Layer:
    pip, own_uv = installed_distributions(("pip", "uv"))

    def uv_program(reporter: Reporter) -> str:
        if fits(own_uv, facts):
            return uv.find_uv_bin()
        pins, platform = [f"uv=={own_uv.version}"], f"{facts.machine}-manylinux_2_17"
        name = f"uv-{own_uv.version}-{facts.machine}"
        with reporter.showing(Meter("Downloading uv for", facts.name)) as meter:
            return cached_folder(name, lambda to: fetch_wheels(meter, ["uv"], pins, platform, 11, to)) + "/bin/uv"

    def members(reporter: Reporter) -> Iterator[ArchiveMember]:
        return chain([file_member("uv", uv_program(reporter))], _pip_members())

    return Layer(f"tools-{facts.machine}-{digest(pip.version, own_uv.version)}", "pip and uv", members, ("true",))


def _pip_members() -> Iterator[ArchiveMember]:
    """pip is pure Python, so the client's copy runs on any host, however it was installed."""
    found = find_spec("pip")
    assert found is not None and found.origin is not None
    for member in folder_members(os.path.dirname(found.origin), lambda name: not name.endswith((".pyc", ".exe"))):
        yield member._replace(name=f"packages/pip/{member.name}")


def send_tools(transport: Transport, facts: HostFacts, reporter: Reporter) -> None:
    """A cluster works without the tools, so a failure is a warning."""
    try:
        layer = tools_layer(facts)
        if layer.name not in facts.runtimes:
            deliver(transport, facts, layer, reporter)
    except (SkyError, OSError) as error:
        reporter.warn(f"Jobs on {facts.name} get no pip or uv from sky until `sky stop` and `sky start`. {error}")


@contextmanager
def sending_tools(hosts: Sequence[Host], facts: Sequence[HostFacts], reporter: Reporter) -> Iterator[None]:
    """Sends the tools while the block runs, and waits for them at its end."""

    def send(index: int) -> None:
        send_tools(transport_to(hosts[index].login), facts[index], reporter)

    sender = threading.Thread(target=try_each, args=(send, range(len(hosts))), daemon=True)
    sender.start()
    yield
    sender.join()
