"""The files of a source, behind one interface for folders and archives."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import IO

from tppr.core.errors import TpprError
from tppr.data.catalogue import Store

MAX_FILE_BYTES = 2**30
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "icon\r"}
# Files that commonly lie beside photos. Any other file is tried as an image, whatever its suffix.
_NOT_IMAGES = re.compile(
    r"\.(aae|avi|cache|csv|docx?|html?|ini|ipynb|jsonl?|labels|li?st|log|mat|md|mov|mp4|names"
    r"|manifest|ndjson|ods|parquet|pdf|py|rtf|tar(\.\w+)?|tgz|toml|tsv|txt|xls[xm]?|xml|xmp|ya?ml|zip)$"
    r"|(^|/)(readme|licen[cs]e|dicomdir)$",
    re.IGNORECASE,
)


class TooLarge(TpprError, OSError):
    """Among other images, it is skipped like any file that cannot be read."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"'{name}' holds {reason}.")
        self.strerror = f"too large ({reason})"


class Tree(ABC):
    """Files go by their path inside the tree, with forward slashes."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    @abstractmethod
    def files(self) -> list[str]:
        """Sorted folder by folder, so that those of one stand together. No system litter."""

    @abstractmethod
    def has(self, file: str) -> bool: ...

    @abstractmethod
    def size(self, file: str) -> int: ...

    @abstractmethod
    def open(self, file: str) -> IO[bytes]: ...

    @abstractmethod
    def read(self, file: str) -> bytes:
        """Raises `OSError` for a file that is missing."""

    @cached_property
    def images(self) -> list[str]:
        return [file for file in self.files if not _NOT_IMAGES.search(file)]

    def name(self, file: str) -> str:
        """For messages."""
        return str(self.path / file)

    def beside(self, folder: str, wanted: Callable[[str], bool]) -> list[str]:
        """The wanted files directly in the folder with this prefix."""
        inside = (file for file in self.files if file.startswith(folder) and wanted(file))
        return [file for file in inside if file.find("/", len(folder)) < 0]

    def store(self, files: list[str]) -> Store:
        return Store(lambda key: self.name(files[key]), lambda key: self.read(files[key]))


class DiskTree(Tree):
    """Listed only when asked: the folder of a table may hold far more than its images."""

    def __init__(self, path: Path, lenient: bool = False) -> None:
        super().__init__(path)
        self._lenient = lenient
        """Whether a folder that cannot be listed is passed over."""

    @cached_property
    def files(self) -> list[str]:
        return list(self._walk(self.path, "", ()))

    def has(self, file: str) -> bool:
        return os.path.isfile(os.path.join(self.path, file))  # noqa: PTH113, PTH118 (for speed)

    def size(self, file: str) -> int:
        return (self.path / file).stat().st_size

    def open(self, file: str) -> IO[bytes]:
        return (self.path / file).open("rb")

    def read(self, file: str) -> bytes:
        return read_file(self.path / file)

    def beside(self, folder: str, wanted: Callable[[str], bool]) -> list[str]:
        with os.scandir(self.path / folder) as children:
            names = (child.name for child in children if wanted(child.name) and child.is_file())
            return sorted(folder + name for name in names if not is_litter(name))

    def _walk(self, folder: Path, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.realpath(folder)
        if real in above:  # a link back to a folder above it
            return
        try:
            with os.scandir(folder) as found:
                is_folder = {
                    child.name: child.is_dir()
                    for child in found
                    if child.is_dir() or child.is_file() or child.is_symlink()
                }
        except OSError as error:
            if self._lenient:
                return
            raise TpprError(f"'{folder}' is not a readable folder: {error.strerror}") from error
        for name in sorted(filterfalse(is_litter, is_folder)):
            if is_folder[name]:
                yield from self._walk(folder / name, f"{prefix}{name}/", (*above, real))
            else:
                yield prefix + name


def is_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.casefold() in _LITTER


def read_file(path: Path) -> bytes:
    check_size(str(path), path.stat().st_size)
    return path.read_bytes()


def check_size(name: str, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise TooLarge(name, f"{size / 2**30:.1f} GiB; the limit is {limit >> 30} GiB")
