import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import pytest

from sky.agent.layout import NodeFolder
from sky.agent.messages import MustWaitError
from sky.agent.workdir.entries import Placed
from sky.agent.workdir.store import Store
from sky.agent.workdir.work_folder import WorkFolder
from sky.agent.worker import lifecycle
from sky.model.snapshot import content_id, decode_manifest, digest_of
from sky.remote.files.scan import scan
from tests.agent.workdir.trees import (
    Killed,
    Link,
    as_ordinary_user,
    killed_at,
    manifest_of,
    read_tree,
    store_tree,
    upload,
    with_folders,
    write_tree,
)


class Cluster:
    """Every call opens the folder anew, as a restarted process or another host would."""

    def __init__(self, root, store):
        self.root, self.store, self.shared = root, store, root / "workdir"

    def folder(self):
        return WorkFolder(str(self.root), self.store)

    def enter(self, job, tree, holder="host/0", brought=True, submission=None, times=None, **options):
        snapshot = store_tree(self.store, tree, times)
        entered = self.folder().enter(
            job, holder, snapshot, brought=brought, submission=submission or str(job), **options
        )
        self.notes = " ".join(entered.notes)
        return Path(entered.path)

    def leave(self, job, holder="host/0"):
        return " ".join(self.folder().leave(job, holder))

    def run(self, job, tree, writes=None, **options):
        path = self.enter(job, tree, **options)
        write_tree(path, writes or {})
        self.leave(job)
        return path


@pytest.fixture
def cluster(tmp_path, store):
    return Cluster(tmp_path / "cluster", store)


def test_a_scanned_folder_arrives_as_it_is(cluster, store, tmp_path):
    tree = {
        "\udcff\n": b"odd",
        "empty": None,
        "bin/run": b"#!",
        "out": Link("/nowhere"),
        "big": b"x" * 3_000_000,
    }
    write_tree(tmp_path / "work", tree)
    (tmp_path / "work/bin/run").chmod(0o755)
    snapshot = upload(store, scan(str(tmp_path / "work"), use_ignore_files=True))
    cluster.folder().enter(1, "h", snapshot, brought=True, submission="s")
    assert read_tree(cluster.shared) == with_folders(tree)
    run = (cluster.shared / "bin/run").stat()
    assert (run.st_mode & 0o777, run.st_nlink) == (0o755, 1)


def test_one_job_after_another_shares_the_folder(cluster):
    cluster.run(1, {"a/b": b"1", "c": b"1", "old/x": b"1", "edited": b"1"}, {"old/out": b"r", "edited": b"2"})
    assert cluster.run(2, {"a": b"2", "c/d": b"2"}) == cluster.shared
    assert read_tree(cluster.shared) == with_folders({"a": b"2", "c/d": b"2", "old/out": b"r", "edited": b"2"})


def sh(folder, command):
    return subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def copy(cluster):
    """The folder of job 2, whose code differs from that of job 1, which is running."""
    write_tree(cluster.enter(1, {"a.py": b"1", "data": b"d"}), {"out/model": b"old", "out/deep/log": b"l"})
    return cluster.enter(2, {"a.py": b"2", "data": b"d"})


def test_a_copy_has_results_at_every_depth_but_no_stale_code(cluster):
    results = {".venv/python": b"v", "src/out": b"o", "old/deep/log": b"l", "empty": None, "best": Link("src/out")}
    shared = cluster.enter(1, {"src/a": b"1", "src/gone": b"1", "old/deep/x": b"1", "bare/x": b"1"})
    write_tree(shared, {**results, "src/__pycache__/a.pyc": b""})
    assert read_tree(cluster.enter(2, {"src/a": b"2"})) == with_folders({"src/a": b"2", **results})
    assert cluster.notes == ""


