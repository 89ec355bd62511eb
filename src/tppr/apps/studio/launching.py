"""Start the web app."""

import logging
import secrets
import webbrowser
from importlib.util import find_spec
from pathlib import Path
from threading import Thread

from tppr.apps.serving import listening, require_extra, run_server
from tppr.core.errors import TpprError
from tppr.storage.files import StrPath, exclusive, write_atomically
from tppr.storage.model_folder import find_card

logger = logging.getLogger(__name__)


def app(folder: StrPath, *, port: int = 0, browser: bool = True, device: str = "auto") -> None:
    """Serve the web app of a model's, a site's or a federation's folder, until stopped.

    A model that is not there yet is taught in it. It listens on loopback, and logs its secret link.
    """
    require_extra()
    from tppr.apps.studio.application import application
    from tppr.apps.studio.home import Home, kind_of, workspace_of

    path, secret = Path(folder).resolve(), secrets.token_urlsafe(24)
    if kind_of(path) == "model":
        find_card(path)  # refuses a folder of anything else
    elif not find_spec("flwr"):
        raise TpprError("This needs the flower extra. In tppr's folder: pip install '.[flower]'")
    logging.getLogger("tppr").setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    with listening("127.0.0.1", port) as listener, exclusive(work := workspace_of(path), path):
        work.chmod(0o700)
        link, home = f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/", Home(path, device)
        with home.at_work():
            routes = application(home, secret)
            logger.info("Open this link, and keep it to yourself. Stop with Ctrl-C.\n%s", link)
            if browser:
                _open_in_browser(link, home.scratch / "open.html")
            run_server(routes, listener)


def _open_in_browser(link: str, file: Path) -> None:
    """Through a private file, since every user of a computer can see a program's arguments."""
    page = f'<!doctype html><meta http-equiv="refresh" content="0;url={link}"><title>tppr</title>'
    write_atomically(file, page.encode(), private=True)
    Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()
