"""Any image encoder of transformers, frozen, as that library runs it."""

import inspect
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.nn.encoders.encoder import Encoder, PixelStatistics
from tppr.nn.encoders.files import hash_files, locate_checkpoint, using_transformers
from tppr.nn.encoders.readout import PATCHES, Readout, Tap, pooled

_USUAL_SIDE = 224


class Preparation(NamedTuple):
    """What a model's image processor does to a picture, but for any crop."""

    side: int
    pixels: PixelStatistics
    channels: list[int]
    """In the order that the model reads them."""


def read_preparation(name: str) -> Preparation:
    """Measured on plain pictures, since each family of processors has options of its own."""
    folder, _ = locate_checkpoint(name)
    if not (folder / "preprocessor_config.json").is_file():
        raise TpprError(
            f"The encoder '{name}' has no preprocessor_config.json, so it is no image encoder, "
            "or was saved without its image processor."
        )
    with using_transformers(name, "an image"):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        size = _USUAL_SIDE, _USUAL_SIDE
        pictures = [Image.new("RGB", size, colour) for colour in ("black", "white", "#0080ff")]
        prepared = processor(images=pictures, return_tensors="pt")["pixel_values"].double()
        side = prepared.shape[-1]
        black, white, ramp = prepared[:, :, prepared.shape[-2] // 2, side // 2]
        channels = ((ramp - black) / (white - black)).argsort().argsort()
        std, as_rgb = 1 / (white - black), channels.argsort()
        # Rounded, so that another version's arithmetic gives the statistics that a model recorded.
        mean, std = (values[as_rgb].round(decimals=5).tolist() for values in (-black * std, std))
    return Preparation(side, PixelStatistics(mean, std), channels.tolist())


class TransformersEncoder(Encoder):
    """Its usual output is the model's pooled one where that is pretrained, else its last tap."""

    def __init__(self, name: str, image_size: int, dtype: torch.dtype = torch.float32) -> None:
        (folder, files), preparation = locate_checkpoint(name), read_preparation(name)
        super().__init__(name, hash_files(files), image_size, dtype, preparation.pixels)
        self._channels, self.tokens = preparation.channels, math.ceil(image_size / 16) ** 2
        with using_transformers(name, "an image"):
            self.model, untrained = _load(folder)
        if lacking := sorted(key for key in untrained if "pooler" not in key):
            raise TpprError(f"The encoder '{name}' is incomplete: it lacks '{lacking[0]}'.")

        resamples = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        resized = resamples and image_size != preparation.side
        self._options = {"interpolate_pos_encoding": True} if resized else {}
        patch = getattr(self.model.config, "patch_size", None)
        self._patch = patch if isinstance(patch, int) else 1
        self._examine(preparation.side, pooler_is_trained=not untrained)

    def encode(self, inputs: Tensor, params: Tensor, readout: Readout = (), **_: Any) -> Tensor:
        readout = readout or self._usual_readout
        output = self._run(inputs, hidden_states=bool(readout))
        if not readout:
            return output.pooler_output.flatten(1).float()
        parts = [self._pool(output.hidden_states[tap.depth].float(), tap) for tap in readout]
        return torch.cat(parts, dim=1)

    def _run(self, inputs: Tensor, hidden_states: bool) -> Any:
        if self._channels != [0, 1, 2]:
            inputs = inputs[:, self._channels]
        with self._autocast():
            return self.model(inputs, output_hidden_states=hidden_states, **self._options)

    def _examine(self, usual_side: int, pooler_is_trained: bool) -> None:
        """One pass shows the depths and their widths, and that the model takes this size."""
        side, advice = self.image_size, f" Its own image_size is {usual_side}."
        if side % self._patch:
            raise TpprError(
                f"image_size must be a multiple of {self._patch}, the patch size of "
                f"'{self.name}'; got {side}.{advice}"
            )
        with using_transformers(self.name, "an image", advice if side != usual_side else ""):
            output = self._run(torch.zeros(1, 3, side, side), hidden_states=True)
            states = output.hidden_states[1:]  # the first is the embedding
            self.depth, taps = len(states), {}
            for depth, state in enumerate(states, 1):
                is_map = state.dim() == 4
                if not is_map and self._extra_tokens(state):
                    taps[Tap("class", depth)] = state.shape[-1]
                width = state.shape[1 if is_map else -1]
                taps |= {Tap("mean", depth): width, Tap("spread", depth): width}
                taps[Tap(PATCHES, depth)] = self._pool(state, Tap(PATCHES, depth)).numel()
            self.taps = taps
            usual = getattr(output, "pooler_output", None) if pooler_is_trained else None
            last = next(tap for tap in taps if tap.depth == self.depth)
            self._usual_readout: Readout = (last,) if usual is None else ()
            self.width = taps[last] if usual is None else usual.numel()

    def _extra_tokens(self, tokens_BTD: Tensor) -> int:
        """A class token and any registers, which stand before the patches."""
        count, patches = tokens_BTD.shape[1], (self.image_size // self._patch) ** 2
        return count - (patches if patches <= count else math.isqrt(count) ** 2)

    def _pool(self, state: Tensor, tap: Tap) -> Tensor:
        if state.dim() == 4:
            return pooled(state.flatten(2).mT, tap.pooling)
        tokens = F.layer_norm(state, state.shape[-1:])
        if tap.pooling == "class":
            return tokens[:, 0]
        return pooled(tokens[:, self._extra_tokens(state) :], tap.pooling)


def _load(folder: Path) -> tuple[Any, set[str]]:
    """The model, or of a pair such as CLIP the half for images, and the weights that it lacks."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = getattr(config, "vision_config", config)
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would drop patches at random
        config.mask_ratio = 0.0
    model, report = transformers.AutoModel.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    lacking = {key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")}
    return model.requires_grad_(False).eval(), lacking
