"""The collector's routes: reports from nodes, and pages, JSON and CSV for viewers."""

import asyncio
import contextlib
import importlib.util
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
import structlog
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, RedirectResponse, Response
from starlette.routing import Route

from slurmrecover.config import schema as config
from slurmrecover.fleet import exports, html, pages
from slurmrecover.fleet.access import Access, Caller, Role
from slurmrecover.fleet.page import Page
from slurmrecover.fleet.pages import jobs
from slurmrecover.fleet.selection import QueryError, Selection, whole_number
from slurmrecover.fleet.store import retention
from slurmrecover.fleet.store.database import Database, DatabaseError
from slurmrecover.fleet.store.intake import Intake, Pace
from slurmrecover.fleet.tasks import slurm
from slurmrecover.fleet.tasks.webhook import Webhook
from slurmrecover.protocol import fleet as fleet_wire

API = "/api/v1"
_BODY_SECONDS = 10.0
_SECONDS_BETWEEN_PRUNINGS = 900.0
_PAGES_AT_ONCE = 4
_HEADERS = {
    # Plotly styles its charts inline.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_log = structlog.get_logger()
_decoder = msgspec.json.Decoder(fleet_wire.Report)


class Duties(NamedTuple):
    """What the collector does beside answering."""

    keep: retention.Retention
    webhook: config.Webhook
    slurm: config.Slurm
    slurm_interval: float  # 0 for never


def application(database: Database, access: Access, duties: Duties) -> Starlette:
    server = _Server(database, access, duties)
    routes = [
        Route(fleet_wire.REPORTS, server.take_report, methods=["POST"]),
        Route(fleet_wire.STORIES + "/{job}", server.tell_story),
        Route("/static/{name}", server.send_file),
    ]
    for path, build in pages.ROUTES.items():
        routes += [
            Route(each, partial(server.show, build)) for each in (path, API + path.replace("/", "/now", path == "/"))
        ]
    handlers: dict[type[Exception], Callable[[Request, Exception], Awaitable[Response]]] = dict.fromkeys(
        (HTTPException, QueryError, DatabaseError), _refuse
    )
    return Starlette(routes=routes, lifespan=server.running, exception_handlers=handlers)


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, _HEADERS | (headers or {}), "application/json")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, text, headers = error.status_code, error.detail, dict(error.headers or {})
    elif isinstance(error, QueryError):
        status, text, headers = error.status, str(error), {}
    else:
        _log.error(str(error))
        status, text, headers = 503, "The database cannot be used just now; the collector's log says why.", {}
    if request.url.path.startswith(API):
        return _json({"error": text}, status, headers | {"Connection": "close"})
    return Response(html.error(status, text), status, _HEADERS | headers, "text/html")


