"""Tell the user of the choices made in reading many pictures, in a few lines."""

import logging
from collections import Counter, defaultdict

import numpy as np

from tppr.core.errors import name_some
from tppr.core.text import storable
from tppr.data.catalogue import Pixels
from tppr.data.decoding.picture import Picture
from tppr.data.decoding.windows import AUTO, LEGACY, Window

logger = logging.getLogger(__name__)

_MOST_NAMED = 3
# 12 bits read as 16 reach 16 of 255, and resizing overshoots a little.
_NEAR = 20
_STRAY_SHARE = 0.002
# Open water and forest seen from above span only a few more levels than this.
_FLAT = 2


class Remarks:
    """On pictures that are read under `window`.

    An ordinary picture that is blank owes nothing to our choices, so it needs `any_blank`.
    """

    def __init__(self, window: str = AUTO, any_blank: bool = False) -> None:
        self.window, self._any_blank = window, any_blank
        self._partial, self._blank, self._deep_blank = list[str](), list[str](), list[str]()
        self._guessed = defaultdict[Window, list[str]](list)
        self.unfixed = set[tuple[str, Window]]()
        self.sizes = Counter[tuple[int, int]]()

    def add(self, name: str, picture: Picture) -> None:
        self.sizes[picture.size or picture.image.size] += 1
        if picture.part:
            self._partial.append(f"{name} ({picture.part})")
        if (picture.is_deep or self._any_blank) and is_almost_blank(picture.pixels):
            (self._deep_blank if picture.is_deep else self._blank).append(name)
        if picture.guessed:
            self._guessed[picture.guessed].append(name)
        if picture.extent:
            self.unfixed.add(picture.extent)

    def warnings(self) -> list[str]:
        found = []
        if names := _some(self._partial):
            found.append(f"Used only a part of the files that hold several pictures: {names}.")
        if len(self._guessed) > 1:
            ranges = "; ".join(
                f"{one} for {_some(self._guessed[one])}"
                for one in list(self._guessed)[:_MOST_NAMED]
            )
            found.append(
                f"Deep pictures that state no range were read with {len(self._guessed):,} "
                f"different ones: {ranges}. If they come from one device, dark ones have been "
                "brightened. Teach a new model with that device's range as --window."
            )
        if names := _some(self._deep_blank):
            cause = f"The window is '{self.window}'."
            cure = "If that hides what is in them, teach a new model with another --window."
            if self.window == LEGACY:
                cause = "This model keeps the older mapping of all 16 bits."
                cure = "A new model would read them by the bits that they use."
            found.append(f"Deep pictures come out almost blank: {names}. {cause} {cure}")
        if names := _some(self._blank):
            found.append(f"Pictures that are almost blank: {names}.")
        return found

    def log(self) -> None:
        if len(self._guessed) == 1:
            logger.info("Deep pictures that state no range were read as %s.", *self._guessed)
        for warning in self.warnings():
            logger.warning("%s", warning)


def _some(names: list[str]) -> str:
    return storable(name_some(names, _MOST_NAMED)).removesuffix(".")


def is_almost_blank(pixels: Pixels) -> bool:
    """Whether the picture is nearly black, nearly white, or of one colour."""
    strays = _STRAY_SHARE * pixels.size
    return bool(
        np.count_nonzero(pixels > _NEAR) <= strays
        or np.count_nonzero(pixels < 255 - _NEAR) <= strays
        or all(np.ptp(channel) <= _FLAT for channel in pixels.transpose(2, 0, 1))
    )
