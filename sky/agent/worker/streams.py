"""Serves the streams that a client opens to this node: forwarded ports, shells and jobs' consoles."""

import ipaddress
import os
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil

from sky.agent.console.plan import console_address, is_own
from sky.agent.layout import NodeFolder
from sky.agent.messages import RankId
from sky.agent.rank_files import RankFiles, find_all, read_record
from sky.agent.rpc import Handlers, spawn
from sky.agent.worker.environment import LoginEnvironment
from sky.agent.worker.shells import JobShells, serve_shell
from sky.agent.worker.usage_samples import process_trees
from sky.model.errors import ClusterNotUpError
from sky.protocol.node_config import NodeConfig
from sky.protocol.streams import (
    Attach,
    Deliver,
    Events,
    FindPort,
    Link,
    ListPorts,
    OpenConsole,
    Opened,
    Opening,
    OpenPort,
    PortFound,
    Ports,
    Stream,
    splice,
)
from sky.protocol.wire import Wire

_LISTENING = "0A"
_CONNECT_SECONDS = 10
_LOOPBACK = {4: "127.0.0.1", 6: "::1"}
_CONSOLE_SECONDS = 2
_PULSE_SECONDS = 0.5  # Only a write shows that the client has gone.
_SILENCE_SECONDS = 120


class Listener(NamedTuple):
    address: str
    is_own: bool


def listeners(port: int) -> list[Listener]:
    """Returns the port's listeners, the user's own first.

    They are read from the kernel, since a debugger may accept only one connection and a trial would use it up.
    """
    found = [listener for table in ("tcp", "tcp6") for listener in _listed(f"/proc/net/{table}", port)]
    return sorted(found, key=lambda listener: not listener.is_own)


def _listed(path: str, port: int) -> Iterator[Listener]:
    # psutil would not say whose socket it is, and would read every process's descriptors.
    with suppress(OSError), open(path) as table:
        table.readline()
        for line in table:
            _, local, _, state, _, _, _, owner, *_ = line.split()
            words, _, number = local.partition(":")
            if state == _LISTENING and int(number, 16) == port:
                packed = b"".join(struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
                address = ipaddress.ip_address(packed)
                reachable = _LOOPBACK[address.version] if address.is_unspecified else str(address)
                yield Listener(reachable, int(owner) == os.getuid())


def ports_of_job(node: NodeFolder, job_id: int) -> list[int]:
    supervisors = []
    for rank, liveness in find_all(node).items():
        if rank.job_id == job_id and (pid := liveness.supervisor_pid()):
            supervisors.append(pid)
        liveness.close()
    pids = set().union(*process_trees(supervisors).values())
    sockets = psutil.net_connections("tcp")
    return sorted(
        {one.laddr.port for one in sockets if one.status == psutil.CONN_LISTEN and one.pid in pids and one.laddr}
    )


def serve_port(stream: Stream, port: int) -> None:
    found = listeners(port)
    # A port that a container publishes may have no listener of its own.
    address = found[0].address if found else _LOOPBACK[4]
    with socket.create_connection((address, port), _CONNECT_SECONDS) as connection:
        connection.settimeout(None)
        stream.post(Opened(stream.number))
        splice(stream, connection)


def serve_console(stream: Stream, node: NodeFolder, config: NodeConfig, rank: RankId) -> None:
    """A job is recorded as running a moment before its console listens."""
    deadline = time.monotonic() + _CONSOLE_SECONDS
    with socket.socket(socket.AF_UNIX) as connection:
        while connection.connect_ex(console_address(config, rank)):
            record = read_record(RankFiles(node, rank).record)
            if (record and record.outcome) or time.monotonic() > deadline:
                raise ConnectionError(f"the console of job {rank.job_id} does not answer")
            time.sleep(0.01)
        if not is_own(connection):
            raise ConnectionError(f"another user listens in place of the console of job {rank.job_id}")
        stream.post(Opened(stream.number))
        splice(stream, connection)


class _ClientLink(Link):
    def __init__(self) -> None:
        super().__init__()
        self.heard_at = time.monotonic()


class StreamHandlers:
    def __init__(self, node: NodeFolder, login: LoginEnvironment) -> None:
        self._node, self._login = node, login
        self._config = node.read_config()
        self._index = self._config.index
        self._job_shells = JobShells(node, self._config)
        self._links: dict[str, _ClientLink] = {}

    def table(self) -> Handlers:
        return {
            Attach: self._attach,
            Deliver: self._deliver,
            FindPort: self._find_port,
            ListPorts: lambda request, _: Ports(ports_of_job(self._node, request.job_id)),
        }

    def _attach(self, request: Attach, wire: Wire) -> Events:
        link = self._links[request.link] = _ClientLink()
        try:
            wire.send(Events([]))
            while time.monotonic() - link.heard_at < _SILENCE_SECONDS:
                wire.send(Events(link.take(_PULSE_SECONDS)))
        finally:
            del self._links[request.link]
            link.fail("The client has gone.")
        return Events([], last=True)

    def _deliver(self, request: Deliver, _: Wire) -> None:
        if (link := self._links.get(request.link)) is None:
            raise ClusterNotUpError(f"The connection to node {self._index} was lost. Try again.")
        link.heard_at = time.monotonic()
        for event in request.events:
            if isinstance(event, Opening):
                spawn(self._serve, link.add_stream(event.stream), event)
            else:
                link.accept([event])

    def _serve(self, stream: Stream, request: Opening) -> None:
        try:
            if isinstance(request, OpenPort):
                serve_port(stream, request.port)
            elif isinstance(request, OpenConsole):
                serve_console(stream, self._node, self._config, RankId(request.job_id, request.attempt, 0))
            elif request.job_id is not None:
                self._job_shells.serve(stream, request, request.job_id)
            else:
                serve_shell(stream, request, self._node.work_folder, self._login.get())
        except Exception as error:
            stream.close(error=f"{socket.gethostname()}: {getattr(error, 'strerror', None) or error}")

    def _find_port(self, request: FindPort, _: Wire) -> PortFound:
        found = listeners(request.port)
        return PortFound(self._index, found[0].is_own) if found else PortFound()
