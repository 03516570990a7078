"""Runs real bash, pip and uv with the PATH that a job gets. The system's Python must be externally managed."""

import os
import shutil
import subprocess
import sys
import zipfile
from glob import glob

import pytest

from sky.agent.layout import NodeFolder
from sky.agent.shims.cluster_python import ClusterPython
from sky.agent.worker.bashrc import with_working_bashrc
from sky.model.reporter import Reporter
from sky.model.task import Task, run_script
from sky.remote.runtime.survey import survey
from sky.remote.runtime.tools import tools_layer
from sky.transport.connect import transport_to

MICROMAMBA = shutil.which("micromamba")
WHERE = "-c 'import sys; print(sys.executable)'"
GUARDED_BASHRC = "case $- in *i*) ;; *) return;; esac\n"
is_managed = pytest.mark.skipif(
    not glob("/usr/lib/python3*/EXTERNALLY-MANAGED"), reason="pip may install into the system's Python"
)


def make_wheel(folder, name="greeting"):
    """Makes a wheel with a module and a command of that name, and returns its path."""
    path, info = folder / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
    files = {
        f"{name}.py": f"def main(): print('hello from {name}')",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD")))
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKY_HOME", str(root))
        layer = tools_layer(survey(transport_to(None)))
        for member in layer.members(Reporter()):
            path = root / "runtimes" / layer.name / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(member.read())
            path.chmod(0o700)
    return root


@pytest.fixture
def job(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    python = ClusterPython(NodeFolder(f"{root}/clusters/{tmp_path.name}/node-0"))
    make_wheel(tmp_path)

    def run(script, path="/usr/bin:/bin", may_install=False, check=True):
        variables = {"PATH": path, "HOME": str(tmp_path), "PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
        variables = {name.encode(): value.encode() for name, value in variables.items()}
        (tmp_path / "script").write_bytes(with_working_bashrc(os.fsencode(script)))
        environment = python.add_to(variables, may_install=may_install)
        done = subprocess.run(
            ["bash", tmp_path / "script"], env=environment, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.splitlines() if check else done

    return run


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)


def test_a_job_that_installs_nothing_keeps_the_systems_python(job):
    assert job(f"command -v python3; python3 {WHERE}")[:2] == ["/usr/bin/python3"] * 2
    assert os.path.samefile(job(f"python {WHERE}")[0], "/usr/bin/python3")


@is_managed
@pytest.mark.parametrize(
    "install", ["pip install", "python -m pip install", "uv pip install", "uv pip install --system"]
)
def test_what_one_job_installs_serves_the_next(job, install):
    job(f"{install} -q ./greeting-*.whl")
    use = "-c 'import greeting; greeting.main()'"
    assert job(f"python {use}; python3 {use}; greeting") == ["hello from greeting"] * 3
    assert job("python -c 'import msgspec, sky'", check=False).returncode == 1
    assert job(f"/usr/bin/python3 {use}", check=False).returncode == 1


@is_managed
def test_the_environment_is_the_same_interpreter_with_the_users_packages(job, tmp_path):
    [packages] = job("python3 -m site --user-site")
    os.makedirs(packages)
    open(f"{packages}/mine.py", "w").close()
    [python] = job(f"python3 -c 'import mine, pip' && python3 {WHERE}", may_install=True)
    assert "/clusters/" in python and os.path.samefile(python, "/usr/bin/python3")


@pytest.mark.parametrize("name", ["python", "uv"])
def test_the_users_own_program_comes_first_wherever_it_is_on_the_path(job, tmp_path, name):
    if os.path.exists(f"/usr/bin/{name}"):
        pytest.skip(f"the system has its own {name}")
    program(tmp_path / "own" / name, "echo own")
    assert job(f"PATH=$PATH:~/own; {name}") == ["own"]
    for path in (f"{tmp_path}/own:/usr/bin:/bin", f"/usr/bin:/bin:{tmp_path}/own"):
        assert job(name, path, may_install=True) == ["own"]


@is_managed
def test_pip_installs_into_an_active_environment_that_has_no_pip(job, tmp_path):
    job("uv venv -q --python /usr/bin/python3 v && . v/bin/activate && pip install -q ./greeting-*.whl")
    assert (tmp_path / "v/bin/greeting").exists()
    assert job("greeting", check=False).returncode == 127


def test_a_host_with_no_python_gets_the_runtimes(job, tmp_path):
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/bash").symlink_to("/bin/bash")
    found = job(f"python {WHERE}; python3 {WHERE}", f"{tmp_path}/bare")
    assert len(found) == 2 and all(os.path.samefile(python, sys.executable) for python in found)


def test_the_additions_do_not_pile_up_when_a_job_submits_a_job(job):
    [path] = job("echo $PATH")
    assert job("echo $PATH", path) == [path]


@pytest.mark.parametrize("guard", [GUARDED_BASHRC, '[ -z "$PS1" ] && return\n'])
@pytest.mark.parametrize("source", ["source ~/.bashrc", '. "$HOME/.bashrc"', "f() { . ~/.profile; }; f"])
def test_a_script_gets_what_it_has_appended_to_bashrc(job, tmp_path, guard, source):
    (tmp_path / ".bashrc").write_text(guard + "echo noise\nnvm() { echo function; }\n")
    (tmp_path / ".profile").write_text(". ~/.bashrc\n")
    program(tmp_path / "my tools/tool", "echo found")
    append = """echo 'export PATH="$HOME/my tools:$PATH"' >> ~/.bashrc"""
    assert job(f"set -ex; {append}\n{source}\ntool; nvm; echo $LINENO") == ["found", "function", "3"]


def test_an_unchanged_bashrc_does_not_undo_what_the_script_has_set(job, tmp_path):
    (tmp_path / ".bashrc").write_text(GUARDED_BASHRC + "export CHOSEN=base\n")
    os.utime(tmp_path / ".bashrc", (1, 1))
    assert job("export CHOSEN=mine; source ~/.bashrc; false || echo $? $CHOSEN") == ["1 mine"]


def test_a_bashrc_that_starts_another_shell_does_not_end_the_job(job, tmp_path):
    (tmp_path / ".bashrc").write_text(GUARDED_BASHRC)
    assert job("echo 'exec sh' >> ~/.bashrc; source ~/.bashrc; echo alive") == ["alive"]


@pytest.mark.skipif(not MICROMAMBA, reason="micromamba is missing")
@pytest.mark.parametrize("place", ["on-path", ".local/bin"])
def test_conda_activates_an_environment_of_micromamba(job, tmp_path, place):
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / "micromamba").symlink_to(MICROMAMBA)
    path = f"{tmp_path}/on-path:/usr/bin:/bin"
    job(f"~/{place}/micromamba create --yes --offline --quiet --name ml")
    [prefix] = job(run_script(Task(conda="ml", run="echo $CONDA_PREFIX")), path)
    assert prefix.endswith("/envs/ml")
    failed = job(run_script(Task(conda="absent", run="echo ran")), path, check=False)
    assert failed.returncode == 1 and "`conda` cannot be activated" in failed.stderr and not failed.stdout
