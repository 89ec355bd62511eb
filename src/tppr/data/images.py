"""Decoded images in memory, and the decoding of many entries at once."""

import hashlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from tppr.core.progress import Meter
from tppr.core.text import storable
from tppr.data.catalogue import Entry, Pixels
from tppr.data.decoding import Framing, Picture, Remarks, UnreadableImage, enlarge, read_picture

logger = logging.getLogger(__name__)

# Smaller files decode faster than a thread can be handed them.
_THREADED_FROM_BYTES = 50_000


class Images(Protocol):
    """Labelled images, wherever their pixels are."""

    @property
    def images(self) -> Tensor:
        """(count, 3, side, side), uint8. `streams.pixels_of` gives them a few at a time."""
        ...

    @property
    def labels(self) -> Tensor: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: Tensor | slice) -> Self: ...

    def to(self, device: torch.device) -> Self: ...


@dataclass(frozen=True)
class ImageSet:
    """`Images` in memory, or in a file that is mapped to it."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return type(self)(self.images[rows], self.labels[rows])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.images.to(device), self.labels.to(device))


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{storable(self.name)} ({self.reason})"


def warn_of_skipped(skipped: list[Skipped]) -> None:
    for image in skipped:
        logger.warning("Cannot read %s.", image)
    if skipped:
        logger.warning("Skipped %d of the files as unreadable.", len(skipped))


@dataclass(frozen=True)
class Loaded:
    data: ImageSet
    digests: Tensor
    skipped: list[Skipped]


def digest_of(pixels: Pixels) -> int:
    """Of the decoded picture, so that a renamed or retagged copy is still known."""
    return int.from_bytes(hashlib.blake2b(pixels.tobytes(), digest_size=8).digest(), signed=True)


def decode_each(
    entries: Iterable[Entry], framing: Framing, remarks: Remarks | None = None
) -> Iterator[tuple[Entry, Picture | Skipped]]:
    """Decode in order, with only a few files in memory at a time."""
    workers = min(torch.get_num_threads(), 8)
    pending: deque[tuple[Entry, Future[Picture | Skipped] | Picture | Skipped]] = deque()

    def decode(name: str, content: bytes | Pixels) -> Picture | Skipped:
        try:
            return read_picture(content, framing)
        except UnreadableImage as error:
            return Skipped(name, str(error))

    def oldest() -> tuple[Entry, Picture | Skipped]:
        entry, outcome = pending.popleft()
        found = outcome.result() if isinstance(outcome, Future) else outcome
        if remarks and isinstance(found, Picture):
            remarks.add(entry.name, found)
        return entry, found

    with ThreadPoolExecutor(workers) as pool:
        for entry in entries:
            try:
                content = entry.read()
            except OSError as error:
                pending.append((entry, Skipped(entry.name, error.strerror or str(error))))
                continue
            if len(content) < _THREADED_FROM_BYTES:
                pending.append((entry, decode(entry.name, content)))
            else:
                pending.append((entry, pool.submit(decode, entry.name, content)))
            if len(pending) > 2 * workers:
                yield oldest()
        while pending:
            yield oldest()


def load_images(
    entries: Sequence[Entry], side: int, meter: Meter | None = None, remarks: Remarks | None = None
) -> Loaded:
    """Decode into one array: at a smaller size that all images share, or else at `side`."""
    store = np.empty((0, 3, side, side), np.uint8)
    labels: list[int] = []
    digests, skipped = [], []
    remarks = remarks or Remarks()
    for entry, picture in decode_each(entries, Framing(side, remarks.window), remarks):
        if meter:
            meter.advance(1)
        if isinstance(picture, Skipped):
            skipped.append(picture)
            continue
        digests.append(digest_of(pixels := picture.pixels))
        if not labels:
            store = np.empty((len(entries), 3, len(pixels), len(pixels)), np.uint8)
        if len(pixels) != store.shape[-1]:
            store = _enlarge_store(store, len(labels), side)
            pixels = enlarge(pixels, side)
        store[len(labels)] = pixels.transpose(2, 0, 1)
        labels.append(entry.label)
    data = ImageSet(torch.from_numpy(store[: len(labels)]), torch.tensor(labels, dtype=torch.int64))
    return Loaded(data, torch.tensor(digests, dtype=torch.int64), skipped)


def _enlarge_store(store: Pixels, filled: int, side: int) -> Pixels:
    if store.shape[-1] == side:
        return store
    larger = np.empty((len(store), 3, side, side), np.uint8)
    for row in range(filled):
        larger[row] = enlarge(store[row].transpose(1, 2, 0), side).transpose(2, 0, 1)
    return larger
