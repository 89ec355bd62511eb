"""Turn an image file, as people save them, into square RGB pixels."""

import importlib
import io
from functools import cache
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from tppr.data.catalogue import Pixels
from tppr.errors import first_line

# Raster formats only: Pillow would hand PostScript to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")


class UnreadableImage(Exception):
    """The message says why, and what would help."""


def decode(content: bytes | Pixels, side: int) -> Pixels:
    """Return the whole picture, squeezed to `side` × `side`.

    A smaller square picture keeps its size: it is cheaper to store, and the backbone enlarges it
    with the same filter, only without rounding.
    """
    image = _open(content, side) if isinstance(content, bytes) else Image.fromarray(content)
    if image.width != image.height or image.width > side:
        image = image.resize((side, side), Image.Resampling.BICUBIC)
    return np.asarray(image)


def enlarge(pixels: Pixels, side: int) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))


def _open(content: bytes, side: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_readable_formats())
        # JPEG can skip detail while decoding; at twice the final size that hardly shows.
        image.draft(None, (2 * side, 2 * side))
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except UnidentifiedImageError as error:
        if content[4:12] in _HEIF_BRANDS:
            raise UnreadableImage("HEIC needs its plug-in: pip install pillow-heif") from error
        reason = "not a known image format; save it as JPEG or PNG" if content else "empty file"
        raise UnreadableImage(reason) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise UnreadableImage(f"over the limit of {limit} megapixels; scale it down") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise UnreadableImage(f"damaged: {first_line(error)}") from error


@cache
def _readable_formats() -> list[str]:
    if find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = (
            ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 65535
    else:  # 32-bit files state no range
        white = next((top for top in (1, 255, 65535) if values.max() <= top), values.max())
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