@pytest.mark.parametrize("in_copy", [True, False])
@pytest.mark.parametrize(
    "command",
    [
        "echo new > m.tmp; mv m.tmp out/model",
        "echo more >> out/model",
        "rm out/model",
        "rm -r out",
        "mv out moved",
        "cp -r out backup",
        "rm -r out; echo file > out",
        "rm -r out; mkdir out; echo again > out/other",
        "rm out/model; mkdir out/model; echo part > out/model/part",
        "mv out elsewhere; ln -s elsewhere out",
        "mkdir -p a/b/c; ln -s ../out a/latest",
    ],
)
def test_results_behave_as_in_one_ordinary_folder(cluster, copy, tmp_path, command, in_copy):
    third = cluster.enter(3, {"a.py": b"3", "data": b"d"})
    shutil.copytree(copy, tmp_path / "ordinary")
    sh(tmp_path / "ordinary", command)
    sh(third if in_copy else cluster.shared, command)
    cluster.folder().sync_results()
    expected = read_tree(tmp_path / "ordinary")
    for folder, code in (cluster.shared, b"1"), (copy, b"2"), (third, b"3"):
        assert read_tree(folder) == expected | {"a.py": code}


@pytest.mark.parametrize("in_copy", [True, False])
@pytest.mark.parametrize("new_name", ["model.pt", "out/deep/model.pt"])
@pytest.mark.parametrize("is_reused", [True, False])
def test_a_file_that_is_written_after_its_rename_keeps_only_its_new_name(cluster, copy, in_copy, new_name, is_reused):
    third, own = cluster.enter(3, {"a.py": b"3"}), copy if in_copy else cluster.shared
    with open(own / "m.tmp", "wb") as file:
        cluster.folder().sync_results()
        os.rename(own / "m.tmp", own / new_name)
        write_tree(own, {"m.tmp": b"two"} if is_reused else {})
        time.sleep(0.02)
        file.write(b"one")
    cluster.folder().sync_results()
    for tree in map(read_tree, (cluster.shared, copy, third)):
        assert (tree[new_name], tree.get("m.tmp")) == (b"one", b"two" if is_reused else None)


def test_a_file_that_is_written_and_deleted_during_a_pass_stays_deleted(cluster, copy, monkeypatch):
    sh(copy, "touch m.tmp")
    cluster.folder().sync_results()
    listdir = os.listdir

    def write_and_delete(path):
        if os.fsdecode(path) == f"{copy}/":
            monkeypatch.undo()
            sh(copy, "sleep 0.02; echo one > m.tmp; rm m.tmp")
        return listdir(path)

    sh(copy, "touch other")
    monkeypatch.setattr(os, "listdir", write_and_delete)
    cluster.folder().sync_results()
    assert not (copy / "m.tmp").exists() and not (cluster.shared / "m.tmp").exists()


def test_a_generated_file_never_replaces_one_that_a_running_job_brought(cluster):
    cluster.enter(1, {"a.py": b"1", "params.json": b"tracked"})
    sh(cluster.enter(2, {"a.py": b"2"}), "sleep 0.02; printf generated > params.json")
    assert "params.json" in cluster.leave(2)
    assert (cluster.shared / "params.json").read_bytes() == b"tracked"


@pytest.mark.parametrize("name", ["ext.so", "app"])
@pytest.mark.parametrize("builder", [0, 1])
def test_a_running_job_keeps_its_program_when_another_version_rebuilds_it(cluster, name, builder):
    sh(cluster.enter(0, {"a.py": b"1"}), f"printf '\\177ELF old' > {name}; chmod +x {name}")
    folders = [cluster.shared, cluster.enter(1, {"a.py": b"2"})]
    for step in (f"rm {name}", f"printf '\\177ELF new' > {name}"):  # A linker takes these two steps.
        sh(folders[builder], step)
        cluster.folder().sync_results()
        assert (folders[1 - builder] / name).read_bytes() == b"\x7fELF old"
    cluster.leave(1 - builder)
    cluster.folder().sync_results()
    assert [(folder / name).read_bytes() for folder in folders] == [b"\x7fELF new"] * 2


