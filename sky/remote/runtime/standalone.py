"""Builds the layer that holds a whole Python, for a host whose own will not do."""

import glob
import hashlib
import os
import posixpath
import re
import shutil
import subprocess
import tarfile
import textwrap
import threading
from collections.abc import Iterator

from msgspec import Struct

from sky.model.errors import InvalidInputError, SkyError
from sky.model.host_facts import PYTHON_MINORS, HostFacts
from sky.model.reporter import Meter, Reporter
from sky.remote.runtime.layer import ArchiveMember, Layer, cached_folder, cached_value, digest, folder_members
from sky.remote.runtime.packages import run_uv
from sky.remote.runtime.survey import OLDEST_GLIBC

_LEFT_OUT = re.compile(r"(include|share)/|lib/python3\.\d+/(test|idlelib|site-packages)/|.*\.a$")
# conda's interpreter finds its libraries by its own path, so these files run wherever they are put.
_KEPT_FROM_CONDA = re.compile(r"bin/python3\.\d\d$|lib/python3\.\d\d/|lib/lib(?!tcl|tk)[^/]*\.so")
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_ELF_MACHINES = {62: "x86_64", 183: "aarch64"}
_ARCHIVE_REMEDY = "Set it to an install_only .tar.gz of python-build-standalone, or unset it."


class PythonArchive(Struct, frozen=True):
    path: str
    top: str  # This precedes "bin/" in the archive's names.
    minor: int
    machine: str
    content_digest: str


_reading = threading.Lock()
_read_archives: dict[PythonArchive, tuple[ArchiveMember, ...]] = {}


def given_archive() -> PythonArchive | None:
    path = os.environ.get("SKY_PYTHON_ARCHIVE")
    if not path:
        return None
    path = os.path.abspath(os.path.expanduser(path))
    try:
        status = os.stat(path)
        state = digest(path, status.st_size, status.st_ctime_ns)
        return cached_value(f"python-archive-{state}", PythonArchive, lambda: _inspect(path))
    except (OSError, EOFError, tarfile.TarError) as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else "not a whole tar archive"
        raise InvalidInputError(f"SKY_PYTHON_ARCHIVE is {path}: {cause}. {_ARCHIVE_REMEDY}") from error


def python_layer(facts: HostFacts, minor: int) -> Layer:
    label = f"Python 3.{minor}"
    check = (f"bin/python3.{minor}", "-I", "-c", "import ctypes, sqlite3, ssl, zlib")
    prefix = f"python-3.{minor}-{facts.machine}"
    if archive := given_archive():
        if (archive.minor, archive.machine) != (minor, facts.machine):
            raise InvalidInputError(
                f"{facts.name} needs {label} for {facts.machine}, but SKY_PYTHON_ARCHIVE holds Python "
                f"3.{archive.minor} for {archive.machine}. {_ARCHIVE_REMEDY}"
            )
        return Layer(f"{prefix}-{archive.content_digest}", label, lambda _: _shared_members(archive), check)

    name = f"{prefix}-{digest(_uv_request(facts, minor), _LEFT_OUT.pattern)}"

    def fetched_members(reporter: Reporter) -> Iterator[ArchiveMember]:
        def fetch(target: str) -> None:
            with reporter.showing(Meter(f"Downloading {label} for", facts.name)) as meter:
                _fetch(facts, minor, target, meter)

        folder = cached_folder(name, fetch)
        if os.path.isdir(top := f"{folder}/conda"):
            return folder_members(top, lambda file: bool(_KEPT_FROM_CONDA.match(file)) and not _LEFT_OUT.match(file))
        [top] = glob.glob(f"{glob.escape(folder)}/cpython-3.{minor}.*")
        return folder_members(top, lambda file: not _LEFT_OUT.match(file))

    return Layer(name, label, fetched_members, check)


