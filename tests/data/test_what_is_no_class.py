"""Folders that are no class, pictures that are no photo, and files that cannot be unpacked."""

import re
import shlex
import struct
import zipfile
import zlib

import inflate64
import numpy as np
import pytest
from helpers import encode, noisy
from layouts import build, listed
from PIL import Image

import tppr
from tppr import TpprError
from tppr.data import trees
from tppr.data.decoding import UnreadableImage, decode, reading

CLASSES = "cat/a.jpg dog/b.jpg fox/c.jpg"


@pytest.mark.parametrize(
    "other",
    [
        *(
            f"{name}/x.jpg"
            for name in (
                "no_label",
                "Not~Labelled~yet",
                "_unsorted",
                "UNCLASSIFIED",
                "to~be~annotated",
            )
        ),
        *(
            f"{name}/x.jpg"
            for name in (
                "sin_etiqueta",
                "non~classé",
                "未分类",
                "test",
                "Validation~Set",
                "holdout",
            )
        ),
        *(
            f"{name}/cat/x.jpg"
            for name in ("#recycle", "@Recycle", "RECYCLER", "_trash", "Thumbnails", "#snapshot")
        ),
        *("cat/thumbs/a.jpg", "lost+found/x.jpg", "Recycle~Bin/x.jpg"),
    ],
)
def test_a_folder_that_is_no_class_is_left_out(other, tmp_path):
    assert listed(build(tmp_path, f"{CLASSES} {other}")) == ("cat=a dog=b fox=c", "")


def advised(source, **given):
    """What each flag that the error names makes of the source."""
    with pytest.raises(TpprError) as error:
        listed(source, **given)
    flags = re.findall(r"--read (\w+=(?:'.*?'|[^\s.]+))", str(error.value))
    return [dict([shlex.split(flag)[0].split("=")]) for flag in flags]


@pytest.mark.parametrize(
    ("files", "without", "as_a_class"),
    [
        (
            f"{CLASSES} old~copy/cat/x.jpg old~copy/dog/y.jpg",
            "cat=a dog=b fox=c",
            "cat=a dog=b fox=c old copy=x old copy=y",
        ),
        ("control/a.jpg test/b.jpg", "control=a", "control=a test=b"),
        ("good/a.jpg no~label/b.jpg", "good=a", "good=a no label=b"),
    ],
)
def test_where_two_readings_remain_each_flag_gives_its_own(files, without, as_a_class, tmp_path):
    source = build(tmp_path, files)
    assert [listed(source, **read)[0] for read in advised(source)] == [without, as_a_class]


def photo(seed):
    return encode(noisy((120, 90, 60), seed, side=48), "JPEG")


