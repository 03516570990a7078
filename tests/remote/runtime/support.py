"""Made-up facts for pure functions, and a way to call the runtime's functions on a client of the bed."""

import json

import msgspec

from sky.model.host_facts import HostFacts, HostPython
from sky.model.reporter import Reporter

HEALTHY = HostFacts(
    name="gpu1",
    user="ada",
    home="/home/ada",
    hostname="gpu1",
    root="/home/ada/.local/share/sky",
    system="Linux",
    machine="x86_64",
    glibc=(2, 35),
    addresses=("10.0.0.2",),
    cpus=8,
    memory_gib=32,
    free_disk_gib=100,
    pythons=(HostPython("/usr/bin/python3.11", (3, 11, 2)),),
)


class Steps(Reporter):
    """Passes the title of each step and meter to a function."""

    def __init__(self, listen):
        self.step = listen


PRELUDE = """
import sys, msgspec
from sky.remote.runtime.install import probe_gpus
from sky.remote.runtime.install import choose_python, install_runtime
from sky.remote.runtime.survey import survey
from sky.model.errors import SkyError
from sky.model.cluster import Login
from sky.transport.connect import connect
from sky.model.reporter import Reporter

def answer(value):
    print(msgspec.json.encode(value).decode())

def install(host, root=None):
    transport = connect(Login(host))
    facts, steps, reporter = survey(transport, root), [], Reporter()
    reporter.step = steps.append
    return install_runtime(transport, facts, choose_python([facts]), reporter), steps
"""


def facts_with(**changes):
    return msgspec.structs.replace(HEALTHY, **changes)


def ask(client, code):
    """What `code`, run on the client, passes to answer()."""
    return json.loads(client.python(PRELUDE + code).stdout)


def survey_from(client, host, root=None):
    answer = ask(client, f"answer(survey(connect(Login({host.name!r})), {root!r}))")
    return msgspec.convert(answer, HostFacts)


def mount_tmpfs(host, folder, options):
    host.run(["mkdir", folder])
    host.run(["mount", "-t", "tmpfs", "-o", f"mode=1777,{options}", "tmpfs", folder], user="root")
