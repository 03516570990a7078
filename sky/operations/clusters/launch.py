"""Launches a task: reuses the cluster of that name, or creates one from the first offer that can be provisioned."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from sky.common.backoff import pauses
from sky.model.cluster import Cluster, Offer, price_in_words
from sky.model.companions import companion_number, first_job_id
from sky.model.errors import ClusterNotFoundError, ClusterNotUpError, ResourcesUnavailableError, SkyError
from sky.model.images import container_image, registry_login
from sky.model.reporter import Reporter
from sky.model.resources import AWAIT_JOB_SECONDS, Autostop
from sky.model.states import ClusterEvent, ClusterStatus, JobStatus
from sky.model.task import Task
from sky.operations.clusters import attach, drift, roster
from sky.operations.clusters.absent import attend_to_absent_hosts
from sky.operations.clusters.allocation import require_allocation, submit_to_site
from sky.operations.clusters.autostop import record_cached_mounts, warn_of_lost_logs
from sky.operations.clusters.cloud import require_consent
from sky.operations.clusters.cost import spent_on, telling_of_cost
from sky.operations.clusters.kinds import lifecycle_of
from sky.operations.clusters.lifecycle import ClusterEndedError, account_for, provider_of, set_status
from sky.operations.clusters.plan import cluster_to_launch_on, new_cluster
from sky.operations.clusters.provision import roll_back
from sky.operations.jobs.files import tell_of_files
from sky.operations.jobs.fit import demands_of, require_fit
from sky.operations.jobs.missing_programs import warn_of_missing_programs
from sky.operations.jobs.notices import remember_setup, tell_of_launch, tell_of_reuse, tell_of_task, unmet_keys
from sky.operations.jobs.submit import PreparedSubmission, Submission, pack_task, queueing_for, send
from sky.planning.choose import Failover
from sky.protocol.messages import ChangeRoster, Describe, Description, Done, Jobs, ListJobs, Resume
from sky.providers.registry import provider
from sky.remote.credentials import save_registry_login
from sky.remote.parallel import do_each, try_each
from sky.remote.session import Session
from sky.state.clusters import add_cluster, change_cluster
from sky.state.locks import cluster_lock
from sky.state.lookup import clusters_named, find_cluster, get_cluster, record_command, with_companions
from sky.task.load import require_runnable
from sky.task.options import Launching, Queueing

_REJOIN_WAIT_SECONDS = 60
_UNREADY_WAIT_SECONDS = 5  # A launch waits this long for a node that runs but is not ready.
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
_MOST_PAID_FAILURES = 3  # A fault such as a blocked network follows the launch to every zone.


class _FullError(ResourcesUnavailableError):
    """No offer could be provisioned, and at least one failed only for lack of capacity or quota."""

    def __init__(self, name: str, attempts: Sequence[str]) -> None:
        super().__init__(f"{_could_not_start(name, attempts)} -r keeps trying.")
        self.last_attempt = attempts[-1]


class _Running(NamedTuple):
    cluster: Cluster
    was_live: bool  # The head was already running, so nothing was provisioned.
    problems: list[str]  # Each says why a node is left out.


def launch(
    task: Task, name: str, launching: Launching, queueing: Queueing, command: str, reporter: Reporter
) -> Submission:
    """On a pool whose hosts cannot all reach each other, the cluster's companions are launched too."""
    if launching.offers:  # A managed job chooses among the groups of hosts by itself.
        return _launch_on(task, name, launching, queueing, command, reporter)
    if cluster := find_cluster(name):
        _start_companions(cluster, launching, reporter)
    target = cluster_to_launch_on(name, task, queueing, reporter)
    submission = _launch_on(task, target.name if target else name, launching, queueing, command, reporter)
    if (main := find_cluster(name)) and main.offer.roster:
        if cluster is None or cluster.offer.cut_off != main.offer.cut_off:
            _start_companions(main, launching, reporter)
        if others := [one for one in with_companions(name) if one.name != submission.cluster]:
            _prepare_others(others, task, launching, command, reporter)
    return submission


