"""LANDER (Tran et al., "Text-Enhanced Data-free Approach for Federated Class-Incremental
Learning", CVPR 2024) on deep prompts: the TPPR paper's "LANDER+VPT-Deep".

Sites pull features towards a text embedding of the label. Before each later task the server
inverts the global model into a pool of images, on which sites distil that model.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.data.transforms import augment, to_uint8
from tppr.devices import upload
from tppr.errors import TpprError
from tppr.federation.roles import Common, Method, Shard, Task
from tppr.federation.training import Batch, Optimizer
from tppr.methods.finetune import (
    FinetuneBriefing,
    FinetuneServer,
    FinetuneSite,
    FinetuneState,
    PromptedSettings,
)
from tppr.models.anchored import TEXT_MAP, Outputs, bounding_loss, new_text_map, read_out
from tppr.models.distillation import soft_cross_entropy
from tppr.models.label_text import LabelEncoder, TextSettings
from tppr.models.prompted import HEAD, PROMPTS
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.settings import Section
from tppr.synthesis.inversion import Inversion, SynthesisSettings, Teacher

logger = logging.getLogger(__name__)

_TEMPERATURE = 2.0


class LanderOptions(Section):
    current_weight: float = Field(default=0.2, gt=0)
    """α_cur: of the loss on real images."""
    previous_weight: float = Field(default=0.4, ge=0)
    """α_pre: of the distillation on the pool."""
    bounding_weight: float = Field(default=5.0, ge=0)
    """λ_ltc: of the pull towards the label's text embedding."""
    radius: float = Field(default=0.015, ge=0)
    """r: the mean squared distance from the embedding within which that pull stops."""
    feature_weight: float = Field(default=1.0, ge=0)
    """Of the squared distance to the teacher's unit features on the pool. LANDER has none."""
    map_lr: float = Field(default=0.001, ge=0)
    """For the map from features to text space, which uses the prompts' kind of optimiser."""
    replay_batch: int = Field(default=8, ge=1, le=4096)
    """Pool images in a step."""
    pool_views: int = Field(default=1, ge=1, le=64)
    """Stored views of each pool image: itself, then augmented ones. The teacher sees each once."""


class LanderSettings(PromptedSettings):
    text: TextSettings = TextSettings()
    lander: LanderOptions = LanderOptions()
    synthesis: SynthesisSettings = SynthesisSettings()


@dataclass(frozen=True)
class LanderState(FinetuneState):
    anchors: Tensor
    """(classes, E) label-text embeddings."""


@dataclass(frozen=True)
class LanderBriefing(FinetuneBriefing):
    anchors: Tensor
    teacher: Tensors
    """The global model after the previous task. Empty in the first task, like the pool."""
    pool: Tensor


def loss_weights(known: int, classes: int, options: LanderOptions) -> tuple[float, float]:
    """(w_cur, w_pre): the larger the known share of the classes, the more the past weighs."""
    kappa, delta = math.log2(classes / 2 + 1), math.sqrt(known / classes)
    return options.current_weight * (1 + 1 / kappa) / delta, options.previous_weight * kappa * delta


class LanderServer(FinetuneServer):
    settings: LanderSettings
    state_type: type[Record] = LanderState
    briefing_type: type[Record] = LanderBriefing

    def __init__(self, settings: LanderSettings, common: Common) -> None:
        super().__init__(settings, common)
        self._encoder = LabelEncoder(settings.text)

    def initial_state(self) -> LanderState:
        state = super().initial_state()
        stream = torch_stream(self.seed, "text map")
        text_map = new_text_map(self._encoder.width, self.backbone.width, stream)
        weights = state.weights | {TEXT_MAP: text_map}
        return LanderState(weights, state.whitening, self._encoder.embed([])).to(
            self.backbone.device
        )

    def open_task(self, state: Any, task: Task) -> tuple[Any, Any]:
        if state.anchors.shape[1] != self._encoder.width:
            raise TpprError(f"'{self.settings.text.encoder}' is not this model's text encoder.")
        teacher: Tensors = {}
        pool = torch.zeros(0, dtype=torch.uint8)
        if task.known:
            model = self.teacher(state)
            stream = torch_stream(self.seed, "synthesis", task.index)
            teacher = model.weights
            pool = Inversion(model, self.settings.synthesis, stream).make_pool()
        new_anchors = self._encoder.embed(task.class_names[task.known :], task.known)
        anchors = torch.cat([state.anchors, new_anchors.to(self.backbone.device)])
        self._warn_of_close_anchors(anchors, task)
        state, _ = super().open_task(replace(state, anchors=anchors), task)
        return state, LanderBriefing(state.whitening, anchors, teacher, pool)

    def cost(self, task: Task, images: int) -> float:
        settings, cost = self.settings, super().cost(task, images)
        if not task.known:
            return cost
        steps = settings.rounds * settings.train.epochs * images / settings.train.batch
        views = settings.synthesis.rounds * settings.synthesis.batch * settings.lander.pool_views
        return cost + settings.synthesis.cost + views + 2 * steps * settings.lander.replay_batch

    def teacher(self, state: LanderState) -> Teacher:
        model, options = self.settings.model, self.settings.lander
        return Teacher(
            self.backbone,
            state.weights | {PROMPTS: self.prompts(state)},
            state.whitening,
            state.anchors,
            logit_scale=model.logit_scale,
            background=model.background,
            bounding_weight=options.bounding_weight,
            radius=options.radius,
        )

    def _warn_of_close_anchors(self, anchors: Tensor, task: Task) -> None:
        distances = torch.cdist(anchors, anchors).square() / anchors.shape[1]
        close = (distances < self.settings.lander.radius).tril(-1)[task.known :].nonzero().tolist()
        if close:
            one, other = task.class_names[task.known + close[0][0]], task.class_names[close[0][1]]
            logger.warning(
                "The label texts of %r and %r lie within lander.radius of each other, so the "
                "bounding loss cannot part them (%d such pairs).",
                *(one, other, len(close)),
            )


