"""Which activations of an encoder make up an image's features."""

import re
from typing import Annotated, Literal, NamedTuple, cast, get_args

import torch
from pydantic import AfterValidator
from torch import Tensor

Pooling = Literal["class", "mean", "spread", "patches"]
"""The class token; or over all positions of the image, the mean or the standard deviation; or all
of them in a row, which no setting can ask for."""
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
PATCHES: Pooling = "patches"


class Tap(NamedTuple):
    pooling: Pooling
    depth: int
    """Counted from 1: after a transformer's block, or a convolutional network's stage."""

    def __str__(self) -> str:
        return f"{self.pooling} {self.depth}"


Readout = tuple[Tap, ...]
"""The features are its taps side by side. Without any, they are the encoder's own output."""


def pooled(patches_BTD: Tensor, pooling: Pooling) -> Tensor:
    if pooling == PATCHES:
        return patches_BTD.flatten(1)
    return patches_BTD.mean(1) if pooling == "mean" else patches_BTD.std(1, correction=0)


def parse_readout(text: str) -> Readout:
    taps = []
    for part in filter(str.strip, re.split("[,;]", text.lower())):
        if not (found := re.fullmatch(r"\s*(class|mean|spread)[\s:]*([1-9]\d{0,3})\s*", part)):
            raise ValueError("must list poolings and depths, such as 'class 12, mean 6'")
        taps.append(Tap(cast(Pooling, found[1]), int(found[2])))
    return tuple(dict.fromkeys(taps))


ReadoutText = Annotated[str, AfterValidator(lambda text: ", ".join(map(str, parse_readout(text))))]
"""A readout as a setting, in one spelling."""


def readout_as_tensor(readout: Readout) -> Tensor:
    rows = [(POOLINGS.index(tap.pooling), tap.depth) for tap in readout]
    return torch.tensor(rows, dtype=torch.int64).view(-1, 2)
