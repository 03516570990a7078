"""What providers of the user's own machines share: the hosts exist already, and are asked what they hold."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import structs

from sky.common.container_support import RUNTIME_NAMES
from sky.model.cluster import Cluster, Host, HostState, Offer, Roster
from sky.model.demand import demand_of
from sky.model.errors import InvalidInputError, SkyError
from sky.model.fit import may_fit_later, why_never_fits
from sky.model.gpus import describe_gpus
from sky.model.host_names import name_hosts
from sky.model.reporter import Reporter
from sky.model.resources import Infra, Resources
from sky.model.task import Task
from sky.providers.base import (
    Diagnosis,
    GpuListing,
    OfferRequest,
    Offers,
    OfferSource,
    keys_without_effect,
    why_it_needs_a_cloud,
)
from sky.providers.pool.links import REMEDY, LinkEnd, Links, find_links
from sky.providers.pool.probing import ProbedHost, identity_of, inventory_of, link_end, probe, probe_pool
from sky.providers.pool.roster import hosts_to_start, planned_roster, roster_of, with_roster
from sky.remote.bootstrap import address_of
from sky.remote.containers import probe_support
from sky.remote.parallel import do_each, raise_failures, try_each
from sky.remote.render import RayConfig
from sky.remote.runtime.survey import ANOTHER_ROOT, findings, survey
from sky.state.drained import drained_hosts
from sky.state.lookup import live_clusters
from sky.transport.connect import transport_to


class PoolProvider(OfferSource):
    """A cluster takes all of a pool's hosts that are linked to its head. `POOL/HOST` is a pool of that one host."""

    template = "onprem-ray.yml.j2"

    @abstractmethod
    def pools(self, infra: Infra | None) -> dict[str, tuple[Host, ...]]:
        """The hosts of each pool that `infra` allows, by the pool's own infra."""

    def require_place(self, infra: Infra) -> None:
        self.pools(infra)

    def offers(self, offer_request: OfferRequest, reporter: Reporter) -> Offers:
        wanted: dict[str, tuple[tuple[Host, ...], list[Resources]]] = {}
        for resources in offer_request.alternatives:
            for infra, hosts in self.pools(resources.infra).items():
                wanted.setdefault(infra, (hosts, []))[1].append(resources)
        usable = [hosts for hosts, alternatives in wanted.values() if not all(map(why_it_needs_a_cloud, alternatives))]
        if usable:
            reporter.step(f"Probing {name_hosts([host for hosts in usable for host in hosts])}")
        results = try_each(lambda infra: self._fit(infra, *wanted[infra], offer_request, reporter), list(wanted))
        return Offers(
            [offer for result in results if isinstance(result, list) for offer in result],
            [f"{infra}: {why}" for infra, why in zip(wanted, results, strict=True) if not isinstance(why, list)],
        )

    def offers_for_groups(self, main: Offer, hosts: Sequence[Host], reporter: Reporter) -> list[Offer]:
        """Divides hosts that the offer `main` left out into groups that reach each other, with an offer for each."""
        reporter.step(f"Probing {name_hosts(hosts)}")
        absent: dict[Host, SkyError] = {}
        probed, links = probe_pool(hosts, reporter, may_install=True, absent=absent)
        for host, error in absent.items():
            reporter.warn(f"{host} takes no jobs until a later `sky launch` reaches it. {error}")
        offers = []
        for group in links.partition():
            offer = offer_of(main.infra, probed, links.within(group), group, {})
            others = [str(host) for host in self.configured_hosts(main) if str(host) not in map(str, offer.hosts)]
            offers.append(structs.replace(offer, details=offer.details | {"cut_off": others}))
        return offers

    def renew(self, cluster: Cluster, task: Task | None, reporter: Reporter) -> Offer:
        old, roster = cluster.offer, roster_of(cluster)
        members = [entry.host for entry in roster if entry.may_stay]
        hosts = hosts_to_start(old, self.configured_hosts(old)) or tuple(members)
        # The queue is stored on the head, so the head must stay the same host.
        if heads := [host for host in hosts if str(host) == str(members[0])]:
            hosts = (heads[0], *(host for host in hosts if host is not heads[0]))
        else:
            reporter.warn(
                f"{cluster.name} keeps its hosts, since its queue is on {members[0]}, which has left {old.infra}. "
                f"To use the pool as it is now, run `sky down {cluster.name}` and launch again."
            )
            hosts = tuple(members)
        roots = {str(host): host.root for host in members}
        if moved := [str(host) for host in hosts if roots.get(str(host), host.root) != host.root]:
            reporter.warn(
                f"{cluster.name} keeps its folder on {', '.join(moved)}, since its queue and results are there. "
                f"To use the new `root`, run `sky down {cluster.name}` and launch again."
            )
            hosts = tuple(structs.replace(host, root=roots.get(str(host), host.root)) for host in hosts)
        reporter.step(f"Probing {name_hosts(hosts)}")
        absent: dict[Host, SkyError] = {}
        probed, links = probe_pool(hosts, reporter, may_install=True, absent=absent)
        if hosts[0] in absent:
            raise absent[hosts[0]]
        group = _without_aliases(links.group_of(0), probed, old.details.get("foreign", ()))
        offer = offer_of(old.infra, probed, links, group, absent, roster)
        kept = {key: old.details[key] for key in ("foreign", "dropped") if key in old.details}
        return structs.replace(offer, request=old.request, details=offer.details | kept)

    def configured_hosts(self, offer: Offer) -> tuple[Host, ...]:
        """The hosts that config.yaml now has for the offer's infra."""
        parts = offer.infra.split("/")
        hosts = self.pools(None).get("/".join(parts[:2]), ())
        return hosts_named(parts[2], hosts) if parts[2:] else hosts

    def with_roster(self, cluster: Cluster, roster: Roster) -> Cluster:
        configured: Sequence[Host] = ()
        with suppress(InvalidInputError):  # A mistake in config.yaml must not keep a cluster from being ended.
            configured = self.configured_hosts(cluster.offer)
        return with_roster(cluster, roster, configured)

    def pool_changes(self, offer: Offer) -> list[str]:
        """How the pool differs now from the hosts that a cluster has."""
        members = [entry.host for entry in offer.roster if entry.may_stay]
        then = {str(host): host for host in members or offer.hosts}
        now = {str(host): host for host in hosts_to_start(offer, self.configured_hosts(offer))}
        cut_off = offer.cut_off

        def settings(host: Host) -> Host:
            # This machine's Python is whichever runs the client, and is not a setting.
            return host if host.login else structs.replace(host, python=None, root=None)

        return [
            *(f"{name} was added" for name in now if name not in then and name not in cut_off),
            *(f"{name} was removed" for name in then if name not in now),
            *(
                f"{name} has other settings"
                for name in now
                if name in then and settings(now[name]) != settings(then[name])
            ),
        ]

    def discover_in(self, infra: Infra, reporter: Reporter) -> list[Cluster]:
        from sky.providers.pool.discovery import find_clusters  # A launch on a running cluster looks for none.

        pools = self.pools(infra)
        results = try_each(lambda pool: find_clusters(pool, pools[pool], None, reporter), list(pools))
        failures = [result for result in results if isinstance(result, SkyError)]
        if len(failures) == len(pools):
            raise_failures(failures)
        for failure in failures:
            reporter.warn(f"Clusters may be missing from this list. {failure}")
        found = [cluster for result in results if isinstance(result, list) for cluster in result]
        # Pools may overlap. A cluster then goes to the pool of the same name, or else to the one that matches it best.
        found.sort(key=lambda c: (c.offer.infra.endswith(f"/{c.name}"), -len(self.pool_changes(c.offer))))
        return list({cluster.id: cluster for cluster in found}.values())

    def namesakes(self, offer: Offer, name: str, reporter: Reporter) -> list[Cluster]:
        from sky.providers.pool.discovery import find_clusters

        absent = {str(entry.host) for entry in offer.roster if entry.is_absent}
        hosts = [host for host in self.configured_hosts(offer) if str(host) not in absent]
        return find_clusters(offer.infra, hosts or offer.hosts, name, reporter)

    def template_values(self, cluster: Cluster) -> dict[str, Any]:
        return cluster.offer.details

    def create(self, cluster: Cluster, ray_config: RayConfig, reporter: Reporter) -> Sequence[Host]:
        return cluster.offer.hosts

    def check(self, infra: Infra, reporter: Reporter) -> list[Diagnosis]:
        hosts = self._each_host(infra, "Checking", reporter)
        found: list[Diagnosis] = []
        pools: dict[str, list[LinkEnd]] = {}
        for (name, _), (lines, end) in zip(hosts, do_each(lambda pair: diagnose(*pair), hosts), strict=True):
            found += lines
            pools.setdefault(name, []).extend([end] if end else [])
        return found + [
            line for lines in do_each(lambda name: diagnose_links(name, pools[name]), list(pools)) for line in lines
        ]

    def list_gpus(self, infra: Infra, reporter: Reporter) -> list[GpuListing]:
        hosts = self._each_host(infra, "Probing", reporter)
        results = try_each(lambda pair: probe(pair[1], reporter, may_install=False), hosts)
        listings = []
        for (name, host), result in zip(hosts, results, strict=True):
            if isinstance(result, SkyError):
                reporter.warn(f"{name}: {result}")
                continue
            for problem in result.inventory.problems:
                reporter.warn(f"{host}: {problem}")
            counts = Counter((device.type, device.memory_mib) for device in result.inventory.gpus)
            for (gpu, mib), count in counts.items():
                memory = round(mib / 1024, 1) if mib else None
                listings.append(GpuListing(gpu=gpu, count=count, infra=name, machine=str(host), memory_gib=memory))
        return listings

    def _each_host(self, infra: Infra, verb: str, reporter: Reporter) -> list[tuple[str, Host]]:
        """Returns each host with its pool's infra, and reports a step that names them."""
        hosts = [(name, host) for name, pool in self.pools(infra).items() for host in pool]
        if hosts:
            reporter.step(f"{verb} {name_hosts([host for _, host in hosts])}")
        return hosts

    def _fit(
        self,
        infra: str,
        hosts: tuple[Host, ...],
        alternatives: list[Resources],
        offer_request: OfferRequest,
        reporter: Reporter,
    ) -> list[Offer] | str:
        """A split pool has an offer for each group of hosts that fits."""
        usable = [resources for resources in alternatives if not why_it_needs_a_cloud(resources)]
        if not usable:
            return str(why_it_needs_a_cloud(alternatives[0]))

        absent: dict[Host, SkyError] = {}
        probed, links = probe_pool(hosts, reporter, may_install=not offer_request.dryrun, absent=absent)
        demands, num_nodes = [demand_of(one) for one in usable], offer_request.task.num_nodes
        offers = [offer_of(infra, probed, links, group, absent) for group in _best_groups_first(links)]
        fitting = _disjoint([one for one in offers if not why_never_fits(demands, num_nodes, one.nodes)]) or offers[:1]
        offer = fitting[0]
        why = why_never_fits(demands, num_nodes, offer.nodes)
        # A job waits for an absent host only if it has nowhere else to go.
        places = {resources.infra for resources in offer_request.task.resources}
        is_only_place = len(places) == 1 and usable[0].infra is not None and bool(usable[0].infra.path)
        if why and not (is_only_place and may_fit_later(demands, num_nodes, offer.roster)):
            return " ".join([why, *offer.warnings])
        return [_serving(offer, usable, num_nodes) for offer in fitting]


