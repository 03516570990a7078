"""The ports of running jobs, which are forwarded to this machine when the user opens one."""

import threading
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

from msgspec import Struct

from sky.model.cluster import Cluster
from sky.model.reporter import Reporter
from sky.operations.clusters.access import port_forward
from sky.protocol.streams import ListPorts, Ports
from sky.remote.session import Session

_MOST_DECLARED = 20


class PortView(Struct):
    port: int
    local_port: int | None  # This is None until the port is forwarded.


class _Key(NamedTuple):
    cluster_id: str
    job_id: int
    port: int


class _Forward(NamedTuple):
    local_port: int
    stack: ExitStack


class Forwards:
    """Nothing is forwarded unasked, since other users of this machine can connect to a forwarded port."""

    def __init__(self) -> None:
        self._open: dict[_Key, _Forward] = {}
        self._lock = threading.Lock()

    def ports(self, session: Session, job_id: int) -> list[PortView]:
        """Returns the ports on which the job listens, those that its cluster declares, and those forwarded before."""
        cluster = session.cluster
        ports = set(islice((port for span in cluster.offer.request.ports for port in span.ports), _MOST_DECLARED))
        if not cluster.runs_release_1:
            ports.update(session.call(ListPorts(job_id), Ports).ports)
        local = {key.port: one.local_port for key, one in list(self._open.items()) if key[:2] == (cluster.id, job_id)}
        return [PortView(port, local.get(port)) for port in sorted(ports | local.keys())]

    def open(self, cluster: Cluster, job_id: int, port: int) -> int:
        """Returns the local port that leads to this port of the job."""
        key = _Key(cluster.id, job_id, port)
        if key not in self._open:
            stack = ExitStack()
            forward = _Forward(
                stack.enter_context(port_forward(cluster, port, job_id=job_id, reporter=Reporter())), stack
            )
            with self._lock:
                is_second = self._open.setdefault(key, forward) is not forward
            if is_second:
                stack.close()
        return self._open[key].local_port

    def close(self, cluster: Cluster, job_id: int, port: int | None = None) -> None:
        """Stops forwarding this port of the job, or with none all of them."""
        with self._lock:
            keys = [key for key in self._open if key[:2] == (cluster.id, job_id) and port in (None, key.port)]
            forwards = [self._open.pop(key) for key in keys]
        for forward in forwards:
            forward.stack.close()
