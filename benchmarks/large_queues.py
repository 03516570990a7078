"""How the queue's costs grow with its length."""

import pathlib
import statistics
import tempfile
import time

from benchmarks.queueing import EXEC
from benchmarks.rig import megabytes, row, seconds, timed_on
from sky.agent.head.actions import StartAttempt, StoredJob, StoredSubmission
from sky.agent.head.core import DispatcherCore
from sky.agent.memory import collect_garbage_less_often
from sky.model.demand import Demand
from sky.model.jobs import JobSpec
from sky.model.states import JobStatus
from tests.agent.head.harness import SUCCEEDS, Harness, fake_node
from tests.clusters import job_id_in

POINTS = 100_000
EVENTS = 200


def large_sweep(rig, _):
    client = rig.client
    limit, before = 10 * timed_on(client, EXEC, 10), megabytes(rig.host)
    first = job_id_in(
        client.sky("exec", "box", "-d", "--gpus", "1080:1", "--sweep", f"n=1..{POINTS}", "--", "sleep 600")
    )
    yield row(
        f"`sky queue` with a sweep of {POINTS:,} waiting",
        timed_on(client, "sky queue box", 5),
        limit,
        "10 times `exec`",
    )
    yield row("The head's memory then, beyond what it was", megabytes(rig.host) - before, show="{:.0f} MB".format)
    cancel = client.run(f"TIMEFORMAT=%R; time sky cancel box -g {first}").stderr
    assert f"Cancelled {POINTS} jobs" in cancel
    yield row("Cancelling that sweep", float(cancel.split()[-1]), limit, "10 times `exec`")
    time.sleep(3)
    yield row("The head's memory after that, beyond what it was", megabytes(rig.host) - before, show="{:.0f} MB".format)


def many_submissions(*_):
    def submit_and_finish(waiting):
        with tempfile.TemporaryDirectory() as folder:
            head = Harness(pathlib.Path(folder), [8])
            for _ in range(8 + waiting):
                head.submit()
            return statistics.median(
                seconds(lambda: (head.submit(), head.end(min(head.core.attempts)))) for _ in range(EVENTS)
            )

    empty, full = submit_and_finish(0), submit_and_finish(10_000)
    yield row("Submitting one job and finishing one, on an empty queue", empty)
    yield row("The same, with 10,000 separate submissions waiting", full, 2 * empty, "twice that")


def simulated_core(*_):
    """Times the core alone, with no queue on disk."""

    def run(node_count):
        core, points = DispatcherCore(range(node_count)), 1000
        stored = [
            StoredSubmission(
                first,
                JobSpec(submission=str(first), user=f"user{first % 7}", script=b"run", demands=(Demand(gpus=1),)),
                True,
                [StoredJob(job_id, JobStatus.PENDING, 0, (), None, None) for job_id in range(first, first + points)],
            )
            for first in range(1, 100 * node_count, points)
        ]

        def advance():
            core.schedule(0)
            for action in core.take_actions():
                if isinstance(action, StartAttempt):
                    core.attempt_is_ready(action.attempt, "group", 0)

        def fill():
            core.add(stored)
            core.nodes_changed({index: fake_node(index, 8) for index in range(node_count)})
            advance()

        def replace_one():
            core.attempt_ended(next(iter(core.attempts.values())), SUCCEEDS, 0)
            advance()

        filling = seconds(fill)
        assert len(core.attempts) == 8 * node_count
        return filling, statistics.median(seconds(replace_one) for _ in range(5))

    collect_garbage_less_often()
    small, large = run(1000), run(10_000)
    for name, tenth, whole in zip(
        ("filling 10,000 nodes from 1,000,000 jobs", "one event then"), small, large, strict=True
    ):
        yield row(f"The dispatcher core: {name}", whole, 15 * tenth, "15 times a tenth of the size")
