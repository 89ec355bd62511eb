"""Score a saved model on labelled images."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tppr.core.progress import Listener
from tppr.data.images import Skipped
from tppr.data.read_options import Read
from tppr.data.sites import SiteSource, Sources, dealt, site_sources
from tppr.model.inference import figures
from tppr.model.inference.alone import heads_alone, statistics_by_site
from tppr.model.inference.judging import Judged, judge, labelled
from tppr.model.inference.predictor import Predictor, account_for
from tppr.model.inference.tallies import Tally
from tppr.statistics.calibration import calibration_error
from tppr.statistics.sums import Statistics
from tppr.storage.files import StrPath

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation(figures.Scores):
    calibration_error: float
    unknown_classes: dict[str, int]
    """Images by class that the model has not learned. They count in the two detections alone."""
    skipped_images: list[str]
    confusion_matrix: dict[str, dict[str, int]]
    """Images by label, then by predicted class. Empty cells are left out."""
    answered: list[figures.Answered]
    unknown_detection: figures.UnknownDetection | None
    per_site: dict[str, figures.SiteScores]


def evaluate(
    model: StrPath,
    source: StrPath,
    *,
    alone: Sources = (),
    read: Mapping[str, Any] | None = None,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Evaluation:
    """Score the model on the source's test split, or on all of it if it has none.

    `alone` gives the sites' training images, as `learn` takes them. Each site is then also scored
    under a model of its own images alone.
    """
    (site,) = site_sources(source)
    predictor = Predictor(model, backbone, device, threshold=threshold)
    predictor.warn()
    taught = statistics_by_site(predictor, site_sources(alone), read, progress)
    return evaluation_of(predictor, site, taught, read, progress)[0]


def evaluation_of(
    predictor: Predictor,
    source: SiteSource,
    taught: Iterable[tuple[str, Statistics]],
    read: Read,
    listener: Listener | None,
) -> tuple[Evaluation, list[Judged]]:
    """`taught` has the statistics of some sites' own images, in the model's rows."""
    card, skipped, right_alone = predictor.card, list[Skipped](), Counter[str]()
    by_site = defaultdict[str, list[Judged]](list)
    scores, correct = list[float](), list[bool]()
    of_taught, of_untaught = list[float](), list[float]()
    # Images of other classes are worth a pass only if the model can tell them.
    tells = bool(predictor.classifier.familiarity or card.good)
    with labelled(card, source.source, read, listener, with_untaught=tells) as images:
        site_of = {
            key: site
            for site, (rows,) in dealt(source, images.catalogue, images.entries)
            for key in images.entries.keys[rows].tolist()
        }
        heads = heads_alone(predictor, taught, set(site_of.values()))
        for key, judged, assessed in judge(predictor, images, skipped, listener):
            by_site[site := site_of[key]].append(judged)
            if assessed.familiarity is not None:
                (of_untaught if judged.truth.is_untaught else of_taught).append(
                    assessed.familiarity
                )
            if judged.truth.is_untaught:
                continue
            scores.append(assessed.certainty(card.multi_label))
            correct.append(judged.truth.labels == judged.found)
            if site in heads and assessed.features is not None:
                right_alone[site] += heads[site](assessed.features) == judged.truth.labels
    account_for(skipped, readable=len(scores))
    everything = [image for its in by_site.values() for image in its]
    if seen_before := sum(image.was_taught for image in everything):
        logger.warning("The model was taught %d of these images, which flatters it.", seen_before)

    tally, matrix = Tally.of(card, everything), dict[str, dict[str, int]]()
    for label, name, count in figures.cells_of(tally, card.labels):
        matrix.setdefault(label, {})[name] = count
    detection = None
    if of_untaught:
        detection = figures.unknown_detection(of_taught, of_untaught, predictor.threshold)
    tallies = ((site, Tally.of(card, its)) for site, its in sorted(by_site.items()))
    evaluation = Evaluation(
        **vars(figures.scores_of(tally, card)),
        calibration_error=calibration_error(torch.tensor(scores), torch.tensor(correct)),
        unknown_classes=images.unknown,
        skipped_images=list(map(str, skipped)),
        confusion_matrix=matrix,
        answered=figures.by_share_answered(scores, correct),
        unknown_detection=detection,
        per_site={
            site: figures.SiteScores(
                **vars(figures.scores_of(its, card)),
                accuracy_alone=100 * right_alone[site] / its.images if site in heads else None,
            )
            for site, its in tallies
            if its.images
        },
    )
    return evaluation, everything
