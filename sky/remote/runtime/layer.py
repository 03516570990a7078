"""Sends layers to a host. A layer is a folder under ROOT/runtimes that is named by its content."""

import contextlib
import hashlib
import os
import shlex
import shutil
import stat
import tarfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from sky.common.atomic import write_private
from sky.model.errors import HostUnreachableError, SkyError
from sky.model.host_facts import HostFacts
from sky.model.reporter import Meter, Reporter
from sky.remote.runtime import on_host
from sky.remote.runtime.survey import ANOTHER_ROOT
from sky.state import home
from sky.transport.base import Channel, Transport

_PIECE_BYTES = 2**21
# Below this many bytes a second, a link is slower than compressing is.
_FAST_LINK = 15e6
_SLOW_LINK = 3e6
# This is longer than receive_layer.sh waits for another sender.
_PATIENCE_SECONDS = 600
_COPY_BYTES = "dd status=none bs=64K iflag=fullblock,count_bytes count="  # Unlike head, it never reads too far.
_REMEDIES = (
    ("quota exceeded", f"Get under your disk quota there, or {ANOTHER_ROOT}."),
    ("no space left", f"Free some space there, or {ANOTHER_ROOT}."),
    ("wrote only", f"The disk is full. Free some space there, or {ANOTHER_ROOT}."),
    ("failed to map segment", f"The folder is mounted noexec. Have that changed, or {ANOTHER_ROOT}."),
    ("read-only file system", f"Have it mounted for writing, or {ANOTHER_ROOT}."),
    ("permission denied", f"Check that you may write and run programs there, or {ANOTHER_ROOT}."),
    ("exec format error", "That Python is for another CPU. Check SKY_PYTHON_ARCHIVE."),
)
T = TypeVar("T")


class ArchiveMember(NamedTuple):
    name: str
    content: bytes = b""
    executable: bool = False
    mtime: int = 1_000_000_000  # Bytecode is valid only while its source keeps its time.
    link_target: str | None = None
    path: str | None = None  # The content stays in this local file until it is sent.
    file_size: int = 0

    @property
    def archived_size(self) -> int:
        """About how many bytes the member takes in an archive, with its header and padding."""
        size = self.file_size or len(self.content)
        return tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE

    def read(self) -> bytes:
        if self.path is None:
            return self.content
        try:
            with open(self.path, "rb") as file:
                return file.read()
        except OSError as error:
            raise SkyError(f"Cannot read {self.path}: {error.strerror}. Make it readable, and try again.") from error


def file_member(name: str, path: str) -> ArchiveMember:
    status = os.stat(path)
    is_executable = bool(status.st_mode & stat.S_IXUSR)
    return ArchiveMember(name, b"", is_executable, int(status.st_mtime), path=path, file_size=status.st_size)


def folder_members(top: str, wanted: Callable[[str], bool]) -> Iterator[ArchiveMember]:
    for folder, subfolders, files in os.walk(top):
        for entry in sorted([*subfolders, *files]):
            path = os.path.join(folder, entry)
            name = os.path.relpath(path, top)
            if not wanted(name):
                continue
            if os.path.islink(path):
                yield ArchiveMember(name, link_target=os.readlink(path))
            elif os.path.isfile(path):
                yield file_member(name, path)


