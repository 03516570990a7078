"""Adds hosts to the pools in config.yaml, and removes them."""

import os
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from sky.model.cluster import Host, check_name
from sky.model.errors import InvalidInputError
from sky.model.host_names import name_hosts
from sky.model.reporter import Reporter
from sky.providers.host_settings import HostAccess, HostSettings, host_of, parse_destination
from sky.providers.pool.probing import ProbedHost, probe
from sky.providers.pool.provider import hosts_named
from sky.providers.ssh.provider import SECTION, SKYPILOT_FILE, our_pools, read_pools
from sky.remote.parallel import do_each
from sky.state.config import remove_entry, update_entry
from sky.transport.connect import transport_to


class SshPoolEditor:
    def pools(self) -> dict[str, tuple[Host, ...]]:
        return read_pools()

    def infra(self, pool: str) -> str:
        return f"{SECTION}/{pool}"

    def add(
        self, pool: str, destinations: Sequence[str], given: dict[str, Any], reporter: Reporter
    ) -> list[ProbedHost]:
        """Nothing is written unless every host answers. New settings replace those of a host that is there already."""
        check_name(pool, of="pool")
        given = {key: value for key, value in given.items() if value is not None}
        listed = {text: host for host in read_pools().get(pool, ()) for text in (str(host), *_bare_name(host))}
        kept = [listed[text] for text in destinations if text in listed and not given]
        destinations = [text for text in destinations if given or text not in listed]
        if kept:
            reporter.step(f"Probing {name_hosts(kept)}")
        probed = do_each(lambda host: probe(host, reporter, may_install=True), kept)
        return probed + (self._add_new(pool, destinations, given, reporter) if destinations else [])

    def _add_new(
        self, pool: str, destinations: Sequence[str], given: dict[str, Any], reporter: Reporter
    ) -> list[ProbedHost]:
        if pool not in our_pools() and pool in read_pools():
            raise InvalidInputError(
                f"Pool {pool} is in {SKYPILOT_FILE}, which sky only reads. Add the host there, or choose another name."
            )
        if (key := given.get("identity_file")) and not key.startswith("~"):
            given["identity_file"] = os.path.abspath(key)
        added = [structs.replace(parse_destination(text), **given) for text in destinations]
        shared = our_pools().get(pool) or HostAccess()

        def try_host(settings: HostSettings) -> ProbedHost:
            host = host_of(settings, shared)
            transport_to(host.login, settings.password or shared.password)
            return probe(host, reporter, may_install=True)

        def extended(old: dict[str, Any] | None) -> dict[str, Any]:
            entries = {_identity(entry): entry for entry in (old or {}).get("hosts", [])}
            entries |= {_identity(entry): entry for entry in map(_as_entry, added)}
            return (old or {}) | {"hosts": list(entries.values())}

        reporter.step(f"Probing {name_hosts([host_of(settings, shared) for settings in added])}")
        probed = do_each(try_host, added)
        update_entry(SECTION, pool, extended)
        return probed

    def remove(self, pool: str, destinations: Sequence[str]) -> None:
        """Removes the named hosts, or the whole pool if none is named."""
        if pool not in our_pools():
            where = (
                f"It is in {SKYPILOT_FILE}, which sky only reads" if pool in read_pools() else "See `sky hosts list`"
            )
            raise InvalidInputError(f"config.yaml has no pool {pool!r}. {where}.")
        hosts = read_pools()[pool]
        removed = {position for text in destinations for position in _positions(text, pool, hosts)}
        if len(removed) in (0, len(hosts)):
            remove_entry(SECTION, pool)
        else:
            update_entry(
                SECTION,
                pool,
                lambda old: old | {"hosts": [e for at, e in enumerate(old["hosts"]) if at not in removed]},
            )


def _bare_name(host: Host) -> list[str]:
    """A host's user may be left out of its name. With a port, the bare name would mean another entry."""
    return [host.login.host] if host.login and not host.login.port else []


def _positions(text: str, pool: str, hosts: tuple[Host, ...]) -> list[int]:
    found = [at for at, host in enumerate(hosts) if hosts_named(text, [host])]
    if not found:
        raise InvalidInputError(f"Pool {pool} has no host {text!r}; it has {', '.join(map(str, hosts))}.")
    return found


def _as_entry(settings: HostSettings) -> str | dict[str, Any]:
    entry = {key: value for key, value in structs.asdict(settings).items() if value is not None}
    return settings.ip if len(entry) == 1 else {"ip": settings.ip} | entry


def _identity(entry: str | dict[str, Any]) -> tuple[str, str]:
    fields = structs.asdict(parse_destination(entry)) if isinstance(entry, str) else entry
    return fields["ip"], str(fields.get("port") or "")
