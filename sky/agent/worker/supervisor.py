"""A supervisor owns one rank. It starts the command, logs its output, ends its descendants and records the outcome.

It is forked from the guardian, and needs neither the keeper, the dispatcher nor Ray to finish its work.
"""

import fcntl
import math
import os
import resource
import select
import signal
import struct
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from sky.agent.buckets.mount import flush
from sky.agent.layout import NodeFolder
from sky.agent.messages import Outcome, RankProgress
from sky.agent.processes import (
    SignalReader,
    adopt_orphans,
    descendants,
    end_all,
    memory_kills,
    only_other_clusters_are_left,
    terminate_once,
    was_killed_for_memory,
)
from sky.agent.rank_files import RankRecord, write_progress, write_record
from sky.agent.worker.output import METRICS_LIMIT, BoundedLog, MetricReader
from sky.common.file_locks import try_lock
from sky.model.errors import SkyError
from sky.model.jobs import GRACE_SECONDS, LOG_LIMIT, JobUsage

PREEMPTION_SIGNAL = signal.SIGUSR1
SERVER_SIGNAL = signal.SIGRTMIN
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR2}  # LSF sends the last two before TERM.
SIGNALS = {signal.SIGCHLD, signal.SIGCONT, PREEMPTION_SIGNAL, SERVER_SIGNAL, *_STOP_SIGNALS}
_IGNORED = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1)
_TERM_FOLLOWS_SECONDS = 2.0
_PREEMPTION_GRACE_SECONDS = 90.0
_LAST_OUTPUT_SECONDS = 1.0  # This lets a `tee` or the like pass on what the command printed last.
_PROGRESS_SECONDS = 0.5
_MISSING_LEASE_SECONDS = 5.0  # This lets the keeper write the lease again after its folder was cleaned.
_SMALL_PIPE, _LARGE_PIPE = 1 << 16, 1 << 20
_LEASE = struct.Struct("d")


class PeerServer(Struct, frozen=True):
    """The server that runs the `ssh` commands of a gang's other ranks. It starts at each SERVER_SIGNAL."""

    command: tuple[bytes, ...]
    environment: dict[bytes, bytes]
    lease_file: str | None  # A finished rank stops waiting for such commands if its node is cut off from the head.


class Launch(Struct, frozen=True, kw_only=True):
    """All that a supervisor needs to run one command."""

    command: tuple[bytes, ...]
    environment: dict[bytes, bytes]
    folder: bytes
    log: str
    record: str
    time_limit: float | None = None
    takes_notice: bool = False
    lease_file: str | None = None
    lock_file: str | None = None  # The supervisor locks this file while the command runs.
    node_to_flush: str | None = None  # This is the node's folder, if the node has cached bucket mounts.
    grace_seconds: float = GRACE_SECONDS
    log_limit: int = LOG_LIMIT
    umask: int | None = None
    is_in_gang: bool = False  # A gang's background processes last until the whole job ends.
    leaves_services: bool = False  # A framework's runner leaves processes behind, which needs no note.
    background_seconds: float = 0  # What the command leaves in the background gets this long to finish.
    is_sweep_point: bool = False  # The supervisor then stays for a moment, in case another point follows.
    server: PeerServer | None = None


