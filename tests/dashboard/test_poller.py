"""The background polling that keeps requests from waiting for hosts."""

import itertools
import math
import queue
import threading

from sky.dashboard import poller
from sky.dashboard.poller import NEEDS_LOGIN, Poller
from sky.model.errors import HostUnreachableError
from sky.transport.base import PromptNeededError, may_prompt
from tests.bed import wait_for


def test_a_poll_that_hangs_holds_up_no_caller_and_is_reported(monkeypatch):
    monkeypatch.setattr(poller, "_SLOW_SECONDS", 0.05)
    answer = threading.Event()
    hanging = Poller(lambda: answer.wait() and math.inf)
    hanging.want()
    hanging.await_first(0.01)
    assert "does not answer" in wait_for(lambda: hanging.problem) and hanging.heard_at is None
    answer.set()
    wait_for(lambda: hanging.heard_at and not hanging.problem)


def test_a_failure_is_shown_until_a_poll_succeeds_and_no_poll_may_prompt(monkeypatch):
    monkeypatch.setattr(poller, "_SHORTEST_RETRY", 0.001)
    outcomes, prompts = queue.SimpleQueue(), []

    def poll():
        prompts.append(may_prompt.get())
        if error := outcomes.get():
            raise error
        return math.inf

    failing = Poller(poll)
    failing.want()
    for error, problem in ((HostUnreachableError("No route."), "No route."), (PromptNeededError(), NEEDS_LOGIN)):
        outcomes.put(error)
        wait_for(lambda problem=problem: failing.problem == problem)
    outcomes.put(None)
    wait_for(lambda: failing.problem is None)
    assert prompts == [False] * 3


def test_polling_stops_and_disconnects_when_nobody_asks_and_resumes_when_someone_does(monkeypatch):
    monkeypatch.setattr(poller, "_UNWANTED_SECONDS", 0.05)
    polls, rests = itertools.count(), queue.SimpleQueue()
    unwanted = Poller(lambda: next(polls) * 0 + 0.001, lambda: rests.put(next(polls)))
    unwanted.want()
    first = rests.get(timeout=30)
    assert next(polls) == first + 1
    unwanted.want()
    assert rests.get(timeout=30) > first + 2
