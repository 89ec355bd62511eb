import struct
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pictures import COLOUR, GREY, SIDE, as_rgb, dataset, dicom, spread
from pydicom import pixels, uid

from tppr.data.decoding import Framing, UnreadableImage, decode, read_picture, reading

TWELVE, DARK = spread(GREY, 0, 4095), GREY // 5
# Stored as 600 to 1620, which is -424 to 596 after the rescale: just what the window spans.
STORED = spread(GREY, 600, 1620)
RESCALE = {"RescaleSlope": 1, "RescaleIntercept": -1024}
WINDOW = {"WindowCenter": 86.5, "WindowWidth": 1021}
SIGNED = spread(GREY, -424, 596, "i2")
RISING = np.linspace(0, 4095, 1021)
lossless_jpeg = partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)


def table(entries, first, bits):
    item = dataset()
    item.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    item.add_new("LUTData", "US", entries.round().astype(int).tolist())
    return [item]


def packed_table(first=600):
    """Entries of 8 bits, two to a word."""
    (item,) = table(np.zeros(1022), first, 8)
    item.add_new("LUTData", "OW", np.linspace(0, 255.25, 1022).round().astype("u1").tobytes())
    return [item]


def palette():
    descriptor = [256, 0, 16]
    rising = (np.arange(256) * 257).astype("<u2")
    tables = {"Red": rising, "Green": rising[::-1], "Blue": 0 * rising}
    return {
        f"{colour}PaletteColorLookupTable{part}": value
        for colour, entries in tables.items()
        for part, value in [("Descriptor", descriptor), ("Data", entries.tobytes())]
    }


def without_header(content):
    (meta_length,) = struct.unpack_from("<I", content, 140)
    return content[144 + meta_length :]


SAVED = {
    "rescale and window": (dicom(STORED, 12, **RESCALE, **WINDOW), GREY),
    "signed": (dicom(SIGNED, **WINDOW), GREY),
    "several windows": (dicom(SIGNED, WindowCenter=[86.5, 40], WindowWidth=[1021, 80]), GREY),
    "sigmoid": (
        dicom(SIGNED, **WINDOW, VOILUTFunction="SIGMOID"),
        255 / (1 + np.exp(-4 * (SIGNED - 86.5) / 1021)),
    ),
    "inverted": (dicom(SIGNED, **WINDOW, PhotometricInterpretation="MONOCHROME1"), 255 - GREY),
    "inverted, said twice": (
        dicom(TWELVE, 12, PhotometricInterpretation="MONOCHROME1", PresentationLUTShape="INVERSE"),
        255 - GREY,
    ),
    "dark, no window": (dicom(spread(DARK, 0, 4095), 12), DARK),
    "no window, rescaled": (dicom(TWELVE, 12, RescaleSlope=2.5, RescaleIntercept=-7), GREY),
    "no window, 12 bits said to be 16": (dicom(TWELVE), GREY),
    "no window, CT": (dicom(spread(DARK, 24, 4024), Modality="CT", **RESCALE), DARK),
    "empty window": (dicom(TWELVE, 12, WindowCenter=None, WindowWidth=None), GREY),
    "window without width": (dicom(TWELVE, 12, WindowCenter=0, WindowWidth=0), GREY),
    **{
        f"VOI table of {bits} bits": (
            dicom(STORED, 12, VOILUTSequence=table(np.linspace(0, 2**bits - 1, 1021), 600, bits)),
            GREY,
        )
        for bits in (8, 12)
    },
    "modality table": (
        dicom(
            STORED,
            12,
            ModalityLUTSequence=table(np.arange(1021), 600, 16),
            WindowCenter=510.5,
            WindowWidth=1021,
        ),
        GREY,
    ),
    "enhanced": (
        dicom(
            STORED,
            12,
            SharedFunctionalGroupsSequence=[
                dataset(PixelValueTransformationSequence=[dataset(**RESCALE)])
            ],
            PerFrameFunctionalGroupsSequence=[dataset(FrameVOILUTSequence=[dataset(**WINDOW)])],
        ),
        GREY,
    ),
    "enhanced, with a VOI table": (
        dicom(
            STORED,
            12,
            SharedFunctionalGroupsSequence=[
                dataset(FrameVOILUTSequence=[dataset(VOILUTSequence=table(RISING, 600, 12))])
            ],
        ),
        GREY,
    ),
    "VOI table from below zero": (
        dicom(STORED, 12, **RESCALE, VOILUTSequence=table(RISING, 2**16 - 424, 12)),
        GREY,
    ),
    "VOI table in bytes": (dicom(STORED, 12, VOILUTSequence=packed_table()), GREY),
    **{
        f"8 bits in 16, {syntax.name}": (
            dicom(GREY.astype("u2"), 8, syntax, lambda v, e=encode: e(v.astype("u1"))),
            GREY,
        )
        for syntax, encode in [
            (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
            (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True)),
        ]
    },
    "8 bits": (dicom(DARK), DARK),
    "colour": (dicom(COLOUR), COLOUR),
    "palette": (
        dicom(GREY, PhotometricInterpretation="PALETTE COLOR", **palette()),
        np.dstack([GREY, 255 - GREY, 0 * GREY]),
    ),
    "no header": (without_header(dicom(TWELVE, 12, uid.ImplicitVRLittleEndian)), GREY),
    "deflated": (dicom(TWELVE, 12, uid.DeflatedExplicitVRLittleEndian), GREY),
    "RLE": (dicom(TWELVE, 12, uid.RLELossless), GREY),
    "lossless JPEG": (dicom(TWELVE, 12, uid.JPEGLosslessSV1, lossless_jpeg), GREY),
    "signed lossless JPEG": (
        dicom(
            SIGNED,
            12,
            uid.JPEGLosslessSV1,
            lambda values: lossless_jpeg(values.view("u2") & 4095),
            **WINDOW,
        ),
        GREY,
    ),
    "12-bit JPEG": (
        dicom(
            TWELVE,
            12,
            uid.JPEGExtended12Bit,
            partial(imagecodecs.jpeg8_encode, level=100, bitspersample=12),
        ),
        GREY,
    ),
    "JPEG-LS": (dicom(COLOUR, 8, uid.JPEGLSLossless, imagecodecs.jpegls_encode), COLOUR),
    "JPEG 2000": (
        dicom(SIGNED, 16, uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode, **WINDOW),
        GREY,
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_scan_is_shown_as_its_file_asks(form):
    content, clean = SAVED[form]
    assert np.abs(decode(content, SIDE).astype(int) - as_rgb(clean)).max() <= 1


def test_a_colour_jpeg_inside_is_turned_to_rgb():
    jpeg = partial(imagecodecs.jpeg8_encode, level=100, subsampling="444")
    content = dicom(COLOUR, 8, uid.JPEGBaseline8Bit, jpeg, PhotometricInterpretation="YBR_FULL")
    assert np.abs(decode(content, SIDE).astype(int) - COLOUR).mean() < 1


def test_a_given_window_replaces_the_files_own_in_rescaled_units():
    content = dicom(STORED, 12, **RESCALE, WindowCenter=40, WindowWidth=80)
    assert np.array_equal(decode(content, SIDE, "-424:596"), as_rgb(GREY))


def test_the_first_of_several_frames_is_used_and_named():
    picture = read_picture(dicom(np.stack([TWELVE, 0 * TWELVE]), 12), Framing(SIDE))
    assert picture.part == "frame 1 of 2"
    assert np.array_equal(picture.pixels, as_rgb(GREY))


def half_of(compress):
    return lambda values: compress(values)[: values.size // 2]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (dicom(TWELVE)[:-100], "damaged"),
        (dicom(TWELVE)[:400], "without a picture"),
        (dicom(TWELVE, 12, uid.JPEGLosslessSV1, half_of(lossless_jpeg)), "cut short"),
        (dicom(TWELVE, 12, uid.JPEGLosslessSV1, lossless_jpeg, Rows=8), "damaged"),
        (dicom(TWELVE, 12, uid.MPEG2MPML, bytes), "save it uncompressed"),
        (dicom(TWELVE, Rows=60_000, Columns=60_000), "178 megapixels"),
    ],
    ids=["cut", "no pixels", "cut frame", "other size", "video", "huge"],
)
def test_an_unreadable_scan_gives_its_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content, SIDE)


