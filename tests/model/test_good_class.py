"""`--good` and `threshold`."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import files_of
from hypothesis import given
from hypothesis import strategies as st
from parts import assert_same_sums, part, write_marked, write_parts
from sklearn.metrics import roc_auc_score

import tppr
from tppr.model.inference.operating_point import threshold_for
from tppr.model.inference.tallies import DEFECT_EDGES


@pytest.fixture
def model(fine, tmp_path):
    tppr.learn(
        tmp_path / "model", write_parts(tmp_path / "site", {"OK": 30}), good="ok", settings=fine
    )
    return tmp_path / "model"


@pytest.fixture
def held_out(tmp_path):
    return write_parts(tmp_path / "held", {"ok": 10, "red": 10, "blue": 9}, first=100)


def test_good_images_alone_reject_all_else_and_never_claim_certainty(model, held_out, tppr_command):
    found = json.loads(tppr_command("predict", model, held_out, "--format", "json").out)
    is_defect = ["/ok/" not in row["path"] for row in found]
    assert [row["reject"] for row in found] == is_defect
    assert [row["score"] < 0.5 for row in found] == is_defect
    assert max(row["score"] for row in found) < 0.991
    assert "reject" in tppr_command("predict", model, held_out / "red/100.png").out
    result = tppr.evaluate(model, held_out).defect_detection
    assert (result.defects, result.misses, result.good_images, result.false_alarms) == (
        19,
        0,
        10,
        0,
    )
    assert "Misses: 0.0 % of 19 defects" in tppr_command("evaluate", model, held_out).out


def test_a_model_of_one_class_suggests_the_flag(fine, tmp_path, caplog):
    tppr.learn(tmp_path / "model", write_parts(tmp_path / "site", {"ok": 5}), settings=fine)
    assert "--good" in caplog.text
    (found,) = tppr.load(tmp_path / "model").predict(part(0, "red"))
    assert (found.score, found.reject) == (0.5, None)


def test_named_and_unseen_defects_are_both_rejected(model, held_out, tmp_path):
    tppr.learn(model, write_parts(tmp_path / "later", {"red": 8}))
    for found in tppr.predict(model, held_out):
        kind = found.path.split("/")[-2]
        assert found.reject == (kind != "ok")
        assert kind == "blue" or found.label.lower() == kind


def test_no_image_that_passes_has_a_named_defect(fine, tmp_path):
    """Two classes that look alike, so that the head names defects at random."""
    site = write_parts(write_parts(tmp_path / "site", {"ok": 15}), {"faint": 15}, first=15)
    held = write_parts(write_parts(tmp_path / "held", {"ok": 30}, 50), {"faint": 30}, first=80)
    tppr.learn(model := tmp_path / "model", site, good="ok", settings=fine)
    for share in (5, 50):
        point = tppr.threshold(model, held, miss_at_most=share)
        found = tppr.predict(model, held)
        assert all(each.reject or each.label == "ok" for each in found)
        is_defect, rejects = np.array([["faint" in f.path, f.reject] for f in found]).T
        assert 0 < rejects.sum() < len(found)
        assert point.misses == pytest.approx(100 * (~rejects)[is_defect].mean())
        assert point.false_alarms == pytest.approx(100 * rejects[~is_defect].mean())
        assert point.misses <= share
    auroc = 100 * roc_auc_score(is_defect, [each.defect_score for each in found])
    assert point.auroc == pytest.approx(auroc, abs=1.5)


@given(st.integers(19, 300), st.sampled_from([5, 7.5, 20, 50]))
def test_a_new_defect_is_missed_at_most_so_often(defects, percent):
    """Each of n + 1 defects in turn is the new one, which is the mean over all orders."""
    counts = torch.zeros(2, len(DEFECT_EDGES), dtype=torch.int64)
    counts[:, : defects + 1] = 1
    missed = 0
    for new in range(defects + 1):
        held = counts.clone()
        held[1, new] = 0
        missed += bool(DEFECT_EDGES[new] < threshold_for(held, percent))
    assert percent / 100 * (defects + 1) - 1 < missed <= percent / 100 * (defects + 1)


def test_too_few_defects_set_nothing_and_taught_ones_do_not_count(model, held_out, tppr_command):
    tppr.learn(model, write_parts(held_out.with_name("later"), {"blue": 1}, first=100))
    before = files_of(model)
    code, _, err = tppr_command("threshold", model, held_out, "--miss-at-most", 5)
    assert (code, files_of(model)) == (1, before)
    assert "takes 19 held-out ones, and there are 18. Those can promise 5.3 %" in err
    code, out, _ = tppr_command("threshold", model, held_out, "--miss-at-most", 5.3)
    assert (code, "False alarms: 0.0 % of 10 good images (0 to 28 at 95 %)" in out) == (0, True)


def test_a_lesson_outdates_the_operating_point_and_says_so(model, held_out, tmp_path, caplog):
    point = tppr.threshold(model, held_out, miss_at_most=10)
    tppr.rename(model, "ok", "fine")
    tppr.export(model, folder=tmp_path / "shipped")
    shipped = tppr.info(tmp_path / "shipped")
    assert (shipped.good, vars(shipped.operating_point)) == (
        "fine",
        {"threshold": point.threshold, "miss_at_most": 10, "outdated": False},
    )
    tppr.learn(model, write_parts(tmp_path / "more", {"ok": 3}, first=40), good="ok")
    assert "operating point is outdated" in caplog.text
    assert tppr.info(model).operating_point.outdated
    assert not tppr.restore(model).operating_point.outdated


def test_corrections_move_the_patches_exactly(model, fine, tmp_path):
    wrong = write_parts(tmp_path / "wrong", {"red": 2, "blue": 2})
    (wrong / "red").rename(wrong / "ok")
    write_parts(tmp_path / "misfiled", {"green": 0, "ok": 2}, first=60)
    shutil.copytree(tmp_path / "misfiled/ok", wrong / "green")
    tppr.learn(model, wrong)
    right = write_parts(write_parts(tmp_path / "right", {"red": 2}), {"ok": 2}, first=60)
    tppr.learn(model, right, relabel=True)
    tppr.forget(model, [wrong / "blue", tmp_path / "site/OK/0.png"])
    (tmp_path / "site/OK/0.png").unlink()
    tppr.learn(tmp_path / "twin", [right, tmp_path / "site"], good="ok", settings=fine)
    assert_same_sums(model, tmp_path / "twin")


def test_without_its_good_images_a_model_rejects_all(model, tmp_path, caplog):
    tppr.learn(model, write_parts(tmp_path / "later", {"red": 3, "blue": 3}))
    for refused in (lambda: tppr.drop(model, "ok"), lambda: tppr.merge(model, ["red"], "ok")):
        with pytest.raises(tppr.TpprError, match="is the good class"):
            refused()
    tppr.forget(model, tmp_path / "site")
    assert "rejects every image" in caplog.text
    assert tppr.load(model).predict(part(0))[0].reject
    tppr.learn(model, tmp_path / "site")
    assert not tppr.load(model).predict(part(77))[0].reject


def test_it_combines_with_several_labels(fine, tmp_path):
    table = write_marked(tmp_path / "site", {"ok": 20, "red": 8, "green": 8, "red;green": 4})
    tppr.learn(tmp_path / "model", table, good="ok", multi_label=True, settings=fine)
    found = tppr.load(tmp_path / "model").predict(
        [part(99), part(99, "red", "green"), part(9, "blue")]
    )
    assert [each.reject for each in found] == [False, True, True]
    assert [sorted(each.labels) for each in found[:2]] == [["ok"], ["green", "red"]]


def test_the_audit_tries_the_defect_score(model, tmp_path):
    result = tppr.audit(model, tmp_path / "site", write_parts(tmp_path / "new", {"ok": 30}, 30))
    scores = [
        -each.defect_score for each in tppr.predict(model, [tmp_path / "site", tmp_path / "new"])
    ]
    assert result.tests["defect score"].auc == pytest.approx(
        roc_auc_score([1] * 30 + [0] * 30, scores)
    )


@pytest.mark.parametrize("flags", [["--multi-label"], ["--good", "ok"], ["--tiles", 2]])
def test_what_cannot_inspect_is_refused_by_name(flags, default_model, tppr_command, tiny, tmp_path):
    site, names = write_parts(tmp_path / "site", {"ok": 2, "red": 2}), tmp_path / "names.txt"
    names.write_text("ok\nred")
    new = "learn", tmp_path / "new", "--site", site, "--backbone", tiny["backbone"], *flags
    for command, message in [
        ([*new, "--method", "moments"], f"method 'moments' has no {flags[0]}"),
        ([*new, "--epsilon", 8, "--class-names", names], f"(--epsilon) has no {flags[0]}"),
        (["learn", default_model, "--site", site, *flags], f"made without {flags[0]}"),
        (["run", "--data", site, "--set", "tiles=2", "--out", tmp_path / "run"], "no experiment"),
    ]:
        code, _, err = tppr_command(*command)
        assert (code, message in err) == (1, True), err
    assert not (tmp_path / "new").exists()


def test_a_good_class_must_be_among_the_first_images(fine, default_model, tmp_path):
    with pytest.raises(tppr.TpprError, match=r"names 'god'.*It has: good"):
        tppr.learn(
            tmp_path / "m", write_parts(tmp_path / "s", {"good": 2}), good="god", settings=fine
        )
    with pytest.raises(tppr.TpprError, match="no good class"):
        tppr.threshold(default_model, tmp_path / "s", miss_at_most=5)
