"""Take a federation through a scenario's tasks, scoring and checkpointing as it goes."""

import logging
import time
from collections import Counter
from functools import partial
from importlib.metadata import version
from statistics import fmean

import torch
from pydantic import Field
from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.flops import Tally, counting
from tppr.core.progress import Listener, Meter
from tppr.core.records import Record
from tppr.data.dataset import Dataset
from tppr.experiments.forecast import Forecast
from tppr.experiments.scenario import Scenario, evenly
from tppr.federated.history import History
from tppr.federated.loop import learn_task
from tppr.federated.task import Shard, Task
from tppr.federated.transport import Traffic
from tppr.model.assembly import Federation
from tppr.statistics.calibration import CalibrationSums
from tppr.storage.checkpoint import Position
from tppr.storage.documents import Document
from tppr.storage.model_folder import TaskCard, save_model
from tppr.storage.results import Results, TaskResult, best_accuracies
from tppr.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)

_LIBRARIES = ("tppr", "torch", "transformers", "numpy", "pillow")
_SHOWN_PER_CLASS = 4
_STUDENT_TEST_IMAGES = 400


class _Account(Document):
    """What a run has measured so far. It is checkpointed with the method's state."""

    weights_sha256: str
    data_fingerprint: str
    seconds: float = 0.0
    tally: Tally | None = None
    """None for a run that began before operations were counted."""
    traffic: Traffic = Field(default_factory=Traffic)
    tasks_done: int = 0
    tasks: list[TaskResult] = Field(default_factory=list)
    confusion: list[tuple[int, int, int]] = Field(default_factory=list)


