"""A saved model, ready to classify."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tppr.config import Setup, validate
from tppr.data.catalogue import Entry, Pixels
from tppr.data.decoding import Remarks, enlarge
from tppr.data.images import Skipped, decode_each, warn_of_skipped
from tppr.devices import Precision, pick_device
from tppr.encoders.files import name_for
from tppr.encoders.loading import load_encoder
from tppr.errors import TpprError, name_some
from tppr.heads.classifier import Classifier
from tppr.progress import Listener, Meter
from tppr.storage.files import StrPath
from tppr.storage.model_folder import read_card, read_part


class Scored(NamedTuple):
    entry: Entry
    pixels: Pixels
    probabilities: Tensor


class Predictor:
    def __init__(
        self, model: StrPath, backbone: StrPath | None, device: str, int8: bool | None = None
    ) -> None:
        """`int8` overrules the precision that the model was taught in."""
        self.folder = Path(model)
        self.card = card = read_card(self.folder)
        place = pick_device(validate(Setup, {"device": device}).device)
        self.classifier = Classifier.from_tensors(read_part(self.folder, card, "classifier")).to(
            place
        )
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
        self.backbone = load_encoder(name, card.preprocessing.image_size, place, precision)
        self.backbone.check_is_that_of(card)

    def probabilities(self, features_under: Callable[..., Tensor]) -> Tensor:
        return (self.classifier.classify(features_under) / (self.card.temperature or 1.0)).softmax(
            -1
        )

    def score(
        self, entries: Sequence[Entry], skipped: list[Skipped], listener: Listener | None
    ) -> Iterator[Scored]:
        """Stream the readable images in order, and add the others to `skipped`."""
        meter = Meter(len(entries), listener, activity="Classifying")
        batch: list[tuple[Entry, Pixels]] = []
        remarks = Remarks(self.card.preprocessing.window)
        for entry, pixels in decode_each(entries, self.backbone.image_size, remarks):
            if isinstance(pixels, Skipped):
                skipped.append(pixels)
            else:
                batch.append((entry, pixels))
            if len(batch) == self.backbone.images_per_pass:
                yield from self._score_batch(batch)
                meter.advance(len(batch))
                batch = []
        if batch:
            yield from self._score_batch(batch)
        remarks.log()

    @torch.no_grad()
    def _score_batch(self, batch: list[tuple[Entry, Pixels]]) -> list[Scored]:
        # By Pillow, as a program that feeds the exported model would do it.
        pictures = np.stack([enlarge(pixels, self.backbone.image_size) for _, pixels in batch])
        inputs = self.backbone.prepare(torch.from_numpy(pictures).permute(0, 3, 1, 2))
        scores = self.probabilities(partial(self.backbone, inputs)).cpu()
        return [Scored(*item, own) for item, own in zip(batch, scores, strict=True)]


def account_for(skipped: list[Skipped], readable: int) -> None:
    if not readable:
        raise TpprError(f"There is no readable image. {name_some(skipped) if skipped else ''}")
    warn_of_skipped(skipped)
