"""Starts and ends all that a cluster runs on this host."""

import fcntl
import glob
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import psutil
from msgspec import json, structs

from sky.agent import processes, rank_files
from sky.agent.buckets.mount import require_deletable, unmount_all
from sky.agent.layout import NodeFolder
from sky.agent.worker.guardian import Guardian
from sky.common.atomic import write_private
from sky.common.file_locks import try_lock, why_no_locks
from sky.model.errors import SkyError
from sky.model.jobs import GRACE_SECONDS
from sky.protocol.node_config import NodeConfig

_START_LIMIT = 60
_LOG_LIMIT = 8 << 20
_STOP_MARGIN = 10  # Supervisors get these seconds beyond the longest grace period to record their outcomes.


def guardian_pid(node: NodeFolder) -> int | None:
    """Returns the pid of the guardian, which holds a lock on the file that names it."""
    if (run := node.existing_run_folder()) and (pid := _holder_of(f"{run}/guardian")):
        return pid
    return next(_running_guardians(node), None)


def _running_guardians(node: NodeFolder) -> Iterator[int]:
    """Finds a guardian even if its file has been deleted."""
    for path, link in rank_files.held_files(node):
        if os.path.basename(path) == "guardian" and (pid := _holder_of(link)):
            yield pid


def _holder_of(path: str) -> int | None:
    with suppress(OSError), open(path, "rb") as file:
        return rank_files.living_pid(file.fileno())
    return None


@contextmanager
def locked(node: NodeFolder) -> Iterator[None]:
    """Lets one start or stop run at a time.

    A stop goes on after its client is interrupted, and would end the node that the next start had found running.
    """
    with ExitStack() as opened:
        with suppress(OSError):  # The folder may not exist yet, and some file systems have no locks.
            folder = os.open(node.path, os.O_RDONLY)
            opened.callback(os.close, folder)
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield


def configure(node: NodeFolder, config: NodeConfig) -> None:
    node.make()
    if problem := why_no_locks(node.path):
        raise SkyError(f"{problem} Have it mounted with locks, or set `root` in config.yaml to a folder elsewhere.")
    if os.path.exists(node.ended_file):  # A `down` was interrupted, and the cluster lives on.
        with suppress(OSError):
            os.unlink(node.ended_file)
    roster, config = config.roster, structs.replace(config, roster=())
    is_running = guardian_pid(node) is not None
    is_stale = is_running and structs.replace(node.read_config(), head=config.head) != config
    if config.listens_on_network:
        _write_if_changed(node.tls_file, config.credentials.tls_identity.encode())
    if is_stale and not _has_guardian_of_this_runtime(node):
        _end_guardian_and_keeper(node)  # Its supervisors go on, and the next keeper adopts them.
    _write_if_changed(node.config_file, json.encode(config))
    if roster:
        is_stale |= _write_if_changed(node.roster_file, json.encode(roster)) and is_running
    if is_stale:
        _end_keeper(node)  # Clients wait for a guardian's next keeper, and so notice nothing.
    node.make_run_folder()


