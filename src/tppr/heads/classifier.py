"""The finished model as it is evaluated and shipped, whichever method made it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.records import Record


@dataclass(frozen=True)
class Classifier(Record):
    """Shapes: U blocks, L prompts, D width, M random features (else D), N classes."""

    prompts: Tensor
    """(U, L, D); L may be 0. For a ResNet, its body."""
    whitening: Tensor
    """(D, D), or empty for none."""
    lift: Tensor
    """(D, M) random projection before a ReLU, or empty for none."""
    weight: Tensor
    """(N, M)"""
    bias: Tensor
    """(N,)"""
    unit: Tensor = field(default_factory=lambda: torch.tensor(True))
    """Whether the head reads features at unit length."""
    owners: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """(N,), or empty. If given, `prompts` stacks several, and this says which scores each class."""

    def classify(self, features_under: Callable[[Tensor], Tensor]) -> Tensor:
        """Logits of the images whose features, under given prompts, the function returns."""
        if not self.owners.numel():
            return self.logits(features_under(self.prompts))
        each = torch.stack([self.logits(features_under(own)) for own in self.prompts], dim=2)
        return (each * F.one_hot(self.owners, len(self.prompts))).sum(2)

    def logits(self, features: Tensor) -> Tensor:
        embedded = torch.where(self.unit, directions(features, self.whitening), features)
        return F.linear(lifted(embedded, self.lift), self.weight, self.bias)


def directions(features: Tensor, whitening: Tensor | None = None) -> Tensor:
    """Features at unit length, after any whitening: what every head reads."""
    if whitening is not None and whitening.numel():
        features = features @ whitening
    return F.normalize(features, dim=-1)


def lifted(unit: Tensor, lift: Tensor) -> Tensor:
    return F.relu(unit @ lift) if lift.numel() else unit
