"""Runs `sky dashboard` on a test client, and a real Chromium in that client's network."""

import os
import shlex
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
WIDE, NARROW = {"width": 1360, "height": 860}, {"width": 390, "height": 800}
PATIENCE_MS = 40_000

expect.set_options(timeout=PATIENCE_MS)


class Dashboard:
    def __init__(self, client, *flags, **options):
        self.process = client.sky_popen("dashboard", *flags, **options)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        self.port, self.token = urlsplit(self.address).port, self.address.partition("token=")[2]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.interrupt()

    def link(self, view):
        return f"{self.address}#{view}"

    def interrupt(self):
        """Sends Ctrl-C, and returns the exit code and what was printed since the address."""
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGINT)
            self._output = self.process.communicate(timeout=30)
        return self.process.returncode, *self._output


@contextmanager
def chromium_on(client):
    """Yields a browser whose loopback is the client's, and which has no route out."""
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        inside = client.popen(["sh", "-c", "echo; exec cat"], stdin=-1)
        inside.stdout.readline()
        launcher = Path(folder, "chromium")
        launcher.write_text(f'#!/bin/sh\nexec nsenter --net=/proc/{inside.pid}/ns/net {shlex.quote(CHROMIUM)} "$@"\n')
        launcher.chmod(0o755)
        try:
            browser = playwright.chromium.launch(executable_path=launcher, args=FLAGS, env=dict(os.environ))
        finally:
            inside.communicate()
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def new_page(browser, **options):
    """Yields a page in a new profile. It fails if a script throws, or the page breaks its own security policy."""
    with browser.new_context(**({"viewport": WIDE, "locale": "en-US"} | options)) as context:
        context.set_default_timeout(PATIENCE_MS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        try:
            yield page
        finally:
            # The browser logs each refused request, which a view reports in its own way.
            thrown = [error for error in errors if not error.startswith("Failed to load resource")]
            assert not thrown, thrown
