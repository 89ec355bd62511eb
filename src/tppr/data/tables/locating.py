"""Find the file that a table's cell means: a path, another computer's path, a URL or an id."""

import posixpath
import re
import unicodedata
from collections.abc import Callable
from functools import cached_property
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from tppr.core.errors import TpprError, name_some
from tppr.data.names import whole_number
from tppr.data.split_names import plain_split, says_annotations, says_images, split_above
from tppr.data.tables.table import Table, has_image_suffix, without_image_suffix
from tppr.data.trees import DiskTree, Tree

_FOREIGN = re.compile(r"/|[A-Za-z]:/|~/|\w+://")
_URL = re.compile(r"\w{2,}://|/data/(upload|local-files)/")
# What tools put before and after the name of an upload, to make it unique.
_PREFIX, _POSTFIX = (
    re.compile(r"^([0-9a-f]{4,}[-_.]+)*?[0-9a-f]{6,}[-_.]+"),
    re.compile(r"[-_]\w{7}$|_\w+\.rf\.\w+$"),
)
_LONGEST_TAIL = 3


class Locator:
    """Paths as written cost one look each. Only other cells make it list and index the tree."""

    def __init__(self, tree: Tree, image_folder: str | None = None) -> None:
        self._tree = tree
        self._image_folder = (image_folder or "").replace("\\", "/")
        self._indexes: dict[int, tuple[NDArray[np.int64], NDArray[np.intp]]] = {}

    def as_written(self, cell: str, folder: str) -> str:
        path = posixpath.join(folder, self._image_folder, cell.replace("\\", "/"))
        # On disk, `..` may pass through a link.
        return path if ".." in path and self._tree.path.is_dir() else posixpath.normpath(path)

    def is_image(self, cell: str, folder: str) -> bool:
        if not cell or len(cell) > 4096:
            return False
        return self._tree.has(self.as_written(cell, folder)) or bool(self._search(cell, folder, ""))

    def for_column(self, table: Table, column: int) -> Callable[[str, bool, str], str | None]:
        """Where most paths hold as written, a missing file is missing, not some namesake."""
        paths = [self.as_written(row[column], table.folder) for row in table.sample if row[column]]
        exact = 2 * sum(map(self._tree.has, paths)) > len(paths)

        def find(cell: str, held_out: bool, label: str) -> str | None:
            """The rest of the row decides where several files share an id."""
            written = self.as_written(cell, table.folder)
            if self._tree.has(written):
                return written
            found = self._search(cell, table.folder, label)
            if exact and has_image_suffix(cell) and not _FOREIGN.match(cell.replace("\\", "/")):
                found = [file for file in found if _fold(file) == _fold(written)]
            if len(found := _narrow(found, cell, table.folder, held_out, label)) > 1:
                raise TpprError(
                    f"'{cell}' in '{table.name}' could be any of {name_some(found, 3)} "
                    "Pass --read image_folder=FOLDER, or give whole paths in the table."
                )
            return found[0] if found else None

        return find

    def _search(self, cell: str, folder: str, label: str) -> list[str]:
        path = cell.replace("\\", "/")
        if _URL.match(path):
            path = unquote(path.partition("?d=")[2] or path.partition("?")[0]).replace("\\", "/")
        attempts = [path]
        if "/" not in path and _fold(label) in self._folder_names:
            attempts.insert(0, f"{label}/{path}")
        inside = posixpath.normpath(posixpath.join(folder, self._image_folder)) + "/"
        for attempt in dict.fromkeys(attempts):
            found = self._ending_like(_parts(attempt))
            if self._image_folder and inside != "./":
                found = [file for file in found if file.startswith(inside)]
            if found:
                return found
        return self._renamed(path) if _FOREIGN.match(cell) else []

    def _renamed(self, path: str) -> list[str]:
        """An upload's name has lost its spaces and brackets, and gained something random."""
        stem = without_image_suffix(_fold(path).rpartition("/")[2])
        stems = stem, _PREFIX.sub("", stem), _POSTFIX.sub("", stem)
        found = next(filter(None, map(self._by_letters.get, map(_letters, stems))), [])
        return [file for file in found if _parts(file)[-1] != stem]  # a namesake was ruled out

    @cached_property
    def _by_letters(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for file in self._images:
            found.setdefault(_letters(without_image_suffix(file.rpartition("/")[2])), []).append(
                file
            )
        return found

    def _ending_like(self, parts: list[str]) -> list[str]:
        """The files that share the longest end with `parts`, and do not contradict the rest."""
        for length in range(min(len(parts), _LONGEST_TAIL), 0, -1):
            hashes, rows = self._index(length)
            wanted = hash(tuple(parts[-length:]))
            alike = rows[hashes.searchsorted(wanted) : hashes.searchsorted(wanted, "right")]
            if len(alike):
                files = (self._images[row] for row in alike.tolist())
                shared = {file: self._shared_end(_parts(file), parts) for file in files}
                longest = max(shared.values())
                return [file for file, count in shared.items() if count == longest and count]
        return []

    def _shared_end(self, file: list[str], cell: list[str]) -> int:
        """Nothing if `cat/1.jpg` meets `dog/1.jpg` and there is a folder `cat`."""
        for count, (found, meant) in enumerate(zip(reversed(file), reversed(cell), strict=False)):
            if found != meant:
                other = meant in self._folder_names or (plain_split(meant) and plain_split(found))
                return 0 if other and not says_images(found) else count
        return min(len(file), len(cell))

    def _index(self, length: int) -> tuple[NDArray[np.int64], NDArray[np.intp]]:
        """Sorted hashes of the paths' last parts: a dictionary would be ten times the size."""
        if length not in self._indexes:
            tails = (hash(tuple(_parts(file)[-length:])) for file in self._images)
            hashes = np.fromiter(tails, np.int64, len(self._images))
            rows = hashes.argsort(kind="stable")
            self._indexes[length] = hashes[rows], rows
        return self._indexes[length]

    @cached_property
    def _images(self) -> list[str]:
        tree = self._tree
        if not isinstance(tree, DiskTree):
            return tree.images
        if self._image_folder.startswith(("/", "..")):
            return _images_in(tree, [posixpath.normpath(self._image_folder)])
        if tree.images:
            return tree.images
        # The table has a folder of its own, such as annotations/ beside images/.
        beside = sorted(path.name for path in tree.path.resolve().parent.glob("*/"))
        return _images_in(tree, [f"../{n}" for n in beside if says_images(n) or plain_split(n)])

    @cached_property
    def _folder_names(self) -> set[str]:
        folders = {file.rpartition("/")[0] for file in self._images}
        return {name for folder in folders for name in _fold(folder).split("/") if name}


def _images_in(tree: DiskTree, folders: list[str]) -> list[str]:
    trees = {folder: DiskTree(tree.path / folder, lenient=True) for folder in folders}
    return [f"{folder}/{file}" for folder, inner in trees.items() for file in inner.images]


def _fold(text: str) -> str:
    """Windows ignores case, and macOS stores accents apart."""
    return unicodedata.normalize("NFC", text).casefold()


def _letters(stem: str) -> str:
    return re.sub(r"[\W_]", "", _fold(stem))


def _parts(path: str) -> list[str]:
    """Without the suffix, nor the leading zeros that a spreadsheet drops from an id."""
    parts = [part for part in _fold(path).split("/") if part not in ("", ".", "..")] or [""]
    stem = whole_number(without_image_suffix(parts[-1]))
    return [*parts[:-1], stem.lstrip("0") or "0" if stem.isdecimal() else stem]


def _narrow(files: list[str], cell: str, folder: str, held_out: bool, label: str) -> list[str]:
    name = cell.replace("\\", "/").rpartition("/")[2]

    def is_held_out(file: str) -> bool:
        return (split := plain_split(split_above(file))) is not None and split.role != "train"

    preferences: list[Callable[[str], bool]] = [
        lambda file: file.startswith(folder),
        lambda file: not any(map(says_annotations, file.split("/")[:-1])),
        lambda file: is_held_out(file) == held_out,
        lambda file: _fold(label) in _fold(file).split("/")[:-1],
        lambda file: name in (last := file.rpartition("/")[2], without_image_suffix(last)),
    ]
    for preferred in preferences:
        if len(files) > 1:
            files = list(filter(preferred, files)) or files
    return files
