"""Where an image may have several labels, or none, each combination is filed as a class.

So every image still has one row of statistics, and all corrections stay exact. Only the head and
what users see take the combinations apart.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

AND = " ⊕ "
NO_LABELS = "(no label)"
MOST_COMBINATIONS = 4096


def combination(labels: Iterable[str]) -> str:
    return AND.join(dict.fromkeys(labels)) or NO_LABELS


def labels_of(name: str) -> list[str]:
    return [] if name == NO_LABELS else name.split(AND)


def all_labels(names: Iterable[str]) -> list[str]:
    """In order of first appearance, which is that of a model's outputs."""
    return list(dict.fromkeys(label for name in names for label in labels_of(name)))


def by_label(counts: Mapping[str, int]) -> dict[str, int]:
    totals = dict.fromkeys(all_labels(counts), 0)
    for name, count in counts.items():
        for label in labels_of(name):
            totals[label] += count
    return totals


def membership(names: Sequence[str]) -> NDArray[np.bool_]:
    """(combinations, labels)"""
    columns = {label: column for column, label in enumerate(all_labels(names))}
    has = np.zeros((len(names), len(columns)), bool)
    for row, name in enumerate(names):
        has[row, [columns[label] for label in labels_of(name)]] = True
    return has
