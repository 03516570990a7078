"""Takes the dashboard's screenshots on test hosts, whose GPUs and whose cloud are stand-ins.

`python -m tests.dashboard.screenshots` writes docs/images/dashboard.png. Given a folder, it also writes every view
there: light, dark and narrow.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from playwright.sync_api import expect

from tests.bed import Bed
from tests.bed.bed import CHECKOUT
from tests.bed.isolation import close_network
from tests.bed.runtimes import RuntimeCache
from tests.clusters import Cluster
from tests.dashboard.browser import NARROW, Dashboard, chromium_on, new_page
from tests.providers.cloud.aws import FakeAws

A100, RTX_4090 = "NVIDIA A100-SXM4-80GB", "NVIDIA GeForce RTX 4090"
VARIANTS = {"light": {}, "dark": {"color_scheme": "dark"}, "narrow": {"viewport": NARROW}}
# A cluster that was launched a moment ago has cost nothing yet.
BACKDATE = """
import sqlite3
from sky.state import database
with sqlite3.connect(database.path()) as state:
    state.execute(
        "UPDATE clusters SET record = json_set(record, '$.rentals[0].began_at', unixepoch() - 26000) "
        "WHERE name = 'cloud'"
    )
"""


def fill(bed, laptop):
    """Makes a small lab with a sweep, running and waiting jobs, and one rented machine. Returns the views."""
    first, second = bed.add_host("gpu1", gpus=[A100] * 4), bed.add_host("gpu2", gpus=[(RTX_4090, 24564)] * 4)
    laptop.write("~/project/train.py", Path(__file__).with_name("demo_job.py").read_text())
    laptop.sky("hosts", "add", "lab", "gpu1", "gpu2")
    lab, cloud = Cluster(laptop, "lab"), Cluster(laptop, "cloud")

    def submit(cluster, name, user, steps, *flags):
        command = ("--", "python3", "train.py", str(steps), name)
        return cluster.submit("-n", name, "--workdir", ".", *flags, *command, cwd="~/project", env={"USER": user})

    with ThreadPoolExecutor() as pool:
        rented = pool.submit(cloud.launch, "--infra", "aws", "--gpus", "T4:1", "-i", "30")
        lab.launch("--infra", "ssh/lab")
        grid = ("--sweep", "LR=0.0001,0.0003,0.001,0.003,0.01,0.03,0.1,0.3", "--sweep", "BATCH=32,128")
        sweep = submit(lab, "lr-search", "vision", 60, "--gpus", "1", *grid)
        lab.wait(sweep + 13)
        rented.result()
    pretrain = submit(lab, "pretrain", "language", 9000, "--gpus", "A100-80GB:2")
    finetune = submit(lab, "finetune", "vision", 9000, "--gpus", "1", "--num-nodes", "2")
    lab.wait(finetune, "RUNNING")
    embed = submit(lab, "embed", "language", 9000, "--gpus", "4090:2")
    notebook = lab.submit(
        "-n", "notebook", "--gpus", "A100-80GB:0.5", "--", "python3 -m http.server 8888", env={"USER": "vision"}
    )
    lab.wait(notebook, "RUNNING")
    waiting = submit(lab, "train-large", "language", 9000, "--gpus", "A100-80GB:4")
    lab.submit("-n", "evaluate", "--gpus", "1", "--after", str(finetune), "--", "true", env={"USER": "vision"})
    cloud.wait(submit(cloud, "distill", "vision", 9000, "--gpus", "T4:1"), "RUNNING")
    loads = {pretrain: (97, 0.86), finetune: (78, 0.55), embed: (64, 0.71), notebook: (12, 0.17)}
    for host, model in ((first, (A100, 81920)), (second, (RTX_4090, 24564))):
        show_load(lab, host, model, 4, loads)
    rented_host = next(host for host in bed.hosts.values() if host not in (first, second, laptop))
    show_load(cloud, rented_host, ("Tesla T4", 15360), 1, dict.fromkeys(cloud.jobs(), (91, 0.8)))
    laptop.python(BACKDATE)
    return {
        "overview": "/",
        "jobs": "/jobs",
        "timeline": "/timeline",
        "sweep": f"/sweeps/lab/{sweep}",
        "job": f"/jobs/lab/{pretrain}",
        "job-gang": f"/jobs/lab/{finetune}?find=saved",
        "job-ports": f"/jobs/lab/{notebook}",
        "job-waiting": f"/jobs/lab/{waiting}",
        "job-failed": f"/jobs/lab/{sweep + 15}",
        "job-missing": "/jobs/lab/999",
    }


def show_load(cluster, host, model, count, loads):
    """Has the stand-in for nvidia-smi report a load and some memory for each job's own process."""
    name, memory_mib = model
    percents, processes = [0] * count, []
    for process in host.processes():
        if process.argv and process.argv[0] == "python3":
            text = host.run(["cat", f"/proc/{process.pid}/environ"]).stdout
            variables = dict(pair.split("=", 1) for pair in text.split("\0") if pair)
            percent, part = loads[int(variables["SKY_JOB_ID"])]
            for device in variables["CUDA_VISIBLE_DEVICES"].split(","):
                index = int(device) if device.isdigit() else [host.gpu_uuid(at) for at in range(count)].index(device)
                percents[index] = percent - 3 * index
                processes.append((index, process.pid, "python3", int(part * memory_mib)))
    host.set_gpu_processes(processes)
    host.set_gpus([(name, memory_mib, percent) for percent in percents])


def await_content(page):
    expect(page.locator("main > *").first).to_be_attached()
    expect(page.locator(".loading")).to_have_count(0)
    expect(page.get_by_text("Asking…")).to_have_count(0)
    page.wait_for_timeout(1200)


def photograph(browser, dashboard, views, folder, suffix=""):
    for variant, options in VARIANTS.items():
        with new_page(browser, **options) as page:
            for name, view in views.items():
                page.goto(dashboard.link(view))
                await_content(page)
                page.screenshot(path=folder / f"{name}{suffix}-{variant}.png", full_page=True)


def photograph_for_the_manual(browser, dashboard):
    with new_page(browser) as page:
        page.goto(dashboard.address)
        await_content(page)
        page.screenshot(path=CHECKOUT / "docs/images/dashboard.png", full_page=True)


def main(folder=None):
    assert (why_open := close_network()) is None, why_open
    with (
        Bed(in_memory=True) as bed,
        tempfile.TemporaryDirectory() as shared,
        FakeAws(bed, regions=("us-east-1",)) as aws,
    ):
        bed.prepare_home = RuntimeCache(bed, Path(shared)).install_on
        laptop = bed.add_client("laptop")
        aws.configure(laptop)
        laptop.write_config({"aws": {}})
        with Dashboard(laptop, "--no-open") as dashboard, chromium_on(laptop) as browser:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
                photograph(browser, dashboard, {"overview": "/", "jobs": "/jobs"}, folder, "-empty")
            views = fill(bed, laptop)
            photograph_for_the_manual(browser, dashboard)
            if folder:
                photograph(browser, dashboard, views, folder)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
