"""Refuse a lesson after which the model does worse on held-out images of the classes it knew."""

import logging
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.progress import Listener, Meter
from tppr.data.names import ClassIndex
from tppr.data.read_options import Read
from tppr.data.streams import ImageStream, pictures_in, pixels_of
from tppr.model.inference.assessing import answers_to, inspector_of
from tppr.model.inference.inspector import Inspector
from tppr.model.inference.judging import labelled
from tppr.model.lessons.lesson import Approval, Lesson
from tppr.nn.heads.classifier import Classifier
from tppr.storage.model_folder import ModelCard, read_part

logger = logging.getLogger(__name__)

MAX_DROP = 5.0


def harm_check(
    source: str,
    max_drop: float,
    lesson: Lesson,
    resources: ExitStack,
    listener: Listener | None,
    read: Read,
) -> Approval | None:
    """Reads its images at once, so that a wrong source fails before the lesson's work."""
    if (card := lesson.card) is None:
        logger.warning("A new model has nothing to lose, so '%s' is not used.", source)
        return None
    encoder, names = lesson.federation.encoder, card.labels
    before = Classifier.from_tensors(read_part(lesson.folder, card, "classifier"))
    held_out = resources.enter_context(labelled(card, source, read, listener))
    images = lesson.read(source, held_out.entries, listener)
    if not len(images):
        raise TpprError(f"'{source}' has no readable image of a class that the model knows.")
    truth = torch.zeros(len(images), len(names), dtype=torch.bool)
    for row, label in enumerate(images.labels.tolist()):
        truth[row, list(held_out.truths[label].labels)] = True

    def approve(after: Classifier, new_card: ModelCard) -> None:
        versions = [(card, before.to(encoder.device)), (new_card, after)]
        was, now = _answers(images, [inspector_of(*v, encoder) for v in versions], card, listener)
        # A class that is gone gets the last column, which is never given.
        places = ClassIndex(new_card.labels, aliases=new_card.aliases).labels(names)
        given = was, F.pad(now, (0, 1))[:, places]
        right = [(labels == truth).all(1).double() for labels in given]
        lost = (right[0] - right[1]) @ truth.double()
        change = f"from {100 * right[0].mean():.1f} to {100 * right[1].mean():.1f} %"
        if 100 * float((right[0] - right[1]).sum()) <= max_drop * len(images):
            logger.info("Accuracy on %d held-out images goes %s.", len(images), change)
            return
        points = 100 * lost / truth.sum(0).clamp(min=1)
        worst = points.argsort(descending=True, stable=True).tolist()
        suffered = [f"{names[row]} (−{points[row]:.0f})" for row in worst if points[row] > 0]
        raise TpprError(
            f"The lesson is refused: accuracy on {len(images)} held-out images would fall "
            f"{change}, by more than {max_drop:g} points. These classes would suffer: "
            f"{name_some(suffered)} The model is as it was."
        )

    return approve


def _answers(
    images: ImageStream, versions: list[Inspector], card: ModelCard, listener: Listener | None
) -> list[Tensor]:
    """For each version of the model, (images, labels): whether it gives that one."""
    meter, found = Meter(len(images), listener, activity="Checking"), []
    for views in pixels_of(images):
        pictures = pictures_in(views, images.framing.tiles)
        found.append([answers.logits.cpu() for answers in answers_to(versions, views, pictures)])
        meter.advance(pictures)
    each = map(torch.cat, zip(*found, strict=True))
    if card.multi_label:
        return [logits >= 0 for logits in each]
    return [F.one_hot(logits.argmax(1), logits.shape[1]).bool() for logits in each]
