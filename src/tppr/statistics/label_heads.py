"""A head for each label, where an image may have several: ridge regressions on one shared scatter.

Shapes: L labels, D width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tppr.statistics.gcv import fitted_freedom
from tppr.statistics.standardised import Standardised
from tppr.statistics.tuned_discriminant import least_error

# Chosen on validation images of four sets. Real scores have heavier tails than Gaussians, and a
# rare label's full prior would hide it.
_TEMPERATURE, _PRIOR = 1.25, 0.35
# Guesses, each worth one image: a score's variance, and the gap between the two means.
_PRIOR_VARIANCE, _PRIOR_GAP = 0.1, 0.5
_LEAST_GAP = 0.05


def label_heads(
    data: Standardised, has_label: Tensor, candidates: Sequence[slice]
) -> tuple[Tensor, Tensor]:
    """Weight and bias of each label's logit. The mean over the `candidates` for the columns did
    better in validation than the best of them."""
    images, (counts_L, sums_LD) = data.images, data.of_labels(has_label)
    weight_LD, grown_LD, pull = torch.zeros_like(sums_LD), torch.zeros_like(sums_LD), 0.0
    for candidate in candidates if images > 1 else ():
        columns, scatter, sums_LR, penalty = least_error(data, sums_LD, counts_L, [candidate])
        # Left out, an image's error would be so many times as large.
        growth = 1 / (1 - fitted_freedom(scatter, images, penalty) / images)
        solved_LD = scatter.from_basis(scatter.solve(sums_LR, penalty)) / len(candidates)
        weight_LD[:, columns] += solved_LD
        grown_LD[:, columns] += growth * solved_LD
        pull += (growth - 1) / len(candidates)

    # Left out, a taught image would score as by the grown weight, less the `pull` of its own label.
    share_L = counts_L / images
    label_scatter_L = (counts_L * (1 - share_L)).clamp(min=0.5)
    explained_L = (grown_LD * sums_LD).sum(1)
    within_L = ((grown_LD @ data.scatter_DD) * grown_LD).sum(1) - explained_L**2 / label_scatter_L
    variance_L = (within_L.clamp(min=0) + _PRIOR_VARIANCE) / (images + 1)
    gap_L = (explained_L - pull * label_scatter_L + _PRIOR_GAP) / (label_scatter_L + 1)
    gap_L = gap_L.clamp(min=_LEAST_GAP)
    slope_L = gap_L / variance_L / _TEMPERATURE
    odds_L = (counts_L + 0.5) / (images - counts_L + 0.5)
    weight_LD *= slope_L[:, None] * data.scale_D
    bias_L = _PRIOR * odds_L.log() - slope_L * gap_L * (0.5 - share_L)
    return weight_LD.float(), (bias_L - weight_LD @ data.statistics.mean).float()
