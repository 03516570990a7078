"""Runs a pod's container on a test host: a root folder of its own that a stop erases, and really mapped ports."""

import contextlib
import itertools
import json
import shlex
import socket
import socketserver
import subprocess
import threading
from pathlib import Path

from tests.bed.host import SYSTEM_PATH, ip
from tests.bed.runtimes import FOLDER as RUNTIMES

ROOT = "/tmp/container"  # A test host empties its /tmp at each boot.
DISKS = "/home/disks"  # All pods' hosts share their /home.
LOG = "/run/bed/container.log"
# A test host shares its `/` with the real machine, so the pod's command must run only after the chroot.
_ENTER = f"""set -e
cd {ROOT}
mkdir -p root run/bed tmp var/tmp var/lib home && chmod 1777 tmp var/tmp
cp -a /etc .
for folder in /bin /lib /lib64 /sbin; do
    if [ -L $folder ]; then cp -a $folder .; elif [ -d $folder ]; then system="$system $folder"; fi
done
for folder in $system /usr /proc /sys /dev /run/bed; do mkdir -p .$folder && mount --rbind $folder .$folder; done
# A container sees the boot id of its machine, which stays the same when the container is replaced.
mount --bind /run/bed/machine_boot_id proc/sys/kernel/random/boot_id
while [ "$1" != -- ]; do mkdir -p ".$2" && mount --bind "$1" ".$2" && shift 2; done
shift
exec chroot . env -i "$@"
"""
_APT_GET = """#!/bin/sh
case "$*" in
    *install*openssh-server*) [ -e /usr/sbin/sshd.deb ] && exec mv /usr/sbin/sshd.deb /usr/sbin/sshd ;;
    update*) exit ;;
esac
echo "E: Unable to locate package" >&2
exit 100
"""
_link_numbers = itertools.count()


def command_of(pod):
    """The images have no entrypoint. By RunPod's guides, `args` may also be JSON that gives one."""
    if not pod["args"].startswith("{"):
        return shlex.split(pod["args"])
    start = json.loads(pod["args"])
    return [*start["entrypoint"], *start["cmd"]]


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        def copy(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_WR)

        with contextlib.suppress(OSError), socket.create_connection(self.server.target, timeout=5) as inside:
            inside.settimeout(None)
            for end in (inside, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=copy, args=(self.request, inside), daemon=True).start()
            copy(inside, self.request)


class Containers:
    """These images are special: "slim" has to install sshd, "distroless" cannot, and "nobody" does not run as root."""

    def __init__(self, bed):
        self._bed = bed
        self._storage = bed.add_host("runpod-storage")
        self._hosts = {}
        self._forwarders = {}

    def disk(self, name):
        """Where the test finds a network volume, or the volume disk of a pod, by its id."""
        (folder := self._storage.path(f"{DISKS}/{name}")).mkdir(parents=True, exist_ok=True)
        return folder

    def root(self, pod_id):
        return self._hosts[pod_id].path(ROOT)

    def log(self, pod_id):
        return self._hosts[pod_id].path(LOG).read_text().splitlines()

    def start(self, pod, gpus, variables, private_address):
        """Returns the public port of each of the pod's ports."""
        is_new = pod["id"] not in self._hosts
        if is_new:
            self._hosts[pod["id"]] = self._add_host(pod)
        host = self._hosts[pod["id"]]
        host.power_on()
        host.set_gpus(gpus)
        if private_address:
            self._join_private_network(host, private_address)
        host.write(f"{ROOT}/root/.from-the-image", "", user="root")
        if is_new and self._storage.path(RUNTIMES).exists():
            (share := host.path(f"{ROOT}/root/.local/share/sky")).mkdir(parents=True)
            subprocess.run(["cp", "--archive", "--link", self._storage.path(RUNTIMES), share], check=True)
        words = [f"{name}={value}" for name, value in ({"PATH": SYSTEM_PATH, "HOME": "/root"} | variables).items()]
        words += shlex.split("setpriv --reuid=65534 --regid=65534 --clear-groups") * ("nobody" in pod["image"])
        command = ["sh", "-c", _ENTER, "enter", *self._mounts(pod), "--", *words, *command_of(pod)]
        with open(host.path(LOG), "w") as log:
            host.popen(command, user="root", stdout=log, stderr=log)
        ports = [int(port.removesuffix("/tcp")) for port in pod["ports"]]
        self._forwarders[pod["id"]] = forwarders = {port: self._forward(host.ip, port) for port in ports}
        return {port: server.server_address[1] for port, server in forwarders.items()}

    def stop(self, pod_id):
        for server in self._forwarders.pop(pod_id, {}).values():
            server.shutdown()
            server.server_close()
        if pod_id in self._hosts:
            self._hosts[pod_id].power_off()

    def delete(self, pod_id):
        self.stop(pod_id)
        if pod_id in self._hosts:
            self._hosts.pop(pod_id).remove()

    def close(self):
        for pod_id in list(self._hosts):
            self.delete(pod_id)
        self._storage.remove()

    def _add_host(self, pod):
        # The host's own sshd keeps out of the way of the one that the boot script starts.
        host = self._bed.add_host(pod["id"], home=self._storage, ssh_port=2222)
        host.write("/run/bed/machine_boot_id", "6a1f3c52-7d0e-4b7a-9c11-2f5e8d4b9a60\n", user="root")
        host.write("/usr/local/bin/apt-get", _APT_GET, 0o755, user="root")
        if "slim" in pod["image"]:
            host.run("mv /usr/sbin/sshd /usr/sbin/sshd.deb", user="root")
        if "distroless" in pod["image"]:
            host.run("rm /usr/sbin/sshd", user="root")
        return host

    def _mounts(self, pod):
        disks = {mount["volumeId"]: mount["path"] for mount in pod["mounts"].get("network", ())}
        if "persistent" in pod["mounts"]:
            disks[pod["id"]] = pod["mounts"]["persistent"]["path"]
        pairs = [(f"{DISKS}/{self.disk(name).name}", path) for name, path in disks.items()]
        python = Path(self._bed.python).resolve().parents[1]  # The stand-in for nvidia-smi needs it.
        if not python.is_relative_to("/usr"):
            pairs.append((python, python))
        return [str(path) for pair in pairs for path in pair]

    def _join_private_network(self, host, address):
        link = f"podnet-{next(_link_numbers)}"
        ip(f"link add name {link} type veth peer name podnet1 netns {host._pid}")
        ip(f"link set {link} up master {self._bed.bridge}")
        ip(f"address add {address}/16 dev podnet1", "link set podnet1 up", inside=host._pid)

    def _forward(self, address, port):
        server = socketserver.ThreadingTCPServer((self._bed.address, 0), _Forwarder)
        server.target, server.daemon_threads = (address, port), True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        return server
