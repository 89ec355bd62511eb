"""What the server keeps, and what travels. Shapes: N known classes, Q queried features."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tppr.core.records import Record, Tensors
from tppr.federated.averaging import Train
from tppr.methods.ingredients.summing import StatisticsState

MEASURE = "measure"


@dataclass(frozen=True)
class Measured(Record):
    """Site to server: sums over its images, without their labels."""

    images: Tensor
    features: Tensor
    """(Q,)"""
    squares: Tensor
    correlations: Tensors
    """By depth: of the channels over a picture's patches, as an upper triangle."""

    def fault(self, images: int) -> str | None:
        return None if 1 <= self.images <= images else f"it claims {float(self.images):g} images"


@dataclass(frozen=True)
class QueryState(StatisticsState):
    queries: Tensors = field(default_factory=dict)
    measured: Tensors = field(default_factory=dict)
    """Those of the `Measured` of all tasks together."""
    lead: Tensor = field(default_factory=lambda: torch.tensor(0))
    """How many more held-out images of all lessons were right with the prompts than without."""
    head: Tensor = field(default_factory=lambda: torch.zeros(0))
    """Within a task: the linear one that the prompts are trained with."""
    steps: Tensor = field(default_factory=lambda: torch.tensor(0))
    """Within a task: of each site in a round."""


@dataclass(frozen=True)
class QueryBriefing(Record, wire="queries briefing"):
    queries: Tensors
    dampings: Tensors
    """By depth, the matrix that a step is multiplied by. The first task has none."""
    class_means: Tensor
    """(N, Q)"""
    within: Tensor
    """(Q,) The standard deviation about those."""


@dataclass(frozen=True)
class TrainQueries(Train, wire="train queries"):
    centre: Tensor
    """(Q,) With the `spread`, this standardises what the head reads."""
    spread: Tensor
    steps: Tensor


@dataclass(frozen=True)
class CountQueried(Record, wire="count queried"):
    queries: Tensors
