"""The form of a model that only answers."""

import io
import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
from clouds import clouds, fit
from helpers import files_of, write_classes
from onnx import numpy_helper

import tppr
from tppr import TpprError
from tppr.apps.serving import Newest
from tppr.core.records import prefixed, under
from tppr.model.inference.predict_only import predict_only
from tppr.model.inference.predictor import Predictor
from tppr.storage.model_folder import read_card, read_part, save_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
COUNTS = {"red": 12, "green": 12, "blue": 12}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"red": 4, "blue": 4, "white": 4}, 100)


@pytest.fixture
def copy(default_model, tmp_path):
    tppr.export(default_model, folder=tmp_path / "copy")
    return tmp_path / "copy"


@pytest.mark.parametrize("model", ["default_model", "taught_model"])
def test_it_answers_as_the_full_model_does(model, request, photos, tmp_path):
    full = request.getfixturevalue(model)
    tppr.export(full, folder=tmp_path)
    assert not tppr.info(full).predict_only
    classes = [replace(known, sites=[]) for known in tppr.info(full).classes]
    assert tppr.info(tmp_path) == replace(tppr.info(full), predict_only=True, classes=classes)
    assert tppr.predict(tmp_path, photos, top=3) == tppr.predict(full, photos, top=3)
    assert tppr.load(tmp_path).predict(photos) == tppr.load(full).predict(photos)
    assert tppr.evaluate(tmp_path, photos) == tppr.evaluate(full, photos)


def test_a_loaded_model_reads_open_files(default_model, photos):
    model, path = tppr.load(default_model), min(photos.rglob("*.png"))
    (written := io.BytesIO()).write(path.read_bytes())
    with path.open("rb") as file, path.open() as text:
        found = [*model.predict(written), *model.predict([file, path])]
        with pytest.raises(tppr.TpprError, match="binary mode"):
            model.predict(text)
    assert [replace(row, path=str(path)) for row in found] == model.predict(path) * 3


def test_it_holds_nothing_that_only_learning_needs(default_model, photos, tmp_path):
    full, copy = shutil.copytree(default_model, tmp_path / "full"), tmp_path / "copy"
    tppr.learn(full, photos)
    tppr.export(full, folder=copy)
    card = read_card(copy)
    assert {file.name for file in copy.iterdir()} == {"model.json", card.file_name("classifier")}
    assert (card.previous, card.jobs, len(read_card(full).jobs)) == (None, [], 2)
    assert card.sha256 == {"classifier": read_card(full).sha256["classifier"]}


def test_a_model_of_format_2_keeps_its_scores_and_loses_its_exact_familiarity(photos, tmp_path):
    full, encoder = FIXTURES / "format-2/totals", FIXTURES / "format-1/backbone"
    copy, file = tmp_path / "copy", tmp_path / "model.onnx"
    tppr.export(full, file, folder=copy, backbone=encoder)
    found, expected = (tppr.predict(model, photos, backbone=encoder) for model in (copy, full))
    assert [(row.label, row.score) for row in found] == [(row.label, row.score) for row in expected]
    assert [row.known for row in found] == [row.known for row in expected]

    exact, rounded = (
        under("familiarity", read_part(model, read_card(model), "classifier"))
        for model in (full, copy)
    )
    assert rounded.keys() == {"centre", "scale", "lead"}
    in_file = [numpy_helper.to_array(stored) for stored in onnx.load(file).graph.initializer]
    for part in exact.values():
        assert not any(np.array_equal(part, stored) for stored in [*in_file, *rounded.values()])


def test_the_default_model_of_100_classes_is_small(default_model, tmp_path):
    """With the 3,072 features of the default encoder."""
    head = fit(*clouds([2] * 100, 3072))
    card = read_card(default_model)
    tensors = read_part(default_model, card, "classifier") | {
        "weight": head.weight,
        "bias": head.bias,
    }
    tensors |= prefixed("familiarity", head.familiarity.to_tensors())
    card, tensors = predict_only(card, tensors)
    save_model(tmp_path, card, {"classifier": tensors})
    assert sum(map(len, files_of(tmp_path).values())) < 1.3e6


def test_it_can_be_reviewed(copy, default_model, tmp_path):
    tppr.review(copy, default_model.parent / "site", tmp_path / "review.html")
    assert (tmp_path / "review.html").is_file()


def test_it_can_be_exported_again(copy, tmp_path):
    tppr.export(copy, tmp_path / "model.onnx", folder=tmp_path / "second")
    assert files_of(tmp_path / "second") == files_of(copy)
    assert (tmp_path / "model.onnx").is_file()


def test_audit_tries_what_it_holds(tppr_command, copy, default_model, tmp_path):
    untaught = write_classes(tmp_path / "untaught", COUNTS, 50)
    flags = ["--taught", default_model.parent / "site", "--untaught", untaught, "--format", "json"]
    found, full = (
        json.loads(tppr_command("audit", model, *flags).out)["tests"]
        for model in (copy, default_model)
    )
    assert found.keys() == {"scores", "head", "familiarity", "centre", "scale", "combined"}
    assert all(found[test] == full[test] for test in found.keys() - {"combined"})


def test_a_newer_export_replaces_it_and_is_served(copy, default_model, photos, tmp_path):
    served = Newest(copy, lambda last: Predictor(copy, None, "cpu", earlier=last))
    full = shutil.copytree(default_model, tmp_path / "full")
    tppr.learn(full, photos)
    (copy / "notes.txt").write_text("mine")
    tppr.export(full, folder=copy)
    served.follow(Mock(wait=Mock(side_effect=[False, True])))
    assert len(served.model.info.classes) == 4
    assert {file.stem.split("-")[0] for file in copy.iterdir()} == {"classifier", "model", "notes"}
    assert len(list(copy.iterdir())) == 3


def test_nothing_else_is_overwritten(default_model, tmp_path):
    shutil.copytree(default_model, tmp_path / "full")
    shutil.copytree(default_model, tmp_path / "no card", ignore=shutil.ignore_patterns("*.json"))
    write_classes(tmp_path / "photos", {"red": 1})
    (tmp_path / "foreign").mkdir()
    (tmp_path / "foreign/model.json").write_text("{}")
    (tmp_path / "file").write_text("mine")
    before = files_of(tmp_path)
    for name, message in [
        ("full", "neither empty nor"),
        ("no card", "neither empty nor"),
        ("photos", "neither empty nor"),
        ("foreign", "damaged"),
        ("file", "is a file"),
        ("file/below", "Cannot write"),
    ]:
        with pytest.raises(TpprError, match=message):
            tppr.export(tmp_path / "full", tmp_path / "model.onnx", folder=tmp_path / name)
    assert files_of(tmp_path) == before


def test_export_needs_a_target_that_suits_its_options(default_model, tmp_path):
    with pytest.raises(TpprError, match="Say what to write"):
        tppr.export(default_model)
    with pytest.raises(TpprError, match="for --onnx alone"):
        tppr.export(default_model, folder=tmp_path, threshold=0.4)
    with pytest.raises(TpprError, match="not a model folder"):
        tppr.export(tmp_path, folder=tmp_path / "copy")
    assert not list(tmp_path.iterdir())
