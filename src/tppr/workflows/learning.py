"""Create a model from the sites' own images, or teach it more."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from tppr.config import Config, Flat, Setup, flatten, resolve
from tppr.errors import TpprError
from tppr.federation.loop import Position, learn_task
from tppr.federation.roles import Shard, Task
from tppr.federation.transport import Traffic
from tppr.models.calibration import CalibrationSums
from tppr.progress import Listener, Meter
from tppr.records import Record
from tppr.storage.checkpoint import Checkpoint
from tppr.storage.documents import Document
from tppr.storage.files import StrPath, as_paths, exclusive
from tppr.storage.model_folder import (
    History,
    ModelCard,
    TaskCard,
    find_card,
    read_card,
    read_part,
    save_model,
    swap_with_previous,
    verify,
    without_previous,
)
from tppr.workflows.assembly import Federation
from tppr.workflows.inspection import ModelInfo, info
from tppr.workflows.lesson import Lesson, hold_out, read_lesson

logger = logging.getLogger(__name__)

_DEFAULTS = {
    "method": "moments",
    "image_size": 112,
    "per_method.moments.rounds": 4,
    # A lesson of a few classes says little about how the others drift, so later ones move gently.
    "per_method.moments.moments.drift_weight": 1.0,
    "per_method.moments.train.later_prompt_scale": 0.3,
}
# What the stored tensors were made under.
_FIXED_AT_CREATION = (
    "method",
    "image_size",
    "seed",
    "model.prompts",
    "moments.prompts",
    "frozen.random_features",
    "text.encoder",
    "tppr.inter_replay",
)


def learn(
    model: StrPath,
    sites: StrPath | Sequence[StrPath],
    *,
    settings: Mapping[str, Any] | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), as_paths(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    with _workspace(folder) as checkpoint:
        card = find_card(folder)
        config = _resolve(card, flatten(settings or {}))
        federation = Federation(config)
        history = History(torch.zeros(0, dtype=torch.int64), CalibrationSums.empty())
        if card:
            verify(folder, card)
            card.check_backbone(federation.backbone)
            history = History.from_tensors(read_part(folder, card, "history"))
        known = card.class_names if card else []
        lesson = read_lesson(
            sources, known, set(history.digests.tolist()), config.general, progress
        )
        if lesson.shards:
            _Teaching(federation, folder, card, lesson, checkpoint).finish(history, progress)
        elif card:
            logger.warning("There is nothing new to learn; the model is unchanged.")
        else:
            raise TpprError("Every site withholds all of its classes. Lower min_count.")
    return info(folder)


def restore(model: StrPath) -> ModelInfo:
    """Go back to the version before the last `learn`. Restoring again undoes that."""
    read_card(Path(model))
    with _workspace(Path(model)):
        swap_with_previous(Path(model))
    return info(model)


@contextmanager
def _workspace(folder: Path) -> Iterator[Checkpoint]:
    """The lock and the checkpoint lie beside the model, which stays untouched until the end."""
    folder = folder.resolve()
    work = folder.with_name(f".{folder.name}.learning")
    with exclusive(work, known_as=folder):
        finished = False
        try:
            yield Checkpoint(work / "checkpoint")
            finished = True
        finally:
            if finished or not (work / "checkpoint").exists():
                shutil.rmtree(work, ignore_errors=True)


def _resolve(card: ModelCard | None, flags: Flat) -> Config[Setup]:
    if card is None:
        return resolve(Setup, _DEFAULTS, flags=flags)
    stored = flatten(card.settings) | {
        "method": card.method,
        "backbone": card.backbone.name,
        "image_size": card.preprocessing.image_size,
        "seed": card.seed,
        "min_count": card.min_count,
    }
    config = resolve(Setup, stored, flags=flags)
    before, now = flatten(resolve(Setup, stored, flags={}).as_table()), flatten(config.as_table())
    for key in _FIXED_AT_CREATION:
        if key in before and now.get(key) != before[key] and not _moved(key, before[key]):
            raise TpprError(
                f"This model was made with {key} = {stored[key]}, which cannot change to "
                f"{now.get(key)}. Leave it out, or teach a new model."
            )
    return config


def _moved(key: str, old: object) -> bool:
    """A text encoder's folder that is gone may be given at its new place."""
    return key == "text.encoder" and Path(str(old)).is_absolute() and not Path(str(old)).exists()


class _Account(Document):
    job: str
    """A hash of the model, settings and images that the checkpoint belongs to."""


