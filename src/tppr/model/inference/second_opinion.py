"""Judge images as a model would that had not been taught them, since it sides with their labels."""

import torch
from torch import Tensor

from tppr.core.progress import Listener, Meter
from tppr.federated.cells import Cells
from tppr.federated.history import History
from tppr.methods import is_correctable
from tppr.methods.ingredients.summing import StatisticsState
from tppr.model.inference.assessing import Assessment, each_of, inspector_of
from tppr.model.inference.predictor import Predictor
from tppr.statistics.sums import Statistics
from tppr.storage.model_folder import read_part

FOLDS = 4


def with_second_opinions(
    predictor: Predictor, assessed: list[Assessment], digests: Tensor, listener: Listener | None
) -> list[Assessment]:
    """A defect score stays as it is, since the patches are gone."""
    rows = [each.features for each in assessed if each.features is not None]
    if not (rows and is_correctable(predictor.card)):
        return assessed
    opinions = _without_their_own_labels(predictor, torch.stack(rows), digests, listener)
    return [
        opinions.get(row, each)._replace(defect_score=each.defect_score)
        for row, each in enumerate(assessed)
    ]


def _without_their_own_labels(
    predictor: Predictor, features: Tensor, digests: Tensor, listener: Listener | None
) -> dict[int, Assessment]:
    """By row, for the images that the model can take out: a quarter of them at a time."""
    card = predictor.card
    if card.predict_only:
        return {}
    history = History.from_tensors(read_part(predictor.folder, card, "history"))
    labels = history.labels_of(digests)
    if not (labels >= 0).any():
        return {}
    # Copies share their original's fold, and are taken out once.
    pictures, picture_of = digests.unique(return_inverse=True)
    rows = torch.arange(len(digests))
    originals = torch.zeros_like(pictures).scatter_(0, picture_of, rows)
    originals = originals[labels[originals] >= 0]
    originals = originals[labels[originals].argsort(stable=True)]

    model = predictor.statistics_model
    assert model is not None  # only such a model records labels
    state = StatisticsState.from_tensors(read_part(predictor.folder, card, "state"))
    statistics, classes = state.statistics, len(card.class_names)
    opinions: dict[int, Assessment] = {}
    meter = Meter(FOLDS, listener, activity="Judging the taught images")
    for fold in range(FOLDS):
        held = originals[fold::FOLDS]
        # A class must keep an image, or it could not be chosen.
        taken = labels[held].bincount(minlength=statistics.classes)
        held = held[(taken < statistics.counts)[labels[held]]]
        if len(held):
            keys = torch.stack([history.of(digests[held]).sites, labels[held]])
            (sites, its_labels), cells = keys.unique(dim=1, return_inverse=True)
            part = Statistics.of(model.embed(features[held]), cells, len(sites))
            rest = history.cells - Cells.of(sites, its_labels, part)
            change = rest.contrasts_beside(history.cells, classes, state.contrasts.classes)
            fewer = statistics - part.spread(its_labels, statistics.classes)
            head = model.head(fewer, card.class_names, state.contrasts + change)
            judged = rows[torch.isin(digests, digests[held])]
            inspector = inspector_of(card, head, predictor.encoder)
            assessed = each_of(inspector.of_features(features[judged].to(head.weight.device)))
            opinions |= dict(zip(judged.tolist(), assessed, strict=True))
        meter.advance(1)
    return opinions
