"""A lesson's sites, played in this process."""

import logging
from collections.abc import Sequence
from functools import cached_property

import torch

from tppr.data.sites import site_number
from tppr.data.streams import views_in
from tppr.federated.cells import Cells
from tppr.federated.history import History
from tppr.federated.new_images import NewImages, Split, splits
from tppr.federated.task import Shard
from tppr.federated.transport import Traffic, Transport
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.model.lessons.cell_sums import as_unlabelled, recorded_digests, sum_by_cell
from tppr.model.lessons.diagnostics import on_sites
from tppr.model.lessons.lesson import Lesson
from tppr.nn.heads.classifier import Classifier
from tppr.statistics.calibration import CalibrationSums
from tppr.statistics.contrasts import Contribution
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


class LocalSites:
    correcting: Sequence[str] = ()
    keeps_unlabelled = False

    def __init__(self, lesson: Lesson, new: NewImages, names: Sequence[str]) -> None:
        self._lesson, self._streams, self._names = lesson, new.sites, names
        self._unlabelled, self.emptied = new.unlabelled, dict[str, list[str]]()
        self.passes = sum(map(views_in, [*new.sites.values(), *new.unlabelled.values()]))
        self.images, self.numbers = new.images_by_label(), list[int]()
        self.task = lesson.task(new.class_names, set(self.images))
        labels = [(site, stream.labels.tolist()) for site, stream in new.sites.items()]
        unlabelled = [(site, stream.digests.tolist()) for site, stream in new.unlabelled.items()]
        self.job = lesson.job(self.task, new.digests, labels, *unlabelled)
        self.taught = History(torch.tensor(new.digests))
        self.classes_by_site: dict[str, list[str]] = {names[site]: [] for site in new.unlabelled}
        for site, taught in labels:
            brought = [new.class_names[label] for label in set(taught)]
            self.classes_by_site.setdefault(names[site], []).extend(brought)

    @property
    def labels(self) -> list[int]:
        return list(self.task.current)

    def statistics(self, model: StatisticsModel, known: Statistics) -> Contribution:
        task, lesson, streams = self.task, self._lesson, list(self._streams.values())
        streams += [as_unlabelled(stream) for stream in self._unlabelled.values()]
        places = [*self._streams, *self._unlabelled]
        sites = [
            torch.full_like(stream.labels, place)
            for stream, place in zip(streams, places, strict=True)
        ]
        checkpoint = Checkpoint(lesson.checkpoints / (self.job + model.version))
        summed = sum_by_cell(model, streams, sites, task.class_names, checkpoint)
        numbers = torch.tensor(list(map(site_number, self._names)))
        self.taught = History(
            torch.cat(list(map(recorded_digests, streams))),
            labels=torch.cat([stream.labels for stream in streams]),
            feature_hashes=summed.feature_hashes,
            sites=numbers[torch.cat(sites)],
            cells=Cells.of(numbers[summed.sites], summed.labels, summed.statistics),
        )
        labels, by_cell = summed.labelled()
        new = by_cell.spread(labels, task.classes)
        named = [(self._names[site], int(n)) for site, n in zip(summed.sites, labels, strict=False)]
        for warning in on_sites(known.rows(slice(task.classes)) + new, task, named, by_cell):
            logger.warning("%s", warning)
        before, rows = lesson.history.cells, known.classes * model.corrects_for_sites
        contrasts = (before + self.taught.cells).contrasts_beside(before, task.classes, rows)
        return Contribution(new.rows(self.labels), contrasts)

    @cached_property
    def _splits(self) -> list[dict[Split, Shard]]:
        federation, work = self._lesson.federation, self._lesson.work
        setup, holds_out = federation.config.general, federation.method.holds_out
        return [splits(*site, setup, work, holds_out) for site in self._streams.items()]

    @property
    def held(self) -> int:
        return sum(len(site["held_out"].data) for site in self._splits)

    def transport(self, split: Split) -> Transport:
        shards = [site[split] for site in self._splits]
        return self._lesson.federation.transport(self.task, shards, Traffic())

    def calibrate(self, classifier: Classifier) -> CalibrationSums:
        held_out = [site["held_out"].data for site in self._splits]
        return self._lesson.federation.calibrated(classifier, held_out)
