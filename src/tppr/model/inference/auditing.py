"""Measure how well a model folder or an ONNX file tells taught images from others."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.records import under
from tppr.core.seeding import numpy_stream
from tppr.data.images import Skipped, digest_of
from tppr.data.sources import open_source
from tppr.methods import is_correctable
from tppr.model.inference.assessing import Assessment
from tppr.model.inference.judging import labelled
from tppr.model.inference.onnx_predictor import OnnxPredictor
from tppr.model.inference.predictor import Predictor, account_for
from tppr.privacy.membership import Leak, chance_auc, leak_of, leaks
from tppr.statistics.sums import Statistics
from tppr.storage.files import StrPath
from tppr.storage.model_folder import ModelCard, read_card, read_part

logger = logging.getLogger(__name__)

MOST_IMAGES = 2500
"""Of each source. The tests solve a system with a row for each image."""

_Candidates = dict[int, tuple[int, Assessment]]
"""Label and assessment, by the image's digest."""


@dataclass(frozen=True)
class Audit:
    membership_auc: float
    """Of the strongest test: 0.5 is a guess, and 1 tells every image."""
    true_positives_at_1_percent: float
    """The largest share of taught images that a test finds while accusing 1 % of the others."""
    strongest_test: str
    chance_auc: float
    """With so few images, the strongest test can reach this with no leak."""
    taught_images: int
    untaught_images: int
    tests: dict[str, Leak]


def audit(
    model: StrPath,
    taught: StrPath,
    untaught: StrPath,
    *,
    read: Mapping[str, Any] | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Audit:
    """Attack the model with all that its folder or ONNX file holds.

    Give labelled images that differ in nothing but having been taught. Of `taught` the training
    split is used, and of `untaught` the test split if it has one.
    """
    is_file = Path(model).is_file()
    if not is_file and read_card(Path(model)).multi_label:
        raise TpprError("The audit's tests need one label an image: they cannot try --multi-label.")
    for source in (taught, untaught):  # a wrong one fails before any image is classified
        with open_source(str(source), True, read, quiet=True):
            pass
    if is_file and backbone:
        raise TpprError("An ONNX file holds its encoder, so leave out --backbone.")
    predictor = OnnxPredictor(Path(model)) if is_file else Predictor(model, backbone, device)
    inside, outside = (
        _candidates(predictor, str(source), is_taught, read, progress)
        for source, is_taught in ((taught, True), (untaught, False))
    )
    if both := inside.keys() & outside.keys():
        if len(both) == len(outside):
            raise TpprError("Every image of --untaught is also among those of --taught.")
        logger.warning("%d images are in both sources, and count as taught.", len(both))
    candidates = inside | {digest: found for digest, found in outside.items() if digest not in both}
    tests = _tests(predictor, candidates, is_taught=torch.arange(len(candidates)) < len(inside))
    strongest, others = max(tests, key=lambda name: tests[name].auc), len(candidates) - len(inside)
    return Audit(
        membership_auc=tests[strongest].auc,
        true_positives_at_1_percent=max(t.true_positives_at_1_percent for t in tests.values()),
        strongest_test=strongest,
        chance_auc=chance_auc(len(inside), others),
        taught_images=len(inside),
        untaught_images=others,
        tests=tests,
    )


def _candidates(
    predictor: Predictor,
    source: str,
    is_taught: bool,
    read: Mapping[str, Any] | None,
    listener: Listener | None,
) -> _Candidates:
    skipped: list[Skipped] = []
    with labelled(predictor.card, source, read, listener, held_out=not is_taught) as images:
        images.warn_of_unknown()
        entries = images.entries
        if len(entries) > MOST_IMAGES:
            logger.warning("Using %d of the %d images of '%s'.", MOST_IMAGES, len(entries), source)
            entries = entries[numpy_stream(0, "audit").permutation(len(entries)) < MOST_IMAGES]
        candidates = {
            digest_of(picture.pixels): (min(images.truths[entry.label].labels), assessed)
            for entry, picture, assessed in predictor.score(entries, skipped, listener)
        }
    account_for(skipped, readable=len(candidates))
    return candidates


def _tests(predictor: Predictor, candidates: _Candidates, is_taught: Tensor) -> dict[str, Leak]:
    card, classifier = predictor.card, predictor.classifier.to(torch.device("cpu"))
    labels, assessed = zip(*candidates.values(), strict=True)
    logits, _, familiarities, rows, defect_scores, *_ = zip(*assessed, strict=True)
    features = None if rows[0] is None else torch.stack(rows)
    familiarity = torch.tensor(familiarities) if classifier.familiarity else None
    has_none = features is None or card.predict_only
    statistics = {} if has_none else _statistics(predictor, classifier.weight.shape[1])
    answers = torch.stack(logits), features, familiarity
    tests = leaks(classifier, *answers, torch.tensor(labels), statistics, is_taught)
    if card.good:
        tests["defect score"] = leak_of(-torch.tensor(defect_scores), is_taught)
    versions = filter(None, [card, card.previous])
    if hashes := {digest for version in versions for digest in predictor.taught_digests(version)}:
        tests["hashes"] = leak_of(torch.tensor([key in hashes for key in candidates]), is_taught)
    return tests


def _statistics(predictor: Predictor, width: int) -> dict[str, Statistics]:
    """Less the previous version's, they are one lesson's: fewer images, which hide less well."""
    card, previous = predictor.card, predictor.card.previous

    def stored(version: ModelCard) -> Statistics | None:
        tensors = under("sums", read_part(predictor.folder, version, "state"))
        if "second_moment" not in tensors or tensors["class_sums"].shape[1] != width:
            return None
        return Statistics.from_tensors(tensors).rows(slice(len(version.class_names)))

    if (now := stored(card)) is None:
        return {}
    has_grown = previous and previous.tasks == card.tasks[:-1] and is_correctable(card)
    if previous and has_grown and (before := stored(previous)):
        before = before.spread(range(len(previous.class_names)), len(card.class_names))
        return {"": now, ", last lesson": now - before}
    return {"": now}
