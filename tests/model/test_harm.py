"""Lessons that are refused, or warned of."""

import json
import shutil

import pytest
from helpers import files_of, write_classes

import tppr


@pytest.fixture
def held_out(tmp_path):
    return write_classes(tmp_path / "held-out", {"red": 6, "green": 6, "white": 2}, first=100)


def misnamed(folder, colour, name, count):
    write_classes(folder, {colour: count}, first=200)
    (folder / colour).rename(folder / name)
    return folder


@pytest.mark.parametrize("kind", ["default_model", "taught_model"])
def test_a_lesson_that_harms_is_refused(request, tppr_command, tmp_path, held_out, kind):
    model = shutil.copytree(request.getfixturevalue(kind), tmp_path / "model")
    before, bad = files_of(model), misnamed(tmp_path / "bad", "red", "crimson", 30)
    learn = ["learn", model, "--site", bad, "--check", held_out]
    code, out, err = tppr_command(*learn)
    assert (code, out, files_of(model)) == (1, "", before)
    assert "on 12 held-out images would fall from 100.0" in err
    assert "would suffer: red (−" in err
    assert "green (−" not in err
    code, out, _ = tppr_command(*learn, "--max-drop", 50, "--format", "json")
    assert (code, json.loads(out)["tasks"]) == (0, 2)


def test_a_harmless_lesson_passes_in_silence(default_model, tmp_path, held_out, caplog):
    model = shutil.copytree(default_model, tmp_path / "model")
    sites = [write_classes(tmp_path / str(n), {"yellow": 8, "red": 8}, first=n) for n in (20, 40)]
    assert tppr.learn(model, sites, check=held_out, max_drop=0).tasks == 2
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_check_that_cannot_judge_fails_before_the_lesson(default_model, tmp_path, held_out):
    model = shutil.copytree(default_model, tmp_path / "model")
    with pytest.raises(tppr.TpprError, match="needs held-out images"):
        tppr.learn(model, held_out, max_drop=2)
    with pytest.raises(tppr.TpprError, match="knows no class of"):
        tppr.learn(model, held_out, check=write_classes(tmp_path / "others", {"white": 2}))


def test_a_new_class_that_is_a_known_one_is_named(default_model, tmp_path, caplog):
    model = shutil.copytree(default_model, tmp_path / "model")
    tppr.learn(model, misnamed(tmp_path / "site", "red", "crimson", 30))
    assert "'crimson' is hard to tell from 'red'" in caplog.text


def test_a_site_whose_class_is_unlike_the_others_is_named(default_model, tmp_path, caplog):
    model = shutil.copytree(default_model, tmp_path / "model")
    tppr.learn(model, misnamed(tmp_path / "odd", "yellow", "red", 4))
    assert "'red' at 'odd' lie far" in caplog.text


@pytest.mark.parametrize(("least", "code"), [(50, 0), (51, 1), (0.9, 1)])
def test_min_accuracy_sets_the_exit_status(tppr_command, default_model, tmp_path, least, code):
    half_wrong = write_classes(misnamed(tmp_path, "red", "blue", 2), {"green": 2}, first=100)
    outcome = tppr_command("evaluate", default_model, half_wrong, "--min-accuracy", least)
    assert (outcome.code, "Accuracy: 50.0" in outcome.out) == (code, least > 1)
