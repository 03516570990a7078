"""The files that a rank leaves on its host, and how they show whether it is still running.

Each guardian and supervisor keeps a liveness file in the run folder open and locked for life, with its pid at the
start. A cleaner of /tmp can remove the file's name, but not the open file, which is then reached through /proc.

After the pid, a rank's liveness file has a line for each of its GPUs and one for its grace period.
A supervisor that cannot write its record to the node's disk adds the record as a last line.
"""

import fcntl
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import DecodeError, Struct, json

from sky.agent.layout import NodeFolder
from sky.agent.messages import Outcome, RankId, RankProgress
from sky.common.atomic import write_private
from sky.common.file_locks import try_lock
from sky.common.job_notes import append_notes
from sky.model.jobs import GRACE_SECONDS, NOTES, JobUsage, stream_name

_RECORD_SIZE = 1024
_LARGEST_RECORD = 1 << 14  # An outcome's detail can exceed the usual size.
PID_WIDTH = 16
_GRACE = "grace="
_RECORD = "record="
_PATH = re.compile(r"/sky-\w+/ranks/(\d+\.-?\d+\.\d+)$")
_notes_lock = threading.Lock()
_spare_files: list[str] = []  # Short ranks pass their liveness files on, since ext4 is slow to reuse inodes just freed.


# The files in the job's folder, which outlive a reboot


