"""What becomes of an image with several labels: in a table's row, or as copies in class folders."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tppr.core.errors import TpprError
from tppr.core.label_sets import all_labels, combination
from tppr.data.catalogue import Catalogue, Entries, Notes
from tppr.data.names import name_key
from tppr.data.read_options import ReadOptions
from tppr.data.scanning import Scan, first_rows

# Up to this share of a source's pictures, or one, two labels are taken for a slip.
_MOST_SLIPS = 0.02


def joined(labels: Sequence[str], options: ReadOptions) -> str:
    ordered = sorted(labels, key=name_key)
    return combination(ordered) if options.multi_label else " + ".join(ordered)


def class_of(image: str, labels: Sequence[str], options: ReadOptions) -> str | None:
    """None if it is to be left out."""
    if labels and options.several_labels == "skip":
        return None
    if not options.multi_label and options.several_labels is None:
        raise TpprError(
            f"'{image}' has several labels ({', '.join(labels)}). To learn each label apart, teach "
            "a new model with --multi-label. For one class an image, pass --read "
            "several_labels=skip to leave such images out, or --read several_labels=join to make "
            "each combination a class."
        )
    return joined(labels, options)


def with_copies_joined(
    catalogue: Catalogue, splits: Sequence[Scan], options: ReadOptions
) -> tuple[Catalogue, list[Scan]]:
    """A picture that a split has under several classes stays once, with all of them."""
    names = list(catalogue.class_names)
    scans = [_joined_in(split, names, options, catalogue.notes) for split in splits]
    return replace(catalogue, class_names=names), scans


def _joined_in(scan: Scan, names: list[str], options: ReadOptions, notes: Notes) -> Scan:
    """New combinations join the `names`."""
    entries, firsts = scan.readable, first_rows(scan.digests)
    found = defaultdict[int, dict[int, None]](dict)
    for row in np.flatnonzero(np.isin(firsts, firsts[entries.labels != entries.labels[firsts]])):
        found[firsts[row]][entries.labels[row]] = None
    is_settled = options.multi_label or options.several_labels
    if not is_settled and len(found) <= max(1, _MOST_SLIPS * len(firsts)):
        return scan
    labels = np.where(np.isin(firsts, list(found)), -1, entries.labels)
    for first, rows in found.items():
        image = entries[int(first)].name
        if name := class_of(image, all_labels(names[each] for each in rows), options):
            names += [name] * (name not in names)
            labels[first] = names.index(name)
        else:
            notes.leave_out("several labels", [image])
    readable = Entries(entries.store, entries.keys, labels)[labels >= 0]
    return replace(scan, readable=readable, digests=scan.digests[labels >= 0])
