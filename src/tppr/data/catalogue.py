"""What a source holds, listed before any image is decoded."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""One RGB image as (height, width, 3)."""


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """How messages refer to the image."""
    label: int
    read: Callable[[], bytes | Pixels]
    """Fetches the image file's bytes, or pixels where the source stores them raw."""


@dataclass(frozen=True)
class Catalogue:
    class_names: list[str]
    train: list[Entry]
    test: list[Entry]
    """Empty if the source has no test split of its own."""