def mask(seed, kind="PNG", top=255):
    values = np.zeros((48, 48), np.uint8)
    values[8 : 16 + 8 * (seed % 4), 8 : 16 + 8 * (seed // 4)] = top
    return encode(Image.fromarray(values), kind)


def source_with(folder, second, draw=mask):
    pairs = list(enumerate([("cat", 1), ("cat", 2), ("dog", 1), ("dog", 2)]))
    photos = {f"{name}/p{number}.jpg": photo(seed) for seed, (name, number) in pairs}
    more = {second.format(name, number, seed): draw(seed) for seed, (name, number) in pairs}
    return build(folder, photos | more)


@pytest.mark.parametrize(
    ("second", "draw"),
    [
        ("{}/p{}_mask.png", mask),
        ("{}/p{}-outline.jpg", lambda seed: mask(seed, "JPEG")),
        ("{}/p{}.png", lambda seed: mask(seed, top=1)),
        ("{}/p{}.seg.png", lambda seed: mask(seed, top=0)),
        ("{}/mask_p{}.png", mask),
        ("{}/p{}_mask_1.png", mask),
        ("{}/p{}Mask.png", mask),
        ("gt/{}/p{}.png", mask),
        ("whatever/{}/p{}.bmp", lambda seed: mask(seed, "BMP")),
        ("{}/regions/p{}_a.png", mask),
    ],
)
def test_masks_are_known_by_their_content(second, draw, tmp_path):
    (found,) = tppr.check(source_with(tmp_path, second, draw))
    assert (found.classes, len(found.skipped["a mask or an outline"])) == ({"cat": 2, "dog": 2}, 4)


def test_photos_with_such_names_and_sets_of_drawings_are_taught(tmp_path):
    source = source_with(tmp_path / "faces", "{}/p{}_mask.jpg", lambda seed: photo(seed + 9))
    assert tppr.check(source)[0].classes == {"cat": 4, "dog": 4}
    names = [f"{name}/{stem}.png" for name in ("cat", "dog") for stem in ("1", "1_b", "2")]
    drawings = build(tmp_path / "drawings", {name: mask(seed) for seed, name in enumerate(names)})
    assert tppr.check(drawings)[0].classes == {"cat": 3, "dog": 3}


@pytest.mark.parametrize("name", ["p{1}", "drawn_p{1}"])
def test_drawings_that_are_numbered_like_photos_may_be_either(name, tmp_path):
    source = source_with(tmp_path, f"sketch/{name}.png")
    found = [tppr.check(source, read=read)[0].classes for read in advised(source)]
    assert found == [{"cat": 2, "dog": 2}, {"cat": 2, "dog": 2, "sketch": 2}]


def zip_of(file, method, pack, crc=zlib.crc32):
    """Of one photo. zipfile stores the packed bytes, and then its headers are edited."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("cat/a.jpg", pack(photo(0)))
    content = bytearray(file.read_bytes())
    for start in (8, content.rindex(b"PK\1\2") + 10):
        struct.pack_into("<H", content, start, method)
        struct.pack_into("<I", content, start + 6, crc(photo(0)))
        struct.pack_into("<I", content, start + 14, len(photo(0)))
    file.write_bytes(content)
    return file


def test_only_what_is_damaged_is_called_so(tmp_path, monkeypatch):
    def deflate64(content):
        return (deflater := inflate64.Deflater()).deflate(content) + deflater.flush()

    assert tppr.check(zip_of(tmp_path / "a.zip", 9, deflate64))[0].classes == {"cat": 1}
    with pytest.raises(TpprError, match="damaged"):
        tppr.check(zip_of(tmp_path / "b.zip", 9, deflate64, crc=len))
    with pytest.raises(TpprError, match=r"kind of compression.*Unpack it"):
        tppr.check(zip_of(tmp_path / "c.zip", 98, bytes))

    tiff = encode(noisy((9, 9, 9), 0), "TIFF")
    odd = tiff.replace(struct.pack("<HHIH", 259, 3, 1, 1), struct.pack("<HHIH", 259, 3, 1, 34661))
    with pytest.raises(UnreadableImage, match=r"^TIFF compressed as JBIG"):
        decode(odd, 8)
    monkeypatch.setattr(reading, "to_rgb", lambda *_: bytearray(2**60))
    with pytest.raises(UnreadableImage, match=r"^too large for the memory"):
        decode(tiff, 8)


@pytest.mark.parametrize("kind", ["folder", "zip", "tar", "tar.gz"])
def test_a_stray_file_over_the_limit_is_skipped(kind, tmp_path, monkeypatch):
    source = build(
        tmp_path, {"cat/a.jpg": photo(0), "cat/film": bytes(10**5), "dog/b.jpg": photo(1)}, kind
    )
    monkeypatch.setattr(trees.check_size, "__defaults__", (10**4,))
    monkeypatch.setattr("tppr.data.archives.MAX_FILE_BYTES", 10**4)
    (found,) = tppr.check(source)
    assert (found.classes, list(found.skipped)) == ({"cat": 1, "dog": 1}, ["too large"])
