"""Which files hold tables, and which of several tables to read as which split."""

from collections import defaultdict
from typing import TypeVar

from tppr.core.errors import TpprError, name_some
from tppr.data.catalogue import Notes
from tppr.data.names import name_key
from tppr.data.read_options import ReadOptions
from tppr.data.split_names import TRAINING, same_split, split_name
from tppr.data.tables import delimited, json_records, parquet, workbook
from tppr.data.tables.table import IsImage, Table
from tppr.data.trees import Tree

AnyTable = TypeVar("AnyTable", bound=Table)
_SUFFIXES = delimited.SUFFIXES + workbook.SUFFIXES + json_records.SUFFIXES + parquet.SUFFIXES


def is_table(file: str) -> bool:
    return file.lower().endswith(_SUFFIXES)


def open_tables(tree: Tree, file: str, options: ReadOptions, is_image: IsImage) -> list[Table]:
    """`is_image` shows where an unusual header ends."""
    if file.lower().endswith(workbook.SUFFIXES):
        return workbook.tables(tree, file, is_image)
    if file.lower().endswith(json_records.SUFFIXES):
        return [json_records.open_table(tree, file, options, is_image)]
    if file.lower().endswith(parquet.SUFFIXES):
        return [parquet.open_table(tree, file)]
    return delimited.tables(tree, file, options.encoding, is_image)


def assign_splits(tables: list[AnyTable], wanted: str | None, notes: Notes) -> dict[AnyTable, str]:
    """The training tables, then the held-out ones. A table is for training if it names no split."""
    train, unnamed, held = [], [], {}
    for table in tables:
        name = next(filter(split_name, table.names), "")
        if wanted and any(same_split(other, wanted) for other in table.names):
            held[table] = wanted
        elif not (split := split_name(name)):
            unnamed.append(table)
        elif split.held_out:
            held[table] = name
        elif split.role == "train":
            train.append(table)
    if train and unnamed:
        titles = name_some([table.title for table in unnamed], 3)
        notes.warn(f"Not read, as they are beside the training split's table: {titles}")
    return dict.fromkeys(train or unnamed, TRAINING) | held


def refuse_rivals(tables: dict[Table, str]) -> None:
    """Two tables for one split in one folder may be halves, versions, or two questions."""
    groups = defaultdict(set)
    for table, split in tables.items():
        is_shard = isinstance(table, parquet.ParquetTable)
        groups[table.folder, name_key(split)].add(table.names[0] if is_shard else table.title)
    for titles in groups.values():
        if len(titles) > 1:
            raise TpprError(
                f"Several tables list the images: {name_some(sorted(titles))} "
                "Pass --read table=NAME, with the file or sheet to go by."
            )
