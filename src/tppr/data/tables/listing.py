"""List the image files that some tables name."""

from functools import partial
from typing import NamedTuple

from tppr.core.errors import TpprError, name_some
from tppr.data.catalogue import Catalogue, Notes
from tppr.data.names import name_key
from tppr.data.read_options import Source
from tppr.data.split_names import TRAINING, plain_split, says_images, split_above
from tppr.data.tables.class_names import find_class_names
from tppr.data.tables.columns import Columns, find_columns, find_image_column
from tppr.data.tables.labels import Label, LabelledRows
from tppr.data.tables.locating import Locator
from tppr.data.tables.table import NoImageTable, Table, has_image_suffix


class Listed(NamedTuple):
    catalogue: Catalogue
    files: list[str]
    """By the keys of the catalogue's entries."""
    guessed: bool
    """Whether a column was taken for the labels only because there is no other.

    A held-out split or a file of class names shows that the table is meant for teaching.
    """


def list_images(source: Source, tables: dict[Table, str], locator: Locator, notes: Notes) -> Listed:
    """`tables` gives the split of each table's rows, unless they state their own."""
    options, files = source.options, list[str]()
    rows, read = LabelledRows(files.__getitem__, options, notes), list[Columns]()
    for table, table_split in tables.items():
        image = find_image_column(table, options, partial(locator.is_image, folder=table.folder))
        read.append(columns := find_columns(table, image, options, notes))
        has_labels = any(earlier.labels for earlier in read)
        has_suffixes = any(has_image_suffix(cells[image]) for cells in table.sample)
        find, ignored, found = locator.for_column(table, image), [], 0
        for number, cells in table.rows():
            cell, split = cells[image], table_split or columns.split(cells)
            label = columns.label(cells) if has_labels else _label_in_path(cell)
            file = find(cell, bool(split), "".join(label)) if cell else None
            found += file is not None
            if file or has_image_suffix(cell) or (cell and label and not has_suffixes):
                files.append(file or locator.as_written(cell, table.folder))
                rows.add(label, split, columns.site(cells), columns.is_set_aside(cells))
            else:
                ignored.append(number)
        if ignored:
            notes.warn(f"Lines of '{table.name}' that name no image: {name_some(ignored)}")
        if table.sample and not found:
            notes.warn(
                f"No image of '{table.name}' was found, such as '{table.sample[0][image]}'. "
                "If they are elsewhere, pass --read image_folder=FOLDER."
            )
    return _listed(source, rows, files, read)


def _listed(source: Source, rows: LabelledRows, files: list[str], read: list[Columns]) -> Listed:
    first, table, tables = read[0], read[0].table, [columns.table for columns in read]
    if not files:
        raise NoImageTable(f"'{table.name}' lists no images.")
    if not any(rows.labels):
        raise TpprError(
            f"'{table.name}' gives no image a label. If a column holds them, pass "
            "--read label_column=NAME."
        )
    titles = name_some([table.title for table in tables], 3).removesuffix(".")
    layout, guessed = f"table {titles}; {first.describe()}", any(c.guessed for c in read)
    rows.are_exact = all(columns.has_lists for columns in read)
    if len(first.labels) == 1 and not rows.are_exact and (numbers := rows.numbers()):
        if declared := table.class_names.get(first.labels[0]):
            rows.name_as_declared(table, declared)
        elif found := find_class_names(source, tables, numbers):
            rows.name_numbers(found[1])
            layout, guessed = f"{layout}, named by {found[0]}", False
    if (
        set(rows.splits) - {None} == {TRAINING}
        and not first.splits
        and source.options.split_column is None
    ):
        _hold_out_by_folder(rows, files)
    if not rows.are_exact:
        rows.split_lists(first.name)
    rows.merge_repeats(files)
    catalogue = rows.catalogue(source.tree.store(files), layout)
    guessed = guessed and not catalogue.test
    if guessed and len(catalogue.class_names) == len(catalogue.train) > 2:
        catalogue.notes.warn(f"No two images of '{table.name}' have the same label.")
    return Listed(catalogue, files, guessed)


def _label_in_path(cell: str) -> Label:
    """Lists such as Food-101's only say which of the class folders' images are in a split."""
    *folders, _ = cell.replace("\\", "/").split("/")
    is_class = folders and not says_images(folders[-1]) and not plain_split(folders[-1])
    is_upload = cell.startswith("/data/upload/")  # Label Studio numbers its projects there
    return (folders[-1],) if is_class and not is_upload and folders[-1].strip(".") else ()


def _hold_out_by_folder(rows: LabelledRows, files: list[str]) -> None:
    """Rows under `test/` are held out, unless that is their class or all rows are there."""
    roles, held = set[str | None](), {}
    for row, (name, label) in enumerate(zip(map(split_above, files), rows.labels, strict=True)):
        split = plain_split(name) if name and name_key(name) not in map(name_key, label) else None
        roles.add(split.role if split else None)
        if split and split.held_out:
            held[row] = name
    if "train" in roles or (None in roles and len({rows.labels[row] for row in held}) > 1):
        for row, name in held.items():
            rows.splits[row] = name
