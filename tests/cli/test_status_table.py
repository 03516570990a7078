"""The table of `sky status`, in a pipe and on terminals of several widths."""

import re
import sys

import pytest

from sky.cli.cluster_table import print_clusters
from sky.model.cluster import Cluster, Host, Login, Node, Offer
from sky.model.demand import Capacity
from sky.model.gpus import Gpu
from sky.model.states import ClusterStatus
from sky.operations.clusters.info import info_of
from tests.cli.test_progress import Tty

COMMAND = "sky exec thomas --gpus 2080:1 -- python train.py"


def pool(*gpus_of_hosts, reason=None):
    logins = [Login(f"gpu{number}", "ubuntu") for number in range(1, len(gpus_of_hosts) + 1)]
    capacities = tuple(
        Capacity(8, 32, tuple(Gpu(id=str(at), selector=str(at), type=name) for at, name in enumerate(gpus)))
        for gpus in gpus_of_hosts
    )
    offer = Offer(infra="ssh/thomas", nodes=capacities, hosts=tuple(Host(login=login) for login in logins))
    nodes = tuple(Node(login=login, user="ubuntu", address="10.100.0.10", python="", folder="") for login in logins)
    status = ClusterStatus.UP
    return info_of(
        Cluster(
            id="1",
            name="thomas",
            status=status,
            offer=offer,
            launched_at=0,
            nodes=nodes,
            command=COMMAND,
            reason=reason,
        )
    )


def on_terminal(monkeypatch, columns, *clusters):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", screen := Tty())
        patch.setattr(sys, "stderr", screen)
        patch.setenv("COLUMNS", str(columns))
        patch.setenv("TERM", "xterm")
        print_clusters(clusters, verbose=False)
    return [line.rstrip() for line in re.sub(r"\x1b\[[0-9;]*m", "", screen.getvalue()).splitlines()]


def test_a_pipe_gets_the_columns_of_release_1_and_the_hosts_on_stderr(capsys):
    print_clusters([pool(["1080", "2080"], ["V100"])], verbose=False)
    printed = capsys.readouterr()
    assert [re.split("  +", line) for line in printed.out.splitlines()] == [
        ["Local clusters:"],
        ["NAME", "USER", "HEAD_IP", "RESOURCES", "STATUS", "COMMAND"],
        ["thomas", "ubuntu", "10.100.0.10", "[{'1080': 1, '2080': 1}, {'V100': 1}]", "UP", COMMAND[:27] + "..."],
    ]
    assert printed.err == "Hosts of thomas: gpu1, gpu2\n"


def test_a_terminal_gets_each_host_beside_its_gpus(monkeypatch):
    assert on_terminal(monkeypatch, 80, pool(["1080", "2080"], ["V100"])) == [
        "Local clusters:",
        "NAME    USER    HEAD_IP      HOSTS  RESOURCES                 STATUS  COMMAND",
        "thomas  ubuntu  10.100.0.10  gpu1   [{'1080': 1, '2080': 1},  UP      sky exe...",
        "                             gpu2    {'V100': 1}]",
    ]
    assert on_terminal(monkeypatch, 120, pool(["1080", "2080"]))[2].endswith(
        f"[{{'1080': 1, '2080': 1}}]  UP      {COMMAND}"
    )


@pytest.mark.parametrize("columns", range(50, 140, 7))
def test_no_width_loses_the_hosts_or_the_reason(monkeypatch, columns):
    text = "\n".join(on_terminal(monkeypatch, columns, pool(["1080", "2080"], [], reason="gpu9 is drained")))
    assert all(part in text for part in ("gpu1", "gpu2", "gpu9 is drained", "[{'1080':", "COMMAND")), text
    assert ("NAME  " in text.splitlines()[1] and "COMMAND" in text.splitlines()[1]) or columns < 60


def test_a_large_cluster_is_cut_short(monkeypatch):
    lines = on_terminal(monkeypatch, 120, pool(*[["A100"]] * 64))
    assert len(lines) == 11
    assert lines[-1].strip() == "and 56 more]"
