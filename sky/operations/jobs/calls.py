"""Python calls as jobs: packs a function and its arguments for call_runner.py, and reads back what became of them.

Pickles travel as the user's own files. No message holds one, and no process of the cluster but the job loads one.
"""

import builtins
import importlib.util
import io
import linecache
import marshal
import os
import pickle
import re
import shlex
import sys
import types
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
from msgspec import structs

from sky.common.file_copy import receive_stream
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotUpError, HostUnreachableError, InvalidInputError, SkyError
from sky.model.jobs import Job, result_file
from sky.model.reporter import Reporter
from sky.model.snapshot import printable
from sky.model.states import JobStatus
from sky.model.task import Task
from sky.operations.clusters.roster import up_to_date
from sky.operations.jobs import call_runner
from sky.operations.jobs.call_runner import OFFSET_SIZE, PYTHON_VERSION, VALUE
from sky.operations.jobs.logs import write_log
from sky.operations.jobs.results import node_indexes
from sky.operations.jobs.submit import Submission, exec_task
from sky.protocol.messages import Chunk, Follow
from sky.protocol.transfers import FileHeader, ReadFiles
from sky.remote.download import NodeRoute
from sky.remote.files.snapshot import MemorySnapshot
from sky.remote.session import Session
from sky.task.options import Queueing

_HELPER_GLOBALS = {"__builtins__": builtins, "sys": sys, "types": types}
_LOG_LINES, _LOG_CHARACTERS = 10, 2000  # An error shows this much of the log of a job that left no result.
_FRAME_WITHOUT_SOURCE = re.compile(r'^  File "(.+)", line (\d+), in .+\n(?!    )', re.MULTILINE)


class JobFailedError(SkyError):
    """A call's job ended with no value, and with no exception that can be raised here."""

    kind = "JobFailedError"


class RemoteTraceback(Exception):
    """This is the cause of an exception that a job raised, so that Python prints the job's traceback above it."""


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


class CallResult(NamedTuple):
    value: Any = None
    error: BaseException | None = None


def name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def submit_calls(
    session: Session,
    task: Task,
    queueing: Queueing,
    python: str | None,
    function: Callable[..., Any],
    calls: Call | list[Call],
    reporter: Reporter,
) -> Submission:
    """Queues one call as a job, or a list of them as a sweep."""
    cluster = session.cluster
    if cluster.runs_release_1:
        raise SkyError(cluster.upgrade_advice("cannot run Python calls"))
    if isinstance(calls, list):
        queueing = structs.replace(queueing, sweep={"SKY_CALL": range(len(calls))})
    files = call_files(function, calls if isinstance(calls, list) else [calls])
    name = task.name or name_of(function)
    task = structs.replace(task, name=name, run=command_for(function, task, python or _default_python(cluster, task)))
    return exec_task(session, task, queueing, "sky.Executor(...)", reporter, call=MemorySnapshot("the call", files))


def call_files(function: Callable[..., Any], calls: Sequence[Call]) -> dict[bytes, bytes]:
    """The function has a file of its own, so that it travels once however often it is submitted."""
    name = name_of(function)
    pickles = [_pickled(tuple(call), f"An argument of {name}") for call in calls]
    offsets = accumulate(map(len, pickles[:-1]), initial=len(pickles) * OFFSET_SIZE)
    return {
        **_runner_files(),
        b"SKY_CALL_FUNCTION": _pickled(function, f"{name}, or something that it refers to,"),
        b"SKY_CALL_ARGUMENTS": b"".join([*(offset.to_bytes(OFFSET_SIZE, "big") for offset in offsets), *pickles]),
    }


def command_for(function: Callable[..., Any], task: Task, python: str) -> str:
    program = f"~/{shlex.quote(python[2:])}" if python.startswith("~/") else shlex.quote(python)
    # The module's name lets the node search that module for paths into the work folder, as it searches a script.
    name = f"{getattr(function, '__module__', None)}.{name_of(function)}"
    return f'exec -- {program} "$SKY_CALL_RUNNER" {shlex.join([PYTHON_VERSION, name, *_import_folders(task)])}'


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file name that a traceback needs.
        # Importing cloudpickle would double a short job's time, so the helpers that rebuild a function travel whole.
        if isinstance(value, FunctionType) and _is_plain_helper(value):
            return FunctionType, (value.__code__, _HELPER_GLOBALS)
        if value is FunctionType:
            return eval, ("type(lambda: None)",)
        if isinstance(value, ModuleType) and value in _HELPER_GLOBALS.values():
            return __import__, (value.__name__,)
        return super().reducer_override(value)


