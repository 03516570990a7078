"""Finds clusters in state.db. It uses sqlite3, since SQLAlchemy takes longer to load than `sky exec` takes to run."""

import os
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from typing import Any

from msgspec import json, structs

from sky.model.cluster import Cluster
from sky.model.companions import companion_number, number_for_job
from sky.model.errors import ClusterNotFoundError
from sky.state import database

_ID_LENGTH = 8  # The name of a cluster's folder holds as much of its id.
_LATEST_FIRST = "ORDER BY ended_at IS NULL DESC, launched_at DESC"


def live_clusters() -> list[Cluster]:
    return _select("ended_at IS NULL ORDER BY name")


def all_clusters() -> list[Cluster]:
    return _select("1 ORDER BY launched_at")


def find_cluster(name: str) -> Cluster | None:
    return next(iter(_select("name = ? AND ended_at IS NULL", _storable(name))), None)


def clusters_named(name: str) -> list[Cluster]:
    """Returns every cluster that has had this name, the oldest first."""
    return _select("name = ? ORDER BY launched_at", name)


def cluster_by_id(cluster_id: str) -> Cluster:
    if found := _select("id = ?", cluster_id):
        return found[0]
    raise ClusterNotFoundError("The cluster was removed meanwhile by another command.")


def get_cluster(name: str, *, or_ended: bool = False) -> Cluster:
    """Returns the live cluster of this name. With `or_ended`, the latest one will do, and NAME@ID picks any."""
    name, at, identity = name.partition("@")
    found = [_ended_cluster(name, identity)] if at else _select(f"name = ? {_LATEST_FIRST} LIMIT 1", _storable(name))
    if found and (or_ended or found[0].ended_at is None):
        return found[0]
    if at:
        raise _only_history(f"{name}@{identity}")
    if found:
        why = f" ({found[0].reason})" if found[0].reason else ""
        raise ClusterNotFoundError(f"Cluster {name} has ended{why}. `sky launch -c {name}` starts a new one.")
    raise _not_found(name)


def with_companions(name: str, *, or_ended: bool = False) -> list[Cluster]:
    """Returns the cluster of this name, and then its companions. Without `or_ended`, only the live ones."""
    main = get_cluster(name, or_ended=True)
    companions: dict[int, Cluster] = {}
    if main.offer.roster and main.name == name:
        since = "(ended_at IS NULL OR ended_at >= (SELECT launched_at FROM clusters WHERE id = ?))"
        for other in _select(f"name GLOB ? AND {since} {_LATEST_FIRST}", f"{name}+*", main.id):
            if (number := companion_number(other.name)) and other.offer.infra == main.offer.infra:
                companions.setdefault(number, other)
    clusters = [main, *(companions[number] for number in sorted(companions))]
    return [cluster for cluster in clusters if or_ended or cluster.ended_at is None] or [get_cluster(name)]


def holder_among(clusters: Sequence[Cluster], job_id: int) -> Cluster:
    """Returns the companion whose range holds this id, or else the first cluster."""
    return next((one for one in clusters if companion_number(one.name) == number_for_job(job_id)), clusters[0])


def cluster_of_job(name: str, job_id: int | None, *, or_ended: bool = False) -> Cluster:
    """Does what `get_cluster` does, except that it returns a companion if the job is one of its."""
    if job_id is None or not number_for_job(job_id):
        return get_cluster(name, or_ended=or_ended)
    return get_cluster(reference(holder_among(with_companions(name, or_ended=True), job_id)), or_ended=or_ended)


def reference(cluster: Cluster) -> str:
    """Returns what the user types for this cluster: its name, or NAME@ID once a later cluster has that name."""
    if cluster.ended_at is None or get_cluster(cluster.name, or_ended=True).id == cluster.id:
        return cluster.name
    return f"{cluster.name}@{cluster.id[:_ID_LENGTH]}"


def earlier_cluster(cluster: Cluster) -> Cluster | None:
    """Returns the cluster that had this one's name before it."""
    before = "launched_at < (SELECT launched_at FROM clusters WHERE id = ?)"
    return next(iter(_select(f"name = ? AND {before} {_LATEST_FIRST} LIMIT 1", cluster.name, cluster.id)), None)


def matching_clusters(patterns: list[str], *, or_ended: bool = False, or_earlier: bool = False) -> list[Cluster]:
    """Returns the clusters that match these names or globs, or all live clusters if there are no patterns.

    A name stands for the cluster's companions too. An ended cluster whose name a later cluster has taken is refused,
    unless `or_earlier` is set.
    """
    matched: dict[str, Cluster] = {}
    for pattern in patterns or ["*"]:
        if not any(special in pattern for special in "*?["):
            found = with_companions(pattern, or_ended=or_ended)
            if not or_earlier and reference(found[0]) != found[0].name:
                raise _only_history(pattern)
        elif not (found := [c for c in live_clusters() if fnmatchcase(c.name, pattern)]) and patterns:
            raise _not_found(pattern)
        matched |= {cluster.id: cluster for cluster in found}
    return list(matched.values())


def record_command(cluster: Cluster, command: str) -> None:
    if command != cluster.command:
        _execute("UPDATE clusters SET command = ? WHERE id = ?", _storable(command), cluster.id)


def as_cluster(record: str, command: str) -> Cluster:
    return structs.replace(json.decode(record, type=Cluster), command=command)


def _ended_cluster(name: str, identity: str) -> Cluster:
    ended = _select("name = ? AND ended_at NOT NULL", _storable(name))
    found = [cluster for cluster in ended if identity and cluster.id.startswith(identity)]
    if len(found) != 1:
        problem = "More than one cluster matches" if found else "There is no ended cluster"
        raise ClusterNotFoundError(f"{problem} {f'{name}@{identity}'!r}. `sky history` lists every cluster so far.")
    return found[0]


def _only_history(typed: str) -> ClusterNotFoundError:
    return ClusterNotFoundError(f"Cluster {typed} has ended. `sky queue`, `logs`, `show` and `cp` still take it.")


def _not_found(name: str) -> ClusterNotFoundError:
    from difflib import get_close_matches  # Only a mistyped name pays for this import.

    near = get_close_matches(name, [cluster.name for cluster in live_clusters()], n=1)
    remedy = "`sky status` lists them, `sky launch -c NAME` starts one, and `sky recover` finds another client's."
    if near:
        remedy = f"Did you mean {near[0]}?"
    return ClusterNotFoundError(f"There is no cluster {name!r}. {remedy}")


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _select(condition: str, *values: str) -> list[Cluster]:
    return [as_cluster(*row) for row in _execute(f"SELECT record, command FROM clusters WHERE {condition}", *values)]


def _execute(sql: str, *values: str) -> list[Any]:
    if not os.path.exists(database.path()):
        return []
    try:
        with closing(database.connect()) as connection:
            if not database.is_current(connection):
                from sky.state.schema import transaction  # Only a migration needs SQLAlchemy.

                with transaction():
                    pass
            return connection.execute(sql, values).fetchall()
    except sqlite3.Error as error:
        raise database.unusable(error) from None
