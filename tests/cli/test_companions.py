from types import SimpleNamespace

from sky.cli.commands.jobs import _on_each
from sky.model.errors import HostUnreachableError
from sky.operations.jobs.holders import HeldJobs


def test_a_head_that_does_not_answer_keeps_a_command_from_none_of_its_companions(capsys):
    reached = []

    def cancel(session, _):
        if session.cluster.name == "lab":
            raise HostUnreachableError("gpu1 does not answer.")
        reached.append(session.cluster.name)
        return 0

    held = [HeldJobs(SimpleNamespace(name=name), ()) for name in ("lab", "lab+1")]
    assert _on_each(held, cancel) == HostUnreachableError.exit_code
    assert reached == ["lab+1"] and "gpu1 does not answer" in capsys.readouterr().err
