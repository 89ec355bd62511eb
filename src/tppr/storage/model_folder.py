"""A model folder: `model.json` and the safetensors files that it names.

Tensor files are named after their content and never change, so replacing `model.json` switches
the whole model at once. It also holds the card of the version before, for `restore`.
"""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar, Literal

import safetensors.torch
from pydantic import BaseModel, Field

from tppr.core.errors import TpprError
from tppr.core.hub import COMMIT
from tppr.core.label_sets import all_labels, labels_of
from tppr.core.records import Record, Tensors
from tppr.core.settings_files import Flat, flatten
from tppr.storage.documents import Document, Hex256
from tppr.storage.files import holds_anything, tensor_bytes, write_atomically
from tppr.storage.migrations import FORMAT, with_whole_statistics

CARD = "model.json"
_TENSOR_FILE = re.compile(r"(classifier|state|history)-[0-9a-f]{12}\.safetensors(\.partial)?")

Part = Literal["classifier", "state", "history"]
"""What predicts, what the method needs to go on learning, and a `History`."""


class BackboneCard(BaseModel):
    name: str
    revision: str | None = Field(default=None, pattern=f"^{COMMIT}$")
    """The hub's commit. None for a folder, and in format 1."""
    sha256: str
    int8: bool = False
    """Whether the model's features come from 8-bit products."""


class EncoderInput(BaseModel):
    """The whole RGB picture is resized to a square, scaled to [0, 1] and standardised."""

    image_size: int = Field(ge=1, le=1024)
    resample: Literal["bicubic"] = "bicubic"
    mean: list[float]
    std: list[float]


class Preprocessing(EncoderInput):
    window: str = "legacy"
    """How deep pictures become 8 bits before that. Format 1 states none."""
    tiles: int = Field(default=0, ge=0, le=16)
    """Along the longer side, beside the whole picture."""


class TaskCard(BaseModel):
    classes: list[str]
    """The classes that this task added, in the order of the model's outputs."""
    images: dict[str, int]
    """Training images by class, over all sites."""
    learned_at: datetime | None = None
    """None for a simulation, whose files depend on its settings alone."""
    job: str | None = None
    """Names the lesson, so that a site on another host knows which of its images have counted."""
    sites: list[int] = Field(default_factory=list)
    """The numbers of the sites on other hosts whose statistics of this lesson can be withdrawn."""
    labels: list[int] = Field(default_factory=list)
    """What each row of those is labelled today."""


class CorrectionCard(BaseModel):
    what: str
    made_at: datetime


class Budget(BaseModel):
    """Of (ε, δ) differential privacy."""

    epsilon: float = Field(ge=0.01, le=100)
    delta: float = Field(ge=1e-12, le=0.01)

    def __str__(self) -> str:
        return f"ε = {self.epsilon:g}, δ = {self.delta:g}"


class OperatingPoint(BaseModel):
    threshold: float = Field(gt=0, lt=1000)
    """The least defect score that is rejected."""
    miss_at_most: float
    """In percent."""
    outdated: bool = False
    """Whether the model has changed since, so that the promise may no longer hold."""


class ModelCard(Document):
    NEWEST_FORMAT: ClassVar[int] = FORMAT
    format_version: int = FORMAT
    backbone: BackboneCard
    preprocessing: Preprocessing
    method: str
    seed: int
    min_count: int
    settings: dict[str, Any]
    preset: str | None = None
    """Of `learn`, for the method that has them."""
    privacy: Budget | None = None
    """Holds for all lessons together. The tasks' counts of images are then noisy ones."""
    multi_label: bool = False
    """The tasks' classes are then combinations of labels."""
    good: str | None = None
    operating_point: OperatingPoint | None = None
    tasks: list[TaskCard] = Field(min_length=1)
    corrections: list[CorrectionCard] = Field(default_factory=list)
    aliases: dict[str, str] = Field(default_factory=dict)
    """Today's class by a name that was renamed or merged away."""
    sites: dict[str, list[str]] = Field(default_factory=dict)
    """By a site's name, the classes that it has taught. Formats 1 and 2 recorded none."""
    held_out_labels: dict[int, tuple[str, str]] = Field(default_factory=dict)
    """By a held-out image's digest: the class that its source gives it, and the right one."""
    temperature: float | None = Field(default=None, gt=0)
    """Logits are divided by this before the softmax. None if the model is not calibrated."""
    sha256: dict[Part, Hex256] = Field(default_factory=dict)
    previous: "ModelCard | None" = None

    @property
    def class_names(self) -> list[str]:
        return [name for task in self.tasks for name in task.classes]

    @property
    def labels(self) -> list[str]:
        """What users know as its classes, in the order of its outputs."""
        return all_labels(self.class_names) if self.multi_label else self.class_names

    def labels_of(self, name: str) -> list[str]:
        return labels_of(name) if self.multi_label else [name]

    @property
    def jobs(self) -> list[str]:
        return [task.job for task in self.tasks if task.job]

    @property
    def predict_only(self) -> bool:
        return "state" not in self.sha256

    def file_name(self, part: Part) -> str:
        return f"{part}-{self.sha256.get(part, '')[:12]}.safetensors"


