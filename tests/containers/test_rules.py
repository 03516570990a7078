"""How tasks name images, and what a container gets of the host."""

import os
import subprocess
import sys

import pytest

from sky.agent.containers import gpus
from sky.agent.containers.inside import with_changes
from sky.agent.workdir.view_driver import merge
from sky.common.container_support import parse_support
from sky.model.cluster import Offer
from sky.model.errors import InvalidInputError
from sky.model.gpus import Gpu
from sky.model.images import HostVolume, container_image, full_image_name, parse_image_name, registry_login
from sky.model.resources import Resources
from sky.model.task import Task
from sky.operations.jobs import notices
from sky.task.load import load_task
from sky.task.run_options import read_run_options

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ubuntu", (None, "ubuntu", None, None)),
        ("team/cuda:12.1.1-devel", (None, "team/cuda", "12.1.1-devel", None)),
        ("localhost/a", ("localhost", "a", None, None)),
        ("lab:5000/a/b_c:V1", ("lab:5000", "a/b_c", "V1", None)),
        (f"images.test/a:1@{DIGEST}", ("images.test", "a", "1", DIGEST)),
    ],
)
def test_an_images_name_is_read_as_docker_reads_it(text, expected):
    assert parse_image_name(container_image(load_task(image_id=f"docker:{text}").resources[0])) == expected


@pytest.mark.parametrize("text", ["", "Ubuntu", "a b", "a/../b", "a:", "a@sha256:abc", "a?x=1", "a" * 600])
def test_a_bad_name_is_refused_where_it_was_given(text):
    with pytest.raises(InvalidInputError, match=r"--image-id.*not the name of an image"):
        load_task(image_id=f"docker:{text}")


def test_a_logins_server_holds_an_image_that_names_no_registry():
    variables = {"SKYPILOT_DOCKER_USERNAME": "me", "SKYPILOT_DOCKER_PASSWORD": "hunter2"}
    login = registry_login(variables | {"SKYPILOT_DOCKER_SERVER": "https://images.test/"})
    assert [full_image_name(name, login) for name in ("a/b", "other.test/a")] == ["images.test/a/b", "other.test/a"]
    assert full_image_name("a/b", registry_login(variables)) == "a/b" and "hunter2" not in repr(login)
    with pytest.raises(InvalidInputError, match="needs both"):
        registry_login({"SKYPILOT_DOCKER_USERNAME": "me"})


def run_options(options):
    return read_run_options(Task(config={"docker": {"run_options": options}}))


def test_of_the_run_options_volumes_are_used_and_the_rest_is_named():
    read = run_options(["-v '/my sets:/sets:ro' --shm-size=2g", "--volume=~/a:/a", "--privileged", "--cap-add X"])
    assert read.volumes == (HostVolume("/my sets", "/sets", read_only=True), HostVolume("~/a", "/a"))
    assert read.warnings[0].endswith("no effect: --privileged, --cap-add.")


@pytest.mark.parametrize(
    ("image", "infra", "reason"),
    [
        (None, "ssh/lab", "the task names no docker: image"),
        ("ami-0123", "aws/us-east-1", "the task names no docker: image"),
        ("docker:ubuntu", "kubernetes/lab", "a node there is the image itself"),
        ("docker:ubuntu", "runpod/US", "a node there is the image itself"),
        ("docker:ubuntu", "ssh/lab", None),
        ({"us-east-1": "docker:ubuntu"}, "aws/us-east-1", None),
    ],
)
def test_a_volume_that_no_container_gets_is_named(image, infra, reason):
    task = Task(resources=(Resources(image_id=image),), config={"docker": {"run_options": "-v /a:/a"}})
    offer = Offer(infra=infra, nodes=(), request=task.resources[0])
    said = [*notices.unread_config(task), *notices._unused_at(offer, task)]
    assert [reason in warning for warning in said] == ([True] if reason else [])


@pytest.mark.parametrize("options", [["-v name:/a"], ["-v /a"], ["-v /a:/"], ["-v"], ["'"], [["-v"]], {"a": "b"}])
def test_bad_run_options_are_refused(options):
    with pytest.raises(InvalidInputError, match="run_options"):
        run_options(options)