def _start_companions(main: Cluster, launching: Launching, reporter: Reporter) -> None:
    """The cluster works without a companion, so a failure is a warning."""
    if not main.offer.cut_off or companion_number(main.name):
        return
    from sky.operations.clusters.companions import forget_refusals, missing_companions  # Most pools are whole.

    def start_one(name: str) -> None:
        with cluster_lock(name, reporter):
            if not (find_cluster(name) or attach.attach_to_namesake(offers[name], name, reporter)):
                create_cluster(name, [offers[name]], Launching(autostop=launching.autostop or main.autostop), reporter)
                reporter.note(f"Commands for {main.name} cover {name} too. Its job ids begin at {first_job_id(name)}.")

    try:
        offers = missing_companions(with_companions(main.name), reporter)
        do_each(start_one, list(offers))
        if main.offer.refused_hosts:
            forget_refusals(main, [host for offer in offers.values() for host in offer.hosts], reporter)
    except SkyError as error:
        reporter.warn(f"Some hosts take no jobs until `sky launch -c {main.name}` is repeated. {error}")


def _prepare_others(
    clusters: Sequence[Cluster], task: Task, launching: Launching, command: str, reporter: Reporter
) -> None:
    """Gives the task's files and setup to the clusters that do not run it, as every node of one cluster gets them."""
    from sky.operations.clusters.companions import preparation_of  # Most pools are not split.

    def prepare(cluster: Cluster) -> Submission:
        how = structs.replace(launching, console=None)
        return _launch_on(preparation_of(task), cluster.name, how, Queueing(on_end=""), command, Reporter())

    reporter.step(f"Preparing {', '.join(cluster.name for cluster in clusters)}")
    for cluster, result in zip(clusters, try_each(prepare, clusters), strict=True):
        if isinstance(result, SkyError):
            reporter.warn(f"{cluster.name} did not get this launch's files and setup: {result}")
        elif result.job_id and task.setup and launching.setup:
            reporter.note(f"The setup runs on {cluster.name} too, as job {result.job_id}.")


def _launch_on(
    task: Task, name: str, launching: Launching, queueing: Queueing, command: str, reporter: Reporter
) -> Submission:
    tell_of_task(task, queueing, find_cluster(name), _audience(launching, reporter))
    require_runnable(task)
    prepared = _pack(task, launching, queueing, reporter)

    def submit_task(cluster: Cluster) -> Submission:
        changes_container = any(map(container_image, task.resources)) or prepared.request.spec.leaves_container
        mounts = task.file_mounts or task.bucket_mounts or task.volumes
        if not any((changes_container, task.run, task.setup and launching.setup, task.workdir, mounts)):
            return Submission(name, ())
        warn_of_missing_programs(task if launching.setup else structs.replace(task, setup=None), cluster, reporter)
        record_cached_mounts(cluster, task, reporter)
        if launching.before_sending:
            launching.before_sending(cluster)
        with Session(cluster) as session:
            submission = send(session, prepared, reporter)
        if launching.setup and not launching.offers:
            remember_setup(task, cluster)
        return submission

    with telling_of_cost(name, _audience(launching, reporter)):
        with cluster_lock(name, reporter):
            cluster = find_cluster(name)
            if cluster:
                cluster = _reuse(cluster, task, launching, queueing, reporter)
            if cluster is None and not launching.may_provision:
                raise ClusterNotFoundError(f"Cluster {name} has ended.")
            if cluster is None:
                cluster = _create(name, task, prepared, launching, queueing, reporter)
            record_command(cluster, command)
            attend_to_absent_hosts(cluster, reporter)
            # A staged allocation gets its job before it joins the site's queue.
            if cluster.status == ClusterStatus.INIT:
                submission = submit_task(cluster)
                submit_to_site(cluster, reporter)
                return submission
        return submit_task(cluster)


