"""Hosts that the client's own packages or Python do not fit. Wheels come from tests/prepare_runtime.py."""

import hashlib
import json
import os
import platform
import shutil
import sys
import sysconfig
import tarfile
from pathlib import Path

import msgspec
import pytest

from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpus import Inventory
from sky.model.reporter import Reporter
from sky.remote.runtime import packages as downloads
from sky.remote.runtime.install import choose_python, install_runtime, probe_gpus
from sky.remote.runtime.layer import deliver
from sky.remote.runtime.packages import packages_layer
from sky.remote.runtime.standalone import python_layer
from sky.remote.runtime.survey import survey
from tests.prepare_runtime import OTHER_MACHINE, WHEELS, other_python, receipt
from tests.remote.runtime.support import Steps, facts_with

MINOR = sys.version_info.minor
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


@pytest.fixture
def pip_conf(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))

    def write(wheels):
        (tmp_path / "pip.conf").write_text(f"[install]\nno-index = true\nfind-links = {wheels}\n")

    return write


def need_wheels(minor, machine):
    if not receipt(minor, machine).exists():
        pytest.skip("run `python -m tests.prepare_runtime` to download the wheels")


@pytest.fixture(scope="module")
def python_archive(tmp_path_factory):
    """This machine's interpreter, laid out as python-build-standalone's archives are."""
    path = tmp_path_factory.mktemp("mirror") / "python.tar.gz"
    left_out = {"__pycache__", "site-packages", "test", "idlelib", "EXTERNALLY-MANAGED", "sitecustomize.py"}

    def keep(entry):
        name = os.path.basename(entry.name)
        return None if name in left_out or name.startswith("config-") else entry

    with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
        archive.add(os.path.realpath(sys.executable), f"python/bin/python3.{MINOR}")
        archive.add(sysconfig.get_path("stdlib"), f"python/lib/python3.{MINOR}", filter=keep)
    return path


def test_wheels_are_fetched_for_another_python(here, facts_here, pip_conf):
    if not (other := other_python()):
        pytest.skip("this machine has only one version of Python")
    need_wheels(other.minor, platform.machine())
    pip_conf(WHEELS)
    facts = survey(here, facts_here.root, other.path)
    python = install_runtime(here, facts, choose_python([facts]), Reporter())
    done = here.run([python, "-I", "-c", "import msgspec, sys; print(sys.version_info.minor)"])
    assert int(done.stdout) == other.minor
    assert isinstance(probe_gpus(here, facts, python), Inventory)


def test_wheels_are_fetched_once_for_another_cpu(pip_conf):
    need_wheels(MINOR, OTHER_MACHINE)
    pip_conf(WHEELS)
    layer, steps = packages_layer(facts_with(machine=OTHER_MACHINE), MINOR, "python"), []
    programs = [member.read()[:20] for member in layer.members(Steps(steps.append)) if member.read()[:4] == b"\x7fELF"]
    assert len(programs) > 5
    assert {program[18] for program in programs} == {ELF_MACHINES[OTHER_MACHINE]}
    layer.members(Steps(steps.append))
    assert steps == [f"Downloading Ray for {facts_with().name}"]


def test_a_controller_for_another_cpu_is_not_built_from_a_nodes_packages_alone(pip_conf):
    need_wheels(MINOR, OTHER_MACHINE)
    pip_conf(WHEELS)  # This folder has a node's wheels, and lacks those that only a client needs.
    layer = packages_layer(facts_with(machine=OTHER_MACHINE), MINOR, "python", whole_client=True)
    with pytest.raises(SkyError, match="could not fetch packages"):
        layer.members(Reporter())


def test_missing_wheels_name_the_host_and_the_remedy(here, facts_here, pip_conf, tmp_path):
    pip_conf(tmp_path)
    facts = facts_with(machine=OTHER_MACHINE, root=facts_here.root)
    with pytest.raises(SkyError, match=rf"(?s)gpu1: could not fetch .*{OTHER_MACHINE}.*PIP_FIND_LINKS.*ray=="):
        install_runtime(here, facts, choose_python([facts]), Reporter())
    assert survey(here, facts.root).runtimes == ()


