"""The calls that start, reach and end clusters."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from enum import StrEnum
from functools import partial
from types import EllipsisType
from typing import Literal

from sky.api.arguments import (
    Duration,
    FilePath,
    NotSupportedError,
    WrongCallError,
    checked,
    cluster_named,
    either,
    fitted,
    minutes,
    texts,
    within,
)
from sky.api.jobs import OneJob, Queueing, job_ids_in, only_job, queueing_on
from sky.api.output import command_outputs
from sky.api.reporter import LogReporter, log
from sky.api.results import (
    ClusterCost,
    ClusterInfo,
    DryRun,
    Plan,
    Rows,
    Submission,
    rows_of,
)
from sky.api.task import AnyTask, read_task
from sky.common.backoff import pauses
from sky.model.cluster import new_cluster_name, price_in_words
from sky.model.errors import ClusterNotFoundError, ClusterNotUpError, InvalidInputError
from sky.model.resources import Autostop, IdleRule
from sky.model.states import ClusterStatus
from sky.operations.clusters import access, cost, teardown
from sky.operations.clusters import launch as launching
from sky.operations.clusters import plan as planning
from sky.operations.clusters.autostop import set_autostop
from sky.operations.clusters.status import mapped_endpoints
from sky.operations.clusters.status import status as cluster_status
from sky.operations.jobs import results
from sky.operations.jobs.validate import validate as validate_file
from sky.providers.cloud.provider import ProvisionError
from sky.remote.parallel import do_each
from sky.state.lookup import cluster_of_job, get_cluster, matching_clusters, reference, with_companions
from sky.task import options
from sky.task.decode import decode_hint, node_of

_RETRY_PAUSES = 5.0, 300.0


class StatusRefreshMode(StrEnum):
    NONE = "NONE"
    AUTO = "AUTO"
    FORCE = "FORCE"


@checked
def plan(task: AnyTask, cluster: str | None = None) -> Plan:
    """Return where `launch` would run the task. Nothing is changed."""
    name = cluster or new_cluster_name()
    found = planning.plan(read_task(task), name, options.Launching(), options.Queueing(), LogReporter())
    best = found.offers[0]
    return Plan(best.infra, best.resources, found.ray_yaml, best.hourly_price)


@checked
def launch(
    task: AnyTask,
    cluster: str | None = None,
    retry_until_up: bool = False,
    idle_minutes_to_autostop: Duration | None = None,
    dryrun: bool = False,
    down: bool = False,
    *,
    setup: bool = True,
    yes: bool = False,
    idle_minutes: Duration | None = None,
    queueing: Queueing | None = None,
    force_setup: bool = False,
    wait_for: object = None,
    cluster_name: str | None = None,
    no_setup: bool = False,
    fast: bool = False,
) -> Submission:
    """Start the cluster if need be, and queue the task with its mounts and setup. It does not wait for the job.

    Paid machines need `yes`. With `idle_minutes` the cluster stops by itself, and with `down` it terminates.
    Every launch skips what is already done, so `fast` changes nothing.
    """
    name = either("cluster", cluster, "cluster_name", cluster_name) or new_cluster_name()
    idle = either("idle_minutes", idle_minutes, "idle_minutes_to_autostop", idle_minutes_to_autostop)
    how = options.Launching(
        setup=setup and not no_setup,
        force_setup=force_setup,
        autostop=_autostop(idle, down, wait_for),
        retry_until_up=retry_until_up,
    )
    read, in_queue, reporter = read_task(task), queueing_on(name, queueing), LogReporter(yes)
    if dryrun:
        in_queue.points()
        best = planning.plan(read, name, how, in_queue, reporter).offers[0]
        price = f", at {price_in_words(best.hourly_price)}" if best.paid else ""
        print(f"Dry run: {name} would be on {best.label}{price}: {best.summary}.")
        return DryRun(name, ())
    return Submission(name, launching.launch(read, name, how, in_queue, "sky.launch(...)", reporter).job_ids)


def _autostop(idle: Duration | None, down: bool, wait_for: object) -> Autostop | None:
    if idle is None and not down:
        if wait_for is not None:
            raise InvalidInputError("wait_for says what keeps a cluster from being idle. Give idle_minutes too.")
        return None
    rule = Autostop().wait_for if wait_for is None else decode_hint(node_of(wait_for, "wait_for"), IdleRule, "")
    return Autostop(idle_minutes=minutes(idle, "idle_minutes") or 0, down=down, wait_for=rule)


@checked
def status(
    *clusters: str | Iterable[str] | bool | None,
    refresh: bool | str = False,
    cluster_names: str | Iterable[str] | None = None,
    all_users: bool = False,
) -> Rows[ClusterInfo]:
    """Return the clusters with these names or globs, or all. With `refresh`, ask each for its state.

    A name that matches nothing is an error, unless it comes in a list or in `cluster_names`, as SkyPilot's do.
    """
    given: list[object] = list(clusters)
    mode: object = refresh
    if len(given) == 2 and not isinstance(given[0], str) and isinstance(given[1], str | bool):
        given, mode = given[:1], given[1]  # SkyPilot takes the list, and then `refresh`.
    if isinstance(mode, str):
        mode = decode_hint(node_of(mode, "refresh"), Literal["NONE", "AUTO", "FORCE"], "") != "NONE"
    given.append([cluster_names] if isinstance(cluster_names, str) else cluster_names)
    patterns: list[str] = []
    for item in (fitted(item, str | Iterable, "sky.status: clusters") for item in given if item is not None):
        patterns += [item] if isinstance(item, str) else filter(_matches_a_cluster, texts(item, "cluster_names"))
    if not patterns and any(item is not None for item in given):
        return Rows()
    return rows_of(ClusterInfo, cluster_status(patterns, LogReporter(), refresh=bool(mode)))


def _matches_a_cluster(pattern: str) -> bool:
    with suppress(ClusterNotFoundError):
        return bool(matching_clusters([pattern]))
    return False


@checked
def cost_report() -> Rows[ClusterCost]:
    """Estimate the cost of every cluster that was ever paid for, the latest first."""
    return rows_of(ClusterCost, cost.cost_report())


@checked
def stop(cluster: str | None = None, purge: bool = False, *, cluster_name: str | None = None) -> None:
    """Cancel the running jobs and stop the cluster. Its files and waiting jobs stay."""
    if purge:
        raise NotSupportedError("sky.stop: purge is not supported; sky.down(purge=True) forgets a lost cluster.")
    _on_each(cluster_named(cluster, cluster_name), lambda name: teardown.stop(name, LogReporter()))


def _on_each(name: str, act: Callable[[str], object], *, or_ended: bool = False) -> None:
    """Acts on the cluster and its companions."""
    do_each(act, [reference(cluster) for cluster in with_companions(name, or_ended=or_ended)])


@checked
def start(
    cluster: str | None = None,
    idle_minutes_to_autostop: Duration | None = None,
    retry_until_up: bool = False,
    down: bool = False,
    force: bool = False,
    *,
    yes: bool = False,
    wait_for: object = None,
    cluster_name: str | None = None,
) -> None:
    """Start a cluster again after a stop or a reboot. Paid machines need `yes`.

    A cluster that is up gets back any node that it has lost, so `force` changes nothing.
    """
    name = cluster_named(cluster, cluster_name)
    if down and idle_minutes_to_autostop is None:
        raise InvalidInputError("sky.start: down needs idle_minutes_to_autostop, or the cluster would end at once.")
    when_idle = _autostop(idle_minutes_to_autostop, down, wait_for)
    for pause in pauses(*_RETRY_PAUSES):
        try:
            _on_each(name, lambda one: launching.start(one, when_idle, LogReporter(yes)))
            return
        except ProvisionError as error:
            # Waiting helps only with a lack of capacity, and is free only while no node is on.
            may_pass = not (error.any_machine or error.same_gpu)
            if not (retry_until_up and may_pass and get_cluster(name).status.is_off):
                raise
            log.warning("%s Trying again in %.0f s.", error, pause)
            time.sleep(pause)


@checked
def down(
    cluster: str | None = None, purge: bool = False, *, delete_files: bool = False, cluster_name: str | None = None
) -> None:
    """Terminate the cluster. `purge` forgets one that cannot be reached; `delete_files` deletes its results too."""
    end = partial(teardown.down, reporter=LogReporter(), purge=purge, delete_files=delete_files)
    _on_each(cluster_named(cluster, cluster_name), end, or_ended=delete_files)


@checked
def autostop(
    cluster: str | None = None,
    idle_minutes: Duration | EllipsisType | None = ...,
    down: bool = False,
    *,
    wait_for: object = None,
    cluster_name: str | None = None,
) -> None:
    """Stop the cluster, or with `down` terminate it, once it has been idle this long. None or -1 turns that off."""
    if isinstance(idle_minutes, EllipsisType):
        raise WrongCallError("sky.autostop: idle_minutes is missing. Give a time, or None to turn autostop off.")
    when_idle = _autostop(-1 if idle_minutes is None else idle_minutes, down, wait_for)
    assert when_idle is not None
    _on_each(cluster_named(cluster, cluster_name), lambda name: set_autostop(name, when_idle, LogReporter()))


@checked
def endpoints(cluster: str, port: int | str | None = None) -> dict[int, str]:
    """Return the address, as `host:port`, of each port that the cluster was launched with, or of this one."""
    found = get_cluster(cluster)
    if found.status != ClusterStatus.UP:
        raise ClusterNotUpError(f"Cluster {cluster} has no endpoints while it is {found.status}. sky.start starts it.")
    ports = [number for span in found.offer.request.ports for number in range(span.first, span.last + 1)]
    if port is not None:
        wanted = decode_hint(node_of(port, "port"), int, "")
        within(wanted, "port", 1, 65535)
        # Only a cloud's firewall is sky's to open. Any port of the user's own hosts is as open as it ever was.
        ports = [wanted] if wanted in ports or not found.offer.paid else []
        if not ports:
            log.warning("Port %s of %s is not open. Launch with Resources(ports=%s).", port, cluster, port)
    return mapped_endpoints(cluster, ports) or {number: f"{found.nodes[0].address}:{number}" for number in ports}


@checked
def ssh(cluster: str, command: str | Iterable[FilePath], *, node: int = 0, job: OneJob | None = None) -> int:
    """Run shell text or an argv on a node, outside the queue. It prints to sys.stdout and sys.stderr.

    With `job`, it runs inside that job, at its first rank unless `node` names a worker. Returns its exit code.
    """
    words = command if isinstance(command, str) else texts(command, "command")
    if any("\0" in word for word in words):
        raise InvalidInputError("sky.ssh: no command can hold a NUL; remove it.")
    job_id = None if job is None else only_job(job_ids_in(job, "job").on(cluster), "job")
    with command_outputs() as outputs:
        found = cluster_of_job(cluster, job_id)
        return access.shell(found, words, node or None, terminal=False, outputs=outputs, job_id=job_id)


@checked
def port_forward(
    cluster: str, port: int, *, node: int | None = None, local_port: int | None = None
) -> AbstractContextManager[int]:
    """Return a context manager that yields a loopback port, which leads to `port` on a node until it exits."""
    return access.port_forward(get_cluster(cluster), port, node=node, local_port=local_port, reporter=LogReporter())


@checked
def cp(
    cluster: str,
    source: FilePath,
    target: FilePath = ".",
    *,
    node: int | None = 0,
    job: OneJob | None = None,
    code: bool = False,
) -> list[str]:
    """Copy a file, a folder or a glob from the head, or from every node with `node=None`, or from a job's nodes.

    With `code` and the source ".", copy the files that `job` was submitted with.
    Returns where each now lies. If something cannot be copied, the rest is, and then SkyError names it.
    """
    job_id, reporter = _job_instead_of_node(cluster, job, node or None), LogReporter()
    found = cluster_of_job(cluster, job_id, or_ended=True)
    source, target = os.fspath(source), os.fspath(target)
    if code:
        if job_id is None or source != ".":
            raise InvalidInputError("code=True copies all of one job's code: sky.cp(cluster, '.', folder, job=ID, ...)")
        results.copy_code(found, job_id, target, reporter)
        return [os.path.abspath(os.path.expanduser(target))]
    if job_id is None and node == 0 and (len(found.nodes) > 1 or found.offer.cut_off):
        reporter.warn(f"Copying from the head of {cluster} alone; node=None gathers from every node.")
    return results.copy(found, source, target, node if job_id is None else None, reporter, job_id=job_id).paths


@checked
def upload(
    cluster: str, source: FilePath, target: FilePath = ".", *, node: int | None = None, job: OneJob | None = None
) -> None:
    """Send a file, a folder or a glob to every node, to one, or to a job's. A relative target is in the work folder."""
    job_id = _job_instead_of_node(cluster, job, node)
    found = cluster_of_job(cluster, job_id, or_ended=True)
    results.upload(os.fspath(source), found, os.fspath(target), node, LogReporter(), job_id=job_id)


def _job_instead_of_node(cluster: str, job: OneJob | None, node: int | None) -> int | None:
    if job is not None and node is not None:
        raise InvalidInputError("Pass node or job, not both.")
    return None if job is None else only_job(job_ids_in(job, "job").on(cluster), "job")


@checked
def validate(file: FilePath) -> list[str]:
    """Check a task file, and return its warnings. Raises InvalidInputError if it cannot be understood."""
    return validate_file(os.fspath(file)).warnings


@checked
def recover(*clusters: str, infra: str | None = None) -> list[str]:
    """Attach this client to the named clusters, or to all of the user's that it does not know. Return their names."""
    from sky.operations.clusters.recover import recover_clusters  # It loads every provider.

    return recover_clusters(clusters, infra, LogReporter())


def api_start(**options: object) -> None:
    """Do nothing, since sky has no API server. Programs that were written for SkyPilot call this."""
    log.info("sky has no API server, so there is nothing to start or stop.")


api_stop = api_start
