"""Lay a model's heat over the upright picture."""

import base64
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.data.decoding import Picture
from tppr.data.decoding.framing import tile_boxes

SUFFIX = ".heat.png"

# By heat: red, green, blue and opacity. The picture stays visible under the hottest.
_STOPS = {
    0.25: (60, 60, 255, 0),
    0.5: (255, 230, 0, 80),
    0.75: (255, 130, 0, 120),
    1: (255, 0, 0, 150),
}
_LONGEST_STEM = 100

Keeper = Callable[[str, bytes], str]
"""Takes an image's name and its heat map as PNG, and says where that is now."""


class HeatMap(NamedTuple):
    image: Image.Image
    peak: tuple[int, int]
    """In pixels of the upright original, which may be larger than the image."""

    def png(self) -> bytes:
        from imagecodecs import PNG, png_encode

        # Pillow would try every filter on each row, which takes over twice as long.
        pixels = np.asarray(self.image)
        return bytes(png_encode(pixels, 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.SUB))


def heat_map(picture: Picture, heat_VGG: Tensor, tiles: int) -> HeatMap:
    """The picture was framed with a copy to show."""
    assert picture.shown is not None
    assert picture.size is not None
    heats, boxes = heat_VGG.numpy(), tile_boxes(picture.size, tiles) or [(0, 0, 1, 1)]
    view, row, column = np.unravel_index(heats.argmax(), heats.shape)
    corner, far_corner = np.reshape(boxes[view], (2, 2))
    place = corner + (far_corner - corner) * (np.array([column, row]) + 0.5) / heats.shape[1]
    x, y = (place * picture.size).astype(int).tolist()

    levels, size = np.zeros(picture.shown.size[::-1], np.uint8), picture.shown.size
    for heat, box in zip((255 * heats.clip(0, 1)).astype(np.uint8), boxes, strict=True):
        left, top, right, bottom = np.multiply(box, size * 2).round().astype(int)
        if (covered := levels[top:bottom, left:right]).size:
            smooth = Image.fromarray(heat).resize(covered.shape[::-1], Image.Resampling.BICUBIC)
            np.maximum(covered, np.asarray(smooth), out=covered)
    colours = Image.fromarray(levels)
    colours.putpalette(_palette(), "RGBA")
    shown, colours = picture.shown.copy(), colours.convert("RGBA")
    shown.paste(colours, mask=colours)
    return HeatMap(shown, (x, y))


@cache
def _palette() -> bytes:
    heats = np.linspace(0, 1, 256)
    channels = [np.interp(heats, list(_STOPS), ends) for ends in np.transpose([*_STOPS.values()])]
    return np.stack(channels, axis=1).astype(np.uint8).tobytes()


def as_data_url(_: str, png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def in_folder(folder: Path) -> Keeper:
    """Each is called after its image, with a number where several have one name."""
    taken = dict[str, int]()

    def keep(name: str, png: bytes) -> str:
        stem = Path(name.replace("\\", "/")).stem.encode(errors="replace")[:_LONGEST_STEM]
        first = free = stem.decode(errors="ignore").replace("\0", "")
        while free.casefold() in taken:
            taken[first.casefold()] += 1
            free = f"{first}-{taken[first.casefold()]}"
        taken[free.casefold()] = 1
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (file := folder / f"{free}{SUFFIX}").write_bytes(png)
        except OSError as error:
            raise TpprError(f"Cannot write heat maps to '{folder}': {error.strerror}.") from error
        return str(file)

    return keep
