"""Runs a command in a mount namespace of its own: view_driver.py FOLDER MOUNTS [SOURCE TARGET]... -- COMMAND...

The folder MOUNTS, unless that is empty text, is merged into the root. Each SOURCE is then bound over its TARGET, in
order, and the command starts in FOLDER. This file is run by its path without `site`, so it imports nothing of sky's.
Containers are built from its functions too.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterator

LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_MOVE, _MS_REC = 0x1, 0x20, 0x1000, 0x2000, 0x4000
MS_UNBINDABLE, MS_PRIVATE, _MS_SLAVE = 0x20000, 0x40000, 0x80000
_MNT_DETACH = 2
_MOST_MERGED = 500


def check(result: int, path: str | None = None) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)


def mount(source: str, target: str, kind: str = "", options: str = "", flags: int = 0) -> None:
    paths = map(os.fsencode, (source, target))
    check(LIBC.mount(*paths, kind.encode(), ctypes.c_ulong(flags), options.encode() or None), target)


def bind(source: str, target: str) -> None:
    mount(source, target, flags=_MS_BIND | _MS_REC)
    mount("", target, flags=_MS_REC | _MS_SLAVE)


def make_read_only(target: str) -> None:
    # A user may not drop these flags from a mount that came from the host.
    kept = os.statvfs(target).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
    mount("", target, flags=_MS_BIND | _MS_REMOUNT | _MS_RDONLY | kept)


def enter_user_namespace(uid: int, gid: int) -> None:
    """Enters a user namespace in which this process has these user and group ids."""
    maps = {"setgroups": "deny", "uid_map": f"{uid} {os.geteuid()} 1", "gid_map": f"{gid} {os.getegid()} 1"}
    check(LIBC.unshare(_CLONE_NEWUSER))
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def enter_mount_namespace(uid: int, gid: int) -> None:
    # Root needs no user namespace, and would lose its rights over other users' files in one.
    if os.geteuid() != 0:
        enter_user_namespace(uid, gid)
    check(LIBC.unshare(_CLONE_NEWNS))
    # The host's later mounts still reach the job, and the job's never reach the host.
    mount("", "/", flags=_MS_REC | _MS_SLAVE)


def change_root(folder: str) -> None:
    """Unlike chroot, this leaves the job free to make user namespaces of its own."""
    os.chdir(folder)
    check(LIBC.pivot_root(b".", b"."), folder)
    check(LIBC.umount2(b".", _MNT_DETACH), folder)
    os.chdir("/")


def merge(source: str, target: str, locate: Callable[[str], str] = os.path.realpath) -> Iterator[tuple[str, str]]:
    """Yields the binds that show `source` at `target` without hiding the other files there.

    `locate` says where the host has a target's present content. A bucket, or a very large folder, is bound whole.
    """
    can_merge = os.path.isdir(source) and _names_in(locate(target)) and not os.path.ismount(os.path.realpath(source))
    if can_merge and len(names := _names_in(source)) <= _MOST_MERGED:
        for name in names:
            yield from merge(os.path.join(source, name), os.path.join(target, name), locate)
    elif os.path.exists(source):
        yield source, target


def _names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def inherited_variables() -> dict[bytes, bytes]:
    """Python changes the locale's variables, and a command must not inherit that."""
    with open("/proc/self/environ", "rb") as file:
        pairs = [entry.partition(b"=") for entry in file.read().split(b"\0") if entry]
    return {name: value for name, _, value in pairs}


def restore_signals() -> None:
    """Python ignores these two signals, and a command must not inherit that."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)


def _add_entries(folder: str, added: dict[str, str], workshop: str) -> None:
    """Replaces `folder` by a likeness that also has a mount point for each name in `added`, to suit its source."""
    mount("tmpfs", workshop, "tmpfs", "mode=755")
    mount("", workshop, flags=MS_UNBINDABLE)
    present = {name: os.path.join(folder, name) for name in _names_in(folder) if name not in added}
    for name, source in (present | added).items():
        path = os.path.join(workshop, name)
        if name in present and os.path.islink(source):
            os.symlink(os.readlink(source), path)
            continue
        if os.path.isdir(source):
            os.mkdir(path)
        else:
            open(path, "w").close()
        # A mount that has gone stale, or that is another user's, cannot be bound. The job could not use it either.
        if name in present and os.path.exists(source):
            bind(source, path)
    mount("", workshop, flags=MS_PRIVATE)
    make_read_only(workshop)  # A file that was written here would be lost with the job.
    if folder == "/":
        change_root(workshop)
    else:
        mount(workshop, folder, flags=_MS_MOVE)


def _enter(folder: str, mounts: str, binds: list[tuple[str, str]]) -> None:
    merged = [pair for pair in merge(mounts, "/") if len(set(map(os.path.realpath, pair))) == 2] if mounts else []
    enter_mount_namespace(os.geteuid(), os.getegid())
    missing: dict[str, dict[str, str]] = {}
    for source, target in merged:
        if not os.path.exists(target) or os.path.isdir(target) != os.path.isdir(source):
            parent, name = os.path.split(target)
            missing.setdefault(os.path.realpath(parent), {})[name] = source
    for parent, added in missing.items():
        _add_entries(parent, added, workshop=folder)
    for source, target in merged + binds:
        bind(source, target)


def main() -> None:
    folder, mounts, *arguments = sys.argv[1:]
    end = arguments.index("--")
    variables, command = inherited_variables(), arguments[end + 1 :]
    restore_signals()
    try:
        _enter(folder, mounts, list(zip(arguments[:end:2], arguments[1:end:2], strict=True)))
        os.chdir(folder)
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"sky: cannot give this job its private view: {error}. Submit it again.", file=sys.stderr)
        sys.exit(126)


if __name__ == "__main__":
    main()
