"""Takes a snapshot of a local file or folder."""

import os

from sky.model.errors import InvalidInputError
from sky.model.reporter import Meter
from sky.model.snapshot import printable
from sky.remote.files.sensitive import has_credential_content, has_credential_name, is_worth_searching
from sky.remote.files.snapshot import LocalSnapshot, StatCache
from sky.state import home


def scan(path: str, *, use_ignore_files: bool, is_preview: bool = False, meter: Meter | None = None) -> LocalSnapshot:
    """Returns a snapshot of the path. A preview is quick because it skips the hashing, so it cannot be sent."""
    given = os.fsencode(os.path.abspath(os.path.expanduser(path)))
    root = os.path.realpath(given)
    if not (os.path.isdir(root) or os.path.isfile(root)):
        raise InvalidInputError(f"There is no file or folder at {printable(given)}. Check the path.")
    if os.path.samefile(root, home.folder()):
        raise InvalidInputError(
            f"{printable(given)} is sky's own home, which holds its keys and is never sent. "
            "Name another folder, or point SKY_HOME elsewhere."
        )
    cache = StatCache(root, use_ignore_files)
    found = cache.load()
    if found is None or not found.is_current(root):
        from sky.remote.files.walk import Walk  # An unchanged workdir needs no walk.

        try:
            found = Walk(root, use_ignore_files, found, is_preview, meter or Meter("")).run()
        except OSError as error:
            remedy = "list it in .skyignore or .gitignore" if use_ignore_files else "move it away"
            raise InvalidInputError(
                f"Cannot read {printable(error.filename or given)}: {error.strerror}. Make it readable, or {remedy}."
            ) from None
        if not is_preview:
            cache.save(found)
    return LocalSnapshot(given, root, found)


def holds_credentials(snapshot: LocalSnapshot) -> bool:
    for root in {snapshot.given, snapshot.root}:
        paths = [root] if snapshot.is_file else (root + b"/" + path for path in snapshot.paths())
        if any(map(has_credential_name, paths)):
            return True
    return any(
        has_credential_content(b"".join(snapshot.read(digest)))
        for digest, entry in snapshot.files.items()
        if is_worth_searching(entry.path, entry.size)
    )
