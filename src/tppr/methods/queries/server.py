"""The server's half: measure, train, and count under the trained prompts."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from tppr.core.records import Record, Total
from tppr.federated.averaging import TRAIN, Update
from tppr.federated.phases import IfMissing, Phase, Phases, nothing
from tppr.federated.roles import Common
from tppr.federated.task import Task
from tppr.methods.ingredients.summing import StatisticsServer
from tppr.methods.queries.model import QueriedModel, QuerySettings
from tppr.methods.queries.records import (
    MEASURE,
    CountQueried,
    Measured,
    QueryBriefing,
    QueryState,
    TrainQueries,
)
from tppr.methods.queries.site import BATCH
from tppr.nn.heads.classifier import Classifier
from tppr.nn.heads.trained import HEAD
from tppr.statistics.sums import pack, unpack

_MOST_STEPS = 32
_LEAST_VARIANCE = 1e-8
# A picture's feature has two parts of one length.
_TO_UNIT_LENGTH = math.sqrt(2)
# A lesson solves its heads for the check, and again for all images. The default's are narrower.
_SOLUTIONS = 3


def damping(correlation: Tensor, softness: float) -> Tensor:
    """(I + R/τ)⁻¹. A step Δ changes earlier patches' attention logits by a variance of ΔᵀRΔ."""
    return torch.linalg.inv(torch.eye(len(correlation)) + correlation / softness).float()


class QueryServer(StatisticsServer[QueryState]):
    settings: QuerySettings
    state_type = QueryState
    briefing_type = QueryBriefing

    def __init__(self, settings: QuerySettings, common: Common) -> None:
        super().__init__(QueriedModel, settings, common)
        self._width = self.model.sight.queried_width

    def initial_state(self) -> QueryState:
        return QueryState(self.model.empty(), queries=self.model.queries)

    def open_task(self, state: QueryState, task: Task) -> tuple[QueryState, Record]:
        statistics, dampings, width = state.statistics, {}, self._width
        means, within = torch.zeros(0, width), torch.zeros(width)
        if task.known:
            means = _TO_UNIT_LENGTH * statistics.class_means[: task.known, -width:]
            variances = statistics.within_scatter().diagonal()[-width:] / statistics.images
            within = _TO_UNIT_LENGTH * variances.clamp(min=0).sqrt()
        if state.measured:
            earlier, softness = (
                Measured.from_tensors(state.measured),
                self.settings.queries.softness,
            )
            for depth, packed in earlier.correlations.items():
                dampings[depth] = damping(unpack(packed) / earlier.images, softness)
        head = torch.zeros(task.classes, width + 1, device=self.backbone.device)
        briefing = QueryBriefing(state.queries, dampings, means.float(), within.float())
        return replace(state, head=head), briefing.to(self.backbone.device)

    def phases(self, task: Task) -> Phases[QueryState]:
        def counting(state: QueryState, task: Task, index: int) -> Record:
            return CountQueried(state.queries)

        def no_update(state: QueryState, task: Task, index: int) -> Record:
            return Update.blank(state.queries | {HEAD: state.head})

        rounds, (count,) = self.settings.rounds * (task.classes > 1), super().phases(task)
        return [
            Phase(MEASURE, Measured, IfMissing.GO_ON, nothing, self._unmeasured, self._measured),
            Phase(TRAIN, Update, IfMissing.GO_ON, self._train, no_update, self._trained, rounds),
            replace(count, request=counting),
        ]

    def close_task(self, state: QueryState, task: Task) -> QueryState:
        return replace(state, head=state.head[:0])

    def classifier(self, state: QueryState) -> Classifier:
        model = self.model.under(state.queries, reads_them=True)
        return model.solve(state.statistics, state.statistics.classes)

    def trainable_parameters(self, state: QueryState) -> tuple[int, int]:
        prompts = sum(queries.numel() for queries in state.queries.values())
        return prompts, prompts + state.statistics.classes * (self._width + 1)

    def other_seconds(self, task: Task, sites: int) -> float:
        return _SOLUTIONS * super().other_seconds(task, sites)

    def _unmeasured(self, state: QueryState, task: Task, index: int) -> Measured:
        none = torch.zeros(self._width)
        correlations = {depth: pack(torch.eye(len(q))) for depth, q in state.queries.items()}
        return Measured(torch.zeros(()), none, none, correlations)

    def _measured(self, state: QueryState, task: Task, index: int, total: Measured) -> QueryState:
        """Each site takes as many steps as one with all images would, since theirs are averaged."""
        earlier = [Measured.from_tensors(state.measured)] if state.measured else []
        steps = (total.images / BATCH).ceil().clamp(max=_MOST_STEPS).long()
        return replace(state, measured=Total.of(total, *earlier).to_tensors(), steps=steps)

    def _train(self, state: QueryState, task: Task, index: int) -> Record:
        measured = Measured.from_tensors(state.measured)
        centre = measured.features / measured.images
        variances = (measured.squares / measured.images - centre.square()).clamp(min=0)
        # As if one more image had the mean variance: few images agree in some dimension by chance.
        spread = (variances + variances.mean() / measured.images + _LEAST_VARIANCE).sqrt()
        weights = state.queries | {HEAD: state.head}
        request = TrainQueries(weights, centre.float(), spread.float(), state.steps)
        return request.to(self.backbone.device)

    def _trained(self, state: QueryState, task: Task, index: int, total: Update) -> QueryState:
        weights = total.applied_to(state.queries | {HEAD: state.head})
        return replace(state, head=weights.pop(HEAD), queries=weights)
