"""Rename, merge and drop a model's classes, and make it forget images."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from tppr.core.errors import TpprError, name_some
from tppr.core.label_sets import labels_of
from tppr.core.progress import Listener
from tppr.core.text import count_of
from tppr.data.names import ClassIndex, tidy
from tppr.model.inference.description import ModelInfo, info
from tppr.model.lessons.ledger import Moves, check_is_correctable, renamed, with_moves
from tppr.model.lessons.opening import open_lesson
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.model.lessons.taking_out import taught_among, without_images
from tppr.model.lessons.versions import change_card
from tppr.model.lessons.workspace import workspace
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import ModelCard, corrected, read_card, without_previous

logger = logging.getLogger(__name__)


def rename(model: StrPath, old: str, new: str) -> ModelInfo:
    """Give a class another name. Images that come under the old one join it from now on."""
    new = _checked_name(new)

    def change(card: ModelCard) -> ModelCard:
        (label,), names = _labels_of([old], card), card.labels
        if ClassIndex(names).find(new) not in (None, label):
            raise TpprError(f"The model already has a class '{new}'. To join the two, merge them.")
        moves = {names[label]: new}
        changed = renamed(card, with_moves(card, moves), moves)
        changed = corrected(changed, f"Renamed '{names[label]}' to '{new}'")
        return changed.model_copy(update={"previous": without_previous(card)})

    return change_card(model, change)


def merge(
    model: StrPath, names: Sequence[str], into: str, *, backbone: StrPath | None = None
) -> ModelInfo:
    """Make several classes one, as if they had been taught so. `into` may be a new name."""
    into = _checked_name(into)
    with _correcting(model, "merge classes", backbone) as (lesson, card):
        known, labels = card.labels, _labels_of(names, card)
        if (target := ClassIndex(known).find(into)) is not None:
            labels = list(dict.fromkeys([*labels, target]))
        if len(labels) < 2:
            raise TpprError("A merge needs two classes. To change one's name, rename it.")
        merged = {known[label]: into for label in labels}
        _check_keeps_good(card, merged, "merged")
        lesson.correct(
            lesson.ledger.regrouped(merged), f"Merged {_quoted(labels, known)} into '{into}'"
        )
    return info(model)


def drop(
    model: StrPath, names: str | Sequence[str], *, backbone: StrPath | None = None
) -> ModelInfo:
    """Take classes out of the model's answers, without their images."""
    with _correcting(model, "drop classes", backbone) as (lesson, card):
        known, labels = card.labels, _labels_of(names, card)
        dropped = dict.fromkeys(known[label] for label in labels)
        _check_keeps_good(card, dropped, "dropped")
        lesson.correct(lesson.ledger.regrouped(dropped), f"Dropped {_quoted(labels, known)}")
    if card.privacy:
        logger.warning("The dropped classes' noisy sums stay in the model, and their budget spent.")
    elif card.multi_label:
        logger.info("Their images stay in the model, with any other labels that they have.")
    else:
        logger.warning(
            "The dropped images' statistics stay in the model, and still shape the other classes a "
            "little. To take them out wholly, give those images to: tppr forget"
        )
    return info(model)


def forget(
    model: StrPath,
    sources: StrPath | Sequence[StrPath],
    *,
    backbone: StrPath | None = None,
    device: str = "auto",
    inexact: bool = False,
    progress: Listener | None = None,
) -> ModelInfo:
    """Take images out of the model, as if it had never seen them. Their folders do not matter.

    No earlier version is kept. If this computer gives them other features than were taught, that
    would leave a trace of them. It is then refused, unless `inexact`.
    """
    check_is_correctable(read_card(Path(model)), "forget images", by_image=True)
    with (
        _correcting(model, "forget images", backbone, device=device) as (lesson, _),
        ExitStack() as resources,
    ):
        streams = taught_among(as_paths(sources), lesson, resources, progress)
        if images := len(torch.cat([stream.digests for stream in streams]).unique()):
            ledger = without_images(lesson, streams, inexact, progress)
            for task in [] if lesson.was_taught_elsewhere else ledger.card.tasks:
                task.job = None  # a hash of the lesson's images, which only sites need
            lesson.correct(ledger, f"Forgot {count_of(images, 'image')}", erases=True)
    if not images:
        logger.warning("There is nothing to forget; the model is unchanged.")
    return info(model)


@contextmanager
def _correcting(
    model: StrPath, purpose: str, backbone: StrPath | None, **settings: Any
) -> Iterator[tuple[StatisticsLesson, ModelCard]]:
    folder = Path(model)
    check_is_correctable(read_card(folder), purpose)
    with workspace(folder) as work:
        lesson = open_lesson(folder, settings | ({"backbone": backbone} if backbone else {}), work)
        assert isinstance(lesson, StatisticsLesson)
        yield lesson, lesson.ledger.card
        if lesson.card is not lesson.stored:
            lesson.teach_nothing()


def _check_keeps_good(card: ModelCard, moves: Moves, verb: str) -> None:
    if card.good in moves:
        raise TpprError(
            f"'{card.good}' is the good class, and cannot be {verb}: its patches' sums change "
            "only with the images themselves. Give those to tppr learn --relabel, or tppr forget."
        )


def _labels_of(names: str | Sequence[str], card: ModelCard) -> list[int]:
    index, names = ClassIndex(card.labels), [names] if isinstance(names, str) else names
    if not names:
        raise TpprError("Name at least one class.")
    labels = []
    for name in names:
        if (label := index.find(name)) is None:
            raise TpprError(
                f"The model has no class '{name}'. It has: {name_some(index.names, 20)}"
            )
        labels.append(label)
    return list(dict.fromkeys(labels))


def _checked_name(name: str) -> str:
    if not tidy(name):
        raise TpprError("A class needs a name that is not empty.")
    if labels_of(tidy(name)) != [tidy(name)]:
        raise TpprError(f"'{name}' would be read as a combination of labels. Give another name.")
    return tidy(name)


def _quoted(labels: list[int], names: list[str]) -> str:
    return ", ".join(f"'{names[label]}'" for label in labels)
