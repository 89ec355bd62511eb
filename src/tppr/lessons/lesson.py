"""The server's part of a lesson: the same for sites in this process and on other hosts."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

import torch

from tppr.assembly import Federation
from tppr.encoders.files import name_for
from tppr.errors import TpprError
from tppr.federation.history import History
from tppr.federation.loop import learn_task
from tppr.federation.new_images import Split
from tppr.federation.phases import rounds_of
from tppr.federation.task import Task
from tppr.federation.transport import Transport
from tppr.heads.calibration import CalibrationSums
from tppr.heads.classifier import Classifier
from tppr.lessons.settings import lesson_config
from tppr.progress import Listener, Meter
from tppr.records import Record
from tppr.settings_files import flatten
from tppr.storage.checkpoint import Checkpoint, Position
from tppr.storage.documents import Document
from tppr.storage.files import exclusive
from tppr.storage.migrations import as_in_format_1
from tppr.storage.model_folder import (
    TaskCard,
    find_card,
    read_part,
    save_model,
    verify,
    without_previous,
)

logger = logging.getLogger(__name__)

_CHECKPOINT = "checkpoint"


class Sites(Protocol):
    """All that bring new images to a lesson."""

    task: Task
    job: str
    """From `Lesson.job`."""
    images: dict[int, int]
    """By label, over all sites."""
    held: int
    """How many of them are held out."""
    digests: list[int]
    """Those that the model is to keep."""

    def transport(self, federation: Federation, task: Task, split: Split) -> Transport: ...

    def calibrate(self, classifier: Classifier, sums: CalibrationSums) -> CalibrationSums:
        """Add the held-out images to `sums`."""
        ...


class _Account(Document):
    job: str
    """The one that the checkpoint belongs to."""


class Lesson:
    """A model, new or not, that is ready for one lesson."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], work: Path) -> None:
        self._folder, self._work = folder, work
        self._checkpoint = Checkpoint(work / _CHECKPOINT)
        self.card = card = find_card(folder)
        config, self._preset = lesson_config(card, flatten(settings))
        pinned = name_for(card.backbone, config.general.backbone) if card else None
        self.federation = Federation(config, pinned=pinned)
        self.history = History(torch.zeros(0, dtype=torch.int64), CalibrationSums.empty())
        self.known = card.class_names if card else []
        if card:
            verify(folder, card)
            self.federation.backbone.check_is_that_of(card)
            self.history = History.from_tensors(read_part(folder, card, "history"))

    def task(self, class_names: list[str], labels: set[int]) -> Task:
        index = len(self.card.tasks) if self.card else 0
        return Task(index, tuple(class_names), len(self.known), tuple(sorted(labels)))

    def job(self, task: Task, *images: object) -> str:
        """A hash of the model, its settings, and what identifies the sites' images."""
        settings = as_in_format_1(self.federation.config.as_table()) | {"device": None}
        settings.pop("window", None)  # it shows in the images' digests
        job = [
            self.card.sha256 if self.card else None,
            self.federation.backbone.sha256,
            settings,
            task.class_names,
            *images,
        ]
        return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()

    def site_checkpoint(self, job: str, split: Split, site: int) -> Checkpoint:
        return Checkpoint(self._work / _CHECKPOINT / f"{job[:16]}-{split}-{site}")

    def teach_nothing(self) -> None:
        if self.card is None:
            raise TpprError("Every site withholds all of its classes. Lower min_count.")
        logger.warning("There is nothing new to learn; the model is unchanged.")

    def teach(self, sites: Sites, listener: Listener | None) -> None:
        server, task, images = self.federation.server, sites.task, sum(sites.images.values())
        # A method that can only learn by training needs all images for it. It is then calibrated
        # on images that it has seen, which makes its scores somewhat too sure.
        without_training = self.federation.method.without_training
        split: Split = "all" if without_training is None else "train"

        logger.info(
            "Teaching %d images of %d classes, %d of them new.",
            *(images, len(task.current), task.classes - task.known),
        )
        account = _Account(job=sites.job)
        start, rounds = self._start(account), len(rounds_of(server.phases(task)))
        cost = server.cost(task, images if split == "all" else images - sites.held)
        meter = Meter(
            cost + 2 * sites.held, listener, cost * start.rounds_done / rounds, "Preparing"
        )
        with self.federation.backbone.register_forward_hook(meter.count_passes):
            for position in _steps(self.federation, sites, task, split, start):
                if position.briefing is not None:
                    self._checkpoint.save(position, account, self.federation.memories)
                    meter.begin(f"Round {min(position.rounds_done + 1, rounds)}/{rounds}")
            meter.begin("Calibrating" if sites.held else "Finishing", cost)
            state, calibration = position.state, self.history.calibration
            if sites.held:
                calibration = sites.calibrate(server.classifier(state), calibration)
            if without_training is not None and sites.held:
                state = self._add_held_out(state, sites, without_training)
        self._save(state, sites, calibration)

    def _start(self, account: _Account) -> Position:
        saved, federation = self._checkpoint.account(_Account), self.federation
        if saved == account:
            logger.info("Resuming the interrupted lesson.")
            return federation.resume(self._checkpoint)
        if saved:
            logger.info("Starting afresh: the interrupted lesson had other images or settings.")
            self._checkpoint.clear()
        if self.card is None:
            return Position(federation.server.initial_state())
        return Position(federation.take_up(read_part(self._folder, self.card, "state")))

    def _add_held_out(self, state: Record, sites: Sites, changes: Mapping[str, object]) -> Record:
        config = self.federation.config
        config = replace(config, method=config.method.model_copy(update=changes))
        federation = Federation(config, self.federation.backbone)
        task = replace(sites.task, known=sites.task.classes)
        *_, closed = _steps(federation, sites, task, "held_out", Position(state))
        return closed.state

    def _save(self, state: Record, sites: Sites, calibration: CalibrationSums) -> None:
        names, before, federation = sites.task.class_names, self.card, self.federation
        task = TaskCard(
            classes=list(names[sites.task.known :]),
            images={names[label]: count for label, count in sites.images.items()},
            learned_at=datetime.now(UTC).replace(microsecond=0),
            job=sites.job,
        )
        card = federation.card(
            [*(before.tasks if before else []), task],
            temperature=calibration.temperature(),
            preset=self._preset,
            previous=before and without_previous(before),
        )
        digests = torch.cat([self.history.digests, torch.tensor(sites.digests, dtype=torch.int64)])
        save_model(
            self._folder,
            card,
            {
                "classifier": federation.server.classifier(state),
                "state": federation.stored(state),
                "history": History(digests.sort().values, calibration),
            },
        )


def _steps(
    federation: Federation, sites: Sites, task: Task, split: Split, start: Position
) -> Iterator[Position]:
    return learn_task(federation.server, sites.transport(federation, task, split), task, start)


@contextmanager
def workspace(folder: Path) -> Iterator[Path]:
    """The lock and the checkpoint lie beside the model, which stays untouched until the end."""
    folder = folder.resolve()
    work = folder.with_name(f".{folder.name}.learning")
    with exclusive(work, known_as=folder):
        finished = False
        try:
            yield work
            finished = True
        finally:
            if finished or not (work / _CHECKPOINT).exists():
                shutil.rmtree(work, ignore_errors=True)
