"""A file or a folder at one moment, described by content."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from sky.model.errors import InvalidInputError

_T = TypeVar("_T")
CHUNK_SIZE = 1 << 20
UNTRUSTED_STAMP = -1  # hash() never returns it, so it matches no file.
SEVERAL_SOURCES = "several sources"  # A tar stream with this comment must be unpacked into a folder.

_DIGEST = re.compile(r"[0-9a-f]{64}")


class Entry(Struct, frozen=True, array_like=True, gc=False):
    path: bytes  # The path is relative, with "/" between names.
    kind: Literal["file", "folder", "link"]
    mode: int = 0  # These are permission bits, and a link has none.
    size: int = 0
    digest: str = ""  # Only a file has a digest.
    target: bytes = b""  # Only a link has a target.
    mtime_ns: int = 0  # A file's time is 0 if it is unknown. Release 1 neither sends nor reads it.


class Manifest(Struct, frozen=True):
    """Entries are sorted by path, so a folder comes before what it holds."""

    entries: tuple[Entry, ...]
    is_file: bool = False  # The only entry of a single file has that file's name.
    mode: int = 0o755  # This is the mode of the top folder.


class Mount(Struct, frozen=True, omit_defaults=True):
    """A snapshot to be copied to a path on every host."""

    destination: bytes
    snapshot: str
    is_file: bool
    private: bool = False  # It holds credentials, which only their owner may read.


def digest_of(content: bytes) -> str:
    """Returns the name of a file's content. The digest of an encoded manifest is the snapshot's id."""
    return hashlib.sha256(content).hexdigest()


def is_digest(text: str) -> bool:
    return _DIGEST.fullmatch(text) is not None


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.msgpack.encode(manifest)


def content_id(manifest: Manifest) -> str:
    """Names a snapshot without its modification times. It equals the id that release 1 gave the same files."""
    rows = [(it.path, it.kind, it.mode, it.size, it.digest, it.target) for it in manifest.entries]
    return digest_of(msgspec.msgpack.encode({"entries": rows, "is_file": manifest.is_file, "mode": manifest.mode}))


def decode_manifest(encoded: bytes) -> Manifest:
    """Refuses a manifest that could write outside its own folder."""
    try:
        manifest = msgspec.msgpack.decode(encoded, type=Manifest)
    except msgspec.DecodeError as error:
        raise _damaged(str(error)) from None
    if manifest.is_file and [entry.kind for entry in manifest.entries] != ["file"]:
        raise _damaged("it should hold exactly one file")
    if manifest.mode & ~0o777:
        raise _damaged("its folder has a bad mode")
    folders: set[bytes] = set()
    previous = b""
    for entry in manifest.entries:
        parent, slash, name = entry.path.rpartition(b"/")
        if name in (b"", b".", b"..") or b"\0" in name or (slash and parent not in folders):
            raise _damaged(f"'{printable(entry.path)}' does not lie in one of its folders")
        if entry.path <= previous:
            raise _damaged(f"'{printable(entry.path)}' is repeated or out of order")
        if entry.mode & ~0o777 or (entry.kind == "file" and not is_digest(entry.digest)):
            raise _damaged(f"'{printable(entry.path)}' has a bad mode or digest")
        if entry.kind == "link" and (not entry.target or b"\0" in entry.target):
            raise _damaged(f"the link '{printable(entry.path)}' has a bad target")
        if entry.kind == "folder":
            folders.add(entry.path)
        previous = entry.path
    return manifest


def _damaged(cause: str) -> InvalidInputError:
    return InvalidInputError(f"A snapshot's list of files is damaged: {cause}. Submit it again.")


def stamp(status: os.stat_result) -> int:
    """Returns a number that changes when the file does. It covers ctime, which no program can set back."""
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode))


def trusted_stamp(status: os.stat_result, read_at_ns: int) -> int:
    """Returns the stamp, or UNTRUSTED_STAMP if a second edit could still fall in the same clock tick."""
    whole_seconds = status.st_ctime_ns % 10**9 == 0
    tick = 2 * 10**9 if whole_seconds else 30 * 10**6
    return stamp(status) if status.st_ctime_ns + tick < read_at_ns else UNTRUSTED_STAMP


def printable(path: bytes | str) -> str:
    """Returns a path as one line of valid text, whatever bytes it holds."""
    text = os.fsencode(path).decode(errors="backslashreplace")
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def name_some(paths: Sequence[bytes], limit: int = 10) -> str:
    return list_first(paths, limit, printable)


def list_first(items: Sequence[_T], limit: int, name: Callable[[_T], str] = str) -> str:
    """Names the first few items and counts the rest, as in "a, b and 3 more"."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(name, items[:limit])) + rest
