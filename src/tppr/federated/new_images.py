"""What the sites bring to one `learn`: their new images, under one numbering of the classes."""

import logging
import zlib
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener
from tppr.core.seeding import torch_stream
from tppr.data.catalogue import NO_LABEL, Catalogue, Entries
from tppr.data.checking import Checked, check_all
from tppr.data.decoding import Framing
from tppr.data.images import Images, warn_of_skipped
from tppr.data.names import ClassIndex
from tppr.data.read_options import Read, read_options
from tppr.data.sites import SiteSource, dealt
from tppr.data.sources import open_source
from tppr.data.streams import ImageStream, KeptPictures, mapped, read_stream, stream_of
from tppr.federated.cells import no_numbers
from tppr.federated.history import History
from tppr.federated.task import Shard
from tppr.federated.withholding import shareable_rows

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 50
MOST_UNLABELLED = 1000
"""Of a site in one lesson. Only their mean counts, which more would hardly change."""

Split = Literal["all", "train", "held_out"]
"""Of a site's new images: all, those to train on, or those to calibrate on."""


class Reading(Protocol):
    """The settings that a site reads its images under."""

    @property
    def framing(self) -> Framing: ...
    @property
    def multi_label(self) -> bool | None: ...
    @property
    def min_count(self) -> int: ...
    @property
    def seed(self) -> int: ...


@dataclass(frozen=True)
class SiteImages:
    """All that one source has of one site."""

    source: str
    name: str
    stream: ImageStream
    class_names: list[str]
    """That the stream's labels stand for."""
    unlabelled: ImageStream


@dataclass(frozen=True)
class NewImages:
    class_names: list[str]
    """The model's classes, then the new ones."""
    sites: dict[int, ImageStream]
    """By the site's place among the sources, of those that have any."""
    unlabelled: dict[int, ImageStream]

    @property
    def digests(self) -> list[int]:
        return [digest for stream in self.sites.values() for digest in stream.digests.tolist()]

    def images_by_label(self) -> dict[int, int]:
        counts = torch.cat([no_numbers(), *(s.labels for s in self.sites.values())]).bincount()
        return {label: count for label, count in enumerate(counts.tolist()) if count}


def read_sites(
    sources: Sequence[SiteSource],
    known: Sequence[str],
    setup: Reading,
    resources: ExitStack,
    listener: Listener | None,
    read: Read = None,
    with_unlabelled: bool = False,
) -> list[SiteImages]:
    """Look through every site once. Its images can be read until `resources` closes."""
    read = read_options(read, bool(setup.multi_label))
    # All are listed first, so that a wrong last site fails before the first is decoded.
    catalogues = [
        resources.enter_context(open_source(source, True, read, listener=listener, quiet=True))
        for source, *_ in sources
    ]
    framing, sites = setup.framing, []
    kept, named = KeptPictures(), [(s.source, c) for s, c in zip(sources, catalogues, strict=True)]
    found = check_all(named, framing, read, listener, known, kept.offer)
    for site, (source, catalogue), checked in zip(sources, named, found, strict=True):
        unlabelled = catalogue.unlabelled[: None if with_unlabelled else 0]
        _report(checked, catalogue, len(unlabelled))
        stream = stream_of(checked.train, framing, kept)
        labelled = stream.entries[stream.rows.numpy()]
        for name, (rows, others) in dealt(site, catalogue, labelled, unlabelled):
            some = _sample_of(unlabelled[others])
            pool = read_stream(source, some, framing, kept, listener if some else None)
            its_stream = stream[torch.from_numpy(rows)]
            sites.append(SiteImages(source, name, its_stream, checked.class_names, pool))
    return sites


def _sample_of(entries: Entries) -> Entries:
    """By a hash of the file's name, so that a growing folder keeps most of its sample."""
    hashes = [zlib.crc32(Path(entry.name).name.encode(errors="replace")) for entry in entries]
    return entries[np.sort(np.argsort(hashes, kind="stable")[:MOST_UNLABELLED])]


