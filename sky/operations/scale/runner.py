"""Runs what is left of a study, one job at a time."""

import hashlib
import os
import tempfile
from pathlib import Path

import msgspec
from filelock import FileLock, Timeout
from msgspec import Struct, structs

from sky.model.errors import ClusterNotUpError, InvalidInputError, ResourcesUnavailableError, SkyError
from sky.model.jobs import Job
from sky.model.reporter import Reporter
from sky.model.snapshot import UNTRUSTED_STAMP, decode_manifest, digest_of, encode_manifest
from sky.model.states import JobStatus
from sky.model.task import Task
from sky.operations.jobs.files import TaskFiles
from sky.operations.jobs.fit import demands_of, require_fit
from sky.operations.jobs.logs import write_log
from sky.operations.jobs.queue import list_jobs
from sky.operations.jobs.submit import PreparedSubmission, pack_task, send
from sky.operations.scale.analysis import read_metrics
from sky.operations.scale.study import OUR_FILES, RECORD, Design, InFlight, RankPlacement, Run, Study, load_study
from sky.protocol.messages import Describe, Description, Follow, GetSlots, ListJobs, Slots
from sky.remote.files.snapshot import ABSENT, LocalSnapshot, Scan
from sky.remote.session import Session
from sky.state import home
from sky.task.load import describe, require_runnable
from sky.task.options import Queueing


class SetupFailedError(SkyError):
    exit_code = JobStatus.FAILED_SETUP.exit_code


class StudyRequest(Struct, frozen=True, kw_only=True):
    """What the user asked for."""

    name: str
    task: Task
    design: Design
    repeats: int
    folder: Path
    queueing: Queueing = Queueing()
    retry_failed: bool = False


def run_study(session: Session, request: StudyRequest, reporter: Reporter) -> Study:
    _require_possible(session, request)
    lock = FileLock(f"{home.folder('locks')}/{session.cluster.name}.study")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise SkyError(f"Another `sky scale` is using {session.cluster.name}. Wait for it, or interrupt it.") from None
    try:
        return _StudyRunner(session, request, reporter).finish()
    finally:
        lock.release()


def _require_possible(session: Session, request: StudyRequest) -> None:
    if request.task.run is None:
        raise InvalidInputError("There is nothing to run. Give the task a `run`, or a command after `--`.")
    require_runnable(request.task)
    for size in request.design.sizes:
        task = request.design.task_at(request.task, size)
        try:
            require_fit(session.cluster, demands_of(task, request.queueing), task.num_nodes)
        except ResourcesUnavailableError as error:
            raise ResourcesUnavailableError(
                f"{request.design.axis}={size} does not fit, so nothing ran. {error}"
            ) from None


