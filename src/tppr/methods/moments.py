"""`frozen`'s head on prompts that go on learning, with the old sums carried across their drift.

A task's rounds: one to sum the images under the prompts so far, `rounds` of training, and one to
sum them again. Drift correction follows the idea of SDC and LDC.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.federation.averaging import Train, Update
from tppr.federation.roles import Common, Method, Server, Shard, Task
from tppr.federation.training import Batch, TrainingSite, TrainSettings
from tppr.methods.frozen import StatisticsOptions, solve_head
from tppr.models.classifier import Classifier, directions
from tppr.models.prompted import HEAD, PROMPTS, cosine_logits, initial_prompts, whitening_of
from tppr.models.statistics import Sums, carry
from tppr.models.vit import PromptedViT
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.settings import Section


class MomentsOptions(Section):
    prompts: int = Field(default=10, ge=1, le=256)
    """Prompts in each block."""
    logit_scale: float = Field(default=16.0, gt=0)
    """Of the temporary cosine head that the prompts are trained under."""
    whitening_floor: float = Field(default=1.0, gt=0)
    """As `model.whitening_floor`, for that head."""
    old_classes: bool = True
    """Let known classes' means compete in that head, so that new classes move clear of them."""
    drift_weight: float = Field(default=0.2, ge=0)
    """From the second task on: of the squared distance that features move, over their variance."""
    drift_ridge: float = Field(default=100.0, gt=0)
    """Holds the drift map to the identity, as if this many more images had not moved."""


class MomentsSettings(Section):
    rounds: int = Field(default=6, ge=0)
    """Training rounds in each task. With 0 this is `frozen`."""
    train: TrainSettings = TrainSettings()
    statistics: StatisticsOptions = StatisticsOptions()
    moments: MomentsOptions = MomentsOptions()


@dataclass(frozen=True)
class MomentsState(Record):
    prompts: Tensor
    sums: Sums
    """Of all images so far, under `prompts`."""
    before: Sums
    """Within a task: of its images under `prompts`. Like the next two, empty between tasks."""
    weights: Tensors
    """The prompts in training, and the temporary head's rows for this task's classes."""
    view: Tensors
    """How that head sees features; the fields of `HeadView`."""


@dataclass(frozen=True)
class MomentsBriefing(Record):
    prompts: Tensor


@dataclass(frozen=True)
class HeadView(Record):
    centre: Tensor
    whitening: Tensor
    variance: Tensor
    """Of unit features, summed over their dimensions."""
    class_rows: Tensor
    """Every class's whitened mean."""


@dataclass(frozen=True)
class TrainInView(Train):
    view: HeadView


@dataclass(frozen=True)
class Recount(Record):
    """Server to site: sum your images under these prompts."""

    prompts: Tensor


@dataclass(frozen=True)
class Recounted(Record):
    sums: Sums
    cross: Tensor
    """Σ f_before f_afterᵀ; empty in the first task, which has nothing to carry."""


