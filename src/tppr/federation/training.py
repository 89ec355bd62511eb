"""A site's local training, for any method whose sites train prompts."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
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


class TrainingSite(Site):
    """Subclasses give the loss, and may change the batches, the prompts read, or the steps taken.

    `settings` needs `train` and `rounds`.
    """

    @abstractmethod
    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor: ...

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
        # Twice the batch leaves room for replayed images.
        together = max(1, self.backbone.images_per_pass // (2 * self.settings.train.batch))
        for first in range(0, len(shards), together):
            yield from self._train(request.weights, shards[first : first + together], round_index)

    def _train(self, start: Tensors, shards: Sequence[Shard], round_index: int) -> Iterator[Update]:
        """Train the shards' sites in lockstep, with one backbone pass for all of them a step."""
        models = [{name: t.clone().requires_grad_() for name, t in start.items()} for _ in shards]
        optimizers = self.fresh_optimizers(models, round_index)
        losses: list[list[Tensor]] = [[] for _ in shards]
        for batches in zip_longest(*(self.batches(shard, round_index) for shard in shards)):
            # A site that has run out of batches gets no gradient, and optimisers pass it over.
            active = [(i, batch) for i, batch in enumerate(batches) if batch is not None]
            counts = [len(batch.inputs) for _, batch in active]
            features = self.backbone(
                torch.cat([batch.inputs for _, batch in active]),
                torch.stack([self.prompts(models[i]) for i, _ in active]),
                counts,
            )
            step_losses = [
                self.loss(models[i], own, batch)
                for (i, batch), own in zip(active, features.split(counts), strict=True)
            ]
            torch.autograd.backward(step_losses)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for (i, _), loss in zip(active, step_losses, strict=True):
                    self.constrain(models[i], start)
                    losses[i].append(loss.detach())
        for shard, model, own_losses in zip(shards, models, losses, strict=True):
            share = len(shard.data) if self.settings.train.weighted_average else 1
            yield Update.of(start, model, torch.stack(own_losses).mean(), share)

    def fresh_optimizers(
        self, models: list[Tensors], round_index: int
    ) -> list[torch.optim.Optimizer]:
        train: TrainSettings = self.settings.train
        decay = 1.0
        if train.schedule == "cosine":
            decay = (1 + math.cos(math.pi * round_index / self.settings.rounds)) / 2
        groups: dict[Optimizer, list[dict[str, Any]]] = {"adam": [], "sgd": []}
        for name, (kind, rate) in self.optimizers().items():
            groups[kind].append({"params": [model[name] for model in models], "lr": decay * rate})
        optimizers: list[torch.optim.Optimizer] = []
        if groups["adam"]:
            fused = self.backbone.device.type in ("cpu", "cuda")
            optimizers.append(torch.optim.Adam(groups["adam"], fused=fused))
        if groups["sgd"]:
            optimizers.append(torch.optim.SGD(groups["sgd"], momentum=train.momentum))
        return optimizers
