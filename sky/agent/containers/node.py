"""The keeper's part: chooses the host's runtime, plans a rank's container, and clears up after it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from sky.agent.containers.gpus import find_driver, gpu_access
from sky.agent.containers.layers import container_folder, layer_path, own_variant
from sky.agent.containers.plan import HELD_PREFIX, PLAN_FILE, TOOLS, ContainerPlan
from sky.agent.containers.records import record_use
from sky.agent.containers.runtimes import remove_docker_containers
from sky.agent.containers.tools import Tools, make_tools
from sky.agent.layout import NodeFolder
from sky.agent.messages import Prepare, RankId
from sky.agent.processes import owner_label
from sky.agent.workdir import disk
from sky.common.atomic import write_private
from sky.common.container_support import PROBE_SECONDS, parse_support, probe_command, probe_script
from sky.model.errors import SkyError
from sky.model.gpus import Gpu
from sky.model.images import ContainerRuntime, HostVolume, JobContainer
from sky.model.jobs import SETUP_ATTEMPT
from sky.protocol.node_config import NodeConfig

_DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROXY_VARIABLES = (b"http_proxy", b"https_proxy", b"no_proxy", b"all_proxy")
_NETWORK_FILES = ("/etc/hosts", "/etc/resolv.conf")
_TOOLS_SECONDS = 60  # A new driver is noticed after this long.


class ContainerVariables(NamedTuple):
    base: dict[bytes, bytes]  # The task's variables are added to these.
    gpus: dict[bytes, bytes]  # These name the rank's GPUs as the container must.


class Containers:
    def __init__(self, node: NodeFolder, config: NodeConfig) -> None:
        self._node, self._config = node, config
        self._lock = threading.Lock()
        self._runtime: ContainerRuntime | None = None
        self._tools: tuple[float, Tools] | None = None

    def runtime(self, login: dict[bytes, bytes]) -> ContainerRuntime:
        """Returns how this host runs containers, or raises with the remedy. Only a success is remembered."""
        with self._lock:
            if self._runtime is None:
                command = probe_command(self._node.root, self._config.container_runtime or "any")
                try:
                    done = subprocess.run(
                        command, input=probe_script(), env=login, capture_output=True, timeout=PROBE_SECONDS
                    )
                except subprocess.TimeoutExpired:
                    raise SkyError("This host's container runtime hangs. Set `container_runtime` to another.") from None
                support = parse_support(done.stdout)
                if support.runtime is None:
                    name = self._config.host_name or "This machine"
                    raise SkyError(f"{name} {support.why_no_containers()}")
                self._runtime = support.runtime
            return self._runtime

    def _variables(self, container: JobContainer, login: dict[bytes, bytes]) -> dict[bytes, bytes]:
        """Returns what takes the place of the login environment: the image's ENV, the driver and the host's proxy."""
        pairs = (os.fsencode(entry).partition(b"=") for entry in own_variant(container.image).env)
        variables = {name: value for name, value in login.items() if name.lower() in _PROXY_VARIABLES}
        variables |= {name: value for name, _, value in pairs if name}
        variables[b"PATH"] = variables.get(b"PATH", _DEFAULT_PATH) + f":{TOOLS}/bin".encode()
        if self._current_tools(login).driver:
            folders = filter(None, (variables.get(b"LD_LIBRARY_PATH"), f"{TOOLS}/lib".encode()))
            variables[b"LD_LIBRARY_PATH"] = b":".join(folders)
        return variables

    def plan(
        self,
        request: Prepare,
        gpus: Sequence[Gpu],
        login: dict[bytes, bytes],
        *,
        mounts: Sequence[HostVolume],
        code_binds: Sequence[tuple[str, str]],
        bucket_copies: str,
    ) -> ContainerVariables:
        """Writes the plan of a rank's container, which its launcher reads."""
        node, container, is_setup = self._node, request.spec.container, request.rank.attempt == SETUP_ATTEMPT
        assert container is not None
        if self._config.index:
            record_use(node, container)
        variant, tools = own_variant(container.image), self._current_tools(login)
        access = gpu_access(gpus, is_setup=is_setup)
        shared = ("/tmp", node.run, node.cluster, *filter(os.path.exists, (f"{node.root}/volumes", *_NETWORK_FILES)))
        volumes = [*(HostVolume(os.path.realpath(path), path) for path in shared), *tools.volumes, *container.volumes]
        volumes += [HostVolume(source, target) for source, target in code_binds]
        plan = ContainerPlan(
            runtime=self.runtime(login),
            label=owner_label(self._config, request.rank),
            image=container.image.name,
            folder=container_folder(node, variant),
            layers=tuple(layer_path(node.root, layer.digest) for layer in variant.layers),
            user=variant.user,
            image_variables=self._variables(container, login),
            host_variables=login,
            volumes=tuple(HostVolume(os.path.expanduser(one.source), one.target, one.read_only) for one in volumes),
            mounts=tuple(mounts),
            devices=access.devices,
            work_folder=node.work_folder,
            python=tools.python,
            driver=tools.driver,
            is_setup=is_setup,
            bucket_copies=bucket_copies,
        )
        folder = _rank_folder(node, request.rank)
        os.makedirs(folder, mode=0o700, exist_ok=True)
        write_private(f"{folder}/{PLAN_FILE}", msgpack.encode(plan), durably=False)
        return ContainerVariables(plan.image_variables, access.variables)

    def _current_tools(self, login: dict[bytes, bytes]) -> Tools:
        if self._tools is None or time.monotonic() - self._tools[0] > _TOOLS_SECONDS:
            self._tools = time.monotonic(), make_tools(f"{self._node.path}/container-tools", find_driver(login))
        return self._tools[1]


def has_container(node: NodeFolder, rank: RankId) -> bool:
    return os.path.isdir(_rank_folder(node, rank))


def in_container(node: NodeFolder, rank: RankId, command: Sequence[bytes]) -> tuple[bytes, ...]:
    launcher = (sys.executable, "-I", "-m", "sky.agent.containers", _rank_folder(node, rank))
    return (*map(os.fsencode, launcher), *command)


def for_launcher(variables: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Renames the loader's variables, which name the image's libraries. The launcher changes them back."""
    return {HELD_PREFIX + name if name.startswith(b"LD_") else name: value for name, value in variables.items()}


def remove_container(node: NodeFolder, rank: RankId) -> None:
    """Removes what a rank's container left running. Its root folder stays for later jobs."""
    if has_container(node, rank):
        with suppress(OSError, DecodeError):
            plan = msgpack.decode(disk.read(f"{_rank_folder(node, rank)}/{PLAN_FILE}"), type=ContainerPlan)
            if plan.runtime == "docker":
                remove_docker_containers(plan)
        disk.remove_tree(_rank_folder(node, rank))


def _rank_folder(node: NodeFolder, rank: RankId) -> str:
    return f"{node.run}/c{rank}"  # The name is short, since Podman makes sockets below it.
