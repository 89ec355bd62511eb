"""What every backbone offers. None has a parameter of its own: the trained part is passed in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from tppr.data.transforms import resize, to_float
from tppr.devices import upload
from tppr.errors import TpprError
from tppr.records import Tensors
from tppr.storage.model_folder import BackboneCard, ModelCard, Preprocessing

BODY = "prompts"
"""Key of what trains below the head: a ViT's prompts, or all of a ResNet's weights as a vector."""
RUNNING = "running"
"""Key of BatchNorm's running means and variances. They are averaged, but have no gradient."""


class Encoder(nn.Module, ABC):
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
    def card(self) -> BackboneCard:
        return BackboneCard(name=self.name, sha256=self.sha256)

    @property
    def preprocessing(self) -> Preprocessing:
        mean, std = (
            [round(value, 6) for value in tensor.flatten().tolist()]
            for tensor in (self.pixel_mean, self.pixel_std)
        )
        return Preprocessing(image_size=self.image_size, mean=mean, std=std)

    def check_is_that_of(self, model: ModelCard) -> None:
        if self.sha256 != model.backbone.sha256:
            raise TpprError(
                f"The backbone '{self.name}' has other weights ({self.sha256[:12]}…) "
                f"than this model was taught on ({model.backbone.sha256[:12]}…). "
                "Give a folder with those weights as --backbone."
            )
        if self.preprocessing != model.preprocessing:
            raise TpprError(
                f"The backbone '{self.name}' has other pixel statistics than this model was "
                "taught on. Check its preprocessor_config.json."
            )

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
