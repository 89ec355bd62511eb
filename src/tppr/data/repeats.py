"""Find equal values in a long array, without a dictionary of them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray


def first_rows(values: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each value, the row at which it first occurs."""
    _, first, distinct = np.unique(values, return_index=True, return_inverse=True)
    return first[distinct]


def repeats(values: NDArray[np.int64]) -> Iterator[list[int]]:
    """The rows of each value that occurs more than once, in order of first occurrence."""
    order = values.argsort(kind="stable")
    ordered = values[order]
    edges = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1], True])
    runs = np.flatnonzero(np.diff(edges) > 1)
    for run in runs[order[edges[runs]].argsort()]:
        yield order[edges[run] : edges[run + 1]].tolist()
