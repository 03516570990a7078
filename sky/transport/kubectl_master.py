"""Keeps a few `kubectl exec` streams to one pod open, and lends each to one command at a time.

Its arguments are a socket's path, and the command that runs the pod's Python. It ends when the pod does, or when it
has been idle for ten minutes.
"""

import inspect
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from sky.common.file_locks import try_lock
from sky.transport import kubectl_server as server
from sky.transport.kubectl_sharing import ACCEPTED, START_SECONDS

_MOST_STREAMS = 4
_IDLE_SECONDS = 600
_HANDOVER_SECONDS = 0.05  # The command before may be just about to end.
_OPEN_SECONDS = 60


class _Stream:
    """One `kubectl exec` of kubectl_server.py."""

    def __init__(self, python: list[str], on_end: Callable[["_Stream"], None]) -> None:
        command = [*python, "-I", "-S", "-c", inspect.getsource(server)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._outputs: dict[bytes, int] = {}
        self._started = threading.Event()
        self.is_idle = threading.Event()
        self._on_end = on_end

    def read(self) -> None:
        assert self._process.stdout
        for kind, data in server.frames(self._process.stdout):
            if kind == server.STARTED:
                self._started.set()
            elif kind == server.IDLE:
                self._close_outputs()
                self.is_idle.set()
            else:
                with suppress(OSError), open(self._outputs[kind], "wb", closefd=False) as output:
                    output.write(data)
        self._close_outputs()
        self._process.wait()
        self._on_end(self)

    def run(self, command: bytes, client: socket.socket, stdin: int, stdout: int, stderr: int) -> bool:
        """Returns whether the stream can take another command."""
        assert self._process.stdin
        self._started.clear()
        self.is_idle.clear()
        self._outputs = {server.STDOUT: stdout, server.STDERR: stderr}
        with suppress(OSError):
            server.send(self._process.stdin, server.START, command)
            if self._started.wait(START_SECONDS):
                client.sendall(ACCEPTED)
                while data := os.read(stdin, server.READ_SIZE):
                    server.send(self._process.stdin, server.STDIN, data)
                server.send(self._process.stdin, server.STDIN, b"")
                client.recv(1)
                return self.is_idle.wait(START_SECONDS)
        return False

    def close(self) -> None:
        self._process.kill()

    def _close_outputs(self) -> None:
        while self._outputs:
            os.close(self._outputs.popitem()[1])


class _Master:
    def __init__(self, path: str, python: list[str]) -> None:
        self._path, self._python = path, python
        self._lock = threading.RLock()
        self._streams: set[_Stream] = set()
        self._free: queue.LifoQueue[_Stream] = queue.LifoQueue()

    def serve(self) -> NoReturn:
        with suppress(FileNotFoundError):
            os.unlink(self._path)
        listener = socket.create_server(self._path, family=socket.AF_UNIX)
        listener.settimeout(_IDLE_SECONDS)
        _in_thread(self._open_stream)
        while True:
            try:
                _in_thread(self._answer, listener.accept()[0])
            except TimeoutError:
                if all(stream.is_idle.is_set() for stream in list(self._streams)):
                    self._exit()

    def _answer(self, client: socket.socket) -> None:
        with client, client.makefile("rb") as request:
            descriptors = socket.recv_fds(client, 1, 3)[1]
            if not descriptors:
                self._exit()
            command, stream = request.readline(), self._take_stream()
            if stream and stream.run(command, client, *descriptors):
                self._free.put(stream)
            elif stream:
                stream.close()
        for descriptor in descriptors[:1] if stream else descriptors:  # A stream closes the outputs that it was given.
            os.close(descriptor)
        if stream is None:
            self._open_stream()

    def _take_stream(self) -> _Stream | None:
        with suppress(queue.Empty):
            while (stream := self._free.get(timeout=_HANDOVER_SECONDS)) not in self._streams:
                pass
            return stream
        return None

    def _open_stream(self) -> None:
        with self._lock:
            if len(self._streams) == _MOST_STREAMS:
                return
            self._streams.add(stream := _Stream(self._python, self._forget))
        _in_thread(stream.read)
        if stream.is_idle.wait(_OPEN_SECONDS):
            self._free.put(stream)
        else:
            stream.close()

    def _forget(self, stream: _Stream) -> None:
        with self._lock:
            self._streams.discard(stream)
            if not self._streams:
                self._exit()

    def _exit(self) -> NoReturn:
        with self._lock:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            for stream in self._streams:
                stream.close()
            os._exit(0)


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def main() -> None:
    _, _, path, *python = sys.argv
    with open(f"{path}.lock", "w") as lock:
        if try_lock(lock):
            _Master(path, python).serve()
