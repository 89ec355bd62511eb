"""What a layout's reader is given."""

from dataclasses import dataclass

from tppr.data.read_options import ReadOptions
from tppr.data.trees import Tree


@dataclass(frozen=True)
class Source:
    tree: Tree
    table: str | None
    """The file of the tree that the user named, if the source is one table."""
    options: ReadOptions
    maybe_one_class: bool
    """A lesson may bring a single class. An experiment cannot, which settles some layouts."""