class _Server:
    def __init__(self, database: Database, access: Access, duties: Duties) -> None:
        self._database, self._access, self._duties = database, access, duties
        self._webhook = Webhook(database, duties.webhook) if duties.webhook.is_on else None
        self._intake, self._pace = Intake(database, self._webhook.choose if self._webhook else None), Pace()
        self._readers = anyio.CapacityLimiter(_PAGES_AT_ONCE)
        self._files = {each.name: each for each in Path(__file__).with_name("static").iterdir()}
        if (plotly := importlib.util.find_spec("plotly")) and plotly.origin:
            self._files["plotly.js"] = Path(plotly.origin).with_name("package_data") / "plotly.min.js"

    @contextlib.asynccontextmanager
    async def running(self, _: Starlette) -> AsyncIterator[None]:
        work, duties = [self._intake.run(), self._prune()], self._duties
        work += [self._webhook.run()] if self._webhook else []
        work += [slurm.watch(self._database, duties.slurm, duties.slurm_interval)] if duties.slurm_interval else []
        chores = [asyncio.create_task(each) for each in work]
        yield
        for chore in chores:
            chore.cancel()

    async def _prune(self) -> None:
        while True:
            try:
                await asyncio.to_thread(retention.prune, self._database, self._duties.keep, time.time())
            except DatabaseError as error:
                _log.error(str(error))
            await asyncio.sleep(_SECONDS_BETWEEN_PRUNINGS)

    async def _admit(self, request: Request, *roles: Role) -> Caller:
        return await self._access.admit(request, partial(_body_of, request), *roles)

    def _keep_pace(self, *sender: str) -> None:
        if delay := self._pace.delay(sender):
            raise HTTPException(
                429, "A node or a user may send one request a second.", {"Retry-After": str(math.ceil(delay))}
            )

    async def take_report(self, request: Request) -> Response:
        if (caller := await self._admit(request, "node")).role == "node":
            self._keep_pace("reports", caller.name)
        if not request.headers.get("Content-Type", "").startswith("application/json"):
            raise HTTPException(415, "A report must be application/json.")
        try:
            report = _decoder.decode(body := await _body_of(request))
        except (ValueError, RecursionError) as error:
            raise HTTPException(400, f"This is not a valid report of version {fleet_wire.VERSION}: {error}.") from None
        if not report.node.isprintable():
            raise HTTPException(400, "A node's name must not contain control characters.")
        if caller.role == "admin":
            self._keep_pace("reports", report.node)
        elif caller.name != report.node:
            raise HTTPException(403, f"That is the token of {caller.name}, which can report only as itself.")
        receipt = await self._intake.store(report, len(body))
        return _json(msgspec.structs.replace(receipt, webhook=self._webhook.offer if self._webhook else ""))

    async def tell_story(self, request: Request) -> Response:
        if (caller := await self._admit(request, "viewer", "node", "user")).role in ("node", "user"):
            self._keep_pace("stories", *caller)
        uid = caller.name if caller.role == "user" else request.query_params.get("uid")
        job, owner = request.path_params["job"], None if uid is None else whole_number("uid", uid)

        def read() -> object:
            with self._database.reading() as connection:
                return jobs.history(connection, job, owner)

        return _json(await anyio.to_thread.run_sync(read, limiter=self._readers))

    async def show(self, build: Callable[..., Page], request: Request) -> Response:
        await self._admit(request, "viewer")
        return await anyio.to_thread.run_sync(self._render, build, request, limiter=self._readers)

    def _render(self, build: Callable[..., Page], request: Request) -> Response:
        query, is_api = dict(request.query_params), request.url.path.startswith(API)
        with self._database.reading() as connection:
            selection = Selection(connection, query, time.time(), is_whole="csv" in query or is_api)
            page = pages.labelled(build(selection, **request.path_params), selection)
            if "csv" in query:
                name, text = exports.as_csv(page, query["csv"])
                saving = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
                return Response(text, headers=_HEADERS | saving, media_type="text/csv")
            if is_api and "text" in query:
                lines = exports.as_lines(page, selection.limit)
                return Response("\n".join(lines), headers=_HEADERS, media_type="text/plain")
            if is_api:
                return _json(exports.as_plain_data(page, selection))
            if page.redirect:
                return RedirectResponse(page.redirect)
            return Response(html.render(page, selection), headers=_HEADERS, media_type="text/html")

    async def send_file(self, request: Request) -> Response:
        if (path := self._files.get(request.path_params["name"])) is None:
            raise HTTPException(404)
        return FileResponse(path, headers={"Cache-Control": "max-age=3600"})


async def _body_of(request: Request) -> bytes:
    """It is read once, though MUNGE's check and the report both need it."""
    if not hasattr(request.state, "body"):
        try:
            request.state.body = bytes(await asyncio.wait_for(_read_body(request), _BODY_SECONDS))
        except (asyncio.TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"A report must arrive within {_BODY_SECONDS:g} s.") from None
    body: bytes = request.state.body
    return body


async def _read_body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"A report may have at most {fleet_wire.MAX_BYTES} bytes.")
    if int(request.headers.get("Content-Length", 0)) > fleet_wire.MAX_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > fleet_wire.MAX_BYTES:
            raise too_large
    return body
