"""A copy of the work folder: its own version of the code, and the same results. The caller holds the lock."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from sky.agent.workdir import disk, entries
from sky.agent.workdir.checkout import Checkout
from sky.agent.workdir.reconcile import FolderListing, Reconciliation
from sky.agent.workdir.rewritten import RewrittenFiles
from sky.agent.workdir.side import Side
from sky.agent.workdir.store import Store
from sky.model.snapshot import UNTRUSTED_STAMP, name_some, printable, trusted_stamp

_MOST_PASSES = 3  # A database that was renamed in an idle copy takes this many passes to reach the work folder.


class _State(Struct):
    listing: FolderListing = msgspec.field(default_factory=FolderListing)
    displaced: list[bytes] = []  # No job's log has named these yet.
    reported: list[bytes] = []  # A job's log has named these stranded files.


class WorkCopy:
    def __init__(
        self, path: str, records: str, shared: Checkout, origin: str, store: Store, rewritten: RewrittenFiles
    ) -> None:
        self.path, self.name, self.records = path, os.path.basename(path), records
        self.checkout = Checkout(path, records, store)
        self._shared, self._origin, self._rewritten = shared, origin, rewritten
        self._lends_database = False
        self._kept = f"{path}.kept"
        self._state_path = os.path.join(records, "results")
        self._state, self._state_stamp = _State(), UNTRUSTED_STAMP

    def exists(self) -> bool:
        return entries.is_folder(entries.status_of(os.fsencode(self.path)))

    def mark_used(self) -> None:
        disk.replace(os.path.join(self.records, "used"), b"", durable=False)

    def idle_seconds(self) -> float:
        status = entries.status_of(os.fsencode(os.path.join(self.records, "used")))
        return max(0, time.time() - (status.st_mtime if status else 0))  # A file server's clock may be ahead.

    def reconcile(
        self, *, is_in_use: bool, is_shared_in_use: bool, with_edits: bool = False, may_delete: bool = True
    ) -> None:
        """Exchanges results with the work folder. `with_edits` also finds snapshot files rewritten in place."""
        disk.grant(self.path, 0o500)
        if self.checkout.is_interrupted():
            self.checkout.recover()
            may_delete = is_in_use
        edited = self.checkout.edited() if with_edits else []
        self._rewritten.remember(edited)
        shared = Side(self._shared, f"{self._origin}/", is_in_use=is_shared_in_use)
        # The dot tells sky's links from those that a job makes with $PWD.
        own = Side(self.checkout, f"{self.path}/./", is_in_use=is_in_use)
        for _ in range(_MOST_PASSES):
            state = self._load()
            work = Reconciliation(shared, own, spare=os.path.join(self.records, "spare"), may_delete=may_delete)
            listing = work.run(state.listing, {os.path.dirname(entry.path) for entry in edited})
            if listing is not state.listing:
                self._save(_State(listing, state.displaced + work.displaced, state.reported))
            self._lends_database = work.lends_database
            if not work.needs_another_pass:
                break

    def overwritten_programs(self, since_ns: int) -> list[bytes]:
        """Returns the compiled programs that all folders share, and that were written in place after `since_ns`."""
        found = []
        for path, mtime_ns in self._load().listing.program_times():
            status = entries.status_of(os.path.join(os.fsencode(self.path), path))
            if status and status.st_mtime_ns != mtime_ns and status.st_mtime_ns > since_ns:
                found.append(path)
        return sorted(found)

    def forget_agreement(self) -> None:
        """Makes the next pass delete nothing."""
        disk.remove(self._state_path)

    def inherit_times(self, paths: Iterable[bytes]) -> None:
        """Gives files the later times that they have in the work folder, where a rebuild may be due."""
        shared, own = os.fsencode(self._shared.path) + b"/", os.fsencode(self.path) + b"/"
        for path in paths:
            with suppress(OSError):
                if (mtime_ns := os.lstat(shared + path).st_mtime_ns) > os.lstat(own + path).st_mtime_ns:
                    os.utime(own + path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)

    def report(self) -> list[str]:
        """Saves what cannot go to the work folder, and returns the notes that no job has been given yet."""
        state, notes = self._load(), []
        stranded = sorted(state.listing.stranded_paths())
        self._keep(file for path in stranded for file in self._files(path))
        if new := sorted(set(stranded) - set(state.reported)):
            notes.append(
                f"Kept in {printable(self._kept)}, since they are edits to the code or their names are taken "
                f"in the work folder: {name_some(new)}. `sky cp` fetches them from there."
            )
        if state.displaced:
            notes.append(
                "Jobs with different code wrote files of the same name. The newer has the name, and the older is "
                f"kept as {name_some(state.displaced)}. Give each job its own output path."
            )
        if notes:
            self._save(_State(state.listing, [], stranded))
        return notes

    def retire(self, trash: str, *, is_shared_in_use: bool) -> None:
        """Moves the copy into `trash`, and leaves a link to the work folder so that its path stays valid."""
        if self.exists():
            self.reconcile(is_in_use=False, is_shared_in_use=is_shared_in_use, with_edits=True)
            if self._lends_database:
                return  # A process has the database open, and a later call finds it closed.
            self._keep(path for path in self._files(b"") if self._is_only_here(path))
            disk.grant(self.path, 0o700)
            os.rename(self.path, os.path.join(trash, os.urandom(8).hex()))
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(self._shared.path, self.path)
        os.rename(self.records, os.path.join(trash, os.urandom(8).hex()))

    def _files(self, path: bytes) -> Iterator[bytes]:
        """Yields every file and link at or below `path`, apart from bytecode and the contents of mounts."""
        full = os.path.join(os.fsencode(self.path), path)
        status = entries.status_of(full)
        if status and not entries.is_folder(status):
            yield path
        elif status and os.path.basename(path) != entries.BYTECODE_FOLDER and not os.path.ismount(full):
            disk.grant(full, 0o500)
            for name in os.listdir(full):
                yield from self._files(os.path.join(path, name))

    def _is_only_here(self, path: bytes) -> bool:
        full = os.path.join(os.fsencode(self.path), path)
        status, shared = os.lstat(full), entries.status_of(os.path.join(os.fsencode(self._shared.path), path))
        if shared and shared.st_ino == status.st_ino:
            return False
        if os.path.islink(full) and os.readlink(full) == os.path.join(os.fsencode(self._origin), path):
            return False
        placed = self.checkout.placed().get(path)
        return not (placed and placed.is_unchanged(full, status))

    def _keep(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            keep(os.path.join(os.fsencode(self.path), path), os.fsencode(self._kept), path)

    def _load(self) -> _State:
        status = entries.status_of(os.fsencode(self._state_path))
        state_stamp = trusted_stamp(status, time.time_ns()) if status else UNTRUSTED_STAMP
        if state_stamp == UNTRUSTED_STAMP or state_stamp != self._state_stamp:
            self._state, self._state_stamp = disk.load(self._state_path, _State), state_stamp
        return self._state

    def _save(self, state: _State) -> None:
        disk.replace(self._state_path, msgspec.msgpack.encode(state), durable=False)


def keep(source: bytes, folder: bytes, path: bytes) -> None:
    """Gives a file a second name, at `path` under `folder`. An earlier file there gets a name ending in `~`."""
    destination = os.path.join(folder, path)
    there = entries.status_of(destination)
    if there and os.path.samestat(there, os.lstat(source)):
        return
    place = folder
    for name in path.split(b"/"):
        os.makedirs(place, exist_ok=True)
        place = os.path.join(place, name)
        if (status := entries.status_of(place)) and (place == destination or not entries.is_folder(status)):
            os.rename(place, b"%s.%d~" % (place, status.st_ino))
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, destination, follow_symlinks=False)  # This file cannot have a hard link.
