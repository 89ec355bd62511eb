"""`--tiles` and `--heat-maps`, and all of inspection in an ONNX file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parts import PLACES, assert_same_sums, part, write_marked, write_parts
from PIL import Image

import tppr
from tppr.core.onnx_runtime import onnxruntime
from tppr.data.decoding.framing import tile_boxes
from tppr.nn.encoders.encoder import Encoder
from tppr.storage.model_folder import read_card, read_part, save_model

WIDE = 116, 60


def is_on(peak, corner, side=8, slack=4):
    return all(
        start - slack <= at <= start + side + slack for at, start in zip(peak, corner, strict=True)
    )


@pytest.fixture(scope="module")
def marks_model(fine, tmp_path_factory):
    folder = tmp_path_factory.mktemp("marks")
    tppr.learn(
        folder / "model", write_parts(folder / "site", dict.fromkeys(PLACES, 8)), settings=fine
    )
    return folder / "model"


@given(st.tuples(st.integers(1, 6000), st.integers(1, 6000)), st.integers(2, 16))
def test_tiles_cover_the_picture_and_overlap(size, tiles):
    boxes = np.array(tile_boxes(size, tiles))
    for axis in (0, 1):
        starts, ends = np.unique(boxes[:, axis]), np.unique(boxes[:, axis + 2])
        assert (starts[0], ends[-1]) == (0, 1)
        assert (starts[1:] < ends[:-1]).all()
        assert len(starts) == tiles if size[axis] == max(size) else len(starts) <= tiles


@pytest.mark.parametrize("good", [None, "ok"])
def test_tiles_find_a_small_mark_anywhere_and_show_it(good, fine, tmp_path):
    site, stream = write_parts(tmp_path / "site", {"ok": 12}, size=WIDE), np.random.default_rng(0)
    for seed in range(12):
        write_parts(site, {"red": 1}, seed, size=WIDE, at=stream.integers((108, 52)).tolist())
    assert tppr.learn(tmp_path / "model", site, tiles=4, good=good, settings=fine).tiles == 4
    model = tppr.load(tmp_path / "model")
    corners = [(3, 40), (100, 5), (50, 26)]
    pictures = [part(50, size=WIDE), *(part(51, "red", size=WIDE, at=at) for at in corners)]
    clean, *marked = model.predict(pictures, heat_maps=tmp_path / "maps")
    assert [found.label for found in (clean, *marked)] == ["ok", "red", "red", "red"]
    assert all(map(is_on, [found.peak for found in marked], corners))
    assert Image.open(marked[0].heat_map).size == WIDE


def test_tiles_are_remembered_exact_and_passed_a_few_at_a_time(fine, tmp_path, monkeypatch):
    site = write_parts(tmp_path / "site", {"ok": 2, "red": 2}, size=WIDE)
    tppr.learn(model := tmp_path / "model", site, tiles=16, good="ok", settings=fine)
    twin, passed, features = shutil.copytree(model, tmp_path / "twin"), [], Encoder.features
    monkeypatch.setattr(Encoder, "features", lambda *g: passed.append(len(g[1])) or features(*g))
    tppr.learn(model, more := write_parts(tmp_path / "more", {"ok": 1}, 9, size=(90, 90)))
    assert (sum(passed), max(passed) <= 40) == (1 + 16 * 16, True)
    tppr.forget(model, more)
    assert_same_sums(model, twin)
    with pytest.raises(tppr.TpprError, match="made with --tiles 16"):
        tppr.learn(model, more, tiles=4)


def test_check_advises_tiles_with_their_cost(tmp_path, tppr_command):
    (tmp_path / "big/ok").mkdir(parents=True)
    Image.effect_mandelbrot((4000, 3000), (-2, -1, 1, 1), 9).save(tmp_path / "big/ok/photo.jpg")
    out = tppr_command("check", tmp_path / "big").out
    assert ("4000 × 3000" in out, "--tiles 8" in out, "49 times" in out) == (True, True, True)
    assert tppr.check(write_parts(tmp_path / "small", {"ok": 1}))[0].advice == []


def test_a_map_lies_on_the_upright_original(marks_model, tmp_path, tppr_command):
    """The file is stored on its side, and is large enough to be decoded at a reduced size."""
    stored = part(50, "green").resize((1600, 1200)).transpose(Image.Transpose.ROTATE_90)
    (turned := Image.Exif())[274] = 6
    stored.save(tmp_path / "photo.jpg", exif=turned, quality=95)
    flags = "--heat-maps", tmp_path / "maps", "--format", "json"
    (found,) = json.loads(tppr_command("predict", marks_model, tmp_path / "photo.jpg", *flags).out)
    assert found["label"] == "green"
    assert is_on(np.divide(found["peak"], (50, 37.5)), PLACES["green"])
    laid = Image.open(found["heat_map"])
    assert (laid.format, laid.size) == ("PNG", (1024, 768))
    hot, cold = (laid.getpixel(at) for at in [np.multiply(found["peak"], 0.64).tolist(), (60, 700)])
    assert (hot[0] > 140, np.abs(np.subtract(cold, 128)).max() < 40) == (True, True)


def test_maps_change_no_answer_and_overwrite_no_image(marks_model, tmp_path):
    photos = write_parts(tmp_path / "photos", {"red": 1, "blue": 1}, first=50)
    plain = tppr.predict(marks_model, photos)
    for _ in range(2):
        found = tppr.predict(marks_model, photos, heat_maps=photos / "red")
        assert [each.score for each in found] == pytest.approx([p.score for p in plain], abs=1e-5)
        assert [Path(each.heat_map).name for each in found] == ["50.heat.png", "50-2.heat.png"]
    assert all(is_on(each.peak, PLACES[each.label]) for each in found)


def test_an_older_model_solves_its_maps_and_others_refuse(marks_model, taught_model, tmp_path):
    older, photo = shutil.copytree(marks_model, tmp_path / "older"), part(50, "blue")
    card = read_card(older)
    parts = {name: read_part(older, card, name) for name in card.sha256}
    parts["classifier"] = {k: v for k, v in parts["classifier"].items() if "inspection" not in k}
    save_model(older, card, parts)
    maps = [tppr.load(model).predict(photo, heat_maps=True)[0] for model in (older, marks_model)]
    assert maps[0] == maps[1]
    tppr.export(older, folder=tmp_path / "shipped")
    for model, message in [(tmp_path / "shipped", "export it again"), (taught_model, "'moments'")]:
        with pytest.raises(tppr.TpprError, match=message):
            tppr.load(model).predict(photo, heat_maps=True)


@pytest.mark.parametrize(
    ("precision", "purpose"),
    [("int8", {"tiles": 3, "good": "ok"}), ("fp32", {"tiles": 3}), ("int8", {"good": "ok"})],
)
def test_the_onnx_file_answers_as_predict_does(precision, purpose, fine, tmp_path):
    table = write_marked(tmp_path / "site", {"ok": 8, "red": 4, "green": 4, "red;green": 2})
    settings = fine | {"precision": precision}
    tppr.learn(model := tmp_path / "model", table, multi_label=True, settings=settings, **purpose)
    tppr.export(model, tmp_path / "model.onnx", heat_maps=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    pictures = [part(50), part(51, "red", size=(90, 32)), part(52, "red", "green")]
    inputs = {"pixel_values": tppr.prepare(pictures, metadata["preprocessing"])}
    outputs = dict(
        zip([o.name for o in session.get_outputs()], session.run(None, inputs), strict=True)
    )
    found = tppr.load(model).predict(pictures, heat_maps=True)
    names = json.loads(metadata["class_names"])
    for row, expected in enumerate(found):
        score = outputs["probabilities"][row, names.index(expected.label)]
        assert score == pytest.approx(expected.score, abs=2e-3)
        if "good" in purpose:
            assert outputs["defect_score"][row] == pytest.approx(expected.defect_score, rel=2e-3)
            assert outputs["reject"][row] == expected.reject
    assert outputs["heat"].shape == ((3, 9, 8, 8) if "tiles" in purpose else (3, 8, 8))
    if "tiles" not in purpose:
        row, column = divmod(outputs["heat"][2].argmax(), 8)
        assert found[2].peak == (4 * column + 2, 4 * row + 2)
