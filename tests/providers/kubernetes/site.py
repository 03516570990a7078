"""A real Kubernetes on test hosts: etcd, the control plane, a registry, and two nodes with kubelets and containerd."""

import base64
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import bcrypt

from tests.bed import wait_for
from tests.bed.bed import CHECKOUT
from tests.bed.host import SYSTEM_PATH, ip
from tests.providers.kubernetes import images

PROGRAMS = CHECKOUT / ".kubernetes/bin"
PATH = f"{PROGRAMS}:{SYSTEM_PATH}"
TOOLS = ("etcd", "kube-apiserver", "kubelet", "kubectl", "crane", "containerd", "runc", "docker-registry", "busybox")
CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "devices", "freezer", "blkio", "pids", "systemd")
CONTEXT = "lab"
H100 = "NVIDIA-H100-80GB-HBM3"
REGISTRY_LOGIN = ("robot", "pass word'$1")
# The kubelet writes these unless node.sh keeps it from them.
MACHINE_SETTINGS = ("kernel/panic", "kernel/panic_on_oops", "vm/overcommit_memory", "vm/panic_on_oom")
MACHINE_SETTINGS += ("kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes")
# This is all that sky needs. The other role is the one that Kubernetes itself calls "edit".
NARROW_RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "get", "list", "delete"]},
    {"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create"]},
]
_FOLDER = "/var/tmp/kubernetes"
# This script outlives a killed test run just long enough to remove the nodes' cgroups.
_JANITOR = """
read -r _
for _ in $(seq 50); do
    find "$@" -depth -type d -delete
    ls -d "$@" | grep -q . || break
    sleep 0.2
done
"""
_JOIN = 'for cgroup in $CGROUPS; do echo $$ > "$cgroup/cgroup.procs"; done; exec unshare --cgroup --mount "$@"'
_numbers = itertools.count()


def why_unavailable():
    if missing := [name for name in TOOLS if not shutil.which(name, path=PATH)]:
        return f"needs {', '.join(missing)}; `tests/run --heavy` installs them"
    if _own_cgroups().keys() != set(CONTROLLERS):
        return "the test nodes need cgroup v1, with each controller mounted apart"
    return None


def machine_settings():
    return {name: path.read_text() for name in MACHINE_SETTINGS if (path := Path("/proc/sys", name)).exists()}


def _own_cgroups():
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {name.removeprefix("name="): path for _, name, path in entries}
    return {name: Path(f"/sys/fs/cgroup/{name}{paths[name]}") for name in CONTROLLERS if name in paths}


