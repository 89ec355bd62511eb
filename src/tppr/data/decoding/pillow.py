"""Ordinary pictures, by Pillow. Models hold digests of these pixels, so they must not change."""

import importlib
import io
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
from PIL import ExifTags, Image

from tppr.data.decoding import colours
from tppr.data.decoding.picture import Reading, first_of
from tppr.data.decoding.samples import samples_of
from tppr.data.decoding.windows import LEGACY

# Raster formats only: Pillow would hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")


def open_image(content: bytes, side: int) -> Image.Image:
    """Reads the header only."""
    image = Image.open(io.BytesIO(content), formats=_readable_formats())
    # JPEG can skip detail while decoding; at twice the final size that hardly shows.
    image.draft(None, (2 * side, 2 * side))
    return image


def render_first_frame(image: Image.Image, window: str) -> tuple[Image.Image, Reading]:
    rendered, reading = render(image, window)
    # Counted afterwards, since counting seeks, and a later frame may be damaged.
    if part := first_of(_count_frames(image), "page" if image.format == "TIFF" else "frame"):
        reading = replace(reading, part=part)
    return rendered, reading


def render(image: Image.Image, window: str) -> tuple[Image.Image, Reading]:
    image.load()  # which turns a TIFF upright, and drops its tag
    image = colours.upright(image, orientation_of(image))
    if not image.mode.startswith(("I", "F")):
        return colours.to_rgb(image, image.info.get("icc_profile")), Reading()
    if window == LEGACY:
        return _legacy_grey(image).convert("RGB"), Reading(is_deep=True)
    return samples_of(np.asarray(image)).render(window)


def orientation_of(image: Image.Image) -> object:
    with suppress(Exception):  # unreadable tags do no harm to the pixels
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def _count_frames(image: Image.Image) -> int:
    with suppress(Exception):
        return getattr(image, "n_frames", 1)
    return 1


@cache
def _readable_formats() -> list[str]:
    if find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _legacy_grey(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # 32-bit files state no range
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
