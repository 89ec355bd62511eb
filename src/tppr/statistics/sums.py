"""The statistics of some images' features: counts, class sums and one second moment, on the CPU.

Shapes: B images, D width, N classes.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.records import STORED_AS, Record, Tensors

STEP = 2.0**-15
"""Of a feature. Stored statistics count in it, so it is part of the model format."""

# A guess, worth one image, at a class's total variance in unit features. It keeps the head
# finite when no class has two distinct images.
PRIOR_VARIANCE = 0.3
# Leaves int64 room to add such parts. Unit features reach it at a billion images.
_MOST_STEPS = 2**60
# In steps. Two variances below it can be added.
_MOST_VARIANCE = 2**62


def on_grid(features: Tensor) -> Tensor:
    """Whole steps, towards zero: a privacy budget rests on features of at most unit length."""
    return (features.cpu().double() / STEP).trunc() * STEP


@dataclass(frozen=True)
class RealSums(Record):
    """Sums before any rounding. A method that trains sends these, as it has no use for the bits."""

    counts: Tensor
    class_sums: Tensor
    second_moment: Tensor

    @classmethod
    def of(
        cls,
        features_BD: Tensor,
        labels: Tensor,
        classes: int,
        moment: torch.dtype = torch.float64,
        in_moment: Tensor | slice = slice(None),
    ) -> Self:
        """Exact for up to 2²³ unit features `on_grid`. A float32 `moment` halves the upload."""
        features, labels = features_BD.cpu().double(), labels.cpu()
        class_sums = features.new_zeros(classes, features.shape[1]).index_add_(0, labels, features)
        counts = labels.bincount(minlength=classes).double()
        features = features[in_moment]
        return cls(counts, class_sums, pack(features.T @ features).to(moment))

    @classmethod
    def empty(cls, width: int, classes: int = 0) -> Self:
        return cls.of(torch.zeros(0, width), torch.zeros(0, dtype=torch.int64), classes)

    def fault(self, images: int) -> str | None:
        return counts_fault(self.counts, images)

    def rounded(self) -> "Statistics":
        steps = self.counts / STEP, self.class_sums / STEP**2, self.second_moment / STEP**2
        if not all((part.abs() < _MOST_STEPS).all() for part in steps):
            raise TpprError("The sums of the features are too large, or not finite.")
        counts, class_sums, moment = (part.round().long() for part in steps)
        no_noise = counts.new_zeros(len(counts), 0), counts.new_zeros(0)
        return Statistics(counts, class_sums, moment, *no_noise)


@dataclass(frozen=True)
class Statistics(Record):
    """In whole steps. So no order of adding can matter, and a subtraction leaves no trace."""

    IS_EXACT: ClassVar[bool] = True

    whole_counts: Tensor = field(metadata={STORED_AS: "counts"})
    """(N,) In steps, since noise makes a count fractional."""
    whole_sums: Tensor = field(metadata={STORED_AS: "class_sums"})
    """(N, D) In squared steps like the moment, or rounding would swamp a narrow class's scatter."""
    whole_moment: Tensor = field(metadata={STORED_AS: "second_moment"})
    """Σ ffᵀ over all images. It is symmetric, so this is its upper triangle."""
    class_noise: Tensor
    """(N, 2) In steps, the variance of a privacy budget's noise in a count and in each entry of a
    class's sum, or (N, 0) without one. Variances too add over sites, lessons and classes."""
    moment_noise: Tensor
    """(1,) The same on the second moment's diagonal, and half that off it; or (0,)."""
    patches: Tensors = field(default_factory=dict)
    """With a good class, the `Statistics` of its images' patches, as one class. None are zeros."""

    def __post_init__(self) -> None:
        for name, part in vars(self).items():
            object.__setattr__(self, name, part if name == "patches" else part.cpu())

    @classmethod
    def of(
        cls, features_BD: Tensor, labels: Tensor, classes: int, unlabelled: int = 0
    ) -> "Statistics":
        """The last `unlabelled` rows are no classes. Their images stay out of the second moment."""
        features_BD, has_label = on_grid(features_BD), labels.cpu() < classes - unlabelled
        return RealSums.of(features_BD, labels, classes, in_moment=has_label).rounded()

    @classmethod
    def empty(cls, width: int, classes: int = 0, noisy: bool = False) -> Self:
        triangle = width * (width + 1) // 2
        shapes = [classes], [classes, width], [triangle], [classes, 2 * noisy], [int(noisy)]
        counts, sums, moment, class_noise, moment_noise = (
            torch.zeros(shape, dtype=torch.int64) for shape in shapes
        )
        return cls(counts, sums, moment, class_noise, moment_noise)

    def with_patches(self, patches: "Statistics | None") -> Self:
        return replace(self, patches=patches.to_tensors() if patches else {})

    def __add__(self, other: Self) -> Self:
        """`other` may know more classes."""
        return self.spread(range(self.classes), other.classes)._each_with(other, torch.add)

    def __sub__(self, part: Self) -> Self:
        return self._each_with(part, torch.sub)

    def _each_with(self, other: Self, operation: Callable[[Tensor, Tensor], Tensor]) -> Self:
        ours, theirs, zero = self.to_tensors(), other.to_tensors(), torch.tensor(0)
        return self.from_tensors(
            {key: operation(ours.get(key, zero), theirs.get(key, zero)) for key in ours | theirs}
        )

    def rows(self, which: list[int] | slice) -> Self:
        return self._each_by_class(lambda part: part[which])

    def spread(self, rows: Sequence[int] | Tensor, classes: int) -> Self:
        """Add each row to the one that `rows` names, among so many."""
        places = torch.as_tensor(rows).long()

        def added(part: Tensor) -> Tensor:
            return part.new_zeros(classes, *part.shape[1:]).index_add_(0, places, part)

        variances = added(self.class_noise.double()), self.moment_noise
        if any((part >= _MOST_VARIANCE).any() for part in variances):
            raise TpprError("This model has no room for more noise in its sums. Teach a new model.")
        return self._each_by_class(added)

    def _each_by_class(self, change: Callable[[Tensor], Tensor]) -> Self:
        counts, sums, noise = map(change, (self.whole_counts, self.whole_sums, self.class_noise))
        return replace(self, whole_counts=counts, whole_sums=sums, class_noise=noise)

    def fault(self, images: int) -> str | None:
        if not self.is_noisy:
            return counts_fault(self.counts, images)
        is_possible = (self.class_noise >= 0).all() and (self.moment_noise >= 0).all()
        return None if is_possible else "it states a negative variance"

    @property
    def is_noisy(self) -> bool:
        return bool(self.moment_noise.numel())

    @property
    def classes(self) -> int:
        return len(self.whole_counts)

    @property
    def width(self) -> int:
        return self.whole_sums.shape[1]

    @property
    def counts(self) -> Tensor:
        return self.whole_counts.double() * STEP

    @property
    def class_sums(self) -> Tensor:
        return self.whole_sums.double() * STEP**2

    @property
    def second_moment(self) -> Tensor:
        return self.whole_moment.double().mul_(STEP**2)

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
        return unpack(self.second_moment).addr_(self.mean, self.mean, alpha=-self.images)

    def within_scatter(self) -> Tensor:
        """(D, D) about each image's class mean."""
        return unpack(self.second_moment).addmm_(self.class_sums.T, self.class_means, alpha=-1)


def total_of(parts: Iterable[Statistics | None]) -> Statistics | None:
    total = None
    for part in filter(None, parts):
        total = total + part if total else part
    return total


def counts_fault(counts: Tensor, images: int) -> str | None:
    if (counts < 0).any() or (counts % 1).any() or counts.sum() > images:
        return f"its class counts are not possible for {images} images"
    return None


def pack(symmetric: Tensor) -> Tensor:
    return symmetric[torch.ones_like(symmetric, dtype=torch.bool).triu()]


def unpack(triangle: Tensor) -> Tensor:
    width = math.isqrt(2 * len(triangle))
    upper = triangle.new_zeros(width, width)
    upper.masked_scatter_(torch.ones_like(upper, dtype=torch.bool).triu(), triangle)
    return upper + upper.triu(1).T
