"""Makes the results in a copy of the work folder the same files as those in the work folder itself.

Results are hard links, so a write in place reaches both sides at once. Only names need reconciling, and only in
folders whose own time has changed. Each name is compared with the inode that both sides last agreed on. A pass
may be cut short and repeated: without a record of agreement, nothing is deleted.
"""

import errno
import filecmp
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cached_property

from msgspec import Struct, structs

from sky.agent.workdir import databases, disk, entries, open_files
from sky.agent.workdir.side import Side, files_below
from sky.model.snapshot import UNTRUSTED_STAMP, trusted_stamp

_ABSENT = 0
_NO_HARD_LINK = (errno.EPERM, errno.EXDEV, errno.EMLINK, errno.EOPNOTSUPP, errno.ENOSYS)


class FolderListing(Struct, array_like=True):
    """What both sides of one folder agreed on at the last pass."""

    shared_stamp: int = _ABSENT
    copy_stamp: int = _ABSENT
    is_on_both_sides: bool = False
    inodes: dict[bytes, int] = {}  # An inode is negated once code has replaced that result in the work folder.
    folders: dict[bytes, "FolderListing"] = {}
    stranded: list[bytes] = []  # These names in the copy cannot be given to the work folder.
    programs: dict[bytes, int] = {}  # These compiled programs are shared, and had these times when first shared.

    def program_times(self, folder: bytes = b"") -> Iterator[tuple[bytes, int]]:
        yield from ((os.path.join(folder, name), mtime_ns) for name, mtime_ns in self.programs.items())
        for name, listing in self.folders.items():
            yield from listing.program_times(os.path.join(folder, name))

    def stranded_paths(self, folder: bytes = b"") -> Iterator[bytes]:
        yield from (os.path.join(folder, name) for name in self.stranded)
        for name, listing in self.folders.items():
            yield from listing.stranded_paths(os.path.join(folder, name))


class _FolderPass(Struct):
    """One folder in the middle of a pass."""

    shared: os.stat_result | None
    copy: os.stat_result | None
    old: FolderListing
    new: FolderListing


