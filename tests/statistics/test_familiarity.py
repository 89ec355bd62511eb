"""Images of something else, the figures of an evaluation, and a model in memory."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from clouds import clouds, fit, logits
from helpers import stream, write_classes
from PIL import Image

import tppr
from tppr import TpprError
from tppr.model.inference import figures
from tppr.model.inference.tallies import Tally
from tppr.statistics.familiarity import THRESHOLD
from tppr.storage.model_folder import ModelCard, TaskCard


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), {"red": 5, "blue": 5, "white": 5}, 100)


@pytest.mark.parametrize("per_class", [10, 100])
def test_new_images_of_taught_classes_are_near_one_however_many_were_taught(per_class):
    features, labels = clouds([per_class] * 8, 200)
    head = fit(features[labels < 6], labels[labels < 6])
    new, truth = clouds([50] * 8, 200, seed=1)
    found = head.familiarity.of(new, logits(head, new))
    taught, untaught = found[truth < 6], found[truth >= 6]
    assert float(taught.median()) == pytest.approx(1, abs=0.25)
    assert (
        (taught >= THRESHOLD).float().mean() > 0.95 > 0.33 > (untaught >= THRESHOLD).float().mean()
    )


def test_an_image_from_far_away_is_unfamiliar_even_if_it_leads_towards_a_class():
    features, labels = clouds([20] * 3, 200)
    head = fit(features, labels)
    aside = torch.randn(1, 200, generator=stream())
    aside -= aside @ torch.linalg.pinv(head.weight, rtol=1e-4) @ head.weight
    far = features[:1] + aside / aside.norm()
    torch.testing.assert_close(logits(head, far), logits(head, features[:1]), rtol=0, atol=0.1)
    assert head.familiarity.of(far, logits(head, far)) < THRESHOLD


def test_a_class_without_images_changes_nothing():
    features, labels = clouds([20] * 3, 200)
    heads = fit(features, labels), fit(features, labels + 1)
    torch.testing.assert_close(
        *(head.familiarity.of(features, logits(head, features)) for head in heads)
    )


def test_predict_tells_what_is_known_in_every_format(tppr_command, default_model, photos):
    found = json.loads(tppr_command("predict", default_model, photos, "--format", "json").out)
    assert list(found[0]) == ["path", "label", "score", "known", "familiarity"]
    taught = [row["familiarity"] for row in found if "white" not in row["path"]]
    middle = (min(taught) + max(row["familiarity"] for row in found[10:])) / 2
    predict = ["predict", default_model, photos, "--threshold", middle]
    table = list(csv.DictReader(io.StringIO(tppr_command(*predict, "--format", "csv").out)))
    assert [row["known"] for row in table] == ["true"] * 10 + ["false"] * 5
    assert tppr_command(*predict).out.count("unlike all") == 5


def test_predict_s_table_is_still_a_source(tppr_command, default_model, photos, tmp_path):
    (tmp_path / "t.csv").write_text(
        tppr_command("predict", default_model, photos, "--format", "csv").out
    )
    assert sum(tppr.check(tmp_path / "t.csv")[0].classes.values()) == 15


def test_a_model_that_cannot_tell_says_so(taught_model, photos):
    assert {
        (prediction.known, prediction.familiarity)
        for prediction in tppr.predict(taught_model, photos)
    } == {(None, None)}
    assert tppr.evaluate(taught_model, photos).unknown_detection is None
    with pytest.raises(TpprError, match="no familiarity"):
        tppr.predict(taught_model, photos, threshold=0.4)


def test_the_exported_file_tells_it_too(default_model, photos, tmp_path):
    expected = tppr.predict(default_model, photos, device="cpu")
    threshold = float(np.mean(sorted(prediction.familiarity for prediction in expected)[4:6]))
    tppr.export(default_model, tmp_path / "model.onnx", threshold=threshold)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    steps = session.get_modelmeta().custom_metadata_map["preprocessing"]
    inputs = tppr.prepare([prediction.path for prediction in expected], steps)
    assert [output.name for output in session.get_outputs()] == [
        "probabilities",
        "known",
        "familiarity",
    ]
    _, known, familiarity = session.run(None, {"pixel_values": inputs})
    assert familiarity == pytest.approx(
        [prediction.familiarity for prediction in expected], abs=1e-3
    )
    assert known.tolist() == [prediction.familiarity > threshold for prediction in expected]


def test_evaluate_scores_the_untaught_classes_apart(tppr_command, default_model, photos):
    result = json.loads(tppr_command("evaluate", default_model, photos, "--format", "json").out)
    assert (result["images"], result["unknown_classes"]) == (10, {"white": 5})
    assert result["confusion_matrix"] == {"blue": {"blue": 5}, "red": {"red": 5}}
    assert result["unknown_detection"]["auroc"] == 100
    assert "AUROC 100.0" in tppr_command("evaluate", default_model, photos).out


def test_the_figures_of_an_evaluation():
    card = ModelCard.model_construct(tasks=[TaskCard(classes=list("abc"), images={})])
    confusions, third = torch.tensor([[2, 1, 0], [0, 0, 0], [1, 0, 0]]), pytest.approx(200 / 3)
    scores = figures.scores_of(replace(Tally.of(card), confusions=confusions), card)
    # Wilson's bounds for 2 of 3, 0 of 1 and 2 of 4.
    assert scores.per_class == {
        "a": figures.ClassFigures(third, 3, pytest.approx((20.8, 93.9), abs=0.1), third, third),
        "c": figures.ClassFigures(0, 1, pytest.approx((0, 79.3), abs=0.1), None, 0),
    }
    assert (scores.accuracy, scores.interval) == (50, pytest.approx((15, 85), abs=0.1))
    assert scores.balanced_accuracy == pytest.approx(100 / 3)
    assert scores.confusions == [figures.Confusion("a", "b", 1), figures.Confusion("c", "a", 1)]
    assert figures.by_share_answered([0.9, 0.8, 0.3, 0.6], [True, True, False, False]) == [
        figures.Answered(*row) for row in [(100, 50, 0.3), (75, third, 0.6), (50, 100, 0.8)]
    ]
    # Of the eight pairs, six are in order and one is a tie.
    detection = figures.unknown_detection([0.9, 0.7, 0.5, 0.3], [0.5, 0.1], 0.5)
    assert detection == figures.UnknownDetection(100 * 6.5 / 8, 75, 50)


def test_a_loaded_model_takes_images_in_any_form_from_any_thread(default_model, photos):
    model, file = tppr.load(default_model), photos / "red/100.png"
    (expected,) = tppr.predict(default_model, file)
    forms = [
        file,
        str(file),
        file.read_bytes(),
        Image.open(file).copy(),
        np.array(Image.open(file)),
    ]
    with ThreadPoolExecutor(4) as threads:
        found = [
            prediction for each in threads.map(model.predict, forms * 8) for prediction in each
        ]
    found += model.predict(forms) + model.predict(np.stack(forms[-1:] * 2))
    assert {prediction.label for prediction in found} == {expected.label}
    assert [prediction.familiarity for prediction in found] == pytest.approx(
        [expected.familiarity] * 47, abs=1e-3
    )
    assert [prediction.path for prediction in model.predict(forms[1:4])] == [str(file), "1", "2"]
    assert len(model.predict(photos, top=2)) == 30
    for bad, message in [(b"?", "Cannot read '0'"), ([torch.zeros(3)], "is a Tensor")]:
        with pytest.raises(TpprError, match=message):
            model.predict(bad)