def _is_plain_helper(function: FunctionType) -> bool:
    """Whether this is a function of cloudpickle's that needs nothing but its code and _HELPER_GLOBALS."""
    code = function.__code__
    if function.__module__ != cloudpickle.Pickler.__module__ or function.__defaults__ or function.__kwdefaults__:
        return False
    if function.__closure__ or any(isinstance(inner, CodeType) and inner.co_names for inner in code.co_consts):
        return False
    return function.__globals__.keys() & set(code.co_names) <= _HELPER_GLOBALS.keys()


def _pickled(value: object, subject: str) -> bytes:
    pickled = io.BytesIO()
    try:
        _Pickler(pickled).dump(value)
    except Exception as error:
        raise InvalidInputError(
            f"{subject} cannot be pickled: {error}. Have the function open or create that object itself."
        ) from error
    return pickled.getvalue()


def _default_python(cluster: Cluster, task: Task) -> str:
    """A cluster on this machine has this very Python, even if its environment was never activated."""
    is_here = bool(cluster.nodes) and all(node.login is None for node in cluster.nodes)
    has_image = any(resources.image_id for resources in task.resources)
    return sys.executable if is_here and not (task.conda or task.modules or has_image) else "python3"


def _import_folders(task: Task) -> list[str]:
    """Returns the folders of the workdir that this program imports from, so that the job finds the same modules."""
    if not isinstance(task.workdir, str):
        return ["."]
    workdir, environment = Path(task.workdir).resolve(), Path(sys.prefix).resolve()
    folders = (Path(entry).resolve() for entry in sys.path)
    own = (
        folder
        for folder in folders
        if folder.is_relative_to(workdir) and not (folder.is_relative_to(environment) and "lib" in folder.parts)
    )
    return list(dict.fromkeys([*(str(folder.relative_to(workdir)) for folder in own), "."]))


@cache
def _runner_files() -> dict[bytes, bytes]:
    """cloudpickle is sent as bytecode, since Python cannot keep what it compiles from a zip file."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path in sorted(Path(cloudpickle.__file__).parent.glob("*.py")):
            name, source = f"cloudpickle/{path.name}", path.read_bytes()
            # This header marks bytecode that is not checked against its source (PEP 552).
            header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + importlib.util.source_hash(source)
            archive.writestr(zipfile.ZipInfo(f"{name}c"), header + marshal.dumps(compile(source, name, "exec")))
    return {b"SKY_CALL_RUNNER": Path(call_runner.__file__).read_bytes(), b"SKY_CALL_LIBRARY": packed.getvalue()}


class ResultReader:
    """Fetches the result files of jobs that have ended. The session must decode the replies of transfers."""

    def __init__(self, session: Session, reporter: Reporter) -> None:
        self._session, self._reporter = session, reporter
        self._nodes: dict[tuple[str, ...], Sequence[int]] = {}  # The key is a job's hosts.

    def read(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, CallResult]]:
        """Yields each job's result. The jobs must have run on the same hosts, so that few requests fetch them all."""
        contents = self._fetch([job for job in jobs if job.status in (JobStatus.SUCCEEDED, JobStatus.FAILED)])
        for job in jobs:
            content = contents.pop(job.job_id, None)
            result = CallResult(error=self._failure(job)) if content is None else load_result(content)
            if result.error is not None:
                name = self._session.cluster.name
                result.error.add_note(f"This comes from job {job.job_id} on {name}: `sky logs {name} {job.job_id}`.")
            yield job, result

    def _fetch(self, jobs: list[Job]) -> dict[int, bytearray]:
        """A job that succeeded has the value of rank 0. One that failed has the first error of any rank, if any."""
        if not (jobs := [job for job in jobs if job.hosts]):
            return {}
        cluster, hosts = self._session.cluster, jobs[0].hosts
        if hosts not in self._nodes:
            if not set(hosts) <= {entry.name for entry in cluster.offer.roster if entry.node}:
                cluster = self._session.cluster = up_to_date(cluster, Reporter())  # The host has joined since.
            self._nodes[hosts] = node_indexes(cluster, None, jobs[0].job_id)
        found: dict[int, _ResultFile] = {}
        succeeded = {job.job_id for job in jobs if job.status == JobStatus.SUCCEEDED}
        for index in self._nodes[hosts]:
            folder = cluster.nodes_with_files[index].cluster_folder
            sources = {
                b"%d.%d" % (job.job_id, rank): os.fsencode(result_file(folder, job.job_id, job.attempt, rank))
                for job in jobs
                if not (job.job_id in succeeded and job.job_id in found)
                for rank in range(1 if job.job_id in succeeded else len(hosts))
            }
            for file in self._read_files(index, sources) if sources else ():
                fits_status = file.content.startswith(VALUE.encode()) == (file.job_id in succeeded)
                if fits_status and file.mtime_ns <= found.get(file.job_id, file).mtime_ns:
                    found[file.job_id] = file
        return {job_id: file.content for job_id, file in found.items()}

    def _read_files(self, index: int, sources: dict[bytes, bytes]) -> "list[_ResultFile]":
        # One session serves all nodes for as long as the head runs, since a server allows only so many.
        try:
            return self._session.repeatable(lambda _: _receive(sources, self._session, index))
        except (HostUnreachableError, ClusterNotUpError):
            with closing(NodeRoute(self._session.cluster, index)) as route:
                return route.first(partial(_receive, sources))

    def _failure(self, job: Job) -> JobFailedError:
        text = f"Job {job.job_id} ended as {job.status}: {(job.reason or '').rstrip('.')}."
        if job.status == JobStatus.SUCCEEDED:
            text = f"Job {job.job_id} left no result: it exited before its function returned, or its file is gone."
        log = io.BytesIO()
        with suppress(SkyError):
            if job.attempt:
                write_log(self._session, Follow(job.job_id, until_end=False, tail=_LOG_LINES), log, Reporter())
        tail = log.getvalue().decode(errors="replace")[-_LOG_CHARACTERS:].rstrip()
        return JobFailedError(f"{text} Its log ends:\n{tail}" if tail else text)


