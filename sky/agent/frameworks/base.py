"""The interface that every framework implements, and the JobNode through which it starts services and reaches ranks."""

import hmac
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

import psutil
from msgspec import json

from sky.agent.frameworks.plan import LOOPBACK, RankPlan, log_tail, reserve_port
from sky.agent.messages import Rendezvous
from sky.agent.outcomes import describe_exit
from sky.model.errors import SkyError
from sky.model.task import FrameworkSettings

Wait = Callable[[Callable[[], bool]], None]  # It returns once the condition holds.
Argv = Sequence[str | bytes]
Variables = Mapping[str, str | None]  # None removes a variable.
T = TypeVar("T")
S = TypeVar("S", bound=FrameworkSettings)

_DUMP = b'\nenv -0 >"$0"'
_SHELL_STATE = ("PWD", "OLDPWD", "SHLVL", "_")
_FIND_MODULE = (
    "import importlib.util, sys; spec = importlib.util.find_spec(sys.argv[1]); print(spec and spec.origin or '')"
)
_LONGEST_PAUSE = 0.1
_WAIT_TO_BE_STOPPED = 60
_SHOWN_LINES = 30
_GREETING_SECONDS = 10
_PROOF_SIZE = 64


class Framework(ABC, Generic[S]):
    """Each rank has an instance. To fail the job, it raises SkyError with words that can follow "rank 1 "."""

    runs_on_every_rank = False  # Otherwise `run` executes on rank 0 alone.

    def __init__(self, node: "JobNode", settings: S) -> None:
        self.node, self.settings = node, settings

    @abstractmethod
    def check(self) -> None:
        """Nothing starts on any rank until this has passed on all."""

    @abstractmethod
    def start(self) -> Variables:
        """Starts this rank's services and waits until they are ready. Returns the variables for `run`.

        `run` begins when this has returned on every rank.
        """

    def explain(self, log_tail: str) -> str | None:
        """Returns words to add to a failure's cause, if the log shows a known failure of this framework."""
        return None


class Service:
    """A background process of a framework, such as a Spark worker."""

    def __init__(
        self, name: str, argv: Argv, environment: Mapping[str, str], log: str | None, may_finish: bool, patience: float
    ) -> None:
        self.name, self.log, self.may_finish, self._patience = name, log, may_finish, patience
        self._died_at: float | None = None
        output = None if log is None else os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            self.process = subprocess.Popen(
                argv, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
            )
        except OSError as error:
            raise SkyError(f"could not start {name}: {error}") from None
        finally:
            if output is not None:
                os.close(output)

    def output(self) -> str:
        """Returns the end of what the service has printed, if it has a log of its own."""
        return log_tail(self.log) if self.log else ""

    def show_output(self) -> None:
        """Copies the end of the service's log to the job's log, since the service's is removed with the job."""
        if lines := self.output().splitlines()[-_SHOWN_LINES:]:
            print(f"sky: the last output of {self.name}:", *lines, sep="\n", file=sys.stderr, flush=True)

    def require_alive(self, *, patiently: bool) -> None:
        code = self.process.poll()
        if code is None or (code == 0 and self.may_finish):
            return
        self._died_at = self._died_at or time.monotonic()
        if not patiently or time.monotonic() >= self._died_at + self._patience:
            self.show_output()
            raise SkyError(f"lost {self.name}, which {describe_exit(code)}; see the job's log")


