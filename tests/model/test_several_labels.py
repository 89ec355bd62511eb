"""`--multi-label`, from a lesson to the answers, and its corrections."""

import json
import shutil

import numpy as np
import pytest
from helpers import counts
from parts import assert_same_sums, part, write_marked, write_table
from sklearn.metrics import average_precision_score, f1_score

import tppr
from tppr.model.lessons import statistics_lesson

TAUGHT = {"red": 12, "green": 12, "blue": 12, "red;green": 8, "": 12}


@pytest.fixture
def model(fine, tmp_path):
    table = write_marked(tmp_path / "site", TAUGHT)
    tppr.learn(tmp_path / "model", table, multi_label=True, settings=fine)
    return tmp_path / "model"


def test_each_label_is_answered_apart_even_in_a_new_combination(model, tppr_command, tmp_path):
    assert counts(model) == {"red": 20, "green": 20, "blue": 12}
    marks = [[], ["red"], ["green", "red"], ["blue", "green"]]
    found = tppr.load(model).predict([part(99, *each) for each in marks])
    assert [sorted(answer.labels) for answer in found] == marks
    assert [answer.score > 0.5 for answer in found] == [False, True, True, True]

    photo = tmp_path / "site/red;green-0.png"
    (row,) = json.loads(tppr_command("predict", model, photo, "--format", "json").out)
    assert (sorted(row["labels"]), "reject" in row) == (["green", "red"], False)
    assert (
        '"{};{}"'.format(*row["labels"])
        in tppr_command("predict", model, photo, "--format=csv").out
    )
    assert "; ".join(row["labels"]) in tppr_command("predict", model, photo).out


def test_the_figures_are_scikit_learn_s(fine, tmp_path):
    """On labels of which a third are wrong, so that neither figure is perfect."""
    stream, names = np.random.default_rng(0), np.array(["red", "green", "blue"])
    tables = []
    for split in ("train", "test"):
        truth = stream.random((60, 3)) < 0.4
        files = [tmp_path / f"{split}{row}.png" for row in range(60)]
        for file, marks in zip(files, truth ^ (stream.random((60, 3)) < 0.3), strict=True):
            part(stream.integers(10**6), *names[marks]).save(file)
        cells = [";".join(names[row]) for row in truth]
        tables.append(write_table(tmp_path / f"of-{split}.csv", zip(files, cells, strict=True)))
    tppr.learn(tmp_path / "model", tables[0], multi_label=True, settings=fine)
    found = {(p.path, p.label): p.score for p in tppr.predict(tmp_path / "model", files, top=3)}
    scores = np.array([[found[str(file), name] for name in names] for file in files])
    result = tppr.evaluate(tmp_path / "model", tables[1])
    assert 40 < result.mean_average_precision < 90
    assert result.mean_average_precision == pytest.approx(
        100 * average_precision_score(truth, scores), abs=1
    )
    assert result.macro_f1 == pytest.approx(100 * f1_score(truth, scores >= 0.5, average="macro"))
    assert result.accuracy == pytest.approx(100 * ((scores >= 0.5) == truth).all(1).mean())


def test_a_later_class_is_announced_and_relabelling_mends_the_old_images(
    model, fine, tmp_path, caplog
):
    later = write_marked(tmp_path / "later", {"yellow": 10, "yellow;blue": 4})
    tppr.learn(model, later, check=tmp_path / "site")
    assert "count as lacking the new classes: yellow" in caplog.text
    mended = write_table(tmp_path / "mended.csv", [(tmp_path / "site/red-0.png", "yellow;red")])
    tppr.learn(model, mended, relabel=True)
    assert counts(model) == {"red": 20, "green": 20, "blue": 16, "yellow": 15}
    tppr.learn(
        tmp_path / "twin", [mended, tmp_path / "site", later], multi_label=True, settings=fine
    )
    assert_same_sums(model, tmp_path / "twin")


@pytest.mark.parametrize(
    ("change", "cells"),
    [
        (
            lambda model: tppr.merge(model, ["red", "green"], "warm"),
            {"red": "warm", "green": "warm"},
        ),
        (lambda model: tppr.drop(model, "green"), {"green": ""}),
        (lambda model: tppr.rename(model, "red", "amber"), {"red": "amber"}),
    ],
)
def test_a_changed_class_is_as_if_it_had_been_taught_so(change, cells, model, fine, tmp_path):
    change(model)
    files = sorted((tmp_path / "site").glob("*.png"))
    labels = ([cells.get(n, n) for n in file.stem.partition("-")[0].split(";")] for file in files)
    table = write_table(tmp_path / "twin.csv", zip(files, map(";".join, labels), strict=True))
    tppr.learn(twin := tmp_path / "twin", table, multi_label=True, settings=fine)
    assert counts(model) == counts(twin)
    assert_same_sums(model, twin)
    scores = [{p.label: p.score for p in tppr.predict(m, files[-1], top=3)} for m in (model, twin)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


def test_a_former_name_joins_its_class_in_any_combination(model, tmp_path):
    tppr.rename(model, "red", "amber")
    tppr.learn(model, write_marked(tmp_path / "more", {"red;blue": 3}))
    assert counts(model) == {"amber": 23, "green": 20, "blue": 15}


def test_forgetting_leaves_no_trace(model, tmp_path):
    twin = shutil.copytree(model, tmp_path / "twin")
    tppr.learn(model, more := write_marked(tmp_path / "more", {"yellow;red": 3, "": 2}, first=50))
    tppr.forget(model, more)
    assert counts(model) == counts(twin)
    assert_same_sums(model, twin)


def test_copies_in_class_folders_are_scored_once_with_all_their_labels(model, tmp_path):
    for name in ("red", "green"):
        (tmp_path / "held" / name).mkdir(parents=True)
        part(70, "red", "green").save(tmp_path / "held" / name / "both.png")
        part(71, name).save(tmp_path / "held" / name / "one.png")
    result = tppr.evaluate(model, tmp_path / "held", alone={"held": tmp_path / "site"})
    assert (result.images, result.accuracy, result.per_site["held"].accuracy_alone) == (3, 100, 100)


def test_too_many_combinations_are_refused_before_any_pass(model, tmp_path, monkeypatch):
    monkeypatch.setattr(statistics_lesson, "MOST_COMBINATIONS", 5)
    with pytest.raises(tppr.TpprError, match="6 combinations"):
        tppr.learn(model, write_marked(tmp_path / "more", {"red;blue": 3}))
