"""A model that stays in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from os import PathLike, fspath
from pathlib import Path

import numpy as np
from PIL import Image

from tppr.core.errors import TpprError
from tppr.data.decoding import Content, require_picture
from tppr.data.sources import list_every_image
from tppr.model.inference.description import ModelInfo, info_of
from tppr.model.inference.heat_maps import Keeper, as_data_url, in_folder
from tppr.model.inference.prediction import Prediction, predictions_of
from tppr.model.inference.predictor import Predictor
from tppr.storage.files import StrPath

Input = StrPath | Content
"""A path, an image file's bytes, a PIL image, or an array (height, width[, channels])."""


class Model:
    """From `load`. Threads may share it, and later changes to its folder do not reach it."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor
        self.info: ModelInfo = info_of(predictor.card)
        predictor.warn()
        self.predict(np.zeros((1, 1000, 3), np.uint8))  # the first pass is a slow one

    @property
    def has_heat_maps(self) -> bool:
        return self._predictor.has_heat_maps

    def predict(
        self,
        images: Input | Sequence[Input],
        *,
        top: int = 1,
        names: Sequence[str] | None = None,
        heat_maps: StrPath | bool = False,
    ) -> list[Prediction]:
        """As `tppr.predict`, but an image that cannot be read is an error.

        An image that has no path goes by its entry in `names`, or else by its place from 0.
        `heat_maps` is a folder, or True for data URLs.
        """
        is_one = isinstance(images, str | bytes | PathLike | Image.Image) or (
            isinstance(images, np.ndarray) and images.ndim < 4
        )
        inputs: Sequence[Input] = [images] if is_one else images  # type: ignore[assignment,list-item]
        if names is not None and len(names) != len(inputs):
            raise TpprError(f"There are {len(inputs)} images, but {len(names)} names.")
        keep: Keeper | None = as_data_url if heat_maps else None
        if not isinstance(heat_maps, bool):
            keep = in_folder(Path(heat_maps))
        framing = self._predictor.framing(heat_maps=bool(keep))
        pictures = (
            (name, require_picture(name, read, framing))
            for place, image in enumerate(inputs)
            for name, read in _contents(image, names[place] if names else str(place))
        )
        assessed = self._predictor.assess_pictures(pictures, heat_maps=bool(keep))
        return predictions_of(assessed, self._predictor, top, keep)


def _contents(image: Input, name: str) -> Iterator[tuple[str, Callable[[], Content]]]:
    if isinstance(image, str | PathLike):
        with ExitStack() as resources:
            entries = list_every_image(fspath(image), resources, files_only=True)
            yield from ((entry.name, entry.read) for entry in entries)
    elif isinstance(image, bytes | np.ndarray | Image.Image):
        yield name, lambda: image
    else:
        kind = type(image).__name__
        raise TpprError(
            f"Image {name} is a {kind}. Give a path, bytes, a PIL image or a NumPy array."
        )


def load(
    model: StrPath,
    *,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
) -> Model:
    """Load a model once, for many predictions. `threshold` is as in `predict`."""
    return Model(Predictor(model, backbone, device, threshold=threshold))
