"""Reads and searches parts of one job's output, wherever its logs are."""

import threading

from sky.common.log_ranges import log_sizes, read_log, search_log
from sky.model.errors import HostUnreachableError
from sky.model.reporter import Reporter
from sky.operations.jobs.logs import sync_down
from sky.operations.jobs.queue import fall_back_on_history, only_history_is_left
from sky.protocol.messages import Chunk, ListLogs, LogMatches, LogSizes, ReadLog, SearchLog
from sky.remote.history import folder_of
from sky.remote.session import Session

_copying: dict[str, threading.Lock] = {}  # Two threads would both append what is new to a job's copy.


class JobLogs:
    """A head answers for its own logs. The client's copy stands in for a head that is gone or of release 1."""

    def __init__(self, session: Session, job_id: int) -> None:
        self._session, self.job_id = session, job_id
        self._copy = f"{folder_of(session.cluster)}/jobs/{job_id}"

    @property
    def _reads_copy(self) -> bool:
        return only_history_is_left(self._session.cluster) or self._session.cluster.runs_release_1

    def sizes(self) -> dict[str, int]:
        """Returns the size of each stream. From a head of release 1, it first fetches what is new."""
        if not self._reads_copy:
            try:
                return self._session.call(ListLogs(self.job_id), LogSizes).sizes
            except HostUnreachableError as error:
                fall_back_on_history(self._session, error, Reporter())
        if not only_history_is_left(self._session.cluster):
            with _copying.setdefault(self._copy, threading.Lock()):
                sync_down(self._session, self.job_id, Reporter())
        return log_sizes(self._copy).sizes

    def read(self, stream: str, offset: int, limit: int) -> bytes:
        request = ReadLog(self.job_id, stream, offset, limit)
        return (read_log(self._copy, request) if self._reads_copy else self._session.call(request, Chunk)).data

    def search(self, request: SearchLog) -> LogMatches:
        return search_log(self._copy, request) if self._reads_copy else self._session.call(request, LogMatches)
