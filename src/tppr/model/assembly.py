"""Put a method, an encoder and their settings together, for simulating and for teaching alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from tppr.config.resolving import Config
from tppr.core.devices import pick_device
from tppr.core.errors import Diverged
from tppr.core.records import Record, Tensors
from tppr.data.decoding import Framing
from tppr.data.images import Images
from tppr.data.streams import pixels_of
from tppr.federated.roles import Common
from tppr.federated.task import Shard, Task
from tppr.federated.transport import InProcessTransport, Traffic
from tppr.methods import check_inspects, noisy_model_of
from tppr.methods.ingredients.summing import StatisticsMethod, StatisticsModel
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.loading import load_encoder
from tppr.nn.encoders.readout import Readout
from tppr.nn.encoders.sight import Sight
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.calibration import CalibrationSums
from tppr.storage.checkpoint import Checkpoint, Position
from tppr.storage.feature_cache import FeatureCache
from tppr.storage.memories import Memories, flat_memories, memories_in
from tppr.storage.model_folder import ModelCard, Preprocessing, TaskCard


def framing_of(card: ModelCard) -> Framing:
    steps = card.preprocessing
    return Framing(steps.image_size, steps.window, steps.tiles)


def fitting_encoder(
    config: Config[Any], device: torch.device, pinned: str | None = None
) -> Encoder:
    """An unfit pair of method and encoder is refused before any weight is fetched.

    `pinned` names the encoder at one commit.
    """
    setup = config.general
    name = pinned or setup.backbone
    config.check_fits(name)
    # A model does not record bf16, and `forget` must find the features that were taught.
    is_exact = setup.precision == "auto" and isinstance(config.chosen, StatisticsMethod)
    return load_encoder(name, setup.image_size, device, "fp32" if is_exact else setup.precision)


class Federation:
    """A method's server, and its sites in this process."""

    def __init__(
        self,
        config: Config[Any],
        encoder: Encoder | None = None,
        serves: bool = True,
        pinned: str | None = None,
        private: bool = False,
    ) -> None:
        setup = config.general
        self.config = config
        self.method = config.chosen
        if flags := setup.purpose.flags:
            check_inspects(setup.method, config.recipe, private, " or ".join(flags))
        noisy = noisy_model_of(setup.method) if private else None
        self.encoder = encoder or fitting_encoder(config, pick_device(setup.device), pinned)
        self.common = common = Common(self.encoder, setup.seed, setup.purpose)
        if serves:  # a site on its own host lacks what only the server needs, such as text encoders
            self.server = self.method.server(config.method, common)
        self.make_site = partial(self.method.site, config.method, common)
        self.memories: Memories = {}
        self.statistics_model: StatisticsModel | None = None
        """None for a method that trains its encoder."""
        if isinstance(self.method, StatisticsMethod):
            self.statistics_model = (noisy or self.method.model)(config.method, common)

    def cache_features(self) -> None:
        """Keep on disk, from now on, the features of images that pass without prompts."""
        encoder = self.encoder
        identity = encoder.sha256, encoder.preprocessing.model_dump(), encoder.arithmetic
        encoder.cache = cache(lambda readout: FeatureCache(*identity, *readout))

    def transport(
        self, task: Task, shards: Sequence[Shard], traffic: Traffic
    ) -> InProcessTransport:
        resident = [replace(shard, data=shard.data.to(self.encoder.device)) for shard in shards]
        return InProcessTransport(self.make_site, task, resident, traffic, self.memories)

    def logits(self, classifier: Classifier, images: Tensor) -> Tensor:
        def features_under(params: Tensor, readout: Readout) -> Tensor:
            return Sight(self.encoder, readout, queries=classifier.queries).pooled(images, params)

        logits = classifier.classify(features_under).cpu()
        if not logits.isfinite().all():  # a last, huge step leaves the weights themselves finite
            raise Diverged("in the last round")
        return logits

    def calibrated(self, classifier: Classifier, held_out: Sequence[Images]) -> CalibrationSums:
        sums = CalibrationSums.empty()
        for part in filter(len, held_out):
            logits = torch.cat([self.logits(classifier, pixels) for pixels in pixels_of(part)])
            sums = sums.plus(logits, part.labels)
        return sums

    def stored(self, state: Record) -> Tensors:
        """A model folder's "state" part: all that these sites and their server need to go on."""
        return state.to_tensors() | flat_memories(self.memories)

    def take_up(self, stored: Tensors) -> Record:
        """Give the sites their memories back, and return the server's state."""
        self.memories = memories_in(stored, self.encoder.device)
        return self.server.state_type.from_tensors(stored).to(self.encoder.device)

    def resume(self, checkpoint: Checkpoint) -> Position:
        server, device = self.server, self.encoder.device
        self.memories = checkpoint.memories(device)
        return checkpoint.position(server.state_type, server.briefing_type, device)

    def card(
        self, tasks: list[TaskCard], temperature: float | None = None, **more: Any
    ) -> ModelCard:
        setup, steps = self.config.general, self.encoder.preprocessing.model_dump()
        return ModelCard(
            backbone=self.encoder.card,
            preprocessing=Preprocessing(**steps, window=setup.window, tiles=setup.tiles or 0),
            method=setup.method,
            seed=setup.seed,
            min_count=setup.min_count,
            multi_label=bool(setup.multi_label),
            good=setup.good,
            settings=self.config.method.model_dump(),
            tasks=tasks,
            temperature=1.0 if self.method.calibrates_itself else temperature,
            **more,
        )
