"""The two ends of a copy: one reads sources as a file stream, and the other writes such streams as `cp -r` would."""

import filecmp
import glob
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain

from msgspec import structs

from sky.model.errors import SkyError, error_of_kind
from sky.model.snapshot import printable
from sky.protocol.messages import Chunk, Done, Failure, Heartbeat
from sky.protocol.transfers import FileHeader, FoundFiles, Match, Omission, StreamItem, WriteFiles
from sky.protocol.wire import Wire

_BLOCK = 256 * 1024
_BATCH_SECONDS = 1.0
_COUNTING_SECONDS = 0.5  # A size only serves a progress bar, so a huge tree goes without one.


# The sending end


def find(folder: bytes, path: bytes) -> FoundFiles:
    """Returns what a path or a glob matches. A relative one starts at `folder`."""
    whole = os.path.join(folder, path)
    try:
        os.lstat(whole)
        return FoundFiles((Match(whole, last_name(whole)),))
    except OSError as error:
        if not has_wildcard(path):
            is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
            return FoundFiles(omissions=() if is_absent else (failure(whole, error),))
    names = path.rstrip(b"/").split(b"/")
    depth = len([name for name in names[next(at for at, name in enumerate(names) if has_wildcard(name)) :] if name])
    matches = (os.path.join(folder, match) for match in sorted(glob.glob(path, root_dir=folder)))
    return FoundFiles(
        tuple(Match(match, b"/".join(match.rstrip(b"/").split(b"/")[-depth:])) for match in matches),
        tuple(_unreadable_folders(folder, names)),
    )


def _unreadable_folders(folder: bytes, names: list[bytes]) -> Iterator[Omission]:
    """Yields the folders that a glob may not search, since it skips them silently."""
    for count in range(1, len(names)):
        needed = os.R_OK | os.X_OK if has_wildcard(names[count]) else os.X_OK
        for match in glob.glob(b"/".join(names[:count]), root_dir=folder):
            if os.path.isdir(path := os.path.join(folder, match)) and not os.access(path, needed):
                yield Omission(path, "Permission denied")


def with_sizes(matches: Iterable[Match]) -> list[Match]:
    deadline = time.monotonic() + _COUNTING_SECONDS
    return [structs.replace(match, size=_tree_size(match.path, deadline)) for match in matches]


def _tree_size(top: bytes, deadline: float) -> int | None:
    size, waiting = 0, [os.path.realpath(top)]
    while waiting:
        if time.monotonic() > deadline:
            return None
        path = waiting.pop()
        with suppress(OSError):  # The copy itself reports what cannot be read.
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode):
                size += status.st_size
            elif stat.S_ISDIR(status.st_mode):
                waiting += (os.path.join(path, child) for child in os.listdir(path))
    return size


def has_wildcard(path: bytes) -> bool:
    return any(letter in path for letter in b"*?[")


def last_name(path: bytes) -> bytes:
    name = os.path.basename(path.rstrip(b"/"))
    return b"." if name in (b"", b"..") else name


def travelling_names(matches: Iterable[Match]) -> dict[bytes, bytes]:
    """Maps the `name` of each match to the name under which it is sent."""
    names = {match.name: last_name(match.name) for match in matches}
    if len(set(names.values())) == len(names):
        return names
    # Matches such as those of run*/metrics.json keep enough of their paths to be told apart.
    absolute = {name: os.path.normpath(b"/" + name) for name in names}
    common = os.path.commonpath(list(absolute.values()))
    return {name: os.path.relpath(path, common) for name, path in absolute.items()}


def needs_folder(names: Iterable[bytes]) -> bool:
    """Whether sources of these names can only be copied into a folder."""
    listed = list(names)
    return len(listed) > 1 or any(b"/" in name for name in listed)


def failure(path: bytes, error: OSError) -> Omission:
    return Omission(path, error.strerror or str(error))


def read_sources(sources: Mapping[bytes, bytes]) -> Iterator[StreamItem]:
    """Yields the sources as a file stream. Whatever cannot be read becomes an Omission, and the rest follows."""
    for name, source in sources.items():
        # What the user named is followed, since ~/sky_workdir itself is a link.
        waiting = [(name, os.path.realpath(source) if os.path.exists(source) else source)]
        while waiting:
            name, path = waiting.pop()
            try:
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    yield from _read_file(name, path)
                elif stat.S_ISDIR(status.st_mode):
                    children = sorted(os.listdir(path), reverse=True)
                    yield FileHeader(name, "folder", status.st_mode & 0o777, status.st_mtime_ns)
                    waiting += [(name + b"/" + child, os.path.join(path, child)) for child in children]
                elif stat.S_ISLNK(status.st_mode):
                    yield FileHeader(name, "link", mtime_ns=status.st_mtime_ns, target=os.readlink(path))
                else:
                    yield Omission(path, kind="special")
            except FileNotFoundError:
                pass  # A running job deleted it.
            except OSError as error:
                yield failure(path, error)


