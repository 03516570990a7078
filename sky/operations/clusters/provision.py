"""The steps of provisioning that the kinds of cluster share. The caller of each step holds the cluster's lock."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import structs

from sky.model.cluster import Cluster, Host, Offer
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.model.resources import AWAIT_JOB_SECONDS, Autostop
from sky.model.states import ClusterEvent, ClusterStatus
from sky.operations.clusters.autostop import apply_autostop
from sky.operations.clusters.lifecycle import set_status
from sky.operations.clusters.plan import ray_config_of
from sky.providers.registry import provider
from sky.remote.autostop import autostop_on_head
from sky.remote.bootstrap import bring_up
from sky.remote.credentials import forget_credentials
from sky.remote.history import folder_of
from sky.remote.render import RayConfig
from sky.remote.ssh_entries import update_entries
from sky.state import home
from sky.state.clusters import change_cluster, remove_cluster
from sky.state.lookup import cluster_by_id
from sky.transport.connect import transport_to


def record_intent(cluster: Cluster, offer: Offer, autostop: Autostop | None) -> Cluster:
    """Records that an existing cluster is about to be provisioned again. With no `autostop`, it keeps its own."""
    policy = autostop.if_on() if autostop else cluster.autostop
    return set_status(
        cluster, ClusterEvent.PROVISION_BEGAN, ClusterStatus.INIT, offer=offer, autostop=policy, teardown=None
    )


def prepare(cluster: Cluster, reporter: Reporter) -> RayConfig:
    """Gives the offer's warnings, and renders the Ray cluster YAML, of which a copy is kept with the logs."""
    for warning in cluster.offer.warnings:
        reporter.warn(warning)
    ray_config = ray_config_of(cluster)
    with open(f"{home.folder('logs', cluster.folder_name)}/ray.yml", "w", encoding="utf-8") as file:
        file.write(ray_config.text)
    return ray_config


def start_on_hosts(cluster: Cluster, hosts: Sequence[Host], ray_config: RayConfig, reporter: Reporter) -> Cluster:
    """Installs and starts sky and Ray on the hosts, and records the cluster as UP."""
    cluster = bring_up(cluster_by_id(cluster.id), hosts, ray_config, reporter)
    if cluster.is_recovered and not cluster.autostop:
        cluster = structs.replace(cluster, autostop=autostop_on_head(cluster))
    cluster = apply_autostop(cluster, AWAIT_JOB_SECONDS)
    reporter.note(f"Cluster {cluster.name} is up on {cluster.offer.infra}: {cluster.offer.summary}.")
    update_entries()
    return set_status(
        cluster, ClusterEvent.PROVISIONED, ClusterStatus.UP, has_been_up=True, is_recovered=False, unsent_writes=None
    )


def roll_back(cluster: Cluster, cause: SkyError, reporter: Reporter) -> None:
    """Releases all that was created for a cluster that never came up. Its record stays only if it cost money."""
    cluster = cluster_by_id(cluster.id)
    try:
        provider(cluster.offer.provider).release(cluster, reporter)
    except SkyError as error:
        change_cluster(cluster, reason=str(error))
        raise SkyError(
            f"{cause}\nWhat that attempt made could not be removed, and may cost money: {error}\n"
            f"Run `sky down {cluster.name}`."
        ) from None
    forget_credentials(cluster)
    if cluster.rentals:
        set_status(cluster, ClusterEvent.PROVISION_FAILED, ClusterStatus.ENDED, reason="it never came up", nodes=())
    else:
        remove_cluster(cluster)


def provision_log(cluster: Cluster) -> str:
    """Returns the Ray cluster YAML, followed by the ends of the head's start-up logs."""
    parts = []
    with suppress(FileNotFoundError), open(f"{folder_of(cluster)}/ray.yml", encoding="utf-8") as file:
        parts.append(f"==> {file.name} <==\n{file.read()}")
    for head in cluster.nodes[:1]:
        logs = [f"{head.folder}/ray-start.log", f"{head.folder}/keeper.log"]
        try:
            parts.append(transport_to(head.login).run(["tail", "-n", "200", *logs]).stdout.decode(errors="replace"))
        except SkyError as error:
            parts.append(f"The head's own logs cannot be read: {error}\n")
    return "\n".join(parts)
