"""Finds on the host a file that jobs know by another path, so that `sky cp` takes the path that a job would use."""

import glob
import os
from contextlib import suppress

from sky.agent.containers.paths import entry_on_host, is_within
from sky.agent.containers.plan import UNPACKED_FILE
from sky.agent.layout import NodeFolder
from sky.agent.workdir import disk
from sky.agent.workdir.destinations import recorded_paths


def path_on_host(node: NodeFolder, path: bytes) -> bytes:
    """A mount's destination comes first, then the host's own file, and then the newest container that has one."""
    text, expanded = os.fsdecode(path), os.path.expanduser(path)
    if not text.startswith(("/", "~/")):
        return expanded
    for destination, real in sorted(recorded_paths(node).items(), reverse=True):
        if is_within(text, os.fsdecode(destination)):
            expanded = real + path.removeprefix(destination)
            break
    if _matches(os.fsdecode(expanded)):
        return expanded
    stamps = glob.glob(f"{glob.escape(node.cluster)}/containers/*/{UNPACKED_FILE}")
    for stamp in sorted(stamps, key=os.path.getmtime, reverse=True):
        inside = os.fsdecode(disk.read(stamp)) + text[1:] if text.startswith("~") else text
        for name in ("root", "changes"):
            with suppress(OSError):
                if _matches(found := entry_on_host(f"{os.path.dirname(stamp)}/{name}", inside)):
                    return os.fsencode(found + "/" * text.endswith("/"))
    return expanded


def _matches(pattern: str) -> bool:
    return os.path.lexists(pattern) or next(glob.iglob(pattern), None) is not None