class LanderSite(FinetuneSite):
    settings: LanderSettings

    def __init__(self, settings: LanderSettings, common: Common, task: Task, briefing: Any) -> None:
        super().__init__(settings, common, task, briefing)
        if task.known:
            stream = torch_stream(self.seed, "pool views", task.index)
            views = [
                to_uint8(augment(briefing.pool, settings.train.augment, stream))
                for _ in range(settings.lander.pool_views - 1)
            ]
            self.pool = torch.cat([briefing.pool, *views])
            # The teacher is constant within a task, so it sees each view once.
            features = self.backbone.features(self.pool, briefing.teacher[PROMPTS])
            self.targets = self.read_out(features, briefing.teacher)

    def read_out(self, features: Tensor, weights: Tensors) -> Outputs:
        return read_out(features, weights, self.briefing.whitening, self.settings.model.logit_scale)

    def optimizers(self) -> dict[str, tuple[Optimizer, float]]:
        rule = self.settings.train.prompt_optimizer, self.settings.lander.map_lr
        return super().optimizers() | {TEXT_MAP: rule}

    def batches(self, shard: Shard, round_index: int) -> Iterator[Batch]:
        if not self.task.known:
            yield from super().batches(shard, round_index)
            return
        stream = torch_stream(self.seed, "replay", self.task.index, round_index, shard.site)
        order = upload(torch.randperm(len(self.pool), generator=stream), self.backbone.device)
        size = self.settings.lander.replay_batch
        for step, batch in enumerate(super().batches(shard, round_index)):
            places = torch.arange(step * size, (step + 1) * size, device=order.device)
            rows = order[places % len(order)]
            inputs = torch.cat([batch.inputs, self.backbone.prepare(self.pool[rows])])
            yield replace(batch, inputs=inputs, replayed=rows)

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        outputs, real = self.read_out(features, weights), len(batch.labels)
        loss = self.current_loss(outputs[:real], weights[HEAD], batch)
        if batch.replayed is None:
            return loss
        current, previous = loss_weights(self.task.known, self.task.classes, self.settings.lander)
        # The paper's loss over w_cur, so that new rows of the head learn as fast in every task.
        return loss + previous / current * self.previous_loss(outputs[real:], batch)

    def current_loss(self, outputs: Outputs, head: Tensor, batch: Batch) -> Tensor:
        options = self.settings.lander
        bound = bounding_loss(outputs.mapped, self.briefing.anchors[batch.labels], options.radius)
        return self.task_loss(outputs.directions, head, batch) + options.bounding_weight * bound

    def teacher_outputs(self, batch: Batch) -> Outputs:
        assert batch.replayed is not None
        return self.targets[batch.replayed]

    def previous_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        target = self.teacher_outputs(batch)
        drift = (outputs.directions - target.directions).square().sum(1).mean()
        return (
            soft_cross_entropy(outputs.logits[:, : self.task.known], target.logits, _TEMPERATURE)
            + F.mse_loss(outputs.mapped, target.mapped)
            + self.settings.lander.feature_weight * drift
        )


METHOD = Method(LanderSettings, LanderServer, LanderSite)
