"""Reads the state of bucket mounts, waits for their uploads and unmounts them. Any process of sky may do so.

node-N/buckets/KEY/   mount.json, rclone's log and its cache; outlives a reboot
run/bucket-KEY        locked while its supervisor lives; holds the supervisor's pid, and then a BucketAccess
"""

import base64
import glob
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from msgspec import DecodeError, Struct, json

from sky.agent import processes, rank_files
from sky.agent.layout import NodeFolder
from sky.common.file_locks import try_lock
from sky.model.errors import SkyError
from sky.model.snapshot import digest_of

_POLL_SECONDS = 0.2
# A closed file reaches rclone's queue a moment late. One that stays out of it is open in another job.
_IDLE_POLLS = 6
_TRIES = 2  # Within each try, rclone repeats a request that may yet succeed.
_FAILED_TRY = re.compile(r"ERROR : (.*): vfs cache: failed to upload try #(\d+), will retry in \S+ (.*)")
_FLUSH_LIMIT = 80  # The client waits 120 s for the whole stop.


class MountSpec(Struct, frozen=True):
    """All that is needed to mount a bucket again, apart from credentials."""

    path: bytes
    url: str
    cached: bool
    settings: dict[str, str]
    credential_names: tuple[str, ...]  # The values of these variables of the task were not stored.


class BucketAccess(Struct, frozen=True, rename={"variables_fingerprint": "variables_mark"}):
    password: str  # This opens rclone's remote control.
    variables_fingerprint: str  # This stands for the variables that rclone was started with.


class MountedBucket:
    """A mount that this node has recorded, whether or not its rclone runs."""

    def __init__(self, node: NodeFolder, wanted: MountSpec) -> None:
        self._node, self.wanted = node, wanted
        self.path = os.fsdecode(wanted.path)
        self._key = digest_of(wanted.path)[:16]
        self.folder = f"{node.path}/buckets/{self._key}"
        self.wanted_file = f"{self.folder}/mount.json"
        self.log = f"{self.folder}/rclone.log"
        self.cache = f"{self.folder}/cache"

    def __str__(self) -> str:
        return f"{self.wanted.url} at {self.path}"

    @property
    def liveness_file(self) -> str:
        return rank_files.path_of(self._node, f"bucket-{self._key}")

    def running(self) -> tuple[psutil.Process, BucketAccess] | None:
        """Returns the mount's supervisor and how to reach its rclone, if the supervisor lives."""
        with suppress(OSError, ValueError, DecodeError, psutil.Error), open(self.liveness_file, "rb") as file:
            if not try_lock(file, shared=True):
                return psutil.Process(int(file.read(rank_files.PID_WIDTH))), json.decode(file.read(), type=BucketAccess)
        return None

    def is_up(self) -> bool:
        return self.running() is not None and self.is_attached()

    def is_attached(self) -> bool:
        """Whether the kernel lists the mount, which it does even after rclone has died."""
        return mount_table().get(self.path) == self.device

    @property
    def device(self) -> str:
        """This name tells the mount from what another cluster, or the user, has mounted at the same path."""
        return f"sky-{digest_of(os.fsencode(self.folder))[:16]}"

    def unsent(self) -> set[str]:
        return unsent_in(self.cache)

    def unmount(self, *, even_if_busy: bool) -> bool:
        if self.is_attached():
            helper = shutil.which("fusermount3") or "fusermount"
            with suppress(OSError):
                subprocess.run([helper, "-uz" if even_if_busy else "-u", self.path], capture_output=True)
            if self.is_attached():
                return False
        if running := self.running():
            family = processes.with_descendants([running[0]])
            processes.end_all(lambda: family, grace=5)
        return True


def recorded_mounts(node: NodeFolder) -> list[MountedBucket]:
    mounts = []
    for path in sorted(glob.glob(f"{glob.escape(node.path)}/buckets/*/mount.json")):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            mounts.append(MountedBucket(node, json.decode(file.read(), type=MountSpec)))
    return mounts


def unsent_in(cache: str) -> set[str]:
    """Returns the files of a cache that are not uploaded yet, according to rclone's own metadata."""
    found = set()
    for folder, _, names in os.walk(f"{cache}/vfsMeta"):
        for name in names:
            with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as metadata:
                # A metadata file that is being rewritten is empty for an instant.
                if not re.search(rb'"Dirty":\s*false', metadata.read()):
                    found.add(f"{folder}/{name}")
    return found


