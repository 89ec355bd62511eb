"""A site's local training, for any method whose sites train by gradient steps."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Protocol

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from tppr.core.devices import can_fuse, upload
from tppr.core.records import Record, Tensors
from tppr.core.seeding import torch_stream
from tppr.core.settings import Section, whole_as_int
from tppr.data.transforms import Augmentation, augment
from tppr.federated.averaging import TRAIN, Train, Update
from tppr.federated.roles import Answer, Site
from tppr.federated.task import Shard
from tppr.nn.adapters.adapter import Optimizer, trainable
from tppr.nn.encoders.encoder import PARAMS
from tppr.nn.heads.trained import HEAD

# Counted for a class that a site lacks: small, so the site neither trains it nor trains against it.
_ABSENT_COUNT = 0.01

Rates = dict[str, tuple[Optimizer, float]]
"""The optimiser and learning rate of each weight."""


class TrainSettings(Section):
    # A whole number stays one: a stopped lesson is found again by a hash of its settings.
    epochs: Annotated[float, Field(gt=0), AfterValidator(whole_as_int)] = 1
    """Passes over a site's images in a round. A fraction takes a new random share each time."""
    batch: int = Field(default=16, ge=1, le=4096)
    """Most real images in a step."""
    min_steps: int = Field(default=1, ge=1)
    """A site with few images takes smaller batches, so as to make this many steps in a pass."""
    prompt_optimizer: Optimizer = "adam"
    """Fresh in every round."""
    prompt_lr: float = Field(default=0.003, ge=0)
    """Learning rate of the prompts, or of another adapter."""
    later_prompt_scale: float = Field(default=1.0, ge=0)
    """Multiplies `prompt_lr` from the second task on."""
    head_optimizer: Optimizer = "sgd"
    """Fresh in every round."""
    head_lr: float = Field(default=0.01, ge=0)
    """Learning rate of the head."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """For SGD."""
    adam_momentum: float = Field(default=0.9, ge=0, lt=1)
    """Adam's β₁. In a short round, a large one lets the first batches outweigh the last."""
    schedule: Literal["constant", "cosine", "steps", "exponential"] = "constant"
    """Of all learning rates over a task's rounds. "steps" divides by ten after a half and after
    three quarters of them, "exponential" by ten over all of them."""
    cosine_floor: float = Field(default=0.0, ge=0, le=1)
    """The share of the rates at which "cosine" ends."""
    correct_skew: bool = True
    """Add the log of a site's own class frequencies to its logits, so that they are not learned."""
    weighted_average: bool = True
    """Weigh sites by their number of images. LANDER's code weighs them equally."""
    augment: Augmentation = Augmentation()

    def pass_shares(self) -> Iterator[float]:
        """How much of each pass a round makes: 2.5 epochs are 1, 1 and 0.5."""
        return (min(1, self.epochs - done) for done in range(math.ceil(self.epochs)))

    def rate_share(self, round_index: int, rounds: int) -> float:
        done = round_index / rounds
        return {
            "constant": 1.0,
            "cosine": 1 - (1 - self.cosine_floor) * (1 - math.cos(math.pi * done)) / 2,
            "steps": 0.1 ** ((done >= 0.5) + (done >= 0.75)),
            "exponential": 0.1**done,
        }[self.schedule]


@dataclass(frozen=True)
class Batch:
    inputs: Tensor
    """Prepared images: the real ones, then the replayed ones."""
    labels: Tensor
    """Of the real images."""
    log_prior: Tensor
    """(classes,): to add to the real images' logits."""
    shard: Shard
    rows: Tensor
    """Where the real images are in the shard."""
    replayed: Tensor | None = None
    """Where the replayed images are in the method's pool."""
    apart: bool = False
    """Whether BatchNorm sees the real and the replayed images apart."""


def even_batches(order: Tensor, steps: int, share: float) -> Sequence[Tensor]:
    """The first `share` of a pass. A last batch of one image would step as far as a full one."""
    return order.tensor_split(steps)[: max(1, round(share * steps))]


def log_frequencies(counts: Tensor) -> Tensor:
    return ((counts + _ABSENT_COUNT) / counts.sum()).log()


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one step, and return the loss without its graph."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@dataclass(eq=False)
class _Trainee:
    """One site in the middle of its round."""

    weights: Tensors
    optimizers: list[torch.optim.Optimizer]
    shard: Shard
    batch: Batch
    later_batches: Iterator[Batch]
    losses: list[Tensor] = field(default_factory=list)


class _TrainsInRounds(Protocol):
    @property
    def rounds(self) -> int: ...
    @property
    def train(self) -> TrainSettings: ...


