"""`sky cp` on a cluster of two hosts with separate homes."""

import json
from pathlib import Path


def files_in(client, folder):
    lines = client.run(f"cd {folder} && grep -r '' .").stdout.splitlines()
    return dict(line.removeprefix("./").split(":") for line in lines)


def test_cp_gathers_from_every_node_and_names_what_it_cannot_read(laptop, pair):
    make = "mkdir -p got/run-$(hostname); cd got; echo 1 > same; hostname | tee m.pt > run-$(hostname)/loss"
    pair.exec("--num-nodes", "2", "--", make)
    both = {"run-left/loss": "left", "run-right/loss": "right"}
    said = laptop.sky("cp", "pair:got", "got").stderr
    assert files_in(laptop, "got") == both | {"same": "1", "m.pt": "left", "m@right.pt": "right"}
    assert "got/m@right.pt" in said
    laptop.sky("cp", "pair:got/run*/loss", "losses")
    assert files_in(laptop, "losses") == both

    job = pair.submit("--gpus", "1080", "--", "cd got; chmod 0 m.pt; mkfifo pipe")
    pair.wait(job, "SUCCEEDED")
    partly = laptop.sky("cp", "--job", str(job), "pair:got", "partly", check=False)
    assert partly.returncode == 1 and "m.pt: Permission denied (right)" in partly.stderr and "pipe" in partly.stderr
    assert files_in(laptop, "partly") == {"same": "1", "run-right/loss": "right"}


def test_cp_uploads_to_every_node_unless_narrowed(laptop, pair):
    laptop.run(
        "mkdir -p sent/deep; echo 1 > sent/deep/a; head -c 3000000 /dev/zero > sent/big; touch -d @9999 sent/big"
    )
    laptop.sky("cp", "sent", "pair:~/arrived")
    laptop.sky("cp", "--node", "1", "sent/deep/a", "pair:~/arrived/more/")
    listing = "cd ~/arrived; cat deep/a; stat -c '%s %Y' big; ls"
    assert [host.run(listing).stdout.split() for host in pair.hosts] == [
        ["1", "3000000", "9999", "big", "deep"],
        ["1", "3000000", "9999", "big", "deep", "more"],
    ]
    refused = laptop.sky("cp", "sent", "pair:/etc", check=False)
    assert refused.returncode == 1 and "/etc/sent: Permission denied (left, right)" in refused.stderr


def test_cp_fetches_the_code_that_a_job_ran(laptop, pair):
    jobs = []
    for version in ("old", "new"):
        laptop.write("~/versioned/pkg/v.py", version + "\n")
        jobs.append(pair.submit("--workdir", "versioned", "--", "true"))
    laptop.sky("cp", "--job", str(jobs[0]), "--code", "pair:", "fetched-code")
    assert files_in(laptop, "fetched-code") == {"pkg/v.py": "old"}


METERED = """
import json, sys
sys.path.insert(0, sys.argv[1])
from sky.operations.jobs import results
from sky.operations.jobs.submit import exec_task
from sky.remote.session import Session
from sky.state.lookup import get_cluster
from sky.task.load import load_task
from sky.task.options import Queueing
from tests.meters import Meters

seen, pair = Meters(), get_cluster("pair")
results.upload("metered", pair, "~/metered", None, seen)
results.copy(pair, "~/metered", "metered-back", None, seen)
with Session(pair) as session:
    exec_task(session, load_task(run="true", workdir="metered"), Queueing(), "", seen)
print(json.dumps(seen.finished))
"""


def test_each_transfer_names_its_host_and_counts_up_to_its_size(laptop, pair):
    laptop.run("mkdir -p metered/deep; head -c 3000000 /dev/urandom > metered/deep/a; echo 1 > metered/b")
    size = 3_000_002
    assert json.loads(laptop.python(METERED, str(Path(__file__).parents[2])).stdout) == [
        ["Copying metered to left", size, size],
        ["Copying metered to right", size, size],
        ["Copying ~/metered from left", size, size],
        ["Copying ~/metered from right", size, size],
        ["Reading metered", size, None],
        ["Sending metered to left", size, size],
    ]
    laptop.sky("wait", "pair")
