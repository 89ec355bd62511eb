"""What a model knows, and since when."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tppr.storage.files import StrPath
from tppr.storage.model_folder import ModelCard, read_card, verify

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassInfo:
    name: str
    task: int
    """The lesson that introduced it, counted from 1."""
    learned_at: datetime | None
    """None if that was part of a simulation."""
    images: int
    """Over all sites and all lessons. Under a privacy budget it has noise."""
    sites: list[str]
    """Those that taught it, as far as the model has recorded them."""


@dataclass(frozen=True)
class Correction:
    what: str
    made_at: datetime


@dataclass(frozen=True)
class Privacy:
    """The (ε, δ) of differential privacy that all lessons together keep to."""

    epsilon: float
    delta: float


@dataclass(frozen=True)
class OperatingPoint:
    threshold: float
    """The least defect score that is rejected."""
    miss_at_most: float
    outdated: bool
    """Whether the model has changed since it was set."""


@dataclass(frozen=True)
class ModelInfo:
    method: str
    backbone: str
    image_size: int
    classes: list[ClassInfo]
    tasks: int
    calibrated: bool
    can_restore: bool
    preset: str | None
    int8: bool
    corrections: list[Correction]
    privacy: Privacy | None
    predict_only: bool
    """Such a model holds no statistics, and can neither learn nor be corrected."""
    untested: list[dict[str, str]]
    """Each `class` and `site` of which the model has no labelled image, though it knows both."""
    multi_label: bool
    good: str | None
    tiles: int
    operating_point: OperatingPoint | None


def info(model: StrPath) -> ModelInfo:
    """Describe a model folder, after checking that its files are whole."""
    card = read_card(Path(model))
    verify(Path(model), card)
    return info_of(card)


def info_as_json(described: ModelInfo) -> dict[str, Any]:
    return to_jsonable_python(asdict(described))


def info_of(card: ModelCard) -> ModelInfo:
    images, lessons = Counter[str](), dict[str, int]()
    for number, task in enumerate(card.tasks, 1):
        for name in task.classes:
            lessons |= {label: number for label in card.labels_of(name) if label not in lessons}
        for name, count in task.images.items():
            images.update(dict.fromkeys(card.labels_of(name), count))
    taught = {
        site: {label for name in names for label in card.labels_of(name)}
        for site, names in sorted(card.sites.items())
    }
    sites = {name: [site for site in taught if name in taught[site]] for name in lessons}
    point = card.operating_point
    return ModelInfo(
        method=card.method,
        backbone=card.backbone.name,
        image_size=card.preprocessing.image_size,
        classes=[
            ClassInfo(name, number, card.tasks[number - 1].learned_at, images[name], sites[name])
            for name, number in lessons.items()
        ],
        tasks=len(card.tasks),
        calibrated=card.temperature is not None,
        can_restore=card.previous is not None,
        preset=card.preset,
        int8=card.backbone.int8,
        corrections=[Correction(**made.model_dump()) for made in card.corrections],
        privacy=Privacy(**card.privacy.model_dump()) if card.privacy else None,
        predict_only=card.predict_only,
        untested=[
            {"class": name, "site": site}
            for name in lessons
            for site in taught
            if sites[name] and name not in taught[site]
        ],
        multi_label=card.multi_label,
        good=card.good,
        tiles=card.preprocessing.tiles,
        operating_point=OperatingPoint(**point.model_dump()) if point else None,
    )


def warn_of_what_is_missing(card: ModelCard) -> None:
    for warning in on_what_is_missing(card):
        logger.warning("%s", warning)


def on_what_is_missing(card: ModelCard) -> Iterator[str]:
    """Before its answers can be relied on."""
    if card.good and card.good not in card.labels:
        yield f"The model has no image of its good class '{card.good}', so it rejects every image."
    if len(card.class_names) == 1 and not card.good:
        yield (
            f"A model of one class has nothing to tell '{card.class_names[0]}' from. If those are "
            "good parts, teach a new model with --good and that name, to reject all else."
        )
    if (point := card.operating_point) and point.outdated:
        yield (
            f"The operating point is outdated: the model has changed since it was set to miss at "
            f"most {point.miss_at_most:g} %. Set it again, with: tppr threshold"
        )
