"""The console's rules, with a real supervisor, pty and pipe, and a client that speaks to its socket directly."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import pytest
from msgspec import json, msgpack

from sky.agent.console.plan import PLAN_VARIABLE, ConsolePlan
from sky.agent.messages import Outcome
from sky.agent.rank_files import read_record
from sky.agent.worker.supervisor import Launch
from sky.model.jobs import Console
from sky.protocol.console import ConsoleReply, Dismissed, Input, Join, Joined, Leave, Output, Taken
from sky.protocol.wire import Wire
from tests.bed import wait_for

SUPERVISOR = """
import signal, sys
from msgspec import msgpack
from sky.agent.worker.supervisor import SIGNALS, Launch, supervise
signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
supervise(msgpack.decode(bytes.fromhex(sys.argv[1]), type=Launch))
"""
SUCCESS = Outcome("exited", 0)


class Rank:
    def __init__(self, folder, script, *, has_terminal=True, idle_limit=0, **plan):
        self.folder, name = folder, os.urandom(8).hex()
        settings = Console(has_terminal=has_terminal, rows=24, columns=80, idle_limit=idle_limit)
        self.plan = ConsolePlan(
            settings=settings, address=f"\0{name}", owner_label=f"{name}/", outcome_file=f"{folder}/outcome", **plan
        )
        variables = {b"PATH": os.environb[b"PATH"], b"SKY_OWNER": f"{name}/".encode(), b"HOME": bytes(folder)}
        launch = Launch(
            command=tuple(map(os.fsencode, (sys.executable, "-m", "sky.agent.console", "bash", "-c", script))),
            environment=variables | {PLAN_VARIABLE: json.encode(self.plan), b"PYTHONPATH": os.fsencode(os.getcwd())},
            folder=bytes(folder),
            log=f"{folder}/log",
            record=f"{folder}/record",
            grace_seconds=30,
        )
        command = [sys.executable, "-c", SUPERVISOR, msgpack.encode(launch).hex()]
        self.supervisor = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        wait_for(lambda: connection.connect_ex(self.plan.address) == 0, what="the console to listen")
        connection.settimeout(30)
        return connection

    def join(self, name="one", offset=0):
        return Client(self.connect(), Join(name, offset))

    def outcome(self):
        self.supervisor.wait(20)  # This is within the grace period, so nothing has had to be killed.
        with suppress(FileNotFoundError):
            return json.decode((self.folder / "outcome").read_bytes(), type=Outcome)
        return read_record(f"{self.folder}/record").outcome

    @property
    def log(self):
        return (self.folder / "log").read_bytes()


class Client:
    def __init__(self, connection, request):
        self.socket, self.output, self.taken, self.sent = connection, b"", 0, 0
        self.wire = Wire(connection.sendall, lambda limit, _: connection.recv(limit), msgpack.Decoder(ConsoleReply))
        self.wire.send(request)
        self.answer = self.wire.receive()

    def type(self, data, *, last=False):
        self.wire.send(Input(self.sent, data, last))
        self.sent += len(data)

    def until(self, condition):
        """Returns the console's last word, if that comes first."""
        while not condition():
            if isinstance(reply := self.wire.receive(), Dismissed):
                return reply.reason
            if isinstance(reply, Output):
                self.output += reply.data
            elif isinstance(reply, Taken):
                self.taken = reply.total
        return None

    def expect(self, text):
        assert self.until(lambda: text in self.output) is None, self.output

    def last_word(self):
        return self.until(lambda: False)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as ranks:

        def start(script, **options):
            rank = Rank(tmp_path, script, **options)
            ranks.enter_context(rank.supervisor)
            ranks.callback(rank.supervisor.terminate)
            return rank

        yield start


@pytest.mark.parametrize("seed", range(2))
def test_broken_connections_neither_lose_nor_repeat_a_byte(start, seed):
    chance = random.Random(seed)
    data, shown, taken = chance.randbytes(300_000), b"", 0
    rank = start(f"stty raw -echo; printf '>'; stdbuf -o0 head -c {len(data)}; read -n 1")
    client = rank.join()
    client.expect(b">")
    while len(shown) < len(data):
        client = rank.join(offset=1 + len(shown))
        assert client.answer == Joined(1 + len(shown))
        client.sent = taken
        client.type(data[taken : len(shown) + chance.randrange(1, 60_000)])
        client.until(lambda client=client: client.output)
        shown, taken = shown + client.output, max(taken, client.taken)
        client.socket.close()
    assert shown == data
    wait_for(lambda: len(rank.log) > len(data), what="the supervisor to write the log")
    assert rank.log[1:] == data


