"""A model's answers on labelled images, each beside the truth."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tppr.core.errors import TpprError, name_some
from tppr.core.label_sets import combination
from tppr.core.progress import Listener
from tppr.data.catalogue import Catalogue, Entries
from tppr.data.images import Skipped, digest_of
from tppr.data.names import ClassIndex
from tppr.data.read_options import Read, read_options
from tppr.data.sources import open_to_score
from tppr.model.assembly import framing_of
from tppr.model.inference.assessing import Assessment, given_labels
from tppr.model.inference.predictor import Predictor
from tppr.storage.model_folder import ModelCard

logger = logging.getLogger(__name__)


class Truth(NamedTuple):
    """Of one of a source's classes."""

    name: str
    """As the model has it."""
    labels: frozenset[int]
    is_untaught: bool
    """Whether it is one class that the model has not learned. One label of several is ignored."""
    is_good: bool


@dataclass(frozen=True)
class Labelled:
    """A split of a source. Its labels are places among the `truths`."""

    catalogue: Catalogue
    entries: Entries
    truths: list[Truth]
    unknown: dict[str, int]
    """Images by the classes that the model has not learned."""
    mended: dict[int, tuple[Truth, Truth]]
    """By digest, a wrong label and the right one."""

    def warn_of_unknown(self, are_defects: bool = False) -> None:
        if self.unknown:
            what = "Counted only as defects" if are_defects else "Left out"
            names = name_some(list(self.unknown))
            logger.warning("%s, as the model has not learned them: %s", what, names)


class Judged(NamedTuple):
    truth: Truth
    found: frozenset[int]
    logits: Tensor | None
    """Only with several labels, where they rank the images."""
    defect_score: float | None
    was_taught: bool


@contextmanager
def labelled(
    card: ModelCard,
    source: str,
    read: Read,
    listener: Listener | None,
    with_untaught: bool = False,
    held_out: bool = True,
) -> Iterator[Labelled]:
    """The source's test split, or else its training split; or the other way round."""
    options, names = read_options(read, card.multi_label), card.labels
    index = ClassIndex(names, aliases=card.aliases)

    def truth_of(name: str) -> Truth:
        found = {label: index.find(label) for label in card.labels_of(name)}
        labels = frozenset(label for label in found.values() if label is not None)
        spelt = combination(sorted(key if n is None else names[n] for key, n in found.items()))
        is_good = any(names[label] == card.good for label in labels)
        return Truth(spelt, labels, not labels and not card.multi_label, is_good)

    with open_to_score(source, options, framing_of(card), listener) as catalogue:
        splits = catalogue.test, catalogue.train
        split = (splits[0] or splits[1]) if held_out else (splits[1] or splits[0])
        truths, unknown = list(map(truth_of, catalogue.class_names)), Counter[str]()
        for name, count in catalogue.counts(split).items():
            unknown.update(
                {label: count for label in card.labels_of(name) if index.find(label) is None}
            )
        if not any(truths[label].labels for label in set(split.labels.tolist())):
            raise TpprError(f"The model knows no class of '{source}': {name_some(list(unknown))}")
        kept = [
            -1 if truth.is_untaught and not with_untaught else n for n, truth in enumerate(truths)
        ]
        mended = {
            key: (truth_of(was), truth_of(now)) for key, (was, now) in card.held_out_labels.items()
        }
        yield Labelled(catalogue, split.relabelled(kept), truths, dict(unknown), mended)


def judge(
    predictor: Predictor, images: Labelled, skipped: list[Skipped], listener: Listener | None
) -> Iterator[tuple[int, Judged, Assessment]]:
    """With each image's key in its source."""
    card = predictor.card
    images.warn_of_unknown(are_defects=bool(card.good))
    taught = set(predictor.taught_digests(card))
    for entry, picture, assessed in predictor.score(images.entries, skipped, listener):
        truth, digest = images.truths[entry.label], digest_of(picture.pixels)
        was, now = images.mended.get(digest, (None, truth))
        judged = Judged(
            now if was == truth else truth,
            frozenset(given_labels(assessed.logits, card.multi_label)),
            assessed.logits.clone() if card.multi_label else None,
            assessed.defect_score,
            digest in taught,
        )
        yield entry.key, judged, assessed