class _StudyRunner:
    def __init__(self, session: Session, request: StudyRequest, reporter: Reporter) -> None:
        self._session, self._request, self._reporter = session, request, reporter
        request.folder.mkdir(parents=True, exist_ok=True)
        earlier = load_study(request.folder)
        smallest = request.design.task_at(request.task, request.design.sizes[0])
        only_setup = structs.replace(smallest, run=None, envs=request.task.envs, name=f"{request.name}-setup")
        self._setup = pack_task(only_setup, Queueing(on_end=""), reporter, with_setup=True, with_mounts=True)
        self._files = without_results(self._setup.files, str(request.folder))
        digests = fingerprint(session.cluster.name, request.task, request.design, self._files)
        self._study = earlier or Study(
            name=request.name, design=request.design, fingerprint=digests, cluster_id=session.cluster.id
        )
        if changed := [key for key, digest in digests.items() if self._study.fingerprint.get(key) != digest]:
            left = " Its last job may still be running; see `sky queue`." if self._study.in_flight else ""
            raise InvalidInputError(
                f"{request.folder} holds a study that differs in: {', '.join(changed)}. "
                f"Undo the change to resume it, or start anew with another --out.{left}"
            )

    def finish(self) -> Study:
        study, request = self._study, self._request
        if request.retry_failed:
            study.runs = [run for run in study.runs if run.succeeded]
        done = {(run.size, run.repeat) for run in study.runs}
        in_flight = [study.in_flight.run] if study.in_flight and study.in_flight.run else []
        left = [run for run in dict.fromkeys(in_flight + request.design.order(request.repeats)) if run not in done]
        if not left:
            return study
        if done or in_flight:
            self._reporter.note(f"Resuming the study in {request.folder}: {len(done)} done, {len(left)} to go.")
        self._check_cluster()
        self._set_up()
        total = len(done) + len(left)
        for size, repeat in left:
            self._run(size, repeat, f"Run {len(study.runs) + 1} of {total}")
        return study

    def _check_cluster(self) -> None:
        study, cluster = self._study, self._session.cluster
        if cluster.status.is_off:
            raise ClusterNotUpError(f"Cluster {cluster.name} is {cluster.status}. Start it, and repeat this command.")
        if study.cluster_id != cluster.id:
            self._reporter.warn(f"{cluster.name} was launched anew since the study began, perhaps on other hosts.")
            study.cluster_id, study.is_set_up, study.in_flight = cluster.id, False, None
        unfinished = list_jobs(self._session, ListJobs(finished_limit=0), self._reporter).jobs
        if len(unfinished) > (study.in_flight is not None):
            self._reporter.warn(f"{cluster.name} has other unfinished jobs, which may slow the runs.")

    def _set_up(self) -> None:
        task = self._request.task
        if self._study.is_set_up or not (task.setup or task.file_mounts or task.bucket_mounts or task.volumes):
            return
        spec = structs.replace(self._setup.request.spec, mounts=self._files.mounts)
        prepared = self._setup._replace(request=structs.replace(self._setup.request, spec=spec))
        job, _ = self._submit_and_wait(prepared, None)
        self._study.is_set_up, self._study.in_flight = job.status == JobStatus.SUCCEEDED, None
        self._study.save(self._request.folder)
        if not self._study.is_set_up:
            logs = f"sky logs {self._session.cluster.name} {job.job_id}"
            raise SetupFailedError(f"Setup ended as {job.status} ({job.reason}), so nothing ran. See `{logs}`.")

    def _run(self, size: int, repeat: int, title: str) -> None:
        request = self._request
        name = f"{request.name}-{request.design.axis}{size}-{repeat}"
        task = structs.replace(request.design.task_at(request.task, size), workdir=None, name=name)
        prepared = pack_task(task, request.queueing, self._reporter, with_setup=False, with_mounts=False)
        job, metrics = self._submit_and_wait(prepared, (size, repeat), f"{title}: {request.design.axis}={size}")
        run = Run(
            size=size,
            repeat=repeat,
            job_id=job.job_id,
            status=job.status,
            reason=job.reason,
            started_at=job.started_at,
            wall_seconds=job.ended_at - job.started_at if job.started_at and job.ended_at else None,
            metrics=metrics,
            places=() if self._session.cluster.status.is_off else places_of(self._session, job.job_id),
        )
        self._study.runs.append(run)
        self._study.in_flight = None
        self._study.save(request.folder)
        reported = "".join(f", {name}={value:g}" for name, value in metrics.items())
        self._reporter.note(f"  {job.status} after {run.wall_seconds or 0:.1f} s{reported}")

    def _submit_and_wait(
        self, prepared: PreparedSubmission, run: tuple[int, int] | None, title: str = "Setup"
    ) -> tuple[Job, dict[str, float]]:
        study, files = self._study, self._files
        if study.in_flight is None or study.in_flight.run != run:
            study.in_flight = InFlight(os.urandom(16).hex(), run)
            study.save(self._request.folder)
        spec = structs.replace(
            prepared.request.spec,
            submission=study.in_flight.submission,
            snapshot=files.workdir,
            brought_files=files.workdir is not None,
            git_commit=files.git.commit,
            git_dirty=files.git.dirty,
        )
        prepared = prepared._replace(request=structs.replace(prepared.request, spec=spec), files=files)
        job_id = send(self._session, prepared, self._reporter).job_id
        self._reporter.note(f"{title}, job {job_id}")
        with tempfile.TemporaryFile() as log:
            job = write_log(self._session, Follow(job_id), log, self._reporter)
            if not job.status.is_final:
                name = self._session.cluster.name
                raise ClusterNotUpError(f"{name} stopped before job {job_id} ended. Start it, and repeat this command.")
            log.seek(0)
            return job, read_metrics(log)