def test_a_program_that_is_overwritten_under_another_version_is_named_once(cluster):
    write_tree(cluster.enter(1, {"a.py": b"1"}), {"ext.so": b"old"})
    sh(cluster.enter(2, {"a.py": b"2"}), "sleep 0.02; echo new > ext.so")
    assert "ext.so" in cluster.leave(2)
    time.sleep(0.02)
    cluster.enter(3, {"a.py": b"2"})
    assert cluster.leave(3) == ""


@pytest.mark.parametrize("beside_a_server", [False, True])
def test_a_fetched_checkpoint_yields_to_the_hosts_until_the_user_changes_it(cluster, beside_a_server):
    cluster.run(1, {"a.py": b"1"}, {"step": b"10"})
    if beside_a_server:
        cluster.enter(0, {"a.py": b"1"})
    seen = []
    for job, step in (2, b"10"), (2, b"10"), (3, b"10"), (4, b"5"):
        folder = cluster.enter(job, {"a.py": b"2", "step": step})
        seen.append(sh(folder, "n=$(cat step); echo $((n + 10)) > tmp; mv tmp step; echo $n").strip())
        cluster.leave(job)
        cluster.folder().maintain(idle_seconds=0)
    assert seen == ["10", "20", "30", "5"]


def test_a_rewritten_data_file_is_named_once_and_comes_back_when_deleted(cluster):
    cluster.run(1, {"a.py": b"1", "data": b"mine"}, {"data": b"host's"})
    assert cluster.run(2, {"a.py": b"1", "data": b"mine"}) == cluster.shared and "data" in cluster.notes
    assert cluster.run(3, {"a.py": b"1", "data": b"mine"}) == cluster.shared and cluster.notes == ""
    (cluster.shared / "data").unlink()
    assert (cluster.run(4, {"a.py": b"1", "data": b"mine"}) / "data").read_bytes() == b"mine"


def test_a_folder_that_a_running_job_made_outlives_the_snapshot_that_had_it(cluster):
    cluster.enter(1, {"a.py": b"1", "out/.gitkeep": b""})
    sh(own := cluster.enter(2, {"a.py": b"2"}), "mkdir -p out")
    cluster.leave(1)
    assert cluster.run(3, {"a.py": b"3"}) == cluster.shared
    assert read_tree(own) == {"a.py": b"2", "out": None}


def test_a_result_is_deleted_through_the_path_of_an_idle_copy(cluster, copy):
    cluster.leave(2)
    sh(cluster.shared, f"rm {copy}/out/model; rm -r {copy}/out/deep")
    cluster.folder().maintain()
    assert read_tree(cluster.shared / "out") == read_tree(copy / "out") == {}


def test_an_idle_copy_that_is_half_deleted_deletes_no_results(cluster, copy, monkeypatch):
    cluster.leave(2)
    unlink = os.unlink

    def unlink_then_exchange(*arguments, **options):
        unlink(*arguments, **options)
        if options:
            cluster.folder().maintain()

    monkeypatch.setattr(os, "unlink", unlink_then_exchange)
    shutil.rmtree(copy, ignore_errors=True)
    cluster.folder().maintain()
    assert read_tree(cluster.shared / "out") == with_folders({"model": b"old", "deep/log": b"l"})


def test_the_end_of_a_cluster_leaves_results_and_no_copies(cluster, copy):
    write_tree(copy, {"late": b"r"})
    cluster.folder().retire_copies("other-host")
    assert not copy.is_symlink(), "a job on another node may still be saving its work"
    cluster.folder().retire_copies("host")
    assert copy.is_symlink() and (cluster.shared / "late").read_bytes() == b"r"
    assert os.listdir(cluster.root / "workdir-records/trash") == []


def test_a_node_that_is_taken_down_removes_its_copies(tmp_path):
    (node := NodeFolder(f"{tmp_path}/clusters/c-1/node-0")).make()
    cluster = Cluster(Path(node.cluster), Store(node.store))
    cluster.enter(1, {"a.py": b"1"}, holder="node-0-0")
    copy = cluster.enter(2, {"a.py": b"2"}, holder="node-0-0")
    write_tree(copy, {"late": b"r"})
    lifecycle.stop(node, for_good=True, delete_files=False)
    assert copy.is_symlink() and (cluster.shared / "late").read_bytes() == b"r"


