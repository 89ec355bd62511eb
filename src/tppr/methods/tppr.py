"""TPPR (Ke et al., "Task-Aware Prompt Gradient Projection for Parameter-Efficient Tuning Federated
Class-Incremental Learning", ICCV 2025): `lander` with three switches.

P is the server's prompts, p a site's, and P° the server's at the end of the previous task.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from tppr.adapters.adapter import Optimizer
from tppr.adapters.prompts import PROMPTS
from tppr.adapters.subspace import RankRule, block_moments, protected_directions, remove_protected
from tppr.encoders.kinds import Need
from tppr.encoders.vit import PromptedViT
from tppr.errors import TpprError
from tppr.federation.averaging import Update
from tppr.federation.roles import Common, Method, Task
from tppr.methods.lander import (
    LanderBriefing,
    LanderServer,
    LanderSettings,
    LanderSite,
    LanderState,
)
from tppr.records import Notes, Record, Tensors
from tppr.settings import Section

MIX_LOGITS = "mix_logits"
"""Key of the (blocks, 1, 1) logits of a learned λ among the weights."""


class TpprOptions(Section):
    projection: bool = True
    """Keep prompt steps out of the directions that old classes use (eq. 3–6)."""
    first_block: int = Field(default=6, ge=0)
    """u_s: the first projected block, counted from 0; this many blocks train freely."""
    rank_rule: RankRule = "energy"
    """How many directions to protect."""
    energy: float = Field(default=0.95, ge=0, le=1)
    """Share of the pool's token energy that the "energy" rule protects. 0 protects nothing."""
    unit_rows: bool = False
    """Scale tokens and prompts to length 1 first, so that a few huge tokens do not dominate."""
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
    tppr: TpprOptions = TpprOptions()


@dataclass(frozen=True)
class TpprState(LanderState):
    previous: Tensor
    """P°. It has length 0 while no inter-task replay applies."""


@dataclass(frozen=True)
class TpprBriefing(LanderBriefing):
    protected: Tensors
    """Orthonormal (D, rank) directions by block index."""

    def notes(self) -> Notes:
        ranks = [self.protected[block].shape[1] for block in sorted(self.protected, key=int)]
        return {"protected_ranks": ranks} if ranks else {}


def replayed_prompts(weights: Tensors, previous: Tensor, options: TpprOptions) -> Tensor:
    """What the forward pass reads: p, λ·p + (1 − λ)·P°, or p and P° side by side."""
    if previous.numel() == 0:
        return weights[PROMPTS]
    if options.inter_replay == "attention":
        return torch.cat([weights[PROMPTS], previous], dim=1)
    if options.inter_replay == "learned":
        return previous.lerp(weights[PROMPTS], weights[MIX_LOGITS].sigmoid())
    return previous.lerp(weights[PROMPTS], options.mix)


class TpprServer(LanderServer):
    settings: TpprSettings
    backbone: PromptedViT
    state_type: type[Record] = TpprState
    briefing_type: type[Record] = TpprBriefing

    def __init__(self, settings: TpprSettings, common: Common) -> None:
        super().__init__(settings, common)
        depth = self.backbone.depth
        if settings.tppr.projection and settings.tppr.first_block >= depth:
            raise TpprError(
                f"tppr.first_block must be below the backbone's {depth} blocks; "
                f"got {settings.tppr.first_block}."
            )

    def initial_state(self) -> TpprState:
        state = super().initial_state()
        return TpprState(**vars(state), previous=state.weights[PROMPTS][:, :0])

    def open_task(self, state: TpprState, task: Task) -> tuple[TpprState, TpprBriefing]:
        options = self.settings.tppr
        state, briefing = super().open_task(state, task)
        protected = {}
        if task.known and options.projection:
            prompts = briefing.teacher[PROMPTS]
            moments = block_moments(
                self.backbone, briefing.pool, prompts, options.first_block, options.unit_rows
            )
            for block, moment in moments.items():
                own = protected_directions(moment, options.energy, options.rank_rule)
                protected[str(block)] = own.to(self.backbone.device)
        if task.known and options.inter_replay != "off":
            state = replace(state, previous=state.weights[PROMPTS])
        if task.known and options.inter_replay == "learned":
            mix = state.previous.new_full((self.backbone.depth, 1, 1), options.mix)
            state = replace(state, weights=state.weights | {MIX_LOGITS: mix.logit(eps=1e-6)})
        return state, TpprBriefing(**vars(briefing), protected=protected)

    def absorb(self, state: TpprState, task: Task, round_index: int, total: Update) -> TpprState:
        options, last = self.settings.tppr, state.weights[PROMPTS]
        state = super().absorb(state, task, round_index, total)
        if options.intra_replay and round_index > 0:
            blended = last.lerp(state.weights[PROMPTS], options.alpha)
            state = replace(state, weights=state.weights | {PROMPTS: blended})
        return state

    def close_task(self, state: TpprState, task: Task) -> TpprState:
        if self.settings.tppr.inter_replay == "attention":
            return state  # the model keeps both sets
        return replace(state, weights=self.finished(state), previous=state.previous[:, :0])

    def finished(self, state: TpprState) -> Tensors:
        prompts = replayed_prompts(state.weights, state.previous, self.settings.tppr)
        return state.weights | {PROMPTS: prompts}


class TpprSite(LanderSite):
    settings: TpprSettings
    briefing: TpprBriefing

    def body(self, weights: Tensors) -> Tensor:
        if not self.task.known or self.settings.tppr.inter_replay == "off":
            return weights[PROMPTS]
        # P° need not travel: it is the teacher's prompts, or under attention their trained half.
        previous = self.briefing.teacher[PROMPTS][:, : self.settings.model.prompts]
        return replayed_prompts(weights, previous, self.settings.tppr)

    def optimizers(self) -> dict[str, tuple[Optimizer, float]]:
        if self.task.known and self.settings.tppr.inter_replay == "learned":
            return super().optimizers() | {MIX_LOGITS: ("adam", self.settings.tppr.mix_lr)}
        return super().optimizers()

    def constrain(self, weights: Tensors, start: Tensors) -> None:
        """Project the step that was taken, not the gradient: Adam would turn that back."""
        for block, protected in self.briefing.protected.items():
            if protected.numel():
                prompts, origin = weights[PROMPTS][int(block)], start[PROMPTS][int(block)]
                prompts.copy_(origin + remove_protected(prompts - origin, protected))


METHOD = Method(TpprSettings, TpprServer, TpprSite, needs=Need.PROMPTS)
