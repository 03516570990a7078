"""A folder that holds a snapshot among jobs' results, and moves between snapshots."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from sky.agent.workdir import disk, entries
from sky.agent.workdir.entries import Placed
from sky.agent.workdir.store import Store
from sky.model.snapshot import UNTRUSTED_STAMP, Entry, Manifest, stamp, trusted_stamp

_REMEMBERED_SUBMISSIONS = 32


class Position(Struct):
    """The snapshot that a folder is at. It is kept apart from the ledger, so that reading it is always cheap."""

    snapshot: str | None = None
    verified_for: list[str] = []


class _Ledger(Struct):
    placed: list[Placed] = []
    planned: list[Placed] = []  # These are recorded before a change begins, in case it is cut short.


@dataclass
class CheckoutPlan:
    ours: dict[bytes, Placed]  # These are as sky wrote them.
    writes: list[Placed] = field(default_factory=list)
    removals: list[bytes] = field(default_factory=list)  # A folder comes after what it holds.
    conflicts: list[bytes] = field(default_factory=list)
    kept: dict[bytes, Placed] = field(default_factory=dict)
    touched: list[Entry] = field(default_factory=list)  # These are kept, but the user's copy has a later time.

    def changes(self) -> list[bytes]:
        return self.removals + [placed.entry.path for placed in self.writes]


class _StatusCache:
    """Reads each path's status once, and never through a link that has taken a folder's place."""

    def __init__(self, root: bytes) -> None:
        self._root = root
        self._seen: dict[bytes, os.stat_result | None] = {}

    def get(self, path: bytes) -> os.stat_result | None:
        if path not in self._seen:
            parent = path.rpartition(b"/")[0]
            reachable = not parent or entries.is_folder(self.get(parent))
            self._seen[path] = entries.status_of(self._root + path) if reachable else None
            if (status := self._seen[path]) and entries.is_folder(status) and status.st_mode & 0o500 != 0o500:
                disk.grant(self._root + path, 0o500)
        return self._seen[path]


def placed_paths(records: str) -> set[bytes]:
    """Returns the paths that a checkout has from its snapshot. It needs no store, which an ended cluster lacks."""
    ledger = disk.load(os.path.join(records, "ledger"), _Ledger)
    return {placed.entry.path for placed in ledger.planned + ledger.placed}


class Checkout:
    """A folder at one snapshot. The caller holds the lock. If the records are lost, every file counts as a result."""

    def __init__(self, path: str, records: str, store: Store) -> None:
        self.path = path
        self._root = os.fsencode(path) + b"/"
        self._position_path = os.path.join(records, "position")
        self._ledger_path = os.path.join(records, "ledger")
        self._clock_path = os.path.join(records, "clock")
        self._store = store
        self._placed: dict[bytes, Placed] = {}
        self._placed_stamp = UNTRUSTED_STAMP

    def make(self) -> None:
        if not os.path.isdir(self.path):
            disk.remove(self._position_path)
            os.makedirs(self.path, exist_ok=True)
        disk.grant(self.path, 0o500)

    def position(self) -> Position:
        return disk.load(self._position_path, Position)

    def mark_verified(self, snapshot: str, submission: str) -> None:
        position = self.position()
        earlier = position.verified_for[-_REMEMBERED_SUBMISSIONS:] if position.snapshot == snapshot else []
        content = msgspec.msgpack.encode(Position(snapshot, [*earlier, submission]))
        disk.replace(self._position_path, content, durable=False)

    def restore(self, position: Position) -> None:
        """Restores the recorded position after a change that left the content as it was."""
        disk.replace(self._position_path, msgspec.msgpack.encode(position), durable=False)

    def placed(self) -> dict[bytes, Placed]:
        """Returns what sky wrote here, by path. Jobs may have changed it since."""
        status = entries.status_of(os.fsencode(self._ledger_path))
        ledger_stamp = trusted_stamp(status, time.time_ns()) if status else UNTRUSTED_STAMP
        if ledger_stamp == UNTRUSTED_STAMP or ledger_stamp != self._placed_stamp:
            ledger = disk.load(self._ledger_path, _Ledger)
            self._placed = {placed.entry.path: placed for placed in ledger.planned + ledger.placed}
            self._placed_stamp = ledger_stamp
        return self._placed

    def is_interrupted(self) -> bool:
        """Whether a change was cut short, so that the folder holds parts of two snapshots."""
        return not os.path.exists(self._position_path) and bool(disk.load(self._ledger_path, _Ledger).planned)

    def recover(self) -> None:
        """Records which files an interrupted change wrote, so that none of them passes for a result."""
        self._save(_Ledger(list(self._survey(_StatusCache(self._root), time.time_ns()).values())))

    def edited(self) -> list[Entry]:
        """Returns the snapshot's files and links that now hold something else."""
        found = []
        for path, placed in self.placed().items():
            with suppress(OSError):
                full = self._root + path
                if placed.entry.kind != "folder" and not placed.is_unchanged(full, os.lstat(full)):
                    found.append(placed.entry)
        return found

    def has_its_code(self) -> bool:
        """Whether the snapshot's source files are all present, and at least one of its files is."""
        files = [placed.entry for placed in self.placed().values() if placed.entry.kind != "folder"]
        missing = [entry for entry in files if not os.path.lexists(self._root + entry.path)]
        return len(missing) < len(files) and not any(map(entries.is_source, missing))

    def is_untouched(self, snapshot: str) -> bool:
        """Whether stat alone proves that the folder is at `snapshot`."""
        if self.position().snapshot != snapshot:
            return False
        ledger = disk.load(self._ledger_path, _Ledger)
        if not ledger.placed:
            return False
        folder = os.open(self.path, os.O_RDONLY)
        try:
            for placed in ledger.placed:
                status = os.lstat(placed.entry.path, dir_fd=folder)
                if stamp(status) != placed.stamp and not (placed.entry.kind == "folder" and entries.is_folder(status)):
                    return False
            return True
        except OSError:
            return False
        finally:
            os.close(folder)

    def plan(self, manifest: Manifest) -> CheckoutPlan:
        statuses, now_ns = _StatusCache(self._root), time.time_ns()
        plan = CheckoutPlan(self._survey(statuses, now_ns))
        wanted = {entry.path: entry for entry in manifest.entries}
        removed: set[bytes] = set()
        for path in sorted(plan.ours, reverse=True):
            placed, entry = plan.ours[path], wanted.get(path)
            was_folder = placed.entry.kind == "folder"
            if placed.adopted or (entry and (entry.kind == "folder") == was_folder):
                continue
            inside = set(os.listdir(self._root + path)) - {entries.BYTECODE_FOLDER} if was_folder else set()
            if all(path + b"/" + name in removed for name in inside):
                removed.add(path)
                plan.removals.append(path)
        for entry in manifest.entries:
            self._plan_entry(plan, entry, None if entry.path in removed else statuses.get(entry.path), now_ns)
        return plan

    def apply(self, plan: CheckoutPlan, used_until_ns: int = 0) -> None:
        """Carries out a plan. Jobs may have built from the old files until `used_until_ns`."""
        if plan.changes():
            disk.remove(self._position_path)
            self._save(_Ledger(list(plan.ours.values()), plan.writes))
        times = self._times(plan, used_until_ns)
        for path in plan.removals:
            self._remove(plan.ours[path].entry)
        kept = dict(plan.kept)
        for entry in plan.touched:
            path, mtime_ns = self._root + entry.path, times.get(entry.path, entry.mtime_ns)
            os.utime(path, ns=(mtime_ns, mtime_ns))
            kept[entry.path] = Placed(entry, stamp(os.lstat(path)))
        placed = list(kept.values())
        for write in plan.writes:
            path = self._root + write.entry.path
            entries.put(write.entry, path, self._store, times.get(write.entry.path))
            placed.append(Placed(write.entry, stamp(os.lstat(path)), write.adopted))
        # If a loss of power tore these files, they would later be taken for results.
        files = [self._root + write.entry.path for write in plan.writes if write.entry.kind == "file"]
        disk.flush(files, self._root)
        disk.remove(self._position_path)
        self._save(_Ledger(placed))

    def mark_changed(self, paths: Iterable[bytes]) -> None:
        """Gives these files of the snapshot the present time, so that build tools take them for edited."""
        placed = self.placed()
        files = [placed[path].entry for path in paths if path in placed and placed[path].entry.kind == "file"]
        for path, mtime_ns in self._present_times(files).items():
            with suppress(OSError):
                os.utime(self._root + path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)

    def _remove(self, entry: Entry) -> None:
        path = self._root + entry.path
        with disk.writable(os.path.dirname(path)):
            if entry.kind == "folder":
                disk.grant(path, 0o700)
                if entries.is_folder(entries.status_of(cache := os.path.join(path, entries.BYTECODE_FOLDER))):
                    disk.remove_tree(os.fsdecode(cache))
                with suppress(OSError):  # A result has landed in it since the plan was made.
                    os.rmdir(path)
            else:
                entries.remove_bytecode(path)
                disk.remove(path)

    def _times(self, plan: CheckoutPlan, used_until_ns: int) -> dict[bytes, int]:
        """Chooses the time of each file to be written: the user's, unless `make` could then miss the change."""
        files = [write.entry for write in plan.writes if write.entry.kind == "file"]
        for entry in files:
            old = entries.status_of(self._root + entry.path) if entry.path in plan.ours else None
            if old and entry.mtime_ns <= max(used_until_ns, old.st_mtime_ns):
                return self._present_times([*(it for it in files if it.path in plan.ours), *plan.touched])
        return {entry.path: entry.mtime_ns for entry in files}

    def _present_times(self, files: list[Entry]) -> dict[bytes, int]:
        """Returns times just past the file system's own clock, in the order of the user's times."""
        disk.replace(self._clock_path, b"", durable=False)
        now_ns = os.stat(self._clock_path).st_mtime_ns
        order = {mtime_ns: rank for rank, mtime_ns in enumerate(sorted({entry.mtime_ns for entry in files}), 1)}
        return {entry.path: now_ns + order[entry.mtime_ns] for entry in files}

    def _survey(self, statuses: _StatusCache, now_ns: int) -> dict[bytes, Placed]:
        ledger = disk.load(self._ledger_path, _Ledger)
        for parent in {placed.entry.path.rpartition(b"/")[0] for placed in ledger.planned}:
            if not parent or entries.is_folder(statuses.get(parent)):
                disk.remove(os.path.join(self._root, parent, entries.PARTIAL))
        ours: dict[bytes, Placed] = {}
        for placed in ledger.placed + ledger.planned:
            path = placed.entry.path
            status = statuses.get(path)
            if status is None or path in ours:
                continue
            if stamp(status) == placed.stamp:
                ours[path] = placed
            elif entries.matches(placed.entry, self._root + path, status):
                ours[path] = Placed(placed.entry, trusted_stamp(status, now_ns), placed.adopted)
        return ours

    def _plan_entry(self, plan: CheckoutPlan, entry: Entry, status: os.stat_result | None, now_ns: int) -> None:
        path, placed = entry.path, plan.ours.get(entry.path)
        if status is None:
            plan.writes.append(Placed(entry, UNTRUSTED_STAMP))
        elif placed and (placed.entry == entry or placed.entry.kind == entry.kind == "folder"):
            plan.kept[path] = placed
        elif placed and msgspec.structs.replace(placed.entry, mtime_ns=entry.mtime_ns) == entry:
            plan.kept[path] = Placed(entry, placed.stamp, placed.adopted)
            if entry.mtime_ns > status.st_mtime_ns and not placed.adopted:
                plan.touched.append(entry)
        elif placed and placed.entry.kind == entry.kind and placed.entry.digest == entry.digest != "":
            plan.writes.append(Placed(entry, UNTRUSTED_STAMP, placed.adopted))  # Only its mode changed.
        elif placed and "folder" not in (placed.entry.kind, entry.kind):
            plan.writes.append(Placed(entry, UNTRUSTED_STAMP))
        elif not entries.matches(entry, self._root + path, status):
            plan.conflicts.append(path)
        elif entry.kind == "file" and (status.st_mode ^ entry.mode) & 0o100:
            plan.writes.append(Placed(entry, UNTRUSTED_STAMP, adopted=True))
        else:
            plan.kept[path] = Placed(entry, trusted_stamp(status, now_ns), adopted=True)

    def _save(self, ledger: _Ledger) -> None:
        disk.replace(self._ledger_path, msgspec.msgpack.encode(ledger))
