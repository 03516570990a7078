"""The machines on which a page's commands run. Each scene is built anew, so that its job ids start at 1.

Every laptop has the files of tests/docs/project and a copy of examples/ in ~/project, where the commands start.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import installed
from tests.agent.buckets.s3 import FakeS3
from tests.agent.frameworks.environments import BUILT, environment
from tests.clusters import GTX_1080, RTX_2080, V100
from tests.containers.images import base_layer, borrowed, layer
from tests.containers.registry import PASSWORD, USERNAME, WHY_NO_REGISTRY, Registry
from tests.docs import wheels
from tests.docs.pages import CHECKOUT
from tests.providers.batch.lsf_site import LsfSite
from tests.providers.batch.slurm_site import Layout, SlurmSite
from tests.providers.kubernetes.site import Kubernetes, why_unavailable
from tests.providers.kubernetes.user import User

PROJECT = Path(__file__).parent / "project"
GPUS = {"gpu1": [GTX_1080, RTX_2080], "gpu2": [V100, V100], "gpu3": [V100, V100]}
OFFLINE_PIP = "[global]\nno-index = true\nfind-links = {}\ndisable-pip-version-check = true\n"
SCENES = {}


class Scene(ExitStack):
    """`names` maps a name that pages show, such as a site's login node, to its counterpart in the test bed."""

    def __init__(self, bed):
        super().__init__()
        self.bed, self.hosts, self.names, self.timeout = bed, [], {}, 240
        self._laptops = {}

    @property
    def laptop(self):
        return self.laptop_of("ubuntu")

    def laptop_of(self, user):
        if user not in self._laptops:
            name = "my-laptop" if user == "ubuntu" else f"laptop-of-{user}"
            self.use_laptop(self.enter_context(self.bed.add_client(name, runs_jobs=not self.hosts)), user)
        return self._laptops[user]

    def use_laptop(self, client, user="ubuntu"):
        self._laptops[user] = client
        client.run(["cp", "-r", PROJECT, "project"])
        client.run(["cp", "-r", CHECKOUT / "examples", "project"])
        client.write("~/.gitconfig", f"[user]\nname = {user}\nemail = {user}@laptop\n")
        python = f'#!/bin/sh\nPYTHONPATH={CHECKOUT} exec {self.bed.python} "$@"\n'
        client.write("/usr/local/bin/python", python, 0o755, user="root")
        _add_variables(client, {"USER": user})

    def add_hosts(self, *names, **options):
        for name in names:
            host = self.enter_context(self.bed.add_host(name, GPUS[name], **options))
            host.write("/etc/pip.conf", OFFLINE_PIP.format(installed.BUILD_WHEELS), user="root")
            self.hosts.append(host)

    def install(self, program):
        """Puts a program of the checkout on the hosts' PATH."""
        script = f'#!/bin/sh\nPATH={program.parent}:$PATH exec {program} "$@"\n'
        for host in self.hosts:
            host.write(f"/usr/local/bin/{program.name}", script, 0o755, user="root")

    def as_real(self, text):
        for shown, real in self.names.items():
            text = text.replace(shown, real)
        return text

    def as_shown(self, text):
        for shown, real in self.names.items():
            text = text.replace(real, shown)
        return text


def _add_variables(client, variables):
    popen = client.popen
    client.popen = lambda command, *, env=None, **options: popen(command, env=variables | (env or {}), **options)


def _scene(build):
    SCENES[build.__name__] = build
    return build


@_scene
def laptop(scene):
    """A laptop with one GPU, and no settings."""
    scene.laptop.set_gpus([RTX_2080])


@_scene
def clone(scene):
    """A machine without sky or a GPU, and a clone of this repository. pip reads downloaded wheels."""
    if not wheels.FOLDER.exists():
        pytest.skip("sky's dependencies are not downloaded; run `python -m tests.docs.wheels`")
    client = scene.enter_context(scene.bed.add_client("my-laptop"))
    scene.use_laptop(client)
    client.run("rm -r /usr/local/bin/sky /usr/local/bin/python /home/ubuntu/project", user="root")
    client.write("/etc/pip.conf", OFFLINE_PIP.format(wheels.FOLDER), user="root")
    for name in subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True).splitlines():
        if (path := CHECKOUT / name).is_file():
            client.write(f"~/project/{name}", path.read_bytes(), path.stat().st_mode & 0o777)
    scene.timeout = 540


@_scene
def hosts(scene, **options):
    """Three hosts that the laptop can log in to, and no settings."""
    if not installed.BUILD_WHEELS.exists():
        pytest.skip("the hosts' wheels are not downloaded; run `python -m tests.installed`, as tests/run does")
    scene.add_hosts(*GPUS, **options)


