"""Statistics as heads are fitted on them: centred, of unit variance, and rid of sites' offsets.

Shapes: N classes that have images, D width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.statistics.contrasts import Contrasts
from tppr.statistics.offsets import Offsets
from tppr.statistics.sums import Statistics

# Of an entry of a unit-length feature. It lies above what rounding the features adds.
_LEAST_VARIANCE = 1e-8


class Standardised:
    def __init__(
        self, statistics: Statistics, contrasts: Contrasts | None = None, width: int | None = None
    ) -> None:
        """Any columns beyond the `width` become zeros."""
        self.statistics, self.present = statistics, statistics.counts > 0
        self.counts_N = counts_N = statistics.counts[self.present]
        self.images = images = int(statistics.images)
        self.scatter_DD = statistics.scatter()
        self.raw_scatter_D = self.scatter_DD.diagonal().clamp(min=0)
        # As if one more image had the mean variance: few images agree in some dimension by chance.
        variances_D = self.raw_scatter_D[:width] / images
        scale_D = (variances_D + variances_D.mean() / images + _LEAST_VARIANCE).rsqrt()
        self.scale_D = F.pad(scale_D, (0, statistics.width - len(scale_D)))
        self.scatter_DD.mul_(self.scale_D).mul_(self.scale_D[:, None])
        sums_ND = statistics.class_sums[self.present] - counts_N[:, None] * statistics.mean
        self.sums_ND = sums_ND * self.scale_D
        self.offsets: Offsets | None = None
        self.rank = images - 1
        if contrasts and contrasts.classes and images > len(counts_N) > 1:
            self._take_out_offsets(contrasts.rows(self.present.nonzero()[:, 0].tolist()))

    def _take_out_offsets(self, contrasts: Contrasts) -> None:
        counts_N, sums_ND = self.counts_N, self.sums_ND
        within = self.scatter_DD.trace() - (sums_ND.square().sum(1) / counts_N).sum()
        noise = float(within.clamp(min=0)) / (self.images - len(counts_N))
        if offsets := Offsets.of(contrasts, counts_N, sums_ND, self.scale_D, noise):
            offsets.take_out(self.scatter_DD, counts_N, sums_ND)
            self.offsets, self.rank = offsets, self.rank + 2 * len(offsets.parts_KD)

    def of_labels(self, has_label: Tensor) -> tuple[Tensor, Tensor]:
        """Counts and sums by column, of a (classes, labels) table that may lack the last rows."""
        lacking = has_label.new_zeros(len(self.present) - len(has_label), has_label.shape[1])
        has_NL = torch.cat([has_label, lacking])[self.present].double()
        return self.counts_N @ has_NL, has_NL.T @ self.sums_ND

    def heads_by_block(self, has_label: Tensor, blocks: list[slice]) -> Tensor:
        """(labels, D) A ridge regression on each block alone. One on all of them would point at
        nothing, as its blocks cancel each other."""
        _, sums_LD = self.of_labels(has_label)
        weight_LD = torch.zeros_like(sums_LD)
        for columns in blocks:
            damped = self.scatter_DD[columns, columns].clone()
            damped.diagonal().add_(len(damped))
            weight_LD[:, columns] = torch.linalg.solve(damped, sums_LD[:, columns], left=False)
        return (weight_LD * self.scale_D).float()
