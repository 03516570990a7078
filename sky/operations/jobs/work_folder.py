"""Browses a node's work folder, and streams one file or folder from it."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from sky.common.file_copy import receive_stream
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, InvalidInputError, SkyError
from sky.model.snapshot import printable
from sky.protocol.messages import Chunk, Pack
from sky.protocol.transfers import (
    FileHeader,
    FindFiles,
    FolderListing,
    FoundFiles,
    ListFolder,
    Omission,
    ReadFiles,
)
from sky.remote.download import NodeRoute
from sky.remote.session import Session

_MOST_ENTRIES = 1000


class Download(NamedTuple):
    name: bytes
    size: int | None  # The size of a folder's archive is not known beforehand.
    chunks: Iterator[bytes]


def list_folder(cluster: Cluster, node: int, path: bytes) -> FolderListing:
    _check_path(path)
    with closing(route_to(cluster, node)) as route:
        return route.first(
            lambda session, at: session.wire.call(ListFolder(path, _MOST_ENTRIES, node=at), FolderListing)
        )


def open_download(route: NodeRoute, path: bytes) -> Download:
    """Begins to fetch a file as it is, or a folder as a tar archive. The caller closes the route."""
    _check_path(path)
    found = route.first(lambda session, at: session.wire.call(FindFiles(b"./" + path, node=at), FoundFiles))
    # A path that does not exist would otherwise be taken as a glob.
    match = next((match for match in found.matches if match.path.endswith(b"/./" + path)), None)
    if match is None or not path:
        raise InvalidInputError(f"The work folder on {route.name} has no {printable(path)}.")
    name = os.path.basename(path)

    def read_file(session: Session, node: int) -> Download | None:
        session.wire.send(ReadFiles({name: match.path}, node=node))
        items = receive_stream(session.wire)
        if not isinstance(header := next(items, None), FileHeader) or header.kind == "link":
            cause = header.cause if isinstance(header, Omission) else ""
            raise SkyError(f"Cannot read {printable(path)}: {cause or 'it is not a plain file or a folder'}.")
        return Download(name, header.size, _contents(items)) if header.kind == "file" else None

    def read_folder(session: Session, node: int) -> Download:
        session.wire.send(Pack(match.path, node))
        return Download(name + b".tar", None, session.wire.chunks())

    if file := route.then(read_file):
        return file
    route.close()  # The rest of the folder's stream is on its way.
    return route.then(read_folder)


def route_to(cluster: Cluster, node: int) -> NodeRoute:
    if not cluster.nodes:
        raise ClusterNotUpError(f"Cluster {cluster.name} is {cluster.status}, so its disks cannot be read.")
    if cluster.runs_release_1:
        raise InvalidInputError(cluster.upgrade_advice("cannot list its files, though `sky cp` fetches them"))
    if node not in cluster.nodes_with_files:
        raise InvalidInputError(f"Cluster {cluster.name} has no node {node}.")
    return NodeRoute(cluster, node)


def _check_path(path: bytes) -> None:
    if path.startswith(b"/") or b".." in path.split(b"/") or b"\0" in path:
        raise InvalidInputError(f"{printable(path)} is not in the work folder. `sky cp` fetches any path.")


def _contents(items: Iterator[FileHeader | Chunk | Omission]) -> Iterator[bytes]:
    """Holds the last chunk back until the file is known to be whole, so that a torn copy never has the full size."""
    held = b""
    for item in items:
        if isinstance(item, Omission):
            raise SkyError(f"Cannot read {printable(item.path)}: {item.cause}.")
        if isinstance(item, Chunk):
            yield held
            held = item.data
            if item.last:
                yield held
                return
