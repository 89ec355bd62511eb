"""Choose an experiment's training and test images from a source, and decode them."""

import hashlib
import json
import logging
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.core.seeding import numpy_stream
from tppr.core.settings import Section
from tppr.data.catalogue import Catalogue, Entries
from tppr.data.decoding import AUTO, FIT, Remarks
from tppr.data.decoding.windows import fitted
from tppr.data.images import ImageSet, Skipped, load_images, warn_of_skipped
from tppr.data.names import tidy
from tppr.data.read_options import ReadOptions

logger = logging.getLogger(__name__)


class DataSettings(Section):
    data: str = Field(min_length=1)
    """A folder, an archive, a Hugging Face data set's name, or "digits"."""
    read: ReadOptions = ReadOptions()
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
    window: str = AUTO
    """With the ranges that were fitted to the training images."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for split in (self.train, self.test):
            digest.update(split.labels.numpy().data)
            digest.update(split.images.numpy().data)
        return digest.hexdigest()


def select(catalogue: Catalogue, settings: DataSettings, seed: int) -> Catalogue:
    """Apply the splits and limits. Entries keep the source's order."""
    # Such as the hub's ImageNet-R, which was made for testing.
    if catalogue.test and not catalogue.train and not catalogue.notes.unused_splits:
        logger.warning("'%s' has only a test split, so it is cut in two.", settings.data)
        catalogue = replace(catalogue, train=catalogue.test, test=catalogue.train)
    if not catalogue.train:
        raise TpprError(f"'{settings.data}' has no training images.")
    # A class that nothing teaches can be part of no task.
    taught = np.isin(np.arange(len(catalogue.class_names)), catalogue.train.labels)
    names = list(map(tidy, compress(catalogue.class_names, taught)))
    classes = settings.classes or len(names)
    if classes > len(names):
        raise TpprError(f"classes is {classes}, but '{settings.data}' has only {len(names)}.")
    labels = np.where(taught, taught.cumsum() - 1, -1)
    train, test = catalogue.train.relabelled(labels), catalogue.test.relabelled(labels)
    if not test:
        train, test = _hold_out(train, settings.held_out, seed, "test")
    if settings.evaluate_on == "validation":
        train, test = _hold_out(train, settings.held_out, seed, "validation")
    train = _first(train, classes, settings.train_per_class)
    test = _first(test, classes, settings.test_per_class)
    return replace(catalogue, class_names=names[:classes], train=train, test=test)


def load_dataset(
    catalogue: Catalogue, side: int, listener: Listener | None = None, window: str = AUTO
) -> Dataset:
    meter = Meter(len(catalogue.train) + len(catalogue.test), listener, activity="Reading images")
    remarks = Remarks(window)
    train = load_images(catalogue.train, side, meter, remarks)
    if window == FIT and remarks.unfixed:
        del train
        return load_dataset(catalogue, side, listener, fitted(window, remarks.unfixed))
    test = load_images(catalogue.test, side, meter, remarks)
    skipped = train.skipped + test.skipped
    present = set(train.data.labels.tolist())
    if missing := [name for i, name in enumerate(catalogue.class_names) if i not in present]:
        cause = f" Unreadable: {name_some(skipped, 3)}" if skipped else ""
        raise TpprError(f"No training image for the classes {name_some(missing)}{cause}")
    warn_of_skipped(skipped)
    remarks.log()
    return Dataset(catalogue.class_names, train.data, test.data, train.digests, skipped, window)


def _hold_out(entries: Entries, share: float, seed: int, purpose: str) -> tuple[Entries, Entries]:
    """Each class keeps at least one image, and gives at least one if it has two."""
    held = np.zeros(len(entries), bool)
    for label in np.unique(entries.labels).tolist():
        rows = np.flatnonzero(entries.labels == label)
        count = min(max(1, round(share * len(rows))), len(rows) - 1)
        held[numpy_stream(seed, "hold out", purpose, label).permutation(rows)[:count]] = True
    return entries[~held], entries[held]


def _first(entries: Entries, classes: int, per_class: int | None) -> Entries:
    rows = [np.flatnonzero(entries.labels == label)[:per_class] for label in range(classes)]
    return entries[np.sort(np.concatenate(rows))]
