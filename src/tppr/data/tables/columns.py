"""Which columns of a table hold the image, its label, its split and its site."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from tppr.core.errors import TpprError, name_some
from tppr.data.catalogue import Notes
from tppr.data.names import whole_number
from tppr.data.read_options import NONE, ReadOptions
from tppr.data.split_names import TRAINING, plain_split, same_split, split_name
from tppr.data.tables import headers
from tppr.data.tables.headers import header_key
from tppr.data.tables.labels import Label, is_mark, is_no_value, is_ticked, labels_in
from tppr.data.tables.table import IsImage, NoImageTable, Table, has_image_suffix

_MOST_VALUES = 50

Splits = tuple[int, dict[str, str]]
"""A column, and by cell `TRAINING` or a held-out split's name. Other cells are in no split."""


@dataclass(frozen=True)
class Columns:
    table: Table
    labels: list[int]
    """One that holds the label, one for each class, or none."""
    splits: Splits | None
    guessed: bool = False
    """The label column has no usual name, but there is no other."""
    sites: int | None = None

    def label(self, cells: list[str]) -> Label:
        if len(self.labels) == 1:
            return labels_in(cells[self.labels[0]])
        ticked = (self.table.header[column] for column in self.labels if is_ticked(cells[column]))
        return tuple(name for name in ticked if header_key(name) not in ("unlabeled", "unlabelled"))

    def split(self, cells: list[str]) -> str | None:
        return self.splits[1].get(cells[self.splits[0]]) if self.splits else TRAINING

    def is_set_aside(self, cells: list[str]) -> bool:
        """Whether its split is called `unlabelled`, or the like."""
        split = split_name(cells[self.splits[0]]) if self.splits else None
        return split is not None and split.role == "unlabelled"

    def site(self, cells: list[str]) -> str:
        cell = "" if self.sites is None else cells[self.sites]
        return "" if is_no_value(cell) else sys.intern(whole_number(cell))

    @property
    def has_lists(self) -> bool:
        """Of texts, as JSON writes them."""
        cells = {row[column] for row in self.table.sample for column in self.labels} - {"", "[]"}
        return bool(cells) and all(cell.startswith('["') for cell in cells)

    @property
    def name(self) -> str:
        return self.table.header[self.labels[0]] if len(self.labels) == 1 else ""

    def describe(self) -> str:
        if len(self.labels) == 1:
            return f"labels in column {_title(self.table, self.labels[0])}"
        return "one column for each class" if self.labels else "labels from its paths"


def find_image_column(table: Table, options: ReadOptions, is_image: IsImage) -> int:
    if options.image_column:
        return column_called(table, options.image_column)
    usual, ids = _with_headers(table, headers.IMAGE), _with_headers(table, headers.IMAGE_ID)
    samples = [{cells[place] for cells in table.sample} for place in range(len(table.header))]
    # The label 1 may match a file 1.jpg, but only an id differs from row to row.
    others = sorted(range(len(samples)), key=lambda column: -len(samples[column]))
    for columns, names_image in (
        (usual, has_image_suffix),
        (usual, is_image),
        (others, has_image_suffix),
        (ids + others, is_image),
    ):
        for column in columns:
            if any(names_image(cell) for cell in samples[column] if len(cell) < 4096):
                return column
    if not usual + ids:
        raise NoImageTable(
            f"No column of '{table.name}' names an image that can be found. Pass "
            f"--read image_column=NAME, with one of {_titles(table, sorted(others))}"
        )
    return (usual + ids)[0]


def find_columns(
    table: Table,
    image: int,
    options: ReadOptions,
    notes: Notes,
    label_headers: tuple[str, ...] = headers.LABEL,
) -> Columns:
    values = _values(table)
    named = _named_labels(table, options, label_headers)
    free = [column for column in range(len(values)) if column != image and column not in named]
    site = _find_sites(table, free, options)
    free = [column for column in free if column != site]
    split = _find_splits(table, values, free, options, notes)
    if named:
        return Columns(table, named, split, sites=site)

    ignored = headers.BOOKKEEPING + headers.SPLIT + headers.FOLD if any(table.header) else ()
    rest = [
        column
        for column in free
        if any(values[column]) and header_key(table.header[column]) not in ignored
        if split is None or column != split[0]
    ]
    if len(rest) > 1 and all(table.header[c] and all(map(is_mark, values[c])) for c in rest):
        return Columns(table, rest, split, sites=site)
    if len(rest) > 1:
        raise _which_labels(table, rest)
    return Columns(table, rest, split, guessed=bool(rest), sites=site)


def _which_labels(table: Table, columns: list[int]) -> TpprError:
    problem = "does not say" if any(table.header) else "needs a header to say"
    return TpprError(
        f"'{table.name}' {problem} which column holds the label. Pass --read label_column=NAME, "
        f"with one of {_titles(table, columns)} Where each class has a column, give them all, "
        "with commas."
    )


def column_called(table: Table, name: str) -> int:
    if name in table.header:
        return table.header.index(name)
    if found := _with_headers(table, (header_key(name),)):
        return found[0]
    if inner := [c for c in table.likely_labels if name in table.header[c].split(".")]:
        return inner[0]
    if name.isdecimal() and 1 <= int(name) <= len(table.header):
        return int(name) - 1
    titles = _titles(table, range(len(table.header)))
    raise TpprError(f"'{table.name}' has no column '{name}'. It has {titles}")