def test_a_retry_resumes_from_a_checkpoint_saved_by_rename(cluster, copy):
    seen = []
    for _ in range(3):
        folder = cluster.enter(3, {"a.py": b"3"})
        seen.append(sh(folder, "n=$(cat step || echo 0); echo $((n + 10)) > tmp; mv tmp step; echo $n").strip())
        cluster.leave(3)
    assert seen == ["0", "10", "20"]


def test_one_name_created_on_both_sides_keeps_both_files(cluster, copy):
    write_tree(cluster.shared, {"scores": b"first", "same": b"s"})
    write_tree(copy, {"scores": b"second", "same": b"s"})
    os.utime(cluster.shared / "scores", (1, 1))
    assert "scores.conflict-1" in cluster.leave(2)
    found = {name: it for name, it in read_tree(cluster.shared).items() if name.startswith("s")}
    assert found == {"scores": b"second", "scores.conflict-1": b"first", "same": b"s"}


def test_edited_data_is_a_result_and_edited_code_is_kept_apart(cluster, copy):
    sh(copy, "printf x >> data; printf y >> a.py")
    assert "a.py" in cluster.leave(2)
    assert (cluster.shared / "data").read_bytes() == b"dx" and (cluster.shared / "a.py").read_bytes() == b"1"
    assert (cluster.enter(3, {"a.py": b"2", "data": b"d"}) / "a.py").read_bytes() == b"2"
    cluster.folder().maintain(idle_seconds=0)
    assert read_tree(f"{copy}.kept") == {"a.py": b"2y"}


def test_an_earlier_edit_in_a_copy_arrives_before_a_later_job_starts(cluster, copy):
    time.sleep(0.05)  # Folders that have just changed are always listed again, which would hide the fault.
    cluster.folder().maintain()
    sh(copy, "printf x >> data")
    later = cluster.enter(3, {"a.py": b"1", "data": b"d"})
    assert (later / "data").read_bytes() == b"dx" and "data" in cluster.notes


def test_a_sweep_and_the_next_edit_reuse_one_copy(cluster, copy, store, monkeypatch):
    cluster.leave(2)
    read, reads = store.read, []
    monkeypatch.setattr(store, "read", lambda digest: reads.append(digest) or read(digest))
    assert {cluster.run(job, {"a.py": b"3", "data": b"d"}, submission="sweep") for job in range(3, 9)} == {copy}
    assert reads == [digest_of(b"3")]


def test_deleting_an_idle_copy_or_the_work_folder_deletes_no_results_elsewhere(cluster, copy):
    shutil.rmtree(cluster.shared)
    cluster.leave(2)
    (copy / "a.py").unlink()
    shutil.rmtree(copy / "out")
    cluster.folder().maintain()
    shutil.rmtree(copy)
    cluster.folder().maintain()
    assert (cluster.shared / "out/model").read_bytes() == (copy / "out/model").read_bytes() == b"old"


def test_results_are_shared_where_hard_links_are_refused(cluster, monkeypatch):
    def refuse(*_arguments, **_options):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    write_tree(cluster.enter(1, {"a.py": b"1"}), {"out/model": b"old", "gone": b"g", "log": b"1"})
    sh(cluster.enter(2, {"a.py": b"2"}), "printf new > t; mv t out/model; rm gone; printf 2 >> log; printf n > new")
    assert cluster.leave(2) == ""
    cluster.folder().maintain(idle_seconds=0)
    assert read_tree(cluster.shared) == with_folders({"a.py": b"1", "out/model": b"new", "log": b"12", "new": b"n"})


