"""Test hosts with kernels of their own (User-Mode Linux), whose homes are on one real NFS server.

The first machine is the server as well. Each borrows /usr and the checkout read-only, and joins the bed's network.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.bed import sshd, wait_for
from tests.bed.bed import CHECKOUT
from tests.bed.host import SYSTEM_PATH, USER, USER_IDS, CommandFailedError, ip, tool

TOOLS = ("linux.uml", "busybox", "rpc.nfsd", "mount.nfs", "mke2fs")
FROM_ETC = ("passwd", "group", "ld.so.cache", "alternatives", "netconfig", "services", "protocols", "rpc")
BOOT = """#!/busybox sh
set -e
/busybox mount -t hostfs -o ro,/usr none /usr
export PATH={path}
mount -t proc none /proc; mount -t sysfs none /sys
mkdir -p /dev/pts /dev/shm; mount -t devpts none /dev/pts; ln -s /proc/self/fd /dev/fd
for folder in /tmp /var /run /dev/shm; do mount -t tmpfs none $folder; done
mkdir -p /run/sshd /var/tmp /var/lib/nfs/sm /var/lib/nfs/sm.bak /var/lib/nfs/v4recovery; ln -s /run /var/run
for folder in {exposed}; do mkdir -p $folder; /busybox mount -t hostfs -o ro,$folder none $folder; done
hostname {name}; ip link set lo up; ip address add {ip}/16 dev vec0; ip link set vec0 up
for module in {modules}; do /busybox insmod $module; done
if [ -e /dev/ubda ]; then
    mount -o noinit_itable /dev/ubda /srv; mount -t nfsd none /proc/fs/nfsd
    touch /etc/exports /var/lib/nfs/etab /var/lib/nfs/rmtab
    rpcbind; rpc.mountd; rpc.nfsd --grace-time 10 --lease-time 30 4
    exportfs -o rw,async,no_root_squash,no_subtree_check,fsid=0 '*:/srv'
