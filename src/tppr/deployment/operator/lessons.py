"""A lesson whose sites are on other hosts."""

import logging
from collections.abc import Mapping
from math import inf
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from tppr.config.lessons import without_statistics
from tppr.core import hub
from tppr.core.records import Tensors
from tppr.core.settings_files import flatten
from tppr.data.decoding.windows import FIT, Window, ranges_in
from tppr.deployment.operator.coordinator import HEADER_BYTES, Coordinator, Step
from tppr.deployment.operator.delivery import deliver
from tppr.deployment.operator.remote_sites import RemoteSites
from tppr.deployment.operator.replies import Refused
from tppr.deployment.operator.summing import BeginAgain
from tppr.deployment.operator.withdrawal import withdraw
from tppr.deployment.protocol.messages import (
    NO_STATISTICS,
    PROBLEMS,
    DataSummary,
    Reply,
    Standing,
    Survey,
    pack,
)
from tppr.federated.cells import UNKNOWN, UNLABELLED
from tppr.federated.task import Task
from tppr.model.lessons.diagnostics import on_small_classes
from tppr.model.lessons.lesson import Lesson
from tppr.model.lessons.opening import open_lesson
from tppr.model.lessons.workspace import workspace
from tppr.privacy.noise import images_needed
from tppr.privacy.terms import LONGEST_CLASS_NAME, MOST_CLASSES, ClassNames, Terms, terms_of
from tppr.storage.model_folder import find_card, read_card

logger = logging.getLogger(__name__)

# A letter takes up to four bytes.
_SUMMARY_BYTES = HEADER_BYTES + 4 * MOST_CLASSES * LONGEST_CLASS_NAME


class _NoStatistics(Exception):
    """A site would run the method in a form without them."""


def learn(
    model: Path,
    coordinator: Coordinator,
    settings: Mapping[str, Any],
    epsilon: float | None = None,
    delta: float | None = None,
    class_names: ClassNames | None = None,
) -> None:
    """Teach the model all that the sites have not taught it yet, and give it to each of them."""
    with workspace(model) as work:
        terms = terms_of(find_card(model), epsilon, delta, class_names)
        lesson = open_lesson(model, settings, work, terms.budget if terms else None)
        if terms:
            _warn_before(terms, lesson, len(coordinator.sites))
        if coordinator.rules.masked is not False and lesson.federation.method.exposes_sites:
            logger.warning("Under this method, masks do not hide each site's own part.")
        plain = without_statistics(lesson.card, flatten(settings), lesson.federation.config)
        try:
            summaries = _survey(lesson, coordinator, terms, can_give_way=bool(plain))
        except _NoStatistics:
            logger.warning(
                "A site forbids statistics, so this model gets the recipe standard, which is far "
                "less accurate. To go on without that site, give a new model --set recipe=queries."
            )
            lesson = open_lesson(model, plain or {}, work)
            summaries = _survey(lesson, coordinator, terms)
        while ranges := [
            (k, Window(*r)) for told in summaries.values() for k, r in told.ranges.items()
        ]:
            lesson.fix_ranges(ranges)
            summaries = _survey(lesson, coordinator, terms)
        for site in (site for site in summaries if summaries[site].withdraws):
            withdraw(site, lesson, coordinator)
        if lesson.card is not lesson.stored and any(told.gives for told in summaries.values()):
            summaries = _survey(lesson, coordinator, terms)  # the labels may have moved
        while any(told.gives if lesson.card else told.classes for told in summaries.values()):
            try:
                sites = RemoteSites(lesson, coordinator, summaries)
                lesson.teach(sites, None, None)
                if terms:
                    _warn_after(terms, sites.task, model, len(sites.numbers))
                break
            except BeginAgain as again:
                coordinator.leave_out(again.step, again.absences)
                for site in coordinator.left_out:
                    summaries.pop(site, None)
                logger.warning("Beginning the task again with %s.", ", ".join(summaries))
        else:
            lesson.teach_nothing()
    for site in coordinator.left_out:
        logger.warning("'%s' had no part in this task. Its images will count in a later one.", site)
    for site in deliver(model, coordinator, coordinator.sites, spare=len(coordinator.sites)):
        logger.warning("'%s' lacks this model. It gets it when it connects again.", site)
    logger.info(
        "Traffic: %s up, %s down.", decimal(coordinator.bytes_up), decimal(coordinator.bytes_down)
    )


def _warn_before(terms: Terms, lesson: Lesson, sites: int) -> None:
    if not terms.classes:
        logger.warning("Without --class-names, a model with a privacy budget is taught nothing.")
        return
    logger.warning(
        "At %s, each declared class needs about %d new images over the %d sites, or the noise "
        "drowns much of it. No site tells its counts beforehand: each can with tppr site preview.",
        *(terms.budget, images_needed(terms.budget, sites), sites),
    )
    if lesson.card and not all(task.labels for task in lesson.card.tasks):
        logger.warning(
            "The sites do not know which images this model was taught on one machine. "
            "One of those that comes again spends its budget twice."
        )


def _warn_after(terms: Terms, task: Task, model: Path, sites: int) -> None:
    noisy = read_card(model).tasks[-1].images
    images = {label: noisy[task.class_names[label]] for label in task.current}
    for warning in on_small_classes(images, task, terms.budget, images_needed(terms.budget, sites)):
        logger.warning("%s Those counts have noise. To undo the lesson: tppr restore", warning)


def _survey(
    lesson: Lesson, coordinator: Coordinator, terms: Terms | None, can_give_way: bool = False
) -> dict[str, DataSummary]:
    """The summaries of the sites that answer, in the order of their admission."""
    summaries: dict[str, DataSummary] = {}
    encoder = lesson.federation.encoder.card
    pinned = {"backbone": hub.at_revision(encoder.name, encoder.revision)}

    def order(site: str) -> bytes:
        number = coordinator.roster.numbers[site]
        survey = Survey(
            settings=lesson.federation.config.as_table() | pinned,
            encoder_sha256=encoder.sha256,
            number=number,
            standing=Standing.of(lesson.card, number),
            masked=coordinator.rules.masked is not False,
            terms=terms,
        )
        return pack(survey, {"digests": lesson.history.digests})

    def take(site: str, reply: Reply, _: Tensors) -> None:
        if reply.summary is None:
            raise Refused("its reply is malformed")
        if terms and reply.summary.classes not in ([], terms.classes):
            raise Refused("it names other classes than the declared ones")
        held = {label for task in lesson.tasks for label in task.labels} - {UNKNOWN, UNLABELLED}
        if not (set() if terms else held).issuperset(reply.summary.corrects):
            raise Refused("it corrects a class that it cannot have given to")
        if not set(reply.summary.corrects).issuperset(reply.summary.empties):
            raise Refused("its reply is malformed")
        window = lesson.setup.window
        for kind, (black, white) in reply.summary.ranges.items():
            if (
                not window.startswith(FIT)
                or kind in ranges_in(window)
                or not 0 < white - black < inf
            ):
                raise Refused("its reply is malformed")
        summaries[site] = reply.summary

    step = Step("Reading the images", order, take, _SUMMARY_BYTES)
    sites = [site for site in coordinator.sites if site not in coordinator.left_out]
    absences = coordinator.ask(step, sites, coordinator.spare)
    if can_give_way and any(PROBLEMS[NO_STATISTICS] in why for why in absences.values()):
        raise _NoStatistics
    coordinator.leave_out(step.name, absences)
    return {site: summaries[site] for site in coordinator.sites if site in summaries}
