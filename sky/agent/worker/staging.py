"""Lays out what a rank needs before it starts: its folder, its mounts, its script and its variables."""

import os
from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, msgpack, structs

from sky.agent.containers.node import Containers
from sky.agent.layout import NodeFolder
from sky.agent.messages import Prepare, RankId
from sky.agent.rank_files import RankFiles, read_record
from sky.agent.shims.cluster_python import INSTALLER, ClusterPython
from sky.agent.workdir.destinations import Destinations
from sky.agent.workdir.job_folders import JobFolder, JobFolders
from sky.agent.workdir.mounts import Mounts
from sky.agent.workdir.needs import words_of
from sky.agent.workdir.store import Store
from sky.agent.workdir.uploads import open_store
from sky.agent.workdir.view import code_binds
from sky.agent.worker import drivers, limits
from sky.agent.worker.bucket_mounts import BucketStaging
from sky.agent.worker.environment import LoginEnvironment, job_environment, with_submitters_shell
from sky.agent.worker.rank_scripts import RankScripts
from sky.agent.worker.supervisor import Launch
from sky.agent.worker.volumes import mount_volume
from sky.common.atomic import write_private
from sky.model.gpus import Gpu
from sky.model.images import ContainerRuntime
from sky.model.jobs import SETUP_ATTEMPT, JobSpec, result_file
from sky.model.snapshot import content_id, decode_manifest
from sky.protocol.messages import CheckMounts
from sky.protocol.node_config import NodeConfig


class Staged(Struct, frozen=True):
    launch: Launch
    submission: str
    notes: tuple[str, ...]
    setup_fingerprint: bytes | None  # This is stored if the rank succeeds, so that the same setup is skipped.