def send_archive(
    members: Iterable[ArchiveMember],
    send: Callable[[bytes], None],
    meter: Meter,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Sends an archive in gzip pieces, which are compressed harder when the link is slow."""
    sent, seconds, level = 0, 0.0, 1
    for piece in _pieces(_tar_blocks(members)):
        packed = zlib.compress(piece, level, wbits=31)
        started = clock()
        send(packed)
        seconds += clock() - started
        sent += len(packed)
        meter.advance(len(piece))
        level = 0 if sent > seconds * _FAST_LINK else 1 if sent > seconds * _SLOW_LINK else 6


def send_as_commands(members: Iterable[ArchiveMember], send: Callable[[bytes], None], meter: Meter) -> None:
    """Sends files to a host that lacks tar or gzip, as some images do. Each is a line of shell and its content."""
    for piece in _pieces(_command_blocks(members)):
        send(bytes(piece))
        meter.advance(len(piece))


def _command_blocks(members: Iterable[ArchiveMember]) -> Iterator[bytes]:
    folders = {"."}
    for member in (*members, ArchiveMember(".whole")):
        path, content, commands = f"./{member.name}", member.read(), []
        if (folder := os.path.dirname(path)) not in folders:
            folders.add(folder)
            commands.append(f"mkdir -p {_quoted(folder)}")
        if member.link_target is not None:
            commands.append(f"ln -s -- {_quoted(member.link_target)} {_quoted(path)}")
        else:
            commands.append(f"{_COPY_BYTES}{len(content)} of={_quoted(path)}")
            commands += [f"chmod 700 {_quoted(path)}"] * member.executable
            commands += [f"touch -d @{member.mtime} {_quoted(path)}"] * path.endswith(".py")
        yield os.fsencode(" && ".join(commands)) + b"\n" + content


def _quoted(text: str) -> str:
    """The result fits on one line. The script that runs it sets `newline`."""
    return shlex.quote(text).replace("\n", "'\"$newline\"'")


def _tar_blocks(members: Iterable[ArchiveMember]) -> Iterator[bytes]:
    for member in members:
        content = member.read()
        yield _header(member, len(content))
        yield content
        yield bytes(-len(content) % tarfile.BLOCKSIZE)
    yield _header(ArchiveMember(".whole"), 0)
    yield bytes(tarfile.RECORDSIZE)


def _header(member: ArchiveMember, size: int) -> bytes:
    header = tarfile.TarInfo(member.name)
    header.size = size
    header.mtime = member.mtime
    header.mode = 0o700 if member.executable else 0o600
    if member.link_target is not None:
        header.type, header.linkname = tarfile.SYMTYPE, member.link_target
    return header.tobuf(tarfile.GNU_FORMAT)


def _pieces(blocks: Iterable[bytes]) -> Iterator[bytearray]:
    piece = bytearray()
    for block in blocks:
        for start in range(0, len(block), _PIECE_BYTES):
            piece += memoryview(block)[start : start + _PIECE_BYTES]
            if len(piece) >= _PIECE_BYTES:
                yield piece
                piece = bytearray()
    if piece:
        yield piece


class Layer(NamedTuple):
    name: str
    label: str
    members: Callable[[Reporter], Iterable[ArchiveMember]]  # This is called only if the host needs them.
    check: tuple[str, ...]  # This command must succeed in the unpacked folder before it gets its name.


def digest(*parts: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()[:16]


def deliver(transport: Transport, facts: HostFacts, layer: Layer, reporter: Reporter) -> None:
    script = on_host.source("receive_layer.sh")
    channel = transport.open(["sh", "-c", script, "sky", facts.root, layer.name, *layer.check])
    try:
        answer = _read_line(channel)
        if answer == b"waiting":
            with reporter.showing(Meter(f"Waiting for another install of {layer.label} on", facts.name)):
                answer = _read_line(channel)
        if answer in (b"send", b"send commands"):
            members = list(layer.members(reporter))
            size = sum(member.archived_size for member in members)
            with reporter.showing(Meter(f"Installing {layer.label} on", facts.name, size)) as meter:
                (send_archive if answer == b"send" else send_as_commands)(members, channel.send, meter)
                done = channel.finish(_PATIENCE_SECONDS)
        else:
            done = channel.finish(_PATIENCE_SECONDS)
    except HostUnreachableError as error:
        raise HostUnreachableError(f"{error} (while installing {layer.label})") from error
    finally:
        channel.close()
    if done.exit_code != 0:
        cause = "\n  ".join(done.stderr.strip().splitlines()[-5:]) or f"exit code {done.exit_code}"
        remedy = next(
            (remedy for symptom, remedy in _REMEDIES if symptom in done.stderr.lower()),
            "Run `sky check` to see what the host lacks, then try again.",
        )
        raise SkyError(f"{facts.name}: could not install {layer.label} in {facts.root}:\n  {cause}\n{remedy}")


def _read_line(channel: Channel) -> bytes:
    line = b""
    while (byte := channel.receive(1, _PATIENCE_SECONDS)) not in (b"", b"\n"):
        line += byte
    return line


def cached_value(name: str, kind: type[T], compute: Callable[[], T]) -> T:
    """Returns the value that the client's cache holds under `name`, computing and storing it if needed."""
    path = os.path.join(home.folder("cache"), f"{name}.json")
    with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=kind)
    value = compute()
    with contextlib.suppress(OSError):
        write_private(path, msgspec.json.encode(value), durably=False)
    return value


def cached_folder(name: str, fill: Callable[[str], None]) -> str:
    """Returns the cache's folder of that name, which one caller fills while the others wait."""
    from filelock import FileLock  # It loads asyncio, and most launches fetch nothing.

    path = os.path.join(home.folder("cache"), name)
    with FileLock(f"{path}.lock"):
        if not os.path.isdir(path):
            partial = f"{path}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            os.mkdir(partial)
            try:
                fill(partial)
                os.rename(partial, path)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return path
