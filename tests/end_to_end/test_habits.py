"""Tests sky with what users already have: repositories, shells, terminals, editors, and colleagues on the same host."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

import pytest

from tests.bed.bed import CHECKOUT


def on_a_terminal(client, *arguments, columns=120, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, columns, 0, 0))
    client.sky_popen(*arguments, stdin=theirs, stdout=theirs, stderr=theirs, env={"TERM": "xterm", **env}).wait()
    return os.read(ours, 1 << 16).decode()


def test_a_git_workdir_is_fetched_at_a_branch_or_a_commit(laptop, thomas):
    commit = "git add . && git -c user.name=t -c user.email=t@t commit -qm"
    made = f"git init -q -b main repo && cd repo && echo one > v && {commit} 1 && git rev-parse --short HEAD"
    first = laptop.run(f"{made} && echo two > v && {commit} 2").stdout.strip()
    for ref, expected in (("main", "two\n"), (first, "one\n"), ("absent", "")):
        laptop.write("~/git.yaml", f"workdir: {{url: 'file://{laptop.home}/repo', ref: '{ref}'}}\nrun: cat v\n")
        result = thomas.exec("git.yaml", check=False)
        assert result.stdout == expected, result.stderr
    assert result.returncode == 1 and "cannot get absent" in result.stderr


def test_completion_offers_commands_flags_and_clusters(laptop, thomas):
    def offered(*words):
        script = 'eval "$(sky completion bash)"; COMP_WORDS=(sky "$@"); COMP_CWORD=$#; '
        script += '_sky_completion sky; echo "${COMPREPLY[@]}"'
        return laptop.run(["bash", "-c", script, "bash", *words]).stdout.split()

    assert offered("lau") == ["launch"]
    assert offered("exec", "tho") == offered("logs", "tho") == ["thomas"]
    assert offered("launch", "--dry") == ["--dryrun"]


def test_no_color_and_a_narrow_terminal(laptop, thomas):
    assert "\x1b[32m" not in on_a_terminal(laptop, "status", NO_COLOR="1")
    narrow = on_a_terminal(laptop, "status", "thomas", columns=40, NO_COLOR="1")
    assert "thomas" in narrow and "UP" in narrow and thomas.head.ip in narrow


def test_plain_ssh_reaches_a_cluster_only_once_asked_for(laptop, pair):
    assert laptop.run("ssh -oBatchMode=yes pair true", check=False).returncode == 255
    for _ in range(2):
        laptop.sky("ssh-config", "--install")
    reached = laptop.run("ssh pair hostname; ssh pair-worker1 hostname")
    assert (reached.stdout, reached.stderr) == ("left\nright\n", "")
    assert laptop.run("grep -c ssh_config ~/.ssh/config; rm ~/.local/share/sky/ssh_config").stdout == "1\n"


def test_logs_can_be_saved(laptop, pair):
    pair.exec("--num-nodes", "2", "--", "echo from $SKY_NODE_RANK")
    for _ in range(2):
        folder = laptop.sky("logs", "pair", "-s").stdout.strip()
        assert laptop.run(f"cat {folder}/*.log").stdout == "from 0\nfrom 1\n"
    assert "ray start --head" in laptop.sky("logs", "pair", "--provision").stdout


def test_check_finds_hosts_that_cannot_reach_each_other(bed):
    with bed.add_host("open1"), bed.add_host("walled") as walled, bed.add_client("checker") as client:
        client.write_config({"ssh": {"p": {"hosts": ["open1", "walled"]}}})
        client.sky("check", "ssh")
        walled.run(f"ip route add prohibit {bed.hosts['open1'].ip}", user="root")
        found = client.sky("check", "ssh", check=False)
        assert found.returncode == 1 and "walled cannot reach it" in found.stdout and "internal_ip" in found.stdout


@pytest.mark.parametrize(
    "arguments",
    [
        ("launch", "missing.yaml"),
        ("launch", "-c", "../up", "--", "true"),
        ("launch", "--infra", "azure", "--", "true"),
        ("exec", "thomas", "--gpus", "1080:x", "--", "true"),
        ("exec", "thomas", "--workdir", "/nowhere", "--", "true"),
        ("exec", "thomas", "--time-limit", "soon", "--", "true"),
        ("exec", "thomas", "--env", "1=2", "--", "true"),
        ("cp", "thomas:/etc/shadow", "."),
        ("ssh", "thomas", "--node", "5"),
        ("wait", "thomas", "--timeout", "x"),
        ("jobs", "logs", "7"),
        ("logs", "thomas", "9" * 30),
        ("show", "thomas@"),
        ("queue", "thomas", "--status", "asleep"),
        ("hosts", "add", "x", "--", "-oProxyCommand=true"),
        ("validate", "/"),
        ("stauts",),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(laptop, thomas, arguments):
    result = laptop.sky(*arguments, check=False)
    assert result.returncode in (1, 2, 102) and "Error: " in result.stderr and "Traceback" not in result.stderr


def test_another_user_gets_nothing_from_our_files_sockets_ports_or_process_list(laptop, pair):
    secret = "v3ry-s3cret-9921"
    attached = laptop.sky_popen(
        "exec",
        "pair",
        "--num-nodes",
        "2",
        "--secret",
        f"KEY={secret}",
        f"--env=KEY2={secret}",
        "--",
        "echo on; sleep 600",
        stderr=subprocess.DEVNULL,
    )
    assert attached.stdout.readline().endswith("on\n")
    for host in (laptop, *pair.hosts):
        assert (
            secret
            not in host.run("cat /proc/*/cmdline /proc/*/environ | tr '\\0' ' '", user="other", check=False).stdout
        )

    head, node = pair.head, pair.node_folder()
    head.run("chmod 755 ~ ~/.local ~/.local/share")  # Our folders must stay private even if the home is open.
    run = head.run(["readlink", f"{node}/run"]).stdout.strip()
    for path in (f"{node}/queue.db", f"{node}/jobs", f"{node}/../workdir", f"{run}/keeper.sock", f"{run}/home/token"):
        assert "Permission denied" in head.run(["stat", path], user="other", check=False).stderr

    address, port = head.run(["cat", f"{node}/endpoint"]).stdout.split()
    asks_for_jobs = f"""
