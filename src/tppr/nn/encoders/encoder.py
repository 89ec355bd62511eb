"""What every encoder offers. None holds a weight that trains: those, the params, are passed in."""

import operator
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tppr.core import flops, hub
from tppr.core.devices import upload
from tppr.core.errors import TpprError
from tppr.core.records import Tensors
from tppr.core.seeding import torch_stream
from tppr.data.transforms import resize, to_float
from tppr.nn.encoders.readout import PATCHES, Readout, Tap
from tppr.nn.encoders.workers import on_single_threads, threads_on
from tppr.storage.model_folder import BackboneCard, EncoderInput, ModelCard

PARAMS = "prompts"
"""Key of an adapter's weights, of whatever kind. Stored models give it this name."""
RUNNING = "running"
"""Key of BatchNorm's running means and variances. They are averaged, but have no gradient."""

Cache = Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor]
"""Gives the features of images, and has only the unknown ones computed."""

# Enough for full-speed products, and few enough for a thread's cache.
_TOKENS_PER_THREAD = 650
# Keeps a GPU busy, and with gradients takes about 5 GB on ViT-B in bf16.
_TOKENS_PER_GPU = 16384

_counted_passes: dict[tuple[object, ...], flops.Pass] = {}


class PixelStatistics(NamedTuple):
    """By channel, of RGB in [0, 1]."""

    mean: Sequence[float]
    std: Sequence[float]


