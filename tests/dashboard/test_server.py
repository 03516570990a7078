"""The real `sky dashboard` command with no clusters: who may use it, and how it starts and stops."""

import http.client
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import zipfile
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from sky.dashboard.routes import STATIC, Routes
from tests.bed import wait_for
from tests.bed.bed import CHECKOUT

SKY = [sys.executable, "-m", "sky"]
ROUTES = [route.path.format(cluster="lab", job_id=1) for route in Routes().app().routes if route.path != "/static"]
STOP = json.dumps({"action": "stop", "cluster": "lab", "cluster_id": "1"})


@contextmanager
def running(home, *flags, **variables):
    environment = os.environ | {"SKY_HOME": str(home)} | variables
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*SKY, "dashboard", *flags], **options) as process:
        try:
            address = process.stdout.readline().strip()
            port, token = urlsplit(address).port, address.partition("token=")[2]
            yield SimpleNamespace(process=process, address=address, port=port, token=token)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("home"), "--no-open", "--port", "0") as started:
        yield started


def ask(server, path, body=None, *, token=True, **headers):
    if token:
        headers["Authorization"] = f"Bearer {server.token if token is True else token}"
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers)
        response = connection.getresponse()
        return SimpleNamespace(status=response.status, headers=response.headers, text=response.read().decode())


def test_the_printed_address_alone_gives_the_page_and_sets_no_cookie(server):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{43}", server.address)
    page = ask(server, f"/?token={server.token}", token=None)
    assert page.status == 200 and "<title>sky</title>" in page.text
    assert "set-cookie" not in page.headers and server.token not in page.text
    assert page.headers["referrer-policy"] == "no-referrer"
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_needs_the_token_the_host_and_the_origin(server, path):
    for body in (None, STOP):
        for token in (None, "wrong", server.token[:-1], server.token + "x", "é"):
            assert ask(server, path, body, token=token).status == 401
        assert ask(server, path, body, token=None, Cookie=f"token={server.token}").status == 401
        for host in ("evil.test", f"evil.test:{server.port}", "localhost.evil.test", "127.0.0.1@evil.test", ""):
            assert ask(server, path, body, Host=host).status == 403
        for origin in ("http://evil.test", "null", f"http://127.0.0.1:{server.port + 1}", "http://127.0.0.1", ""):
            assert ask(server, path, body, Origin=origin).status == 403


@pytest.mark.parametrize("host", ["localhost:9999", "127.0.0.1:1", "[::1]:8000", "localhost"])
def test_a_tunnel_may_use_another_name_and_port_of_loopback(server, host):
    assert ask(server, "/api/overview", Host=host, Origin=f"http://{host}").status == 200


@pytest.mark.parametrize("path", ["../guard.py", "%2e%2e/guard.py", "..%2f..%2f__init__.py", "../api/overview", "%00"])
def test_only_the_static_files_are_public(server, path):
    assert ask(server, "/static/main.js", token=None).status == 200
    assert ask(server, f"/static/{path}", token=None).status == 404


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/api/jobs?page=0", None, 400),
        ("/api/jobs?sort=colour", None, 400),
        ("/api/jobs?q=" + "x" * 201, None, 400),
        ("/api/timeline?hours=nan", None, 400),
        ("/api/jobs/lab/one", None, 400),
        ("/api/jobs/lab/" + "9" * 30, None, 400),
        ("/api/jobs/lab/1", None, 404),
        ("/api/jobs/%ff%00/1", None, 404),
        ("/api/sweeps/~managed/1", None, 404),
        ("/api/actions", "{", 400),
        ("/api/actions", b'{"action": "\xff"}', 400),
        ("/api/actions", '{"action": "format"}', 400),
        ("/api/actions", STOP, 404),
        ("/api/actions", " " * (2**20 + 1), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_message(server, path, body, status):
    response = ask(server, path, body)
    assert response.status == status and json.loads(response.text)["error"]


def test_it_listens_on_loopback_alone(server):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.port))


def test_a_port_in_use_is_refused_in_one_line(server, tmp_path):
    with running(tmp_path, "--no-open", "--port", str(server.port)) as second:
        assert second.process.wait(60) == 1 and second.address == ""
        [line] = second.process.stderr.read().splitlines()
    assert f"port {server.port}: Address already in use" in line and "--port" in line


def test_with_no_port_given_two_can_run_and_a_signal_ends_each_quietly(tmp_path):
    with running(tmp_path, "--no-open") as first, running(tmp_path, "--no-open") as second:
        assert first.port != second.port and ask(second, "/", token=first.token).status == 401
        for server, number in ((first, signal.SIGINT), (second, signal.SIGTERM)):
            with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
                unfinished.sendall(b"GET / HTTP/1.1\r\n")
                assert ask(server, "/api/overview").status == 200
                server.process.send_signal(number)
                output, errors = server.process.communicate(timeout=30)
            assert (server.process.returncode, output, errors.count("\n")) == (0, "", 1)
            assert server.token not in errors


def test_the_browser_is_given_a_private_file_and_never_the_token(tmp_path):
    browser, seen = tmp_path / "browser", tmp_path / "seen"
    browser.write_text(f'#!/bin/sh\n{{ echo "$@"; env; }} > {seen}.new; mv {seen}.new {seen}\n')
    browser.chmod(0o755)
    with running(tmp_path / "home", "--port", "0", BROWSER=str(browser)) as server:
        wait_for(seen.exists)
        assert server.token not in seen.read_text()
        link = Path(urlsplit(seen.read_text().splitlines()[0]).path)
        assert server.address in link.read_text() and stat.S_IMODE(link.stat().st_mode) == 0o600
        server.process.send_signal(signal.SIGINT)
        server.process.wait(30)
    assert not link.exists()


def test_other_commands_load_no_web_server(tmp_path):
    code = (
        "import sys, sky.api; from sky.cli.commands import sky; sky.main(['--help'], standalone_mode=False)\n"
        "print([name for name in sys.modules if name.startswith(('starlette', 'uvicorn', 'anyio', 'sky.dashboard'))])"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "dashboard " in output and output.endswith("[]\n")


def test_the_wheel_holds_every_static_file_and_licence(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=CHECKOUT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    files = {f"sky/dashboard/static/{path.relative_to(STATIC)}" for path in STATIC.rglob("*") if path.is_file()}
    licences = {f"sky/dashboard/static/vendor/{name}/LICENSE" for name in ("preact", "htm", "uplot")}
    assert licences <= files <= packed
