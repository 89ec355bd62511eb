"""One picture, written as scanners and scientific cameras write it."""

import io

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom import uid

SIDE = 48
_blobs = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
COLOUR = np.array(Image.fromarray(_blobs).resize((SIDE, SIDE), Image.Resampling.BICUBIC))
COLOUR[0, :2] = [[0], [255]]
GREY = COLOUR[..., 1]


def spread(levels, black, white, dtype="u2"):
    """8-bit levels as values from `black` to `white`."""
    values = black + levels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else values.round()).astype(dtype)


def as_rgb(levels):
    return levels if levels.ndim == 3 else np.dstack([levels] * 3)


def tiff(values, **options):
    file = io.BytesIO()
    options.setdefault("photometric", "rgb" if values.shape[-1] in (3, 4) else "minisblack")
    tifffile.imwrite(file, values, **options)
    return file.getvalue()


def dataset(**elements):
    scan = pydicom.Dataset()
    for keyword, value in elements.items():
        setattr(scan, keyword, value)
    return scan


def dicom(values, bits=None, syntax=uid.ExplicitVRLittleEndian, compress=None, **elements):
    """`compress` makes a frame's bytes for a `syntax` that pydicom cannot write alone."""
    scan = dataset(SOPClassUID=uid.SecondaryCaptureImageStorage, SOPInstanceUID="1.2.3")
    photometric = "RGB" if values.shape[-1] == 3 else "MONOCHROME2"
    scan.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    scan.update(dataset(**elements))
    if syntax == uid.RLELossless:
        scan.compress(syntax)
    elif compress:
        scan.PixelData = pydicom.encaps.encapsulate([bytes(compress(values))])
        scan["PixelData"].VR = "OB"
    scan.file_meta.TransferSyntaxUID = syntax
    file = io.BytesIO()
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()
