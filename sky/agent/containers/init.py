"""`python -m sky.agent.containers.init FILE` is the first process in a container of Apptainer, Podman or Docker.

It stays until the command and all that it started have ended, so that the runtime cuts off neither a job that is
saving its work after TERM nor the background processes of a gang.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from msgspec import msgpack

from sky.agent import processes
from sky.agent.containers import inside
from sky.agent.containers.plan import Invocation
from sky.agent.containers.runtimes import COMMAND_ENDED, DOCKER_SOURCES, REAL_ETC, exit_code_file
from sky.agent.workdir.view_driver import LIBC, bind, check, enter_mount_namespace

_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS = 4, 8
_CAPABILITY_VERSION, _CAP_SYS_ADMIN = 0x20080522, 21
_CLIENT_POLL_SECONDS = 0.2
_SIGNALS = {signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR2}


def main(path: str) -> int:
    with open(path, "rb") as file:
        invocation = msgpack.decode(file.read(), type=Invocation)
    os.unlink(path)  # It holds the job's secrets.
    is_docker = invocation.plan.runtime == "docker"
    if is_docker:
        _leave_root(invocation)
    processes.adopt_orphans()
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    if (command := os.fork()) == 0:
        _start(invocation)
    exit_code, has_told, has_terminated = None, False, False
    while True:
        received = signal.sigtimedwait(_SIGNALS, _CLIENT_POLL_SECONDS) if is_docker else signal.sigwaitinfo(_SIGNALS)
        # Docker's processes descend from its daemon, so the supervisor reaches them only through its client.
        if is_docker and received and received.si_signo == signal.SIGTERM and not has_terminated:
            has_terminated = True
            processes.terminate_once(processes.descendants(), main_group=-1)
        if is_docker and not os.path.exists(f"/proc/{invocation.client_pid}"):
            processes.end_all(processes.descendants, grace=0)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    code = os.waitstatus_to_exitcode(ended[1])
                    exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return 128 + signal.SIGKILL if exit_code is None else exit_code
        if exit_code is not None and not has_told:
            has_told = True
            _tell_launcher(invocation, path, exit_code)


def _start(invocation: Invocation) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if invocation.plan.runtime == "docker":
            enter_mount_namespace(invocation.user.uid, invocation.user.gid)
            inside.enter_root(f"{DOCKER_SOURCES}/root", invocation.volumes, invocation.plan.devices)
        elif invocation.plan.runtime == "apptainer":
            with suppress(OSError):  # A setuid Apptainer also runs where user namespaces are forbidden.
                enter_mount_namespace(invocation.user.uid, invocation.user.gid)
                bind(REAL_ETC, "/etc")
        inside.run(invocation)
    except OSError as error:
        print(f"sky: cannot enter {invocation.plan.image}: {error}.", file=sys.stderr)
        sys.exit(126)


def _leave_root(invocation: Invocation) -> None:
    """Becomes the cluster's user, who must own the job's files. One capability stays, to make a namespace."""
    uid, gid = invocation.host_ids
    os.setgroups(invocation.host_groups)
    os.setgid(gid)
    if uid == 0:
        return
    for descriptor in (0, 1, 2):  # Otherwise the job could not open /dev/stdout.
        if os.isatty(descriptor) or os.readlink(f"/proc/self/fd/{descriptor}").startswith("pipe:"):
            os.fchown(descriptor, uid, gid)
    check(LIBC.prctl(_PR_SET_KEEPCAPS, ctypes.c_ulong(1)))
    os.setuid(uid)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    check(LIBC.capset(header, (ctypes.c_uint32 * 6)(1 << _CAP_SYS_ADMIN, 1 << _CAP_SYS_ADMIN)))
    check(LIBC.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(1)))  # A change of user had made /proc/self root's.


def _tell_launcher(invocation: Invocation, path: str, exit_code: int) -> None:
    """Makes the launcher exit as the command did, so that the supervisor deals with what is left."""
    with suppress(OSError):
        with open(exit_code_file(path), "w") as file:
            file.write(str(exit_code))
        os.kill(invocation.launcher_pid, COMMAND_ENDED)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
