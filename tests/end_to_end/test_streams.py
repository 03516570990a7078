"""Forwarded ports, and shells that run through a keeper as they do in an allocation."""

import fcntl
import os
import pty
import random
import select
import signal
import termios
from contextlib import contextmanager

from hypothesis import given, settings
from hypothesis import strategies as st

from sky.protocol.streams import WINDOW_BYTES, Close, Data, Link
from tests.bed import wait_for

# This server says its host's name, echoes, and answers the end of its input.
SERVER = """
import socket, socketserver, sys
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(socket.gethostname().encode() + b"\\n")
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)
        self.request.sendall(b"bye")
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address, request_queue_size = True, 128
server = Server((sys.argv[1], int(sys.argv[2])), Echo)
print("listening", flush=True)
server.serve_forever()
"""

VISITOR = """
import random, socket, sys, threading
from concurrent.futures import ThreadPoolExecutor
def visit(port, size=0):
    sent = random.Random(size).randbytes(size)
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        threading.Thread(target=lambda: (connection.sendall(sent), connection.shutdown(socket.SHUT_WR))).start()
        host, _, echoed = connection.makefile("rb").read().partition(b"\\n")
    assert echoed == sent + b"bye", (size, len(echoed))
    return host.decode()
"""

AS_IN_AN_ALLOCATION = """
from msgspec.structs import replace
import sky.cli.commands.shells as access
from sky.cli.main import main
cluster = access.cluster_of_job("pair", None)
cluster = replace(cluster, nodes=cluster.nodes[:1], offer=replace(cluster.offer, in_allocation=True))
access.cluster_of_job = lambda *_: cluster
main()
"""


@contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(host, address, port):
    with running(host.popen([host.bed.python, "-c", SERVER, address, port])) as server:
        assert server.stdout.readline() == "listening\n"
        yield


def read_until(stream, text):
    seen = ""
    while text not in seen:
        assert select.select([stream], [], [], 30)[0], seen
        data = os.read(stream if isinstance(stream, int) else stream.fileno(), 1 << 16)
        assert data, seen
        seen += data.decode(errors="replace")
    return seen


def sky_ssh(laptop, *arguments):
    return [laptop.bed.python, "-c", laptop.bed.python_prelude + AS_IN_AN_ALLOCATION, "ssh", "pair", *arguments]


def with_argument(host, word):
    return [process for process in host.processes() if word in process.argv]


def test_many_connections_reach_any_address_of_any_node(pair, laptop):
    left, right = pair.hosts
    crowd = """
stalled = socket.create_connection(("127.0.0.1", 7101), 0.5)
try:
    while True:
        stalled.sendall(bytes(1 << 20))
except TimeoutError:
    pass
with ThreadPoolExecutor(40) as pool:
    print(*set(pool.map(lambda size: visit(7101, size), [20 << 20, *range(39)])), visit(9102, 5 << 20))
"""
    with (
        serving(right, "127.0.0.1", 7101),
        serving(left, left.ip, 7102),
        running(laptop.sky_popen("port-forward", "pair", "7101", "9102:7102")) as forward,
    ):
        assert "Port 7101 is on node 1." in read_until(forward.stderr, "Ctrl-C")
        assert forward.stdout.readline() == "http://127.0.0.1:7101 -> pair:7101\n"
        assert laptop.python(VISITOR + crowd).stdout == "right left\n"
        assert "refused" in laptop.run(f": </dev/tcp/{laptop.ip}/7101", check=False).stderr

        taken = laptop.sky("port-forward", "pair", "7101:7102", check=False)
        assert taken.returncode == 1 and "local port 7101: Address already in use" in taken.stderr
        elsewhere = """
from sky.operations.clusters.access import port_forward
from sky.state.lookup import get_cluster
with port_forward(get_cluster("pair"), 7101, node=1) as port:
    print(port != 7101, visit(port))
"""
        assert laptop.python(VISITOR + elsewhere).stdout == "True right\n"

        forward.send_signal(signal.SIGINT)
        assert forward.wait(30) == 0
    wait_for(lambda: not with_argument(left, "sky.agent.relay"), what="the relays to end")


