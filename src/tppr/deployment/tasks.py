"""What the operator asks of the sites: learn a task, or try the model."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from tppr.deployment import messages
from tppr.deployment.membership import FederationFolder
from tppr.deployment.messages import Deliver, Marks, Offer, Reply, Score, Survey, pack
from tppr.deployment.panel import HEADER_BYTES, Absences, Panel, Refused, Rules
from tppr.deployment.remote_sites import MOST_IMAGES, BeginAgain, RemoteSites
from tppr.deployment.superlink import Control
from tppr.errors import TpprError
from tppr.federation.transport import flat_memories, memories_in
from tppr.records import Tensors, prefixed
from tppr.storage.files import exclusive
from tppr.storage.model_folder import find_card, read_card, read_part, without_previous
from tppr.workflows.inference import ClassScore
from tppr.workflows.teaching import Course, workspace

logger = logging.getLogger(__name__)

# A letter takes up to four bytes.
_OFFER_BYTES = HEADER_BYTES + 4 * messages.MOST_CLASSES * messages.LONGEST_CLASS_NAME


@dataclass(frozen=True)
class SitesEvaluation:
    accuracy: float
    """In percent."""
    images: int
    per_class: dict[str, ClassScore]
    per_site: dict[str, ClassScore]
    """Empty under masks."""
    missing_sites: list[str]


@contextmanager
def convene(folder: FederationFolder, rules: Rules) -> Iterator[Panel]:
    control, roster = Control.of(folder), folder.roster()
    with exclusive(folder.run / "task", known_as=folder.path), control.link(roster) as link:
        yield Panel(link, roster, rules)


def learn(model: Path, panel: Panel, settings: Mapping[str, Any]) -> None:
    """Teach the model all that the sites have not taught it yet, and give it to each of them."""
    with workspace(model) as checkpoint:
        course = Course(model, settings, checkpoint)
        offers = _survey(course, panel)
        while offers:
            try:
                course.teach(RemoteSites(course, panel, offers), None)
                break
            except BeginAgain as again:
                panel.leave_out(again.step, again.absences)
                offers = {site: own for site, own in offers.items() if site not in panel.left_out}
                logger.warning("Beginning the task again with %s.", ", ".join(offers))
        else:
            course.teach_nothing()
    for site in panel.left_out:
        logger.warning("'%s' had no part in this task. Its images will count in a later one.", site)
    for site in _deliver(model, panel, spare=len(panel.sites)):
        logger.warning("'%s' lacks this model. It gets it with the next learn or evaluate.", site)
    logger.info("Traffic: %s up, %s down.", decimal(panel.bytes_up), decimal(panel.bytes_down))


def _survey(course: Course, panel: Panel) -> dict[str, Offer]:
    """The offers of the sites that have new images, in the order of their admission."""
    offers: dict[str, Offer] = {}

    def order(site: str) -> bytes:
        survey = Survey(
            settings=course.federation.config.as_table(),
            backbone_sha256=course.federation.backbone.sha256,
            number=panel.roster.numbers[site],
            jobs=[task.job for task in (course.card.tasks if course.card else []) if task.job],
        )
        return pack(survey, {"digests": course.history.digests})

    def take(site: str, reply: Reply, _: Tensors) -> None:
        if reply.offer is None:
            raise Refused("its reply is malformed")
        offers[site] = reply.offer

    step = "Reading the images"
    panel.leave_out(step, panel.ask(step, panel.sites, order, take, panel.spare, _OFFER_BYTES))
    return {site: offers[site] for site in panel.sites if site in offers and offers[site].classes}


def _deliver(model: Path, panel: Panel, spare: int) -> Absences:
    card, tensors = without_previous(read_card(model)), Tensors()
    for part in card.sha256:
        stored = read_part(model, card, part)
        private = flat_memories(memories_in(stored, torch.device("cpu")))
        tensors |= prefixed(
            part, {name: own for name, own in stored.items() if name not in private}
        )
    payload = pack(Deliver(card=card), tensors)
    return panel.ask("Sending the model", panel.sites, lambda _: payload, lambda *_: None, spare)


def evaluate(model: Path, panel: Panel) -> SitesEvaluation:
    """Each site tries the model on its held-out images, and returns two counts for each class."""
    if (card := find_card(model)) is None:
        raise TpprError("This federation has no model yet. See: tppr federation learn")
    panel.leave_out("Sending the model", _deliver(model, panel, panel.spare))
    per_site, names = {}, card.class_names

    def check(site: str | None, marks: Any) -> str | None:
        fault = marks.fault(MOST_IMAGES)
        if site and not fault and (score := _score(marks.right.sum(), marks.wrong.sum())):
            per_site[site] = score
        return fault

    marks, absences = panel.add_up(
        "Evaluating",
        [site for site in panel.sites if site not in panel.left_out],
        lambda _, masking: pack(Score(masking=masking)),
        Marks(torch.zeros(len(names)), torch.zeros(len(names))),
        check,
        panel.spare,
    )
    assert isinstance(marks, Marks)
    if (overall := _score(marks.right.sum(), marks.wrong.sum())) is None:
        raise TpprError("No site has held-out images. A site names them with: join --held-out")
    scores = zip(names, map(_score, marks.right, marks.wrong), strict=True)
    return SitesEvaluation(
        accuracy=overall.accuracy,
        images=overall.images,
        per_class=dict(sorted((name, score) for name, score in scores if score)),
        per_site=dict(sorted(per_site.items())),
        missing_sites=sorted(panel.left_out | absences),
    )


def _score(right: torch.Tensor, wrong: torch.Tensor) -> ClassScore | None:
    images = int(right + wrong)
    return ClassScore(100 * int(right) / images, images) if images else None
