"""Every speed target, side by side in one run: benchmarks/run [MEASURE...]"""

import argparse
import os
import platform

from benchmarks import (
    containers,
    dashboard,
    functions,
    kubernetes,
    large_queues,
    launching,
    managed,
    peers,
    queueing,
    traffic,
)
from benchmarks.rig import rig

MEASURES = {
    "commands": queueing.commands,
    "idle": launching.idle,
    "sweeps": queueing.sweeps,
    "peers": peers.beside_hyperqueue,
    "submissions": large_queues.many_submissions,
    "core": large_queues.simulated_core,
    "workdir": traffic.unchanged_workdir,
    "output": traffic.large_output,
    "managed": managed.on_a_running_pool,
    "large": large_queues.large_sweep,
    "dashboard": dashboard.large_queue_and_log,
    "launch": launching.first_launch,
    "scheduler": queueing.scheduling_pass,
    "slurm": queueing.beside_slurm,
    "kubernetes": lambda made, _: kubernetes.beside_kubectl(made.bed),
    "functions": lambda made, _: functions.beside_submitit(made.bed),
    "containers": containers.start_in_container,
    "hosts": launching.more_hosts,
}


def main():
    parser = argparse.ArgumentParser(prog="benchmarks/run")
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=f"of {', '.join(MEASURES)}; by default all")
    chosen = parser.parse_args().measures or list(MEASURES)
    if unknown := set(chosen) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    machine = f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"
    print(f"{machine}, load {os.getloadavg()[0]:.1f}\n")
    print("| Measure | Measured | Target | Holds |\n|---|---|---|---|")
    with rig() as made:
        unit = made.ray_job_submit()
        print(f"| T: `ray job submit -- echo hi` | {unit:.2f} s | | |", flush=True)
        made.client.sky("launch", "-c", "box")
        for name in chosen:
            for row in MEASURES[name](made, unit):
                print(row, flush=True)


if __name__ == "__main__":
    main()
