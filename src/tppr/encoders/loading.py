"""A backbone by its name."""

import torch

from tppr.devices import Precision, pick_dtype
from tppr.encoders import resnet
from tppr.encoders.encoder import Encoder
from tppr.encoders.vit import PromptedViT
from tppr.encoders.vit_checkpoint import read_pretrained


def load_encoder(name: str, image_size: int, device: torch.device, precision: Precision) -> Encoder:
    dtype = pick_dtype(precision, device)
    if name == resnet.NAME:
        return resnet.ResNet18(image_size, dtype).to(device)
    return PromptedViT(read_pretrained(name), image_size, dtype).to(device)
