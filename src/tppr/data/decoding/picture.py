"""A picture's values as its file holds them, and their way to upright RGB of 8 bits."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

from tppr.data.catalogue import Pixels
from tppr.data.decoding.windows import (
    Values,
    Window,
    extent_of,
    guess_window,
    holds,
    is_given,
    ranges_in,
)

ToLevels = Callable[[Values], NDArray[np.uint8]]

MAX_UNPACKED_BYTES = 2**30
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# By the Orientation tag of EXIF and TIFF.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(Exception):
    """The message says why, and what would help."""


@dataclass(frozen=True)
class Picture:
    """In RGB, with the choices made in reading it, which its owner may need to hear of."""

    image: Image.Image
    part: str | None = None
    """Such as "page 1 of 3", if the file holds more than was used."""
    is_deep: bool = False
    """Whether its values had to be mapped to 8 bits."""
    guessed: Window | None = None
    """The range taken for them, if neither the file nor the window gave one."""
    extent: tuple[str, Window] | None = None
    """Then also their kind, and what a range for them must hold."""
    size: tuple[int, int] | None = None
    """Width and height of the upright original, once `image` may differ from it."""
    shown: Image.Image | None = None
    """The copy that its `Framing` asked for."""

    @cached_property
    def pixels(self) -> Pixels:
        return np.asarray(self.image)


@dataclass(frozen=True)
class Samples:
    values: Values
    """(height, width, channels)."""
    mode: str
    """Pillow's name. A small "a" is an alpha by which the colours have been multiplied."""
    stated: ToLevels | None = None
    """The mapping that the file asks for."""
    white_is_zero: bool = False
    orientation: object = None
    profile: bytes | None = None
    part: str | None = None

    def render(self, window: str) -> Picture:
        has_alpha = self.mode.endswith(("A", "a"))
        colour = self.values[..., :-1] if has_alpha else self.values
        is_deep, guessed = colour.dtype != np.uint8, None
        if is_deep and is_given(window):
            levels = Window.parse(window).apply(colour)
        elif self.stated:
            levels = self.stated(colour)
        elif is_deep and (fixed := _fixed_range(colour, window)):
            levels = fixed.apply(colour)
        elif is_deep:
            levels = (guessed := guess_window(colour)).apply(colour)
        else:
            levels = colour
        if self.white_is_zero:
            levels = 255 - levels
        if has_alpha:
            alpha = self.values[..., -1]
            levels = np.dstack([levels, (self.stated or guess_window(alpha).apply)(alpha)])
        image = Image.frombytes(self.mode, levels.shape[1::-1], levels.tobytes())
        if self.mode.endswith("a"):
            image = image.convert(self.mode.upper())
        image = to_rgb(upright(image, self.orientation), self.profile)
        if not guessed:
            return Picture(image, self.part, is_deep)
        extent = guessed if guessed == Window.of_bits(16) else extent_of(colour)
        return Picture(image, self.part, is_deep, guessed, (colour.dtype.kind, extent))


def _fixed_range(values: Values, window: str) -> Window | None:
    """That of their own kind, or else another that holds them."""
    ranges = ranges_in(window)
    own = ranges.get(values.dtype.kind)
    found = next((it for it in filter(None, [own, *ranges.values()]) if holds(it, values)), None)
    if own and not found:
        raise UnreadableImage(
            f"outside the model's range {own} (it spans {extent_of(values)}); scale it to that, or "
            "teach a new model with a --window that holds all"
        )
    return found


def samples_of(values: Values) -> Samples:
    """Of an array that is grey or RGB, with or without alpha."""
    is_picture = values.ndim in (2, 3) and values.size and values.dtype.kind in "buif"
    if not is_picture or np.atleast_3d(values).shape[2] not in _MODES:
        raise UnreadableImage(
            f"an array of {values.dtype} and shape {values.shape}; "
            "give numbers as (height, width) or (height, width, 3)"
        )
    values = np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values)
    return Samples(values, _MODES[values.shape[2]])


def orientation_of(image: Image.Image) -> object:
    with suppress(Exception):  # unreadable tags do no harm to the pixels
        return image.getexif().get(ExifTags.Base.Orientation)
    return None


def upright(image: Image.Image, orientation: object) -> Image.Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on an odd one."""
    turn = next((turn for tag, turn in _TURNS.items() if tag == orientation), None)
    return image if turn is None else image.transpose(turn)


def to_rgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.mode == "CMYK" and profile:
        with suppress(ImageCms.PyCMSError):  # damaged, or made for other colours
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def first_of(count: int, noun: str) -> str | None:
    return f"{noun} 1 of {count}" if count > 1 else None


def check_size(pixels: int, unpacked_bytes: int) -> None:
    """Readers ask with the size in the header, before they allocate."""
    if Image.MAX_IMAGE_PIXELS and pixels > 2 * Image.MAX_IMAGE_PIXELS:  # where Pillow refuses
        raise too_many_pixels()
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise UnreadableImage("over the limit of 1 GiB when unpacked; scale it down")


def too_many_pixels(most: int = 0) -> UnreadableImage:
    limit = (most or 2 * (Image.MAX_IMAGE_PIXELS or 0)) // 10**6
    return UnreadableImage(f"over the limit of {limit} megapixels; scale it down")
