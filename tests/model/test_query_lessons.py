"""`learn --method tppr`: the default model, and query prompts beside it."""

import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_alike, counts, files_of, stop_at_write
from hosts import write_digits
from parts import PLACES, write_marked, write_parts

import tppr
from tppr.config.lessons import lesson_config
from tppr.core.onnx_runtime import onnxruntime
from tppr.model.inference.predictor import Predictor
from tppr.model.lessons.local_sites import LocalSites
from tppr.storage.model_folder import read_card, read_part

TPPR = {"method": "tppr"}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    root = tmp_path_factory.mktemp("digits")
    write_digits(root / "first", dict.fromkeys([3, 5, 8], 20), 0)
    write_digits(root / "second", dict.fromkeys([8, 9], 20), 20)
    write_digits(root / "new", dict.fromkeys([3, 5, 8, 9], 8), 60)
    return root


@pytest.fixture(scope="module")
def taught(digits, fine):
    for name, settings in {"default": fine, "tppr": fine | TPPR}.items():
        for lesson in ("first", "second"):
            tppr.learn(digits / name, digits / lesson, settings=settings)
    return digits / "tppr"


def judge(monkeypatch, *leads):
    """The held-out images put the prompts so far ahead in each lesson."""
    calibrate, correct = LocalSites.calibrate, (n for lead in leads for n in (lead, 0))
    monkeypatch.setattr(
        LocalSites,
        "calibrate",
        lambda *given: replace(calibrate(*given), correct=torch.tensor(next(correct))),
    )


def reads_prompts(model):
    predictor = Predictor(model, None, "cpu")
    return bool(predictor.classifier.weight[:, -predictor.inspector().sight.queried_width :].any())


@pytest.mark.parametrize("preset", ["fast", "default", "best"])
def test_it_has_the_default_s_presets(preset):
    (ours, name), (default, _) = (lesson_config(None, {"preset": preset} | m) for m in (TPPR, {}))
    assert (name, ours.recipe) == (preset, "queries")
    assert ours.general == default.general.model_copy(update=TPPR)
    assert ours.method.totals == default.method.totals


def test_another_recipe_keeps_its_own_encoder_and_takes_no_preset():
    config, preset = lesson_config(None, TPPR | {"recipe": "Standard"})
    assert (preset, config.general.image_size, config.general.precision) == (None, 112, "auto")
    with pytest.raises(tppr.TpprError, match=r"is for totals and tppr \(queries\).*tppr \(totals"):
        lesson_config(None, TPPR | {"recipe": "totals", "preset": "fast"})


def test_the_lesson_says_what_is_sent_and_what_the_check_found(digits, fine, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "tppr"):
        tppr.learn(tmp_path / "model", digits / "first", settings=fine | TPPR)
    assert "Sites send sums of their features by class" in caplog.text
    assert "Of 6 held-out images" in caplog.text
    assert set(counts(tmp_path / "model").values()) == {20}  # those are taught in the end


def test_behind_on_held_out_images_it_is_the_default_until_it_catches_up(
    digits, taught, fine, tmp_path, monkeypatch
):
    model, new = tmp_path / "model", digits / "new"
    judge(monkeypatch, -2, 1, 1)
    for lesson in ("first", "second"):
        tppr.learn(model, digits / lesson, settings=fine | TPPR)
        assert not reads_prompts(model)
    found, expected = tppr.predict(model, new), tppr.predict(digits / "default", new)
    assert [answer.label for answer in found] == [answer.label for answer in expected]
    assert [a.score for a in found] == pytest.approx([a.score for a in expected], abs=0.02)
    tppr.merge(model, ["digit 3"], "digit 5")
    assert not reads_prompts(model)
    tppr.learn(model, new)
    assert reads_prompts(model)


def test_every_lesson_trains_the_prompts(taught):
    card = read_card(taught)
    first, second = (read_part(taught, c, "classifier")["queries.3"] for c in (card.previous, card))
    assert first.any()
    assert not torch.equal(first, second)


