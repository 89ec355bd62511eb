"""The figures of an evaluation, from what the model said of each image.

scikit-learn and scipy.stats take a second to import, so they are imported where they are used.
"""

from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from tppr.model.inference.assessing import threshold_of
from tppr.model.inference.tallies import DEFECT_EDGES, LOGIT_EDGES, Tally
from tppr.storage.model_folder import ModelCard

_SHARES_ANSWERED = (100, 95, 90, 80, 70, 50)
_CONFUSIONS = 10


@dataclass(frozen=True)
class ClassFigures:
    accuracy: float
    images: int
    interval: tuple[float, float]
    precision: float | None
    """None if the class was never predicted."""
    recall: float
    """The same as its accuracy."""
    average_precision: float | None = None
    """Where an image may have several labels."""


@dataclass(frozen=True)
class Scores:
    accuracy: float
    """In percent, as are the others. With several labels, an image is right if all of them are."""
    images: int
    interval: tuple[float, float]
    """Of the accuracy, at 95 %, by Wilson's method."""
    balanced_accuracy: float
    """The mean of the classes' recalls."""
    per_class: dict[str, ClassFigures]
    confusions: list["Confusion"]
    """The commonest, first."""
    mean_average_precision: float | None
    """With several labels, as is the next: over the classes that the images have."""
    macro_f1: float | None
    defect_detection: "DefectDetection | None"


@dataclass(frozen=True)
class SiteScores(Scores):
    accuracy_alone: float | None = None
    """That of a model of this site's images alone, where one is at hand."""


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    images: int


@dataclass(frozen=True)
class Answered:
    """Of the images with the highest scores, if the rest are left to a person."""

    share: float
    accuracy: float
    least_score: float


@dataclass(frozen=True)
class UnknownDetection:
    """How well familiarity tells images of untaught classes from the others. All in percent."""

    auroc: float
    taught_known: float
    untaught_rejected: float


@dataclass(frozen=True)
class DefectDetection:
    """All that is not of the good class is a defect. A share of no images is None."""

    threshold: float
    auroc: float | None
    defects: int
    misses: float | None
    misses_interval: tuple[float, float] | None
    good_images: int
    false_alarms: float | None
    false_alarms_interval: tuple[float, float] | None


def scores_of(tally: Tally, card: ModelCard) -> Scores:
    names, matrix, by_logit = card.labels, tally.confusions, tally.by_logit
    hits, labelled, predicted = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    right, precisions, f1 = int(hits.sum()), dict[int, float](), None
    if card.multi_label:
        present, right = by_logit[..., LOGIT_EDGES >= 0].sum(2), int(tally.right[1])
        hits, labelled, predicted = present[:, 1], by_logit[:, 1].sum(1), present.sum(1)
        precisions = {n: _average_precision(by_logit[n]) for n in labelled.nonzero()[:, 0].tolist()}
        f1 = float((200 * hits / (labelled + predicted).double())[labelled > 0].mean())
    per_class = {}
    for label in sorted(labelled.nonzero()[:, 0].tolist(), key=names.__getitem__):
        found, images, given = (int(counts[label]) for counts in (hits, labelled, predicted))
        recall, interval = 100 * (found / images), _interval(found, images)
        precision = 100 * (found / given) if given else None
        per_class[names[label]] = ClassFigures(
            recall, images, interval, precision, recall, precisions.get(label)
        )
    mistakes = [Confusion(*cell) for cell in cells_of(tally, names) if cell[0] != cell[1]]
    return Scores(
        accuracy=100 * (right / tally.images),
        images=tally.images,
        interval=_interval(right, tally.images),
        balanced_accuracy=fmean([found.recall for found in per_class.values()] or [0]),
        per_class=per_class,
        confusions=sorted(mistakes, key=lambda mistake: -mistake.images)[:_CONFUSIONS],
        mean_average_precision=fmean(precisions.values()) if precisions else None,
        macro_f1=f1 if precisions else None,
        defect_detection=defect_detection(tally.by_defect_score, threshold_of(card))
        if card.good
        else None,
    )


def cells_of(tally: Tally, names: list[str]) -> list[tuple[str, str, int]]:
    """Label, answer and images, of the confusions that have any."""
    cells = tally.confusions.nonzero().tolist()
    return sorted((names[a], names[b], int(tally.confusions[a, b])) for a, b in cells)


def _average_precision(counts_2S: Tensor) -> float:
    others, having = counts_2S.flip(1).double()
    precisions = having.cumsum(0) / (having + others).cumsum(0).clamp(min=1)
    return 100 * float(precisions @ having / having.sum())


def defect_detection(counts_2S: Tensor, threshold: float) -> DefectDetection:
    def share(part: Tensor, whole: int) -> tuple[float | None, tuple[float, float] | None]:
        return (100 * int(part) / whole, _interval(int(part), whole)) if whole else (None, None)

    (good_S, defects_S), rejects = counts_2S, threshold <= DEFECT_EDGES
    good, defects = counts_2S.sum(1).tolist()
    wins = float(defects_S.double() @ (good_S.cumsum(0) - good_S / 2).double())
    auroc = 100 * wins / good / defects if good and defects else None
    misses, alarms = share(defects_S[~rejects].sum(), defects), share(good_S[rejects].sum(), good)
    return DefectDetection(threshold, auroc, defects, *misses, good, *alarms)


def _interval(right: int, images: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(right, images).proportion_ci(method="wilson")
    return 100 * float(low), 100 * float(high)


def by_share_answered(scores: list[float], correct: list[bool]) -> list[Answered]:
    surest = sorted(range(len(scores)), key=lambda image: -scores[image])
    counts = dict.fromkeys(max(1, len(scores) * share // 100) for share in _SHARES_ANSWERED)
    return [
        Answered(
            100 * count / len(scores),
            100 * fmean(correct[image] for image in surest[:count]),
            scores[surest[count - 1]],
        )
        for count in counts
    ]


def unknown_detection(
    taught: list[float], untaught: list[float], threshold: float
) -> UnknownDetection:
    """From the familiarity of both kinds of image."""
    from sklearn.metrics import roc_auc_score

    return UnknownDetection(
        100 * float(roc_auc_score([1] * len(taught) + [0] * len(untaught), taught + untaught)),
        100 * fmean(familiarity >= threshold for familiarity in taught),
        100 * fmean(familiarity < threshold for familiarity in untaught),
    )
