"""Requests and replies over sockets. A server has a thread for each connection, and a caller pools its connections."""

import errno
import logging
import os
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from msgspec import msgpack

from sky.agent.layout import NodeFolder
from sky.agent.messages import AgentReply, AgentRequest
from sky.agent.tls import ClusterTls
from sky.model.errors import ClusterNotUpError, HostUnreachableError, SkyError
from sky.model.resources import PortRange
from sky.protocol.messages import ClientReply, ClientRequest, Done, Failure, Heartbeat, Reply, Request
from sky.protocol.node_config import Endpoint
from sky.protocol.streams import StreamReply, StreamRequest
from sky.protocol.transfers import AnyTransferRequest, TransferReply
from sky.protocol.wire import HEARTBEAT_SECONDS, Wire

Handler = Callable[[Any, Wire], Reply | None]
Handlers = Mapping[type[Request], Handler]

DECODER = msgpack.Decoder(
    ClientRequest
    | ClientReply
    | AgentRequest
    | AgentReply
    | StreamRequest
    | StreamReply
    | AnyTransferRequest
    | TransferReply
)
_WATCH_SECONDS = 1.0
_R = TypeVar("_R", bound=Reply)
_log = logging.getLogger(__name__)


def spawn(target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def socket_wire(connection: socket.socket, send_timeout: float | None = None) -> Wire:
    def limit_time(seconds: float | None) -> None:
        if seconds != connection.gettimeout():  # Setting it is a system call.
            connection.settimeout(seconds)

    def write(data: bytes) -> None:
        try:
            limit_time(send_timeout)
            connection.sendall(data)
        except OSError as error:
            raise HostUnreachableError(f"The connection broke: {error}") from None

    def read(limit: int, timeout: float | None) -> bytes:
        try:
            limit_time(timeout)
            # A larger buffer would be mapped and unmapped for every small message.
            return connection.recv(min(limit, 1 << 16))
        except OSError as error:
            raise HostUnreachableError(f"The connection broke: {error}") from None

    return Wire(write, read, DECODER)


def connect_unix(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def listen_unix(path: str) -> socket.socket:
    with suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(512)
    return listener


def listen_tcp(address: str, port_range: PortRange | None) -> socket.socket:
    """Listens on a free port. The search starts anywhere in the range, so that clusters seldom collide."""
    if port_range is None:
        return socket.create_server((address, 0), backlog=512)
    ports = port_range.ports
    start = int.from_bytes(os.urandom(4)) % len(ports)
    for port in (*ports[start:], *ports[:start]):
        try:
            return socket.create_server((address, port), backlog=512)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(errno.EADDRINUSE, f"All ports of port_range, {port_range}, are in use")


def serve(
    listener: socket.socket,
    handlers: Handlers,
    secure: Callable[[socket.socket], socket.socket] = lambda connection: connection,
) -> None:
    def serve_connection(connection: socket.socket) -> None:
        with suppress(OSError), connection, secure(connection) as secured:
            converse(socket_wire(secured), handlers)

    while True:
        try:
            spawn(serve_connection, listener.accept()[0])
        except (OSError, RuntimeError):
            _log.exception("Cannot accept a connection")
            threading.Event().wait(0.1)


def converse(wire: Wire, handlers: Handlers) -> None:
    """Answers requests until the other side leaves."""
    with suppress(HostUnreachableError):
        while True:
            try:
                request = wire.receive(None)
            except HostUnreachableError:
                return
            except SkyError as error:
                wire.send(Failure(SkyError.kind, str(error)))
            else:
                wire.send(_answer(request, wire, handlers))
                del request  # An idle connection must not keep a large one in memory.


def _answer(request: Request, wire: Wire, handlers: Handlers) -> Reply:
    try:
        return handlers[type(request)](request, wire) or Done()
    except HostUnreachableError as error:
        # The caller must not mistake a failure further on for a failure of its own connection.
        return Failure(ClusterNotUpError.kind, str(error))
    except SkyError as error:
        return Failure(error.kind, _printable(str(error)))
    except Exception as error:
        _log.exception("Cannot answer %s", type(request).__name__)
        return Failure(SkyError.kind, _printable(f"On {socket.gethostname()}: {error}"))


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class _Heartbeats:
    """Sends heartbeats on one wire, from the time that `run` is called until `stop` is."""

    def __init__(self, wire: Wire) -> None:
        self._wire, self._sending, self._is_stopped = wire, threading.Lock(), False

    def run(self) -> None:
        time.sleep(HEARTBEAT_SECONDS - _WATCH_SECONDS)
        with suppress(HostUnreachableError):
            while True:
                with self._sending:
                    if self._is_stopped:
                        return
                    self._wire.send(Heartbeat())
                time.sleep(HEARTBEAT_SECONDS)

    def stop(self) -> None:
        with self._sending:
            self._is_stopped = True


class _SlowWorkWatcher:
    """Gives heartbeats a thread only once their work proves slow, since most work ends at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: set[_Heartbeats] = set()
        self._is_watching = False

    def add(self, beats: _Heartbeats) -> None:
        with self._lock:
            if not self._is_watching:
                spawn(self._watch)
                self._is_watching = True
            self._waiting.add(beats)

    def discard(self, beats: _Heartbeats) -> None:
        with self._lock:
            self._waiting.discard(beats)

    def _watch(self) -> None:
        time.sleep(_WATCH_SECONDS)
        with self._lock:
            slow, self._waiting, self._is_watching = self._waiting, set(), False
        for beats in slow:
            spawn(beats.run)


_slow_work = _SlowWorkWatcher()


@contextmanager
def heartbeats(wire: Wire) -> Iterator[None]:
    """Keeps the caller waiting through slow work that sends nothing itself."""
    beats = _Heartbeats(wire)
    _slow_work.add(beats)
    try:
        yield
    finally:
        _slow_work.discard(beats)
        beats.stop()


class Peer:
    """Another process that answers requests. Idle connections are kept for the next caller."""

    def __init__(self, connect: Callable[[], socket.socket]) -> None:
        self._connect = connect
        self._idle: list[tuple[socket.socket, Wire]] = []
        self._lock = threading.Lock()

    @contextmanager
    def conversation(self) -> Iterator[Wire]:
        connection, wire = self._take()
        try:
            yield wire
        except BaseException:
            connection.close()
            raise
        with self._lock:
            self._idle.append((connection, wire))

    def call(self, request: Request, kind: type[_R]) -> _R:
        with self.conversation() as wire:
            return wire.call(request, kind)

    def _take(self) -> tuple[socket.socket, Wire]:
        with self._lock:
            while self._idle:
                connection, wire = self._idle.pop()
                if _is_quiet(connection):
                    return connection, wire
                connection.close()
        try:
            connection = self._connect()
        except OSError as error:
            raise HostUnreachableError(f"Cannot connect: {error}") from None
        return connection, socket_wire(connection, send_timeout=60)


def _is_quiet(connection: socket.socket) -> bool:
    """An idle connection has something to read only if the other side closed it."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return not poll.poll(0)


class Keepers:
    """The head's connections to the keepers of all nodes, its own included."""

    def __init__(self, node: NodeFolder) -> None:
        self._node = node
        self.own = Peer(partial(connect_unix, node.keeper_socket))
        self._others: dict[Endpoint, Peer] = {}

    def at(self, index: int, endpoint: Endpoint) -> Peer:
        if index == 0:
            return self.own
        if endpoint not in self._others:
            self._others[endpoint] = Peer(partial(self._tls.connect, endpoint.address, endpoint.port))
        return self._others[endpoint]

    @cached_property
    def _tls(self) -> ClusterTls:
        return ClusterTls(self._node.tls_file)