def _serving(offer: Offer, alternatives: Sequence[Resources], num_nodes: int) -> Offer:
    served = min(alternatives, key=lambda one: bool(why_never_fits([demand_of(one)], num_nodes, offer.nodes)))
    warnings = list(offer.warnings)
    if ignored := keys_without_effect(served, "walltime"):
        warnings.append(f"Your own hosts are used as they are, so these have no effect: {ignored}.")
    if num_nodes > 1 and any(host.port_range for host in offer.hosts):
        warnings.append(
            "Only sky keeps to `port_range`. If the job's ranks connect to each other on other ports, as NCCL and "
            "the frameworks do, those must be open too."
        )
    return structs.replace(offer, request=served, warnings=tuple(warnings))


def _disjoint(offers: Sequence[Offer]) -> list[Offer]:
    """Keeps each offer that shares no host with an earlier one."""
    kept: list[Offer] = []
    for offer in offers:
        if all(set(offer.hosts).isdisjoint(other.hosts) for other in kept):
            kept.append(offer)
    return kept


def _best_groups_first(links: Links) -> list[list[int]]:
    """Larger groups come first. Among equals, those with fewer of our clusters do, so that clusters spread out."""
    if not links.blocked:
        return [links.group_of(0)]
    clusters_on = Counter(str(host) for cluster in live_clusters() for host in cluster.offer.hosts)
    groups = map(links.group_of, range(len(links.hosts)))
    return sorted(groups, key=lambda group: (-len(group), sum(clusters_on[str(links.hosts[at])] for at in group)))


