import gc
import sys
import tarfile
import zipfile
from itertools import count
from types import FunctionType, ModuleType

import pytest
from layouts import build, listed, notes_on

from tppr import TpprError
from tppr.data import archives
from tppr.data.sources import open_source

SPLIT = ("cat=a dog=b", "cat=c")
UNSPLIT = ("cat=a dog=b", "")


def split_as(train, test):
    return f"{train}/cat/a.jpg {train}/dog/b.jpg {test}/cat/c.jpg"


@pytest.mark.parametrize("kind", ["folder", "zip"])
@pytest.mark.parametrize(
    "files",
    [
        split_as("training_set", "test_set"),
        split_as("Train~Data", "Test~Data"),
        split_as("TrainingImages", "ValidationImages"),
        split_as("trainset", "testset"),
        split_as("train2017", "val2017"),
        split_as("1_TRAIN", "2_EVAL"),
        split_as("trainval", "dev"),
        split_as("train", "hold-out"),
        split_as("训练集", "测试集"),
        split_as("seg_train/seg_train", "seg_test/seg_test") + " seg_pred/seg_pred/x.jpg",
        split_as("pets_train", "pets_test") + " previews/x.jpg",
        split_as("train/images", "test/images") + " train/annotations/a.xml",
        split_as("train/images", "test/images") + " train/masks/cat/a.png",
        split_as("images/train", "images/val") + " labels/train/cat/a.png",
        split_as("one/two/train", "one/two/test"),
        split_as("train/train", "train/val") + " test/x.jpg",
        split_as("train", "test") + " val/dog/x.jpg",
        split_as("train", "valid") + " test/unknown/x.jpg",
        split_as("train", "valid") + " test/test/x.jpg",
        split_as("photos", "holdout"),
        "cat/a.jpg dog/b.jpg test/cat/c.jpg",
        "cat/train/a.jpg dog/train/b.jpg cat/test/c.jpg",
    ],
)
def test_a_held_out_split_is_found_under_its_usual_names(tmp_path, files, kind):
    assert listed(build(tmp_path, files, kind)) == SPLIT


@pytest.mark.parametrize(
    "files",
    [
        "cat/a.jpg dog/b.jpg Unlabeled/x.jpg",
        "images/cat/a.jpg images/dog/b.jpg annotations/trimaps/a.png",
        "cat/images/a.jpg cat/masks/a.png dog/images/b.jpg dog/masks/b.png",
        "train/cat/a.jpg train/dog/b.jpg test/x.jpg",
        "train/cat/a.jpg train/dog/b.jpg samples/x.jpg",
    ],
)
def test_images_without_a_class_are_left_out_and_named(tmp_path, files):
    assert listed(build(tmp_path, files)) == UNSPLIT
    left_out = [name for names in notes_on(tmp_path).left_out.values() for name in names]
    assert len(left_out) == len(files.split()) - 2


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("bus/a.jpg train/b.jpg", "bus=a train=b"),
        ("bus/a.jpg test/b.jpg train/c.jpg", "bus=a test=b train=c"),
        ("bus/a.jpg train/b.jpg train/old/c.jpg", "bus=a train=b train=c"),
        ("images/a.jpg text/b.jpg", "images=a text=b"),
        ("gloves/a.jpg masks/b.jpg", "gloves=a masks=b"),
        ("invalid/a.jpg valid/b.jpg", "invalid=a valid=b"),
        ("good/a.jpg no~label/b.jpg torn~label/c.jpg", "good=a no label=b torn label=c"),
        ("glass/a.jpg paper/b.jpg trash/c.jpg", "glass=a paper=b trash=c"),
        ("bus/1/a.jpg freight~train/2/b.jpg test~car/3/c.jpg", "bus=a freight train=b test car=c"),
        ("train/images/a.jpg train/test/b.jpg train/train/c.jpg", "images=a test=b train=c"),
        ("train/a.jpg", "train=a"),
        ("images/cat/a.jpg", "cat=a"),
    ],
)
def test_a_class_may_have_the_name_of_a_split_or_a_wrapper(tmp_path, files, expected):
    assert listed(build(tmp_path, files)) == (expected, "")


@pytest.mark.parametrize(
    ("files", "level", "expected"),
    [
        ("train/a.jpg test/b.jpg", 1, ("test=b train=a", "")),
        ("images/a.jpg labels/a.txt", 1, ("images=a", "")),
        ("bus/2024/a.jpg train/2024/b.jpg", 1, ("bus=a train=b", "")),
        ("pets/cat/a.jpg pets/dog/b.jpg", 2, UNSPLIT),
        ("pets/cat/a.jpg pets/dog/b.jpg", 1, ("pets=a pets=b", "")),
        ("fold_1/cat/a.jpg fold_2/dog/b.jpg", 2, UNSPLIT),
        ("train/pets/cat/a.jpg train/pets/dog/b.jpg test/pets/cat/c.jpg", 3, SPLIT),
        ("x/train/cat/a.jpg y/train/dog/b.jpg x/test/cat/c.jpg", 3, SPLIT),
        ("x/train/cat/a.jpg y/train/dog/b.jpg x/test/cat/c.jpg", 1, ("x=a y=b", "x=c")),
        ("x/cat/a.jpg y/dog/b.jpg test/cat/c.jpg", 2, SPLIT),
    ],
)
def test_an_ambiguous_layout_names_the_flag_that_settles_it(tmp_path, files, level, expected):
    with pytest.raises(TpprError, match=f"class_level={level}"):
        listed(build(tmp_path, files))
    assert listed(tmp_path, class_level=level) == expected


