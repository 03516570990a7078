"""A cluster's batch job is submitted once, observed, and cancelled.

The intent to submit is stored before the site is asked, so that a lost answer never leads to a second job.
Only `submit` and `cancel` write to the cluster's record, and their caller holds the cluster's lock.

A batch script starts by making a folder, its claim, and exits at once if that exists. Its files there outlast the
scheduler's memory of the job.
"""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct, structs

from sky.common.atomic import write_private
from sky.common.backoff import pauses
from sky.model.cluster import Cluster
from sky.model.errors import HostUnreachableError, SkyError
from sky.model.reporter import Reporter
from sky.model.states import ClusterStatus
from sky.providers.base import ObservedState
from sky.providers.batch.dialect import (
    NO_FOLDER,
    TIME_LIMIT,
    BatchJob,
    BatchJobEnd,
    Dialect,
    LoginShell,
    NoAnswerError,
    Phase,
)
from sky.providers.batch.interface import SubmissionRefusedError
from sky.providers.batch.offers import details_of
from sky.remote.render import render
from sky.state import home
from sky.state.lookup import cluster_by_id

LIFE_SECONDS = 2.0  # How long a listing is reused.
EXIT_LINE = "sky: the batch script exited with status"
_READ = '[ -d "$1.claim" ] && echo claimed || echo free; tail -c 16384 "$1.log" 2> /dev/null; true'
_START = """
cat > "$1.sh" || exit
setsid bash "$1.sh" < /dev/null >> "$1.log" 2>&1 &
"""
# Only a process that runs this very script in this folder is ours: ids are reused, and the host may be another.
_END = """
read -r pid 2> /dev/null < "$1.claim/pid" && [ "/proc/$pid/cwd" -ef . ] || exit 0
is_ours() { grep -qzxF "$1.sh" "/proc/$pid/cmdline" 2> /dev/null; }
is_ours "$1" || exit 0
kill -TERM -- "-$pid"
for _ in {1..300}; do is_ours "$1" || exit 0; sleep 0.1; done
echo "process $pid has not ended" >&2; exit 1
"""
_STATE_KEY = "submission"
IN_FLIGHT_SECONDS = 1.5 * TIME_LIMIT  # An unconfirmed submission may still appear within this time.
_CANCEL_SECONDS = 120.0


class _CachedListing(Struct, frozen=True):
    asked_at: float
    answered_at: float
    jobs: list[BatchJob]
    failure: str | None = None  # A failure is shared too, or each cluster would wait out the time limit.


class JobListing:
    def __init__(self, dialect: Dialect, shell: LoginShell) -> None:
        self._dialect, self._shell = dialect, shell
        key = hashlib.sha256(msgspec.json.encode((shell.login, shell.site_cluster))).hexdigest()[:16]
        self._stem = f"{home.folder('sites')}/{dialect.name}-{key}"

    def jobs(self, asked_after: float = 0) -> list[BatchJob]:
        """Returns the user's jobs, from a listing that was requested after `asked_after`."""
        try:
            with FileLock(f"{self._stem}.lock", timeout=2 * TIME_LIMIT):
                answer = self._cached(asked_after) or self._ask()
        except Timeout:
            raise NoAnswerError(f"{self._dialect.title} on {self._shell} is slow to answer. Try again later.") from None
        if answer.failure:
            raise NoAnswerError(answer.failure)
        return answer.jobs

    def _cached(self, asked_after: float) -> _CachedListing | None:
        with suppress(OSError, msgspec.DecodeError):
            answer = msgspec.json.decode(Path(f"{self._stem}.json").read_bytes(), type=_CachedListing)
            if answer.asked_at > asked_after and 0 <= time.time() - answer.answered_at < LIFE_SECONDS:
                return answer
        return None

    def _ask(self) -> _CachedListing:
        asked_at = time.time()
        try:
            jobs, failure = self._dialect.list_jobs(self._shell), None
        except SkyError as error:
            jobs, failure = [], str(error)
        answer = _CachedListing(asked_at, time.time(), jobs, failure)
        with suppress(OSError):
            write_private(f"{self._stem}.json", msgspec.json.encode(answer), durably=False)
        return answer


class ScriptOutput(Struct, frozen=True):
    is_claimed: bool = False
    tail: str = ""  # This is the end of what the script and the scheduler wrote.

    @property
    def end(self) -> BatchJobEnd | None:
        """How the script ended, or None if it has written no exit code."""
        exit_codes = re.findall(rf"{EXIT_LINE} (\d+)", self.tail)
        if not exit_codes:
            return None
        return BatchJobEnd.FAILED if int(exit_codes[-1]) else BatchJobEnd.FINISHED

    @property
    def last_lines(self) -> str:
        # A scheduler may add its own report after the script's last line, and quote the script in it.
        own = re.split(rf"{EXIT_LINE} \d", self.tail)[0]
        lines = [line.rstrip() for line in own.splitlines() if line.strip()]
        return "\n".join(f"  {line[:300]}" for line in lines[-10:])


