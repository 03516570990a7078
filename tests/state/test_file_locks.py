"""A folder whose file system refuses locks. `flock` is made to fail as it does on NFS without a lock daemon."""

import errno
import fcntl
import os
import threading

import pytest

from sky.agent.layout import NodeFolder
from sky.agent.worker import lifecycle
from sky.common import file_locks
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.state import database, home
from sky.state.locks import cluster_lock


@pytest.fixture(autouse=True)
def no_locks(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setenv("SKY_HOME", str(tmp_path))
    monkeypatch.setattr(fcntl, "flock", refuse)


def test_the_client_names_the_cause_and_does_not_call_its_database_damaged():
    with pytest.raises(SkyError, match=r"cannot be locked .* Set SKY_HOME"), cluster_lock("a", Reporter()):
        pass
    assert "cannot be locked" in str(database.unusable(OSError("disk I/O error")))


def test_a_lock_that_is_never_answered_is_given_up_on(tmp_path, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(fcntl, "flock", lambda *_: answered.wait())
    monkeypatch.setattr(file_locks, "_ANSWER_SECONDS", 0.01)
    monkeypatch.setattr(home, "needs_lock_daemon", lambda _: True)
    (tmp_path / "state.db").touch()
    for use in (database.connect, home.folder):
        with pytest.raises(SkyError, match=r"did not answer a lock request .* Set SKY_HOME"):
            use()
    answered.set()


def test_a_node_refuses_to_start(tmp_path):
    with pytest.raises(SkyError, match=r"node-0 cannot be locked .* `root`"):
        lifecycle.configure(NodeFolder(f"{tmp_path}/clusters/a-1/node-0"), None)
