"""The first frame of a DICOM file, as it asks to be shown."""

import io
import zlib
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, encaps, filereader, uid
from pydicom.pixels import processing
from pydicom.pixels.utils import pixel_array

from tppr.data.decoding.deep import jpeg2000_values
from tppr.data.decoding.picture import (
    MAX_UNPACKED_BYTES,
    Samples,
    ToLevels,
    UnreadableImage,
    check_size,
    first_of,
)
from tppr.data.decoding.windows import CT, Values, Window

_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read(content: bytes) -> Samples:
    _check_inflated_size(content)
    scan = dcmread(io.BytesIO(content), force=True)
    if "Rows" not in scan or not any(element in scan for element in _PIXEL_ELEMENTS):
        raise UnreadableImage("DICOM without a picture: a report, an index, or cut short")
    if "TransferSyntaxUID" not in scan.file_meta:
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    pixels = scan.Rows * scan.Columns
    check_size(pixels, pixels * scan.SamplesPerPixel * scan.BitsAllocated // 8)
    stated = str(scan.get("NumberOfFrames")).strip()  # it may be empty, or text
    scan.add_new("NumberOfFrames", "IS", frames := max(int(stated), 1) if stated.isdigit() else 1)
    return _as_displayed(_first_frame(scan), scan, first_of(frames, "frame"))


def _check_inflated_size(content: bytes) -> None:
    """pydicom inflates a deflated file whole, without a limit."""
    file = io.BytesIO(content)
    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while size <= MAX_UNPACKED_BYTES and (piece := file.read(2**14)):
            size += len(inflater.decompress(piece))
        check_size(0, size)


def _first_frame(scan: Dataset) -> Values:
    """Grey as (height, width), and colour as RGB."""
    syntax = scan.file_meta.TransferSyntaxUID
    if syntax in (uid.JPEGBaseline8Bit, uid.RLELossless, *uid.UncompressedTransferSyntaxes):
        return pixel_array(scan, index=0)
    values = _decompressed(scan)
    if scan.PhotometricInterpretation == "YBR_FULL" and syntax != uid.JPEGExtended12Bit:
        return processing.convert_color_space(values, "YBR_FULL", "RGB")
    if scan.PixelRepresentation:  # JPEG knows no sign, so it lies in the highest stored bit
        spare = max(8 * values.itemsize - scan.BitsStored, 0)
        return values.view(f"i{values.itemsize}") << spare >> spare
    return values


def _decompressed(scan: Dataset) -> Values:
    """The kinds that pydicom leaves to further packages, by imagecodecs, which TIFF needs anyway.

    Archives commonly send lossless JPEG, JPEG-LS and JPEG 2000. Another decoder may also round
    lossy ones otherwise, and models hold digests of these pixels.
    """
    import imagecodecs

    syntax = scan.file_meta.TransferSyntaxUID
    jpeg = syntax in uid.JPEGTransferSyntaxes
    if not (jpeg or syntax in uid.JPEGLSTransferSyntaxes + uid.JPEG2000TransferSyntaxes):
        raise UnreadableImage(f"DICOM compressed as '{syntax.name}'; save it uncompressed")
    frame = encaps.get_frame(scan.PixelData, 0, number_of_frames=scan.NumberOfFrames)
    if syntax in uid.JPEG2000TransferSyntaxes:
        return jpeg2000_values(frame)
    # A frame that claims another size than its file is refused before it is decoded.
    shape = scan.Rows, scan.Columns, *[scan.SamplesPerPixel] * (scan.SamplesPerPixel > 1)
    decode = imagecodecs.jpegls_decode
    if jpeg:
        if b"\xff\xd9" not in frame[-16:]:  # libjpeg would make up the rest
            raise UnreadableImage("damaged: the file is cut short")
        as_stored = "RGB" if shape[2:] and syntax != uid.JPEGExtended12Bit else None
        decode = partial(imagecodecs.jpeg8_decode, colorspace=as_stored, outcolorspace=as_stored)
    with suppress(ValueError):  # the frame's own depth counts, whatever the file allocates
        return decode(frame, out=np.empty(shape, np.uint8))
    return decode(frame, out=np.empty(shape, np.uint16))


def _as_displayed(values: Values, scan: Dataset, part: str | None) -> Samples:
    """Rescale, window and inversion, as the file asks (PS3.3, C.11)."""
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return Samples(_looked_up(values, scan), "RGB", part=part)
    stored = _stored_range(values, scan)
    if values.ndim == 3:
        return Samples(values, "RGB", stored.apply if stored else None, part=part)
    rescale = _for_first_frame(scan, "PixelValueTransformationSequence")
    voi = _for_first_frame(scan, "FrameVOILUTSequence")
    if scan.get("Modality") == "CT" and values.itemsize > 1:
        stored = CT
    elif stored:
        stored = Window(*sorted(_rescaled(np.array(stored), rescale).tolist()))
    return Samples(
        _rescaled(values, rescale)[..., None],
        "L",
        _table(voi, scan, rescale) or _window(voi) or (stored.apply if stored else None),
        white_is_zero=scan.PhotometricInterpretation == "MONOCHROME1"
        or scan.get("PresentationLUTShape") == "INVERSE",
        part=part,
    )


def _looked_up(indices: Values, scan: Dataset) -> NDArray[np.uint8]:
    """Entries of 8 bits may be stored in 16."""
    colours = processing.apply_color_lut(indices, scan)[..., :3]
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
        return processing.apply_modality_lut(values.astype(np.int32), rescale)
    slope, intercept = rescale.get("RescaleSlope") or 1, rescale.get("RescaleIntercept") or 0
    if (slope, intercept) == (1, 0):
        return values
    return values.astype(np.float32) * float(slope) + float(intercept)


def _table(voi: Dataset, scan: Dataset, rescale: Dataset) -> ToLevels | None:
    """pydicom needs its entries as 16 bits, and its first value with a sign (PS3.3, C.11.2.1.1)."""
    if not (tables := voi.get("VOILUTSequence")) or not (data := tables[0].get("LUTData")):
        return None
    entries, first, bits = tables[0].LUTDescriptor
    if isinstance(data, bytes):
        order = "<" if scan.file_meta.TransferSyntaxUID.is_little_endian else ">"
        data = np.frombuffer(
            data, f"{order}u2" if len(data) >= 2 * (entries or 2**16) else "u1"
        ).tolist()
    is_signed = scan.get("PixelRepresentation") or (rescale.get("RescaleIntercept") or 0) < 0
    first -= 2**16 * bool(is_signed and first >= 2**15)
    plain, table = Dataset(), Dataset()
    table.add_new("LUTDescriptor", "US", [entries % 2**16, 0, 16])
    table.add_new("LUTData", "US", data)
    plain.VOILUTSequence, to_levels = [table], Window.of_bits(bits).apply
    return lambda values: to_levels(processing.apply_voi(values.astype(np.int32) - first, plain))


def _window(source: Dataset) -> ToLevels | None:
    # pydicom windows into the range of the stored bits, so it is told of 8.
    screen = Dataset()
    screen.PhotometricInterpretation = "MONOCHROME2"
    screen.BitsStored, screen.PixelRepresentation = 8, 0
    with suppress(KeyError, TypeError, ValueError):  # none, an empty one, or one without width
        screen.add(source["WindowCenter"])
        screen.add(source["WindowWidth"])
        screen.VOILUTFunction = source.get("VOILUTFunction") or "LINEAR"
        processing.apply_windowing(np.zeros(1), screen)
        # Far out on a sigmoid, the exponential overflows.
        windowed = np.errstate(over="ignore")(processing.apply_windowing)
        return lambda values: Window.of_bits(8).apply(windowed(values, screen))
    return None