class JobNode:
    """One rank of a job, as a framework sees it."""

    def __init__(self, plan: RankPlan, folder: str) -> None:
        self._plan = plan
        self.cluster_name, self.job_id, self.node_index = plan.cluster_name, plan.job_id, plan.node_index
        self.rank, self.num_nodes, self.is_head = plan.rank, len(plan.addresses), plan.rank == 0
        self.addresses = plan.addresses if self.num_nodes > 1 else (LOOPBACK,)
        self.address, self.head_address = self.addresses[self.rank], self.addresses[0]
        self.gpus, self.cpus, self.memory_gib = plan.gpus, plan.cpus, plan.memory_gib
        self.secret = plan.rendezvous.secret  # All ranks share it. It must stay out of arguments and output.
        self.folder = folder  # It is private, short enough for sockets, and removed when the rank ends.
        self.command = plan.command  # This is the user's `run`.
        self.command_environment = command_environment(plan.environment or os.environb, plan.activation)
        self.services: list[Service] = []
        self._ranks = RankGroup(plan.rendezvous, self.addresses, self.rank)
        self._deadline: float | None = time.monotonic() + plan.settings.start_timeout

    @cached_property
    def environment(self) -> dict[str, str]:
        """The user's variables, with the task's environment activated."""
        return activated(self.command_environment, self._plan.activation, self.folder)

    @property
    def interface(self) -> str | None:
        """The name of the network interface that has this rank's address."""
        address = socket.gethostbyname(self.address)
        owners = (name for name, found in psutil.net_if_addrs().items() if any(a.address == address for a in found))
        return next(owners, None)

    @property
    def python(self) -> str | None:
        return self.find_program("python", "python3")

    def find_program(self, *names: str) -> str | None:
        return find_program(self.environment, *names)

    def find_module(self, name: str) -> str | None:
        """Returns the file of a top-level module in the user's Python, without importing it."""
        if self.python is None:
            return None
        argv = [self.python, "-c", _FIND_MODULE, name]
        found = subprocess.run(argv, env=self.environment, capture_output=True, text=True, errors="replace").stdout
        return found.rstrip("\n").rpartition("\n")[2] or None

    def not_installed(self, what: str, setup_line: str) -> SkyError:
        where = f"for {self.python}" if self.python else "there, nor any Python"
        return SkyError(
            f"found no {what} {where}; add `{setup_line}` to `setup`, "
            "or activate the environment that has it in the first line of `run`"
        )

    def free_port(self) -> int:
        return reserve_port()

    def say(self, text: str) -> None:
        print(f"sky: {text}", file=sys.stderr, flush=True)

    def start_service(
        self,
        name: str,
        argv: Argv,
        variables: Variables,
        *,
        to_job_log: bool = False,
        may_finish: bool = False,
        patience: float = 0,
    ) -> Service:
        """Starts a service, which must not detach. `name` is for messages, as in "the Spark master".

        The job fails if the service ends, with two exceptions: it exits with code 0 and `may_finish` is set, or `run`
        succeeds within `patience` seconds of its end.
        """
        log = None if to_job_log else f"{self.folder}/service-{len(self.services)}.log"
        base = self.command_environment if argv is self.command else self.environment
        self.services.append(Service(name, argv, with_variables(base, variables), log, may_finish, patience))
        return self.services[-1]

    def share(self, value: T) -> list[T]:
        """Sends a JSON value to all ranks, and returns every rank's in rank order. This is also a barrier."""
        values: list[Any] = self._ranks.share(value, lambda done: self.wait_until(done, "the other ranks"))
        return values

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        """Fails if a service dies meanwhile, or the framework's time to start runs out."""
        pause = 0.002
        while not condition():
            if (departed := self._ranks.departed()) is not None and not condition():
                # That rank's own failure is the cause to report, so this one waits for the head to stop it.
                time.sleep(_WAIT_TO_BE_STOPPED)
                raise SkyError(f"lost its connection to rank {departed}")
            self.require_services(patiently=self._deadline is None)
            if self._deadline is not None and time.monotonic() > self._deadline:
                raise self._too_slow(what)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def require_services(self, *, patiently: bool = False) -> None:
        for service in self.services:
            service.require_alive(patiently=patiently)

    def join_ranks(self) -> None:
        place = f"{self.head_address}:{self._plan.rendezvous.port}"
        self._ranks.join(lambda done: self.wait_until(done, f"the ranks to meet at {place} (is a firewall between?)"))

    def mark_ready(self) -> None:
        self.share(None)
        self._deadline = None

    def leave_ranks(self) -> None:
        """Returns once every rank is done, and none would take the end of another's services for a failure."""
        self.share(None)
        self.services = []
        self.share(None)

    def _too_slow(self, what: str) -> SkyError:
        for service in self.services:
            service.show_output()
        limit = self._plan.settings.start_timeout
        return SkyError(f"waited {limit:g} s for {what}; see the job's log, or raise `start_timeout` under `framework`")


def with_variables(environment: Mapping[str, str], variables: Variables) -> dict[str, str]:
    return {name: value for name, value in {**environment, **variables}.items() if value is not None}


def command_environment(job: Mapping[bytes, bytes], activation: bytes) -> dict[str, str]:
    """Returns the job's variables, with the work folder's `.venv` activated unless the task activates another."""
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in job.items()}
    if b"activate" not in activation and os.path.exists(".venv/bin/python"):
        venv = os.path.realpath(".venv")
        environment |= {"VIRTUAL_ENV": venv, "PATH": f"{venv}/bin:{environment.get('PATH', os.defpath)}"}
    return environment


