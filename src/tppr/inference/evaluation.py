"""Score a saved model on labelled images."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tppr.data.images import Skipped, digest_of
from tppr.data.names import ClassIndex
from tppr.data.sources import open_source
from tppr.errors import TpprError, name_some
from tppr.federation.history import History
from tppr.heads.calibration import calibration_error
from tppr.inference.predictor import Predictor, account_for
from tppr.progress import Listener
from tppr.storage.files import StrPath
from tppr.storage.model_folder import read_part

logger = logging.getLogger(__name__)

_CONFUSIONS = 10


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


def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    read: Mapping[str, Any] | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Evaluation:
    """Score the model on the source's test split, or on all of it if it has none."""
    skipped: list[Skipped] = []
    pairs, scores, seen_before = [], [], 0
    with open_source(str(source), True, read, listener=progress) as catalogue:
        predictor = Predictor(model, backbone, device)
        names = predictor.card.class_names
        index, split = ClassIndex(names), catalogue.test or catalogue.train
        labels = map(index.find, catalogue.class_names)
        entries = split.relabelled([-1 if label is None else label for label in labels])
        unknown = {
            name: n for name, n in catalogue.counts(split).items() if index.find(name) is None
        }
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
    account_for(skipped, readable=len(pairs))
    if seen_before:
        logger.warning("The model was taught %d of these images, which flatters it.", seen_before)
    return _summarise(pairs, scores, unknown, skipped)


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
