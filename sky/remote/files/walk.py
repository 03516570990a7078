"""Lists and hashes a folder, reusing what an earlier scan knew."""

import codecs
import hashlib
import json
import os
import re
import stat
import time
from bisect import bisect_left
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec

from sky.model.reporter import Meter
from sky.model.snapshot import CHUNK_SIZE, Entry, Manifest, digest_of, encode_manifest, stamp, trusted_stamp
from sky.remote.files.git_state import GitCheckout, GitError, checkout_of, submodule_folders, tracked_files
from sky.remote.files.sensitive import LARGEST_CREDENTIAL, is_credential, is_worth_searching
from sky.remote.files.snapshot import ABSENT, Findings, Scan
from sky.state import home
from sky.state.cache import stamp_to_keep

# pathspec lets a pattern match everything below a folder, which gives wrong answers once "!" or nested
# files come in. No name holds this byte, so a pattern that ends in it matches the last name only.
_END = "\0"


class _Rule(NamedTuple):
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool


class IgnoreFile:
    def __init__(self, prefix: bytes, text: bytes) -> None:
        self._prefix = prefix  # This is the file's folder with a trailing slash, or empty at the top.
        self._text = text

    def ignores(self, path: bytes, is_folder: bool) -> bool | None:
        """Whether `path` is left out, or None if no rule matches it."""
        # pathspec's wildcards for folders stop at a newline.
        subject = os.fsdecode(path[len(self._prefix) :]).replace("\n", "\1") + _END
        for regex, ignores, folders_only in self._rules_last_first:
            if (is_folder or not folders_only) and regex.search(subject):
                return ignores
        return None

    def unreadable_patterns(self) -> list[bytes]:
        """Returns the lines that cannot match what they were meant to."""
        return [line for line in self._text.splitlines() if not line.startswith(b"#") and _is_mistaken(line)]

    @cached_property
    def _rules_last_first(self) -> list[_Rule]:
        lines = self._text.splitlines()
        return [rule for line in reversed(lines) if (rule := _parse(os.fsdecode(line)))]


def is_ignored(files: tuple[IgnoreFile, ...], path: bytes, is_folder: bool) -> bool:
    """`files` run from the outermost to the innermost, whose rules win."""
    for file in reversed(files):
        if (ignored := file.ignores(path, is_folder)) is not None:
            return ignored
    return False


def _is_mistaken(line: bytes) -> bool:
    unescaped = re.sub(rb"\\[^A-Za-z0-9]", b"", line)
    is_for_windows = b"\\" in unescaped
    has_open_bracket = b"[" in unescaped.rpartition(b"]")[2]
    starts_with_dot_folder = line.removeprefix(b"!").startswith(b"./")
    has_comment = re.search(rb"\s#\s", unescaped) is not None
    has_bad_range = b"[" in unescaped and _parse(os.fsdecode(line)) is None
    return is_for_windows or has_open_bracket or starts_with_dot_folder or has_comment or has_bad_range


def _parse(line: str) -> _Rule | None:
    from pathspec import GitIgnoreSpec  # It is slow to load, and most rescans match no new path against the rules.

    line = re.sub(r"(?<!\\) +$", "", line)
    folders_only = line.endswith("/")
    line = line.removesuffix("/")
    if not line or line.startswith("#"):
        return None
    if line.endswith("/**"):
        line += "/*"
    try:
        (pattern,) = GitIgnoreSpec.from_lines([line + _END]).patterns
    except (ValueError, re.error):
        return None  # Git, too, skips a pattern that it cannot read.
    regex = getattr(pattern, "regex", None)
    return _Rule(regex, bool(pattern.include), folders_only) if regex else None


class _Folder(NamedTuple):
    prefix: bytes  # This is the folder's path with a trailing slash, or empty at the top.
    rules: tuple[IgnoreFile, ...]
    has_same_rules: bool  # Its rules have not changed since the earlier scan.
    is_ignored: bool  # It is walked only for the files in it that git tracks.


