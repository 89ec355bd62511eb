"""LANDER's synthesis: invert the global model into a pool of unlabelled images.

A ViT has no BatchNorm, so the paper's L_bn vanishes.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from pydantic import Field, model_validator
from torch import Tensor

from tppr.data.transforms import Augmentation, augment, resize, to_uint8
from tppr.errors import Diverged
from tppr.models.anchored import TEXT_MAP, Outputs, bounding_loss, new_text_map, read_out
from tppr.models.distillation import kl_divergence
from tppr.models.prompted import HEAD, PROMPTS, initial_prompts, new_rows, with_background
from tppr.models.vit import PromptedViT
from tppr.records import Tensors
from tppr.settings import Section
from tppr.synthesis.generator import LARGEST_SMALL_SIDE, Generator

_STUDENT_TEMPERATURE = 20.0


class SynthesisSettings(Section):
    """The pool holds `rounds` × `batch` images."""

    side: int = Field(default=32, ge=8, le=512)
    """Side of the synthetic images in pixels."""
    channels: int = Field(default=16, ge=1, le=512)
    """Width of the generator's last stage."""
    batch: int = Field(default=32, ge=2, le=4096)
    """Images made in a round."""
    warmup_rounds: int = Field(default=1, ge=0)
    """Rounds that train the generator before its images are kept."""
    rounds: int = Field(default=4, ge=1)
    """Rounds whose best batch joins the pool."""
    steps: int = Field(default=15, ge=1)
    """Generator steps in a round."""
    generator_lr: float = Field(default=0.02, gt=0)
    """For Adam, with betas (0.5, 0.999)."""
    statistics_lr: float = Field(default=0.01, ge=0)
    """For the learnable data statistics μ and σ."""
    class_weight: float = Field(default=0.5, ge=0)
    """λ_oh: the teacher should see the intended class."""
    adversarial_weight: float = Field(default=1.0, ge=0)
    """λ_adv: prefer images on which the student still differs. 0 also drops the student."""
    adversarial_after: int = Field(default=3, ge=1)
    """Kept rounds that the student learns from before the adversarial term starts."""
    student_steps: int = Field(default=5, ge=1)
    """After each kept round."""
    student_batch: int = Field(default=16, ge=1)
    """Pool images in a student's step."""
    student_lr: float = Field(default=0.003, gt=0)
    """For Adam."""
    augment: Augmentation = Augmentation()
    """Applied to generated images before the teacher sees them."""

    @model_validator(mode="after")
    def _side_suits_generator(self) -> Self:
        step = 4 if self.side <= LARGEST_SMALL_SIDE else 16
        if self.side % step:
            raise ValueError(f"side must be a multiple of {step}")
        return self

    @property
    def adversarial_rounds(self) -> int:
        return max(0, self.rounds - self.adversarial_after) if self.adversarial_weight else 0

    @property
    def cost(self) -> int:
        """In backbone passes, as `Server.cost` counts them."""
        rounds = self.warmup_rounds + self.rounds + self.adversarial_rounds
        lessons = self.rounds - 1 if self.adversarial_rounds else 0
        student = lessons * (self.batch + 2 * self.student_steps * self.student_batch)
        return 2 * rounds * self.steps * self.batch + student


@dataclass(frozen=True)
class Teacher:
    """The global model and its loss constants: all that synthesis may know."""

    backbone: PromptedViT
    weights: Tensors
    whitening: Tensor
    anchors: Tensor
    """(classes, E) label-text embeddings."""
    logit_scale: float
    background: float
    bounding_weight: float
    radius: float

    def read_out(self, features: Tensor, weights: Tensors | None = None) -> Outputs:
        """The teacher's outputs, or those of a student with other `weights`."""
        return read_out(features, weights or self.weights, self.whitening, self.logit_scale)