def test_a_deflated_file_is_measured_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr("tppr.data.decoding.picture.MAX_UNPACKED_BYTES", 100_000)
    syntax = uid.DeflatedExplicitVRLittleEndian
    with pytest.raises(UnreadableImage, match="when unpacked"):
        decode(dicom(TWELVE, 12, syntax, EncapsulatedDocument=bytes(200_000)), SIDE)


def test_without_pydicom_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(reading, "find_spec", lambda _: None)
    with pytest.raises(UnreadableImage, match=r"\.\[dicom\]"):
        decode(dicom(TWELVE), SIDE)


@pytest.mark.filterwarnings("ignore")
def test_pydicom_s_own_samples_look_as_it_shows_them():
    """Those that come with it, and that it can decode here."""
    compared = 0
    for file in sorted((Path(pydicom.__file__).parent / "data/test_files").glob("*.dcm")):
        try:
            scan = pydicom.dcmread(file)
            values = pixels.pixel_array(scan, index=0)
        except Exception:
            continue
        if scan.PhotometricInterpretation == "PALETTE COLOR":
            values = pixels.apply_color_lut(values, scan)
        elif values.ndim == 2:
            values = pixels.apply_voi_lut(pixels.apply_modality_lut(values, scan), scan)
            values = -1.0 * values if scan.PhotometricInterpretation == "MONOCHROME1" else values
        picture = reading._read(file.read_bytes(), Framing(SIDE))
        if picture.extent:  # it states no range, and a usual one may leave it few levels
            picture = reading._read(file.read_bytes(), Framing(SIDE, str(picture.extent[1])))
        ours = np.asarray(picture.image)
        ours = ours if values.ndim == 3 else ours[..., 0]
        if np.ptp(values):
            assert np.corrcoef(ours.ravel(), values.ravel())[0, 1] > 0.99, file.name
            compared += 1
    assert compared > 30
