"""Recognise a picture in which there is next to nothing to see."""

import numpy as np

from tppr.data.catalogue import Pixels

# 12 bits read as 16 reach 16 of 255, and resizing overshoots a little.
_NEAR = 20
_STRAY_SHARE = 0.002
# Open water and forest seen from above span only a few more levels than this.
_FLAT = 2


def is_almost_blank(pixels: Pixels) -> bool:
    """Whether the picture is nearly black, nearly white, or of one colour."""
    strays = _STRAY_SHARE * pixels.size
    return bool(
        np.count_nonzero(pixels > _NEAR) <= strays
        or np.count_nonzero(pixels < 255 - _NEAR) <= strays
        or all(np.ptp(channel) <= _FLAT for channel in pixels.transpose(2, 0, 1))
    )
