"""PNG, JPEG 2000 and TIFF of more than 8 bits, whose values Pillow would shift, cut or misread."""

import math
import struct
from dataclasses import replace
from io import BytesIO
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, TiffImagePlugin

from tppr.data.decoding.mending import bare_png, png_chunks
from tppr.data.decoding.picture import (
    Samples,
    UnreadableImage,
    check_size,
    first_of,
    orientation_of,
    samples_of,
)
from tppr.data.decoding.windows import Values, Window

if TYPE_CHECKING:
    from tifffile import TiffPage

_PNG_DEPTH_AT = 24
# A codestream of JPEG 2000 opens with its size segment (ISO 15444-1, A.5.1).
_SIZE_MARKERS = b"\xff\x4f\xff\x51"
_SIZE_SEGMENT = struct.Struct(">8xII24xHB")
_JPEG = 7
# By the ExtraSamples tag: 1 is an alpha by which the colours have been multiplied, 2 a plain one.
_ALPHAS = {1: "a", 2: "A"}


def read(content: bytes, image: Image.Image) -> Samples | None:
    """If the file is a deep one. `image` is its header, as Pillow opened it."""
    if image.format == "PNG" and content[_PNG_DEPTH_AT] == 16:
        return _read_png(content, image)
    if image.format == "JPEG2000" and (bits := _jpeg2000_header(content)[2]) > 8:
        values = jpeg2000_values(content)
        stated = Window.of_bits(bits).apply if bits < 16 and values.dtype.kind == "u" else None
        return replace(samples_of(values), stated=stated)
    tags = getattr(image, "tag_v2", {})
    return read_tiff(content) if max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8 else None


def _read_png(content: bytes, image: Image.Image) -> Samples:
    from imagecodecs import PngError, png_decode

    pixels = image.width * image.height
    check_size(pixels, pixels * 2 * len(image.getbands()))
    chunks = dict(png_chunks(content))
    # Beside a count of significant bits, the values have been scaled up to all 16.
    is_scaled = b"sBIT" in chunks and chunks[b"sBIT"][8] < 16
    tags = Image.Image()  # asking the file itself for its tags would decode it a second time
    tags.info = {"exif": bytes(chunks[b"eXIf"][8:-4])} if b"eXIf" in chunks else image.info
    try:
        values = png_decode(bare_png(content))
    except (PngError, UnicodeError) as error:  # its words for the fault are random bytes
        raise UnreadableImage("damaged: its pixels cannot be unpacked") from error
    return replace(
        samples_of(values),
        stated=Window.of_bits(16).apply if is_scaled else None,
        orientation=orientation_of(tags),
        part=first_of(getattr(image, "n_frames", 1), "frame"),
    )


def jpeg2000_values(content: bytes) -> Values:
    from imagecodecs import jpeg2k_decode

    pixels, channels, bits = _jpeg2000_header(content)
    check_size(pixels, pixels * channels * -(-bits // 8))
    return jpeg2k_decode(content)


def _jpeg2000_header(content: bytes) -> tuple[int, int, int]:
    """Pixels, channels and bits."""
    start = content.index(_SIZE_MARKERS)
    width, height, channels, depth = _SIZE_SEGMENT.unpack_from(content, start)
    return width * height, channels, (depth & 0x7F) + 1


def read_tiff(content: bytes) -> Samples:
    """Of any depth, as there are also kinds of 8 bits that Pillow does not know."""
    from tifffile import TiffFile

    with TiffFile(BytesIO(content)) as file:
        if not file.pages:
            raise UnreadableImage("damaged: the file is cut short")
        page = file.pages.first
        values, mode = _tiff_values(page, len(content)), _tiff_mode(page)
        bands = values.shape[2] if mode == "L" else 1
        stated = _tiff_window(page, values)
        if _photometric(page) == "PALETTE":
            palette = Window.of_bits(16).apply(np.asarray(page.colormap)).T
            values, stated = palette[values[..., 0]], None
        parts = first_of(len(file.pages) * page.imagedepth, "page"), first_of(bands, "band")
        return Samples(
            values[..., : Image.getmodebands(mode)],
            mode,
            stated=stated.apply if stated else None,
            white_is_zero=_photometric(page) == "MINISWHITE",
            orientation=page.tags.valueof("Orientation"),
            profile=page.tags.valueof("InterColorProfile"),
            part=", ".join(filter(None, parts)) or None,
        )


def _tiff_values(page: "TiffPage", file_size: int) -> Values:
    """(height, width, samples) of the page's first slice."""
    from tifffile import TIFF

    if page.dtype is None or page.dtype.kind not in "buif":
        raise UnreadableImage("its values are not plain numbers; save it as a 16-bit TIFF")
    if page.compression not in TIFF.DECOMPRESSORS:
        kind = getattr(page.compression, "name", page.compression)
        raise UnreadableImage(f"TIFF compressed as {kind}; save it with LZW or Deflate")
    check_size(page.imagelength * page.imagewidth, page.nbytes)
    tile = math.prod(page.chunks)  # which may be larger than the picture
    check_size(tile // page.samplesperpixel, tile * page.dtype.itemsize)
    ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
    if max(ends) > file_size or len(page.dataoffsets) < math.prod(page.chunked):
        raise UnreadableImage("damaged: the file is cut short")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planes, height, width, samples)
    values = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    return values.astype(np.uint8) if values.dtype == bool else values


def _photometric(page: "TiffPage") -> str:
    return getattr(page.photometric, "name", str(page.photometric))


def _tiff_mode(page: "TiffPage") -> str:
    photometric = _photometric(page)
    first_extra = int(page.extrasamples[0]) if page.extrasamples else 0
    if photometric in ("MINISBLACK", "MINISWHITE"):
        # GDAL writes deep colour as three bands of grey.
        mode = "RGB" if page.samplesperpixel == 3 and not first_extra else "L"
    elif photometric in ("RGB", "PALETTE") or (photometric, page.compression) == ("YCBCR", _JPEG):
        mode = "RGB"
    elif photometric == "SEPARATED":
        mode = "CMYK"
    else:
        raise UnreadableImage(f"its colours are of the kind {photometric}; save it as grey or RGB")
    return mode if mode == "CMYK" else mode + _ALPHAS.get(first_extra, "")


def _tiff_window(page: "TiffPage", values: Values) -> Window | None:
    """A depth that fills its bytes says nothing, unless the largest value is that of a smaller."""
    if values.dtype.kind != "u":
        return None
    if page.bitspersample < 8 * values.itemsize:
        return Window.of_bits(page.bitspersample)
    largest = np.max(page.tags.valueof("MaxSampleValue", 0))
    is_depth = largest in (2**10 - 1, 2**12 - 1, 2**14 - 1) and values.max() <= largest
    return Window(0, int(largest)) if is_depth and values.itemsize > 1 else None
