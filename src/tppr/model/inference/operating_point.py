"""Set the defect score from which a model rejects, so that it misses at most a share of defects."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.text import count_of
from tppr.data.images import Skipped
from tppr.model.inference.figures import DefectDetection, defect_detection
from tppr.model.inference.judging import judge, labelled
from tppr.model.inference.predictor import Predictor, account_for
from tppr.model.inference.tallies import DEFECT_EDGES, Tally
from tppr.model.lessons.versions import change_card
from tppr.storage.files import StrPath
from tppr.storage.model_folder import ModelCard, OperatingPoint, read_card

logger = logging.getLogger(__name__)

_PROMISES = 0.5, *range(1, 21), *range(25, 55, 5)


@dataclass(frozen=True)
class Threshold(DefectDetection):
    """The figures are of the images that it was set on."""

    miss_at_most: float


def threshold(
    model: StrPath,
    source: StrPath,
    *,
    miss_at_most: float,
    read: Mapping[str, Any] | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Threshold:
    """Have the model miss, on average, at most so many percent of defects like those in `source`.

    It takes the source's test split, or all of it if it has none, but no image that was taught.
    All that is not of the good class is a defect.
    """
    check_can_be_set(read_card(Path(model)), miss_at_most)
    predictor, skipped = Predictor(model, backbone, device), list[Skipped]()
    with labelled(predictor.card, str(source), read, progress, with_untaught=True) as images:
        judged = [image for _, image, _ in judge(predictor, images, skipped, progress)]
    account_for(skipped, readable=len(judged))
    if taught := sum(image.was_taught for image in judged):
        logger.warning("Left out %s that the model was taught.", count_of(taught, "image"))
    tally = Tally.of(predictor.card, [image for image in judged if not image.was_taught])
    return set_operating_point(Path(model), predictor.card, tally.by_defect_score, miss_at_most)


def check_can_be_set(card: ModelCard, miss_at_most: float) -> None:
    if not card.good:
        raise TpprError("This model has no good class to reject by. Teach a new one with --good.")
    if not 0 < miss_at_most < 100:
        raise TpprError(f"--miss-at-most takes a percentage, such as 5; got {miss_at_most:g}.")


def threshold_for(counts_2S: Tensor, miss_at_most: float) -> float:
    """A new defect is as likely to take any place among n held-out ones, so it scores below the
    k-th lowest with a chance of k / (n + 1)."""
    good, defects = counts_2S.sum(1).tolist()
    share = Fraction(str(miss_at_most)) / 100
    if not (rank := math.floor(share * (defects + 1))):
        least = math.ceil(1000 / (defects + 1)) / 10
        raise TpprError(
            f"Too few defects: to miss at most {miss_at_most:g} % takes {math.ceil(1 / share) - 1} "
            f"held-out ones, and there are {defects}."
            + f" Those can promise {least:g} %." * bool(defects)
            + " The model is as it was."
        )
    if not good:
        raise TpprError("There is no held-out good image to count false alarms on.")
    return float(DEFECT_EDGES[int((counts_2S[1].cumsum(0) < rank).sum())])


def trade_offs(counts_2S: Tensor) -> list[Threshold]:
    """What each promise that these images allow would cost."""
    good, defects = counts_2S.sum(1).tolist()
    return [
        Threshold(
            **vars(defect_detection(counts_2S, threshold_for(counts_2S, share))), miss_at_most=share
        )
        for share in _PROMISES
        if good and share * (defects + 1) >= 100
    ]


def set_operating_point(
    model: Path, card: ModelCard, counts_2S: Tensor, miss_at_most: float
) -> Threshold:
    """`card` is of the version that gave the scores."""
    check_can_be_set(card, miss_at_most)
    point = OperatingPoint(
        threshold=threshold_for(counts_2S, miss_at_most), miss_at_most=miss_at_most
    )

    def with_point(now: ModelCard) -> ModelCard:
        if now.sha256 != card.sha256:
            raise TpprError("The model has changed meanwhile. Give the command again.")
        return now.model_copy(update={"operating_point": point})

    change_card(model, with_point)
    found = defect_detection(counts_2S, point.threshold)
    return Threshold(**vars(found), miss_at_most=miss_at_most)