class Kubernetes:
    def __init__(self, bed):
        self.bed = bed
        self._name = f"sky-kubernetes-{os.getpid()}-{next(_numbers)}"

    def __enter__(self):
        with ExitStack() as stack:
            # The nodes' cgroups lie below ours, so every limit on this process holds for them too.
            self._cgroups = [parent / self._name for parent in _own_cgroups().values()]
            janitor = ["sh", "-c", _JANITOR, "sh", *self._cgroups]
            quiet = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL, "start_new_session": True}
            stack.callback(subprocess.Popen(janitor, **quiet).communicate)
            self.control = stack.enter_context(self.bed.add_host("control"))
            self.nodes = [
                stack.enter_context(self.bed.add_host(f"node{number}", home=self.control)) for number in (1, 2)
            ]
            self.server = f"https://{self.control.ip}:6443"
            self.registry, self.private_registry = f"{self.control.ip}:5000", f"{self.control.ip}:5001"
            self._start_api_server()
            self._start_registries()
            wait_for(lambda: self.kubectl("get", "--raw=/readyz", check=False) == "ok", 180, what="the API server")
            self._start_controllers()
            self.shared_folder = self._make_shared_folder()
            for node in self.nodes:
                self._start_node(node)
            wait_for(self._are_nodes_ready, 180, what="the nodes and their GPUs")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    # The administrator's view

    def kubectl(self, *arguments, check=True, input=None):
        command = [
            PROGRAMS / "kubectl",
            f"--kubeconfig={_FOLDER}/kubeconfig",
            f"--cache-dir={_FOLDER}/cache",
            *arguments,
        ]
        return self.control.run(command, user="root", check=check, input=input).stdout

    def apply(self, *manifests):
        self.kubectl("apply", "--filename=-", input="\n".join(map(json.dumps, manifests)))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def kubeconfig(self, user, namespace="default", context=CONTEXT):
        certificate = base64.b64encode(self.control.path(f"{_FOLDER}/certificate").read_bytes()).decode()
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": context,
                "contexts": [{"name": context, "context": {"cluster": "test", "user": user, "namespace": namespace}}],
                "clusters": [
                    {"name": "test", "cluster": {"server": self.server, "certificate-authority-data": certificate}}
                ],
                "users": [{"name": user, "user": {"token": f"token-of-{user}"}}],
            }
        )

    def add_namespace(self, name, user, *, labels=None):
        """`ada` gets the role `edit` there, and may list nodes. `nora` gets the narrow role, and nothing else."""
        rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": user, "namespace": name}}
        role = {"kind": "ClusterRole", "name": "edit"} if user == "ada" else {"kind": "Role", "name": user}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}},
            rbac | {"kind": "Role", "rules": NARROW_RULES},
            rbac | {"kind": "RoleBinding", "subjects": [{"kind": "User", "name": user}], "roleRef": role},
        )
        wait_for(lambda: self.get("serviceaccounts", "-n", name)["items"], 60, what="the namespace's service account")

    def add_volume(self, name, claim, namespace, mode="ReadWriteMany"):
        """Makes a persistent volume that waits for this claim. Returns its folder, which both nodes see."""
        folder = self.shared_folder / name
        folder.mkdir()
        folder.chmod(0o777)
        spec = {
            "capacity": {"storage": "1Gi"},
            "accessModes": [mode],
            "hostPath": {"path": f"/home/volumes/{name}"},
        } | ({"claimRef": {"name": claim, "namespace": namespace}} if claim else {})
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec})
        return folder

    def evict(self, pod, namespace):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": namespace}}
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={path}", "--filename=-", input=json.dumps(eviction))

    def image(self, name):
        return f"{self.registry}/{name}:1"

    def holder_of_gpus(self, count):
        return {"name": "holder", "image": self.image("pause"), "resources": {"limits": {"nvidia.com/gpu": count}}}

    # Starting it

    def _write(self, host, name, content):
        return host.write(
            f"{_FOLDER}/{name}", content if isinstance(content, str) else json.dumps(content), user="root"
        )

    def _run(self, *command):
        return self.control.run(command, user="root", env={"PATH": PATH}, cwd=_FOLDER)

    def _serve(self, name, *command):
        with open(self._write(self.control, f"{name}.log", ""), "w") as log:
            self.control.popen(command, user="root", env={"PATH": PATH}, cwd=_FOLDER, stdout=log, stderr=log)

    def _start_api_server(self):
        address = self.control.ip
        self._write(
            self.control, "tokens", "token-of-admin,admin,1,system:masters\ntoken-of-ada,ada,2\ntoken-of-nora,nora,3\n"
        )
        self._run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "certificate"),
            *("-subj", "/CN=test", "-addext", f"subjectAltName=IP:{address}", "-days", "2"),
        )
        self._write(self.control, "kubeconfig", self.kubeconfig("admin"))
        self._serve("etcd", "etcd", "--data-dir=/run/etcd", "--unsafe-no-fsync")
        self._serve(
            *("api", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={address}"),
            *("--tls-cert-file=certificate", "--tls-private-key-file=key", "--token-auth-file=tokens"),
            *("--authorization-mode=RBAC", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--service-account-key-file=certificate", "--service-account-signing-key-file=key"),
            *(f"--service-account-issuer={self.server}", "--kubelet-preferred-address-types=InternalIP"),
        )

    def _start_controllers(self):
        common = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
        self._serve("scheduler", "kube-scheduler", *common)
        self._serve(
            *("controllers", "kube-controller-manager", *common, "--root-ca-file=certificate"),
            *("--service-account-private-key-file=key", f"--flex-volume-plugin-dir={_FOLDER}/plugins"),
        )
        self.kubectl("create", "clusterrole", "nodes", "--verb=list", "--resource=nodes")
        self.kubectl("create", "clusterrolebinding", "nodes", "--clusterrole=nodes", "--user=ada")

    def _start_registries(self):
        """Both have the same images, and the second wants a login."""
        user, password = REGISTRY_LOGIN
        self._write(self.control, "passwords", f"{user}:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}")
        login = {"auth": {"htpasswd": {"realm": "test", "path": f"{_FOLDER}/passwords"}}}
        for name, address, more in (("registry", self.registry, {}), ("private", self.private_registry, login)):
            storage = {"filesystem": {"rootdirectory": f"{_FOLDER}/images"}}
            self._write(
                self.control, f"{name}.yaml", {"version": "0.1", "storage": storage, "http": {"addr": address}} | more
            )
            self._serve(name, "docker-registry", "serve", f"{name}.yaml")
        self._push("pause", images.write_pause, None, "--entrypoint=/busybox,sleep,inf")
        self._push("busybox", images.write_busybox, "pause", "--env=PATH=/bin")
        self._push("bare", images.write_base, None, "--env=PATH=/usr/bin")
        self._push("python", images.write_python, "bare", "--env=PATH=/opt/own/bin:/usr/local/bin:/usr/bin")
        self._push("nvidia-smi", images.write_nvidia_smi, "python")

    def _push(self, name, write_layer, base, *changes):
        write_layer(layer := self.control.path(f"{_FOLDER}/layer.tar"))
        on = f"--base={self.image(base)}" if base else "--oci-empty-base"
        self._run("crane", "append", "--insecure", on, "--new_layer=layer.tar", f"--new_tag={self.image(name)}")
        platform = f"--set-platform=linux/{'arm64' if os.uname().machine == 'aarch64' else 'amd64'}"
        self._run("crane", "mutate", "--insecure", self.image(name), platform, *changes)
        layer.unlink()

    def _make_shared_folder(self):
        folder = self.control.path("/home/volumes")
        folder.mkdir()
        return folder

    def _start_node(self, node):
        subnets = {one: f"10.244.{number}.0/24" for number, one in enumerate(self.nodes)}
        ip(
            *(f"route add {subnet} via {other.ip}" for other, subnet in subnets.items() if other != node),
            inside=node._pid,
        )
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": {"type": "host-local", "subnet": subnets[node]}}
        self._write(node, "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
        self._write(node, "containerd.toml", self._containerd_config())
        self._write(node, "kubeconfig", self.kubeconfig("admin"))
        self._write(node, "kubelet.yaml", _KUBELET_CONFIG | {"address": node.ip})
        cgroups = [parent / node.name for parent in self._cgroups]
        for cgroup in (*self._cgroups, *cgroups):
            cgroup.mkdir(exist_ok=True)
            for name in ("cpuset.cpus", "cpuset.mems"):  # A new cpuset is empty.
                if (cgroup / name).exists():
                    (cgroup / name).write_text((cgroup.parent / name).read_text())
        command = ["sh", "-c", _JOIN, "sh", Path(__file__).with_name("node.sh"), _FOLDER, sys.executable, *CONTROLLERS]
        with open(self._write(node, "node.log", ""), "w") as log:
            environment = {
                "PATH": PATH,
                "CGROUPS": " ".join(map(str, cgroups)),
                "NODE_IP": node.ip,
                "GPU_PRODUCT": H100,
            }
            node.popen(command, user="root", env=environment, stdout=log, stderr=log)

    def _containerd_config(self):
        cri = 'plugins."io.containerd.grpc.v1.cri"'
        mirrors = [
            f'[{cri}.registry.mirrors."{address}"]\nendpoint = ["http://{address}"]'
            for address in (self.registry, self.private_registry)
        ]
        lines = [
            "version = 2",
            'disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]',
            f"[{cri}]",
            f'sandbox_image = "{self.image("pause")}"',
            "restrict_oom_score_adj = true",  # Root in a container may lack CAP_SYS_RESOURCE.
            f'cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{_FOLDER}/cni"}}',
        ]
        return "\n".join([*lines, *mirrors, ""])

    def _are_nodes_ready(self):
        ready = [
            node
            for node in self.get("nodes")["items"]
            if node["status"].get("allocatable", {}).get("nvidia.com/gpu") == "2" and not node["spec"].get("taints")
        ]
        return len(ready) == len(self.nodes)


# The kubelets take anonymous requests, which is tolerable only because the bed has no route in or out.
_KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "featureGates": {"KubeletInUserNamespace": True},
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "makeIPTablesUtilChains": False,
    "volumePluginDir": f"{_FOLDER}/plugins",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "100Mi"},
    "volumeStatsAggPeriod": "3s",
}