@_scene
def lab(scene, **options):
    """The same hosts. The cluster `lab` is up on gpu1 and gpu2, and has had no job."""
    hosts(scene, **options)
    scene.laptop.write_config({"ssh": {"lab": {"hosts": ["gpu1", "gpu2"]}}})
    scene.laptop.sky("launch", "-c", "lab")


@_scene
def buckets(scene):
    """`lab`, with FUSE and a stand-in for S3 that holds s3://my-data/train."""
    if not (shutil.which("rclone") and os.path.exists("/dev/fuse")):
        pytest.skip("this machine lacks rclone or FUSE")
    s3 = scene.enter_context(FakeS3(scene.bed))
    s3.put("my-data", {"train/part-0.csv": "1,2\n", "train/part-1.csv": "3,4\n"})
    lab(scene, sshd_options={"SetEnv": " ".join(f"{name}={value}" for name, value in s3.settings.items())})
    for host in scene.hosts:
        # The FUSE device is shared with the real machine, so each host gets a device node of its own.
        host.run("mknod -m 666 /run/fuse c 10 229 && mount --bind /run/fuse /dev/fuse", user="root")
    _add_variables(scene.laptop, s3.env)


@_scene
def containers(scene):
    """`lab`, and a real registry with two small images that have Python. One of them needs a login."""
    if WHY_NO_REGISTRY:
        pytest.skip(WHY_NO_REGISTRY)
    registry = scene.enter_context(Registry(scene.bed.address, login="token"))
    python = borrowed("/usr/bin/python3", os.path.dirname(os.__file__))
    layers = [base_layer(), layer(python | {"usr/bin/python": python["usr/bin/python3"]})]
    scene.names["pytorch/pytorch:2.4.0-cuda12.1-cudnn9-runtime"] = registry.push("public/pytorch:2.4.0", layers)
    scene.names["registry.example.org/team/trainer:1.0"] = registry.push("team/trainer:1.0", layers)
    lab(scene)
    _add_variables(scene.laptop, {"SKYPILOT_DOCKER_USERNAME": USERNAME, "SKYPILOT_DOCKER_PASSWORD": PASSWORD})


@_scene
def notebooks(scene):
    """`lab`, with the real JupyterLab and code-server on its hosts."""
    jupyter, code_server = environment("jupyter") / "bin/jupyter", BUILT / "code-server/bin/code-server"
    if not code_server.exists():
        pytest.skip("code-server is not installed. `tests/run --heavy` installs it with micromamba.")
    lab(scene)
    scene.install(jupyter)
    scene.install(code_server)


@_scene
def frameworks(scene):
    """`lab`, with the real PyTorch, Ray and Open MPI on its hosts' PATH."""
    venv = environment("ml")
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed. `tests/run --heavy` installs it.")
    lab(scene)
    for program in ("python", "torchrun"):
        scene.install(venv / "bin" / program)


@_scene
def slurm(scene):
    """A real Slurm with two nodes of four V100s, as the site `taurus`."""
    layout = Layout(gres="V100", settings="SelectTypeParameters=CR_Core_Memory\nDefMemPerCPU=2048")
    _use_site(scene, scene.enter_context(SlurmSite(scene.bed, layout)))


@_scene
def lsf(scene):
    """The stand-in for LSF with two nodes of four V100s, as the site `ccc`."""
    _use_site(scene, scene.enter_context(LsfSite(scene.bed)))


def _use_site(scene, site):
    scene.hosts += site.nodes
    scene.names["me@login1"] = f"ubuntu@{site.login.name}"
    scene.laptop.write_config(site.config)


@_scene
def kubernetes(scene):
    """A real Kubernetes with two nodes of two H100s, where the user has the namespace `vision` and a claim."""
    if why := why_unavailable():
        pytest.skip(why)
    user = User(scene.enter_context(Kubernetes(scene.bed)), "ada", "vision")
    scene.callback(user.remove)
    user.add_claim("datasets")
    scene.use_laptop(user.laptop)


@_scene
def aws(scene):
    """A laptop with credentials for the stand-in for AWS."""
    from tests.providers.cloud.aws import FakeAws

    scene.enter_context(FakeAws(scene.bed, regions=("us-east-1",))).configure(scene.laptop)


@_scene
def lab_and_aws(scene):
    """Both of those scenes, with one laptop."""
    lab(scene)
    aws(scene)


@_scene
def gcp(scene):
    """A laptop with credentials for the stand-in for GCP."""
    from tests.providers.cloud.gcp import FakeGcp

    cloud = scene.enter_context(FakeGcp(scene.bed))
    cloud.equip(scene.laptop)
    scene.names["sky-node@PROJECT.iam.gserviceaccount.com"] = cloud.service_account


@_scene
def runpod(scene):
    """A laptop with a key for the stand-in for RunPod."""
    from tests.providers.cloud.runpod import FakeRunpod

    scene.enter_context(FakeRunpod(scene.bed)).equip(scene.laptop)
