"""Gives a rank the folder that holds its own code, and keeps the results of all such folders the same."""

import logging
import os
import threading
import time
from functools import lru_cache
from typing import NamedTuple

from sky.agent.workdir import disk, view
from sky.agent.workdir.editable_installs import EditableInstalls
from sky.agent.workdir.needs import FolderNeeds, find_needs
from sky.agent.workdir.store import Store
from sky.agent.workdir.work_folder import WorkFolder
from sky.model.jobs import JobSpec

_SHORTEST_PAUSE = 0.25  # This many seconds pass between two exchanges of results, or more if they are slow.
_PAUSE_AFTER_ERROR = 10.0
_PROBE_SECONDS = 60
_log = logging.getLogger(__name__)


class JobFolder(NamedTuple):
    path: str  # The job knows its folder by this path.
    notes: list[str]
    covering_copy: str | None = None  # This copy is bound over `path` in a private view.


class JobFolders:
    def __init__(self, cluster_folder: str, store: Store, home: str) -> None:
        self.work_folder = WorkFolder(cluster_folder, store)
        self._store = store
        self._editable = EditableInstalls(self.work_folder, home)
        self._needs = lru_cache(maxsize=32)(self._find_needs)
        self._probe = lru_cache(maxsize=1)(lambda _period: view.is_possible(self.work_folder.path))
        self._hooked_submission: str | None = None
        self._lock = threading.Lock()
        self._is_maintaining = False
        self._keep_maintaining()

    def enter(self, job_id: int, holder: str, spec: JobSpec, command: bytes, search_path: bytes) -> JobFolder:
        """`command` is all the text that the job will run or be given. Raises MustWaitError if it has to wait."""

        def needs() -> FolderNeeds:
            if spec.container:  # A container always shows the job's code at the work folder's own path.
                return FolderNeeds()
            found = self._needs(spec.submission, spec.snapshot, command, search_path) if command else FolderNeeds()
            # The path of a copy that has retired is a link to the work folder.
            if found.copy and os.path.islink(os.path.join(self.work_folder.copies_folder, found.copy)):
                return found._replace(path_user=found.path_user or found.copy_user)
            return found

        entered = self.work_folder.enter(
            job_id,
            holder,
            spec.snapshot,
            brought=spec.brought_files,
            submission=spec.submission,
            needs_shared=lambda: self._why_not_a_copy(needs()),
            named_copy=lambda: needs().copy,
        )
        if entered.path == self.work_folder.path:
            return JobFolder(entered.path, entered.notes)
        self._keep_maintaining()
        wants_view = needs().path_user or not (needs().program or view.may_need_setuid_unseen())
        if spec.container or (wants_view and self._has_views()):
            return JobFolder(self.work_folder.path, entered.notes, entered.path)
        return JobFolder(entered.path, entered.notes)

    def environment(
        self, variables: dict[bytes, bytes], folder: JobFolder, submission: str, command: bytes
    ) -> dict[bytes, bytes]:
        """Returns the job's variables, changed only while the cluster has more than one version of the code."""
        if not self.work_folder.has_copies():
            return variables
        with disk.explained("point editable installs at the job's code"):
            if submission != self._hooked_submission:
                self._hooked_submission = submission
                self._hook_environments(variables, command)
            return self._editable.redirect(variables, folder.path)

    def leave(self, job_id: int, holder: str, *, was_setup: bool) -> list[str]:
        notes = self.work_folder.leave(job_id, holder)
        if was_setup and self.work_folder.has_copies():
            # Setup may have made an environment, which needs the hook before the job starts.
            self._hooked_submission = None
            self._hook_environments({}, b"")
        return notes

    def _hook_environments(self, variables: dict[bytes, bytes], command: bytes) -> None:
        if self._editable.add_to_environments(variables, command):
            self.work_folder.sync_results()

    def _find_needs(self, _submission: str, snapshot: str, command: bytes, search_path: bytes) -> FolderNeeds:
        """The submission is part of the cache's key, since the answer also depends on the host's files."""
        manifest = self.work_folder.manifest(snapshot)
        return find_needs(command, manifest, self._store, self.work_folder.path, search_path)

    def _has_views(self) -> bool:
        return self._probe(time.monotonic() // _PROBE_SECONDS)

    def _why_not_a_copy(self, needs: FolderNeeds) -> str | None:
        if needs.path_user is None:
            return None
        if not self._has_views():
            cause = "this host forbids user namespaces"
        elif needs.program:
            cause = f"{needs.program} does not work in a private view"
        else:
            return None
        return f"{needs.path_user} names ~/sky_workdir ({cause}). Use relative paths to start at once"

    def _keep_maintaining(self) -> None:
        with self._lock:
            if not self._is_maintaining and self.work_folder.has_copies():
                self._is_maintaining = True
                threading.Thread(target=self._maintain, daemon=True).start()

    def _maintain(self) -> None:
        """Runs for as long as there are copies, and takes at most a tenth of one CPU."""
        pause = _SHORTEST_PAUSE
        while True:
            time.sleep(pause)
            cpu, wall = time.thread_time(), time.monotonic()
            try:
                self.work_folder.maintain()
                pause = max(_SHORTEST_PAUSE, 10 * (time.thread_time() - cpu), 2 * (time.monotonic() - wall))
            except Exception:
                _log.exception("Cannot exchange results between the work folder and its copies")
                pause = _PAUSE_AFTER_ERROR
            with self._lock:
                if not self.work_folder.has_copies():
                    self._is_maintaining = False
                    return