def activated(environment: dict[str, str], activation: bytes, folder: str) -> dict[str, str]:
    """Returns the variables as they are once `run` has prepared its environment."""
    if not activation.strip():
        return environment
    dump = f"{folder}/variables"
    shell = subprocess.run(
        [b"bash", b"-c", activation + _DUMP, dump], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if shell.returncode != 0 or not os.path.exists(dump):
        said = shell.stdout.decode(errors="replace").strip().rpartition("\n")[2].removeprefix(f"{dump}: ")
        raise SkyError(f"could not activate its environment: {said or 'see the first lines of `run`'}")
    with open(dump, "rb") as file:
        pairs = [os.fsdecode(entry).partition("=") for entry in file.read().split(b"\0") if entry]
    os.unlink(dump)
    found = {name: value for name, _, value in pairs}
    return with_variables(found, {name: environment.get(name) for name in _SHELL_STATE})


def find_program(environment: Mapping[str, str], *names: str) -> str | None:
    """Returns the first program on PATH that has one of these names."""
    for folder in environment.get("PATH", os.defpath).split(":"):
        for name in names:
            if found := shutil.which(name, path=folder or "."):
                return os.path.abspath(found)
    return None


class RankGroup:
    """The rendezvous of a job's ranks: they wait for each other, and swap small values such as ports, through rank 0.

    A rank joins with a proof of the job's secret. Nothing is encrypted, so no secret is ever shared this way.
    """

    def __init__(self, rendezvous: Rendezvous, addresses: Sequence[str], rank: int) -> None:
        self._hub, self._rank = (addresses[0], rendezvous.port), rank
        self._proofs = [_proof(rendezvous.secret, other) for other in range(len(addresses))]
        self._peers = range(1, len(addresses)) if rank == 0 else range(1)
        self._links: dict[int, _Link] = {}

    def join(self, wait: Wait) -> None:
        if self._rank != 0:
            wait(self._reach_hub)
        elif self._peers:
            with socket.create_server(self._hub, backlog=len(self._proofs) + 16) as server:
                server.setblocking(False)
                wait(lambda: self._admit(server))

    def share(self, value: Any, wait: Wait) -> list[Any]:
        """Returns every rank's value, once all have given theirs."""
        if self._rank != 0:
            self._links[0].send(value)
            return list(self._receive(wait)[0])
        values = [value, *self._receive(wait)]
        for link in self._links.values():
            link.send(values)
        return values

    def departed(self) -> int | None:
        """Returns a rank that has hung up, and from which nothing is left to read."""
        return next((rank for rank, link in list(self._links.items()) if link.is_closed and link.inbox.empty()), None)

    def _receive(self, wait: Wait) -> list[Any]:
        values: dict[int, Any] = {}

        def all_came() -> bool:
            for rank in self._links.keys() - values.keys():
                with suppress(Empty):
                    values[rank] = self._links[rank].inbox.get_nowait()
            return len(values) == len(self._peers)

        wait(all_came)
        return [values[rank] for rank in self._peers]

    def _reach_hub(self) -> bool:
        with suppress(OSError):
            connection = socket.create_connection(self._hub, _GREETING_SECONDS)
            connection.sendall(self._proofs[self._rank])
            self._links[0] = _Link(connection)
        return bool(self._links)

    def _admit(self, server: socket.socket) -> bool:
        with suppress(OSError):
            while True:  # Each connection gets a thread, so that a silent stranger holds nobody up.
                threading.Thread(target=self._greet, args=(server.accept()[0],), daemon=True).start()
        return len(self._links) == len(self._peers)

    def _greet(self, connection: socket.socket) -> None:
        proof = b""
        with suppress(OSError):
            connection.settimeout(_GREETING_SECONDS)
            while len(proof) < _PROOF_SIZE and (more := connection.recv(_PROOF_SIZE - len(proof))):
                proof += more
        for rank in self._peers:
            if rank not in self._links and hmac.compare_digest(proof, self._proofs[rank]):
                self._links[rank] = _Link(connection)
                return
        connection.close()


class _Link:
    """A connection between rank 0 and another rank, which carries one JSON value on each line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self.is_closed = False
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, value: Any) -> None:
        with suppress(OSError):  # The reader notices a broken connection.
            self._connection.sendall(json.encode(value) + b"\n")

    def _read(self) -> None:
        with suppress(OSError, ValueError), self._connection.makefile("rb") as lines:
            for line in lines:
                self.inbox.put(json.decode(line))
        self.is_closed = True


def _proof(secret: str, rank: int) -> bytes:
    return hmac.new(secret.encode(), b"rank %d" % rank, "sha256").hexdigest().encode()
