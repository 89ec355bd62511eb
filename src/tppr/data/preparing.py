"""Pictures as the input of an exported model. Nothing here needs torch."""

import io
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tppr.core.errors import TpprError
from tppr.data.decoding import LEGACY, Content, Framing, Remarks, require_picture, views_of
from tppr.data.trees import read_file

Given = str | os.PathLike[str] | Content | IO[bytes]


def prepare(
    images: Given | Iterable[Given], preprocessing: str | Mapping[str, Any]
) -> NDArray[np.float32]:
    """Return `pixel_values` (images, 3, size, size), exactly as `predict` makes them.

    An image is a path, an open file or its bytes, a PIL image, or an RGB array: OpenCV's are BGR,
    so give those as `array[..., ::-1]`. `preprocessing` is that entry of
    the ONNX file's metadata. With tiles the shape is (images, views, 3, size, size).
    """
    try:
        steps = json.loads(preprocessing) if isinstance(preprocessing, str) else preprocessing
        side, mean, std = steps["image_size"], np.float32(steps["mean"]), np.float32(steps["std"])
    except (ValueError, KeyError, TypeError) as error:
        raise TpprError("Give the entry 'preprocessing' of the ONNX file's metadata.") from error
    framing = Framing(side, steps.get("window", LEGACY), steps.get("tiles", 0))
    remarks, pictures = Remarks(framing.window), []
    for row, image in enumerate(each_image(images)):
        name = os.fspath(image) if isinstance(image, str | os.PathLike) else f"image {row + 1}"
        picture = require_picture(name, partial(content_of, image), framing)
        remarks.add(name, picture)
        pictures.append(views_of(picture.pixels, side))
    remarks.log()
    most = max(map(len, pictures), default=1)
    batch = np.empty((len(pictures), most, 3, side, side), np.float32)
    for row, views in enumerate(pictures):
        # A picture with fewer tiles repeats its last, which changes no answer.
        pixels = views.take(range(most), axis=0, mode="clip") / np.float32(255)
        batch[row] = (pixels - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))
    return batch if framing.tiles else batch[:, 0]


def each_image(given: Any) -> Iterable[Given]:
    """Of one image, or of several."""
    is_one = getattr(given, "ndim", 4) < 4 or hasattr(given, "read")
    return (
        [given] if is_one or isinstance(given, str | os.PathLike | bytes | Image.Image) else given
    )


def content_of(image: Any) -> Content:
    """A file that has just been written, or read, is read from its start."""
    if isinstance(image, io.TextIOBase):
        raise TpprError("Open an image's file in binary mode, 'rb'.")
    if hasattr(image, "read"):
        with suppress(OSError, AttributeError):
            image.seek(0)
        return image.read()
    return read_file(Path(image)) if isinstance(image, str | os.PathLike) else image