def save_model(folder: Path, card: ModelCard, parts: Mapping[Part, Record | Tensors]) -> None:
    """Make this the folder's model. A failure leaves the folder as it was."""
    contents = {
        part: tensor_bytes(held.to_tensors() if isinstance(held, Record) else held)
        for part, held in parts.items()
    }
    digests = {part: hashlib.sha256(content).hexdigest() for part, content in contents.items()}
    card = card.model_copy(update={"sha256": digests})
    folder.mkdir(parents=True, exist_ok=True)
    try:
        for part, content in contents.items():
            write_atomically(folder / card.file_name(part), content)
        write_atomically(folder / CARD, card.to_json())
    finally:
        _remove_unnamed_files(folder)


def _remove_unnamed_files(folder: Path) -> None:
    card = read_card(folder) if (folder / CARD).exists() else None
    cards = filter(None, [card, card and card.previous])
    named = {version.file_name(part) for version in cards for part in version.sha256}
    for file in folder.iterdir():
        if _TENSOR_FILE.fullmatch(file.name) and file.name not in named:
            file.unlink()


def replace_card(folder: Path, card: ModelCard) -> None:
    """With one that names only files that are there. Those that it does not name are removed."""
    write_atomically(folder / CARD, card.to_json())
    _remove_unnamed_files(folder)


def corrected(card: ModelCard, what: str) -> ModelCard:
    made = CorrectionCard(what=what, made_at=datetime.now(UTC).replace(microsecond=0))
    return card.model_copy(update={"corrections": [*card.corrections, made]})


def without_previous(card: ModelCard) -> ModelCard:
    return card.model_copy(update={"previous": None})


def settings_of(card: ModelCard) -> Flat:
    precision = {"precision": "int8"} if card.backbone.int8 else {}
    purpose = {
        "multi_label": card.multi_label,
        "good": card.good,
        "tiles": card.preprocessing.tiles,
    }
    return {
        **flatten(card.settings),
        **{key: value for key, value in purpose.items() if value},
        **precision,
        "method": card.method,
        "backbone": card.backbone.name,
        "image_size": card.preprocessing.image_size,
        "window": card.preprocessing.window,
        "seed": card.seed,
        "min_count": card.min_count,
    }


def check_is_full(card: ModelCard) -> None:
    if card.predict_only:
        raise TpprError(
            "This is a predict-only model: it holds no statistics, so it cannot learn or be "
            "corrected. Do that with the full model that it was made from."
        )


def find_card(folder: Path) -> ModelCard | None:
    """None if a new model may be made here."""
    if holds_anything(folder, but=_TENSOR_FILE):
        return read_card(folder)
    return None


def read_card(folder: Path) -> ModelCard:
    if not (folder / CARD).is_file():
        hint = f" Did you mean '{folder / 'model'}'?" if (folder / "model" / CARD).is_file() else ""
        raise TpprError(f"'{folder}' is not a model folder: it has no {CARD}.{hint}")
    return ModelCard.from_json((folder / CARD).read_bytes(), folder / CARD)


def verify(folder: Path, card: ModelCard) -> None:
    for part in card.sha256:
        read_part(folder, card, part)


def read_part(folder: Path, card: ModelCard, part: Part) -> Tensors:
    path = folder / card.file_name(part)
    if not path.is_file():
        raise TpprError(f"The model file '{path}' is missing.")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != card.sha256[part]:
        raise TpprError(f"The model file '{path}' is damaged: its hash is not that in {CARD}.")
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load(content).items()}
    if part == "classifier" and len(tensors["bias"]) != len(card.labels):
        raise TpprError(f"'{folder / CARD}' is damaged: its classes do not match '{path.name}'.")
    return with_whole_statistics(tensors) if card.format_version < 3 else tensors
