"""`python -m tests.compatibility.store_format N` saves what this version stores, as formats/N. It needs root."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tests.bed import Bed, wait_for

CONFIG = """\
ssh:
  kept:
    user: ubuntu
    hosts:
      - {ip: box, accelerators: {1080: 1, 2080: 1}}
clusters: {lease_seconds: 60}
jobs: {give_up_minutes: 90}
"""
STUDY = """\
workdir: .
envs: {EPOCHS: 3}
setup: echo ready
run: bash train.sh
"""
# Each point fails once, and its second attempt lasts long enough to be sampled.
TRAIN = 'mkdir "tried-$lr" 2> /dev/null && exit 1; sleep 3; echo "SKY_METRIC loss=$lr"'


def dump(database, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(database)) as connection:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        destination.write_text("\n".join([*connection.iterdump(), f"PRAGMA user_version = {version};\n"]))


def node_folder(box, cluster):
    (folder,) = Path(box.path("~/.local/share/sky/clusters")).glob(f"{cluster}-*/node-0")
    return folder


def store_study(laptop, box, folder):
    """Saves a cluster that has run a sweep, and that controls a managed job."""
    laptop.write("~/study/task.yaml", STUDY)
    laptop.write("~/study/train.sh", TRAIN)
    flags = "--gpus 0.5 --sweep lr=0.1,0.2 --retries 1 --preemptible --host box --on-end true"
    laptop.run(f"cd ~/study && sky launch -c study --infra ssh/kept {flags} task.yaml", timeout=300)
    laptop.run("sky exec study -d --gpus 1080 -- sleep 600; sky exec study -d --after-any 3 --grace-period 5s -- true")
    laptop.run(
        "sky jobs launch -d -n slow --infra local --config jobs.controller=study --priority 3 -- sleep 600", timeout=300
    )
    head = node_folder(box, "study")
    journal = head.parent / "managed/progress/5"
    wait_for(lambda: journal.exists() and '"RUNNING"' in journal.read_text(), 120, "the managed job to run")
    dump(head / "queue.db", folder / "study/node-0/queue.sql")
    shutil.copy(head / "roster.json", folder / "study/node-0")
    for name in ("orders", "progress"):
        shutil.copytree(head.parent / "managed" / name, folder / "study/managed" / name)
    laptop.run("sky jobs cancel -y 5 --config jobs.controller=study; sky down -y study", timeout=300)


def store(folder):
    with Bed() as bed:
        laptop, box = bed.add_client("laptop"), bed.add_host("box")
        laptop.write_config(CONFIG)
        laptop.run("sky launch -c ended --infra ssh/kept -- 'echo remembered; exit 3'; sky down -y ended", timeout=300)
        store_study(laptop, box, folder)
        laptop.run("sky launch -c kept -d --gpus 1080 -- sleep 600", timeout=300)
        wait_for(lambda: laptop.sky_json("queue", "kept")[0]["status"] == "RUNNING", 60, "the first job to run")
        laptop.run("sky exec kept -d --gpus 1080 --priority 2 --time-limit 1h --sweep seed=1..2 -- 'echo $seed'")
        laptop.sky("stop", "-y", "kept")
        home = Path(laptop.path("~/.local/share/sky"))
        shutil.copy(home / "config.yaml", folder)
        dump(home / "state.db", folder / "state.sql")
        dump(node_folder(box, "kept") / "queue.db", folder / "node-0/queue.sql")
        for history in (*home.glob("logs/ended-*"), *home.glob("logs/study-*")):
            shutil.copytree(history, folder / "logs" / history.name)


if __name__ == "__main__":
    (destination := Path(__file__).with_name("formats") / sys.argv[1]).mkdir()
    store(destination)
