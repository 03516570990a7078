"""What the client knows of a cluster."""

import os
import re
from binascii import crc32
from collections import Counter
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, structs

from sky.model.demand import Capacity
from sky.model.errors import InvalidInputError
from sky.model.gpus import Gpu, count_by_type, describe_gpus
from sky.model.images import ContainerRuntime
from sky.model.resources import Autostop, Infra, PortRange, Resources
from sky.model.states import ClusterStatus
from sky.model.task import Task

# The revision rises with each release that adds requests. A running cluster keeps the revision that started it.
REVISION = 2
_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"


class Machine(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One kind of node in one region. Prices are US dollars an hour, its GPUs included; None is unknown."""

    instance_type: str
    region: str
    zones: tuple[str, ...] = ()  # If this is empty, the cloud is asked at launch.
    cpus: float  # The CPUs and the memory are 0 if the cloud does not say before the machine runs.
    memory_gib: float
    arch: str = "x86_64"  # The other architecture is "aarch64".
    gpu: str | None = None  # The type is spelled as `gpu_names.type_of` spells it.
    gpu_count: int = 0
    gpu_memory_mib: int | None = None  # This is the memory of one GPU.
    price: float | None = None
    spot_price: float | None = None
    markets: tuple[str, ...] | None = None  # This is set if it is not sold both as "on-demand" and as "spot".


class Namespace(Struct, frozen=True, omit_defaults=True):
    """A Kubernetes namespace, and the way to it."""

    context: str
    name: str
    kubeconfig: tuple[str, ...] = ()  # These files define the context.


class Login(Struct, frozen=True, omit_defaults=True):
    """An SSH destination or a pod. What is unset comes from the user's own SSH configuration."""

    host: str  # This is an address, or an alias in ~/.ssh/config.
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    proxy_jump: str | None = None
    # Passwords are never stored, so this names the file that holds one, and then the keys that lead to it.
    password_at: tuple[str, ...] | None = None
    # A cloud reuses addresses, so the host's key is recorded under this name, in sky's own known_hosts.
    host_key_alias: str | None = None
    proxy_command: str | None = None  # Its tokens, such as %h, are already filled in.
    namespace: Namespace | None = None  # If this is set, `host` names a pod there, which kubectl reaches.

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        port = f":{self.port}" if self.port else ""
        return f"{user}{self.host}{port}"


class Host(
    Struct, frozen=True, kw_only=True, omit_defaults=True, rename={"gpus": "cards", "usable_gpus": "usable_cards"}
):
    """A machine as a provider hands it over. What is unset is found by asking the machine."""

    login: Login | None = None  # None means this machine.
    address: str | None = None  # The cluster's other hosts reach it at this address.
    interface: str | None = None  # Nodes, and the ranks of a job, talk over this network interface.
    port_range: PortRange | None = None  # Only these ports are open to the other hosts.
    gpus: tuple[Gpu, ...] | None = None
    usable_gpus: tuple[str, ...] | None = None  # Each is an index, a UUID or a type. None means all.
    root: str | None = None  # This is sky's folder on the host.
    python: str | None = None
    watchdog_file: str | None = None  # A cloud host reads the time of its shutdown from this file.
    setup_round: int = 0  # A new value means a new host, which must run the cluster's earlier setups.
    may_sudo: bool = False  # sky may call sudo there, to make the destinations of mounts.
    container_runtime: ContainerRuntime | None = None  # None means the first that works.

    def __str__(self) -> str:
        return str(self.login or "this machine")


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A host that has sky's runtime."""

    login: Login | None = None
    user: str
    address: str  # The user is shown this address.
    python: str
    folder: str
    needs_scope: bool = False  # systemd ends what a login started, unless it has a scope of its own.
    revision: int = 1  # This is the REVISION of the runtime that `python` belongs to.
    id: int | None = None  # If this is None, the node's id is its position in the cluster.

    @property
    def root(self) -> str:
        return self.folder.rsplit("/", 3)[0]

    @property
    def cluster_folder(self) -> str:
        return self.folder.rpartition("/")[0]

    @property
    def work_folder(self) -> str:
        return f"{self.cluster_folder}/workdir"


class HostState(StrEnum):
    ACTIVE = "active"
    DRAINED = "drained"  # Its running jobs finish, and no others start there.
    LEAVING = "leaving"  # It is drained, and the head releases it when its last job has ended.
    LEFT = "left"


class RosterEntry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One host of a pool's cluster. The entry outlives the host's removal, so that its id goes to no other host."""

    id: int
    name: str  # The client that added the host knows it by this name, and so do the jobs' records.
    host: Host  # In a client's copy of the roster, this is how that client reaches the host.
    state: HostState = HostState.ACTIVE
    is_absent: bool = False  # A client could not start sky there, and the head has not heard from it since.
    capacity: Capacity | None = None  # This is None until the host has been probed.
    failed_gpus: tuple[str, ...] = ()  # The host's driver no longer shows the GPUs with these ids.
    address: str = ""
    identity: str = ""  # This tells whether two names lead to the same account on the same host.
    node: Node | None = None  # This is None until sky has been installed there.
    setup_round: int = 0  # Each time this rises, the node runs the cluster's earlier setups.

    @property
    def is_member(self) -> bool:
        return self.state != HostState.LEFT

    @property
    def may_stay(self) -> bool:
        """Whether nobody has removed the host."""
        return self.state in (HostState.ACTIVE, HostState.DRAINED)

    @property
    def is_awaited(self) -> bool:
        """Whether the host is to be taken in when it returns."""
        return self.is_absent and self.may_stay

    @property
    def takes_jobs(self) -> bool:
        return self.state == HostState.ACTIVE and not self.is_absent

    @property
    def working_capacity(self) -> Capacity | None:
        if self.capacity is None:
            return None
        return structs.replace(self.capacity, gpus=tuple(g for g in self.capacity.gpus if g.id not in self.failed_gpus))

    @property
    def trouble(self) -> str | None:
        """Says why a member does not offer all that it has, or is None if it does."""
        if not self.is_member:
            return None
        if self.state != HostState.ACTIVE or self.is_absent:
            return f"{self.name} is {'absent' if self.state == HostState.ACTIVE else self.state}"
        failed = [gpu for gpu in self.capacity.gpus if gpu.id in self.failed_gpus] if self.capacity else []
        return f"{describe_gpus(failed)} of {self.name} has failed" if failed else None


# A roster lists the hosts of a pool's cluster in the order of their ids. The head keeps it, and clients have copies.
Roster = tuple[RosterEntry, ...]


def digest_of_roster(roster: Roster) -> int:
    """The digest leaves out what differs between clients, such as logins. An empty roster's is 0."""
    facts = (
        f"{e.id} {e.state} {e.is_absent} {e.capacity and describe_gpus(e.capacity.gpus)} {e.failed_gpus}"
        for e in roster
    )
    return crc32("\n".join(facts).encode())


class Offer(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Machines that a provider could supply for a task."""

    infra: str
    nodes: tuple[Capacity, ...]
    hosts: tuple[Host, ...] = ()  # This is empty unless the hosts are known before provisioning.
    machine: Machine | None = None  # Every node of a paid offer is this kind of machine.
    request: Resources = Resources()  # The offer serves this alternative of the task.
    in_allocation: bool = False  # Its nodes are reached through a login node, and only by way of the head.
    in_pods: bool = False  # Its nodes are pods, which cost nothing and are made for this cluster.
    walltime: float | None = None  # An allocation will last this many seconds, if that is known.
    warnings: tuple[str, ...] = ()
    details: dict[str, Any] = {}  # Only the provider reads these.
    reservation: str | None = None  # The machines come from this capacity reservation.
    roster: Roster = ()  # Only a pool has one. It also lists the hosts that are absent or have left.
    stalled_hosts: tuple[str, ...] = ()  # These absent hosts answered but could not join, so only the user retries.
    refused_hosts: tuple[str, ...] = ()  # `sky hosts add` put these in the pool, but they could not join the cluster.

    @property
    def cut_off(self) -> list[str]:
        """The names of the pool's hosts that are left out, since they and the head cannot reach each other."""
        return list(self.details.get("cut_off", ()))

    @property
    def has_leaving_host(self) -> bool:
        return any(entry.state == HostState.LEAVING for entry in self.roster)

    @property
    def awaited_hosts(self) -> list[Host]:
        return [entry.host for entry in self.roster if entry.is_awaited and str(entry.host) not in self.stalled_hosts]

    @property
    def node_ids(self) -> list[int]:
        """The id of each of `nodes`. The ids have gaps where a pool's hosts are absent or have left."""
        if not self.roster:
            return list(range(len(self.nodes)))
        ids = {str(entry.host): entry.id for entry in self.roster if entry.is_member}
        return [ids[str(host)] for host in self.hosts]

    @property
    def provider(self) -> str:
        return self.infra.partition("/")[0]

    @property
    def paid(self) -> bool:
        return self.machine is not None

    @property
    def is_ephemeral(self) -> bool:
        """Whether the hosts are made for the cluster, can vanish while the client is away, and take their disks."""
        return self.paid or self.in_pods

    @property
    def is_pool(self) -> bool:
        """Whether the hosts are the user's own, and so are there whether or not a cluster uses them."""
        return not (self.paid or self.in_allocation or self.in_pods)

    @property
    def hourly_price(self) -> float | None:
        """The price of all nodes in US dollars, or None if it is unknown or the nodes are free."""
        if self.machine is None:
            return None
        each = self.machine.spot_price if self.request.use_spot else self.machine.price
        return None if each is None else each * len(self.nodes)

    @property
    def resources(self) -> list[dict[str, int]]:
        return [count_by_type(node.gpus) for node in self.nodes]

    @property
    def label(self) -> str:
        how = ", spot" if self.request.use_spot else f", reservation {self.reservation}" if self.reservation else ""
        if not self.machine:
            return self.infra
        return f"{self.infra} ({describe_machines(len(self.nodes), self.machine.instance_type)}{how})"

    @property
    def summary(self) -> str:
        """The nodes in words, such as "2 nodes with 4x V100; 1 node with no GPUs"."""
        kinds = Counter(describe_gpus(node.gpus) for node in self.nodes)
        if len(self.nodes) == 1:
            return next(iter(kinds))
        return "; ".join(f"{count} node{'s' * (count > 1)} with {gpus}" for gpus, count in kinds.items())


class Rental(Struct, frozen=True):
    """A period for which a cluster's nodes were billed."""

    infra: str
    hourly_price: float | None
    began_at: float
    ended_at: float | None = None
    end_is_unknown: bool = False  # `ended_at` is then the latest that it can have been.


class Cluster(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    name: str
    status: ClusterStatus
    offer: Offer
    launched_at: float
    ended_at: float | None = None
    ends_at: float | None = None  # The cluster's allocation runs out at this time.
    reason: str | None = None  # This explains the status, if it needs explaining.
    command: str = ""  # This is the last command line that submitted a job.
    nodes: tuple[Node, ...] = ()  # The head comes first. This is empty until there are hosts.
    autostop: Autostop | None = None
    budget: float | None = None  # The cluster terminates itself once it has cost this many US dollars.
    controls_jobs: bool = False  # Controllers of managed jobs run there, with a state of their own.
    account: str | None = None  # The cluster lives in this cloud account or project.
    owner: str | None = None
    has_been_up: bool = False  # Once the cluster has been up, its disks may hold results.
    is_recovered: bool = False  # The cluster is so far known only from its cloud tags.
    rentals: tuple[Rental, ...] = ()
    provider_state: dict[str, Any] = {}
    teardown: Literal["draining", "ending"] | None = None  # An unfinished stop or down has reached this step.
    unsent_writes: str | None = None  # Why its stopped nodes still hold writes that were meant for a bucket.
    has_cached_mounts: bool = False  # Its rented nodes may hold such writes.
    launched_as: str | None = None  # Its hosts know it by this name, which another cluster had taken on this client.
    news: tuple[str, ...] = ()  # The next command shows these lines, about hosts that returned in the background.

    @property
    def folder_name(self) -> str:
        return f"{self.launched_as or self.name}-{self.id[:8]}"

    @property
    def head_name(self) -> str:
        """Messages call the head by this name. That of a rented host would be a bare address."""
        return str(self.nodes[0].login or "this machine") if self.nodes and self.offer.is_pool else self.name

    @property
    def nodes_by_id(self) -> dict[int, Node]:
        """Requests, slots and `--node` name a node by its id, which is not its position once a host has left."""
        return {position if node.id is None else node.id: node for position, node in enumerate(self.nodes)}

    @property
    def present_nodes(self) -> list[Node]:
        """The nodes that are not known to be absent."""
        absent = {entry.id for entry in self.offer.roster if entry.is_absent}
        return [node for node_id, node in self.nodes_by_id.items() if node_id not in absent]

    @property
    def nodes_with_files(self) -> dict[int, Node]:
        """The nodes by id, and also those that have left, since their results stay on their hosts."""
        return {entry.id: entry.node for entry in self.offer.roster if entry.node} | self.nodes_by_id

    @property
    def runs_release_1(self) -> bool:
        """Whether its head refuses the requests and fields that came after release 1."""
        return bool(self.nodes) and self.nodes[0].revision == 1

    def upgrade_advice(self, shortcoming: str) -> str:
        """Returns the message for what an older runtime cannot do. `shortcoming` reads like "lacks containers"."""
        return (
            f"{self.name} was started by an older sky, which {shortcoming}. "
            f"`sky stop {self.name}` and `sky start {self.name}` upgrade it."
        )

    @property
    def affordable_seconds(self) -> float | None:
        """How long the cluster's budget lasts, or None if it has no budget or no known price."""
        price = self.offer.hourly_price
        return 3600 * self.budget / price if self.budget is not None and price else None

    def alternatives_here(self, task: Task) -> tuple[Resources, ...]:
        """Returns the task's alternatives that may run on this cluster's infra, and raises if there are none."""
        provider, *path = self.offer.infra.split("/")

        def allows(infra: Infra) -> bool:
            if self.offer.hosts and not self.offer.in_allocation and len(infra.path) > len(path):
                return False  # The task names one host, and this cluster's jobs may run on any.
            if self.offer.paid and infra.provider == provider and infra.path == tuple(path[1:]):
                return True  # The task names the zone without its region.
            return infra.provider == provider and all(infra.part(at) in (None, part) for at, part in enumerate(path))

        if allowed := tuple(one for one in task.resources if one.infra is None or allows(one.infra)):
            return allowed
        raise InvalidInputError(
            f"Cluster {self.name} is on {self.offer.infra}, but the task asks for {task.resources[0].infra}. "
            f"Choose another name, pass --infra {self.offer.infra}, or run `sky down {self.name}` first."
        )


def new_cluster_name() -> str:
    """A launch reuses the cluster of its name, so even thousands of these must not collide."""
    return f"sky-{os.urandom(5).hex()}"


def check_name(name: str, of: str = "cluster") -> str:
    if not re.fullmatch(_NAME, name):
        raise InvalidInputError(
            f"{name!r} cannot name a {of}. Use up to 63 letters, digits, dots, hyphens and underscores, "
            "starting with a letter or digit."
        )
    return name


def describe_machines(count: int, instance_type: str) -> str:
    """RunPod's types begin with a number of GPUs, which would run together with "2x"."""
    if instance_type[:1].isdigit():
        return f"{count} node{'s' * (count != 1)} of {instance_type}"
    return f"{count}x {instance_type}"


def price_in_words(hourly: float | None, qualifier: str = "") -> str:
    return "an unknown price" if hourly is None else f"{qualifier}${hourly:.{2 if hourly >= 0.1 else 3}f} an hour"
