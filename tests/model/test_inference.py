import csv
import io
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import noisy, write_classes
from PIL import Image

import tppr
from tppr import TpprError
from tppr.core.text import from_cell, to_cell


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", {"red": 3, "green": 2, "blue": 1}, first=100)


def test_a_prediction_depends_on_its_image_alone(taught_model, photos):
    noisy((120, 120, 30), 0, side=4).save(photos / "small.png")
    noisy((120, 30, 120), 0, side=50).resize((70, 20)).save(photos / "wide.png")
    for together in tppr.predict(taught_model, photos):
        (alone,) = tppr.predict(taught_model, together.path)
        assert (alone.label, alone.score) == (
            together.label,
            pytest.approx(together.score, abs=1e-4),
        )


def test_the_three_formats_agree(tppr_command, taught_model, photos):
    def printed(style):
        return tppr_command("predict", taught_model, photos, "--top", 2, "--format", style).out

    rows = json.loads(printed("json"))
    assert [(row.pop("known"), row.pop("familiarity")) for row in rows] == [(None, None)] * 12
    assert [list(row) for row in rows] == [["path", "label", "score"]] * 12
    assert all(row["label"] == Path(row["path"]).parent.name for row in rows[::2])
    from_csv = csv.DictReader(io.StringIO(printed("CSV")))
    assert [row | {"score": float(row["score"])} for row in from_csv] == rows
    assert printed("table").splitlines()[1].split() == [
        "blue",
        f"{rows[0]['score']:.3f}",
        rows[0]["path"],
    ]


@pytest.mark.parametrize(
    "name", ["=1+1", "+cmd", "-2", "@SUM(A1)", "007", "1-2", "1E5", "3.10", "TRUE"]
)
def test_names_that_a_spreadsheet_would_rewrite_are_marked_as_text(name):
    assert to_cell(name) == f"'{name}"
    assert from_cell(to_cell(name)) == name


@pytest.mark.parametrize("name", ["cat", "7", "2024/a.jpg", "'tis", ""])
def test_other_names_are_left_alone(name):
    assert to_cell(name) == from_cell(name) == name


def test_odd_class_names_stay_text_everywhere(tppr_command, learn_settings, tmp_path):
    site = write_classes(tmp_path / "site", {"=A1, 猫": 2})
    write_classes(site, {"[bold]\x1b[2J": 2}, first=5)
    tppr.learn(tmp_path / "model", site, settings=learn_settings)
    out = tppr_command("predict", tmp_path / "model", site, "--format", "csv").out
    assert out.startswith("\ufeffpath,")
    assert '"\'=A1, 猫"' in out
    for arguments in (["info"], ["evaluate", site], ["predict", site]):
        out = tppr_command(arguments[0], tmp_path / "model", *arguments[1:]).out
        assert "[bold]\\x1b[2J" in out
        assert "\x1b" not in out


def test_unreadable_images_are_named_and_the_rest_classified(tppr_command, taught_model, photos):
    (photos / "red/cut.png").write_bytes((photos / "red/100.png").read_bytes()[:90])
    code, out, err = tppr_command("predict", taught_model, photos, "--format", "json")
    assert (code, len(json.loads(out))) == (0, 6)
    assert "cut.png" in err
    assert "Skipped 1" in err
    for path, message in [("red/cut.png", "no readable image"), ("none.png", "does not exist")]:
        code, out, err = tppr_command("predict", taught_model, photos / path)
        assert (code, out) == (1, "")
        assert message in err


def test_evaluation_by_class_with_confusions(tppr_command, taught_model, photos):
    (photos / "red/100.png").rename(photos / "green/wrong.png")
    result = json.loads(tppr_command("evaluate", taught_model, photos, "--format", "json").out)
    assert (result["accuracy"], result["images"]) == (pytest.approx(500 / 6), 6)
    two_of_three = pytest.approx(200 / 3)
    assert result["per_class"]["green"] == {
        "accuracy": two_of_three,
        "images": 3,
        "interval": pytest.approx([20.8, 93.9], abs=0.1),
        "precision": 100,
        "recall": two_of_three,
        "average_precision": None,
    }
    assert result["confusions"] == [{"label": "green", "predicted": "red", "images": 1}]
    with pytest.raises(TpprError, match="knows no class"):
        tppr.evaluate(taught_model, write_classes(photos.parent / "others", {"white": 1}))


def test_onnxruntime_gives_the_same_scores_from_the_file_alone(
    tppr_command, taught_model, photos, tmp_path
):
    noisy((120, 120, 30), 0, side=50).resize((70, 20)).save(photos / "between.png")
    noisy((120, 30, 120), 0, side=5).save(photos / "small.png")
    file = tmp_path / "out" / "model.onnx"
    file.parent.mkdir()
    assert tppr_command("export", taught_model, "--onnx", file).code == 0
    assert list(file.parent.iterdir()) == [file]
    assert b"site-packages" not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    steps, expected = metadata["preprocessing"], tppr.predict(taught_model, photos)
    size = (steps["image_size"],) * 2
    pixels = np.stack([Image.open(p.path).resize(size, Image.Resampling.BICUBIC) for p in expected])
    inputs = ((pixels / 255 - steps["mean"]) / steps["std"]).transpose(0, 3, 1, 2).astype("float32")
    for count in (1, len(inputs)):
        (scores,) = session.run(None, {"pixel_values": inputs[:count]})
        assert [metadata["class_names"][i] for i in scores.argmax(1)] == [
            p.label for p in expected[:count]
        ]
        assert scores.max(1) == pytest.approx([p.score for p in expected[:count]], abs=1e-3)
