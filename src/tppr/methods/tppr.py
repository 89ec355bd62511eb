"""TPPR (Ke et al., "Task-Aware Prompt Gradient Projection for Parameter-Efficient Tuning Federated
Class-Incremental Learning", ICCV 2025): LANDER on deep prompts, and three switches.

P is the server's prompts, p a site's, and P° the server's at the end of the previous task.

    eq. 3–6    projection          `ingredients/protection.py`
    eq. 7      intra-task replay   `blended_prompts`
    eq. 8–10   inter-task replay   `replayed_prompts`

Shapes: L prompts, D width.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.records import Notes, Record, Tensors
from tppr.core.seeding import torch_stream
from tppr.federated.averaging import Update
from tppr.federated.method import Method
from tppr.federated.phases import IfMissing, Phase, Phases
from tppr.federated.roles import Answer, Common, one_by_one
from tppr.federated.task import Shard, Task
from tppr.federated.training import Rates
from tppr.methods import queries
from tppr.methods.ingredients.protection import (
    Moments,
    ProjectionOptions,
    measured,
    project_in_place,
    protected_directions,
)
from tppr.methods.ingredients.recipes import TPPR_RECIPES
from tppr.methods.lander import (
    FIXED,
    LanderBriefing,
    LanderServer,
    LanderSettings,
    LanderSite,
    LanderState,
)
from tppr.nn.adapters.prompts import PROMPTS
from tppr.nn.encoders.kinds import Need
from tppr.nn.encoders.vit import PromptedViT
from tppr.nn.network import network_on

MIX_LOGITS = "mix_logits"
"""Key of the (blocks, 1, 1) logits of a learned λ among the weights."""
MEASURE = "measure"

_USUAL_SITES = 5


class TpprOptions(ProjectionOptions):
    intra_replay: bool = True
    """Blend each round's average with the last round's prompts (eq. 7)."""
    alpha: float = Field(default=0.5, gt=0, le=1)
    """The new average's share in that blend."""
    inter_replay: Literal["fixed", "learned", "attention", "off"] = "fixed"
    """How the previous task's prompts take part (eq. 8–10): mixed in, or read alongside."""
    mix: float = Field(default=0.5, gt=0, le=1)
    """λ: the trained prompts' share in the mix, and where a learned λ starts in each task."""
    mix_lr: float = Field(default=0.05, ge=0)
    """For the logits of a learned λ."""


class TpprSettings(LanderSettings):
    tppr: TpprOptions = Field(default=TpprOptions(), validate_default=True)

    @field_validator("tppr")
    @classmethod
    def _has_images(cls, tppr: TpprOptions, info: ValidationInfo) -> TpprOptions:
        has_no_pool = "lander" in info.data and info.data["lander"].pool == "none"
        if has_no_pool and tppr.projection and not tppr.at_sites:
            raise ValueError('measured_on = "pool" needs a pool, but lander.pool is "none"')
        return tppr

    def adds_statistics(self) -> bool:
        return super().adds_statistics() or self.tppr.at_sites


@dataclass(frozen=True)
class TpprState(LanderState):
    previous: Tensor
    """P°. It has length 0 while no inter-task replay applies."""
    moments: Tensors
    """Those of the `Moments` of all images so far, if the sites measure them."""


@dataclass(frozen=True)
class TpprBriefing(LanderBriefing, wire="tppr briefing"):
    protected: Tensors
    """(D, rank) directions by block index: orthonormal, or shorter where they are only damped."""
    protected_mixes: Tensors
    """(L, rank): likewise for the mixes of a block's prompts, under the conditions on attention."""

    def notes(self) -> Notes:
        ranks = [self.protected[block].shape[1] for block in sorted(self.protected, key=int)]
        return {"protected_ranks": ranks} if ranks else {}


@dataclass(frozen=True)
class Measure(Record, wire="tppr measure"):
    """Server to site: give your images' `Moments` under this model."""

    prompts: Tensor
    whitening: Tensor


