"""The finished model as it is evaluated and shipped, whichever method made it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.core.records import STORED_AS, Record, Tensors
from tppr.nn.encoders.readout import POOLINGS, Readout, Tap, readout_as_tensor


@dataclass(frozen=True)
class Inspection(Record):
    """What a model needs for heat maps, tiles and a good class."""

    map_weight: Tensor
    """(N, D) A head of its own on each block of the feature."""
    tile_depth: Tensor
    normality: Tensors = field(default_factory=dict)
    """Those of a `Normality`, or none."""


@dataclass(frozen=True)
class Classifier(Record):
    """Shapes: U blocks, L prompts, D width, M random features (else D), N classes."""

    prompts: Tensor
    """The encoder's params: (U, L, D) prompts, where L may be 0, or another adapter's weights."""
    whitening: Tensor
    """(D, D), or empty for none."""
    random_projection: Tensor = field(metadata={STORED_AS: "lift"})
    """(D, M), before a ReLU; or empty for none."""
    weight: Tensor
    """(N, M)"""
    bias: Tensor
    """(N,)"""
    unit: Tensor = field(default_factory=lambda: torch.tensor(True))
    """Whether the head reads features at unit length."""
    owners: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    """(N,), or empty. If given, `prompts` stacks several, and this says which scores each class."""
    taps: Tensor = field(default_factory=lambda: readout_as_tensor(()))
    """The `readout`, as it is stored."""
    familiarity: Tensors = field(default_factory=dict)
    """Those of a `Familiarity`, or none."""
    inspection: Tensors = field(default_factory=dict)
    """Those of an `Inspection`, or none."""
    queries: Tensors = field(default_factory=dict)
    """A `Sight`'s."""

    @cached_property
    def readout(self) -> Readout:
        return tuple(Tap(POOLINGS[pooling], depth) for pooling, depth in self.taps.tolist())

    def classify(self, features_under: Callable[..., Tensor]) -> Tensor:
        """Logits of the images whose features the function gives, for params and a `readout=`."""
        features_under = partial(features_under, readout=self.readout)
        if not self.owners.numel():
            return self.logits(features_under(self.prompts))
        each = torch.stack([self.logits(features_under(params)) for params in self.prompts], dim=2)
        return (each * F.one_hot(self.owners, len(self.prompts))).sum(2)

    def logits(self, features: Tensor) -> Tensor:
        embedded = torch.where(self.unit, directions(features, self.whitening), features)
        return F.linear(random_features(embedded, self.random_projection), self.weight, self.bias)


def directions(features: Tensor, whitening: Tensor | None = None) -> Tensor:
    """Features at unit length, after any whitening: what every head reads."""
    if whitening is not None and whitening.numel():
        features = features @ whitening
    return F.normalize(features, dim=-1)


def random_features(unit: Tensor, projection: Tensor) -> Tensor:
    return F.relu(unit @ projection) if projection.numel() else unit