def _without_aliases(group: list[int], probed: Sequence[ProbedHost], foreign: Collection[str]) -> list[int]:
    """Leaves out a host that another client added, if config.yaml now lists that same host under another name."""
    identities = [identity_of(found.host, found.facts) for found in probed]
    own = {identities[at] for at in group if str(probed[at].host) not in foreign}
    return [at for at in group if str(probed[at].host) not in foreign or identities[at] not in own]


def hosts_named(name: str, hosts: Sequence[Host]) -> tuple[Host, ...]:
    """A host's name may leave out its user and port."""
    return tuple(host for host in hosts if host.login and name in (str(host), host.login.host))


def offer_of(
    infra: str,
    probed: Sequence[ProbedHost],
    links: Links,
    group: Sequence[int],
    absent: Mapping[Host, SkyError],
    old: Roster = (),
) -> Offer:
    """`group` has the positions of the hosts to use, the head's first. `old` is the roster of the last start."""
    used = [probed[at] for at in group]
    details: dict[str, Any] = {
        "addresses": [address_of(found.host, found.facts) for found in used],
        "user": used[0].facts.user,
    }
    if cut_off := [str(found.host) for at, found in enumerate(probed) if at not in group]:
        details["cut_off"] = cut_off
    warnings = [f"{found.host}: {problem}" for found in used for problem in found.inventory.problems]
    for host, error in absent.items():
        warnings.append(f"The cluster starts without {host}, and takes it in when it returns. {error}")
    roster = planned_roster(old, used, list(absent), drained_hosts(infra))
    if drained := [entry.host for entry in roster if entry.state == HostState.DRAINED]:
        warnings.append(f"No job starts on {name_hosts(drained)} until `sky hosts resume` ends the drain.")
    return Offer(
        roster=roster,
        infra=infra,
        nodes=tuple(found.capacity for found in used),
        hosts=tuple(found.host for found in used),
        warnings=(*warnings, *links.warnings_for(group), *_unshared_locks(used)),
        details=details,
    )


