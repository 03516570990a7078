"""The keeper's side of a launch. The test plays the guardian and its spares."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sky.agent.worker.guardian import GuardianLink, _receive
from sky.agent.worker.supervisor import Launch

LAUNCH = Launch(command=(b"true",), environment={}, folder=b"/", log="log", record="record")


@pytest.fixture
def launching():
    ours, theirs = socket.socketpair()
    ours.settimeout(30)
    link = GuardianLink(theirs.detach())
    with ThreadPoolExecutor() as pool, open(os.devnull) as liveness, ours, link._socket:
        yield link, ours, pool, lambda: pool.submit(link.start_supervisor, LAUNCH, liveness.fileno(), [])


def take_launch(guardian):
    """Returns the pipe on which the next launch awaits its answer."""
    descriptors = []
    _receive(guardian, descriptors)
    os.close(descriptors[1])
    return open(descriptors[0], "wb", buffering=0)


def test_a_launch_waits_for_no_other_and_a_signal_waits_for_both(launching):
    link, guardian, pool, start = launching

    def send_signal():
        with link.between_launches():
            return "sent"

    first = start()
    with take_launch(guardian) as slow:
        second = start()
        with take_launch(guardian) as quick:
            quick.write(b"+")
        second.result(30)
        signal = pool.submit(send_signal)
        assert not wait([first, signal], 0.05).done
        slow.write(b"+")
    assert signal.result(30) == "sent" and first.result(30) is None


def test_a_launch_that_a_spare_drops_is_sent_again_until_the_guardian_ends(launching):
    _, guardian, _, start = launching
    started = start()
    take_launch(guardian).close()
    with take_launch(guardian):
        guardian.close()
    with pytest.raises(ConnectionError):
        started.result(30)
