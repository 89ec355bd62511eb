"""A lesson under a privacy budget, with its sites in this process."""

import logging
from collections.abc import Sequence
from functools import reduce
from operator import add
from pathlib import Path

from tppr.core.errors import TpprError
from tppr.data.names import ClassIndex
from tppr.data.streams import ImageStream
from tppr.federated.history import History
from tppr.federated.new_images import SiteImages, new_images
from tppr.methods.ingredients.summing import StatisticsModel
from tppr.model.lessons.diagnostics import on_small_classes
from tppr.model.lessons.lesson import Lesson
from tppr.model.lessons.local_sites import LocalSites
from tppr.model.lessons.private_site import PrivateSite
from tppr.privacy.groups import Groups
from tppr.privacy.noise import images_needed
from tppr.privacy.spending import Spending
from tppr.privacy.terms import Terms
from tppr.statistics.contrasts import Contribution
from tppr.statistics.sums import Statistics
from tppr.storage.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def spending_beside(model: Path, jobs: Sequence[str]) -> Spending:
    """Not in the model folder, which is meant to be handed on."""
    model = model.resolve()
    spending = Spending(model.with_name(f"{model.name}.budget"))
    if jobs and not spending.folder.is_dir():
        raise TpprError(
            f"'{spending.folder}' is missing. It records which images have spent their privacy "
            "budget, so move it along with the model. If none of this lesson's images or groups "
            "was ever taught to this model, make that folder, empty."
        )
    if set(jobs).difference(job for made in spending.releases for job in made.receipt.jobs):
        logger.warning(
            "'%s' lacks some of this model's lessons. An image of those that comes again spends "
            "its budget twice.",
            spending.folder,
        )
    return spending


def private_sites(
    lesson: Lesson,
    sources: Sequence[str],
    found: Sequence[SiteImages],
    terms: Terms,
    spending: Spending,
    groups: Groups | None,
) -> "PrivateSites":
    """Every source takes part, also one with no image: a lesson that did not happen would tell."""
    new, sites = new_images(found, ClassIndex(), (), min_count=1), dict[str, PrivateSite]()
    streams = {found[place].source: stream for place, stream in new.sites.items()}
    for source in sources:
        site = PrivateSite(source, terms, lesson.federation, spending, lesson.jobs, groups)
        if sites.setdefault(site.question, site) is site:  # or a source was named twice
            site.choose(streams.get(source), new.class_names)
    if not any(site.stream or site.repeats for site in sites.values()):
        logger.warning(
            "No image is left to teach, so this lesson is noise alone. It takes place all the "
            "same, or the model would show that."
        )
    return PrivateSites(lesson, terms, list(sites.values()), spending)


class PrivateSites(LocalSites):
    """No hash of an image enters the model, not even through the job."""

    def __init__(
        self, lesson: Lesson, terms: Terms, sites: list[PrivateSite], spending: Spending
    ) -> None:
        self._lesson, self._sites, self._spending = lesson, sites, spending
        classes = lesson.class_index()
        labels = {name: classes.add(name) for name in terms.classes}
        self.task = lesson.task(classes.names, set(labels.values()))
        self.job = lesson.job(self.task, sorted(site.question for site in sites))
        counts = map(sum, zip(*(site.counts for site in sites), strict=True))
        self.images = dict(zip(map(labels.__getitem__, sites[0].classes), counts, strict=True))
        self.passes = sum(self.images.values())
        self.taught, self.numbers, self.classes_by_site, self.emptied = History(), [], {}, {}
        if not any(site.repeats for site in sites):
            needed = images_needed(terms.budget, len(sites), sites[0].images_per_unit)
            for warning in on_small_classes(self.images, self.task, terms.budget, needed):
                logger.warning("%s", warning)

    def statistics(self, model: StatisticsModel, known: Statistics) -> Contribution:
        replies = (site.reply(model, self.task, self.job, self._checkpoint) for site in self._sites)
        total = reduce(add, replies)
        logger.info(
            "'%s' records which images have spent their budget. Keep it, and do not share it.",
            self._spending.folder,
        )
        return Contribution(total)

    def _checkpoint(self, stream: ImageStream) -> Checkpoint:
        work = self._lesson.job(self.task, stream.digests.tolist(), stream.labels.tolist())
        return Checkpoint(self._lesson.checkpoints / work)
