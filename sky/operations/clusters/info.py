"""The summary of a cluster that `sky status` shows, and that a managed job records of its cluster."""

import os

from msgspec import Struct

from sky.model.cluster import Cluster
from sky.model.states import ClusterStatus


class ClusterInfo(Struct, frozen=True, kw_only=True):
    name: str
    status: ClusterStatus
    reason: str | None
    infra: str
    user: str | None
    head_ip: str | None
    resources: list[dict[str, int]]  # The GPUs of each node.
    command: str
    launched_at: float
    machine: str | None  # The instance type, if it is rented.
    hourly_price: float | None
    autostop_minutes: int | None
    autodown: bool
    ports: list[str]
    ends_at: float | None  # When its allocation runs out.
    hosts: list[str] = []  # These name the hosts in the order of `resources`, once they are known.


def info_of(cluster: Cluster) -> ClusterInfo:
    head = cluster.nodes[0] if cluster.nodes else None
    return ClusterInfo(
        name=cluster.name,
        status=cluster.status,
        reason=cluster.reason or _trouble_with_hosts(cluster),
        infra=cluster.offer.infra,
        user=head.user if head else None,
        head_ip=(head.address or None) if head else None,
        resources=cluster.offer.resources,
        command=cluster.command,
        launched_at=cluster.launched_at,
        machine=cluster.offer.machine.instance_type if cluster.offer.machine else None,
        hourly_price=cluster.offer.hourly_price,
        autostop_minutes=cluster.autostop.idle_minutes if cluster.autostop else None,
        autodown=bool(cluster.autostop and cluster.autostop.down),
        ends_at=None if cluster.status.is_off else cluster.ends_at,
        ports=[str(ports) for ports in cluster.offer.request.ports],
        hosts=_host_names(cluster),
    )


def _host_names(cluster: Cluster) -> list[str]:
    if cluster.offer.in_allocation:  # Its logins lead to the site's login node.
        return [node.address for node in cluster.nodes if node.address]
    places = cluster.offer.hosts if cluster.offer.is_pool else cluster.nodes
    return [str(place.login) if place.login else os.uname().nodename for place in places]


def _trouble_with_hosts(cluster: Cluster) -> str | None:
    if cluster.status != ClusterStatus.UP:
        return None
    members = {str(entry.host): entry for entry in cluster.offer.roster if entry.is_member}
    troubles = [entry.trouble for entry in members.values()]
    troubles += [f"{name} could not join" for name in cluster.offer.refused_hosts if name not in members]
    return "; ".join(filter(None, troubles)) or None
