"""Streams a file from a host to the browser, which saves it and never shows it as a page."""

import logging
from contextlib import ExitStack
from urllib.parse import quote

from anyio import CapacityLimiter, to_thread
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from sky.model.errors import SkyError
from sky.operations.jobs.work_folder import Download
from sky.transport.base import may_prompt

log = logging.getLogger(__name__)


class _DownloadResponse(StreamingResponse):
    connection: ExitStack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        may_prompt.set(False)
        try:
            await super().__call__(scope, receive, send)
        except (SkyError, OSError) as error:  # The connection is dropped, so the browser reports a failure.
            log.error("A download failed. %s", error)
        finally:
            await to_thread.run_sync(self.connection.close, limiter=CapacityLimiter(1))


def download_response(download: Download, connection: ExitStack) -> Response:
    """The connection is closed when the download ends, or when the browser abandons it."""
    name = quote(download.name.decode(errors="replace"), safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    if download.size is not None:
        headers["Content-Length"] = str(download.size)
    response = _DownloadResponse(download.chunks, headers=headers, media_type="application/octet-stream")
    response.connection = connection
    return response