def test_a_jobs_port_is_found_late_and_again_after_a_break(pair, laptop):
    left, right = pair.hosts
    job = pair.submit("--gpus", "1080:1", "--", "sleep 600")
    pair.wait(job, "RUNNING")
    with (
        serving(left, "127.0.0.1", 7103),
        running(laptop.sky_popen("port-forward", "pair", "7103", "--job", job)) as forward,
    ):
        assert f"Nothing listens on port 7103 of job {job}'s nodes yet" in read_until(forward.stderr, "Ctrl-C")
        assert laptop.run("cat </dev/tcp/127.0.0.1/7103").stdout == ""
        read_until(forward.stderr, "Check that the server runs")
        with serving(right, "0.0.0.0", 7103), running(laptop.popen("cat </dev/tcp/127.0.0.1/7103")) as cut_short:
            assert cut_short.stdout.readline() == "right\n"
            left.run(["kill", *(relay.pid for relay in with_argument(left, "sky.agent.relay"))], check=False)
            assert "reset" in cut_short.communicate(timeout=30)[1]
            assert laptop.python(VISITOR + "print(visit(7103))").stdout == "right\n"
    pair.cancel(job)
    ended = laptop.sky("port-forward", "pair", "7103", "--job", job, check=False)
    assert ended.returncode == 1 and f"Job {job} has ended as CANCELLED" in ended.stderr


def test_bad_ports_and_nodes_are_named(pair, laptop):
    for arguments, code, words in ((["8:70000"], 2, "'8:70000' is not PORT"), (["80", "--node", "2"], 1, "no node 2")):
        result = laptop.sky("port-forward", "pair", *arguments, check=False)
        assert result.returncode == code and words in result.stderr


def test_a_command_has_pipes_and_its_own_exit_code(pair, laptop):
    text = "0123456789" * 500_000
    command = 'cat; echo "$(hostname) $(basename "$PWD") $USER" >&2; exit 7'
    result = laptop.run(sky_ssh(laptop, "--node", "1", "--", command), input=text, check=False)
    assert (result.returncode, result.stderr, result.stdout == text) == (7, "right workdir ubuntu\n", True)
    assert laptop.run(sky_ssh(laptop, "--", "sh", "-c", "kill -9 $$"), check=False).returncode == 137


def test_a_command_is_hung_up_when_its_client_dies(pair, laptop):
    right = pair.hosts[1]
    with running(laptop.popen(sky_ssh(laptop, "--node", "1", "--", "sleep 7104 & sleep 7104"))):
        wait_for(lambda: len(with_argument(right, "7104")) == 2, what="both to start")
    wait_for(lambda: not with_argument(right, "7104"), timeout=30, what="both to end")


def test_a_shell_has_a_real_terminal(pair, laptop):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(screen, (31, 101))
    before = termios.tcgetattr(terminal)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shell = laptop.popen(
        sky_ssh(laptop, "--node", "1"), preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams
    )
    with running(shell):
        read_until(screen, "$ ")
        assert not termios.tcgetattr(terminal)[3] & termios.ICANON
        os.write(screen, b"stty size; until [ $(stty size | tr ' ' x) = 40x120 ]; do :; done; echo $((6 * 7))nd\n")
        read_until(screen, "31 101")
        termios.tcsetwinsize(screen, (40, 120))
        read_until(screen, "42nd")
        os.write(screen, b"sleep 7105\n")
        wait_for(lambda: with_argument(pair.hosts[1], "7105"), what="sleep to start")
        os.write(screen, b"\x03")
        read_until(screen, "^C")
        os.write(screen, b"exit $(($? - 100))\n")
        assert shell.wait(30) == 30
    assert termios.tcgetattr(terminal) == before
    os.close(screen)
    os.close(terminal)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(1, WINDOW_BYTES // 8)), max_size=8))
def test_interleaved_streams_keep_their_bytes_and_are_then_forgotten(writes):
    near, far = Link(), Link()
    senders, readers = ([link.add_stream(number) for number in range(3)] for link in (near, far))
    sent = [b""] * 3
    for number, size in writes:
        senders[number].send(data := random.Random(size).randbytes(size))
        sent[number] += data
    for stream in senders + readers:
        stream.end()
    for source, sink in ((near, far), (far, near)):
        while events := source.take(0):
            sink.accept(events)
    for reader, expected in zip(readers, sent, strict=True):
        events = iter(reader.receive, Close(reader.number))
        assert b"".join(event.data for event in events if isinstance(event, Data)) == expected
    assert not near.streams and not far.streams
