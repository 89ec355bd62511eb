"""Federated finetuning (FedAvg, McMahan et al., 2017), with no defence against forgetting.

The other prompt-training methods extend its two halves.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.federation.averaging import Train, Update
from tppr.federation.roles import Method, Server, Task
from tppr.federation.training import Batch, TrainingSite, TrainSettings
from tppr.models.classifier import Classifier, directions
from tppr.models.prompted import (
    HEAD,
    PROMPTS,
    ModelSettings,
    cosine_logits,
    estimate_whitening,
    initial_prompts,
    new_rows,
    with_background,
)
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.settings import Section


class PromptedSettings(Section):
    rounds: int = Field(default=6, ge=1)
    """Rounds in each task."""
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()


class PlainModelSettings(ModelSettings):
    # The background class is a defence against forgetting, and the published baseline has none.
    background: float = Field(default=-1.0, ge=-1, le=1)


class FinetuneSettings(PromptedSettings):
    model: PlainModelSettings = PlainModelSettings()


@dataclass(frozen=True)
class FinetuneState(Record):
    weights: Tensors
    whitening: Tensor


@dataclass(frozen=True)
class FinetuneBriefing(Record):
    whitening: Tensor


class FinetuneServer(Server):
    settings: PromptedSettings
    state_type: type[Record] = FinetuneState
    briefing_type: type[Record] = FinetuneBriefing

    def initial_state(self) -> FinetuneState:
        stream = torch_stream(self.seed, "initial model")
        prompts = initial_prompts(self.backbone, self.settings.model.prompts, stream)
        whitening = estimate_whitening(self.backbone, prompts, self.settings.model, stream)
        return FinetuneState(
            {PROMPTS: prompts, HEAD: new_rows(0, self.backbone, stream)}, whitening
        )

    def open_task(self, state: Any, task: Task) -> tuple[Any, Any]:
        stream = torch_stream(self.seed, "head", task.index)
        rows = new_rows(task.classes - task.known, self.backbone, stream)
        weights = state.weights | {HEAD: torch.cat([state.weights[HEAD], rows])}
        return replace(state, weights=weights), FinetuneBriefing(state.whitening)

    def rounds(self, task: Task) -> int:
        return self.settings.rounds

    def request(self, state: FinetuneState, task: Task, round_index: int) -> Train:
        return Train(state.weights)

    def blank_reply(self, state: Any, task: Task, round_index: int) -> Record:
        return Update.blank(state.weights)

    def absorb(self, state: Any, task: Task, round_index: int, total: Update) -> Any:
        return replace(state, weights=total.applied_to(state.weights))

    def prompts(self, state: Any) -> Tensor:
        """The prompts that the finished model reads."""
        return state.weights[PROMPTS]

    def classifier(self, state: FinetuneState) -> Classifier:
        weight = self.settings.model.logit_scale * F.normalize(state.weights[HEAD])
        lift, bias = weight.new_zeros(0), weight.new_zeros(len(weight))
        return Classifier(self.prompts(state), state.whitening, lift, weight, bias)

    def trainable_parameters(self, state: FinetuneState) -> tuple[int, int]:
        return state.weights[PROMPTS].numel(), sum(t.numel() for t in state.weights.values())

    def cost(self, task: Task, images: int) -> float:
        probes = 0 if task.index else self.settings.model.probe_images
        return probes + 2 * images * self.settings.train.epochs * self.settings.rounds


class FinetuneSite(TrainingSite):
    settings: PromptedSettings

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        return self.task_loss(directions(features, self.briefing.whitening), weights[HEAD], batch)

    def task_loss(self, unit: Tensor, head: Tensor, batch: Batch) -> Tensor:
        """Cross-entropy over this task's classes only, so older rows get no gradient.

        Only the head plays against the background class. The prompts would beat it by shifting
        every image, old ones too, towards this task's rows.
        """
        model = self.settings.model
        rows, log_prior = head[self.current_labels], batch.log_prior[self.current_labels]
        targets = torch.searchsorted(self.current_labels, batch.labels)
        for_prompts = cosine_logits(unit, rows.detach(), model.logit_scale) + log_prior
        for_head = cosine_logits(unit.detach(), rows, model.logit_scale) + log_prior
        for_head = with_background(for_head, model.background, model.logit_scale)
        return F.cross_entropy(for_prompts, targets) + F.cross_entropy(for_head, targets)


METHOD = Method(FinetuneSettings, FinetuneServer, FinetuneSite)
