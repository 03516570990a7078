"""Messages as frames on a byte stream: a version, a length, and MessagePack."""

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, overload

from msgspec import DecodeError, msgpack

from sky.model.errors import HostUnreachableError, SkyError, error_of_kind
from sky.protocol.messages import Chunk, Done, Failure, Heartbeat, NeedBlobs, PutSnapshot, Reply, Request

VERSION = 1
MESSAGE_LIMIT = 256 << 20
HEARTBEAT_SECONDS = 5.0
SILENCE_LIMIT = 30.0
BLOCK = 1 << 20

_HEADER = struct.Struct("!BI")
_A = TypeVar("_A", bound=Reply)
_B = TypeVar("_B", bound=Reply)


class Wire:
    """One end of a conversation. `read` takes a size and a time limit, and returns nothing at the end."""

    def __init__(
        self,
        write: Callable[[bytes], object],
        read: Callable[[int, float | None], bytes],
        decoder: "msgpack.Decoder[Any]",
    ) -> None:
        self._write, self._read, self._decoder = write, read, decoder
        self._received = bytearray()

    def send(self, message: Request | Reply) -> None:
        self._write(_frame(message))

    def send_all(self, messages: Iterable[Reply]) -> None:
        """Sends many small messages in few writes."""
        pending = bytearray()
        for message in messages:
            pending += _frame(message)
            if len(pending) >= BLOCK:
                self._write(bytes(pending))
                pending.clear()
        if pending:
            self._write(bytes(pending))

    def receive(self, timeout: float | None = SILENCE_LIMIT) -> Any:
        self._fill(_HEADER.size, timeout)
        version, size = _HEADER.unpack_from(self._received)
        if version != VERSION or size > MESSAGE_LIMIT:
            raise HostUnreachableError("The other side does not speak this version of sky's protocol.")
        end = _HEADER.size + size
        self._fill(end, timeout)
        try:
            with memoryview(self._received) as view, view[_HEADER.size : end] as body:
                return self._decoder.decode(body)
        except DecodeError as error:
            raise SkyError(
                f"The cluster runs another version of sky, which lacks what was asked ({error}). "
                "`sky stop` and `sky start` bring it to this version."
            ) from None
        finally:
            del self._received[:end]

    @overload
    def expect(self, kind: type[_A], /) -> _A: ...
    @overload
    def expect(self, kind: type[_A], other: type[_B], /) -> _A | _B: ...
    def expect(self, *kinds: type[Reply]) -> Reply:
        """Returns the next reply, which must be of one of these kinds. A Failure is raised as its error."""
        while isinstance(reply := self.receive(), Heartbeat):
            pass
        if isinstance(reply, Failure):
            raise error_of_kind(reply.kind, reply.message)
        if not isinstance(reply, kinds):
            raise SkyError(f"Expected {kinds[0].__name__} but received {type(reply).__name__}.")
        return reply

    def call(self, request: Request, kind: type[_A]) -> _A:
        self.send(request)
        return self.expect(kind)

    def chunks(self) -> Iterator[bytes]:
        while True:
            chunk = self.expect(Chunk)
            yield chunk.data
            if chunk.last:
                return

    def put_snapshot(self, request: PutSnapshot, read: Callable[[str], Iterable[bytes]]) -> None:
        """Sends a snapshot's manifest, and then only the contents that the other side lacks."""
        self.put_blobs(self.call(request, NeedBlobs).digests, read)

    def put_blobs(self, digests: Iterable[str], read: Callable[[str], Iterable[bytes]]) -> None:
        """Sends the contents that the other side has asked for, in answer to a PutSnapshot."""
        self.send_all(chunk for digest in digests for chunk in as_chunks(read(digest)))
        self.expect(Done)

    def _fill(self, size: int, timeout: float | None) -> None:
        while len(self._received) < size:
            data = self._read(BLOCK, timeout)
            if not data:
                raise HostUnreachableError("The connection was closed.")
            self._received += data


def as_chunks(blocks: Iterable[bytes]) -> Iterator[Chunk]:
    held = b""
    for block in blocks:
        if held:
            yield Chunk(held)
        held = block
    yield Chunk(held, last=True)


def _frame(message: Request | Reply) -> bytes:
    body = msgpack.encode(message)
    if len(body) > MESSAGE_LIMIT:
        raise SkyError(f"The request is over the limit of {MESSAGE_LIMIT >> 20} MB. Submit fewer files.")
    return _HEADER.pack(VERSION, len(body)) + body