def start(name: str, autostop: Autostop | None, reporter: Reporter, *, need_every_node: bool = True) -> Cluster:
    """Starts a recorded cluster. If a node is left out, the rest runs, and ClusterNotUpError is raised."""
    get_cluster(name)  # An unknown name is refused before it gets a lock file.
    with cluster_lock(name, reporter), telling_of_cost(name, reporter):
        running = _ensure_running(get_cluster(name), autostop, None, reporter, inspect_workers=need_every_node)
        cluster = running.cluster
        attend_to_absent_hosts(cluster, reporter)
        if running.was_live and need_every_node:
            if cluster.offer.roster:
                found = roster.ask_head(cluster, ChangeRoster(probe_gpus=True))
                cluster = roster.follow(cluster, found.roster, reporter)
            drift.warn_of_changed_config(cluster, reporter)
            drift.warn_of_changed_gpus(cluster, reporter)
            if running.problems:
                raise ClusterNotUpError(_nodes_left_out(running))
            reporter.note(f"Cluster {name} is up on {cluster.offer.infra}: {cluster.offer.summary}.")
        if cluster.status == ClusterStatus.UP:
            return cluster
        if cluster.status == ClusterStatus.INIT:
            cluster = submit_to_site(cluster, reporter)
    return require_allocation(cluster, reporter)


def _audience(launching: Launching, reporter: Reporter) -> Reporter:
    """The user of a managed job saw all notices when they submitted it, so its launches give none."""
    return Reporter() if launching.offers else reporter


def _pack(task: Task, launching: Launching, queueing: Queueing, reporter: Reporter) -> PreparedSubmission:
    queueing = queueing_for(launching.console, queueing)
    prepared = pack_task(task, queueing, reporter, with_setup=launching.setup, with_mounts=True)
    if launching.submission:
        prepared = prepared.with_spec(submission=launching.submission, takes_notice=True)
    if launching.user:
        prepared = prepared.with_spec(user=launching.user)
    if launching.console:
        prepared = prepared.with_spec(console=launching.console)
    if launching.shell:
        prepared = prepared._replace(request=structs.replace(prepared.request, shell=launching.shell))
    if "image_id" in launching.flags and not prepared.images:
        prepared = prepared.with_spec(leaves_container="for good")
    if launching.git:
        prepared = prepared.with_spec(git_commit=launching.git.commit, git_dirty=launching.git.dirty)
    if launching.force_setup and task.setup:
        prepared = prepared.with_spec(force_setup=True)
    return prepared


def _create(
    name: str, task: Task, prepared: PreparedSubmission, launching: Launching, queueing: Queueing, reporter: Reporter
) -> Cluster:
    # A launch on a running cluster need not load planning and provisioning.
    from sky.operations.clusters.plan import workable_offers

    def create_from(offers: Sequence[Offer], launching: Launching) -> Cluster:
        return _create_from(offers, name, task, prepared, launching, queueing, reporter)

    offers = launching.offers or workable_offers(task, name, launching, queueing, reporter, dryrun=False)
    if launching.offers or not offers[0].in_pods:
        return create_from(offers, launching)
    # Only an attempt shows that Kubernetes is full, so the other providers are asked only after that.
    try:
        return create_from(offers, structs.replace(launching, retry_until_up=False))
    except _FullError as full:
        try:
            offers = workable_offers(
                task, name, launching, queueing, reporter, dryrun=False, without=offers[0].provider
            )
        except ResourcesUnavailableError:
            if not launching.retry_until_up:
                raise full from None
        reporter.note(full.last_attempt)
    return create_from(offers, launching)