class Reconciliation:
    def __init__(self, shared: Side, copy: Side, *, spare: str, may_delete: bool) -> None:
        """`spare` is a free name. Without `may_delete`, what the copy lacks is restored from the work folder."""
        self._shared, self._copy = shared, copy
        self._spare, self._may_delete = os.fsencode(spare), may_delete
        self.needs_another_pass = False
        self.lends_database = False  # The work folder links to a database that lives in the copy.
        self._started_ns = time.time_ns()
        self._edited_folders: Set[bytes] = frozenset()
        self._made: tuple[Side, bytes] | None = None
        self.displaced: list[bytes] = []  # These are the new names of files that both sides had created.

    def run(self, old: FolderListing, edited_folders: Set[bytes]) -> FolderListing:
        """Returns `old` itself if nothing has changed. `edited_folders` are listed whatever their times say."""
        self._edited_folders = edited_folders
        return self._folder(b"", old, on_shared=True, on_copy=True)

    @cached_property
    def _copy_may_delete(self) -> bool:
        """Whoever deletes a whole idle copy wants disk space, and does not mean to delete results."""
        if not self._may_delete or self._copy.is_in_use:
            return self._may_delete
        if self._is_copy_being_walked:
            raise OSError(errno.EBUSY, "The copy may be on its way to being deleted")
        return self._copy.checkout.has_its_code()

    @cached_property
    def _is_copy_being_walked(self) -> bool:
        return open_files.is_being_walked(self._copy.root)

    def _folder(self, path: bytes, old: FolderListing, *, on_shared: bool, on_copy: bool) -> FolderListing:
        shared = self._shared.folder_status(path) if on_shared else None
        copy = self._copy.folder_status(path) if on_copy else None
        stamps = [trusted_stamp(status, self._started_ns) if status else _ABSENT for status in (shared, copy)]
        is_unchanged = stamps == [old.shared_stamp, old.copy_stamp] and UNTRUSTED_STAMP not in stamps
        if is_unchanged and path not in self._edited_folders:
            with suppress(OSError):  # The full comparison below deals with a child that cannot be read.
                return self._descend(path, old, on_shared=bool(shared), on_copy=bool(copy))
        folder = _FolderPass(shared, copy, old, FolderListing(stamps[0], stamps[1], bool(shared and copy)))
        names = set(os.listdir(self._shared.root + path) if shared else ())
        names.update(os.listdir(self._copy.root + path) if copy else ())
        names.discard(entries.PARTIAL)
        if not path or path in self._shared.placed or path in self._copy.placed:
            names.discard(entries.BYTECODE_FOLDER)  # Bytecode belongs to the code beside it.
        for name in names:
            if name.startswith(b".nfs"):
                continue  # NFS gives this name to a deleted file that is still open.
            try:
                self._name(folder, os.path.join(path, name), name)
            except (OSError, RecursionError):
                self._try_later(folder, os.path.join(path, name), name)
        return folder.new

    def _descend(self, path: bytes, old: FolderListing, *, on_shared: bool, on_copy: bool) -> FolderListing:
        changed = {}
        for name, listing in old.folders.items():
            new = self._folder(os.path.join(path, name), listing, on_shared=on_shared, on_copy=on_copy)
            if new is not listing:
                changed[name] = new
        if not changed:
            return old
        return structs.replace(old, folders=old.folders | changed)

    def _try_later(self, folder: _FolderPass, path: bytes, name: bytes) -> None:
        folder.new.copy_stamp = UNTRUSTED_STAMP
        if name in folder.old.inodes:
            folder.new.inodes[name] = folder.old.inodes[name]
        if name in folder.old.folders:
            folder.new.folders.setdefault(name, folder.old.folders[name])
        if os.path.lexists(self._copy.root + path) and not os.path.isdir(self._copy.root + path):
            folder.new.stranded.append(name)

    def _name(self, folder: _FolderPass, path: bytes, name: bytes) -> None:
        shared = entries.status_of(self._shared.root + path) if folder.shared else None
        copy = entries.status_of(self._copy.root + path) if folder.copy else None
        if databases.is_journal(self._shared.root + path) or databases.is_journal(self._copy.root + path):
            return
        if self._shared.link_target(path, shared) == self._copy.link_prefix + path:
            self._lent_database(folder, path, name, copy)
            return
        shared = self._resolve_stray_link(self._shared, self._copy, path, shared)
        copy = self._resolve_stray_link(self._copy, self._shared, path, copy)
        if self._copy.link_target(path, copy) == self._shared.link_prefix + path:
            if shared and not self._shared.is_code(path, shared) and not self._is_plain_folder(shared):
                folder.new.inodes[name] = shared.st_ino
                return
            self._copy.remove(path)
            folder.old.inodes.pop(name, None)
            copy = None
        if copy and entries.is_folder(copy) and copy.st_dev != self._copy.device:
            return  # A job's own mount stays where the job made it.
        if shared and entries.is_folder(shared) and not self._is_plain_folder(shared):
            self._link_mount(path, copy)
        elif self._is_own_code(folder, path, name, copy):
            return
        elif entries.is_folder(shared) or entries.is_folder(copy):
            self._subfolder(folder, path, name, shared, copy)
        else:
            self._file(folder, path, name, shared, copy)

    def _is_plain_folder(self, status: os.stat_result) -> bool:
        return entries.is_folder(status) and status.st_dev == self._shared.device

    def _link_mount(self, path: bytes, copy: os.stat_result | None) -> None:
        self._copy.make_folder(os.path.dirname(path), self._shared)
        with disk.writable(os.path.dirname(self._copy.root + path)):
            if copy:
                os.rmdir(self._copy.root + path)
            os.symlink(self._shared.link_prefix + path, self._copy.root + path)

    def _is_own_code(self, folder: _FolderPass, path: bytes, name: bytes, copy: os.stat_result | None) -> bool:
        """Whether a name is private to the copy. A data file of the snapshot becomes a result once it is edited."""
        placed = self._copy.placed.get(path)
        if placed is None or placed.entry.kind == "folder":
            return False
        if copy is None:
            return name not in folder.old.inodes
        if self._copy.is_code(path, copy):
            return True
        if entries.is_source(placed.entry):
            folder.new.stranded.append(name)
        return entries.is_source(placed.entry)

    def _subfolder(
        self, folder: _FolderPass, path: bytes, name: bytes, shared: os.stat_result | None, copy: os.stat_result | None
    ) -> None:
        """Reconciles a name that is a folder on at least one side."""
        old = folder.old.folders.get(name, FolderListing())
        on_shared, on_copy = entries.is_folder(shared), entries.is_folder(copy)
        holder, other = (self._shared, self._copy) if on_shared else (self._copy, self._shared)
        status, rival = (shared, copy) if on_shared else (copy, shared)
        if on_shared and on_copy:
            folder.new.folders[name] = self._folder(path, old, on_shared=True, on_copy=True)
            return
        is_code = holder.is_code(path, status)
        if rival and rival.st_ino == folder.old.inodes.get(name) and not is_code:
            other.remove(path)  # The folder has replaced this file.
            rival = None
        was_deleted = old.is_on_both_sides and (on_copy or self._copy_may_delete)
        if not (rival or is_code or was_deleted):
            other.make_folder(path, holder)
            folder.new.folders[name] = self._folder(path, FolderListing(), on_shared=True, on_copy=True)
            return
        new = folder.new.folders[name] = self._folder(path, old, on_shared=on_shared, on_copy=on_copy)
        new.is_on_both_sides = not rival and entries.is_folder(entries.status_of(other.root + path))
        if was_deleted and not is_code and not os.listdir(holder.root + path):
            with disk.writable(os.path.dirname(holder.root + path)):
                os.rmdir(holder.root + path)
            del folder.new.folders[name]
            if rival:
                self._file(folder, path, name, None if on_shared else shared, None if on_copy else copy)
        elif rival and on_shared:
            folder.new.stranded.append(name)

    def _file(
        self, folder: _FolderPass, path: bytes, name: bytes, shared: os.stat_result | None, copy: os.stat_result | None
    ) -> None:
        agreed = folder.old.inodes.get(name)
        if shared and copy and shared.st_ino == copy.st_ino:
            folder.new.inodes[name] = shared.st_ino
            if self._shared.is_database(path, shared) or self._copy.is_database(path, copy):
                is_open_in_copy = any(databases.journal_endings(self._copy.root + path))
                self._give(folder, self._copy if is_open_in_copy else self._shared, path, replace=True)
            else:
                self._record_program(folder, path, shared)
        elif self._shared.is_code(path, shared):
            if copy and agreed and copy.st_ino == abs(agreed):
                folder.new.inodes[name] = -copy.st_ino
            elif shared and copy and copy.st_mtime_ns > shared.st_ctime_ns and self._may_replace_code(path):
                self._give(folder, self._copy, path, replace=True)
            elif copy:
                folder.new.stranded.append(name)
        elif shared and copy:
            shared_is_new = self._is_new(self._shared, path, shared, agreed, copy)
            copy_is_new = self._is_new(self._copy, path, copy, agreed, shared)
            copy_wins = copy.st_mtime_ns >= shared.st_mtime_ns if shared_is_new == copy_is_new else copy_is_new
            winner, loser = (self._copy, self._shared) if copy_wins else (self._shared, self._copy)
            if self._release(folder, loser, path, shared if copy_wins else copy):
                if agreed is None:
                    self._keep_displaced(folder, path, winner, loser)
                self._give(folder, winner, path, replace=True)
        elif status := shared or copy:
            holder = self._shared if shared else self._copy
            # The other folder's status is read again, since the file may have gone after the pass first read it.
            other = self._other(holder).folder_status(os.path.dirname(path)) if agreed else None
            if self._is_new(holder, path, status, agreed, other) or (shared and not self._copy_may_delete):
                self._give(folder, holder, path, replace=False)
            elif other is None and holder.is_built_program(path, status):
                holder.remove(path)  # Its whole folder has gone, so this is not a linker at work.
            elif self._release(folder, holder, path, status):
                if holder.is_database(path, status):
                    self._remove_journals(holder, path)
                holder.remove(path)

    def _other(self, side: Side) -> Side:
        return self._copy if side is self._shared else self._shared

    def _is_new(
        self, side: Side, path: bytes, status: os.stat_result, agreed: int | None, other: os.stat_result | None
    ) -> bool:
        """Whether a file is not the agreed one, or was written under this name after `other` last changed.

        `other` is the file or the folder on the other side. The time also exposes an inode number that was reused.
        """
        if status.st_ino != agreed:
            return True
        if other is None or min(status.st_mtime_ns, status.st_ctime_ns) <= other.st_ctime_ns:
            return False
        return not self._was_renamed(side, path, status.st_ino)

    def _was_renamed(self, side: Side, path: bytes, inode: int) -> bool:
        """Whether another folder has this side's file under another name."""
        roots = [self._other(side).root]
        if side is self._copy:  # The new name may not have reached the work folder yet.
            copies = os.scandir(os.path.dirname(self._copy.root[:-1]))
            roots += [it.path + b"/" for it in copies if not it.is_symlink() and not it.name.endswith(b".kept")]
        return any(it.inode() == inode and it.path != root + path for root in roots for it in files_below(root))

    def _may_replace_code(self, path: bytes) -> bool:
        """Whether a job has rewritten a data file that it was given, and that the work folder's snapshot has too."""
        theirs, ours = self._shared.placed[path].entry, self._copy.placed.get(path)
        return not entries.is_source(theirs) and ours is not None and ours.entry.digest == theirs.digest

    def _release(self, folder: _FolderPass, side: Side, path: bytes, status: os.stat_result) -> bool:
        """Prepares for a file to be replaced or deleted. Returns False if a running job must keep it for now."""
        if side.is_in_use and side.is_built_program(path, status):
            name = os.path.basename(path)
            self._try_later(folder, path, name)
            if side is self._copy:
                folder.new.stranded.remove(name)  # The copy has only an older build, which nobody needs kept.
            return False
        if side.is_database(path, status):
            other = self._other(side)
            for file in files_below(other.root):  # The other side may have renamed its link to the database.
                if file.is_symlink() and os.readlink(file) == side.link_prefix + path:
                    self._resolve_stray_link(other, side, file.path.removeprefix(other.root), os.lstat(file))
        return True

    def _record_program(self, folder: _FolderPass, path: bytes, status: os.stat_result) -> None:
        if self._shared.is_built_program(path, status):
            name = os.path.basename(path)
            earlier = folder.old.programs.get(name) if folder.old.inodes.get(name) == status.st_ino else None
            folder.new.programs[name] = earlier or status.st_mtime_ns

    def _lent_database(self, folder: _FolderPass, path: bytes, name: bytes, copy: os.stat_result | None) -> None:
        """Moves a database from the copy to the work folder, once no connection can have its journal in the copy."""
        if copy is None or not stat.S_ISREG(copy.st_mode):
            self._shared.remove(path)
            folder.new.copy_stamp = UNTRUSTED_STAMP
            return
        folder.new.inodes[name] = copy.st_ino
        if self._copy.is_in_use or open_files.is_open(copy):
            folder.new.copy_stamp, self.lends_database = UNTRUSTED_STAMP, True
            return
        self._remove_journals(self._shared, path)
        for ending in (*databases.journal_endings(self._copy.root + path), b""):
            self._place(self._copy.root + path + ending, self._shared.root + path + ending)
        self._link(self._shared, path)
        self._remove_journals(self._copy, path)

    def _resolve_stray_link(
        self, side: Side, owner: Side, path: bytes, status: os.stat_result | None
    ) -> os.stat_result | None:
        """Puts the file itself in place of a link of sky's that a job has renamed or copied. Returns the status."""
        target = side.link_target(path, status)
        original = target.removeprefix(owner.link_prefix)
        if original in (target, path) or not os.path.isfile(source := owner.root + original):
            return status
        was_copied = side.link_target(original, entries.status_of(side.root + original)) == target
        for ending in (*databases.journal_endings(source), b""):
            self._place(os.path.realpath(source) + ending, side.root + path + ending, as_copy=was_copied)
        # The owner may have been given the stray link already.
        if owner.link_target(path, entries.status_of(owner.root + path)) == target:
            owner.remove(path)
        self.needs_another_pass = True
        return os.lstat(side.root + path)

    def _place(self, source: bytes, destination: bytes, *, as_copy: bool = False) -> None:
        """Puts a hard link to a file, or else a copy of it, in place of `destination`."""
        disk.remove(self._spare)
        if as_copy or not _try_hard_link(source, self._spare):
            shutil.copy2(source, self._spare)
        with disk.writable(os.path.dirname(destination)):
            os.replace(self._spare, destination)

    def _remove_journals(self, side: Side, path: bytes) -> None:
        for ending in databases.journal_endings(side.root + path):
            side.remove(path + ending)

    def _keep_displaced(self, folder: _FolderPass, path: bytes, winner: Side, loser: Side) -> None:
        """Keeps the older of two files that were created under one name, since their jobs may have appended."""
        status, placed = os.lstat(loser.root + path), self._copy.placed.get(path)
        if placed and entries.matches(placed.entry, loser.root + path, status):
            return
        if not stat.S_ISREG(status.st_mode):
            return
        if status.st_size and os.path.isfile(winner.root + path):
            filecmp.clear_cache()
            if filecmp.cmp(winner.root + path, loser.root + path, shallow=False):
                return
        names = (b"%s.conflict-%d" % (path, number) for number in itertools.count(1))
        free = next(name for name in names if not os.path.lexists(self._shared.root + name))
        with disk.writable(os.path.dirname(self._shared.root + free)):
            for ending in databases.journal_endings(loser.root + path):
                os.rename(loser.root + path + ending, self._shared.root + free + ending)
            if not _try_hard_link(loser.root + path, self._shared.root + free):
                os.rename(loser.root + path, self._shared.root + free)
        folder.new.shared_stamp = UNTRUSTED_STAMP
        self.displaced.append(free)

    def _give(self, folder: _FolderPass, giver: Side, path: bytes, *, replace: bool) -> None:
        """Makes one side's file appear on the other side, and records that they agree on it."""
        taker, (parent, name) = self._other(giver), os.path.split(path)
        source, destination = giver.root + path, taker.root + path
        status = os.lstat(source)
        self._make_parent(taker, giver, parent)
        if giver.is_database(path, status):
            self._link(giver, path, replace=replace)
            if giver is self._copy:
                folder.new.copy_stamp, self.lends_database = UNTRUSTED_STAMP, True
                self.needs_another_pass |= not giver.is_in_use
            folder.new.inodes[name] = status.st_ino
            return
        # A plain link fails if a job has just taken the name, and the next pass then compares the two files.
        target = self._spare if replace else destination
        with disk.writable(os.path.dirname(destination)):
            if replace:
                disk.remove(target)
            if _try_hard_link(source, target):
                status = os.lstat(target)  # A job may have replaced the file since its status was read.
                if replace:
                    os.replace(target, destination)
                self._record_program(folder, path, status)
            else:  # Another user owns the file, or this file system has no hard links.
                if giver is self._copy:
                    os.replace(source, destination)
                self._link(self._shared, path)
        folder.new.inodes[name] = status.st_ino

    def _link(self, owner: Side, path: bytes, *, replace: bool = True) -> None:
        """Gives the other side a symbolic link to the owner's file."""
        destination = self._other(owner).root + path
        disk.remove(self._spare)
        with disk.writable(os.path.dirname(destination)):
            os.symlink(owner.link_prefix + path, self._spare if replace else destination)
            if replace:
                os.replace(self._spare, destination)

    def _make_parent(self, taker: Side, giver: Side, parent: bytes) -> None:
        if self._made != (taker, parent):
            taker.make_folder(parent, giver)
            self._made = (taker, parent)


def _try_hard_link(source: bytes, destination: bytes) -> bool:
    """Makes a hard link. Returns False if the file cannot have one."""
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_HARD_LINK:
            raise
        return False
    return True
