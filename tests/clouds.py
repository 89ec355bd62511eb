"""Made-up features, and the default head on them."""

import torch
import torch.nn.functional as F

from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tuned_discriminant import tuned_discriminant

EVERYTHING = [slice(0, None)]


def clouds(counts, width, *, spread=2.0, seed=0):
    """Unit features around centres that depend on the number of classes and the width alone."""
    centres = torch.randn(len(counts), width, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    noise = torch.randn(len(labels), width, generator=torch.Generator().manual_seed(seed))
    return F.normalize(3 + centres[labels] + spread * noise), labels


def fit(features, labels, candidates=EVERYTHING):
    return tuned_discriminant(
        Standardised(Statistics.of(features, labels, int(labels.max()) + 1)), candidates
    )


def logits(head, features):
    return F.linear(features, head.weight, head.bias)
