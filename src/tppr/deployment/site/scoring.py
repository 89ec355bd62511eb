"""A site tries the shared model on its held-out images, and beside it a model of its own alone."""

import logging
from collections import Counter
from dataclasses import dataclass
from itertools import compress

from tppr.core.progress import Listener
from tppr.data.sites import SiteSource
from tppr.deployment.protocol.membership import read_document
from tppr.deployment.protocol.messages import Score, version_of
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.options import SiteOptions
from tppr.deployment.site.problems import Problem, reported_as
from tppr.deployment.site.rules import SiteRules
from tppr.deployment.site.store import SiteStore
from tppr.federated.cells import UNLABELLED
from tppr.model.inference.evaluation import evaluation_of
from tppr.model.inference.judging import Judged
from tppr.model.inference.predictor import Predictor
from tppr.model.inference.tallies import Tally
from tppr.storage.documents import Document
from tppr.storage.files import write_atomically
from tppr.storage.model_folder import read_card

logger = logging.getLogger(__name__)

_FILE = "held-out.json"


@dataclass(frozen=True)
class HeldOut:
    """It stays at the site."""

    model: str
    """From `version_of`."""
    images: int
    accuracy: float
    accuracy_alone: float | None


class _Kept(Document):
    held_out: HeldOut


def last_held_out(folder: SiteFolder) -> HeldOut | None:
    file = folder.path / _FILE
    return read_document(_Kept, file).held_out if file.exists() else None


def score(
    folder: SiteFolder, options: SiteOptions, rules: SiteRules, order: Score, listener: Listener
) -> Tally:
    card, name = read_card(folder.model), folder.request.name
    rules.check_budget(None)
    if card.privacy:
        raise Problem("unpaid")
    judged = list[Judged]()
    if options.held_out is None:
        logger.warning("Nothing to evaluate on: this site was started without --held-out.")
    else:
        taught = []
        if given := [label for rows in order.standing.labels.values() for label in rows]:
            dropped = -min([0, *(label for label in given if label > UNLABELLED)])
            with reported_as("record"):
                store = SiteStore(folder.path / "lessons")
                taught.append((name, store.given(order.standing, len(card.class_names) + dropped)))
        with reported_as("images"):
            predictor = Predictor(folder.model, None, options.device)
            source = SiteSource(options.held_out, name)
            found, judged = evaluation_of(predictor, source, taught, options.read, listener)
        alone = found.per_site[name].accuracy_alone
        kept = HeldOut(
            model=version_of(card),
            images=found.images,
            accuracy=found.accuracy,
            accuracy_alone=alone,
        )
        write_atomically(folder.path / _FILE, _Kept(held_out=kept).to_json())
        logger.info("Accuracy here: %s.", in_words(kept))
    counts = Counter(image.truth.name for image in judged)
    names = [name for name, count in counts.items() if count >= rules.written.fewest_images]
    shared = set(compress(names, rules.shared(names)))
    tally = Tally.of(card, [image for image in judged if image.truth.name in shared])
    if order.masking and not (tally.images or tally.by_defect_score.any()):
        raise Problem("empty")
    return tally


def in_words(found: HeldOut) -> str:
    shared = f"{found.accuracy:.1f} % of {found.images} images"
    if found.accuracy_alone is None:
        return shared
    return f"{shared}, and {found.accuracy_alone:.1f} % for a model of this site's images alone"
