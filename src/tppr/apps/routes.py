"""The HTTP interface of `serve`, and the limits that guard it."""

import asyncio
import hmac
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Annotated, Any

import torch
from fastapi import APIRouter, FastAPI, HTTPException, Query, Request, Response, UploadFile
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException as StarletteException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tppr.apps.pages import render
from tppr.core.errors import TpprError
from tppr.core.text import storable
from tppr.model.inference.description import info_as_json
from tppr.model.inference.loaded import Model
from tppr.model.inference.prediction import Prediction

MOST_BYTES = 100 * 10**6
MOST_FILES = 100
MOST_WAITING = 64
"""Requests for predictions, from their first byte to their answer."""

_SECONDS_TO_UPLOAD = 120
_OPEN_ROUTES = ("/", "/health", "/openapi.json")


class _FewFiles(APIRoute):
    """Starlette stops reading at a thousand files, and would call that a bad request."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def counted(request: Request) -> Response:
            try:
                await request.form(max_files=MOST_FILES)
            except StarletteException as error:
                if not error.detail.startswith("Too many"):
                    raise
                raise HTTPException(413, f"A request may have {MOST_FILES} files.") from error
            return await handle(request)

        return counted


def prediction_routes(current: Callable[[], Model]) -> APIRouter:
    router = APIRouter(route_class=_FewFiles)
    workers = ThreadPoolExecutor(torch.get_num_threads(), "tppr-request")

    refusals = {code: {"description": why} for code, why in _REFUSALS.items()}

    @router.post("/predict", response_model=list[Prediction], responses=refusals)
    async def predict(
        file: list[UploadFile], top: Annotated[int, Query(ge=1)] = 1, heat_maps: bool = False
    ) -> JSONResponse:
        """The likeliest classes of each image, best first. A heat map comes as a data URL."""
        names = [storable(upload.filename or "") for upload in file]
        contents = (upload.file.read() for upload in file)  # read in the worker's thread
        work = workers.submit(
            lambda: current().predict(list(contents), top=top, names=names, heat_maps=heat_maps)
        )
        try:
            return JSONResponse([found.as_json() for found in await asyncio.wrap_future(work)])
        except TpprError as error:
            raise HTTPException(422, str(error)) from error

    return router


def application(current: Callable[[], Model], token: str | None, host: str) -> FastAPI:
    # The usual pages of documentation would load scripts from another host.
    app = FastAPI(title="tppr", version=version("tppr"), docs_url=None, redoc_url=None)
    app.add_middleware(_Gate, token=token, host=host)
    app.include_router(prediction_routes(current))

    @app.get("/model")
    async def model() -> dict[str, Any]:
        """As `tppr info --format json`."""
        return info_as_json(current().info)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    def page() -> str:
        return render("try.html", needs_token=token is not None, maps=current().has_heat_maps)

    return app


_REFUSALS: dict[int | str, str] = {
    401: "Send the token as 'Authorization: Bearer …'.",
    403: "Without a token, this server answers only as localhost.",
    408: f"A request has {_SECONDS_TO_UPLOAD} seconds to arrive.",
    413: f"A request may have {MOST_BYTES // 10**6} MB.",
    429: "Too many requests are waiting. Try again shortly.",
}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class _Gate:
    """Refuses a request before its body is read, where that can be done."""

    def __init__(self, app: ASGIApp, token: str | None, host: str) -> None:
        self._app, self._token, self._waiting = app, token, 0
        self._hosts = {host.lower(), "localhost", "127.0.0.1", "::1"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope)
        if code := self._refusal(request):
            refusal = JSONResponse({"detail": _REFUSALS[code]}, code, _ADVICE.get(code))
            return await refusal(scope, receive, send)
        queues = request.method == "POST"
        self._waiting += queues
        try:
            await self._app(scope, limited(receive), send)
        finally:
            self._waiting -= queues

    def _refusal(self, request: Request) -> int | None:
        if self._token is None:
            # A web page could otherwise reach loopback under a DNS name of its own.
            if request.url.hostname not in self._hosts:
                return 403
        elif request.scope["path"] not in _OPEN_ROUTES:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), self._token.encode())
            if scheme.lower() != "bearer" or not right:
                return 401
        if int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return 413
        return 429 if request.method == "POST" and self._waiting >= MOST_WAITING else None


def limited(receive: Receive) -> Receive:
    """A body in chunks states no length, and one that stalls would keep its place in the queue."""
    room, deadline = MOST_BYTES, asyncio.get_running_loop().time() + _SECONDS_TO_UPLOAD

    async def counted() -> Message:
        nonlocal room
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError as error:
            raise HTTPException(408, _REFUSALS[408]) from error
        if (room := room - len(message.get("body", b""))) < 0:
            raise HTTPException(413, _REFUSALS[413])
        return message

    return counted
