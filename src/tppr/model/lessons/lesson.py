"""One change to a model: what the two engines, statistics and training, have in common."""

import hashlib
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from tppr.core.errors import TpprError
from tppr.core.label_sets import all_labels
from tppr.core.progress import Listener
from tppr.core.records import Record
from tppr.data.catalogue import Entries
from tppr.data.decoding.windows import Window, fitted
from tppr.data.names import ClassIndex, name_key
from tppr.data.streams import ImageStream, KeptPictures, read_stream
from tppr.federated.cells import UNLABELLED
from tppr.federated.history import History
from tppr.federated.task import Task
from tppr.model.assembly import Federation
from tppr.model.inference.description import warn_of_what_is_missing
from tppr.model.lessons.sites import Sites
from tppr.model.lessons.workspace import CHECKPOINT
from tppr.nn.heads.classifier import Classifier
from tppr.storage.migrations import as_in_format_1
from tppr.storage.model_folder import (
    Budget,
    ModelCard,
    TaskCard,
    read_part,
    save_model,
    verify,
    without_previous,
)

logger = logging.getLogger(__name__)

Approval = Callable[[Classifier, ModelCard], None]
"""Sees a lesson's model before it is saved, and may raise."""


@dataclass(eq=False)
class Lesson(ABC):
    """A model, new or not, that is ready for one lesson."""

    folder: Path
    work: Path
    stored: ModelCard | None
    federation: Federation
    preset: str | None
    privacy: Budget | None

    def __post_init__(self) -> None:
        self.card, self.history = self.stored, History()
        self.setup, self.checkpoints = self.federation.config.general, self.work / CHECKPOINT
        self.erases = False
        """Whether it takes out images for good, so that no earlier version may be kept."""
        self.classes_by_site = self.stored.sites if self.stored else {}
        self._kept = KeptPictures()
        if self.stored:
            verify(self.folder, self.stored)
            self.federation.encoder.check_is_that_of(self.stored)
            self.history = History.from_tensors(read_part(self.folder, self.stored, "history"))

    @abstractmethod
    def teach(self, sites: Sites, listener: Listener | None, approve: Approval | None) -> None:
        """Save the model that the sites' new images make of this one."""

    def teach_nothing(self) -> None:
        if self.card is None:
            raise TpprError("Every site withholds all of its classes. Lower min_count.")
        logger.warning("There is nothing new to learn; the model is unchanged.")

    @property
    def jobs(self) -> list[str]:
        return self.card.jobs if self.card else []

    @property
    def known(self) -> list[str]:
        return self.card.class_names if self.card else []

    @property
    def tasks(self) -> list[TaskCard]:
        return self.card.tasks if self.card else []

    @property
    def aliases(self) -> dict[str, str]:
        return self.card.aliases if self.card else {}

    @property
    def was_taught_elsewhere(self) -> bool:
        """Then some of its images' hashes lie at the sites."""
        images = sum(sum(task.images.values()) for task in self.tasks if task.learned_at)
        has_more = not self.privacy and images > int((self.history.labels != UNLABELLED).sum())
        return has_more or any(task.sites for task in self.tasks)

    def fix_ranges(self, found: Iterable[tuple[str, Window]]) -> None:
        """From this lesson on, all deep pictures of those kinds are read alike."""
        self.setup = self.setup.model_copy(update={"window": fitted(self.setup.window, found)})
        self.federation.config = replace(self.federation.config, general=self.setup)

    def class_index(self) -> ClassIndex:
        return ClassIndex(self.known, aliases=self.aliases)

    def task(self, class_names: list[str], labels: set[int]) -> Task:
        return Task(len(self.tasks), tuple(class_names), len(self.known), tuple(sorted(labels)))

    def read(self, source: str, entries: Entries, listener: Listener | None) -> ImageStream:
        """As the model sees them."""
        return read_stream(source, entries, self.setup.framing, self._kept, listener)

    def job(self, task: Task, *images: object) -> str:
        """A hash of the model, its settings, and what identifies the sites' images."""
        settings = as_in_format_1(self.federation.config.as_table()) | {"device": None}
        settings.pop("window", None)  # it shows in the images' digests
        weights = self.federation.encoder.sha256
        job = [self.card and self.card.sha256, weights, settings, task.class_names, *images]
        if self.card and self.card is not self.stored:
            job.append([correction.what for correction in self.card.corrections])
        return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()

    def _record(self, sites: Sites) -> None:
        """A site keeps its first spelling."""
        spelt = {name_key(site): site for site in self.classes_by_site}
        record = dict(self.classes_by_site)
        for given, names in sites.classes_by_site.items():
            site = spelt.setdefault(name_key(given), given)
            kept = set(record.get(site, [])).difference(sites.emptied.get(given, []))
            record[site] = sorted(kept.union(names))
        self.classes_by_site = dict(sorted(record.items()))

    def _announce(self, sites: Sites) -> None:
        if not sites.task.current:
            return
        what = f"{sum(sites.images.values()) or 'the new'} images"
        what = "the noisy sums" if self.privacy else what
        names, apart = sites.task.class_names, all_labels if self.setup.multi_label else list
        classes = len(apart(names[label] for label in sites.task.current))
        new = len(apart(names)) - len(apart(self.known))
        logger.info("Teaching %s of %d classes, %d of them new.", what, classes, new)

    def _save(
        self,
        state: Record,
        classifier: Classifier,
        tasks: list[TaskCard],
        history: History,
        approve: Approval | None = None,
    ) -> None:
        point = self.card and self.card.operating_point
        card = self.federation.card(
            tasks,
            operating_point=point and point.model_copy(update={"outdated": True}),
            temperature=history.calibration.temperature(),
            preset=self.preset,
            privacy=self.privacy,
            corrections=self.card.corrections if self.card else [],
            held_out_labels=self.card.held_out_labels if self.card else {},
            aliases=self.aliases,
            sites=self.classes_by_site,
            previous=None if self.erases else self.stored and without_previous(self.stored),
        )
        if card.good and (label := ClassIndex(card.labels).find(card.good)) is not None:
            card.good = card.labels[label]
        if approve:
            approve(classifier, card)
        stored = self.federation.stored(state)
        save_model(
            self.folder, card, {"classifier": classifier, "state": stored, "history": history}
        )
        warn_of_what_is_missing(card)


def task_card(sites: Sites, counts: dict[int, int]) -> TaskCard:
    names = sites.task.class_names
    return TaskCard(
        classes=list(names[sites.task.known :]),
        images={names[label]: count for label, count in counts.items()},
        learned_at=datetime.now(UTC).replace(microsecond=0),
        job=sites.job,
    )
