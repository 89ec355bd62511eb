"""Class names. Spellings that differ only in case, spacing or Unicode form are one class."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from tppr.core.label_sets import AND
from tppr.core.text import storable

logger = logging.getLogger(__name__)

# Left behind by exports and by pasting: NUL, zero-width space, byte-order mark, colour codes.
_INVISIBLE = re.compile(r"[\0\u200b\ufeff]|\x1b\[[\d;]*m")
# What tells the grades of one thing apart: `Stage II`, `Grade B`, `10 mm`, `A+`.
_CODE = re.compile(r"\d+|[a-z+#-]|[ivx]{2,4}")
_WORD = re.compile(r"[^\W\d_]+|\d+|[+#]|-$")
# `scratch` and `scrach` reach 0.92, `horse` and `house` 0.8.
_LEAST_SIMILARITY = 0.85
_SHORTEST_WITH_A_SLIP, _LONGEST_WITH_A_SLIP = 5, 64


def name_key(name: str) -> str:
    return unicodedata.normalize("NFKC", tidy(name).casefold()).casefold()


def tidy(spelling: str) -> str:
    return " ".join(unicodedata.normalize("NFC", storable(_INVISIBLE.sub("", spelling))).split())


def whole_number(text: str) -> str:
    """`1.0`, `1,0` and `1.00E+00` as `1`: a column of whole numbers gets decimals by one gap."""
    if re.fullmatch(r"-?[0-9](\.[0-9]+)?[eE]\+0[0-8]", text) and float(text).is_integer():
        return str(int(float(text)))
    found = re.fullmatch(r"(-?(?:0|[1-9][0-9]*))(?:\.0+|,00?)", text)
    return found[1] if found else text


class ClassIndex:
    """Numbers classes in order of arrival, and keeps each under its first spelling.

    The labels of a combination may come in any order, and each under any of its names.
    """

    def __init__(
        self,
        names: Iterable[str] = (),
        warn: Callable[[str], None] = logger.warning,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`aliases` gives, for a former name, that of its class among `names`."""
        self.names: list[str] = []
        self.spellings: list[str] = []
        """As first met, so that a later merge can show them."""
        self._warn = warn
        self._by_key: dict[str, int] = {}
        self._by_number: dict[str, int] = {}
        self._by_spelling: dict[str, int] = {}
        self._labels: dict[str, str] = {}
        """By the key of any name of a label, today's."""
        for name in names:
            # A stored model may have both 1 and 1.0, and its labels must not shift.
            self._enter(name, self._by_key.get(self._key(name)))
        for former, name in (aliases or {}).items():
            self._labels.setdefault(name_key(former), name)

    def add(self, spelling: str) -> int:
        """Return the label of this spelling, saying so if it joins a class spelt otherwise."""
        if spelling not in self._by_spelling:
            self._enter(spelling, self.find(spelling))
        return self._by_spelling[spelling]

    def find(self, spelling: str) -> int | None:
        key = self._key(spelling)
        return self._by_key.get(key, self._by_number.get(whole_number(key)))

    def labels(self, spellings: Iterable[str], missing: int = -1) -> list[int]:
        return [missing if label is None else label for label in map(self.find, spellings)]

    def _as_known(self, spelling: str) -> str:
        parts = tidy(spelling).split(AND)
        return AND.join(dict.fromkeys(self._labels.get(name_key(part), part) for part in parts))

    def _key(self, spelling: str) -> str:
        return AND.join(sorted(map(name_key, self._as_known(spelling).split(AND))))

    def _enter(self, spelling: str, label: int | None) -> None:
        if label is None:
            key = self._key(spelling)
            label = self._by_key[key] = len(self.names)
            self._by_number.setdefault(whole_number(key), label)
            self.names.append(name := self._as_known(spelling))
            self._labels |= {name_key(part): part for part in name.split(AND)}
            self.spellings.append(spelling)
        elif spelling not in self._by_spelling and AND not in spelling:
            self._warn(f"Merged {spelling!r} into the class {self.names[label]!r}.")
        self._by_spelling[spelling] = label


def alike_pairs(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Names that differ by separators, accents, a plural or one slip of the keyboard.

    Only the user can tell whether they are one class. They are compared only if dropping a letter
    makes them equal, so thousands of classes take no time.
    """
    earlier = defaultdict[tuple[tuple[str, ...], str], list[int]](list)
    parts = [_codes_and_letters(name) for name in names]
    for place, (codes, letters) in enumerate(parts):
        keys = {(codes, variant) for variant in _variants(letters)} if codes or letters else set()
        for other in sorted({other for key in keys for other in earlier[key]}):
            if _are_alike(parts[other][1], letters):
                yield names[other], names[place]
        for key in keys:
            earlier[key].append(place)


def _codes_and_letters(name: str) -> tuple[tuple[str, ...], str]:
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", name_key(name)))
    words = _WORD.findall(unicodedata.normalize("NFC", plain))
    codes = tuple(word.lstrip("0") for word in words if _CODE.fullmatch(word))
    return codes, "".join(word for word in words if not _CODE.fullmatch(word))


def _singulars(letters: str) -> set[str]:
    endings = ("s$", ""), ("(?<=[sxh])es$", ""), ("ies$", "y")
    return {letters, *(re.sub(plural, singular, letters) for plural, singular in endings)}


def _variants(letters: str) -> set[str]:
    """The first letter stays, as `atypical` is no slip for `typical`."""
    may_slip = letters.isascii() and _SHORTEST_WITH_A_SLIP <= len(letters) <= _LONGEST_WITH_A_SLIP
    places = range(1, len(letters) if may_slip else 0)
    return _singulars(letters) | {letters[:place] + letters[place + 1 :] for place in places}


def _are_alike(one: str, other: str) -> bool:
    return (
        not _singulars(one).isdisjoint(_singulars(other))
        or sorted(one) == sorted(other)
        or SequenceMatcher(None, one, other).ratio() >= _LEAST_SIMILARITY
    )
