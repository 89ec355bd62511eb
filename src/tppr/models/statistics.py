"""Sums of features, and the linear head that follows from them. All float64, on the CPU.

Shapes: B images, D width, N classes.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.records import Record

# A guess, worth one image, at a class's total variance in unit features. It keeps the head
# finite when no class has two distinct images.
_PRIOR_VARIANCE = 0.3
_NEVER = -1e9
_TINY = 1e-12


@dataclass(frozen=True)
class Sums(Record):
    """They add exactly over sites and over tasks."""

    counts: Tensor
    """(N,)"""
    class_sums: Tensor
    """(N, D)"""
    second_moment: Tensor
    """Σ ffᵀ over all images. It is symmetric, so only its upper triangle is kept."""

    @classmethod
    def of(cls, features_BD: Tensor, labels: Tensor, classes: int) -> Self:
        features, labels = features_BD.cpu().double(), labels.cpu()
        class_sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        return cls(
            labels.bincount(minlength=classes).double(), class_sums, pack(features.T @ features)
        )

    @classmethod
    def empty(cls, width: int, classes: int = 0) -> Self:
        return cls.of(torch.zeros(0, width), torch.zeros(0, dtype=torch.int64), classes)

    def fault(self, images: int) -> str | None:
        return counts_fault(self.counts, images)

    def __add__(self, later: "Sums") -> "Sums":
        """`later` may know more classes."""
        more = len(later.counts) - len(self.counts)
        return Sums(
            F.pad(self.counts, (0, more)) + later.counts,
            F.pad(self.class_sums, (0, 0, 0, more)) + later.class_sums,
            self.second_moment + later.second_moment,
        )

    @property
    def images(self) -> float:
        return float(self.counts.sum())

    @property
    def mean(self) -> Tensor:
        return self.class_sums.sum(0) / self.images

    @property
    def class_means(self) -> Tensor:
        return self.class_sums / self.counts.clamp(min=1)[:, None]

    def scatter(self) -> Tensor:
        """(D, D) about the mean of all images."""
        return unpack(self.second_moment) - self.images * torch.outer(self.mean, self.mean)

    def within_scatter(self) -> Tensor:
        """(D, D) about each image's class mean."""
        return unpack(self.second_moment) - self.class_sums.T @ self.class_means


def counts_fault(counts: Tensor, images: int) -> str | None:
    if (counts < 0).any() or (counts % 1).any() or counts.sum() > images:
        return f"its class counts are not possible for {images} images"
    return None


def pack(symmetric: Tensor) -> Tensor:
    return symmetric[torch.ones_like(symmetric, dtype=torch.bool).triu()]


def unpack(triangle: Tensor) -> Tensor:
    width = math.isqrt(2 * len(triangle))
    upper = triangle.new_zeros(width, width)
    upper[torch.ones_like(upper, dtype=torch.bool).triu()] = triangle
    return upper + upper.triu(1).T


def discriminant(sums: Sums, prior_images: float, cosine: bool = False) -> tuple[Tensor, Tensor]:
    """Weight (N, D) and bias (N,) of a Gaussian classifier with one shared covariance.

    The covariance is shrunk towards a sphere as if `prior_images` more images had been round, so
    the shrinkage fades as images accumulate. Classes weigh equally, whatever their counts.
    With `cosine`, all class means are first moved to one whitened distance from their centre.
    """
    scatter, present = sums.within_scatter(), sums.counts > 0
    width, freedom = len(scatter), sums.images - int(present.sum())
    variance = (scatter.trace() + _PRIOR_VARIANCE) / (freedom + 1) / width
    covariance = (scatter + prior_images * variance * torch.eye(width)) / (freedom + prior_images)
    # About the classes' centre, which changes no decision but keeps the logits small for fp32.
    centre = sums.class_means[present].mean(0)
    offsets = sums.class_means - centre
    weight = torch.linalg.solve(covariance, offsets.T).T
    if cosine:
        distances = (weight * offsets).sum(1, keepdim=True).clamp(min=_TINY).sqrt()
        stretch = distances[present].mean() / distances
        weight, offsets = weight * stretch, offsets * stretch
    bias = -(weight * (centre + offsets / 2)).sum(1)
    return (weight * present[:, None]).float(), torch.where(present, bias, _NEVER).float()


def carry(old: Sums, before: Sums, after: Sums, cross_DD: Tensor, ridge: float) -> Sums:
    """Move `old` sums into the space of new prompts, without their images.

    `before` and `after` sum the same current images under the old and the new prompts, and
    `cross` is Σ f_before f_afterᵀ. They give an affine map, held to the identity as if `ridge`
    more images had not moved. What it leaves unexplained is added as noise.
    """
    scatter, identity = before.scatter(), torch.eye(len(cross_DD)).double()
    cross = cross_DD - before.images * torch.outer(before.mean, after.mean)
    variance = (scatter.trace() + _PRIOR_VARIANCE) / before.images / len(scatter)
    linear = identity + torch.linalg.solve(scatter + ridge * variance * identity, cross - scatter)
    shift = after.mean - before.mean @ linear
    unexplained = (
        after.scatter() - linear.T @ cross - cross.T @ linear + linear.T @ scatter @ linear
    )

    mean = old.mean @ linear + shift
    moved_scatter = linear.T @ old.scatter() @ linear + old.images / before.images * unexplained
    return Sums(
        old.counts,
        old.class_sums @ linear + old.counts[:, None] * shift,
        pack(moved_scatter + old.images * torch.outer(mean, mean)),
    )
