"""What a cell says about an image's class, and what the rows of a source say together."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from tppr.core.errors import TpprError
from tppr.core.text import to_cell
from tppr.data.catalogue import NO_LABEL, Catalogue, Notes, Store, catalogue_of
from tppr.data.names import ClassIndex, name_key, tidy, whole_number
from tppr.data.read_options import ReadOptions
from tppr.data.several_labels import class_of, joined
from tppr.data.split_names import TRAINING
from tppr.data.tables.table import Table

Label = tuple[str, ...]
"""The classes that a row names: usually one."""

# As spreadsheets, pandas, R and databases write it. `none` is a fair name for a class, as is `Na`.
_NO_VALUE = re.compile(
    r"|NA|[Nn]/[Aa]|n\.a\.|-?(NaN|nan|NAN)|NULL|null|<NA>|\\N|\?|[–—]"
    r"|#(N/?A|N/A N/A|NV|N/[BD]|[^\W\d][\w/¡¿ ]*[!?]|[¡¿][\w/]*[!?])"
)
_TICKED = {"1", "true", "yes", "y", "x", "wahr", "vrai", "verdadero", "✓"}
_UNTICKED = {"0", "false", "no", "n", "-", "falsch", "faux", "falso"}
_PYTHON_LIST = re.compile(r"\[(\s*'[^']*'\s*,?)*\]")


def is_no_value(cell: str) -> bool:
    return _NO_VALUE.fullmatch(tidy(cell)) is not None


@lru_cache(maxsize=256)
def is_ticked(cell: str) -> bool:
    return whole_number(name_key(cell)) in _TICKED


def is_mark(cell: str) -> bool:
    """Whether it may be a cell of a column that stands for one class."""
    return is_ticked(cell) or whole_number(name_key(cell)) in _UNTICKED or is_no_value(cell)


@lru_cache(maxsize=4096)
def labels_in(cell: str) -> Label:
    """Inside a list, as JSON writes it, `NA` is a name."""
    is_exact = cell.startswith('["')
    names = (name for name in _listed(cell) if (name and is_exact) or not is_no_value(name))
    return tuple(dict.fromkeys(map(whole_number, names)))


def read_back_as_written(names: Sequence[str]) -> bool:
    """Whether any table with such plain cells would. If not, write each as a list."""
    are_plain = all(re.fullmatch(r"\w[^,;|]*", n) and labels_in(n) == (n,) for n in names)
    is_joined = any(" " in name and set(names) >= set(name.split()) for name in names)
    return are_plain and not is_joined and not any(to_cell(n) != n or n.isdecimal() for n in names)


def _split_joined(
    labels: Collection[Label], is_plural: bool, are_lists: bool
) -> dict[Label, Label]:
    """Read `cat|dog` as two labels, where the other labels show that it is not one name.

    `is_plural` is said of the column's name, and `are_lists` by the user.
    """
    alone = {name_key(label[0]) for label in labels if len(label) == 1}
    pieces = Counter(key for label in labels for key in set(_keys("|".join(label), "|;,")))
    words = Counter(word for key in alone for word in set(key.split()))
    has_marks = any(len(label) > 1 or re.search("[|;,]", "".join(label)) for label in labels)
    are_tags = not has_marks and _are_tags(alone, is_plural or are_lists)

    def split(name: str) -> Label:
        marked, listed, spaced = (_keys(name, separators) for separators in ("|;", ",", " "))
        if re.search("[|;]", name) and (are_lists or any(pieces[key] > 1 for key in marked)):
            return _parts(name, "|;")
        recur = are_lists and any(pieces[key] > 1 for key in listed)
        if len(listed) > 1 and (recur or alone.issuperset(listed)):
            return _parts(name, ",")
        recur = are_tags and any(words[word] > 1 for word in spaced)
        return _parts(name, " ") if recur or (is_plural and alone.issuperset(spaced)) else (name,)

    return {label: split(label[0]) if len(label) == 1 else label for label in labels}


def _are_tags(cells: set[str], is_likely: bool) -> bool:
    """Whether spaces part labels: the words of most phrases also stand alone, or a few words
    make many cells of several lengths."""
    split = [cell.split() for cell in cells]
    phrases = [words for words in split if len(words) > 1]
    joined = sum(map(cells.issuperset, phrases))
    if 2 * joined > len(phrases) and (is_likely or joined > 1):
        return True
    is_varied = len(set(map(len, split))) > 1
    return is_likely and is_varied and len(cells) > len(set().union(*split))


def _parts(name: str, separators: str) -> Label:
    return tuple(filter(None, (part.strip() for part in re.split(f"[{separators}]", name))))


def _keys(name: str, separators: str) -> list[str]:
    return [name_key(part) for part in _parts(name, separators)]


def _listed(cell: str) -> list[str]:
    """A list as JSON, Python or Label Studio writes it, or else the cell as it is."""
    if _PYTHON_LIST.fullmatch(cell):
        return re.findall(r"'([^']*)'", cell)
    try:
        value = json.loads(cell) if cell.startswith(("[", "{")) else None
    except (ValueError, RecursionError):
        return [cell]
    value = value.get("choices") if isinstance(value, dict) else value
    if not isinstance(value, list):
        return [cell]
    return [str(item).strip() for item in value if item is not None]


class LabelledRows:
    """Row `n` is the image `n` of a store, which messages call `name(n)`."""

    def __init__(self, name: Callable[[int], str], options: ReadOptions, notes: Notes) -> None:
        self._name, self._options, self._notes = name, options, notes
        self.labels: list[Label] = []
        self.splits: list[str | None] = []
        """None for a row that is left out."""
        self._sites: list[str] = []
        self._unlabelled: list[int] = []
        self._set_aside: set[int] = set()
        self.are_exact = False
        """Whether the cells are lists, whose names are taken as they stand."""
        self._before_merging: list[Label] = []
        """These too set the order of the classes, on which a run's tasks depend."""

    def add(self, label: Label, split: str | None, site: str, is_set_aside: bool) -> None:
        if is_set_aside and not label:
            split = TRAINING
            self._set_aside.add(len(self.labels))
        self._sites.append(site)
        self.labels.append(label)
        self.splits.append(split)
        if split is None:
            self._drop(len(self.labels) - 1, "in no split" if label else NO_LABEL)

    def numbers(self) -> set[int]:
        """The labels, if all are whole numbers. -1 is the usual mark of a hidden one."""
        names = {name for label in self.labels for name in label} - {"-1"}
        are_numbers = all(name.isdecimal() and len(name) < 10 for name in names)
        return set(map(int, names)) if are_numbers else set()

    def name_numbers(self, names: Mapping[int, str]) -> None:
        self._reword(lambda label: tuple(names[int(name)] for name in label if name != "-1"))

    def name_as_declared(self, table: Table, declared: list[str]) -> None:
        if (last := max(self.numbers(), default=-1)) >= len(declared):
            raise TpprError(f"'{table.name}' has the label {last}, which is no known class.")
        if last >= 0:
            self.name_numbers(dict(enumerate(declared)))

    def forget(self, mark: str) -> None:
        self._reword(lambda label: tuple(name for name in label if name != mark))

    def split_lists(self, column: str) -> None:
        is_plural, are_lists = name_key(column) in ("labels", "tags"), self._options.multi_label
        self._reword(_split_joined(set(self.labels), is_plural, are_lists).__getitem__)

    def merge_repeats(self, files: list[str]) -> None:
        """A file in several rows has all their labels, and only one split."""
        self._before_merging = list(dict.fromkeys(self.labels))
        counts, repeats = Counter(files), defaultdict(list)
        for row, file in enumerate(files):
            if counts[file] > 1 and self.labels[row] and self.splits[row] is not None:
                repeats[file].append(row)
        for rows in repeats.values():
            kept = [row for row in rows if self.splits[row]] or rows
            for row in sorted(set(rows) - set(kept)):
                self._drop(row, "also listed as held out")
            names = {name_key(name): name for row in kept for name in self.labels[row]}
            if len(names) > 1:
                self.labels[kept[0]] = tuple(names.values())
                for row in kept[1:]:
                    self.splits[row] = None

    def catalogue(
        self,
        store: Store,
        layout: str,
        declared: Iterable[str] = (),
        order: Callable[[str], Any] | None = None,
    ) -> Catalogue:
        """The `declared` classes come first. The others follow in `order`, or as they arrived."""
        if ("+",) not in self.labels and not self.are_exact:  # beside `+`, it is a test's result
            self.forget("-")
        # A split in which no row has a label hides them.
        told = {split for split, label in zip(self.splits, self.labels, strict=True) if label}
        names = [self._class_name(row, split in told) for row, split in enumerate(self.splits)]
        used, labels = set(filter(None, names)), dict.fromkeys(self._before_merging + self.labels)
        arrived = [name for label in labels if (name := joined(label, self._options)) in used]
        classes = ClassIndex(declared, self._notes.warn)
        for name in sorted(arrived, key=order) if order else arrived:
            classes.add(name)
        wanted = self._options.test_split
        found = catalogue_of(store, names, self.splits, classes, layout, wanted, self._notes)
        sites = self._sites if any(self._sites) else ()
        return replace(
            found, class_names=classes.names, sites=sites, unlabelled_keys=self._unlabelled
        )

    def _class_name(self, row: int, may_have_none: bool) -> str | None:
        label, options = self.labels[row], self._options
        if self.splits[row] is None:
            return None
        has_none = options.multi_label and may_have_none and row not in self._set_aside
        if len(label) == 1:
            return label[0]
        if (label or has_none) and (name := class_of(self._name(row), label, options)):
            return name
        if not label and self.splits[row] == TRAINING:
            self._unlabelled.append(row)
        self._drop(row, "several labels" if label else NO_LABEL)
        return None

    def _reword(self, change: Callable[[Label], Label]) -> None:
        self.labels = list(map(cache(change), self.labels))

    def _drop(self, row: int, reason: str) -> None:
        self._notes.leave_out(reason, [self._name(row)])
        self.splits[row] = None
