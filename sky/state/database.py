"""Opens state.db with sqlite3 alone, and checks the version of its schema."""

import os
import sqlite3

from sky.model.errors import SkyError
from sky.state import home

SCHEMA_VERSION = 1


def path() -> str:
    return os.path.join(home.home(), "state.db")


def connect() -> sqlite3.Connection:
    if not os.path.exists(path()):
        home.folder()
        os.close(os.open(path(), os.O_CREAT | os.O_RDONLY, 0o600))
    home.require_locks()
    return sqlite3.connect(path(), timeout=60, isolation_level=None)


def is_current(connection: sqlite3.Connection) -> bool:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone():
        return False
    version = int(connection.execute("SELECT version_num FROM alembic_version").fetchone()[0])
    if version > SCHEMA_VERSION:
        raise SkyError(f"{path()} was written by a newer sky (schema {version}). Upgrade sky to use it.")
    return version == SCHEMA_VERSION


def unusable(error: BaseException) -> SkyError:
    return home.lock_error() or SkyError(
        f"Cannot use {path()}: {error}. Check that its disk has free space and that the file is yours; "
        "if it is damaged, move it away."
    )
