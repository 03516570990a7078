"""Starts a private cluster of the user's own Ray on the job's nodes and GPUs."""

import math
import os
import shutil
from pathlib import Path

from sky.agent.frameworks.base import Framework, Variables
from sky.agent.frameworks.plan import LOOPBACK, accepts_connections
from sky.model.task import RaySettings

_GIB = 1 << 30
_STORE_SHARE = 0.3  # This is Ray's own default.
_SMALLEST_STORE = 80 << 20
_RAY_STOP_SECONDS = 10  # `run` may end with its own `ray stop`.


class Ray(Framework[RaySettings]):
    def check(self) -> None:
        if not self.node.find_module("ray"):
            raise self.node.not_installed("Ray", "python3 -m venv .venv && .venv/bin/pip install 'ray[default]'")

    def start(self) -> Variables:
        node = self.node
        Path(node.folder, "token").write_text(node.secret)
        if node.is_head:
            port, dashboard_port = node.free_port(), node.free_port()
            self._start_head(port, dashboard_port)
            node.share(port)
        else:
            port = node.share(0)[0]
            self._start_node("a Ray worker node", [f"--address={node.head_address}:{port}"], self._variables(port))
        return self._variables(port)

    def explain(self, log_tail: str) -> str | None:
        if "Version mismatch" in log_tail:
            return "its Ray or Python differs from the other nodes'; pin both in `setup`"
        if "node timed out during startup" in log_tail:
            return "Ray gives a node 30 s to register, which a crowded host or a slow disk can miss; use --retries"
        if "ObjectStoreFullError" in log_tail:
            return "Ray's object store is full; raise `object_store_memory` under `framework`"
        if "When connecting to an existing cluster" in log_tail:
            return "the job's Ray is already running; call ray.init() with no sizes"
        return None

    def _start_head(self, port: int, dashboard_port: int) -> None:
        node = self.node
        flags = ["--head", f"--port={port}", f"--dashboard-port={dashboard_port}"]
        flags += [f"--ray-client-server-port={node.free_port()}"]
        metrics = {name: str(node.free_port()) for name in ("AUTOSCALER_METRIC_PORT", "DASHBOARD_METRIC_PORT")}
        self._start_node("Ray's head", flags, self._variables(port) | metrics)
        if accepts_connections(LOOPBACK, dashboard_port):
            node.say(
                f"for Ray's dashboard, run `sky port-forward {node.cluster_name} {dashboard_port} --job {node.job_id}`;"
                f" for its token, `sky ssh {node.cluster_name} --node {node.node_index} -- cat {node.folder}/token`"
            )

    def _start_node(self, name: str, flags: list[str], variables: Variables) -> None:
        node = self.node
        # Run where it lies, the script would import this file for Ray.
        script = shutil.copy(Path(__file__).with_name("ray_start.py"), node.folder)
        store = self._store_bytes()
        argv = [
            *(node.python or "python", "-u", script, node.address, "start", "--block", *flags),
            f"--node-ip-address={node.address}",
            f"--temp-dir={node.folder}/ray",
            f"--num-gpus={len(node.gpus)}",
            f"--num-cpus={node.cpus}",
            f"--object-store-memory={store}",
            f"--memory={max(int(node.memory_gib * _GIB) - store, _SMALLEST_STORE)}",
            '--resources={"TPU": 0}',  # Otherwise Ray may ask a cloud's metadata server about TPUs.
            *("--min-worker-port=0", "--max-worker-port=0", f"--dashboard-agent-listen-port={node.free_port()}"),
        ]
        seconds = math.ceil(self.settings.start_timeout)
        limits = {"RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(seconds), "RAY_gcs_server_port_wait_time_s": str(seconds)}
        limits["RAY_agent_register_timeout_ms"] = str(1000 * seconds)
        # On TERM a node would drain for 30 s, and use up the job's grace period though no other node stays.
        limits["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"
        variables = {**variables, **limits}
        service = node.start_service(name, argv, variables, patience=_RAY_STOP_SECONDS if node.is_head else 0)
        node.wait_until(lambda: "Ray runtime started" in service.output(), f"{name} to start")

    def _store_bytes(self) -> int:
        if self.settings.object_store_gib:
            return int(self.settings.object_store_gib * _GIB)
        free_bytes = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
        return max(_SMALLEST_STORE, int(min(_STORE_SHARE * self.node.memory_gib * _GIB, 0.9 * free_bytes)))

    def _variables(self, port: int) -> dict[str, str | None]:
        node = self.node
        return {
            "RAY_ADDRESS": f"{node.head_address}:{port}",
            "RAY_TMPDIR": node.folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": None,
            "RAY_AUTH_TOKEN_PATH": f"{node.folder}/token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:1",  # Even the opt-out is reported.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, no process then looks for a route out.
            # Under `uv run`, Ray would upload the work folder and build its environment anew on each node.
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": node.environment.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0"),
            "GLOO_SOCKET_IFNAME": node.environment.get("GLOO_SOCKET_IFNAME", node.interface),  # Ray Train needs it.
        }
