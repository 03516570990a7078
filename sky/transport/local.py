"""Runs commands on this machine."""

import os
import subprocess
from collections.abc import Sequence

from sky.transport.base import STANDARD_OUTPUTS, Address, Channel, Outputs, Transport
from sky.transport.pipes import PipeChannel, shell_exit_code, spawn


class LocalTransport(Transport):
    name = "this machine"

    def open(self, command: Sequence[str]) -> Channel:
        channel = PipeChannel(self.name)
        channel.attach(spawn(_from_home(command)))
        return channel

    def is_logged_in(self) -> bool:
        return True

    def interact(self, command: Sequence[str], *, terminal: bool, outputs: Outputs = STANDARD_OUTPUTS) -> int:
        with subprocess.Popen(_from_home(command), stdout=outputs.stdout, stderr=outputs.stderr) as process:
            while True:
                try:
                    return shell_exit_code(process.wait())
                except KeyboardInterrupt:
                    # On a terminal the command got Ctrl-C too, and decides what it means.
                    if not terminal:
                        raise

    def address(self) -> Address:
        import getpass  # A warm `sky exec` does not need this import.

        try:
            return Address("127.0.0.1", getpass.getuser())
        except (KeyError, OSError):  # A container may run under an id that has no name.
            return Address("127.0.0.1", str(os.getuid()))

    def disconnect(self) -> None:
        """There is no connection."""


def _from_home(command: Sequence[str]) -> list[str]:
    # Through sh, a missing program exits with 127, as it does over SSH.
    return ["/bin/sh", "-c", 'cd; exec "$@"', "sh", *command]
