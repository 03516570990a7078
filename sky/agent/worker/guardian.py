"""The guardian is the ancestor of all that sky runs on a host. It forks supervisors, and restarts a dead keeper.

It has one thread and next to no state, so forking it is safe and takes a millisecond. That and the exit still cost
more than a short job does, so the supervisor of a sweep's point stays as a spare, and takes the next.
"""

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil
from msgspec import msgpack

from sky.agent.layout import NodeFolder
from sky.agent.processes import adopt_orphans, descendants, end_all, ours_among, with_descendants
from sky.agent.rank_files import add_record, write_pid
from sky.agent.worker.supervisor import SIGNALS, Launch, supervise

LAST_REPORT_SIGNAL = signal.SIGRTMIN  # A worker's keeper tells the head how its ranks ended, and then exits.
_LAST_REPORT_SECONDS = 5
_MAX_DESCRIPTORS = 250
_SPARE_SECONDS = 0.5
_SEND_SECONDS = 10
# A running rank's age and CPU time are read from its supervisor, so a spare may add only this much to them.
_OLDEST_SPARE_SECONDS, _MOST_SPARE_CPU_SECONDS = 2.0, 0.25
_DECODER = msgpack.Decoder(Launch)


class GuardianLink:
    """The keeper's connection to the guardian. Each launch is answered on its own pipe, so none waits for another."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        self._answered = threading.Condition()
        self._unanswered = 0

    def start_supervisor(self, launch: Launch, liveness: int, claims: list[int]) -> None:
        """The supervisor keeps these locked files open for life. Its pid is written to `liveness`.

        Raises ConnectionError if the guardian has ended.
        """
        body = msgpack.encode(launch)
        while not (answer := self._ask(body, [liveness, *claims])):
            pass  # A spare that was about to exit got the launch, and has not begun it.
        if answer != b"+":
            raise OSError("no process could be forked")

    def _ask(self, body: bytes, descriptors: list[int]) -> bytes:
        reader, writer = os.pipe()
        try:
            try:
                with self._sending:
                    _send(self._socket, body, [writer, *descriptors])
                    self._count_unanswered(+1)
            finally:
                os.close(writer)
            try:
                return os.read(reader, 1)
            finally:
                self._count_unanswered(-1)
        finally:
            os.close(reader)

    def _count_unanswered(self, change: int) -> None:
        with self._answered:
            self._unanswered += change
            self._answered.notify()

    @contextmanager
    def between_launches(self) -> Iterator[None]:
        """No supervisor takes another rank while the body runs."""
        with self._sending:
            with self._answered:
                self._answered.wait_for(lambda: not self._unanswered)
            yield

    def end_strays(self) -> None:
        """Returns when all that a dead supervisor left behind is gone."""
        with self._sending:
            self._socket.sendall(bytes(4))
            self._socket.recv(1)

    def wait_until_gone(self) -> None:
        hang_up = select.poll()
        hang_up.register(self._socket, select.POLLRDHUP)
        hang_up.poll()


class Guardian:
    def __init__(self, node: NodeFolder) -> None:
        self._node = node
        self._supervisors: dict[int, float] = {}  # This maps each supervisor's pid to its grace period.
        self._channels: dict[int, socket.socket] = {}  # These supervisors send a byte whenever they become spares.
        self._keeper = 0
        self._link: socket.socket | None = None
        self._stopping = False

    def run(self) -> None:
        adopt_orphans()
        wake, wake_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGUSR2, self._stop)  # A batch scheduler sends this when the time is up.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        gc.freeze()
        while not self._stopping:
            if not self._keeper:
                self._start_keeper()
            readable = select.select([wake, self._link.fileno()] if self._link else [wake], [], [])[0]
            if wake in readable:
                os.read(wake, 4096)
                self._reap()
            if self._link and self._link.fileno() in readable:
                self._serve(self._link)
        self._end_everything()

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _start_keeper(self) -> None:
        self._link, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            command = [sys.executable, "-I", "-m", "sky.agent.keeper", self._node.path, str(theirs.fileno())]
            self._keeper = os.posix_spawn(sys.executable, command, os.environ)

    def _serve(self, link: socket.socket) -> None:
        descriptors: list[int] = []
        try:
            if body := _receive(link, descriptors):
                launch = _DECODER.decode(body)
                if not (launch.is_sweep_point and self._pass_to_spare(launch, body, descriptors)):
                    answer, *kept = descriptors
                    os.write(answer, b"+" if self._fork_supervisor(launch, kept) else b"-")
            else:
                self._end_strays()
                link.sendall(b"+")
        except OSError:
            link.close()
            self._link = None
        finally:
            for descriptor in reversed(descriptors):  # Claims end first, so the next rank finds them free.
                os.close(descriptor)

    def _pass_to_spare(self, launch: Launch, body: bytes, descriptors: list[int]) -> bool:
        """The spare itself answers the keeper, and begins the rank only after that."""
        for pid, channel in list(self._channels.items()):
            try:
                channel.settimeout(0)
                if channel.recv(1):
                    channel.settimeout(_SEND_SECONDS)
                    _send(channel, body, descriptors)
                    self._supervisors[pid] = launch.grace_seconds
                    return True
            except BlockingIOError:
                continue  # It is busy.
            except TimeoutError:
                os.kill(pid, signal.SIGKILL)
            except OSError:
                pass
            self._channels.pop(pid).close()
        return False

    def _fork_supervisor(self, launch: Launch, descriptors: list[int]) -> bool:
        ours, theirs = socket.socketpair() if launch.is_sweep_point else (None, None)
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            if (pid := os.fork()) == 0:
                _become_supervisor(launch, descriptors, theirs)
        except OSError:
            return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
        self._supervisors[pid] = launch.grace_seconds
        if ours and theirs:
            self._channels[pid] = ours
            theirs.close()
        write_pid(descriptors[0], pid)
        return True

    def _reap(self) -> None:
        died = False
        with suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = reaped
                died |= pid == self._keeper or (pid in self._supervisors and status != 0)
                self._supervisors.pop(pid, None)
                if channel := self._channels.pop(pid, None):
                    channel.close()
                if pid == self._keeper:
                    self._keeper = 0
        if died:
            self._end_strays()
        if not self._keeper and not self._stopping:
            time.sleep(0.5)  # A keeper that cannot start must not spin.

    def _end_strays(self) -> None:
        """A child that we did not start is the orphan of a dead supervisor or keeper."""

        def strays() -> list[psutil.Process]:
            known = {self._keeper, *self._supervisors}
            return ours_among(
                with_descendants(child for child in psutil.Process().children() if child.pid not in known)
            )

        end_all(strays, grace=0)

    def _end_everything(self) -> None:
        # Supervisors go first, while the keeper can still tidy up after them.
        supervisors = [child for child in psutil.Process().children() if child.pid in self._supervisors]
        end_all(lambda: supervisors, max(self._supervisors.values(), default=0) + 3)
        if self._keeper:
            # The head cannot tell a node that has shut down from one that is cut off, and would wait for its ranks.
            with suppress(psutil.Error):
                keeper = psutil.Process(self._keeper)
                keeper.send_signal(LAST_REPORT_SIGNAL)
                keeper.wait(_LAST_REPORT_SECONDS)
        end_all(descendants, grace=0)


def _send(link: socket.socket, body: bytes, descriptors: list[int]) -> None:
    message = len(body).to_bytes(4) + body
    if rest := message[socket.send_fds(link, [message], descriptors) :]:
        link.sendall(rest)


def _receive(link: socket.socket, descriptors: list[int]) -> bytes:
    """Returns a message's body, and adds the descriptors that came with it to the list."""
    header, received, _, _ = socket.recv_fds(link, 4, _MAX_DESCRIPTORS)
    descriptors += received
    size = int.from_bytes(header)
    body = link.recv(size, socket.MSG_WAITALL) if size else b""
    if len(header) < 4 or len(body) < size:
        raise ConnectionError
    return body


