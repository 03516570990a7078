"""Chooses the folder that a job runs in, so that it sees its own code and every job's results."""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sky.agent.messages import MustWaitError
from sky.agent.workdir import disk, entries, legacy_folder, open_files
from sky.agent.workdir.checkout import Checkout, CheckoutPlan
from sky.agent.workdir.copies import Copies
from sky.agent.workdir.holds import FolderHold, Holds
from sky.agent.workdir.other_hosts import OtherHosts
from sky.agent.workdir.rewritten import RewrittenFiles
from sky.agent.workdir.store import Store
from sky.agent.workdir.work_copy import WorkCopy
from sky.model.errors import SkyError
from sky.model.snapshot import Manifest, decode_manifest, name_some, printable

_SHARED = "workdir"
_IDLE_SECONDS = 300.0  # A copy waits this long for a retry, the next point of a sweep or the next edit.


class Entered(NamedTuple):
    path: str
    notes: list[str]


class _Arrival(NamedTuple):
    job_id: int
    holder: str
    snapshot: str
    brought: bool
    submission: str
    needs_shared: Callable[[], str | None]
    named_copy: Callable[[], str | None]


class _Versions(Struct):
    """Versions of the code share their build outputs, so each must see the files in which they differ as edited."""

    last_place: str = _SHARED
    differing: set[bytes] = set()
    digests: dict[bytes, str] = {}  # These belong to the files that only some versions have.


class _Reported(Struct):
    conflicts: list[bytes] = []