def test_the_test_split_can_be_chosen(tmp_path):
    build(tmp_path, split_as("train", "val") + " test/dog/d.jpg")
    assert notes_on(tmp_path).unused_splits == {"val": 1}
    assert listed(tmp_path, test_split="VAL") == SPLIT
    with pytest.raises(TpprError, match=r"no labelled split 'dev'\. It holds out test, val"):
        listed(tmp_path, test_split="dev")


def test_a_fold_can_be_held_out(tmp_path):
    build(tmp_path, "fold1/cat/a.jpg fold2/dog/b.jpg fold3/cat/c.jpg")
    assert listed(tmp_path, class_level=2, test_split="fold3") == SPLIT


def test_classes_that_hold_the_same_folders_are_remarked_on(tmp_path):
    build(tmp_path, "north/cat/a.jpg north/dog/b.jpg south/cat/c.jpg south/dog/d.jpg")
    assert "class_level=2" in notes_on(tmp_path).warnings[0]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        ({"level": 1}, "no key 'level'. It takes class_level"),
        ({"class_level": "top"}, "class_level should be a valid integer"),
        ({"encoding": "windows"}, "such as cp1252"),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, read, message):
    with pytest.raises(TpprError, match=message):
        listed(tmp_path, **read)


@pytest.mark.parametrize("kind", ["folder", "zip", "tar", "tar.gz", "tar.bz2", "tar.xz"])
def test_every_container_gives_one_order_and_reads_in_any(tmp_path, kind):
    source = build(tmp_path, "a-b/1.jpg a/z.jpg a/k/2.jpg a/k.jpg a/.hidden.jpg", kind)
    assert listed(source) == ("a=2 a=k a=z a-b=1", "")
    with open_source(str(source)) as found:
        assert [entry.read() for entry in found.train[::-2]] == [b"a-b/1.jpg", b"a/k.jpg"]


def test_a_folder_of_archives_says_to_give_one(tmp_path):
    build(tmp_path, "cat/a.jpg", "tar.gz")
    with pytest.raises(TpprError, match=r"Give an archive itself.*set\.tar\.gz"):
        listed(tmp_path)


def test_a_tar_reaches_nothing_outside_itself(tmp_path):
    build(tmp_path, "private.jpg")
    source = build(tmp_path / "inner", "cat/a.jpg ../escaped.jpg", "tar")
    with tarfile.open(source, "a") as archive:
        for name, kind, target in [
            ("cat/hard.jpg", tarfile.LNKTYPE, "./cat/a.jpg"),
            ("cat/out.jpg", tarfile.SYMTYPE, str(tmp_path / "private.jpg")),
            ("cat/soft.jpg", tarfile.SYMTYPE, "a.jpg"),
        ]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            archive.addfile(member)
    assert listed(source) == ("cat=a cat=a cat=? cat=a", "")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "private.jpg", "set.tar"]


def test_the_limits_hold_for_a_tar(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", 10)
    with pytest.raises(TpprError, match="the limit is"):
        listed(build(tmp_path, "cat/a.jpg cat/b.jpg", "tar.gz"))


def zip_without_utf8_flag(path, name, encoding):
    stand_in = "x" * len(name.encode(encoding))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(stand_in, "a")
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), name.encode(encoding)))
    return path


def test_names_in_a_zip_from_windows_or_macos(tmp_path):
    path = tmp_path / "set.zip"
    assert listed(zip_without_utf8_flag(path, "cat\\café.jpg", "cp850")) == ("cat=a", "")
    assert listed(zip_without_utf8_flag(path, "Müll/a.jpg", "utf-8")) == ("Müll=a", "")
    with pytest.raises(TpprError, match="encoding=cp850 if 'Müll' is right"):
        listed(zip_without_utf8_flag(path, "Müll/a.jpg", "cp850"))
    assert listed(zip_without_utf8_flag(path, "кот/a.jpg", "cp866"), encoding="cp866")[0] == "кот=a"


def bytes_held_by(root):
    """By all that it refers to, short of classes, modules and the globals of functions."""
    seen, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType):
            seen[id(item)] = item
            is_function = isinstance(item, FunctionType)
            waiting += item.__closure__ or () if is_function else gc.get_referents(item)
            waiting += item if type(item) is dict else ()  # the collector skips keys that are text
    return sum(map(sys.getsizeof, seen.values()))


def cost_of_listing(source):
    """The calls that it makes in this thread, and the bytes that the catalogue keeps."""
    calls = count()
    sys.setprofile(lambda _frame, event, _result: event.endswith("call") and next(calls))
    try:
        with open_source(str(source)) as found:
            sys.setprofile(None)
            return next(calls), bytes_held_by(found)
    finally:
        sys.setprofile(None)


# zipfile keeps a record of its own for each member.
@pytest.mark.parametrize(("kind", "most_bytes"), [("folder", 150), ("tar.gz", 300), ("zip", 900)])
def test_each_file_adds_the_same_small_cost_to_a_listing(tmp_path, kind, most_bytes):
    def cost(files):
        names = {f"class-{n // 10:03}/image-{n:06}.jpg": b"" for n in range(files)}
        return cost_of_listing(build(tmp_path / str(files), names, kind))

    cost(20)  # the first listing also imports, and compiles patterns
    (few_calls, few_bytes), (many_calls, many_bytes) = cost(200), cost(1000)
    assert many_calls < 5.5 * few_calls
    assert 50 < (many_bytes - few_bytes) / 800 < most_bytes
