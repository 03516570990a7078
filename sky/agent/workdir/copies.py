"""The copies of a work folder: where they lie, and how they are made and retired. The caller holds the lock."""

import os
from contextlib import suppress

from sky.agent.workdir import disk
from sky.agent.workdir.checkout import Checkout
from sky.agent.workdir.rewritten import RewrittenFiles
from sky.agent.workdir.store import Store
from sky.agent.workdir.work_copy import WorkCopy
from sky.model.snapshot import Manifest


class Copies:
    def __init__(self, shared: Checkout, records: str, store: Store, rewritten: RewrittenFiles) -> None:
        cluster_folder, shared_name = os.path.split(shared.path)
        self.folder = os.path.join(cluster_folder, "job-workdirs")
        # Links in copies reach the work folder through this folder, which works in a private view too.
        self.origin = os.path.join(records, "origin")
        self._shared_link = os.path.join(self.origin, shared_name)
        self._records = os.path.join(records, "copies")
        self._trash = os.path.join(records, "trash")
        self._shared, self._store, self._rewritten = shared, store, rewritten
        self._known: dict[str, WorkCopy] = {}

    def names(self) -> list[str]:
        return sorted(os.listdir(self._records)) if os.access(self._records, os.F_OK) else []

    def by_name(self) -> dict[str, WorkCopy]:
        """Returns every copy. Their objects are kept, since they cache their records."""
        self._known = {name: self._known.get(name) or self._open(name) for name in self.names()}
        return self._known

    def free_name(self, job_id: int) -> str:
        name, attempt = str(job_id), 1
        while any(os.path.lexists(os.path.join(self.folder, name + end)) for end in ("", ".kept")):
            attempt += 1
            name = f"{job_id}-{attempt}"
        return name

    def write_draft(self, draft: str, manifest: Manifest) -> None:
        """Writes a new copy's code into the folder `draft`. This needs no lock, since no job can see a draft."""
        disk.remove_tree(draft)
        os.makedirs(f"{draft}/records")
        checkout = self._checkout_in(draft)
        checkout.make()
        checkout.apply(checkout.plan(manifest))

    def publish(self, draft: str, job_id: int, manifest: Manifest) -> WorkCopy:
        """Turns a draft into a copy that is named after the job."""
        checkout = self._checkout_in(draft)
        if len(checkout.placed()) != len(manifest.entries):
            checkout.apply(checkout.plan(manifest))  # The draft has the data files that jobs have rewritten too.
        for folder in (self.folder, self._records, self._trash, self.origin):
            os.makedirs(folder, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(self._shared.path, self._shared_link)
        name = self.free_name(job_id)
        os.rename(f"{draft}/records", os.path.join(self._records, name))
        os.rename(f"{draft}/files", os.path.join(self.folder, name))
        return self.by_name()[name]

    def retire(self, copy: WorkCopy, *, is_shared_in_use: bool) -> None:
        copy.retire(self._trash, is_shared_in_use=is_shared_in_use)

    def empty_trash(self) -> None:
        """Deletes the files of retired copies. This needs no lock, and may take long."""
        with suppress(FileNotFoundError):
            for name in os.listdir(self._trash):
                disk.remove_tree(os.path.join(self._trash, name))

    def _checkout_in(self, draft: str) -> Checkout:
        return Checkout(f"{draft}/files", f"{draft}/records", self._store)

    def _open(self, name: str) -> WorkCopy:
        path, records = os.path.join(self.folder, name), os.path.join(self._records, name)
        return WorkCopy(path, records, self._shared, self._shared_link, self._store, self._rewritten)
