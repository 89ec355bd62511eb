"""Class names. Spellings that differ only in case, spacing or Unicode form are one class."""

import logging
import re
import unicodedata
from collections.abc import Iterable

from tppr.text import storable

logger = logging.getLogger(__name__)

# Left behind by exports and by pasting: NUL, zero-width space, byte-order mark, colour codes.
_INVISIBLE = re.compile(r"[\0\u200b\ufeff]|\x1b\[[\d;]*m")


def name_key(name: str) -> str:
    return unicodedata.normalize("NFKC", tidy(name).casefold()).casefold()


def tidy(spelling: str) -> str:
    return " ".join(unicodedata.normalize("NFC", storable(_INVISIBLE.sub("", spelling))).split())


class ClassIndex:
    """Numbers classes in order of arrival, and keeps each under its first spelling."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names: list[str] = []
        self.spellings: list[str] = []
        """As first met, so that a later merge can show them."""
        self._by_key: dict[str, int] = {}
        self._by_spelling: dict[str, int] = {}
        for name in names:
            self.add(name)

    def add(self, spelling: str) -> int:
        """Return the label of this spelling, saying so if it joins a class spelt otherwise."""
        if spelling not in self._by_spelling:
            label = self._by_key.setdefault(name_key(spelling), len(self.names))
            if label == len(self.names):
                self.names.append(tidy(spelling))
                self.spellings.append(spelling)
            else:
                logger.warning("Merged %r into the class %r.", spelling, self.names[label])
            self._by_spelling[spelling] = label
        return self._by_spelling[spelling]

    def find(self, spelling: str) -> int | None:
        return self._by_key.get(name_key(spelling))