class _ResultFile(NamedTuple):
    job_id: int
    mtime_ns: int
    content: bytearray


def _receive(sources: dict[bytes, bytes], session: Session, node: int) -> list[_ResultFile]:
    """Returns those of the files that exist."""
    files: list[_ResultFile] = []
    session.wire.send(ReadFiles(sources, node=node))
    for item in receive_stream(session.wire):
        if isinstance(item, FileHeader):
            files.append(_ResultFile(int(item.name.partition(b".")[0]), item.mtime_ns, bytearray()))
        elif isinstance(item, Chunk):
            files[-1].content.extend(item.data)
        else:
            session.close()  # The rest of the stream is still on its way.
            raise SkyError(f"Cannot read {printable(item.path)}: {item.cause}. Check it on the host.")
    return files


def load_result(content: bytes | bytearray) -> CallResult:
    """Unpickles a result file, which runs whatever code the file names."""
    if not (header := re.match(rb"(\w+) ([\d.]+) (\d+)\n", content)):
        return CallResult(error=JobFailedError("The job's result file is damaged. Submit the call again."))
    kind, version, end_of_text = header[1].decode(), header[2].decode(), header.end() + int(header[3])
    text = _with_source_lines(content[header.end() : end_of_text].decode(errors="replace")).rstrip()
    if kind != VALUE and end_of_text == len(content):
        return CallResult(error=JobFailedError(text))
    try:
        if version != PYTHON_VERSION and b"cloudpickle" in content:
            raise pickle.UnpicklingError(f"it holds code of Python {version}, and this is Python {PYTHON_VERSION}")
        loaded = pickle.loads(memoryview(content)[end_of_text:])
    except BaseException as error:  # A module may exit as it is imported, which would end the caller's thread.
        problem = f"The result cannot be unpickled here: {error!r}. Read it where the job's packages are installed."
        failure = JobFailedError(text or problem)
        failure.__cause__ = None if text else error
        return CallResult(error=failure)
    if kind == VALUE:
        return CallResult(loaded)
    loaded.__cause__ = RemoteTraceback(f"\n{text}")
    return CallResult(error=loaded)


def _with_source_lines(traceback: str) -> str:
    """The node lacks the source of a function from a notebook or the main script, but this process has it."""

    def add_line(frame: re.Match[str]) -> str:
        line = linecache.getline(frame[1], int(frame[2])).strip()
        return f"{frame[0]}    {line}\n" if line else frame[0]

    return _FRAME_WITHOUT_SOURCE.sub(add_line, traceback)
