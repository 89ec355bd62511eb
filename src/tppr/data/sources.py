"""Recognise what kind of source a name stands for, and list it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tppr import hub
from tppr.data.catalogue import Catalogue, Entry
from tppr.data.formats import cifar_binary, digits, label_table, tiny_imagenet
from tppr.data.formats.class_folders import may_be_image, read_class_folders
from tppr.data.formats.parquet import read_parquet
from tppr.data.trees import is_tar, open_tree, read_file
from tppr.errors import TpprError


@contextmanager
def open_source(name: str, maybe_one_class: bool = False) -> Iterator[Catalogue]:
    """List a folder, an archive, a CSV, a hub data set or "digits".

    Its entries can be read until the block ends.
    """
    with ExitStack() as resources:
        yield _list(name, resources, maybe_one_class)


def list_unlabelled(name: str, resources: ExitStack) -> list[Entry]:
    """The image file `name`, or all images in that folder or zip, whatever their layout."""
    path = Path(name)
    if not path.exists():
        raise TpprError(f"'{name}' does not exist.")
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [Entry(name, -1, partial(read_file, path))]
    files = open_tree(path, resources).files.items()
    entries = [Entry(str(path / file), -1, read) for file, read in files if may_be_image(file)]
    if not entries:
        raise TpprError(f"'{name}' holds no images.")
    return entries


def _list(name: str, resources: ExitStack, maybe_one_class: bool) -> Catalogue:
    if name == digits.NAME or (name.lower() == digits.NAME and not Path(name).exists()):
        return digits.read_digits()
    path = Path(name)
    if hub.is_repository_name(name) and not path.parent.exists():
        path = hub.locate(name, ["*.parquet"], "dataset")
    if not path.exists():
        raise TpprError(f"The data source '{name}' does not exist.")
    if path.suffix.lower() == ".parquet" and path.is_file():
        return read_parquet(path.parent, [path])
    if path.suffix.lower() in label_table.SUFFIXES and path.is_file():
        return label_table.read_label_table(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise TpprError(f"'{name}' is a workbook. Save its sheet as CSV and give that file.")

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
    return read_class_folders(tree, maybe_one_class)
