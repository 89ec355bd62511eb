"""What a model reads of a picture's views: one feature for the picture, and the views' patches.

Shapes: B pictures, V views of each, T patches of a view, C channels, D width. With tiles, the first
view is the whole picture. Nothing here depends on how often a tile is repeated.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.core.records import Tensors
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.queries import Patches, queried
from tppr.nn.encoders.readout import PATCHES, Readout, Tap, pooled

_OF_TILES = "max", "min", "spread"
_ANY_NUMBER = 2**31


class Block(NamedTuple):
    """Neighbouring columns of the feature that were pooled in one way, at one depth."""

    pooling: str
    depth: int
    columns: slice


class Seen(NamedTuple):
    """Of some views."""

    pooled: Tensor
    """(V, D)"""
    patches: dict[int, Tensor]
    """(V, T, C) by depth."""


@dataclass(frozen=True)
class Sight:
    encoder: Encoder
    readout: Readout
    """Of the whole picture."""
    tile_depth: int = 0
    """Where the tiles are read, or 0 without any."""
    patch_depths: tuple[int, ...] = ()
    queries: Tensors = field(default_factory=dict)
    """By depth. What they gather follows the blocks, and does not go with tiles."""

    def with_patches(self, depths: Iterable[int]) -> Self:
        return replace(self, patch_depths=tuple(sorted({*self.patch_depths, *depths})))

    def with_queries(self, queries: Tensors) -> Self:
        return replace(self, queries=queries)

    @property
    def query_depths(self) -> list[int]:
        return sorted(map(int, self.queries))

    @cached_property
    def taps(self) -> Readout:
        """What the encoder is asked for."""
        depths = sorted({self.tile_depth, *self.patch_depths, *self.query_depths} - {0})
        return *self.readout, *(Tap(PATCHES, depth) for depth in depths)

    @cached_property
    def blocks(self) -> list[Block]:
        """The whole picture's, then the tiles'."""
        tiles = [(pooling, self.tile_depth) for pooling in _OF_TILES if self.tile_depth]
        blocks, end = [], 0
        for pooling, depth in (*self.readout, *tiles):
            start, end = end, end + self.channels(depth)
            blocks.append(Block(pooling, depth, slice(start, end)))
        return blocks

    @property
    def detailed(self) -> list[Block]:
        """Those of the views that show most: the tiles if there are any."""
        return self.blocks[-len(_OF_TILES) :] if self.tile_depth else self.blocks

    @property
    def first_detailed(self) -> int:
        """Among a picture's views."""
        return int(bool(self.tile_depth))

    @property
    def width(self) -> int:
        whole = self.encoder.width_of(self.readout)
        return self.blocks[-1].columns.stop if self.tile_depth else whole + self.queried_width

    @property
    def queried_width(self) -> int:
        return sum(map(self.channels, self.query_depths))

    @property
    def views_at_once(self) -> int:
        """Whose patches are in memory together."""
        return _ANY_NUMBER if self.taps == self.readout else 4 * self.encoder.images_per_pass

    def channels(self, depth: int) -> int:
        return self.encoder.taps[Tap("mean", depth)]

    def seen(self, encoded: Tensor) -> Seen:
        """From the encoder's output under `taps`."""
        if self.taps == self.readout:
            return Seen(encoded, {})
        taps = self.taps[len(self.readout) :]
        widths = [self.encoder.taps[tap] for tap in taps]
        whole_VD, *flat = encoded.split([encoded.shape[1] - sum(widths), *widths], dim=1)
        patches = {
            tap.depth: part.unflatten(1, (-1, self.channels(tap.depth)))
            for tap, part in zip(taps, flat, strict=True)
        }
        if depths := self.query_depths:
            prepared = [Patches.of(patches[depth]) for depth in depths]
            whole_VD = beside(whole_VD, queried(prepared, [self.queries[str(d)] for d in depths]))
        if not self.tile_depth:
            return Seen(whole_VD, patches)
        tokens_VTC = patches[self.tile_depth]
        of_tiles = tokens_VTC.amax(1), tokens_VTC.amin(1), pooled(tokens_VTC, "spread")
        return Seen(torch.cat([whole_VD, *of_tiles], dim=1), patches)

    def pooled(self, views: Tensor, params: Tensor) -> Tensor:
        parts = views.split(self.views_at_once)
        encoded = (self.encoder.features(part, params, self.taps) for part in parts)
        return torch.cat([seen.pooled for seen in map(self.seen, encoded)])

    def features(self, pooled_BVD: Tensor) -> Tensor:
        """A mean over the tiles would drown a small defect, so they count by their extremes."""
        if not self.tile_depth:
            return pooled_BVD[:, 0]
        highs, lows, spreads = (pooled_BVD[:, 1:, block.columns] for block in self.detailed)
        whole_BD = pooled_BVD[:, 0, : self.detailed[0].columns.start]
        extremes = highs.amax(1), lows.amin(1), spreads.amax(1) - spreads.amin(1)
        return torch.cat([whole_BD, *extremes], dim=1)


def beside(whole_VD: Tensor, queried_VQ: Tensor) -> Tensor:
    """Both at unit length, so that the first columns are the same whatever the prompts."""
    return torch.cat([F.normalize(whole_VD), queried_VQ], dim=1)


def blended(seen: Seen, depths: Iterable[int]) -> Tensor:
    """(V, T, C), of at most unit length. One mean of several depths found more defects in
    validation than any one of them, or than their scores together."""
    return torch.stack([F.normalize(seen.patches[depth], dim=-1) for depth in depths]).mean(0)


def as_grid(values: Tensor) -> Tensor:
    """The last dimension, of a view's patches, as rows and columns."""
    side = math.isqrt(values.shape[-1])
    return values.unflatten(-1, (side, side))
