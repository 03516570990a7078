import os
import shutil
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sky.model.errors import SkyError
from sky.model.reporter import Meter, Reporter
from sky.remote.runtime import on_host
from sky.remote.runtime.layer import ArchiveMember, Layer, deliver, file_member, send_archive
from sky.transport.connect import connect
from tests.meters import Meters
from tests.remote.runtime.support import Steps, facts_with

NAMES = st.text(st.characters(codec="utf-8", exclude_characters="/\0"), min_size=1, max_size=60)
FILES = st.dictionaries(NAMES.map("f{}".format), st.tuples(st.binary(max_size=1500), st.booleans()), max_size=5)


def layer_of(*members, check=("true",)):
    return Layer("thing", "the thing", lambda _: members, check)


def folders_in(root):
    return sorted(path.name for path in Path(root, "runtimes").iterdir() if path.is_dir())


def start_receiver(root):
    command = ["sh", "-c", on_host.source("receive_layer.sh"), "sky", root, "thing", "true"]
    pipe = subprocess.PIPE
    receiver = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    assert receiver.stdout.readline() == b"send\n"
    return receiver


@settings(max_examples=25)
@given(FILES)
def test_files_arrive_as_they_are_in_a_private_folder(files):
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        members = (ArchiveMember(f"in/{name}", *rest) for name, rest in files.items())
        deliver(connect(None), facts_with(root=str(root)), layer_of(*members), Reporter())
        arrived = root.glob("runtimes/thing/in/*")
        assert {path.name: (path.read_bytes(), os.access(path, os.X_OK)) for path in arrived} == files
        assert {path.stat().st_mode & 0o777 for path in (root, root / "runtimes")} == {0o700}


@pytest.fixture(scope="module")
def path_without_tar(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for tool in ("sh", "mkdir", "chmod", "mktemp", "rm", "mv", "dd", "ln", "touch", "head", "cat", "true"):
        (folder / tool).symlink_to(shutil.which(tool))
    return str(folder)


@settings(max_examples=15)
@given(FILES)
@example({"a\n'$(b)'.py": (b"echo no\n", True), "-empty": (b"", False)})
def test_files_arrive_on_a_host_without_tar(path_without_tar, files):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PATH=path_without_tar):
        members = [ArchiveMember(f"in/{name}", *rest) for name, rest in files.items()]
        others = (ArchiveMember("link", link_target="-a b"), ArchiveMember("big.py", bytes(300_000), mtime=1234))
        deliver(connect(None), facts_with(root=folder), layer_of(*members, *others), Reporter())
        layer = Path(folder, "runtimes/thing")
        assert {path.name: (path.read_bytes(), os.access(path, os.X_OK)) for path in layer.glob("in/*")} == files
        assert os.readlink(layer / "link") == "-a b"
        assert ((layer / "big.py").stat().st_mtime, (layer / "big.py").stat().st_size) == (1234, 300_000)


@pytest.mark.parametrize(("bytes_a_second", "compressed"), [(1e9, False), (10e6, True), (1e6, True)])
def test_only_a_slow_link_is_worth_compressing_for(bytes_a_second, compressed):
    sent = []
    send_archive(
        [ArchiveMember("big", b"ray " * 2**21)], sent.append, Meter(""), lambda: sum(map(len, sent)) / bytes_a_second
    )
    assert (sum(map(len, sent)) < 2**20) == compressed


def test_a_stream_cut_between_files_installs_nothing(tmp_path):
    pieces = []
    send_archive([ArchiveMember("first", bytes(2**21 - 512)), ArchiveMember("second", b"x")], pieces.append, Meter(""))
    receiver = start_receiver(tmp_path)
    _, complaint = receiver.communicate(pieces[0])
    assert receiver.returncode == 1
    assert b"cut short" in complaint
    assert folders_in(tmp_path) == []


def test_a_killed_install_blocks_nobody_and_is_swept_up_later(here, tmp_path):
    receiver = start_receiver(tmp_path)
    os.killpg(receiver.pid, signal.SIGKILL)
    receiver.communicate()
    [leftover] = folders_in(tmp_path)
    os.utime(tmp_path / "runtimes" / leftover, (0, 0))
    deliver(here, facts_with(root=str(tmp_path)), layer_of(ArchiveMember("a")), Reporter())
    assert folders_in(tmp_path) == ["thing"]


def test_an_install_counts_up_to_the_size_that_it_announces(here, tmp_path):
    (tmp_path / "big").write_bytes(bytes(5_000_000))
    layer, seen = layer_of(file_member("big", str(tmp_path / "big")), ArchiveMember("small", b"x")), Meters()
    deliver(here, facts_with(root=str(tmp_path / "root")), layer, seen)
    [(title, done, size)] = seen.finished
    assert title == "Installing the thing on gpu1"
    assert 5_000_000 < size <= done < 5_020_000


def test_one_sends_while_the_rest_wait(here, tmp_path):
    steps, waiters = [], threading.Semaphore(0)

    def progress(step):
        steps.append(step.split()[0])
        if step.startswith("Waiting"):
            waiters.release()

    def members(_):
        assert all(waiters.acquire(timeout=60) for _ in range(3))
        return [ArchiveMember("a", b"once")]

    layer = Layer("thing", "the thing", members, ("true",))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: deliver(here, facts_with(root=str(tmp_path)), layer, Steps(progress)), range(4)))
    assert steps == ["Waiting"] * 3 + ["Installing"]
    assert (tmp_path / "runtimes/thing/a").read_text() == "once"


def test_without_working_locks_the_first_to_finish_stays(here, tmp_path):
    slow = start_receiver(tmp_path)
    (tmp_path / "runtimes/.thing.lock").unlink()
    deliver(here, facts_with(root=str(tmp_path)), layer_of(ArchiveMember("a", b"first")), Reporter())
    send_archive([ArchiveMember("a", b"second")], slow.stdin.write, Meter(""))
    slow.communicate()
    assert slow.returncode == 0
    assert folders_in(tmp_path) == ["thing"]
    assert sorted(os.listdir(tmp_path / "runtimes/thing")) == [".whole", "a"]
    assert (tmp_path / "runtimes/thing/a").read_text() == "first"


def test_a_layer_that_fails_its_check_is_not_kept(here, tmp_path):
    with pytest.raises(SkyError, match=r"(?s)gpu1: could not install the thing.*Permission denied.*run programs"):
        deliver(here, facts_with(root=str(tmp_path)), layer_of(ArchiveMember("a"), check=("./a",)), Reporter())
    assert folders_in(tmp_path) == []
