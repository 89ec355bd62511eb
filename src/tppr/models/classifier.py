"""The finished model as it is evaluated and shipped, whichever method made it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tppr.records import Record


@dataclass(frozen=True)
class Classifier(Record):
    """Shapes: U blocks, L prompts, D width, M random features (else D), N classes."""

    prompts: Tensor
    """(U, L, D); L may be 0."""
    whitening: Tensor
    """(D, D), or empty for none."""
    lift: Tensor
    """(D, M) random projection before a ReLU, or empty for none."""
    weight: Tensor
    """(N, M)"""
    bias: Tensor
    """(N,)"""

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(
            lifted(directions(features, self.whitening), self.lift), self.weight, self.bias
        )


def directions(features: Tensor, whitening: Tensor | None = None) -> Tensor:
    """Features at unit length, after any whitening: what every head reads."""
    if whitening is not None and whitening.numel():
        features = features @ whitening
    return F.normalize(features, dim=-1)


def lifted(unit: Tensor, lift: Tensor) -> Tensor:
    return F.relu(unit @ lift) if lift.numel() else unit