def _create_from(
    offers: Sequence[Offer],
    name: str,
    task: Task,
    prepared: PreparedSubmission,
    launching: Launching,
    queueing: Queueing,
    reporter: Reporter,
) -> Cluster:
    # The name of a managed job's cluster is made to be unique.
    found = None if launching.offers else attach.attach_to_namesake(offers[0], name, reporter)
    if found and (reused := _reuse(found, task, launching, queueing, reporter)):
        return reused
    if offers[0].paid:
        from sky.planning.preflight import preflight, warn_of_plain_tcp

        offers = preflight(task, offers, reporter)
        warn_of_plain_tcp(offers[0], reporter)
    if prepared.images:
        offers = prepared.images.usable_offers(offers, reporter)
    # The notices are given before anything is rented. Once the cluster exists, they are recorded as given.
    tell_of_launch(task, launching, queueing, offers[0], None, _audience(launching, reporter))
    tell_of_files(prepared.files, None, _audience(launching, reporter))
    cluster = create_cluster(name, offers, launching, reporter, task)
    if not launching.offers:
        attach.warn_of_rival(cluster, reporter)
    tell_of_task(task, queueing, cluster, Reporter())
    tell_of_launch(task, launching, queueing, cluster.offer, cluster.id, Reporter())
    tell_of_files(prepared.files, cluster.id, Reporter())
    return cluster


def _reuse(
    cluster: Cluster, task: Task, launching: Launching, queueing: Queueing, reporter: Reporter
) -> Cluster | None:
    """Makes an existing cluster ready for the task. Returns None if the cluster turns out to have ended."""
    lifecycle, demands = lifecycle_of(cluster), demands_of(task, queueing)
    task_here = structs.replace(task, resources=cluster.alternatives_here(task))
    closest = min(task_here.resources, key=lambda resources: len(unmet_keys(resources, task, cluster)))
    if lifecycle.has_final_offer(cluster):
        require_fit(cluster, demands, task.num_nodes)
    try:
        autostop, may_provision = launching.autostop_for(closest), launching.may_provision
        running = _ensure_running(
            cluster, autostop, task_here, reporter, inspect_workers=False, may_provision=may_provision
        )
    except ClusterNotFoundError as error:
        reporter.note(error.cause if isinstance(error, ClusterEndedError) else str(error))
        return None
    cluster = running.cluster
    if running.problems:
        reporter.warn(_nodes_left_out(running))
    if running.was_live:
        drift.warn_once_of_changed_config(cluster, reporter)
    require_fit(cluster, demands, task.num_nodes)
    tell_of_reuse(task, cluster, launching.flags, reporter)
    cluster = lifecycle.open_ports(cluster, closest, reporter)
    tell_of_launch(task, launching, queueing, cluster.offer, cluster.id, _audience(launching, reporter))
    return cluster


def _ensure_running(
    cluster: Cluster,
    autostop: Autostop | None,
    task: Task | None,
    reporter: Reporter,
    *,
    inspect_workers: bool,
    may_provision: bool = True,
) -> _Running:
    """Provisions the cluster again, unless it is live: then it keeps its processes and its version of sky.

    A cluster in an allocation may be left PENDING, or INIT and ready to be submitted.
    With `inspect_workers`, the workers of a live cluster are inspected even if its head knows of no problem.
    """
    with Session(cluster) as session:
        if (head := _live_head(session, reporter)) is None:
            was_stopped = cluster.status == ClusterStatus.STOPPED
            cluster = session.cluster = attach.catch_up(cluster, reporter)
            head = _live_head(session, reporter) if was_stopped else None
        running = _resume(session, head, reporter, inspect_workers=inspect_workers) if head else None
    if running and not autostop:
        return running
    if not (running or may_provision):
        raise ClusterNotUpError(f"Cluster {cluster.name} is not running.")
    # A launch on a running cluster need not load SQLAlchemy.
    from sky.operations.clusters.autostop import change_autostop, require_possible

    if running and autostop:
        return running._replace(cluster=change_autostop(running.cluster, autostop, reporter, AWAIT_JOB_SECONDS))
    provider_of(cluster)  # This refuses credentials for another account.
    require_possible(cluster, autostop)
    _keep_registry_login(cluster, task)
    return _Running(lifecycle_of(cluster).provision_again(cluster, autostop, task, reporter), False, [])