def blended_prompts(average: Tensor, last: Tensor, options: TpprOptions) -> Tensor:
    """Eq. 7: P ← α·(this round's average) + (1 − α)·(the last round's P)."""
    return last.lerp(average, options.alpha)


def replayed_prompts(weights: Tensors, previous: Tensor, options: TpprOptions) -> Tensor:
    """Eq. 8–10: λ·p + (1 − λ)·P°, or p and P° side by side.

    Every forward pass reads this, and after the last round the server keeps it as P.
    """
    if previous.numel() == 0:
        return weights[PROMPTS]
    if options.inter_replay == "attention":
        return torch.cat([weights[PROMPTS], previous], dim=1)
    if options.inter_replay == "learned":
        return previous.lerp(weights[PROMPTS], weights[MIX_LOGITS].sigmoid())
    return previous.lerp(weights[PROMPTS], options.mix)


class TpprServer(LanderServer[TpprState]):
    settings: TpprSettings
    backbone: PromptedViT
    state_type = TpprState
    briefing_type = TpprBriefing

    def __init__(self, settings: TpprSettings, common: Common) -> None:
        if settings.tppr.projection and settings.tppr.first_block >= common.encoder.depth:
            raise TpprError(
                f"tppr.first_block must be below the encoder's {common.encoder.depth} blocks; "
                f"got {settings.tppr.first_block}."
            )
        super().__init__(settings, common)

    def initial_state(self) -> TpprState:
        state = super().initial_state()
        return TpprState(**vars(state), previous=state.weights[PROMPTS][:, :0], moments={})

    def open_task(self, state: TpprState, task: Task) -> tuple[TpprState, TpprBriefing]:
        options, moments = self.settings.tppr, Moments({}, {})
        state, briefing = super().open_task(state, task)
        if task.known and options.projection:
            moments = self._moments(state, briefing, task)
        if task.known and options.inter_replay != "off":
            state = replace(state, previous=state.weights[PROMPTS])
        if task.known and options.inter_replay == "learned":
            mix = state.previous.new_full((self.backbone.depth, 1, 1), options.mix)
            state = replace(state, weights=state.weights | {MIX_LOGITS: mix.logit(eps=1e-6)})
        protected = (protected_directions(packed, options) for packed in vars(moments).values())
        return state, TpprBriefing(*vars(briefing).values(), *protected).to(self.backbone.device)

    def phases(self, task: Task) -> Phases[TpprState]:
        steps = self._measure, self._no_moments, self._measured
        phases, measure = super().phases(task), Phase(MEASURE, Moments, IfMissing.GO_ON, *steps)
        return [*phases, measure] if self.settings.tppr.at_sites else phases

    def absorb(self, state: TpprState, task: Task, round_index: int, total: Update) -> TpprState:
        options, weights = self.settings.tppr, total.applied_to(state.weights)
        if options.intra_replay and round_index > 0:
            weights[PROMPTS] = blended_prompts(weights[PROMPTS], state.weights[PROMPTS], options)
        return replace(state, weights=weights, student={})

    def close_task(self, state: TpprState, task: Task) -> TpprState:
        if self.settings.tppr.inter_replay == "attention":
            return state  # the model keeps both sets
        return replace(state, weights=self.finished(state), previous=state.previous[:, :0])

    def finished(self, state: TpprState) -> Tensors:
        prompts = replayed_prompts(state.weights, state.previous, self.settings.tppr)
        return state.weights | {PROMPTS: prompts}

    def cost(self, task: Task, images: int) -> float:
        options, synthesis = self.settings.tppr, self.settings.synthesis
        # The number of sites is not known here.
        at_sites = min(images, _USUAL_SITES * options.site_images)
        in_pool = bool(task.known) * synthesis.rounds * synthesis.batch
        seen = at_sites if options.at_sites else in_pool
        measuring = options.projection * seen * (2 if options.directions == "sensitivity" else 1)
        return super().cost(task, images) + measuring

    def _moments(self, state: TpprState, briefing: LanderBriefing, task: Task) -> Moments:
        options, length = self.settings.tppr, self.settings.model.prompts
        if options.at_sites:
            return Moments.from_tensors(state.moments)
        stream, prompts = torch_stream(self.seed, MEASURE, task.index), briefing.teacher[PROMPTS]
        return measured(self.network(state), briefing.pool, prompts, length, options, stream)

    def _measure(self, state: TpprState, task: Task, index: int) -> Measure:
        return Measure(self.finished(state)[PROMPTS], state.whitening)

    def _no_moments(self, state: TpprState, task: Task, index: int) -> Moments:
        return Moments.blank(self.backbone, self.settings.model.prompts, self.settings.tppr)

    def _measured(self, state: TpprState, task: Task, index: int, total: Moments) -> TpprState:
        new = total.to_tensors()
        return replace(state, moments={key: new[key] + state.moments.get(key, 0) for key in new})