IMAGENET = PixelStatistics((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class NormInput(NamedTuple):
    """By channel: what one BatchNorm saw in a batch, and what it has seen in training."""

    mean: Tensor
    variance: Tensor
    running_mean: Tensor
    running_variance: Tensor


class Encoder(nn.Module, ABC):
    width: int
    """Of its usual output."""
    depth: int
    taps: Mapping[Tap, int]
    """All that can be read out, with their widths."""
    tokens: int
    """Of an image. An encoder without any gives as many as would take about the same memory."""
    int8 = False
    """Whether a processor makes the large products in 8 bits, and not in `dtype`."""
    sites_share_passes = False
    cache: Callable[[Readout], Cache] | None = None
    """Stands between `features` and its work where there are no params."""

    def __init__(
        self, name: str, sha256: str, image_size: int, dtype: torch.dtype, pixels: PixelStatistics
    ) -> None:
        """`dtype` is that of the large products. Params and features stay fp32."""
        super().__init__()
        self.name, self.sha256, self.image_size, self.dtype = name, sha256, image_size, dtype
        self.pixel_mean = frozen(torch.tensor(pixels.mean).view(3, 1, 1))
        self.pixel_std = frozen(torch.tensor(pixels.std).view(3, 1, 1))
        self._repeatable_batches: dict[tuple[object, ...], int] = {}

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def arithmetic(self) -> torch.dtype:
        """What the large products are made in, on this device."""
        return torch.int8 if self.int8 and self.device.type == "cpu" else self.dtype

    @property
    def no_prompts(self) -> Tensor:
        """The params under which a pretrained encoder is as it was published."""
        return torch.zeros(self.depth, 0, self.width, device=self.device)

    def width_of(self, readout: Readout) -> int:
        if lacking := [tap for tap in readout if tap not in self.taps]:
            poolings = " or ".join(sorted({tap.pooling for tap in self.taps} - {PATCHES}))
            raise TpprError(
                f"'{self.name}' has no '{lacking[0]}' to read out. "
                f"Give {poolings}, and a depth from 1 to {self.depth}."
            )
        return sum(self.taps[tap] for tap in readout) or self.width

    @property
    def card(self) -> BackboneCard:
        name, revision = hub.split_revision(self.name)[0], hub.revision_of(self.name)
        return BackboneCard(name=name, revision=revision, sha256=self.sha256, int8=self.int8)

    @property
    def preprocessing(self) -> EncoderInput:
        mean, std = (
            [round(value, 6) for value in tensor.flatten().tolist()]
            for tensor in (self.pixel_mean, self.pixel_std)
        )
        return EncoderInput(image_size=self.image_size, mean=mean, std=std)

    def check_is_that_of(self, model: ModelCard) -> None:
        if self.sha256 != model.backbone.sha256:
            raise TpprError(
                f"The encoder '{self.name}' has other weights ({self.sha256[:12]}…) "
                f"than this model was taught on ({model.backbone.sha256[:12]}…). "
                "Give a folder with those weights as --backbone."
            )
        ours, stored = self.preprocessing, model.preprocessing
        if (ours.image_size, ours.mean, ours.std) != (stored.image_size, stored.mean, stored.std):
            raise TpprError(
                f"The encoder '{self.name}' has other pixel statistics than this model was "
                "taught on. Check its preprocessor_config.json."
            )

    @property
    def images_per_pass(self) -> int:
        return threads_on(self.device) * self._images_per_thread

    @property
    def _images_per_thread(self) -> int:
        room = _TOKENS_PER_THREAD if self.device.type == "cpu" else _TOKENS_PER_GPU
        return max(1, room // self.tokens)

    @abstractmethod
    def encode(self, inputs: Tensor, params: Tensor, readout: Readout = (), **norms: Any) -> Tensor:
        """A call in plain, traceable operations on this thread. `norms` is for any BatchNorm."""

    def forward(
        self,
        inputs: Tensor,
        params: Tensor,
        counts: Sequence[int] | None = None,
        readout: Readout = (),
        repeatable: bool = False,
        **norms: Any,
    ) -> Tensor:
        """(images, features) of prepared inputs, or if `repeatable`, of stored images.

        Where `sites_share_passes`, they stack their params, and give the `counts` of their inputs.
        """
        if repeatable:
            return self._in_fixed_batches(inputs, readout, self._repeatable_batch(readout))
        features = self._pass(inputs, params, readout, counts=counts, **norms)
        if flops.is_counting():
            each = self.pass_flops(params[0] if counts else params, readout, inputs.requires_grad)
            flops.spend_on(features, each, len(inputs))
        return features

    def _pass(self, inputs: Tensor, params: Tensor, readout: Readout, **given: Any) -> Tensor:
        return self.encode(inputs, params, readout, **given)

    def pass_flops(
        self, params: Tensor, readout: Readout = (), to_pixels: bool = False
    ) -> flops.Pass:
        """The way back ends at the params if they have a gradient, or goes on `to_pixels`.

        It is what a second image adds, which leaves out shared work such as the prompts' keys.
        """

        def count(images: int) -> tuple[int, int]:
            inputs = torch.ones(images, 3, self.image_size, self.image_size, device=self.device)
            ones = inputs.new_ones(params.shape, requires_grad=params.requires_grad)
            # The counter does not see inside a processor's fused attention.
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                features = self.encode(inputs.requires_grad_(to_pixels), ones, readout)
                forward = counter.get_total_flops()
                if features.requires_grad:
                    features.sum().backward()
            return forward, counter.get_total_flops() - forward

        key = self.sha256, self.image_size, params.shape, params.requires_grad, readout, to_pixels
        if key not in _counted_passes:
            with torch.enable_grad():
                _counted_passes[key] = flops.Pass(*map(operator.sub, count(2), count(1)))
        return _counted_passes[key]

    def training_features(
        self, inputs: Sequence[Sequence[Tensor]], weights: Sequence[Tensors]
    ) -> Sequence[Tensor]:
        """For each site, the features of its groups of inputs under its own weights.

        BatchNorm, if there is any, sees each group alone and updates `RUNNING` in place.
        """
        return [
            torch.cat([self(group, site[PARAMS], running=site.get(RUNNING)) for group in groups])
            for groups, site in zip(inputs, weights, strict=True)
        ]

    def observe(self, inputs: Tensor, params: Tensor) -> tuple[Tensor, list[NormInput]]:
        """Features as outside training, and what each BatchNorm saw."""
        seen: list[NormInput] = []
        return self(inputs, params, seen=seen), seen

    def prepare(self, images: Tensor) -> Tensor:
        """Turn square images of any side, uint8 or in [0, 1], into the network's input."""
        images = to_float(upload(images, self.device))
        return resize((images - self.pixel_mean) / self.pixel_std, self.image_size)

    @torch.no_grad()
    def features(self, images: Tensor, params: Tensor, readout: Readout = ()) -> Tensor:
        """Features of any number of stored images, without gradients.

        Without params, one machine gives an image the same features to the bit, in any company and
        on any number of threads. They count as computed even if they come from the cache, and once
        in a task even if a resumed run has to compute them again.
        """

        def compute(images: Tensor) -> Tensor:
            if params.numel():
                parts = map(self.prepare, images.split(self.images_per_pass))
                return torch.cat([self(part, params, readout=readout) for part in parts])
            batches = images.split(threads_on(self.device) * self._repeatable_batch(readout))
            return torch.cat([self(b, params, readout=readout, repeatable=True) for b in batches])

        if flops.is_counting():
            work = len(images) * self.pass_flops(params, readout).forward
            flops.spend(work, once_for=_fingerprint(work, images[:1], images[-1:], params))
        with flops.counting(None):
            if self.cache is None or params.numel():
                return compute(images)
            return self.cache(readout)(images, compute).to(self.device)

    def _in_fixed_batches(self, images: Tensor, readout: Readout, size: int) -> Tensor:
        """A kernel's order of adding changes with the batch's size and the threads: fix both."""

        def encode(batch: Tensor) -> Tensor:
            filled = batch.new_zeros(size, *batch.shape[1:])
            filled[: len(batch)] = batch
            return self._pass(self.prepare(filled), self.no_prompts, readout)[: len(batch)]

        return torch.cat(on_single_threads(self.device, encode, images.split(size)))

    def _repeatable_batch(self, readout: Readout) -> int:
        """A power of two, which divides callers' batches; or 1, if a kernel treats places apart."""
        if (key := (self.device, readout)) not in self._repeatable_batches:
            size = 2 ** (self._images_per_thread.bit_length() - 1)
            probe = torch.rand(1, 3, 32, 32, generator=torch_stream("probe"))
            rows = self._in_fixed_batches(probe.expand(size, -1, -1, -1), readout, size)
            self._repeatable_batches[key] = size if (rows == rows[0]).all() else 1
        return self._repeatable_batches[key]

    def _autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


def frozen(tensor: Tensor) -> Tensor:
    """A module's buffer, in memory of its own."""
    return nn.Buffer(tensor.clone(memory_format=torch.contiguous_format))


def _fingerprint(number: int, *tensors: Tensor) -> int:
    content = b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in tensors)
    return zlib.crc32(content) + (number << 32)
