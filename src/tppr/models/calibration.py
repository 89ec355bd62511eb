"""Temperature scaling (Guo et al., ICML 2017) from sums that add over sites and tasks."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tppr.records import Record

# Stored sums refer to this grid, so it is part of the model format.
_TEMPERATURES = 2 ** (torch.arange(-32, 81, dtype=torch.float64) / 8)
_BINS = 15


@dataclass(frozen=True)
class CalibrationSums(Record):
    """Log losses of held-out images, at each temperature of a fixed grid."""

    images: Tensor
    loss: Tensor
    loss_if_wrong: Tensor
    """Had the likeliest other class been the true one."""

    @classmethod
    def empty(cls) -> Self:
        zeros = torch.zeros_like(_TEMPERATURES)
        return cls(zeros[0], zeros, zeros)

    def plus(self, logits: Tensor, labels: Tensor) -> "CalibrationSums":
        if logits.shape[1] < 2:
            return self
        logits, true = logits.cpu().double(), labels.cpu()[:, None]
        rival = logits.scatter(1, true, -torch.inf).argmax(1, keepdim=True)
        both = torch.cat([true, rival], dim=1)
        losses = torch.stack(
            [-(logits / t).log_softmax(1).gather(1, both).sum(0) for t in _TEMPERATURES]
        )
        return CalibrationSums(
            self.images + len(labels), self.loss + losses[:, 0], self.loss_if_wrong + losses[:, 1]
        )

    def temperature(self) -> float | None:
        """Half an error is assumed, so that a few images, all right, do not claim certainty."""
        if not self.images:
            return None
        return float(_TEMPERATURES[(self.loss + self.loss_if_wrong / (2 * self.images)).argmin()])


def calibration_error(scores: Tensor, correct: Tensor) -> float:
    """The expected gap between the top score and the share that is right, over 15 even bins."""
    bins = (scores * _BINS).long().clamp(max=_BINS - 1)
    return float(bins.bincount(scores.double() - correct.double()).abs().sum() / len(scores))
