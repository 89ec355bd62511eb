"""No prompts and no training: a discriminant solved from the sites' summed features.

Sums add exactly, so this is the classifier that pooled images would give, at any skew. The idea
is that of streaming LDA, RanPAC and Fed3R.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from tppr.encoders.encoder import Encoder
from tppr.encoders.kinds import Need
from tppr.encoders.readout import parse_readout, readout_as_tensor
from tppr.federation.roles import Method, Server, Shard, Site, Task
from tppr.heads.classifier import Classifier, directions, random_features
from tppr.heads.discriminant import StatisticsOptions, solved_head
from tppr.heads.sums import Sums
from tppr.records import Record
from tppr.seeding import torch_stream
from tppr.settings import Section

_SUMMED_AT_ONCE = 4096


def _tidy_readout(text: str) -> str:
    return ", ".join(map(str, parse_readout(text)))


class FrozenOptions(Section):
    random_features: int = Field(default=0, ge=0, le=16384)
    """Random ReLU features in place of the backbone's. M of them cost a site 4·M² bytes a task."""
    readout: Annotated[str, AfterValidator(_tidy_readout)] = ""
    """Depths to read side by side, such as "class 12, mean 6". Empty: the encoder's own output."""


class FrozenSettings(Section):
    statistics: StatisticsOptions = StatisticsOptions()
    frozen: FrozenOptions = FrozenOptions()


@dataclass(frozen=True)
class FrozenState(Record):
    sums: Sums


def random_projection(options: FrozenOptions, backbone: Encoder, seed: int) -> Tensor:
    """Each party draws the same matrix, so it never travels. Unit features stay about unit."""
    width, count = backbone.width_of(parse_readout(options.readout)), options.random_features
    matrix = torch.randn(width, count, generator=torch_stream(seed, "random features"))
    return (matrix * math.sqrt(2 / max(count, 1))).to(backbone.device)


class FrozenServer(Server):
    settings: FrozenSettings
    state_type = FrozenState
    briefing_type = Record

    def initial_state(self) -> FrozenState:
        options = self.settings.frozen
        width = self.backbone.width_of(parse_readout(options.readout))
        return FrozenState(Sums.empty(options.random_features or width))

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
        options = self.settings.frozen
        head = solved_head(state.sums, self.settings.statistics, self.backbone.no_prompts)
        return replace(
            head,
            random_projection=random_projection(options, self.backbone, self.seed),
            taps=readout_as_tensor(parse_readout(options.readout)),
        )

    def trainable_parameters(self, state: FrozenState) -> tuple[int, int]:
        return 0, 0

    def cost(self, task: Task, images: int) -> float:
        return images


class FrozenSite(Site):
    settings: FrozenSettings

    def respond(self, round_index: int, request: Any, shards: Sequence[Shard]) -> Iterator[Sums]:
        projection = random_projection(self.settings.frozen, self.backbone, self.seed)
        readout = parse_readout(self.settings.frozen.readout)
        for shard in shards:
            unit = directions(
                self.backbone.features(shard.data.images, self.backbone.no_prompts, readout)
            )
            parts = zip(
                unit.split(_SUMMED_AT_ONCE), shard.data.labels.split(_SUMMED_AT_ONCE), strict=True
            )
            each = (
                Sums.of(random_features(part, projection), labels, self.task.classes)
                for part, labels in parts
            )
            yield sum(each, next(each))


METHOD = Method(
    FrozenSettings, FrozenServer, FrozenSite, without_training={}, needs=Need.PRETRAINED
)
