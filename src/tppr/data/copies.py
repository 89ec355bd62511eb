"""Warnings about a picture that occurs more than once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tppr.data.names import ClassIndex
from tppr.data.repeats import first_rows
from tppr.data.scanning import Scan

_MOST_NAMED = 3


@dataclass(frozen=True)
class Splits:
    """Of one source."""

    class_names: list[str]
    train: Scan
    test: Scan


def warnings_on_last(sources: Sequence[Splits]) -> Iterator[str]:
    """On the copies that the last source brings, of its own images or of the earlier sources'."""
    train = _Pool([(own.train, own.class_names) for own in sources])
    test = _Pool([(own.test, own.class_names) for own in sources])
    firsts = first_rows(train.digests)
    is_copy = train.is_last & (firsts != np.arange(len(firsts)))
    conflicts = train.labels != train.labels[firsts]
    yield from _warning(
        "Duplicates, which are taught once",
        is_copy & ~conflicts,
        lambda row: f"{train.show(row)} = {train.show(firsts[row])}",
    )
    yield from _warning(
        "The same image under two labels, of which the first is taught",
        is_copy & conflicts,
        lambda row: f"{train.show(firsts[row])} = {train.show(row)}",
    )
    is_news = test.is_last | np.isin(test.digests, train.digests[train.is_last & ~is_copy])
    yield from _warning(
        "Images in both splits, which flatter the scores",
        is_news & np.isin(test.digests, train.digests),
        lambda row: (
            f"{test.show(row)} = {train.show(np.argmax(train.digests == test.digests[row]))}"
        ),
    )


class _Pool:
    """One split of several sources, numbered through, with one numbering of the classes."""

    def __init__(self, parts: list[tuple[Scan, list[str]]]) -> None:
        self._parts, classes = parts, ClassIndex(warn=lambda _: None)
        self._starts = np.cumsum([0, *(len(scan.digests) for scan, _ in parts)])
        self.digests = np.concatenate([scan.digests for scan, _ in parts])
        self.labels = np.concatenate(
            [np.array([*map(classes.add, names)])[scan.readable.labels] for scan, names in parts]
        )
        self.is_last = np.arange(len(self.digests)) >= self._starts[-2]

    def show(self, row: int | np.integer) -> str:
        part = int(self._starts.searchsorted(row, "right")) - 1
        scan, names = self._parts[part]
        entry = scan.readable[int(row - self._starts[part])]
        return f"{entry.name} ({names[entry.label]})"


def _warning(finding: str, applies: NDArray[np.bool_], show: Callable[[int], str]) -> Iterator[str]:
    if count := int(applies.sum()):
        shown = "; ".join(map(show, np.flatnonzero(applies)[:_MOST_NAMED].tolist()))
        yield f"{finding} ({count:,}): {shown}{'; …' if count > _MOST_NAMED else '.'}"
