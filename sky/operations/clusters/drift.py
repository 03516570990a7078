"""Says when config.yaml or a host no longer matches what a running cluster was started with.

Every `sky exec` loads this module, so the checks import the providers and the probe only when they run.
"""

import os
from contextlib import suppress

from sky.model.cluster import Cluster
from sky.model.errors import SkyError
from sky.model.gpus import describe_gpus
from sky.model.reporter import Reporter
from sky.providers.registry import provider
from sky.state.cache import Notices
from sky.state.config import config_path, read_settings


def warn_once_of_changed_config(cluster: Cluster, reporter: Reporter) -> None:
    """Warns once for each edit of config.yaml. Without a new edit, this costs next to nothing."""
    with suppress(FileNotFoundError):
        if (edited_at := os.stat(config_path()).st_mtime) > cluster.launched_at:
            with Notices(cluster.id) as notices:
                if notices.is_new(f"config.yaml of {edited_at}"):
                    warn_of_changed_config(cluster, reporter)


def warn_of_changed_config(cluster: Cluster, reporter: Reporter) -> None:
    from sky.providers.pool.provider import PoolProvider
    from sky.remote.bootstrap import give_up_seconds, read_config

    changes, has_other_hosts = [], False
    with suppress(SkyError):  # An unreadable file is reported by the commands that depend on it.
        if isinstance(source := provider(cluster.offer.provider), PoolProvider):
            changes += source.pool_changes(cluster.offer)
            has_other_hosts = bool(changes and cluster.offer.roster)
        settings, running = read_settings(), read_config(cluster.nodes[0])
        if settings.lease_seconds != running.lease_seconds:
            changes.append("lease_seconds has changed")
        if give_up_seconds(cluster.offer) != running.give_up_seconds:
            changes.append("give_up_hours has changed")
    live = " `sky hosts add` and `sky hosts remove` change its hosts without a stop." * has_other_hosts
    _warn(cluster, [f"in config.yaml, {', '.join(changes)}"] if changes else [], reporter, live)


def warn_of_changed_gpus(cluster: Cluster, reporter: Reporter) -> None:
    """The nodes of a cluster with a roster follow their GPUs. Those that release 1 started do not."""
    from sky.providers.pool.probing import probe
    from sky.remote.parallel import try_each

    if cluster.offer.roster:
        return
    changes = []
    results = try_each(lambda host: probe(host, Reporter(), may_install=False), cluster.offer.hosts)
    for found, known in zip(results, cluster.offer.nodes, strict=False):
        if isinstance(found, SkyError) or found.inventory.problems:
            continue
        if [(gpu.id, gpu.type) for gpu in found.inventory.gpus] != [(gpu.id, gpu.type) for gpu in known.gpus]:
            changes.append(f"{found.host} now has {describe_gpus(found.inventory.gpus)}")
    _warn(cluster, changes, reporter)


def _warn(cluster: Cluster, changes: list[str], reporter: Reporter, more: str = "") -> None:
    if changes:
        name = cluster.name
        reporter.warn(
            f"{name} runs as it was started, but {'; '.join(changes)}. "
            f"`sky stop {name}` and `sky start {name}` apply that.{more}"
        )