import socket, ssl, sys
sys.path.insert(0, {str(CHECKOUT)!r})
from sky.agent.rpc import socket_wire
from sky.protocol.messages import Jobs, ListJobs
context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
if sys.argv[1:]:
    context.load_cert_chain(sys.argv[1])
wire = socket_wire(context.wrap_socket(socket.create_connection(({address!r}, {port}))))
print(len(wire.call(ListJobs(), Jobs).jobs))
"""
    python = [laptop.bed.python, "-c", asks_for_jobs]
    assert int(head.run([*python, f"{node}/tls.pem"]).stdout) > 0
    assert "HostUnreachableError" in head.run(python, user="other", check=False).stderr

    gcs = pair.in_rays_own_view("print(ray.get_runtime_context().gcs_address)").strip()
    # An earlier test may have cut a node off, and Ray still lists the raylet that it had then.
    nodes = f"r.GcsClient(address={gcs!r}).get_all_node_info(timeout=3).values()"
    reads_ray = f"import ray._raylet as r; print(len({{node.node_manager_address for node in {nodes}}}))"
    assert head.run([f"{node}/run/ray-python", "-c", reads_ray], cwd="/tmp").stdout == "2\n"
    briefly = {"RAY_py_gcs_connect_timeout_s": "1", "RAY_gcs_rpc_server_connect_timeout_s": "1"}
    without_key = head.run([laptop.bed.python, "-c", reads_ray], user="other", env=briefly, check=False)
    assert without_key.returncode != 0 and "connect to GCS" in without_key.stderr
    guessing = f"import os; os.environ.update({briefly}, RAY_AUTH_TOKEN='a-guess'); {reads_ray}"
    without_token = head.run([f"{node}/run/ray-python", "-c", guessing], cwd="/tmp", check=False)
    assert without_token.returncode != 0 and "auth" in without_token.stderr.lower()
    assert attached.poll() is None
    attached.kill()
    attached.wait()