def new_images(
    sites: Sequence[SiteImages], classes: ClassIndex, taught: Collection[int], min_count: int
) -> NewImages:
    """Leave out repeats, and the images whose digests are `taught`. New classes join `classes`."""
    streams, leave_out = {}, torch.tensor(list(taught), dtype=torch.int64)
    unlabelled = {}
    for place, site in enumerate(sites):
        pool = site.unlabelled[~torch.isin(~site.unlabelled.digests, leave_out)]
        if len(pool) >= min_count:
            unlabelled[place], leave_out = pool, torch.cat([leave_out, ~pool.digests])
        stream, names = _without(site.stream, leave_out), site.class_names
        rows = shareable_rows(stream.labels, names, min_count, f"The site '{site.name}'")
        if len(stream := stream[rows]):
            labels = torch.tensor([classes.add(names[label]) for label in stream.labels.tolist()])
            streams[place] = replace(stream, labels=labels)
            leave_out = torch.cat([leave_out, stream.digests])
    return NewImages(classes.names, streams, unlabelled)


def without_refiled(
    site: SiteImages, taught: History, index: ClassIndex, remedy: str
) -> SiteImages:
    """Report the images that were taught as another of the classes in `index`."""
    stream, was = site.stream, taught.labels_of(site.stream.digests)
    is_refiled = (was >= 0) & (was != torch.tensor(index.labels(site.class_names))[stream.labels])
    if len(refiled := stream[is_refiled]):
        rows = zip(refiled.rows.tolist(), was[is_refiled].tolist(), strict=True)
        logger.warning(
            "%d images were refiled, and the model keeps their old class: %s %s to move them.",
            len(refiled),
            name_some([f"{stream.entries[row].name} ({index.names[old]})" for row, old in rows], 3),
            remedy,
        )
    return replace(site, stream=stream[~is_refiled])


def _report(checked: Checked, catalogue: Catalogue, unlabelled: int) -> None:
    report, skipped = checked.report, checked.train.skipped
    if not report.training_images and not unlabelled:
        held = f"All are held out, in '{report.test_split}'."
        cause = (
            name_some(skipped, 3) if skipped else held if catalogue.test else "None has a label."
        )
        raise TpprError(f"The site '{report.source}' has no readable image to teach. {cause}")
    counts = [f"{name} ({count:,})" for name, count in report.classes.items()]
    logger.info("%s\n  %s", report.summary(), name_some(counts))
    if unlabelled:
        logger.info(
            "  And %d unlabelled images, which show how a site's images differ.", unlabelled
        )
        if unlabelled == len(catalogue.notes.left_out[NO_LABEL]):
            del catalogue.notes.left_out[NO_LABEL]
    for line in report.warnings + catalogue.notes.omissions():
        logger.warning("%s", line)
    warn_of_skipped(skipped)


def _without(stream: ImageStream, digests: Tensor) -> ImageStream:
    is_known = torch.isin(stream.digests, digests)
    if known := stream.entries[stream.rows[is_known].numpy()]:
        logger.warning(
            "Left out %d duplicates of images already taught or read: %s",
            *(len(known), name_some([entry.name for entry in known], 3)),
        )
    return stream[~is_known]


def splits(
    site: int, stream: ImageStream, setup: Reading, folder: Path, holds_out: bool
) -> dict[Split, Shard]:
    """For training. The pixels are decoded once, into a file in `folder`."""
    order, kept = torch.arange(len(stream)), len(stream)
    if holds_out:
        order, kept = hold_out(stream.labels, setup.min_count, setup.seed, site)
    data = mapped(stream[order], folder)
    parts: dict[Split, Images] = {"all": data, "train": data[:kept], "held_out": data[kept:]}
    return {name: Shard(site, part) for name, part in parts.items()}


def hold_out(labels: Tensor, min_count: int, seed: int, site: int) -> tuple[Tensor, int]:
    """An order that ends with a few images of each class to calibrate on, and where those begin.

    Both parts are summed apart, so each keeps at least `min_count` images of a class, or none.
    """
    stream = torch_stream(seed, "calibration", site)
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) >= 4 * min_count:
            count = max(min_count, min(round(_HELD_OUT_SHARE * len(rows)), _MOST_HELD_OUT))
            held[rows[torch.randperm(len(rows), generator=stream)[:count]]] = True
    order, kept = torch.arange(len(labels)), len(labels) - int(held.sum())
    to_end, to_front = held[:kept].nonzero()[:, 0], kept + (~held[kept:]).nonzero()[:, 0]
    order[to_end], order[to_front] = to_front, to_end
    return order, kept