class MomentsServer(Server):
    settings: MomentsSettings
    backbone: PromptedViT
    state_type = MomentsState
    briefing_type = MomentsBriefing

    def initial_state(self) -> MomentsState:
        prompts = self._fresh_prompts() if self.settings.rounds else self.backbone.no_prompts
        return self._between_tasks(prompts, Sums.empty(self.backbone.width))

    def open_task(self, state: MomentsState, task: Task) -> tuple[MomentsState, MomentsBriefing]:
        return state, MomentsBriefing(state.prompts)

    def rounds(self, task: Task) -> int:
        return self.settings.rounds + 2 if self.settings.rounds else 1

    def request(self, state: MomentsState, task: Task, round_index: int) -> Record:
        if round_index == 0:
            return Record()
        if round_index <= self.settings.rounds:
            return TrainInView(state.weights, HeadView.from_tensors(state.view))
        return Recount(state.weights[PROMPTS])

    def blank_reply(self, state: MomentsState, task: Task, round_index: int) -> Record:
        width = self.backbone.width
        sums = Sums.empty(width, task.classes)
        if round_index == 0:
            return sums
        if round_index <= self.settings.rounds:
            return Update.blank(state.weights)
        return Recounted(sums, torch.zeros(width if task.known else 0, width).double())

    def absorb(self, state: MomentsState, task: Task, round_index: int, total: Any) -> MomentsState:
        if isinstance(total, Update):
            return replace(state, weights=total.applied_to(state.weights))
        if isinstance(total, Recounted):
            old, ridge = state.sums, self.settings.moments.drift_ridge
            if task.known:
                old = carry(old, state.before, total.sums, total.cross, ridge)
            return self._between_tasks(state.weights[PROMPTS], old + total.sums)
        if not self.settings.rounds:
            return self._between_tasks(state.prompts, state.sums + total)
        view = self._head_view(state.sums + total)
        prompts = state.prompts if state.prompts.numel() else self._fresh_prompts()
        weights = {PROMPTS: prompts, HEAD: view.class_rows[list(task.current)]}
        return replace(state, before=total, weights=weights, view=view.to_tensors())

    def classifier(self, state: MomentsState) -> Classifier:
        return solve_head(
            state.sums, self.settings.statistics, state.prompts, torch.zeros(self.backbone.width, 0)
        )

    def trainable_parameters(self, state: MomentsState) -> tuple[int, int]:
        """The temporary head does not count: it is no part of the model."""
        return state.prompts.numel(), state.prompts.numel()

    def cost(self, task: Task, images: int) -> float:
        rounds = self.settings.rounds
        return images * (2 + 2 * rounds * self.settings.train.epochs if rounds else 1)

    def _fresh_prompts(self) -> Tensor:
        stream = torch_stream(self.seed, "initial model")
        return initial_prompts(self.backbone, self.settings.moments.prompts, stream)

    def _between_tasks(self, prompts: Tensor, sums: Sums) -> MomentsState:
        return MomentsState(prompts, sums, Sums.empty(0), {}, {})

    def _head_view(self, sums: Sums) -> HeadView:
        # The small sphere stands in where all images are one and the same.
        covariance = sums.scatter() / sums.images + 1e-8 * torch.eye(self.backbone.width)
        whitening = whitening_of(covariance, self.settings.moments.whitening_floor)
        rows = F.normalize((sums.class_means - sums.mean).float() @ whitening)
        view = HeadView(sums.mean.float(), whitening, covariance.trace().float(), rows)
        return view.to(self.backbone.device)


class MomentsSite(TrainingSite):
    settings: MomentsSettings
    backbone: PromptedViT

    def __init__(
        self, settings: MomentsSettings, common: Common, task: Task, briefing: Any
    ) -> None:
        super().__init__(settings, common, task, briefing)
        self._before: dict[int, Tensor] = {}

    def respond(self, round_index: int, request: Any, shards: Sequence[Shard]) -> Iterator[Record]:
        for shard in shards:
            if shard.site not in self._before:
                self._before[shard.site] = self._features(shard, self.briefing.prompts)
        if isinstance(request, TrainInView):
            self._view = request.view
            yield from super().respond(round_index, request, shards)
            return
        for shard in shards:
            before, labels = self._before[shard.site], shard.data.labels
            if not isinstance(request, Recount):
                yield Sums.of(before, labels, self.task.classes)
                continue
            after = self._features(shard, request.prompts)
            cross = before.cpu().double().T @ after.cpu().double()
            yield Recounted(
                Sums.of(after, labels, self.task.classes), cross if self.task.known else cross[:0]
            )

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        options, view, unit = self.settings.moments, self._view, directions(features)
        rows = view.class_rows.index_copy(0, self.current_labels, weights[HEAD])
        logits = cosine_logits(
            directions(unit - view.centre, view.whitening), rows, options.logit_scale
        )
        # Known classes stand as if they were as common here as an average one of this task.
        prior = torch.full_like(
            batch.log_prior, 1 / len(self.current_labels) if options.old_classes else 0
        ).log()
        prior = prior.index_copy(0, self.current_labels, batch.log_prior[self.current_labels])
        loss = F.cross_entropy(logits + prior, batch.labels)
        if not self.task.known:
            return loss
        drift = (unit - self._before[batch.shard.site][batch.rows]).square().sum(1).mean()
        return loss + options.drift_weight * drift / view.variance

    def _features(self, shard: Shard, prompts: Tensor) -> Tensor:
        return directions(self.backbone.features(shard.data.images, prompts))


METHOD = Method(MomentsSettings, MomentsServer, MomentsSite, without_training={"rounds": 0})