def mount_table() -> dict[str, str]:
    """Returns the device at each mount point. A stat would hang or fail on a mount whose server is gone."""
    with open("/proc/self/mounts", "rb") as table:
        rows = [line.split(b" ") for line in table]
    return {_unescaped(row[1]): _unescaped(row[0]) for row in rows}


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field))


def flush(node: NodeFolder, keep_waiting: Callable[[], bool] = lambda: True) -> bool:
    """Waits for cached writes to upload. Returns False if `keep_waiting` ends the wait, and raises if one fails."""
    return all(flush_one(mount, keep_waiting) for mount in recorded_mounts(node))


def flush_one(mount: MountedBucket, keep_waiting: Callable[[], bool]) -> bool:
    if not (unsent := mount.unsent()):
        return True
    idle_polls = 0
    with open(mount.log, errors="replace") as log:
        log.seek(0, os.SEEK_END)
        # Files that other jobs write from now on are not waited for.
        while unsent and idle_polls < _IDLE_POLLS:
            idle_polls = 0 if _uploads_left(mount) else idle_polls + 1
            for name, tries, cause in _FAILED_TRY.findall(log.read()):
                if int(tries) >= _TRIES:
                    raise _failed(mount, f"{name}: {cause.rpartition('to remote: ')[2][:150]}")
            if not keep_waiting():
                return False
            time.sleep(_POLL_SECONDS)
            unsent &= mount.unsent()
    return True


def _uploads_left(mount: MountedBucket) -> int:
    from http.client import HTTPConnection, HTTPException  # It loads TLS, which slows the guardian's forks.

    if (running := mount.running()) is None:
        raise _failed(mount, "its rclone is not running")
    supervisor, access = running
    try:
        sockets = [found for child in supervisor.children() for found in child.net_connections("tcp4")]
        port = next(found.laddr[1] for found in sockets if found.status == psutil.CONN_LISTEN and found.laddr)
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        try:
            login = base64.b64encode(f"sky:{access.password}".encode()).decode()
            connection.request("POST", "/vfs/stats", headers={"Authorization": f"Basic {login}"})
            cache = json.decode(connection.getresponse().read())["diskCache"]
        finally:
            connection.close()
        return int(cache["uploadsInProgress"] + cache["uploadsQueued"])
    except (OSError, HTTPException, ValueError, KeyError, StopIteration, psutil.Error) as error:
        raise _failed(mount, "its rclone does not answer") from error


def _failed(mount: MountedBucket, cause: str) -> SkyError:
    return SkyError(
        f"could not upload to {mount.wanted.url} ({cause}). The files stay in {mount.cache}, "
        "and go up once the bucket is mounted and takes them"
    )


def unmount_all(node: NodeFolder) -> list[str]:
    """Returns why some writes could not be uploaded. An upload that is going well is not cut off."""
    deadline, problems, mounts = time.monotonic() + _FLUSH_LIMIT, [], recorded_mounts(node)
    for mount in mounts:
        try:
            flushed = not mount.running() or flush_one(mount, lambda: time.monotonic() < deadline)
        except SkyError as error:
            problems.append(f"The cached mount {error}.")
        else:
            if not flushed:
                raise SkyError(f"{mount} is still uploading. Try again in a while.")
    for mount in mounts:
        mount.unmount(even_if_busy=True)
    return problems


def require_deletable(node: NodeFolder) -> None:
    """Deleting the cluster's folder must reach into no mount, ours or the user's, and lose no cached write."""
    top = os.path.realpath(node.cluster)
    if inside := [path for path in mount_table() if path.startswith(f"{top}/")]:
        raise SkyError(f"Nothing was deleted, since {inside[0]} is a mount. Unmount it, and try again.")
    for cache in glob.glob(f"{glob.escape(node.cluster)}/node-*/buckets/*/cache"):
        if unsent_in(cache):
            raise SkyError(
                f"Nothing was deleted, since {cache} holds writes that never reached their bucket. "
                "Move or delete that folder, or leave out --delete-files."
            )