class _Teaching:
    def __init__(
        self,
        federation: Federation,
        folder: Path,
        card: ModelCard | None,
        lesson: Lesson,
        checkpoint: Checkpoint,
    ) -> None:
        self._federation, self._folder, self._card = federation, folder, card
        self._lesson, self._checkpoint = lesson, checkpoint
        self._server = federation.server
        self._images = lesson.images_by_label()
        self._task = Task(
            index=len(card.tasks) if card else 0,
            class_names=tuple(lesson.class_names),
            known=len(card.class_names) if card else 0,
            current=tuple(self._images),
        )
        job = [
            card.sha256 if card else None,
            federation.backbone.sha256,
            federation.config.as_table() | {"device": None},
            lesson.class_names,
            lesson.digests,
            [(shard.site, shard.data.labels.tolist()) for shard in lesson.shards],
        ]
        digest = hashlib.sha256(json.dumps(job, sort_keys=True).encode())
        self._account = _Account(job=digest.hexdigest())

    def finish(self, history: History, listener: Listener | None) -> None:
        setup, backbone = self._federation.config.general, self._federation.backbone
        parts = [hold_out(shard, setup.min_count, setup.seed) for shard in self._lesson.shards]
        held = [shard for _, shard in parts if len(shard.data)]
        # A method that can only learn by training needs all images for it. It is then calibrated
        # on images that it has seen, which makes its scores somewhat too sure.
        without_training = self._federation.method.without_training
        trained_on = (
            self._lesson.shards if without_training is None else [kept for kept, _ in parts]
        )

        logger.info(
            "Teaching %d images of %d classes, %d of them new.",
            *(len(self._lesson.digests), len(self._images), self._task.classes - self._task.known),
        )
        start = self._start()
        cost = self._server.cost(self._task, _count(trained_on))
        done = cost * start.rounds_done / self._server.rounds(self._task)
        meter = Meter(cost + 2 * _count(held), listener, done, "Preparing")
        with backbone.register_forward_hook(meter.count_passes):
            state = self._train(start, trained_on, meter)
            meter.begin("Calibrating", cost)
            calibration = self._calibrate(state, held, history.calibration)
            if without_training is not None and held:
                state = self._add_without_training(state, held, without_training)
        digests = torch.cat([history.digests, torch.tensor(self._lesson.digests)])
        self._save(state, History(digests.sort().values, calibration))

    def _start(self) -> Position:
        saved = self._checkpoint.account(_Account)
        if saved == self._account:
            logger.info("Resuming the interrupted lesson.")
            self._federation.memories = self._checkpoint.memories(self._server.backbone.device)
            return self._checkpoint.position(self._server)
        if saved:
            logger.info("Starting afresh: the interrupted lesson had other images or settings.")
            self._checkpoint.clear()
        if self._card is None:
            return Position(self._server.initial_state())
        return Position(self._federation.take_up(read_part(self._folder, self._card, "state")))

    def _train(self, start: Position, shards: list[Shard], meter: Meter) -> Record:
        transport = self._federation.transport(self._task, shards, Traffic())
        rounds = self._server.rounds(self._task)
        for position in learn_task(self._server, transport, self._task, start):
            if position.briefing is not None:
                self._checkpoint.save(position, self._account, self._federation.memories)
                meter.begin(f"Round {min(position.rounds_done + 1, rounds)}/{rounds}")
        return position.state

    def _calibrate(
        self, state: Record, held: list[Shard], sums: CalibrationSums
    ) -> CalibrationSums:
        classifier = self._server.classifier(state)
        for shard in held:
            logits = self._federation.logits(classifier, shard.data.images)
            sums = sums.plus(logits, shard.data.labels)
        return sums

    def _add_without_training(
        self, state: Record, shards: list[Shard], changes: Mapping[str, object]
    ) -> Record:
        config = self._federation.config
        config = replace(config, method=config.method.model_copy(update=changes))
        federation = Federation(config, self._federation.backbone)
        task = replace(self._task, known=self._task.classes)
        transport = federation.transport(task, shards, Traffic())
        *_, closed = learn_task(federation.server, transport, task, Position(state))
        return closed.state

    def _save(self, state: Record, history: History) -> None:
        names, before = self._lesson.class_names, self._card
        task = TaskCard(
            classes=names[self._task.known :],
            images={names[label]: count for label, count in self._images.items()},
            learned_at=datetime.now(UTC).replace(microsecond=0),
        )
        card = self._federation.card(
            [*(before.tasks if before else []), task],
            temperature=history.calibration.temperature(),
            previous=before and without_previous(before),
        )
        classifier, stored = self._server.classifier(state), self._federation.stored(state)
        save_model(
            self._folder, card, {"classifier": classifier, "state": stored, "history": history}
        )


def _count(shards: list[Shard]) -> int:
    return sum(len(shard.data) for shard in shards)
