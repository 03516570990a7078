"""Serves the client's requests to copy files to and from this node."""

import io
import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, BinaryIO, cast

from msgspec import json, structs

from sky.agent.buckets.mount import mount_table
from sky.agent.containers.job_paths import path_on_host
from sky.agent.layout import NodeFolder
from sky.agent.messages import NodeReport
from sky.agent.rpc import Handler, Handlers, Keepers, heartbeats
from sky.agent.workdir.store import Store
from sky.agent.workdir.work_folder import WorkFolder
from sky.common.file_copy import (
    Destination,
    find,
    needs_folder,
    read_sources,
    receive_stream,
    send_stream,
    travelling_names,
    with_sizes,
)
from sky.model.errors import ClusterNotUpError, SkyError
from sky.model.snapshot import SEVERAL_SOURCES, decode_manifest, printable
from sky.protocol.messages import Chunk, Done, Heartbeat, Pack, Reply
from sky.protocol.transfers import (
    FileHeader,
    FindFiles,
    FindTarget,
    FolderEntry,
    FolderListing,
    FoundFiles,
    FoundTarget,
    ListFolder,
    Omission,
    ReadCode,
    ReadFiles,
    StreamItem,
    TransferRequest,
    WriteFiles,
    Written,
)
from sky.protocol.wire import BLOCK, Wire, as_chunks

