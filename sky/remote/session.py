"""A conversation with a cluster's head."""

from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar

from msgspec import msgpack

from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, HostUnreachableError
from sky.protocol.messages import ClientReply, Reply, Request
from sky.protocol.wire import Wire
from sky.remote.relay import open_relay
from sky.transport.base import Channel

_DECODER = msgpack.Decoder(ClientReply)
_R = TypeVar("_R", bound=Reply)
_T = TypeVar("_T")


class ConnectionBrokeError(HostUnreachableError):
    """The connection to a head broke after it had been made."""


class Session:
    """A connection to the head, which is made when it is first used, and again after it breaks."""

    def __init__(self, cluster: Cluster, decoder: "msgpack.Decoder[Any]" = _DECODER) -> None:
        self.cluster = cluster
        self._decoder = decoder
        self.has_answered = False
        self.may_have_heard = False  # This is true if a connection that is now closed may have reached the head.
        self._channel: Channel | None = None
        self._wire: Wire | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: BaseException | TracebackType | None) -> None:
        self.close()

    @property
    def wire(self) -> Wire:
        if self._wire is None:
            if not self.cluster.nodes:
                name = self.cluster.name
                raise ClusterNotUpError(f"Cluster {name} is {self.cluster.status}. Run `sky start {name}`.")
            channel = self._channel = open_relay(self.cluster.nodes[0])
            self._wire = Wire(channel.send, lambda limit, timeout: self._read(channel, limit, timeout), self._decoder)
        return self._wire

    def connect(self) -> Wire:
        """Begins to connect, without waiting."""
        return self.wire

    def call(self, request: Request, kind: type[_R]) -> _R:
        return self.repeatable(lambda wire: wire.call(request, kind))

    def repeatable(self, exchange: Callable[[Wire], _T]) -> _T:
        """Runs `exchange`, and once more on a new connection if it fails, since a shared one may die unnoticed."""
        try:
            return exchange(self.wire)
        except HostUnreachableError:
            self.close()
        try:
            return exchange(self.wire)
        except HostUnreachableError:
            self.close()
            raise

    def close(self) -> None:
        channel, self._channel, self._wire = self._channel, None, None
        if channel:
            self.may_have_heard |= channel.may_have_started
            channel.close()

    def _read(self, channel: Channel, limit: int, timeout: float | None) -> bytes:
        if data := channel.receive(limit, timeout):
            self.has_answered = True
            return data
        ended, name = channel.finish(5), self.cluster.name
        if ended.exit_code in (1, 126, 127):
            cause = ended.stderr.strip().rpartition("\n")[2]
            head = self.cluster.nodes[0]
            if ended.exit_code == 127:
                cause = "its runtime, or the Python under it, is gone"
            host = head.login or "this machine"
            raise ClusterNotUpError(f"sky cannot run on {host} ({cause}). `sky start {name}` installs it again.")
        raise ConnectionBrokeError(f"The connection to {name} broke. Try again.")
