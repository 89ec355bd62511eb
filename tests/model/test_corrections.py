"""A corrected model of totals against one that was taught right from the start."""

import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from clouds import EVERYTHING, clouds, logits
from helpers import assert_alike, counts, files_of, stop_at_write, write_classes
from hosts import write_digits
from hypothesis import given, settings
from hypothesis import strategies as st

import tppr
from tppr import TpprError
from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tuned_discriminant import tuned_discriminant
from tppr.storage.model_folder import read_card, read_part


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_digits(folder / "new", dict.fromkeys(range(4), 8), 100)
    write_digits(folder / "pool", dict.fromkeys(range(4), 12), 0)
    return folder


@pytest.fixture
def model(default_model, tmp_path):
    return shutil.copytree(default_model, tmp_path / "model")


def site_of(labels, parent):
    """`labels` maps files to classes. Their names change, so that only their pixels are known."""
    site = Path(tempfile.mkdtemp(dir=parent))
    for place, (file, label) in enumerate(labels.items()):
        (site / label).mkdir(exist_ok=True)
        shutil.copy(file, site / label / f"{place}.png")
    return site


STEPS = ["teach", "rename", "merge", "forget", "relabel", "drop and forget", "drop and teach"]


@settings(max_examples=8)
@given(steps=st.lists(st.sampled_from(STEPS), min_size=3, max_size=5), draw=st.randoms())
def test_any_history_ends_as_if_it_had_been_right_from_the_start(tiny, digits, steps, draw):
    untaught = sorted((digits / "pool").glob("*/*"))
    draw.shuffle(untaught)
    with tempfile.TemporaryDirectory() as scratch:
        model, truth, homes = Path(scratch, "model"), {}, {}
        for number, step in enumerate(["teach", "teach", *steps]):
            names, fresh = sorted(set(truth.values())), f"name {number}"
            one, other = draw.sample(names, 2) if len(names) > 2 else (None, None)
            some = draw.sample(sorted(truth), min(len(truth) // 2, 5))
            of_one = [file for file, label in truth.items() if label == one]
            if step == "teach" or one is None:
                choices = [*names, fresh, f"{fresh}b"]
                new = {untaught.pop(): choices[-1 - at % len(choices)] for at in range(6)}
                homes |= dict.fromkeys(new, home := draw.choice(["north", "south"]))
                tppr.learn(model, {home: site_of(new, scratch)}, settings=tiny)
                truth |= new
            elif step == "rename":
                tppr.rename(model, one, fresh)
                truth |= dict.fromkeys(of_one, fresh)
            elif step == "merge":
                tppr.merge(model, [one, other], into := draw.choice([other, fresh]))
                truth |= {file: into for file, label in truth.items() if label in (one, other)}
            elif step == "relabel":
                moved = {file: draw.choice([*names, fresh]) for file in some}
                tppr.learn(model, site_of(moved, scratch), relabel=True)
                truth |= moved
            elif step == "drop and teach":
                tppr.drop(model, one)
                truth |= (again := dict.fromkeys(of_one, fresh))
                tppr.learn(model, site_of(again, scratch))
            else:
                if step == "drop and forget":
                    tppr.drop(model, one)
                    some = of_one
                tppr.forget(model, site_of(dict.fromkeys(some, "anywhere"), scratch))
                truth = {file: label for file, label in truth.items() if file not in some}
        by_site = {
            home: site_of({file: truth[file] for file in truth if homes[file] == home}, scratch)
            for home in sorted({homes[file] for file in truth})
        }
        tppr.learn(Path(scratch, "twin"), by_site, settings=tiny)
        assert counts(model) == Counter(truth.values())
        assert_alike(model, Path(scratch, "twin"), digits / "new")


@pytest.mark.parametrize(
    ("command", "what", "classes"),
    [
        ("classes rename {model} RED Rouge", "Renamed 'red' to 'Rouge'", "blue green Rouge"),
        ("classes merge {model} red blue --into x", "Merged 'red', 'blue' into 'x'", "x green"),
        ("classes merge {model} red --into green", "into 'green'", "blue green"),
        ("classes drop {model} green", "Dropped 'green'", "blue red"),
        ("forget {model} {site}/blue", "Forgot 12 images", "green red"),
        ("forget {model} {site}/blue/000.png", "Forgot 1 image", "blue green red"),
    ],
)
def test_a_correction_is_atomic_shows_and_can_be_taken_back_unless_it_forgets(
    tppr_command, default_model, model, monkeypatch, command, what, classes
):
    arguments = command.format(model=model, site=default_model.parent / "site").split()
    before = files_of(model)
    with monkeypatch.context() as patch:
        stop_at_write(patch, 1 if "rename" in command else 4)
        assert tppr_command(*arguments).code != 0
    assert files_of(model) == before

    assert what in tppr_command(*arguments).out
    described = json.loads(tppr_command("info", model, "--format", "json").out)
    assert [known["name"] for known in described["classes"]] == classes.split()
    assert (what in described["corrections"][0]["what"], described["privacy"]) == (True, None)
    assert described["can_restore"] == ("forget" not in command)
    if described["can_restore"]:
        assert tppr.restore(model).corrections == []
        assert read_card(model).sha256 == read_card(default_model).sha256


def test_images_that_were_never_taught_change_nothing(model, tmp_path, caplog):
    before = files_of(model)
    tppr.forget(model, write_classes(tmp_path / "others", {"red": 2}, first=50))
    assert "2 images were never taught" in caplog.text
    assert files_of(model) == before


def test_forgetting_leaves_no_file_and_no_hash_of_what_was_forgotten(default_model, model):
    assert not tppr.forget(model, [default_model.parent / "site" / "red"] * 2).can_restore
    assert read_card(default_model).jobs[0] not in (model / "model.json").read_text()
    assert list(model.parent.glob(".*")) == []
    assert files_of(model).keys() & files_of(default_model).keys() == {Path("model.json")}
    assert len(read_part(model, read_card(model), "history")["digests"]) == 24


def test_an_old_name_leads_to_the_new_one_until_it_is_a_class_again(model, tmp_path):
    tppr.rename(model, "red", "warm")
    tppr.merge(model, ["warm", "blue"], "violet")
    later = write_classes(tmp_path / "later", {"Red": 3}, first=50)
    tppr.learn(model, later)
    assert counts(model) == {"violet": 27, "green": 12}
    assert list(tppr.evaluate(model, later).per_class) == ["violet"]
    tppr.rename(model, "green", "red")
    assert read_card(model).aliases == {"warm": "violet", "blue": "violet", "green": "red"}


def test_relabel_can_swap_all_classes(default_model, model, tmp_path):
    site, shifted = default_model.parent / "site", {"red": "green", "green": "blue", "blue": "red"}
    labels = {file: shifted[file.parent.name] for file in site.glob("*/*")}
    tppr.learn(model, site_of(labels, tmp_path), relabel=True)
    assert [answer.label for answer in tppr.predict(model, site / "red")] == ["green"] * 12
    assert counts(model) == counts(default_model)


def test_without_relabel_a_taught_image_stays_where_it_is(default_model, model, tmp_path):
    tppr.learn(model, site_of({default_model.parent / "site/red/000.png": "blue"}, tmp_path))
    assert counts(model) == counts(default_model)


def test_a_withheld_image_is_not_lost_by_its_move(default_model, model, tmp_path):
    site = site_of({default_model.parent / "site/red/000.png": "blue"}, tmp_path)
    with pytest.raises(TpprError, match="min_count withholds"):
        tppr.learn(model, site, relabel=True, settings={"min_count": 2})
    assert files_of(model) == files_of(default_model)


@pytest.mark.parametrize(
    ("correct", "message"),
    [
        (lambda model: tppr.rename(model, "pink", "rose"), "no class 'pink'. It has: blue"),
        (lambda model: tppr.rename(model, "red", "BLUE"), "already has a class"),
        (lambda model: tppr.rename(model, "red", " "), "not empty"),
        (lambda model: tppr.merge(model, ["red", "Red"], "warm"), "needs two classes"),
        (lambda model: tppr.drop(model, ["red", "green", "blue"]), "no class. Delete"),
        (lambda model: tppr.forget(model, model / "nowhere"), "does not exist"),
    ],
)
def test_a_correction_that_cannot_be_made(default_model, model, correct, message):
    with pytest.raises(TpprError, match=message):
        correct(model)
    assert files_of(model) == files_of(default_model)
    assert list(model.parent.iterdir()) == [model]


def test_another_method_is_renamed_and_refuses_the_rest(taught_model, tmp_path):
    model, site = shutil.copytree(taught_model, tmp_path / "model"), taught_model.parent / "site"
    for correct in (
        lambda: tppr.merge(model, ["red"], "blue"),
        lambda: tppr.drop(model, "red"),
        lambda: tppr.forget(model, site),
        lambda: tppr.learn(model, site, relabel=True),
    ):
        with pytest.raises(TpprError, match=r"moments cannot .*: only totals"):
            correct()
    tppr.rename(model, "red", "warm")
    tppr.learn(model, write_classes(tmp_path / "later", {"red": 4}, first=50))
    assert counts(model)["warm"] == 14
    assert {answer.label for answer in tppr.predict(model, site / "red")} == {"warm"}


def test_a_run_s_images_cannot_be_taken_out_but_later_ones_can(tiny_settings, tmp_path):
    tppr.run(out=tmp_path / "run", settings=tiny_settings | {"method": "totals"})
    model, later = tmp_path / "run/model", write_classes(tmp_path / "later", {"grey": 3})
    tppr.learn(model, later)
    with pytest.raises(TpprError, match="taught in a run"):
        tppr.forget(model, tiny_settings["data"])
    assert "grey" not in [known.name for known in tppr.forget(model, later).classes]


def test_images_taken_out_with_slightly_other_features_leave_a_model_that_works():
    features, labels = clouds([40] * 3, 300, spread=1.0)
    gone = torch.arange(120) % 8 > 0
    noise = 0.002 * torch.randn(105, 300, generator=torch.Generator().manual_seed(5))
    left = Statistics.of(features, labels, 3) - Statistics.of(
        features[gone] + noise, labels[gone], 3
    )
    new, truth = clouds([20] * 3, 300, spread=1.0, seed=1)
    assert torch.equal(
        logits(tuned_discriminant(Standardised(left), EVERYTHING), new).argmax(1), truth
    )
