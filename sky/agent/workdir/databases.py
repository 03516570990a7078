"""Recognises SQLite databases, which folders must not share by hard links.

SQLite keeps a journal beside the name by which it opened a database, so two names mean two journals and lost
commits. It resolves symbolic links first. A database therefore lives in one folder, and the others link to it.
"""

import os
import stat
from collections.abc import Iterator

from sky.agent.workdir import entries

JOURNAL_ENDINGS = (b"-journal", b"-wal", b"-shm")
_HEADER = b"SQLite format 3\0"
_USUAL_ENDINGS = (b".db", b".db3", b".sqlite", b".sqlite3")
_SMALLEST_PAGE = 512


def is_database(path: bytes, status: os.stat_result) -> bool:
    if not _has_whole_pages(status):
        return False
    if status.st_size == 0:  # A database is empty until its first commit.
        return path.endswith(_USUAL_ENDINGS) or any(journal_endings(path))
    return entries.starts_with(path, _HEADER) or any(journal_endings(path))


def is_journal(path: bytes) -> bool:
    return path.endswith(JOURNAL_ENDINGS) and _has_whole_pages(entries.status_of(path.rpartition(b"-")[0]))


def journal_endings(path: bytes) -> Iterator[bytes]:
    """Yields the ending of each journal that lies beside a database."""
    return (ending for ending in JOURNAL_ENDINGS if os.path.lexists(path + ending))


def _has_whole_pages(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISREG(status.st_mode) and status.st_size % _SMALLEST_PAGE == 0
