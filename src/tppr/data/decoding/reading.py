"""Read a file by Pillow or a reader that knows it better, and frame the picture."""

import importlib
import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

import numpy as np
from PIL import Image, UnidentifiedImageError

from tppr.core.errors import TpprError, first_line
from tppr.data.catalogue import Pixels
from tppr.data.decoding import deep, mending
from tppr.data.decoding.framing import Framing
from tppr.data.decoding.picture import (
    Picture,
    UnreadableImage,
    first_of,
    orientation_of,
    samples_of,
    to_rgb,
    too_many_pixels,
    upright,
)
from tppr.data.decoding.windows import AUTO, LEGACY, Values

Content = bytes | Values | Image.Image
"""An image file's bytes, or a picture that is already decoded. An array is RGB: turn OpenCV's BGR
with `array[..., ::-1]`."""

# Raster formats only: Pillow would hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
# Older DICOM has no preamble, and opens with one of the first elements of group 2 or 8.
_DICOM_STARTS = (b"\2\0\0\0UL", b"\x08\0\0\0", b"\x08\0\5\0", b"\x08\0\x08\0", b"\x08\0\x16\0")


def read_picture(content: Content, framing: Framing) -> Picture:
    """Its image has the square views, one below the other."""
    try:
        picture = _read(content, framing)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise too_many_pixels() from error
    except MemoryError as error:
        raise UnreadableImage("too large for the memory that is free; scale it down") from error
    except NotImplementedError as error:
        raise UnreadableImage(f"of a kind that tppr cannot read: {first_line(error)}") from error
    except Exception as error:  # each decoder fails in its own way
        raise UnreadableImage(f"damaged: {first_line(error)}") from error
    return framing.frame(picture)


def require_picture(name: str, read: Callable[[], Content], framing: Framing) -> Picture:
    """For a caller that cannot skip an image."""
    try:
        return read_picture(read(), framing)
    except (OSError, UnreadableImage) as error:
        raise TpprError(f"Cannot read '{name}': {getattr(error, 'strerror', error)}.") from error


def decode(content: Content, side: int, window: str = AUTO) -> Pixels:
    return read_picture(content, Framing(side, window)).pixels


def _read(content: Content, framing: Framing) -> Picture:
    window = framing.window
    if isinstance(content, Image.Image):
        return _render(content, window)
    if isinstance(content, np.ndarray):
        if content.dtype == np.uint8 and content.size and content.shape[2:] == (3,):
            return Picture(Image.fromarray(content))
        return samples_of(content).render(window)
    if content.startswith(b"DICM", 128) or content.startswith(_DICOM_STARTS):
        if not find_spec("pydicom"):
            raise UnreadableImage("DICOM needs its extra. In tppr's folder: pip install '.[dicom]'")
        from tppr.data.decoding import dicom

        return dicom.read(content).render(window)
    try:
        return _read_file(content, framing)
    except (UnreadableImage, Image.DecompressionBombError, MemoryError):
        raise
    except Exception as error:
        if content.startswith(_TIFF_STARTS):  # Pillow knows only some kinds
            return deep.read_tiff(content).render(window)
        if mended := mending.mended(content):
            with suppress(UnidentifiedImageError):
                return _read_file(mended, framing)
        if isinstance(error, UnidentifiedImageError):
            raise UnreadableImage(_why_unknown(content)) from error
        raise


def _read_file(content: bytes, framing: Framing) -> Picture:
    image = Image.open(io.BytesIO(content), formats=_readable_formats())
    stored, window = image.size, framing.window
    image.draft(None, (framing.detail, framing.detail))
    if 0 < framing.most_pixels < image.width * image.height:
        raise too_many_pixels(framing.most_pixels)
    is_reduced = image.size != stored
    # Pillow cuts deep colour to 8 bits and misreads some deep TIFF, but older models saw just that.
    if window != LEGACY and (samples := deep.read(content, image)):
        return samples.render(window)
    picture = _render(image, window)
    if is_reduced:
        is_turned = orientation_of(image) in (5, 6, 7, 8)
        picture = replace(picture, size=(stored[1], stored[0]) if is_turned else stored)
    # Counted afterwards, since counting seeks, and a later frame may be damaged.
    with suppress(Exception):
        noun = "page" if image.format == "TIFF" else "frame"
        picture = replace(picture, part=first_of(getattr(image, "n_frames", 1), noun))
    return picture


def _render(image: Image.Image, window: str) -> Picture:
    """By Pillow. Models hold digests of these pixels, so they must not change."""
    image.load()  # which turns a TIFF upright, and drops its tag
    image = upright(image, orientation_of(image))
    if not image.mode.startswith(("I", "F")):
        return Picture(to_rgb(image, image.info.get("icc_profile")))
    if window == LEGACY:
        return Picture(_legacy_grey(image).convert("RGB"), is_deep=True)
    return samples_of(np.asarray(image)).render(window)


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


def _why_unknown(content: bytes) -> str:
    if content.startswith((mending.JPEG, mending.PNG)):
        return "damaged: its header cannot be read"
    if content[4:12] in _HEIF_BRANDS:
        return "HEIC needs its plug-in: pip install pillow-heif"
    return "not a known image format; save it as JPEG or PNG" if content else "empty file"