class WorkFolder:
    def __init__(self, cluster_folder: str, store: Store) -> None:
        self._cluster_folder = os.path.abspath(cluster_folder)
        self.path = os.path.join(self._cluster_folder, _SHARED)
        self.records = os.path.join(self._cluster_folder, "workdir-records")
        self._holds = Holds(os.path.join(self.records, "holders"))
        self._versions_path = os.path.join(self.records, "versions")
        self._store = store
        self._shared = Checkout(self.path, self.records, store)
        self._rewritten = RewrittenFiles(self._shared, self.records)
        self._other_hosts = OtherHosts(self._shared, self.records)
        self._copies = Copies(self._shared, self.records, store, self._rewritten)
        self.copies_folder, self.origin = self._copies.folder, self._copies.origin
        with disk.explained("make the work folder"):
            for folder in (self._cluster_folder, self.records, self._holds.folder):
                os.makedirs(folder, mode=0o700, exist_ok=True)
            self._lock = disk.Lock(os.path.join(self.records, "lock"), self._cluster_folder)
            # This lock is taken before the other one.
            self._draft_lock = disk.Lock(os.path.join(self.records, "draft.lock"))
            if not os.path.isdir(self.path):  # A keeper must also start on a disk that has turned read-only.
                with self._lock.held():
                    self._make_shared()

    def enter(
        self,
        job_id: int,
        holder: str,
        snapshot: str | None,
        *,
        brought: bool,
        submission: str,
        needs_shared: Callable[[], str | None] = lambda: None,
        named_copy: Callable[[], str | None] = lambda: None,
    ) -> Entered:
        """Readies a folder for a rank.

        `needs_shared` says why a copy would not do, or returns None if it would. `named_copy` returns the name of
        a copy by whose path the job reaches its code, if there is one.
        """
        with disk.explained(f"prepare the folder of job {job_id}"):
            with self._lock.held():
                if snapshot is None:
                    self._other_hosts.catch_up()
                    self._reconcile()
                    self._holds.add(FolderHold(job_id, _SHARED, holder), submission, needs_own_time=False)
                    return Entered(self.path, [])
                arrival = _Arrival(job_id, holder, snapshot, brought, submission, needs_shared, named_copy)
                if entered := self._place(arrival, None):
                    return entered
            # Writing a new copy's code may take seconds, and other jobs come and go meanwhile.
            with self._draft_lock.held():
                with self._lock.held():
                    if entered := self._place(arrival, None):
                        return entered
                draft = os.path.join(self.records, "draft")
                try:
                    self._copies.write_draft(draft, self.manifest(snapshot))
                    with self._lock.held():
                        entered = self._place(arrival, draft)
                finally:
                    disk.remove_tree(draft)
            assert entered is not None
            return entered

    def leave(self, job_id: int, holder: str) -> list[str]:
        """Gives up a rank's folder. Returns notes for the job's log."""
        with disk.explained(f"gather the results of job {job_id}"), self._lock.held():
            holds = self._holds.find(job_id)
            hold = next((hold for hold in holds if hold.holder == holder), None)
            if hold is None:
                return []
            self._other_hosts.note_use()
            if self._is_legacy(hold.place) and len(holds) == 1:
                return self._close_legacy(holds)
            try:
                notes = self._gather(hold) if self.has_copies() else []
            except OSError:
                self._holds.drop(hold)  # A later pass gathers the results, since the copy stays until one succeeds.
                raise
            self._holds.drop(hold)
            return notes

    def release_ended(self, unfinished: Set[str], own_prefix: str) -> None:
        """Drops other nodes' holds for submissions that have ended, since a lost node never drops its own."""
        with disk.explained("free the work folder"), self._lock.held():
            self._holds.drop_ended(unfinished, own_prefix)

    def sync_results(self) -> None:
        """Brings the results of running jobs into the work folder. Any process may call it."""
        if self.has_copies():
            with disk.explained("gather the results of running jobs"), self._lock.held():
                self._reconcile(with_edits=set(self._copies.names()))

    def maintain(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Exchanges results between all folders, and retires the copies that no job has used for a while."""
        with disk.explained("gather the results of running jobs"), self._lock.held():
            self._reconcile()
            held = self._holds.places()
            for name, copy in self._copies.by_name().items():
                is_due = name not in held and copy.idle_seconds() >= idle_seconds
                if is_due and not open_files.has_working_directory_in(copy.path):
                    self._retire(copy)
        self._copies.empty_trash()

    def retire_copies(self, own_prefix: str) -> None:
        """Frees the disk space of copies, after gathering their results, when this node's ranks have all ended.

        `own_prefix` starts the names of this node's holders. A copy that another node uses is left to that node.
        """
        if not self.has_copies():
            return
        with disk.explained("remove the copies of the work folder"), self._lock.held():
            self._reconcile()
            for hold in self._holds.find():
                if hold.holder.startswith(own_prefix):
                    self._holds.drop(hold)
            copies = self._reconcile()
            for name in copies.keys() - self._holds.places():
                self._retire(copies[name])
        self._copies.empty_trash()

    @contextmanager
    def while_unused(self) -> Iterator[None]:
        """Keeps jobs out while results are deleted. Idle copies go first, or they would bring the results back."""
        with self._lock.held():
            if holds := self._holds.find():
                raise SkyError(f"Job {holds[0].job_id} is using the work folder. Try again when it has ended.")
            for copy in self._reconcile().values():
                self._retire(copy)
            yield
        self._copies.empty_trash()

    def has_copies(self) -> bool:
        return bool(self._copies.names())

    def manifest(self, snapshot: str) -> Manifest:
        """Returns a snapshot without the client's bytecode, which Python would rewrite on the host."""
        manifest = decode_manifest(self._store.manifest_bytes(snapshot))
        marker = entries.BYTECODE_FOLDER
        wanted = (it for it in manifest.entries if marker not in it.path or marker not in it.path.split(b"/"))
        return msgspec.structs.replace(manifest, entries=tuple(wanted))

    def holders(self, prefix: str) -> list[tuple[int, str]]:
        return sorted((hold.job_id, hold.holder) for hold in self._holds.find() if hold.holder.startswith(prefix))

    def link_home(self, home: str) -> bool:
        """Points `~/sky_workdir` here unless that name is in use, and returns whether it points here."""
        link = os.path.join(home, "sky_workdir")
        with suppress(OSError):
            if os.path.islink(link) and os.readlink(link) != self.path:
                cluster_folder, name = os.path.split(os.readlink(link))
                has_ended = name == _SHARED and os.path.isfile(os.path.join(home, cluster_folder, "ended"))
                if has_ended or not os.path.exists(link):
                    os.unlink(link)
            os.symlink(self.path, link)
        return os.path.realpath(link) == os.path.realpath(self.path)

    def _place(self, arrival: _Arrival, draft: str | None) -> Entered | None:
        """Returns None if the job needs a new copy, and there is no draft of one yet."""
        self._other_hosts.catch_up()
        copies = self._reconcile()
        if joined := self._join_other_ranks(arrival):
            return joined
        if copies and (named := copies.get(arrival.named_copy() or "")):
            if entered := self._place_in_named_copy(arrival, named):
                return entered
            copies = self._copies.by_name()
        position = self._shared.position()
        is_at_snapshot = position.snapshot == arrival.snapshot
        if is_at_snapshot and (not arrival.brought or arrival.submission in position.verified_for):
            return self._occupy(arrival, None)
        for copy in copies.values():
            if arrival.submission in copy.checkout.position().verified_for and not arrival.needs_shared():
                return self._occupy(arrival, copy)
        if copies:
            self._reconcile(with_edits=set(copies))  # An earlier edit must not arrive after the check below.
        if is_at_snapshot and self._shared.is_untouched(arrival.snapshot) and not self._rewritten.has_missing_files():
            self._shared.mark_verified(arrival.snapshot, arrival.submission)
            return self._occupy(arrival, None)
        manifest, plan, rewritten = self._plan(arrival.snapshot)
        entered = self._place_by_plan(arrival, manifest, plan, draft)
        return entered and Entered(entered.path, entered.notes + self._rewritten.report(rewritten))

    def _plan(self, snapshot: str) -> tuple[Manifest, CheckoutPlan, list[bytes]]:
        """Returns the files that a job is to get, the work folder's plan for them, and the paths left to the host."""
        whole = self.manifest(snapshot)
        manifest, rewritten = self._rewritten.leave_out(whole)
        plan = self._shared.plan(manifest)
        if plan.conflicts:
            placed = self._shared.placed()
            self._rewritten.remember(placed[path].entry for path in plan.conflicts if path in placed)
            manifest, rewritten = self._rewritten.leave_out(whole)
            plan = self._shared.plan(manifest)
        return manifest, plan, rewritten

    def _place_in_named_copy(self, arrival: _Arrival, copy: WorkCopy) -> Entered | None:
        """Gives a job the copy whose path it uses. Returns None once that path leads to the work folder instead."""
        if not arrival.needs_shared():
            if arrival.submission in copy.checkout.position().verified_for:
                return self._occupy(arrival, copy)
            self._reconcile(with_edits={copy.name})
            manifest, plan, rewritten = self._plan(arrival.snapshot)
            if self._reuse_copy(manifest, [copy]):
                return self._start_in_copy(arrival, copy, plan, self._rewritten.report(rewritten))
        user = min((hold.job_id for hold in self._holds.find() if hold.place == copy.name), default=None)
        if user is None:
            self._retire(copy)
        if not copy.exists():
            return None
        obstacle = f"job {user} is running other code in" if user is not None else "a database is open in"
        raise MustWaitError(
            f"{obstacle} job-workdirs/{copy.name}, and this job reaches its code through that folder. "
            "Use relative paths to start at once"
        )

    def _place_by_plan(
        self, arrival: _Arrival, manifest: Manifest, plan: CheckoutPlan, draft: str | None
    ) -> Entered | None:
        running = self._job_in_shared() if plan.changes() or plan.conflicts else None
        if running is None and not plan.conflicts:
            return self._update_shared(arrival, plan, [])
        if reason := arrival.needs_shared():
            if running is not None:
                raise MustWaitError(f"job {running} is running other code in the work folder, and {reason}")
            note = self._set_aside(arrival.job_id, plan.conflicts)
            return self._update_shared(arrival, self._shared.plan(manifest), [note])
        copy = self._reuse_copy(manifest, list(self._copies.by_name().values()))
        if copy is None and draft:
            copy = self._copies.publish(draft, arrival.job_id, manifest)
        return self._start_in_copy(arrival, copy, plan, []) if copy else None

    def _update_shared(self, arrival: _Arrival, plan: CheckoutPlan, notes: list[str]) -> Entered:
        self._spare_folders_in_use(plan)
        self._shared.apply(plan, self._holds.changed_at_ns())
        self._shared.mark_verified(arrival.snapshot, arrival.submission)
        disk.remove(os.path.join(self.records, "reported"))
        if self.has_copies() and plan.writes:
            self._note_differences(plan, None)
        return self._occupy(arrival, None, notes)

    def _spare_folders_in_use(self, plan: CheckoutPlan) -> None:
        """Keeps a folder that leaves the snapshot if a job in a copy may have made it too, for its results."""
        held = self._holds.places()
        written = {write.entry.path for write in plan.writes} if plan.removals else set()
        for copy in (copy for name, copy in self._copies.by_name().items() if name in held):
            root, own = os.fsencode(copy.path) + b"/", copy.checkout.placed()
            for path in [path for path in plan.removals if plan.ours[path].entry.kind == "folder"]:
                is_in_the_way = any((path + b"/").startswith(other + b"/") for other in written)
                if path not in own and not is_in_the_way and entries.is_folder(entries.status_of(root + path)):
                    plan.removals.remove(path)

    def _start_in_copy(self, arrival: _Arrival, copy: WorkCopy, plan: CheckoutPlan, notes: list[str]) -> Entered:
        self._rewritten.remember(placed.entry for placed in plan.kept.values() if placed.adopted)
        is_in_use = copy.name in self._holds.places()
        copy.inherit_times(path for path, placed in plan.kept.items() if placed.entry.kind == "file")
        if arrival.snapshot != copy.checkout.position().snapshot:
            self._note_differences(plan, None if is_in_use else "")
        # What an idle copy lacks now was removed with its old code, and not by a job.
        copy.reconcile(is_in_use=is_in_use, is_shared_in_use=self._job_in_shared() is not None, may_delete=is_in_use)
        copy.checkout.mark_verified(arrival.snapshot, arrival.submission)
        return self._occupy(arrival, copy, notes + self._report_conflicts(plan.conflicts))

    def _reuse_copy(self, manifest: Manifest, copies: list[WorkCopy]) -> WorkCopy | None:
        """Finds a copy that has this code already, or else brings an idle one to it."""
        held = self._holds.places()
        idle = None
        for copy in sorted(copies, key=WorkCopy.idle_seconds):
            plan = copy.checkout.plan(manifest)
            if plan.conflicts or any(placed.adopted for placed in (*plan.kept.values(), *plan.writes)):
                continue
            if not plan.changes():
                position = copy.checkout.position()
                copy.checkout.apply(plan)
                copy.checkout.restore(position)
                return copy
            if copy.name not in held and idle is None:
                idle = copy, plan
        if idle is None:
            return None
        copy, plan = idle
        copy.checkout.apply(plan, self._holds.changed_at_ns())
        return copy

    def _occupy(self, arrival: _Arrival, copy: WorkCopy | None, notes: list[str] | None = None) -> Entered:
        place, checkout = (copy.name, copy.checkout) if copy else (_SHARED, self._shared)
        if os.access(self._versions_path, os.F_OK):
            versions = disk.load(self._versions_path, _Versions)
            if versions.last_place != place:
                checkout.mark_changed(versions.differing)
                self._note_differences(CheckoutPlan({}), place)
            if not self.has_copies():
                disk.remove(self._versions_path)
        hold = FolderHold(arrival.job_id, place, arrival.holder)
        self._holds.add(hold, arrival.submission, needs_own_time=place != _SHARED)
        return Entered(checkout.path, notes or [])

    def _note_differences(self, plan: CheckoutPlan, last_place: str | None) -> None:
        """Records how a version differs from the work folder's. A `last_place` of None leaves that as it is."""
        versions = disk.load(self._versions_path, _Versions)
        versions.differing.update(plan.conflicts)
        for entry in (write.entry for write in plan.writes):
            if entry.path in plan.ours or versions.digests.setdefault(entry.path, entry.digest) != entry.digest:
                versions.differing.add(entry.path)
        if last_place is not None:
            versions.last_place = last_place
        disk.replace(self._versions_path, msgspec.msgpack.encode(versions), durable=False)

    def _report_conflicts(self, conflicts: list[bytes]) -> list[str]:
        path = os.path.join(self.records, "reported")
        if set(conflicts) <= set(disk.load(path, _Reported).conflicts):
            return []
        disk.replace(path, msgspec.msgpack.encode(_Reported(conflicts)), durable=False)
        return [
            f"Changed or made on the host, and different from yours: {name_some(conflicts)}. Jobs get your version, "
            "and the host's is kept. Fetch it with `sky cp`, delete it on the host, or list it in .skyignore."
        ]

    def _set_aside(self, job_id: int, conflicts: list[bytes]) -> str:
        """Moves the host's versions of files out of the work folder. Returns a note that says where."""
        kept = os.path.join(self.copies_folder, self._copies.free_name(job_id) + ".kept")
        for path in conflicts:
            source, destination = os.path.join(os.fsencode(self.path), path), os.path.join(os.fsencode(kept), path)
            os.makedirs(os.path.dirname(destination), exist_ok=True)
            with disk.writable(os.path.dirname(source)):
                os.rename(source, destination)
        return (
            f"Changed or made on the host, and different from yours: {name_some(conflicts)}. The host's versions "
            f"were moved to {printable(kept)}, and `sky cp` fetches them from there."
        )

    def _join_other_ranks(self, arrival: _Arrival) -> Entered | None:
        holds = self._holds.find(arrival.job_id)
        if not holds:
            return None
        place = holds[0].place
        if self._is_legacy(place):
            self._close_legacy(holds)
            return None
        if place == _SHARED:
            return self._occupy(arrival, None)
        copy = self._copies.by_name().get(place)
        if copy is None or arrival.needs_shared():
            return None
        return self._occupy(arrival, copy)

    def _job_in_shared(self) -> int | None:
        """Returns the id of a job that depends on the work folder's own code, if one is running."""
        jobs = (hold.job_id for hold in self._holds.find() if hold.place == _SHARED or self._is_legacy(hold.place))
        return min(jobs, default=None)

    def _gather(self, hold: FolderHold) -> list[str]:
        """Passes on the results of a rank that has ended. Returns notes for its log."""
        copy = self._reconcile(with_edits={hold.place}).get(hold.place)
        if copy is None:
            return []
        copy.mark_used()
        notes = copy.report()
        programs = copy.overwritten_programs(self._holds.added_at_ns(hold))
        if programs and any(other.place != hold.place for other in self._holds.find()):
            notes.append(
                f"Overwritten while jobs with different code were sharing them: {name_some(programs)}. "
                "Delete a program before rebuilding it, and running jobs keep their own."
            )
        return notes

    def _reconcile(self, with_edits: Set[str] = frozenset()) -> dict[str, WorkCopy]:
        """Exchanges results between all folders. Returns the copies by name."""
        self._make_shared()
        copies = self._copies.by_name()
        if not copies:
            return {}
        disk.refresh(self.copies_folder, *(copy.records for copy in copies.values()))
        if self._shared.is_interrupted():
            self._shared.recover()
        held, is_shared_in_use = self._holds.places(), self._job_in_shared() is not None
        for copy in copies.values():
            if not copy.exists():
                self._retire(copy)
        live = {name: copy for name, copy in copies.items() if copy.exists()}
        for name, copy in live.items():
            copy.reconcile(is_in_use=name in held, is_shared_in_use=is_shared_in_use, with_edits=name in with_edits)
        # The second round hands the later copies' results to the earlier ones.
        for name in list(live)[:-1]:
            live[name].reconcile(is_in_use=name in held, is_shared_in_use=is_shared_in_use)
        return live

    def _retire(self, copy: WorkCopy) -> None:
        self._copies.retire(copy, is_shared_in_use=self._job_in_shared() is not None)

    def _make_shared(self) -> None:
        if os.access(self.path, os.R_OK | os.X_OK):
            return
        if not os.path.isdir(self.path):
            for copy in self._copies.by_name().values():
                copy.forget_agreement()
        self._shared.make()

    def _is_legacy(self, place: str) -> bool:
        return place != _SHARED and legacy_folder.is_legacy_folder(place, self.records)

    def _close_legacy(self, holds: list[FolderHold]) -> list[str]:
        self._make_shared()
        path = os.path.join(self.copies_folder, holds[0].place)
        notes = legacy_folder.close_legacy_folder(path, self.path, self.records, self._shared.placed().keys())
        for hold in holds:
            self._holds.drop(hold)
        legacy_folder.forget_legacy_folder(path, self.records)
        return notes
