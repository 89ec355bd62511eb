"""Class names that are probably one class, spelt in two ways. Only the user can tell."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from tppr.data.names import name_key

# What tells the grades of one thing apart: `Stage II`, `Grade B`, `10 mm`, `A+`.
_CODE = re.compile(r"\d+|[a-z+#-]|[ivx]{2,4}")
_WORD = re.compile(r"[^\W\d_]+|\d+|[+#]|-$")
# `scratch` and `scrach` reach 0.92, `horse` and `house` 0.8.
_LEAST_SIMILARITY = 0.85
_SHORTEST_WITH_A_SLIP, _LONGEST_WITH_A_SLIP = 5, 64


def alike_pairs(names: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Those that differ by separators, accents, a plural or one slip of the keyboard.

    Names meet only if dropping a letter makes them equal, so thousands of classes take no time.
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
