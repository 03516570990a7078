"""Tests real rclone against the stand-in stores, without a cluster."""

import hashlib
import os
import zipfile
from pathlib import Path

import pytest

from sky.agent.buckets.copy import copy
from sky.agent.buckets.mount import require_deletable
from sky.agent.buckets.rclone import upload
from sky.agent.layout import NodeFolder
from sky.model.buckets import locate
from sky.model.errors import SkyError
from sky.remote.buckets import download, fill, rclone_for
from tests.agent.buckets.gcs import FakeGcs
from tests.meters import Meters

pytestmark = pytest.mark.usefixtures("only_our_stores")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def read(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_an_upload_to_a_bucket_counts_its_bytes(s3, tmp_path):
    seen = Meters()
    fill(locate("s3://counted"), [write(tmp_path / "data", {"a": "x" * 2**21, "b": "y" * 2**20})], {}, reporter=seen)
    assert seen.finished == [("Sending data to s3://counted", 3 * 2**20, 3 * 2**20)]


def test_what_a_host_uploads_the_client_downloads(s3, tmp_path):
    s3.put("logs")
    files = {"1/run.log": "out", "a b: c": "odd"}
    upload(write(tmp_path / "from", files), "s3://logs/c1/")
    download("s3://logs/c1", str(tmp_path / "to"))
    assert read(tmp_path / "to") == files
    with pytest.raises(SkyError, match=r"s3://mistyped.*Check its name"):
        upload(str(tmp_path / "from"), "s3://mistyped")


def test_a_copy_replaces_its_own_files_and_no_others(s3, tmp_path):
    def copy_again():
        copy("s3://versions", str(folder), str(tmp_path), os.environ)

    folder = tmp_path / "data"
    write(folder, {"same": "same", "unrelated": "mine"})
    s3.put("versions", {"same": "same", "d/ours": "1", "edited": "1"})
    copy_again()
    s3.put("versions", {"d/ours": "22"})
    copy_again()
    assert read(folder) == {"same": "same", "unrelated": "mine", "d/ours": "22", "edited": "1"}
    write(folder, {"edited": "my edit"})
    before = read(folder)
    s3.put("versions", {"same": "theirs", "d/ours": "333"})
    with pytest.raises(SkyError, match="Nothing was written") as refusal:
        copy_again()
    assert "data/edited" in str(refusal.value) and "data/same" in str(refusal.value)
    assert read(folder) == before


def test_a_copy_makes_no_head_request_for_each_object(s3, tmp_path):
    s3.put("many", {f"file-{number}": "text" for number in range(20)})
    s3.methods.clear()
    for _ in range(2):
        copy("s3://many", f"{tmp_path}/data", str(tmp_path), os.environ)
    assert len(read(tmp_path / "data")) == 20 and s3.methods.count("HEAD") < 20


def test_one_public_object_needs_no_credentials_and_a_missing_one_is_an_error(s3, tmp_path):
    s3.put("open", {"d/model.pt": "weights"}, public=True)
    variables = {name: value for name, value in os.environ.items() if name not in s3.keys}
    copy("s3://open/d/model.pt", f"{tmp_path}/to/renamed", str(tmp_path), variables)
    copy("s3://open/d/model.pt", f"{tmp_path}/to/into/", str(tmp_path), os.environ)
    assert read(tmp_path / "to") == {"renamed": "weights", "into/model.pt": "weights"}
    with pytest.raises(SkyError, match="nothing is there"):
        copy("s3://open/e", f"{tmp_path}/to", str(tmp_path), os.environ)


def test_cloud_storage_with_a_service_account_and_without(tmp_path, monkeypatch):
    with FakeGcs(tmp_path) as gcs:
        for name, value in gcs.env.items():
            monkeypatch.setenv(name, value)
        write(tmp_path / "from", {"d/a": "1", "d/.git/HEAD": "left out", "b": "2"})
        fill(locate("gs://made"), [f"{tmp_path}/from/d", f"{tmp_path}/from/b"], {})
        copy("gs://made", f"{tmp_path}/to", str(tmp_path), os.environ)
        assert read(tmp_path / "to") == {"d/a": "1", "b": "2"}
        monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
        gcs.buckets["public"] = {"c": b"3"}
        copy("gs://public", f"{tmp_path}/open", str(tmp_path), os.environ)
        assert read(tmp_path / "open") == {"c": "3"}
        with pytest.raises(SkyError, match="GOOGLE_APPLICATION_CREDENTIALS"):
            copy("gs://made", f"{tmp_path}/closed", str(tmp_path), os.environ)


def test_rclone_for_another_platform_is_fetched_and_checked(tmp_path):
    name, release = "rclone-v1.68.2-osx-arm64", tmp_path / "mirror/v1.68.2"
    write(release, {"SHA256SUMS": f"{'0' * 64}  {name}.zip\n"})
    with zipfile.ZipFile(release / f"{name}.zip", "w") as archive:
        archive.writestr(f"{name}/rclone", "program")
    with pytest.raises(SkyError, match=r"checksum.*Install rclone 1\.60 or later on the PATH of gpu1"):
        rclone_for("Darwin", "arm64", "gpu1")
    digest = hashlib.sha256((release / f"{name}.zip").read_bytes()).hexdigest()
    write(release, {"SHA256SUMS": f"{digest}  {name}.zip\n"})
    assert Path(rclone_for("Darwin", "arm64", "gpu1")).read_text() == "program"


def test_a_cluster_with_a_mount_or_an_unsent_write_in_it_is_not_deleted(tmp_path):
    with pytest.raises(SkyError, match="is a mount"):
        require_deletable(NodeFolder("/dev/node-0"))  # /dev/pts is a mount within it.
    write(tmp_path / "c", {"node-1/buckets/k/cache/vfsMeta/f": '{"Dirty": true}'})
    with pytest.raises(SkyError, match="never reached their bucket"):
        require_deletable(NodeFolder(f"{tmp_path}/c/node-0"))
