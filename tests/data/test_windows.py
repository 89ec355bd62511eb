"""One mapping of deep pictures, from a model's first lesson to its exported file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import FIXTURES, encode
from hosts import Hosts
from pictures import COLOUR, GREY, dicom, spread, tiff
from PIL import Image

import tppr
from tppr import TpprError
from tppr.storage.model_folder import read_card, read_part


def write_scans(folder, first=0, deep=True):
    """Only brightness tells the classes apart, and the dark one would fit into 10 bits."""
    for name, top in {"dark": 60, "bright": 250}.items():
        (folder / name).mkdir(parents=True)
        for number in range(first, first + 4):
            levels = np.random.default_rng([top, number]).integers(top // 2, top, (8, 8), np.uint8)
            values = spread(levels, 0, 4095) if deep else levels
            Image.fromarray(values).save(folder / name / f"{number}.png")
    return folder


def scores(model, source):
    return [found.score for found in tppr.predict(model, source, top=2)]


def digests(model):
    return read_part(model, read_card(model), "history")["digests"].tolist()


@pytest.fixture
def settings(learn_settings):
    return learn_settings | {"method": "frozen"}


def test_a_window_holds_in_every_lesson_and_in_predict(tppr_command, settings, tmp_path):
    deep, plain = tmp_path / "deep", tmp_path / "plain"
    flags = ["--method", "frozen", "--backbone", settings["backbone"], "--image-size", 8]
    for month, window in enumerate([["--window", "0:4095"], []]):
        scans = write_scans(tmp_path / f"scans{month}", 4 * month)
        twins = write_scans(tmp_path / f"twins{month}", 4 * month, deep=False)
        assert tppr_command("learn", deep, "--site", scans, *flags, *window).code == 0
        tppr_command("learn", plain, "--site", twins, *flags)
    assert digests(deep) == digests(plain)
    assert scores(deep, scans) == scores(plain, twins)
    assert [read_card(model).preprocessing.window for model in (deep, plain)] == ["0:4095", "fit"]
    with pytest.raises(TpprError, match="window = 0:4095, which cannot change"):
        tppr.learn(deep, scans, settings={"window": "0:1023"})


def test_sites_on_other_hosts_take_the_models_window(settings, tmp_path):
    hosts = Hosts(tmp_path, settings | {"window": "0:4095"})
    for number, site in enumerate(hosts.workers):
        write_scans(tmp_path / f"{site}-images", 4 * number)
    hosts.learn()
    twins = [write_scans(tmp_path / f"twins{n}", 4 * n, False) for n in range(len(hosts.workers))]
    tppr.learn(tmp_path / "plain", twins, settings=settings)
    assert scores(tmp_path / "a/model", tmp_path / "a-images") == pytest.approx(
        scores(tmp_path / "plain", twins[0]), abs=1e-4
    )


def test_a_run_takes_a_window_and_one_of_format_1_keeps_its_mapping(tiny_settings, tmp_path):
    def run(name, **more):
        changes = {"method": "frozen", "tasks": 1, "data": str(scans)} | more
        return tppr.run(out=tmp_path / name, settings=tiny_settings | changes).data_fingerprint

    scans, twins = write_scans(tmp_path / "scans"), write_scans(tmp_path / "twins", deep=False)
    assert run("given", window="0:4095") == run("plain", data=str(twins))
    began, config = run("old", window="legacy"), tmp_path / "old/config.toml"
    config.write_text(config.read_text().replace('window = "legacy"', ""))
    (tmp_path / "old/results.json").unlink()
    assert run("old") == began != run("new") == run("given", window="0:4095")
    assert read_card(tmp_path / "new/model").preprocessing.window == "fit u=0:4095"
    assert run("each", window="auto") == run("each") != run("new")


def test_check_fits_one_range_to_all_sources(tmp_path):
    scans = write_scans(tmp_path / "a")
    (tmp_path / "b").mkdir()
    shutil.move(scans / "dark", tmp_path / "b")
    for found in tppr.check([tmp_path / "b", scans]):
        assert (found.warnings, "read as 0:4095" in found.layout) == ([], True)


@pytest.mark.parametrize("kinds", [("u2", "u2"), ("f4", "f4"), ("f4", "u2")])
def test_the_first_deep_pictures_fix_the_range_for_all_later_ones(kinds, tiny, tmp_path, caplog):
    """The dark ones would fit into 10 bits, and those that are floats into 8."""
    deep, plain = tmp_path / "deep", tmp_path / "plain"
    for month in range(3):
        twins = write_scans(tmp_path / f"twins{month}", 4 * month, deep=False)
        scans = write_scans(tmp_path / f"scans{month}", 4 * month, deep=month > 0)
        for folder, kind in zip(("dark", "bright"), kinds, strict=True) if month else ():
            for file in (scans / folder).iterdir():
                file.write_bytes(tiff(np.asarray(Image.open(file)).astype(kind)))
        if month == 2:
            shutil.rmtree(scans / "bright")
            shutil.rmtree(twins / "bright")
        tppr.learn(deep, scans, settings=tiny | {"window": "auto"})
        tppr.learn(plain, twins, settings=tiny)
    assert digests(deep) == digests(plain)
    assert scores(deep, scans) == scores(plain, twins)

    (scans / "dark/hot.tif").write_bytes(tiff(spread(GREY, 0, 16000).astype(kinds[0])))
    assert len(tppr.predict(deep, scans)) == 4
    assert "hot.tif (outside the model's range 0:4095 (it spans 0:16000)" in caplog.text


def test_sites_on_other_hosts_fix_one_range_together(tiny, tmp_path):
    hosts = Hosts(tmp_path, tiny)
    twins = [write_scans(tmp_path / f"twins{n}", 4 * n, False) for n in range(3)]
    for number, site in enumerate(hosts.workers):
        write_scans(tmp_path / f"{site}-images", 4 * number)
    for folder in ("a-images", "twins0"):
        shutil.rmtree(tmp_path / folder / "bright")
    hosts.learn()
    tppr.learn(tmp_path / "plain", twins, settings=tiny)
    assert scores(tmp_path / "a/model", tmp_path / "a-images") == scores(
        tmp_path / "plain", twins[0]
    )


def test_a_stored_model_goes_on_reading_each_picture_alone(default_model, tmp_path):
    card = shutil.copytree(default_model, tmp_path / "model") / "model.json"
    card.write_text(card.read_text().replace('"window": "fit"', '"window": "auto"'))
    tppr.learn(card.parent, write_scans(tmp_path / "scans"), settings={"window": "auto"})
    assert read_card(card.parent).preprocessing.window == "auto"


def test_a_model_of_format_1_keeps_its_mapping_and_warns_of_blanks(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "x"))
    values = spread(GREY, 0, 4095)
    Image.fromarray(values).save("scan.png")
    Image.fromarray((values / 257).round().astype(np.uint8)).save("as-it-saw-it.png")
    for month in range(2):
        assert scores("moments", "scan.png") == scores("moments", "as-it-saw-it.png")
        assert "almost blank: scan.png. This model keeps the older mapping" in caplog.text
        caplog.clear()
        tppr.learn("moments", write_scans(Path(f"scans{month}"), 4 * month))
    assert read_card(Path("moments")).preprocessing.window == "legacy"


def test_predict_says_which_page_it_used(taught_model, tmp_path, caplog):
    (tmp_path / "stack.tif").write_bytes(tiff(np.stack([GREY, GREY.T])))
    tppr.predict(taught_model, tmp_path / "stack.tif")
    assert "stack.tif (page 1 of 2)" in caplog.text


def test_prepared_pictures_give_the_onnx_file_the_scores_of_predict(settings, tmp_path):
    model, scans = tmp_path / "model", write_scans(tmp_path / "scans")
    tppr.learn(model, scans, settings=settings | {"window": "0:4095"})
    tppr.export(model, tmp_path / "model.onnx")
    kinds = {
        "transparent.png": encode(Image.fromarray(np.dstack([COLOUR // 4, GREY.T]))),
        "deep.png": encode(Image.fromarray(spread(GREY, 0, 1000)[:, :30])),
        "small.tif": tiff(spread(COLOUR, 0, 3000)[:5, :5]),
        "scan.dcm": dicom(spread(GREY, 0, 4095), bits=12),
    }
    for name, content in kinds.items():
        (scans / name).write_bytes(content)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata, paths = session.get_modelmeta().custom_metadata_map, [scans / n for n in kinds]
    inputs = tppr.prepare(paths, metadata["preprocessing"])
    (exported,) = session.run(None, {"pixel_values": inputs})
    assert -np.sort(-exported).ravel() == pytest.approx(scores(model, paths), abs=1e-3)
    for other_form in (kinds["deep.png"], Image.open(paths[1]), np.array(Image.open(paths[1]))):
        assert (tppr.prepare(other_form, metadata["preprocessing"]) == inputs[1]).all()


def test_preparing_needs_only_numpy_and_pillow_and_reads_an_older_export(tmp_path):
    Image.fromarray(np.full((4, 4), 257 * 51, np.uint16) + 1).save(tmp_path / "deep.png")
    steps = json.dumps({"image_size": 4, "mean": [0.1] * 3, "std": [0.5] * 3})
    program = (
        f"import sys, tppr; print(tppr.prepare(sys.argv[1], {steps!r}).mean(),"
        "*{'torch', 'pydantic', 'tifffile'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "deep.png"])
    assert float(printed) == pytest.approx(0.2)
    with pytest.raises(TpprError, match=r"gone\.png': No such file"):
        tppr.prepare(tmp_path / "gone.png", steps)
