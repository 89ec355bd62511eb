"""What every backbone offers. None has a parameter of its own: the trained part is passed in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from tppr.data.transforms import resize, to_float
from tppr.devices import upload
from tppr.records import Tensors

BODY = "prompts"
"""Key of what trains below the head: a ViT's prompts, or all of a ResNet's weights as a vector."""
RUNNING = "running"
"""Key of BatchNorm's running means and variances. They are averaged, but have no gradient."""


class Backbone(nn.Module, ABC):
    """Called with prepared inputs and a body, it gives features (images, width)."""

    name: str
    sha256: str
    image_size: int
    width: int
    dtype: torch.dtype
    """Of the large products. Bodies and features stay fp32."""
    pixel_mean: Tensor
    pixel_std: Tensor
    sites_share_passes: bool
    cache: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor] | None = None
    """Stands between `features` and its work where the body is empty."""

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    @abstractmethod
    def images_per_pass(self) -> int: ...

    @abstractmethod
    def encode(self, inputs: Tensor, body: Tensor) -> Tensor:
        """The same as a call, in plain operations on the calling thread, so it can be traced."""

    @abstractmethod
    def training_features(
        self, inputs: Sequence[Sequence[Tensor]], weights: Sequence[Tensors]
    ) -> Sequence[Tensor]:
        """For each site, the features of its groups of inputs under its own weights.

        BatchNorm, if there is any, sees each group alone and updates `RUNNING` in place.
        """

    def prepare(self, images: Tensor) -> Tensor:
        """Turn square images of any side, uint8 or in [0, 1], into the network's input."""
        images = to_float(upload(images, self.device))
        return resize((images - self.pixel_mean) / self.pixel_std, self.image_size)

    @torch.no_grad()
    def features(self, images: Tensor, body: Tensor) -> Tensor:
        """Features of any number of stored images, without gradients."""

        def compute(images: Tensor) -> Tensor:
            parts = images.split(self.images_per_pass)
            return torch.cat([self(self.prepare(part), body) for part in parts])

        if self.cache is None or body.numel():
            return compute(images)
        return self.cache(images, compute).to(self.device)

    def _autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)
