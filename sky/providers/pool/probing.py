"""Asks the hosts of a pool what they hold, and which of them reach each other.

The installer is slow to load, so it is imported on use: a plan for a cloud loads this module, and probes no host.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from sky.model.cluster import Host
from sky.model.demand import Capacity
from sky.model.errors import InvalidInputError, SkyError
from sky.model.gpu_changes import allowed_gpus, is_named
from sky.model.gpus import Inventory, describe_gpus
from sky.model.host_facts import HostFacts
from sky.model.reporter import Reporter
from sky.providers.pool.links import LinkEnd, Links, find_links
from sky.remote.bootstrap import address_of, examine
from sky.remote.parallel import raise_failures, try_each
from sky.transport.connect import transport_to

_OLDEST_MINOR_FOR_LINKS = 6
_T = TypeVar("_T")


class ProbedHost(NamedTuple):
    host: Host
    facts: HostFacts
    inventory: Inventory

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.facts.cpus, round(self.facts.memory_gib, 1), self.inventory.gpus)


def identity_of(host: Host, facts: HostFacts) -> str:
    """Two logins with one identity lead to the same folder of the same account on the same host."""
    return f"{facts.user}@{facts.hostname} {address_of(host, facts)} {facts.root}"


def probe(host: Host, reporter: Reporter, *, may_install: bool) -> ProbedHost:
    return probe_pool([host], reporter, may_install=may_install)[0][0]


def probe_pool(
    hosts: Sequence[Host], reporter: Reporter, *, may_install: bool, absent: dict[Host, SkyError] | None = None
) -> tuple[list[ProbedHost], Links]:
    """With `may_install`, a host that has no Python to answer with gets the runtime that the whole pool will use.

    If `absent` is given, the hosts that cannot be used are put there and left out, as long as one remains.
    """

    def on_each(work: Callable[[Host], _T], among: Sequence[Host]) -> dict[Host, _T]:
        results = dict(zip(among, try_each(work, among), strict=True))
        failures = {host: result for host, result in results.items() if isinstance(result, SkyError)}
        is_a_mistake = any(isinstance(failure, InvalidInputError) for failure in failures.values())
        if absent is None or is_a_mistake or len(failures) == len(among):
            raise_failures([*failures.values(), *(absent or {}).values()] if failures else [])
        else:
            absent.update(failures)
        return {host: result for host, result in results.items() if not isinstance(result, SkyError)}

    facts = on_each(lambda host: examine(host, Reporter()), hosts)  # Warnings are shown only once a host is chosen.

    def install(host: Host) -> str | None:
        if not may_install:
            return None
        from sky.remote.runtime.install import choose_python, install_runtime

        choice = choose_python(list(facts.values()))
        return install_runtime(transport_to(host.login), facts[host], choice, reporter)

    def probe_one(host: Host) -> tuple[ProbedHost, LinkEnd]:
        end = link_end(host, facts[host])
        if not end.python and len(facts) > 1:
            end = end._replace(python=install(host))
        return ProbedHost(host, facts[host], inventory_of(host, facts[host], lambda: install(host))), end

    results = on_each(probe_one, list(facts)).values()
    return [probed for probed, _ in results], find_links([end for _, end in results])


def link_end(host: Host, facts: HostFacts) -> LinkEnd:
    python = next((python.path for python in facts.pythons if python.minor >= _OLDEST_MINOR_FOR_LINKS), None)
    return LinkEnd(host, address_of(host, facts), python)


def inventory_of(host: Host, facts: HostFacts, install: Callable[[], str | None]) -> Inventory:
    """Finds the host's GPUs, and keeps those that its `use_gpus` allows. `install` may give it a Python."""
    from sky.remote.runtime.install import probe_gpus

    transport = transport_to(host.login)
    found = Inventory(host.gpus) if host.gpus is not None else probe_gpus(transport, facts)
    if found is None and (python := install()):
        found = probe_gpus(transport, facts, python)
    if found is None:
        return Inventory(problems=("its GPUs are unknown until a first launch brings it a Python to ask with.",))
    for entry in host.usable_gpus or ():
        if not found.problems and not any(is_named(entry, *pair) for pair in enumerate(found.gpus)):
            raise InvalidInputError(
                f"{host}: use_gpus names {entry!r}, but it has {describe_gpus(found.gpus)}. Correct config.yaml."
            )
    return Inventory(allowed_gpus(found.gpus, host.usable_gpus), found.problems)
