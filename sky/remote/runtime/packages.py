"""Builds the layer that holds Ray and the other packages. They are copied from the client if they fit, or fetched."""

import configparser
import csv
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import uv
from msgspec import Struct
from packaging import tags

from sky.model.errors import SkyError
from sky.model.host_facts import HostFacts
from sky.model.reporter import Meter, Reporter
from sky.remote.runtime import on_host
from sky.remote.runtime.layer import (
    ArchiveMember,
    Layer,
    cached_folder,
    cached_value,
    digest,
    file_member,
    folder_members,
)

REQUIRED = ("ray", "msgspec", "psutil", "cryptography")
# A controller of managed jobs is a client in its own right.
FOR_A_CLIENT = (
    *("alembic", "boto3", "google-cloud-compute", "jinja2", "oras", "paramiko", "pathspec", "pip"),
    *("python-dotenv", "ruamel-yaml", "sqlalchemy", "uv", *REQUIRED),
)
# A cluster uses only Ray's core, and never loads these files.
_LEFT_OUT = re.compile(
    r"ray/(air|dashboard/client|data|includes|jars|llm|rllib|serve|train|tune|workflow)/"
    r"|bin/(?!uv$)|.*/tests?/|.*\.(pyi|pxd|pyx|c|h)$"
)
_LEGACY_MANYLINUX = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
# uv knows only some glibc versions, and newer wheels than these add nothing that we need.
_FETCHED_GLIBCS = ((2, 28), (2, 17))
# Away from a terminal, uv prints such a line for each large file: "Downloading ray (68.1MiB)".
_DOWNLOAD_LINE = re.compile(r"Downloading (\S+) .*?\(([\d.]+)(\w+)\)\s*")
# Each row has a setting of pip's, the variable that tells uv the same, and what separates its values there.
_UV_VARIABLES = (
    ("index-url", "UV_INDEX_URL", " "),
    ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
    ("find-links", "UV_FIND_LINKS", ","),
    ("trusted-host", "UV_INSECURE_HOST", " "),
    ("cert", "SSL_CERT_FILE", " "),
    ("proxy", "ALL_PROXY", " "),
)


class Distribution(Struct, frozen=True):
    name: str
    version: str
    record: str  # This is the path of its list of files.
    content_digest: str
    platforms: tuple[str, ...]  # These are its wheel's platform tags, or none if it cannot be copied elsewhere.