class TpprSite(LanderSite):
    settings: TpprSettings
    briefing: TpprBriefing

    def answers(self) -> dict[str, Answer]:
        measure = {MEASURE: one_by_one(self._measure)} if self.settings.tppr.at_sites else {}
        return super().answers() | measure

    def params(self, weights: Tensors) -> Tensor:
        if not self.task.known or self.settings.tppr.inter_replay == "off":
            return weights[PROMPTS]
        # P° need not travel: it is the teacher's prompts, or under attention their trained half.
        previous = self.briefing.teacher[PROMPTS][:, : self.settings.model.prompts]
        return replayed_prompts(weights, previous, self.settings.tppr)

    def optimizers(self) -> Rates:
        rates = super().optimizers()
        if self.task.known and self.settings.tppr.inter_replay == "learned":
            rates[MIX_LOGITS] = "adam", self.settings.tppr.mix_lr
        return rates

    def fresh_optimizers(self, weights: Tensors, round_index: int) -> list[torch.optim.Optimizer]:
        """Project each step that is taken, as Adam would turn a projected gradient back.

        Damping also goes before Adam, which would else set its pace by the damped directions.
        """
        optimizers = super().fresh_optimizers(weights, round_index)
        prompts, origin = weights[PROMPTS], weights[PROMPTS].detach().clone()
        protected = self.briefing.protected, self.briefing.protected_mixes

        def before_step(*_: object) -> None:
            origin.copy_(prompts.detach())
            if self.settings.tppr.rank_rule == "soft" and prompts.grad is not None:
                project_in_place(prompts.grad, torch.zeros_like(origin), *protected)

        optimizers[0].register_step_pre_hook(before_step)
        optimizers[-1].register_step_post_hook(
            lambda *_: project_in_place(prompts, origin, *protected)
        )
        return optimizers

    def _measure(self, index: int, request: Measure, shard: Shard) -> Moments:
        """A sample stands for all of the site's images."""
        model, options = self.settings.model, self.settings.tppr
        stream = torch_stream(self.seed, MEASURE, self.task.index, shard.site)
        rows = torch.randperm(len(shard.data), generator=stream)[: options.site_images]
        network, images = network_on(self.backbone, model, request.whitening), shard.data.images
        moments = measured(network, images[rows], request.prompts, model.prompts, options, stream)
        flat = moments.to_tensors()
        return Moments.from_tensors({key: flat[key] * len(images) / len(rows) for key in flat})


METHOD = Method(
    TpprSettings,
    TpprServer,
    TpprSite,
    needs=Need.PROMPTS,
    recipes=TPPR_RECIPES,
    forms={"queries": queries.FORM},
    adds_statistics=TpprSettings.adds_statistics,
    fixed=(*FIXED, "tppr.directions", "tppr.measured_on"),
)
