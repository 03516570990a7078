"""Finds the results in a work folder: the files that are not code, a mount or a Python environment."""

import os
import stat
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from sky.agent.clean.files import size_on_disk, walk
from sky.agent.workdir import disk
from sky.protocol.clean import Space

_ENVIRONMENT_FILES = ("pyvenv.cfg", "conda-meta")


class Results:
    """The paths in `code` and `mounts` are relative to the work folder."""

    def __init__(
        self, folder: str, code: Collection[str], mounts: Collection[str], *, keeps_environments: bool
    ) -> None:
        self._folder = os.path.realpath(folder)
        self._code, self._mounts, self._keeps_environments = code, mounts, keeps_environments
        self.chosen: list[str] = []  # A folder comes before its contents.

    def survey(self, patterns: Sequence[str], cutoff: float, deadline: float) -> Space:
        """Chooses what matches a pattern, or lies in a folder that does."""
        size = freeable = 0
        matched: set[str] = set()
        for path, status in walk(self._folder, self._is_needed):
            if time.monotonic() > deadline:
                return Space(size, freeable, is_partial=True)
            if not (relative := self._relative(path)):
                continue
            is_folder = stat.S_ISDIR(status.st_mode)
            matches = os.path.dirname(relative) in matched or any(fnmatchcase(relative, one) for one in patterns)
            if matches and is_folder:
                matched.add(relative)
            if relative in self._code:
                continue
            size += 0 if is_folder else size_on_disk(status)
            if matches and status.st_mtime <= cutoff:
                self.chosen.append(path)
                freeable += 0 if is_folder else size_on_disk(status)
        return Space(size, freeable)

    def delete_chosen(self) -> list[OSError]:
        errors = []
        for path in reversed(self.chosen):
            try:
                with disk.writable(os.fsencode(os.path.dirname(path))):
                    if os.path.isdir(path) and not os.path.islink(path):
                        with suppress(OSError):  # It holds something that stays.
                            os.rmdir(path)
                    else:
                        disk.remove(path)
            except OSError as error:
                errors.append(error)
        return errors

    def _is_needed(self, path: str) -> bool:
        if not (relative := self._relative(path)):
            return "." in self._mounts
        names = _ENVIRONMENT_FILES if self._keeps_environments else ()
        return relative in self._mounts or any(os.path.lexists(f"{path}/{name}") for name in names)

    def _relative(self, path: str) -> str:
        return path[len(self._folder) + 1 :]