def _unshared_locks(used: Sequence[ProbedHost]) -> list[str]:
    """Hosts that share a folder keep the work folder whole by locking a file in it."""
    sharers = Counter((found.facts.root_source, found.facts.root) for found in used)
    return [
        f"{found.host} shares {found.facts.root} with other hosts, but its mount keeps file locks to itself, so jobs "
        f"that start together on them may get the wrong code. Have it mounted with shared locks, or {ANOTHER_ROOT}."
        for found in used
        if found.facts.has_local_locks and sharers[found.facts.root_source, found.facts.root] > 1
    ][:1]


def diagnose(infra: str, host: Host) -> tuple[list[Diagnosis], LinkEnd | None]:
    """Also returns what a check of the host's links needs, unless the host cannot be used."""
    try:
        facts = survey(transport_to(host.login), host.root, host.python)
        lines = [Diagnosis(infra, str(host), found.level, found.text, found.remedy) for found in findings(facts)]
        if any(line.level == "error" for line in lines):
            return lines, None
        end, inventory = link_end(host, facts), inventory_of(host, facts, lambda: None)
        support = probe_support(host, for_containers=True)
    except SkyError as error:
        return [Diagnosis(infra, str(host), "error", str(error))], None
    remedy = "Fix the driver, or reboot; or declare the GPUs under `accelerators` in config.yaml."
    lines += [Diagnosis(infra, str(host), "warning", problem, remedy) for problem in inventory.problems]
    gpus = describe_gpus(inventory.gpus) if inventory.gpus or not inventory.problems else "GPUs unknown"
    summary = f"{gpus}, {facts.cpus} CPUs, {facts.memory_gib:.0f} GiB"
    if support.runtime:
        summary += f"; containers run in {RUNTIME_NAMES[support.runtime]}"
    else:
        lines.append(Diagnosis(infra, str(host), "warning", f"It {support.why_no_containers()}"))
    return [Diagnosis(infra, str(host), "ok", summary), *lines], end


def diagnose_links(infra: str, ends: Sequence[LinkEnd]) -> list[Diagnosis]:
    try:
        links = find_links(ends)
    except SkyError as error:
        return [Diagnosis(infra, "links", "error", str(error))]
    causes = {str(end.host): links.why_unreached(at, subject="it") for at, end in enumerate(ends)}
    remedy = f"{REMEDY} Until then, each job runs within one group of hosts that reach each other."
    return [Diagnosis(infra, name, "error", f"{cause}.", remedy) for name, cause in causes.items() if cause]
