"""All that a finished model says of a picture, in operations that can be traced.

Shapes: B pictures, V views of each, T patches of a view, D width, N classes, K blocks of the
feature, G side of a view's grid of patches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.core.records import Tensors
from tppr.nn.encoders.encoder import Encoder
from tppr.nn.encoders.sight import Block, Seen, Sight, as_grid, blended
from tppr.nn.heads.classifier import Classifier, Inspection, directions
from tppr.statistics.familiarity import NEVER, stored_familiarity
from tppr.statistics.normality import Normality, strangeness

# Chosen on validation images of tiles and solar cells. A named defect's lead over the good class
# multiplies the defect score by e for every so many nats, from a lead of so many nats behind.
_NATS, _BEHIND = 15.0, 2.0
# The logit of a lone good class, whose model has never seen anything else: a score of 0.99.
_SUREST = 4.6
# A patch is cold up to the first share of the threshold, and hottest from the second.
_COLD, _HOT = 0.5, 1.1
_WITHOUT_GOOD = 1000.0
_TINY = 1e-12


class Answers(NamedTuple):
    logits: Tensor
    """Calibrated."""
    probabilities: Tensor
    familiarity: Tensor | None = None
    features: Tensor | None = None
    """None where each class has its own adapter, and so its own features."""
    defect_score: Tensor | None = None
    heat: Tensor | None = None
    """(B, V, G, G) of the tiles, or else of the whole picture. Hot from 1, and cold below 0."""
    strangeness: Tensor | None = None
    """The part of the defect score that the features do not give."""


class Good(NamedTuple):
    label: int | None
    """None once all its images were taken out. Every picture is then rejected."""
    threshold: float


class Inspector:
    def __init__(
        self,
        classifier: Classifier,
        encoder: Encoder,
        temperature: float = 1.0,
        multi_label: bool = False,
        good: Good | None = None,
        heat_maps: bool = False,
    ) -> None:
        self.classifier, self._temperature = classifier, temperature
        self._multi_label, self._good = multi_label, good
        self.sight = Sight(encoder, classifier.readout, queries=classifier.queries)
        self._normality, self._map_weight = None, None
        self._depths: list[int] = []
        if classifier.inspection:
            stored = Inspection.from_tensors(classifier.inspection)
            self.sight = replace(self.sight, tile_depth=int(stored.tile_depth))
            if stored.normality:
                self._normality = Normality.from_tensors(stored.normality)
                self._depths = self._normality.depths.tolist()
            mapped = [block.depth for block in self.sight.detailed if heat_maps]
            self.sight = self.sight.with_patches(self._depths + mapped)
            self._map_weight = stored.map_weight if heat_maps else None

    def of_views(self, features_under: Callable[..., Tensor]) -> Tensors:
        """The little that is kept of each view, whose features the function gives for params and a
        `readout=`."""
        if self.classifier.owners.numel():
            return {"logits": self.classifier.classify(features_under)}
        seen = self.sight.seen(features_under(self.classifier.prompts, readout=self.sight.taps))
        kept = {"pooled": seen.pooled}
        if self._normality:
            kept["distances"] = self._normality.distances(blended(seen, self._depths))
        if self._map_weight is not None:
            kept["evidence"] = _evidence(seen, self.sight.detailed, self._map_weight)
        return kept

    def of_pictures(self, views: Tensors) -> Answers:
        """From all that `of_views` has kept, as (B, V, …)."""
        if "logits" in views:
            return self._answers(views["logits"][:, 0], None)
        first, features = self.sight.first_detailed, self.sight.features(views["pooled"])
        distances_BVT = views["distances"][:, first:] if self._normality else None
        strange_B = None if distances_BVT is None else strangeness(distances_BVT)
        answers = self.of_features(features, strange_B)
        if "evidence" not in views:
            return answers
        best_B = answers.logits.argmax(1)
        heat = _heat_of_class(views["evidence"][:, first:], best_B)
        if self._good and distances_BVT is not None and strange_B is not None:
            shares = distances_BVT / self._good.threshold
            of_defect = F.interpolate((as_grid(shares) - _COLD) / (_HOT - _COLD), heat.shape[-2:])
            # A named defect that the patches do not show is left to its class's map.
            shows = (best_B == self._good.label) | (strange_B >= self._good.threshold)
            heat = torch.where(shows[:, None, None, None], of_defect, heat)
        return answers._replace(heat=heat)

    def of_features(self, features_BD: Tensor, strange_B: Tensor | None = None) -> Answers:
        logits_BN, stored = self.classifier.logits(features_BD), self.classifier.familiarity
        found = (
            stored_familiarity(stored).of(directions(features_BD), logits_BN) if stored else None
        )
        answers = self._answers(logits_BN, strange_B)
        return answers._replace(familiarity=found, features=features_BD, strangeness=strange_B)

    def _answers(self, logits_BN: Tensor, strange_B: Tensor | None) -> Answers:
        logits_BN, score_B = logits_BN / self._temperature, None
        is_alone = logits_BN.shape[1] == 1 and not self._multi_label
        if is_alone:  # it has no rival to be sure against
            logits_BN = torch.zeros_like(logits_BN)
        label, threshold = self._good or (None, 1)
        if self._good and label is None:
            score_B = torch.full_like(logits_BN[:, 0], _WITHOUT_GOOD)
        elif label is not None and strange_B is not None:
            logits_BN, score_B = self._with_defects(logits_BN, strange_B, label, threshold)
        apart = self._multi_label or is_alone
        probabilities_BN = logits_BN.sigmoid() if apart else logits_BN.softmax(-1)
        return Answers(logits_BN, probabilities_BN, defect_score=score_B)

    def _with_defects(
        self, logits_BN: Tensor, strange_B: Tensor, label: int, threshold: float
    ) -> tuple[Tensor, Tensor]:
        """The logits and the defect score, such that no picture that passes has a named defect.

        Patches like the good ones so vouch for a picture of which the classes' head is unsure.
        """
        room_B = _NATS * (math.log(threshold) - (strange_B + _TINY).log())
        if logits_BN.shape[1] == 1:
            return room_B.clamp(-_SUREST, _SUREST)[:, None], strange_B
        is_good_N = torch.arange(logits_BN.shape[1], device=logits_BN.device) == label
        lead_B = logits_BN.masked_fill(is_good_N, NEVER).amax(1)
        if not self._multi_label:
            lead_B = lead_B - logits_BN[:, label]
        score_B = strange_B * ((lead_B + _BEHIND).relu() / _NATS).exp()
        return logits_BN - (room_B - _BEHIND).relu()[:, None] * ~is_good_N, score_B


def _evidence(seen: Seen, blocks: Sequence[Block], weight_ND: Tensor) -> Tensor:
    """(V, K, N, G, G) What each patch adds to each block's head, on the finest block's grid."""
    grids = []
    for pooling, depth, columns in blocks:
        tokens_VTC = seen.patches[depth]
        off_VTC = tokens_VTC - tokens_VTC.mean(1, keepdim=True)
        if pooling == "spread":
            spread = off_VTC.square().mean(1, keepdim=True).sqrt()
            tokens_VTC = off_VTC.square() / (spread + _TINY)
        elif pooling in ("max", "min"):
            tokens_VTC = (
                off_VTC.relu().square() if pooling == "max" else -(-off_VTC).relu().square()
            )
        grids.append(as_grid(weight_ND[:, columns] @ tokens_VTC.mT))
    side = max(grid.shape[-1] for grid in grids)
    resized = (g if g.shape[-1] == side else F.interpolate(g, side, mode="bilinear") for g in grids)
    return torch.stack(list(resized), dim=1)


def _heat_of_class(evidence_BVKNGG: Tensor, label_B: Tensor) -> Tensor:
    """Each block counts alike. A lone patch is noisy, so its neighbours have a say; beyond a view's
    edge lies the mean."""
    classes_N = torch.arange(evidence_BVKNGG.shape[3], device=label_B.device)
    is_label = (classes_N == label_B[:, None])[:, None, None, :, None, None]
    own_BVKGG = (evidence_BVKNGG * is_label).sum(3)
    # Of the extremes over the views, so that a repeated tile changes nothing.
    means = own_BVKGG.mean((3, 4), keepdim=True)
    off_BVKGG = own_BVKGG - means.amin(1, keepdim=True)
    spreads = off_BVKGG.square().mean((3, 4), keepdim=True).sqrt().amax(1, keepdim=True)
    summed_BVGG = (off_BVKGG / (spreads + _TINY)).sum(2)
    places_G = torch.arange(summed_BVGG.shape[-1], device=label_B.device)
    gaussian_GG = (-(places_G[:, None] - places_G).square() / 2).exp()
    smooth_BVGG = gaussian_GG @ summed_BVGG @ gaussian_GG
    return smooth_BVGG / (smooth_BVGG.amax((1, 2, 3), keepdim=True) + _TINY)
