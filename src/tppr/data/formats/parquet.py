"""Image data sets in the Hugging Face parquet layout."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.formats.class_folders import TEST_NAMES
from tppr.data.names import ClassIndex
from tppr.errors import TpprError, first_line, name_some

_LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "category", "target")


def read_parquet(root: Path, files: list[Path]) -> Catalogue:
    """A file belongs to the split that its path names, and to training if it names none."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        words = re.findall("[a-z]+", str(file.relative_to(root)).lower())
        split = next((word for word in reversed(words) if word in ("train", *TEST_NAMES)), "train")
        splits.setdefault(split, []).append(file)
    if "train" not in splits:
        raise TpprError(f"'{root}' has no parquet file of training images.")
    if len(folders := {str(file.parent) for file in splits["train"]}) > 1:
        raise TpprError(
            f"'{root}' holds several data sets; give one of {name_some(sorted(folders))}"
        )

    reader = _Reader(splits["train"])
    train = reader.entries(splits["train"])
    # A hidden test split has every label at -1; the validation split then stands in.
    tests = (reader.entries(splits[name]) for name in TEST_NAMES if name in splits)
    return Catalogue(reader.class_names, train, next(filter(None, tests), []))


class _Reader:
    """Lists rows from the label column alone, and fetches images one row group at a time."""

    def __init__(self, train_files: list[Path]) -> None:
        with _reading(train_files[0]):
            schema = pq.read_schema(train_files[0])
            metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        features = metadata.get("info", {}).get("features", {})
        self._image_column, self._label_column = _columns(train_files[0], schema, features)
        self._images = lru_cache(maxsize=1)(self._read_images)

        declared = features.get(self._label_column, {}).get("names")
        self._labels: dict[int | str, int]
        if declared:
            self.class_names: list[str] = declared
            self._labels = {label: label for label in range(len(declared))}
        else:
            values = {value for file in train_files for _, _, value in self._rows(file)}
            classes = ClassIndex()
            self._labels = {value: classes.add(str(value)) for value in sorted(values)}
            self.class_names = classes.names

    def entries(self, files: list[Path]) -> list[Entry]:
        entries = []
        for file in files:
            for group, row, value in self._rows(file):
                if value not in self._labels:
                    raise TpprError(f"'{file}' has the label {value!r}, which is no known class.")
                read = partial(self._read_image, file, group, row)
                entries.append(Entry(f"{file} group {group} row {row}", self._labels[value], read))
        return entries

    def _rows(self, file: Path) -> Iterator[tuple[int, int, int | str]]:
        """Row group, row and label of each labelled row."""
        with _reading(file), pq.ParquetFile(file) as table:
            for group in range(table.num_row_groups):
                column = table.read_row_group(group, [self._label_column])[self._label_column]
                for row, value in enumerate(column.to_pylist()):
                    if value not in (None, -1):
                        yield group, row, value

    def _read_images(self, file: Path, group: int) -> Any:
        with _reading(file), pq.ParquetFile(file) as table:
            return table.read_row_group(group, [self._image_column])[self._image_column]

    def _read_image(self, file: Path, group: int, row: int) -> bytes:
        cell = self._images(file, group)[row].as_py()
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def _columns(file: Path, schema: Any, features: dict[str, Any]) -> tuple[str, str]:
    def holds_images(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    images = [field.name for field in schema if holds_images(field.type)]
    scalars = [field.name for field in schema if not pa.types.is_nested(field.type)]
    labels = [name for wanted in _LABEL_COLUMNS for name in scalars if name.lower() == wanted]
    labels += [name for name in scalars if "names" in features.get(name, {})]
    if not images or not labels:
        raise TpprError(
            f"'{file}' needs a column of image bytes and a label column "
            f"({', '.join(_LABEL_COLUMNS)}); it has {name_some(schema.names)}"
        )
    return images[0], labels[0]


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise TpprError(f"'{file}' is not readable as parquet: {first_line(error)}") from error
