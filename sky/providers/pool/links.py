"""Finds which hosts of a pool reach each other. A firewall, or separate networks, can split a pool into groups."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple, TypeVar

from msgspec import DecodeError, Struct, json

from sky.model.cluster import Host
from sky.model.errors import SkyError
from sky.model.snapshot import list_first
from sky.remote.parallel import do_each
from sky.remote.runtime import on_host
from sky.transport.base import Channel
from sky.transport.connect import transport_to

REMEDY = (
    "Open TCP ports between the hosts, and name them as `port_range` in config.yaml unless all are open; "
    "or set `internal_ip` or `interface` to where the hosts do reach each other."
)
_HOSTS_NAMED = 4
_ANSWER_SECONDS = 60
_T = TypeVar("_T")


class LinkEnd(NamedTuple):
    host: Host
    address: str
    python: str | None  # A host without Python cannot be asked, and counts as linked to all.


class LinkListener(Struct, frozen=True):
    """Where a host listened for the others, or why it could not."""

    token: str
    address: str
    port: int = 0
    problem: str | None = None


class Links(NamedTuple):
    """What the hosts found. Each host is known by its position in `hosts`."""

    hosts: Sequence[Host]
    listeners: dict[int, LinkListener]
    blocked: set[tuple[int, int]]  # The first host of each pair cannot connect to the second.

    def group_of(self, head: int) -> list[int]:
        """Returns the head, followed by each host that both reaches it and is reached by it."""
        others = (at for at in range(len(self.hosts)) if at != head)
        return [head, *(at for at in others if self.blocked.isdisjoint({(at, head), (head, at)}))]

    def partition(self) -> list[list[int]]:
        """Puts each host in one group, the largest group first."""
        groups, left = [], list(range(len(self.hosts)))
        while left:
            groups.append(max(([at for at in self.group_of(head) if at in left] for head in left), key=len))
            left = [at for at in left if at not in groups[-1]]
        return groups

    def within(self, group: Sequence[int]) -> "Links":
        """Keeps only the blocked links between the group's own hosts."""
        return self._replace(blocked={link for link in self.blocked if set(link) <= set(group)})

    def why_unreached(self, target: int, *, subject: str | None = None) -> str | None:
        """Names the hosts that cannot connect to `target`, or returns None if all can."""
        sources = [self.hosts[source] for source, other in sorted(self.blocked) if other == target]
        if not sources:
            return None
        listener, subject = self.listeners[target], subject or str(self.hosts[target])
        if listener.problem:
            return f"{subject} cannot listen at {listener.address} ({listener.problem})"
        return f"{list_first(sources, _HOSTS_NAMED)} cannot reach {subject} at {listener.address}, port {listener.port}"

    def warnings_for(self, group: Sequence[int]) -> list[str]:
        """Says what a cluster of this group lacks: the pool's other hosts, and links between its own workers."""
        head, *workers = group
        warnings = []
        if left_out := [at for at in range(len(self.hosts)) if at not in self.group_of(head)]:
            first, names = left_out[0], list_first([self.hosts[at] for at in left_out], _HOSTS_NAMED)
            link = (head, first) if (head, first) in self.blocked else (first, head)
            warnings.append(
                f"The cluster leaves out {names}, since {self._why_blocked(link)}. "
                "A separate cluster takes jobs there, and no job spans both. "
                f"To have one cluster: {REMEDY[0].lower()}{REMEDY[1:]}"
            )
        if links := sorted(link for link in self.blocked if set(link) <= set(workers)):
            warnings.append(f"A job on several nodes may fail, since {self._why_blocked(links[0])}. {REMEDY}")
        return warnings

    def _why_blocked(self, link: tuple[int, int]) -> str | None:
        return self._replace(blocked={link}).why_unreached(link[1])


def find_links(ends: Sequence[LinkEnd]) -> Links:
    """Has every host connect to every other one, at the address and on the ports that a cluster would use."""
    hosts = [end.host for end in ends]
    asked = [at for at, end in enumerate(ends) if end.python]
    if len(asked) < 2:
        return Links(hosts, {}, set())
    channels: dict[int, Channel] = {}

    def listen(at: int) -> LinkListener:
        host, address, python = ends[at]
        ports = (host.port_range.first, host.port_range.last) if host.port_range else (0, 0)
        program = [str(python), "-I", "-S", "-B", "-c", on_host.source("probe_links.py")]
        channel = transport_to(host.login).open([*program, os.urandom(8).hex(), address, *map(str, ports)])
        channels[at] = opened.enter_context(closing(channel))
        return _read_line(host, channel, LinkListener)

    def connect(at: int) -> set[str]:
        others = [listener for other, listener in listeners.items() if other != at and not listener.problem]
        channels[at].send(json.encode(others) + b"\n")
        return _read_line(hosts[at], channels[at], set[str])

    with ExitStack() as opened:
        listeners = dict(zip(asked, do_each(listen, asked), strict=True))
        reached = dict(zip(asked, do_each(connect, asked), strict=True))
    pairs = ((source, target) for source in asked for target in asked if source != target)
    return Links(hosts, listeners, {pair for pair in pairs if listeners[pair[1]].token not in reached[pair[0]]})


def _read_line(host: Host, channel: Channel, kind: type[_T]) -> _T:
    line = b""
    while not line.endswith(b"\n") and (more := channel.receive(1 << 16, _ANSWER_SECONDS)):
        line += more
    try:
        return json.decode(line, type=kind)
    except DecodeError:
        cause = channel.finish(_ANSWER_SECONDS).stderr.strip().rpartition("\n")[2]
        raise SkyError(f"{host}: could not try its links to the other hosts: {cause}") from None
