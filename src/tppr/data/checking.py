"""What `learn` would read from some sources, and what looks wrong with them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tppr.core.errors import TpprError, name_some
from tppr.core.label_sets import all_labels, by_label
from tppr.core.progress import Listener, Meter
from tppr.core.text import storable
from tppr.data.catalogue import Catalogue
from tppr.data.decoding import AUTO, FIT, Framing, Remarks, checked_window
from tppr.data.decoding.framing import tile_boxes
from tppr.data.decoding.windows import Window, fitted, ranges_in
from tppr.data.names import ClassIndex, alike_pairs, tidy
from tppr.data.read_options import ReadOptions, read_options
from tppr.data.scanning import Keeper, Scan, first_rows, scan
from tppr.data.several_labels import with_copies_joined
from tppr.data.sites import Sources, site_sources
from tppr.data.sources import open_source

_SIDE = 224
_MOST_NAMED = 3
_WORTH_TILES, _MOST_ADVISED_TILES = 4, 8


@dataclass(frozen=True)
class SourceCheck:
    source: str
    layout: str
    """How the source was understood, in a few words."""
    classes: dict[str, int]
    """Training images by class, without the skipped ones."""
    training_images: int
    test_split: str | None
    """What the source calls its held-out split."""
    test_images: int
    skipped: dict[str, list[str]]
    """Files by the reason for which they are neither taught nor scored."""
    warnings: list[str]
    sites: list[str]
    """Those that a table's column names."""
    advice: list[str]
    """On flags for a new model."""

    def summary(self) -> str:
        held = f"{self.test_images:,} in '{self.test_split}'" if self.test_images else "none"
        return (
            f"'{self.source}': {self.layout}. Classes: {len(self.classes):,}. "
            f"Training images: {self.training_images:,}. Held out: {held}."
            + (f" Sites: {name_some(self.sites)}" if self.sites else "")
        )


def check(
    sources: Sources,
    *,
    read: Mapping[str, Any] | None = None,
    window: str = AUTO,
    multi_label: bool = False,
    progress: Listener | None = None,
) -> list[SourceCheck]:
    """Read every image of the sources as `learn` would, with no model and no download.

    `read` settles an ambiguous layout, and `window` maps pictures of more than 8 bits. With
    `multi_label`, an image may have several labels, or none.
    """
    if not (names := [site.source for site in site_sources(sources)]):
        raise TpprError("Give at least one source.")
    options = read_options(read, multi_label)
    try:
        window = FIT if checked_window(window) == AUTO else checked_window(window)
    except ValueError as error:
        raise TpprError(f"The window {error}; got {window!r}.") from error
    with ExitStack() as resources:
        listing = partial(open_source, read=options, listener=progress, quiet=True, download=False)
        catalogues = [(name, resources.enter_context(listing(name, True))) for name in names]
        try:
            found = check_all(catalogues, Framing(_SIDE, window), options, progress)
        except Unfixed as unfixed:
            framing = Framing(_SIDE, fitted(window, unfixed.extents))
            found = check_all(catalogues, framing, options, progress)
    return [checked.report for checked in found]


@dataclass(frozen=True)
class Checked:
    report: SourceCheck
    train: Scan
    class_names: list[str]
    """That its labels stand for."""


class Unfixed(TpprError):
    """The window has no range yet for some training pictures. Fix one, and read them again."""

    def __init__(self, source: str, extents: set[tuple[str, Window]]) -> None:
        super().__init__(f"'{source}' has deep pictures of a kind that the model was never taught.")
        self.extents = extents


def check_all(
    catalogues: Sequence[tuple[str, Catalogue]],
    framing: Framing,
    options: ReadOptions,
    listener: Listener | None,
    known: Sequence[str] = (),
    keep: Keeper | None = None,
) -> list[Checked]:
    checker, found, unfixed = _Checker(framing, options, listener, known), [], []
    for source, catalogue in catalogues:
        try:
            found.append(checker.check(source, catalogue, keep))
        except Unfixed as error:
            unfixed.append((source, error.extents))
    if unfixed:
        raise Unfixed(unfixed[0][0], set().union(*(extents for _, extents in unfixed)))
    return found


class _Checker:
    """Takes the sources of one lesson in turn, and compares each with those before it."""

    def __init__(
        self,
        framing: Framing,
        options: ReadOptions,
        listener: Listener | None,
        known: Sequence[str] = (),
    ) -> None:
        self._framing, self._options, self._listener = framing, options, listener
        self._classes = ClassIndex(all_labels(known), warn=lambda _: None)
        self._train, self._test = _Pool(), _Pool()

    def check(self, source: str, catalogue: Catalogue, keep: Keeper | None = None) -> Checked:
        """`keep` is shown the training pictures."""
        total = len(catalogue.train) + len(catalogue.test)
        remarks = Remarks(self._framing.window, any_blank=True)
        meter = Meter(total, self._listener, activity=f"Reading {source}")
        train = scan(catalogue.train, self._framing, meter, keep, remarks)
        if self._framing.window.startswith(FIT) and remarks.unfixed:
            raise Unfixed(source, remarks.unfixed)
        test = scan(catalogue.test, self._framing, meter, remarks=remarks)
        if not train.readable and not test.readable and (train.skipped or not catalogue.unlabelled):
            cause = f" {name_some(train.skipped, 3)}" if train.skipped else ""
            raise TpprError(f"The site '{source}' has no readable image.{cause}")

        catalogue, (train, test) = with_copies_joined(catalogue, [train, test], self._options)
        self._train.add(train, catalogue.class_names)
        self._test.add(test, catalogue.class_names)
        counts = catalogue.counts(train.readable[~train.is_copy()])
        warnings = [
            *catalogue.notes.warnings,
            *_on_what_is_not_taught(catalogue, counts),
            *self._on_names(all_labels(counts)),
            *_on_copies(self._train, self._test, self._options.multi_label),
            *remarks.warnings(),
        ]
        report = SourceCheck(
            source=storable(source),
            layout=storable(_layout(catalogue, self._framing.window)),
            classes=by_label({tidy(name): count for name, count in counts.items()}),
            training_images=sum(counts.values()),
            test_split=catalogue.test_split and storable(catalogue.test_split),
            test_images=len(test.readable),
            skipped=_by_reason(catalogue, train, test),
            warnings=list(map(storable, warnings)),
            sites=ClassIndex(filter(None, dict.fromkeys(catalogue.sites)), lambda _: None).names,
            advice=list(_on_tiles(remarks.sizes)),
        )
        return Checked(report, train, catalogue.class_names)

    def _on_names(self, names: list[str]) -> Iterator[str]:
        known = len(self._classes.names)
        for name in names:
            self._classes.add(name)
        new = set(self._classes.names[known:])
        pairs = [f"{a!r} and {b!r}" for a, b in alike_pairs(self._classes.names) if b in new]
        if pairs:
            yield f"Classes with near-identical names, which stay apart: {name_some(pairs, 5)}"


