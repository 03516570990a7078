"""How hosts are named: in messages, and after `--host` or `--exclude-host`."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from sky.model.cluster import Host, Offer, Roster
from sky.model.snapshot import list_first

_HOSTS_NAMED = 20
_HOSTS_IN_A_STEP = 4


def name_hosts(hosts: Sequence[Host]) -> str:
    """Names hosts that are worked on at once. One step must name them all, since each step replaces the last."""
    return list_first(list(dict.fromkeys(map(str, hosts))), _HOSTS_IN_A_STEP)


@lru_cache(maxsize=4096)
def is_among(host: str, names: tuple[str, ...]) -> bool:
    """A host such as `me@gpu1:2222` may be named without its user, its port or both, and in any case."""
    spellings = {host, host.rpartition("@")[2]}
    spellings |= {spelling.partition(":")[0] for spelling in spellings if spelling.count(":") == 1}
    return not {spelling.lower() for spelling in spellings}.isdisjoint(name.lower() for name in names)


def why_unknown(names: Iterable[str], hosts: Sequence[str], owner: str = "The cluster") -> str | None:
    """Says which of these names belongs to none of the hosts, or returns None if each has one."""
    if not (unknown := [name for name in names if not any(is_among(host, (name,)) for host in hosts)]):
        return None
    more = f" and {len(hosts) - _HOSTS_NAMED} more" if len(hosts) > _HOSTS_NAMED else ""
    return f"{owner} has no host {unknown[0]}. Its hosts are {', '.join(hosts[:_HOSTS_NAMED])}{more}."


def names_in_cluster(names: Sequence[str], offer: Offer) -> tuple[str, ...]:
    """Translates the names for the head, and drops those of hosts that a firewall keeps in another cluster."""
    own = [name for entry in offer.roster if entry.is_member for name in (entry.name, str(entry.host))]
    elsewhere = [name for name in names if why_unknown([name], own) and not why_unknown([name], offer.cut_off)]
    return names_on_head([name for name in names if name not in elsewhere], offer.roster)


def why_not_among(hosts: Sequence[str], excluded: Sequence[str], offer: Offer) -> str | None:
    """Says why a job with this --host and --exclude-host could not run on a pool's offer, or returns None."""
    own = [entry.name for entry in offer.roster]
    if why := why_unknown(names_on_head((*hosts, *excluded), offer.roster), [*own, *offer.cut_off], offer.infra):
        return why
    wanted, unwanted = names_in_cluster(hosts, offer), names_in_cluster(excluded, offer)
    is_open = any((not hosts or is_among(name, wanted)) and not is_among(name, unwanted) for name in own)
    return None if is_open or not offer.cut_off else f"--host and --exclude-host rule out {', '.join(own)}."


def names_on_head(names: Sequence[str], roster: Roster) -> tuple[str, ...]:
    """Translates this client's names for hosts that another client added under other names."""
    aliased = [entry for entry in roster if entry.host.login and str(entry.host) != entry.name]
    found = (next((entry.name for entry in aliased if is_among(str(entry.host), (name,))), name) for name in names)
    return tuple(found)
