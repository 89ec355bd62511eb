"""What the methods that distil the previous model share: a teacher, and a pool to ask it about."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from pydantic import Field
from torch import Tensor

from tppr.data.transforms import augment, to_uint8
from tppr.devices import upload
from tppr.federation.roles import Common, Replay, Shard, Task
from tppr.federation.training import Batch
from tppr.heads.distillation import soft_cross_entropy
from tppr.methods.finetune import FinetuneBriefing, FinetuneServer, FinetuneSite
from tppr.network import Teacher
from tppr.records import Record, Tensors
from tppr.seeding import torch_stream
from tppr.settings import Section


class PoolOptions(Section):
    replay_batch: int = Field(default=8, ge=1, le=4096)
    """Pool images in a step."""
    pool_views: int = Field(default=1, ge=1, le=64)
    """Stored views of each pool image: itself, then augmented ones. The teacher sees each once."""

    def cost(self, pool: int, steps: float) -> float:
        return pool * self.pool_views + 2 * steps * self.replay_batch


@dataclass(frozen=True)
class TeacherBriefing(FinetuneBriefing):
    teacher: Tensors
    """The global model after the previous task. Empty in the first task."""


@dataclass(frozen=True)
class PoolBriefing(TeacherBriefing):
    pool: Tensor
    """uint8 images that stand in for the known classes. Empty in the first task."""


class TeacherServer(FinetuneServer):
    briefing_type: type[Record] = TeacherBriefing

    def teacher(self, state: Any) -> Teacher:
        return Teacher(self.network(state), self.finished(state))

    def open_task(self, state: Any, task: Task) -> tuple[Any, Any]:
        briefing = TeacherBriefing(state.whitening, self.finished(state) if task.known else {})
        return super().open_task(state, task)[0], briefing


class InvertingServer(TeacherServer):
    """Makes a pool from the teacher before each later task. Its state has a field `student`."""

    briefing_type: type[Record] = PoolBriefing

    @abstractmethod
    def synthesise(self, state: Any, stream: torch.Generator) -> tuple[Tensor, Tensors]:
        """The pool, and the weights of the student that learned from it."""

    def open_task(self, state: Any, task: Task) -> tuple[Any, Any]:
        pool = torch.zeros(0, dtype=torch.uint8)
        if task.known:
            pool, student = self.synthesise(state, torch_stream(self.seed, "synthesis", task.index))
            state = replace(state, student=student)
        state, briefing = super().open_task(state, task)
        return state, PoolBriefing(**vars(briefing), pool=pool)

    def replay(self, state: Any, briefing: PoolBriefing) -> Replay | None:
        if not len(briefing.pool):
            return None
        student = self.network(state).classifier(state.student) if state.student else None
        return Replay(briefing.pool, student)

    def absorb(self, state: Any, task: Task, round_index: int, total: Any) -> Any:
        return super().absorb(replace(state, student={}), task, round_index, total)


class TeacherSite(FinetuneSite):
    @cached_property
    def teacher(self) -> Teacher:
        return Teacher(self.network, self.briefing.teacher)


class PoolSite(TeacherSite):
    """Adds pool images to every batch of a later task."""

    def __init__(self, settings: Any, common: Common, task: Task, briefing: Any) -> None:
        super().__init__(settings, common, task, briefing)
        if task.known:
            self.pool = self.pool_views()
            # The teacher is constant within a task, so it sees each view once.
            self.pool_features = self.backbone.features(self.pool, self.teacher.body)

    @property
    @abstractmethod
    def options(self) -> PoolOptions: ...

    def pool_views(self) -> Tensor:
        stream, pool = torch_stream(self.seed, "pool views", self.task.index), self.briefing.pool
        views = [
            to_uint8(augment(pool, self.settings.train.augment, stream))
            for _ in range(self.options.pool_views - 1)
        ]
        return torch.cat([pool, *views])

    def distillation(self, old_logits: Tensor, replayed: Tensor) -> Tensor:
        return soft_cross_entropy(old_logits, self.teacher.logits(self.pool_features[replayed]))

    def batches(self, shard: Shard, round_index: int) -> Iterator[Batch]:
        if not self.task.known:
            yield from super().batches(shard, round_index)
            return
        stream = torch_stream(self.seed, "replay", self.task.index, round_index, shard.site)
        order = upload(torch.randperm(len(self.pool), generator=stream), self.backbone.device)
        size = self.options.replay_batch
        for step, batch in enumerate(super().batches(shard, round_index)):
            places = torch.arange(step * size, (step + 1) * size, device=order.device)
            rows = order[places % len(order)]
            inputs = torch.cat([batch.inputs, self.backbone.prepare(self.pool[rows])])
            yield replace(batch, inputs=inputs, replayed=rows)

    def groups(self, batch: Batch) -> Sequence[Tensor]:
        return [part for part in batch.inputs.tensor_split([len(batch.labels)]) if len(part)]
