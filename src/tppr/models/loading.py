"""A backbone by its name."""

import torch

from tppr.devices import Precision, pick_dtype
from tppr.models import resnet
from tppr.models.backbone import Backbone
from tppr.models.pretrained import read_pretrained
from tppr.models.vit import PromptedViT


def load_backbone(
    name: str, image_size: int, device: torch.device, precision: Precision
) -> Backbone:
    dtype = pick_dtype(precision, device)
    if name == resnet.NAME:
        return resnet.ResNet18(image_size, dtype).to(device)
    return PromptedViT(read_pretrained(name), image_size, dtype).to(device)
