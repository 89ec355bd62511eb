"""The first frame of a DICOM file, by pydicom."""

import io
import zlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from tppr.data.decoding import jpeg2000
from tppr.data.decoding.limits import MAX_UNPACKED_BYTES, check_size
from tppr.data.decoding.picture import UnreadableImage, first_of
from tppr.data.decoding.samples import Samples
from tppr.data.decoding.windows import Values

if TYPE_CHECKING:
    from pydicom import Dataset

_PREAMBLE = 128
# Older files have no preamble, and open with one of the first elements of group 2 or 8.
_FIRST_ELEMENTS = (b"\2\0\0\0UL", b"\x08\0\0\0", b"\x08\0\5\0", b"\x08\0\x08\0", b"\x08\0\x16\0")
_PIXEL_ELEMENTS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def is_dicom(content: bytes) -> bool:
    return content.startswith(b"DICM", _PREAMBLE) or content.startswith(_FIRST_ELEMENTS)


def read(content: bytes) -> Samples:
    if not find_spec("pydicom"):
        raise UnreadableImage("DICOM needs its extra. In tppr's folder: pip install '.[dicom]'")
    from tppr.data.decoding.dicom_display import as_displayed

    scan = _parse(content)
    pixels = scan.Rows * scan.Columns
    check_size(pixels, pixels * scan.SamplesPerPixel * scan.BitsAllocated // 8)
    return as_displayed(_first_frame(scan), scan, first_of(_count_frames(scan), "frame"))


def _parse(content: bytes) -> "Dataset":
    from pydicom import dcmread, uid

    _check_inflated_size(content)
    scan = dcmread(io.BytesIO(content), force=True)
    if "Rows" not in scan or not any(element in scan for element in _PIXEL_ELEMENTS):
        raise UnreadableImage("DICOM without a picture: a report, an index, or cut short")
    if "TransferSyntaxUID" not in scan.file_meta:
        scan.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return scan


def _check_inflated_size(content: bytes) -> None:
    """pydicom inflates a deflated file whole, without a limit."""
    from pydicom import filereader, uid

    file = io.BytesIO(content)
    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while size <= MAX_UNPACKED_BYTES and (piece := file.read(2**14)):
            size += len(inflater.decompress(piece))
        check_size(0, size)


def _count_frames(scan: "Dataset") -> int:
    count = str(scan.get("NumberOfFrames")).strip()
    return max(int(count), 1) if count.isdigit() else 1


def _first_frame(scan: "Dataset") -> Values:
    """Grey as (height, width), and colour as RGB."""
    from pydicom import uid
    from pydicom.pixels.processing import convert_color_space
    from pydicom.pixels.utils import pixel_array

    syntax = scan.file_meta.TransferSyntaxUID
    if syntax in (uid.JPEGBaseline8Bit, uid.RLELossless, *uid.UncompressedTransferSyntaxes):
        scan.add_new("NumberOfFrames", "IS", _count_frames(scan))  # it may be empty, or text
        return pixel_array(scan, index=0)
    values = _decompressed(scan)
    if scan.PhotometricInterpretation == "YBR_FULL" and syntax != uid.JPEGExtended12Bit:
        return convert_color_space(values, "YBR_FULL", "RGB")
    if scan.PixelRepresentation:  # JPEG knows no sign, so it lies in the highest stored bit
        spare = max(8 * values.itemsize - scan.BitsStored, 0)
        return values.view(f"i{values.itemsize}") << spare >> spare
    return values


def _decompressed(scan: "Dataset") -> Values:
    """By imagecodecs, since pydicom would need a further package for each of these."""
    import imagecodecs
    from pydicom import encaps, uid

    syntax = scan.file_meta.TransferSyntaxUID
    jpeg = syntax in uid.JPEGTransferSyntaxes
    if not (jpeg or syntax in uid.JPEGLSTransferSyntaxes + uid.JPEG2000TransferSyntaxes):
        raise UnreadableImage(f"DICOM compressed as '{syntax.name}'; save it uncompressed")
    frame = encaps.get_frame(scan.PixelData, 0, number_of_frames=_count_frames(scan))
    if syntax in uid.JPEG2000TransferSyntaxes:
        return jpeg2000.values_of(frame)
    # A frame that claims another size than its file is refused before it is decoded.
    channels = (scan.SamplesPerPixel,) if scan.SamplesPerPixel > 1 else ()
    out = np.empty((scan.Rows, scan.Columns, *channels), f"u{scan.BitsAllocated // 8}")
    if not jpeg:
        return imagecodecs.jpegls_decode(frame, out=out)
    if b"\xff\xd9" not in frame[-16:]:  # libjpeg would make up the rest
        raise UnreadableImage("damaged: the file is cut short")
    as_stored = "RGB" if channels and syntax != uid.JPEGExtended12Bit else None
    return imagecodecs.jpeg8_decode(frame, colorspace=as_stored, outcolorspace=as_stored, out=out)
