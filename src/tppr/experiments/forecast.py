"""How long a run or a lesson will take here, from its counts of images and a short trial."""

import logging
import math
import time
from collections import Counter
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from tppr.assembly import Federation
from tppr.data.catalogue import Catalogue
from tppr.encoders.encoder import BODY, Encoder
from tppr.experiments.scenario import plan_tasks
from tppr.federation.task import Task
from tppr.flops import in_words
from tppr.network import ModelSettings, network_on
from tppr.seeding import torch_stream
from tppr.settings_files import flatten

logger = logging.getLogger(__name__)

# A run that is over within so many trials is not worth timing.
_TRIALS_WORTH_A_FORECAST = 50
_MOST_TRIALS, _SHARE_FOR_TRIALS = 7, 0.04
# Training passes are seldom as full as the trial's, and heads and optimisers add to them.
_SLOWER_IN_TRAINING = 1.2
# Leaves room for the work around the passes.
_SHORT_SECONDS = 40
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


@dataclass(frozen=True)
class Forecast:
    seconds: float
    flops: float
    """Of the encoder's passes while learning."""
    place: str

    def __str__(self) -> str:
        return (
            f"Expected time for the whole run on this {self.place}: about {roughly(self.seconds)}. "
            f"Learning takes about {in_words(self.flops)}."
        )


def forecast_of(federation: Federation, catalogue: Catalogue) -> Forecast:
    server, backbone, settings = federation.server, federation.backbone, federation.config.general
    sizes = _sizes(federation, catalogue)
    seconds = _seconds_for(_passes(federation, sizes), backbone, _trains(federation))
    seconds += sum(server.other_seconds(task, settings.clients) for task, _, _ in sizes)
    flops = sum(server.flops(task, images) for task, images, _ in sizes)
    return Forecast(seconds, flops, _place(backbone))


def announce_time(federation: Federation, catalogue: Catalogue) -> None:
    passes = _passes(federation, _sizes(federation, catalogue))
    if passes >= _TRIALS_WORTH_A_FORECAST * 2 * federation.backbone.images_per_pass:
        logger.info("%s", forecast_of(federation, catalogue))


def _sizes(federation: Federation, catalogue: Catalogue) -> list[tuple[Task, int, int]]:
    """Each task with its training images, and the test images that are encoded after it."""
    order, tasks = plan_tasks(catalogue.class_names, federation.config.general)
    train, test = (Counter(e.label for e in split) for split in (catalogue.train, catalogue.test))
    return [
        (
            task,
            sum(train[label] for label in order[task.known : task.classes]),
            sum(test[label] for label in order[first_scored_anew(federation, task) : task.classes]),
        )
        for task in tasks
    ]


def _passes(federation: Federation, sizes: list[tuple[Task, int, int]]) -> float:
    cost, to_classify = federation.server.cost, federation.server.passes_to_classify
    return sum(cost(task, train) + test * to_classify(task) for task, train, test in sizes)


def announce_lesson_time(federation: Federation, task: Task, images: int, sites: int) -> None:
    server, backbone = federation.server, federation.backbone
    seconds = _seconds_for(server.cost(task, images), backbone, _trains(federation))
    seconds += server.other_seconds(task, sites)
    span = "under a minute" if seconds < _SHORT_SECONDS else f"about {roughly(seconds)}"
    logger.info("Expected time for the lesson on this %s: %s.", _place(backbone), span)


def _place(backbone: Encoder) -> str:
    return "processor" if backbone.device.type == "cpu" else "GPU"


def first_scored_anew(federation: Federation, task: Task) -> int:
    """The first class whose test images pass through the backbone after `task`.

    Where nothing trains, the known classes' features come from the cache.
    """
    return task.known if federation.config.general.cache and not _trains(federation) else 0


def _trains(federation: Federation) -> bool:
    untrained, settings = federation.method.without_training, flatten(federation.config.as_table())
    return untrained is None or not untrained.items() <= settings.items()


def roughly(seconds: float) -> str:
    unit, size = next((own for own in _UNITS if seconds >= 2 * own[1]), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def _seconds_for(passes: float, backbone: Encoder, trains: bool) -> float:
    """`passes` are in the unit of `Server.cost`. The first trial only warms the device up.

    One trial can take twice the usual time, so long work gets the median of several. A trial with
    gradients would be the peak of memory in a run that has none.
    """
    stream = torch_stream("forecast")
    weights = {BODY: backbone.no_prompts}
    if trains:
        weights = network_on(backbone, ModelSettings()).adapter.new_weights(stream)
    body = weights[BODY].requires_grad_(trains)
    images = torch.rand(backbone.images_per_pass, 3, 8, 8, generator=stream)

    def trial(images: Tensor) -> float:
        started = time.monotonic()
        (features,) = backbone.training_features([[backbone.prepare(images)]], [weights])
        outcome = torch.autograd.grad(features.square().sum(), body)[0] if trains else features
        outcome.cpu()
        return time.monotonic() - started

    trial(images[:2])
    length_in_trials = passes / ((1 + trains) * len(images))
    count = min(_MOST_TRIALS, math.ceil(length_in_trials * _SHARE_FOR_TRIALS)) | 1
    seconds = length_in_trials * median(trial(images) for _ in range(count))
    return seconds * _SLOWER_IN_TRAINING if trains else seconds
