"""Hands a task, a pipeline or a sweep to the controller."""

import os
import shlex
import sys

import yaml
from msgspec import structs

from sky.model.cluster import Cluster
from sky.model.errors import InvalidInputError, JobNotFoundError, SkyError
from sky.model.jobs import NOTES
from sky.model.managed import ManagedStatus
from sky.model.reporter import Reporter
from sky.model.resources import Amount, Resources
from sky.model.task import GitState, Pipeline, Task
from sky.operations.jobs.files import TaskFiles, gather_files
from sky.operations.jobs.notices import tell_of_managed, tell_of_task
from sky.operations.jobs.submit import current_umask, pack_task, send
from sky.operations.managed import journal
from sky.operations.managed.host import managed_folder, read_settings, running_controller_cluster
from sky.operations.managed.listing import list_managed
from sky.operations.managed.places import candidates
from sky.operations.skypilot_config import warn_of_skypilot_settings
from sky.providers.registry import PROVIDERS, provider
from sky.remote.files.git_state import git_state
from sky.remote.runtime.install import choose_python, install_runtime
from sky.remote.runtime.survey import survey
from sky.remote.session import Session
from sky.state import config, home
from sky.state.cache import Notices
from sky.state.clusters import change_cluster
from sky.task.load import require_runnable
from sky.task.options import Queueing
from sky.task.text import read_text
from sky.transport.connect import transport_to

_CONTROLLER = "sky.operations.managed.controller"
_RESTARTS = 100  # Only a killed controller is restarted. A job's own failure is recorded, and ends no controller.
_POINTS_LIMIT = 10_000
_POINT_VARIABLE = "SKY_MANAGED_POINT"
_SETTINGS_FILES = (
    "~/.aws/config",
    "~/.aws/credentials",
    "~/.config/gcloud/application_default_credentials.json",
    "~/.kube/config",
    "~/.runpod/config.toml",
    "~/.ssh/config",
)


def submit(pipeline: Pipeline, queueing: Queueing, max_cost: float | None, reporter: Reporter) -> tuple[int, ...]:
    """Returns the id of the managed job, or of each point of its sweep."""
    if (points := len(queueing.points())) > _POINTS_LIMIT:
        raise InvalidInputError(
            f"A managed sweep has at most {_POINTS_LIMIT:,} points, not {points:,}. Split it, or use `sky exec`."
        )
    queueing = _without_ended_parents(queueing, reporter)
    if queueing.on_end is None:
        queueing = structs.replace(queueing, on_end=config.read_settings().on_end)
    for task in pipeline.tasks:
        tell_of_task(task, queueing, None, reporter)
        require_runnable(task)
        if task.run is None:
            raise InvalidInputError("A managed job needs something to run. Add `run`, or give a command after `--`.")
    may_pay = _ask_to_pay(pipeline, queueing, max_cost, reporter)
    cluster = running_controller_cluster(reporter)
    is_here, folder, token = cluster.nodes[0].login is None, managed_folder(cluster), os.urandom(8).hex()
    copies = _Copies(journal.ControllerFolder(folder).files(token))
    tasks = tuple(copies.relocated(_with_fixed_image(task, reporter)) for task in pipeline.tasks)
    files, name = copies.gather(reporter), pipeline.name or pipeline.tasks[0].name
    order = journal.Order(
        token=token,
        tasks=tasks,
        folder=folder,
        may_pay=may_pay,
        max_cost=max_cost,
        environment=dict(os.environ) | {"SKY_HOME": home.home()} if is_here else {"SKY_HOME": f"{folder}/home"},
        config=config_without_passwords(reporter) if not is_here and os.path.exists(config.config_path()) else None,
        git_states=copies.git_states(files),
        overrides=config.overrides,
        settings_stamp=_settings_stamp(),
        name=name,
        user=home.user_name(),
        umask=current_umask() if is_here else None,
        queueing=queueing,
    ).encode()
    if len(order) > journal.SIZE_LIMIT:
        raise InvalidInputError("The task is too large for a managed job. Move its scripts into files in its workdir.")
    python = sys.executable if is_here else _install_client(cluster, reporter)
    start = f'{shlex.quote(python)} -P -m {_CONTROLLER} "${{0%/*}}"'  # The script lies in the job's folder.
    controller = Task(
        name=name,
        resources=(Resources(cpus=Amount(value=0)),),
        secrets={journal.VARIABLE: order},
        # A sweep's first job hands over all its points. The pause keeps a controller that cannot start from using
        # up its restarts at once.
        run=f'[ "${{{_POINT_VARIABLE}:-0}}" = 0 ] || exit 0; '
        f'{{ {start}; }} 2>> "${{0%/*}}/{NOTES}" || {{ sleep 2; exit 1; }}',
    )
    # Each point has a job there for the sake of its id. One job may go on as the controller, so two run at once.
    handing_over = Queueing(retries=_RESTARTS, on_end="", enforce_limits=False)
    if points:
        handing_over = structs.replace(handing_over, sweep={_POINT_VARIABLE: range(points)}, max_parallel=2)
    prepared = pack_task(controller, handing_over, reporter, with_setup=False, with_mounts=False)
    prepared = prepared._replace(files=files).with_spec(mounts=files.mounts, is_controller=True)
    with Session(cluster) as session:
        job_ids = send(session, prepared, reporter).job_ids
    with Notices(cluster.id) as notices:
        if is_here and notices.is_new("local controller"):
            reporter.warn(
                "The controller of managed jobs runs on this machine, so recovery pauses while it sleeps. "
                "To prevent that, name an always-on cluster in config.yaml: `jobs: {controller: NAME}`."
            )
    return job_ids