fi
until mount -t nfs -o vers=4.2,retry=0 {server}:/ /home; do sleep 1; done
{sshd} -e -f /run-bed/sshd_config
echo booted
while sleep 1000; do :; done
"""


def missing_tools():
    return [name for name in TOOLS if not shutil.which(name, path=SYSTEM_PATH)]


def _nfs_modules():
    """The kernel modules of the client and the server, each after those that it needs."""
    listing = max(Path("/usr/lib/uml/modules").glob("*/modules.dep"))
    lines = (line.replace(":", "").split() for line in listing.read_text().splitlines())
    wanted = (names for names in lines if Path(names[0]).stem in ("nfsd", "nfsv3", "nfsv4"))
    return " ".join(dict.fromkeys(f"{listing.parent}/{name}" for names in wanted for name in reversed(names)))


class Machine:
    def __init__(self, bed, number, *, server=None):
        self.bed, self.name, self.ip = bed, f"nfs{number}", f"{bed.subnet}.200.{number}"
        self.server = server or self
        self._folder = bed.folder / self.name
        self._console = self._folder / "console"
        self._make_root(root := self._folder / "root")
        ip(f"tuntap add {self.name} mode tap", f"link set {self.name} up master {bed.bridge}")
        kernel = [tool("linux.uml"), "mem=1500M", "rw", "rootfstype=hostfs", f"rootflags={root}", "init=/boot"]
        # Without gro, the machine drops every large frame that the bridge passes on, and TCP all but stalls.
        kernel += [f"vec0:transport=tap,ifname={self.name},gro=1,mac=02:00:00:02:00:{number:02x}"]
        kernel += [f"uml_dir={self._folder}", "con=null", "con0=null,fd:1", "quiet"]
        kernel += [] if server else [f"ubd0={self._make_homes()}"]
        # The machine ends when this process closes its input, as the bed's hosts do.
        command = [tool("unshare"), "--pid", "--fork", "--kill-child", "sh", "-c", '"$@" & read -r _', "sh", *kernel]
        with open(self._console, "w") as console:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=console, stderr=console, env={"TMPDIR": "/dev/shm", "HOME": "/"}
            )

    def _make_root(self, root):
        for name in ("usr", "etc", "dev", "proc", "sys", "run", "tmp", "var", "home", "srv", "mnt", "root"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        shutil.copy(tool("busybox"), root)
        subprocess.run(["cp", "--archive", *(f"/etc/{name}" for name in FROM_ETC), root / "etc"], check=True)
        passwords = (root / "etc/passwd").read_text().replace("root:x:", "root:*:").splitlines()
        passwords = [line for line in passwords if not line.startswith(f"{USER}:")]
        account = f"{USER}:*:{USER_IDS[USER]}:{USER_IDS[USER]}::/home/{USER}:/bin/bash\n"
        (root / "etc/passwd").write_text("\n".join([*passwords, account]))
        (root / "etc/hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n")
        (root / "etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        (root / "run-bed").mkdir()
        (root / "run-bed/keys").write_text(self.bed.public_key)
        self.host_key = sshd.make_key(root / "run-bed/host_key")
        options = {"PermitRootLogin": "yes", "AuthorizedKeysFile": "/run-bed/keys", "LoginGraceTime": 600}
        settings = sshd.configuration(22, password=None, banner=None, options=options)
        (root / "run-bed/sshd_config").write_text(settings.replace("/run/bed", "/run-bed"))
        exposed = shlex.join(str(path) for path in self.bed.exposed if path.is_dir())
        values = {"name": self.name, "ip": self.ip, "server": self.server.ip, "sshd": tool("sshd")}
        (root / "boot").write_text(BOOT.format(path=SYSTEM_PATH, exposed=exposed, modules=_nfs_modules(), **values))
        (root / "boot").chmod(0o755)

    def _make_homes(self):
        """The home has Ray already, which would take these machines minutes to unpack. It lacks sky's own layer."""
        home = self._folder / "homes" / USER
        (runtimes := home / ".local/share/sky/runtimes").mkdir(parents=True)
        for folder in (home, *home.rglob("*")):
            os.chown(folder, USER_IDS[USER], USER_IDS[USER])
        for layer in Path(self.bed.folder, "runtimes").glob("packages-*"):
            subprocess.run(["cp", "--archive", "--link", layer, runtimes], check=True)
        disk = self._folder / "homes.ext4"
        subprocess.run([tool("mke2fs"), "-q", "-t", "ext4", "-d", home.parent, disk, "4G"], check=True)
        return disk

    def await_boot(self):
        def has_booted():
            console, panic, _ = self._console.read_text(errors="replace").partition("Kernel panic")
            assert not panic, console[-500:]
            return "booted" in console and self.run("true", check=False).returncode == 0

        try:
            wait_for(has_booted, timeout=300, what=f"{self.name} to boot")
        except AssertionError as error:
            error.add_note(self._console.read_text(errors="replace")[-2000:])
            raise

    def popen(self, command, *, user=USER, **options):
        settings = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR")
        ssh = [tool("ssh"), "-F", "/dev/null", "-i", self.bed.folder / "key", *(f"-o{one}" for one in settings)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([*ssh, f"{user}@{self.ip}", command], text=True, **(pipes | options))

    def run(self, command, *, user=USER, check=True, timeout=300):
        process = self.popen(command, user=user)
        stdout, stderr = process.communicate(timeout=timeout)
        if check and process.returncode:
            raise CommandFailedError(self.name, command, f"exited {process.returncode}", stdout, stderr)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def in_checkout(self, *arguments):
        """The shell text that runs the test environment's Python in the checkout."""
        return f"cd {shlex.quote(str(CHECKOUT))} && {shlex.join([self.bed.python, '-B', *arguments])}"

    def power_off(self):
        self._process.communicate()
        ip(f"link delete {self.name}")
        shutil.rmtree(self._folder)
