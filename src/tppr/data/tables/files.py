"""The kinds of file that hold a table, and the split that a table's name puts it in."""

import posixpath
import re
from collections.abc import Callable
from typing import Protocol

from tppr.data.split_names import SplitName, split_name
from tppr.data.tables import delimited, json_records, parquet, workbook
from tppr.data.tables.table import Table
from tppr.data.trees import Tree

_SHARD = re.compile(r"[-_]\d+([-_]of[-_].*)?$")


class _Kind(Protocol):
    @property
    def SUFFIXES(self) -> tuple[str, ...]: ...

    def tables(
        self, tree: Tree, file: str, encoding: str | None, is_image: Callable[[str], bool]
    ) -> list[Table]: ...


_KINDS: tuple[_Kind, ...] = (delimited, workbook, json_records, parquet)
SUFFIXES = tuple(suffix for kind in _KINDS for suffix in kind.SUFFIXES)


def open_tables(
    tree: Tree, file: str, encoding: str | None, is_image: Callable[[str], bool]
) -> list[Table]:
    """`is_image` says whether a cell names one, which shows where an unusual header ends."""
    kind = next(kind for kind in _KINDS if file.lower().endswith(kind.SUFFIXES))
    return kind.tables(tree, file, encoding, is_image)


def names_of(table: Table) -> list[str]:
    """From the inside out: its sheet, its file without the numbers of a shard, and its folders."""
    *folders, name = posixpath.splitext(table.file)[0].split("/")
    return [*filter(None, [table.sheet]), _SHARD.sub("", name), *reversed(folders)]


def split_of_table(table: Table) -> tuple[str, SplitName] | None:
    """The innermost of its names that is a split's, and what that says."""
    return next(((name, split) for name in names_of(table) if (split := split_name(name))), None)
