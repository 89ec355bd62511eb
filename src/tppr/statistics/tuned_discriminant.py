"""A linear discriminant whose features, shrinkage and temperature all follow from its statistics.

Shapes: N classes that have images, D width, R size of the scatter's basis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.statistics.familiarity import NEVER, Familiarity
from tppr.statistics.gcv import gcv_error
from tppr.statistics.sharpness import tuned_sharpness, unfitted_share
from tppr.statistics.standardised import Standardised
from tppr.statistics.tridiagonal import Tridiagonal
from tppr.statistics.variety import Variety

# For each standardised dimension, strongest first. Weaker ones gained nothing on validation images,
# though GCV asks for them where images are fewer than dimensions.
_PENALTIES = [2 ** (step / 2) for step in range(8, -11, -1)]
# Images that were taken out with slightly other features leave eigenvalues below zero, which GCV
# would take for signal. A penalty is at least so many times the lowest.
_OVER_NEGATIVE = 4
# Errors this close are a tie, which goes to the simpler model, so rounding cannot decide it.
_TIE = 1e-4
# Among many classes, the angle to a whitened mean tells more than the distance, and among few it
# tells less. At this number, the means are moved halfway to one length.
_CLASSES_FOR_HALF_COSINE = 10
# A mean's own error varies about the expected one. Taking all of that off would leave some classes
# of one image with no length, and they would win the images of many others. So a mean that comes
# out shorter than most may keep up to this share of it.
_ERROR_IN_DOUBT = 0.3
# Of a mean's squared distance from the centre, this share counts as real however few its images.
_LEAST_REAL_SHARE = 0.1
_LEAST_DISTANCE = 1e-12
# The shared covariance is the common classes'. A rare one's new images spread further than it says,
# so its boundary moves out by up to this share of the way from the middle to a rival's mean...
_ROOM_FOR_RARE = 0.6
# ...by half of that once it has so many images, and never so far that rivals lead by fewer nats.
_NOT_RARE, _LEAD_KEPT = 50, 6.0


@dataclass(frozen=True)
class TunedHead:
    weight: Tensor
    """A row for every class, and zeros in the columns that were not chosen."""
    bias: Tensor
    columns: slice
    penalty: float
    familiarity: Familiarity | None = None
    """None if only one class has images."""


@dataclass(frozen=True)
class _Fit:
    """Gaussian classes that share one shrunk covariance, about the centre of their means."""

    penalty: float
    weight_NR: Tensor
    real_N: Tensor
    """Each mean's squared Mahalanobis distance less what its own error adds, even below zero."""
    squared_lengths_N: Tensor
    """The same, kept above zero."""
    errors_N: Tensor
    """What was taken off for that error."""
    sharpness: float

    @classmethod
    def of(
        cls, scatter: Tridiagonal, sums_NR: Tensor, counts: Tensor, penalty: float, real: float
    ) -> Self:
        # The scatter within the classes is the total one less a part of rank N, so Woodbury's
        # identity gives its inverse, and the trace of that.
        solved_NR = scatter.solve(sums_NR, penalty)
        root, failed = torch.linalg.cholesky_ex(counts.diag() - solved_NR @ sums_NR.T)
        if failed:  # images were taken out on other hardware, whose features differ a little
            return cls.of(scatter, sums_NR, counts, 2 * penalty, real)
        weight_NR, means_NR = torch.cholesky_solve(solved_NR, root), sums_NR / counts[:, None]
        inverse_trace = (1 / (scatter.values_R + penalty)).sum() + (weight_NR * solved_NR).sum()
        unfitted = unfitted_share(counts, len(scatter.values_R) - penalty * inverse_trace)

        # A mean of n images is itself off by 1/n of an image's squared distance. Left in, that
        # would push every image away from the rare classes.
        image_distance = (1 - unfitted) / unfitted
        mean_errors_N = image_distance / counts

        # About the classes' centre, so that each class counts once.
        means_NR, weight_NR = means_NR - means_NR.mean(0), weight_NR - weight_NR.mean(0)
        distances_N = (weight_NR * means_NR).sum(1)
        scatters_N = distances_N - penalty * weight_NR.square().sum(1)
        scale = tuned_sharpness(counts, distances_N, scatters_N, unfitted, real)

        least_N = distances_N - mean_errors_N
        usual = (least_N * counts).sum() / counts.sum()
        real_N = usual.clamp(least_N, least_N + _ERROR_IN_DOUBT * mean_errors_N)
        floor_N = _LEAST_REAL_SHARE * distances_N + _LEAST_DISTANCE
        return cls(
            penalty, weight_NR, real_N, real_N.clamp(min=floor_N), distances_N - real_N, scale
        )


