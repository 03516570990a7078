"""Where the client keeps its files, and who its user is."""

import os


def home() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("SKY_HOME") or "~/.local/share/sky"))


def folder(*parts: str) -> str:
    """Returns a private folder under sky's home, and makes it if it is missing."""
    path = home()
    for part in ("", *parts):
        path = os.path.join(path, part)
        os.makedirs(path, mode=0o700, exist_ok=True)
    return path.rstrip("/")


def user_name() -> str:
    """Returns the name under which jobs and cloud tags record this client's user."""
    name = os.environ.get("USER") or os.environ.get("LOGNAME") or f"user-{os.getuid()}"
    return name.encode(errors="backslashreplace").decode()


def short_path(path: str | bytes) -> str:
    """Spells a local path for a message, with ~ for the user's home."""
    text, home = os.fsdecode(path), os.path.expanduser("~")
    return "~" + text.removeprefix(home) if text.startswith(f"{home}/") else text
