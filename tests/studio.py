"""`tppr.app` on loopback, with a tiny encoder behind its presets."""

import secrets
import time
from contextlib import contextmanager
from threading import Thread

import httpx
import uvicorn

import tppr
from tppr.apps.studio import launching
from tppr.core.settings_files import Presets


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


class Client(httpx.Client):
    def state(self):
        return self.get("state").json()

    def job(self, path, **body):
        """As it ends."""
        started = self.post(path, json=body)
        assert started.status_code == 200, started.text
        return self.ended(started.json()["id"])

    def ended(self, id):
        def found():
            (job,) = (job for job in self.state()["jobs"] if job["id"] == id)
            return job["state"] not in ("waiting", "running") and job

        return until(found)

    def upload(self, *paths):
        drop = secrets.token_hex(8)
        for path in paths:
            for file in (
                [path] if path.is_file() else filter(lambda f: f.is_file(), path.rglob("*"))
            ):
                name = {"path": str(file.relative_to(path.parent))}
                self.put(f"drops/{drop}", params=name, content=file.read_bytes()).raise_for_status()
        return drop

    def add(self, *paths):
        return self.job(f"drops/{self.upload(*paths)}/add")

    def images(self):
        """By name, once the model has judged them."""
        until(lambda: not self.state()["unjudged"])
        return {image["name"]: image for image in self.get("images").json()["images"]}


@contextmanager
def running(folder, settings, monkeypatch):
    presets = {f"per_method.totals.{key}": value for key, value in settings.items()}
    started, run, read, secret = [], uvicorn.Server.run, Presets.read, secrets.token_urlsafe()
    with monkeypatch.context() as patch:
        patch.setattr(Presets, "read", lambda *given: read(*given) | presets)
        patch.setattr(uvicorn.Server, "run", lambda *given: started.append(given) or run(*given))
        patch.setattr(launching.secrets, "token_urlsafe", lambda _: secret)
        thread = Thread(target=tppr.app, args=[folder], kwargs={"browser": False, "device": "cpu"})
        thread.start()
        until(lambda: started or not thread.is_alive())
        server, (listener,) = started.pop()
        link = "http://{}:{}/{}/".format(*listener.getsockname(), secret)
        try:
            with Client(base_url=link, trust_env=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
