"""Methods that train nothing: their model is a function of statistics, summed in one pass.

Such a method is a `StatisticsModel`. A lesson uses that directly, and an experiment through the
server and the site here.
"""

import hashlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor

from tppr.core.label_sets import labels_of
from tppr.core.records import STORED_AS, Record, Tensors
from tppr.core.settings import Section
from tppr.data.images import Images, digest_of
from tppr.data.names import ClassIndex
from tppr.data.streams import pictures_in, pixels_of
from tppr.federated.method import Method
from tppr.federated.phases import IfMissing, Phase, Phases, nothing
from tppr.federated.roles import Answer, Common, Server, Site, one_by_one
from tppr.federated.task import Shard, Task
from tppr.nn.encoders.kinds import Need
from tppr.nn.encoders.readout import Readout, readout_as_tensor
from tppr.nn.encoders.sight import Sight, blended
from tppr.nn.heads.classifier import Classifier, directions
from tppr.statistics.contrasts import Contrasts
from tppr.statistics.sums import STEP, Statistics, on_grid, total_of
from tppr.storage.checkpoint import Checkpoint, Position
from tppr.storage.documents import Document
from tppr.storage.files import tensor_bytes

logger = logging.getLogger(__name__)

COUNT = "count"

_SUMMED_AT_ONCE = 512
_SECONDS_WORTH_SAVING = 20
_NONE, _NO = torch.zeros(0, dtype=torch.int64), torch.tensor([False])


@dataclass(frozen=True)
class Summed(Record):
    """Only the statistics may leave their site."""

    statistics: Statistics
    feature_hashes: Tensor
    """Of what each image added. Taking it out again must subtract the same."""


class StatisticsModel(ABC):
    """Which features are summed, and how the classifier follows from their statistics."""

    corrects_for_sites = False
    inspects = False
    """Whether it serves a `Purpose`, and has heat maps."""
    trains = False
    """Whether sites train its `queries`, from which no image can be taken out."""

    def __init__(self, settings: Any, common: Common) -> None:
        self.settings, self.encoder, self.seed = settings, common.encoder, common.seed
        self.purpose, self.queries = common.purpose, Tensors()

    def under(self, queries: Tensors, reads_them: bool = False) -> Self:
        """With these prompts' features. Unless it `reads_them`, its head gives them no weight."""
        return self

    @property
    def version(self) -> str:
        """Tells a pass under these prompts from one under others."""
        return hashlib.sha256(tensor_bytes(self.queries)).hexdigest()[:16] if self.queries else ""

    @property
    @abstractmethod
    def readout(self) -> Readout: ...

    @abstractmethod
    def solve(
        self, statistics: Statistics, classes: int, contrasts: Contrasts | None = None
    ) -> Classifier:
        """Further rows are of dropped classes. Their images are still in the second moment, so the
        head is solved with them, and then given no row for them."""

    def head(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        """`solve`, for the model's purpose."""
        return self.solve(statistics, len(names), contrasts)

    def classifier(
        self, statistics: Statistics, names: Sequence[str], contrasts: Contrasts | None = None
    ) -> Classifier:
        """The `head`, with all else that a lesson saves."""
        return self.head(statistics, names, contrasts)

    @cached_property
    def sight(self) -> Sight:
        return Sight(self.encoder, self.readout)

    @property
    def width(self) -> int:
        return self.sight.width

    def empty(self, classes: int = 0, noisy: bool = False) -> Statistics:
        depths = self.sight.patch_depths
        patches = Statistics.empty(self.sight.channels(depths[0]), 1) if depths else None
        return Statistics.empty(self.width, classes, noisy).with_patches(patches)

    def good_labels(self, names: Sequence[str]) -> Tensor:
        """Those of the model's classes that are the good one, or have it among their labels."""
        if not self.purpose.good:
            return _NONE
        good = ClassIndex([self.purpose.good])
        is_good = [0 in good.labels(labels_of(name)) for name in names]
        return torch.tensor(is_good).nonzero().flatten()

    def linear(self, weight: Tensor, bias: Tensor) -> Classifier:
        none, taps = torch.zeros(0), readout_as_tensor(self.readout)
        classifier = Classifier(self.encoder.no_prompts, none, none, weight, bias, taps=taps)
        return replace(classifier, queries=self.queries).to(self.encoder.device)

    def seconds_to_solve(self) -> float:
        return 0.0

    def embed(self, features: Tensor) -> Tensor:
        """In float64, so that its own rounding cannot move a feature across a step."""
        return directions(features.cpu().double())

    def read(self, views: Tensor, is_good: Tensor = _NO) -> tuple[Tensor, Statistics | None]:
        """Of what `pixels_of` gives: each picture's feature, and the good ones' patches."""
        sight, pooled, patches = self.sight, [], None
        each = len(views) // (pictures := pictures_in(views, self.purpose.tiles))
        is_detailed = torch.arange(each) >= sight.first_detailed
        counts = (is_good.expand(pictures)[:, None] & is_detailed).flatten()
        at_once = sight.views_at_once
        for part, counted in zip(views.split(at_once), counts.split(at_once), strict=True):
            encoded = self.encoder.features(part, self.encoder.no_prompts, sight.taps).cpu()
            # One by one, so that no sum's rounding depends on a view's company.
            for view, is_counted in zip(encoded.split(1), counted, strict=True):
                pooled.append((seen := sight.seen(view.double())).pooled)
                if is_counted:
                    tokens_TC = blended(seen, sight.patch_depths)[0]
                    more = Statistics.of(tokens_TC, torch.zeros(len(tokens_TC)).long(), 1)
                    patches = total_of([patches, more])
        return self.embed(sight.features(torch.cat(pooled).unflatten(0, (-1, each)))), patches

    def summed(
        self,
        parts: Sequence[Images],
        classes: int,
        checkpoint: Checkpoint | None = None,
        statistics_of: Callable[[Tensor, Tensor, int], Statistics] = Statistics.of,
        good: Tensor = _NONE,
    ) -> Summed:
        """Memory stays flat. A long pass goes on from its checkpoint, which ends up complete.

        The images with a label among the `good` ones give their patches too.
        """
        done = Summed(self.empty(classes), torch.zeros(0).long())
        if checkpoint and checkpoint.account(Document):
            done = checkpoint.state(Summed)
            logger.info(
                "Resuming the interrupted lesson after %d images.", len(done.feature_hashes)
            )
        total, saved_at = sum(map(len, parts)), time.monotonic()
        for features, labels, patches in self._batches(parts, len(done.feature_hashes), good):
            new = statistics_of(features, labels, classes).with_patches(patches)
            statistics = done.statistics + new
            done = Summed(statistics, torch.cat([done.feature_hashes, hashes_of(features)]))
            is_due = time.monotonic() - saved_at >= _SECONDS_WORTH_SAVING
            if checkpoint and (is_due or len(done.feature_hashes) == total):
                checkpoint.save(Position(done), Document())
                saved_at = time.monotonic()
        return done

    def _batches(
        self, parts: Sequence[Images], skip: int, good: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Statistics | None]]:
        """Of features, labels and patches. Large ones sum faster, but a slow pass is to be saved
        often."""
        for part in parts:
            rest, skip = part[skip:], max(0, skip - len(part))
            waiting, patches, first, last, started = list[Tensor](), None, 0, 0, time.monotonic()
            for views in pixels_of(rest):
                labels = rest.labels[last : last + pictures_in(views, self.purpose.tiles)]
                features, more = self.read(views, torch.isin(labels.cpu(), good))
                waiting.append(features)
                patches, last = total_of([patches, more]), last + len(labels)
                is_due = time.monotonic() - started >= _SECONDS_WORTH_SAVING
                if is_due or last == len(rest) or last - first >= _SUMMED_AT_ONCE:
                    yield torch.cat(waiting), rest.labels[first:last], patches
                    waiting, patches, first, started = [], None, last, time.monotonic()


