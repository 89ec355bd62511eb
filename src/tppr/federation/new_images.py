"""What the sites bring to one `learn`: their new images, under one numbering of the classes."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch

from tppr.data.catalogue import Catalogue
from tppr.data.images import ImageSet, Loaded, load_images, warn_of_skipped
from tppr.data.names import ClassIndex
from tppr.data.sources import open_source
from tppr.errors import TpprError, name_some
from tppr.federation.roles import Shard
from tppr.federation.withholding import shareable_rows
from tppr.progress import Listener, Meter
from tppr.seeding import torch_stream

logger = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 50

Split = Literal["all", "train", "held_out"]
"""Of a site's new images: all, those to train on, or those to calibrate on."""


class Reading(Protocol):
    """The settings that a site reads its images under."""

    @property
    def image_size(self) -> int: ...
    @property
    def min_count(self) -> int: ...
    @property
    def seed(self) -> int: ...


@dataclass(frozen=True)
class NewImages:
    class_names: list[str]
    """The model's classes, then the new ones."""
    shards: list[Shard]
    digests: list[int]

    def images_by_label(self) -> dict[int, int]:
        counts = torch.cat([shard.data.labels for shard in self.shards]).bincount()
        return {label: count for label, count in enumerate(counts.tolist()) if count}


def read_new_images(
    sources: Sequence[str],
    known: list[str],
    taught: set[int],
    setup: Reading,
    listener: Listener | None,
) -> NewImages:
    """Decode every site, leaving out repeats and the images whose digests are in `taught`."""
    classes, shards = ClassIndex(known), []
    digests: list[int] = []
    with ExitStack() as resources:
        # All are listed first, so that a wrong last site fails before the first is decoded.
        catalogues = [
            resources.enter_context(open_source(s, maybe_one_class=True)) for s in sources
        ]
        for site, (source, catalogue) in enumerate(zip(sources, catalogues, strict=True)):
            loaded = _decode_site(source, catalogue, taught.union(digests), setup, listener)
            data, names = loaded.data, catalogue.class_names
            rows = shareable_rows(data.labels, names, setup.min_count, f"The site '{source}'")
            if len(rows):
                data = data if len(rows) == len(data) else data[rows]
                labels = torch.tensor([classes.add(names[label]) for label in data.labels.tolist()])
                shards.append(Shard(site, ImageSet(data.images, labels)))
                digests += loaded.digests[rows].tolist()
    return NewImages(classes.names, shards, digests)


def _decode_site(
    source: str,
    catalogue: Catalogue,
    leave_out: set[int],
    setup: Reading,
    listener: Listener | None,
) -> Loaded:
    if catalogue.test:
        logger.info("'%s' has a test split; only its training split is taught.", source)
    meter = Meter(len(catalogue.train), listener, activity=f"Reading {source}")
    loaded = load_images(catalogue.train, setup.image_size, meter, leave_out, keep_small=False)
    if not len(loaded.data) and not loaded.repeated:
        cause = f" {name_some(loaded.skipped, 3)}" if loaded.skipped else ""
        raise TpprError(f"The site '{source}' has no readable image.{cause}")
    warn_of_skipped(loaded.skipped)
    if loaded.repeated:
        logger.warning(
            "Left out %d duplicates of images already taught or read: %s",
            *(len(loaded.repeated), name_some(loaded.repeated, 3)),
        )
    return loaded


def splits(shard: Shard, setup: Reading) -> dict[Split, Shard]:
    kept, held = hold_out(shard, setup.min_count, setup.seed)
    return {"all": shard, "train": kept, "held_out": held}


def hold_out(shard: Shard, min_count: int, seed: int) -> tuple[Shard, Shard]:
    """Split into images to train on and a few of each class to calibrate on.

    Both parts are summed apart, so each keeps at least `min_count` images of a class, or none.
    """
    labels, stream = shard.data.labels, torch_stream(seed, "calibration", shard.site)
    held = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        if len(rows) >= 4 * min_count:
            count = max(min_count, min(round(_HELD_OUT_SHARE * len(rows)), _MOST_HELD_OUT))
            held[rows[torch.randperm(len(rows), generator=stream)[:count]]] = True
    # Moved to the end in place and then sliced: a copy would double the memory.
    kept = len(labels) - int(held.sum())
    to_end, to_front = held[:kept].nonzero()[:, 0], kept + (~held[kept:]).nonzero()[:, 0]
    for tensor in (shard.data.images, labels):
        tensor[to_end], tensor[to_front] = tensor[to_front], tensor[to_end]
    return replace(shard, data=shard.data[:kept]), replace(shard, data=shard.data[kept:])