def _write_if_changed(path: str, data: bytes) -> bool:
    """A node whose disk is full or read-only must still be able to restart, so that its jobs can be stopped."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return False
    write_private(path, data)
    return True


def start(node: NodeFolder, config: NodeConfig) -> None:
    """Returns once the keeper answers. A keeper that already runs is left alone."""
    configure(node, config)
    guardian = None if guardian_pid(node) else _detach_guardian(node, config)
    deadline = time.monotonic() + _START_LIMIT
    while time.monotonic() < deadline and not (guardian and guardian.poll()):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.connect(node.keeper_socket)
            return
        time.sleep(0.01)
    with open(node.log_file, errors="replace") as log:
        last_lines = log.read().strip().splitlines()[-1:]
    if not (guardian and guardian.poll()):  # If ours was killed, the one that runs now is its successor.
        _end_guardian_and_keeper(node)
    raise SkyError(f"sky did not start ({''.join(last_lines)}); see {node.log_file}.")


def guard_command(node: NodeFolder) -> list[str]:
    return [sys.executable, "-I", "-m", "sky.agent", "guard", node.path]


def guard(node: NodeFolder) -> None:
    """Runs the guardian in this process until it is told to end, unless the node already has one."""
    descriptor = os.open(f"{node.run}/guardian", os.O_RDWR | os.O_CREAT, 0o600)
    for _ in range(20):  # Whoever checks for a guardian holds the lock for an instant.
        if try_lock(descriptor):
            break
        time.sleep(0.01)
    else:
        return
    try:
        rank_files.write_pid(descriptor, os.getpid())
        if set(_running_guardians(node)) <= {os.getpid()}:
            Guardian(node).run()
    finally:
        os.close(descriptor)


def stop(node: NodeFolder, *, for_good: bool, delete_files: bool) -> None:
    not_uploaded = unmount_all(node)
    _end_guardian_and_ranks(node)
    with suppress(FileNotFoundError):
        label = processes.owner_label(node.read_config())
        processes.end_all(lambda: processes.labelled(label), GRACE_SECONDS)
    if run := node.existing_run_folder():
        shutil.rmtree(run, ignore_errors=True)
    if node.is_in_allocation:
        with suppress(FileNotFoundError):
            os.unlink(node.endpoint_file)  # The relay must stop trying a host that is now someone else's.
    if not_uploaded:
        raise SkyError(" ".join(not_uploaded))
    if delete_files:
        require_deletable(node)
        _release_volumes(node)
        _delete_files(node)
    elif for_good and os.path.isdir(node.path):
        _retire_copies(node)
        _release_volumes(node)
        orders = f"{node.cluster}/managed/orders"  # The orders of unfinished managed jobs hold secrets.
        for folder in (node.store, node.shims, node.python_environments, node.private_files, orders):
            shutil.rmtree(folder, ignore_errors=True)
        for path in (node.config_file, node.tls_file, node.allocation_file, f"{node.path}/run"):
            with suppress(OSError):  # A read-only disk must not keep the cluster from ending.
                os.unlink(path)
        with suppress(OSError):
            open(node.ended_file, "w").close()  # This frees ~/sky_workdir for the next cluster.


def leave(node: NodeFolder) -> None:
    """Ends a node for good while its cluster goes on. Its results stay, and so does all that other nodes share."""
    configs = set(glob.glob(f"{glob.escape(node.cluster)}/node-*/node.json"))
    shares_folder = bool(configs - {node.config_file})
    stop(node, for_good=not shares_folder, delete_files=False)
    if shares_folder and os.path.isdir(node.path):
        _retire_copies(node, with_containers=False)  # Jobs on the other hosts run in the same containers.
        for folder in (node.private_files, f"{node.path}/container-tools"):
            shutil.rmtree(folder, ignore_errors=True)
    # If the host is added again, it must run the setups that it has missed.
    for path in (node.config_file, node.tls_file, node.setup_fingerprint_file, f"{node.path}/run"):
        with suppress(OSError):
            os.unlink(path)


def _retire_copies(node: NodeFolder, *, with_containers: bool = True) -> None:
    # These load only here, because every start of a node would otherwise wait for them.
    from sky.agent.containers.cleanup import retire_containers
    from sky.agent.workdir.store import Store
    from sky.agent.workdir.work_folder import WorkFolder

    if with_containers:
        retire_containers(node)
    with suppress(SkyError):  # A full or read-only disk must not keep the cluster from ending.
        WorkFolder(node.cluster, Store(node.store)).retire_copies(f"{os.path.basename(node.path)}-")


def _release_volumes(node: NodeFolder) -> None:
    from sky.agent.worker.volumes import release_volumes  # The guardian loads this module, and must stay small.

    release_volumes(node)


def _delete_files(node: NodeFolder) -> None:
    link = os.path.expanduser("~/sky_workdir")
    with suppress(OSError):
        if os.readlink(link) == node.work_folder:
            os.unlink(link)
    shutil.rmtree(node.cluster, ignore_errors=True)


def _detach_guardian(node: NodeFolder, config: NodeConfig) -> "subprocess.Popen[bytes]":
    with ExitStack() as opened:
        log = subprocess.DEVNULL
        with suppress(OSError):  # On a disk that cannot be written, the node runs without a log.
            log = opened.enter_context(open(node.log_file, "ab")).fileno()
            if os.fstat(log).st_size > _LOG_LIMIT:
                os.ftruncate(log, 0)
        return subprocess.Popen(
            guard_command(node),
            env=os.environ | {processes.OWNER_VARIABLE: processes.owner_label(config)},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _has_guardian_of_this_runtime(node: NodeFolder) -> bool:
    with suppress(psutil.Error):
        return (pid := guardian_pid(node)) is not None and psutil.Process(pid).cmdline()[:1] == [sys.executable]
    return False


def _end_keeper(node: NodeFolder) -> None:
    if pid := guardian_pid(node):
        with suppress(psutil.Error):
            keepers = [child for child in psutil.Process(pid).children() if "sky.agent.keeper" in child.cmdline()]
            family = processes.with_descendants(keepers)
            processes.end_all(lambda: family, 0)


def _end_guardian_and_keeper(node: NodeFolder) -> None:
    if pid := guardian_pid(node):
        with suppress(psutil.Error):
            guardian = psutil.Process(pid)
            keepers = [child for child in guardian.children() if "sky.agent.keeper" in child.cmdline()]
            family = [guardian, *processes.with_descendants(keepers)]
            processes.end_all(lambda: family, 0)


def _end_guardian_and_ranks(node: NodeFolder) -> None:
    """Supervisors are told directly, since those that an earlier guardian forked are not this one's children."""
    pids, grace = [guardian_pid(node)], float(GRACE_SECONDS)
    for rank in rank_files.find_all(node).values():
        with closing(rank):
            pids.append(rank.supervisor_pid())
            grace = max(grace, rank.grace_seconds())
    found = []
    for pid in filter(None, pids):
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    processes.end_all(lambda: found, grace + _STOP_MARGIN)
