"""The sites' half. The encoder passes a site's images once, and all rounds read their patches."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.core.records import Record, Tensors
from tppr.core.seeding import torch_stream
from tppr.federated.averaging import TRAIN, Update
from tppr.federated.roles import Answer, Common, Site, one_by_one
from tppr.federated.task import Shard, Task
from tppr.federated.training import descend, log_frequencies
from tppr.methods.ingredients.summing import COUNT
from tppr.methods.queries.model import QueriedModel, QuerySettings
from tppr.methods.queries.records import (
    MEASURE,
    CountQueried,
    Measured,
    QueryBriefing,
    TrainQueries,
)
from tppr.nn.encoders.queries import Patches, queried
from tppr.nn.encoders.sight import beside
from tppr.nn.heads.trained import HEAD, affine
from tppr.statistics.sums import Statistics, pack

BATCH = 16

_DROPPED = 0.3
_SUMMED_AT_ONCE = 512
# They have hundreds of patches each, which is plenty for a correlation.
_CORRELATED_IMAGES = 64


@dataclass(frozen=True)
class _Sample:
    """The images that a site trains on, and what the encoder made of them."""

    rows: Tensor
    others: Tensor
    """The rows of the shard's other images."""
    whole: Tensor
    """The default model's features."""
    patches: dict[str, list[Patches]]
    """By depth and image, in half precision."""

    def at(self, depth: str, places: Tensor) -> Patches:
        chosen = [self.patches[depth][place] for place in places.tolist()]
        return Patches(*(torch.cat(parts).float() for parts in zip(*chosen, strict=True)))

    def queried(self, queries: Tensors, places: Tensor) -> Tensor:
        depths = self.patches
        return queried([self.at(depth, places) for depth in depths], [queries[d] for d in depths])

    def all_queried(self, queries: Tensors) -> Tensor:
        batches = torch.arange(len(self.rows)).split(BATCH)
        return torch.cat([self.queried(queries, places) for places in batches])


def evenly_by_class(labels: Tensor, stream: torch.Generator) -> Tensor:
    """A random order in which the classes take turns."""
    order = torch.randperm(len(labels), generator=stream)
    order = order[labels[order].argsort(stable=True)]
    turns = torch.arange(len(order)) - torch.searchsorted(labels[order], labels[order])
    return order[turns.argsort(stable=True)]


class QuerySite(Site):
    settings: QuerySettings
    briefing: QueryBriefing

    def __init__(
        self, settings: QuerySettings, common: Common, task: Task, briefing: QueryBriefing
    ) -> None:
        super().__init__(settings, common, task, briefing)
        self._model, self._samples = QueriedModel(settings, common), dict[int, _Sample]()

    def answers(self) -> dict[str, Answer]:
        steps = {MEASURE: self._measure, TRAIN: self._train, COUNT: self._count}
        return {name: one_by_one(step) for name, step in steps.items()}  # type: ignore[arg-type]

    def _sample(self, shard: Shard) -> _Sample:
        if shard.site not in self._samples:
            self._samples[shard.site] = self._encoded(shard)
        return self._samples[shard.site]

    def _encoded(self, shard: Shard) -> _Sample:
        stream = torch_stream(self.seed, "sample", self.task.index, shard.site)
        order, sight = evenly_by_class(shard.data.labels.cpu(), stream), self._model.sight
        rows, others = order.tensor_split([self.settings.queries.site_images])
        whole, patches = [], {str(depth): list[Patches]() for depth in sight.query_depths}
        for some in rows.split(sight.views_at_once):
            images = shard.data[some].images
            encoded = self.backbone.features(images, self.backbone.no_prompts, sight.taps)
            for seen in map(sight.seen, encoded.split(1)):
                whole.append(seen.pooled[:, : -sight.queried_width])
                for depth, kept in patches.items():
                    kept.append(Patches(*(p.half() for p in Patches.of(seen.patches[int(depth)]))))
        return _Sample(rows, others, torch.cat(whole), patches)

    def _measure(self, index: int, request: Record, shard: Shard) -> Measured:
        """The sample stands for all of the site's images."""
        sample, images = self._sample(shard), len(shard.data)
        features, correlations = sample.all_queried(self.briefing.queries).cpu().double(), {}
        for depth in sample.patches:
            places = torch.arange(min(len(sample.rows), _CORRELATED_IMAGES))
            rows = sample.at(depth, places).standard_VTC.flatten(0, 1)
            correlations[depth] = pack(rows.T @ rows) * (images / len(rows))
        sums = images * features.mean(0), images * features.square().mean(0)
        return Measured(torch.tensor(float(images)), *sums, correlations)

    def _train(self, index: int, request: TrainQueries, shard: Shard) -> Update:
        sample, options, start = self._sample(shard), self.settings.queries, request.weights
        stream = torch_stream(self.seed, TRAIN, self.task.index, index, shard.site)
        labels, dampings = shard.data.labels[sample.rows], self.briefing.dampings
        head = start[HEAD].clone().requires_grad_()
        steps = {d: torch.zeros_like(start[d], requires_grad=True) for d in sample.patches}
        width = len(request.centre) / len(steps)
        optimizer = torch.optim.Adam(
            [
                {"params": list(steps.values()), "lr": options.lr / width},
                {"params": [head], "lr": options.head_lr / width},
            ]
        )

        def queries() -> Tensors:
            return {d: start[d] + (dampings[d] @ s if dampings else s) for d, s in steps.items()}

        prior, losses = self._log_prior(labels), []
        for _ in range(int(request.steps)):
            places = torch.randperm(len(labels), generator=stream)[:BATCH]
            replayed, their_labels = self._replayed(len(places), stream)
            features = torch.cat([sample.queried(queries(), places), replayed])
            kept = (torch.rand(features.shape, generator=stream) > _DROPPED).to(features)
            inputs = (features - request.centre) / request.spread * kept / (1 - _DROPPED)
            targets = torch.cat([labels[places], their_labels])
            losses.append(
                descend(optimizer, F.cross_entropy(affine(inputs, head) + prior, targets))
            )
        loss = torch.stack(losses).mean()
        return Update.of(start, queries() | {HEAD: head}, loss, len(shard.data))

    def _log_prior(self, labels: Tensor) -> Tensor:
        """Of the real labels and as many replayed ones, so that the site's mix is not learned."""
        counts, known = labels.bincount(minlength=self.task.classes).float(), self.task.known
        counts[:known] += len(labels) / max(1, known)
        return log_frequencies(counts)

    def _replayed(self, count: int, stream: torch.Generator) -> tuple[Tensor, Tensor]:
        means, count = self.briefing.class_means, count * bool(self.task.known)
        labels = torch.randint(max(1, len(means)), (count,), generator=stream).to(means.device)
        noise = torch.randn(count, means.shape[1], generator=stream).to(means.device)
        return means[labels] + self.briefing.within * noise, labels

    def _count(self, index: int, request: CountQueried, shard: Shard) -> Statistics:
        sample, classes = self._sample(shard), self.task.classes
        model = self._model.under(request.queries)
        features = model.embed(beside(sample.whole, sample.all_queried(request.queries)))
        total = model.empty() + Statistics.of(features, shard.data.labels[sample.rows], classes)
        for rows in sample.others.split(_SUMMED_AT_ONCE):
            total += model.summed([shard.data[rows]], classes).statistics
        return total.rows(list(self.task.current))
