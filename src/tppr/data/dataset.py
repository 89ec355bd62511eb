"""Choose an experiment's training and test images from a source, and decode them."""

import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from pydantic import Field
from torch import Tensor

from tppr.data.catalogue import Catalogue, Entry
from tppr.data.images import ImageSet, Skipped, load_images, warn_of_skipped
from tppr.data.names import tidy
from tppr.errors import TpprError, name_some
from tppr.progress import Listener, Meter
from tppr.seeding import numpy_stream
from tppr.settings import Section


class DataSettings(Section):
    data: str = Field(min_length=1)
    """A folder, an archive, a Hugging Face data set's name, or "digits"."""
    classes: int | None = Field(default=None, ge=1)
    """Keep the source's first so many labels."""
    train_per_class: int | None = Field(default=None, ge=1)
    """Keep the first so many training images of each class."""
    test_per_class: int | None = Field(default=None, ge=1)
    """Keep the first so many test images of each class."""
    held_out: float = Field(default=0.2, gt=0, lt=1)
    """Share of each class set aside where a test or validation split has to be cut."""
    evaluate_on: Literal["test", "validation"] = "test"
    """"validation" scores on a split cut from the training images: use it to tune."""


@dataclass(frozen=True)
class Dataset:
    class_names: list[str]
    train: ImageSet
    test: ImageSet
    train_digests: Tensor
    skipped: list[Skipped]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for split in (self.train, self.test):
            digest.update(split.labels.numpy().data)
            digest.update(split.images.numpy().data)
        return digest.hexdigest()


def select(catalogue: Catalogue, settings: DataSettings, seed: int) -> Catalogue:
    """Apply the splits and limits. Entries keep the source's order."""
    available = len(catalogue.class_names)
    classes = settings.classes or available
    if classes > available:
        raise TpprError(f"classes is {classes}, but '{settings.data}' has only {available}.")
    train, test = catalogue.train, catalogue.test
    if not test:
        train, test = _hold_out(train, settings.held_out, seed, "test")
    if settings.evaluate_on == "validation":
        train, test = _hold_out(train, settings.held_out, seed, "validation")
    return Catalogue(
        [tidy(name) for name in catalogue.class_names[:classes]],
        _first(train, classes, settings.train_per_class),
        _first(test, classes, settings.test_per_class),
    )


def load_dataset(catalogue: Catalogue, side: int, listener: Listener | None = None) -> Dataset:
    meter = Meter(len(catalogue.train) + len(catalogue.test), listener, activity="Reading images")
    train, test = (load_images(split, side, meter) for split in (catalogue.train, catalogue.test))
    skipped = train.skipped + test.skipped
    present = set(train.data.labels.tolist())
    if missing := [name for i, name in enumerate(catalogue.class_names) if i not in present]:
        cause = f" Unreadable: {name_some(skipped, 3)}" if skipped else ""
        raise TpprError(f"No training image for the classes {name_some(missing)}{cause}")
    warn_of_skipped(skipped)
    return Dataset(catalogue.class_names, train.data, test.data, train.digests, skipped)


def _hold_out(
    entries: list[Entry], share: float, seed: int, purpose: str
) -> tuple[list[Entry], list[Entry]]:
    """Each class keeps at least one image, and gives at least one if it has two."""
    rows_by_label = defaultdict(list)
    for row, entry in enumerate(entries):
        rows_by_label[entry.label].append(row)
    held: set[int] = set()
    for label, rows in rows_by_label.items():
        count = min(max(1, round(share * len(rows))), len(rows) - 1)
        held.update(
            numpy_stream(seed, "hold out", purpose, label).permutation(rows)[:count].tolist()
        )
    kept = [entry for row, entry in enumerate(entries) if row not in held]
    return kept, [entries[row] for row in sorted(held)]


def _first(entries: list[Entry], classes: int, per_class: int | None) -> list[Entry]:
    seen: Counter[int] = Counter()
    kept = []
    for entry in entries:
        seen[entry.label] += 1
        if entry.label < classes and (per_class is None or seen[entry.label] <= per_class):
            kept.append(entry)
    return kept
