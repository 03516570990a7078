import os
import shlex
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from sky.model.errors import SkyError
from sky.model.gpus import Inventory
from sky.model.reporter import Reporter
from sky.remote.runtime import install as environment
from sky.remote.runtime.install import choose_python, install_runtime, probe_gpus
from sky.remote.runtime.survey import survey
from tests.remote.runtime.support import Steps, ask, facts_with, mount_tmpfs, survey_from

GPUS = ["NVIDIA GeForce GTX 1080", "NVIDIA GeForce RTX 2080"]
RAY_KEPT_HOME = {
    "HOME": "/tmp",  # With ray_bootstrap_config.yaml in it, Ray asks no cloud for metadata.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "for-this-test",
}
RUN_A_TASK = """
import ray
ray.init(address="127.0.0.1:6400")

@ray.remote
def where():
    import filelock, msgspec, psutil, sky.model.gpus
    return [module.__file__ for module in (filelock, msgspec, psutil, sky.model.gpus)]

group = ray.util.placement_group([{"CPU": 1}])
strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
print(*ray.get(where.options(scheduling_strategy=strategy).remote(), timeout=90))
"""


@pytest.fixture(scope="module")
def installed(bed, client):
    """Two hosts with one home, installed at once."""
    with bed.add_host("twin1", GPUS) as left, bed.add_host("twin2", home=left):
        code = "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        yield left, ask(client, code + "answer(list(Pool().map(install, ['twin1', 'twin2'])))")


def test_hosts_that_share_a_home_are_sent_one_copy(installed):
    _, [(left_python, left_steps), (right_python, right_steps)] = installed
    assert left_python == right_python
    sent = [step.partition(" on ")[0] for step in left_steps + right_steps if step.startswith("Installing")]
    assert sorted(sent) == ["Installing Ray", "Installing sky"]


def test_a_head_starts_and_its_workers_see_the_runtime(installed):
    host, [(python, _), _] = installed
    host.write("/tmp/ray_bootstrap_config.yaml", "{}")
    start = [python.removesuffix("python") + "ray", "start", "--head", "--port=6400", "--num-cpus=1"]
    start += ["--num-gpus=0", '--resources={"TPU": 0}', "--node-ip-address=127.0.0.1", "--no-monitor"]
    start += ["--include-dashboard=false", "--object-store-memory=100000000"]
    host.run(start, env=RAY_KEPT_HOME)
    files = host.run([python, "-I", "-c", RUN_A_TASK], env=RAY_KEPT_HOME).stdout.split()
    assert len(files) == 4
    assert all(file.startswith("/home/ubuntu/.local/share/sky/runtimes/") for file in files)
    assert not list(host.path("~/.local/share/sky/runtimes").glob("*/ray/rllib"))


def test_gpus_are_the_same_with_and_without_a_runtime(client, installed):
    host, [(python, _), _] = installed
    code = "host = connect(Login('twin1')); facts = survey(host, '~/unused')\n"
    code += f"answer([probe_gpus(host, facts), probe_gpus(host, facts, {python!r})])"
    without, with_runtime = ask(client, code)
    assert [gpu["type"] for gpu in without["gpus"]] == ["1080", "2080"]
    assert without == with_runtime
    assert not host.path("~/unused").exists()


@pytest.mark.parametrize("minor", [9, 10])
def test_a_python_too_old_for_the_runtime_still_finds_the_gpus(here, installed, minor, tmp_path, monkeypatch):
    host, [(python, _), _] = installed
    old = [
        *Path.home().glob(f".pyenv/versions/3.{minor}.*/bin/python"),
        *Path("/usr/bin").glob(f"python3.{minor}"),
    ]
    if not old:
        pytest.skip(f"this machine has no Python 3.{minor}")

    expected = msgspec.json.decode(host.run([python, "-I", "-m", "sky.agent.gpus"]).stdout, type=Inventory)
    # The host cannot see this machine's other Pythons, so its nvidia-smi is called from out here.
    inside = ["nsenter", f"--mount={host.path('/etc').parents[1]}/ns/mnt", "/usr/bin/nvidia-smi"]
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\nexec {shlex.join(inside)} "$@"\n')
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert probe_gpus(here, survey(here, python=str(old[0]))).gpus == expected.gpus


def test_no_python_gives_no_answer_about_gpus(here):
    assert probe_gpus(here, facts_with(pythons=())) is None


def test_a_probe_that_cannot_run_is_an_error_and_not_an_empty_host(here):
    with pytest.raises(SkyError, match="gpu1: the GPU probe failed"):
        probe_gpus(here, facts_with(), "/bin/false")


def test_a_disk_that_fills_is_named_and_left_clean(bed, client):
    with bed.add_host("cramped") as host:
        mount_tmpfs(host, "/home/ubuntu/small", "size=400m,nr_inodes=200")
        code = "try: install('cramped', '~/small/sky')\nexcept SkyError as error: answer(str(error))"
        message = ask(client, code)
        assert message.startswith("cramped: could not install Ray in /home/ubuntu/small/sky")
        assert "No space left" in message and "Free some space" in message
        assert survey_from(client, host, "~/small/sky").runtimes == ()
        assert host.run("find ~/small/sky/runtimes -mindepth 1 -type d").stdout == ""


def test_only_what_changed_is_sent_and_nothing_old_is_altered(here, facts_here, tmp_path, monkeypatch):
    def install(transport):
        facts, steps = survey(here, facts_here.root, sys.executable), []
        return install_runtime(transport, facts, choose_python([facts]), Steps(steps.append)), steps

    def run(python, code):
        return here.run([python, "-I", "-c", code])

    package = shutil.copytree(environment._PACKAGE, tmp_path / "source/sky")
    monkeypatch.setattr(environment, "_PACKAGE", str(package))
    old, steps = install(here)
    assert steps == [f"Installing Ray on {facts_here.name}", f"Installing sky on {facts_here.name}"]
    assert install(transport=None) == (old, [])

    (package / "remote/client_only.py").write_text("")
    assert install(transport=None) == (old, [])

    (package / "agent/added.py").write_text("print('new')")
    new, steps = install(here)
    assert steps == [f"Installing sky on {facts_here.name}"]
    assert run(new, "import sky.agent.added").stdout == b"new\n"
    assert "No module named 'sky.agent.added'" in run(old, "import sky.agent.added").stderr
    assert "No module named 'sqlalchemy'" in run(new, "import sqlalchemy").stderr


def test_an_unfit_host_is_refused_before_anything_is_sent(facts_here):
    facts = msgspec.structs.replace(facts_here, name="gpu1", root_executable=False)
    with pytest.raises(SkyError, match=r"gpu1: .* noexec"):
        install_runtime(None, facts, choose_python([facts]), Reporter())
