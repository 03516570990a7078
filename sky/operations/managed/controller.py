"""`python -m sky.operations.managed.controller JOB_FOLDER`: hands a submission to the controller, or becomes it.

Each managed job has a job in the queue of the controller's cluster, which gives it an id and a log. That job stores
the submission, and ends once a controller has taken it. If no controller runs, it goes on as the controller.

A controller may be killed at any point. Its queue then runs it again, and it resumes from the jobs' journals.
"""

import os
import sys
import time
from typing import IO

from sky.common.atomic import write_private
from sky.common.file_locks import try_lock
from sky.operations.managed.journal import RESUME_VARIABLE, VARIABLE, ControllerFolder, Order, read_journal
from sky.state.config import overrides
from sky.state.upgrade import exit_on_upgrade


def main(job_folder: str) -> None:
    exit_on_upgrade()
    own_id = int(os.environ["SKY_JOB_ID"])
    if stored := os.environ.pop(RESUME_VARIABLE, None):
        try:
            with open(stored) as file:
                text, first_job = file.read(), int(os.path.basename(stored))
        except FileNotFoundError:
            return  # Another controller has finished those jobs.
    else:
        text, first_job = os.environ.pop(VARIABLE), own_id
    order = Order.decode(text)
    folder = ControllerFolder(order.folder)
    folder.make()
    # An order that a controller has taken is stored already, or has been concluded and must not be again.
    progress = read_journal(folder.progress(first_job))
    if not stored and (progress is None or progress.controller is None):
        write_private(folder.order(first_job), text.encode(), drafts=folder.path)
    with open(folder.lock(order.fingerprint()), "w") as lock:
        if _hand_over(folder.new_label(first_job), lock):
            return
        from sky.operations.managed.service import Controller  # A job that only hands over need not load the providers.

        _enter_context(order)
        Controller(folder, order.fingerprint(), own_id, os.path.dirname(job_folder)).serve()


def _hand_over(label: str, lock: IO[str]) -> bool:
    """Returns True once a running controller has taken the submission, or False once this process holds the lock."""
    open(label, "w").close()
    while os.path.exists(label):
        if try_lock(lock):
            return False
        time.sleep(0.02)
    return True


def _enter_context(order: Order) -> None:
    # The controller holds no GPUs, and a cluster that it starts on this machine must not inherit that.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update({name: value for name, value in order.environment.items() if name != "SKY_OWNER"})
    overrides.update(order.overrides)


if __name__ == "__main__":
    main(sys.argv[1])
