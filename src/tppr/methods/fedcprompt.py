"""Fed-CPrompt (Bagwe et al., "Contrastive Prompt for Rehearsal-Free Federated Continual Learning",
2023).

Each task adds components to a prompt pool, and the earlier ones freeze. A hinge holds a site's
features near those of the round's global model, and away from those of the previous task's.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from tppr.core.records import Tensors
from tppr.core.seeding import torch_stream
from tppr.core.settings import Section
from tppr.federated.averaging import Update
from tppr.federated.method import Method
from tppr.federated.task import Task
from tppr.federated.training import Batch, TrainSettings
from tppr.methods.finetune import FinetuneSite, NetworkSettings
from tppr.methods.ingredients.growing import GrowingBriefing, GrowingServer, GrowingState
from tppr.nn.adapters.prompts import PromptPool
from tppr.nn.encoders.encoder import PARAMS
from tppr.nn.encoders.kinds import Need
from tppr.nn.encoders.vit_params import pooled_prompts
from tppr.nn.network import ModelSettings


class FedCPromptOptions(Section):
    weight: float = Field(default=0.0001, ge=0)
    """Of the hinge."""
    near_weight: float = Field(default=1000.0, ge=0)
    """Within it, of the squared distance to the global model's features."""
    far_weight: float = Field(default=10.0, ge=0)
    """Within it, of the squared distance to the previous task's features."""


class FedCPromptModel(ModelSettings):
    adapter: Literal["pool"] = "pool"
    blocks: int = Field(default=5, ge=0)
    prompts: int = Field(default=8, ge=1, le=256)


class FedCPromptTraining(TrainSettings):
    prompt_lr: float = Field(default=0.0015, ge=0)


class FedCPromptSettings(NetworkSettings):
    train: FedCPromptTraining = FedCPromptTraining()
    model: FedCPromptModel = FedCPromptModel()
    fedcprompt: FedCPromptOptions = FedCPromptOptions()


def hinge(trained: Tensor, near: Tensor, far: Tensor | None, options: FedCPromptOptions) -> Tensor:
    """The C²Loss as its authors' code has it: on features, and summed over the batch."""
    pull = options.near_weight * (trained - near).square().sum()
    if far is None:
        return pull
    return (pull - options.far_weight * (trained - far).square().sum() + 1).relu()


class FedCPromptServer(GrowingServer[Update]):
    def initial_state(self) -> GrowingState:
        plain = super().initial_state()
        return GrowingState(**vars(plain), earlier=plain.weights[PARAMS][:, :1])

    def fresh_part(self, task: Task) -> Tensor:
        assert isinstance(self.adapter, PromptPool)
        return self.adapter.new_components(torch_stream(self.seed, "components", task.index))

    def close_task(self, state: GrowingState, task: Task) -> GrowingState:
        return replace(state, earlier=torch.cat([state.earlier, state.weights[PARAMS]], dim=1))

    def finished(self, state: GrowingState) -> Tensors:
        return state.weights | {PARAMS: state.earlier}

    def cost(self, task: Task, images: int) -> float:
        return super().cost(task, images) + (1 + bool(task.known)) * self.trained_images(images)


class FedCPromptSite(FinetuneSite):
    settings: FedCPromptSettings
    briefing: GrowingBriefing

    def params(self, weights: Tensors) -> Tensor:
        return torch.cat([self.briefing.earlier, weights[PARAMS]], dim=1)

    def features(self, batches: Sequence[Batch], weights: Sequence[Tensors]) -> Sequence[Tensor]:
        """For each site, stacked: under its own pool, the global one, and any previous task's.

        All three share one pass for the queries.
        """
        inputs = torch.cat([batch.inputs for batch in batches])
        counts = [len(batch.inputs) for batch in batches]
        queries = self.backbone(inputs, self.backbone.no_prompts)
        trained = map(pooled_prompts, map(self.params, weights), queries.split(counts))
        global_pool = self.params(self.request.weights)
        prompts = [torch.cat(list(trained)), pooled_prompts(global_pool, queries)]
        if self.task.known:
            prompts.append(pooled_prompts(self.briefing.earlier, queries))
        features = [self.backbone(inputs, by_image, [1] * len(inputs)) for by_image in prompts]
        return torch.stack(features).split(counts, dim=1)

    def loss(self, weights: Tensors, features: Tensor, batch: Batch) -> Tensor:
        options = self.settings.fedcprompt
        trained, near, *far = self.network.embed(features)
        contrast = hinge(trained, near, far[0] if far else None, options)
        return super().loss(weights, features[0], batch) + options.weight * contrast


METHOD = Method(FedCPromptSettings, FedCPromptServer, FedCPromptSite, needs=Need.ADAPTER)
