"""Classify images with a saved model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tppr.data.images import Skipped
from tppr.data.sources import list_unlabelled
from tppr.errors import TpprError
from tppr.inference.predictor import Predictor, account_for
from tppr.progress import Listener
from tppr.storage.files import StrPath, as_paths


@dataclass(frozen=True, slots=True)
class Prediction:
    path: str
    label: str
    score: float
    """A probability, given that the image shows one of the model's classes."""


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
    account_for(skipped, readable=len(predictions))
    return predictions
