"""One offline page of pictures, on which a user finds wrong labels and corrects them."""

import base64
import hashlib
import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image

from tppr.apps.pages import as_jpeg, render
from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.text import storable, to_cell
from tppr.data.catalogue import Entries, Entry
from tppr.data.decoding import Picture
from tppr.data.images import Skipped, digest_of
from tppr.data.names import tidy
from tppr.data.read_options import Read, read_options
from tppr.data.sources import list_every_image, open_to_score
from tppr.data.tables.labels import read_back_as_written
from tppr.model.assembly import framing_of
from tppr.model.inference.assessing import Assessment, threshold_of
from tppr.model.inference.heat_maps import heat_map
from tppr.model.inference.predictor import Predictor, account_for
from tppr.model.inference.second_opinion import with_second_opinions
from tppr.model.inference.verdicts import Labels, Verdicts
from tppr.storage.files import StrPath, write_atomically
from tppr.storage.model_folder import ModelCard

logger = logging.getLogger(__name__)

MOST_IMAGES = 50_000
# The fewer the pictures, the larger each may be.
_PIXELS_IN_ALL, _SMALLEST_SIDE, _LARGEST_SIDE = 10**8, 128, 1024


class _Part(NamedTuple):
    entries: Entries
    labels: list[Labels]
    """By the entries' label."""
    is_held_out: bool = False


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
        card, verdicts = predictor.card, Verdicts(predictor.folder, predictor.card)
        parts = _listed(str(source), card, resources, read)
        if (count := sum(len(part.entries) for part in parts)) > MOST_IMAGES:
            raise TpprError(
                f"'{source}' has {count:,} images, and one page holds {MOST_IMAGES:,}. "
                "Review it in parts."
            )
        side = min(_LARGEST_SIDE, max(_SMALLEST_SIDE, math.isqrt(_PIXELS_IN_ALL // max(1, count))))
        images = list[dict[str, Any]]()
        assessments, digests, maps = [], [], predictor.has_heat_maps
        for entries, labels, is_held_out in parts:
            for entry, picture, assessed in predictor.score(entries, skipped, progress, maps, side):
                digests.append(digest := digest_of(picture.pixels))
                given = labels[entry.label]
                known = {
                    "given": given,
                    "label": verdicts.labels(digest, given),
                    "heldOut": is_held_out,
                }
                images.append(
                    {"id": len(images)} | known | _described(entry, picture, assessed, card)
                )
                assessments.append(assessed._replace(heat=None))
    account_for(skipped, readable=len(images))
    opinions = with_second_opinions(predictor, assessments, torch.tensor(digests), progress)
    for image, assessed in zip(images, opinions, strict=True):
        image |= verdicts.of(assessed, image["label"])._asdict()
    labelled = (image[key] or [] for image in images for key in ("label", "given"))
    names = list(dict.fromkeys([*card.labels, *(name for labels in labelled for name in labels)]))
    subject = str(Path(model).resolve()), str(Path(source).resolve())
    data = {
        "key": hashlib.sha256(repr(subject).encode()).hexdigest(),
        "model": {
            "classes": names,
            "several": card.multi_label,
            "knownFrom": predictor.threshold,
            "rejectsFrom": threshold_of(card),
            "heatMaps": maps,
        },
        "asLists": card.multi_label or not read_back_as_written(names),
        "images": images,
    }
    page = render(
        "review.html", model=storable(str(model)), source=storable(str(source)), data=data
    )
    write_atomically(file, page.encode())
    logger.warning("'%s' holds real images. Guard it as you guard them.", file)
    return file


def _listed(source: str, card: ModelCard, resources: ExitStack, read: Read) -> list[_Part]:
    options = read_options(read, card.multi_label)
    try:
        catalogue = resources.enter_context(open_to_score(source, options, framing_of(card), None))
    except TpprError as error:
        if read:
            raise
        listed = [_Part(list_every_image(source, resources), [None])]
        logger.warning("The images are shown without labels. %s", error)
        return listed
    labels: list[Labels] = [card.labels_of(tidy(name)) for name in catalogue.class_names]
    unlabelled = _Part(catalogue.unlabelled, [None])
    return [_Part(catalogue.train, labels), _Part(catalogue.test, labels, True), unlabelled]


def _described(
    entry: Entry, picture: Picture, assessed: Assessment, card: ModelCard
) -> dict[str, Any]:
    """Only a file of its own can be named in a table of corrections."""
    path, heat = Path(entry.name), assessed.heat
    laid = None if heat is None else heat_map(picture, heat, card.preprocessing.tiles).image
    return {
        "name": storable(entry.name),
        "cell": to_cell(storable(str(path.absolute()))) if path.is_file() else None,
        "picture": _as_text(picture.shown),
        "heat": _as_text(laid),
    }


def _as_text(picture: Image.Image | None) -> str | None:
    return None if picture is None else base64.b64encode(as_jpeg(picture)).decode()
