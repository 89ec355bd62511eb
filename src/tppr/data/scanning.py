"""The first reading of a split: which of its images can be read, and which are copies."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tppr.core.progress import Meter
from tppr.data.catalogue import Entries, Pixels
from tppr.data.decoding import Framing, Remarks
from tppr.data.images import Skipped, decode_each, digest_of

Keeper = Callable[[int, Pixels], None]
"""Is shown each picture with its digest, before the pixels are let go."""


def first_rows(digests: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each, the row at which it first occurs."""
    _, first, distinct = np.unique(digests, return_index=True, return_inverse=True)
    return first[distinct]


@dataclass(frozen=True)
class Scan:
    readable: Entries
    digests: NDArray[np.int64]
    skipped: list[Skipped]

    def is_copy(self) -> NDArray[np.bool_]:
        return np.not_equal(first_rows(self.digests), np.arange(len(self.digests)))


def scan(
    entries: Entries,
    framing: Framing,
    meter: Meter,
    keep: Keeper | None = None,
    remarks: Remarks | None = None,
) -> Scan:
    rows, digests, skipped = array("q"), array("q"), []
    for row, (_, picture) in enumerate(decode_each(entries, framing, remarks)):
        meter.advance(1)
        if isinstance(picture, Skipped):
            skipped.append(picture)
            continue
        rows.append(row)
        digests.append(digest_of(picture.pixels))
        if keep:
            keep(digests[-1], picture.pixels)
    return Scan(entries[np.asarray(rows, np.int64)], np.asarray(digests, np.int64), skipped)