def test_what_cannot_be_exact_is_refused_with_the_reason(taught, digits, fine, tppr_command):
    (digits / "names.txt").write_text("digit 3")
    new = (
        "learn",
        digits / "no",
        "--site",
        digits / "new",
        "--method=tppr",
        "--backbone",
        fine["backbone"],
    )
    before = files_of(taught)
    for command, message in [
        (["forget", taught, digits / "first"], "its prompts were trained on them"),
        (["learn", taught, "--site", digits / "first", "--relabel"], "prompts were trained"),
        (["learn", taught, "--site", digits / "new", "--set", "recipe=totals"], "recipe = queries"),
        ([*new, "--tiles", 2], "has no --tiles"),
        ([*new, "--epsilon", 8, "--class-names", digits / "names.txt"], "no privacy budget"),
    ]:
        code, _, err = tppr_command(*command)
        assert (code, message in err) == (1, True), err
    assert files_of(taught) == before


def test_a_lesson_follows_a_dropped_class(taught, digits, tmp_path):
    model = shutil.copytree(taught, tmp_path / "model")
    tppr.drop(model, "digit 5")
    tppr.learn(model, write_digits(tmp_path / "more", {0: 12, 3: 8}, 80))
    assert counts(model) == {"digit 3": 28, "digit 8": 40, "digit 9": 20, "digit 0": 12}
    assert tppr.evaluate(model, tmp_path / "more").accuracy > 90


def test_it_tells_the_unknown_and_has_the_tables_by_site(taught, digits):
    assert np.mean([answer.known for answer in tppr.predict(taught, digits / "new")]) > 0.7
    assert not tppr.load(taught).predict(np.full((8, 8, 3), (255, 0, 0), np.uint8))[0].known
    assert read_card(taught).sites.keys() == {"first", "second"}
    found = tppr.evaluate(taught, f"first={digits / 'new'}", alone=f"first={digits / 'first'}")
    assert 0 < found.per_site["first"].accuracy_alone <= 75  # it has never seen a 9


def test_it_has_heat_maps_a_good_class_and_several_labels(fine, tmp_path):
    table = write_marked(tmp_path / "site", {"ok": 12, "red": 8, "blue": 8, "red;blue": 8})
    tppr.learn(tmp_path / "model", table, multi_label=True, good="ok", settings=fine | TPPR)
    new = write_parts(tmp_path / "new", {"blue": 1, "ok": 1}, first=50)
    blue, good = tppr.predict(tmp_path / "model", new, heat_maps=tmp_path / "maps")
    assert (blue.labels, blue.reject, good.reject) == (["blue"], True, False)
    assert np.abs(np.subtract(blue.peak, PLACES["blue"]) - 4).max() <= 8


def test_a_first_lesson_of_one_class_has_nothing_to_train_on(fine, tmp_path):
    for name in ("red", "blue"):
        site = write_parts(tmp_path / name, {name: 6})
        tppr.learn(tmp_path / "model", site, settings=fine | TPPR)
    new = write_parts(tmp_path / "new", {"red": 3, "blue": 3}, first=50)
    assert tppr.evaluate(tmp_path / "model", new).accuracy == 100


def test_its_exports_answer_as_it_does(taught, digits, tmp_path):
    tppr.export(taught, tmp_path / "m.onnx", folder=tmp_path / "lean", heat_maps=True)
    assert_alike(tmp_path / "lean", taught, digits / "new")
    session, files = (
        onnxruntime.InferenceSession(tmp_path / "m.onnx"),
        sorted(digits.glob("new/*/*")),
    )
    pixels = tppr.prepare(files, session.get_modelmeta().custom_metadata_map["preprocessing"])
    scores, familiarity = session.run(["probabilities", "familiarity"], {"pixel_values": pixels})
    expected = tppr.predict(taught, files)
    assert scores.max(1) == pytest.approx([answer.score for answer in expected], abs=2e-3)
    assert familiarity == pytest.approx([answer.familiarity for answer in expected], abs=2e-3)


@pytest.mark.parametrize("write", [1, 3])
def test_an_interrupted_lesson_ends_as_a_whole_one(
    digits, taught, fine, tmp_path, monkeypatch, write
):
    model = tmp_path / "model"
    tppr.learn(model, digits / "first", settings=fine | TPPR)
    with monkeypatch.context() as patch:
        stop_at_write(patch, write)
        with pytest.raises(KeyboardInterrupt):
            tppr.learn(model, digits / "second")
    tppr.learn(model, digits / "second")
    assert read_card(model).sha256["classifier"] == read_card(taught).sha256["classifier"]
