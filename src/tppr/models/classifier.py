"""The finished model as it is evaluated and shipped, whichever method made it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from tppr.records import Record


@dataclass(frozen=True)
class Classifier(Record):
    """Shapes: U blocks, L prompts, D width, N classes."""

    prompts: Tensor
    """(U, L, D)"""
    whitening: Tensor
    """(D, D)"""
    weight: Tensor
    """(N, D)"""
    bias: Tensor
    """(N,)"""

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(directions(features, self.whitening), self.weight, self.bias)


def directions(features: Tensor, whitening: Tensor) -> Tensor:
    """Whitened features at unit length: what every head reads."""
    return F.normalize(features @ whitening, dim=-1)
