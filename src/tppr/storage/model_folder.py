"""A model folder: `model.json` and the safetensors files that it names.

Tensor files are named after their content and never change, so replacing `model.json` switches
the whole model at once.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
from pydantic import BaseModel, Field

from tppr.errors import TpprError
from tppr.models.vit import PromptedViT
from tppr.records import Tensors
from tppr.storage.documents import Document
from tppr.storage.files import tensor_bytes, write_atomically

CARD = "model.json"

Part = Literal["classifier", "state"]
"""What predicts, and what the method needs to go on learning."""


class BackboneCard(BaseModel):
    name: str
    sha256: str

    @classmethod
    def of(cls, backbone: PromptedViT) -> "BackboneCard":
        return cls(name=backbone.name, sha256=backbone.sha256)


class Preprocessing(BaseModel):
    """The whole RGB picture is resized to a square, scaled to [0, 1] and standardised."""

    image_size: int
    resample: Literal["bicubic"] = "bicubic"
    mean: list[float]
    std: list[float]

    @classmethod
    def of(cls, backbone: PromptedViT) -> "Preprocessing":
        mean, std = (
            [round(value, 6) for value in tensor.flatten().tolist()]
            for tensor in (backbone.pixel_mean, backbone.pixel_std)
        )
        return cls(image_size=backbone.image_size, mean=mean, std=std)


class TaskCard(BaseModel):
    classes: list[str]
    """The classes that this task added, in the order of the model's outputs."""
    images: dict[str, int]
    """Training images by class, over all sites."""


class ModelCard(Document):
    backbone: BackboneCard
    preprocessing: Preprocessing
    method: str
    seed: int
    settings: dict[str, Any]
    tasks: list[TaskCard]
    sha256: dict[Part, str] = Field(default_factory=dict)

    @property
    def class_names(self) -> list[str]:
        return [name for task in self.tasks for name in task.classes]

    def file_name(self, part: Part) -> str:
        return f"{part}-{self.sha256[part][:12]}.safetensors"


def save_model(folder: Path, card: ModelCard, parts: Mapping[Part, Tensors]) -> None:
    folder.mkdir(exist_ok=True)
    contents = {part: tensor_bytes(tensors) for part, tensors in parts.items()}
    digests = {part: hashlib.sha256(content).hexdigest() for part, content in contents.items()}
    card = card.model_copy(update={"sha256": digests})
    for part, content in contents.items():
        write_atomically(folder / card.file_name(part), content)
    write_atomically(folder / CARD, card.to_json())


def read_card(folder: Path) -> ModelCard:
    if not (folder / CARD).is_file():
        raise TpprError(f"'{folder}' is not a model folder: it has no {CARD}.")
    return ModelCard.from_json((folder / CARD).read_bytes(), folder / CARD)


def read_part(folder: Path, card: ModelCard, part: Part) -> Tensors:
    path = folder / card.file_name(part)
    if not path.is_file():
        raise TpprError(f"The model file '{path}' is missing.")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != card.sha256[part]:
        raise TpprError(f"The model file '{path}' is damaged: its hash is not that in {CARD}.")
    return {name: tensor.clone() for name, tensor in safetensors.torch.load(content).items()}
