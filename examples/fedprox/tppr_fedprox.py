"""FedProx (Li et al., MLSys 2020): a site's weights are held near the round's global ones."""

from pydantic import Field
from torch import Tensor

from tppr.extension import (
    Batch,
    FinetuneServer,
    FinetuneSite,
    Method,
    NetworkSettings,
    Section,
    Tensors,
)


class FedProxOptions(Section):
    mu: float = Field(default=0.01, ge=0)
    """Of half the squared distance from the global weights."""


class FedProxSettings(NetworkSettings):
    fedprox: FedProxOptions = FedProxOptions()


class FedProxSite(FinetuneSite):
    def respond(self, round_index, request, shards):
        self.start = request.weights
        return super().respond(round_index, request, shards)

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        distance = sum((weights[name] - start).square().sum() for name, start in self.start.items())
        return super().loss(weights, features, batch) + self.settings.fedprox.mu / 2 * distance


METHOD = Method(FedProxSettings, FinetuneServer, FedProxSite, on_resnet={})
