"""Starts the relay on a cluster's head, which joins a channel to the keeper there."""

from contextlib import suppress

from sky.model.cluster import Node
from sky.model.errors import SkyError
from sky.model.states import ClusterStatus
from sky.state.lookup import find_cluster
from sky.transport.base import Channel
from sky.transport.connect import transport_to

_opened_early: dict[tuple[object, ...], Channel] = {}


def open_relay(head: Node) -> Channel:
    return _opened_early.pop(_key(head), None) or transport_to(head.login).open_python(
        head.python, ["-I", "-m", "sky.agent.relay", head.folder]
    )


def open_relay_early(cluster_name: str) -> None:
    """Starts the relay that a command is about to need, so that it starts while the command is still loading.

    The command line has not been checked yet, so this never logs in, and it leaves every error to the command.
    """
    with suppress(SkyError, OSError):
        cluster = find_cluster(cluster_name)
        if cluster and cluster.status == ClusterStatus.UP and cluster.nodes:
            head = cluster.nodes[0]
            if transport_to(head.login).is_logged_in():
                _opened_early[_key(head)] = open_relay(head)


def _key(head: Node) -> tuple[object, ...]:
    return head.login, head.python, head.folder
