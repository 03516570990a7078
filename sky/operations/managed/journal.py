"""What a controller stores: the orders that it is given, and the journals from which it resumes after a restart."""

import base64
import hashlib
import json
import os
import re
import sys
import threading
import time
import zlib
from contextlib import suppress
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct, structs

from sky.common import interruption
from sky.common.atomic import write_private
from sky.common.job_notes import append_notes
from sky.model.cluster import Cluster
from sky.model.demand import demand_of
from sky.model.jobs import NOTES, parse_stream, stream_name, streams_in_order, summarize
from sky.model.managed import ManagedStatus, PipelineTask, Progress
from sky.model.reporter import Reporter
from sky.model.task import GitState, Task
from sky.operations.clusters.info import info_of
from sky.state.lookup import cluster_by_id, find_cluster, get_cluster
from sky.task.options import Queueing

VARIABLE = "SKY_MANAGED_JOB"
RESUME_VARIABLE = "SKY_MANAGED_RESUME"  # A job with this variable only resumes the stored order that it names.
SIZE_LIMIT = 120_000  # The kernel allows a variable 128 KiB.
# These variables can change which hosts and accounts a controller reaches.
_DECISIVE = re.compile(
    r"(AWS|AZURE|CLOUDSDK|DOCKER|GCLOUD|GIT|GOOGLE|KRB5|KUBE|LSB|LSF|R2|RCLONE|RUNPOD|SBATCH|SKY|SLURM|SSL).*"
    r"|.*_(VISIBLE_DEVICES|CA_BUNDLE|PROXY|proxy)|HOME|PATH|SSH_AUTH_SOCK|XDG_(CONFIG|DATA)_HOME"
)


class Order(Struct, frozen=True, kw_only=True):
    """One run of `sky jobs launch`: a managed job, or one for each point of a sweep."""

    token: str  # It tells these jobs apart from those of any other controller.
    tasks: tuple[Task, ...]  # Their local paths are those of the copies on the controller's host.
    folder: str
    may_pay: bool
    max_cost: float | None
    environment: dict[str, str]
    config: str | None  # A controller on another machine gets the client's config.yaml.
    git_states: dict[str, GitState] = {}  # The keys are the copies of the workdirs, which hold no .git.
    overrides: dict[str, Any] = {}  # These settings of `--config` win over config.yaml.
    settings_stamp: str = ""  # It changes with the files that a controller reads only once, such as credentials.
    name: str | None = None
    user: str = ""
    umask: int | None = None  # This is set if the jobs may run on the submitter's machine.
    queueing: Queueing = Queueing()  # Its `after` and `after_any` name managed jobs.

    def fingerprint(self) -> str:
        """Orders share a controller if they agree on everything that a process has only one of."""
        variables = sorted(pair for pair in self.environment.items() if _DECISIVE.fullmatch(pair[0]))
        context = json.dumps([sys.executable, variables, self.overrides, self.settings_stamp], sort_keys=True)
        return hashlib.sha256(context.encode()).hexdigest()[:16]

    def encode(self) -> str:
        # The standard library's JSON carries bytes that are not UTF-8.
        return base64.b64encode(zlib.compress(json.dumps(msgspec.to_builtins(self)).encode())).decode()

    @classmethod
    def decode(cls, text: str) -> "Order":
        return msgspec.convert(json.loads(zlib.decompress(base64.b64decode(text))), cls)


