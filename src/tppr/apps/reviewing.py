"""One offline page of pictures, on which a user finds wrong labels and corrects them."""

import base64
import io
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from tppr.apps.pages import render
from tppr.core.errors import TpprError
from tppr.core.label_sets import combination
from tppr.core.progress import Listener
from tppr.core.text import storable, to_cell
from tppr.data.catalogue import Entries, Entry
from tppr.data.decoding import Picture
from tppr.data.images import Skipped, digest_of
from tppr.data.names import ClassIndex
from tppr.data.read_options import Read, read_options
from tppr.data.sources import list_every_image, open_to_score
from tppr.methods import is_correctable
from tppr.model.assembly import framing_of
from tppr.model.inference.assessing import Assessment, given_labels, threshold_of
from tppr.model.inference.heat_maps import heat_map
from tppr.model.inference.predictor import Predictor, account_for
from tppr.model.inference.second_opinion import doubt_of, without_their_own_labels
from tppr.storage.files import StrPath, write_atomically
from tppr.storage.model_folder import ModelCard

logger = logging.getLogger(__name__)

MOST_IMAGES = 50_000
_THUMBNAIL_SIDE = 160


def review(
    model: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    read: Mapping[str, Any] | None = None,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> Path:
    """Write the page `out` on the images of `source`, labelled or not. It holds those images."""
    file, skipped = Path(out), list[Skipped]()
    if file.suffix.lower() not in (".html", ".htm") or not file.parent.is_dir():
        raise TpprError(f"Cannot write '{file}': give an .html file in a folder that exists.")
    with ExitStack() as resources:
        predictor = Predictor(model, backbone, device, threshold=threshold)
        card = predictor.card
        classes = ClassIndex(card.labels, lambda _: None, card.aliases)
        splits = _listed(str(source), classes, card, resources, read)
        if (count := sum(map(len, splits))) > MOST_IMAGES:
            raise TpprError(
                f"'{source}' has {count:,} images, and one page holds {MOST_IMAGES:,}. "
                "Review it in parts."
            )
        images, features, digests, maps = [], [], [], predictor.has_heat_maps
        for split in splits:
            scored = predictor.score(split, skipped, progress, maps, _THUMBNAIL_SIDE)
            for entry, picture, assessed in scored:
                described = _described(entry, picture, assessed, card)
                images.append(described | _judged(assessed, entry.label, classes, card))
                digests.append(digest_of(picture.pixels))
                features.append(assessed.features)
    account_for(skipped, readable=len(images))
    if is_correctable(card.method):
        known = torch.stack([row for row in features if row is not None]), torch.tensor(digests)
        for row, assessed in without_their_own_labels(predictor, *known, progress).items():
            images[row] |= _judged(assessed, images[row]["label"], classes, card)
    data = {
        "classes": [{"name": name, "labels": card.labels_of(name)} for name in classes.names],
        "spellings": {label: to_cell(label) for n in classes.names for label in card.labels_of(n)},
        "several": card.multi_label,
        "rejectsFrom": threshold_of(card),
        "threshold": predictor.threshold,
        "images": images,
    }
    page = render(
        "review.html", model=storable(str(model)), source=storable(str(source)), data=data
    )
    write_atomically(file, page.encode())
    logger.warning("'%s' holds real images. Guard it as you guard them.", file)
    return file


def _listed(
    source: str, classes: ClassIndex, card: ModelCard, resources: ExitStack, read: Read
) -> list[Entries]:
    """Labels are those of `classes`, which takes in the source's untaught ones."""
    options = read_options(read, card.multi_label)
    try:
        catalogue = resources.enter_context(open_to_score(source, options, framing_of(card), None))
    except TpprError as error:
        if read:
            raise
        listed = [list_every_image(source, resources)]
        logger.warning("The images are shown without labels. %s", error)
        return listed
    labels = [classes.add(name) for name in catalogue.class_names]
    return [split.relabelled(labels) for split in (catalogue.train, catalogue.test)]


def _described(
    entry: Entry, picture: Picture, assessed: Assessment, card: ModelCard
) -> dict[str, Any]:
    """Only a file of its own can be named in a table of corrections."""
    path, heat, score = Path(entry.name), assessed.heat, assessed.defect_score
    laid = None if heat is None else heat_map(picture, heat, card.preprocessing.tiles).image
    return {
        "name": storable(entry.name),
        "cell": to_cell(storable(str(path.absolute()))) if path.is_file() else None,
        "label": entry.label,
        "picture": _as_text(picture.shown),
        "heat": _as_text(laid),
        "defect": None if score is None else round(score, 4),
    }


def _as_text(picture: Image.Image | None) -> str | None:
    if picture is None:
        return None
    picture.save(encoded := io.BytesIO(), "JPEG", quality=75, optimize=True)
    return base64.b64encode(encoded.getvalue()).decode()


def _judged(
    assessed: Assessment, label: int, classes: ClassIndex, card: ModelCard
) -> dict[str, Any]:
    """The model's labels come first among the `classes`, which takes in any new combination."""
    found = [classes.names[n] for n in given_labels(assessed.logits, card.multi_label)]
    doubt, familiarity = None, assessed.familiarity
    if label >= 0:
        given = classes.labels(card.labels_of(classes.names[label]))
        doubt = doubt_of(assessed.logits, given, card.multi_label)
    return {
        "predicted": classes.add(combination(found)),
        "score": round(assessed.certainty(card.multi_label), 4),
        "doubt": None if doubt is None else round(doubt, 3),
        "familiarity": None if familiarity is None else round(familiarity, 3),
    }
