"""A site's local training, for any method whose sites train prompts."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from tppr.data.transforms import Augmentation, augment
from tppr.devices import upload
from tppr.federation.averaging import Update
from tppr.federation.roles import Shard, Site
from tppr.models.prompted import HEAD, PROMPTS
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.settings import Section

Optimizer = Literal["adam", "sgd"]

# Counted for a class that a site lacks: small, so the site neither trains it nor trains against it.
_ABSENT_COUNT = 0.01


class TrainSettings(Section):
    epochs: int = Field(default=1, ge=1)
    """Passes over a site's images in a round."""
    batch: int = Field(default=16, ge=1, le=4096)
    """Most real images in a step."""
    prompt_optimizer: Optimizer = "adam"
    """Fresh in every round."""
    prompt_lr: float = Field(default=0.003, ge=0)
    """Learning rate of the prompts."""
    later_prompt_scale: float = Field(default=1.0, ge=0)
    """Multiplies `prompt_lr` from the second task on."""
    head_optimizer: Optimizer = "sgd"
    """Fresh in every round."""
    head_lr: float = Field(default=0.01, ge=0)
    """Learning rate of the head."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """For SGD."""
    schedule: Literal["constant", "cosine"] = "constant"
    """Of all learning rates over a task's rounds."""
    correct_skew: bool = True
    """Add the log of a site's own class frequencies to its logits, so that they are not learned."""
    weighted_average: bool = True
    """Weigh sites by their number of images. LANDER's code weighs them equally."""
    augment: Augmentation = Augmentation()


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """Prepared images: the real ones, then the replayed ones."""
    labels: Tensor
    """Of the real images."""
    log_prior: Tensor
    """(classes,): to add to the real images' logits."""
    site: int
    rows: Tensor
    """Where the real images are in the site's shard."""
    replayed: Tensor | None = None
    """Where the replayed images are in the method's pool."""


@dataclass(eq=False)
class _Trainee:
    """One site in the middle of its round."""

    weights: Tensors
    optimizers: list[torch.optim.Optimizer]
    share: int
    batch: Batch
    later_batches: Iterator[Batch]
    losses: list[Tensor] = field(default_factory=list)


class TrainingSite(Site):
    """Subclasses give the loss, and may change the batches, the prompts read, or the steps taken.

    `settings` needs `train` and `rounds`.
    """

    @abstractmethod
    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor: ...

    @cached_property
    def current_labels(self) -> Tensor:
        return torch.tensor(self.task.current, device=self.backbone.device)

    def prompts(self, weights: Tensors) -> Tensor:
        """The prompts that the forward pass reads."""
        return weights[PROMPTS]

    def constrain(self, weights: Tensors, start: Tensors) -> None:
        """Correct the weights in place after each step of a round that began at `start`."""

    def optimizers(self) -> dict[str, tuple[Optimizer, float]]:
        """The optimiser and learning rate of each weight."""
        train: TrainSettings = self.settings.train
        scale = train.later_prompt_scale if self.task.index else 1.0
        return {
            PROMPTS: (train.prompt_optimizer, scale * train.prompt_lr),
            HEAD: (train.head_optimizer, train.head_lr),
        }

    def batches(self, shard: Shard, round_index: int) -> Iterator[Batch]:
        train: TrainSettings = self.settings.train
        stream = torch_stream(self.seed, "train", self.task.index, round_index, shard.site)
        data, device = shard.data, self.backbone.device
        counts = torch.full((self.task.classes,), _ABSENT_COUNT, device=device)
        counts.index_add_(0, data.labels, torch.ones(len(data), device=device))
        log_prior = (counts / len(data)).log() * train.correct_skew
        for _ in range(train.epochs):
            order = upload(torch.randperm(len(data), generator=stream), device)
            # Even batches: a last one of a single image would take as large a step as the rest.
            for rows in order.tensor_split(math.ceil(len(data) / train.batch)):
                inputs = self.backbone.prepare(augment(data.images[rows], train.augment, stream))
                yield Batch(inputs, data.labels[rows], log_prior, shard.site, rows)

    def respond(self, round_index: int, request: Any, shards: Sequence[Shard]) -> Iterator[Record]:
        """Train as many sites at once as fill a backbone pass; when one ends, the next steps in.

        The largest go first, so that none is left to finish alone.
        """
        largest_first = sorted(shards, key=lambda shard: len(shard.data), reverse=True)
        waiting = (self._begin(shard, request.weights, round_index) for shard in largest_first)
        active: list[_Trainee] = []
        upcoming = next(waiting, None)
        while upcoming or active:
            while upcoming and (not active or self._fit_one_pass([*active, upcoming])):
                active.append(upcoming)
                upcoming = next(waiting, None)
            self._step(active, request.weights)
            for trainee in list(active):
                if batch := next(trainee.later_batches, None):
                    trainee.batch = batch
                else:
                    active.remove(trainee)
                    loss = torch.stack(trainee.losses).mean()
                    yield Update.of(request.weights, trainee.weights, loss, trainee.share)

    def _begin(self, shard: Shard, start: Tensors, round_index: int) -> _Trainee:
        weights = {name: tensor.clone().requires_grad_() for name, tensor in start.items()}
        share = len(shard.data) if self.settings.train.weighted_average else 1
        batches = self.batches(shard, round_index)
        optimizers = self.fresh_optimizers(weights, round_index)
        return _Trainee(weights, optimizers, share, next(batches), batches)

    def _fit_one_pass(self, trainees: list[_Trainee]) -> bool:
        return sum(len(t.batch.inputs) for t in trainees) <= self.backbone.images_per_pass

    def _step(self, trainees: list[_Trainee], start: Tensors) -> None:
        counts = [len(trainee.batch.inputs) for trainee in trainees]
        features = self.backbone(
            torch.cat([trainee.batch.inputs for trainee in trainees]),
            torch.stack([self.prompts(trainee.weights) for trainee in trainees]),
            counts,
        )
        losses = [
            self.loss(trainee.weights, own, trainee.batch)
            for trainee, own in zip(trainees, features.split(counts), strict=True)
        ]
        torch.autograd.backward(losses)
        for trainee, loss in zip(trainees, losses, strict=True):
            for optimizer in trainee.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                self.constrain(trainee.weights, start)
            trainee.losses.append(loss.detach())

    def fresh_optimizers(self, weights: Tensors, round_index: int) -> list[torch.optim.Optimizer]:
        train: TrainSettings = self.settings.train
        decay = 1.0
        if train.schedule == "cosine":
            decay = (1 + math.cos(math.pi * round_index / self.settings.rounds)) / 2
        groups: dict[Optimizer, list[dict[str, Any]]] = {"adam": [], "sgd": []}
        for name, (kind, rate) in self.optimizers().items():
            groups[kind].append({"params": [weights[name]], "lr": decay * rate})
        optimizers: list[torch.optim.Optimizer] = []
        if groups["adam"]:
            fused = self.backbone.device.type in ("cpu", "cuda")
            optimizers.append(torch.optim.Adam(groups["adam"], fused=fused))
        if groups["sgd"]:
            optimizers.append(torch.optim.SGD(groups["sgd"], momentum=train.momentum))
        return optimizers
