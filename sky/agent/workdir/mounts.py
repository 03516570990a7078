"""Copies a task's file mounts to their destinations, replacing only what an earlier mount put there."""

import os
import stat
from collections.abc import Iterable

from msgspec.structs import replace

from sky.agent.workdir import disk, entries
from sky.agent.workdir.store import Store
from sky.model.errors import SkyError
from sky.model.snapshot import Entry, Manifest, Mount, decode_manifest, digest_of, name_some, printable, stamp


class _MountLedger:
    """An append-only set of facts, each hashed to one line. The caller holds the lock."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._lines = set(disk.read(path).split()) if os.path.exists(path) else set()

    def __contains__(self, fact: bytes) -> bool:
        return _line(fact) in self._lines

    def add(self, facts: Iterable[bytes]) -> None:
        if new := set(map(_line, facts)) - self._lines:
            with open(self._path, "ab") as file:
                file.write(b"\n" + b"\n".join(new))  # The first newline closes a line that was cut short.
            disk.flush_one(self._path)
            self._lines |= new


def _line(fact: bytes) -> bytes:
    return digest_of(fact)[:32].encode()


def _we_put(path: bytes, entry: Entry) -> bytes:
    return b"\0".join((path, entry.digest.encode(), entry.target))


def _we_left(path: bytes, entry: Entry, status: os.stat_result) -> bytes:
    """Returns the fact that a mount left this very file, which saves a later launch from reading it again."""
    return _we_put(path, entry) + b"\0%d %d" % (entry.mode, stamp(status))


class Mounts:
    def __init__(self, ledger_folder: str, store: Store, work_folder_path: str, home: str) -> None:
        with disk.explained("make the record of mounted files"):
            os.makedirs(ledger_folder, mode=0o700, exist_ok=True)
        self._ledger_path = os.path.join(ledger_folder, "mounted")
        self._lock = disk.Lock(os.path.join(ledger_folder, "mounted.lock"))
        self._store = store
        self._work_folder = os.fsencode(os.path.abspath(work_folder_path))
        self._home = os.fsencode(os.path.abspath(home))

    def check(self, destination: bytes, is_file: bool) -> None:
        """Raises SkyError if `destination` cannot be written. Changes nothing."""
        path = self.resolve(destination)
        folder = path
        if is_file and not destination.endswith(b"/"):
            folder = os.path.dirname(path)
            if os.path.isdir(path):
                raise _refused(destination, "it is a folder. Add the file's name, or a trailing slash")
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        if not os.path.isdir(folder):
            raise _refused(
                destination,
                f"{printable(folder)} is not a folder. Move it away, or choose another destination",
            )
        _check_writable(destination, folder)

    def apply(self, mount: Mount, store: Store | None = None) -> list[str]:
        """Writes nothing unless all of it can be written. `store` stands in for the usual one."""
        store = store or self._store
        self.check(mount.destination, mount.is_file)
        manifest = decode_manifest(store.manifest_bytes(mount.snapshot))
        folder, wanted = self._lay_out(mount, manifest)
        with disk.explained(f"mount {printable(mount.destination)}"), self._lock.held():
            _refresh(folder, wanted)
            ledger = _MountLedger(self._ledger_path)
            writes, exposed = _plan(mount, folder, wanted, ledger)
            files = {path: entry for path, entry in writes.items() if entry.kind != "folder"}
            ledger.add(_we_put(path, entry) for path, entry in files.items())
            top_mode = 0o777 if manifest.is_file else manifest.mode | 0o700
            _make_folder(folder, *((0o700, 0o700) if mount.private else (top_mode, 0o777)))
            for path, entry in writes.items():
                entries.put(entry, path, store)
            disk.flush([path for path, entry in files.items() if entry.kind == "file"], folder)
            ledger.add(_we_left(path, entry, os.lstat(path)) for path, entry in files.items())
        if not exposed:
            return []
        return [
            f"Already on the host with the same content, and readable by other users: {name_some(exposed)}. "
            "`chmod 600` makes them private."
        ]

    def resolve(self, destination: bytes) -> bytes:
        if not destination or b"\0" in destination:
            raise _refused(destination, "that is not a path. Give one such as ~/data")
        first, _, rest = destination.partition(b"/")
        if first == b"~":
            path = os.path.normpath(self._home + b"/" + rest)
        elif first.startswith(b"~"):
            raise _refused(destination, "only your own home can be named by ~. Give the full path")
        elif not first:
            path = os.path.normpath(destination)
        elif os.path.normpath(destination).split(b"/")[0] == b"..":
            raise _refused(destination, "it leaves the work folder. Begin it with ~/ or /")
        else:
            return os.path.normpath(os.path.join(self._work_folder, destination))
        # That link may belong to another cluster.
        alias = os.path.join(self._home, b"sky_workdir")
        return self._work_folder + path[len(alias) :] if (path + b"/").startswith(alias + b"/") else path

    def _lay_out(self, mount: Mount, manifest: Manifest) -> tuple[bytes, list[Entry]]:
        """Returns the folder to write in, and what goes there."""
        folder, wanted = self.resolve(mount.destination), list(manifest.entries)
        if manifest.is_file and not mount.destination.endswith(b"/"):
            folder, name = os.path.split(folder)
            wanted = [replace(wanted[0], path=name)]
        if mount.private:
            wanted = [replace(entry, mode=entry.mode & 0o100 | 0o600) for entry in wanted]
        return os.path.realpath(folder), wanted


def _refresh(folder: bytes, wanted: list[Entry]) -> None:
    """Another host that shares this home may just have applied the same mount."""
    parts = folder.split(b"/")
    disk.refresh(*(b"/".join(parts[:depth]) for depth in range(2, len(parts) + 1)))
    disk.refresh(*(os.path.join(folder, entry.path) for entry in wanted if entry.kind == "folder"))


def _plan(
    mount: Mount, folder: bytes, wanted: list[Entry], ledger: _MountLedger
) -> tuple[dict[bytes, Entry], list[bytes]]:
    """Returns what to write, by path, and the user's own copies of private files that others can read."""
    writes: dict[bytes, Entry] = {}
    conflicts, exposed = [], []
    for entry in wanted:
        path = os.path.join(folder, entry.path)
        status = None if os.path.dirname(path) in writes else entries.status_of(path)
        if status is None:
            writes[path] = entry
            continue
        if _we_left(path, entry, status) in ledger:
            continue
        found = _describe(path, status)
        is_ours = found is not None and _we_put(path, found) in ledger
        if found and (found.kind, found.digest, found.target) == (entry.kind, entry.digest, entry.target):
            if entry.kind == "file" and is_ours and found.mode != entry.mode:
                writes[path] = entry
            elif entry.kind == "file" and mount.private and found.mode & 0o044:
                exposed.append(path)
        elif is_ours:
            writes[path] = entry
        elif not (entry.kind == "file" and os.path.islink(path) and _leads_to(path, entry)):
            conflicts.append(path)
    if conflicts:
        raise _refused(
            mount.destination,
            f"it would replace what no mount put there, or what has changed since: {name_some(conflicts)}. "
            "Nothing was written. Move or delete them on the host, or choose another destination",
        )
    for parent in {os.path.dirname(path) for path in writes} - writes.keys():
        if os.path.isdir(parent):
            _check_writable(mount.destination, parent)
    return writes, exposed


def _describe(path: bytes, status: os.stat_result) -> Entry | None:
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, "folder")
    if stat.S_ISLNK(status.st_mode):
        return Entry(path, "link", target=os.readlink(path))
    if stat.S_ISREG(status.st_mode):
        return Entry(path, "file", status.st_mode & 0o777, status.st_size, entries.file_digest(path))
    return None


def _leads_to(link: bytes, entry: Entry) -> bool:
    return os.path.exists(link) and entries.matches(entry, link, os.stat(link))


def _make_folder(path: bytes, mode: int, parents_mode: int) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path), parents_mode, parents_mode)
        os.makedirs(path, mode, exist_ok=True)


def _check_writable(destination: bytes, folder: bytes) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _refused(
            destination,
            f"you may not write in {printable(folder)} on the host. Choose a destination under ~/ or "
            "relative to the work folder, or have that folder made writable for you",
        )


def _refused(destination: bytes, cause_and_remedy: str) -> SkyError:
    return SkyError(f"Cannot mount at '{printable(destination)}': {cause_and_remedy}.")
