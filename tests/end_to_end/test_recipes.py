"""The recipes of docs/guides/notebooks.md, as they are written there, with the real programs on a worker."""

import re
import shlex
from pathlib import Path

import pytest

from tests.agent.frameworks.environments import BUILT, environment
from tests.screen import Screen

pytestmark = pytest.mark.heavy

MANUAL = Path(__file__).parents[2] / "docs/guides/notebooks.md"
NOTEBOOK = """
import json, sys, urllib.request, websocket
address, token = sys.argv[1:]
assert b"JupyterLab" in urllib.request.urlopen(f"http://{address}/lab?token={token}").read()
kernel = json.load(urllib.request.urlopen(f"http://{address}/api/kernels?token={token}", b"{}"))["id"]
channel = websocket.create_connection(f"ws://{address}/api/kernels/{kernel}/channels?token={token}", 60)
code = "import os, socket; print(socket.gethostname(), os.environ['SKY_NUM_GPUS'], os.environ['SKY_JOB_ID'])"
header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "username": "", "version": "5.3"}
request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
channel.send(json.dumps(request | {"channel": "shell"}))
while (reply := json.loads(channel.recv()))["msg_type"] != "stream":
    pass
print(reply["content"]["text"], end="")
"""


def recipe(program):
    """Returns the manual's command, for the test cluster's worker."""
    [line] = re.findall(rf"^sky ssh lab --gpus 1 .* -- {program} .*", MANUAL.read_text(), re.MULTILINE)
    return ["ssh", "pair", "--host", "right", *shlex.split(line, comments=True)[3:]]


@pytest.fixture
def install(pair):
    """Puts a program on the worker's PATH."""
    right, installed = pair.hosts[1], []

    def install(program):
        script = f'#!/bin/sh\nPATH={program.parent}:$PATH exec {program} "$@"\n'
        installed.append(right.write(f"/usr/local/bin/{program.name}", script, 0o755, user="root"))

    yield install
    for path in installed:
        path.unlink()


def test_jupyter_runs_cells_on_the_jobs_gpu_and_outlives_its_client(pair, laptop, install):
    jupyter = environment("jupyter")
    install(jupyter / "bin/jupyter")
    with Screen(laptop, *recipe("jupyter")) as first:
        job = first.job_id()
        address, token = first.expect(r"http://(127\.0\.0\.1:\d+)/lab\?token=(\w+)\n").groups()
        assert laptop.run([jupyter / "bin/python", "-c", NOTEBOOK, address, token]).stdout == f"right 1 {job}\n"
        first.hang_up()
        first.process.wait(30)
    with Screen(laptop, "attach", "pair", "-L", "8888") as second:
        second.expect(token)
        assert laptop.run([jupyter / "bin/python", "-c", NOTEBOOK, address, token]).stdout == f"right 1 {job}\n"
        second.type("\x03")
        second.expect(r"\(y/\[n\]\)")
        second.type("y\r")
        assert second.exit_code() == 0


def test_ipython_completes_and_is_interrupted(pair, laptop, install):
    install(environment("jupyter") / "bin/ipython")
    with Screen(laptop, "exec", "-it", "pair", "--host", "right", "--", "ipython") as screen:
        screen.expect(r"In ?\[1\]")
        screen.type("long_name = 41; import time; print('sle' + 'eping'); time.sleep(600)\r")
        screen.expect("sleeping")
        screen.type("\x03")
        screen.expect(r"(?s)KeyboardInterrupt.*In ?\[2\]")
        screen.type("long_n\t")
        screen.expect("ame")
        screen.type(" + 1\r")
        screen.expect(r"(?s)42.*In ?\[3\]")
        screen.type("exit\r")
        assert screen.exit_code() == 0


def test_vs_code_serves_the_work_folder_behind_its_password(pair, laptop, install):
    if not (program := BUILT / "code-server/bin/code-server").exists():
        pytest.skip("code-server is not installed. `tests/run --heavy` installs it with micromamba.")
    install(program)
    with Screen(laptop, *recipe("code-server")) as screen:
        job = screen.job_id()
        address = screen.expect(r"listening on (http://127\.0\.0\.1:\d+)")[1]
        settings = laptop.sky("ssh", "pair", "--job", job, "--", "cat ~/.config/code-server/config.yaml").stdout
        password = re.search(r"^password: (\w+)", settings, re.MULTILINE)[1]
        visit = ["curl", "-sSfL", "--cookie", "", "--write-out", "%{url_effective}"]
        assert laptop.run([*visit, address]).stdout.endswith("/login")
        page = laptop.run([*visit, "--data", f"password={password}", f"{address}/login"]).stdout
        assert "vscode-workbench-web-configuration" in page and re.search(r"\?folder=\S*/workdir$", page)
        screen.type("\x03")
        assert screen.exit_code() == 0
