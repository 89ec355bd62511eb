"""TPPR (Ke et al., "Task-Aware Prompt Gradient Projection for Parameter-Efficient Tuning Federated
Class-Incremental Learning", ICCV 2025): LANDER's ingredients on deep prompts, and three switches.

P is the server's prompts, p a site's, and P° the server's at the end of the previous task.

    eq. 3–6    projection          `protected_directions`, `project_step`
    eq. 7      intra-task replay   `blended_prompts`
    eq. 8–10   inter-task replay   `replayed_prompts`

Shapes: L prompts, D width, R protected directions.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from tppr.adapters.adapter import Optimizer
from tppr.adapters.prompts import PROMPTS
from tppr.adapters.subspace import RankRule, block_moments, leading_directions
from tppr.encoders.kinds import Need
from tppr.encoders.vit import PromptedViT
from tppr.errors import TpprError
from tppr.federation.averaging import Update
from tppr.federation.roles import Common, Method, Replay
from tppr.federation.task import Shard, Task
from tppr.federation.training import Batch
from tppr.methods.finetune import FinetuneServer, FinetuneSite
from tppr.methods.ingredients.pool import Pool, shown_replay
from tppr.methods.lander import (
    LanderBriefing,
    LanderLoss,
    LanderSettings,
    LanderState,
    TextReplay,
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


def protected_directions(
    vit: PromptedViT, pool: Tensor, previous: Tensor, options: TpprOptions
) -> Tensors:
    """Eq. 3–5: for each block u ≥ u_s, the leading right singular vectors U of the rows
    s = (a patch token of the pool, as it enters u) + P°_u. The others are the paper's V₀.

    They are the eigenvectors of the rows' second moment, so the rows are never formed.
    """
    moments = block_moments(vit, pool, previous, options.first_block, options.unit_rows)
    return {
        str(block): leading_directions(moment, options.energy, options.rank_rule).to(vit.device)
        for block, moment in moments.items()
    }


def project_step(step_LD: Tensor, protected_DR: Tensor) -> Tensor:
    """Eq. 6: Δp·V₀V₀ᵀ, where V₀V₀ᵀ = I − UUᵀ."""
    return step_LD - step_LD @ protected_DR @ protected_DR.mT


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


class TpprServer(FinetuneServer):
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
        self.text_replay = TextReplay(self, settings)

    def initial_state(self) -> TpprState:
        state = self.text_replay.initial_state(super().initial_state())
        return TpprState(**vars(state), previous=state.weights[PROMPTS][:, :0])

    def open_task(self, state: TpprState, task: Task) -> tuple[TpprState, TpprBriefing]:
        options, protected = self.settings.tppr, Tensors()
        state, briefing = self.text_replay.open_task(state, task)
        if task.known and options.projection:
            prompts = briefing.teacher[PROMPTS]
            protected = protected_directions(self.backbone, briefing.pool, prompts, options)
        if task.known and options.inter_replay != "off":
            state = replace(state, previous=state.weights[PROMPTS])
        if task.known and options.inter_replay == "learned":
            mix = state.previous.new_full((self.backbone.depth, 1, 1), options.mix)
            state = replace(state, weights=state.weights | {MIX_LOGITS: mix.logit(eps=1e-6)})
        state, _ = super().open_task(state, task)
        return state, TpprBriefing(**vars(briefing), protected=protected)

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

    def replay(self, state: TpprState, briefing: TpprBriefing) -> Replay | None:
        return shown_replay(briefing.pool, self.network(state), state.student)

    def cost(self, task: Task, images: int) -> float:
        return super().cost(task, images) + self.text_replay.cost(task, images)


class TpprSite(FinetuneSite):
    settings: TpprSettings
    briefing: TpprBriefing

    def __init__(self, settings: TpprSettings, common: Common, task: Task, briefing: Any) -> None:
        super().__init__(settings, common, task, briefing)
        self.pool = Pool(self, settings.lander)
        self.lander_loss = LanderLoss(self, self.pool, settings.lander)

    def batches(self, shard: Shard, round_index: int) -> Iterator[Batch]:
        return self.pool.added_to(super().batches(shard, round_index), shard, round_index)

    def body(self, weights: Tensors) -> Tensor:
        if not self.task.known or self.settings.tppr.inter_replay == "off":
            return weights[PROMPTS]
        # P° need not travel: it is the teacher's prompts, or under attention their trained half.
        previous = self.briefing.teacher[PROMPTS][:, : self.settings.model.prompts]
        return replayed_prompts(weights, previous, self.settings.tppr)

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        return self.lander_loss(weights, features, batch)

    def optimizers(self) -> dict[str, tuple[Optimizer, float]]:
        rules = super().optimizers() | self.settings.text_map_optimizer()
        if self.task.known and self.settings.tppr.inter_replay == "learned":
            rules[MIX_LOGITS] = "adam", self.settings.tppr.mix_lr
        return rules

    def constrain(self, weights: Tensors, start: Tensors) -> None:
        """Project the step that was taken, not the gradient: Adam would turn that back."""
        for block, protected in self.briefing.protected.items():
            if protected.numel():
                prompts, origin = weights[PROMPTS][int(block)], start[PROMPTS][int(block)]
                prompts.copy_(origin + project_step(prompts - origin, protected))


METHOD = Method(TpprSettings, TpprServer, TpprSite, needs=Need.PROMPTS)