class ScriptFiles:
    """The script, claim and output of one allocation."""

    def __init__(self, shell: LoginShell, folder: str, stem: str) -> None:
        self._shell, self._folder, self._stem = shell, folder, stem

    def read(self) -> ScriptOutput:
        claim, _, output = self._run(_READ).partition("\n")
        return ScriptOutput(claim == "claimed", output)

    def highest_number(self) -> int:
        """The number of the cluster's latest allocation that has left a file, or 0 if none has."""
        return max(map(int, re.findall(r"(?m)^allocation-(\d+)\.", self._run("ls"))), default=0)

    def take_claim(self) -> None:
        """Takes the claim, so that a job that reaches the site late exits as soon as it starts."""
        self._run('mkdir -p "$1.claim"')

    def start_detached(self, script: str) -> None:
        """Runs the script in the background, in a borrowed allocation."""
        self._run(_START, script)

    def end_detached(self) -> None:
        self._run(_END)

    def _run(self, script: str, stdin: str = "") -> str:
        reply = self._shell.in_folder(self._folder, script, self._stem, stdin=stdin)
        if reply.exit_code not in (0, NO_FOLDER):
            raise NoAnswerError(f"Cannot work in {self._folder} on {self._shell}: {reply.summary}. Try again.")
        return reply.stdout


class BatchIntent(Struct, frozen=True, kw_only=True):
    """What the cluster's record holds about its latest allocation."""

    number: int = 1
    sent_at: float | None = None  # None until the job may have reached the site.
    job_id: str | None = None  # None until the site has confirmed the job.
    changed_at: float = 0  # A listing from before this time is out of date.
    is_cancelled: bool = False

    @property
    def stem(self) -> str:
        """The name that this allocation's files start with, in the cluster's folder."""
        return f"allocation-{self.number}"

    def job_name(self, cluster: Cluster) -> str:
        return f"sky-{cluster.folder_name}-{self.number}"


def _intent_of(cluster: Cluster) -> BatchIntent:
    return msgspec.convert(cluster.provider_state.get(_STATE_KEY, {}), BatchIntent)


def state_of_found(number: int, sent_at: float, job_id: str | None) -> dict[str, Any]:
    """Returns the provider's state for a cluster whose allocation another client submitted."""
    return {_STATE_KEY: msgspec.to_builtins(BatchIntent(number=number, sent_at=sent_at, job_id=job_id))}


def script_of(dialect: Dialect, cluster: Cluster) -> str:
    request, intent = details_of(cluster.offer).request, _intent_of(cluster)
    return render(
        dialect.template,
        request=request,
        job_name=intent.job_name(cluster),
        output_file=f"{intent.stem}.log",
        claim=f"{intent.stem}.claim",
        exit_line=EXIT_LINE,
        **dialect.script_values(request),
    )


