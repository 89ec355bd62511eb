"""Classify images with a saved model, and score it on labelled ones."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch

from tppr.data.images import Skipped, digest_of, warn_of_skipped
from tppr.data.names import ClassIndex
from tppr.data.sources import list_unlabelled, open_source
from tppr.errors import TpprError, name_some
from tppr.models.calibration import calibration_error
from tppr.progress import Listener
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import History, read_part
from tppr.workflows.predictor import Predictor

logger = logging.getLogger(__name__)

_CONFUSIONS = 10


@dataclass(frozen=True, slots=True)
class Prediction:
    path: str
    label: str
    score: float
    """A probability, given that the image shows one of the model's classes."""


@dataclass(frozen=True)
class ClassScore:
    accuracy: float
    images: int


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Evaluation:
    accuracy: float
    """In percent."""
    images: int
    per_class: dict[str, ClassScore]
    confusions: list[Confusion]
    """The commonest, first."""
    calibration_error: float
    unknown_classes: dict[str, int]
    """Images by class that the model has not learned. They are in no other figure."""
    skipped_images: list[str]


def predict(
    model: StrPath,
    paths: StrPath | Sequence[StrPath],
    *,
    top: int = 1,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> list[Prediction]:
    """Return the `top` likeliest classes, best first, of each image in `paths`."""
    if top < 1:
        raise TpprError(f"top must be at least 1; got {top}.")
    predictions: list[Prediction] = []
    skipped: list[Skipped] = []
    with ExitStack() as resources:
        entries = [entry for path in as_paths(paths) for entry in list_unlabelled(path, resources)]
        predictor = Predictor(model, backbone, device)
        names = predictor.card.class_names
        for entry, _, probabilities in predictor.score(entries, skipped, progress):
            scores, labels = probabilities.topk(min(top, len(names)))
            for score, label in zip(scores.tolist(), labels.tolist(), strict=True):
                predictions.append(Prediction(entry.name, names[label], round(score, 6)))
    _account_for(skipped, readable=len(predictions))
    return predictions


def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Evaluation:
    """Score the model on the source's test split, or on all of it if it has none."""
    skipped: list[Skipped] = []
    pairs, scores, seen_before = [], [], 0
    with open_source(str(source), maybe_one_class=True) as catalogue:
        predictor = Predictor(model, backbone, device)
        names = predictor.card.class_names
        labels = list(map(ClassIndex(names).find, catalogue.class_names))
        entries, unknown = [], Counter[str]()
        for entry in catalogue.test or catalogue.train:
            if (label := labels[entry.label]) is None:
                unknown[catalogue.class_names[entry.label]] += 1
            else:
                entries.append(replace(entry, label=label))
        if not entries:
            raise TpprError(f"The model knows no class of '{source}': {name_some(list(unknown))}")
        if unknown:
            logger.warning(
                "Left out, as the model has not learned them: %s", name_some(list(unknown))
            )
        history = History.from_tensors(read_part(predictor.folder, predictor.card, "history"))
        taught = set(history.digests.tolist())
        for entry, pixels, probabilities in predictor.score(entries, skipped, progress):
            pairs.append((names[entry.label], names[int(probabilities.argmax())]))
            scores.append(float(probabilities.max()))
            seen_before += digest_of(pixels) in taught
    _account_for(skipped, readable=len(pairs))
    if seen_before:
        logger.warning("The model was taught %d of these images, which flatters it.", seen_before)
    return _summarise(pairs, scores, dict(unknown), skipped)


def _account_for(skipped: list[Skipped], readable: int) -> None:
    if not readable:
        raise TpprError(f"There is no readable image. {name_some(skipped) if skipped else ''}")
    warn_of_skipped(skipped)


def _summarise(
    pairs: list[tuple[str, str]],
    scores: list[float],
    unknown: dict[str, int],
    skipped: list[Skipped],
) -> Evaluation:
    correct = [label == predicted for label, predicted in pairs]
    by_pair, by_label = Counter(pairs), Counter(label for label, _ in pairs)
    mistakes = [
        Confusion(*pair, count) for pair, count in by_pair.most_common() if pair[0] != pair[1]
    ]
    return Evaluation(
        accuracy=100 * sum(correct) / len(pairs),
        images=len(pairs),
        per_class={
            name: ClassScore(100 * by_pair[name, name] / count, count)
            for name, count in sorted(by_label.items())
        },
        confusions=mistakes[:_CONFUSIONS],
        calibration_error=calibration_error(torch.tensor(scores), torch.tensor(correct)),
        unknown_classes=unknown,
        skipped_images=list(map(str, skipped)),
    )
