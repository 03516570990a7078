"""`sky check --deep`: runs a tiny cluster at an HPC site, and reports what its compute node is like.

The cluster starts as any other does, so whatever would stop a launch stops it too, with the same message.
"""

import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from sky.common.container_support import RUNTIME_NAMES
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotFoundError, SkyError
from sky.model.gpus import describe_gpus
from sky.model.reporter import Meter, Reporter
from sky.model.resources import Accelerator, Autostop, Infra, Resources
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.operations.clusters.allocation import await_allocation
from sky.operations.clusters.launch import launch
from sky.operations.clusters.teardown import down
from sky.operations.jobs.logs import write_log
from sky.protocol.messages import FindRuntime, Follow, RuntimeFound
from sky.providers.base import Diagnosis
from sky.providers.batch.interface import SubmissionRefusedError
from sky.remote.bootstrap import run_script
from sky.remote.session import Session
from sky.state.clusters import remove_cluster
from sky.state.lookup import get_cluster
from sky.task.options import Launching, Queueing

QUEUE_MINUTES = 10
_WALL_SECONDS = 600
_REPORT_SECONDS = 60
_ENOUGH_LOCKED_KIB = 1 << 20
# The job's parent is its supervisor. It keeps its lock, so that the login node can see whether that holds there too.
_REPORT = """
echo "host=$(uname -n)"
echo "cpu=$(uname -m)"
echo "python=$(readlink /proc/$PPID/exe)"
echo "filesystem=$(stat -f -c %T .)"
echo "locked_kib=$(ulimit -l)"
exec 9> probe.lock
echo "lock=$(flock -n 9 2>&1 && echo held)"
echo "end=yes"
sleep 120
"""
# The relay leaves the file port-is-blocked when it has had to go through srun.
_FROM_LOGIN_NODE = """
echo "login_cpu=$(uname -m)"
flock -n -E 75 "${1%/*}/workdir/probe.lock" true; echo "login_lock=$?"
[ -e "$1/port-is-blocked" ] && echo tunnel=yes
true
"""


class _StepsOnly(Reporter):
    """Shows progress, but not the notes about a cluster that the user never asked for."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def step(self, text: str) -> None:
        self._reporter.step(text)

    @contextmanager
    def showing(self, meter: Meter) -> Iterator[Meter]:
        with self._reporter.showing(meter):
            yield meter


def check_compute_node(infra: Infra, reporter: Reporter) -> list[Diagnosis]:
    name, steps = f"sky-check-{os.urandom(3).hex()}", _StepsOnly(reporter)
    lines = []
    try:
        try:
            _launch(name, infra, Accelerator(), steps)
        except SubmissionRefusedError as refusal:
            _launch(name, infra, None, steps)
            lines.append(Diagnosis(str(infra), "GPUs", "warning", f"A job with one GPU is refused. {refusal}"))
        cluster = await_allocation(get_cluster(name), steps, patience=QUEUE_MINUTES * 60)
        if cluster.status == ClusterStatus.UP:
            return lines + [Diagnosis(str(infra), *line) for line in _findings(cluster, _report(cluster))]
        problem = cluster.reason
        if not cluster.status.is_off:
            problem = f"It has not started in {QUEUE_MINUTES} min: {problem}. Name another queue: {infra}/QUEUE."
    except SkyError as error:
        problem = str(error)
    finally:
        with suppress(ClusterNotFoundError):
            remove_cluster(down(name, steps, delete_files=True))
    return [*lines, Diagnosis(str(infra), "test job", "error", " ".join(str(problem).split()))]


def _launch(name: str, infra: Infra, gpu: Accelerator | None, reporter: Reporter) -> None:
    task = Task(run=_REPORT, resources=(Resources(infra=infra, accelerator=gpu, walltime=_WALL_SECONDS),))
    # The allocation ends by itself even if this client is killed.
    launch(
        task, name, Launching(autostop=Autostop(idle_minutes=1, down=True)), Queueing(on_end=""), "sky check", reporter
    )


def _report(cluster: Cluster) -> dict[str, str]:
    deadline = time.monotonic() + _REPORT_SECONDS
    with Session(cluster) as session:
        while True:
            job = write_log(session, Follow(1, until_end=False), log := io.BytesIO(), Reporter())
            if b"end=yes" in log.getvalue():
                break
            if job.status.is_final or time.monotonic() > deadline:
                raise SkyError(f"The cluster started, but its job is {job.status}: {job.reason}")
            time.sleep(0.2)
    text = log.getvalue() + run_script(cluster.nodes[0], "test the lock", _FROM_LOGIN_NODE)
    return dict(line.partition("=")[::2] for line in text.decode(errors="replace").splitlines())


def _findings(
    cluster: Cluster, found: dict[str, str]
) -> Iterator[tuple[str, Literal["ok", "warning", "error"], str, str]]:
    """Yields the subject, level, text and remedy of each finding."""
    head, node, host = cluster.nodes[0], cluster.offer.nodes[0], found["host"]
    yield "shared folder", "ok", f"{host} sees {head.root}, on {found['filesystem']}", ""

    another_root = "Set `root` to a folder on another shared file system."
    if found["lock"] != "held":
        yield "locks", "error", f"{host} cannot lock a file there: {found['lock']}.", another_root
    elif found["login_lock"] != "75":
        yield "locks", "warning", "A lock holds on one host only, so nodes may spoil each other's work.", another_root
    else:
        yield "locks", "ok", f"A lock that {host} takes holds on the login node too", ""

    is_copy = "/copied-python-" in found["python"]
    python = "lacks the login node's Python, and runs a copy" if is_copy else f"runs {found['python']}"
    yield "Python", "ok", f"{host} {python}", ""
    login_cpu = "as on the login node" if found["cpu"] == found["login_cpu"] else "for which sky has a second runtime"
    yield "CPU type", "ok", f"{found['cpu']}, {login_cpu}", ""

    if "tunnel" in found:
        remedy = "Commands go through srun, which is slower. Another `interface` may be open."
        yield "ports", "warning", f"The login node cannot reach ports of {head.address}.", remedy
    else:
        yield "ports", "ok", f"The login node reaches {head.address}", ""
    if node.gpus:
        yield "GPUs", "ok", f"{host} gave the job {describe_gpus(node.gpus)}", ""

    try:
        with Session(cluster) as session:
            runtime = session.call(FindRuntime(), RuntimeFound).runtime
        yield "containers", "ok", f"Containers run in {RUNTIME_NAMES[runtime]}", ""
    except SkyError as error:
        yield "containers", "warning", str(error), ""

    locked = found["locked_kib"]
    if locked.isdecimal() and int(locked) < _ENOUGH_LOCKED_KIB:
        text = f"Jobs may lock only {int(locked) / 1024:g} MiB, too little for NCCL or MPI over InfiniBand."
        yield "locked memory", "warning", text, "Ask the site to make memlock unlimited for jobs."
    else:
        yield "locked memory", "ok", f"{int(locked) >> 20} GiB" if locked.isdecimal() else locked, ""