class Staging:
    """Turns a Prepare into a Launch, and clears up after the rank. Staging an allocation is head/offline.py's job."""

    def __init__(self, node: NodeFolder, config: NodeConfig) -> None:
        self._node, self._config = node, config
        self._holder_prefix = f"node-{config.index}-"
        self.store = Store(node.store)
        self._python = ClusterPython(node)
        self.login = LoginEnvironment(config.inherits_environment, self._python.add_to)
        self._folders = JobFolders(node.cluster, self.store, os.path.expanduser("~"))
        self._work_folder = self._folders.work_folder
        self._ranks_after_setup: set[RankId] = set()
        self._scripts = RankScripts()
        self.mounts = Mounts(f"{node.root}/mounts", self.store, node.work_folder, os.path.expanduser("~"))
        self.destinations = Destinations(node, self.mounts, may_sudo=config.may_sudo)
        self._containers = Containers(node, config)
        self._work_folder.link_home(os.path.expanduser("~"))

    def container_runtime(self) -> ContainerRuntime:
        return self._containers.runtime(self.login.get())

    def check(self, request: CheckMounts) -> None:
        """Raises SkyError if this node could not give a job its container or its mounts."""
        if request.in_container:
            self.container_runtime()
        for mount in request.mounts:
            self.destinations.check(mount.destination, mount.is_file, in_container=request.in_container)

    def stage(self, request: Prepare, gpus: Sequence[Gpu], buckets: BucketStaging) -> Staged:
        """Returns how to launch the rank. Nothing is started yet, apart from bucket mounts."""
        spec, is_setup = request.spec, request.rank.attempt == SETUP_ATTEMPT
        if is_setup:
            self._mount_volumes(spec, buckets)  # Files may be copied into them.
        # Files come first, since they may be the buckets' credentials.
        on_host = structs.replace(request, spec=self.destinations.on_host(spec)) if is_setup else request
        notes = self._apply_mounts(on_host, buckets) if is_setup else []
        notes += buckets.mount(on_host)
        copies = buckets.copies(on_host) if is_setup else ""
        if is_setup:
            notes += self.destinations.notes(spec)
        script = spec.setup if is_setup else spec.script
        fingerprint = None
        if is_setup and script is not None:
            fingerprint = _setup_fingerprint(self._node, self._config, request)
            if not spec.force_setup and self._last_setup() == fingerprint:
                script, fingerprint = None, None
                notes.append("Setup was skipped: nothing has changed since it last ran. --force-setup runs it.")
        login, text = self.login.get(), _text_of(request, script)
        folder = self._folders.enter(
            request.rank.job_id, self._holder(request.rank), spec, text, login.get(b"PATH", b"")
        )
        if fingerprint:
            self._forget_setup()
        if spec.setup is not None and not is_setup:
            self._ranks_after_setup.add(request.rank)
        copies = copies.replace(f"{self._node.work_folder}/", f"{folder.covering_copy or folder.path}/")
        if spec.container:
            variables = self._plan_container(request, gpus, login, folder, copies)
            copies = ""  # The container's launcher makes them.
        else:
            variables = job_environment(login, self._node, self._config, request, gpus, folder.path)
            variables = self._python.add_to(variables, may_install=self._may_install(request, text))
        if spec.call:
            result = result_file(self._node.cluster, request.rank.job_id, request.rank.attempt, request.rank.rank)
            variables |= self.store.paths(spec.call) | {b"SKY_CALL_RESULT": os.fsencode(result)}
        files = RankFiles(self._node, request.rank)
        os.makedirs(files.folder, exist_ok=True)
        self._scripts.write(files.script, script or b"", spec.submission if request.point and not is_setup else None)
        os.close(os.open(files.log, os.O_WRONLY | os.O_CREAT, 0o600))  # A bad disk must show before the rank starts.
        launch = Launch(
            command=(b"bash", os.fsencode(files.script), *(() if is_setup else spec.arguments)),
            environment=self._folders.environment(variables, folder, spec.submission, text),
            folder=os.fsencode(folder.path),
            log=files.log,
            record=files.record,
            time_limit=None if is_setup else spec.time_limit,
            takes_notice=spec.takes_notice,
            lease_file=self._node.lease_file if self._config.index and spec.needs_lease and not is_setup else None,
            lock_file=self._node.setup_lock if fingerprint else None,
            node_to_flush=self._node.path if buckets.mounter.has_cached else None,
            grace_seconds=spec.grace_seconds,
            log_limit=spec.log_limit,
            umask=request.shell.umask if request.shell else None,
            is_in_gang=spec.num_nodes > 1 and not is_setup,
            is_sweep_point=bool(request.point) and spec.num_nodes == 1 and not is_setup,
        )
        context = drivers.RankContext(
            node=self._node,
            config=self._config,
            request=request,
            gpus=gpus,
            work_folder=self._work_folder,
            covering_copy=folder.covering_copy,
            private_mounts=self.destinations.private_mounts(),
            bucket_copies=copies,
        )
        is_in_docker = spec.container is not None and self._containers.runtime(login) == "docker"
        launch, unenforced = limits.confine(
            drivers.wrap(launch, context), request, self._config, is_in_docker=is_in_docker
        )
        return Staged(launch, spec.submission, (*notes, *folder.notes, *unenforced), fingerprint)

    def clear(self, rank: RankId) -> tuple[str, ...]:
        """Undoes `stage` once the rank has ended. Returns notes for the job's log."""
        drivers.clean_up(self._node, rank)
        limits.clean_up(self._config, rank)
        if rank in self._ranks_after_setup:
            self._ranks_after_setup.discard(rank)
            self._suspect_setup_if_failed(rank)
        return tuple(self._folders.leave(rank.job_id, self._holder(rank), was_setup=rank.attempt == SETUP_ATTEMPT))

    def remember_setup(self, fingerprint: bytes) -> None:
        write_private(self._node.setup_fingerprint_file, fingerprint)

    def staged_ranks(self) -> list[RankId]:
        return [
            RankId.parse(holder.removeprefix(self._holder_prefix))
            for _, holder in self._work_folder.holders(self._holder_prefix)
        ]

    def _plan_container(
        self, request: Prepare, gpus: Sequence[Gpu], login: dict[bytes, bytes], folder: JobFolder, copies: str
    ) -> dict[bytes, bytes]:
        """Returns the rank's variables. The image's take the place of the login's and the submitter's."""
        if request.shell:
            login = with_submitters_shell(login, request.shell, replaces=self._config.shares_gpus)
        binds = code_binds(self._work_folder, folder.covering_copy) if folder.covering_copy else []
        mounts = self.destinations.container_mounts()
        planned = self._containers.plan(request, gpus, login, mounts=mounts, code_binds=binds, bucket_copies=copies)
        without_shell = structs.replace(request, shell=None)
        return job_environment(planned.base, self._node, self._config, without_shell, gpus, folder.path) | planned.gpus

    def _mount_volumes(self, spec: JobSpec, buckets: BucketStaging) -> None:
        for destination, volume in sorted(spec.volumes.items()):
            name = os.fsencode(destination.rstrip("/"))
            # A volume is a link, which needs the same rights as a file.
            is_file = not os.path.isdir(self.mounts.resolve(name))
            place = self.destinations.claim(name, is_file, in_container=spec.container is not None)
            buckets.refuse_inside_mount(place)
            mount_volume(self._node, destination, volume, os.fsdecode(self.mounts.resolve(place)))

    def _apply_mounts(self, request: Prepare, buckets: BucketStaging) -> list[str]:
        notes, owners = [], request.spec.snapshots(with_mounts=True)
        for mount in request.spec.mounts:
            buckets.refuse_inside_mount(mount.destination)
            notes += self.mounts.apply(mount, open_store(self._node, owners[mount.snapshot]))
        return notes

    def _may_install(self, request: Prepare, text: bytes) -> bool:
        """Whether the rank names pip or uv. Only a setup pays for a search of the scripts that it runs."""
        if text and request.spec.snapshot and request.rank.attempt == SETUP_ATTEMPT:
            manifest = self._work_folder.manifest(request.spec.snapshot)
            text = b" ".join(words_of(text, manifest, self.store))
        return INSTALLER.search(text) is not None

    def _suspect_setup_if_failed(self, rank: RankId) -> None:
        """A setup can fail in the middle and still exit 0, so the next launch repeats it after a failed job."""
        record = read_record(RankFiles(self._node, rank).record)
        if record and record.outcome and record.outcome.cause == "exited" and record.outcome.exit_code:
            self._forget_setup()

    def _last_setup(self) -> bytes | None:
        with suppress(FileNotFoundError), open(self._node.setup_fingerprint_file, "rb") as file:
            return file.read()
        return None

    def _forget_setup(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._node.setup_fingerprint_file)

    def _holder(self, rank: RankId) -> str:
        return f"{self._holder_prefix}{rank}"


def _text_of(request: Prepare, script: bytes | None) -> bytes:
    """Returns all the text by which a rank may name files and programs. Search paths are redirected instead."""
    if script is None:
        return b""
    values = [value for name, value in request.spec.envs.items() if not name.endswith(b"PATH")]
    return b"\n".join((script, *request.spec.arguments, *values, *map(os.fsencode, request.point.values())))


def _setup_fingerprint(node: NodeFolder, config: NodeConfig, request: Prepare) -> bytes:
    """Returns a hash of all that setup is given. Modification times are left out, so `touch` changes nothing."""
    spec = request.spec
    contents = {
        snapshot: content_id(decode_manifest(open_store(node, owner).manifest_bytes(snapshot)))
        for snapshot, owner in spec.snapshots(with_mounts=True).items()
    }
    inputs = (
        spec.setup,
        sorted(spec.setup_variables.items()),
        sorted(request.secrets.items()),
        [structs.replace(mount, snapshot=contents[mount.snapshot]) for mount in spec.mounts],
        spec.buckets,
        spec.snapshot and contents[spec.snapshot],
        *([spec.container.image.digest] if spec.container else []),
        *spec.volumes.items(),
    )
    return config.credentials.fingerprint(msgpack.encode(inputs))