def installed_distributions(roots: tuple[str, ...] = REQUIRED) -> tuple[Distribution, ...]:
    """Returns the client's packages with these names, and all that they depend on."""
    # Installing or removing a package changes its folder's time, so reading metadata can be skipped.
    folders = [path for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
    if not folders:
        return _read_metadata(roots)
    state = digest(roots, [(path, os.stat(path).st_mtime_ns) for path in folders])
    return cached_value(f"distributions-{state}", tuple[Distribution, ...], lambda: _read_metadata(roots))


def recorded_files(record: str) -> list[tuple[str, str]]:
    """Returns file names and hashes, without those that depend on where and how the package was installed."""
    with open(record, newline="", encoding="utf-8") as file:
        rows = sorted((row[0], row[1]) for row in csv.reader(file) if row)
    local = re.compile(r"^\.\./|^/|\.pyc$|\.dist-info/(INSTALLER|REQUESTED|RECORD|direct_url\.json|uv_\w+\.json)$")
    return [row for row in rows if not local.search(row[0])]


def _read_metadata(roots: tuple[str, ...]) -> tuple[Distribution, ...]:
    # The result is cached, so most launches are spared these slow imports.
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found: dict[str, Distribution] = {}
    wanted = list(roots)
    while wanted:
        name = canonicalize_name(wanted.pop())
        if name in found:
            continue
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise SkyError(f"sky needs the package {name}, which is missing. Install sky again.") from None
        version = installed.version
        record = str(installed.locate_file(f"{name.replace('-', '_')}-{version}.dist-info/RECORD"))
        if not os.path.exists(record):  # Older wheels spell the folder their own way.
            listed = (file for file in installed.files or () if file.match("*.dist-info/RECORD"))
            record = next((str(file.locate()) for file in listed if len(file.parts) == 2), "")
        wheel_tags = re.findall(r"^Tag: (\S+)", installed.read_text("WHEEL") or "", re.MULTILINE)
        platforms = sorted({tag.platform for text in wheel_tags for tag in tags.parse_tag(text)})
        # Conda's and a distribution's builds link to libraries outside the package.
        from_wheel = (installed.read_text("INSTALLER") or "").strip() not in ("conda", "rpm", "debian")
        editable = '"editable"' in (installed.read_text("direct_url.json") or "")
        portable = bool(record) and from_wheel and not editable
        content = digest(recorded_files(record)) if portable else ""
        found[name] = Distribution(name, version, record, content, tuple(platforms) if portable else ())
        for text in installed.requires or ():
            if "extra ==" in text:  # Ray lists hundreds, and parsing them is slow.
                continue
            requirement = Requirement(text)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                wanted.append(requirement.name)
    return tuple(found[name] for name in sorted(found))


def packages_layer(facts: HostFacts, minor: int, interpreter: str, *, whole_client: bool = False) -> Layer:
    roots = FOR_A_CLIENT if whole_client else REQUIRED
    distributions = installed_distributions(roots)
    label = "the packages of a controller" if whole_client else "Ray"
    check = (interpreter, "-I", "-S", "-c", on_host.source("warm_packages.py"))
    prefix = f"packages-3.{minor}-{facts.machine}"
    if _client_runs(minor) and all(fits(distribution, facts) for distribution in distributions):
        content = digest(_LEFT_OUT.pattern, [distribution.content_digest for distribution in distributions])
        return Layer(f"{prefix}-{content}", label, lambda _: _client_members(distributions), check)

    glibc = next(glibc for glibc in _FETCHED_GLIBCS if facts.glibc and glibc <= facts.glibc)
    platform = "{}-manylinux_{}_{}".format(facts.machine, *glibc)
    pins = [f"{distribution.name}=={distribution.version}" for distribution in distributions]
    name = f"{prefix}-{digest(_LEFT_OUT.pattern, platform, roots, pins)}"

    def fetched_members(reporter: Reporter) -> Iterator[ArchiveMember]:
        def fetch(target: str) -> None:
            with reporter.showing(Meter(f"Downloading {label} for", facts.name)) as meter:
                fetch_wheels(meter, roots, pins, platform, minor, target)

        return folder_members(cached_folder(name, fetch), lambda file: not _LEFT_OUT.match(file))

    return Layer(name, label, fetched_members, check)


def fits(distribution: Distribution, facts: HostFacts) -> bool:
    """Whether the client's build of a package runs on the host, given the same Python."""
    platforms = set(distribution.platforms)
    if f"linux_{facts.machine}" in platforms:
        # Such a wheel was built on the client, and may need its glibc. Ray's manylinux2014 wheels have this tag too.
        own = next((platform for platform in tags.platform_tags() if platform.startswith("manylinux_")), "")
        platforms.add(f"manylinux2014_{facts.machine}" if distribution.name == "ray" else own)
    return not platforms.isdisjoint(_accepted_platforms(facts))


def _accepted_platforms(facts: HostFacts) -> set[str]:
    """Returns the platform tags of the wheels that run on the host. `packaging` lists them for this machine only."""
    if facts.glibc is None:
        return {"any"}
    major, newest = facts.glibc
    families = [f"manylinux_{major}_{minor}" for minor in range(newest + 1)]
    families += [name for name, glibc in _LEGACY_MANYLINUX.items() if glibc <= facts.glibc]
    return {"any", *(f"{family}_{facts.machine}" for family in families)}


def _client_runs(minor: int) -> bool:
    return sys.implementation.cache_tag == f"cpython-3{minor}" and not sys.abiflags


def _client_members(distributions: Sequence[Distribution]) -> Iterator[ArchiveMember]:
    for distribution in distributions:
        site = os.path.dirname(os.path.dirname(distribution.record))
        # With its list of files, a controller on the host can pass the package on.
        yield file_member(os.path.relpath(distribution.record, site), distribution.record)
        if distribution.name == "uv":
            yield file_member("bin/uv", uv.find_uv_bin())
        for name, _ in recorded_files(distribution.record):
            if _LEFT_OUT.match(name):
                continue
            try:
                yield file_member(name, f"{site}/{name}")
            except OSError as error:
                raise SkyError(
                    f"Cannot read {site}/{name}: {error.strerror}. Install {distribution.name} again."
                ) from error
            # The client's bytecode saves the host from compiling; Python checks that it is current.
            if name.endswith(".py"):
                folder, file = os.path.split(name)
                bytecode = os.path.join(folder, "__pycache__", f"{file[:-2]}{sys.implementation.cache_tag}.pyc")
                if os.access(f"{site}/{bytecode}", os.R_OK):
                    yield file_member(bytecode, f"{site}/{bytecode}")


def fetch_wheels(
    meter: Meter, roots: Sequence[str], pins: Sequence[str], platform: str, minor: int, target: str
) -> None:
    settings = pip_settings(os.environ)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        # The pins are constraints, since another Python may need more or fewer packages than the client's.
        constraints.write("\n".join(pins))
        constraints.flush()
        arguments = ["pip", "install", "--target", target, "--python", sys.executable, "--only-binary=:all:"]
        arguments += ["--python-platform", platform, "--python-version", f"3.{minor}", "--link-mode=copy"]
        arguments += ["--constraint", constraints.name, *roots]
        if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            arguments.append("--no-index")
        complaint = run_uv(arguments, meter)
    if complaint:
        raise SkyError(
            f"{meter.host}: could not fetch packages for Python 3.{minor} on {platform}:\n{complaint}\n"
            "Give this machine a package index (pip's and uv's settings both work), or set PIP_FIND_LINKS "
            f"to a folder of those wheels and PIP_NO_INDEX=1. The versions are: {' '.join(pins)}"
        )


def pip_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings that `pip install` would use. pip itself may not be installed."""
    user_folder = environment.get("XDG_CONFIG_HOME") or "~/.config"
    files = [
        "/etc/xdg/pip/pip.conf",
        "/etc/pip.conf",
        "/Library/Application Support/pip/pip.conf",
        "~/.pip/pip.conf",
        "~/Library/Application Support/pip/pip.conf",
        f"{user_folder}/pip/pip.conf",
        f"{sys.prefix}/pip.conf",
        environment.get("PIP_CONFIG_FILE", ""),
    ]
    parser = configparser.RawConfigParser()
    if files[-1] != os.devnull:
        try:
            parser.read(map(os.path.expanduser, files))
        except configparser.Error as error:
            raise SkyError(f"Cannot read pip's settings: {error}\nFix or remove that file.") from error
    settings = [item for name in ("global", "install") if name in parser for item in parser.items(name)]
    settings += [(name[4:], value) for name, value in environment.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in settings}


def uv_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """The settings go to uv in variables, not arguments, since an index's address may hold a password."""
    variables = {
        variable: separator.join(settings[name].split())
        for name, variable, separator in _UV_VARIABLES
        if settings.get(name)
    }
    if "UV_EXTRA_INDEX_URL" in variables:
        variables["UV_INDEX_STRATEGY"] = "unsafe-first-match"  # Like pip, uv then tries every index.
    return variables


def run_uv(arguments: Sequence[str], meter: Meter) -> str:
    """Returns what went wrong, or an empty string. The meter is given the name and size of each large download."""
    downloads, said = [], []
    with subprocess.Popen(
        [uv.find_uv_bin(), "--color=never", *arguments],
        env={**uv_variables(pip_settings(os.environ)), **os.environ},
        cwd="/",  # This avoids the settings of whatever project the user is in.
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            if download := _DOWNLOAD_LINE.fullmatch(line):
                downloads.append("{} {} {}".format(*download.groups()))
                meter.detail = ", ".join(downloads)
            else:
                said.append(line)
    return "" if process.returncode == 0 else "".join(said).strip() or f"uv ended with code {process.returncode}"
