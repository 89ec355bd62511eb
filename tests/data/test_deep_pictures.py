import io
import logging
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import encode
from imagecodecs import png_encode
from pictures import COLOUR, GREY, SIDE, as_rgb, spread, tiff
from PIL import Image

from tppr.data.decoding import (
    LEGACY,
    Framing,
    Remarks,
    UnreadableImage,
    checked_window,
    decode,
    read_picture,
)

TWELVE, DEEP_COLOUR = spread(GREY, 0, 4095), spread(COLOUR, 0, 65535)
DARK = GREY // 5
HOUNSFIELD = spread(GREY, -1000, 3000, "i2")
# Opaque on the left, and clear on the right.
ALPHA = np.where(np.arange(SIDE) < SIDE // 2, 255, 0) * np.ones((SIDE, 1), int)
ON_WHITE = np.where(ALPHA[..., None], COLOUR, 255)


def with_corner(values, value):
    """The corner is black in the clean picture."""
    values = values.copy()
    values[0, 0] = value
    return values


def with_chunk(png, kind, data):
    chunk = struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
    return png[:33] + chunk + png[33:]


def turned_by_exif(png):
    exif = Image.Exif()
    exif[0x0112] = 6
    return with_chunk(png, b"eXIf", exif.tobytes()[6:])


SAVED = {
    **{
        f"{bits} bits in 16, {kind}": (save(spread(clean, 0, 2**bits - 1)), clean)
        for bits in (8, 10, 12, 14, 16)
        for kind, save, clean in [
            ("grey PNG", png_encode, GREY),
            ("colour PNG", png_encode, COLOUR),
            ("TIFF", tiff, GREY),
        ]
    },
    **{
        f"TIFF with {name}": (tiff(DEEP_COLOUR, **{name: value}), COLOUR)
        for name, value in {"bigtiff": True, "byteorder": ">", "tile": (16, 32)}.items()
    },
    **{
        f"{codec} TIFF": (tiff(TWELVE, compression=codec), GREY)
        for codec in ("lzw", "deflate", "zstd", "packbits", "jpeg2000")
    },
    "12-bit JPEG TIFF": (
        tiff(TWELVE, compression="jpeg", bitspersample=12, compressionargs={"level": 100}),
        GREY,
    ),
    "planar": (
        tiff(DEEP_COLOUR.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        COLOUR,
    ),
    "colour as three bands": (
        tiff(DEEP_COLOUR, photometric="minisblack", planarconfig="contig"),
        COLOUR,
    ),
    "CMYK": (
        tiff(np.dstack([65535 - DEEP_COLOUR, 0 * TWELVE]), photometric="separated"),
        COLOUR,
    ),
    "white is zero": (tiff(spread(GREY, 65535, 0), photometric="miniswhite"), GREY),
    "white is zero, 12 bits": (tiff(4095 - TWELVE, photometric="miniswhite"), GREY),
    "turned TIFF": (tiff(np.rot90(TWELVE), extratags=[(274, "H", 1, 6)]), GREY),
    "turned PNG": (turned_by_exif(png_encode(np.rot90(DEEP_COLOUR).copy())), COLOUR),
    "TIFF with alpha": (tiff(spread(np.dstack([COLOUR, ALPHA]), 0, 65535)), ON_WHITE),
    "PNG with alpha": (png_encode(spread(np.dstack([COLOUR, ALPHA]), 0, 65535)), ON_WHITE),
    "premultiplied alpha": (
        tiff(spread(np.dstack([0 * COLOUR, GREY]), 0, 1, "f4"), extrasamples=["assocalpha"]),
        255 - GREY,
    ),
    "dark, widened from 8 bits": (png_encode(DARK.astype("u2") * 257), DARK),
    "dark, with significant bits": (
        with_chunk(png_encode(spread(DARK, 0, 4095) << 4), b"sBIT", b"\x0c"),
        DARK,
    ),
    "dark, with a largest value": (
        tiff(spread(DARK, 0, 4095), extratags=[(281, "H", 1, 4095)]),
        DARK,
    ),
    "dark JPEG 2000": (imagecodecs.jpeg2k_encode(spread(DARK, 0, 4095), bitspersample=12), DARK),
    "12 bits in a PGM": (b"P5 48 48 65535\n" + TWELVE.astype(">u2").tobytes(), GREY),
    "CT": (tiff(HOUNSFIELD), GREY),
    "CT in floats": (tiff(HOUNSFIELD.astype("f4")), GREY),
    "CT with padding": (tiff(with_corner(HOUNSFIELD, -3024)), GREY),
    "CT of tissue alone": (tiff(spread(70 + DARK, -1000, 3000, "i2")), 70 + DARK),
    "signed, from zero": (tiff(spread(GREY, 0, 1023, "i2")), GREY),
    "signed 12 bits": (tiff(spread(GREY, -2048, 2047, "i2")), GREY),
    "signed 16 bits": (tiff(spread(GREY, -32768, 32767, "i2")), GREY),
    "32 bits": (tiff(spread(GREY, 0, 2**32 - 1, "u4")), GREY),
    "12 bits in 32": (tiff(TWELVE.astype("i4")), GREY),
    "floats to 1": (tiff(spread(COLOUR, 0, 1, "f4")), COLOUR),
    "dark floats": (tiff(spread(DARK, 0, 1, "f8")), DARK),
    "half floats": (tiff(spread(GREY, 0, 1, "f2")), GREY),
    "floats to 255": (tiff(COLOUR.astype("f4")), COLOUR),
    "floats around zero": (tiff(spread(GREY, -1, 1, "f4")), GREY),
    "standard scores": (tiff(spread(GREY, -2.5, 3, "f4")), GREY),
    "floats that overshoot": (tiff(with_corner(spread(GREY, 0, 1, "f4"), -0.03)), GREY),
    "not a number": (tiff(with_corner(spread(GREY, 0, 1, "f4"), np.nan)), GREY),
    "no data": (tiff(with_corner(spread(GREY, 0, 1, "f4"), -3.4e38)), GREY),
    "only NaN": (tiff(np.full((SIDE, SIDE), np.nan, "f4")), 0 * GREY),
    "an array": (TWELVE, GREY),
    "an image": (Image.fromarray(TWELVE), GREY),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("form", SAVED)
def test_a_deep_picture_gives_its_eight_bit_twin(form):
    content, clean = SAVED[form]
    assert np.abs(decode(content, SIDE).astype(int) - as_rgb(clean)).max() <= 1


def test_a_window_holds_for_every_deep_picture_and_leaves_ordinary_ones_alone():
    def grey(content):
        return decode(content, SIDE, "0:4095")[..., 0]

    assert np.array_equal(grey(png_encode(spread(DARK, 0, 4095))), DARK)
    assert np.array_equal(grey(tiff(spread(GREY, 0, 65535))), (GREY * 16.004).clip(0, 255).round())
    assert np.array_equal(grey(png_encode(GREY.copy())), GREY)


def test_the_legacy_mapping_takes_all_sixteen_bits_and_still_reads_the_new_kinds():
    assert np.array_equal(decode(png_encode(TWELVE), SIDE, LEGACY)[..., 0], (TWELVE / 257).round())
    assert np.array_equal(decode(png_encode(DEEP_COLOUR // 16), SIDE, LEGACY), DEEP_COLOUR >> 12)
    assert np.array_equal(decode(SAVED["floats to 1"][0], SIDE, LEGACY), COLOUR)


def test_a_window_has_one_spelling():
    assert checked_window(" -1000.0, 3e3") == checked_window("-1000:3000") == "-1000:3000"


@pytest.mark.parametrize("text", ["", "12", "5:5", "9:1", "0:inf", "nan:1", "1:2:3", "bone"])
def test_a_window_needs_two_rising_numbers(text):
    with pytest.raises(ValueError, match="0:4095"):
        checked_window(text)


def claiming(values, **tags):
    """A small compressed TIFF whose header says otherwise."""
    file = io.BytesIO(tiff(values, compression="deflate", tile=(16, 16)))
    with tifffile.TiffFile(file, mode="r+") as opened:
        for name, value in tags.items():
            opened.pages.first.tags[name].overwrite(value)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (tiff(TWELVE)[:-100], "cut short"),
        (tiff(TWELVE, compression="lzw")[:-100], "cut short"),
        (tiff(TWELVE)[:8], "cut short"),
        (png_encode(TWELVE)[:-100], "damaged: its pixels cannot be unpacked"),
        (tiff(TWELVE.astype("c8")), "not plain numbers"),
        (tiff(DEEP_COLOUR, photometric="cielab"), "CIELAB"),
        (claiming(DEEP_COLOUR / 2, ImageWidth=50_000, ImageLength=50_000), "178 megapixels"),
        (claiming(DEEP_COLOUR / 2, ImageWidth=9_000, ImageLength=9_000), "1 GiB"),
        (claiming(TWELVE, TileWidth=60_000, TileLength=60_000), "178 megapixels"),
        (np.zeros((3, SIDE, SIDE)), r"shape \(3, 48, 48\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_deep_picture_gives_its_reason(content, reason):
    with pytest.raises(UnreadableImage, match=reason):
        decode(content, SIDE)


def animated(kind):
    frames = [Image.fromarray(levels).convert("RGB") for levels in (GREY, 255 - GREY, DARK)]
    return encode(frames[0], kind, save_all=True, append_images=frames[1:], quality=100)


@pytest.mark.parametrize(
    ("content", "part"),
    [
        *[(animated(kind), "frame 1 of 3") for kind in ("GIF", "WEBP", "PNG", "MPO")],
        (animated("TIFF"), "page 1 of 3"),
        (tiff(np.stack([TWELVE, 0 * TWELVE])), "page 1 of 2"),
        (
            tiff(np.dstack([TWELVE] + [0 * TWELVE] * 12), planarconfig="contig"),
            "band 1 of 13",
        ),
        (tiff(TWELVE), None),
    ],
    ids=["GIF", "WebP", "PNG", "MPO", "TIFF", "deep TIFF", "bands", "one page"],
)
def test_a_file_of_several_pictures_says_which_was_used(content, part):
    picture = read_picture(content, Framing(SIDE))
    assert picture.part == part
    assert np.abs(picture.pixels.astype(int) - as_rgb(GREY)).mean() < 2


def remarks_on(window, **files):
    remarks = Remarks(window)
    for name, content in files.items():
        remarks.add(name, read_picture(content, Framing(SIDE, window)))
    return remarks


def test_pictures_read_with_different_ranges_are_named_with_the_flag_that_settles_it():
    files = {"bright": png_encode(TWELVE), "dark": png_encode(spread(DARK, 0, 4095))}
    (warning,) = remarks_on("auto", **files).warnings()
    assert "0:4095 for bright; 0:1023 for dark" in warning
    assert "--window" in warning
    assert remarks_on("0:4095", **files).warnings() == []


def test_one_guessed_range_is_stated_without_a_warning(caplog):
    with caplog.at_level(logging.INFO, "tppr"):
        remarks_on("auto", scan=png_encode(TWELVE), photo=png_encode(COLOUR)).log()
    assert [(record.levelname, "0:4095" in record.message) for record in caplog.records] == [
        ("INFO", True)
    ]


@pytest.mark.parametrize(("window", "cause"), [(LEGACY, "older mapping"), ("0:65535", "0:65535")])
def test_a_mapping_that_leaves_a_picture_blank_is_named(window, cause):
    files = {f"scan{number}": png_encode(TWELVE) for number in range(5)}
    (warning,) = remarks_on(window, **files, photo=png_encode(0 * COLOUR)).warnings()
    assert "almost blank: scan0, scan1, scan2 and 2 more." in warning
    assert cause in warning


def test_ordinary_pictures_need_none_of_the_large_libraries(tmp_path):
    for kind in ("JPEG", "PNG", "TIFF"):
        Image.fromarray(COLOUR).save(tmp_path / kind, kind)
    program = (
        "import pathlib, sys; from tppr.data.decoding import decode\n"
        "for file in pathlib.Path(sys.argv[1]).iterdir(): decode(file.read_bytes(), 8)\n"
        "print(sorted({'imagecodecs', 'pydicom', 'tifffile', 'torch'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"[]"