class Simulation:
    def __init__(
        self, federation: Federation, dataset: Dataset, folder: RunFolder, started: float
    ) -> None:
        self._federation, self._dataset, self._folder = federation, dataset, folder
        self._server, self._encoder = federation.server, federation.encoder
        self._scenario = Scenario(dataset, federation.config.general)
        self._started = started
        model = federation.statistics_model
        if federation.config.general.cache and not (model and model.trains):  # patches are large
            federation.cache_features()
        self._account = _Account(
            weights_sha256=self._encoder.sha256,
            data_fingerprint=dataset.fingerprint(),
            tally=Tally(),
        )

    def finish(self, listener: Listener | None) -> Results:
        position = self._resume()
        tasks, done = self._scenario.tasks, self._account.tasks_done
        costs = Forecast(self._federation, self._dataset).passes
        spent = sum(costs[:done])
        if position and position.rounds_done:
            spent += costs[done] * position.rounds_done / self._count_rounds(tasks[done])
        meter = Meter(sum(costs), listener, spent, "Preparing the model")
        with (
            self._encoder.register_forward_hook(meter.count_passes),
            counting(self._account.tally),
        ):
            position = position or Position(self._server.initial_state())
            for task in tasks[done:]:
                position = self._learn(task, position, meter)
                ended = task.index + 1
                meter.begin(f"Task {ended}/{len(tasks)} done", sum(costs[:ended]))
        self._save_model(position.state)
        results = self._results(position.state)
        self._folder.write_results(results)
        return results

    def _resume(self) -> Position | None:
        account = self._folder.checkpoint.account(_Account)
        if account is None:
            return None
        same_images = account.data_fingerprint == self._account.data_fingerprint
        if not same_images or account.weights_sha256 != self._account.weights_sha256:
            raise TpprError(
                f"The run in '{self._folder.path}' began with other "
                f"{'encoder weights' if same_images else 'images'}, so it cannot go on. "
                "Restore them, or choose another --out."
            )
        logger.info("Resuming after %d finished tasks.", account.tasks_done)
        self._account, self._started = account, self._started - account.seconds
        return self._federation.resume(self._folder.checkpoint)

    def _count_rounds(self, task: Task) -> int:
        return sum(phase.rounds for phase in self._server.phases(task))

    def _learn(self, task: Task, start: Position, meter: Meter) -> Position:
        account, server = self._account, self._server
        shards = self._scenario.shards(task)
        if start.briefing is None:
            account.tasks.append(_describe(task, shards))
        record = account.tasks[task.index]
        transport = self._federation.transport(task, shards, account.traffic)
        title = f"Task {task.index + 1}/{len(self._scenario.tasks)}"
        rounds = self._count_rounds(task)
        meter.begin(f"{title}, preparing")
        for position in learn_task(server, transport, task, start):
            for name, value in position.notes.items():
                record.log.setdefault(name, []).append(value)
            if position.briefing is not None and position.rounds_done == 0:
                self._examine_replay(task, start.state, position, record)
            if position.briefing is None:
                meter.begin(f"{title}, evaluating")
                self._evaluate(task, position.state, record)
                account.tasks_done += 1
                if account.tally:
                    account.tally.repeatable.clear()
                logger.info("%s: %.1f %% on %d classes.", title, record.accuracy, task.classes)
            else:
                meter.begin(f"{title}, round {min(position.rounds_done + 1, rounds)}/{rounds}")
            account.seconds = time.monotonic() - self._started
            self._folder.checkpoint.save(position, account, self._federation.memories)
        return position

    @counting(None)
    def _evaluate(self, task: Task, state: Record, record: TaskResult) -> None:
        classifier = self._server.classifier(state)
        predicted, labels = [], []
        for earlier in self._scenario.tasks[: task.index + 1]:
            test = self._scenario.test_images(earlier)
            predicted.append(self._federation.logits(classifier, test.images).argmax(1))
            labels.append(test.labels)
        record.accuracy_by_task = list(map(_accuracy, predicted, labels))
        record.accuracy = _accuracy(torch.cat(predicted), torch.cat(labels))
        self._account.confusion = confusion(torch.cat(predicted), torch.cat(labels))

    @counting(None)
    def _examine_replay(
        self, task: Task, before: Record, opened: Position, record: TaskResult
    ) -> None:
        """Keep a few synthetic images of each class, by the teacher's choice; score the student."""
        assert opened.briefing is not None
        replay = self._server.replay(opened.state, opened.briefing)
        if replay is None:
            return
        images = evenly(replay.images, 2 * _SHOWN_PER_CLASS * task.known)
        labels = self._federation.logits(self._server.classifier(before), images).argmax(1)
        rows = torch.cat([(labels == c).nonzero()[:_SHOWN_PER_CLASS, 0] for c in labels.unique()])
        self._folder.write_synthetic(task.index + 1, images[rows], labels[rows])
        if replay.student is not None:
            test = self._scenario.known_test_images(task, _STUDENT_TEST_IMAGES)
            logits = replay.student.classify(partial(self._encoder.features, test.images))
            record.student_accuracy = _accuracy(logits.argmax(1).cpu(), test.labels)

    def _save_model(self, state: Record) -> None:
        tasks = []
        for task in self._account.tasks:
            counts = torch.tensor(task.site_images).sum(0).tolist()
            images = dict(zip(task.classes, counts, strict=True))
            tasks.append(TaskCard(classes=task.classes, images=images))
        history = History(self._dataset.train_digests.unique(), CalibrationSums.empty())
        classifier, stored = self._server.classifier(state), self._federation.stored(state)
        save_model(
            self._folder.model,
            self._federation.card(tasks),
            {"classifier": classifier, "state": stored, "history": history},
        )

    def _results(self, state: Record) -> Results:
        account, traffic = self._account, self._account.traffic
        matrix = [task.accuracy_by_task for task in account.tasks]
        prompts, total = self._server.trainable_parameters(state)
        return Results(
            method=self._federation.config.general.method,
            recipe=self._federation.config.recipe,
            final_accuracy=account.tasks[-1].accuracy,
            mean_accuracy=fmean(task.accuracy for task in account.tasks),
            forgetting=forgetting(matrix),
            accuracy_matrix=matrix,
            bytes_up=traffic.up.total(),
            bytes_down=traffic.down.total(),
            trainable_parameters={"prompts": prompts, "total": total},
            seconds=round(time.monotonic() - self._started, 2),
            flops=account.tally.flops if account.tally else None,
            traffic={way: dict(sorted(sizes.items())) for way, sizes in vars(traffic).items()},
            tasks=account.tasks,
            confusion=account.confusion,
            skipped_images=list(map(str, self._dataset.skipped)),
            weights_sha256=account.weights_sha256,
            data_fingerprint=account.data_fingerprint,
            device=self._encoder.device.type,
            versions={name: version(name) for name in _LIBRARIES},
        )


def _describe(task: Task, shards: list[Shard]) -> TaskResult:
    if empty := [shard.site + 1 for shard in shards if not len(shard.data)]:
        logger.warning(
            "In task %d, %d of the %d sites got no images and take no part: %s",
            *(task.index + 1, len(empty), len(shards), name_some(empty)),
        )
    counts = [shard.data.labels.bincount(minlength=task.classes)[task.known :] for shard in shards]
    return TaskResult(
        classes=list(task.class_names[task.known :]), site_images=torch.stack(counts).tolist()
    )


def _accuracy(predicted: Tensor, labels: Tensor) -> float:
    return 100 * int((predicted == labels).sum()) / len(labels)


def confusion(predicted: Tensor, labels: Tensor) -> list[tuple[int, int, int]]:
    """(true, predicted, count) for each pair that occurs."""
    pairs = Counter(zip(labels.tolist(), predicted.tolist(), strict=True))
    return sorted((*pair, count) for pair, count in pairs.items())


def forgetting(matrix: list[list[float]]) -> float | None:
    """The mean, over all tasks but the last, of the best accuracy on it less the final one."""
    lost = [best - final for best, final in zip(best_accuracies(matrix), matrix[-1], strict=True)]
    return fmean(lost[:-1]) if len(lost) > 1 else None
