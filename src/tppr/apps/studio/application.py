"""The app's routes, behind the secret of its link."""

import hmac
from collections.abc import Callable

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tppr.apps.pages import render
from tppr.apps.routes import MOST_BYTES, limited, prediction_routes
from tppr.apps.studio.home import Home
from tppr.apps.studio.image_routes import image_routes
from tppr.apps.studio.model_routes import model_routes
from tppr.core.errors import TpprError, first_line

_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}


def application(home: Home, secret: str) -> ASGIApp:
    app, prefix = FastAPI(openapi_url=None), f"/{secret}"
    routers = [model_routes(home), prediction_routes(home.answering)]
    if home.kind == "model":
        routers.append(image_routes(home))
    else:
        from tppr.apps.studio.host_routes import federation_routes, site_routes

        routers.append((site_routes if home.kind == "site" else federation_routes)(home))
    for router in routers:
        app.include_router(router, prefix=prefix)

    @app.get(f"{prefix}/", response_class=HTMLResponse)
    def page() -> str:
        return render("app.html")

    def answer(code: int, sentence: Callable[[Exception], str]) -> Callable[..., JSONResponse]:
        return lambda _, error: JSONResponse({"detail": home.reword(sentence(error))}, code)

    for kind in (TpprError, OSError):
        app.add_exception_handler(kind, answer(422, str))
    app.add_exception_handler(RequestValidationError, answer(422, _on_a_bad_value))
    app.add_exception_handler(
        Exception, answer(500, lambda e: f"That failed unexpectedly: {first_line(e)}")
    )
    return _Guard(app, secret)


def _on_a_bad_value(error: Exception) -> str:
    assert isinstance(error, RequestValidationError)
    return f"That cannot be used. {error.errors()[0]['msg']}."


class _Guard:
    """The secret is in the path, and not in a cookie, which every other port here would get too."""

    def __init__(self, app: ASGIApp, secret: str) -> None:
        self._app, self._secret = app, secret.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        if refusal := self._refusal(request):
            code, why = refusal
            return await JSONResponse({"detail": why}, code)(scope, receive, send_guarded)
        # An upload goes straight to the disk, and has a limit of its own.
        return await self._app(
            scope, receive if request.method == "PUT" else limited(receive), send_guarded
        )

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        given = request.scope["path"].split("/")[1].encode(errors="replace")
        if not hmac.compare_digest(given, self._secret):
            return 403, "Open the link that 'tppr app' has printed. Each start makes a new one."
        own = f"http://{request.headers.get('host')}"
        is_here = request.url.hostname in ("127.0.0.1", "localhost")
        is_own = request.headers.get("origin", own) == own
        is_asked = request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        is_opened = request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
        if not (is_here and is_own and (is_asked or is_opened)):
            return 403, "Only the app's own page may use it."
        if request.method != "PUT" and int(request.headers.get("content-length", 0)) > MOST_BYTES:
            return 413, f"A photo may have {MOST_BYTES // 10**6} MB."
        return None
