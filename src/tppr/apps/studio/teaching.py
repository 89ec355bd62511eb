"""Hand the collection's labels to a lesson, and take that back."""

import json
import logging
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tppr.apps.studio.collection import Item
from tppr.apps.studio.home import Home
from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.text import count_of, csv_text, to_cell
from tppr.data.decoding.framing import MOST_TILES
from tppr.methods import is_correctable
from tppr.model.lessons.learning import learn
from tppr.model.lessons.versions import restore

logger = logging.getLogger(__name__)

Name = Annotated[str, Field(max_length=255)]


class Choices(BaseModel):
    """The last four count for a new model only."""

    site: Name = ""
    keep: bool = False
    preset: Literal["fast", "default", "best"] = "default"
    multi_label: bool = False
    good: Name = ""
    tiles: int = Field(default=0, ge=0, le=MOST_TILES)

    def for_new_model(self) -> dict[str, object]:
        return {key: value for key, value in self if value and key not in ("site", "keep")}


def choices_of(home: Home) -> Choices:
    return Choices.model_validate(home.collection.settings())


def usual_site(home: Home) -> str:
    card = home.card
    return next(iter(card.sites if card else ()), "here")


def teach(home: Home, only_corrections: bool, listener: Listener) -> None:
    collection, choices, before = home.collection, choices_of(home), home.version
    items = collection.items()
    edited = [item for item in items if item.edit is not None]
    waiting = [item for item in items if item.label is not None and not item.verdict.get("taught")]
    chosen = {item.id: item for item in edited + ([] if only_corrections else waiting)}.values()
    sent = [item for item in chosen if not item.held_out or item.verdict.get("taught")]
    if not sent and not edited:
        raise TpprError("No labelled image is waiting. Drop some in, or label them.")
    if sent:
        _learn(home, sent, choices, listener)
    collection.settle(edited)
    collection.note_taught(item.id for item in sent)
    can_undo = before is not None and only_corrections
    changes = [(item.id, item.label, item.edit) for item in edited]
    collection.set(
        undo={"from": before, "to": home.version, "changes": changes} if can_undo else None
    )
    if not choices.keep:
        # An image that came to be reviewed stays until the next lesson.
        done = [i for i in sent if not i.verdict.get("taught")]
        done += [] if only_corrections else [item for item in items if item.verdict.get("taught")]
        collection.remove([item.id for item in done], unless_edited=True)
        if done:
            logger.info("Deleted the app's copies of %s.", count_of(len(done), "taught image"))


def _learn(home: Home, items: list[Item], choices: Choices, listener: Listener) -> None:
    card, table = home.card, home.scratch / "lesson.csv"
    site = choices.site.strip() or usual_site(home)
    rows = (
        (str(home.collection.file_of(item)), json.dumps(item.labels), to_cell(item.site or site))
        for item in items
    )
    table.write_text(csv_text(["path", "label", "site"], rows), "utf-8")
    settings = {"device": home.device} | ({} if card else choices.for_new_model())
    moves = any(item.verdict.get("taught") for item in items)
    moves |= bool(card and is_correctable(card, by_image=True) and not card.privacy)
    try:
        learn(home.model, table, settings=settings, relabel=moves, progress=listener)
    finally:
        table.unlink()


def can_undo(home: Home) -> bool:
    """Not once anything else has changed the model."""
    last = home.collection.settings().get("undo")
    return last is not None and last["to"] == home.version


def undo(home: Home) -> None:
    """The corrections wait again."""
    if not can_undo(home):
        raise TpprError("The model has changed since, so those corrections cannot be undone.")
    last = home.collection.settings()["undo"]
    if last["from"] != last["to"]:
        restore(home.model)
    home.collection.unsettle(last["changes"])
    home.collection.set(undo=None)
