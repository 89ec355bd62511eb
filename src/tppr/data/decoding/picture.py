"""What decoding gives: a picture with the choices made on the way, or the reason for none."""

from dataclasses import dataclass

from tppr.data.catalogue import Pixels
from tppr.data.decoding.windows import Window


class UnreadableImage(Exception):
    """The message says why, and what would help."""


@dataclass(frozen=True, slots=True)
class Reading:
    """The choices made in reading a file, which its owner may need to hear of."""

    part: str | None = None
    """Such as "page 1 of 3", if the file holds more than was used."""
    is_deep: bool = False
    """Whether its values had to be mapped to 8 bits."""
    guessed: Window | None = None
    """The range taken for them, if neither the file nor the user gave one."""


@dataclass(frozen=True, slots=True)
class Picture:
    pixels: Pixels
    reading: Reading


def first_of(count: int, noun: str) -> str | None:
    return f"{noun} 1 of {count}" if count > 1 else None
