"""The two models that sites train: prompts and a cosine head on a ViT, or a whole ResNet.

A method that is written against `Network` runs on both.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.adapters import prompts as prompted
from tppr.adapters.prompts import HEAD, ModelSettings
from tppr.encoders.encoder import BODY, RUNNING, Encoder
from tppr.encoders.resnet import NormInput, ResNet18
from tppr.encoders.vit import PromptedViT
from tppr.heads.classifier import Classifier, directions
from tppr.records import Tensors


@dataclass(frozen=True)
class Network(ABC):
    """Holds all that is fixed. The weights are passed in."""

    backbone: Encoder
    settings: ModelSettings
    whitening: Tensor

    @abstractmethod
    def new_body(self, stream: torch.Generator) -> Tensors: ...

    @abstractmethod
    def new_rows(self, count: int, stream: torch.Generator) -> Tensor:
        """Of the head."""

    def fitted_to(self, weights: Tensors, stream: torch.Generator) -> Self:
        """With the whitening that suits these first weights."""
        return self

    def body(self, weights: Tensors) -> Tensor:
        """What the backbone reads outside training."""
        return weights[BODY]

    def observe(self, inputs: Tensor, body: Tensor) -> tuple[Tensor, list[NormInput]]:
        """Features as outside training, and what each BatchNorm saw."""
        return self.backbone(inputs, body), []

    @abstractmethod
    def embed(self, features: Tensor) -> Tensor:
        """What the head reads."""

    @property
    def gain(self) -> float:
        """Brings the entries of an embedding to a size of about 1."""
        return 1.0

    @abstractmethod
    def logits(self, embedded: Tensor, rows: Tensor) -> Tensor: ...

    def with_background(self, logits: Tensor) -> Tensor:
        return logits

    def task_loss(
        self, embedded: Tensor, rows: Tensor, targets: Tensor, prior: Tensor, rivals: Tensor
    ) -> Tensor:
        """Cross-entropy among `rows`, with `prior` added to their logits.

        They must also beat the logits `rivals`, of which there may be none.
        """
        logits = self.logits(embedded, rows) + prior
        return F.cross_entropy(torch.cat([logits, rivals], dim=1), targets)

    @abstractmethod
    def classifier(self, weights: Tensors) -> Classifier: ...


class PromptedNetwork(Network):
    backbone: PromptedViT

    def new_body(self, stream: torch.Generator) -> Tensors:
        return {BODY: prompted.initial_prompts(self.backbone, self.settings.prompts, stream)}

    def new_rows(self, count: int, stream: torch.Generator) -> Tensor:
        return prompted.new_rows(count, self.backbone, stream)

    def fitted_to(self, weights: Tensors, stream: torch.Generator) -> Self:
        whitening = prompted.estimate_whitening(self.backbone, weights[BODY], self.settings, stream)
        return replace(self, whitening=whitening)

    def embed(self, features: Tensor) -> Tensor:
        return directions(features, self.whitening)

    @property
    def gain(self) -> float:
        return math.sqrt(self.backbone.width)

    def logits(self, embedded: Tensor, rows: Tensor) -> Tensor:
        return prompted.cosine_logits(embedded, rows, self.settings.logit_scale)

    def with_background(self, logits: Tensor) -> Tensor:
        return prompted.with_background(logits, self.settings.background, self.settings.logit_scale)

    def task_loss(
        self, embedded: Tensor, rows: Tensor, targets: Tensor, prior: Tensor, rivals: Tensor
    ) -> Tensor:
        """Only the head plays against the rivals and the background class. The prompts would beat
        them by shifting every image, old ones too, towards this task's rows."""
        for_head = super().task_loss(
            embedded.detach(), rows, targets, prior, self.with_background(rivals)
        )
        return for_head + super().task_loss(embedded, rows.detach(), targets, prior, rivals[:, :0])

    def classifier(self, weights: Tensors) -> Classifier:
        weight = self.settings.logit_scale * F.normalize(weights[HEAD])
        lift, bias = weight.new_zeros(0), weight.new_zeros(len(weight))
        return Classifier(weights[BODY], self.whitening, lift, weight, bias)


class ScratchNetwork(Network):
    """The head is linear, as published. A row's last entry is its bias."""

    backbone: ResNet18

    def new_body(self, stream: torch.Generator) -> Tensors:
        return self.backbone.new_weights(stream)

    def new_rows(self, count: int, stream: torch.Generator) -> Tensor:
        return new_affine(count, self.backbone.width, stream).to(self.backbone.device)

    def body(self, weights: Tensors) -> Tensor:
        return torch.cat([weights[BODY], weights[RUNNING]])

    def observe(self, inputs: Tensor, body: Tensor) -> tuple[Tensor, list[NormInput]]:
        seen: list[NormInput] = []
        return self.backbone(inputs, body, seen=seen), seen

    def embed(self, features: Tensor) -> Tensor:
        return features

    def logits(self, embedded: Tensor, rows: Tensor) -> Tensor:
        return affine(embedded, rows)

    def classifier(self, weights: Tensors) -> Classifier:
        rows, none = weights[HEAD], weights[HEAD].new_zeros(0)
        return Classifier(
            self.body(weights), none, none, rows[:, :-1], rows[:, -1], unit=torch.tensor(False)
        )


@dataclass(frozen=True)
class Teacher:
    """A network with fixed weights."""

    network: Network
    weights: Tensors

    @cached_property
    def body(self) -> Tensor:
        return self.network.body(self.weights)

    def logits(self, features: Tensor) -> Tensor:
        return self.network.logits(self.network.embed(features), self.weights[HEAD])

    def classify(self, inputs: Tensor) -> Tensor:
        """Logits of prepared inputs."""
        return self.logits(self.network.backbone(inputs, self.body))


def network_on(
    backbone: Encoder, settings: ModelSettings, whitening: Tensor | None = None
) -> Network:
    kind = ScratchNetwork if isinstance(backbone, ResNet18) else PromptedNetwork
    none = torch.zeros(0, device=backbone.device)
    return kind(backbone, settings, none if whitening is None else whitening)


def new_affine(outputs: int, inputs: int, stream: torch.Generator) -> Tensor:
    """A linear layer as PyTorch draws it, with the bias as the last column."""
    return (2 * torch.rand(outputs, inputs + 1, generator=stream) - 1) / math.sqrt(inputs)


def affine(inputs: Tensor, layer: Tensor) -> Tensor:
    return F.linear(inputs, layer[:, :-1], layer[:, -1])
