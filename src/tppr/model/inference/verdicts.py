"""What a person who reviews an image is told of it. Labels go by name, and come as lists."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tppr.core.label_sets import combination, labels_of
from tppr.data.names import ClassIndex
from tppr.federated.history import History
from tppr.model.inference.assessing import Assessment, given_labels
from tppr.storage.model_folder import ModelCard, read_part

Labels = list[str] | None
"""None for an image that nobody has labelled."""


class Verdict(NamedTuple):
    predicted: list[str]
    score: float
    doubt: float | None
    """How far the model leans against the image's labels. It disputes them above zero."""
    familiarity: float | None
    defect: float | None


def doubt_of(logits: Tensor, labels: list[int], multi_label: bool = False) -> float | None:
    """The lead of the best other class over the given one, or the worst label's against itself."""
    is_given = torch.isin(torch.arange(len(logits)), torch.tensor(labels))
    if multi_label:
        return float(logits.where(~is_given, -logits).max())
    can_doubt = is_given.any() and not is_given.all()
    return float(logits[~is_given].max() - logits[is_given].max()) if can_doubt else None


class Verdicts:
    def __init__(self, folder: Path, card: ModelCard) -> None:
        self._card, self._names = card, card.labels
        self._index = ClassIndex(self._names, aliases=card.aliases)
        stored = {} if card.predict_only else read_part(folder, card, "history")
        history = History.from_tensors(stored) if stored else History()
        self._taught = dict(zip(history.digests.tolist(), history.labels.tolist(), strict=True))
        self._rows = card.class_names

    def was_taught(self, digest: int) -> bool:
        return digest in self._taught

    def labels(self, digest: int, given: Labels) -> Labels:
        """Those that count: any that the model was taught or told, and else the source's."""
        if (row := self._taught.get(digest, -1)) >= 0:
            return self._card.labels_of(self._rows[row])
        given = self.as_known(given)
        if (mended := self._card.held_out_labels.get(digest)) and given is not None:
            was, now = (self.as_known(labels_of(name)) for name in mended)
            return now if sorted(was or []) == sorted(given) else given
        return given

    def as_known(self, labels: Labels) -> Labels:
        """Under today's names."""
        if labels is None:
            return None
        found = zip(labels, self._index.labels(labels), strict=True)
        return labels_of(combination(name if n < 0 else self._names[n] for name, n in found))

    def of(self, assessed: Assessment, labels: Labels) -> Verdict:
        several, logits = self._card.multi_label, assessed.logits
        doubt = None
        if labels is not None:
            doubt = doubt_of(logits, self._index.labels(labels), several)
        figures = doubt, assessed.familiarity, assessed.defect_score
        return Verdict(
            [self._names[label] for label in given_labels(logits, several)],
            round(assessed.certainty(several), 4),
            *(None if figure is None else round(figure, 6) for figure in figures),
        )
