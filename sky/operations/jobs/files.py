"""Reads the local files that go with a task, and tells the user what is left out of them.

The modules that scan folders and run git are imported on use, so that an exec without files does not load them.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

from msgspec import msgpack

from sky.model.cluster import Cluster
from sky.model.reporter import Meter, Reporter
from sky.model.snapshot import Manifest, Mount, digest_of, name_some, printable
from sky.model.task import GitSource, GitState, Task
from sky.protocol.messages import NeedBlobs, PutSnapshot
from sky.protocol.wire import Wire
from sky.remote.files.last_sent import LastSent
from sky.state.cache import Notices

if TYPE_CHECKING:
    from sky.remote.files.snapshot import LocalSnapshot

LARGE_UPLOAD = 256 << 20
_NAMED = 5
_REMEMBERED_PATHS = 1000
# Tools make these as they work, and no job misses them.
_ROUTINE = (
    rb"(.*/)?(__pycache__/|\.(pytest|mypy|ruff)_cache/|\.ipynb_checkpoints/|\.hypothesis/|\.idea/|\.vscode/"
    rb"|\.DS_Store|[^/]*(\.py[co]|\.sw[op]|~|\.egg-info/))"
)


class TaskFiles(NamedTuple):
    workdir: str | None
    mounts: tuple[Mount, ...]
    snapshots: "dict[str, LocalSnapshot]"
    git: GitState = GitState()  # This describes the workdir.
    is_fetched: bool = False  # The workdir is sky's own copy of a repository.
    copied_workdirs: frozenset[str] = frozenset()  # These mounts' snapshots were read like a workdir.


def gather_files(task: Task, reporter: Reporter, *, with_mounts: bool, as_workdirs: Container[str] = ()) -> TaskFiles:
    """Snapshots the workdir and the mounts. Mounts whose destinations are in `as_workdirs` obey ignore files."""
    sources = task.file_mounts if with_mounts else {}
    if with_mounts and task.bucket_mounts:
        from sky.remote.buckets import check_buckets  # An exec has no buckets, and need not load rclone's code.

        check_buckets(task)
    if task.workdir is None and not sources:
        return TaskFiles(None, (), {})
    from sky.remote.files.git_state import git_state
    from sky.remote.files.scan import holds_credentials, scan

    snapshots, mounts, workdir = {}, [], None
    git = GitState()
    if task.workdir is not None:
        with _folder_of(task.workdir, task, reporter) as folder:
            name = _last_name(folder) if folder == task.workdir else "the repository"
            with reporter.showing(Meter(f"Reading {name}")) as meter:
                found = scan(folder, use_ignore_files=True, meter=meter)
                git = git_state(found)
        workdir = found.id
        snapshots[workdir] = found
    for destination, source in sources.items():
        with reporter.showing(Meter(f"Reading {_last_name(source)}")) as meter:
            found = scan(source, use_ignore_files=destination in as_workdirs, meter=meter)
        snapshots[found.id] = found
        is_private = destination not in as_workdirs and holds_credentials(found)
        mounts.append(Mount(os.fsencode(destination), found.id, found.is_file, is_private))
    copied = frozenset(mount.snapshot for mount in mounts if os.fsdecode(mount.destination) in as_workdirs)
    return TaskFiles(workdir, tuple(mounts), snapshots, git, isinstance(task.workdir, GitSource), copied)


def preview_workdir(task: Task) -> TaskFiles:
    """Scans a local workdir for a dry run. Large files are not read, so the result cannot be sent."""
    if not isinstance(task.workdir, str):
        return TaskFiles(None, (), {})
    from sky.remote.files.scan import scan

    found = scan(task.workdir, use_ignore_files=True, is_preview=True)
    return TaskFiles(found.id, (), {found.id: found})


def _folder_of(workdir: str | GitSource, task: Task, reporter: Reporter) -> AbstractContextManager[str]:
    if isinstance(workdir, str):
        return nullcontext(workdir)
    from sky.remote.files.repository import checked_out

    reporter.step("Fetching the repository")
    return checked_out(workdir, task.secrets)


def send_snapshot(wire: Wire, source: "LocalSnapshot", request: PutSnapshot, host: str, reporter: Reporter) -> None:
    """Sends the contents that the head lacks, and shows how many of their bytes have gone."""
    digests = wire.call(request, NeedBlobs).digests
    size = sum(source.files[digest].size for digest in digests if digest in source.files)
    meter = Meter(f"Sending {_last_name(source.given)} to", host, size)

    def read(digest: str) -> Iterator[bytes]:
        for block in source.read(digest):
            yield block
            meter.advance(len(block))

    with reporter.showing(meter):
        wire.put_blobs(digests, read)


def _last_name(path: str | bytes) -> str:
    """A whole path would crowd out the progress bar, and a managed job's lies in its controller's folder."""
    return os.path.basename(os.path.abspath(os.path.expanduser(os.fsdecode(path))))


def tell_of_files(files: TaskFiles, cluster_id: str | None, reporter: Reporter) -> None:
    """Says what has not yet been said of these files for this cluster."""
    with Notices(cluster_id) as notices:
        for snapshot in files.snapshots.values():
            is_workdir = snapshot.id == files.workdir or snapshot.id in files.copied_workdirs
            if notices.is_new(snapshot.root, digest_of(snapshot.scan.findings)):
                name = "the repository" if files.is_fetched and is_workdir else printable(snapshot.given)
                _tell_of_ignored(snapshot, name, notices, reporter)
                _tell_of_hazards(snapshot, name, notices, reporter)
            if is_workdir and snapshot.size >= LARGE_UPLOAD:
                _tell_of_size(snapshot, notices, reporter)
        if files.git.problem and notices.is_new(files.git.problem):
            reporter.warn(f"Jobs get no git commit on record until `git status` works here: {files.git.problem}.")


def preview_left_out(files: TaskFiles, reporter: Reporter) -> list[bytes]:
    """Gives every warning about the workdir, and returns all that would not be sent of it."""
    if files.workdir is None:
        return []
    snapshot, notices = files.snapshots[files.workdir], Notices(None)
    _tell_of_hazards(snapshot, printable(snapshot.given), notices, reporter)
    if snapshot.size >= LARGE_UPLOAD:
        _tell_of_size(snapshot, notices, reporter)
    return sorted([*snapshot.findings.git_folders, *snapshot.findings.ignored, *snapshot.findings.special_files])


def tell_of_unsent_edits(cluster: Cluster, reporter: Reporter) -> None:
    """Warns that a job without a workdir runs older files than the user has."""
    if (changes := LastSent(cluster.id).changes()) is None:
        return
    with Notices(cluster.id) as notices:
        new = [path for path in changes.paths[:_REMEMBERED_PATHS] if notices.is_new(changes.snapshot, path)]
    if new:
        reporter.warn(
            f"This job runs the files that were last sent to {cluster.name}, without your changes to "
            f"{name_some(new, _NAMED)}. To send them, add --workdir {shlex.quote(printable(changes.folder))}."
        )


def _tell_of_ignored(snapshot: "LocalSnapshot", name: str, notices: Notices, reporter: Reporter) -> None:
    found = snapshot.findings
    # Folders come first, as they hide the most. Names that differ only in a number, as logs do, count as one.
    notable = [path for path in found.ignored if not re.fullmatch(_ROUTINE, path)]
    notable.sort(key=lambda path: (path.startswith(b"."), not path.endswith(b"/")))
    new = [path for path in notable[:_REMEMBERED_PATHS] if notices.is_new(snapshot.root, re.sub(rb"\d+", b"0", path))]
    tells_of_git = bool(found.git_folders) and notices.is_new(snapshot.root, ".git")
    if not new:
        if tells_of_git:
            reporter.note(f"Not sent from {name}: .git. Jobs find the commit in $SKY_GIT_COMMIT.")
        return
    remedy = "Take out its rule to send one"
    if found.rules_file == ".gitignore":
        remedy = "A .skyignore replaces those rules"
    named = name_some(new + notable[_REMEMBERED_PATHS:], _NAMED)
    git = ".git, and " if tells_of_git else ""
    reporter.note(
        f"Not sent from {name}: {git}what {found.rules_file} names: {named}. {remedy}; `sky launch --dryrun` lists all."
    )


def _tell_of_hazards(snapshot: "LocalSnapshot", name: str, notices: Notices, reporter: Reporter) -> None:
    found = snapshot.findings
    hazards = {
        "Links in {name} that lead out of it are sent without their targets: {paths}. "
        "If the hosts lack those, add them to file_mounts.": found.outside_links,
        "Links in {name} lead to files that are missing or not sent: {paths}. "
        "Restore their targets, or remove them.": found.broken_links,
        "Sockets, FIFOs and devices in {name} are not sent: {paths}. Have the job make its own.": found.special_files,
        "Submodules of {name} are empty: {paths}. Run `git submodule update --init`.": found.empty_submodules,
        "These rules of {rules} in {name} match nothing: {paths}. "
        "Write each as `folder/name`, with comments on lines of their own.": found.unreadable_patterns,
        "What looks like credentials in {name} is sent and kept with the code: {paths}. "
        "List it in {rules}, and pass it by --secret-file or file_mounts.": found.credentials,
    }
    for message, paths in hazards.items():
        if new := [path for path in paths[:_REMEMBERED_PATHS] if notices.is_new(snapshot.root, message, path)]:
            named = name_some(new + paths[_REMEMBERED_PATHS:], _NAMED)
            reporter.warn(message.format(name=name, rules=found.rules_file, paths=named))


def _tell_of_size(snapshot: "LocalSnapshot", notices: Notices, reporter: Reporter) -> None:
    if not notices.is_new(snapshot.root, snapshot.size.bit_length()):  # It is said again when the size doubles.
        return
    sizes: Counter[bytes] = Counter()
    for entry in msgpack.decode(snapshot.manifest_bytes(), type=Manifest).entries:
        sizes[entry.path.partition(b"/")[0]] += entry.size
    largest = ", ".join(f"{printable(path)} ({size >> 20:,} MB)" for path, size in sizes.most_common(3) if size >> 20)
    reporter.warn(
        f"{printable(snapshot.given)} holds {snapshot.size >> 20:,} MB to send{largest and f', led by {largest}'}. "
        f"List what jobs do not need in {snapshot.findings.rules_file}."
    )