def test_a_job_that_cannot_use_a_copy_waits_for_the_work_folder(cluster):
    cluster.enter(1, {"a": b"1"})
    assert cluster.run(2, {"a": b"1"}, needs_shared=lambda: "why") == cluster.shared
    with pytest.raises(MustWaitError, match=r"job 1 .* why"):
        cluster.enter(3, {"a": b"2"}, needs_shared=lambda: "why")
    write_tree(cluster.shared, {"a": b"edited"})
    cluster.leave(1)
    assert read_tree(cluster.enter(3, {"a": b"2"}, needs_shared=lambda: "why")) == {"a": b"2"}
    assert read_tree(cluster.root / "job-workdirs/3.kept") == {"a": b"edited"} and "3.kept" in cluster.notes


@pytest.mark.parametrize("mode", [0o555, 0o000])
def test_a_job_runs_after_another_took_the_permissions_away(mode):
    with as_ordinary_user() as home:
        cluster = Cluster(Path(home), Store(f"{home}/store"))
        cluster.run(1, {"a": b"1", "src/b": b"1", "old/c": b"1"}, {"out/model": b"m"})
        for path in ("src", "old", "out", "."):
            os.chmod(cluster.shared / path, mode)
        assert cluster.enter(2, {"a": b"2", "src/b": b"2"}) == cluster.shared
        assert (cluster.shared / "src/b").read_bytes() == b"2" and not (cluster.shared / "old").exists()
        (cluster.shared / "out").chmod(0o555)
        write_tree(cluster.enter(3, {"a": b"3"}), {"out/new": b"n"})
        assert cluster.leave(3) == "" and (cluster.shared / "out/new").read_bytes() == b"n"


DAY = 86400 * 10**9
MAKEFILE = b"app: main.c\n\tcp main.c app; echo built\n"


@pytest.mark.parametrize("beside_a_server", [False, True])
def test_make_rebuilds_exactly_when_the_source_differs(cluster, beside_a_server):
    def make(job, source, mtime_ns):
        folder = cluster.enter(job, {"Makefile": MAKEFILE, "main.c": source}, times={"main.c": mtime_ns})
        # Outputs made within one clock tick of their sources count as stale, which would hide a needless rebuild.
        time.sleep(0.02)
        built = "built" in sh(folder, "make -s")
        assert (folder / "app").read_bytes() == source
        cluster.leave(job)
        return built

    assert make(1, b"1", 10 * DAY) and (cluster.shared / "main.c").stat().st_mtime_ns == 10 * DAY
    if beside_a_server:
        cluster.enter(0, {"Makefile": MAKEFILE, "main.c": b"1"}, times={"main.c": 10 * DAY})
    assert not make(2, b"1", 10 * DAY)
    assert make(3, b"2", 11 * DAY), "the edit was made before the last build ran"
    assert not make(4, b"2", 11 * DAY)
    assert make(5, b"1", 10 * DAY), "the user went back to an older file"
    assert make(6, b"1", time.time_ns()), "the user touched the file"
    assert not make(7, b"1", 10 * DAY)


def test_an_edit_after_the_last_job_keeps_its_time_and_a_touch_is_not_other_code(cluster):
    cluster.run(1, {"a": b"1"}, times={"a": DAY})
    later = time.time_ns() + 10**9
    assert (cluster.enter(2, {"a": b"2"}, times={"a": later}) / "a").stat().st_mtime_ns == later
    assert cluster.enter(3, {"a": b"2"}, times={"a": later + 1}) == cluster.shared
    first, second = (decode_manifest(manifest_of({"a": b"2"}, {"a": it})) for it in (1, 2))
    release_1 = {"entries": [[b"a", "file", 0o644, 1, digest_of(b"2"), b""]], "is_file": False, "mode": 0o755}
    assert content_id(first) == content_id(second) == digest_of(msgspec.msgpack.encode(release_1))


