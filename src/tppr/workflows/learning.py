"""Create a model from the sites' own images, or teach it more."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tppr.errors import TpprError
from tppr.federation.roles import Task
from tppr.federation.transport import Traffic, Transport
from tppr.models.calibration import CalibrationSums
from tppr.models.classifier import Classifier
from tppr.progress import Listener
from tppr.records import Record
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import read_card, swap_with_previous
from tppr.workflows.assembly import Federation
from tppr.workflows.inspection import ModelInfo, info
from tppr.workflows.lesson import Lesson, Portion, portions, read_lesson
from tppr.workflows.teaching import Course, workspace


def learn(
    model: StrPath,
    sites: StrPath | Sequence[StrPath],
    *,
    settings: Mapping[str, Any] | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), as_paths(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    with workspace(folder) as checkpoint:
        course = Course(folder, settings or {}, checkpoint)
        taught, setup = set(course.history.digests.tolist()), course.federation.config.general
        lesson = read_lesson(sources, course.known, taught, setup, progress)
        if lesson.shards:
            course.teach(_LocalSites(course, lesson), progress)
        else:
            course.teach_nothing()
    return info(folder)


def restore(model: StrPath) -> ModelInfo:
    """Go back to the version before the last `learn`. Restoring again undoes that."""
    read_card(Path(model))
    with workspace(Path(model)):
        swap_with_previous(Path(model))
    return info(model)


class _LocalSites:
    def __init__(self, course: Course, lesson: Lesson) -> None:
        self.images, self.digests = lesson.images_by_label(), lesson.digests
        self.task = course.task(lesson.class_names, set(self.images))
        labels = [(shard.site, shard.data.labels.tolist()) for shard in lesson.shards]
        self.job = course.job(self.task, lesson.digests, labels)
        self._federation = course.federation
        self._sites = [portions(shard, course.federation.config.general) for shard in lesson.shards]
        self.held = sum(len(site["held"].data) for site in self._sites)

    def transport(
        self, federation: Federation, task: Task, portion: Portion, blank: Callable[[int], Record]
    ) -> Transport:
        return federation.transport(task, [site[portion] for site in self._sites], Traffic())

    def calibrate(self, classifier: Classifier, sums: CalibrationSums) -> CalibrationSums:
        for held in (site["held"].data for site in self._sites):
            if len(held):
                sums = sums.plus(self._federation.logits(classifier, held.images), held.labels)
        return sums
