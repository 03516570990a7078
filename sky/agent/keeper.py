"""The keeper is each node's daemon. It answers requests, runs the node's ranks and keeps Ray alive.

The guardian starts it as `python -m sky.agent.keeper NODE_FOLDER LINK`, and holds the other end of the socket LINK.
"""

import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sky.agent.head.gpu_states import own_gpus
from sky.agent.head.handlers import HeadHandlers, WatchHandlers
from sky.agent.head.membership import RENEW_SECONDS, Membership
from sky.agent.head.on_end import OnEndCommands
from sky.agent.head.queue import Queue
from sky.agent.head.roster_handlers import RosterHandlers
from sky.agent.layout import NodeFolder
from sky.agent.messages import PublishShares
from sky.agent.processes import adopt_orphans
from sky.agent.rpc import Handlers, Keepers, Peer, listen_tcp, serve, spawn
from sky.agent.tls import ClusterTls
from sky.agent.worker.gpu_watch import GpuWatch
from sky.agent.worker.guardian import LAST_REPORT_SIGNAL, GuardianLink
from sky.agent.worker.handlers import NodeHandlers
from sky.agent.worker.ranks import Ranks
from sky.agent.worker.services import RunFolder, Services
from sky.agent.worker.staging import Staging
from sky.common.atomic import write_private
from sky.model.errors import SkyError
from sky.protocol.messages import ChangeRoster, Done, PreemptionNotice, ReadGpus
from sky.protocol.node_config import Endpoint, NodeConfig


def _watch_for_preemption(watchdog_file: str, ranks: Ranks) -> None:
    """A rented host's boot script makes this file when its cloud gives a preemption notice."""
    if os.path.exists(f"{os.path.dirname(watchdog_file)}/notice"):
        ranks.give_preemption_notice()
    time.sleep(1)


def _announce_preemption(node: NodeFolder, membership: Membership, ranks: Ranks) -> None:
    ranks.give_preemption_notice()
    keepers = Keepers(node)
    for member in membership.watch().members[1:]:
        with suppress(SkyError):
            keepers.at(member.report.index, member.report.endpoint).call(PreemptionNotice(), Done)


def _exit_after_last_reports(handlers: NodeHandlers) -> None:
    handlers.await_last_reports()
    os._exit(0)


def main(node: NodeFolder, guardian: GuardianLink) -> None:
    logging.basicConfig(format="%(asctime)s keeper: %(message)s")
    adopt_orphans()
    config = node.read_config()
    node.make_run_folder()
    with suppress(OSError):  # A keeper must also start on a disk that is full.
        write_private(node.runtime_file, os.fsencode(sys.executable), durably=False)
    listener = _listen_on_network(node, config) if config.listens_on_network else None
    endpoint = Endpoint(config.address, listener.getsockname()[1] if listener else 0)
    staging = Staging(node, config)
    gpu_watch = GpuWatch(node, config)
    ranks = Ranks(node, config, guardian, staging)
    services = Services(node, config, endpoint, ranks.claims, gpu_watch)
    node_handlers = NodeHandlers(node, ranks, staging, gpu_watch)
    handlers: Handlers = {
        **node_handlers.table(),
        PublishShares: lambda request, _: ranks.claims.publish(request.record),
    }
    run_folder = RunFolder(node, ranks)
    tls = ClusterTls(node.tls_file) if listener else None
    if config.index == 0:
        membership = Membership(node, config)
        on_end = OnEndCommands(node, Queue(node), staging.login, ranks.start_supervisor)
        head_handlers = HeadHandlers(node, config, handlers, membership, services, on_end)
        watch_handlers = WatchHandlers(node, config, ranks.claims, membership, head_handlers.changes)
        roster_handlers = RosterHandlers(node, membership, services.dispatcher_ready.is_set)
        handlers = {
            **head_handlers.table(),
            **watch_handlers.table(),
            ChangeRoster: roster_handlers.change,
            PreemptionNotice: lambda *_: _announce_preemption(node, membership, ranks),
        }
        spawn(_repeat, roster_handlers.tend)
        spawn(_repeat, watch_handlers.note_waiting_jobs)
        spawn(_repeat, head_handlers.autostopper.tend)
        spawn(_repeat, partial(on_end.tend, head_handlers.changes))
        spawn(_repeat, partial(services.check_head, membership.set_ray))
        spawn(_repeat, partial(services.report_to, membership.renew, RENEW_SECONDS))
    else:
        assert tls is not None
        head = Peer(partial(_connect_to_head, node, tls))
        handlers = {
            **handlers,
            ReadGpus: lambda *_: own_gpus(config, ranks.claims),
            PreemptionNotice: lambda *_: ranks.give_preemption_notice(),
        }
        signal.signal(LAST_REPORT_SIGNAL, lambda *_: _exit_after_last_reports(node_handlers))
        spawn(_repeat, services.check_worker)
        spawn(_repeat, partial(services.report_to, partial(services.renew_lease, head), RENEW_SECONDS))
    spawn(_repeat, services.check_gpus_and_disk)
    spawn(_repeat, node_handlers.usage.tend)
    if config.probes_gpus:
        spawn(_repeat, partial(gpu_watch.tend, lambda: services.jobs_wait))
    if config.watchdog_file:
        spawn(_repeat, partial(_watch_for_preemption, config.watchdog_file, ranks))
    spawn(staging.login.get)
    run_folder.serve(handlers)
    spawn(_repeat, run_folder.watch)
    if listener and tls:
        spawn(serve, listener, handlers, tls.accept)
    guardian.wait_until_gone()
    services.stop()
    if not node.is_in_allocation:  # In an allocation, the batch step ends with the guardian.
        # A guardian that is told to end takes us with it, so this one was killed. Its successor adopts the ranks.
        os.execv(sys.executable, [sys.executable, "-I", "-m", "sky.agent", "revive", node.path])
    os._exit(1)


def _listen_on_network(node: NodeFolder, config: NodeConfig) -> socket.socket:
    """Listens on the same port as last time if it is free, since the other hosts know that one."""
    known = node.read_endpoint()
    listener = None
    if known and (not config.port_range or known.port in config.port_range.ports):
        with suppress(OSError):
            listener = socket.create_server((config.address, known.port), backlog=512)
    listener = listener or listen_tcp(config.address, config.port_range)
    if (endpoint := Endpoint(config.address, listener.getsockname()[1])) != known:
        write_private(node.endpoint_file, f"{endpoint.address} {endpoint.port}\n".encode())
    return listener


def _connect_to_head(node: NodeFolder, tls: ClusterTls) -> socket.socket:
    head = node.read_config().head  # `sky start` rewrites it when the head has moved.
    assert head is not None
    return tls.connect(head.address, head.port)


def _repeat(step: Callable[[], None]) -> None:
    while True:
        try:
            step()
        except Exception:
            logging.exception("Will try again")
            time.sleep(2)


if __name__ == "__main__":
    main(NodeFolder(sys.argv[1]), GuardianLink(int(sys.argv[2])))
