"""Tables that give image files their labels: one that the user names, or those in a folder."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tppr.core.errors import TpprError, name_some
from tppr.data.catalogue import Catalogue, Entries, Notes
from tppr.data.formats import class_folders
from tppr.data.names import name_key
from tppr.data.read_options import NONE, Source
from tppr.data.split_names import TRAINING, says_images, split_name
from tppr.data.tables.class_names import may_hold_class_names
from tppr.data.tables.columns import find_image_column
from tppr.data.tables.files import assign_splits, is_table, open_tables, refuse_rivals
from tppr.data.tables.listing import Listed, list_images
from tppr.data.tables.locating import Locator
from tppr.data.tables.table import NoImageTable, Table, has_image_suffix

# More files of one kind in one folder are notes on single images, such as bounding boxes.
_MOST_IN_A_FOLDER = 30
_DOCUMENTS = re.compile(r"(^|/)(readme|licen[cs]e)[^/]*$|submission[^/]*$", re.IGNORECASE)
_MEANT_AS_TABLE = re.compile(r"\.([ct]sv|xls[xm]?|ods|jsonl|parquet)$", re.IGNORECASE)
# Hugging Face and Roboflow give these files the last word.
_AUTHORITATIVE = re.compile(r"(^|/)(metadata|_classes)\.\w+$", re.IGNORECASE)


def read(source: Source) -> Catalogue | None:
    options, locator = source.options, Locator(source.tree, source.options.image_folder)
    if source.table:
        is_image = partial(locator.is_image, folder="")
        tables = open_tables(source.tree, source.table, options, is_image)
        tables = _called(source, tables, []) if len(tables) > 1 else tables
        return _list(source, tables, locator).catalogue
    if options.class_level or (options.table or "").casefold() == NONE:
        return None
    tables, faults = _discover(source, locator)
    if not tables and not faults:
        return None
    insists = options.table or options.label_column or options.image_column or options.split_column
    by_folders = None if insists else _by_folders(source)
    try:
        if faults and (not tables or by_folders is None) and not options.table:
            raise faults[0]
        listed = _list(source, _called(source, tables, faults), locator)
    except TpprError as fault:
        if by_folders is None:
            raise
        if tables and len(by_folders.class_names) == 1:
            raise _or_one_class(str(fault), by_folders) from fault
        by_folders.notes.warn(f"The labels come from the folders, not from the table. {fault}")
        return by_folders
    if by_folders is None or (len(by_folders.class_names) == 1 and not listed.guessed):
        return listed.catalogue
    return _table_or_folders(source, tables[0], listed, by_folders)


def _or_one_class(message: str, by_folders: Catalogue) -> TpprError:
    name = by_folders.class_names[0]
    return TpprError(f"{message} If all images are of the class '{name}', pass --read table=none.")


def _list(source: Source, tables: list[Table], locator: Locator) -> Listed:
    notes = Notes()
    if source.table and len(tables) == 1:  # the user chose it, whatever its name says of splits
        return list_images(source, {tables[0]: TRAINING}, locator, notes)
    if not (splits := assign_splits(tables, source.options.test_split, notes)):
        raise TpprError(f"The tables of '{source.tree.path}' list only unlabelled images.")
    refuse_rivals(splits)
    listed = list_images(source, splits, locator, notes)
    if source.table is None:
        known = set(listed.files)
        notes.leave_out("in no table", (file for file in source.tree.images if file not in known))
    return listed


def _called(source: Source, tables: list[Table], faults: list[TpprError]) -> list[Table]:
    if (wanted := source.options.table) is None:
        return tables
    if chosen := [table for table in tables if table.is_called(wanted)]:
        return chosen
    if its_faults := [fault for fault in faults if wanted in str(fault)]:
        raise its_faults[0]
    raise TpprError(
        f"'{source.tree.path}' has no table '{wanted}' that lists its images. "
        f"It has {name_some([table.title for table in tables] or ['none'])}"
    )


def _discover(source: Source, locator: Locator) -> tuple[list[Table], list[TpprError]]:
    """The tables that list images of the tree, and the faults of files that might have."""
    tables, faults = [], {}
    for file in _candidates(source.tree.files):
        is_image = partial(locator.is_image, folder=file[: file.rfind("/") + 1])
        try:
            for table in open_tables(source.tree, file, source.options, is_image):
                if not _names_numbers(table):
                    column = find_image_column(table, source.options, is_image)
                    if any(is_image(cells[column]) for cells in table.sample):
                        tables.append(table)
        except TpprError as fault:
            if not isinstance(fault, NoImageTable):
                faults[file] = fault
    # Most JSON is no table, so its faults count only where there is no other.
    return tables, [
        fault
        for file, fault in faults.items()
        if _MEANT_AS_TABLE.search(file) or (not tables and file.lower().endswith(".json"))
    ]


def _candidates(files: list[str]) -> list[str]:
    def kind(file: str) -> tuple[str, str]:
        return file.rpartition("/")[0], file.rpartition(".")[2].lower()

    found = [file for file in files if is_table(file) and not _DOCUMENTS.search(file)]
    counts = Counter(map(kind, found))
    return [f for f in found if counts[kind(f)] <= _MOST_IN_A_FOLDER or kind(f)[1] == "parquet"]


def _names_numbers(table: Table) -> bool:
    """In `0,cat` and `1,dog` the numbers are labels, even if there are images 0.jpg and 1.jpg."""
    return may_hold_class_names(table.file) and all(
        len(set(column)) == len(column) and not any(map(has_image_suffix, column))
        for column in zip(*table.sample, strict=True)
    )


def _by_folders(source: Source) -> Catalogue | None:
    """Unless the folders are the parts of a download, or one that holds everything."""
    with suppress(TpprError):
        catalogue = class_folders.read(source)
        first, *others = names = catalogue.class_names or ["all"]
        holds_all = says_images(first) or split_name(first) or first.casefold() == "all"
        if (others or not holds_all) and not all(map(class_folders.PORTION.fullmatch, names)):
            return catalogue
    return None


def _table_or_folders(
    source: Source, table: Table, listed: Listed, by_folders: Catalogue
) -> Catalogue:
    """Where both sort the images alike, the table counts only if it adds splits or sites."""
    by_table, flag = listed.catalogue, f"--read table={table.sheet or table.file}"
    if len(by_folders.class_names) == 1 < len(by_table.class_names) < len(listed.files):
        message = f"'{table.name}' may hold the images' labels. If so, pass {flag}."
        raise _or_one_class(message, by_folders)
    folder_of = dict(_classes(by_folders, by_folders.train, source.tree.images))

    def paired(split: Entries) -> set[tuple[str, str]]:
        """The classes that a file has in the table and in the folders."""
        rows = _classes(by_table, split, listed.files)
        return {(name, folder_of[file]) for file, name in rows if file in folder_of}

    held = paired(by_table.test)
    pairs = paired(by_table.train) | held
    folder_for = dict(pairs)
    agree = len(pairs) == len(set(folder_for.values()))
    alike = agree and all(a.isdecimal() or name_key(a) == name_key(b) for a, b in pairs)
    if not alike and not listed.guessed and _AUTHORITATIVE.search(table.file):
        return by_table
    if agree and (held or (by_table.sites and not listed.guessed)):
        names = [folder_for.get(n, n) if n.isdecimal() else n for n in by_table.class_names]
        return replace(by_table, class_names=names)
    if not agree and not listed.guessed:
        raise TpprError(
            f"'{table.title}' and the folders of '{source.tree.path}' sort the images into "
            f"different classes. Pass {flag} to go by the table, or --read table=none to go by "
            "the folders."
        )
    if not agree:
        by_folders.notes.warn(
            f"The labels come from the folders. To take them from the table, pass {flag}."
        )
    return by_folders


def _classes(catalogue: Catalogue, split: Entries, files: list[str]) -> Iterator[tuple[str, str]]:
    for key, label in zip(split.keys, split.labels, strict=True):
        yield files[key], catalogue.class_names[label]
