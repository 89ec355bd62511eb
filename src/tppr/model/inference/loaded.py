"""A model that stays in memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from tppr.core.errors import TpprError
from tppr.data.decoding import Content, require_picture
from tppr.data.preparing import content_of, each_image
from tppr.data.sources import list_every_image
from tppr.model.inference.description import ModelInfo, info_of
from tppr.model.inference.heat_maps import Keeper, as_data_url, in_folder
from tppr.model.inference.prediction import Prediction, predictions_of
from tppr.model.inference.predictor import Predictor
from tppr.storage.files import StrPath

Input = StrPath | Content | IO[bytes]
"""A path, an open file or its bytes, a PIL image, or an array (height, width[, channels])."""


class Model:
    """From `load`. Threads may share it, and later changes to its folder do not reach it."""

    def __init__(self, predictor: Predictor, most_pixels: int = 0) -> None:
        self._predictor, self._most_pixels = predictor, most_pixels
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

        An array is RGB. OpenCV's are BGR, so give those as `array[..., ::-1]`.
        An image that has no path goes by its entry in `names`, or else by its place from 0.
        `heat_maps` is a folder, or True for data URLs.
        """
        inputs = list(each_image(images))
        if names is not None and len(names) != len(inputs):
            raise TpprError(f"There are {len(inputs)} images, but {len(names)} names.")
        keep: Keeper | None = as_data_url if heat_maps else None
        if not isinstance(heat_maps, bool):
            keep = in_folder(Path(heat_maps))
        framing = self._predictor.framing(bool(keep))._replace(most_pixels=self._most_pixels)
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
    elif hasattr(image, "read"):
        yield str(getattr(image, "name", name)), partial(content_of, image)
    else:
        kind = type(image).__name__
        known = "a path, an open file, bytes, a PIL image or a NumPy array"
        raise TpprError(f"Image {name} is a {kind}. Give {known}.")


def load(
    model: StrPath,
    *,
    threshold: float | None = None,
    backbone: StrPath | None = None,
    device: str = "auto",
) -> Model:
    """Load a model once, for many predictions. `threshold` is as in `predict`."""
    return Model(Predictor(model, backbone, device, threshold=threshold))