def test_pips_variables_outrank_its_files(tmp_path):
    (tmp_path / "pip.conf").write_text("[global]\nindex_url = file:///a\nfind-links =\n  /b\n  /c\n")
    environment = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf"), "PIP_INDEX_URL": "file:///d"}
    variables = downloads.uv_variables(downloads.pip_settings(environment))
    assert (variables["UV_INDEX_URL"], variables["UV_FIND_LINKS"]) == ("file:///d", "/b,/c")


def test_a_host_without_python_is_sent_the_given_archive(here, facts_here, python_archive, monkeypatch):
    monkeypatch.setenv("SKY_PYTHON_ARCHIVE", str(python_archive))
    facts = msgspec.structs.replace(facts_here, pythons=())
    python = install_runtime(here, facts, choose_python([facts]), Reporter())
    done = here.run([python, "-I", "-c", "import msgspec, sqlite3; print(sqlite3.__file__)"])
    assert done.stdout.decode().startswith(f"{facts.root}/runtimes/python-3.{MINOR}-")

    facts = msgspec.structs.replace(survey(here, facts.root), pythons=())
    assert install_runtime(None, facts, choose_python([facts]), Reporter()) == python
    assert probe_gpus(here, facts) == probe_gpus(here, facts, python)
    with pytest.raises(InvalidInputError, match=f"for {OTHER_MACHINE}, but SKY_PYTHON_ARCHIVE holds"):
        python_layer(facts_with(machine=OTHER_MACHINE), MINOR)


@pytest.mark.parametrize("machine", [platform.machine(), OTHER_MACHINE])
def test_uv_fetches_a_python_for_the_hosts_cpu(here, facts_here, python_archive, tmp_path, monkeypatch, machine):
    download = {
        "name": "cpython",
        "os": "linux",
        "libc": "gnu",
        "arch": {"family": machine, "variant": None},
        "major": 3,
        "minor": MINOR,
        "patch": 1,
        "prerelease": "",
        "variant": None,
        "url": python_archive.as_uri(),
        "sha256": hashlib.sha256(python_archive.read_bytes()).hexdigest(),
    }
    (tmp_path / "downloads.json").write_text(json.dumps({f"cpython-3.{MINOR}.1-linux-{machine}-gnu": download}))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS_JSON_URL", str(tmp_path / "downloads.json"))
    facts = facts_with(machine=machine, root=facts_here.root)
    layer = python_layer(facts, MINOR)
    deliver(here, facts, layer, Reporter())
    top = Path(facts.root, "runtimes", layer.name)
    assert here.run([f"{top}/bin/python3.{MINOR}", "-c", "import sys; print(sys.prefix)"]).stdout == b"%s\n" % top


def test_a_python_that_cannot_be_fetched_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_INSTALL_MIRROR", tmp_path.as_uri())
    monkeypatch.setenv("PATH", str(tmp_path))
    causes = r"uv: .*conda: none of micromamba, mamba and conda"
    with pytest.raises(SkyError, match=rf"(?s)gpu1 has no Python .*{causes}.*SKY_CONDA_CHANNEL.*SKY_PYTHON_ARCHIVE"):
        python_layer(facts_with(), MINOR).members(Reporter())


@pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")
def test_a_named_conda_channel_is_the_only_source(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SKY_CONDA_CHANNEL", (tmp_path / "missing-mirror").as_uri())
    with pytest.raises(SkyError, match=r"(?s)downloaded:\n  micromamba: .*missing-mirror"):
        python_layer(facts_with(), MINOR).members(Reporter())


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "No such file"), (b"text", "not a whole tar"), (bytes(10240), "holds no bin/")],
)
def test_a_bad_archive_is_explained(tmp_path, monkeypatch, content, words):
    if content:
        (tmp_path / "python.tar").write_bytes(content)
    monkeypatch.setenv("SKY_PYTHON_ARCHIVE", str(tmp_path / "python.tar"))
    with pytest.raises(InvalidInputError, match=words):
        choose_python([facts_with(pythons=())])
