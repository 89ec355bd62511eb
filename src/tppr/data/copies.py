"""Warnings about a picture that occurs more than once."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tppr.data.scanning import Scan

_MOST_NAMED = 3


def within_training(train: Scan, class_names: list[str]) -> Iterator[str]:
    entries, firsts = train.readable, train.firsts()
    conflicts = entries.labels != entries.labels[firsts]

    def labelled(row: int) -> str:
        return f"{entries[row].name} ({class_names[entries[row].label]})"

    yield from _warning(
        "Duplicates, which are taught once",
        train.is_copy() & ~conflicts,
        lambda row: f"{entries[row].name} = {entries[firsts[row]].name}",
    )
    yield from _warning(
        "The same image under two labels, of which the first is taught",
        conflicts,
        lambda row: f"{labelled(firsts[row])} = {labelled(row)}",
    )


def between(one: Scan, other: Scan, finding: str) -> Iterator[str]:
    """About the images of `one` that `other` has too."""

    def pair(row: int) -> str:
        twin = int(np.argmax(other.digests == one.digests[row]))
        return f"{one.readable[row].name} = {other.readable[twin].name}"

    return _warning(finding, np.isin(one.digests, other.digests), pair)


def _warning(finding: str, applies: NDArray[np.bool_], show: Callable[[int], str]) -> Iterator[str]:
    if count := int(applies.sum()):
        shown = "; ".join(map(show, np.flatnonzero(applies)[:_MOST_NAMED].tolist()))
        yield f"{finding} ({count:,}): {shown}{'; …' if count > _MOST_NAMED else '.'}"
