"""One simulated federation, from its settings to its run folder."""

import logging
import os
import time
from collections.abc import Mapping
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from pydantic import Field

from tppr.config import Config, Flat, RunSettings, flatten, read_file, read_preset, resolve
from tppr.data.dataset import Dataset, load_dataset, select
from tppr.data.sources import open_source
from tppr.data.splits import task_sizes
from tppr.devices import pick_device
from tppr.errors import TpprError
from tppr.federation.loop import Position, learn_task
from tppr.federation.roles import Common, Server, Shard, Task
from tppr.federation.transport import InProcessTransport, Traffic
from tppr.methods import find_method
from tppr.models.vit import load_backbone
from tppr.progress import Listener, Meter
from tppr.records import Record
from tppr.reporting import metrics
from tppr.scenario import Scenario
from tppr.storage.documents import Document
from tppr.storage.files import exclusive
from tppr.storage.model_folder import BackboneCard, ModelCard, Preprocessing, TaskCard, save_model
from tppr.storage.results import Results, TaskResult
from tppr.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LIBRARIES = ("tppr", "torch", "transformers", "numpy", "pillow")


def run(
    config: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str],
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Listener | None = None,
) -> Results:
    """Simulate a federation into the folder `out`, or resume the run that it holds.

    `settings` (nested, or by dotted key) override the TOML file `config`, which overrides the
    preset. A finished run is only read.
    """
    started = time.monotonic()
    folder = RunFolder(Path(out))
    resolved = _resolve(folder, config, preset, flatten(settings or {}))
    folder.check_fits(resolved)
    if results := folder.read_results():
        logger.info("This run has already finished.")
        return results

    general = resolved.general
    device = pick_device(general.device)
    with open_source(general.data) as catalogue:
        chosen = select(catalogue, general, general.seed)
        task_sizes(len(chosen.class_names), general.tasks)  # fails before the slow steps do
        backbone = load_backbone(general.backbone, general.image_size, device, general.precision)
        server = find_method(general.method).server(resolved.method, Common(backbone, general.seed))
        logger.info("Reading %d training and %d test images.", len(chosen.train), len(chosen.test))
        dataset = load_dataset(chosen, general.image_size)
    simulation = _Simulation(resolved, server, dataset, folder, started)
    with exclusive(folder.path):
        folder.check_fits(resolved)  # again: another process may have taken it meanwhile
        folder.write_config(resolved)
        return simulation.finish(progress)


def _resolve(
    folder: RunFolder, config: str | os.PathLike[str] | None, preset: str | None, flags: Flat
) -> Config[RunSettings]:
    if config is None and preset is None and "data" not in flags and folder.config_file.is_file():
        config = folder.config_file
    file = read_file(Path(config)) if config is not None else {}
    named_in_file = file.pop("preset", None)
    preset = preset or named_in_file
    return resolve(RunSettings, read_preset(str(preset)) if preset else {}, file, flags=flags)


class _Account(Document):
    """What a run has measured so far. It is checkpointed with the method's state."""

    weights_sha256: str
    data_fingerprint: str
    seconds: float = 0.0
    traffic: Traffic = Field(default_factory=Traffic)
    tasks_done: int = 0
    tasks: list[TaskResult] = Field(default_factory=list)
    confusion: list[tuple[int, int, int]] = Field(default_factory=list)


