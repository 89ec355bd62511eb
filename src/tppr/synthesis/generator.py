"""LANDER's generator. Its only input is a label's text embedding: all variety comes from a
layer whose weights are drawn anew for every batch (NAYER, Tran et al., CVPR 2024)."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LATENT = 256
_ROWS_PER_DRAW = 10
LARGEST_SMALL_SIDE = 64


class NoisyLayer(nn.Module):
    """Each run of ten rows of the batch has a linear layer of its own."""

    def __init__(self, text_width: int, batch: int) -> None:
        super().__init__()
        groups = math.ceil(batch / _ROWS_PER_DRAW)
        self.norm = nn.BatchNorm1d(text_width, track_running_stats=False)
        self.weight = nn.Parameter(torch.zeros(groups, text_width, _LATENT))
        self.bias = nn.Parameter(torch.zeros(groups, 1, _LATENT))

    @torch.no_grad()
    def redraw(self, stream: torch.Generator) -> None:
        self.weight.copy_(torch.randn(self.weight.shape, generator=stream))
        self.bias.zero_()

    def forward(self, embeddings: Tensor) -> Tensor:
        rows = len(embeddings)
        padded = F.pad(self.norm(embeddings), (0, 0, 0, -rows % _ROWS_PER_DRAW))
        grouped = padded.view(len(self.weight), _ROWS_PER_DRAW, -1)
        return torch.baddbmm(self.bias, grouped, self.weight).flatten(0, 1)[:rows]


class Generator(nn.Module):
    """Maps (batch, text_width) to (batch, 3, side, side) in [0, 1]. `channels` is 64 in LANDER."""

    def __init__(
        self, text_width: int, batch: int, side: int, channels: int, stream: torch.Generator
    ) -> None:
        super().__init__()
        wide = 2 * channels
        if side <= LARGEST_SMALL_SIDE:
            stem: nn.Module = nn.BatchNorm2d(wide, track_running_stats=False)
            widths = [wide, wide, channels]
        else:
            stem = _convolution(wide, wide)
            widths = [wide, wide, channels, channels, channels]
        start = side >> (len(widths) - 1)
        self.noisy_layer = NoisyLayer(text_width, batch)
        self.body = nn.Sequential(
            nn.Linear(_LATENT, wide * start**2),
            nn.Unflatten(1, (wide, start, start)),
            stem,
            *(
                nn.Sequential(nn.Upsample(scale_factor=2), _convolution(before, after))
                for before, after in pairwise(widths)
            ),
            nn.Conv2d(channels, 3, 3, padding=1),
            nn.Sigmoid(),
        )
        for layer in self.body.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                # PyTorch's own rule, but from our stream instead of the global one.
                bound = layer.weight[0].numel() ** -0.5
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -bound, bound, stream)
        self.noisy_layer.redraw(stream)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.body(self.noisy_layer(embeddings))


def _convolution(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        nn.BatchNorm2d(after, track_running_stats=False),
        nn.LeakyReLU(0.2),
    )
