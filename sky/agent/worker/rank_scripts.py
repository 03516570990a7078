"""Writes the script that a rank runs. A sweep's points share one file, since ext4 is slow to make many."""

import os
from contextlib import suppress
from typing import NamedTuple

from sky.agent.workdir import disk
from sky.agent.worker.bashrc import with_working_bashrc


class _SharedScript(NamedTuple):
    sweep: str
    path: str


class RankScripts:
    def __init__(self) -> None:
        self._shared: _SharedScript | None = None

    def write(self, path: str, script: bytes, sweep: str | None) -> None:
        """`sweep` is the id of the rank's submission, if the rank is a sweep's point."""
        content, shared = with_working_bashrc(script), self._shared
        if shared and shared.sweep == sweep:
            with suppress(OSError):  # The file has gone or has too many links, or this rank was prepared before.
                os.link(shared.path, path)
                return
        # Another point may link to this path at any moment, so it never holds half a script.
        disk.replace(path, content, durable=False)
        if sweep and content == script:  # A script that sources .bashrc compares its own age with that file's.
            self._shared = _SharedScript(sweep, path)