def _settings_stamp() -> str:
    paths = [config.config_path(), *map(os.path.expanduser, _SETTINGS_FILES)]
    return " ".join(str(os.stat(path).st_mtime_ns) if os.path.exists(path) else "-" for path in paths)


def _with_fixed_image(task: Task, reporter: Reporter) -> Task:
    """Every attempt runs the same image, even if its tag moves."""
    if not any(resources.image_id for resources in task.resources):
        return task
    from sky.operations.jobs.images import with_pinned_images  # The registry's client is slow to load.

    return with_pinned_images(task, reporter)


def _without_ended_parents(queueing: Queueing, reporter: Reporter) -> Queueing:
    """Checks the managed jobs that --after and --after-any name, and leaves out those that have ended well enough."""
    if not (queueing.after or queueing.after_any):
        return queueing
    known = {job.job_id: job.status for job in list_managed(reporter)}
    for parent in (*queueing.after, *queueing.after_any):
        if parent not in known:
            raise JobNotFoundError(f"There is no managed job {parent} to wait for. `sky jobs queue` lists them.")
        if parent in queueing.after and known[parent].is_final and known[parent] != ManagedStatus.SUCCEEDED:
            raise InvalidInputError(
                f"Managed job {parent} has ended {known[parent]}, so this one could never start. "
                "--after-any waits whatever the outcome."
            )
    after, after_any = (
        [job for job in jobs if not known[job].is_final] for jobs in (queueing.after, queueing.after_any)
    )
    return structs.replace(queueing, after=after, after_any=after_any)


def config_without_passwords(reporter: Reporter) -> str:
    """The text of config.yaml for a controller on another host. Comments and anchors may hold passwords too."""
    root = yaml.compose(read_text(config.config_path()), yaml.SafeLoader)
    if not isinstance(root, yaml.MappingNode):
        return ""
    root.value = [(key, value) for key, value in root.value if not str(key.value).startswith("x-")]
    had_password = False
    nodes: list[yaml.Node] = [root]
    for node in nodes:
        if isinstance(node, yaml.MappingNode):
            kept = [(key, value) for key, value in node.value if key.value != "password"]
            had_password |= len(kept) < len(node.value)
            node.value = kept
            nodes += (value for _, value in kept)
        elif isinstance(node, yaml.SequenceNode):
            nodes += node.value
    if had_password:
        reporter.warn("The passwords in config.yaml stay here, so the controller needs an SSH key for those hosts.")
    return str(yaml.serialize(root, allow_unicode=True))