def tuned_discriminant(data: Standardised, candidates: Sequence[slice]) -> TunedHead:
    """Fit unit-length features, on the best of the `candidates` for their columns.

    List the simplest candidate first. The logits are calibrated for equally likely classes.
    """
    statistics, present, images = data.statistics, data.present, data.images
    class_sums = statistics.class_sums
    weight, bias = torch.zeros_like(class_sums), torch.where(present, 0.0, NEVER).double()
    if present.sum() < 2:
        return TunedHead(weight.float(), bias.float(), candidates[0], 0.0)

    counts, sums_ND, scale, offsets = data.counts_N, data.sums_ND, data.scale_D, data.offsets
    variety = Variety(counts, statistics.class_means[present], data.raw_scatter_D)
    columns, scatter, sums_NR, penalty = least_error(data, sums_ND, counts, candidates)
    real = variety.share_not_luck(candidates[0], columns)
    fit = _Fit.of(scatter, sums_NR, counts, penalty, real)

    stretch_N = _towards_one_length(fit.squared_lengths_N)
    rows_ND = stretch_N[:, None] * scatter.from_basis(fit.weight_NR)
    lengths_N = stretch_N.square() * fit.real_N
    means_ND = sums_ND[:, columns] / counts[:, None]
    bias_N = -rows_ND @ means_ND.mean(0) - lengths_N / 2
    # How far a row's new images are expected to lead over a column's class.
    logits_NN = F.linear(means_ND, rows_ND, bias_N)
    leads_NN = (logits_NN.diagonal() - stretch_N * fit.errors_N)[:, None] - logits_NN
    room_N = _room_for_rare(counts, leads_NN.fill_diagonal_(torch.inf).amin(0), fit.sharpness)
    bias_N, leads_NN = bias_N + room_N, leads_NN - room_N
    if offsets:
        parts_KR = scatter.into_basis(offsets.parts_KD[:, columns])
        solved_KD = scatter.from_basis(scatter.solve(parts_KR, fit.penalty))
        slopes_ND, levels_N = offsets.allowance(columns, solved_KD, fit.penalty, images, leads_NN)
        rows_ND, bias_N = rows_ND + slopes_ND, bias_N + levels_N

    read = torch.zeros_like(scale)
    read[columns] = scale[columns]
    weight[present, columns] = fit.sharpness * rows_ND * scale[columns]
    bias[present] = fit.sharpness * bias_N - weight[present] @ statistics.mean

    # A constant changes no score, and tells familiarity what lead to expect of a new image.
    centre, (reach, farther) = statistics.class_means[present].mean(0), variety.expected(columns)
    lead = reach * fit.sharpness * lengths_N.mean()
    bias[present] -= (weight[present] @ centre + bias[present]).mean() + lead / 2
    familiarity = Familiarity.rounded(centre, read, weight, bias, farther)
    return TunedHead(weight.float(), bias.float(), columns, penalty, familiarity)


def least_error(
    data: Standardised, sums_ND: Tensor, counts: Tensor, candidates: Sequence[slice]
) -> tuple[slice, Tridiagonal, Tensor, float]:
    """The best columns, their scatter, the sums in its basis, and the best penalty."""
    scatters = [(kept, Tridiagonal(data.scatter_DD[kept, kept], data.rank)) for kept in candidates]
    lowest = min(float(scatter.values_R[0]) / scatter.width for _, scatter in scatters)
    trials = []
    for columns, scatter in scatters:
        sums_NR = scatter.into_basis(sums_ND[:, columns])
        penalties = (
            scatter.width * max(penalty, -_OVER_NEGATIVE * lowest) for penalty in _PENALTIES
        )
        trials += [(columns, scatter, sums_NR, penalty) for penalty in penalties]
    if counts.max() == 1:  # an image left out takes its class with it
        return trials[0]
    errors = [
        gcv_error(matrix, sums, counts, data.images, ridge) for _, matrix, sums, ridge in trials
    ]
    tied = min(errors) + _TIE * abs(min(errors))
    return next(trial for trial, error in zip(trials, errors, strict=True) if error <= tied)


def _towards_one_length(squared_N: Tensor) -> Tensor:
    classes = len(squared_N)
    return (squared_N.mean() / squared_N) ** (classes / (classes + _CLASSES_FOR_HALF_COSINE) / 2)


def _room_for_rare(counts_N: Tensor, leads_N: Tensor, sharpness: float) -> Tensor:
    """`leads` are of each class's nearest rival over it. Several rare classes share the room, and
    one of a single image has its own allowance."""
    usual = counts_N.square().sum() / counts_N.sum()
    rarity_N = (1 - counts_N / usual).clamp(min=0) ** 4 * (1 - 1 / counts_N)
    rarity_N /= 1 + (counts_N / _NOT_RARE) ** 2
    spare_N = leads_N - _LEAD_KEPT / max(sharpness, _LEAST_DISTANCE)
    room_N = spare_N.minimum(_ROOM_FOR_RARE * leads_N).clamp(min=0)
    return room_N * rarity_N / rarity_N.sum().clamp(min=1)
