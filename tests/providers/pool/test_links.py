"""Which hosts of a pool form a cluster. No host is contacted, apart from this machine in the tests of the probe."""

import socket
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from sky.agent.rpc import listen_tcp
from sky.model.cluster import Cluster, Host, Login
from sky.model.errors import InvalidInputError
from sky.model.gpu_names import declared_gpus
from sky.model.gpus import Inventory
from sky.model.host_names import names_in_cluster, why_not_among
from sky.model.reporter import Reporter
from sky.model.resources import Accelerator, PortRange, Resources
from sky.model.states import ClusterStatus
from sky.model.task import Task
from sky.operations.clusters.companions import missing_companions
from sky.operations.managed.places import places_of
from sky.providers.base import OfferRequest
from sky.providers.pool import provider
from sky.providers.pool.links import LinkEnd, LinkListener, Links, find_links
from sky.providers.ssh.provider import SshProvider
from sky.remote.runtime.on_host import probe_links
from sky.task.resources import parse_infra
from tests.remote.runtime.support import facts_with

GPUS = {"a": "V100", "b": "V100", "c": "A40", "d": "A40"}


def links_of(hosts, blocked):
    return Links(hosts, {at: LinkListener("", f"10.0.0.{at}", 5000) for at in range(len(hosts))}, blocked)


