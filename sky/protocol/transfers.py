"""The messages by which files are copied between the client and a node.

A file stream is a series of FileHeader, Chunk and Omission messages that ends with Done. The Chunks of a file
follow its header, up to one that is `last`. An Omission among them abandons that file.
"""

from typing import Literal

from msgspec import Struct

from sky.protocol.messages import Chunk, Reply, Request


class TransferRequest(Request, kw_only=True):
    node: int = 0  # The head passes a request for another node on to it.


class FindFiles(TransferRequest, tag="FindFiles"):
    """Asks what a path or a glob matches. It is answered by FoundFiles."""

    path: bytes


class ListFolder(TransferRequest, tag="ListFolder"):
    """Asks what a folder holds. It is answered by FolderListing."""

    path: bytes
    limit: int  # Only this many entries are listed, the most recently changed.


class ReadFiles(TransferRequest, tag="ReadFiles"):
    """Asks for a file stream."""

    sources: dict[bytes, bytes]  # Each key is the name under which its path is sent.


class ReadCode(TransferRequest, tag="ReadCode"):
    """Asks for a file stream of a snapshot's contents."""

    snapshot: str


class FindTarget(TransferRequest, tag="FindTarget"):
    """Asks where an upload to this path would go. It is answered by FoundTarget."""

    path: bytes


class WriteFiles(TransferRequest, tag="WriteFiles"):
    """Precedes a file stream from the client. It is answered by Written."""

    folder: bytes
    new_name: bytes = b""  # If this is set, the one source takes this name in the folder.
    make_folder: bool = False


class FileHeader(Reply, tag="FileHeader"):
    name: bytes  # The source's name precedes the path inside it. The name "." stands for a folder's contents.
    kind: Literal["file", "folder", "link"]
    mode: int = 0
    mtime_ns: int = 0
    size: int = 0
    target: bytes = b""  # Only a link has one.


class Omission(Reply, tag="Omission"):
    """Names something that was not copied, or not all of it. Only the kind "failed" makes the copy fail."""

    path: bytes
    cause: str = ""
    kind: Literal["failed", "special", "growing"] = "failed"


class Match(Struct, frozen=True):
    path: bytes
    name: bytes  # This is the end of the path, from the first name that holds a wildcard.
    identity: str | None = None  # Nodes that see the same file give the same value.
    size: int | None = None  # This counts the bytes of all its files. None means that counting took too long.


class FoundFiles(Reply, tag="FoundFiles"):
    matches: tuple[Match, ...] = ()
    omissions: tuple[Omission, ...] = ()


class FolderEntry(Struct, frozen=True):
    """One name in a folder. A link is described by what it points to."""

    name: bytes
    is_folder: bool
    size: int
    modified_at: float


class FolderListing(Reply, tag="FolderListing"):
    entries: list[FolderEntry]
    left_out: int = 0


class FoundTarget(Reply, tag="FoundTarget"):
    path: bytes
    is_folder: bool
    identity: str | None = None  # Nodes that see the same file give the same value.


class Written(Reply, tag="Written"):
    paths: tuple[bytes, ...]  # Each source was written to one of these paths.
    files: int
    size: int
    omissions: tuple[Omission, ...]


StreamItem = FileHeader | Chunk | Omission
AnyTransferRequest = FindFiles | ListFolder | ReadFiles | ReadCode | FindTarget | WriteFiles
TransferReply = FileHeader | Omission | FoundFiles | FolderListing | FoundTarget | Written
