"""A frozen encoder read at several depths, and a head that is a function of their statistics.

Its depths, shrinkage and temperature all follow from those. So the order of the images and
their split among lessons cannot matter, and no image is held out.

Under a privacy budget it reads one depth: noise grows with the width, and on validation images more
depths cost more than they gave.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate

import torch
from pydantic import Field
from torch import Tensor

from tppr.core.label_sets import membership
from tppr.core.records import Tensors
from tppr.core.settings import Section
from tppr.methods.ingredients.summing import StatisticsMethod, StatisticsModel
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.readout import PATCHES, Pooling, Readout, ReadoutText, Tap, parse_readout
from tppr.nn.encoders.sight import Sight
from tppr.nn.heads.classifier import Classifier, Inspection
from tppr.statistics.contrasts import Contrasts
from tppr.statistics.label_heads import label_heads
from tppr.statistics.noisy_discriminant import noisy_discriminant
from tppr.statistics.normality import Normality
from tppr.statistics.solving_time import seconds_to_solve
from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tuned_discriminant import tuned_discriminant

# Poolings and quarters of the encoder's depth, the most useful first. Stored statistics rest on
# this order, so it is part of the model format.
_USEFUL_TAPS = (
    ("class", 4),
    ("mean", 3),
    ("mean", 2),
    ("mean", 1),
    ("mean", 4),
    ("class", 3),
    ("class", 2),
    ("class", 1),
)
_MOST_CANDIDATES = 4


class TotalsOptions(Section):
    readout: ReadoutText = ""
    """Depths to read, the most useful first, such as "class 12, mean 6". Empty: our choice."""
    width: int = Field(default=3072, ge=1, le=16384)
    """Most features in our choice of depths. D of them cost a site 4·D² bytes a task."""
    spread: bool = False
    """In our choice, read the first half's patches by their spread, and not by their mean."""


class TotalsSettings(Section):
    totals: TotalsOptions = TotalsOptions()


def quarter(encoder: Encoder, quarters: int) -> int:
    return round(quarters * encoder.depth / 4)


def chosen_readout(options: TotalsOptions, encoder: Encoder) -> Readout:
    if options.readout:
        return parse_readout(options.readout)
    has_class_token = Tap("class", encoder.depth) in encoder.taps

    def read_as(pooling: str, quarters: int) -> Pooling:
        if pooling == "class":
            return "class" if has_class_token else "mean"
        return "spread" if options.spread and quarters <= 2 else "mean"

    taps = dict.fromkeys(
        Tap(read_as(pooling, quarters), depth)
        for pooling, quarters in _USEFUL_TAPS
        if (depth := quarter(encoder, quarters))
    )
    widths = accumulate(encoder.taps[tap] for tap in taps)
    fitting = sum(width <= options.width for width in widths)
    return tuple(taps)[: max(1, fitting)]


class TotalsModel(StatisticsModel):
    settings: TotalsSettings
    corrects_for_sites = inspects = True

    @cached_property
    def readout(self) -> Readout:
        options = self.settings.totals
        taps = chosen_readout(options, self.encoder)
        # The tiles take the place of the less useful half.
        return taps[: -(-len(taps) // 2)] if self.purpose.tiles and not options.readout else taps

    @cached_property
    def sight(self) -> Sight:
        taps, depths = self.encoder.taps, [quarter(self.encoder, n) or 1 for n in (1, 2, 3, 4)]
        # A convolutional network's stages differ in shape, and cannot be blended.
        alike = {d for d in depths if taps[Tap(PATCHES, d)] == taps[Tap(PATCHES, depths[2])]}
        sight = Sight(self.encoder, self.readout, depths[2] if self.purpose.tiles else 0)
        return sight.with_patches(alike if self.purpose.good else ())

    @cached_property
    def _candidates(self) -> list[slice]:
        """The readout up to some tap; and the tiles, alone or with all of it."""
        ends = [block.columns.stop for block in self.sight.blocks[: len(self.readout)]]
        stride = -(-len(ends) // _MOST_CANDIDATES)
        whole = [slice(end) for end in sorted({ends[0], *ends[::-stride]})]
        return whole + [slice(ends[-1], None), slice(None)] * bool(self.purpose.tiles)

    def solve(
        self, statistics: Statistics, classes: int, contrasts: Contrasts | None = None
    ) -> Classifier:
        return self._for_one_label(self._standardised(statistics, contrasts), classes)

    def _standardised(self, statistics: Statistics, contrasts: Contrasts | None) -> Standardised:
        return Standardised(statistics, contrasts, self._candidates[-1].stop)

    def _for_one_label(self, data: Standardised, classes: int) -> Classifier:
        head = tuned_discriminant(data, self._candidates)
        classifier = self.linear(head.weight[:classes], head.bias[:classes])
        if head.familiarity is None:
            return classifier
        familiarity = head.familiarity.to(self.encoder.device)
        return replace(classifier, familiarity=familiarity.to_tensors())

    def _head(self, data: Standardised, names: Sequence[str]) -> Classifier:
        if not self.purpose.multi_label:
            return self._for_one_label(data, len(names))
        return self.linear(*label_heads(data, self._has_label(names), self._candidates))

    def _has_label(self, names: Sequence[str]) -> Tensor:
        several = self.purpose.multi_label
        return torch.from_numpy(membership(names)) if several else torch.eye(len(names)).bool()

    def head(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        return self._head(self._standardised(statistics, contrasts), names)

    def classifier(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        data, sight, normality = self._standardised(statistics, contrasts), self.sight, Tensors()
        if good_images := float(statistics.counts[self.good_labels(names)].sum()):
            patches, depth = Statistics.from_tensors(statistics.patches), sight.patch_depths[0]
            in_a_view = self.encoder.taps[Tap(PATCHES, depth)] / sight.channels(depth)
            views = patches.images / in_a_view / good_images
            normality = Normality.of(patches, sight.patch_depths, views).to_tensors()
        by_block = data.heads_by_block(self._has_label(names), [b.columns for b in sight.detailed])
        inspection = Inspection(by_block, torch.tensor(sight.tile_depth), normality)
        stored = inspection.to(self.encoder.device).to_tensors()
        return replace(self._head(data, names), inspection=stored)

    def seconds_to_solve(self) -> float:
        return seconds_to_solve(self.width)


class NoisyTotalsModel(StatisticsModel):
    settings: TotalsSettings

    @cached_property
    def readout(self) -> Readout:
        options = self.settings.totals
        return chosen_readout(options, self.encoder)[: None if options.readout else 1]

    def solve(
        self, statistics: Statistics, classes: int, contrasts: Contrasts | None = None
    ) -> Classifier:
        weight, bias = noisy_discriminant(statistics)
        return self.linear(weight[:classes], bias[:classes])

    def seconds_to_solve(self) -> float:
        return seconds_to_solve(self.width)


METHOD = StatisticsMethod.of(
    TotalsSettings,
    TotalsModel,
    noisy_model=NoisyTotalsModel,
    fixed=("totals.readout", "totals.width", "totals.spread"),
)
