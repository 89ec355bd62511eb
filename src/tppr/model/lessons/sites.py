"""All that a lesson knows of its sites, whether they are in this process or on other hosts."""

from collections.abc import Sequence
from typing import Protocol

from tppr.federated.history import History
from tppr.federated.new_images import Split
from tppr.federated.task import Task
from tppr.federated.transport import Transport
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.calibration import CalibrationSums
from tppr.statistics.contrasts import Contribution
from tppr.statistics.sums import Statistics


class Sites(Protocol):
    task: Task
    job: str
    """From `Lesson.job`."""
    images: dict[int, int]
    """By label, over all sites. Only as far as they are known beforehand."""
    numbers: list[int]
    """Of the sites on other hosts."""
    taught: History
    """What the model is to keep of the images, once the sites have done their part."""
    classes_by_site: dict[str, list[str]]
    """What each one brings. Empty under a privacy budget, which hides that."""
    emptied: dict[str, list[str]]
    """The classes of which a site takes its last images out."""
    passes: int
    """Of the encoder in this process, for statistics."""
    keeps_unlabelled: bool
    """Whether a site on another host files a row of unlabelled images under this lesson."""
    correcting: Sequence[str]
    """The sites whose statistics also take images out."""

    @property
    def labels(self) -> list[int]:
        """The task's current classes, then others that lose images."""
        ...

    def statistics(self, model: StatisticsModel, known: Statistics) -> Contribution:
        """`known` has the task's rows, then the dropped, as do any contrasts. The statistics have a
        row for each of the `labels`."""
        ...

    @property
    def held(self) -> int:
        """How many images a method that trains holds out."""
        ...

    def transport(self, split: Split) -> Transport: ...

    def calibrate(self, classifier: Classifier) -> CalibrationSums:
        """On the held-out images."""
        ...
