"""A site's corrections, from its owner's command until a lesson has carried them.

The images may be gone by then, so their features wait in their place. They are deleted once the
model is seen to hold the correction.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor

from tppr.core.records import Record
from tppr.deployment.protocol.membership import read_document
from tppr.deployment.protocol.messages import Standing
from tppr.deployment.site.store import SiteStore, read_tensors, write_tensors
from tppr.statistics.sums import Statistics, total_of
from tppr.storage.documents import Document, Hex256
from tppr.storage.files import write_atomically


@dataclass(frozen=True)
class Features(Record):
    digests: Tensor
    features: Tensor


class Note(Document):
    first_job: Hex256
    """Names the model. Another may read other features."""
    classes: list[str | None]
    """Of each image: its new one, or None to forget it."""


class Carried(Document):
    entries: list[str]


@dataclass(frozen=True)
class Corrections:
    """Each image once, as its last entry has it."""

    entries: list[str]
    digests: Tensor
    features: Tensor
    classes: list[str | None]

    @classmethod
    def none(cls) -> Self:
        return cls([], torch.zeros(0).long(), torch.zeros(0, 0), [])


class Queue:
    """The owner's commands only add entries, and the worker only removes them."""

    def __init__(self, store: SiteStore) -> None:
        self._store, self._folder = store, store.folder / "corrections"

    @contextmanager
    def new_entry(self) -> Iterator[str]:
        """It counts from `add` on."""
        entry = str(time.time_ns())
        try:
            yield entry
        finally:
            if not (self._folder / f"{entry}.json").exists():
                shutil.rmtree(self._folder / entry, ignore_errors=True)

    def add(self, entry: str, first_job: str, images: Features, classes: list[str | None]) -> None:
        write_tensors(self._folder / f"{entry}.safetensors", images.to_tensors())
        note = Note(first_job=first_job, classes=classes)
        write_atomically(self._folder / f"{entry}.json", note.to_json())

    def keep_patches(self, entry: str, digest: int, patches: Statistics) -> None:
        """A file an image, as they are too large to hold for many."""
        write_tensors(self._folder / entry / f"{digest}.safetensors", patches.to_tensors())

    def patches(self, entries: list[str], digests: Tensor) -> Statistics | None:
        """Their total, each from the last of the entries that has it."""
        files = {
            int(file.stem): file
            for entry in entries
            for file in (self._folder / entry).glob("*.safetensors")
        }
        stored = (read_tensors(files[digest]) for digest in digests.tolist())
        return total_of(map(Statistics.from_tensors, stored))

    def waiting(self, standing: Standing) -> Corrections:
        notes = {
            file.stem: read_document(Note, file) for file in sorted(self._folder.glob("*.json"))
        }
        notes = {entry: note for entry, note in notes.items() if note.first_job in standing.jobs}
        if not notes:
            return Corrections.none()
        parts = list(map(self._features, notes))
        digests = torch.cat([part.digests for part in parts])
        rows = list({digest: row for row, digest in enumerate(digests.tolist())}.values())
        features = torch.cat([part.features for part in parts])[rows]
        classes = [name for note in notes.values() for name in note.classes]
        return Corrections(list(notes), digests[rows], features, [classes[row] for row in rows])

    def note_carried(self, corrections: Corrections, job: str) -> None:
        carried = Carried(entries=corrections.entries)
        write_atomically(self._store.folder / job / "carried.json", carried.to_json())

    def settle(self, standing: Standing) -> None:
        """Any step of this may be repeated."""
        for job in standing.jobs:
            if not (file := self._store.folder / job / "carried.json").exists():
                continue
            self._store.drop_passes()
            for entry in read_document(Carried, file).entries:
                if (stored := self._folder / f"{entry}.safetensors").exists():
                    images, patches = self._features(entry), partial(self.patches, [entry])
                    self._store.take_out(images.digests, images.features, patches, standing, job)
                    stored.with_suffix(".json").unlink(missing_ok=True)
                    stored.unlink()
                shutil.rmtree(self._folder / entry, ignore_errors=True)
            file.unlink()

    def _features(self, entry: str) -> Features:
        return Features.from_tensors(read_tensors(self._folder / f"{entry}.safetensors"))