def _named_labels(table: Table, options: ReadOptions, usual: tuple[str, ...]) -> list[int]:
    if wanted := options.label_column:
        names = [wanted] if wanted in table.header else wanted.split(",")
        return [column_called(table, name.strip()) for name in names]
    if len(table.likely_labels) > 1 and not _with_headers(table, usual):
        raise _which_labels(table, table.likely_labels)
    if found := _with_headers(table, usual) or list(table.class_names) or table.likely_labels:
        return found[:1]
    found = _with_headers(table, headers.OTHER_LABEL)
    return found if len(found) == 1 else []


def _find_sites(table: Table, free: list[int], options: ReadOptions) -> int | None:
    if wanted := options.site_column:
        return None if wanted.casefold() == NONE else column_called(table, wanted)
    return next((column for column in _with_headers(table, headers.SITE) if column in free), None)


def _find_splits(
    table: Table, values: list[set[str]], free: list[int], options: ReadOptions, notes: Notes
) -> Splits | None:
    """Among the `free` columns, unless the user names one."""
    if (forced := options.split_column) and forced.casefold() == NONE:
        return None
    free = [column_called(table, forced)] if forced else free
    filled = {c: cells for c in free if (cells := {v for v in values[c] if not is_no_value(v)})}
    keys = {column: header_key(table.header[column]) for column in filled}
    found = [c for c in filled if forced or keys[c] in headers.SPLIT]
    found = found or [column for column, cells in filled.items() if _names_splits(cells)]
    marked = [column for column in free if all(map(is_mark, values[column]))]
    flags = {c: role for c in marked if c in filled and (role := _flagged_role(table.header[c]))}
    classes_have_columns = len(marked) == len(free) > len(flags)
    if flags and (forced or not found) and not classes_have_columns:
        trains = [column for column, role in flags.items() if role == "train"]
        column = _only(table, trains if len(trains) == 1 else list(flags))
        ticked, other = (TRAINING, "test") if trains else (table.header[column], TRAINING)
        return column, {cell: ticked if is_ticked(cell) else other for cell in values[column]}
    folds = [column for column in filled if keys[column] in headers.FOLD]
    if found or (folds and options.test_split is not None):
        column = _only(table, found or folds)
        return column, _splits_by_name(table, column, values[column], options.test_split)
    if folds:
        notes.warn(
            f"All folds of '{table.name}' are read for training. To hold one out, pass "
            f"--read test_split={min(filled[folds[0]])}."
        )
    return None


def _names_splits(cells: set[str]) -> bool:
    """Under any header. `valid` alone is more likely a status, and one slip hides no split."""
    roles = [split.role for cell in cells if (split := plain_split(cell))]
    return {"train", "test"} & set(roles) != set() and 2 * len(roles) > len(cells)


def _flagged_role(header: str) -> str | None:
    """Of a column such as `is_valid`."""
    split = split_name(header)
    return split.role if split and split.other_words in ((), ("is",), ("in",)) else None


def _splits_by_name(
    table: Table, column: int, cells: set[str], wanted: str | None
) -> dict[str, str]:
    splits, unknown = {}, []
    for cell in sorted(cells):
        split = split_name(cell)
        if wanted is not None and same_split(whole_number(cell), wanted):
            splits[cell] = wanted
        elif split and split.role != "unlabelled":
            splits[cell] = cell if split.held_out else TRAINING
        elif not split and not is_no_value(cell):
            unknown.append(cell)
    names_training = TRAINING in splits.values()
    if unknown and (wanted is None or names_training):
        raise TpprError(
            f"The column '{table.header[column] or column + 1}' of '{table.name}' has values that "
            f"are no known split: {name_some(unknown, 5)} Call them train or test, or pass --read "
            "test_split=VALUE to hold one out. To train on all rows, pass --read split_column=none."
        )
    if not names_training:  # only the held-out rows are marked
        splits |= dict.fromkeys(unknown or filter(is_no_value, cells), TRAINING)
    return splits


def _only(table: Table, columns: list[int]) -> int:
    if len(columns) > 1:
        raise TpprError(
            f"'{table.name}' has several columns of splits. Pass --read split_column=NAME, with "
            f"one of {_titles(table, columns)}"
        )
    return columns[0]


def _values(table: Table) -> list[set[str]]:
    """The distinct cells of each column, up to a number that no list of splits reaches."""
    values: list[set[str]] = [set() for _ in table.header]
    for _, cells in table.rows():
        for seen, cell in zip(values, cells, strict=True):
            if len(seen) < _MOST_VALUES:
                seen.add(cell)
    return values


def _with_headers(table: Table, wanted: tuple[str, ...]) -> list[int]:
    keys = [header_key(name) for name in table.header]
    return [keys.index(key) for key in wanted if key in keys]


def _title(table: Table, column: int) -> str:
    return f"'{table.header[column]}'" if table.header[column] else str(column + 1)


def _titles(table: Table, columns: Iterable[int]) -> str:
    return name_some([_title(table, column) for column in columns], 20)
