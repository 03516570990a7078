"""What the hosts of every cloud share: the login key, the boot script, and the checks once they have booted."""

import copy
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

from filelock import FileLock

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, Host, Login, Machine
from sky.model.errors import HostUnreachableError, SkyError
from sky.model.gpu_names import comparable
from sky.model.gpus import Inventory, describe_gpus
from sky.model.host_names import name_hosts
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.providers.cloud.polling import polls
from sky.providers.cloud.provider import Cloud, ProvisionError, machine_of
from sky.remote.bootstrap import examine, install_on, node_of
from sky.remote.parallel import do_each, try_each
from sky.remote.render import RayConfig, render
from sky.remote.runtime.install import probe_gpus
from sky.state import home
from sky.state.clusters import change_cluster
from sky.state.config import read_settings
from sky.transport.connect import transport_to

WATCHDOG_FOLDER = "/var/lib/sky"
_BOOTED_FILE = "/run/sky-booted"  # The boot script writes what went wrong there, a line for each problem.
_BOOT_LIMIT = 900
_SLOW_BOOT_LIMIT = 2400
_POLLS_PER_INSPECTION = 10
_APT_PAUSES = (5, 20, 0)
_DRIVER_SECONDS = 5  # A driver may still be loading when the boot script ends.


def has_key() -> bool:
    return os.path.exists(_key_path())


def public_key() -> str:
    """The public half of the key that logs in to rented hosts. The private half never leaves this machine."""
    import paramiko  # It is slow to load, and only a create needs the key.

    path = _key_path()
    with FileLock(f"{path}.lock"):
        if not os.path.exists(path):
            paramiko.RSAKey.generate(3072).write_private_key_file(f"{path}.new")
            os.replace(f"{path}.new", path)
    return f"ssh-rsa {paramiko.RSAKey.from_private_key_file(path).get_base64()} sky"


def node_config_of(ray_config: RayConfig) -> dict[str, Any]:
    """A copy of the part of the Ray cluster YAML that describes a node in the cloud's own terms."""
    node_type = ray_config.data["available_node_types"][ray_config.data["head_node_type"]]
    node_config: dict[str, Any] = copy.deepcopy(node_type["node_config"])
    return node_config


def boot_script(
    cluster: Cluster, user: str, delete_command: str = "", notice_command: str = "", *, install_driver: bool = False
) -> str:
    """The script that a host runs as root at every boot.

    Both commands are shell text. `delete_command` deletes the host that runs it, and `notice_command` succeeds once
    a spot host has a preemption notice.
    """
    return render(
        "cloud-boot.sh.j2",
        user=user,
        delete_command=delete_command,
        notice_command=notice_command if cluster.offer.request.use_spot else "",
        install_driver=install_driver,
        **boot_values(cluster),
    )


def boot_values(cluster: Cluster) -> dict[str, Any]:
    """The values that every boot script's template takes."""
    seconds = min(read_settings().boot_deadline_minutes * 60, cluster.affordable_seconds or math.inf)
    return {
        "folder": WATCHDOG_FOLDER,
        "booted_file": _BOOTED_FILE,
        "boot_seconds": int(seconds),
        "apt_pauses": _APT_PAUSES,
    }


def rented_host(
    *,
    instance_id: str,
    user: str,
    address: str,
    private_address: str | None,
    proxy_jump: str | None = None,
    port: int | None = None,
) -> Host:
    login = Login(address, user, port, identity_file=_key_path(), proxy_jump=proxy_jump, host_key_alias=instance_id)
    return Host(login=login, address=private_address, watchdog_file=f"{WATCHDOG_FOLDER}/deadline", may_sudo=True)


def boot_limit(machine: Machine) -> float:
    """Bare metal tests its hardware for up to 20 minutes, and a machine with many GPUs takes nearly as long."""
    return _SLOW_BOOT_LIMIT if "metal" in machine.instance_type or machine.gpu_count >= 8 else _BOOT_LIMIT


def await_boot(cloud: Cloud, cluster: Cluster, hosts: Sequence[Host], reporter: Reporter) -> None:
    """Returns once every host has run its boot script, and has the GPUs of the offer."""
    machine = machine_of(cluster.offer)
    reporter.step(f"Waiting for {name_hosts(hosts)} to boot")
    for problem in dict.fromkeys(_await_boot_scripts(cloud, cluster, hosts, reporter)):
        reporter.warn(f"On {cluster.name}, {problem}")
    if machine.gpu:
        reporter.step(f"Checking the GPUs of {name_hosts(hosts)}")
        for host, found in zip(hosts, do_each(lambda host: _probe(host, machine, reporter), hosts), strict=True):
            if not _has_gpus_of(machine, found):
                if cluster.has_been_up and not cloud.start_moves_nodes:
                    _record_nodes(cluster, hosts, reporter)
                raise _wrong_gpus_error(cloud, cluster, host, found)