def _read_file(name: bytes, path: bytes) -> Iterator[StreamItem]:
    # Opening must not block if a FIFO has just taken the file's place.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        before = os.fstat(file.fileno())
        yield FileHeader(name, "file", before.st_mode & 0o777, before.st_mtime_ns, before.st_size)
        left = before.st_size
        try:
            while left and (data := file.read(min(left, _BLOCK))):
                left -= len(data)
                yield Chunk(data)
            after = os.fstat(file.fileno())
        except OSError as error:
            yield failure(path, error)
            return
    if left or after.st_size < before.st_size:
        yield Omission(path, "it shrank while it was being read")
    elif after.st_size == before.st_size and after.st_mtime_ns != before.st_mtime_ns:
        yield Omission(path, "it changed while it was being read")
    else:
        yield Chunk(b"", last=True)
        if after.st_size > before.st_size:
            yield Omission(path, kind="growing")


def send_stream(wire: Wire, items: Iterable[StreamItem]) -> None:
    """Sends the items in batches, but often enough that a slow disk is not taken for silence."""
    rest = iter(items)

    def batch() -> Iterator[StreamItem]:
        deadline = time.monotonic() + _BATCH_SECONDS
        while time.monotonic() < deadline and (item := next(rest, None)) is not None:
            yield item

    for first in rest:
        wire.send_all(chain([first], batch()))


# The receiving end


def receive_stream(wire: Wire) -> Iterator[StreamItem]:
    while not isinstance(item := wire.receive(), Done):
        if isinstance(item, FileHeader | Chunk | Omission):
            yield item
        elif isinstance(item, Failure):
            raise error_of_kind(item.kind, item.message)
        elif not isinstance(item, Heartbeat):
            raise SkyError(f"Expected a file but received {type(item).__name__}.")


def place_of(target: bytes, *, is_folder: bool, must_be_folder: bool) -> WriteFiles:
    """Sources go into a folder that exists or is needed. Otherwise the one source takes the target's name."""
    if is_folder or must_be_folder:
        return WriteFiles(target, make_folder=not is_folder)
    return WriteFiles(*os.path.split(target))


def local_place(target: str, *, must_be_folder: bool) -> WriteFiles:
    path = os.path.realpath(os.path.expanduser(os.fsencode(target)))
    return place_of(path, is_folder=os.path.isdir(path), must_be_folder=must_be_folder or target.endswith("/"))