class TrainingSite(Site):
    """Subclasses give the loss, and may change the batches, the params read, or the steps taken."""

    settings: _TrainsInRounds  # type: ignore[assignment]  # a Section with these two fields

    @abstractmethod
    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor: ...

    @cached_property
    def current_labels(self) -> Tensor:
        return torch.tensor(self.task.current, device=self.backbone.device)

    def answers(self) -> dict[str, Answer]:
        return {TRAIN: self.respond}

    def starting_weights(self, request: Train, shard: Shard) -> Tensors:
        return request.weights

    def params(self, weights: Tensors) -> Tensor:
        """What the forward pass reads."""
        return weights[PARAMS]

    def groups(self, batch: Batch) -> Sequence[Tensor]:
        """The inputs, cut into the parts that BatchNorm sees apart."""
        return batch.inputs.tensor_split([len(batch.labels)]) if batch.apart else [batch.inputs]

    def features(self, batches: Sequence[Batch], weights: Sequence[Tensors]) -> Sequence[Tensor]:
        """What `loss` gets, for each of the sites that share this step."""
        read = [of_site | {PARAMS: self.params(of_site)} for of_site in weights]
        return self.backbone.training_features(list(map(self.groups, batches)), read)

    def reply(self, request: Train, shard: Shard, trained: Tensors, loss: Tensor) -> Record:
        return self.update(request.weights, shard, trained, loss)

    def update(self, start: Tensors, shard: Shard, trained: Tensors, loss: Tensor) -> Update:
        share = len(shard.data) if self.settings.train.weighted_average else 1
        return Update.of(start, trained, loss, share)

    def constrain(self, weights: Tensors, start: Tensors) -> Tensors | None:
        """After each step of a round that began at `start`: change weights, or return new ones."""
        return None

    def optimizers(self) -> Rates:
        train = self.settings.train
        scale = train.later_prompt_scale if self.task.index else 1.0
        return {
            PARAMS: (train.prompt_optimizer, scale * train.prompt_lr),
            HEAD: (train.head_optimizer, train.head_lr),
        }

    def log_prior(self, labels: Tensor) -> Tensor:
        counts = torch.zeros(self.task.classes, device=labels.device)
        counts.index_add_(0, labels, torch.ones(len(labels), device=labels.device))
        return log_frequencies(counts) * self.settings.train.correct_skew

    def batches(self, shard: Shard, round_index: int) -> Iterator[Batch]:
        train = self.settings.train
        stream = torch_stream(self.seed, "train", self.task.index, round_index, shard.site)
        data, device = shard.data, self.backbone.device
        log_prior = self.log_prior(data.labels)
        steps = max(math.ceil(len(data) / train.batch), min(train.min_steps, len(data)))
        for share in train.pass_shares():
            order = upload(torch.randperm(len(data), generator=stream), device)
            for rows in even_batches(order, steps, share):
                inputs = self.backbone.prepare(augment(data.images[rows], train.augment, stream))
                yield Batch(inputs, data.labels[rows], log_prior, shard, rows)

    def respond(
        self, round_index: int, request: Train, shards: Sequence[Shard]
    ) -> Iterator[Record]:
        """Train as many sites at once as fill a pass; when one ends, the next steps in.

        The largest go first, so that none is left to finish alone.
        """
        self.round_index, self.request = round_index, request  # subclasses may read them
        largest_first = sorted(shards, key=lambda shard: len(shard.data), reverse=True)
        waiting = (self._begin(shard) for shard in largest_first)
        active: list[_Trainee] = []
        upcoming = next(waiting, None)
        while upcoming or active:
            while upcoming and (not active or self._fit_one_pass([*active, upcoming])):
                active.append(upcoming)
                upcoming = next(waiting, None)
            self._step(active)
            for trainee in list(active):
                if batch := next(trainee.later_batches, None):
                    trainee.batch = batch
                else:
                    active.remove(trainee)
                    loss = torch.stack(trainee.losses).mean()
                    yield self.reply(request, trainee.shard, trainee.weights, loss)

    def _begin(self, shard: Shard) -> _Trainee:
        weights = trainable(self.starting_weights(self.request, shard))
        batches = self.batches(shard, self.round_index)
        optimizers = self.fresh_optimizers(weights, self.round_index)
        return _Trainee(weights, optimizers, shard, next(batches), batches)

    def _fit_one_pass(self, trainees: list[_Trainee]) -> bool:
        images = sum(len(trainee.batch.inputs) for trainee in trainees)
        return self.backbone.sites_share_passes and images <= self.backbone.images_per_pass

    def _step(self, trainees: list[_Trainee]) -> None:
        batches = [trainee.batch for trainee in trainees]
        weights = [trainee.weights for trainee in trainees]
        losses = list(map(self.loss, weights, self.features(batches, weights), batches))
        torch.autograd.backward(losses)
        for trainee, loss in zip(trainees, losses, strict=True):
            for optimizer in trainee.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self._constrain(trainee.weights)
            trainee.losses.append(loss.detach())

    @torch.no_grad()
    def _constrain(self, weights: Tensors) -> None:
        """The optimisers hold these very tensors, so any others are copied into them."""
        changed = dict(weights)
        changed |= self.constrain(changed, self.request.weights) or {}
        for name, tensor in changed.items():
            weights[name].copy_(tensor)

    def fresh_optimizers(self, weights: Tensors, round_index: int) -> list[torch.optim.Optimizer]:
        train = self.settings.train
        decay = train.rate_share(round_index, self.settings.rounds)
        groups: dict[Optimizer, list[dict[str, Any]]] = {"adam": [], "sgd": []}
        for name, (kind, rate) in self.optimizers().items():
            groups[kind].append({"params": [weights[name]], "lr": decay * rate})
        optimizers: list[torch.optim.Optimizer] = []
        if groups["adam"]:
            betas, fused = (train.adam_momentum, 0.999), can_fuse(self.backbone.device)
            optimizers.append(torch.optim.Adam(groups["adam"], betas=betas, fused=fused))
        if groups["sgd"]:
            optimizers.append(torch.optim.SGD(groups["sgd"], momentum=train.momentum))
        return optimizers
