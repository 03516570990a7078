"""Serves the dashboard on loopback until it is interrupted, and opens it in a browser."""

import gc
import html
import logging
import os
import secrets
import signal
import socket
import sys
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import uvicorn

from sky.dashboard.guard import Guard
from sky.dashboard.routes import Routes
from sky.model.errors import SkyError
from sky.model.reporter import Reporter
from sky.state import home

_ADDRESS = "127.0.0.1"
_ALLOCATIONS_PER_COLLECTION = 50_000  # With Python's default, collections dominate a listing of 100,000 jobs.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(port: int | None, announce: Callable[[str], None], reporter: Reporter, *, opens_browser: bool) -> None:
    """Passes the page's address to `announce` once it takes connections, and returns on a signal to stop."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    gc.enable()
    token, routes = secrets.token_urlsafe(32), Routes()
    # An access log would hold the token.
    config = uvicorn.Config(
        Guard(routes.app(), token),
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=30,
    )
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)  # Anyone on the machine can send a malformed request.
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(port))
        address = f"http://{_ADDRESS}:{listener.getsockname()[1]}/?token={token}"
        # The server has a thread of its own, so that stopping never waits for a request to a host that is down.
        threading.Thread(target=uvicorn.Server(config).run, args=([listener],), daemon=True).start()
        with suppress(KeyboardInterrupt):
            for number in _STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores that one.
                    signal.signal(number, signal.default_int_handler)
            announce(address)
            if opens_browser and _has_desktop():
                link = stack.enter_context(_private_link(address))
                threading.Thread(target=webbrowser.open, args=(link,), daemon=True).start()
            while True:
                threading.Event().wait(0.2)  # Python handles a signal that another thread received only on waking.
    for action in routes.actions.under_way:
        reporter.warn(f"This was interrupted, and running it again finishes it: {action}")


def _listen(port: int | None) -> socket.socket:
    # On a well-known port, another user could serve a page between runs, and leave a script that reads the token.
    try:
        listener = socket.create_server((_ADDRESS, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise SkyError(f"Cannot listen on port {port}: {cause}. Give another --port, or leave it out.") from None
    # Connections inherit this. Without it, each reply on a reused connection waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _has_desktop() -> bool:
    """Without a desktop, `webbrowser` would start a text browser on this terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


@contextmanager
def _private_link(address: str) -> Iterator[str]:
    """Yields the URL of a private file that leads to the address, since any user can read a browser's arguments."""
    with tempfile.NamedTemporaryFile("w", dir=home.folder(), prefix="dashboard-", suffix=".html") as file:
        target = html.escape(address)
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={target}"><a href="{target}">sky</a>\n')
        file.flush()
        yield Path(file.name).as_uri()