_TYPES = {"file": tarfile.REGTYPE, "folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}
_WORK_LINK = b"~/sky_workdir"


def pack(path: bytes, out: BinaryIO, folder: bytes = b"/") -> None:
    """Writes a file, a folder or the matches of a glob as a tar archive. After an error, the archive lacks its end."""
    matches = find(folder, os.path.expanduser(path)).matches
    if not matches:
        shown = printable(os.path.join(folder, path))
        raise SkyError(f"Nothing on the host matches {shown}. Look for it with `sky ssh`.")
    names = travelling_names(matches)
    length = sum(map(out.write, _blocks({names[match.name]: match.path for match in matches})))
    trailer = 2 * tarfile.BLOCKSIZE
    out.write(bytes(trailer + -(length + trailer) % tarfile.RECORDSIZE))
    out.flush()


def _blocks(sources: dict[bytes, bytes]) -> Iterator[bytes]:
    if needs_folder(sources):
        yield tarfile.TarInfo.create_pax_global_header({"comment": SEVERAL_SOURCES})
    padding = 0
    for item in read_sources(sources):
        if isinstance(item, FileHeader):
            member = tarfile.TarInfo(os.fsdecode(item.name))
            member.type, member.linkname = _TYPES[item.kind], os.fsdecode(item.target)
            member.mode, member.mtime, member.size = item.mode, item.mtime_ns // 10**9, item.size
            padding = -item.size % tarfile.BLOCKSIZE
            yield member.tobuf(tarfile.PAX_FORMAT)
        elif isinstance(item, Chunk):
            yield item.data + bytes(padding) if item.last else item.data
        elif item.kind == "failed":
            raise SkyError(f"Cannot copy {printable(item.path)}: {item.cause}. Check it on the host, and try again.")


class FileIdentities:
    """Gives a path a value that is equal on two nodes only if both mean the same file by it."""

    def __init__(self, node: NodeFolder) -> None:
        self._mounts = mount_table()
        # A network file system is named by its server, as in "nas:/export". All its clients see the same inodes.
        self._disks = {point: device for point, device in self._mounts.items() if ":/" in device}
        # Nodes share the disk of the cluster's folder exactly if they find the same random name in that folder.
        link = f"{node.cluster}/disk-id"
        with suppress(OSError):
            os.symlink(os.urandom(16).hex(), link)
        with suppress(OSError):
            self._disks[self._mount_point(os.path.realpath(node.cluster))] = os.readlink(link)

    def of(self, path: bytes) -> str | None:
        """None means that it is not known whether other nodes see the file."""
        real = os.path.realpath(path)
        if disk := self._disks.get(self._mount_point(os.fsdecode(real))):
            # The folder's inode is used, since a job may replace the file between two nodes' answers.
            folder, name = (real, b"") if os.path.isdir(real) else os.path.split(real)
            with suppress(OSError):
                return f"{disk} {os.stat(folder).st_ino} {name.hex()}"
        return None

    def _mount_point(self, path: str) -> str:
        while path not in self._mounts and path != "/":
            path = os.path.dirname(path)
        return path


def transfer_handlers(node: NodeFolder) -> Handlers:
    """Returns the handlers that copy files. They work whether or not the cluster runs."""
    # Making this reads the run folder, which a node that is not running may lack.
    keepers = cache(lambda: Keepers(node))

    def routed(answer: Callable[[NodeFolder, Any, Wire], Reply | None]) -> Handler:
        def handle(request: TransferRequest, wire: Wire) -> Reply | None:
            return _forward(node, keepers(), request, wire) if request.node else answer(node, request, wire)

        return handle

    def write_files(request: WriteFiles, wire: Wire) -> Reply:
        stream = receive_stream(wire)
        try:
            return _forward(node, keepers(), request, wire, stream) if request.node else _write_files(request, stream)
        finally:
            for _ in stream:  # The sender reads our answer only after it has sent everything.
                pass

    return {
        Pack: partial(send_pack, node),
        FindFiles: routed(_find_files),
        ListFolder: routed(_list_folder),
        ReadFiles: routed(lambda _, request, wire: send_stream(wire, read_sources(request.sources))),
        ReadCode: routed(lambda _, request, wire: send_stream(wire, _read_code(node, request.snapshot))),
        FindTarget: routed(_find_target),
        WriteFiles: write_files,
    }


def _forward(
    node: NodeFolder, keepers: Keepers, request: TransferRequest, wire: Wire, upload: Iterator[StreamItem] | None = None
) -> Reply:
    endpoints = {}
    with suppress(FileNotFoundError), open(node.members_file, "rb") as file:
        endpoints = {report.index: report.endpoint for report in json.decode(file.read(), type=list[NodeReport])}
    if request.node not in endpoints:
        raise ClusterNotUpError(f"Node {request.node} has not reached the head.")
    with keepers.at(request.node, endpoints[request.node]).conversation() as worker:
        worker.send(structs.replace(request, node=0))
        if upload is not None:
            send_stream(worker, upload)
            worker.send(Done())
        while isinstance(reply := worker.receive(), FileHeader | Chunk | Omission | Heartbeat):
            wire.send(reply)
        return cast(Reply, reply)


def _find_files(node: NodeFolder, request: FindFiles, wire: Wire) -> FoundFiles:
    with heartbeats(wire):
        behind: tuple[Omission, ...] = ()
        try:
            _sync_results(node)
        except SkyError as error:
            behind = (Omission(os.fsencode(node.work_folder), f"its newest results may be missing ({error})"),)
        found, identities = find(os.fsencode(node.work_folder), _expand(node, request.path)), FileIdentities(node)
        matches = (structs.replace(match, identity=identities.of(match.path)) for match in with_sizes(found.matches))
        return FoundFiles(tuple(matches), behind + found.omissions)


def _list_folder(node: NodeFolder, request: ListFolder, wire: Wire) -> FolderListing:
    entries = []
    with heartbeats(wire):
        _sync_results(node)
        try:
            found = list(os.scandir(os.path.join(os.fsencode(node.work_folder), request.path)))
        except OSError as error:
            if not request.path:
                return FolderListing([])  # No job has made the work folder on this node yet.
            raise SkyError(f"Cannot list {printable(request.path)}: {error.strerror}.") from None
        for entry in found:
            with suppress(OSError):  # The link is broken, or a running job has deleted the file.
                if entry.is_dir() or entry.is_file():
                    status = entry.stat()
                    entries.append(FolderEntry(entry.name, entry.is_dir(), status.st_size, status.st_mtime))
    entries.sort(key=lambda entry: -entry.modified_at)
    return FolderListing(entries[: request.limit], max(0, len(entries) - request.limit))


def _sync_results(node: NodeFolder) -> None:
    if os.path.isdir(node.work_folder):
        WorkFolder(node.cluster, Store(node.store)).sync_results()


def _expand(node: NodeFolder, path: bytes) -> bytes:
    """A path under ~/sky_workdir means this cluster's work folder, even if the link is another cluster's."""
    if (path + b"/").startswith(_WORK_LINK + b"/"):
        path = path.removeprefix(_WORK_LINK).lstrip(b"/")
    return path_on_host(node, path)


def _read_code(node: NodeFolder, snapshot: str) -> Iterator[StreamItem]:
    if not os.path.isdir(node.store) or not (store := Store(node.store)).has(snapshot):
        raise SkyError("That job's code is no longer kept. `sky show` gives its git commit, if it had one.")
    for entry in decode_manifest(store.manifest_bytes(snapshot)).entries:
        yield FileHeader(b"./" + entry.path, entry.kind, entry.mode, entry.mtime_ns, entry.size, entry.target)
        if entry.kind == "file":
            try:
                yield from as_chunks(store.read(entry.digest))
            except (SkyError, OSError):
                yield Omission(entry.path, "the host's stored copy is gone")


def _find_target(node: NodeFolder, request: FindTarget, _: Wire) -> FoundTarget:
    path = os.path.realpath(os.path.join(os.fsencode(node.work_folder), _expand(node, request.path)))
    return FoundTarget(path, os.path.isdir(path), FileIdentities(node).of(path))


def _write_files(request: WriteFiles, stream: Iterator[StreamItem]) -> Written:
    destination = Destination(request)
    omissions = tuple(destination.add(stream))
    return Written(tuple(destination.paths), destination.files, destination.size, omissions)


class _ChunkWriter(io.RawIOBase):
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        chunk = bytes(data)
        self._wire.send(Chunk(chunk))
        return len(chunk)


def send_pack(node: NodeFolder, request: Pack, wire: Wire) -> Chunk:
    os.makedirs(node.jobs, exist_ok=True)
    path = os.fsencode(node.jobs) if request.path is None else _expand(node, request.path)
    if not os.path.isabs(path):
        with heartbeats(wire):
            _sync_results(node)
    with io.BufferedWriter(_ChunkWriter(wire), BLOCK) as out:
        pack(path, cast(BinaryIO, out), os.fsencode(node.work_folder))
    return Chunk(b"", last=True)
