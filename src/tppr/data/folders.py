"""The folders of a tree, as ranges of its sorted images."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from tppr.data.trees import path_order


@dataclass(frozen=True, eq=False)
class Folder:
    images: list[str] = field(repr=False)
    """Of the whole tree."""
    rows: range
    """This folder's, at any depth."""
    prefix: str = ""

    @property
    def name(self) -> str:
        return self.prefix[:-1].rpartition("/")[2]

    @property
    def level(self) -> int:
        return self.prefix.count("/")

    @cached_property
    def folders(self) -> list["Folder"]:
        """Those that hold an image at any depth."""
        found, row = [], self.rows.start
        while row < self.rows.stop:
            end = self.images[row].find("/", len(self.prefix))
            if end < 0:
                row += 1
                continue
            path = self.images[row][:end]
            stop = bisect_left(self.images, f"{path_order(path)}\1", row, key=path_order)
            found.append(Folder(self.images, range(row, stop), f"{path}/"))
            row = stop
        return found

    @property
    def loose(self) -> int:
        """How many images lie directly in it."""
        return len(self.rows) - sum(len(folder.rows) for folder in self.folders)

    @property
    def sorts_its_images(self) -> bool:
        """Into folders, but for the odd preview picture."""
        return not self.loose or (len(self.folders) > 1 and 2 * self.loose < len(self.rows))

    def files(self) -> Iterator[str]:
        return (self.images[row] for row in self.rows)

    def loose_files(self) -> Iterator[str]:
        return (file for file in self.files() if file.find("/", len(self.prefix)) < 0)
