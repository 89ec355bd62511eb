"""One pass over several sites' images, with a row for each site's each label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tppr.data.streams import ImageStream
from tppr.federated.cells import UNLABELLED, no_numbers
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Checkpoint


@dataclass(frozen=True)
class CellSums:
    """The rows of unlabelled images come last."""

    sites: Tensor
    labels: Tensor
    statistics: Statistics
    feature_hashes: Tensor

    def labelled(self) -> tuple[Tensor, Statistics]:
        labels = self.labels[self.labels != UNLABELLED]
        return labels, self.statistics.rows(slice(len(labels)))


def as_unlabelled(stream: ImageStream) -> ImageStream:
    return replace(stream, labels=torch.full_like(stream.labels, UNLABELLED))


def recorded_digests(stream: ImageStream) -> Tensor:
    """As a `History` has them."""
    return torch.where(stream.labels == UNLABELLED, ~stream.digests, stream.digests)


def sum_by_cell(
    model: StatisticsModel,
    streams: Sequence[ImageStream],
    sites: Sequence[Tensor],
    names: Sequence[str],
    checkpoint: Checkpoint | None = None,
) -> CellSums:
    """`sites`, joined, has that of each image. `names` are the model's for the labels."""
    labels = torch.cat([no_numbers(), *(stream.labels for stream in streams)])
    keys = torch.stack([labels == UNLABELLED, torch.cat([no_numbers(), *sites]), labels], dim=1)
    keys, rows = keys.unique(dim=0, return_inverse=True) if len(keys) else (keys, labels)
    parts = [
        replace(stream, labels=its_rows)
        for stream, its_rows in zip(streams, rows.split(list(map(len, streams))), strict=True)
    ]
    statistics_of = partial(Statistics.of, unlabelled=int(keys[:, 0].sum()))
    good = torch.isin(keys[:, 2], model.good_labels(names)).nonzero()[:, 0]
    summed = model.summed(parts, len(keys), checkpoint, statistics_of, good)
    return CellSums(keys[:, 1], keys[:, 2], summed.statistics, summed.feature_hashes)