def test_a_job_gets_the_devices_of_its_own_gpus_and_names_them_by_uuid(tmp_path, monkeypatch):
    for bus, minor in ("01", 1), ("02", 0):
        (tmp_path / bus).write_text(f"Model: \t\t Tesla V100\nGPU UUID: \t GPU-{bus}\nDevice Minor: \t {minor}\n")
    nvidia = ["/dev/nvidia0", "/dev/nvidia1", "/dev/nvidiactl", "/dev/nvidia-uvm"]
    monkeypatch.setattr(gpus, "_NVIDIA_GPUS", f"{tmp_path}/*")
    monkeypatch.setattr(gpus, "_make_nvidia_devices", lambda: None)
    monkeypatch.setattr(gpus, "_devices", lambda patterns: list(nvidia) if "nvidia*" in patterns else [])
    own = gpus.gpu_access([Gpu("GPU-01", "V100", "0")], is_setup=False)
    assert own == (tuple(nvidia[1:]), {b"CUDA_VISIBLE_DEVICES": b"GPU-01"})
    assert gpus.gpu_access([], is_setup=False) == ((), {})
    assert gpus.gpu_access([], is_setup=True) == (tuple(nvidia), {})
    assert gpus.gpu_access([Gpu("MIG-1", "A100-MIG", "MIG-1")], is_setup=False) == (tuple(nvidia), {})


def test_only_the_drivers_own_libraries_are_taken_from_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_cached_folders", list)
    monkeypatch.setattr(gpus, "_DRIVER_FOLDERS", ())
    for name in (
        "stubs/libcuda.so.1",
        "32/libcuda.so.1",
        "lib/libcuda.so.1",
        "lib/libcudart.so.12",
        "lib/libnvidia-ml.so.1",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"\x7fELF\x01" if name.startswith("32") else b"\x7fELF\x02")
    search_path = os.fsencode(":".join(str(tmp_path / name) for name in ("stubs", "32", "lib")))
    found = gpus.find_driver({b"LD_LIBRARY_PATH": search_path}).libraries
    assert sorted(found) == ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"]
    assert {os.path.dirname(path) for path in found.values()} == {str(tmp_path / "lib")}


def test_what_bashrc_exports_yields_to_the_task_and_keeps_what_was_added_to_the_path():
    before = {b"PATH": b"/bin", b"A": b"image"}
    after = {b"PATH": b"/conda:/bin", b"A": b"bashrc", b"B": b"bashrc"}
    job = {b"PATH": b"/shims:/bin", b"A": b"task"}
    changed = with_changes(job, before, after)
    assert changed == {b"PATH": b"/shims:/conda:/bin", b"A": b"task", b"B": b"bashrc"}
    assert with_changes(changed, before, after) == changed  # A shell that enters the job begins with its variables.


def test_a_mount_hides_none_of_the_other_files_at_its_destination(tmp_path):
    for name in ("from/new/a", "from/full/b", "from/empty/c", "to/full/kept"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "to/empty").mkdir()
    targets = [os.path.relpath(target, tmp_path) for _, target in merge(f"{tmp_path}/from", f"{tmp_path}/to")]
    assert targets == ["to/empty", "to/full/b", "to/new"]


def test_a_refusal_names_each_runtime_that_failed_and_the_setting_that_forbids_namespaces():
    report = b"setting kernel.apparmor_restrict_unprivileged_userns=0\nfailed docker permission denied\n"
    why = parse_support(report).why_no_containers()
    assert "docker fails there: permission denied." in why and "\n" not in why
    assert "`echo kernel.apparmor_restrict_unprivileged_userns=0 | sudo tee /etc/sysctl.d/" in why


@pytest.mark.skipif(os.geteuid() != 0, reason="another user would need a user namespace")
@pytest.mark.parametrize(
    "options",
    ["--preserve-env", "-H --preserve-env=A,B", "-u root --preserve-env -n --", "-nE --preserve-groups --user=root"],
)
def test_sudo_takes_its_options_in_any_order_and_leaves_the_commands_alone(options):
    command = ["B=2", "sh", "-c", 'echo "$A $B $0"', "--preserve-env=C"]
    sudo = [sys.executable, "-m", "sky.agent.containers.sudo", *options.split(), *command]
    done = subprocess.run(sudo, env=os.environ | {"A": "1"}, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 2 --preserve-env=C\n", "")