class Walk:
    def __init__(
        self, root: bytes, use_ignore_files: bool, earlier: Scan | None, is_preview: bool, meter: Meter
    ) -> None:
        self._is_preview = is_preview
        self._meter = meter  # It counts the bytes that are hashed.
        self._root = root
        self._use_ignore_files = use_ignore_files
        self._use_skyignore = os.path.isfile(os.path.join(root, b".skyignore"))
        self._sky_home = os.stat(home.folder())
        self._started_ns = time.time_ns()
        self._found: dict[bytes, tuple[Entry, int]] = {}
        self._ignore_stamps: dict[bytes, int] = {}
        self._ignore_digests: dict[bytes, str] = {}
        self._known: dict[bytes, tuple[Entry, int]] = {}
        self._known_ignore_digests = earlier.ignore_digests if earlier else {}
        self._checkout = checkout_of(root) if use_ignore_files else None
        self._findings = Findings(rules_file=".skyignore" if self._use_skyignore else ".gitignore")
        known = msgspec.msgpack.decode(earlier.findings, type=Findings) if earlier else Findings()
        self._known_credentials, self._known_tracked = set(known.credentials), set(known.tracked)
        if earlier:
            entries = msgspec.msgpack.decode(earlier.manifest, type=Manifest).entries
            self._known = dict(zip(earlier.paths, zip(entries, earlier.stamps, strict=True), strict=False))

    def run(self) -> Scan:
        status = os.stat(self._root)
        is_file = stat.S_ISREG(status.st_mode)
        if is_file:
            self._add(os.path.basename(self._root), self._root, status)
        else:
            self._add_tree()
        paths = sorted(self._found)
        entries = tuple(self._found[path][0] for path in paths)
        for entry in entries:
            if entry.kind == "link":
                self._check_link(entry)
        if self._checkout:
            self._check_submodules(self._checkout)
        manifest = encode_manifest(Manifest(entries, is_file, status.st_mode & 0o777))
        return Scan(
            id=digest_of(manifest),
            is_file=is_file,
            size=sum(entry.size for entry in entries),
            manifest=manifest,
            root_stamp=trusted_stamp(status, self._started_ns),
            paths=paths,
            stamps=[self._found[path][1] for path in paths],
            ignore_stamps=self._ignore_stamps,
            ignore_digests=self._ignore_digests,
            findings=msgspec.msgpack.encode(self._sorted_findings()),
        )

    def _add_tree(self) -> None:
        waiting = [_Folder(b"", rules=(), has_same_rules=True, is_ignored=False)]
        while waiting:
            folder = waiting.pop()
            try:
                children = list(os.scandir(os.path.join(self._root, folder.prefix)))
            except FileNotFoundError:
                continue  # The folder was deleted during the walk.
            folder = self._with_own_rules(folder, children)
            for child in children:
                with suppress(FileNotFoundError):
                    if inner := self._visit(folder, child):
                        waiting.append(inner)

    def _with_own_rules(self, folder: _Folder, children: list[os.DirEntry[bytes]]) -> _Folder:
        prefix, rules = folder.prefix, folder.rules
        if text := self._read_rules(prefix, children):
            rules = (*rules, IgnoreFile(prefix, text))
            self._ignore_digests[prefix] = digest_of(text)
            self._findings.unreadable_patterns += rules[-1].unreadable_patterns()
        are_same = self._ignore_digests.get(prefix) == self._known_ignore_digests.get(prefix)
        return folder._replace(rules=rules, has_same_rules=folder.has_same_rules and are_same)

    def _visit(self, folder: _Folder, child: os.DirEntry[bytes]) -> _Folder | None:
        """Adds the child unless it is left out. Returns it if it is a folder that must be walked."""
        path, is_folder = folder.prefix + child.name, child.is_dir(follow_symlinks=False)
        if self._use_ignore_files and child.name == b".git":
            self._findings.git_folders.append(path)
            return None
        known = self._known.get(path)
        passed_before = (
            folder.has_same_rules
            and known
            and (known[0].kind == "folder") == is_folder
            and path not in self._known_tracked
        )
        matches_rule = folder.is_ignored or (not passed_before and is_ignored(folder.rules, path, is_folder))
        if matches_rule and not self._is_tracked(path, is_folder):
            self._findings.ignored.append(path + b"/" * is_folder)
            return None
        if matches_rule:
            self._findings.tracked.append(path)
        status = child.stat(follow_symlinks=False)
        if is_folder and os.path.samestat(status, self._sky_home):
            return None
        self._add(path, child.path, status)
        return _Folder(path + b"/", folder.rules, folder.has_same_rules, matches_rule) if is_folder else None

    def _is_tracked(self, path: bytes, is_folder: bool) -> bool:
        """Whether git tracks this file, or one in this folder. Git's ignore rules do not apply to such files."""
        wanted = path + b"/" * is_folder
        at = bisect_left(self._tracked, wanted)
        following = self._tracked[at] if at < len(self._tracked) else b""
        return following.startswith(wanted) if is_folder else following == wanted

    @cached_property
    def _tracked(self) -> list[bytes]:
        if self._use_skyignore or self._checkout is None:
            return []
        index = self._checkout.index_file
        self._ignore_stamps[index] = stamp_to_keep(index, self._started_ns)
        try:
            return tracked_files(self._root)
        except GitError:
            return []  # The files then count as ignored, and the user is told so.

    def _read_rules(self, prefix: bytes, children: list[os.DirEntry[bytes]]) -> bytes:
        if not self._use_ignore_files or (prefix and self._use_skyignore):
            return b""
        if not prefix:
            names = [b".skyignore"] if self._use_skyignore else [b".git/info/exclude", b".gitignore"]
        else:
            names = [child.name for child in children if child.name == b".gitignore"]
        texts = []
        for name in names:
            path = os.path.join(self._root, prefix, name)
            self._ignore_stamps[path] = ABSENT
            with suppress(FileNotFoundError, NotADirectoryError):
                status = os.stat(path)
                self._ignore_stamps[path] = trusted_stamp(status, self._started_ns)
                if stat.S_ISREG(status.st_mode):
                    with open(path, "rb") as file:
                        texts.append(_as_utf_8(file.read()))
        return b"\n".join(texts)

    def _add(self, path: bytes, source: bytes, status: os.stat_result) -> None:
        known = self._known.get(path)
        mode = status.st_mode & 0o777
        if known and known[1] == stamp(status):
            self._found[path] = known
            if path in self._known_credentials:
                self._findings.credentials.append(path)
            return
        if stat.S_ISREG(status.st_mode):
            size, digest, start = _preview(source, status) if self._is_preview else _measure(source, self._meter)
            entry = Entry(path, "file", mode, size, digest, mtime_ns=status.st_mtime_ns)
            if self._use_ignore_files and is_credential(path, size, start):
                self._findings.credentials.append(path)
        elif stat.S_ISDIR(status.st_mode):
            entry = Entry(path, "folder", mode)
        elif stat.S_ISLNK(status.st_mode):
            entry = Entry(path, "link", target=os.readlink(source))
        else:
            self._findings.special_files.append(path)
            return
        self._found[path] = entry, trusted_stamp(status, self._started_ns)

    def _check_link(self, link: Entry) -> None:
        """A link is sent as it is, so on a host it leads only to what the snapshot holds."""
        inside = os.path.join(self._root, b"")
        named = os.path.normpath(os.path.join(os.path.dirname(link.path), link.target))
        target = os.path.join(os.path.realpath(inside + link.path), b"")
        if os.path.isabs(link.target) or named.split(b"/")[0] == b".." or not target.startswith(inside):
            self._findings.outside_links.append(link.path)
        elif target != inside and target[len(inside) : -1] not in self._found:
            self._findings.broken_links.append(link.path)

    def _check_submodules(self, checkout: GitCheckout) -> None:
        for folder in submodule_folders(checkout):
            path = os.path.relpath(folder, self._root)
            with suppress(OSError):
                if path in self._found and not os.listdir(folder):
                    self._findings.empty_submodules.append(path + b"/")

    def _sorted_findings(self) -> Findings:
        for value in msgspec.structs.astuple(self._findings):
            if isinstance(value, list):
                value.sort()
        return self._findings


def _as_utf_8(rules: bytes) -> bytes:
    """PowerShell writes UTF-16. Other rules stay bytes, as the names that they match are."""
    encoding = json.detect_encoding(rules)
    if encoding.startswith("utf-8"):
        return rules.removeprefix(codecs.BOM_UTF8)
    return rules.decode(encoding, "replace").encode()


def _measure(path: bytes, meter: Meter) -> tuple[int, str, bytes]:
    """Returns the file's size, its digest and its first chunk."""
    with open(path, "rb", buffering=0) as file:
        start = file.read(CHUNK_SIZE)
        size, hasher = len(start), hashlib.sha256(start)
        meter.advance(size)
        while chunk := file.read(CHUNK_SIZE):
            size += len(chunk)
            hasher.update(chunk)
            meter.advance(len(chunk))
    return size, hasher.hexdigest(), start


def _preview(path: bytes, status: os.stat_result) -> tuple[int, str, bytes]:
    """Returns the file's size, no digest, and its content if it is small enough to be searched for credentials."""
    with open(path, "rb") as file:
        return status.st_size, "", file.read(LARGEST_CREDENTIAL) if is_worth_searching(path, status.st_size) else b""