def _keep_registry_login(cluster: Cluster, task: Task | None) -> None:
    if (
        task
        and provider(cluster.offer.provider).nodes_run_image
        and (login := registry_login(task.envs | task.secrets))
    ):
        save_registry_login(cluster, login)


def _live_head(session: Session, reporter: Reporter) -> Description | None:
    """Describes the head if it runs and will go on running. A stop that cannot be undone is finished here."""
    cluster, lifecycle = session.cluster, lifecycle_of(session.cluster)
    if not cluster.has_been_up or cluster.status not in (ClusterStatus.UP, ClusterStatus.UNKNOWN):
        return None
    try:
        head = session.call(Describe(ask_nodes=len(cluster.nodes) > 1), Description)
    except SkyError:
        return None
    if not head.running or head.shutdown:
        return None
    if cluster.teardown and lifecycle.is_being_stopped(cluster):
        return None
    if head.problem and lifecycle.has_hosts_to_replace(cluster):
        return None
    if cluster.teardown and _is_too_late_to_resume(session, head):
        lifecycle.finish_stop(cluster, reporter)
        return None
    return head


def _is_too_late_to_resume(session: Session, head: Description) -> bool:
    """Whether an interrupted stop has gone too far to be undone."""
    if not session.cluster.runs_release_1:
        # The hosts go on ending their processes after the client has gone, so a head that answers may be about to go.
        return head.is_drained and session.cluster.teardown == "ending"
    # A head of release 1 cannot say whether it was drained, nor resume. If a job runs there, the stop never reached it.
    jobs = session.call(ListJobs(finished_limit=0), Jobs).jobs
    return not any(job.status in (JobStatus.RUNNING, JobStatus.SETTING_UP) for job in jobs)


def _resume(session: Session, head: Description, reporter: Reporter, *, inspect_workers: bool) -> _Running:
    """Makes a live cluster take jobs on all its nodes, as far as that is possible."""
    cluster = roster.follow(session.cluster, head.roster, reporter)
    if head.roster and head.autostop != cluster.autostop:  # Another client has changed it.
        cluster = change_cluster(cluster, autostop=head.autostop)
    if head.is_drained:
        session.call(Resume(), Done)
        reporter.note(f"An interrupted stop had left {cluster.name} refusing jobs. It takes them again.")
    problems = _problems_of(head)
    is_anyone_absent = any(entry.is_awaited for entry in cluster.offer.roster)
    if (problems or inspect_workers or is_anyone_absent) and lifecycle_of(cluster).can_rejoin_workers():
        from sky.operations.clusters import join, repair  # A healthy cluster need not load the installer.

        if cluster.offer.roster:
            cluster, has_started_any, problems = join.rejoin_members(cluster, reporter, is_patient=inspect_workers)
        else:
            cluster, has_started_any, problems = repair.rejoin_workers(cluster, reporter)
        if not problems:
            seconds = _REJOIN_WAIT_SECONDS if has_started_any or inspect_workers else _UNREADY_WAIT_SECONDS
            problems = _problems_of(session.call(Describe(seconds, ask_nodes=True), Description))
    if cluster.status != ClusterStatus.UP or cluster.reason or cluster.teardown:
        cluster = set_status(cluster, ClusterEvent.FOUND_RUNNING, ClusterStatus.UP, teardown=None)
    return _Running(cluster, True, problems)


def _problems_of(head: Description) -> list[str]:
    return [f"{head.problem}."] if head.problem else []


def _nodes_left_out(running: _Running) -> str:
    name = running.cluster.name
    remedy = f"Fix that, and run `sky start {name}`."
    if running.cluster.offer.awaited_hosts:
        remedy = f"An absent host is taken in when it returns, and `sky start {name}` tries at once."
    return f"Cluster {name} takes jobs, but not on all of its nodes: {' '.join(running.problems)} {remedy}"


