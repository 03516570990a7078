import os
import random
import subprocess
import sys
import time

import pytest

from sky.model.errors import SkyError
from sky.remote.files import walk
from sky.remote.files.scan import holds_credentials, scan
from tests.agent.workdir.trees import Link, as_ordinary_user, write_tree


def names(root, use_ignore_files=True):
    return {os.fsdecode(path) for path in scan(str(root), use_ignore_files=use_ignore_files).paths()}


def settled_scan(root):
    time.sleep(0.04)  # Fresher files are never trusted to the cache.
    return scan(str(root), use_ignore_files=True)


def test_what_is_left_out(tmp_path):
    write_tree(tmp_path, {".git/info/exclude": b"a\n", ".gitignore": b"b\n", "a": b"", "b": b"", "c": b""})
    os.mkfifo(tmp_path / "pipe")
    assert names(tmp_path) == {".gitignore", "c"}
    assert names(tmp_path, False) == {".git", ".git/info", ".git/info/exclude", ".gitignore", "a", "b", "c"}
    write_tree(tmp_path, {".skyignore": b"c\n"})
    assert names(tmp_path) == {".gitignore", ".skyignore", "a", "b"}
    with pytest.raises(SkyError, match="own home"):
        names(tmp_path / "sky-home")


def test_ignore_rules_agree_with_git(tmp_path):
    parts = ["a", "b", "*", "**", "*.py", "?", "[ab]", "x.py", "\\#c", "a "]
    folders = ["", "a/", "b/", "a/a/", "a/b/", "a/b/a/", "new\nline/"]
    root = tmp_path / "repo"
    write_tree(root, {folder + name: b"" for folder in folders for name in ("x.py", "y", "#c", "\udcff.py")})
    git = {"cwd": root, "check": True, "env": {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}}
    subprocess.run(["git", "init", "-q"], **git)
    rng = random.Random(1)

    def rule():
        body = "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
        return rng.choice(["", "", "!"]) + rng.choice(["", "", "/"]) + body + rng.choice(["", "", "/"])

    for _ in range(150):
        place = rng.choice([".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude"])
        write_tree(root, {place: "\n".join(rule() for _ in range(rng.randrange(4))).encode()})
        listed = subprocess.run(["git", "ls-files", "-zo", "--exclude-standard"], capture_output=True, **git)
        expected = set(os.fsdecode(listed.stdout).split("\0")) - {""}
        assert {name for name in names(root) if (root / name).is_file()} == expected


def same_size_and_mtime(root):
    before = os.stat(root / "src/a")
    (root / "src/a").write_bytes(b"2")
    os.utime(root / "src/a", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "edit",
    [
        same_size_and_mtime,
        lambda root: (root / "src/a").chmod(0o755),
        lambda root: (root / "src/a").unlink(),
        lambda root: (root / "empty/new").touch(),
        lambda root: (root / "src/.gitignore").write_text(".gitignore\na\n"),
        lambda root: (root / "src/.gitignore").write_text(".gitignore\n"),
        lambda root: (root / ".git/info/exclude").write_text("a"),
    ],
)
def test_the_cache_misses_no_edit(tmp_path, monkeypatch, edit):
    root = tmp_path / "work"
    tree = {"src/a": b"1", "src/b": b"", "src/.gitignore": b".gitignore\nb", "empty": None, ".git/info": None}
    write_tree(root, tree)
    before = settled_scan(root).id
    edit(root)
    after = scan(str(root), use_ignore_files=True).id
    monkeypatch.setenv("SKY_HOME", str(tmp_path / "no-cache"))
    assert before != after == scan(str(root), use_ignore_files=True).id


def test_only_edited_files_are_read_again(tmp_path, monkeypatch):
    write_tree(tmp_path / "work", {"a": b"1", "b": b"2"})
    settled_scan(tmp_path / "work")
    read, measure = [], walk._measure
    monkeypatch.setattr(
        walk, "_measure", lambda path, meter: read.append(os.path.basename(path)) or measure(path, meter)
    )
    write_tree(tmp_path / "work", {"b": b"3"})
    settled_scan(tmp_path / "work")
    assert read == [b"b"]


def test_an_unchanged_folder_is_not_walked(tmp_path):
    write_tree(tmp_path / "work", {".gitignore": b"*.log", "a/b": b"1", "link": Link("nowhere")})
    first = settled_scan(tmp_path / "work")
    script = (
        "import sys; from sky.remote.files.scan import scan;"
        "print(scan(sys.argv[1], use_ignore_files=True).id);"
        "print(*{'pathspec', 'sky.remote.files.walk'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "work"]).split() == [first.id.encode()]


def test_a_damaged_cache_is_rebuilt(tmp_path):
    write_tree(tmp_path / "work", {"a": b"1"})
    first = settled_scan(tmp_path / "work")
    (cache,) = (tmp_path / "sky-home/cache/scans").iterdir()
    cache.write_bytes(cache.read_bytes()[:-5])
    assert settled_scan(tmp_path / "work").id == first.id


@pytest.mark.parametrize("content", [b"two", b"one more", b"", None])
def test_reading_a_changed_file_is_an_error(tmp_path, content):
    (tmp_path / "file").write_bytes(b"one")
    snapshot = scan(str(tmp_path / "file"), use_ignore_files=False)
    (digest,) = snapshot.files
    assert (snapshot.is_file, snapshot.size, b"".join(snapshot.read(digest))) == (True, 3, b"one")
    (tmp_path / "file").unlink() if content is None else (tmp_path / "file").write_bytes(content)
    with pytest.raises(SkyError, match="file changed"):
        list(snapshot.read(digest))


def test_bad_paths_are_named(monkeypatch):
    with as_ordinary_user() as folder:
        monkeypatch.setenv("SKY_HOME", folder + "/home")
        with pytest.raises(SkyError, match=r"no file or folder at .*absent"):
            names(folder + "/absent")
        write_tree(folder, {"locked": b""})
        os.chmod(folder + "/locked", 0)
        with pytest.raises(SkyError, match=r"Cannot read .*locked.*skyignore"):
            names(folder)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (".ssh/key", b"", True),
        (".config/gcloud/tokens.db", b"", True),
        (".netrc", b"", True),
        ("deploy", b"-----BEGIN OPENSSH PRIVATE KEY-----\nnot a real one", True),
        ("robot.json", b'{"type": "service_account"}', True),
        ("cert.pem", b"-----BEGIN CERTIFICATE-----\nabc", False),
        ("my.ssh/train.py", b"header = '-----BEGIN PRIVATE KEY-----'", False),
    ],
)
def test_credentials_are_recognised(tmp_path, name, content, expected):
    write_tree(tmp_path / "work", {name: content})
    for path in (tmp_path / "work", tmp_path / "work" / name):
        assert holds_credentials(scan(str(path), use_ignore_files=False)) is expected
