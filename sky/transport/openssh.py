"""Runs commands through the user's own `ssh`, over a connection that outlives this process.

openssh_master is imported where it is used: it loads tempfile and random, and a warm `sky exec` does not log in.
"""

import os
import subprocess
from collections.abc import Sequence
from subprocess import DEVNULL

from sky.model.cluster import Login
from sky.model.errors import HostUnreachableError, InvalidInputError
from sky.transport.base import STANDARD_OUTPUTS, Address, Channel, Outputs, Transport
from sky.transport.openssh_command import SshCommand
from sky.transport.pipes import Process, shell_exit_code, spawn
from sky.transport.remote_channel import SSH_FAILED, Launcher, RemoteChannel, connection_lost, marked_line, plain_line

SHARE = ("-oControlMaster=no", "-oControlPersist=no", "-oLogLevel=ERROR")
# ssh dials the host itself only when the master did not start the command. This "proxy" reports
# that instead, and so proves that a retry cannot run the command twice.
NOT_SHARED = "sky-not-shared"
SHARE_ONLY = (*SHARE, f"-oProxyCommand=/bin/sh -c 'echo {NOT_SHARED} >&2'")
MAX_ATTEMPTS = 16
MAX_CONNECTIONS = 256


class OpenSshTransport(Transport):
    def __init__(self, login: Login, program: str = "/usr/bin/ssh") -> None:
        self.name = str(login)
        self._ssh = SshCommand(login, program)

    def open(self, command: Sequence[str]) -> Channel:
        return RemoteChannel(self.name, _SharedLauncher(self._ssh, marked_line(command)))

    def is_logged_in(self) -> bool:
        return os.path.exists(f"{self._ssh.socket_stem()}-0")

    def interact(self, command: Sequence[str], *, terminal: bool, outputs: Outputs = STANDARD_OUTPUTS) -> int:
        from sky.transport import openssh_master

        path = f"{self._ssh.socket_stem()}-0"
        openssh_master.ensure(self._ssh, path)
        flags = [*SHARE, "-tt" if terminal else "-T"]
        if not openssh_master.has_terminal():
            flags.append("-oBatchMode=yes")
        argv = self._ssh.argv(*flags, socket=path, line=plain_line(command))
        exit_code = subprocess.call(argv, stdout=outputs.stdout, stderr=outputs.stderr)
        if exit_code == SSH_FAILED and not openssh_master.is_alive(path):
            raise connection_lost(self.name)
        return shell_exit_code(exit_code)

    def address(self) -> Address:
        done = subprocess.run(self._ssh.argv("-G"), stdin=DEVNULL, capture_output=True, text=True)
        if done.returncode != 0:
            raise InvalidInputError(
                f"ssh cannot look up {self.name}: {done.stderr.strip()}\nCheck the name and ~/.ssh/config."
            )
        settings = dict(line.partition(" ")[::2] for line in done.stdout.splitlines())
        return Address(settings["hostname"], settings["user"])

    def disconnect(self) -> None:
        from sky.transport import openssh_master

        folder, stem = os.path.split(self._ssh.socket_stem())
        for name in os.listdir(folder):
            if name.startswith(f"{stem}-"):
                openssh_master.stop(self._ssh, os.path.join(folder, name))


class _SharedLauncher(Launcher):
    """Uses the first shared connection, and further ones when sshd allows it no more sessions."""

    def __init__(self, ssh: SshCommand, line: str) -> None:
        self._ssh = ssh
        self._line = line
        self._stem = ssh.socket_stem()
        self._path = f"{self._stem}-0"
        self._attempts = 0
        self._refusals = 0

    def start(self) -> Process:
        if self._attempts == MAX_ATTEMPTS:
            raise HostUnreachableError(
                f"{self._ssh.login} accepts the login but starts no command. "
                "Check MaxSessions in its sshd_config, or try again when it is less busy."
            )
        if self._attempts or not os.path.exists(self._path):
            from sky.transport import openssh_master

            openssh_master.ensure(self._ssh, self._path)
        self._attempts += 1
        return spawn(self._ssh.argv(*SHARE_ONLY, "-T", socket=self._path, line=self._line))

    def should_retry(self, stderr: str) -> bool:
        if "Session open refused by peer" in stderr:
            # Each refusal doubles the choice of connections, so many commands spread out in a few steps.
            first = min(2**self._refusals, MAX_CONNECTIONS // 2)
            self._path = f"{self._stem}-{first + os.urandom(1)[0] % first}"
            self._refusals += 1
        return NOT_SHARED in stderr

    def is_stuck(self) -> bool:
        from sky.transport import openssh_master

        return openssh_master.is_frozen(self._path)
