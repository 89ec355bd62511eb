"""How long the encoder's passes will take here, from a short trial."""

import logging
import math
import time
from statistics import median

import torch
from torch import Tensor

from tppr.core.seeding import torch_stream
from tppr.federated.task import Task
from tppr.model.assembly import Federation
from tppr.nn.encoders.encoder import PARAMS, Encoder
from tppr.nn.network import ModelSettings, network_on

logger = logging.getLogger(__name__)

_MOST_TRIALS, _SHARE_FOR_TRIALS = 7, 0.04
# Training passes are seldom as full as the trial's, and heads and optimisers add to them.
_SLOWER_IN_TRAINING = 1.2
# Leaves room for the work around the passes.
_SHORT_SECONDS = 40
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def announce_lesson_time(federation: Federation, task: Task, images: int, sites: int) -> None:
    server, encoder = federation.server, federation.encoder
    model = federation.statistics_model
    passes = server.cost(task, images) + images * bool(model and model.trains)
    seconds = seconds_for(passes, encoder, is_training(federation))
    seconds += server.other_seconds(task, sites)
    span = "under a minute" if seconds < _SHORT_SECONDS else f"about {roughly(seconds)}"
    logger.info("Expected time for the lesson on this %s: %s.", device_name(encoder), span)


def device_name(encoder: Encoder) -> str:
    return "processor" if encoder.device.type == "cpu" else "GPU"


def is_training(federation: Federation) -> bool:
    rounds: int = getattr(federation.config.method, "rounds", 1)
    return federation.statistics_model is None and rounds > 0


def roughly(seconds: float) -> str:
    unit, size = next((pair for pair in _UNITS if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{float(f'{seconds / size:.2g}'):,g} {unit}"


def seconds_for(passes: float, encoder: Encoder, trains: bool) -> float:
    """`passes` are in the unit of `Server.cost`. The first trial only warms the device up.

    One trial can take twice the usual time, so long work gets the median of several. A trial with
    gradients would be the peak of memory in a run that has none.
    """
    stream = torch_stream("forecast")
    weights = {PARAMS: encoder.no_prompts}
    if trains:
        weights = network_on(encoder, ModelSettings()).adapter.new_weights(stream)
    params = weights[PARAMS].requires_grad_(trains)
    images = torch.rand(encoder.images_per_pass, 3, 8, 8, generator=stream)

    def trial(images: Tensor) -> float:
        started = time.monotonic()
        (features,) = encoder.training_features([[encoder.prepare(images)]], [weights])
        outcome = torch.autograd.grad(features.square().sum(), params)[0] if trains else features
        outcome.cpu()
        return time.monotonic() - started

    trial(images[:2])
    length_in_trials = passes / ((1 + trains) * len(images))
    count = min(_MOST_TRIALS, math.ceil(length_in_trials * _SHARE_FOR_TRIALS)) | 1
    seconds = length_in_trials * median(trial(images) for _ in range(count))
    return seconds * _SLOWER_IN_TRAINING if trains else seconds
