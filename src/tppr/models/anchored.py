"""LANDER's model: the prompted model plus a linear map from features to label-text space."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.models.classifier import directions
from tppr.models.prompted import HEAD, cosine_logits
from tppr.records import Tensors

TEXT_MAP = "text_map"
"""Key of LANDER's W and b among a model's weights, as one (E, D + 1) matrix."""


@dataclass(frozen=True)
class Outputs:
    """Shapes: B images, D width, N classes, E width of the text embeddings."""

    directions: Tensor
    """(B, D)"""
    logits: Tensor
    """(B, N): LANDER's z."""
    mapped: Tensor
    """(B, E): LANDER's a."""

    def __getitem__(self, rows: Tensor | slice) -> "Outputs":
        return Outputs(self.directions[rows], self.logits[rows], self.mapped[rows])


def read_out(features: Tensor, weights: Tensors, whitening: Tensor, scale: float) -> Outputs:
    unit = directions(features, whitening)
    text_map = weights[TEXT_MAP]
    mapped = F.linear(unit * math.sqrt(unit.shape[1]), text_map[:, :-1], text_map[:, -1])
    return Outputs(unit, cosine_logits(unit, weights[HEAD], scale), mapped)


def new_text_map(text_width: int, width: int, stream: torch.Generator) -> Tensor:
    """Small, so that the first outputs are well inside the anchors' own scale."""
    return torch.randn(text_width, width + 1, generator=stream) * (0.1 / math.sqrt(width))


def bounding_loss(mapped: Tensor, anchors: Tensor, radius: float) -> Tensor:
    """B(a, y) = max(0, MSE(a, e_y) − r): pull towards the anchors, but only so far."""
    return F.relu(F.mse_loss(mapped, anchors) - radius)