def _await_boot_scripts(cloud: Cloud, cluster: Cluster, hosts: Sequence[Host], reporter: Reporter) -> list[str]:
    """Returns the problems that the scripts met."""
    limit, waiting = boot_limit(machine_of(cluster.offer)), list(hosts)
    problems: list[str] = []
    for number, _ in enumerate(polls(limit, pauses(0.25, 3, factor=1.3)), start=1):
        results = try_each(_boot_problems, waiting)
        problems += (line for result in results if isinstance(result, list) for line in result)
        errors = {host: result for host, result in zip(waiting, results, strict=True) if isinstance(result, SkyError)}
        if not (waiting := list(errors)):
            return problems
        if len(hosts) > 1:
            reporter.progress(f"{len(hosts) - len(waiting)} of {len(hosts)} ready")
        if number % _POLLS_PER_INSPECTION == 0 and (error := _boot_error(cloud, cluster)):
            raise error
    message = f"A node was not ready {limit // 60:g} minutes after it started. {errors[waiting[0]]}"
    if limit == _SLOW_BOOT_LIMIT or len(waiting) < len(hosts):
        raise ProvisionError(message)  # The network may be in order, so other machines are worth a try.
    raise HostUnreachableError(message)


def _boot_problems(host: Host) -> list[str]:
    done = transport_to(host.login).run(["cat", _BOOTED_FILE])
    if done.exit_code != 0:
        raise SkyError(f"{host} has not finished its boot script; the image must run cloud-init or an equivalent.")
    return done.stdout.decode(errors="replace").splitlines()


def _boot_error(cloud: Cloud, cluster: Cluster) -> ProvisionError | None:
    """Asks the cloud whether nodes that do not answer yet still can."""
    with suppress(SkyError):
        if (observed := cloud.inspect(cluster)).status != ClusterStatus.UP:
            why = observed.reason or f"they are {observed.status}"
            return ProvisionError(f"The nodes did not finish booting: {why}.", "zone")
        if failure := cloud.boot_failure(cluster):
            return ProvisionError(f"A node cannot boot: {failure}", any_machine=True)
    return None


def _probe(host: Host, machine: Machine, reporter: Reporter) -> Inventory:
    transport, facts = transport_to(host.login), examine(host, Reporter())
    for _ in polls(_DRIVER_SECONDS, repeat(3)):
        found = probe_gpus(transport, facts) or probe_gpus(transport, facts, install_on([host], [facts], reporter)[0])
        if _has_gpus_of(machine, found):
            break
    return found


def _has_gpus_of(machine: Machine, found: Inventory) -> bool:
    # A catalog and a driver may spell a model a little differently, as A10 and A10G, or B200 and GB200.
    sold, models = comparable(machine.gpu or ""), [comparable(gpu.type) for gpu in found.gpus]
    return not found.problems and sum(sold in model or model in sold for model in models) >= machine.gpu_count


def _record_nodes(cluster: Cluster, hosts: Sequence[Host], reporter: Reporter) -> None:
    """Lets the user reach the files and logs on hosts where no cluster can start."""
    facts = do_each(lambda host: examine(host, Reporter()), hosts)
    parts = zip(hosts, facts, install_on(hosts, facts, reporter), strict=True)
    change_cluster(cluster, nodes=tuple(node_of(cluster, index, *each) for index, each in enumerate(parts)))


def _wrong_gpus_error(cloud: Cloud, cluster: Cluster, host: Host, found: Inventory) -> ProvisionError:
    machine = machine_of(cluster.offer)
    cause = " ".join(found.problems).rstrip(".") or f"it has {describe_gpus(found.gpus)}"
    message = f"{host} should have {machine.gpu_count}x {machine.gpu} in working order, but {cause}."
    if cluster.has_been_up and not cloud.start_moves_nodes:
        name = cluster.name
        return ProvisionError(
            f"{message} It is tied to one machine, whose GPUs others may have rented while it was stopped. "
            f"It stays on until its boot deadline, so that `sky cp` and `sky ssh {name}` can reach its files. "
            f"To try for the GPUs again, run `sky stop {name}`, and later `sky start {name}`."
        )
    if cluster.has_been_up:
        return ProvisionError(
            f"{message} `sky stop {cluster.name}` and `sky start {cluster.name}` move it to other hardware. "
            f"To repair its driver or copy files, log in with `ssh -i {_key_path()} {host}`."
        )
    if 0 < len(found.gpus) < machine.gpu_count:  # The driver works, so the fault is in this one machine.
        return ProvisionError(message, "zone")
    return ProvisionError(f"{message} Set image_id to an image whose driver supports that GPU.", same_gpu=True)


def _key_path() -> str:
    return f"{home.folder('keys')}/cloud"
