"""A table of text, whichever kind of file it came from."""

import io
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import IO, TextIO

from tppr.core.errors import TpprError, first_line
from tppr.data.names import name_key
from tppr.data.trees import Tree

MAX_BYTES = 2**28
_SAMPLE_ROWS = 100
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|webp|tiff?|bmp|gif|avif|hei[cf]|p[bgp]m|jp2|j2k|dcm|dicom)$", re.IGNORECASE
)
_SHARD = re.compile(r"[-_]\d+([-_]of[-_].*)?$")

Row = tuple[int, list[str]]
"""A row's number in the file, and its cells."""
IsImage = Callable[[str], bool]
"""Whether a cell names an image."""


class NoImageTable(TpprError):
    """The file lists no images. In a folder, that is no fault: it is some other document."""


@dataclass(frozen=True, eq=False)
class Table:
    file: str
    name: str
    """For messages."""
    header: list[str]
    """A column without a name has an empty one."""
    rows: Callable[[], Iterator[Row]]
    """From the start. Each row is as wide as the header."""
    sheet: str | None = None
    class_names: dict[int, list[str]] = field(default_factory=dict)
    """What the numbers of a column stand for, where the file says so."""
    likely_labels: list[int] = field(default_factory=list)
    """The columns that may hold the labels, where their names cannot tell."""

    @cached_property
    def sample(self) -> list[list[str]]:
        return [cells for _, cells in islice(self.rows(), _SAMPLE_ROWS)]

    @property
    def folder(self) -> str:
        """As a prefix for the files in it."""
        return self.file[: self.file.rfind("/") + 1]

    @property
    def title(self) -> str:
        return f"{self.file}, sheet {self.sheet}" if self.sheet else self.file

    @property
    def names(self) -> list[str]:
        """From the inside out: its sheet, its file without a shard's numbers, and its folders."""
        *folders, stem = posixpath.splitext(self.file)[0].split("/")
        return [*filter(None, [self.sheet]), _SHARD.sub("", stem), *reversed(folders)]

    def is_called(self, name: str) -> bool:
        names = [self.file, posixpath.basename(self.file), self.title, self.names[0]]
        return name_key(name.replace("\\", "/")) in map(name_key, names)


def as_cell(value: object) -> str:
    """A typed value as a CSV file would hold it."""
    if isinstance(value, dict) and "path" in value:  # an image of Hugging Face's
        value = value["path"]
    if isinstance(value, list | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("\0", "").strip()


def without_image_suffix(name: str) -> str:
    return _IMAGE_SUFFIX.sub("", name)


def has_image_suffix(cell: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(cell, 1))


@contextmanager
def open_as(kind: str, tree: Tree, file: str, any_size: bool = False) -> Iterator[IO[bytes]]:
    """Whatever goes wrong within the block is a fault of the file."""
    name = tree.name(file)
    try:
        if not any_size and tree.size(file) > MAX_BYTES:
            raise TpprError(f"'{name}' is over the limit of {MAX_BYTES >> 20} MiB for such a file.")
        with tree.open(file) as stream:
            yield stream
    except (TpprError, MemoryError):
        raise
    except Exception as error:  # each parser fails in its own way
        raise TpprError(f"'{name}' is not readable as {kind}: {first_line(error)}") from error


@contextmanager
def open_text(tree: Tree, file: str, encoding: str | None) -> Iterator[TextIO]:
    """UTF-8 or UTF-16 unless told: the older code pages cannot be told apart."""
    with open_as("text", tree, file) as stream:
        encoding = encoding or json.detect_encoding(stream.read(4))
        stream.seek(0)
        try:
            yield io.TextIOWrapper(stream, encoding)
        except UnicodeError as error:
            raise TpprError(
                f"'{tree.name(file)}' is not {encoding.upper().removesuffix('-SIG')} text. Save it "
                "as UTF-8 (in a spreadsheet: CSV UTF-8), or name its encoding, as in "
                "--read encoding=cp1252."
            ) from error
