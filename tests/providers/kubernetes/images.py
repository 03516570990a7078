"""The layers of the tests' container images, which are made from this machine's own files."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.bed import gpus

BED = Path(gpus.__file__).parent
PYTHON = os.path.realpath(sys.executable)
STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_ARCHIVERS_AND_MORE = ("tar", "gzip", "grep", "sed", "find", "getconf", "flock")


def _files_of(*packages):
    listed = subprocess.run(["dpkg", "--listfiles", *packages], capture_output=True, text=True, check=True).stdout
    wanted = (line for line in listed.splitlines() if re.match(r"(/usr)?/(bin|lib)", line) and "/gconv/" not in line)
    return [path for path in wanted if os.path.isfile(path)]


def libraries_of(programs):
    found = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=False).stdout
    return set(re.findall(r"\s(/\S+) \(0x", found))


def standard_modules():
    left_out = re.compile(r"/(test|config-[^/]*|site-packages|idlelib)/")
    return [file for file in STANDARD_LIBRARY.rglob("*") if file.is_file() and not left_out.search(str(file))]


def _in_usr(path):
    return re.sub(r"^/(?=bin/|lib/|lib64/)", "/usr/", str(path)).lstrip("/")


def _add(archive, name, content=None, mode=0o755, link=None, owner=0):
    """Adds a file, a link, or with neither a folder."""
    member = tarfile.TarInfo(name)
    member.mode, member.size, member.uid, member.linkname = mode, len(content or b""), owner, link or ""
    member.type = tarfile.SYMTYPE if link else tarfile.DIRTYPE if content is None else tarfile.REGTYPE
    archive.addfile(member, io.BytesIO(content or b""))


def _copy(archive, paths):
    for name, path in sorted({_in_usr(path): path for path in paths}.items()):
        archive.add(os.path.realpath(path), name)


def write_pause(path):
    with tarfile.open(path, "w") as archive:
        archive.add(shutil.which("busybox"), "busybox")


def write_busybox(path):
    """The layer has a shell and the usual tools, but neither bash nor glibc."""
    tools = subprocess.run(["busybox", "--list"], capture_output=True, text=True, check=True).stdout.split()
    with tarfile.open(path, "w") as archive:
        for tool in tools:
            _add(archive, f"bin/{tool}", link="/busybox")


def write_base(path):
    """The layer has glibc, bash and coreutils, and neither Python, tar, gzip nor grep."""
    programs = _files_of("bash", "dash", "coreutils", "libc6", "libstdc++6", "libgcc-s1")
    with tarfile.open(path, "w", dereference=True) as archive:
        for folder in ("bin", "lib", "lib64"):
            _add(archive, f"usr/{folder}")
            _add(archive, folder, link=f"usr/{folder}")
        _add(archive, "root")
        _add(archive, "tmp", mode=0o1777)
        _add(archive, "home/ubuntu", owner=2000)
        _add(archive, "etc/passwd", b"root:x:0:0::/root:/bin/bash\nubuntu:x:2000:2000::/home/ubuntu:/bin/bash\n", 0o644)
        # Debian's profile puts the system's folders in place of the image's PATH.
        _add(archive, "etc/profile", b"export PATH=/usr/local/bin:/usr/bin:/bin\n", 0o644)
        _copy(archive, {*programs, *libraries_of(programs)})


def write_python(path):
    """The layer adds the tests' own Python and the usual tools. A program of the image's own hides one of coreutils."""
    programs = [PYTHON, *map(shutil.which, _ARCHIVERS_AND_MORE)]
    modules = standard_modules()
    extensions = [module for module in modules if module.suffix == ".so"]
    with tarfile.open(path, "w", dereference=True) as archive:
        _copy(archive, {*programs, *modules, *libraries_of([*programs, *extensions])})
        _add(archive, "usr/local/bin/python3", link=PYTHON)
        _add(archive, "opt/own/bin/whoami", b"#!/bin/sh\necho the image comes first\n")


def write_nvidia_smi(path):
    """The layer adds the bed's stand-in, which shows one H100."""
    state = gpus.describe("pod", [gpus.Gpu("NVIDIA H100 80GB HBM3")], []) | {"broken": None}
    with tarfile.open(path, "w") as archive:
        _add(archive, "usr/bin/nvidia-smi", f"#!{PYTHON} -IS\n{(BED / 'nvidia_smi.py').read_text()}".encode())
        _add(archive, "run/bed/gpus.json", json.dumps(state).encode(), 0o644)
