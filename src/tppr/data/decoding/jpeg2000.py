"""JPEG 2000 of more than 8 bits, whose values Pillow would shift or cut."""

import struct
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from tppr.data.decoding.limits import check_size
from tppr.data.decoding.samples import Samples, samples_of
from tppr.data.decoding.windows import Values, Window

# The codestream opens with its size segment (ISO 15444-1, A.5.1).
_SIZE_MARKERS = b"\xff\x4f\xff\x51"
_SIZE_SEGMENT = struct.Struct(">8xII24xHB")


class _Header(NamedTuple):
    pixels: int
    channels: int
    bits: int
    signed: bool


def is_deep(content: bytes, image: Image.Image) -> bool:
    return image.format == "JPEG2000" and _header(content).bits > 8


def read(content: bytes) -> Samples:
    header = _header(content)
    is_stated = header.bits < 16 and not header.signed
    stated = Window.of_bits(header.bits).apply if is_stated else None
    return replace(samples_of(values_of(content)), stated=stated)


def values_of(content: bytes) -> Values:
    from imagecodecs import jpeg2k_decode

    header = _header(content)
    check_size(header.pixels, header.pixels * header.channels * -(-header.bits // 8))
    return jpeg2k_decode(content)


def _header(content: bytes) -> _Header:
    width, height, channels, depth = _SIZE_SEGMENT.unpack_from(
        content, content.index(_SIZE_MARKERS)
    )
    return _Header(width * height, channels, (depth & 0x7F) + 1, depth >= 0x80)
