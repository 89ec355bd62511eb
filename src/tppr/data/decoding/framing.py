"""How a picture is cut into the square views that an encoder reads."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from tppr.data.catalogue import Pixels
from tppr.data.decoding.picture import Picture
from tppr.data.decoding.windows import AUTO

MOST_TILES = 16
# Of a tile's side: two patches of the default encoder. Stored models rest on it.
_OVERLAP = 1 / 8

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, as shares of the picture's width and height."""


class Framing(NamedTuple):
    side: int
    window: str = AUTO
    tiles: int = 0
    """Along the longer side. They follow the whole picture, row by row."""
    shown: int = 0
    """The longest side of an unsqueezed copy for people to look at, or 0 for none."""
    is_full: bool = False
    """Whether that copy needs every detail. The views may then differ a little."""
    most_pixels: int = 0
    """To decode, where that is to be fewer than usual."""

    @property
    def detail(self) -> int:
        """A decoder may skip all that is finer than so many pixels along the shorter side."""
        return self.shown if self.is_full else 2 * self.side * max(1, self.tiles)

    def frame(self, picture: Picture) -> Picture:
        """A small square picture keeps its size: it is cheaper to store, and the encoder enlarges
        it with the same filter, only without rounding."""
        image = picture.image
        picture = replace(picture, size=(size := picture.size or image.size))
        if self.shown:
            scale = min(1, self.shown / max(size))
            width, height = (max(1, round(scale * length)) for length in size)
            picture = replace(picture, shown=image.resize((width, height), reducing_gap=2))
        if not self.tiles and image.width == image.height <= self.side:
            return picture
        boxes = [(0, 0, 1, 1), *tile_boxes(size, self.tiles)]
        strip = Image.new("RGB", (self.side, self.side * len(boxes)))
        for place, box in enumerate(np.multiply(boxes, image.size * 2)):
            view = image.resize((self.side, self.side), Image.Resampling.BICUBIC, tuple(box))
            strip.paste(view, (0, place * self.side))
        return replace(picture, image=strip)


def tile_boxes(size: tuple[int, int], tiles: int) -> list[Box]:
    """As near to square as a whole number along the shorter side allows."""
    if not tiles:
        return []
    step = 1 - _OVERLAP

    def spans(length: int) -> list[tuple[float, float]]:
        in_tiles = (tiles * step + _OVERLAP) * length / max(size)
        count = max(1, math.floor((in_tiles - _OVERLAP) / step + 0.5))
        whole = count * step + _OVERLAP
        return [(n * step / whole, (n * step + 1) / whole) for n in range(count)]

    columns, rows = map(spans, size)
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def enlarge(pixels: Pixels, side: int) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))


def views_of(pixels: Pixels, side: int) -> Pixels:
    """(views, 3, side, side) of a framed picture."""
    full = pixels if pixels.shape[1] == side else enlarge(pixels, side)
    return full.reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
