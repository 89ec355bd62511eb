"""Serve a model over HTTP, and take up its new versions."""

import logging
import os
import socket
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import TYPE_CHECKING

from tppr.core.addresses import is_loopback
from tppr.core.errors import TpprError, first_line
from tppr.model.inference.loaded import Model
from tppr.model.inference.predictor import Predictor
from tppr.storage.files import StrPath
from tppr.storage.model_folder import verify

if TYPE_CHECKING:
    from starlette.types import ASGIApp

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "TPPR_TOKEN"
MOST_PIXELS = 50 * 10**6
"""To decode for one request. A JPEG is decoded at down to an eighth of its side."""
_SECONDS_BETWEEN_LOOKS = 1.0


class Newest:
    """The last whole version of a model folder. A request keeps the one that it began with."""

    def __init__(self, folder: Path, load: Callable[[Predictor | None], Predictor]) -> None:
        self._folder, self._load = folder, load
        self._seen = self._stamp()
        self.predictor = load(None)
        self.model = Model(self.predictor, MOST_PIXELS)

    def follow(self, stopped: Event) -> None:
        while not stopped.wait(_SECONDS_BETWEEN_LOOKS):
            self.refresh()

    def refresh(self) -> None:
        if (stamp := self._stamp()) == self._seen:
            return
        self._seen = stamp
        try:
            predictor = self._load(self.predictor)
            verify(predictor.folder, predictor.card)
            self.predictor, self.model = predictor, Model(predictor, MOST_PIXELS)
            logger.info("Took up a new version, of %d classes.", len(self.model.info.classes))
        except Exception as error:  # whatever is wrong with it, the old one still works
            logger.warning("Keeping the version that was loaded. %s", first_line(error))

    def _stamp(self) -> object:
        """Of every file, since a copy into the folder may bring the card before the rest."""
        try:
            found = ((file.name, file.stat()) for file in self._folder.iterdir())
            return {name: (stat.st_mtime_ns, stat.st_size, stat.st_ino) for name, stat in found}
        except OSError:
            return None


def serve(
    model: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token: str | None = None,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
) -> None:
    """Answer requests until stopped. `token`, or else TPPR_TOKEN, is needed beyond loopback."""
    require_extra()
    from tppr.apps.routes import application

    token = (token or os.environ.get(TOKEN_VARIABLE, "")).strip() or None
    if token is None and not is_loopback(host):
        raise TpprError(
            f"On '{host}' other hosts could use the model. Set {TOKEN_VARIABLE} to a long secret, "
            "which they must send as 'Authorization: Bearer …'."
        )
    with listening(host, port) as listener:
        newest = Newest(
            Path(model), lambda last: Predictor(model, backbone, device, None, threshold, last)
        )
        stopped = Event()
        follower = Thread(target=newest.follow, args=(stopped,))
        follower.start()
        try:
            in_url = f"[{host}]" if ":" in host else host
            logger.info("Serving at http://%s:%d", in_url, listener.getsockname()[1])
            run_server(application(lambda: newest.model, token, host), listener)
        finally:
            stopped.set()
            follower.join()


def require_extra() -> None:
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise TpprError("This needs the serve extra. In tppr's folder: pip install '.[serve]'")


def run_server(app: "ASGIApp", listener: socket.socket) -> None:
    import uvicorn

    # With a `log_config`, uvicorn would close every log handler of the calling program.
    config = uvicorn.Config(app, log_config=None, log_level="warning", ws="none")
    uvicorn.Server(config).run([listener])


def listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise TpprError(f"Cannot listen on {host}, port {port}: {first_line(error)}.") from error
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