def clock() -> float:
    """This clock counts through a suspend, as the other hosts' clocks do."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def write_lease(path: str, valid_until: float) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, _LEASE.pack(valid_until))
    finally:
        os.close(descriptor)


def supervise(launch: Launch) -> RankRecord | None:
    """Returns the record if it could not be written. SIGNALS must be blocked since the fork, so none is missed."""
    if os.getsid(0) != os.getpid():
        os.setsid()
    adopt_orphans()
    usage = JobUsage(0, 0)
    try:
        supervisor = _Supervisor(launch)
        outcome, usage = supervisor.run(), JobUsage(round(supervisor.cpu_seconds, 3), supervisor.peak_kib >> 10)
    except (OSError, ValueError) as error:
        end_all(descendants, grace=0)
        outcome = Outcome("not started", 126, f"could not be started: {error}"[:400])
    record = RankRecord(outcome, usage, ended_at=time.time())
    try:
        write_record(launch.record, record)
    except OSError:
        return record
    return None


class _Supervisor:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self.cpu_seconds, self.peak_kib = 0.0, 0  # These cover the children that have been reaped.
        self._log = BoundedLog(launch.log, launch.log_limit)
        self._metrics = MetricReader()
        self._notes: list[str] = []
        self._progress_is_new = False
        self._progress_written_at = -math.inf
        self._signals = SignalReader(SIGNALS)
        self._poll = select.poll()
        self._poll.register(self._signals.descriptor, select.POLLIN)
        self._output: int | None = None
        self._read_size = _SMALL_PIPE
        self._pid = 0
        self._exit_code: int | None = None
        self._has_children = False
        self._is_serving = False
        self._interruption: Outcome | None = None
        self._grace_seconds = launch.grace_seconds
        self._lease_until = clock() + _MISSING_LEASE_SECONDS
        self._checked_at = self._continued_at = -math.inf

    def run(self) -> Outcome:
        if self._launch.lock_file:
            self._take_lock(self._launch.lock_file)
        outcome = self._interruption or self._run_command()
        self._end_descendants()
        self._read_last_output()
        if self._launch.node_to_flush and outcome.cause not in ("stopped", "lost"):
            outcome = self._flush_buckets(outcome, NodeFolder(self._launch.node_to_flush))
        if lost := self._log.close():
            self._note(f"The disk had no space for the last {lost} bytes of the log.")
        self._write_progress()
        return outcome

    def _run_command(self) -> Outcome:
        launch, kills_before, began = self._launch, memory_kills(), clock()
        self._start()
        self._wait_until(lambda: self._exit_code is not None or bool(self._interruption), launch.time_limit)
        if self._exit_code == 0:
            self._wait_until(lambda: bool(self._interruption), self._seconds_until_term(clock() - began))
        if self._exit_code is None or (
            self._interruption and (self._interruption.cause == "lost" or not self._exit_code)
        ):
            return self._interruption or Outcome("timed out")
        out_of_memory = was_killed_for_memory(self._exit_code, kills_before)
        if self._has_children or (launch.server and self._exit_code == 0):
            self._handle_leftovers()
        if self._is_serving and self._interruption and self._interruption.cause == "lost":
            return self._interruption
        return Outcome("out of memory" if out_of_memory else "exited", self._exit_code)

    def _seconds_until_term(self, seconds_run: float) -> float:
        """A job that exits cleanly on a scheduler's TERM has not finished, and it may get that signal before we do.

        When Slurm cancels, CONT comes first. A wall time gives no such sign, so a job waits for a share of its run.
        """
        seconds = self._continued_at + _TERM_FOLLOWS_SECONDS - clock()
        if "SLURM_JOB_ID" in os.environ or "LSB_JOBID" in os.environ:
            return max(seconds, min(_TERM_FOLLOWS_SECONDS, seconds_run / 20))
        return seconds

    def _start(self) -> None:
        launch = self._launch
        for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
            with suppress(OSError, ValueError):
                hard = resource.getrlimit(limit)[1]
                resource.setrlimit(limit, (hard, hard))
        if launch.umask is not None:
            os.umask(launch.umask)
        os.chdir(launch.folder)
        # The job gets a pipe, because opening /dev/stderr for writing would truncate a file.
        self._output, writer = os.pipe()
        os.set_blocking(self._output, False)
        self._poll.register(self._output, select.POLLIN)
        self._pid = os.posix_spawnp(
            launch.command[0],
            launch.command,
            launch.environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, writer, 1), (os.POSIX_SPAWN_DUP2, writer, 2)],
            setpgroup=0,  # Its own `kill 0` must not reach us.
            setsigmask=(),
            setsigdef=_IGNORED,
        )
        os.close(writer)
        self._has_children = True

    def _handle_leftovers(self) -> None:
        """The command has exited, but has left processes in the background, or other ranks may yet start some."""
        self._wait_until(lambda: bool(self._interruption) or not self._has_children, self._launch.background_seconds)
        self._wait_until(lambda: self._output is None or not self._has_children, _LAST_OUTPUT_SECONDS)
        deadline = clock() + self._grace_seconds
        while self._has_children and not self._interruption and clock() < deadline and _only_filters_are_left():
            self._wait_until(lambda: not self._has_children, 0.2)
        if self._launch.is_in_gang and self._exit_code == 0 and self._is_needed():
            self._write_progress()
            with suppress(OSError):  # If the head cannot learn of it, nobody would ever end the wait.
                write_record(self._launch.record, RankRecord(is_lingering=True))
                self._wait_until(lambda: bool(self._interruption) or not self._is_needed(), None)
        elif not (self._launch.leaves_services or self._is_serving) and (names := _names_of_descendants()):
            self._note(
                f"Background processes were ended with the script that started them: {names}. "
                "End the script with `wait`, or run them as a job of their own."
            )

    def _is_needed(self) -> bool:
        if self._has_children or (server := self._launch.server) is None:
            return self._has_children
        return not (server.lease_file and self._lease_ran_out(server.lease_file))

    def _start_server(self, server: PeerServer) -> None:
        with suppress(OSError):  # The keeper tells the caller that no server came.
            os.posix_spawn(
                server.command[0], server.command, server.environment, setsid=True, setsigmask=(), setsigdef=_IGNORED
            )
            self._has_children = self._is_serving = self._progress_is_new = True

    def _end_descendants(self) -> None:
        """Sends one TERM to the processes that are alive now, so that what a trap starts can finish its work."""

        def are_gone() -> bool:
            return not self._has_children or only_other_clusters_are_left()

        if are_gone():
            return
        terminate_once(descendants(), self._pid)
        deadline = clock() + self._grace_seconds
        while not are_gone() and (left := deadline - clock()) > 0:
            self._wait_until(lambda: not self._has_children, min(left, 0.2))
        if not are_gone():
            self._note(f"The job was killed {self._grace_seconds:g} s after TERM; --grace-period gives it longer.")
        # A scan of /proc misses a process that forks and exits meanwhile; only wait() knows that none is left.
        while not are_gone() and end_all(descendants, grace=0):
            self._reap()

    def _flush_buckets(self, outcome: Outcome, node: NodeFolder) -> Outcome:
        """A rank is done only when its cached writes are in their bucket."""

        def keep_waiting() -> bool:
            self._step(0)
            return self._interruption is None

        self._interruption = None
        try:
            flush(node, keep_waiting)
        except (SkyError, OSError) as error:
            self._log.write(f"sky: this job {error}.\n".encode(errors="backslashreplace"))
            if outcome.exit_code == 0:
                return Outcome("exited", 1, ascii(str(error))[1:-1][:450])
        return self._interruption or outcome

    def _take_lock(self, path: str) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(OSError):  # Some cluster file systems are mounted without locks.
            while not (self._interruption or try_lock(descriptor)):
                self._step(0.05)

    def _wait_until(self, is_done: Callable[[], bool], seconds: float | None) -> None:
        deadline = math.inf if seconds is None else clock() + seconds
        while not is_done() and (left := deadline - clock()) > 0:
            self._step(min(left, _PROGRESS_SECONDS))

    def _step(self, seconds: float) -> None:
        """Waits for output or a signal, and deals with it."""
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._output:
                self._read_output()
            else:
                self._handle_signals()
        if (now := clock()) - self._checked_at >= _PROGRESS_SECONDS / 2:
            self._checked_at = now
            self._log.retry()
            if self._launch.lease_file and self._lease_ran_out(self._launch.lease_file):
                self._interruption = self._interruption or Outcome("lost", detail="its host was cut off from the head")
        if now - self._progress_written_at >= _PROGRESS_SECONDS:
            self._write_progress()

    def _handle_signals(self) -> None:
        received = self._signals.read()
        self._reap()
        if signal.SIGCONT in received:
            self._continued_at = clock()
        if PREEMPTION_SIGNAL in received and self._launch.takes_notice:
            # However the job exits now, it has not finished.
            self._interruption = Outcome("lost", detail="its machine was about to be taken away")
            self._grace_seconds = max(self._grace_seconds, _PREEMPTION_GRACE_SECONDS)
        elif received & _STOP_SIGNALS:
            self._interruption = self._interruption or Outcome("stopped")
        if SERVER_SIGNAL in received and self._launch.server and not self._interruption:
            self._start_server(self._launch.server)

    def _reap(self) -> None:
        try:
            while (reaped := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, used = reaped
                self.cpu_seconds += used.ru_utime + used.ru_stime
                self.peak_kib = max(self.peak_kib, used.ru_maxrss)
                if pid == self._pid:
                    self._exit_code = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            self._has_children = False

    def _read_output(self) -> bool:
        """Returns whether there was any output."""
        if self._output is None:
            return False
        try:
            data = os.read(self._output, self._read_size)
        except BlockingIOError:
            return False
        if not data:
            self._poll.unregister(self._output)
            self._output = None
            return False
        if len(data) == self._read_size == _SMALL_PIPE:
            # Only a fast writer gets a large pipe, since the kernel limits what all of a user's pipes may hold.
            self._read_size = _LARGE_PIPE
            with suppress(OSError):
                fcntl.fcntl(self._output, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)
        self._log.write(data)
        self._progress_is_new |= self._metrics.feed(data)
        if self._log.is_over_limit:
            self._note(
                f"The log is near its limit of {self._launch.log_limit / 2**20:,.2f} MiB, so the last of its output "
                "is added only when the job ends. `clusters.log_limit` in config.yaml sets the limit."
            )
        if unread := self._metrics.first_unread:
            self._note(f"SKY_METRIC ignores {unread!r}. Print NAME=NUMBER, such as loss=0.3.")
        if self._metrics.has_too_many:
            self._note(f"Only the first {METRICS_LIMIT} SKY_METRIC names are kept. Report fewer.")
        return True

    def _read_last_output(self) -> None:
        # The count is bounded, because a process that we may not signal could write for ever.
        for _ in range(_LARGE_PIPE // _SMALL_PIPE):
            if not self._read_output():
                break
        self._progress_is_new |= self._metrics.feed(b"\n")

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)
            self._progress_is_new = True

    def _write_progress(self) -> None:
        if self._progress_is_new and self._launch.record != os.devnull:
            self._progress_written_at = clock()
            with suppress(OSError):
                progress = RankProgress(self._metrics.metrics, tuple(self._notes), is_serving=self._is_serving)
                write_progress(self._launch.record, progress)
                self._progress_is_new = False

    def _lease_ran_out(self, path: str) -> bool:
        # The last lease that was read still holds if the file has been deleted.
        with suppress(OSError, struct.error), open(path, "rb") as file:
            self._lease_until = _LEASE.unpack(file.read())[0]
        return self._lease_until < clock()


def _names_of_descendants() -> str:
    names = set()
    for process in descendants():
        with suppress(Exception):  # It has just ended.
            names.add(process.name().encode(errors="backslashreplace").decode())
    return ", ".join(sorted(names)[:5])


def _only_filters_are_left() -> bool:
    """Whether every descendant reads a pipe, as `tee` or `gzip` does. They end once they have passed it all on."""
    inputs = []
    for process in descendants():
        with suppress(OSError):
            inputs.append(os.readlink(f"/proc/{process.pid}/fd/0"))
    return all(source.startswith("pipe:") for source in inputs)
