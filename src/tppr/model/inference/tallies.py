"""Counts of a model's answers. They add up over sites, and every figure follows from them.

Shapes: N classes, S bins of a score. Of two rows, the second counts the images that have the label,
or a defect, or the right answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from tppr.core.records import Record
from tppr.model.inference.judging import Judged
from tppr.statistics.sums import counts_fault
from tppr.storage.model_folder import ModelCard

LOGIT_EDGES = torch.arange(-1024, 1024).double() / 64
DEFECT_EDGES = (torch.arange(-1024, 1536).double() / 256).exp2()
"""Where each bin begins. The first also takes all lower scores."""


@dataclass(frozen=True)
class Tally(Record):
    """A field that the model has no use for is empty."""

    IS_EXACT: ClassVar[bool] = True

    confusions: Tensor
    """(N, N) With one label an image: by that, and by the model's answer."""
    right: Tensor
    """(2,) With several: by whether the model gave them all, and no other."""
    by_logit: Tensor
    """(N, 2, S) With several."""
    by_defect_score: Tensor
    """(2, S)"""

    @classmethod
    def of(cls, card: ModelCard, images: Sequence[Judged] = ()) -> Self:
        classes, several = len(card.labels), int(card.multi_label)
        shapes = (
            [classes * (1 - several)] * 2,
            [2 * several],
            [classes * several, 2, len(LOGIT_EDGES)],
        )
        confusions, right, by_logit = (torch.zeros(shape, dtype=torch.int64) for shape in shapes)
        scored = [(not each.truth.is_good, each.defect_score or 0) for each in images]
        tally = cls(confusions, right, by_logit, count_defect_scores(scored)[: 2 * bool(card.good)])
        for image in images:
            tally._add(image)
        return tally

    def _add(self, image: Judged) -> None:
        truth = image.truth
        if image.logits is not None:
            labels = torch.arange(len(image.logits))
            has = torch.isin(labels, torch.tensor(list(truth.labels))).long()
            self.by_logit[labels, has, _bins(image.logits.double(), LOGIT_EDGES)] += 1
            self.right[int(truth.labels == image.found)] += 1
        elif not truth.is_untaught:
            self.confusions[min(truth.labels), min(image.found)] += 1

    @property
    def images(self) -> int:
        """Of the model's classes."""
        return int(self.confusions.sum() + self.right.sum())

    def fault(self, images: int) -> str | None:
        if (self.by_logit.sum((1, 2)) != self.right.sum()).any():
            return "its counts do not add up"
        parts = self.confusions, self.right, *self.by_logit, self.by_defect_score
        return next(filter(None, (counts_fault(part, images) for part in parts)), None)


def count_defect_scores(images: Sequence[tuple[bool, float]]) -> Tensor:
    """(2, S) from whether each is a defect, and its score."""
    are_defects, scores = torch.tensor(images, dtype=torch.float64).view(-1, 2).T.contiguous()
    places = are_defects.long() * len(DEFECT_EDGES) + _bins(scores, DEFECT_EDGES)
    return places.bincount(minlength=2 * len(DEFECT_EDGES)).view(2, -1)


def _bins(scores: Tensor, edges: Tensor) -> Tensor:
    return (torch.bucketize(scores, edges, right=True) - 1).clamp(min=0)
