"""Create a model from the sites' own images, or teach it more."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tppr.assembly import Federation
from tppr.errors import TpprError
from tppr.experiments.forecast import announce_lesson_time
from tppr.federation.new_images import NewImages, Split, read_new_images, splits
from tppr.federation.task import Task
from tppr.federation.transport import Traffic, Transport
from tppr.heads.calibration import CalibrationSums
from tppr.heads.classifier import Classifier
from tppr.lessons.inspection import ModelInfo, info
from tppr.lessons.lesson import Lesson, workspace
from tppr.progress import Listener
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import read_card, swap_with_previous


def learn(
    model: StrPath,
    sites: StrPath | Sequence[StrPath],
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    read: Mapping[str, Any] | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    A new model takes the `preset` "fast", "default" or "best", under any `settings`.
    `read` settles an ambiguous layout of the sites.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), as_paths(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    flags = {**(settings or {}), **({"preset": preset} if preset else {})}
    with workspace(folder) as work, ExitStack() as resources:
        lesson = Lesson(folder, flags, work)
        taught, setup = set(lesson.history.digests.tolist()), lesson.federation.config.general
        new = read_new_images(sources, lesson.known, taught, setup, resources, progress, read)
        if new.sites:
            local = _LocalSites(lesson, new, work)
            announce_lesson_time(lesson.federation, local.task, len(new.digests), len(new.sites))
            lesson.teach(local, progress)
        else:
            lesson.teach_nothing()
    return info(folder)


def restore(model: StrPath) -> ModelInfo:
    """Go back to the version before the last `learn`. Restoring again undoes that."""
    read_card(Path(model))
    with workspace(Path(model)):
        swap_with_previous(Path(model))
    return info(model)


class _LocalSites:
    def __init__(self, lesson: Lesson, new: NewImages, work: Path) -> None:
        self.images, self.digests = new.images_by_label(), new.digests
        self.task = lesson.task(new.class_names, set(self.images))
        labels = [(site, stream.labels.tolist()) for site, stream in new.sites.items()]
        self.job = lesson.job(self.task, self.digests, labels)
        self._lesson, federation = lesson, lesson.federation
        setup, method = federation.config.general, federation.method
        self._sites = [splits(site, own, setup, method, work) for site, own in new.sites.items()]
        self.held = sum(len(site["held_out"].data) for site in self._sites)

    def transport(self, federation: Federation, task: Task, split: Split) -> Transport:
        shards = [
            replace(own, checkpoint=self._lesson.site_checkpoint(self.job, split, own.site))
            for own in (site[split] for site in self._sites)
        ]
        return federation.transport(task, shards, Traffic())

    def calibrate(self, classifier: Classifier, sums: CalibrationSums) -> CalibrationSums:
        for site in self._sites:
            sums = self._lesson.federation.calibrated(classifier, site["held_out"].data, sums)
        return sums
