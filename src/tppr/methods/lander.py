"""LANDER (Tran et al., "Text-Enhanced Data-free Approach for Federated Class-Incremental
Learning", CVPR 2024). On a ViT's deep prompts it is the TPPR paper's "LANDER+VPT-Deep".

Sites pull features towards a text embedding of the label. Before each later task the server
inverts the global model into a pool of images, on which sites distil that model.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.adapters.adapter import Optimizer
from tppr.encoders.label_text import LabelEncoder, TextSettings
from tppr.errors import TpprError
from tppr.federation.roles import Common, Method, Task
from tppr.federation.training import Batch, TrainSettings
from tppr.heads.distillation import soft_cross_entropy
from tppr.heads.text_map import TEXT_MAP, Anchors, Outputs, new_text_map, read_out
from tppr.heads.trained import HEAD
from tppr.methods.distilling import InvertingServer, PoolBriefing, PoolOptions, PoolSite
from tppr.methods.finetune import AS_PUBLISHED, FinetuneState, NetworkSettings
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.synthesis.text_inversion import TextInversion, TextInversionSettings

logger = logging.getLogger(__name__)


class LanderOptions(PoolOptions):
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
    old_rivals: bool = True
    """On real images, this task's rows of the head must also beat the older ones."""
    intrusion_weight: float = Field(default=0.3, ge=0)
    """Of the loss that keeps the new rows below the teacher's on the pool. LANDER has none."""
    pool_views: int = Field(default=4, ge=1, le=64)
    map_lr: float = Field(default=0.001, ge=0)
    """For the map from features to text space, which uses the prompts' kind of optimiser."""
    relative: bool = True
    """Divide the loss by w_cur, so that new rows of the head learn as fast in every task."""

    def anchors(self, embeddings: Tensor) -> Anchors:
        return Anchors(embeddings, self.bounding_weight, self.radius)


class LanderTraining(TrainSettings):
    # With the others' rate the rows end as the class means, and never learn what parts the classes.
    head_lr: float = Field(default=0.03, ge=0)


class LanderSettings(NetworkSettings):
    train: LanderTraining = LanderTraining()
    text: TextSettings = TextSettings()
    lander: LanderOptions = LanderOptions()
    synthesis: TextInversionSettings = TextInversionSettings()


@dataclass(frozen=True)
class LanderState(FinetuneState):
    anchors: Tensor
    """(classes, E) label-text embeddings."""
    student: Tensors


@dataclass(frozen=True)
class LanderBriefing(PoolBriefing):
    anchors: Tensor


def loss_weights(known: int, classes: int, options: LanderOptions) -> tuple[float, float]:
    """(w_cur, w_pre): the larger the known share of the classes, the more the past weighs."""
    kappa, delta = math.log2(classes / 2 + 1), math.sqrt(known / classes)
    return options.current_weight * (1 + 1 / kappa) / delta, options.previous_weight * kappa * delta


class LanderServer(InvertingServer):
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
        return LanderState(weights, state.whitening, self._encoder.embed([]), student={}).to(
            self.backbone.device
        )

    def open_task(self, state: Any, task: Task) -> tuple[Any, Any]:
        if state.anchors.shape[1] != self._encoder.width:
            raise TpprError(f"'{self.settings.text.encoder}' is not this model's text encoder.")
        new_anchors = self._encoder.embed(task.class_names[task.known :], task.known)
        anchors = torch.cat([state.anchors, new_anchors.to(self.backbone.device)])
        self._warn_of_close_anchors(anchors, task)
        state, briefing = super().open_task(state, task)
        return replace(state, anchors=anchors), LanderBriefing(**vars(briefing), anchors=anchors)

    def synthesise(self, state: LanderState, stream: torch.Generator) -> tuple[Tensor, Tensors]:
        anchors = self.settings.lander.anchors(state.anchors)
        inversion = TextInversion(self.teacher(state), anchors, self.settings.synthesis, stream)
        return inversion.make_pool(), inversion.taught_student()

    def cost(self, task: Task, images: int) -> float:
        synthesis = self.settings.synthesis
        replay = self.settings.lander.cost(synthesis.rounds * synthesis.batch, self.steps(images))
        return super().cost(task, images) + bool(task.known) * (synthesis.cost + replay)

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


class LanderSite(PoolSite):
    settings: LanderSettings

    @property
    def options(self) -> LanderOptions:
        return self.settings.lander

    def optimizers(self) -> dict[str, tuple[Optimizer, float]]:
        rule = self.settings.train.prompt_optimizer, self.options.map_lr
        return super().optimizers() | {TEXT_MAP: rule}

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        outputs, real = read_out(self.network.head, features, weights), len(batch.labels)
        loss = self.current_loss(outputs[:real], weights[HEAD], batch)
        if batch.replayed is None:
            return loss
        current, previous = loss_weights(self.task.known, self.task.classes, self.options)
        on_pool = self.previous_loss(outputs[real:], batch)
        intrusion = self.intrusion_loss(outputs[real:], weights[HEAD], batch)
        loss = loss + previous / current * (on_pool + self.options.intrusion_weight * intrusion)
        return loss if self.options.relative else current * loss

    def current_loss(self, outputs: Outputs, head: Tensor, batch: Batch) -> Tensor:
        bound = self.options.anchors(self.briefing.anchors).loss(outputs.mapped, batch.labels)
        return self.task_loss(outputs.embedded, head, batch) + bound

    @cached_property
    def _old_labels(self) -> Tensor:
        old = sorted(set(range(self.task.known)) - set(self.task.current))
        return torch.tensor(old, dtype=torch.int64, device=self.backbone.device)

    def _rival_rows(self, head: Tensor) -> Tensor:
        return head[self._old_labels] if self.options.old_rivals else head[:0]

    @cached_property
    def targets(self) -> Outputs:
        return read_out(self.network.head, self.pool_features, self.teacher.weights)

    def teacher_outputs(self, batch: Batch) -> Outputs:
        assert batch.replayed is not None
        return self.targets[batch.replayed]

    def previous_loss(self, outputs: Outputs, batch: Batch) -> Tensor:
        target = self.teacher_outputs(batch)
        drift = self.network.head.gain**2 * F.mse_loss(outputs.embedded, target.embedded)
        return (
            soft_cross_entropy(outputs.logits[:, : self.task.known], target.logits)
            + F.mse_loss(outputs.mapped, target.mapped)
            + self.options.feature_weight * drift
        )

    def intrusion_loss(self, outputs: Outputs, head: Tensor, batch: Batch) -> Tensor:
        """New rows that only ever had to beat the old ones would take over their images."""
        new = self.network.logits(outputs.embedded.detach(), head[self.task.known :])
        old = self.network.head.with_background(self.teacher_outputs(batch).logits)
        return (torch.cat([old, new], dim=1).logsumexp(1) - old.logsumexp(1)).mean()


# As published, without our additions to the head and the pool.
_ON_RESNET = {
    **AS_PUBLISHED,
    "lander.old_rivals": False,
    "lander.intrusion_weight": 0.0,
    "lander.pool_views": 1,
    "synthesis.learn_statistics": True,
    "train.head_lr": 0.01,
    "resnet.lr": 0.04,
    "train.schedule": "cosine",
    "train.cosine_floor": 0.025,
    "lander.feature_weight": 0.0,
    "lander.relative": False,
    "synthesis.generator_lr": 0.002,
    "synthesis.student_optimizer": "sgd",
    "synthesis.student_lr": 0.1,
    "synthesis.student_decay": 2e-4,
}

METHOD = Method(LanderSettings, LanderServer, LanderSite, on_resnet=_ON_RESNET)