def places_of(session: Session, job_id: int) -> tuple[RankPlacement, ...]:
    cluster, slots = session.cluster, session.call(GetSlots(job_id), Slots).slots
    live = session.call(Describe(), Description).nodes
    hosts = {node.index: node.address for node in live}
    if not cluster.offer.in_allocation:
        hosts |= {index: node.login.host if node.login else node.address for index, node in cluster.nodes_by_id.items()}
    capacities = dict(zip(cluster.offer.node_ids, cluster.offer.nodes, strict=True)) | {
        node.index: node.capacity for node in live
    }
    gpus = {(index, gpu.id): f"{gpu.type}#{gpu.selector}" for index, node in capacities.items() for gpu in node.gpus}
    return tuple(
        RankPlacement(
            hosts.get(slot.node, f"node {slot.node}"), tuple(gpus.get((slot.node, id), id) for id in slot.gpus)
        )
        for slot in slots
    )


def fingerprint(cluster: str, task: Task, design: Design, files: TaskFiles) -> dict[str, str]:
    """Returns a digest of each thing that all runs must share. Secrets count by name, as no value is ever stored."""
    parts = {key: value for key, value in describe(task).items() if key not in ("name", "warnings")} | {
        "workdir": files.workdir and _content_id(files.snapshots[files.workdir]),
        "file_mounts": [structs.replace(m, snapshot=_content_id(files.snapshots[m.snapshot])) for m in files.mounts],
        "cluster": cluster,
        "--over": (design.axis, design.sizes),
        "--mode": design.mode,
    }
    return {key: hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest() for key, value in parts.items()}


def _content_id(snapshot: LocalSnapshot) -> str:
    """Returns the snapshot's id without its modification times, since touching a file does not change a study."""
    manifest = decode_manifest(snapshot.manifest_bytes())
    entries = [(one.path, one.kind, one.mode, one.size, one.digest, one.target) for one in manifest.entries]
    return digest_of(msgspec.msgpack.encode({"entries": entries, "is_file": manifest.is_file, "mode": manifest.mode}))


def without_results(files: TaskFiles, results: str) -> TaskFiles:
    """Leaves out studies' results, which would otherwise make the workdir look changed whenever a study resumes."""
    ours = os.fsencode(os.path.realpath(results))
    kept = {old: _without_results(snapshot, ours) for old, snapshot in files.snapshots.items()}
    return files._replace(
        workdir=kept[files.workdir].id if files.workdir else None,
        mounts=tuple(structs.replace(mount, snapshot=kept[mount.snapshot].id) for mount in files.mounts),
        snapshots={snapshot.id: snapshot for snapshot in kept.values()},
    )


def _without_results(snapshot: LocalSnapshot, ours: bytes) -> LocalSnapshot:
    if snapshot.is_file:
        return snapshot

    def holds_study(path: bytes) -> bool:
        folder = os.path.normpath(os.path.join(snapshot.root, path))
        return folder == ours or os.path.exists(os.path.join(folder, os.fsencode(RECORD)))

    manifest = decode_manifest(snapshot.manifest_bytes())
    entries = [
        entry
        for entry in manifest.entries
        if not (os.fsdecode(os.path.basename(entry.path)) in OUR_FILES and holds_study(os.path.dirname(entry.path)))
    ]
    parents = {os.path.dirname(entry.path) for entry in entries}
    entries = [
        entry for entry in entries if entry.kind != "folder" or entry.path in parents or not holds_study(entry.path)
    ]
    encoded = encode_manifest(structs.replace(manifest, entries=tuple(entries)))
    found = Scan(
        id=digest_of(encoded),
        is_file=False,
        size=sum(entry.size for entry in entries),
        manifest=encoded,
        root_stamp=ABSENT,
        paths=[entry.path for entry in entries],
        stamps=[UNTRUSTED_STAMP] * len(entries),
        ignore_stamps={},
        ignore_digests={},
        findings=snapshot.scan.findings,
    )
    return LocalSnapshot(snapshot.given, snapshot.root, found)
