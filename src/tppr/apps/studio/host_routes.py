"""Routes for the folders of a federation across hosts: a site's, and the operator's."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tppr.apps.studio.home import Home
from tppr.apps.studio.model_routes import Naming
from tppr.apps.studio.teaching import Choices
from tppr.apps.studio.worker import Job
from tppr.core.progress import Listener
from tppr.deployment.flower import hosting, superlink, supernode
from tppr.deployment.operator import evaluation, lessons
from tppr.deployment.operator.coordinator import Coordinator, Rules
from tppr.deployment.operator.folder import FederationFolder
from tppr.deployment.protocol.membership import Request
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.status import status

_LINES_SHOWN = 200


class Asking(BaseModel):
    text: Annotated[str, Field(max_length=2**16)]
    """That of a site's request.json."""

    @property
    def request(self) -> Request:
        return Request.from_json(self.text, "That file")


class Share(BaseModel):
    miss_at_most: float


def site_routes(home: Home) -> APIRouter:
    router, folder = APIRouter(), SiteFolder(home.folder)

    @router.get("/site")
    def site() -> dict[str, Any]:
        sent = deque[str](maxlen=_LINES_SHOWN)
        with (
            suppress(FileNotFoundError),
            folder.sent_log.open(encoding="utf-8", errors="replace") as log,
        ):
            sent.extend(log)
        return {
            "name": folder.request.name,
            "fingerprint": folder.request.fingerprint,
            "address": folder.invitation.address,
            "connection": supernode.connection(folder),
            "sent": [line.strip() for line in reversed(sent)],
        }

    @router.post("/site/look")
    def look() -> Job:
        def work(listener: Listener) -> dict[str, Any]:
            return asdict(status(folder, supernode.connection(folder), listener))

        return home.worker.submit("look", "Looking through the images", work, can_stop=True)

    return router


def federation_routes(home: Home) -> APIRouter:
    router, folder = APIRouter(), FederationFolder(home.folder)

    def with_sites(kind: str, title: str, work: Callable[[Coordinator], Any]) -> Job:
        def coordinated(_: Listener) -> Any:
            with superlink.coordinating(folder, Rules()) as coordinator:
                return (result := work(coordinator)) and asdict(result)

        return home.worker.submit(kind, title, coordinated)

    @router.get("/federation")
    def federation() -> dict[str, Any]:
        return {
            "address": folder.invitation.address,
            "fingerprint": folder.invitation.fingerprint,
            "invitation": folder.invitation.to_json().decode(),
            "running": hosting.is_running(folder),
            "sites": list(map(asdict, hosting.list_sites(folder))),
        }

    @router.post("/federation/read-request")
    def read_request(given: Asking) -> dict[str, str]:
        return {"name": given.request.name, "fingerprint": given.request.fingerprint}

    @router.post("/federation/admit")
    def admit(given: Asking) -> None:
        hosting.admit(folder, given.request)

    @router.post("/federation/revoke")
    def revoke(given: Naming) -> None:
        for name in given.names:
            hosting.revoke(folder, name)

    @router.post("/federation/learn")
    def learn(given: Choices) -> Job:
        settings = {"device": home.device} | ({} if home.card else given.for_new_model())
        return with_sites(
            "teach", "Teaching at the sites", lambda c: lessons.learn(home.model, c, settings)
        )

    @router.post("/federation/evaluate")
    def evaluate() -> Job:
        return with_sites(
            "evaluate", "Evaluating at the sites", lambda c: evaluation.evaluate(home.model, c)
        )

    @router.post("/federation/threshold")
    def threshold(given: Share) -> Job:
        def work(coordinator: Coordinator) -> object:
            return evaluation.threshold(home.model, coordinator, given.miss_at_most)

        return with_sites("threshold", "Setting the operating point", work)

    return router
