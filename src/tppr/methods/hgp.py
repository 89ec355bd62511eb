"""HGP (Salami et al., "Federated Class-Incremental Learning with Hierarchical Generative
Prototypes", 2024).

Sites train prompts and the head, and describe each of their classes by a diagonal Gaussian. After
every average, the server rebalances the head on features drawn from the mixture of those. Old
classes keep their Gaussians.

Shapes: S sites, N classes of this task, G Gaussians, D width.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.core.devices import upload
from tppr.core.records import BySite, Record, Tensors
from tppr.core.seeding import torch_stream
from tppr.core.settings import Section
from tppr.federated.averaging import Train, Update
from tppr.federated.method import Method
from tppr.federated.task import Shard, Task
from tppr.federated.training import TrainSettings, descend
from tppr.methods.finetune import FinetuneServer, FinetuneSite, FinetuneState, NetworkSettings
from tppr.nn.encoders.kinds import Need
from tppr.nn.heads.trained import HEAD, TrainedHead
from tppr.nn.network import ModelSettings
from tppr.statistics.sums import counts_fault

_MOMENTUM = 0.9


class HgpOptions(Section):
    epochs: int = Field(default=5, ge=0)
    """Of the rebalancing. Each takes as many steps as there are classes."""
    samples: int = Field(default=256, ge=1, le=65536)
    """Features drawn for a step, and so for each class in an epoch."""
    lr: float = Field(default=0.001, ge=0)
    """For SGD with a momentum of 0.9."""
    spread: float = Field(default=3.0, ge=0)
    """Multiplies the variances."""
    temperature: float = Field(default=0.1, gt=0)
    """Divides the logits, once they have length 1."""


class HgpModel(ModelSettings):
    blocks: int = Field(default=5, ge=0)


class HgpTraining(TrainSettings):
    prompt_lr: float = Field(default=0.0002, ge=0)


class HgpSettings(NetworkSettings):
    train: HgpTraining = HgpTraining()
    model: HgpModel = HgpModel()
    hgp: HgpOptions = HgpOptions()


@dataclass(frozen=True)
class SiteGaussians(BySite):
    """Of the features as the head reads them."""

    counts: Tensor
    """(S, N)"""
    means: Tensor
    """(S, N, D); so is `variances`."""
    variances: Tensor

    def fault(self, images: int) -> str | None:
        if (self.variances < 0).any() or not self.counts.any():
            return "its Gaussians are not possible"
        return counts_fault(self.counts, images)


@dataclass(frozen=True)
class HgpUpdate(Update):
    by_class: SiteGaussians


@dataclass(frozen=True)
class Mixture(Record):
    """A row for each class that a site held in a task. All float64, on the CPU."""

    origins: Tensor
    """(G, 2): the task and the site."""
    labels: Tensor
    counts: Tensor
    means: Tensor
    variances: Tensor

    @classmethod
    def empty(cls, width: int) -> Self:
        shapes = (0, 2), (0,), (0,), (0, width), (0, width)
        return cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def renewed(self, sent: SiteGaussians, task: Task) -> "Mixture":
        """A site's new Gaussians replace those of its last round, if that was in this task."""
        held = sites, places = sent.counts.nonzero(as_tuple=True)
        origins = F.pad(sent.site[sites, None], (1, 0), value=task.index)
        labels = torch.tensor(task.current).double()[places]
        new = origins, labels, sent.counts[held], sent.means[held], sent.variances[held]
        kept = (self.origins[:, 0] != task.index) | ~torch.isin(self.origins[:, 1], sent.site)
        pairs = zip(vars(self).values(), new, strict=True)
        return Mixture(*(torch.cat([old[kept], added]) for old, added in pairs))

    def draw(self, count: int, spread: float, stream: torch.Generator) -> tuple[Tensor, Tensor]:
        """Features and labels: each class equally often, and its sites by their counts."""
        labels = self.labels.long()
        shares = self.counts / labels.bincount(self.counts)[labels]
        rows = torch.multinomial(shares, count, replacement=True, generator=stream)
        noise = torch.randn(count, self.means.shape[1], generator=stream)
        deviations = (spread * self.variances[rows].float()).sqrt()
        return self.means[rows].float() + deviations * noise, labels[rows]


@dataclass(frozen=True)
class HgpState(FinetuneState):
    mixture: Mixture


def rebalanced(
    head: TrainedHead, rows: Tensor, mixture: Mixture, options: HgpOptions, stream: torch.Generator
) -> Tensor:
    rows = rows.clone().requires_grad_()
    optimizer = torch.optim.SGD([rows], options.lr, _MOMENTUM)
    for _ in range(options.epochs * len(rows)):
        drawn = mixture.draw(options.samples, options.spread, stream)
        features, labels = (upload(tensor, rows.device) for tensor in drawn)
        logits = F.normalize(head.logits(features, rows)) / options.temperature
        descend(optimizer, F.cross_entropy(logits, labels))
    return rows.detach()


class HgpServer(FinetuneServer[HgpState, HgpUpdate]):
    settings: HgpSettings
    state_type = HgpState
    update_type = HgpUpdate

    def initial_state(self) -> HgpState:
        return HgpState(**vars(super().initial_state()), mixture=Mixture.empty(self.backbone.width))

    def blank_reply(self, state: HgpState, task: Task, round_index: int) -> HgpUpdate:
        rows = torch.zeros(1, len(task.current), self.backbone.width)
        by_class = SiteGaussians(torch.zeros(1), rows[..., 0], rows, rows)
        return HgpUpdate(**vars(Update.blank(state.weights)), by_class=by_class)

    def absorb(self, state: HgpState, task: Task, round_index: int, total: HgpUpdate) -> HgpState:
        weights = total.applied_to(state.weights)
        mixture = state.mixture.renewed(total.by_class, task)
        stream = torch_stream(self.seed, "rebalance", task.index, round_index)
        head = self.network(state).head
        weights[HEAD] = rebalanced(head, weights[HEAD], mixture, self.settings.hgp, stream)
        return replace(state, weights=weights, mixture=mixture)

    def cost(self, task: Task, images: int) -> float:
        return super().cost(task, images) + self.settings.rounds * images


class HgpSite(FinetuneSite):
    @torch.no_grad()
    def reply(self, request: Train, shard: Shard, trained: Tensors, loss: Tensor) -> HgpUpdate:
        features = self.backbone.features(shard.data.images, self.network.params(trained))
        embedded = self.network.embed(features)
        members = (self.current_labels[:, None] == shard.data.labels).to(embedded)
        counts = members.sum(1, keepdim=True)
        means = members @ embedded / counts.clamp(min=1)
        variances = members @ (embedded - members.T @ means).square() / (counts - 1).clamp(min=1)
        site = torch.tensor([float(shard.site)])
        by_class = SiteGaussians(site, counts.T, means[None], variances[None])
        return HgpUpdate(**vars(super().reply(request, shard, trained, loss)), by_class=by_class)


METHOD = Method(HgpSettings, HgpServer, HgpSite, needs=Need.ADAPTER, exposes_sites=True)