def test_a_new_client_takes_over_and_sees_the_screen_but_no_old_query(start):
    rank = start(
        r"printf '\e[?1049h'; seq 9000; printf 'a\e[6nb'; trap 'echo redraw' WINCH; while :; do sleep .05; done"
    )
    first = rank.join("first")
    first.expect(b"nb")
    wait_for(lambda: b"nb" in rank.log)
    time.sleep(0.1)
    second = rank.join("second", None)
    assert second.answer.replay.startswith(b"\x1b[?1049h") and second.answer.replay.endswith(b"9000\r\nab")
    second.expect(b"redraw")
    assert first.last_word() == "replaced"
    assert rank.join("first").answer == Dismissed("replaced")


def test_output_does_not_wait_for_a_client_that_has_left(start):
    rank = start("read; head -c 9000000 /dev/zero; touch printed; read")
    client = rank.join()
    client.type(b"\n")
    client.wire.send(Leave())
    wait_for((rank.folder / "printed").exists, timeout=9)
    assert rank.join().answer.output_offset > 4_000_000


def test_a_stopped_job_keeps_its_terminal_while_it_saves_its_work(start):
    saver = "trap 'sleep 1.5; echo saved; exit' TERM; echo ready; while :; do sleep .05; done"
    rank = start("exec bash --norc")
    client = rank.join()
    client.type(f'bash -c "{saver.replace("ready", "rea$()dy").replace("saved", "sa$()ved")}"\n'.encode())
    client.expect(b"ready")
    rank.supervisor.terminate()
    client.expect(b"saved")
    assert rank.outcome() == Outcome("stopped")


def test_ctrl_z_does_not_strand_a_command_and_ctrl_c_ends_it(start):
    rank = start("trap 'echo resumed' CONT; echo ready; while :; do sleep .05; done")
    client = rank.join()
    client.expect(b"ready")
    client.type(b"\x1a")
    client.expect(b"resumed")
    client.type(b"\x03")
    assert client.last_word() == "exited"
    assert rank.outcome() == Outcome("exited", -signal.SIGINT)


def test_an_idle_job_is_ended(start):
    assert start("sleep 600", idle_limit=1).outcome().cause == "idle"


@pytest.mark.heavy
@pytest.mark.parametrize(
    "script",
    [
        "for _ in $(seq 20); do echo; sleep .3; done",
        "timeout 6 bash -c 'while :; do :; done'",
    ],
)
def test_a_job_that_prints_or_computes_is_not_idle(start, script):
    assert start(script, idle_limit=3).outcome().cause == "exited"


@pytest.mark.heavy
def test_a_job_is_not_idle_while_someone_uses_another_of_its_terminals(start):
    # The kernel records a terminal's use only once in 8 seconds.
    rank = start("sleep 18", idle_limit=12)
    screen, terminal = os.openpty()
    with subprocess.Popen(["cat"], stdin=terminal, stdout=terminal, env={"SKY_OWNER": rank.plan.owner_label}) as guest:
        while rank.supervisor.poll() is None:
            os.write(screen, b"\n")
            time.sleep(0.5)
        guest.kill()
    os.close(screen)
    os.close(terminal)
    assert rank.outcome() == SUCCESS


def test_a_pipe_reports_what_the_command_has_read_not_what_it_was_sent(start):
    rank = start("read first; echo $first", has_terminal=False)
    client = rank.join()
    client.type(b"one\ntwo\n", last=True)
    assert (client.last_word(), client.taken) == ("exited", 4)
    assert (rank.outcome(), rank.log) == (SUCCESS, b"one\n")


@pytest.mark.parametrize(
    ("script", "last", "cause"),
    [("cat", False, "input lost"), ("cat", True, "exited"), ("read; sleep 1", False, "exited")],
)
def test_input_that_is_cut_short_fails_only_a_job_that_has_read_it_all(start, script, last, cause):
    rank = start(script, has_terminal=False)
    client = rank.join()
    client.type(b"one\ntwo\n", last=last)
    with suppress(BrokenPipeError):  # A job that has had all its input may have ended already.
        client.wire.send(Leave())
    assert rank.outcome().cause == cause


def test_a_job_does_not_wait_for_ever_for_a_client_that_never_comes(start):
    rank = start("cat; echo over; sleep 20", has_terminal=False, input_patience=0.1)
    wait_for(lambda: (rank.folder / "log").exists() and b"over" in rank.log)
    assert b"without sending any input" in rank.log
    assert rank.join().answer == Dismissed("too late")


def test_a_client_that_sends_nonsense_does_not_end_the_job(start):
    rank = start("read line; echo got $line")
    with rank.connect() as connection:
        connection.sendall(b"\1\0\0\0\3abc")
        assert connection.recv(1) == b""
    rank.join().type(b"it\n")
    assert rank.outcome() == SUCCESS and b"got it" in rank.log


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_cannot_type_into_the_job(start):
    rank = start("read line; echo got $line")
    rank.connect().close()
    with socket.socket(socket.AF_UNIX) as connection:
        os.seteuid(65534)
        try:
            connection.connect(rank.plan.address)
        finally:
            os.seteuid(0)
        connection.settimeout(30)
        assert connection.recv(1) == b""
    rank.join().type(b"mine\n")
    assert rank.outcome() == SUCCESS
