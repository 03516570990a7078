"""`sky.Executor`, whose calls are jobs, and the thread that completes their futures."""

import concurrent.futures
import inspect
import math
import os
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import chain, islice
from types import TracebackType
from typing import Any, ParamSpec, TypeVar, Unpack

from sky.api.arguments import Duration, FilePath, WrongCallError, checked, unknown_argument, within
from sky.api.jobs import JobIds, Queueing, queueing_on
from sky.api.reporter import LogReporter
from sky.api.task import load_task, read_task
from sky.model.cluster import Cluster
from sky.model.errors import ClusterNotFoundError, ClusterNotUpError, HostUnreachableError, InvalidInputError, SkyError
from sky.model.jobs import Job, as_ranges
from sky.model.states import ClusterStatus, EndReason, JobStatus
from sky.model.task import Task
from sky.operations.jobs.calls import Call, CallResult, ResultReader, submit_calls
from sky.operations.jobs.fit import cluster_for_job
from sky.operations.jobs.logs import tallies
from sky.operations.jobs.queue import cancel, list_jobs
from sky.protocol.messages import Cancel, GetSpec, JobCounts, ListJobs, Spec
from sky.remote.download import TRANSFER_DECODER
from sky.remote.session import Session
from sky.state.lookup import cluster_by_id, get_cluster
from sky.task.load import TaskFlags, require_runnable
from sky.task.options import POINTS_LIMIT

_P = ParamSpec("_P")
_T = TypeVar("_T")
_WATCHED_AT_ONCE = 5000
_IDLE_SESSION_SECONDS = 10  # An older session may lead to a head that has stopped or restarted since.
_FETCH_PAUSES = (1, 2, 4, 8, 15, 30)  # A result is fetched again after each of these, if its host does not answer.
_REFUSED = {
    "run": "Pass a function to submit or map.",
    "sweep": "Pass the values to map.",
    "max_workers": "The cluster's queue runs as many calls as fit, and max_parallel limits those of one map.",
    **dict.fromkeys(("setup", "file_mounts"), "Prepare the cluster with sky.launch first."),
}
_reporter = LogReporter()


class JobFuture(concurrent.futures.Future[_T]):
    """The future of one call. Unlike other futures, it can be cancelled while it runs."""

    def __init__(self, watcher: "_Watcher", job_id: int) -> None:
        super().__init__()
        self.cluster = watcher.cluster.name
        self.job_id = job_id
        self._watcher = watcher
        self._status = JobStatus.PENDING

    def running(self) -> bool:
        return not self.done() and self._status != JobStatus.PENDING

    def cancel(self) -> bool:
        """Cancel the job, and wait until its processes are gone. Returns False if it has ended in another way."""
        if not self.done():
            self._watcher.cancel([self])
        return self.cancelled()

    def __repr__(self) -> str:
        state = "CANCELLED" if self.cancelled() else self._status
        return f"<JobFuture of job {self.job_id} on {self.cluster}: {state}>"