class Allocation:
    """The batch job of one cluster. It is borrowed if the user made it, and then sky never cancels it."""

    def __init__(self, dialect: Dialect, cluster: Cluster) -> None:
        self._dialect, self._cluster = dialect, cluster
        details = details_of(cluster.offer)
        self._borrowed_job = details.request.borrowed_job
        self._shell = LoginShell(details.host.login, details.request.site_cluster)
        self._listing = JobListing(dialect, self._shell)

    def submit(self, reporter: Reporter) -> None:
        """Submits a job, unless the last one still waits or runs."""
        if self._intent.sent_at is not None:
            if self._intent.is_cancelled:
                self.cancel(reporter)  # The earlier cancel may have been interrupted.
            elif self._is_in_flight() and self._await_confirmation(reporter):
                return
            if self.observe(time.time()).status != ClusterStatus.STOPPED:
                return
            self._files.take_claim()  # The last job must run nothing if it reaches the site late.
            # Another client may have had allocations since, and a script whose claim is taken runs nothing.
            self._record(BatchIntent(number=max(self._intent.number, self._files.highest_number()) + 1))
        script = script_of(self._dialect, self._cluster)
        self._record(self._intent, sent_at=time.time(), is_cancelled=False)
        if self._borrowed_job:
            self._files.start_detached(script)
            self._record(self._intent, job_id=self._borrowed_job)
            return
        reporter.step(f"Submitting to {self._cluster.offer.infra}")
        try:
            job_id = self._dialect.submit(self._shell, script, self._cluster.nodes[0].cluster_folder)
        except SubmissionRefusedError:
            self._record(self._intent, sent_at=None)
            raise
        except (NoAnswerError, HostUnreachableError) as error:
            if not self._await_confirmation(reporter):
                raise NoAnswerError(
                    f"{error} {self._dialect.title} has not listed the job since, and it was not sent again. "
                    f"Launch again, or run `sky down {self._cluster.name}`."
                ) from None
        else:
            self._record(self._intent, job_id=job_id)

    def observe(self, asked_after: float = 0) -> ObservedState:
        """Returns the cluster's state, by a listing that was requested after `asked_after`."""
        intent = self._intent
        if intent.sent_at is None:
            return ObservedState(ClusterStatus.STOPPED, "No job has been submitted.")
        job = self._find(asked_after)
        if job is None or job.phase == Phase.ENDED:
            return self._observe_ended(job)
        if job.phase == Phase.UNKNOWN:
            raise NoAnswerError(f"{self._job_label(job.id)} is in the state {job.reason}. Ask again later.")
        if job.phase == Phase.WAITING:
            return ObservedState(ClusterStatus.PENDING, job.reason)
        if self._borrowed_job and (ended := self._observe_ended_script(job)):
            return ended
        reason = None if job.phase == Phase.RUNNING else f"{self._job_label(job.id)} is {job.phase}."
        return ObservedState(ClusterStatus.UP, reason, ends_at=job.ends_at, is_shutting_down=job.phase == Phase.ENDING)

    def cancel(self, reporter: Reporter) -> None:
        """Returns once the cluster's jobs have ended. In a borrowed allocation, only the script is ended."""
        intent = self._intent
        if intent.sent_at is None and (intent.number == 1 or self._borrowed_job):
            return
        # A script that the scheduler cannot be told to cancel must find its claim taken when it starts.
        if self._borrowed_job or (intent.sent_at is not None and intent.job_id is None):
            self._record(intent, is_cancelled=True)
            if self._cluster.nodes:
                self._files.take_claim()
        if not self._borrowed_job:
            if self._is_in_flight():
                self._await_confirmation(reporter)
            self._cancel_live_jobs(reporter)
        elif self._cluster.nodes:
            self._files.end_detached()

    @property
    def _intent(self) -> BatchIntent:
        return _intent_of(self._cluster)

    @property
    def _files(self) -> ScriptFiles:
        return ScriptFiles(self._shell, self._cluster.nodes[0].cluster_folder, self._intent.stem)

    def _cancel_live_jobs(self, reporter: Reporter) -> None:
        cancelled: set[str] = set()
        live: list[BatchJob] = []
        failure: Exception | None = None
        for _ in _retries(_CANCEL_SECONDS):
            try:
                jobs = self._listing.jobs(time.time())
                live = [job for job in jobs if self._is_ours(job) and job.phase != Phase.ENDED]
                if not live:
                    if cancelled:
                        self._record(self._intent)  # This puts every earlier listing out of date.
                    return
                if to_cancel := [job.id for job in live if job.id not in cancelled and job.phase != Phase.ENDING]:
                    reporter.step(f"Cancelling {self._job_label(to_cancel[0])}")
                    self._record(self._intent, is_cancelled=True)
                    self._dialect.cancel(self._shell, to_cancel)
                    cancelled.update(to_cancel)
            except NoAnswerError as error:
                if not live:
                    raise
                failure = error
        if failure or any(job.phase != Phase.ENDING for job in live):
            raise NoAnswerError(f"{self._job_label(live[0].id)} may not have ended. {failure or 'Try again.'}")
        reporter.warn(f"{self._job_label(live[0].id)} is over, but the site is still cleaning up after it.")

    def _record(self, intent: BatchIntent, **changes: Any) -> None:
        from sky.state.clusters import change_cluster  # It loads SQLAlchemy, which `sky status` does without.

        stored = msgspec.to_builtins(structs.replace(intent, changed_at=time.time(), **changes))
        provider_state = cluster_by_id(self._cluster.id).provider_state | {_STATE_KEY: stored}
        self._cluster = change_cluster(self._cluster, provider_state=provider_state)

    def _read_output(self) -> ScriptOutput:
        return self._files.read() if self._cluster.nodes else ScriptOutput()

    def _job_label(self, job_id: str | None) -> str:
        return f"{self._dialect.title} job {job_id or self._intent.job_name(self._cluster)}"

    def _is_ours(self, job: BatchJob) -> bool:
        """A job is known by its name, since ids are reused. Its id counts too, since its owner may rename it."""
        is_renamed = job.id == self._intent.job_id and self._cluster.status != ClusterStatus.STOPPED
        has_our_name = re.fullmatch(rf"sky-{re.escape(self._cluster.folder_name)}-\d+", job.name) is not None
        return has_our_name or is_renamed

    def _find(self, asked_after: float) -> BatchJob | None:
        intent = self._intent
        name = intent.job_name(self._cluster)
        jobs = self._listing.jobs(max(asked_after, intent.changed_at))
        if self._borrowed_job:
            found = [job for job in jobs if job.id == (intent.job_id or self._borrowed_job)]
        else:
            found = [job for job in jobs if job.name == name or (job.id == intent.job_id and self._is_ours(job))]
            if all(job.phase == Phase.ENDED for job in found):  # Another client may have started the cluster again.
                found += [job for job in jobs if self._is_ours(job) and job.phase != Phase.ENDED]
        return min(found, key=lambda job: (list(Phase).index(job.phase), job.id != intent.job_id), default=None)

    def _seconds_in_flight_left(self) -> float:
        intent = self._intent
        return 0 if intent.sent_at is None else intent.sent_at + IN_FLIGHT_SECONDS - time.time()

    def _is_in_flight(self) -> bool:
        """Whether a job was sent, is not confirmed, and may still appear in the site's queue."""
        return not self._borrowed_job and self._intent.job_id is None and self._seconds_in_flight_left() > 0

    def _await_confirmation(self, reporter: Reporter) -> bool:
        """Waits for a job that is in flight to be listed, and returns whether it was."""
        reporter.step(f"Waiting to see whether {self._dialect.title} took the job")
        for _ in _retries(self._seconds_in_flight_left()):
            with suppress(NoAnswerError):
                if job := self._find(time.time()):
                    self._record(self._intent, job_id=job.id)
                    return True
        return False

    def _observe_ended(self, job: BatchJob | None) -> ObservedState:
        intent = self._intent
        label = self._job_label(job.id if job else intent.job_id)
        end = job.ending if job else None
        since = job.ends_at if job else None
        if intent.is_cancelled:
            return ObservedState(ClusterStatus.STOPPED, f"{label} was ended by sky.", since)
        if end not in (None, BatchJobEnd.FAILED):
            return ObservedState(ClusterStatus.STOPPED, _explain_end(label, end, ScriptOutput()), since)
        output = self._read_output()
        if job is None and not output.is_claimed and not output.tail:
            if self._is_in_flight():
                return ObservedState(ClusterStatus.PENDING, f"{self._dialect.title} has not confirmed the job yet.")
            never = "left the queue without running" if intent.job_id else "never reached the queue"
            return ObservedState(ClusterStatus.STOPPED, f"{label} {never}.")
        end = self._dialect.end_in_output(output.tail) or end or output.end
        return ObservedState(ClusterStatus.STOPPED, _explain_end(label, end, output), since)

    def _observe_ended_script(self, job: BatchJob) -> ObservedState | None:
        """A borrowed allocation goes on after the cluster in it has ended."""
        label = f"The cluster in {self._job_label(job.id)}"
        if self._intent.is_cancelled:
            return ObservedState(ClusterStatus.STOPPED, f"{label} was stopped.")
        output = self._read_output()
        if self._intent.job_id is None and not output.is_claimed:
            return ObservedState(ClusterStatus.STOPPED, f"{label} was never started.")
        end = output.end
        return ObservedState(ClusterStatus.STOPPED, _explain_end(label, end, output)) if end else None


def _explain_end(label: str, end: BatchJobEnd | None, output: ScriptOutput) -> str:
    sentence = f"{label} {end or 'has ended, and the site does not say why'}."
    if end in (None, BatchJobEnd.FAILED) and output.last_lines:
        return f"{sentence} Its output ends:\n{output.last_lines}"
    if end == BatchJobEnd.FAILED and not output.is_claimed:
        return f"{sentence} It wrote nothing, so its node may not see sky's folder. Set `root` to a shared file system."
    if end == BatchJobEnd.OUT_OF_MEMORY:
        return f"{sentence} Launch with a larger --memory."
    return sentence


def _retries(seconds: float) -> Iterator[None]:
    """Yields at once, and then after growing pauses, until the time is up."""
    deadline = time.monotonic() + seconds
    for pause in pauses(0.1, 10, factor=1.6):
        yield
        if (left := deadline - time.monotonic()) <= 0:
            return
        time.sleep(min(pause, left))
