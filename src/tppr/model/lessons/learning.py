"""Create a model from the sites' own images, or teach it more."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.data.checking import Unfixed
from tppr.data.sites import Sources, site_sources
from tppr.data.sources import is_emptied
from tppr.federated.new_images import (
    SiteImages,
    new_images,
    read_sites,
    without_refiled,
)
from tppr.model.forecast import announce_lesson_time
from tppr.model.inference.description import ModelInfo, info
from tppr.model.lessons.harm import MAX_DROP, harm_check
from tppr.model.lessons.held_out_labels import note_held_out
from tppr.model.lessons.ledger import check_is_correctable
from tppr.model.lessons.lesson import Lesson
from tppr.model.lessons.local_sites import LocalSites
from tppr.model.lessons.opening import open_lesson
from tppr.model.lessons.private_sites import private_sites, spending_beside
from tppr.model.lessons.sites import Sites
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.model.lessons.taking_out import free_moving_images
from tppr.model.lessons.workspace import workspace
from tppr.privacy.groups import Groups
from tppr.privacy.terms import ClassNames, no_class_names, terms_of
from tppr.storage.files import StrPath
from tppr.storage.model_folder import find_card, read_card

logger = logging.getLogger(__name__)


def learn(
    model: StrPath,
    sites: Sources,
    *,
    preset: str | None = None,
    multi_label: bool = False,
    good: str | None = None,
    tiles: int | None = None,
    settings: Mapping[str, Any] | None = None,
    read: Mapping[str, Any] | None = None,
    relabel: bool = False,
    inexact: bool = False,
    check: StrPath | None = None,
    max_drop: float | None = None,
    epsilon: float | None = None,
    delta: float | None = None,
    class_names: ClassNames | None = None,
    groups: StrPath | None = None,
    most_per_group: int | None = None,
    progress: Listener | None = None,
) -> ModelInfo:
    """Teach the model in the folder `model`, new or not, one task: the images of `sites`.

    A site is called after its source, unless that is given as NAME=SOURCE, or in a mapping.
    A new model takes the `preset` "fast", "default" or "best", under any `settings`. With
    `multi_label` its images may have several labels, or none; `good` names the class that is free
    of defects; and it reads so many `tiles` along a picture's longer side.
    `read` settles an ambiguous layout of the sites. With `relabel`, images that were taught under
    another label move to their new one; `inexact` is as for `forget`. The lesson is refused if
    accuracy on the known classes of the source `check` would fall by more than `max_drop` points.

    `epsilon` and `delta` give a new model a privacy budget for its whole life. Each of its lessons
    needs `class_names`: a file with one a line, or a list. The budget holds for one image; or with
    a table of `groups`, for the `most_per_group` images that one patient or part may give.

    The model changes all at once or not at all. After an interruption, the same call resumes.
    """
    folder, sources = Path(model), site_sources(sites)
    if not sources:
        raise TpprError("Give at least one site.")
    if max_drop is not None and (check is None or not 0 <= max_drop <= 100):
        raise TpprError("--max-drop takes 0 to 100 points, and needs held-out images as --check.")
    if relabel:
        check_is_correctable(read_card(folder), "relabel images", by_image=True)
    if (groups is None) != (most_per_group is None):
        raise TpprError("--groups and --most-per-group need each other.")
    named = {
        "preset": preset or None,
        "multi_label": multi_label or None,
        "good": good,
        "tiles": tiles,
    }
    flags = {
        **(settings or {}),
        **{key: value for key, value in named.items() if value is not None},
    }
    with workspace(folder) as work, ExitStack() as resources:
        terms = terms_of(find_card(folder), epsilon, delta, class_names)
        if terms and not terms.classes:
            raise no_class_names(terms.budget)
        if groups is not None and not terms:
            raise TpprError("--groups belongs to a privacy budget: give --epsilon.")
        grouping = None if groups is None else Groups.read(Path(groups), most_per_group or 0)
        lesson = open_lesson(folder, flags, work, terms.budget if terms else None)
        approve, most = None, MAX_DROP if max_drop is None else max_drop
        if check is not None:
            approve = harm_check(str(check), most, lesson, resources, progress, read)
        spending = spending_beside(folder, lesson.jobs) if terms else None
        if terms:  # a budget's noise is for one source, and its sites are not recorded
            sources = [site._replace(is_named=True) for site in sources]
        filled = [site for site in sources if not (terms and is_emptied(site.source))]
        if relabel and isinstance(lesson, StatisticsLesson):
            filled = [site for site in filled if not note_held_out(site.source, lesson)]
        engine = lesson.federation.statistics_model
        with_unlabelled = engine is not None and engine.corrects_for_sites
        reading = resources, progress, read, with_unlabelled
        try:
            found = read_sites(filled, lesson.known, lesson.setup, *reading)
        except Unfixed as unfixed:
            lesson.fix_ranges(unfixed.extents)
            found = read_sites(filled, lesson.known, lesson.setup, *reading)
        if terms and spending:
            paths = [site.source for site in sources]
            local: Sites | None = private_sites(lesson, paths, found, terms, spending, grouping)
        else:
            local = _plain_sites(lesson, found, relabel, inexact, progress)
        if local:
            announce_lesson_time(
                lesson.federation, local.task, local.passes, max(len(found), len(sources))
            )
            lesson.teach(local, progress, approve)
        else:
            lesson.teach_nothing()
    return info(folder)


def _plain_sites(
    lesson: Lesson, found: list[SiteImages], relabel: bool, inexact: bool, listener: Listener | None
) -> LocalSites | None:
    moving = set[int]()
    if isinstance(lesson, StatisticsLesson):
        found, moving = free_moving_images(found, lesson, relabel, inexact, listener)
    index, taught = lesson.class_index(), lesson.history.digests.tolist()
    found = [without_refiled(site, lesson.history, index, "Give --relabel") for site in found]
    new = new_images(found, index, taught, lesson.setup.min_count)
    if lesson.was_taught_elsewhere and not moving.issuperset(new.digests):
        cause = (
            "This model was also taught on other hosts, so it cannot tell if it has these images."
        )
        if relabel:
            raise TpprError(f"{cause} Move them at their site, with: tppr site relabel")
        logger.warning("%s Any that a site has taught will count twice.", cause)
    if moving.difference(new.digests):
        raise TpprError("min_count withholds images that were to move. The model is as it was.")
    if not (new.sites or lesson.card) and new.unlabelled:
        raise TpprError("A new model needs labelled images, and these sources have none to give.")
    names = [site.name for site in found]
    return LocalSites(lesson, new, names) if new.sites or new.unlabelled else None
