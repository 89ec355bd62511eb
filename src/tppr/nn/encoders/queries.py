"""Query prompts: they gather from a frozen encoder's patches, and change none of its tokens.

The idea is that of Tu et al., "Visual Query Tuning" (CVPR 2023). No gradient passes the encoder.
Shapes: V views, T patches, C channels, H prompts, each of which gathers C / H of the channels.
"""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

_CHANNELS_EACH = 64
_TINY = 1e-6


def new_queries(channels: int) -> Tensor:
    """(C, H)"""
    return torch.zeros(channels, math.gcd(channels, max(2, channels // _CHANNELS_EACH)))


class Patches(NamedTuple):
    """Some views' patches at one depth, with all the work done that no prompt has a part in."""

    standard_VTC: Tensor
    """Standardised within each view, so that a prompt needs no statistics of other images."""
    mean_V1C: Tensor
    spread_V1C: Tensor
    oddness_VT1: Tensor
    """How far each patch is from its view's usual one. A cell or a flaw stands out by that."""

    @classmethod
    def of(cls, tokens_VTC: Tensor) -> Self:
        standard_VTC, mean_V1C, spread_V1C = _standardised(tokens_VTC)
        lengths_VT1 = standard_VTC.square().sum(2, keepdim=True).sqrt()
        return cls(standard_VTC, mean_V1C, spread_V1C, _standardised(lengths_VT1)[0])

    def gathered(self, queries_CH: Tensor) -> Tensor:
        """(V, C) Weighted means over the patches. Prompts of zeros go by oddness alone."""
        queries_CH = queries_CH.to(self.standard_VTC)
        channels, count = queries_CH.shape
        attention_VTH = (self.standard_VTC @ queries_CH + self.oddness_VT1).softmax(1)
        owners_C = torch.arange(channels, device=queries_CH.device) // (channels // count)
        is_own_HC = owners_C == torch.arange(count, device=queries_CH.device)[:, None]
        mixed_V1C = (attention_VTH.mT @ self.standard_VTC * is_own_HC).sum(1, keepdim=True)
        return (self.mean_V1C + self.spread_V1C * mixed_V1C)[:, 0]


def queried(patches: list[Patches], queries: list[Tensor]) -> Tensor:
    """What the prompts of all depths gather, side by side and at unit length."""
    return F.normalize(torch.cat(list(map(Patches.gathered, patches, queries)), dim=1))


def _standardised(values_VTC: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    mean_V1C = values_VTC.mean(1, keepdim=True)
    off_VTC = values_VTC - mean_V1C
    spread_V1C = (off_VTC.square().mean(1, keepdim=True) + _TINY).sqrt()
    return off_VTC / spread_V1C, mean_V1C, spread_V1C
