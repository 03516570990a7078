"""Copies a bucket to a folder, replacing only what an earlier copy put there and that is unchanged."""

import filecmp
import os
import shutil
import stat
from collections.abc import Mapping

from msgspec import msgpack

from sky.agent.buckets.rclone import open_bucket
from sky.agent.workdir import disk, entries
from sky.common.rclone import Rclone
from sky.model.buckets import locate
from sky.model.errors import SkyError
from sky.model.snapshot import digest_of, name_some

_ARRIVALS = ".sky-arriving"

# For each file, the ledger lists the sizes and times of the versions that a copy put there.
_Ledger = dict[bytes, list[tuple[int, int]]]


def copy(url: str, destination: str, ledgers: str, variables: Mapping[str, str]) -> None:
    """One object becomes the file `destination`, unless that is a folder or ends with a slash."""
    rclone, first = open_bucket(locate(url), variables)
    if first is None and rclone.location.path:
        raise SkyError(f"Cannot copy {url}: nothing is there. Check the path.")
    folder, new_name = destination, None
    if rclone.is_one_object(first) and not destination.endswith("/") and not os.path.isdir(destination):
        folder, new_name = os.path.split(destination)
    folder = os.path.realpath(folder)
    ledger_file = f"{ledgers}/copied-{digest_of(os.fsencode(folder))[:16]}"
    with disk.explained(f"copy {url}"), disk.Lock(f"{ledger_file}.lock").held():
        # Downloads land aside first, so that a conflict or a break leaves the destination as it was.
        arrivals = f"{folder}/{_ARRIVALS}"
        shutil.rmtree(arrivals, ignore_errors=True)
        os.makedirs(arrivals)
        try:
            _download(rclone, arrivals, folder, None if new_name == first else new_name)
            _move_in(url, os.fsencode(arrivals), os.fsencode(folder), ledger_file)
        finally:
            shutil.rmtree(arrivals, ignore_errors=True)


def _download(rclone: Rclone, arrivals: str, folder: str, new_name: str | None) -> None:
    action, remote = f"copy {rclone.location}", rclone.location.remote
    if new_name:
        rclone.run(action, "copyto", remote, f"{arrivals}/{new_name}")
    else:
        # The listing's times save a request for each object.
        options = ("--transfers=16", "--checkers=16", "--use-server-modtime")
        rclone.run(action, "copy", *options, f"--compare-dest={folder}", remote, arrivals)


def _move_in(url: str, arrivals: bytes, folder: bytes, ledger_file: str) -> None:
    ledger = msgpack.decode(disk.read(ledger_file), type=_Ledger) if os.path.exists(ledger_file) else {}
    moves, conflicts = {}, []
    for parent, _, names in os.walk(arrivals):
        target_parent = folder + parent[len(arrivals) :]
        if os.path.lexists(target_parent) and not os.path.isdir(target_parent):
            conflicts.append(target_parent)
        for name in names:
            source, target = os.path.join(parent, name), os.path.join(target_parent, name)
            found = entries.status_of(target)
            if found is None or (stat.S_ISREG(found.st_mode) and _version(found) in ledger.get(target, ())):
                moves[source] = target
                ledger[target] = [_version(status) for status in (found, os.lstat(source)) if status]
            elif not (os.path.isfile(target) and filecmp.cmp(source, target, shallow=False)):
                conflicts.append(target)
    if conflicts:
        raise SkyError(
            f"Cannot copy {url}: it would replace what no copy put there, or what has changed since: "
            f"{name_some(conflicts)}. Nothing was written. Move or delete them, or choose another destination."
        )
    disk.replace(ledger_file, msgpack.encode(ledger))
    for source, target in moves.items():
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
