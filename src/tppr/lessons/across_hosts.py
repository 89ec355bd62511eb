"""A lesson whose sites are on other hosts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from tppr import hub
from tppr.deployment.operator.coordinator import HEADER_BYTES, Coordinator, Refused
from tppr.deployment.operator.delivery import deliver
from tppr.deployment.operator.remote_sites import BeginAgain, RemoteSites
from tppr.deployment.protocol import messages
from tppr.deployment.protocol.messages import (
    DataSummary,
    Reply,
    Survey,
    pack,
)
from tppr.lessons.corrections import warn_of_previous_version
from tppr.lessons.lesson import Lesson, workspace
from tppr.lessons.withdrawal import withdraw
from tppr.records import Tensors

logger = logging.getLogger(__name__)

# A letter takes up to four bytes.
_SUMMARY_BYTES = HEADER_BYTES + 4 * messages.MOST_CLASSES * messages.LONGEST_CLASS_NAME


def learn(model: Path, coordinator: Coordinator, settings: Mapping[str, Any]) -> None:
    """Teach the model all that the sites have not taught it yet, and give it to each of them."""
    with workspace(model) as work:
        lesson = Lesson(model, settings, work)
        summaries = _survey(lesson, coordinator)
        as_stored = lesson.card
        for site in (site for site, own in summaries.items() if own.withdraws):
            withdraw(site, lesson, coordinator)
        summaries = {site: own for site, own in summaries.items() if own.classes}
        while summaries:
            try:
                lesson.teach(RemoteSites(lesson, coordinator, summaries), None)
                break
            except BeginAgain as again:
                coordinator.leave_out(again.step, again.absences)
                summaries = {
                    site: own for site, own in summaries.items() if site not in coordinator.left_out
                }
                logger.warning("Beginning the task again with %s.", ", ".join(summaries))
        else:
            lesson.teach_nothing()
    if lesson.card is not as_stored:
        warn_of_previous_version(model)
    for site in coordinator.left_out:
        logger.warning("'%s' had no part in this task. Its images will count in a later one.", site)
    for site in deliver(model, coordinator, spare=len(coordinator.sites)):
        logger.warning("'%s' lacks this model. It gets it with the next learn or evaluate.", site)
    logger.info(
        "Traffic: %s up, %s down.", decimal(coordinator.bytes_up), decimal(coordinator.bytes_down)
    )


def _survey(lesson: Lesson, coordinator: Coordinator) -> dict[str, DataSummary]:
    """The summaries of the sites that answer, in the order of their admission."""
    summaries: dict[str, DataSummary] = {}
    backbone = lesson.federation.backbone.card
    pinned = {"backbone": hub.at_revision(backbone.name, backbone.revision)}

    def order(site: str) -> bytes:
        survey = Survey(
            settings=lesson.federation.config.as_table() | pinned,
            backbone_sha256=lesson.federation.backbone.sha256,
            number=coordinator.roster.numbers[site],
            jobs=[task.job for task in (lesson.card.tasks if lesson.card else []) if task.job],
        )
        return pack(survey, {"digests": lesson.history.digests})

    def take(site: str, reply: Reply, _: Tensors) -> None:
        if reply.summary is None:
            raise Refused("its reply is malformed")
        summaries[site] = reply.summary

    step = "Reading the images"
    coordinator.leave_out(
        step,
        coordinator.ask(step, coordinator.sites, order, take, coordinator.spare, _SUMMARY_BYTES),
    )
    return {site: summaries[site] for site in coordinator.sites if site in summaries}