class _Simulation:
    def __init__(
        self,
        config: Config[RunSettings],
        server: Server,
        dataset: Dataset,
        folder: RunFolder,
        started: float,
    ) -> None:
        self._config, self._server, self._folder = config, server, folder
        self._backbone = server.backbone
        self._scenario = Scenario(dataset, config.general)
        self._skipped = dataset.skipped
        self._clock = started
        self._account = _Account(
            weights_sha256=self._backbone.sha256, data_fingerprint=dataset.fingerprint()
        )

    def finish(self, listener: Listener | None) -> Results:
        position = self._resume()
        tasks, done = self._scenario.tasks, self._account.tasks_done
        costs = [self._cost(task) for task in tasks]
        share = (
            position.rounds_done / self._server.rounds(tasks[done])
            if position and position.briefing
            else 0
        )
        meter = Meter(sum(costs), listener, sum(costs[:done]) + share * sum(costs[done : done + 1]))
        with self._backbone.register_forward_hook(meter.count_passes):
            meter.begin("Preparing the model")
            position = position or Position(self._server.initial_state())
            for task in tasks[done:]:
                position = self._learn(task, position, meter)
                meter.begin(
                    f"Task {task.index + 1}/{len(tasks)} done", sum(costs[: task.index + 1])
                )
        self._save_model(position.state)
        results = self._results(position.state)
        self._folder.write_results(results)
        return results

    def _resume(self) -> Position | None:
        saved = self._folder.checkpoint.load(self._server, _Account)
        if saved is None:
            return None
        position, account = saved
        for what, same in (
            ("backbone weights", account.weights_sha256 == self._account.weights_sha256),
            ("images", account.data_fingerprint == self._account.data_fingerprint),
        ):
            if not same:
                raise TpprError(
                    f"The run in '{self._folder.path}' began with other {what}, so it cannot go "
                    "on. Restore them, or choose another --out."
                )
        logger.info("Resuming after %d finished tasks.", account.tasks_done)
        self._account = account
        return position

    def _cost(self, task: Task) -> float:
        train, test = self._scenario.sizes(task)
        return self._server.cost(task, train) + test

    def _learn(self, task: Task, start: Position, meter: Meter) -> Position:
        account, server = self._account, self._server
        shards = self._scenario.shards(task, self._backbone.device)
        if start.briefing is None:
            account.tasks.append(_describe(task, shards))
        record = account.tasks[task.index]
        site = find_method(self._config.general.method).site
        make_site = partial(site, self._config.method, Common(self._backbone, server.seed))
        transport = InProcessTransport(make_site, task, shards, account.traffic)

        title, rounds = f"Task {task.index + 1}/{len(self._scenario.tasks)}", server.rounds(task)
        meter.begin(f"{title}, preparing")
        for position in learn_task(server, transport, task, start):
            for name, value in position.notes.items():
                record.log.setdefault(name, []).append(value)
            if position.briefing is None:
                meter.begin(f"{title}, evaluating")
                self._evaluate(task, position.state, record)
                account.tasks_done += 1
                logger.info("%s: %.1f %% on %d classes.", title, record.accuracy, task.classes)
            else:
                meter.begin(f"{title}, round {min(position.rounds_done + 1, rounds)}/{rounds}")
            self._count_time()
            self._folder.checkpoint.save(position, account)
        return position

    def _evaluate(self, task: Task, state: Record, record: TaskResult) -> None:
        classifier = self._server.classifier(state)
        predicted, labels = [], []
        for earlier in self._scenario.tasks[: task.index + 1]:
            test = self._scenario.test_images(earlier)
            features = self._backbone.features(test.images, classifier.prompts)
            predicted.append(classifier.logits(features).argmax(1).cpu())
            labels.append(test.labels)
        record.accuracy_by_task = list(map(metrics.accuracy, predicted, labels))
        record.accuracy = metrics.accuracy(torch.cat(predicted), torch.cat(labels))
        self._account.confusion = metrics.confusion(torch.cat(predicted), torch.cat(labels))

    def _count_time(self) -> None:
        before, self._clock = self._clock, time.monotonic()
        self._account.seconds += self._clock - before

    def _save_model(self, state: Record) -> None:
        card = ModelCard(
            backbone=BackboneCard.of(self._backbone),
            preprocessing=Preprocessing.of(self._backbone),
            method=self._config.general.method,
            seed=self._server.seed,
            settings=self._config.method.model_dump(),
            tasks=[
                TaskCard(
                    classes=task.classes,
                    images=dict(
                        zip(
                            task.classes, map(sum, zip(*task.site_images, strict=True)), strict=True
                        )
                    ),
                )
                for task in self._account.tasks
            ],
        )
        classifier = self._server.classifier(state).to_tensors()
        save_model(
            self._folder.model, card, {"classifier": classifier, "state": state.to_tensors()}
        )

    def _results(self, state: Record) -> Results:
        self._count_time()
        account, traffic = self._account, self._account.traffic
        matrix = [task.accuracy_by_task for task in account.tasks]
        prompts, total = self._server.trainable_parameters(state)
        return Results(
            method=self._config.general.method,
            final_accuracy=account.tasks[-1].accuracy,
            mean_accuracy=fmean(task.accuracy for task in account.tasks),
            forgetting=metrics.forgetting(matrix),
            accuracy_matrix=matrix,
            bytes_up=traffic.up.total(),
            bytes_down=traffic.down.total(),
            trainable_parameters={"prompts": prompts, "total": total},
            seconds=round(account.seconds, 2),
            traffic={
                "up": dict(sorted(traffic.up.items())),
                "down": dict(sorted(traffic.down.items())),
            },
            tasks=account.tasks,
            confusion=account.confusion,
            skipped_images=list(map(str, self._skipped)),
            weights_sha256=account.weights_sha256,
            data_fingerprint=account.data_fingerprint,
            device=self._backbone.device.type,
            versions={name: version(name) for name in _LIBRARIES},
        )


def _describe(task: Task, shards: list[Shard]) -> TaskResult:
    counts = [shard.data.labels.bincount(minlength=task.classes)[task.known :] for shard in shards]
    return TaskResult(
        classes=list(task.class_names[task.known :]), site_images=torch.stack(counts).tolist()
    )
