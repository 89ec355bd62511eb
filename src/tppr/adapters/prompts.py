"""The trainable model on a frozen backbone: deep prompts and a cosine head.

Shapes: U blocks, L prompts, D width, N classes.
"""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from tppr.data.procedural import dead_leaves
from tppr.encoders.encoder import BODY
from tppr.encoders.vit import PromptedViT
from tppr.settings import Section

PROMPTS = BODY
"""Key of the (U, L, D) prompts among a model's weights."""
HEAD = "head"
"""Key of the (N, D) rows of the head."""

# A row's length does not change the logits, but an SGD step turns it by 1 / length².
_ROW_LENGTH = 0.4


class ModelSettings(Section):
    prompts: int = Field(default=10, ge=1, le=256)
    """Prompts in each block."""
    logit_scale: float = Field(default=16.0, gt=0)
    """A logit is this times the cosine between a whitened feature and a class's row."""
    background: float = Field(default=0.4, ge=-1, le=1)
    """The cosine that a class must beat in training. -1, the default for `finetune`, is off."""
    probe_images: int = Field(default=1024, ge=1, le=65536)
    """Procedural images from which the server estimates the whitening."""
    whitening_floor: float = Field(default=0.2, gt=0)
    """Added to every eigenvalue, as a share of their mean. A large value turns whitening off."""


def initial_prompts(backbone: PromptedViT, length: int, stream: torch.Generator) -> Tensor:
    """Start each block's prompts as patch tokens of the kind that it is used to reading.

    Random prompts draw attention from the image and cost several points of accuracy before
    training has begun. The tokens are scaled to the size of VPT's random ones, which LayerNorm
    ignores, so that one learning rate suits every block.
    """
    prompts = torch.zeros(backbone.depth, length, backbone.width, device=backbone.device)
    for slot, image in enumerate(dead_leaves(length, stream)):
        patch = int(torch.randint(backbone.grid**2, (), generator=stream))
        for block, tokens in backbone.patch_tokens(image[None], backbone.no_prompts):
            prompts[block, slot] = tokens[patch]
    deviation = math.sqrt(2 / (3 * backbone.patch_size**2 + backbone.width))
    return prompts * (deviation / prompts.std(-1, keepdim=True))


def estimate_whitening(
    backbone: PromptedViT, prompts: Tensor, settings: ModelSettings, stream: torch.Generator
) -> Tensor:
    """A fixed (D, D) map that damps the directions which all images share.

    The moments are not centred, so the mean feature is the first direction to be damped.
    """
    features = backbone.features(dead_leaves(settings.probe_images, stream), prompts).cpu().double()
    return whitening_of(features.T @ features, settings.whitening_floor).to(backbone.device)


def whitening_of(moment: Tensor, floor: float) -> Tensor:
    """The inverse square root of `moment`, scaled to a mean eigenvalue of 1, plus `floor`."""
    energies, axes = torch.linalg.eigh(moment)
    gains = (energies.clamp(min=0) / energies.mean() + floor).rsqrt()
    return ((axes * gains) @ axes.T).float()


def new_rows(count: int, backbone: PromptedViT, stream: torch.Generator) -> Tensor:
    rows = torch.randn(count, backbone.width, generator=stream)
    return (_ROW_LENGTH * F.normalize(rows)).to(backbone.device)


def cosine_logits(directions: Tensor, rows: Tensor, scale: float) -> Tensor:
    return scale * directions @ F.normalize(rows).T


def with_background(logits: Tensor, background: float, scale: float) -> Tensor:
    """Append a class that no image belongs to, whose cosine is always `background`.

    A softmax over one task only asks a class to beat that task's others, which leaves the tasks'
    logits on unrelated scales. Every class of every task also has to beat this one.
    """
    return logits if background == -1 else F.pad(logits, (0, 1), value=scale * background)
