"""Maps the dashboard's URLs to the functions that answer them. Only its own page uses them, so they may change."""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from sky.dashboard import job_routes
from sky.dashboard.actions import Action, Actions, JobId
from sky.dashboard.fleet import Fleet
from sky.dashboard.job_list import JobQuery, job_list
from sky.dashboard.job_routes import JobName, NoQuery
from sky.dashboard.log_pages import LogQuery
from sky.dashboard.overview import overview, unused_hosts
from sky.dashboard.poller import NEEDS_LOGIN
from sky.dashboard.sweep import SweepQuery
from sky.dashboard.timeline import TimelineQuery, timeline
from sky.model.errors import ClusterNotFoundError, InvalidInputError, JobNotFoundError, SkyError
from sky.transport.base import PromptNeededError, may_prompt

STATIC = Path(__file__).parent / "static"
_BODY_LIMIT = 1 << 20
_POLICY = (
    "default-src 'none'; script-src 'self' 'nonce-{nonce}'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_Q = TypeVar("_Q")
Endpoint = Callable[[Request], Awaitable[Response]]


class Routes:
    def __init__(self) -> None:
        self._fleet = Fleet()
        self.actions = Actions(self._fleet)

    def app(self) -> Starlette:
        fleet, jobs = self._fleet, job_routes.JobRoutes(self._fleet)
        one_job = "/api/jobs/{cluster}/{job_id}"
        return Starlette(
            routes=[
                Route("/", self._page),
                Mount("/static", StaticFiles(directory=STATIC)),
                Route("/api/overview", _of_fleet(lambda _: overview(fleet), NoQuery)),
                Route("/api/unused-hosts", _of_fleet(lambda _: unused_hosts(), NoQuery)),
                Route("/api/jobs", _of_fleet(partial(job_list, fleet), JobQuery)),
                Route("/api/timeline", _of_fleet(partial(timeline, fleet), TimelineQuery)),
                Route(one_job, _of_job(jobs.record, NoQuery)),
                Route(f"{one_job}/log", _of_job(jobs.log, LogQuery)),
                Route(f"{one_job}/log/search", _of_job(jobs.search, job_routes.SearchQuery)),
                Route(f"{one_job}/log/download", _of_job(jobs.download_log, job_routes.StreamQuery)),
                Route(f"{one_job}/metrics", _of_job(jobs.metrics, NoQuery)),
                Route(f"{one_job}/files", _of_job(jobs.files, job_routes.FileQuery)),
                Route(f"{one_job}/files/download", _of_job(jobs.download, job_routes.FileQuery)),
                Route(f"{one_job}/ports", _of_job(jobs.ports, NoQuery)),
                Route(f"{one_job}/ports/open", _of_job(jobs.open_port, job_routes.PortQuery)),
                Route(f"{one_job}/ports/close", _of_job(jobs.close_port, job_routes.PortQuery), methods=["POST"]),
                Route("/api/sweeps/{cluster}/{job_id}", _of_job(jobs.sweep, SweepQuery)),
                Route("/api/actions", self._act, methods=["POST"]),
            ]
        )

    def _page(self, _: Request) -> Response:
        self._fleet.warm_up()
        nonce = secrets.token_urlsafe()
        page = (STATIC / "index.html").read_text(encoding="utf-8").replace("{nonce}", nonce)
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY.format(nonce=nonce)})

    async def _act(self, request: Request) -> Response:
        body = b""
        try:
            async for chunk in request.stream():
                if len(body := body + chunk) > _BODY_LIMIT:
                    return _json({"error": "The request is over 1 MiB."}, 413)
        except ClientDisconnect:
            return _json({"error": "The request was cut off."}, 400)
        return await _answer(lambda: self.actions.run(msgspec.json.decode(body, type=Action)))


def _of_fleet(answer: Callable[[_Q], object], query: type[_Q]) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return await _answer(lambda: answer(_query(request, query)))

    return endpoint


def _of_job(answer: Callable[[JobName, _Q], object], query: type[_Q]) -> Endpoint:
    def call(request: Request) -> object:
        job_id = msgspec.convert(request.path_params["job_id"], JobId, strict=False)
        return answer(JobName(request.path_params["cluster"], job_id), _query(request, query))

    async def endpoint(request: Request) -> Response:
        return await _answer(partial(call, request))

    return endpoint


def _query(request: Request, kind: type[_Q]) -> _Q:
    return msgspec.convert(dict(request.query_params), kind, strict=False)


async def _answer(work: Callable[[], object]) -> Response:
    """Gives the work a thread outside the shared pool, which requests to a host that is down could fill."""

    def respond() -> Response:
        may_prompt.set(False)
        try:
            result = work()
        except (ClusterNotFoundError, JobNotFoundError) as error:
            return _json({"error": str(error)}, 404)
        except (InvalidInputError, msgspec.DecodeError, UnicodeError) as error:
            return _json({"error": str(error)}, 400)
        except (SkyError, OSError) as error:
            return _json({"error": str(error)}, 503)
        except PromptNeededError:
            return _json({"error": NEEDS_LOGIN}, 503)
        return result if isinstance(result, Response) else _json(result)

    return await to_thread.run_sync(respond, limiter=CapacityLimiter(1))


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
