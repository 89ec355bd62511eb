"""No prompts and no training: a discriminant solved from the sites' summed features.

Sums add exactly, so this is the classifier that pooled images would give, at any skew. The idea
is that of streaming LDA, RanPAC and Fed3R.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from tppr.encoders.vit import PromptedViT
from tppr.federation.roles import Method, Server, Shard, Site, Task
from tppr.heads.classifier import Classifier, directions, lifted
from tppr.heads.discriminant import discriminant
from tppr.heads.sums import Sums
from tppr.records import Record
from tppr.seeding import torch_stream
from tppr.settings import Section

_LIFTED_AT_ONCE = 4096


class StatisticsOptions(Section):
    shrinkage: float = Field(default=1.0, gt=0)
    """Pull of the covariance towards a sphere, in images for each feature dimension."""
    cosine: bool = False
    """Choose a class by the angle to its whitened mean, not by the distance. For many classes."""


class FrozenOptions(Section):
    random_features: int = Field(default=0, ge=0, le=16384)
    """Random ReLU features in place of the backbone's. M of them cost a site 4·M² bytes a task."""


class FrozenSettings(Section):
    statistics: StatisticsOptions = StatisticsOptions()
    frozen: FrozenOptions = FrozenOptions()


@dataclass(frozen=True)
class FrozenState(Record):
    sums: Sums


def random_lift(settings: FrozenSettings, backbone: PromptedViT, seed: int) -> Tensor:
    """Each party draws the same matrix, so it never travels. Unit features stay about unit."""
    count = settings.frozen.random_features
    lift = torch.randn(backbone.width, count, generator=torch_stream(seed, "random features"))
    return (lift * math.sqrt(2 / max(count, 1))).to(backbone.device)


def solve_head(sums: Sums, options: StatisticsOptions, prompts: Tensor, lift: Tensor) -> Classifier:
    prior_images = options.shrinkage * sums.class_sums.shape[1]
    weight, bias = discriminant(sums, prior_images, options.cosine)
    return Classifier(prompts, torch.zeros(0), lift, weight, bias).to(prompts.device)


class FrozenServer(Server):
    settings: FrozenSettings
    backbone: PromptedViT
    state_type = FrozenState
    briefing_type = Record

    def initial_state(self) -> FrozenState:
        return FrozenState(Sums.empty(self.settings.frozen.random_features or self.backbone.width))

    def open_task(self, state: FrozenState, task: Task) -> tuple[FrozenState, Record]:
        return state, Record()

    def rounds(self, task: Task) -> int:
        return 1

    def request(self, state: FrozenState, task: Task, round_index: int) -> Record:
        return Record()

    def blank_reply(self, state: FrozenState, task: Task, round_index: int) -> Sums:
        return Sums.empty(state.sums.class_sums.shape[1], task.classes)

    def absorb(self, state: FrozenState, task: Task, round_index: int, total: Sums) -> FrozenState:
        return FrozenState(state.sums + total)

    def classifier(self, state: FrozenState) -> Classifier:
        lift = random_lift(self.settings, self.backbone, self.seed)
        return solve_head(state.sums, self.settings.statistics, self.backbone.no_prompts, lift)

    def trainable_parameters(self, state: FrozenState) -> tuple[int, int]:
        return 0, 0

    def cost(self, task: Task, images: int) -> float:
        return images


class FrozenSite(Site):
    settings: FrozenSettings
    backbone: PromptedViT

    def respond(self, round_index: int, request: Any, shards: Sequence[Shard]) -> Iterator[Sums]:
        lift = random_lift(self.settings, self.backbone, self.seed)
        for shard in shards:
            unit = directions(self.backbone.features(shard.data.images, self.backbone.no_prompts))
            parts = zip(
                unit.split(_LIFTED_AT_ONCE), shard.data.labels.split(_LIFTED_AT_ONCE), strict=True
            )
            each = (
                Sums.of(lifted(part, lift), labels, self.task.classes) for part, labels in parts
            )
            yield sum(each, next(each))


METHOD = Method(FrozenSettings, FrozenServer, FrozenSite, without_training={})
