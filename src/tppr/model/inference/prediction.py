"""Classify images with a saved model."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.data.decoding import Picture
from tppr.data.images import Skipped
from tppr.data.sources import list_every_image
from tppr.model.inference.assessing import Assessment, given_labels, threshold_of
from tppr.model.inference.heat_maps import SUFFIX, Keeper, heat_map, in_folder
from tppr.model.inference.predictor import Predictor, account_for
from tppr.storage.files import StrPath, as_paths


@dataclass(frozen=True, slots=True)
class Prediction:
    path: str
    label: str
    score: float
    """A probability, given that the image shows one of the model's classes. Where it may have
    several labels, that of this one."""
    known: bool | None = None
    """False for an image unlike all that were taught. None if the model cannot tell."""
    familiarity: float | None = None
    """About 1 for a usual image of a taught class, and near 0 for something else."""
    labels: list[str] | None = None
    """Where an image may have several: every class that is present, the likeliest first."""
    defect_score: float | None = None
    """With a good class. Higher is worse."""
    reject: bool | None = None
    heat_map: str | None = None
    """The PNG's path, or a data URL."""
    peak: tuple[int, int] | None = None
    """x and y of the strongest evidence, in pixels of the upright original."""

    def as_json(self) -> dict[str, Any]:
        """Without the fields of inspection that do not apply."""
        found = asdict(self)
        return {k: v for k, v in found.items() if v is not None or k in ("known", "familiarity")}


def predict(
    model: StrPath,
    paths: StrPath | Sequence[StrPath],
    *,
    top: int = 1,
    heat_maps: StrPath | None = None,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
    progress: Listener | None = None,
) -> list[Prediction]:
    """Return the `top` likeliest classes, best first, of each image in `paths`.

    `threshold` is the least familiarity that counts as known. `heat_maps` is a folder to write
    each image into, with what speaks for its class, or for a defect, laid over it.
    """
    skipped: list[Skipped] = []
    with ExitStack() as resources:
        listed = (list_every_image(path, resources, files_only=True) for path in as_paths(paths))
        entries = [entry for images in listed for entry in images]
        keep = None if heat_maps is None else in_folder(Path(heat_maps))
        if keep:  # an earlier call's may lie among the images
            entries = [entry for entry in entries if not entry.name.endswith(SUFFIX)]
        predictor = Predictor(model, backbone, device, threshold=threshold)
        predictor.warn()
        scored = predictor.score(entries, skipped, progress, heat_maps=bool(keep))
        named = ((entry.name, picture, found) for entry, picture, found in scored)
        predictions = predictions_of(named, predictor, top, keep)
    account_for(skipped, readable=len(predictions))
    return predictions


def predictions_of(
    assessed: Iterable[tuple[str, Picture, Assessment]],
    predictor: Predictor,
    top: int,
    keep: Keeper | None,
) -> list[Prediction]:
    if top < 1:
        raise TpprError(f"top must be at least 1; got {top}.")
    names, card, predictions = predictor.class_names, predictor.card, []
    for path, picture, found in assessed:
        more: dict[str, Any] = {}
        if (familiarity := found.familiarity) is not None:
            more |= {
                "known": familiarity >= predictor.threshold,
                "familiarity": round(familiarity, 4),
            }
        if card.multi_label:
            more["labels"] = [names[label] for label in given_labels(found.logits, True)]
        if (score := found.defect_score) is not None:
            more |= {"defect_score": round(score, 6), "reject": score >= threshold_of(card)}
        if keep and found.heat is not None:
            laid = heat_map(picture, found.heat, card.preprocessing.tiles)
            more |= {"heat_map": keep(path, laid.png()), "peak": laid.peak}
        # Several labels can all round to a probability of 1.
        ranked = found.logits if card.multi_label else found.probabilities
        for label in ranked.topk(min(top, len(names))).indices.tolist():
            score = round(float(found.probabilities[label]), 6)
            predictions.append(Prediction(path, names[label], score, **more))
    return predictions
