"""Images that stay in their source, and are decoded when they are needed.

Memory then holds a few dozen bytes for each image, and not its pixels.
"""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.progress import Listener, Meter
from tppr.data.catalogue import Entries, Pixels
from tppr.data.decoding import Framing, views_of
from tppr.data.images import Images, ImageSet, Skipped, decode_each, digest_of, warn_of_skipped
from tppr.data.scanning import Scan, scan

_IMAGES_AT_ONCE = 128
# Spares a lesson of a few hundred photos their second decoding.
_KEPT_BYTES = 2**26


class ImagesChanged(TpprError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"'{name}' was changed or removed during the lesson. The model is as it was; give the "
            "command again."
        )


@dataclass(frozen=True)
class ImageStream:
    """`Images` under a framing. Each must still be what it was at its first reading."""

    entries: Entries
    framing: Framing
    rows: Tensor
    """Among the entries."""
    labels: Tensor
    digests: Tensor
    kept: dict[int, Pixels]
    """Some decoded pictures, by their digests."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        return replace(
            self, rows=self.rows[rows], labels=self.labels[rows], digests=self.digests[rows]
        )

    def to(self, device: torch.device) -> Self:
        """The pixels go there as they are decoded."""
        return replace(self, labels=self.labels.to(device))

    @property
    def images(self) -> Tensor:
        """With tiles, the views of a picture follow each other."""
        digests, rows = self.digests.tolist(), self.rows.tolist()
        pairs = zip(rows, digests, strict=True)
        unkept = (self.entries[row] for row, digest in pairs if digest not in self.kept)
        decoded, side = decode_each(unkept, self.framing), self.framing.side
        views = [np.empty((0, 3, side, side), np.uint8)]
        for digest in digests:
            if (pixels := self.kept.get(digest)) is None:
                entry, found = next(decoded)
                if isinstance(found, Skipped) or digest_of(found.pixels) != digest:
                    raise ImagesChanged(entry.name)
                pixels = found.pixels
            views.append(views_of(pixels, side))
        return torch.from_numpy(np.ascontiguousarray(np.concatenate(views)))


class KeptPictures:
    """The first pictures of a lesson, by their digests, as many as there is room for."""

    def __init__(self) -> None:
        self.pixels: dict[int, Pixels] = {}
        self._room = _KEPT_BYTES

    def offer(self, digest: int, pixels: Pixels) -> None:
        if self._room > 0:
            self.pixels[digest] = pixels
            self._room -= max(pixels.nbytes, 2**14)


def stream_of(scan: Scan, framing: Framing, kept: KeptPictures) -> ImageStream:
    """Of each picture's first occurrence."""
    rows = np.flatnonzero(~scan.is_copy())
    labels, digests = map(torch.from_numpy, (scan.readable.labels[rows], scan.digests[rows]))
    return ImageStream(scan.readable, framing, torch.from_numpy(rows), labels, digests, kept.pixels)


def read_stream(
    source: str, entries: Entries, framing: Framing, kept: KeptPictures, listener: Listener | None
) -> ImageStream:
    meter = Meter(len(entries), listener, activity=f"Reading {source}")
    found = scan(entries, framing, meter, kept.offer)
    warn_of_skipped(found.skipped)
    return stream_of(found, framing, kept)


def each_once(streams: Sequence[ImageStream], digests: Tensor) -> list[ImageStream]:
    """Those pictures, each in the first stream that has it."""
    found = []
    for stream in streams:
        found.append(stream[torch.isin(stream.digests, digests)])
        digests = digests[~torch.isin(digests, stream.digests)]
    return found


def pixels_of(data: Images) -> Iterator[Tensor]:
    """In order, a few at a time, or one picture with its tiles. The next are decoded while the
    caller works on these."""
    at_once = 1 if isinstance(data, ImageStream) and data.framing.tiles else _IMAGES_AT_ONCE
    with ThreadPoolExecutor(1) as decoder:
        waiting = None
        for start in range(0, len(data), at_once):
            part = data[start : start + at_once]
            ready, waiting = waiting, decoder.submit(attrgetter("images"), part)
            if ready:
                yield ready.result()
        if waiting:
            yield waiting.result()


def views_in(stream: ImageStream) -> int:
    """About how many passes of an encoder it takes, going by its first picture."""
    return len(stream) * (len(stream[:1].images) if stream.framing.tiles else 1)


def pictures_in(views: Tensor, tiles: int) -> int:
    """Of what `pixels_of` gives."""
    return 1 if tiles else len(views)


def mapped(stream: ImageStream, folder: Path) -> ImageSet:
    """Decoded into a file in `folder`, for training to read in any order.

    The file has no name, so it goes with the last of its tensors or with the process, however that
    ends. It is written before it is mapped, so that a full disk is an error and not a signal.
    """
    shape = len(stream), 3, stream.framing.side, stream.framing.side
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for pixels in pixels_of(stream):
                file.write(pixels.numpy().data)
            file.flush()
            store = np.memmap(file, np.uint8, "r+", shape=shape)
    except OSError as error:
        raise TpprError(
            f"Cannot keep the lesson's images, {np.prod(shape) / 1e9:.1f} GB, in '{folder}': "
            f"{error.strerror}."
        ) from error
    return ImageSet(torch.from_numpy(store), stream.labels)
