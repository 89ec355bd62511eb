"""A saved model, ready to classify."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from tppr.config.lessons import lesson_config
from tppr.config.resolving import Setup, validate
from tppr.core.devices import Precision, pick_device
from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.data.catalogue import Entry
from tppr.data.decoding import Framing, Picture, Remarks
from tppr.data.images import Skipped, decode_each, warn_of_skipped
from tppr.methods import check_inspects, has_heat_maps
from tppr.methods.ingredients.summing import StatisticsModel, StatisticsState
from tppr.model.assembly import Federation, framing_of
from tppr.model.inference.assessing import Assessment, assess, each_of, inspector_of
from tppr.model.inference.description import warn_of_what_is_missing
from tppr.model.inference.inspector import Answers, Inspector
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.files import name_for
from tppr.nn.encoders.loading import load_encoder
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.familiarity import THRESHOLD
from tppr.storage.files import StrPath, tensor_bytes
from tppr.storage.model_folder import ModelCard, read_card, read_part

Key = TypeVar("Key")

# A heat map's longer side, at most. A larger picture would take longer to write than to classify.
_SHOWN_SIDE = 1024


class Predictor:
    def __init__(
        self,
        model: StrPath,
        backbone: StrPath | None,
        device: str,
        int8: bool | None = None,
        threshold: float | None = None,
        earlier: "Predictor | None" = None,
    ) -> None:
        """`int8` overrules the precision that the model was taught in. An `earlier` version of the
        model lends its encoder, if that is the same."""
        if threshold is not None and not math.isfinite(threshold):
            raise TpprError(f"The threshold must be a number, such as 0.5; got {threshold}.")
        self.threshold = THRESHOLD if threshold is None else threshold
        self.folder = Path(model)
        self.card = card = read_card(self.folder)
        self.class_names = card.labels
        place = pick_device(validate(Setup, {"device": device}).device)
        tensors = read_part(self.folder, card, "classifier")
        self.classifier = Classifier.from_tensors(tensors).to(place)
        if threshold is not None and not self.classifier.familiarity:
            raise TpprError(
                "This model has no familiarity to set a threshold on. That needs the method totals "
                "without a privacy budget, two classes, and one label an image."
                + " To trade misses against false alarms, see: tppr threshold"
                * bool(card.good)
            )
        self._encoding = card.backbone, card.preprocessing
        if earlier and earlier._encoding == self._encoding:
            self.encoder: Encoder = earlier.encoder
            return
        name = str(backbone or card.backbone.name)
        if Path(name).is_absolute() and not Path(name).exists():
            raise TpprError(f"The backbone is not at '{name}'. Say where it is with --backbone.")
        name = name_for(card.backbone, name)
        if int8 and self.classifier.prompts.numel():
            raise TpprError(
                f"A model of {card.method} has no int8 form, since that method trains its encoder."
            )
        int8 = card.backbone.int8 if int8 is None else int8
        # Never bf16, which would make a score depend on the device.
        precision: Precision = "int8" if int8 else "fp32"
        self.encoder = load_encoder(name, card.preprocessing.image_size, place, precision)
        self.encoder.check_is_that_of(card)

    @cached_property
    def statistics_model(self) -> StatisticsModel | None:
        """None for a method that trains its encoder. Its heads read nothing that was trained."""
        config, private = lesson_config(self.card, {})[0], bool(self.card.privacy)
        model = Federation(config, self.encoder, serves=False, private=private).statistics_model
        return model and model.under(self.classifier.queries)

    def warn(self) -> None:
        warn_of_what_is_missing(self.card)

    def inspector(self, heat_maps: bool = False) -> Inspector:
        classifier = self._with_heat_maps if heat_maps else self.classifier
        return inspector_of(self.card, classifier, self.encoder, heat_maps)

    def framing(self, heat_maps: bool, shown: int = 0) -> Framing:
        framing = framing_of(self.card)
        longest = max(_SHOWN_SIDE, framing.tiles * framing.side)
        return framing._replace(shown=shown or longest * heat_maps)

    @property
    def has_heat_maps(self) -> bool:
        try:
            return self._with_heat_maps is not None
        except TpprError:
            return False

    @cached_property
    def _with_heat_maps(self) -> Classifier:
        """A run's model, and one of an earlier release, still has to solve their heads."""
        card, classifier = self.card, self.classifier
        check_inspects(card.method, card.settings.get("recipe"), bool(card.privacy), "heat maps")
        if not classifier.inspection and not card.predict_only and self.statistics_model:
            state = StatisticsState.from_tensors(read_part(self.folder, card, "state"))
            solved = self.statistics_model.classifier(state.statistics, card.class_names)
            classifier = replace(classifier, inspection=solved.inspection)
        if not classifier.inspection:
            raise TpprError(
                "This predict-only model has no heat maps. They come with the full model's next "
                "lesson: export it again then."
            )
        if not has_heat_maps(card):
            raise TpprError("A model of one class has heat maps only if it is taught with --good.")
        return classifier

    def assess_pictures(
        self, pictures: Iterable[tuple[Key, Picture]], heat_maps: bool = False
    ) -> Iterator[tuple[Key, Picture, Assessment]]:
        return assess(self.inspector(heat_maps), pictures)

    @cached_property
    def encoding(self) -> str:
        """Names all that an image's features and strangeness depend on."""
        stored = self.classifier.to_tensors()
        if not self.classifier.owners.numel():  # or else only its logits can be kept
            parts = "prompts", "taps", "queries.", "inspection.normality."
            stored = {name: tensor for name, tensor in stored.items() if name.startswith(parts)}
        steps = repr((self._encoding, self.encoder.arithmetic)).encode()
        return hashlib.sha256(steps + tensor_bytes(stored)).hexdigest()

    def assess_again(self, features: Tensor, strangeness: list[float | None]) -> list[Assessment]:
        """From what an earlier version with the same `encoding` found."""
        if self.classifier.owners.numel():
            return each_of(Answers(features, features.softmax(1)))
        strange = None if None in strangeness else torch.tensor(strangeness).to(self.encoder.device)
        return each_of(self.inspector().of_features(features.to(self.encoder.device), strange))

    def score(
        self,
        entries: Sequence[Entry],
        skipped: list[Skipped],
        listener: Listener | None,
        heat_maps: bool = False,
        shown: int = 0,
    ) -> Iterator[tuple[Entry, Picture, Assessment]]:
        """Stream the readable images in order, and add the others to `skipped`."""
        meter = Meter(len(entries), listener, activity="Classifying")
        remarks = Remarks(self.card.preprocessing.window)

        def readable() -> Iterator[tuple[Entry, Picture]]:
            for entry, picture in decode_each(entries, self.framing(heat_maps, shown), remarks):
                if isinstance(picture, Skipped):
                    skipped.append(picture)
                else:
                    yield entry, picture
                meter.advance(1)

        yield from self.assess_pictures(readable(), heat_maps)
        remarks.log()

    def taught_digests(self, card: ModelCard) -> list[int]:
        """Of the images that this version of the model was taught, if it keeps them."""
        if card.predict_only:
            return []
        return read_part(self.folder, card, "history")["digests"].tolist()


def account_for(skipped: list[Skipped], readable: int) -> None:
    if not readable:
        raise TpprError(f"There is no readable image. {name_some(skipped) if skipped else ''}")
    warn_of_skipped(skipped)
