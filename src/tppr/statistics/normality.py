"""How far patches lie from those of the good images, by their Mahalanobis distance.

Shapes: V views, T patches of a view, C channels.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tppr.core.records import Record
from tppr.statistics.sums import Statistics

# The constants were chosen on validation images, with each class of four sets as the good one.

# Of the mean variance, added to every direction.
_RIDGE = 0.03
_WORST_PATCHES = 3
# The worst patches of about 19 in 20 new good images lie within so many times a taught patch's
# distance, or more if the patches vary along fewer than the usual share of all directions...
_TAIL, _USUAL_FREEDOM = 2.7, 0.63
# ...and further by this times the channels over the taught patches, since few are fitted too well.
_PER_CHANNEL = 10.0
# The worst of many tiles is worse than one.
_MORE_TILES = 0.1
_TINY = 1e-12


@dataclass(frozen=True)
class Normality(Record):
    depths: Tensor
    """That are blended into a patch."""
    mean: Tensor
    whitening: Tensor
    """(C, C) Scaled so that few new good images score over 1."""

    @classmethod
    def of(cls, patches: Statistics, depths: tuple[int, ...], views: float) -> Self:
        """`views` is how many each good image has given."""
        variances_C, axes_CC = torch.linalg.eigh(patches.scatter() / patches.images)
        variances_C = variances_C.clamp(min=0)
        damped_C = variances_C + _RIDGE * variances_C.mean() + _TINY
        freedom = float((variances_C / damped_C).mean().clamp(min=_USUAL_FREEDOM / 2))
        tail = _TAIL * max(1, _USUAL_FREEDOM / freedom) ** 2 * views**_MORE_TILES
        bound = freedom * (tail + _PER_CHANNEL * patches.width * views / patches.images)
        whitening_CC = axes_CC * (damped_C * bound * patches.width).rsqrt()
        return cls(torch.tensor(depths), patches.mean.float(), whitening_CC.float())

    def distances(self, patches_VTC: Tensor) -> Tensor:
        return ((patches_VTC - self.mean) @ self.whitening).square().sum(-1)


def strangeness(distances_BVT: Tensor) -> Tensor:
    """Of each picture: the mean of the worst patches in its worst view."""
    worst = min(_WORST_PATCHES, distances_BVT.shape[-1])
    return distances_BVT.topk(worst).values.mean(-1).amax(1)
