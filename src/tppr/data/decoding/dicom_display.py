"""How a DICOM file asks to be shown: rescale, window and inversion (PS3.3, C.11)."""

from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels.processing import (
    apply_color_lut,
    apply_modality_lut,
    apply_voi,
    apply_windowing,
)

from tppr.data.decoding.samples import Samples, ToLevels
from tppr.data.decoding.windows import CT, Values, Window

_EIGHT_BITS = Window.of_bits(8)


def as_displayed(values: Values, scan: Dataset, part: str | None) -> Samples:
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return Samples(_looked_up(values, scan), "RGB", part=part)
    stored = _stored_range(values, scan)
    if values.ndim == 3:
        return Samples(values, "RGB", stored.apply if stored else None, part=part)
    rescale = _for_first_frame(scan, "PixelValueTransformationSequence")
    if scan.get("Modality") == "CT" and values.itemsize > 1:
        stored = CT
    elif stored:
        stored = Window(*sorted(_rescaled(np.array(stored), rescale).tolist()))
    return Samples(
        _rescaled(values, rescale)[..., None],
        "L",
        _table(scan) or _window(scan) or (stored.apply if stored else None),
        white_is_zero=scan.PhotometricInterpretation == "MONOCHROME1"
        or scan.get("PresentationLUTShape") == "INVERSE",
        part=part,
    )


def _looked_up(indices: Values, scan: Dataset) -> NDArray[np.uint8]:
    """Entries of 8 bits may be stored in 16."""
    colours = apply_color_lut(indices, scan)[..., :3]
    bits = min(scan.RedPaletteColorLookupTableDescriptor[2], 8 * colours.itemsize)
    return Window.of_bits(bits).apply(colours)


def _stored_range(values: Values, scan: Dataset) -> Window | None:
    """Scanners state 16 bits however few they use."""
    is_stated = values.dtype.kind == "u" and scan.BitsStored < 16
    return Window.of_bits(scan.BitsStored) if is_stated else None


def _for_first_frame(scan: Dataset, sequence: str) -> Dataset:
    """An enhanced file keeps such values in functional groups, and others at the top."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if scan.get(groups) and (items := scan[groups][0].get(sequence)):
            return items[0]
    return scan


def _rescaled(values: Values, rescale: Dataset) -> Values:
    if rescale.get("ModalityLUTSequence"):
        return apply_modality_lut(values.astype(np.int32), rescale)
    slope, intercept = rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return values
    return values.astype(np.float32) * float(slope) + float(intercept)


def _table(scan: Dataset) -> ToLevels | None:
    if not (tables := scan.get("VOILUTSequence")) or not tables[0].get("LUTData"):
        return None
    entries, first, bits = tables[0].LUTDescriptor
    # pydicom holds the indices in the entries' type, where 8 bits would overflow.
    tables[0].LUTDescriptor = [entries, first, 16]
    return lambda values: Window.of_bits(bits).apply(apply_voi(values.astype(np.int32), scan))


def _window(scan: Dataset) -> ToLevels | None:
    source = _for_first_frame(scan, "FrameVOILUTSequence")
    # pydicom windows into the range of the stored bits, so it is told of 8.
    screen = Dataset()
    screen.PhotometricInterpretation = "MONOCHROME2"
    screen.BitsStored, screen.PixelRepresentation = 8, 0
    with suppress(KeyError, TypeError, ValueError):  # none, an empty one, or one without width
        screen.add(source["WindowCenter"])
        screen.add(source["WindowWidth"])
        screen.VOILUTFunction = source.get("VOILUTFunction") or "LINEAR"
        apply_windowing(np.zeros(1), screen)
        return partial(_windowed, screen)
    return None


def _windowed(screen: Dataset, values: Values) -> NDArray[np.uint8]:
    with np.errstate(over="ignore"):  # far out on a sigmoid
        return _EIGHT_BITS.apply(apply_windowing(values, screen))
