"""The files that hold the ranks' scripts, which a sweep's points share."""

import errno
import os
from pathlib import Path

import pytest

from sky.agent.worker.rank_scripts import RankScripts


def test_the_points_of_a_sweep_share_one_file(tmp_path):
    scripts, paths = RankScripts(), [tmp_path / name for name in "abcd"]
    for path, sweep in zip(paths, ("s", "s", "t", None), strict=True):
        scripts.write(str(path), b"train", sweep)
    assert [path.read_bytes() for path in paths] == [b"train"] * 4
    assert [path.stat().st_nlink for path in paths] == [2, 2, 1, 1]


def test_a_script_that_compares_its_age_with_bashrc_is_not_shared(tmp_path):
    scripts = RankScripts()
    for name in "ab":
        scripts.write(str(tmp_path / name), b"source ~/.bashrc", "s")
    assert not os.path.samefile(tmp_path / "a", tmp_path / "b")


def test_no_point_gets_a_script_that_a_full_disk_left_empty(tmp_path, monkeypatch):
    def on_a_full_disk(path, _):
        Path(path).touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    scripts = RankScripts()
    scripts.write(str(tmp_path / "first"), b"train", "s")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("builtins.open", on_a_full_disk)
        scripts.write(str(tmp_path / "first"), b"train", "s")  # A rank that was postponed is prepared again.
    scripts.write(str(tmp_path / "second"), b"train", "s")
    assert (tmp_path / "second").read_bytes() == b"train"
