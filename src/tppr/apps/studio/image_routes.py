"""Routes for a model's own folder: images come in, are labelled and taught, and go."""

import hashlib
from contextlib import ExitStack
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from tppr.apps.pages import as_jpeg
from tppr.apps.studio import teaching
from tppr.apps.studio.collection import Item
from tppr.apps.studio.home import Home
from tppr.apps.studio.intake import take_in
from tppr.apps.studio.teaching import Choices, Name
from tppr.apps.studio.worker import Job
from tppr.core.errors import TpprError
from tppr.core.label_sets import combination, labels_of
from tppr.core.progress import Listener
from tppr.data.decoding import Framing, require_picture
from tppr.data.names import ClassIndex, name_key, tidy
from tppr.data.read_options import read_options
from tppr.data.sources import list_every_image
from tppr.model.assembly import framing_of
from tppr.model.inference.heat_maps import heat_map
from tppr.model.inference.verdicts import Verdicts
from tppr.model.lessons.corrections import forget

_LARGEST_SIDE = 8192


class Some(BaseModel):
    ids: list[int]


class Holding(Some):
    held_out: bool


class Reading(BaseModel):
    read: dict[str, str] | None = {}
    """As `--read`, or None for no labels at all."""


def image_routes(home: Home) -> APIRouter:
    router, collection, submit = APIRouter(), home.collection, home.worker.submit

    @router.get("/images")
    def images() -> JSONResponse:
        revision = collection.revision
        return JSONResponse({"revision": revision, "images": list(map(_shown, collection.items()))})

    @router.get("/images/{id}/small")
    def thumbnail(id: int) -> Response:
        if (jpeg := collection.thumbnail(id)) is None:
            raise HTTPException(404, "That image is gone.")
        return Response(jpeg, media_type="image/jpeg")

    @router.get("/images/{id}/full")
    def full_size(id: int, heat: bool = False) -> Response:
        if not (items := collection.items([id])):
            raise HTTPException(404, "That image is gone.")
        framing = _framing(home)._replace(shown=_LARGEST_SIDE, is_full=True)
        picture = require_picture(items[0].name, collection.file_of(items[0]).read_bytes, framing)
        shown = picture.shown
        if heat:
            ((*_, found),) = home.newest().predictor.assess_pictures(
                [("", picture)], heat_maps=True
            )
            assert found.heat is not None
            shown = heat_map(picture, found.heat, framing.tiles).image
        assert shown is not None
        return Response(as_jpeg(shown, quality=95), media_type="image/jpeg")

    @router.post("/labels")
    def label(edits: dict[int, list[Name] | None]) -> None:
        """A name that is known in another spelling keeps that."""
        card, items = home.card, collection.items()
        known = [*(card.labels if card else ()), *(n for item in items for n in item.labels or ())]
        index = ClassIndex(dict.fromkeys(known), lambda _: None, card.aliases if card else None)

        def spelt(labels: list[str]) -> list[str]:
            names = (index.names[index.add(name)] for name in labels if tidy(name))
            return labels_of(combination(sorted(names, key=name_key)))

        had = {item.id: sorted(item.label) for item in items if item.label is not None}
        wanted = {id: None if labels is None else spelt(labels) for id, labels in edits.items()}
        collection.edit(
            {id: None if sorted(new or ()) == had.get(id) else new for id, new in wanted.items()}
        )

    @router.post("/hold-out")
    def hold_out(given: Holding) -> None:
        if any(item.verdict.get("taught") for item in collection.items(given.ids)):
            raise TpprError("An image that was taught cannot be held out. Forget it first.")
        collection.hold_out(given.ids, given.held_out)

    @router.post("/remove")
    def remove(given: Some) -> None:
        collection.remove(given.ids)

    @router.post("/choices")
    def choose(given: Choices) -> None:
        collection.set(**given.model_dump(exclude_unset=True))

    @router.put("/drops/{drop}")
    async def upload(drop: str, path: str, request: Request) -> None:
        await home.uploads.keep(drop, path, request.stream())

    @router.post("/drops/{drop}/add")
    def add(drop: str, given: Reading) -> Job:
        return submit(f"add {drop}", "Adding images", partial(_add, home, drop, given.read), True)

    @router.post("/drops/{drop}/forget")
    def forget_dropped(drop: str) -> Job:
        return submit("forget", "Forgetting images", partial(_forget_dropped, home, drop), True)

    @router.post("/drops/{drop}/discard")
    def discard(drop: str) -> None:
        home.uploads.discard(drop)

    @router.post("/forget")
    def forget_chosen(given: Some) -> Job:
        def work(listener: Listener) -> None:
            paths = list(map(collection.file_of, collection.items(given.ids)))
            forget(home.model, paths, device=home.device, progress=listener)
            collection.remove(given.ids)

        return submit("forget", "Forgetting images", work, True)

    @router.post("/teach")
    def teach() -> Job:
        return submit("teach", "Teaching", partial(teaching.teach, home, False), True)

    @router.post("/apply")
    def apply() -> Job:
        return submit(
            "apply", "Applying the corrections", partial(teaching.teach, home, True), True
        )

    @router.post("/undo")
    def undo() -> Job:
        return submit("undo", "Undoing the corrections", lambda _: teaching.undo(home))

    return router


def _shown(item: Item) -> dict[str, Any]:
    known = {"id": item.id, "name": item.name, "site": item.site, "heldOut": bool(item.held_out)}
    return known | {"label": item.label, "edit": item.edit} | item.verdict


def _framing(home: Home) -> Framing:
    return framing_of(card) if (card := home.card) else Framing(32)


def _add(home: Home, drop: str, read: dict[str, str] | None, listener: Listener) -> None:
    """After a fault the files stay, so that they can be read in another way."""
    card = home.card
    several = card.multi_label if card else teaching.choices_of(home).multi_label
    options = None if read is None else read_options(read, several)
    verdicts = Verdicts(home.model, card) if card else None
    try:
        for source in home.uploads.sources(drop):
            take_in(source, options, home.collection, _framing(home), verdicts, listener)
    except TpprError:
        raise
    except BaseException:
        home.uploads.discard(drop)
        raise
    home.uploads.discard(drop)


def _forget_dropped(home: Home, drop: str, listener: Listener) -> None:
    """The app's own copies go too."""
    try:
        forget(
            home.model, sources := home.uploads.sources(drop), device=home.device, progress=listener
        )
        with ExitStack() as resources:
            entries = (
                entry for path in sources for entry in list_every_image(str(path), resources)
            )
            gone = {hashlib.sha256(bytes(entry.read())).hexdigest() for entry in entries}
        home.collection.remove(item.id for item in home.collection.items() if item.sha256 in gone)
    finally:
        home.uploads.discard(drop)