def test_a_folder_of_links_that_release_1_left_is_closed(cluster):
    cluster.run(1, {"a": b"1"}, {"old": b"o"})
    own, records = cluster.root / "job-workdirs/2", cluster.root / "workdir-records"
    write_tree(own, {"a": b"2", "b": b"edited", "old": Link(str(cluster.shared / "old")), "out/new": b"n"})
    placed = [Placed(entry, -1) for entry in decode_manifest(manifest_of({"a": b"2", "b": b"2"})).entries]
    (records / "job-2").write_bytes(msgspec.msgpack.encode({"notes": [], "links": [b"old"], "placed": placed}))
    (records / "holders/2,2,host%2F0").touch()
    assert "Kept in" in cluster.leave(2)
    assert read_tree(cluster.shared) == with_folders({"a": b"1", "old": b"o", "out/new": b"n"})
    assert (own / "b").read_bytes() == b"edited" and (own / "out/new").read_bytes() == b"n"


def test_a_conflict_is_kept_reported_and_fixed_by_fetching_it(cluster):
    cluster.run(1, {"lock.toml": b"1"}, {"lock.toml": b"2"})
    assert cluster.run(2, {"lock.toml": b"1"}) != cluster.shared
    assert "lock.toml" in cluster.notes and "sky cp" in cluster.notes
    assert cluster.run(6, {"lock.toml": b"1"}) != cluster.shared and cluster.notes == ""
    assert cluster.run(3, {"lock.toml": b"1"}, brought=False) == cluster.shared
    assert read_tree(cluster.shared) == {"lock.toml": b"2"}
    assert cluster.run(4, {"lock.toml": b"2"}) == cluster.run(5, {"lock.toml": b"3"}) == cluster.shared


def test_a_fetched_result_outlives_its_local_copy(cluster):
    cluster.run(1, {}, {"model": b"weights"})
    cluster.run(2, {"model": b"weights"})
    cluster.run(3, {})
    assert read_tree(cluster.shared) == {"model": b"weights"}


def test_a_link_in_place_of_a_folder_is_never_followed(cluster, tmp_path):
    cluster.run(1, {"data/x": b"1"})
    (cluster.shared / "data").rename(tmp_path / "scratch")
    (cluster.shared / "data").symlink_to(tmp_path / "scratch")
    assert cluster.run(2, {"data/x": b"2"}, {"data/new": b"n"}) != cluster.shared
    assert cluster.run(3, {}) == cluster.shared
    assert read_tree(tmp_path / "scratch") == {"x": b"1"}


def test_files_are_verified_once_a_submission(cluster):
    cluster.run(1, {"a.py": b"1"}, {"a.py": b"2"}, submission="sweep")
    assert cluster.run(2, {"a.py": b"1"}, submission="sweep") == cluster.shared
    assert cluster.run(3, {"a.py": b"1"}, submission="next") != cluster.shared


def test_a_deleted_shared_folder_is_rebuilt(cluster):
    cluster.run(1, {"a": b"1"})
    shutil.rmtree(cluster.shared)
    assert read_tree(cluster.enter(2, {"a": b"1"}, brought=False)) == {"a": b"1"}


def test_python_never_runs_a_stale_compiled_module(cluster):
    for job in (1, 2, 3, 4, 5):
        if job == 3:
            cluster.enter(0, {"module.py": b"print(2)"})
        path = cluster.enter(job, {"module.py": b"print(%d)" % job}, times={"module.py": DAY})
        assert subprocess.check_output([sys.executable, "-ESc", "import module"], cwd=path) == b"%d\n" % job
        cluster.leave(job)


def test_ranks_on_a_shared_home_use_one_folder(cluster):
    cluster.enter(1, {"a": b"1"}, "one/0")
    with ThreadPoolExecutor(4) as pool:
        (own,) = set(pool.map(lambda holder: cluster.enter(2, {"a": b"2"}, holder), ["one/0", "two,é/1"] * 2))
    assert cluster.folder().holders("two") == [(2, "two,é/1")]
    write_tree(own, {"out": b"r"})
    assert cluster.leave(2, "one/0") == cluster.leave(2, "one/0") == ""
    assert read_tree(own) == {"a": b"2", "out": b"r"}
    cluster.folder().maintain(idle_seconds=0)
    assert not own.is_symlink()
    cluster.leave(2, "two,é/1")
    assert read_tree(cluster.shared) == {"a": b"1", "out": b"r"}