def hashes_of(features: Tensor) -> Tensor:
    steps = (on_grid(features) / STEP).int().numpy()
    return torch.tensor([digest_of(row) for row in steps], dtype=torch.int64)


@dataclass(frozen=True)
class StatisticsState(Record):
    statistics: Statistics = field(metadata={STORED_AS: "sums"})
    contrasts: Contrasts = field(default_factory=Contrasts)
    """An experiment deals one data set out, so its sites do not differ, and it keeps none."""


State = TypeVar("State", bound=StatisticsState)


class StatisticsServer(Server[State]):
    state_type = cast(type[State], StatisticsState)
    briefing_type: type[Record] = Record

    def __init__(self, model: type[StatisticsModel], settings: Section, common: Common) -> None:
        super().__init__(settings, common)
        self.model = model(settings, common)

    def initial_state(self) -> State:
        return self.state_type(self.model.empty())

    def open_task(self, state: State, task: Task) -> tuple[State, Record]:
        return state, Record()

    def phases(self, task: Task) -> Phases[State]:
        def added(state: State, task: Task, _: int, total: Statistics) -> State:
            rows = max(task.classes, state.statistics.classes)  # a model may have dropped some
            return replace(state, statistics=state.statistics + total.spread(task.current, rows))

        def blank(*_: object) -> Statistics:
            return self.model.empty(len(task.current))

        return [Phase(COUNT, Statistics, IfMissing.BEGIN_AGAIN, nothing, blank, added)]

    def classifier(self, state: State) -> Classifier:
        return self.model.solve(state.statistics, state.statistics.classes)

    def trainable_parameters(self, state: State) -> tuple[int, int]:
        return 0, 0

    def cost(self, task: Task, images: int) -> float:
        return images

    def other_seconds(self, task: Task, sites: int) -> float:
        return self.model.seconds_to_solve()


class StatisticsSite(Site):
    def __init__(
        self, model: type[StatisticsModel], settings: Section, common: Common, task: Task, _: Record
    ) -> None:
        super().__init__(settings, common, task, Record())
        self._model = model(settings, common)

    def answers(self) -> dict[str, Answer]:
        return {COUNT: one_by_one(self._count)}

    def _count(self, index: int, request: Record, shard: Shard) -> Statistics:
        summed = self._model.summed([shard.data], self.task.classes)
        return summed.statistics.rows(list(self.task.current))


@dataclass(frozen=True, kw_only=True)
class StatisticsMethod(Method):
    model: type[StatisticsModel]
    noisy_model: type[StatisticsModel] | None = None
    """Its form under a privacy budget, if it has one. Its features have at most unit length."""

    @property
    def holds_out(self) -> bool:
        return self.model.trains

    @classmethod
    def of(cls, settings: type[Section], model: type[StatisticsModel], **more: Any) -> Self:
        halves = partial(StatisticsServer, model), partial(StatisticsSite, model)
        return cls(
            settings, *halves, needs=Need.PRETRAINED, calibrates_itself=True, model=model, **more
        )