class RankRecord(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome | None = None
    usage: JobUsage | None = None
    is_lingering: bool = False  # The command has succeeded, and its background processes still run.
    ended_at: float | None = None  # This is by the node's own clock.


class RankFiles:
    def __init__(self, node: NodeFolder, rank: RankId) -> None:
        self.folder = node.job(rank.job_id)
        self.log = f"{self.folder}/{stream_name(rank.attempt, rank.rank)}"
        self.script = f"{self.folder}/{rank.attempt}.{rank.rank}.sh"
        self.record = f"{self.folder}/{rank.attempt}.{rank.rank}.json"


def write_record(path: str, record: RankRecord) -> None:
    """The record is written in place at a fixed size, so that an outcome can be recorded on a disk that has filled."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        os.write(descriptor, json.encode(record).ljust(_RECORD_SIZE))
    finally:
        os.close(descriptor)


def read_record(path: str) -> RankRecord | None:
    """Returns None if the rank never started."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return json.decode(os.read(descriptor, _LARGEST_RECORD), type=RankRecord)
    except DecodeError:
        return RankRecord()
    finally:
        os.close(descriptor)


def write_progress(record_path: str, progress: RankProgress) -> None:
    write_private(_progress_path(record_path), json.encode(progress), durably=False)


def read_progress(record_path: str) -> RankProgress | None:
    try:
        with open(_progress_path(record_path), "rb") as file:
            return json.decode(file.read(), type=RankProgress)
    except (OSError, DecodeError):
        return None


def _progress_path(record_path: str) -> str:
    return f"{record_path.removesuffix('.json')}.progress"


def add_notes(node: NodeFolder, job_id: int, notes: tuple[str, ...]) -> None:
    """Stores sky's own notes beside the job's output, each once. A full disk loses the note, not the job."""
    if notes:
        with suppress(OSError), _notes_lock:
            os.makedirs(node.job(job_id), exist_ok=True)
            with open(f"{node.job(job_id)}/{NOTES}", "a+b") as file:
                file.seek(0)
                known = file.read()
                lines = dict.fromkeys(f"{note}\n".encode(errors="backslashreplace") for note in notes)
                append_notes(node.job(job_id), file, b"".join(line for line in lines if line not in known))


# The liveness files in the run folder


def write_pid(descriptor: int, pid: int) -> None:
    os.pwrite(descriptor, str(pid).encode().ljust(PID_WIDTH), 0)


def living_pid(descriptor: int) -> int | None:
    """Returns the pid of the process that has this liveness file locked, or None if none has."""
    if not try_lock(descriptor, shared=True):
        with suppress(ValueError):
            return int(os.pread(descriptor, PID_WIDTH, 0))
    return None


def path_of(node: NodeFolder, name: str) -> str:
    """Returns a path that opens the liveness file with this name, even if the file has been deleted."""
    path = f"{node.existing_run_folder() or node.path + '/run'}/{name}"
    if os.path.exists(path):
        return path
    return next((link for found, link in held_files(node) if os.path.basename(found) == name), path)


def held_files(node: NodeFolder) -> Iterator[tuple[str, str]]:
    """Yields the former path and a /proc link of each file that this node's guardian and supervisors have open."""
    command_end = os.fsencode("\0".join(("", "-m", "sky.agent", "guard", node.path, "")))
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if os.stat(f"/proc/{pid}").st_uid != os.getuid():
                continue
            with open(f"/proc/{pid}/cmdline", "rb") as command:
                if not command.read().endswith(command_end):
                    continue
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    link = f"/proc/{pid}/fd/{number}"
                    yield os.readlink(link).removesuffix(" (deleted)"), link


class RankLiveness:
    """A rank's liveness file, opened for reading. It goes on working if the file is deleted."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._descriptor)

    def supervisor_pid(self) -> int | None:
        """Returns the supervisor's pid, for as long as the supervisor lives."""
        return living_pid(self._descriptor)

    def await_end(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def was_forked(self) -> bool:
        return bool(os.pread(self._descriptor, PID_WIDTH, 0).strip())

    def gpu_ids(self) -> list[str]:
        return [line for line in self._lines() if not line.startswith((_GRACE, _RECORD))]

    def grace_seconds(self) -> float:
        return float(self._value(_GRACE) or GRACE_SECONDS)

    def record(self) -> RankRecord | None:
        try:
            return json.decode(self._value(_RECORD), type=RankRecord)
        except DecodeError:
            return None

    def _value(self, prefix: str) -> str:
        return next((line.removeprefix(prefix) for line in self._lines() if line.startswith(prefix)), "")

    def _lines(self) -> list[str]:
        content = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, PID_WIDTH)
        return content.decode(errors="replace").split("\n")


def create(node: NodeFolder, rank: RankId, gpu_ids: Iterable[str], grace_seconds: float) -> int:
    """Creates a rank's liveness file. Returns it locked, for the supervisor to inherit."""
    import tempfile  # It loads `random`, which slows the guardian's forks.

    content = (" " * PID_WIDTH + "\n".join([*gpu_ids, f"{_GRACE}{grace_seconds}"])).encode()
    with suppress(IndexError, OSError):
        return _reuse(_spare_files.pop(), f"{node.run}/ranks/{rank}", content)
    try:
        return _create_in(node.run, rank, content)
    except OSError:
        remove(node, rank)
    # /tmp is full, or has just been emptied. A file needs no name in order to work, so this one leaves none behind.
    spare = tempfile.mkdtemp(prefix="sky-", dir="/dev/shm")
    try:
        return _create_in(spare, rank, content)
    finally:
        shutil.rmtree(spare, ignore_errors=True)


def _create_in(folder: str, rank: RankId, content: bytes) -> int:
    with suppress(FileExistsError):
        os.mkdir(f"{folder}/ranks")
    descriptor = os.open(f"{folder}/ranks/{rank}", os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, content)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _reuse(spare: str, path: str, content: bytes) -> int:
    """The file takes the rank's name last, so that a new keeper never finds the earlier rank's pid under it."""
    descriptor = os.open(spare, os.O_RDWR)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, os.write(descriptor, content))
        os.rename(spare, path)
    except OSError:
        os.close(descriptor)
        os.unlink(spare)
        raise
    return descriptor


def remove(node: NodeFolder, rank: RankId, *, keeps_as_spare: bool = False) -> None:
    """Removes a rank's liveness file. Its log and its record stay."""
    path = f"{node.run}/ranks/{rank}"
    if keeps_as_spare:
        with suppress(OSError):
            os.rename(path, spare := f"{node.run}/spare-{rank}")
            _spare_files.append(spare)
            return
    with suppress(OSError):
        os.unlink(path)


def add_record(descriptor: int, record: RankRecord) -> None:
    os.pwrite(descriptor, f"\n{_RECORD}".encode() + json.encode(record), os.fstat(descriptor).st_size)


def find_all(node: NodeFolder) -> dict[RankId, RankLiveness]:
    """Opens the ranks' liveness files, even deleted ones whose supervisors live. The caller closes them."""
    paths = [(match[1], link) for path, link in held_files(node) if (match := _PATH.search(path))]
    if run := node.existing_run_folder():
        with suppress(FileNotFoundError):
            paths = [(name, f"{run}/ranks/{name}") for name in os.listdir(f"{run}/ranks")] + paths
    found = {}
    for name, path in paths:
        if (rank := RankId.parse(name)) not in found:
            with suppress(OSError):
                found[rank] = RankLiveness(path)
    return found
