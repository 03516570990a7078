"""The client's end of streams to a cluster's nodes, by way of the head's keeper."""

import itertools
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress

from msgspec import msgpack

from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, HostUnreachableError, SkyError
from sky.protocol.messages import ClientReply, Describe, Description, Done
from sky.protocol.streams import (
    READ_SIZE,
    Attach,
    Close,
    Data,
    Deliver,
    Events,
    FindPort,
    Link,
    Opening,
    OpenShell,
    PortFound,
    Resize,
    Stream,
    StreamReply,
)
from sky.protocol.wire import HEARTBEAT_SECONDS, Wire
from sky.remote.local_terminal import raw_terminal, terminal_type, window_size, write_all
from sky.remote.session import Session
from sky.transport.base import Outputs

Opener = Callable[[int], Opening]  # It is given the stream's number.

_DECODER = msgpack.Decoder(ClientReply | StreamReply)
_UNUSED_SECONDS = 30  # A link keeps its cluster from stopping by itself, so one with no streams is dropped.
_POLL_SECONDS = 0.2


class StreamRefusedError(SkyError):
    """The node answered, but could not open the stream."""


class Streams:
    """Keeps one link to each node in use, and replaces a broken one for the next stream."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._lock = threading.Lock()
        self._links: dict[int, _NodeLink] = {}
        self._is_closed = False

    def open(self, node: int, opening: Opener, *, repeatable: bool = False) -> Stream:
        """With `repeatable`, tries once more on a new link, since one may have died unnoticed."""
        try:
            return self._link(node).open(opening)
        except HostUnreachableError:
            if not repeatable:
                raise
        return self._link(node).open(opening)

    def find_port(self, request: FindPort) -> PortFound:
        # Lookups go one at a time, or a browser's burst of requests would be a burst of logins.
        with self._lock, Session(self.cluster, _DECODER) as session:
            _require_running(session)
            return session.call(request, PortFound)

    def close(self) -> None:
        self._is_closed = True
        for link in list(self._links.values()):
            link.close("The connection was closed.")

    def _link(self, node: int) -> "_NodeLink":
        if (link := self._links.get(node)) and link.error is None:
            return link
        with self._lock:
            if self._is_closed:
                raise HostUnreachableError("The connection was closed.")
            if node not in self._links or self._links[node].error is not None:
                self._links[node] = _NodeLink(self.cluster, node)
            return self._links[node]


class _NodeLink(Link):
    def __init__(self, cluster: Cluster, node: int) -> None:
        super().__init__()
        self._node, self._name = node, os.urandom(16).hex()
        self._numbers = itertools.count()
        self._used_at = time.monotonic()
        with ExitStack() as sessions:
            inward, outward = (sessions.enter_context(Session(cluster, _DECODER)) for _ in range(2))
            _require_running(outward)
            inward.call(Attach(node, self._name), Events)
            sessions.pop_all()
        self._sessions = inward, outward
        for carry, wire in ((self._receive_all, inward.wire), (self._send_all, outward.wire)):
            threading.Thread(target=self._run, args=(carry, wire), daemon=True).start()

    def open(self, opening: Opener) -> Stream:
        with self.lock:
            self._used_at = time.monotonic()
            stream = self.add_stream(next(self._numbers))
            stream.post(opening(stream.number))
        if isinstance(answer := stream.receive(), Close):
            raise HostUnreachableError(self.error) if self.error else StreamRefusedError(answer.error)
        return stream

    def close(self, reason: str) -> None:
        self.fail(reason)
        for session in self._sessions:
            session.close()

    def _run(self, carry: Callable[[Wire], None], wire: Wire) -> None:
        reason = f"The connection to node {self._node} was lost. Try again."
        try:
            carry(wire)
        except SkyError as error:
            reason = str(error)
        finally:
            self.close(reason)

    def _receive_all(self, wire: Wire) -> None:
        while not (batch := wire.expect(Events)).last:
            self.accept(batch.events)

    def _send_all(self, wire: Wire) -> None:
        while self.error is None:
            wire.call(Deliver(self._node, self._name, self.take(HEARTBEAT_SECONDS)), Done)
            if self.streams:
                self._used_at = time.monotonic()
            elif time.monotonic() - self._used_at > _UNUSED_SECONDS:
                return


def _require_running(session: Session) -> None:
    if not session.call(Describe(), Description).running:
        name = session.cluster.name
        raise ClusterNotUpError(f"Cluster {name} is not running. See `sky status --refresh {name}`.")


def shell_through_keeper(
    cluster: Cluster, argv: Sequence[str], node: int, outputs: Outputs, *, terminal: bool, job_id: int | None = None
) -> int:
    command, window = tuple(map(os.fsencode, argv)), window_size() if terminal else None
    with closing(Streams(cluster)) as streams, ExitStack() as restore:
        try:
            stream = streams.open(node, lambda number: OpenShell(number, command, window, terminal_type(), job_id))
        except StreamRefusedError as error:
            raise SkyError(f"Cannot start the command on node {node} of {cluster.name} ({error}).") from None
        if terminal:
            restore.enter_context(raw_terminal(lambda size: stream.post(Resize(stream.number, size))))
        threading.Thread(target=_send_input, args=(stream,), daemon=True).start()
        try:
            while not isinstance(event := stream.receive(), Close):
                if isinstance(event, Data):
                    write_all(outputs.stderr if event.is_stderr else outputs.stdout, event.data)
        except BrokenPipeError:
            return 128 + signal.SIGPIPE
    if event.exit_code is None:
        raise HostUnreachableError(event.error)
    return event.exit_code


def _send_input(stream: Stream) -> None:
    with suppress(OSError):
        while not stream.is_closed:
            if select.select([0], [], [], _POLL_SECONDS)[0] and not stream.is_closed:
                if not (data := os.read(0, READ_SIZE)):
                    break
                stream.send(data)
    stream.end()