class Executor(concurrent.futures.Executor):
    """Runs each call as a job on a cluster that is up.

    `python` is the interpreter on the nodes. The other keywords are the flags of `sky exec`, and hold for each call.
    """

    @checked
    def __init__(
        self,
        cluster: str,
        *,
        python: FilePath | None = None,
        conda: str | None = None,
        modules: str | Sequence[str] = (),
        time_limit: Duration | None = None,
        grace_period: Duration | None = None,
        retries: int = 0,
        after: JobIds = (),
        after_any: JobIds = (),
        hosts: str | Sequence[str] = (),
        exclude_hosts: str | Sequence[str] = (),
        preemptible: bool = False,
        max_parallel: int | None = None,
        gpu_memory: str | float | None = None,
        on_end: str = "",
        enforce_limits: bool | None = None,
        **flags: Unpack[TaskFlags],
    ) -> None:
        self._python = None if python is None else os.fspath(python)
        self._task = _read_task(flags, conda=conda, modules=modules)
        queueing = Queueing(
            time_limit=time_limit,
            grace_period=grace_period,
            retries=retries,
            after=after,
            after_any=after_any,
            hosts=hosts,
            exclude_hosts=exclude_hosts,
            preemptible=preemptible,
            max_parallel=max_parallel,
            gpu_memory_gib=gpu_memory,
            on_end=on_end,
            enforce_limits=enforce_limits,
        )
        self._queueing = queueing_on(cluster, queueing)
        self._queueing.points()  # This checks the ranges of the values.
        found = get_cluster(cluster, or_ended=True)
        self._watcher = _Watcher(cluster_for_job(found, self._task, self._queueing, _reporter))
        self._submitting = threading.Lock()
        self._is_shut_down = False
        self._has_told_of_limit = False

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> JobFuture[_T]:
        """Queue `fn(*args, **kwargs)` as one job."""
        return self._submit(fn, Call(args, kwargs))[0]

    def map(
        self, fn: Callable[..., _T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[_T]:
        """Queue all the calls as one sweep, and yield their values in order. Each job makes `chunksize` calls."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if not isinstance(chunksize, int) or chunksize < 1:
            raise ValueError(f"chunksize must be a whole number of 1 or more, not {chunksize!r}.")
        rows = list(islice(zip(*iterables, strict=False), POINTS_LIMIT * chunksize + 1))
        if len(rows) > POINTS_LIMIT * chunksize:
            raise InvalidInputError(f"One map makes at most {POINTS_LIMIT:,} jobs. Split it, or raise chunksize.")
        if chunksize == 1:
            return self._values(deque(self._submit(fn, [Call(row, {}) for row in rows])), deadline)
        chunks = [Call((rows[start : start + chunksize],), {}) for start in range(0, len(rows), chunksize)]
        return chain.from_iterable(self._values(deque(self._submit(_for_chunks(fn), chunks)), deadline))

    @checked
    def future(self, job_id: int) -> JobFuture[Any]:
        """Return the future of a call that was submitted earlier, by this program or another."""
        return self._pick_up(job_id, whole_sweep=False)[0]

    @checked
    def futures(self, job_id: int) -> list[JobFuture[Any]]:
        """Return the futures of the whole `map` that this job belongs to, in order."""
        return self._pick_up(job_id, whole_sweep=True)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels the jobs that have not started, and `wait` awaits the rest."""
        with self._submitting:
            self._is_shut_down = True
        if cancel_futures:
            self._watcher.cancel_waiting(self._watcher.unfinished())
        if wait:
            try:
                self._watcher.join()
            except KeyboardInterrupt:
                self._detach()
                raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        is_interrupted = isinstance(error, KeyboardInterrupt)
        if is_interrupted:
            self._detach()
        elif error and (job_ids := [future.job_id for future in self._watcher.unfinished()]):
            _reporter.warn(f"Waiting for job {as_ranges(job_ids)} to end before raising {type(error).__name__}.")
        self.shutdown(wait=not is_interrupted)

    def __repr__(self) -> str:
        return f"<Executor on {self._watcher.cluster.name}, with {len(self._watcher.unfinished())} unfinished jobs>"

    def _detach(self) -> None:
        if job_ids := [future.job_id for future in self._watcher.unfinished()]:
            name = self._watcher.cluster.name
            _reporter.warn(
                f"Detached: job {as_ranges(job_ids)} on {name} will go on. "
                f"`sky.Executor({name!r}).future(ID)` picks one up, and `sky cancel {name} IDS` ends them."
            )

    def _submit(self, function: Callable[..., Any], calls: Call | list[Call]) -> list[JobFuture[Any]]:
        if not callable(function):
            raise InvalidInputError(f"fn must be a function, not {type(function).__name__}. Write submit(f, x).")
        with self._submitting:
            if self._is_shut_down:
                raise RuntimeError("This Executor has been shut down, so it takes no more calls. Make a new one.")
            if isinstance(calls, list) and not calls:
                return []
            if self._queueing.max_parallel and not isinstance(calls, list) and not self._has_told_of_limit:
                self._has_told_of_limit = True
                _reporter.warn("max_parallel limits the calls of one map, and has no effect on submit. Use map.")
            with self._watcher.session() as session:
                name = session.cluster.name
                if session.cluster.status == ClusterStatus.ENDED:
                    raise ClusterNotFoundError(f"Cluster {name} has ended. Launch it again, and make a new Executor.")
                submitted = submit_calls(session, self._task, self._queueing, self._python, function, calls, _reporter)
            _reporter.note(f"Job {as_ranges(submitted.job_ids)} submitted to {name}.")
            return self._watcher.watch(submitted.job_ids)

    def _pick_up(self, job_id: int, *, whole_sweep: bool) -> list[JobFuture[Any]]:
        within(job_id, "job_id", 1)
        with Session(cluster_by_id(self._watcher.cluster.id)) as session:
            name = session.cluster.name
            if not session.cluster.nodes:
                raise ClusterNotUpError(f"Cluster {name} is {session.cluster.status}, and results lie on its disks.")
            if session.call(GetSpec(job_id), Spec).spec.call is None:
                raise InvalidInputError(f"Job {job_id} ran a command, not a call. `sky logs {name} {job_id}` shows it.")
            jobs = list_jobs(session, ListJobs(group=job_id), _reporter).jobs if whole_sweep else []
        return self._watcher.watch(sorted(job.job_id for job in jobs) or [job_id])

    def _values(self, futures: deque[JobFuture[_T]], deadline: float | None) -> Iterator[_T]:
        """As in any Executor, the calls that have not started are cancelled if the iteration ends early."""
        try:
            while futures:
                futures[0].result(None if deadline is None else deadline - time.monotonic())
                yield futures.popleft().result()
        except (Exception, GeneratorExit):
            # Jobs outlive a program that merely exits, and a failure to cancel must not hide the first error.
            with suppress(SkyError):
                if futures and not sys.is_finalizing() and (job_ids := self._watcher.cancel_waiting(futures)):
                    _reporter.warn(
                        f"The map ended early, so job {as_ranges(job_ids)} was cancelled before it started. "
                        f"`sky rerun {self._watcher.cluster.name} {job_ids[0]}` queues what is left."
                    )
            raise


def _for_chunks(function: Callable[..., _T]) -> Callable[[list[tuple[Any, ...]]], list[_T]]:
    """The result is a local function, so it is pickled whole and the node need not have sky."""
    return wraps(function, updated=())(lambda rows: [function(*row) for row in rows])


def _read_task(flags: TaskFlags, **keys: object) -> Task:
    """Returns the task that every call shares. `keys` are those that only a task file has."""
    for key in flags:
        if key in _REFUSED:
            raise WrongCallError(f"sky.Executor has no argument {key!r}. {_REFUSED[key]}")
        if key not in TaskFlags.__optional_keys__:
            known = {*TaskFlags.__optional_keys__, *inspect.signature(Executor).parameters} - {*_REFUSED, "flags"}
            raise unknown_argument("sky.Executor", key, sorted(known))
    task = read_task(load_task(keys, **flags))
    require_runnable(task)
    return task


class _Watcher:
    """Completes the futures of one cluster's jobs. Its thread runs only while some are unfinished."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._lock = threading.RLock()
        self._futures: dict[int, JobFuture[Any]] = {}  # Whoever removes a future from here completes it.
        self._thread: threading.Thread | None = None
        self._idle_sessions: deque[tuple[Session, float]] = deque()

    def watch(self, job_ids: Iterable[int]) -> list[JobFuture[Any]]:
        with self._lock:
            futures = [self._futures.setdefault(job_id, JobFuture(self, job_id)) for job_id in job_ids]
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name=f"sky {self.cluster.name}", daemon=True)
                self._thread.start()
            return futures

    def unfinished(self) -> list[JobFuture[Any]]:
        with self._lock:
            return list(self._futures.values())

    def join(self) -> None:
        """Waits until every future is done and its callbacks have run."""
        while (thread := self._thread) and thread.is_alive() and thread is not threading.current_thread():
            thread.join()
        while session := self._idle_session():
            session.close()

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Lends a session to one thread. It is kept for the next, since opening one takes longer than a submission."""
        cluster = cluster_by_id(self.cluster.id)
        session = self._idle_session() or Session(cluster)
        session.cluster = cluster
        try:
            yield session
        except BaseException:
            session.close()
            raise
        self._idle_sessions.append((session, time.monotonic()))

    def cancel(self, futures: Sequence[JobFuture[Any]]) -> None:
        with self.session() as session:
            jobs = cancel(session, Cancel(tuple(future.job_id for future in futures)), _reporter).jobs
        cancelled = {job.job_id for job in jobs if job.end_reason == EndReason.CANCELLED_BY_USER}
        for future in futures:
            if future.job_id in cancelled:
                self._complete(future, None)

    def cancel_waiting(self, futures: Iterable[JobFuture[Any]]) -> list[int]:
        """Cancels the jobs that have not started, and returns their ids."""
        if not (by_id := {future.job_id: future for future in futures if not future.done()}):
            return []
        with self.session() as session:
            jobs = list_jobs(session, ListJobs(tuple(by_id)), _reporter).jobs
        if waiting := [by_id[job.job_id] for job in jobs if job.status == JobStatus.PENDING]:
            self.cancel(waiting)
        return [future.job_id for future in waiting if future.cancelled()]

    def _idle_session(self) -> Session | None:
        with suppress(IndexError):
            while True:
                session, since = self._idle_sessions.pop()
                if time.monotonic() - since < _IDLE_SESSION_SECONDS:
                    return session
                session.close()
        return None

    def _complete(self, future: JobFuture[Any], result: CallResult | None) -> None:
        """With no result, the future is cancelled."""
        if result is None:
            concurrent.futures.Future.cancel(future)
        with self._lock:
            if self._futures.get(future.job_id) is not future:
                return
            del self._futures[future.job_id]
        if future.cancelled():
            future.set_running_or_notify_cancel()  # This wakes `wait` and `as_completed`.
        elif result and result.error is not None:
            future.set_exception(result.error)
        elif result:
            future.set_result(result.value)

    def _run(self) -> None:
        with Session(self.cluster, TRANSFER_DECODER) as session:
            reader, start = ResultReader(session, _reporter), 0
            while True:
                with self._lock:
                    start = start if start < len(self._futures) else 0
                    if not (futures := dict(islice(self._futures.items(), start, start + _WATCHED_AT_ONCE))):
                        self._thread = None
                        return
                try:
                    session.cluster = cluster_by_id(self.cluster.id)
                    self._observe(session, reader, futures)
                except Exception as error:  # Nothing else would ever complete these futures.
                    session.close()
                    self._abandon(futures.values(), error)
                start += _WATCHED_AT_ONCE

    def _observe(self, session: Session, reader: ResultReader, futures: dict[int, JobFuture[Any]]) -> None:
        """Waits up to half a second on a cluster that runs, and completes the futures of the jobs that have ended."""
        which = ListJobs(tuple(futures))
        for counts in tallies(session, which, math.inf, _reporter):
            with suppress(HostUnreachableError):  # `tallies` reconnects, and knows when to give up.
                self._collect(session, reader, futures, self._changed_jobs(session, futures, counts))
                if counts.is_live or any(future.done() for future in futures.values()):
                    return
        self._collect(session, reader, futures, list_jobs(session, which, _reporter).jobs)
        if not all(future.done() for future in futures.values()):
            name = self.cluster.name
            raise ClusterNotUpError(f"Cluster {name} is not running. `sky start {name}` starts it again.")

    def _changed_jobs(self, session: Session, futures: dict[int, JobFuture[Any]], counts: JobCounts) -> list[Job]:
        """Lists the jobs that no longer wait. Jobs mostly start in order, so most of a long sweep is skipped."""
        if Counter(future._status for future in futures.values()) == Counter(counts.counts):
            return []
        started = sum(count for status, count in counts.counts.items() if status != JobStatus.PENDING)
        job_ids = iter(sorted(futures, key=lambda job_id: futures[job_id]._status == JobStatus.PENDING))
        least = sum(future._status != JobStatus.PENDING for future in futures.values())
        jobs: list[Job] = []
        while page := tuple(islice(job_ids, max(started, least, len(jobs)))):
            jobs += list_jobs(session, ListJobs(page), _reporter).jobs
            if sum(job.status != JobStatus.PENDING for job in jobs) >= started:
                break
        return jobs

    def _collect(
        self, session: Session, reader: ResultReader, futures: dict[int, JobFuture[Any]], jobs: list[Job]
    ) -> None:
        by_hosts = defaultdict(list)
        for job in jobs:
            future = futures[job.job_id]
            future._status = job.status
            if job.end_reason == EndReason.CANCELLED_BY_USER:
                self._complete(future, None)
            elif job.status.is_final:
                by_hosts[job.hosts].append(job)
        for ended in by_hosts.values():
            for pause in (*_FETCH_PAUSES, None):
                try:
                    for job, result in reader.read(ended):
                        self._complete(futures[job.job_id], result)
                    break
                except SkyError as error:
                    session.close()
                    if pause is None or not isinstance(error, HostUnreachableError):
                        self._abandon((futures[job.job_id] for job in ended), error)
                        break
                    time.sleep(pause)

    def _abandon(self, futures: Iterable[JobFuture[Any]], cause: Exception) -> None:
        """Fails futures whose jobs cannot be observed. The jobs themselves stay as they are."""
        for future in futures:
            remedy = f"Then `sky.Executor({future.cluster!r}).future({future.job_id})` picks the job up again."
            error = type(cause)(f"{cause} {remedy}") if isinstance(cause, SkyError) else cause
            self._complete(future, CallResult(error=error))
