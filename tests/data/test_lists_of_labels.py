"""Sources whose images have several labels, or none."""

import json
import shutil

import pytest
from helpers import noisy, write_classes
from hypothesis import given
from hypothesis import strategies as st

import tppr
from tppr.core.label_sets import combination
from tppr.data.names import ClassIndex

SETS = [["rust"], ["miner"], ["rust", "miner"], ["spot", "rust"], ["miner", "spot", "rust"], []]
COUNTS = {"rust": 4, "miner": 3, "spot": 2}


def table(header, cell):
    return "labels.csv", header + "".join(f"\n{n}.png,{cell(s)}" for n, s in enumerate(SETS))


LAYOUTS = {
    "semicolons": table("path,label", ";".join),
    "bars and spaces": table("path,label", " | ".join),
    "commas": table("path,label", lambda labels: f'"{", ".join(labels)}"'),
    "spaces": table("path,tags", " ".join),
    "Python's lists": table("path,label", lambda labels: f'"{labels}"'),
    "columns": table("path,rust,miner,spot", lambda s: ",".join(str(+(n in s)) for n in COUNTS)),
    "JSON": (
        "labels.json",
        json.dumps([{"image": f"{n}.png", "labels": labels} for n, labels in enumerate(SETS)]),
    ),
}


def written(folder, name, text):
    for number in range(len(SETS)):
        noisy((9, 9, 9), number).save(folder / f"{number}.png")
    (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_is_refused_with_advice_that_reads_it_right(layout, tmp_path):
    source = written(tmp_path, *LAYOUTS[layout])
    with pytest.raises(tppr.TpprError, match=r"several labels.*--multi-label"):
        tppr.check(source)
    (found,) = tppr.check(source, multi_label=True)
    assert (found.classes, found.training_images, found.warnings) == (COUNTS, 6, [])


@pytest.mark.parametrize("multi_label", [False, True])
def test_names_of_several_words_stay_whole(multi_label, tmp_path):
    names = ["leaf rust", "leaf miner", "healthy", "red spider mite", "rust", "healthy"]
    text = "path,label" + "".join(f"\n{n}.png,{name}" for n, name in enumerate(names))
    (found,) = tppr.check(written(tmp_path, "labels.csv", text), multi_label=multi_label)
    assert set(found.classes) == set(names)


def test_a_split_without_any_label_is_not_read_as_having_none(tmp_path):
    cells = ["a,train", "a;b,train", ",train", ",test", ",test", ",unlabelled"]
    text = "path,label,split" + "".join(f"\n{n}.png,{cell}" for n, cell in enumerate(cells))
    (found,) = tppr.check(written(tmp_path, "labels.csv", text), multi_label=True)
    assert (found.training_images, found.test_images, len(found.skipped["no label"])) == (3, 0, 3)


def test_a_photo_in_several_class_folders(tmp_path):
    site = write_classes(tmp_path / "site", {"red": 5, "blue": 4})
    shutil.copy(site / "red/000.png", site / "blue/copy.png")
    assert "without --multi-label" in tppr.check(site)[0].warnings[0]
    shutil.copy(site / "red/001.png", site / "blue/001 again.png")
    with pytest.raises(tppr.TpprError, match=r"several labels \(blue, red\).*--multi-label"):
        tppr.check(site)
    (found,) = tppr.check(site, multi_label=True)
    assert (found.classes, found.training_images, found.warnings) == ({"blue": 6, "red": 5}, 9, [])
    assert tppr.check(site, read={"several_labels": "skip"})[0].classes == {"blue": 4, "red": 3}
    assert tppr.check(site, read={"several_labels": "join"})[0].classes["blue + red"] == 2


@given(st.permutations(["Rust", "old name", "spot"]))
def test_a_combination_is_found_in_any_order_and_under_any_names(labels):
    known = combination(["spot", "rust", "miner"])
    index = ClassIndex(["spot", known], aliases={"old name": "miner"})
    assert index.find(combination(labels)) == 1
    assert index.names[index.add(combination(["OLD NAME", "RUST"]))] == combination(
        ["miner", "rust"]
    )