def create_cluster(
    name: str, offers: Sequence[Offer], launching: Launching, reporter: Reporter, task: Task | None = None
) -> Cluster:
    """The caller holds the name's lock, and no live cluster has that name. Only ephemeral hosts fail over."""
    if not offers[0].is_ephemeral:
        cluster = add_cluster(new_cluster(name, offers[0], launching))
        return lifecycle_of(cluster).provision(cluster, reporter)
    if offers[0].paid:
        _confirm_prices(name, offers, launching, reporter)
    else:
        warn_of_lost_logs(new_cluster(name, offers[0], launching), _audience(launching, reporter))
    delays = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
    paid_failures: list[str] = []
    while True:
        failover, told = Failover(offers), 0
        for offer in failover:
            # The error at the end lists the attempts, so a failure is noted only if something follows it.
            told = _note_attempts(failover, told, reporter)
            cluster = _with_budget_left(new_cluster(name, offer, launching))
            if created := _attempt(cluster, failover, task, reporter):
                return created
            if any(record.id == cluster.id and record.rentals for record in clusters_named(name)):
                paid_failures.append(failover.attempts[-1])
            if len(paid_failures) == _MOST_PAID_FAILURES:
                attempts = "".join(f"\n  {line}" for line in paid_failures)
                raise ResourcesUnavailableError(
                    f"Cluster {name} could not be started. {len(paid_failures)} attempts failed after their nodes "
                    f"were rented, so no more are made.{attempts}\nNothing is left over. Fix that, and launch again."
                )
        if not failover.is_worth_repeating:
            raise ResourcesUnavailableError(_could_not_start(name, failover.attempts))
        if not launching.retry_until_up:
            raise _FullError(name, failover.attempts)
        _note_attempts(failover, told, reporter)
        pause = next(delays)
        reporter.step(f"No machines are available. Trying again in {pause:.0f} s")
        time.sleep(pause)


def _note_attempts(failover: Failover, told: int, reporter: Reporter) -> int:
    """Notes the failed attempts after the first `told`, and returns how many there are."""
    for attempt in failover.attempts[told:]:
        reporter.note(attempt)
    return len(failover.attempts)


def _could_not_start(name: str, attempts: Sequence[str]) -> str:
    lines = "".join(f"\n  {attempt}" for attempt in attempts)
    return f"Cluster {name} could not be started.{lines}\nNothing is left over."


def _confirm_prices(name: str, offers: Sequence[Offer], launching: Launching, reporter: Reporter) -> None:
    reporter.choices(offers)
    for warning in offers[0].warnings:
        reporter.warn(warning)
    warn_of_lost_logs(new_cluster(name, offers[0], launching), reporter)
    prices = [offer.hourly_price for offer in offers]
    highest = None if None in prices else max(filter(None, prices), default=None)
    question = f"Start {name} on {offers[0].label} at {price_in_words(prices[0])}?"
    if highest != prices[0]:
        question += f" If it cannot be had, others are tried, at {price_in_words(highest, 'up to ')}."
    require_consent(question, reporter)


def _with_budget_left(cluster: Cluster) -> Cluster:
    """Attempts that failed after their nodes had started were paid for too."""
    if cluster.budget is None:
        return cluster
    if (left := cluster.budget - sum(map(spent_on, clusters_named(cluster.name)))) <= 0:
        raise ResourcesUnavailableError(f"The attempts to start {cluster.name} have spent its budget.")
    return structs.replace(cluster, budget=left)


def _attempt(cluster: Cluster, failover: Failover, task: Task | None, reporter: Reporter) -> Cluster | None:
    """Provisions the cluster, or rolls it back and returns None."""
    offer = cluster.offer
    reporter.step(f"Starting {offer.label}")
    try:
        cluster = structs.replace(cluster, account=account_for(offer))
    except SkyError as error:
        failover.failed(offer, error)
        return None
    _keep_registry_login(cluster, task)
    add_cluster(cluster)
    try:
        return lifecycle_of(cluster).provision(cluster, reporter)
    except SkyError as error:
        failover.failed(offer, error)
        roll_back(cluster, error, reporter)
        return None
