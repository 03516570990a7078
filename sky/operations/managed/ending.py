"""What follows once all the jobs of an order have ended: its files go, and its --on-end command runs."""

import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Sequence

from sky.model.jobs import as_ranges
from sky.model.on_end import ON_END_SECONDS, EndSummary, on_end_variables
from sky.model.shell import encode_text
from sky.operations.managed.journal import ControllerFolder, Journal
from sky.state.home import user_name

_KEPT_OUTPUT = 2000


def conclude_order(journals: Sequence[Journal]) -> None:
    first, order = journals[0], journals[0].order
    folder = ControllerFolder(order.folder)
    # A command that a restart cuts short is not run again, as on any cluster.
    os.unlink(folder.order(first.job_id))
    if order.queueing.on_end:
        _run_on_end(order.queueing.on_end, journals)
    shutil.rmtree(folder.files(order.token), ignore_errors=True)


def _run_on_end(command: str, journals: Sequence[Journal]) -> None:
    worst = min(journals, key=lambda journal: journal.state.status.exit_code or 255)
    order, task = worst.order, worst.order.tasks[0]
    with worst.open_log() as log:
        outcome = on_end_variables(_summary(journals, worst), log.name)
    variables = dict(os.environ) | order.environment | task.envs | task.secrets
    try:
        done = subprocess.run(
            ["bash", "-c", command],
            env={encode_text(name): encode_text(value) for name, value in variables.items()} | outcome,
            cwd=task.workdir if isinstance(task.workdir, str) else os.path.expanduser("~"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=ON_END_SECONDS,
            errors="backslashreplace",
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        journals[0].warn(f"The --on-end command failed: {error}")
        return
    if done.returncode:
        journals[0].warn(f"The --on-end command exited with code {done.returncode}: {done.stdout[-_KEPT_OUTPUT:]}")


def _summary(journals: Sequence[Journal], worst: Journal) -> EndSummary:
    states = [journal.state for journal in journals]
    starts = [state.started_at for state in states if state.started_at]
    return EndSummary(
        cluster=None,
        job_id=journals[0].job_id,
        job_ids=as_ranges(journal.job_id for journal in journals),
        name=worst.order.name,
        user=worst.order.user or user_name(),
        status=worst.state.status.value,
        reason=worst.state.reason,
        exit_code=worst.state.exit_code,
        seconds=round(max(state.ended_at or 0 for state in states) - min(starts)) if starts else 0,
        counts=dict(Counter(state.status.value for state in states)),
    )
