"""A dialect holds all that differs between batch schedulers, and reports their jobs in common terms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, ClassVar, NamedTuple

from msgspec import Struct

from sky.model.cluster import Login
from sky.model.demand import Capacity
from sky.model.errors import SkyError
from sky.providers.batch.config import AllocationRequest, BatchSettings
from sky.transport.connect import transport_to

TIME_LIMIT = 60
NO_FOLDER = 126
CANNOT_RUN = (NO_FOLDER, 127)  # A shell exits with 127 if it finds no such program.
_GRACE = 5
_TIMED_OUT = (124, 137)
_MARKER = "--sky-command-begins--"
# The input waits on descriptor 3, where a profile that reads cannot take it.
_OUTER = 'exec timeout -k "$1" "$2" bash -l -c "$3" bash "$PATH" "${@:4}" 3<&0 < /dev/null'
_INNER = f'echo {_MARKER}; echo {_MARKER} >&2; PATH=$PATH:$1; cd -- "$2" || exit 126; shift 2; exec "$@" <&3 3<&-'


class NoAnswerError(SkyError):
    """The scheduler did not answer in a way that can be trusted. It may still have acted."""


class SiteReply(NamedTuple):
    """A command's result, without what the login shell itself printed."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return f"{self.stdout}\n{self.stderr}"

    @property
    def lines(self) -> list[str]:
        return [line.strip() for line in self.output.splitlines() if line.strip()]

    @property
    def summary(self) -> str:
        """The last lines of both streams, for a message."""
        return "; ".join(self.lines[-5:]) or f"exit code {self.exit_code}"


class LoginShell:
    def __init__(self, login: Login | None, site_cluster: str | None = None) -> None:
        self.login = login
        self.site_cluster = site_cluster  # The scheduler's commands are for this cluster, or else the local one.

    def __str__(self) -> str:
        return str(self.login or "this machine")

    def run(self, command: Sequence[str], *, stdin: str = "", folder: str = ".", limit: int = TIME_LIMIT) -> SiteReply:
        """After `limit` seconds, the command is ended and NoAnswerError is raised."""
        reply = self._run(
            ["bash", "-c", _OUTER, "bash", str(_GRACE), str(limit), _INNER, folder, *command], stdin, limit
        )
        if reply.exit_code in _TIMED_OUT:
            raise NoAnswerError(f"The scheduler on {self} did not answer within {limit} s. Try again later.")
        if f"{_MARKER}\n" not in reply.stdout:
            raise NoAnswerError(
                f"`bash -l` on {self} ran no command ({reply.summary}). "
                "Make its profile start other programs only in an interactive shell."
            )
        return SiteReply(reply.exit_code, _after_marker(reply.stdout), _after_marker(reply.stderr))

    def in_folder(self, folder: str, script: str, *arguments: str, stdin: str = "") -> SiteReply:
        """Runs a script of our own, which needs no profile."""
        return self._run(["bash", "-c", f'cd -- "$0" || exit 126\n{script}', folder, *arguments], stdin, TIME_LIMIT)

    def _run(self, command: Sequence[str], stdin: str, limit: int) -> SiteReply:
        done = transport_to(self.login).run(command, stdin=stdin.encode(), timeout=limit + 3 * _GRACE)
        return SiteReply(done.exit_code, done.stdout.decode(errors="replace"), done.stderr)


def _after_marker(text: str) -> str:
    return text.rpartition(f"{_MARKER}\n")[2]


class Phase(StrEnum):
    """Of two jobs with one name, the one whose phase comes first here is the cluster."""

    RUNNING = "running"
    SUSPENDED = "suspended"
    UNKNOWN = "unknown"  # The scheduler has lost touch with the job, or names a state that is new to us.
    ENDING = "ending"  # The job's processes are being ended.
    WAITING = "waiting"
    ENDED = "ended"


class BatchJobEnd(StrEnum):
    """How a batch job ended. Each value completes the sentence "Job 7 ..."."""

    FINISHED = "finished"
    FAILED = "failed"
    WALLTIME = "reached its wall time"
    PREEMPTED = "was preempted"
    NODE_FAILURE = "ended in a node failure"
    OUT_OF_MEMORY = "ran out of memory"
    CANCELLED = "was cancelled outside sky"


