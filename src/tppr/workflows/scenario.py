"""A data set laid out as a simulated federation: which classes arrive when, and at which site."""

from itertools import accumulate

import torch

from tppr.config import RunSettings
from tppr.data.dataset import Dataset
from tppr.data.images import ImageSet
from tppr.data.splits import class_order, split_among_sites, task_sizes
from tppr.errors import TpprError, name_some
from tppr.federation.roles import Shard, Task
from tppr.federation.withholding import shareable_rows
from tppr.seeding import numpy_stream


class Scenario:
    """Labels here are positions in the order of arrival. No method has a say in any of it."""

    def __init__(self, dataset: Dataset, settings: RunSettings) -> None:
        self._settings = settings
        order = class_order(len(dataset.class_names), settings.seed)
        names = tuple(dataset.class_names[label] for label in order)
        position = torch.tensor(order).argsort()
        self._train = ImageSet(dataset.train.images, position[dataset.train.labels])
        self._test = ImageSet(dataset.test.images, position[dataset.test.labels])
        sizes = task_sizes(len(names), settings.tasks)
        self.tasks = [
            Task(index, names[:end], end - size, tuple(range(end - size, end)))
            for index, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True))
        ]
        for task in self.tasks:
            if not len(_rows_of(self._test, task)):
                raise TpprError(
                    f"Task {task.index + 1} has no test image, so it cannot be scored. "
                    f"Its classes are {name_some(task.class_names[task.known :])}"
                )

    def shards(self, task: Task) -> list[Shard]:
        settings, rows = self._settings, _rows_of(self._train, task)
        labels, stream = self._train.labels[rows], numpy_stream(settings.seed, "split", task.index)
        parts = split_among_sites(labels.numpy(), settings.clients, settings.beta, stream)
        shards = []
        for site, own in enumerate(parts):
            kept = shareable_rows(
                labels[own], task.class_names, settings.min_count, f"Site {site + 1}"
            )
            shards.append(Shard(site, self._train[rows[own][kept]]))
        return shards

    def test_images(self, task: Task) -> ImageSet:
        return self._test[_rows_of(self._test, task)]

    def sizes(self, task: Task) -> tuple[int, int]:
        """The task's training images, and the test images that are scored after it."""
        return len(_rows_of(self._train, task)), int((self._test.labels < task.classes).sum())


def _rows_of(data: ImageSet, task: Task) -> torch.Tensor:
    return ((data.labels >= task.known) & (data.labels < task.classes)).nonzero()[:, 0]