class ControllerFolder:
    """Where the controllers on one cluster keep their files. Empty files there carry requests to them."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.orders = f"{path}/orders"
        self.journals = f"{path}/progress"

    def make(self) -> None:
        for folder in (self.orders, self.journals):
            os.makedirs(folder, exist_ok=True)

    def order(self, first_job: int) -> str:
        return f"{self.orders}/{first_job}"

    def progress(self, job_id: int) -> str:
        return f"{self.journals}/{job_id}"

    def files(self, token: str) -> str:
        return f"{self.path}/files/{token}"

    def lock(self, fingerprint: str) -> str:
        return f"{self.path}/lock-{fingerprint}"

    def new_label(self, first_job: int) -> str:
        return f"{self.path}/new-{first_job}"

    def cancel_label(self, job_id: int | str) -> str:
        return f"{self.path}/cancel-{job_id}"

    def requests(self) -> tuple[list[int], set[int]]:
        """Returns the first jobs of the new orders, and the jobs that are to be cancelled."""
        labels = [name.partition("-") for name in os.listdir(self.path)]
        new, cancelled = ({int(job) for kind, _, job in labels if kind == wanted} for wanted in ("new", "cancel"))
        return sorted(new), cancelled


def read_journal(path: str) -> Progress | None:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        if content := file.read():  # A loss of power can leave a new journal empty.
            return msgspec.json.decode(content, type=Progress)
    return None


class Journal(Reporter):
    """Saves a job's progress, and writes the controller's messages to the job's log."""

    def __init__(self, order: Order, job_id: int, job_folder: str, first_job: int | None = None) -> None:
        self.order, self.job_id, self.first_job = order, job_id, first_job or job_id
        self.cancelled = threading.Event()
        folder = ControllerFolder(order.folder)
        folder.make()
        self._path = folder.progress(job_id)
        self._job_folder = job_folder
        self._last_note = ""
        self._lock = threading.Lock()  # Steps are reported from several threads.
        pipeline = tuple(
            PipelineTask(name=task.name, resources=summarize(tuple(map(demand_of, task.resources)), task.num_nodes))
            for task in order.tasks
        )
        self.state = read_journal(self._path) or Progress(tasks=len(order.tasks), pipeline=pipeline)

    @property
    def clusters(self) -> tuple[str, ...]:
        """The names of the clusters that the job uses, or keeps in reserve."""
        state = self.state
        return (state.cluster, *state.spares) if state.cluster else state.spares

    def cluster_of_job(self) -> Cluster:
        """Returns the cluster that the job was last sent to, which may have ended. Release 1 recorded only its name."""
        state = self.state
        return cluster_by_id(state.cluster_id) if state.cluster_id else get_cluster(str(state.cluster), or_ended=True)

    def open_log(self) -> BinaryIO:
        """Opens the job's last log to add its output. A controller of release 1 began one with each restart."""
        os.makedirs(self._job_folder, exist_ok=True)
        logs = [name for name in streams_in_order(os.listdir(self._job_folder)) if name != NOTES]
        return open(f"{self._job_folder}/{max([*logs, stream_name(1, 0)], key=parse_stream)}", "ab")

    def record(self, *, durably: bool = True, **changes: object) -> None:
        with self._lock:
            before, state = self.state, structs.replace(self.state, **changes)
            if durably and state.cluster and (cluster := find_cluster(state.cluster)):
                state.cluster_info = msgspec.to_builtins(info_of(cluster))
            state.pipeline = _pipeline_after(before, state)
            self.state = state
            # Drafts stay out of the folder of journals, which clients read whole.
            write_private(self._path, msgspec.json.encode(state), durably=durably, drafts=self.order.folder)

    def step(self, text: str) -> None:
        interruption.sleep(0)  # A launch may be cancelled between any two of its steps.
        self.record(reason=text.encode(errors="backslashreplace").decode())

    def note(self, text: str) -> None:
        if text != self._last_note:
            self._last_note = text
            with suppress(OSError):
                os.makedirs(self._job_folder, exist_ok=True)
                line = f"{time.strftime('[%m-%d %H:%M:%S]')} {text}\n"
                with open(f"{self._job_folder}/{NOTES}", "ab") as file:
                    append_notes(self._job_folder, file, line.encode(errors="backslashreplace"))

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")

    def confirm(self, question: str) -> bool:
        return self.order.may_pay


def _pipeline_after(before: Progress, after: Progress) -> tuple[PipelineTask, ...]:
    """Credits a change of the whole job to the task that was current when it happened."""
    if before.task >= len(before.pipeline):
        return before.pipeline
    task = before.pipeline[before.task]
    task = structs.replace(task, recoveries=task.recoveries + after.recoveries - before.recoveries)
    if after.job_on_cluster is not None and after.cluster_info and not after.is_releasing:
        task = structs.replace(task, infra=after.cluster_info["infra"])
    if after.status == ManagedStatus.RUNNING and task.started_at is None:
        task = structs.replace(task, started_at=time.time())
    if after.task > before.task:
        started_at = task.started_at or before.seen_at  # A short task may never have been seen running.
        task = structs.replace(task, status=ManagedStatus.SUCCEEDED, started_at=started_at, ended_at=time.time())
    return (*before.pipeline[: before.task], task, *before.pipeline[before.task + 1 :])
