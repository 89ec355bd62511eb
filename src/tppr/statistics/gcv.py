"""Generalised cross-validation of ridge regression on labels of 0 and 1, from statistics alone.

GCV (Golub, Heath and Wahba, 1979) estimates the leave-one-out error, so it compares penalties and
sets of features with no image held out.

Shapes: N classes, R size of the scatter's basis.
"""

from torch import Tensor

from tppr.statistics.tridiagonal import Tridiagonal


def fitted_freedom(scatter: Tridiagonal, images: int, penalty: float) -> float:
    values = scatter.values_R[1 - images :].clamp(min=0)  # any others are zero but for rounding
    return float(1 + (values / (values + penalty)).sum())


def gcv_error(
    scatter: Tridiagonal, sums_NR: Tensor, counts_N: Tensor, images: int, penalty: float
) -> float:
    """The squared error on a new image. Scatter and sums are about the mean of all images."""
    weight_NR = scatter.solve(sums_NR, penalty)
    explained = (weight_NR * (sums_NR + penalty * weight_NR)).sum()
    label_scatter = counts_N.sum() - counts_N.square().sum() / images
    unfitted = 1 - fitted_freedom(scatter, images, penalty) / images
    return float((label_scatter - explained) / images / unfitted**2)
