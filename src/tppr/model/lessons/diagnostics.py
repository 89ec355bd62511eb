"""What looks wrong in a lesson, judged from statistics alone."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from tppr.core.errors import name_some
from tppr.core.label_sets import all_labels
from tppr.federated.task import Task
from tppr.statistics.gaps import Gaps
from tppr.statistics.sums import Statistics
from tppr.storage.model_folder import Budget

# On validation images of five sets, two halves of one class had a gap near 0, the closest real
# classes one of about 0.1, and most pairs one of 0.3 to 0.6.
_HARD_TO_TELL = 0.08
_FAR = 0.2
# A measured gap is off by up to about this share of what chance gives.
_DOUBT = 0.25
_FEWEST_IMAGES = 3
_MOST_WARNINGS = 10


def on_new_classes(statistics: Statistics, task: Task) -> Iterator[str]:
    names, known = task.class_names, task.known
    if task.classes in (1, known):
        return
    sums, counts = statistics.class_sums, statistics.counts
    gaps, chance = Gaps(statistics).between(sums[known:], counts[known:], sums, counts)
    is_earlier = torch.ones_like(gaps, dtype=torch.bool).tril(known - 1)
    least, nearest = (gaps + _DOUBT * chance).where(is_earlier, torch.inf).min(1)
    judged = counts[known:].minimum(counts[nearest]) >= _FEWEST_IMAGES
    for new in ((least < _HARD_TO_TELL) & judged).nonzero()[:_MOST_WARNINGS, 0].tolist():
        yield (
            f"The new class '{names[known + new]}' is hard to tell from '{names[nearest[new]]}'. "
            "If they are one, see: tppr classes merge"
        )


def on_new_labels(task: Task) -> Iterator[str]:
    known = all_labels(task.class_names[: task.known])
    if known and (new := all_labels(task.class_names)[len(known) :]):
        yield (
            f"All images taught before count as lacking the new classes: {name_some(new)} If some "
            "show one, give those again with all their labels, and --relabel (across hosts: tppr "
            "site relabel)."
        )


def on_small_classes(
    images: Mapping[int, int], task: Task, budget: Budget, needed: int
) -> Iterator[str]:
    """Every class of a lesson gets noise, also a known one that it brings no image of."""
    small = [
        f"{task.class_names[row]} ({count})" for row, count in images.items() if count < needed
    ]
    if small:
        yield (
            f"At {budget}, a class needs about {needed:,} images in this lesson, or the noise "
            f"drowns much of it. These have too few: {name_some(small)}"
        )


def on_sites(
    statistics: Statistics, task: Task, cells: Sequence[tuple[str, int]], by_cell: Statistics
) -> Iterator[str]:
    """`by_cell` has a row for each site's each label. `statistics` include them all."""
    gaps, found, all_sums = Gaps(statistics), [], statistics.class_sums
    rows = zip(cells, by_cell.counts[:, None], by_cell.class_sums[:, None], strict=True)
    for (site, label), count, sums in rows:
        others = statistics.counts[[label]] - count
        if min(others, count) >= _FEWEST_IMAGES:
            gap, chance = gaps.between(sums, count, all_sums[[label]] - sums, others)
            if gap - _DOUBT * chance > _FAR:
                found.append((float(gap), site, task.class_names[label]))
    for _, site, name in sorted(found, reverse=True)[:_MOST_WARNINGS]:
        yield (
            f"The images of '{name}' at '{site}' lie far from the others of that class. "
            "Check their labels, with: tppr review"
        )
