"""Pass pictures through a model, and take its answers apart by picture."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tppr.data.decoding import Picture, views_of
from tppr.model.inference.inspector import Answers, Good, Inspector
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.readout import Readout
from tppr.nn.heads.classifier import Classifier
from tppr.storage.model_folder import ModelCard

Key = TypeVar("Key")


class Assessment(NamedTuple):
    """The fields of `Answers`, for one picture."""

    logits: Tensor
    probabilities: Tensor
    familiarity: float | None = None
    features: Tensor | None = None
    defect_score: float | None = None
    heat: Tensor | None = None
    strangeness: float | None = None

    def certainty(self, multi_label: bool) -> float:
        """That all its `given_labels` are right, and none is missing."""
        return float(
            self.logits.abs().sigmoid().prod() if multi_label else self.probabilities.max()
        )


def given_labels(logits: Tensor, multi_label: bool) -> list[int]:
    """The likeliest first."""
    count = int((logits >= 0).sum()) if multi_label else 1
    return logits.argsort(descending=True, stable=True)[:count].tolist()


def threshold_of(card: ModelCard) -> float:
    """The least defect score that is rejected."""
    return card.operating_point.threshold if card.operating_point else 1.0


def inspector_of(
    card: ModelCard, classifier: Classifier, encoder: Encoder, heat_maps: bool = False
) -> Inspector:
    label = card.labels.index(card.good) if card.good in card.labels else None
    good = Good(label, threshold_of(card)) if card.good else None
    return Inspector(
        classifier, encoder, card.temperature or 1.0, card.multi_label, good, heat_maps
    )


def assess(
    inspector: Inspector, pictures: Iterable[tuple[Key, Picture]]
) -> Iterator[tuple[Key, Picture, Assessment]]:
    """In order, and with one batch in memory at a time."""
    encoder, pictures = inspector.sight.encoder, iter(pictures)
    at_once = 1 if inspector.sight.tile_depth else encoder.images_per_pass
    while batch := list(islice(pictures, at_once)):
        # Enlarged by Pillow, as a program that feeds the exported model would do it.
        views = np.concatenate([views_of(found.pixels, encoder.image_size) for _, found in batch])
        assessed = each_of(*answers_to([inspector], torch.from_numpy(views), len(batch)))
        yield from ((*picture, found) for picture, found in zip(batch, assessed, strict=True))


@torch.no_grad()
def answers_to(inspectors: Sequence[Inspector], views: Tensor, pictures: int) -> list[Answers]:
    """Of several versions of one model. The views of a picture follow each other."""
    encoder, parts = inspectors[0].sight.encoder, []
    for inputs in map(encoder.prepare, views.split(encoder.images_per_pass)):
        features_under = _once(encoder, inputs)
        parts.append([inspector.of_views(features_under) for inspector in inspectors])
    return [
        inspector.of_pictures(
            {
                name: torch.cat([p[name] for p in its]).unflatten(0, (pictures, -1))
                for name in its[0]
            }
        )
        for inspector, its in zip(inspectors, zip(*parts, strict=True), strict=True)
    ]


def _once(encoder: Encoder, inputs: Tensor) -> Callable[..., Tensor]:
    """Where nothing was trained, one pass serves all versions."""
    frozen = cache(partial(encoder, inputs, encoder.no_prompts))

    def features_under(params: Tensor, readout: Readout) -> Tensor:
        return (
            encoder(inputs, params, readout=readout) if params.numel() else frozen(readout=readout)
        )

    return features_under


def each_of(answers: Answers) -> list[Assessment]:
    none = [None] * len(answers.logits)
    columns = (none if x is None else x.tolist() if x.dim() == 1 else x.cpu() for x in answers)
    return list(map(Assessment, *columns))
