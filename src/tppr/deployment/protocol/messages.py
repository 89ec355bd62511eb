"""All that crosses between hosts: a line of JSON, then named tensors in the safetensors format."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self

import safetensors.torch
import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.records import Record, Tensors, under
from tppr.federated.new_images import Split
from tppr.federated.task import Task
from tppr.methods import all_methods
from tppr.privacy.masks import Masking
from tppr.privacy.terms import LONGEST_CLASS_NAME, MOST_CLASSES, Terms
from tppr.statistics.sums import counts_fault
from tppr.storage.documents import Hex256
from tppr.storage.files import tensor_bytes
from tppr.storage.model_folder import ModelCard

VERSION = version("tppr")
PROTOCOL = 3
"""Raise it with any change to a message or a setting. Both sides must have the same."""

NO_STATISTICS = "rule methods, on statistics"
PROBLEMS = {
    "images": "it cannot read its images",
    "classes": f"it has over {MOST_CLASSES} classes, or a name over {LONGEST_CLASS_NAME} letters",
    "changed": "its images have changed since the task began",
    "encoder": "it cannot load the same encoder",
    "record": "it has lost its record of what it gave to an earlier lesson",
    "withdrawal": "it has not asked to withdraw, or has lost the statistics that it gave",
    "non-finite": "its reply has values that are not finite",
    "overflow": "its values overflow a masked sum",
    "empty": "it has no images for this sum, and does not pass zeros off as a part",
    "restarted": "it has restarted since the order that it was to finish",
    "left": "it has withdrawn, and takes no model",
    "protocol": "it cannot read this server's protocol",
    "settings": "it does not know this order, method or a setting; it may need a newer tppr",
    "extra": "it lacks the privacy extra",
    "signature": "the order is not signed with the key of its invitation; see tppr site trust",
    "replayed": "it has seen this order, or a later one, before",
    "nonce": "it has masked a reply under this nonce before, or since under another",
    "budget": "its groups or its record of the budget forbid this lesson; its own log says why",
    "unpaid": "the privacy budget does not pay for this reply",
    "rules": "it cannot read its rules",
    "rule methods": "its rule 'methods' does not accept this method",
    NO_STATISTICS: "its rule 'methods' accepts this method only without statistics",
    "rule encoders": "its rule 'encoders' does not accept this encoder",
    "rule largest_epsilon": "its rule 'largest_epsilon' asks for a budget, or a smaller ε",
    "rule largest_delta": "its rule 'largest_delta' asks for a smaller δ",
    "rule masks_required": "its rule 'masks_required' asks for masks, and another giver",
    "rule fewest_sites": "its rule 'fewest_sites' asks for a sum that more sites give to",
    "rule peers": "its rule 'peers' asks for a masked sum with only the sites that it has pinned",
    "failed": "it has failed; its own log says why",
}
"""All that a site tells of a failure. An exception's text could hold a file's name."""


class _Stated(BaseModel):
    """These fields must stay, so that any two releases can tell whether they work together."""

    version: str = Field(pattern=r"^[\w.+!-]{1,64}$")
    protocol: int = Field(default=0, ge=0, lt=10**6)


class Header(BaseModel):
    version: str = Field(default_factory=lambda: VERSION)
    protocol: int = Field(default_factory=lambda: PROTOCOL)


def protocol_mismatch(payload: bytes) -> str | None:
    """Ends a sentence about the writer, if the two cannot work together."""
    theirs = _Stated.model_validate_json(payload[: payload.find(b"\n") + 1])
    if theirs.protocol == PROTOCOL:
        return None
    return (
        f"runs tppr {theirs.version} with protocol {theirs.protocol}, which does not work with "
        f"this tppr {VERSION} and its protocol {PROTOCOL}; the older one must upgrade"
    )


class Standing(BaseModel):
    """What the model is made of. All that a site gave to any other lesson has not counted."""

    jobs: list[Hex256] = Field(default_factory=list)
    labels: dict[Hex256, list[int]] = Field(default_factory=dict)
    """Of lessons whose statistics are kept: today's label of each row. None are left of a lesson
    that this site has withdrawn from."""
    class_names: list[str] = Field(default_factory=list)
    aliases: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, card: ModelCard | None, site: int | None = None) -> Self:
        """A site's copy of the card has only its own lessons' labels."""
        if card is None:
            return cls()
        labels = {
            task.job: task.labels if site is None or site in task.sites else []
            for task in card.tasks
            if task.job and task.labels
        }
        return cls(
            jobs=card.jobs, labels=labels, class_names=card.class_names, aliases=card.aliases
        )


class Wait(Header):
    """Go on with the last order, and answer it or say how far you are."""

    kind: Literal["wait"] = "wait"


class Survey(Header):
    """Read your new images, and name their classes. Tensor: the model's own image digests."""

    kind: Literal["survey"] = "survey"
    settings: dict[str, Any]
    """All of them, as the operator has resolved them."""
    encoder_sha256: Hex256
    number: int
    standing: Standing
    masked: bool = False
    terms: Terms | None = None
    """Of a lesson under a privacy budget. Its one other order is a `Sum`."""


class Summed(Header):
    """An order whose replies are added up."""

    masking: Masking | None = None


class Zeros(Header):
    """For a site that has nothing to give to a masked sum."""

    kind: Literal["zeros"] = "zeros"
    masking: Masking
    length: int = Field(ge=0, le=2**29)
    question: Hex256
    """That the others were asked."""


class Unseal(Header):
    """Every site has answered this attempt. Tensor, and reply: the seeds of their second masks."""

    kind: Literal["unseal"] = "unseal"
    masking: Masking


