"""A CSV file of image paths and labels, as spreadsheets save it. Paths are relative to the file."""

import csv
import io
import logging
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.names import ClassIndex
from tppr.data.trees import read_file
from tppr.errors import TpprError, name_some
from tppr.text import from_cell, read_text

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_BYTES = 2**28
_SEPARATORS = ",;\t|"
_LINES_ABOVE_TABLE = 50
# In order of preference, without spaces, dashes and underscores.
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image", "photo")
_LABEL_HEADERS = ("label", "class", "classname", "category")
_IMAGE_NAME = re.compile(r".+\.(jpe?g|png|webp|tiff?|bmp|gif|avif|hei[cf])", re.IGNORECASE)


class _Layout(NamedTuple):
    separator: str
    first_line: int
    path_column: int
    label_column: int


def read_label_table(file: Path) -> Catalogue:
    text = read_text(file, _MAX_BYTES).replace("\0", "")
    layout = _find_layout(file, text)
    classes, entries, ignored = ClassIndex(), [], []
    try:
        rows = _rows(text, layout.separator, strict=True)
    except csv.Error as error:
        raise TpprError(
            f"'{file}' is not valid CSV: {error}. Check its quotation marks."
        ) from error
    widest = max(len(cells) for line, cells in rows if line <= layout.first_line)
    for line, cells in rows:
        if line < layout.first_line or _header_columns(cells):
            continue
        if any(cells[widest:]):
            raise TpprError(
                f"'{file}' line {line} has more cells than the table has columns. "
                f"Put quotation marks around a name that contains {layout.separator!r}."
            )
        cells += [""] * widest
        path, label = cells[layout.path_column], cells[layout.label_column]
        if path and label:
            image = file.parent / path.replace("\\", "/")
            entries.append(Entry(str(image), classes.add(label), partial(read_file, image)))
        elif _IMAGE_NAME.fullmatch(path):
            raise TpprError(f"'{file}' line {line} gives no label for '{path}'.")
        else:
            ignored.append(line)
    if ignored:
        logger.warning("Lines of '%s' without a path and a label: %s", file, name_some(ignored))
    if not entries:
        raise TpprError(f"'{file}' lists no images.")
    return Catalogue(classes.names, entries, [])


def _rows(text: str, separator: str, strict: bool = False) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, with their line numbers."""
    lines = (line.rstrip(" \r\n") + "\n" for line in io.StringIO(text, newline=None))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    rows = ((reader.line_num, [from_cell(cell.strip()) for cell in row]) for row in reader)
    return [(line, cells) for line, cells in rows if any(cells)]


def _header_columns(cells: list[str]) -> tuple[int, int] | None:
    names = [re.sub(r"[\s_-]", "", cell).casefold() for cell in cells]
    path, label = (
        next((names.index(name) for name in wanted if name in names), None)
        for wanted in (_PATH_HEADERS, _LABEL_HEADERS)
    )
    return None if path is None or label is None else (path, label)


def _find_layout(file: Path, text: str) -> _Layout:
    """Go by a header. Failing that, a row of two cells of which one names an image is plain."""
    top = "\n".join(text[: csv.field_size_limit()].splitlines()[:_LINES_ABOVE_TABLE])
    rows = [(sep, line, cells) for sep in _SEPARATORS for line, cells in _rows(top, sep)]
    for separator, line, cells in rows:
        if columns := _header_columns(cells):
            return _Layout(separator, line, *columns)
    for separator, line, cells in sorted(rows, key=lambda row: row[1]):
        filled = [column for column, cell in enumerate(cells) if cell]
        images = [column for column in filled if _IMAGE_NAME.fullmatch(cells[column])]
        if len(filled) == 2 and len(images) == 1:
            return _Layout(separator, line, images[0], sum(filled) - images[0])
    raise TpprError(f"'{file}' needs a header row that names a 'path' and a 'label' column.")