class _Copies:
    """The controller's own copies of the user's files, so that every attempt runs them as they were submitted."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._sources: dict[str, str] = {}
        self._workdirs: set[str] = set()

    def relocated(self, task: Task) -> Task:
        workdir = self._copy_of(task.workdir) if isinstance(task.workdir, str) else task.workdir
        self._workdirs |= {workdir} if isinstance(workdir, str) else set()
        buckets = {
            place: structs.replace(bucket, uploads=tuple(map(self._copy_of, bucket.uploads)))
            for place, bucket in task.bucket_mounts.items()
        }
        mounts = {place: self._copy_of(source) for place, source in task.file_mounts.items()}
        return structs.replace(task, workdir=workdir, file_mounts=mounts, bucket_mounts=buckets)

    def gather(self, reporter: Reporter) -> TaskFiles:
        return gather_files(Task(file_mounts=self._sources), reporter, with_mounts=True, as_workdirs=self._workdirs)

    def git_states(self, files: TaskFiles) -> dict[str, GitState]:
        snapshots = {os.fsdecode(mount.destination): files.snapshots[mount.snapshot] for mount in files.mounts}
        return {place: git_state(snapshots[place]) for place in self._workdirs}

    def _copy_of(self, source: str) -> str:
        # The last names stay, since they are what identifies a path such as ~/.aws/config as credentials.
        place = "/".join([self._folder, str(len(self._sources)), *filter(None, source.split("/")[-3:])])
        self._sources[place] = source
        return place


def _ask_to_pay(pipeline: Pipeline, queueing: Queueing, max_cost: float | None, reporter: Reporter) -> bool:
    if read_settings().controller is None:
        # The controller will plan as we do, so what fits nowhere can be refused at once.
        offers = []
        for task in pipeline.tasks:
            found = candidates(task, max_cost, reporter, queueing)
            tell_of_managed(task, found[0], reporter)
            offers += found
        warn_of_skypilot_settings((offer.provider for offer in offers), reporter)
        if not (paid := [offer for offer in offers if offer.paid]):
            return False
        reporter.choices([*(offer for offer in offers if not offer.paid), *paid])
    else:
        for task in pipeline.tasks:
            tell_of_managed(task, None, reporter)
        places = {
            resources.infra and resources.infra.provider for task in pipeline.tasks for resources in task.resources
        }
        clouds = [name for name, entry in PROVIDERS.items() if entry.kind == "cloud"]
        clouds = [name for name in clouds if name in places or (None in places and provider(name).is_set_up())]
        warn_of_skypilot_settings([*clouds, *(name for name in places if isinstance(name, str))], reporter)
        if not clouds:
            return False
    limit = f"for up to ${max_cost:.2f}" if max_cost is not None else "with no --max-cost"
    at_once = (
        f" for {queueing.max_parallel or 1} of its points at a time (see --max-parallel)" if queueing.sweep else ""
    )
    if not reporter.confirm(f"This job may rent machines{at_once}, {limit}. Go ahead?"):
        raise SkyError("Nothing was started: paid machines need a yes.")
    return True


def _install_client(cluster: Cluster, reporter: Reporter) -> str:
    head = change_cluster(cluster, controls_jobs=True).nodes[0]
    transport = transport_to(head.login)
    facts = survey(
        transport, head.folder.rsplit("/", 3)[0], cluster.offer.hosts[0].python if cluster.offer.hosts else None
    )
    return install_runtime(transport, facts, choose_python([facts]), reporter, whole_client=True)