def draw_labels(classes: int, batch: int, stream: torch.Generator) -> Tensor:
    """Every class equally often; the remainder goes to distinct classes drawn at random."""
    whole = torch.arange(classes).repeat(batch // classes)
    return torch.cat([whole, torch.randperm(classes, generator=stream)[: batch % classes]])


def adversarial_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """L_adv ≤ 0. Only images on which both pick the same class count."""
    agree = student_logits.argmax(1) == teacher_logits.argmax(1)
    return -(agree * kl_divergence(student_logits, teacher_logits, 1.0)).mean()


class Inversion:
    """The generator, the data statistics and the student, which all last for one pool."""

    def __init__(self, teacher: Teacher, settings: SynthesisSettings, stream: torch.Generator):
        self._teacher, self._settings, self._stream = teacher, settings, stream
        backbone = self._backbone = teacher.backbone
        classes, text_width = teacher.anchors.shape
        self.generator = Generator(
            text_width, settings.batch, settings.side, settings.channels, stream
        ).to(backbone.device)
        self.mean = torch.full((3, 1, 1), 0.5, device=backbone.device, requires_grad=True)
        self.deviation = torch.full((3, 1, 1), 0.2, device=backbone.device, requires_grad=True)
        self.student = {
            PROMPTS: initial_prompts(backbone, teacher.weights[PROMPTS].shape[1], stream),
            HEAD: new_rows(classes, backbone, stream),
            TEXT_MAP: new_text_map(text_width, backbone.width, stream).to(backbone.device),
        }

    def make_pool(self) -> Tensor:
        """Return (rounds × batch, 3, side, side) uint8."""
        settings = self._settings
        for _ in range(settings.warmup_rounds):
            self._generate(adversarial=False)
        pool: list[Tensor] = []
        features: list[Tensor] = []
        for index in range(settings.rounds):
            if pool and settings.adversarial_rounds:
                features.append(self._backbone.features(pool[-1], self._teacher.weights[PROMPTS]))
                self._train_student(torch.cat(pool), torch.cat(features))
            pool.append(self._generate(index >= settings.rounds - settings.adversarial_rounds))
        return torch.cat(pool)

    def _generate(self, adversarial: bool) -> Tensor:
        """One round: return the batch that had the lowest loss."""
        settings, device = self._settings, self._backbone.device
        self.generator.noisy_layer.redraw(self._stream)
        labels = draw_labels(len(self._teacher.anchors), settings.batch, self._stream).to(device)
        optimizer = torch.optim.Adam(
            [
                {"params": self.generator.parameters(), "lr": settings.generator_lr},
                {"params": [self.mean, self.deviation], "lr": settings.statistics_lr},
            ],
            betas=(0.5, 0.999),
        )
        best = torch.zeros(settings.batch, 3, settings.side, settings.side, device=device)
        best_loss = torch.tensor(math.inf, device=device)
        for _ in range(settings.steps):
            images = self.generator(self._teacher.anchors[labels])
            loss = self._generator_loss(images, labels, adversarial)
            best = torch.where(loss < best_loss, images.detach(), best)
            best_loss = torch.minimum(best_loss, loss.detach())  # passes a NaN on
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if not best_loss.isfinite():
            raise Diverged("while synthesising images")
        return to_uint8(best)

    def _generator_loss(self, images: Tensor, labels: Tensor, adversarial: bool) -> Tensor:
        teacher, settings = self._teacher, self._settings
        views = augment(images, settings.augment, self._stream)
        inputs = resize((views - self.mean) / self.deviation, self._backbone.image_size)
        seen = teacher.read_out(self._backbone(inputs, teacher.weights[PROMPTS]))
        logits = with_background(seen.logits, teacher.background, teacher.logit_scale)
        bound = bounding_loss(seen.mapped, teacher.anchors[labels], teacher.radius)
        loss = settings.class_weight * F.cross_entropy(logits, labels)
        loss = loss + teacher.bounding_weight * bound
        if adversarial:
            student = teacher.read_out(self._backbone(inputs, self.student[PROMPTS]), self.student)
            loss = loss + settings.adversarial_weight * adversarial_loss(
                student.logits, seen.logits
            )
        return loss

    def _train_student(self, pool: Tensor, teacher_features: Tensor) -> None:
        teacher, settings = self._teacher, self._settings
        targets = teacher.read_out(teacher_features)
        weights = {name: tensor.clone().requires_grad_() for name, tensor in self.student.items()}
        optimizer = torch.optim.Adam(weights.values(), lr=settings.student_lr)
        for _ in range(settings.student_steps):
            rows = torch.randperm(len(pool), generator=self._stream)[: settings.student_batch]
            features = self._backbone(self._backbone.prepare(pool[rows]), weights[PROMPTS])
            outputs, target = teacher.read_out(features, weights), targets[rows]
            loss = kl_divergence(outputs.logits, target.logits, _STUDENT_TEMPERATURE).mean()
            loss = loss + teacher.bounding_weight * F.mse_loss(outputs.mapped, target.mapped)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        self.student = {name: tensor.detach() for name, tensor in weights.items()}