class Destination:
    """Writes file streams into one folder.

    Files that were there before are replaced. Different files that hosts send under one name are all kept.
    """

    def __init__(self, place: WriteFiles) -> None:
        self._base, self._new_name = place.folder, place.new_name
        if place.make_folder:
            try:
                os.makedirs(self._base, exist_ok=True)
            except OSError as error:
                raise SkyError(
                    f"Cannot make the folder {printable(self._base)}: {error.strerror}. Choose another destination."
                ) from None
        if not os.path.isdir(self._base):
            raise SkyError(f"The folder {printable(self._base)} does not exist. Make it first.")
        self.paths: list[bytes] = []  # Each source was written to one of these paths.
        self.files = 0  # The count includes links.
        self.size = 0
        self.renamed: list[bytes] = []  # These got their host's name, since another host's file took the plain one.
        self._sources: set[bytes] = set()
        self._folders = {self._base}
        self._failed_folders: set[bytes] = set()  # These could not be made, and that has been reported.
        self._versions: dict[bytes, list[bytes]] = {}  # Each path maps to the files that were written for it.
        self._moved: dict[tuple[bytes, str], bytes] = {}
        self._folder_times: dict[bytes, int] = {}

    def add(self, items: Iterable[StreamItem], host: str = "") -> Iterator[Omission]:
        """Writes one host's stream, and yields whatever either end had to leave out."""
        stream = iter(items)
        for item in stream:
            if isinstance(item, Omission):
                yield item
            elif isinstance(item, FileHeader) and (omission := self._add(item, stream, host)):
                yield omission
            # Any Chunk that arrives here belongs to a file that could not be written.
        for folder, mtime_ns in self._folder_times.items():
            _set_time(folder, mtime_ns)

    def _add(self, header: FileHeader, stream: Iterator[StreamItem], host: str) -> Omission | None:
        names, path = self._names(header), self._base
        is_folder = header.kind == "folder"
        for name in names if is_folder else names[:-1]:
            path = self._folder_path(os.path.join(path, name), host)
            if path in self._failed_folders:
                return None
            if omission := self._make_folder(path, header):
                self._failed_folders.add(path)
                return omission
        if is_folder:
            if path in self._folder_times:
                self._folder_times[path] = max(self._folder_times[path], header.mtime_ns)
            return None
        return self._write(os.path.join(path, names[-1]), header, stream, host)

    def _names(self, header: FileHeader) -> list[bytes]:
        source, *rest = header.name.split(b"/")
        if source in (b"", b"..") or {b"", b".", b".."}.intersection(rest) or b"\0" in header.name + header.target:
            raise _refused(header, "its name leads outside the destination")
        if source == b"." and not rest and header.kind != "folder":
            raise _refused(header, "it would replace the destination")
        name = self._new_name or source
        if source not in self._sources:
            if self._new_name and self._sources:
                raise _refused(header, "several sources cannot share one new name")
            self._sources.add(source)
            self.paths.append(os.path.normpath(os.path.join(self._base, name)))
        return rest if name == b"." else [name, *rest]

    def _folder_path(self, path: bytes, host: str) -> bytes:
        if path in self._folders or path not in self._versions:
            return path
        if (path, host) not in self._moved:
            self._moved[path, host] = self._other_name(path, host)
            self._note_renamed(path, self._moved[path, host])
        return self._moved[path, host]

    def _make_folder(self, path: bytes, header: FileHeader) -> Omission | None:
        if path in self._folders:
            return None
        try:
            os.mkdir(path, header.mode & 0o777 | 0o700 if header.kind == "folder" else 0o777)
            if header.kind == "folder":
                self._folder_times[path] = header.mtime_ns
        except FileExistsError:
            if os.path.islink(path) or not os.path.isdir(path):
                return Omission(path, "a link or a file is there, where a folder is needed")
        except OSError as error:
            return failure(path, error)
        self._folders.add(path)
        return None

    def _write(self, path: bytes, header: FileHeader, stream: Iterator[StreamItem], host: str) -> Omission | None:
        # Renaming replaces a link instead of writing through it, and never replaces a folder.
        partial = os.path.join(os.path.dirname(path), f".sky-partial-{os.urandom(6).hex()}".encode())
        try:
            if header.kind == "link":
                os.symlink(header.target, partial)
            elif omission := _fill(partial, header.mode & 0o777, stream):
                return omission
            _set_time(partial, header.mtime_ns)
            versions = self._versions.get(path, [])
            if any(_are_equal(partial, version) for version in versions):
                return None
            final = self._other_name(path, host) if versions or path in self._folders else path
            os.replace(partial, final)
        except OSError as error:
            return failure(path, error)
        finally:
            with suppress(OSError):
                os.unlink(partial)
        if final != path:
            self._versions[final] = [final]
            self._note_renamed(path, final)
        self._versions[path] = [*versions, final]
        self.files += 1
        self.size += header.size
        return None

    def _other_name(self, path: bytes, host: str) -> bytes:
        """The name model@gpu2.pt stands for the model.pt of the host gpu2."""
        if not host:
            raise SkyError(f"Refused '{printable(path)}': it was sent twice. Copy again.")
        while path in self._versions or path in self._folders:
            stem, extension = os.path.splitext(path)
            path = stem + b"@" + os.fsencode(host) + extension
        return path

    def _note_renamed(self, path: bytes, final: bytes) -> None:
        self.renamed.append(final)
        if path in self.paths:
            self.paths.append(final)


def _fill(path: bytes, mode: int, stream: Iterator[StreamItem]) -> Omission | None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        for item in stream:
            if isinstance(item, Omission):
                return item
            if not isinstance(item, Chunk):
                break
            file.write(item.data)
            if item.last:
                return None
    raise broken_off("a file arrived only in part")


def _set_time(path: bytes, mtime_ns: int) -> None:
    """A time of 0 is unknown."""
    if mtime_ns:
        with suppress(OSError, OverflowError):  # Some file systems keep no times.
            os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def _are_equal(one: bytes, other: bytes) -> bool:
    if os.path.islink(one) or os.path.islink(other):
        return os.path.islink(one) and os.path.islink(other) and os.readlink(one) == os.readlink(other)
    return filecmp.cmp(one, other, shallow=False)


def broken_off(cause: str) -> SkyError:
    return SkyError(f"The copy broke off: {cause}. The files that arrived are whole; copy again.")


def _refused(header: FileHeader, cause: str) -> SkyError:
    return SkyError(f"Refused '{printable(header.name)}': {cause}. Copy to a new folder, or leave it out.")