class BatchJob(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    name: str
    phase: Phase
    reason: str | None = None  # Why the job waits, or its state, in the site's own words.
    ending: BatchJobEnd | None = None  # This is None until the job has ended and the scheduler says how.
    ends_at: float | None = None  # When the job ended or its wall time runs out, by this machine's clock.


class Grant(Struct, frozen=True, kw_only=True):
    """The allocation that this process runs in, as far as its environment tells."""

    job_id: str
    nodes: tuple[Capacity, ...]
    site: str | None = None  # This is the scheduler's own name for the site.


class NodeGroup(Struct, frozen=True, kw_only=True):
    """Nodes of one queue that are alike. A node with two models of GPU is in two groups. A size of 0 is unknown."""

    queue: str | None
    names: str  # The nodes' names, abbreviated.
    model: str | None = None  # The GPU model as the site spells it.
    gpus: int = 0
    cpus: int = 0
    memory_mib: int = 0
    features: tuple[str, ...] = ()


class SiteQueue(Struct, frozen=True, kw_only=True):
    name: str
    is_default: bool = False
    is_restricted: bool = False  # It is hidden, closed or open only to some, or its jobs can be preempted.
    is_exclusive: bool = False  # Its jobs get whole nodes.
    default_minutes: int | None = None
    max_minutes: int | None = None
    max_nodes: int | None = None
    # Each pairs "node", "cpu" or "gpu" with the MiB that a job gets for one by default. The first that applies counts.
    memory_defaults: tuple[tuple[str, int], ...] = ()
    cpu_types: tuple[str, ...] = ()  # These are as `uname -m` prints them.


class SiteFacts(Struct, frozen=True, kw_only=True):
    """What a site says that it has."""

    queues: tuple[SiteQueue, ...] = ()
    nodes: tuple[NodeGroup, ...] = ()
    cluster: str | None = None  # The settings or the user's profile chose this of the site's clusters.


class Dialect(ABC):
    """A method that takes a shell raises NoAnswerError unless the scheduler gave a clear answer."""

    name: ClassVar[str]  # This names the provider, and its section in config.yaml and in a task's `config:`.
    title: ClassVar[str]  # The scheduler's name in messages.
    settings_type: ClassVar[type[BatchSettings]]
    programs: ClassVar[tuple[str, ...]]  # The login node must have these.
    # The template is rendered with `request`, `job_name`, `output_file` and `script_values`. Its directives name the
    # job, append both streams to that file, and forbid a requeue. It then includes batch-prologue.sh.j2, and waits
    # (without `exec`) for `run-node` on each host. In a borrowed allocation, bash runs it in the user's environment.
    template: ClassVar[str]

    @abstractmethod
    def read_options(self, settings: BatchSettings) -> BatchSettings:
        """Checks the extra directives of a site or a task. One that has a field of its own is moved to that field."""

    def skypilot_logins(self) -> dict[str, Login]:
        """The login node of each site that the user has set up for SkyPilot."""
        return {}

    def script_values(self, request: AllocationRequest) -> dict[str, Any]:
        return {}

    def spell_gpu(self, asked: str) -> str | None:
        """Returns the site's likely spelling of a type, which is used until the site has been asked."""
        return asked

    @abstractmethod
    def grant_in(self, environment: Mapping[str, str]) -> Grant | None:
        """Returns the allocation that a process with this environment runs in, or None."""

    @abstractmethod
    def submit(self, shell: LoginShell, script: str, folder: str) -> str:
        """Sends the script once, to run in `folder`, and returns the job's id.

        Raises SubmissionRefusedError only if it is certain that no job was made.
        """

    @abstractmethod
    def list_jobs(self, shell: LoginShell) -> list[BatchJob]:
        """Returns all of the user's jobs, with the ended ones that the scheduler remembers."""

    @abstractmethod
    def cancel(self, shell: LoginShell, job_ids: list[str]) -> None:
        """Asks the scheduler to end these jobs, and need not wait for that. A job that has ended is no error."""

    @abstractmethod
    def end_in_output(self, output: str) -> BatchJobEnd | None:
        """How a job ended, if the scheduler wrote that into its output."""

    @abstractmethod
    def describe_site(self, shell: LoginShell) -> SiteFacts: ...
