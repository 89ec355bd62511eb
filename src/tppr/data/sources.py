"""Recognise what kind of source a name stands for, and list it."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tppr.core import hub
from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.data.archives import is_archive, open_archive
from tppr.data.catalogue import Catalogue, Entries, Entry, Notes, Store
from tppr.data.decoding import Framing
from tppr.data.formats import class_folders, digits, label_tables, parquet, published
from tppr.data.images import warn_of_skipped
from tppr.data.read_options import MultiLabelOptions, Read, ReadOptions, Source, read_options
from tppr.data.scanning import scan
from tppr.data.several_labels import with_copies_joined
from tppr.data.sifting import sift
from tppr.data.tables.files import is_table
from tppr.data.trees import DiskTree, Tree, read_file

logger = logging.getLogger(__name__)


@contextmanager
def open_source(
    name: str,
    maybe_one_class: bool = False,
    read: Read = None,
    *,
    listener: Listener | None = None,
    quiet: bool = False,
    download: bool = True,
) -> Iterator[Catalogue]:
    """List a folder, an archive, a table, a hub data set or "digits".

    Its entries can be read until the block ends. Its notes are logged, unless `quiet`.
    """
    options, path = read_options(read), Path(name)
    if name == digits.NAME or (name.lower() == digits.NAME and not path.exists()):
        yield digits.read_digits()
        return
    if hub.is_repository_name(name) and not path.parent.exists():
        path = hub.locate_data_set(name, ["*.parquet"], download)
    if not path.exists():
        raise TpprError(f"The data source '{name}' does not exist.")
    with ExitStack() as resources:
        tree: Tree = DiskTree(path)
        table = None
        if not path.is_dir() and is_table(path.name):
            tree, table = DiskTree(path.parent, lenient=True), path.name
        elif not path.is_dir():
            tree = open_archive(path, resources, options.encoding, listener)
        catalogue = _catalogue(Source(tree, table, options, maybe_one_class))
        for line in [] if quiet else catalogue.notes.warnings + catalogue.notes.omissions():
            logger.warning("%s", line)
        yield catalogue


@contextmanager
def open_to_score(
    name: str, options: ReadOptions, framing: Framing, listener: Listener | None
) -> Iterator[Catalogue]:
    """Where an image may have several labels, its copies in class folders are found first."""
    with open_source(name, True, options, listener=listener) as catalogue:
        if options.multi_label and catalogue.layout.startswith(class_folders.LAYOUT):
            splits = catalogue.train, catalogue.test
            meter = Meter(sum(map(len, splits)), listener, activity=f"Reading {name}")
            scans = [scan(split, framing._replace(tiles=0), meter) for split in splits]
            warn_of_skipped([image for found in scans for image in found.skipped])
            catalogue, (train, test) = with_copies_joined(catalogue, scans, options)
            catalogue = replace(catalogue, train=train.readable, test=test.readable)
        yield catalogue


def is_emptied(name: str) -> bool:
    """A folder with no file, as a site's is once it has deleted what it taught."""
    path = Path(name)
    return path.is_dir() and not any(file.is_file() for file in path.rglob("[!.]*"))


def list_every_image(name: str, resources: ExitStack, *, files_only: bool = False) -> Entries:
    """The image file `name`, or all images in that folder or archive, whatever their layout.

    Failing that, those of the table or data set `name`, unless `files_only`: where a command
    takes many paths, a table is a stray file, and a mistyped path must not be sought on the hub.
    """
    path = Path(name)
    if path.is_dir() or (path.exists() and is_archive(path)):
        tree = DiskTree(path) if path.is_dir() else open_archive(path, resources)
        if tree.images:
            return tree.store(tree.images).unlabelled(len(tree.images))
    elif path.exists() and (files_only or not is_table(name)):
        return Store(lambda _: name, lambda _: read_file(path)).unlabelled(1)
    if files_only:
        raise TpprError(f"'{name}' {'holds no images' if path.exists() else 'does not exist'}.")
    catalogue = resources.enter_context(open_source(name, True, MultiLabelOptions(), quiet=True))
    train, test = catalogue.train, catalogue.test

    def entry(key: int) -> Entry:
        return train[key] if key < len(train) else test[key - len(train)]

    both = Store(lambda key: entry(key).name, lambda key: entry(key).read())
    return both.unlabelled(len(train) + len(test))


def _catalogue(source: Source) -> Catalogue:
    """By the first layout that applies. Class folders are the last resort."""
    sifted = Notes()
    if not source.table:
        sift(source.tree, source.options, sifted)
    found = published.read(source) or parquet.read(source) or label_tables.read(source)
    found = found or class_folders.read(source)
    found.notes.left_out |= sifted.left_out
    taught = found.counts(found.train)
    if taught and (untaught := [name for name in found.counts(found.test) if name not in taught]):
        found.notes.warn(
            f"Only the test split has these classes, so they are not taught: {name_some(untaught)}"
        )
    return found