def _become_supervisor(launch: Launch, keep: list[int], channel: socket.socket | None) -> None:
    """`keep` holds the rank's liveness file, and then its claims."""
    exit_code = 1
    try:
        write_pid(keep[0], os.getpid())  # The guardian may die before it does, and a rank with no pid is run again.
        signal.set_wakeup_fd(-1)
        gc.disable()  # It must not close the guardian's descriptors a second time.
        umask, forked_at = os.umask(0o077), time.monotonic()
        while True:
            os.umask(umask)
            _close_all_but([*keep, channel.fileno()] if channel else keep)
            if unwritten := supervise(launch):
                add_record(keep[0], unwritten)
            # The offer comes first, so that the launch which this rank's end sets off finds it.
            is_spare = channel is not None and _is_young(forked_at) and _offer_as_spare(channel)
            for descriptor in reversed(keep):  # Claims end first, so the next rank finds them free.
                os.close(descriptor)
            keep = []
            if not (channel and is_spare and (next_launch := _await_launch(channel, keep))):
                break
            launch = next_launch
        exit_code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def _close_all_but(keep: list[int]) -> None:
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor in keep:
            os.set_inheritable(descriptor, False)
        elif descriptor > 2:
            with suppress(OSError):
                os.close(descriptor)


def _is_young(forked_at: float) -> bool:
    times = os.times()
    has_used_little = times.children_user + times.children_system < _MOST_SPARE_CPU_SECONDS
    return has_used_little and time.monotonic() - forked_at < _OLDEST_SPARE_SECONDS


def _offer_as_spare(channel: socket.socket) -> bool:
    """Only a supervisor with no children left may take another rank, whose processes they would be taken for."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        with suppress(OSError):
            os.chdir("/")  # A folder that a process is in counts as being in use.
            return bool(channel.send(b"+"))
    return False


def _await_launch(channel: socket.socket, descriptors: list[int]) -> Launch | None:
    with suppress(OSError):
        if select.select([channel], [], [], _SPARE_SECONDS)[0]:
            launch = _DECODER.decode(_receive(channel, descriptors))
            # A signal that was meant for the last rank must not reach this one.
            if signal.sigpending() <= {signal.SIGCHLD}:
                answer = descriptors.pop(0)
                write_pid(descriptors[0], os.getpid())
                with suppress(BrokenPipeError):  # The keeper has died, and the next one goes by the pid.
                    os.write(answer, b"+")
                return launch
    return None
