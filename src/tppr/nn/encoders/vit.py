"""A frozen ViT with deep prompts (Jia et al., "Visual Prompt Tuning", ECCV 2022), or another
of the kinds of params in `vit_params`.

Shapes: B images, T tokens, U blocks, L prompts, S sets of prompts, D width.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tppr.core import flops
from tppr.core.errors import TpprError
from tppr.core.records import Tensors
from tppr.nn.encoders.encoder import PARAMS, Encoder, frozen
from tppr.nn.encoders.readout import PATCHES, POOLINGS, Readout, Tap, pooled
from tppr.nn.encoders.vit_block import PromptedBlock
from tppr.nn.encoders.vit_checkpoint import Pretrained
from tppr.nn.encoders.vit_params import Kind, by_set, pooled_prompts
from tppr.nn.encoders.workers import run_in_parts, threads_on

_FEWEST_TOKENS_PER_THREAD = 128


class PromptedViT(Encoder):
    """Its usual output is the last class token. Every tap passes through the final LayerNorm."""

    sites_share_passes = True

    def __init__(
        self, pretrained: Pretrained, image_size: int, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(pretrained.name, pretrained.sha256, image_size, dtype, pretrained.pixels)
        self.width, _, self.patch_size, _ = pretrained.patches.weight.shape
        self.depth, self.norm_eps = len(pretrained.blocks), pretrained.norm_eps
        self.usual_readout: Readout = (Tap("class", self.depth),)
        self.grid, remainder = divmod(image_size, self.patch_size)
        self.tokens = self.grid**2 + 1
        self.taps = {
            Tap(pooling, depth): self.width * (self.grid**2 if pooling == PATCHES else 1)
            for depth in range(1, self.depth + 1)
            for pooling in POOLINGS
        }
        if remainder:
            below = max(self.grid, 1) * self.patch_size
            raise TpprError(
                f"image_size must be a multiple of {self.patch_size}, the patch size of "
                f"'{self.name}'; got {image_size}. Try {below} or {below + self.patch_size}."
            )
        blocks = (PromptedBlock(b, pretrained.heads, self.norm_eps) for b in pretrained.blocks)
        self.blocks = cast(Sequence[PromptedBlock], nn.ModuleList(blocks).to(dtype))
        positions = _fit_positions(pretrained.positions[1:], self.grid)
        self.patch_weight = frozen(pretrained.patches.weight.flatten(1).T)
        self.patch_offsets = frozen(positions + pretrained.patches.bias)
        self.class_token = frozen(pretrained.class_token + pretrained.positions[0])
        self.final_gain, self.final_bias = map(frozen, pretrained.final_norm)

    def encode(self, inputs: Tensor, params: Tensor, readout: Readout = (), **_: Any) -> Tensor:
        return self._encode(inputs, params[None], {0: inputs.shape[0]}, readout)

    def training_features(
        self, inputs: Sequence[Sequence[Tensor]], weights: Sequence[Tensors]
    ) -> Sequence[Tensor]:
        counts = [sum(map(len, groups)) for groups in inputs]
        joined = torch.cat([group for groups in inputs for group in groups])
        return self(joined, torch.stack([site[PARAMS] for site in weights]), counts).split(counts)

    @torch.no_grad()
    def watched_features(
        self, images: Tensor, params: Tensor, watch: Callable[[int, Tensor], None]
    ) -> Tensor:
        """`watch` gets each block that the params cover, and the (B, T, D) tokens that enter it."""
        if flops.is_counting():
            flops.spend(len(images) * self.pass_flops(params.detach()).forward)
        features, readout = [], self.usual_readout
        for part in map(self.prepare, images.split(self.images_per_pass)):
            for index, tokens_BTD in self._states(part, params[None], [len(part)], readout):
                if index < len(params):
                    watch(index, tokens_BTD)
            features.append(self._pool(tokens_BTD, *readout))
        return torch.cat(features)

    def _pass(self, inputs: Tensor, params: Tensor, readout: Readout, **given: Any) -> Tensor:
        if (counts := given.get("counts")) is None:
            params, counts = params[None], [len(inputs)]
        owners = (owner for owner, count in enumerate(counts) for _ in range(count))
        parts = self._parts(inputs)
        jobs = [
            partial(self._encode, counts=Counter(islice(owners, len(part))), readout=readout)
            for part in parts
        ]
        return jobs[0](inputs, params) if len(jobs) == 1 else run_in_parts(jobs, parts, params)

    def _parts(self, inputs: Tensor) -> Sequence[Tensor]:
        images, threads = len(inputs), threads_on(self.device)
        if threads == 1 or images // threads * self.tokens < _FEWEST_TOKENS_PER_THREAD:
            return [inputs]
        return inputs.tensor_split(min(images, threads * math.ceil(images / self.images_per_pass)))

    def _encode(
        self, inputs: Tensor, sets: Tensor, counts: dict[int, int], readout: Readout
    ) -> Tensor:
        """`counts` says how many of the inputs read each of the sets of params."""
        readout, read = readout or self.usual_readout, dict[Tap, Tensor]()
        sets = sets[min(counts) : max(counts) + 1]
        for depth, tokens_BTD in self._states(inputs, sets, list(counts.values()), readout):
            read |= {tap: self._pool(tokens_BTD, tap) for tap in readout if tap.depth == depth}
        return torch.cat([read[tap] for tap in readout], dim=1)

    def _states(
        self, inputs: Tensor, sets: Tensor, counts: list[int], readout: Readout
    ) -> Iterator[tuple[int, Tensor]]:
        """Each depth from 0 to the readout's last, and the tokens there."""
        deepest, kind = max(tap.depth for tap in readout), Kind(sets.dim() - 1)
        if kind is Kind.POOL:
            queries = self.encode(inputs.detach(), self.no_prompts)
            sets = by_set(pooled_prompts, sets, queries, counts)
        by_block = sets.unbind(1)
        yield 0, (tokens_BTD := self._embed(inputs))
        for depth, block in enumerate(islice(self.blocks, deepest), 1):
            class_only = all(tap.depth < depth or tap == ("class", depth) for tap in readout)
            with self._autocast():
                if depth > len(by_block):
                    tokens_BTD = block(tokens_BTD, self.no_prompts[:1], [sum(counts)], class_only)
                elif kind is Kind.LOW_RANK:
                    tokens_BTD = block.adapted(tokens_BTD, by_block[depth - 1], counts, class_only)
                else:
                    served = None if kind is Kind.POOL else counts
                    tokens_BTD = block(tokens_BTD, by_block[depth - 1], served, class_only)
            yield depth, tokens_BTD

    def _pool(self, tokens_BTD: Tensor, tap: Tap) -> Tensor:
        chosen = tokens_BTD[:, 0] if tap.pooling == "class" else tokens_BTD[:, 1:]
        normed = F.layer_norm(
            chosen, (self.width,), self.final_gain, self.final_bias, self.norm_eps
        )
        return normed if tap.pooling == "class" else pooled(normed, tap.pooling)

    def _embed(self, inputs: Tensor) -> Tensor:
        count, grid, patch = inputs.shape[0], self.grid, self.patch_size
        patches = inputs.reshape(count, 3, grid, patch, grid, patch).permute(0, 2, 4, 1, 3, 5)
        tokens = patches.reshape(count, grid**2, -1) @ self.patch_weight + self.patch_offsets
        return torch.cat([self.class_token.expand(count, 1, -1), tokens], dim=1)


def _fit_positions(positions_TD: Tensor, grid: int) -> Tensor:
    """Resample the patches' position embeddings to another grid, as transformers does."""
    trained_grid = math.isqrt(len(positions_TD))
    plane = positions_TD.T.reshape(1, -1, trained_grid, trained_grid)
    return F.interpolate(plane, (grid, grid), mode="bicubic").flatten(2)[0].T
