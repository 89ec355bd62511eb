"""Which values of a deep picture become black and white.

Stored models name their mapping, so what a name does must never change. A new rule needs a new
name.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]

AUTO = "auto"
"""The range that the file states, else the narrowest usual one that holds the picture."""
FIT = "fit"
"""The default: the range that the file states, else one for all pictures of its
kind, which the first that are taught fix. Those follow it, as in "fit u=0:4095 f=0:1", for
unsigned, signed ("i") and floating values."""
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
        return str(Window.parse(text)) if is_given(text) else _named(ranges_in(text))
    except ValueError:
        raise ValueError(
            f"must be '{AUTO}', or the values of black and white in rising order, as in 0:4095"
        ) from None


def is_given(window: str) -> bool:
    return window not in (AUTO, LEGACY) and not window.startswith(FIT)


def ranges_in(window: str) -> dict[str, Window]:
    pairs = (pair.split("=") for pair in window.split()[1:])
    return {kind: Window.parse(text) for kind, text in pairs}


def fitted(window: str, extents: Iterable[tuple[str, Window]]) -> str:
    """With a range that holds all those values, for each of their kinds that has none yet."""
    ends = dict[str, list[float]]()
    for kind, extent in extents:
        ends.setdefault(kind, []).extend(extent)
    # One device's counts may be saved as either kind.
    of_counts = [
        kind for kind, its in ends.items() if min(its) >= 0 and max(its) >= _LEAST_LIKE_COUNTS
    ]
    new = {}
    for kind, its in ends.items():
        its = [end for other in of_counts for end in ends[other]] if kind in of_counts else its
        new[kind] = _usual_window(min(its), max(its), np.dtype(f"{kind}2"))
    return _named(new | ranges_in(window))


def _named(ranges: dict[str, Window]) -> str:
    return " ".join([FIT, *(f"{kind}={each}" for kind, each in sorted(ranges.items()))])


def holds(window: Window, values: Values) -> bool:
    """A few hot pixels do no harm. Fractions would be lost in a range of counts."""
    (low, high), slack = extent_of(values), _OVERSHOOT * (window.white - window.black)
    beyond = (values > window.white + slack) | ((values < window.black - slack) & (values >= low))
    are_fractions = values.dtype.kind == "f" and low < high < 1 + _OVERSHOOT and (values % 1).any()
    return beyond.mean() < _MOST_BEYOND and not (
        are_fractions and window.white > _LEAST_LIKE_COUNTS
    )


CT = Window(-1000, 3000)
"""From air to the densest bone, in Hounsfield units."""

_WHAT_CT_HOLDS = Window(-1100, 3100)
# Scanners and maps mark "nothing here" by one value this low or lower, such as -2048 or -9999.
_PADDING = -2000
_UNSIGNED = [Window.of_bits(bits) for bits in (8, 10, 12, 14, 16)]
_SIGNED = [Window.of_bits(bits, signed=True) for bits in (12, 14, 16)]
_FRACTIONS = [Window(0, 1), Window(-1, 1)]
_MOST_BEYOND = 0.001
# Resampling leaves floats a little outside their range.
_OVERSHOOT = 0.1
# Smaller floats, such as standard scores, would be almost blank in any range of whole numbers.
_LEAST_LIKE_COUNTS = 20


def guess_window(values: Values) -> Window:
    """The narrowest usual range that holds the values, or their own if none does.

    Stretching every picture to its own range would erase brightness, which may be the class.
    """
    low, high = extent_of(values)
    is_widened = _is_widened_from_eight_bits(values, high) and not _is_like_ct(
        values.dtype, low, high
    )
    return Window.of_bits(16) if is_widened else _usual_window(low, high, values.dtype)


def _usual_window(low: float, high: float, kind: np.dtype[Any]) -> Window:
    def fits(window: Window) -> bool:
        slack = _OVERSHOOT * (window.white - window.black) if kind.kind == "f" else 0
        return window.black - slack <= low and high <= window.white + slack

    if kind.kind == "f" and max(-low, high) < _LEAST_LIKE_COUNTS:
        usual = _FRACTIONS
    elif _is_like_ct(kind, low, high):
        return CT
    else:
        usual = _UNSIGNED + _SIGNED
    return next(filter(fits, usual), Window(low, high if high > low else low + abs(low)))


def extent_of(values: Values) -> Window:
    """The lowest and highest value, without padding and what is not finite."""
    real = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not real.size:
        return Window(0, 0)
    low, high = float(real.min()), float(real.max())
    if low <= _PADDING and low < high:
        low = float(real.min(where=real > low, initial=real.max()))
    return Window(low, high)


def _is_like_ct(kind: np.dtype[Any], low: float, high: float) -> bool:
    if low < _WHAT_CT_HOLDS.black or high > _WHAT_CT_HOLDS.white:
        return False
    if kind.kind == "f":
        return low < -_OVERSHOOT * high
    # A patch of tissue has no air in it, whereas MRI, which is also signed, counts from zero.
    return low < 0 or (low > 0 and kind.kind == "i" and kind.itemsize == 2)


def _is_widened_from_eight_bits(values: Values, high: float) -> bool:
    """Editors repeat each byte, which multiplies it by 257."""
    is_candidate = values.dtype.kind != "f" and 0 < high < 2**16 and high % 257 == 0
    return is_candidate and values.min() >= 0 and not (values % 257).any()