def _fetch(facts: HostFacts, minor: int, target: str, meter: Meter) -> None:
    """Tries uv's downloads, which are on GitHub, and then conda. A channel that the user names is the only source."""
    channel = os.environ.get("SKY_CONDA_CHANNEL")
    complaints = []
    if not channel:
        install = ["python", "install", "--install-dir", target, "--no-bin", "--no-registry"]
        if not (complaint := run_uv([*install, _uv_request(facts, minor)], meter)):
            return
        complaints.append(f"uv: {complaint}")
    # A shell that has set conda up may have only a function of that name, and the program's path in a variable.
    programs = (os.environ.get("MAMBA_EXE", ""), "micromamba", "mamba", os.environ.get("CONDA_EXE", ""), "conda")
    if program := next(filter(None, map(shutil.which, programs)), None):
        meter.detail = f"with {os.path.basename(program)}"
        if not (complaint := _run_conda(program, channel, facts.machine, minor, f"{target}/conda")):
            return
        complaints.append(f"{os.path.basename(program)}: {complaint}")
    else:
        complaints.append("conda: none of micromamba, mamba and conda is on this machine's PATH.")
    causes = textwrap.indent("\n".join(complaints), "  ")
    raise SkyError(
        f"{facts.name} has no Python that will do, and Python 3.{minor} for {facts.machine} could not be "
        f"downloaded:\n{causes}\n"
        "With micromamba or conda on this machine, set SKY_CONDA_CHANNEL to a mirror of conda-forge. Or set "
        "UV_PYTHON_INSTALL_MIRROR, or set SKY_PYTHON_ARCHIVE to an install_only archive of python-build-standalone, "
        "or have that Python installed on the host."
    )


def _uv_request(facts: HostFacts, minor: int) -> str:
    return f"cpython-3.{minor}-linux-{facts.machine}-gnu"


def _run_conda(program: str, channel: str | None, machine: str, minor: int, prefix: str) -> str:
    """Returns what went wrong, or an empty string. Without `channel`, the user's conda settings choose one."""
    variables = {
        "CONDA_SUBDIR": _CONDA_PLATFORMS[machine],
        # One download then serves every host, and a client that is not Linux can choose packages too.
        "CONDA_OVERRIDE_GLIBC": "{}.{}".format(*OLDEST_GLIBC),
        "CONDA_OVERRIDE_LINUX": "3.10",
        # Installing and compiling pip would run the new Python, which may be for another system.
        "CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false",
        "MAMBA_PYC": "false",
        "CONDA_REGISTER_ENVS": "false",
    }
    # Links into conda's cache would mean nothing on the host.
    command = [program, "create", "--yes", "--copy", "--prefix", prefix, f"python=3.{minor}"]
    command += ["--override-channels", "--channel", channel] if channel else []
    done = subprocess.run(
        command,
        env=os.environ | variables,
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode == 0:
        return ""
    return "\n".join((done.stderr.strip() or done.stdout.strip()).splitlines()[-12:]) or f"exit code {done.returncode}"


def _inspect(path: str) -> PythonArchive:
    with open(path, "rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    found = None
    with tarfile.open(path) as archive:
        for entry in archive:  # It reads to the end, so that a cut download is noticed now.
            match = re.fullmatch(r"(.*/|)bin/python3\.(\d+)", entry.name)
            if match and int(match[2]) in PYTHON_MINORS and (program := archive.extractfile(entry)):
                machine = _ELF_MACHINES.get(int.from_bytes(program.read(20)[18:], "little"), "another system")
                found = found or PythonArchive(path, match[1], int(match[2]), machine, content)
    if found is None:
        raise InvalidInputError(
            f"SKY_PYTHON_ARCHIVE is {path}, which holds no bin/python3.{PYTHON_MINORS[0]} "
            f"to bin/python3.{PYTHON_MINORS[-1]}. {_ARCHIVE_REMEDY}"
        )
    return found


def _shared_members(given: PythonArchive) -> tuple[ArchiveMember, ...]:
    """The members are held in memory, so all hosts are sent the same copy."""
    with _reading:
        if given not in _read_archives:
            _read_archives[given] = tuple(_archive_members(given))
    return _read_archives[given]


def _archive_members(given: PythonArchive) -> Iterator[ArchiveMember]:
    with tarfile.open(given.path) as archive:
        for entry in archive:
            name = posixpath.normpath(entry.name.removeprefix(given.top))
            if not entry.name.startswith(given.top) or name.startswith(("/", "..")) or _LEFT_OUT.match(name):
                continue
            if entry.issym():
                yield ArchiveMember(name, link_target=entry.linkname)
            elif file := archive.extractfile(entry):
                yield ArchiveMember(name, file.read(), bool(entry.mode & 0o100), int(entry.mtime))