def test_jobs_come_and_go_while_a_copy_is_written(cluster, store, monkeypatch):
    cluster.enter(1, {"a": b"1"})
    read = store.read

    def read_while_job_1_leaves(digest):
        monkeypatch.undo()
        pool.submit(cluster.leave, 1).result(timeout=10)
        return read(digest)

    monkeypatch.setattr(store, "read", read_while_job_1_leaves)
    with ThreadPoolExecutor(1) as pool:
        assert cluster.enter(2, {"a": b"2"}) == cluster.shared
    assert read_tree(cluster.shared) == {"a": b"2"}


def test_a_running_job_keeps_the_files_that_it_shares(cluster):
    cluster.run(1, {}, {"out": b"r"})
    cluster.enter(2, {"a": b"1", "out": b"r"})
    own = cluster.enter(3, {"a": b"2"})
    cluster.leave(2)
    cluster.run(4, {"out": b"edited"})
    assert (own / "out").read_bytes() == b"r"


def test_an_update_killed_at_any_step_leaves_no_trace(tmp_path, store):
    third = {"a": b"3", "d/y": b"3"}
    for step in itertools.count():
        cluster = Cluster(tmp_path / str(step), store)
        cluster.run(1, {"a": b"1", "d/x": b"1", "f": b"1"}, {"out": b"r"})
        second, folder = store_tree(store, {"a": b"2", "d": b"2", "f/g": b"2"}), cluster.folder()
        try:
            with killed_at(step):
                folder.enter(2, "h", second, brought=True, submission="2")
            break
        except Killed:
            assert cluster.enter(3, third) == cluster.shared
            assert read_tree(cluster.shared) == with_folders({**third, "out": b"r"})
    assert step > 10


def test_a_path_into_a_copy_stays_valid_despite_a_kill_at_any_step(tmp_path):
    for step in itertools.count():
        cluster = Cluster(tmp_path / str(step), Store(str(tmp_path / "store")))
        write_tree(cluster.enter(1, {"a": b"1"}), {"model": b"old"})
        own, folder = cluster.enter(2, {"a": b"2"}), cluster.folder()
        sh(own, "mkdir run7; printf r > run7/out; printf new > t; mv t model")
        try:
            with killed_at(step):
                folder.leave(2, "host/0")
                folder.maintain(idle_seconds=0)
            break
        except Killed:
            cluster.leave(2)
            cluster.folder().maintain(idle_seconds=0)
            expected = with_folders({"a": b"1", "model": b"new", "run7/out": b"r"})
            assert read_tree(own) == read_tree(cluster.shared) == expected
    assert step > 8


def test_a_copy_retires_although_the_file_servers_clock_is_ahead(tmp_path):
    cluster = Cluster(tmp_path / "cluster", Store(str(tmp_path / "store")))
    cluster.enter(1, {"a": b"1"})
    own = cluster.enter(2, {"a": b"2"})
    cluster.leave(2)
    (used,) = tmp_path.rglob("used")
    os.utime(used, (used.stat().st_mtime + 60,) * 2)
    cluster.folder().maintain(idle_seconds=0)
    assert read_tree(own) == {"a": b"1"}


def test_the_home_link_is_taken_only_when_free(tmp_path, store):
    first, second = (WorkFolder(str(tmp_path / name), store) for name in ("first", "second"))
    home = str(tmp_path)
    assert first.link_home(home) and first.link_home(home) and not second.link_home(home)
    (tmp_path / "first/ended").touch()
    assert second.link_home(home) and not first.link_home(home)
    shutil.rmtree(tmp_path / "second")
    assert first.link_home(home)
    os.unlink(tmp_path / "sky_workdir")
    os.mkdir(tmp_path / "sky_workdir")
    assert not first.link_home(home)
