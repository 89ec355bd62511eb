"""Create a model from the sites' own images, or teach it more."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from tppr.assembly import Federation
from tppr.data.read_options import Read
from tppr.errors import TpprError
from tppr.experiments.forecast import announce_lesson_time
from tppr.federation.history import NO_LABEL
from tppr.federation.new_images import NewImages, Split, read_new_images, splits
from tppr.federation.task import Task
from tppr.federation.transport import Traffic, Transport
from tppr.heads.calibration import CalibrationSums
from tppr.heads.classifier import Classifier
from tppr.heads.sums import Sums
from tppr.inference.inspection import ModelInfo, info
from tppr.lessons.harm import DEFAULT_MAX_DROP, HarmCheck
from tppr.lessons.lesson import Lesson, workspace
from tppr.lessons.oddities import on_sites
from tppr.lessons.taking_out import taught_otherwise, without_images
from tppr.methods.totals import TotalsState
from tppr.progress import Listener
from tppr.records import Record
from tppr.storage.files import StrPath, as_paths
from tppr.storage.model_folder import (
    read_card,
    read_part,
    replace_card,
    swap_with_previous,
    verify,
    without_previous,
)
from tppr.text import count_of

logger = logging.getLogger(__name__)


def learn(
    model: StrPath,
    sites: StrPath | Sequence[StrPath],
    *,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    read: Mapping[str, Any] | None = None,
    relabel: bool = False,
    check: StrPath | None = None,
    max_drop: float | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    A new model takes the `preset` "fast", "default" or "best", under any `settings`.
    `read` settles an ambiguous layout of the sites. With `relabel`, images that were taught under
    another label move to their new one. The lesson is refused if accuracy on the known classes of
    the source `check` would fall by more than `max_drop` points.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), as_paths(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    if max_drop is not None and (check is None or not 0 <= max_drop <= 100):
        raise TpprError("--max-drop takes 0 to 100 points, and needs held-out images as --check.")
    if relabel:
        Lesson.check_is_correctable(read_card(folder), "relabel images")
    flags = {**(settings or {}), **({"preset": preset} if preset else {})}
    with workspace(folder) as work, ExitStack() as resources:
        lesson, approve = Lesson(folder, flags, work), None
        if check is not None and lesson.card is None:
            logger.warning("A new model has nothing to lose, so '%s' is not used.", check)
        elif check is not None and lesson.card:
            stored = Classifier.from_tensors(read_part(folder, lesson.card, "classifier"))
            before, limit = stored.to(lesson.federation.backbone.device), max_drop
            limit = DEFAULT_MAX_DROP if limit is None else limit
            harm = HarmCheck(str(check), limit, lesson.card, before, resources, progress, read)
            approve = harm.approve
        moving = _free_moving_images(sources, lesson, relabel, resources, progress, read)
        taught, setup = set(lesson.history.digests.tolist()), lesson.federation.config.general
        classes = lesson.class_index()
        new = read_new_images(sources, classes, taught, setup, resources, progress, read)
        if moving.difference(new.digests):
            raise TpprError("min_count withholds images that were to move. The model is as it was.")
        if new.sites:
            local = _LocalSites(lesson, new, work)
            announce_lesson_time(lesson.federation, local.task, len(new.digests), len(new.sites))
            local.warn_of_odd_sites(lesson.teach(local, progress, approve), sources)
        else:
            lesson.teach_nothing()
    return info(folder)


def restore(model: StrPath) -> ModelInfo:
    """Go back to the version before the last lesson or correction. Restoring again undoes that."""
    read_card(Path(model))
    with workspace(Path(model)):
        swap_with_previous(Path(model))
    return info(model)


def purge(model: StrPath) -> ModelInfo:
    """Remove the previous version for good, and with it whatever only that one holds."""
    read_card(Path(model))
    with workspace(Path(model)):
        card = read_card(Path(model))
        verify(Path(model), card)
        replace_card(Path(model), without_previous(card))
    return info(model)


def _free_moving_images(
    sources: Sequence[str],
    lesson: Lesson,
    relabel: bool,
    resources: ExitStack,
    listener: Listener | None,
    read: Read,
) -> set[int]:
    """Take out the images that get another label, so that the lesson teaches them anew."""
    labels = lesson.history.labels
    if not relabel and not ((labels < 0) & (labels != NO_LABEL)).any():
        return set()
    streams = taught_otherwise(sources, lesson, relabel, resources, listener, read)
    digests = {digest for stream in streams for digest in stream.digests.tolist()}
    if digests:
        what = f"Moved {count_of(len(digests), 'image')} to another class"
        lesson.correct(without_images(lesson, streams, listener), what)
    return digests


class _LocalSites:
    def __init__(self, lesson: Lesson, new: NewImages, work: Path) -> None:
        self.images, self.digests = new.images_by_label(), new.digests
        self.labels = [label for own in new.sites.values() for label in own.labels.tolist()]
        self.numbers: list[int] = []
        self._replies: dict[int, Sequence[Tensor]] = {}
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
        return federation.transport(task, shards, Traffic(), self._note)

    def _note(self, site: int, reply: Record) -> None:
        if isinstance(reply, Sums):
            self._replies[site] = reply.counts, reply.class_sums

    def warn_of_odd_sites(self, state: Record, sources: Sequence[str]) -> None:
        if isinstance(state, TotalsState):
            by_site = {sources[site]: own for site, own in self._replies.items()}
            for oddity in on_sites(state.sums, self.task, by_site):
                logger.warning("%s", oddity)

    def calibrate(self, classifier: Classifier, sums: CalibrationSums) -> CalibrationSums:
        for site in self._sites:
            sums = self._lesson.federation.calibrated(classifier, site["held_out"].data, sums)
        return sums