def _layout(catalogue: Catalogue, window: str) -> str:
    parts = [catalogue.layout]
    for name, count in catalogue.notes.unused_splits.items():
        parts.append(f"'{name}' ({count:,}) is neither taught nor scored")
    if ranges := ranges_in(window):
        parts.append(f"deep pictures read as {' or '.join(map(str, ranges.values()))}")
    return "; ".join(parts)


def _on_tiles(sizes: Counter[tuple[int, int]]) -> Iterator[str]:
    size = sorted(sizes.elements(), key=max)[sizes.total() // 2] if sizes else (0, 0)
    if (shrinking := max(size) / _SIDE) >= _WORTH_TILES:
        tiles = min(_MOST_ADVISED_TILES, round(shrinking / 2))
        yield (
            f"Pictures of {size[0]} × {size[1]} px are squeezed to {_SIDE}, which hides details "
            f"under about {round(3 * shrinking)} px. If defects are that small, teach a new model "
            f"with --tiles {tiles}. Teaching and answering then take "
            f"{len(tile_boxes(size, tiles)) + 1} times as long."
        )


def _on_what_is_not_taught(catalogue: Catalogue, counts: dict[str, int]) -> Iterator[str]:
    if catalogue.test and not catalogue.train:
        yield "It has no training images, so it can only be evaluated on."
    if lost := [name for name in catalogue.counts(catalogue.train) if name not in counts]:
        yield f"All training images of these classes are skipped: {name_some(lost)}"


def _by_reason(catalogue: Catalogue, train: Scan, test: Scan) -> dict[str, list[str]]:
    found = {why: list(map(storable, names)) for why, names in catalogue.notes.left_out.items()}
    for image in train.skipped + test.skipped:
        reason = image.reason.partition(" (")[0]  # without figures that differ from file to file
        found.setdefault(reason, []).append(storable(image.name))
    if duplicates := train.readable[train.is_copy()]:
        found["a duplicate"] = [storable(entry.name) for entry in duplicates]
    return found


class _Pool:
    """One split of several sources, numbered through, with one numbering of the classes."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, Scan, list[str]]] = []
        self._classes = ClassIndex(warn=lambda _: None)
        self.digests = self.labels = np.zeros(0, np.int64)
        self.is_new = np.zeros(0, bool)
        """Whether a row came with the last source."""

    def add(self, scan: Scan, names: list[str]) -> None:
        self._parts.append((start := len(self.digests), scan, names))
        labels = np.array([*map(self._classes.add, names)], np.int64)[scan.readable.labels]
        self.digests, self.labels = np.r_[self.digests, scan.digests], np.r_[self.labels, labels]
        self.is_new = np.arange(len(self.digests)) >= start

    def show(self, row: int | np.integer) -> str:
        start, scan, names = next(part for part in reversed(self._parts) if part[0] <= row)
        entry = scan.readable[int(row - start)]
        return f"{entry.name} ({names[entry.label]})"


def _on_copies(train: _Pool, test: _Pool, multi_label: bool) -> Iterator[str]:
    """On the copies that the last source brings, of its own images or of the earlier sources'."""
    firsts = first_rows(train.digests)
    is_copy = train.is_new & (firsts != np.arange(len(firsts)))
    conflicts = train.labels != train.labels[firsts]
    yield from _warning(
        "Duplicates, which are taught once",
        is_copy & ~conflicts,
        lambda row: f"{train.show(row)} = {train.show(firsts[row])}",
    )
    yield from _warning(
        "The same image under two labels, of which the first is taught"
        + " without --multi-label" * (not multi_label),
        is_copy & conflicts,
        lambda row: f"{train.show(firsts[row])} = {train.show(row)}",
    )
    is_news = test.is_new | np.isin(test.digests, train.digests[train.is_new & ~is_copy])
    yield from _warning(
        "Images in both splits, which flatter the scores",
        is_news & np.isin(test.digests, train.digests),
        lambda row: (
            f"{test.show(row)} = {train.show((train.digests == test.digests[row]).argmax())}"
        ),
    )


def _warning(finding: str, applies: NDArray[np.bool_], show: Callable[[int], str]) -> Iterator[str]:
    if count := int(applies.sum()):
        shown = "; ".join(map(show, np.flatnonzero(applies)[:_MOST_NAMED].tolist()))
        yield f"{finding} ({count:,}): {shown}{'; …' if count > _MOST_NAMED else '.'}"
