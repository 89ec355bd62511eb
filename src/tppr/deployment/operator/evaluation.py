"""Score a model on the sites' held-out images, which stay where they are."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tppr.core.errors import TpprError
from tppr.deployment.operator.coordinator import Coordinator
from tppr.deployment.operator.delivery import deliver
from tppr.deployment.operator.summing import MOST_IMAGES, Adding
from tppr.deployment.protocol.messages import Score, Standing, pack
from tppr.model.inference.figures import Scores, scores_of
from tppr.model.inference.operating_point import Threshold, check_can_be_set, set_operating_point
from tppr.model.inference.tallies import Tally
from tppr.privacy.masks import Masking
from tppr.storage.model_folder import ModelCard, find_card

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SitesEvaluation(Scores):
    per_site: dict[str, Scores]
    """Empty under masks."""
    missing_sites: list[str]


def evaluate(model: Path, coordinator: Coordinator) -> SitesEvaluation:
    """Each site tries the model on its held-out images, and counts its answers."""
    card = _card_of(model)
    total, per_site, missing = _tallies(model, card, coordinator)
    if not total.images:
        raise _nothing_to_score()
    return SitesEvaluation(
        **vars(scores_of(total, card)),
        per_site=dict(sorted(per_site.items())),
        missing_sites=missing,
    )


def threshold(model: Path, coordinator: Coordinator, miss_at_most: float) -> Threshold:
    """Set the operating point on all sites' held-out images, and give it to each site."""
    check_can_be_set(card := _card_of(model), miss_at_most)
    total = _tallies(model, card, coordinator, masks_if_able=True)[0]
    found = set_operating_point(model, card, total.by_defect_score, miss_at_most)
    for site in deliver(model, coordinator, coordinator.sites, spare=len(coordinator.sites)):
        logger.warning("'%s' lacks this operating point. It gets it when it connects again.", site)
    return found


def _card_of(model: Path) -> ModelCard:
    if (card := find_card(model)) is None:
        raise TpprError("This federation has no model yet. See: tppr federation learn")
    if card.privacy:
        raise TpprError(
            "The privacy budget does not pay for the sites' scores, so they stay there. "
            "Each site can see its own with: tppr evaluate SITE/model SOURCE"
        )
    return card


def _tallies(
    model: Path, card: ModelCard, coordinator: Coordinator, masks_if_able: bool = False
) -> tuple[Tally, dict[str, Scores], list[str]]:
    """The total, the scores of each site that showed its own, and the missing sites."""
    scorers = set[str]()
    absences = deliver(model, coordinator, coordinator.sites, coordinator.spare, scorers)
    coordinator.leave_out("Sending the model", absences)
    givers = [site for site in coordinator.sites if site in scorers and site not in absences]
    if not givers:
        raise _nothing_to_score()
    per_site = {}

    def check(site: str | None, tally: Tally) -> str | None:
        fault = tally.fault(MOST_IMAGES)
        if site and not fault and tally.images:
            per_site[site] = scores_of(tally, card)
        return fault

    def order(site: str, masking: Masking | None) -> bytes:
        standing = Standing.of(card, coordinator.roster.numbers[site])
        return pack(Score(masking=masking, standing=standing))

    blank, masked = Tally.of(card), coordinator.rules.masked
    adding = Adding(coordinator, "Evaluating", givers, order, blank, check, coordinator.spare)
    masked = masks_if_able if masked is None else masked
    total = adding.masked(idle=()) if masked else adding.in_the_open()
    return total, per_site, sorted(coordinator.left_out | adding.absences)


def _nothing_to_score() -> TpprError:
    return TpprError("No site has held-out images. A site names them with: join --held-out")
