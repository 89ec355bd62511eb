"""Judge images as a model would that had not been taught them, since it sides with their labels."""

import torch
from torch import Tensor

from tppr.core.progress import Listener, Meter
from tppr.federated.cells import Cells
from tppr.federated.history import History
from tppr.methods.ingredients.summing import StatisticsState
from tppr.model.inference.assessing import Assessment, each_of, inspector_of
from tppr.model.inference.predictor import Predictor
from tppr.statistics.sums import Statistics
from tppr.storage.model_folder import read_part

FOLDS = 4


def doubt_of(logits: Tensor, labels: list[int], multi_label: bool) -> float | None:
    """The lead of the best other class over the given one, or the worst label's against itself."""
    is_given = torch.isin(torch.arange(len(logits)), torch.tensor(labels))
    if multi_label:
        return float(logits.where(~is_given, -logits).max())
    can_doubt = is_given.any() and len(logits) > 1
    return float(logits[~is_given].max() - logits[is_given].max()) if can_doubt else None


def without_their_own_labels(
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
