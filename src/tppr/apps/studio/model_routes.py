"""Routes for any folder: how things stand, and what can be done to its model."""

import secrets
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

from tppr.apps.studio import teaching
from tppr.apps.studio.home import Home
from tppr.apps.studio.judge import version_of
from tppr.apps.studio.teaching import Name
from tppr.apps.studio.worker import Job
from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.text import storable
from tppr.methods import has_heat_maps
from tppr.model.inference.assessing import threshold_of
from tppr.model.inference.description import info_as_json, info_of, on_what_is_missing
from tppr.model.inference.onnx_export import export
from tppr.model.inference.operating_point import set_operating_point, trade_offs
from tppr.model.inference.tallies import count_defect_scores
from tppr.model.lessons import corrections, versions
from tppr.statistics.familiarity import THRESHOLD
from tppr.storage.model_folder import ModelCard, read_card


class Seen(BaseModel):
    version: str
    """Of the model as its user saw it."""


class Naming(BaseModel):
    names: list[Name]
    into: Name = ""


class Promise(Seen):
    miss_at_most: float


def model_routes(home: Home) -> APIRouter:
    router, submit = APIRouter(), home.worker.submit

    @router.get("/state")
    def state() -> dict[str, Any]:
        card, collection = home.card, home.collection
        return {
            "kind": home.kind,
            "name": storable(home.folder.name),
            "model": card and _described(card),
            "revision": collection.revision,
            "unjudged": collection.unjudged(version_of(card)) if card else 0,
            "choices": teaching.choices_of(home).model_dump(),
            "usualSite": teaching.usual_site(home),
            "canUndo": teaching.can_undo(home),
            "jobs": list(map(asdict, list(home.worker.jobs))),
            "trouble": home.worker.trouble,
        }

    @router.post("/jobs/{id}/stop")
    def stop(id: int) -> None:
        for job in list(home.worker.jobs):
            job.is_to_stop |= job.id == id and job.can_stop

    @router.post("/export/{form}")
    def export_as(form: Literal["folder", "onnx"]) -> Job:
        return submit("export", "Exporting", partial(_export, home, form))

    @router.get("/exports/{name}")
    def download(name: str) -> FileResponse:
        """Once: a copy that stayed here would outlast a `forget`."""
        if not (files := [file for file in home.scratch.glob("export-*") if file.name == name]):
            raise HTTPException(404, "That export was fetched already. Export the model again.")
        called, tidy_up = (
            storable(home.folder.name) + files[0].suffix,
            BackgroundTask(files[0].unlink),
        )
        return FileResponse(files[0], filename=called, background=tidy_up)

    if home.kind == "site":  # its copy changes with the operator's alone
        return router

    def change(title: str, verb: Any, *given: object) -> Job:
        return submit("change", title, lambda _: verb(home.model, *given) and None)

    @router.post("/rename")
    def rename(given: Naming) -> Job:
        return change("Renaming a class", corrections.rename, "".join(given.names[:1]), given.into)

    @router.post("/merge")
    def merge(given: Naming) -> Job:
        return change("Merging classes", corrections.merge, given.names, given.into)

    @router.post("/drop")
    def drop(given: Naming) -> Job:
        return change("Dropping classes", corrections.drop, given.names)

    @router.post("/restore")
    def restore(given: Seen) -> Job:
        def work(_: Listener) -> None:
            home.check_is_at(given.version)
            versions.restore(home.model)

        return submit("change", "Restoring the version before", work)

    @router.get("/trade-offs")
    def misses_against_false_alarms() -> list[dict[str, Any]]:
        return list(map(asdict, trade_offs(_held_out(home, read_card(home.model)))))

    @router.post("/operating-point")
    def set_point(given: Promise) -> Job:
        def work(_: Listener) -> None:
            home.check_is_at(given.version)
            if home.collection.unjudged(given.version):
                raise TpprError("The images are still being judged. Try again when that is done.")
            card = read_card(home.model)
            set_operating_point(home.model, card, _held_out(home, card), given.miss_at_most)

        return submit("change", "Setting the operating point", work)

    return router


def _described(card: ModelCard) -> dict[str, Any]:
    lessons = [{"at": task.learned_at, "images": sum(task.images.values())} for task in card.tasks]
    return {
        "version": version_of(card),
        "info": info_as_json(info_of(card)),
        "sites": list(card.sites),
        "lessons": lessons,
        "warnings": list(on_what_is_missing(card)),
        "classes": card.labels,
        "several": card.multi_label,
        "knownFrom": THRESHOLD,
        "rejectsFrom": threshold_of(card),
        "heatMaps": has_heat_maps(card),
    }


def _held_out(home: Home, card: ModelCard) -> torch.Tensor:
    """By defect score, the labelled images that the model was not taught."""
    scored = [
        (card.good not in item.labels, item.verdict["defect"])
        for item in home.collection.items()
        if item.labels is not None and item.verdict.get("defect") and not item.verdict["taught"]
    ]
    return count_defect_scores(scored)


def _export(home: Home, form: str, _: Listener) -> str:
    for earlier in home.scratch.glob("export-*"):
        earlier.unlink()
    name = home.scratch / f"export-{secrets.token_hex(8)}"
    if form == "onnx":
        export(home.model, file := name.with_suffix(".onnx"))
        return file.name
    try:
        export(home.model, folder=name / "model")
        return Path(shutil.make_archive(str(name), "zip", name)).name
    finally:
        shutil.rmtree(name, ignore_errors=True)
