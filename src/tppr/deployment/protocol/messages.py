"""All that crosses between hosts: a line of JSON, then named tensors in the safetensors format."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from tppr.errors import TpprError
from tppr.federation.new_images import Split
from tppr.federation.task import Task
from tppr.heads.sums import counts_fault
from tppr.methods import all_methods
from tppr.privacy.masks import Masking
from tppr.records import Record, Tensors
from tppr.storage.documents import Hex256
from tppr.storage.files import tensor_bytes
from tppr.storage.model_folder import ModelCard

VERSION = version("tppr")
MASKED = "masked"
"""The name of a masked reply's one tensor."""
MOST_CLASSES = 10_000
LONGEST_CLASS_NAME = 255

PROBLEMS = {
    "images": "it cannot read its images",
    "classes": f"it has over {MOST_CLASSES} classes, or a name over {LONGEST_CLASS_NAME} letters",
    "changed": "its images have changed since the task began",
    "backbone": "it cannot load the same backbone",
    "withdrawal": "it has not asked to withdraw, or has lost the sums that it gave",
    "non-finite": "its reply has values that are not finite",
    "overflow": "its values overflow a masked sum",
    "failed": "it has failed; its own log says why",
}
"""All that a site tells of a failure. An exception's text could hold a file's name."""


class Header(BaseModel):
    """Its field must stay, so that any two versions can tell that they differ."""

    version: str = Field(default_factory=lambda: VERSION, pattern=r"^[\w.+!-]{1,64}$")


class Survey(Header):
    """Read your new images, and name their classes. Tensor: the model's own image digests."""

    kind: Literal["survey"] = "survey"
    settings: dict[str, Any]
    backbone_sha256: Hex256
    number: int
    jobs: list[Hex256]
    """The model's lessons so far. What the site gave to any other has not counted."""


class Summed(Header):
    """An order whose replies are added up."""

    masking: Masking | None = None


class InLesson(Summed):
    job: Hex256
    task: Task
    summaries: list[Hex256]
    """The fingerprints of the sites that take part."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Today's class by a former name."""


class Count(InLesson):
    """The reply is a `ClassCounts`."""

    kind: Literal["count"] = "count"


class Round(InLesson):
    """Tensors: the request, and the briefing until the site is known to have it."""

    kind: Literal["round"] = "round"
    settings: dict[str, Any]
    split: Split
    phase: str
    index: int = Field(ge=0)
    """Within the phase."""
    number: int = Field(ge=0)
    """Within the task."""
    request_type: str
    briefing_type: str | None = None


class Calibrate(InLesson):
    """Tensors: the classifier. The reply is a `CalibrationSums`."""

    kind: Literal["calibrate"] = "calibrate"


class Withdraw(Header):
    """Only for a site that has asked to. The reply is the `Sums` of all that it gave."""

    kind: Literal["withdraw"] = "withdraw"
    rows: dict[Hex256, list[int | None]]
    """For each job, where in the reply each row of the site's sums belongs."""
    row_count: int = Field(ge=1, le=10**6)


class Deliver(Header):
    """Keep this model. Tensors: its parts."""

    kind: Literal["deliver"] = "deliver"
    card: ModelCard


class Score(Summed):
    """Try the model just delivered on your held-out images. The reply is a `ScoreCounts`."""

    kind: Literal["score"] = "score"


Order = Annotated[
    Survey | Count | Round | Calibrate | Withdraw | Deliver | Score, Field(discriminator="kind")
]


class DataSummary(BaseModel):
    classes: list[Annotated[str, Field(max_length=LONGEST_CLASS_NAME)]] = Field(
        max_length=MOST_CLASSES
    )
    """Of the site's new images, in their order. Empty if it has none."""
    fingerprint: Hex256
    """Changes with those images. It is keyed, so it tells nothing else about them."""
    withdraws: bool = False


class Reply(Header):
    problem: str | None = None
    """A key of `PROBLEMS`."""
    summary: DataSummary | None = None


@dataclass(frozen=True)
class ClassCounts(Record):
    counts: Tensor
    """New images by label."""
    held: Tensor
    """How many of them are held out."""

    def fault(self, images: int) -> str | None:
        return counts_fault(self.counts, images) or counts_fault(self.held, int(self.counts.sum()))


@dataclass(frozen=True)
class ScoreCounts(Record):
    right: Tensor
    """Held-out images that the model got right, by label."""
    wrong: Tensor

    @classmethod
    def zeros(cls, classes: int) -> Self:
        return cls(torch.zeros(classes).long(), torch.zeros(classes).long())

    def fault(self, images: int) -> str | None:
        return counts_fault(self.right, images) or counts_fault(self.wrong, images)


def pack(header: Header, tensors: Tensors | None = None) -> bytes:
    return header.model_dump_json().encode() + b"\n" + tensor_bytes(tensors or {})


def unpack(payload: bytes) -> tuple[bytes, Tensors]:
    """The header's JSON, and the tensors."""
    header, _, body = payload.partition(b"\n")
    # Copies, as in a checkpoint: a product's rounding can depend on alignment.
    return header, {name: own.clone() for name, own in safetensors.torch.load(body).items()}


def type_name(kind: type[Record]) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def record_type(name: str) -> type[Record]:
    """Among those that the methods have defined. Nothing is imported by the other side's word."""
    all_methods()
    for kind in _family(Record):
        if type_name(kind) == name:
            return kind
    raise TpprError(f"The server sent an unknown kind of record: {name!r}.")


def _family(kind: type[Record]) -> Iterator[type[Record]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
