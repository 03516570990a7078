"""Which logs a client fetches when it saves a cluster's history."""

import os

from sky.model.cluster import Cluster, Node, Offer
from sky.model.jobs import Job
from sky.model.states import ClusterStatus, JobStatus
from sky.protocol.messages import Jobs, Records
from sky.remote import download, history

NODE = Node(user="u", address="", python="", folder="/node-0", revision=2)


class Head:
    cluster = Cluster(
        id="1", name="c", status=ClusterStatus.UP, offer=Offer(infra="aws", nodes=()), launched_at=0, nodes=(NODE,)
    )

    def __init__(self):
        self.jobs = {}

    def run(self, job_id, ended_at):
        unset = dict.fromkeys(("name", "reason", "exit_code", "placement_group", "started_at"))
        status = JobStatus.SUCCEEDED if ended_at else JobStatus.RUNNING
        self.jobs[job_id] = Job(job_id=job_id, status=status, submitted_at=0, ended_at=ended_at, resources="", **unset)

    def call(self, *_):
        return Jobs(list(self.jobs.values()))


def test_after_an_attached_job_only_the_logs_that_are_new_are_fetched(tmp_path, monkeypatch):
    def fetched():
        paths = []
        monkeypatch.setattr(
            download, "download", lambda _, pack, __: paths.append(pack.path and os.fsdecode(pack.path))
        )
        history.save_history(head, only_new=True)
        return paths

    monkeypatch.setenv("SKY_HOME", str(tmp_path))
    monkeypatch.setattr(history, "read_records", lambda *_: Records({}, {}))
    head = Head()
    head.run(1, ended_at=5)
    head.run(2, ended_at=None)
    assert fetched() == [None]
    head.run(2, ended_at=6)
    head.run(3, ended_at=7)
    assert fetched() == ["/node-0/jobs/2", "/node-0/jobs/3"]
    assert fetched() == []
