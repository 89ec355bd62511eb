"""Sum a site's features under no prompts, without holding them all."""

from collections.abc import Callable

import torch
from torch import Tensor

from tppr.data.images import Images
from tppr.data.streams import pixels_of
from tppr.encoders.encoder import Encoder
from tppr.encoders.readout import Readout
from tppr.heads.classifier import directions
from tppr.heads.sums import Sums

COUNT = "count"

_SUMMED_AT_ONCE = 4096


def summed_features(
    backbone: Encoder,
    data: Images,
    readout: Readout,
    classes: int,
    embed: Callable[[Tensor], Tensor] = directions,
) -> Sums:
    def sums_of(part: Images) -> Sums:
        features = [backbone.features(own, backbone.no_prompts, readout) for own in pixels_of(part)]
        return Sums.of(embed(torch.cat(features)), part.labels, classes)

    starts = range(0, len(data), _SUMMED_AT_ONCE)
    each = (sums_of(data[start : start + _SUMMED_AT_ONCE]) for start in starts)
    return sum(each, next(each))
