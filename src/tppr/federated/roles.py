"""A method is a server half and a site half that exchange records.

For each task the server writes one briefing, then holds the rounds of its phases. In a round it
sends one request to every site and gets back the *sum* of their replies, never one reply or image.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from torch import Tensor

from tppr.core.records import Record
from tppr.core.settings import Section
from tppr.federated.phases import Phases, State
from tppr.federated.task import Shard, Task
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.heads.classifier import Classifier


class Purpose(NamedTuple):
    """What a model is asked beyond one class for each squeezed picture."""

    multi_label: bool = False
    good: str | None = None
    tiles: int = 0

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}" for name, value in self._asdict().items() if value]


@dataclass(frozen=True)
class Common:
    """What every party has before any message is sent."""

    encoder: Encoder
    seed: int
    purpose: Purpose = field(default_factory=Purpose)


@dataclass(frozen=True)
class Replay:
    """For the report: what a method made in place of the known classes' images."""

    images: Tensor
    """uint8"""
    student: Classifier | None = None
    """A model that has learned from those images alone."""


class Server(ABC, Generic[State]):
    """Holds nothing that changes: each step takes a state and returns the next one.

    float64 tensors, such as a round's total, are on the CPU; all others on the encoder's device.
    A subclass annotates `settings` with its kind of them.
    """

    state_type: type[State]
    briefing_type: type[Record]

    def __init__(self, settings: Section, common: Common) -> None:
        self.settings = settings
        self.backbone = common.encoder
        self.seed = common.seed

    @abstractmethod
    def initial_state(self) -> State: ...

    @abstractmethod
    def open_task(self, state: State, task: Task) -> tuple[State, Record]:
        """Return the next state, and the briefing that each site gets once for this task."""

    @abstractmethod
    def phases(self, task: Task) -> Phases[State]: ...

    def held_out_phases(self, task: Task) -> Phases[State]:
        """Rounds that add the images which calibration held out, if the method can do so without
        training."""
        return ()

    def close_task(self, state: State, task: Task) -> State:
        return state

    @abstractmethod
    def classifier(self, state: State) -> Classifier:
        """The model to evaluate and ship, from the state after a task."""

    @abstractmethod
    def trainable_parameters(self, state: State) -> tuple[int, int]:
        """How many numbers training changes: in the prompts, and in all."""

    @abstractmethod
    def cost(self, task: Task, images: int) -> float:
        """About how many encoder passes the task takes, for the time left.

        An image counts once going forward, and once more if a gradient comes back.
        """

    def flops(self, task: Task, images: int) -> float:
        """About how many operations those passes take, without running them."""
        return self.cost(task, images) * self.backbone.pass_flops(self.backbone.no_prompts).forward

    def passes_to_classify(self, task: Task) -> int:
        """Of one image, by the model after `task`."""
        return 1

    def other_seconds(self, task: Task, sites: int) -> float:
        """About how long the task spends on large work outside the encoder."""
        return 0.0

    def replay(self, state: State, briefing: Record) -> Replay | None:
        """Given what `open_task` returned."""
        return None


Answer = Callable[[int, Any, Sequence[Shard]], Iterable[Record]]
"""From the round within the phase, the request and the shards: one reply for each shard, made from
that shard alone, in any order.

A real site has one shard. A simulation passes all, so that they can share passes through the
encoder; yield the replies as they are ready, so that memory stays flat.
"""


def one_by_one(reply: Callable[[int, Any, Shard], Record]) -> Answer:
    return lambda index, request, shards: (reply(index, request, shard) for shard in shards)


class Site(ABC):
    """Built anew for each task. All that it holds follows from the briefing and the shards, so
    simulated sites share one instance and a restarted site loses nothing.

    A subclass annotates `settings` and `briefing` with its kinds of them.
    """

    def __init__(self, settings: Section, common: Common, task: Task, briefing: Record) -> None:
        self.settings = settings
        self.backbone = common.encoder
        self.seed = common.seed
        self.task = task
        self.briefing = briefing

    @abstractmethod
    def answers(self) -> Mapping[str, Answer]:
        """By the name of the phase."""
