"""Which values of a deep picture become black and white.

Stored models name their mapping, so what a name does must never change. A new rule needs a new
name.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

AUTO = "auto"
"""The range that the file states, else the narrowest usual one that holds the picture."""
LEGACY = "legacy"
"""That of models of format 1: all of 16 bits, whatever part of them a picture uses."""


class Window(NamedTuple):
    black: float
    white: float

    def __str__(self) -> str:
        return f"{self.black:.10g}:{self.white:.10g}"

    @classmethod
    def parse(cls, text: str) -> Self:
        black, white = map(float, text.replace(",", ":").split(":"))
        if not (black < white and math.isfinite(white - black)):
            raise ValueError(text)
        return cls(black, white)

    @classmethod
    def of_bits(cls, bits: int, signed: bool = False) -> Self:
        black = -(2 ** (bits - 1)) if signed else 0
        return cls(black, black + 2**bits - 1)

    def apply(self, values: Values) -> NDArray[np.uint8]:
        """A value that is not a number becomes black."""
        levels = values.astype(np.result_type(values, np.float32))
        np.clip(levels, self.black, self.white, out=levels)
        levels -= self.black
        levels *= 255 / (self.white - self.black)
        return np.nan_to_num(levels.round(out=levels), copy=False).astype(np.uint8)


def checked_window(text: str) -> str:
    """The setting in its one spelling, so that equal windows compare equal."""
    if text in (AUTO, LEGACY):
        return text
    try:
        return str(Window.parse(text))
    except ValueError:
        raise ValueError(
            f"must be '{AUTO}', or the values of black and white in rising order, as in 0:4095"
        ) from None


CT = Window(-1000, 3000)
"""From air to the densest bone, in Hounsfield units."""

_WHAT_CT_HOLDS = Window(-1100, 3100)
# Scanners and maps mark "nothing here" by one value this low or lower, such as -2048 or -9999.
_PADDING = -2000
_UNSIGNED = [Window.of_bits(bits) for bits in (8, 10, 12, 14, 16)]
_SIGNED = [Window.of_bits(bits, signed=True) for bits in (12, 14, 16)]
_FRACTIONS = [Window(0, 1), Window(-1, 1)]
# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.1
# Smaller floats, such as standard scores, would be almost blank in any range of whole numbers.
_LEAST_LIKE_COUNTS = 20


def guess_window(values: Values) -> Window:
    """The narrowest usual range that holds the values, or their own if none does.

    Stretching every picture to its own range would erase brightness, which may be the class.
    """
    low, high = _extent(values)

    def fits(window: Window) -> bool:
        slack = _OVERSHOOT * (window.white - window.black) if values.dtype.kind == "f" else 0
        return window.black - slack <= low and high <= window.white + slack

    if values.dtype.kind == "f" and max(-low, high) < _LEAST_LIKE_COUNTS:
        usual = _FRACTIONS
    elif _is_like_ct(values, low, high):
        return CT
    elif _is_widened_from_eight_bits(values, high):
        return Window.of_bits(16)
    else:
        usual = _UNSIGNED + _SIGNED
    return next(filter(fits, usual), Window(low, high if high > low else low + abs(low)))


def _extent(values: Values) -> tuple[float, float]:
    """The lowest and highest value, without padding and what is not finite."""
    real = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not real.size:
        return 0, 0
    low, high = float(real.min()), float(real.max())
    if low <= _PADDING and low < high:
        low = float(real.min(where=real > low, initial=real.max()))
    return low, high


def _is_like_ct(values: Values, low: float, high: float) -> bool:
    if low < _WHAT_CT_HOLDS.black or high > _WHAT_CT_HOLDS.white:
        return False
    if values.dtype.kind == "f":
        return low < -_OVERSHOOT * high
    # A patch of tissue has no air in it, whereas MRI, which is also signed, counts from zero.
    return low < 0 or (low > 0 and values.dtype.kind == "i" and values.itemsize == 2)


def _is_widened_from_eight_bits(values: Values, high: float) -> bool:
    """Editors repeat each byte, which multiplies it by 257."""
    is_candidate = values.dtype.kind != "f" and 0 < high < 2**16 and high % 257 == 0
    return is_candidate and values.min() >= 0 and not (values % 257).any()
