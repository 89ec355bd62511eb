"""Recognise what kind of source a name stands for, and list it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tppr import hub
from tppr.data.catalogue import Catalogue
from tppr.data.formats import cifar_binary, digits, tiny_imagenet
from tppr.data.formats.class_folders import read_class_folders
from tppr.data.formats.parquet import read_parquet
from tppr.data.trees import is_tar, open_tree
from tppr.errors import TpprError


@contextmanager
def open_source(name: str) -> Iterator[Catalogue]:
    """List a folder, an archive, a hub data set or "digits". Read its entries inside the block."""
    with ExitStack() as resources:
        yield _list(name, resources)


def _list(name: str, resources: ExitStack) -> Catalogue:
    if name == digits.NAME:
        return digits.read_digits()
    path = Path(name)
    if hub.is_repository_name(name) and not path.parent.exists():
        path = hub.locate(name, ["*.parquet"], "dataset")
    if not path.exists():
        raise TpprError(f"The data source '{name}' does not exist.")
    if path.suffix.lower() == ".parquet" and path.is_file():
        return read_parquet(path.parent, [path])

    tree = open_tree(path, resources)
    if marker := tree.find(cifar_binary.MARKER):
        return cifar_binary.read_cifar_binary(tree, marker.parent)
    if is_tar(path):
        # A compressed tar has no index, so picking images from it would unpack it over and over.
        raise TpprError(
            f"'{name}' is a tar archive, but not cifar-100-binary. Unpack it and give the folder. "
            "CIFAR's Python version holds pickles, which are never loaded."
        )
    if marker := tree.find(tiny_imagenet.MARKER):
        return tiny_imagenet.read_tiny_imagenet(tree, marker.parent)
    if tables := [path / file for file in tree.files if file.suffix.lower() == ".parquet"]:
        if not path.is_dir():
            raise TpprError(f"'{name}' holds parquet files. Unpack it and give the folder.")
        return read_parquet(path, tables)
    return read_class_folders(tree)
