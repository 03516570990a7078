"""Carries byte streams between the client and a node: forwarded ports, shells and jobs' consoles.

All streams to a node share one link. A link is two conversations, one for each direction,
since a TLS socket must not be read and written from two threads at once.
"""

import socket
import struct
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue

from msgspec import Struct

from sky.protocol.messages import Reply, Request

READ_SIZE = 1 << 18
WINDOW_BYTES = 2 << 20  # A sender may be this far ahead of its reader.


class _Event(Struct, tag=True, array_like=True, frozen=True):
    stream: int  # The client numbers the streams.


class Window(Struct, frozen=True):
    rows: int
    columns: int


class OpenPort(_Event, frozen=True, tag="OpenPort"):
    """Asks for a connection to a port on the node. It is answered by Opened or Close."""

    port: int


class OpenShell(_Event, frozen=True, tag="OpenShell"):
    """Runs a command, or else the login shell, on a pty if it has a window. It is answered by Opened or Close."""

    command: tuple[bytes, ...]
    window: Window | None = None
    term: str = ""
    job_id: int | None = None  # The command runs inside this job.


class OpenConsole(_Event, frozen=True, tag="OpenConsole"):
    """Asks for a connection to the console of a job's first rank. It is answered by Opened or Close."""

    job_id: int
    attempt: int


class Opened(_Event, frozen=True, tag="Opened"):
    pass


class Data(_Event, frozen=True, tag="Data"):
    data: bytes
    is_stderr: bool = False


class Consumed(_Event, frozen=True, tag="Consumed"):
    """Lets the other side send this many bytes more."""

    size: int


class Resize(_Event, frozen=True, tag="Resize"):
    window: Window


class End(_Event, frozen=True, tag="End"):
    """Says that no more Data follows in this direction. The stream is over once both sides have said so."""


class Close(_Event, frozen=True, tag="Close"):
    exit_code: int | None = None
    error: str | None = None


Opening = OpenPort | OpenShell | OpenConsole
Event = Opening | Opened | Data | Consumed | Resize | End | Close


class Attach(Request, tag="Attach"):
    """Starts a link. It is answered by Events, the first at once, for as long as the link lasts."""

    node: int
    link: str


class Events(Reply, tag="Events"):
    events: list[Event]
    last: bool = False


class Deliver(Request, tag="Deliver"):
    """Carries the client's events. With none, it says that the client is still there."""

    node: int
    link: str
    events: list[Event]


class FindPort(Request, tag="FindPort"):
    """Asks which node listens on a port. `node` or `job_id` narrows the search."""

    port: int
    node: int | None = None
    job_id: int | None = None


class PortFound(Reply, tag="PortFound"):
    node: int | None = None
    is_own: bool = False  # The listener is the user's, not that of someone who shares the node.


class ListPorts(Request, tag="ListPorts"):
    """Asks on which TCP ports the processes of a running job listen."""

    job_id: int


class Ports(Reply, tag="Ports"):
    ports: list[int]


StreamRequest = Attach | Deliver | FindPort | ListPorts
StreamReply = Events | PortFound | Ports


class Link:
    """One end of a link, which is thread-safe. Its owner carries events from `take` to the other end's `accept`."""

    def __init__(self) -> None:
        self.error: str | None = None  # This is set once the link has ended.
        self.streams: dict[int, Stream] = {}
        self.lock = threading.RLock()
        self._has_events = threading.Condition(self.lock)
        self._outbox: deque[Event] = deque()

    def add_stream(self, number: int) -> "Stream":
        with self.lock:
            stream = self.streams[number] = Stream(self, number)
            if self.error is not None:
                stream.accept(Close(number, error=self.error))
            return stream

    def post(self, event: Event) -> None:
        with self.lock:
            self._outbox.append(event)
            self._has_events.notify()

    def take(self, timeout: float) -> list[Event]:
        """Returns the next events for the other end, or none after `timeout`."""
        events: list[Event] = []
        size = 0
        with self.lock:
            self._has_events.wait_for(lambda: self._outbox or self.error is not None, timeout)
            while self._outbox and size < WINDOW_BYTES:
                events.append(event := self._outbox.popleft())
                size += len(event.data) if isinstance(event, Data) else 0
        return events

    def accept(self, events: Iterable[Event]) -> None:
        """Hands each event to its stream, and never waits for a reader."""
        with self.lock:
            for event in events:
                if stream := self.streams.get(event.stream):
                    stream.accept(event)

    def fail(self, error: str) -> None:
        with self.lock:
            if self.error is None:
                self.error = error
                self.accept([Close(number, error=error) for number in self.streams])
                self._has_events.notify()


class Stream:
    """One connection or one shell on a link. It has a window of its own, so it holds up no other."""

    def __init__(self, link: Link, number: int) -> None:
        self.number = number
        self.is_closed = False
        self._link = link
        self._inbox: SimpleQueue[Event] = SimpleQueue()
        self._may_send = threading.Condition(link.lock)
        self._in_flight = self._unreported = self._ends = 0

    def send(self, data: bytes, *, is_stderr: bool = False) -> bool:
        """Waits while the reader is a whole window behind. Returns False if the stream is closed."""
        with self._may_send:
            self._may_send.wait_for(lambda: self.is_closed or self._in_flight < WINDOW_BYTES)
            self._in_flight += len(data)
            self.post(Data(self.number, data, is_stderr))
            return not self.is_closed

    def post(self, event: Event) -> None:
        with self._link.lock:
            if not self.is_closed:
                self._link.post(event)

    def receive(self) -> Event:
        """Returns the next event, and the last is always a Close. Only one thread may call this."""
        event = self._inbox.get()
        if isinstance(event, Data):
            self._unreported += len(event.data)
            if self._unreported >= WINDOW_BYTES // 4:
                self.post(Consumed(self.number, self._unreported))
                self._unreported = 0
        return event

    def end(self) -> None:
        with self._link.lock:
            self.post(End(self.number))
            self._count_end()

    def close(self, *, exit_code: int | None = None, error: str | None = None) -> None:
        with self._link.lock:
            self.post(closing := Close(self.number, exit_code, error))
            self._finish(closing)

    def accept(self, event: Event) -> None:
        """Takes an event from the other end. The caller holds the link's lock."""
        if isinstance(event, Consumed):
            self._in_flight -= event.size
            self._may_send.notify_all()
        elif isinstance(event, Close):
            self._finish(event)
        else:
            self._inbox.put(event)
            if isinstance(event, End):
                self._count_end()

    def _count_end(self) -> None:
        self._ends += 1
        if self._ends == 2:
            self._finish(Close(self.number))

    def _finish(self, closing: Close) -> None:
        if not self.is_closed:
            self.is_closed = True
            del self._link.streams[self.number]
            self._inbox.put(closing)
            self._may_send.notify_all()


def splice(stream: Stream, connection: socket.socket) -> None:
    """Copies both ways until both have ended, or either side has gone."""
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender = threading.Thread(target=_send_from, args=(connection, stream), daemon=True)
    sender.start()
    # After a failed write the sender works on, since a server may answer and leave without reading all.
    with suppress(OSError):
        while not isinstance(event := stream.receive(), Close):
            if isinstance(event, Data):
                connection.sendall(event.data)
            elif isinstance(event, End):
                connection.shutdown(socket.SHUT_WR)
        if event.error is not None:  # A reset keeps half a download from passing for a whole one.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RD)
    sender.join()
    stream.close()


def _send_from(connection: socket.socket, stream: Stream) -> None:
    try:
        while (data := connection.recv(READ_SIZE)) and stream.send(data):
            pass
        stream.end()
    except OSError:
        stream.close()
