"""Find taught images again by their hashes, and subtract their statistics from a model."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.core.text import count_of
from tppr.data.sites import site_number
from tppr.data.sources import list_every_image
from tppr.data.streams import ImageStream, each_once, views_in
from tppr.federated.cells import UNKNOWN, Cells
from tppr.federated.history import History
from tppr.federated.new_images import SiteImages
from tppr.model.lessons.cell_sums import as_unlabelled, recorded_digests, sum_by_cell
from tppr.model.lessons.ledger import Ledger
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.statistics.sums import RealSums, Statistics

logger = logging.getLogger(__name__)


def taught_among(
    sources: Sequence[str],
    lesson: StatisticsLesson,
    resources: ExitStack,
    listener: Listener | None,
) -> list[ImageStream]:
    """Of all images in the sources, whatever their layout. The others are reported."""
    listed = [(name, list_every_image(name, resources)) for name in sources]
    streams = [lesson.read(source, entries, listener) for source, entries in listed]
    what = "were never taught on this computer, and change nothing"
    return recorded_among(streams, lesson.history.digests, what)


def recorded_among(streams: Sequence[ImageStream], digests: Tensor, what: str) -> list[ImageStream]:
    """Those that a `History` has, with a label or without. The others are reported as `what`."""
    warn_of_untaught(streams, torch.cat([digests, ~digests]), what)
    return [*each_once(streams, digests), *map(as_unlabelled, each_once(streams, ~digests))]


def warn_of_untaught(streams: Sequence[ImageStream], taught: Tensor, what: str) -> None:
    for stream in streams:
        if others := stream.entries[stream.rows[~torch.isin(stream.digests, taught)].numpy()]:
            names = name_some([entry.name for entry in others], 3)
            logger.warning("%d images %s: %s", len(others), what, names)


def free_moving_images(
    sites: Sequence[SiteImages],
    lesson: StatisticsLesson,
    relabel: bool,
    inexact: bool,
    listener: Listener | None,
) -> tuple[list[SiteImages], set[int]]:
    """Take out the images of dropped classes and, with `relabel`, those with another label, so
    that the lesson teaches them anew. They stay their site's, whichever source brings them."""
    names = {site_number(name): name for name in lesson.classes_by_site}
    index, history, moving = lesson.class_index(), lesson.history, []
    streams = each_once([site.stream for site in sites], history.digests)
    for site, stream in zip(sites, streams, strict=True):
        given = torch.tensor(index.labels(site.class_names, missing=len(index.names)))
        taught = history.of(stream.digests).labels
        was_dropped = (taught < 0) & (taught != UNKNOWN)
        moving.append(stream[taught != given[stream.labels] if relabel else was_dropped])
    digests = {digest for stream in moving for digest in stream.digests.tolist()}
    if digests:
        what = f"Moved {count_of(len(digests), 'image')} to another class"
        lesson.correct(without_images(lesson, moving, inexact, listener), what)
    dealt = []
    for site, stream in zip(sites, moving, strict=True):
        numbers, rest = history.of(stream.digests).sites, site.stream
        for number in sorted(names.keys() & set(numbers.tolist()) - {site_number(site.name)}):
            theirs, none = stream[numbers == number], site.unlabelled[:0]
            dealt.append(replace(site, name=names[number], stream=theirs, unlabelled=none))
            rest = rest[~torch.isin(rest.digests, theirs.digests)]
        dealt.append(replace(site, stream=rest))
    return dealt, digests


def without_images(
    lesson: StatisticsLesson,
    streams: Sequence[ImageStream],
    inexact: bool,
    listener: Listener | None,
) -> Ledger:
    ledger, history = lesson.ledger, lesson.history
    digests = torch.cat(list(map(recorded_digests, streams)))
    if unlabelled := int((history.of(digests).labels == UNKNOWN).sum()):
        raise TpprError(
            f"{unlabelled} of these images were taught in a run or a lesson that recorded no "
            "labels, so they cannot be taken out. The model is as it was."
        )
    meter = Meter(sum(map(views_in, streams)), listener, activity="Taking images out")
    hashed, unhashed, rows = list[ImageStream](), list[ImageStream](), ledger.statistics.classes
    for stream in streams:
        taught = history.of(recorded_digests(stream))
        has_hash = taught.feature_hashes != UNKNOWN
        hashed.append(replace(stream, labels=taught.labels)[has_hash])
        unhashed.append(replace(stream, labels=ledger.rows_of(taught.labels))[~has_hash])
    with lesson.federation.encoder.register_forward_hook(meter.count_passes):
        taught = history.of(torch.cat(list(map(recorded_digests, hashed))))
        summed = sum_by_cell(lesson.model, hashed, [taught.sites], lesson.known)
        check_features(summed.feature_hashes, taught, inexact)
        older = lesson.model.summed(unhashed, rows, statistics_of=_unrounded)
    labels, by_cell = summed.labelled()
    part = by_cell.spread(ledger.rows_of(labels), rows) + older.statistics
    return ledger.without(part, digests, Cells.of(summed.sites, summed.labels, summed.statistics))


def check_features(hashes: Tensor, taught: History, inexact: bool) -> None:
    if not (differing := int((hashes != taught.feature_hashes).sum())):
        return
    cause = (
        f"This computer gives {differing} of these images other features than those that were "
        "taught, as another processor, device or version of a library can."
    )
    if not inexact:
        raise TpprError(
            f"{cause} Taking them out here would leave a trace of them, so the model is as it was. "
            "Give the command where they were taught, or accept that trace with --inexact."
        )
    logger.warning("%s A trace of them stays in the model.", cause)


def _unrounded(features: Tensor, labels: Tensor, classes: int) -> Statistics:
    """An image without a hash of its features went in as it was, not on the grid."""
    return RealSums.of(features, labels, classes).rounded()