class Lab:
    """The hosts of each network reach each other, and no others."""

    def __init__(self, folder):
        self.folder, self.networks, self.facts, self.clusters = folder, ["abcd"], facts_with(), []
        self.configure()

    def configure(self, **settings):
        (self.folder / "config.yaml").write_text(yaml.safe_dump({"ssh": {"lab": {"hosts": list(GPUS), **settings}}}))

    def probe(self, hosts, *_, **__):
        names = [host.login.host for host in hosts]
        pairs = ((one, other) for one in range(len(hosts)) for other in range(len(hosts)))
        blocked = {pair for pair in pairs if not any({names[at] for at in pair} <= set(net) for net in self.networks)}
        inventories = (Inventory(declared_gpus({GPUS[name]: 1})) for name in names)
        probed = [provider.ProbedHost(host, self.facts, gpus) for host, gpus in zip(hosts, inventories, strict=True)]
        return probed, links_of(hosts, blocked)

    def offers(self, infra="ssh/lab", gpu=None, num_nodes=1):
        resources = Resources(infra=parse_infra(infra), accelerator=gpu and Accelerator(type=gpu, count=1))
        request = OfferRequest(task=Task(num_nodes=num_nodes), alternatives=(resources,), cluster_name="c")
        return SshProvider().offers(request, Reporter())

    def launch(self, *arguments, **options):
        offer = self.offers(*arguments, **options).fitting[0]
        self.clusters.append(Cluster(id="1", name="c", status=ClusterStatus.UP, offer=offer, launched_at=0))
        return self.clusters[-1]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab = Lab(tmp_path)
    monkeypatch.setenv("SKY_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(provider, "probe_pool", lab.probe)
    monkeypatch.setattr(provider, "live_clusters", lambda: lab.clusters)
    return lab


def names(offer):
    return "".join(host.login.host for host in offer.hosts)


def test_linked_hosts_form_one_cluster_without_a_warning(lab):
    offer = lab.launch(gpu="A40").offer
    assert (names(offer), offer.warnings) == ("abcd", ())


def test_the_largest_group_that_fits_is_taken(lab):
    lab.networks = ["a", "bc", "d"]
    assert names(lab.launch().offer) == "bc"
    lab.networks = ["abc", "d"]
    [refusal] = lab.offers(gpu="A40", num_nodes=2).refusals
    assert "leaves out d, since a cannot reach d at 10.0.0.3, port 5000" in refusal


def test_clusters_spread_over_hosts_that_are_all_cut_off(lab):
    lab.networks = list("abcd")
    assert [names(lab.launch(gpu="A40").offer) for _ in range(3)] == ["c", "d", "c"]


def test_each_group_that_fits_is_a_place_of_its_own_for_managed_jobs(lab):
    lab.networks = ["ac", "b", "d"]
    offers = lab.offers(gpu="A40").fitting
    assert list(map(names, offers)) == ["ac", "d"]
    assert [[place.has(offer) for offer in offers] for place in places_of(offers)] == [[True, False], [False, True]]


def test_companions_take_the_hosts_that_are_left_out(lab):
    lab.networks = ["ab", "c", "d"]
    main = lab.launch()
    missing = missing_companions([main], Reporter())
    assert {name: (names(offer), offer.cut_off) for name, offer in missing.items()} == {
        "c+1": ("c", ["a", "b", "d"]),
        "c+2": ("d", ["a", "b", "c"]),
    }
    assert not any(offer.warnings or SshProvider().pool_changes(offer) for offer in missing.values())


def test_named_hosts_choose_among_the_groups(lab):
    lab.networks = ["ab", "cd"]
    offers = lab.offers().fitting

    def allowed(hosts=(), excluded=()):
        return [names(offer) for offer in offers if not why_not_among(hosts, excluded, offer)]

    assert allowed(["d"]) == allowed(excluded=["a", "b"]) == ["cd"]
    assert allowed(["a", "d"]) == allowed(excluded=["a"]) == ["ab", "cd"]
    assert "has no host e" in why_not_among(["e"], [], offers[0])
    assert names_in_cluster(["a", "d", "e"], offers[0]) == ("a", "e")


def test_a_host_that_reaches_all_becomes_the_head(lab):
    lab.networks = ["abc", "cd"]
    offer = lab.launch().offer
    assert names(offer) == "cabd"
    assert offer.warnings[0].startswith("A job on several nodes may fail, since a cannot reach d")


def test_a_start_keeps_the_head_and_takes_in_hosts_that_have_been_linked(lab):
    lab.networks = list("abcd")
    cluster = lab.launch(gpu="A40")
    assert SshProvider().pool_changes(cluster.offer) == []
    lab.networks = ["abcd"]
    offer = SshProvider().renew(cluster, None, Reporter())
    assert (names(offer), offer.warnings) == ("cabd", ())


def test_one_host_of_a_pool_can_be_named(lab):
    lab.configure(user="ada")
    for name in ("b", "ada@b"):
        cluster = lab.launch(f"ssh/lab/{name}")
        assert names(cluster.offer) == names(SshProvider().renew(cluster, None, Reporter())) == "b"
        assert SshProvider().pool_changes(cluster.offer) == []
    with pytest.raises(InvalidInputError, match=r"ssh/lab/e is not a host\. The hosts are ada@a, ada@b"):
        lab.offers("ssh/lab/e")


def test_a_task_for_one_host_does_not_run_on_the_whole_pools_cluster(lab):
    task = Task(resources=(Resources(infra=parse_infra("ssh/lab/b")),))
    assert lab.launch("ssh/lab/b").alternatives_here(task) == task.resources
    with pytest.raises(InvalidInputError, match="is on ssh/lab, but the task asks for ssh/lab/b"):
        lab.launch().alternatives_here(task)


def test_locks_that_other_hosts_do_not_see_matter_only_on_a_shared_home(lab):
    lab.facts = facts_with(has_local_locks=True, root_source="files:/home")
    assert "keeps file locks to itself" in lab.launch().offer.warnings[0]
    assert lab.launch("ssh/lab/a").offer.warnings == ()


@pytest.mark.parametrize("text", ["4000", "4000-4018", "5000-4000", "1000-2000", "65500-65536", "all", [4000, 5000]])
def test_a_bad_port_range_is_refused(lab, text):
    lab.configure(port_range=text)
    with pytest.raises(InvalidInputError, match=r"(?s)config\.yaml.*port_range"):
        lab.offers()


def test_an_interface_gives_the_address(lab):
    lab.configure(interface="ib0")
    lab.facts = facts_with(interfaces={"eth0": "10.0.0.2", "ib0": "10.9.0.2"})
    assert lab.launch().offer.details["addresses"] == ["10.9.0.2"] * 4
    lab.configure(interface="ib1")
    assert "a has no IPv4 address on ib1; these have one: eth0, ib0" in lab.offers().refusals[0]


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5)).filter(lambda pair: pair[0] != pair[1])))
def test_every_host_is_in_a_group_and_none_is_left_out_in_silence(blocked):
    links = links_of([Host(login=Login(f"h{at}")) for at in range(6)], blocked)
    for head in range(6):
        first, *workers = group = links.group_of(head)
        assert first == head and not any({(head, at), (at, head)} & blocked for at in workers)
        warnings = " ".join(links.warnings_for(group))
        assert ("leaves out" in warnings) == (len(group) < 6)
        assert bool(warnings) == bool(blocked) and "None" not in warnings
    groups = links.partition()
    assert sorted(at for group in groups for at in group) == list(range(6))
    assert all(set(group) <= set(links.group_of(group[0])) for group in groups)


def test_the_probe_keeps_to_the_range_and_names_an_address_that_is_not_the_hosts(closed_network):
    ports = PortRange(first=22000, last=22019)
    addresses = ["127.0.0.1", "127.0.0.1", "192.0.2.1"]
    links = find_links([LinkEnd(Host(port_range=ports), address, sys.executable) for address in addresses])
    assert links.blocked == {(0, 2), (1, 2)}
    assert links.listeners[0].port in ports.ports
    assert "cannot listen at 192.0.2.1" in links.why_unreached(2)


def test_another_machine_at_the_same_address_is_no_link():
    listener = probe_links.listen("theirs", "127.0.0.1", 0, 0)
    assert probe_links.reach([listener, listener | {"token": "ours.."}]) == ["theirs"]


def test_a_keeper_finds_the_last_free_port_of_its_range(closed_network):
    ports = PortRange(first=23000, last=23002)
    with socket.create_server(("127.0.0.1", 23000)), socket.create_server(("127.0.0.1", 23002)):
        with listen_tcp("127.0.0.1", ports) as listener, pytest.raises(OSError, match="23000-23002, are in use"):
            assert listener.getsockname()[1] == 23001
            listen_tcp("127.0.0.1", ports)
        listen_tcp("127.0.0.1", ports).close()
