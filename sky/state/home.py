"""Where the client keeps its files, and who its user is."""

import os
from functools import cache

from sky.common.file_locks import needs_lock_daemon, why_no_locks
from sky.model.errors import SkyError


def home() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("SKY_HOME") or "~/.local/share/sky"))


def folder(*parts: str) -> str:
    """Returns a private folder under sky's home, and makes it if it is missing."""
    path = home()
    for part in ("", *parts):
        path = os.path.join(path, part)
        os.makedirs(path, mode=0o700, exist_ok=True)
    require_locks()
    return path.rstrip("/")


def require_locks() -> None:
    """Refuses a home on NFS 3 without locks, where the first lock might never return."""
    if error := _lock_error_on_nfs_3(home()):
        raise error


@cache
def _lock_error_on_nfs_3(path: str) -> SkyError | None:
    return lock_error() if needs_lock_daemon(path) else None


def lock_error() -> SkyError | None:
    """Tries a lock in sky's home, and returns the error to show if that fails."""
    if problem := why_no_locks(home()):
        return SkyError(f"{problem} Set SKY_HOME to a folder on another disk, or have this one mounted with locks.")
    return None


def user_name() -> str:
    """Returns the name under which jobs and cloud tags record this client's user."""
    name = os.environ.get("USER") or os.environ.get("LOGNAME") or f"user-{os.getuid()}"
    return name.encode(errors="backslashreplace").decode()


def short_path(path: str | bytes) -> str:
    """Spells a local path for a message, with ~ for the user's home."""
    text, home = os.fsdecode(path), os.path.expanduser("~")
    return "~" + text.removeprefix(home) if text.startswith(f"{home}/") else text
