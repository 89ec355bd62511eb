"""Take out of a model all that a site on another host has given it."""

import logging
from dataclasses import replace

from tppr.core.text import count_of
from tppr.deployment.operator.coordinator import Coordinator
from tppr.deployment.operator.summing import MOST_IMAGES, Adding
from tppr.deployment.protocol.messages import Standing, Withdraw, pack
from tppr.federated.cells import Cells, no_numbers
from tppr.model.lessons.lesson import Lesson
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.statistics.contrasts import Contrasts, Contribution

logger = logging.getLogger(__name__)


def withdraw(site: str, lesson: Lesson, coordinator: Coordinator) -> None:
    """The site sends the sum of its own replies, so it needs none of its images."""
    number = coordinator.roster.numbers[site]
    trains = isinstance(lesson, StatisticsLesson) and lesson.model.trains
    if lasting := [t for t in lesson.tasks if not t.labels or (trains and number in t.sites)]:
        logger.warning(
            "'%s' asks to withdraw, but this model of %s cannot give back one site's part of %s. "
            "Only a new model would be free of any that it had there.",
            *(site, lesson.setup.method, count_of(len(lasting), "lesson")),
        )
    tasks = [task for task in lesson.tasks if number in task.sites]
    if not (tasks and isinstance(lesson, StatisticsLesson)):
        return
    ledger, held = lesson.ledger, lesson.statistics

    def check(_: str | None, given: Contribution) -> str | None:
        # Noise can make a part larger than its whole.
        if not lesson.privacy and (given.statistics.counts > held.counts).any():
            return "it withdraws more than the model holds"
        return given.fault(MOST_IMAGES)

    standing, rows = Standing.of(ledger.card, number), ledger.contrasts.classes
    order = pack(Withdraw(standing=standing, row_count=held.classes, with_contrasts=bool(rows)))
    blank = Contribution(
        lesson.model.empty(held.classes, held.is_noisy), Contrasts.empty(rows, held.width)
    )
    # No mask could hide what the model's change shows.
    adding = Adding(coordinator, "Withdrawing", [site], lambda *_: order, blank, check, 0)
    whole = adding.in_the_open()
    given, ledger = whole.statistics, replace(ledger, contrasts=ledger.contrasts - whole.contrasts)
    ledger = ledger.without(given, no_numbers(), Cells())
    ledger.card.sites.pop(site, None)
    for task in ledger.card.tasks:
        task.sites = [other for other in task.sites if other != number]
    part = "its noisy sums" if lesson.privacy else count_of(int(given.images), "image")
    lesson.correct(ledger, f"The site '{site}' withdrew {part}", erases=True)
