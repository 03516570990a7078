"""The interface that every way of reaching a host provides."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

# A thread that may be abandoned turns this off, or what the user types for its prompt would go to their shell.
may_prompt: ContextVar[bool] = ContextVar("may_prompt", default=True)


class PromptNeededError(Exception):
    """A login needs the user, in a thread that may not prompt. It is no SkyError, since it says nothing of the host."""


class Address(NamedTuple):
    hostname: str
    user: str


class Completed(NamedTuple):
    exit_code: int  # The code is 128 + N after signal N, and 127 for a missing program.
    stdout: bytes
    stderr: str


class Outputs(NamedTuple):
    """The file descriptors that take a command's output."""

    stdout: int
    stderr: int


STANDARD_OUTPUTS = Outputs(1, 2)


class Channel(ABC):
    """The standard input and output of a running command, free of banners and shell noise."""

    may_have_started = True  # This is false if the login failed, so that the command cannot have run.

    @abstractmethod
    def send(self, data: bytes) -> None:
        """Writes all of `data`. Raises HostUnreachableError if the command or the link is gone."""

    @abstractmethod
    def receive(self, limit: int, timeout: float | None) -> bytes:
        """Returns up to `limit` bytes, or none at the end. Raises HostUnreachableError after `timeout` of silence."""

    @abstractmethod
    def finish(self, timeout: float) -> Completed:
        """Closes the input, and collects the rest of the output and the exit code, within `timeout` in all."""

    def exchange(self, data: bytes, timeout: float) -> Completed:
        """Offers `data` as the last input, which the command need not read, and finishes."""
        self.send(data)
        return self.finish(timeout)

    @abstractmethod
    def close(self) -> None:
        """Drops the stream without waiting for the command."""


class Transport(ABC):
    """Runs commands on one host, as exact argument lists, from the user's home folder.

    A host that cannot be reached raises HostUnreachableError, which names it and the cause.
    """

    name: str

    @abstractmethod
    def open(self, command: Sequence[str]) -> Channel:
        """Starts a command. A failure to reach the host is raised by the channel, at its first use."""

    def open_python(self, python: str, arguments: Sequence[str]) -> Channel:
        """Starts a Python program that acts only on its input. A transport may use that Python to stay connected."""
        return self.open([python, *arguments])

    def is_logged_in(self) -> bool:
        """Whether `open` is known to return at once, with no question for the user."""
        return False

    @abstractmethod
    def interact(self, command: Sequence[str], *, terminal: bool, outputs: Outputs = STANDARD_OUTPUTS) -> int:
        """Runs a command that reads this process's standard input and writes to `outputs`. Returns its exit code."""

    @abstractmethod
    def address(self) -> Address:
        """Returns the host name and user that a login would use, without connecting."""

    @abstractmethod
    def disconnect(self) -> None:
        """Drops the shared connection, and any command on it. The next command logs in again."""

    def run(self, command: Sequence[str], *, stdin: bytes = b"", timeout: float = 60) -> Completed:
        channel = self.open(command)
        try:
            return channel.exchange(stdin, timeout)
        finally:
            channel.close()


def find_program(name: str) -> str | None:
    # shutil.which would do, but importing shutil loads three compression libraries on the path of `sky exec`.
    candidates = (os.path.abspath(os.path.join(folder, name)) for folder in os.get_exec_path())
    return next((path for path in candidates if os.path.isfile(path) and os.access(path, os.X_OK)), None)