class InLesson(Summed):
    job: Hex256
    task: Task
    summaries: list[Hex256]
    """The fingerprints of the sites that take part."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """Today's class by a former name."""
    holds_out: bool = True
    """False if too few sites could hold images out for a masked sum over those."""


class Count(InLesson):
    """The reply is a `ClassCounts`."""

    kind: Literal["count"] = "count"


class Sum(InLesson):
    """The reply is the `Contribution` of the new images, less that of the corrected ones.

    Tensors: any query prompts.
    """

    kind: Literal["sum"] = "sum"
    labels: list[int]
    """Of its rows: the task's current classes, then others that lose images."""
    contrast_rows: int = Field(default=0, ge=0, le=2 * MOST_CLASSES)
    """The task's classes and the dropped ones, or 0 if the model does not correct for sites."""
    send: bool = True
    """If not, the site only gets its reply ready."""


class Round(InLesson):
    """Tensors: the request, and the briefing until the site is known to have it."""

    kind: Literal["round"] = "round"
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
    """Only for a site that has asked to. The reply is its whole `Contribution`."""

    kind: Literal["withdraw"] = "withdraw"
    standing: Standing
    row_count: int = Field(ge=1, le=10**6)
    with_contrasts: bool


class Offer(Header):
    """The model as it is saved. The reply says `wants_model`."""

    kind: Literal["offer"] = "offer"
    model: str
    """From `version_of`."""
    standing: Standing
    to_score: bool = False
    """Whether the reply is to say `can_score`."""


class Deliver(Header):
    """Keep this predict-only model. Tensors: its classifier."""

    kind: Literal["deliver"] = "deliver"
    card: ModelCard
    settings: dict[str, Any]
    """As in a `Survey`."""


class Score(Summed):
    """Try the model on your held-out images. The reply is a `Tally`."""

    kind: Literal["score"] = "score"
    standing: Standing = Standing()


Order = Annotated[
    Wait
    | Survey
    | Count
    | Sum
    | Round
    | Calibrate
    | Zeros
    | Unseal
    | Withdraw
    | Offer
    | Deliver
    | Score,
    Field(discriminator="kind"),
]


class DataSummary(BaseModel):
    classes: list[Annotated[str, Field(max_length=LONGEST_CLASS_NAME)]] = Field(
        max_length=MOST_CLASSES
    )
    """Of the site's new images, in their order. Empty if it has none. Under a budget, the
    declared ones."""
    fingerprint: Hex256
    """Changes with those images. It is keyed, so it tells nothing else about them. Under a budget
    it changes with the source's path instead."""
    corrects: list[int] = Field(default_factory=list, max_length=MOST_CLASSES)
    """The labels that lose images to its corrections."""
    empties: list[int] = Field(default_factory=list, max_length=MOST_CLASSES)
    """Those of them of which it then has no image left."""
    unlabelled: bool = False
    """Whether it adds or takes out unlabelled images."""
    ranges: dict[Literal["u", "i", "f"], tuple[FiniteFloat, FiniteFloat]] = Field(
        default_factory=dict
    )
    """Of deep pictures for which the window has none yet. The site then says nothing else."""
    withdraws: bool = False
    holds_out: bool = False
    """Under masks only: whether it has images enough to hold some out."""
    fewest_sites: int = 1
    """That it asks for in a sum over those."""

    @property
    def gives(self) -> bool:
        return bool(self.classes or self.corrects or self.unlabelled)


class AtWork(BaseModel):
    has_advanced: bool
    """Since its last reply."""
    percent: int = Field(ge=0, le=100)
    """0 if it is not known, or under a budget."""


class Reply(Header):
    problem: str | None = None
    """A key of `PROBLEMS`."""
    summary: DataSummary | None = None
    at_work: AtWork | None = None
    wants_model: bool = False
    can_score: bool = False


@dataclass(frozen=True)
class ClassCounts(Record):
    counts: Tensor
    """New images by label."""
    held: Tensor
    """How many of them are held out."""

    def fault(self, images: int) -> str | None:
        return counts_fault(self.counts, images) or counts_fault(self.held, int(self.counts.sum()))


def pack(header: Header, tensors: Tensors | None = None) -> bytes:
    return header.model_dump_json().encode() + b"\n" + tensor_bytes(tensors or {})


def unpack(payload: bytes) -> tuple[bytes, Tensors]:
    """The header's JSON, and the tensors."""
    header, _, content = payload.partition(b"\n")
    # Copies, as in a checkpoint: a product's rounding can depend on alignment.
    return header, {name: part.clone() for name, part in safetensors.torch.load(content).items()}


def question_of(order: bytes) -> str:
    """What all givers of one sum must have been asked. A briefing or a standing may differ."""
    header, tensors = unpack(order)
    fields = json.loads(header) | dict.fromkeys(["briefing_type", "masking", "send", "standing"])
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    asked = under("request", tensors) if fields["kind"] == "round" else tensors
    for name in sorted(asked):
        digest.update(asked[name].flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def version_of(card: ModelCard) -> str:
    """Of a predict-only model. Each host names its own copy of the encoder."""
    return hashlib.sha256(card.model_dump_json(exclude={"backbone"}).encode()).hexdigest()[:12]


def record_type(name: str) -> type[Record]:
    """Among those that the methods have defined. Nothing is imported by the other side's word."""
    all_methods()
    for kind in _family(Record):
        if kind.wire_name == name:
            return kind
    raise TpprError(f"The server sent an unknown kind of record: {name!r}.")


def _family(kind: type[Record]) -> Iterator[type[Record]]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
