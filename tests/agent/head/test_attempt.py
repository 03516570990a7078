"""A gang of which one rank has begun while the other cannot. The keepers and Ray are fakes."""

from contextlib import nullcontext
from types import SimpleNamespace

from sky.agent.head.actions import Attempt
from sky.agent.head.attempt import AttemptRunner, HeadContext
from sky.agent.layout import NodeFolder
from sky.agent.messages import Outcome, Prepare, Prepared, RankEnded, WatchRank
from sky.model.demand import Demand, Slot
from sky.model.errors import HostUnreachableError
from sky.model.jobs import JobSpec
from sky.model.states import EndReason


class FakeKeeper:
    """`ending` is how its rank ends. It refuses `silent_for` starts, and counts as lost meanwhile."""

    def __init__(self, ending, *, silent_for=0):
        self._ending, self._silent_for = ending, silent_for
        self.is_lost, self._prepared = False, 0

    def conversation(self):
        return nullcontext(self)

    def call(self, *_):
        pass

    def send(self, request):
        self._prepared += isinstance(request, Prepare)
        if isinstance(request, WatchRank) and request.starts:
            self.is_lost, self._silent_for = self._silent_for > 0, self._silent_for - 1
            if self.is_lost:
                raise HostUnreachableError("Cannot connect")

    def expect(self, *_):
        return Prepared() if self._prepared == 1 else Prepared(disk_problem="its disk is full")

    def receive(self, _):
        return self._ending


def run_gang(tmp_path, *keepers):
    def nothing(*_, **__):
        return None

    nodes = SimpleNamespace(
        ids=[0, 1],
        members=[SimpleNamespace(report=SimpleNamespace(endpoint=None))] * 2,
        keeper=keepers.__getitem__,
        is_lost=lambda node: keepers[node].is_lost,
        is_up=lambda node: not keepers[node].is_lost,
        is_given_up=nothing,
        suspect=nothing,
        capacities=dict,
        name=str,
        address=str,
    )
    queue = SimpleNamespace(
        job=lambda _: SimpleNamespace(job_id=1, submitted_at=0, point=None), secrets=nothing, shell=nothing
    )
    placement = SimpleNamespace(
        request=lambda *_: SimpleNamespace(id="group", opened_for=None),
        wait=lambda *_: True,
        start=nothing,
        release=nothing,
    )
    context = HeadContext(
        NodeFolder(str(tmp_path / "c-1/node-0")),
        SimpleNamespace(cluster_name="c", shares_gpus=True),
        queue,
        nodes,
        placement,
    )
    slots = (Slot(0, Demand()), Slot(1, Demand()))
    attempt = Attempt(JobSpec(submission="s", script=b"", num_nodes=2), 1, 1, slots, started_at=0)
    return AttemptRunner(context, attempt, lambda *_: True).run()


def test_a_rank_that_never_began_is_not_blamed_for_the_failure_of_another(tmp_path):
    on_a_full_disk = FakeKeeper(RankEnded(Outcome("lost", detail="its disk is full"), never_began=True))
    ending = run_gang(tmp_path, on_a_full_disk, FakeKeeper(RankEnded(Outcome("exited", 7))))
    assert (ending.reason, ending.exit_code) == (EndReason.EXIT_CODE, 7)


def test_a_gang_with_no_lease_waits_for_a_node_that_was_cut_off_as_it_started(tmp_path):
    success = RankEnded(Outcome("exited", 0))
    assert run_gang(tmp_path, FakeKeeper(success), FakeKeeper(success, silent_for=2)).reason == EndReason.SUCCEEDED
