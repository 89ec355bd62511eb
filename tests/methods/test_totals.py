"""The default method and its presets."""

import logging
from types import SimpleNamespace

import pytest
import torch
from helpers import Federation, stop_at_write
from hosts import write_digits

import tppr
from tppr import TpprError
from tppr.config.lessons import lesson_config
from tppr.data import streams
from tppr.experiments.grid import read_grid
from tppr.methods.ingredients import summing
from tppr.methods.totals import TotalsOptions, chosen_readout
from tppr.nn.encoders.readout import POOLINGS, Tap
from tppr.statistics.sums import Statistics
from tppr.storage.model_folder import read_card


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_digits(folder / "new", dict.fromkeys(range(4), 15), 100)
    write_digits(folder / "train", {0: 12, 1: 9, 2: 6, 3: 1}, 0)
    return folder


@pytest.fixture(scope="module")
def taught_at_once(tiny, digits):
    tppr.learn(digits / "model", digits / "train", settings=tiny)
    return digits / "model"


def test_no_flags_give_a_calibrated_model_of_totals(taught_at_once, tppr_command):
    info = tppr.info(taught_at_once)
    assert (info.method, info.preset, info.int8, info.calibrated) == (
        "totals",
        "default",
        True,
        True,
    )
    assert "in int8   Preset: default" in tppr_command("info", taught_at_once).out


def test_a_lesson_holds_nothing_out_and_says_how_long_it_takes(tiny, digits, tmp_path, caplog):
    seen = []
    with caplog.at_level(logging.INFO):
        tppr.learn(tmp_path / "model", digits / "train", settings=tiny, progress=seen.append)
    assert caplog.text.index("Expected time for the lesson") < caplog.text.index("Teaching 28")
    assert "Calibrating" not in {status.activity for status in seen}


@pytest.mark.parametrize("method", ["totals", "frozen"])
def test_an_interrupted_pass_goes_on_from_its_last_sums(
    tiny, digits, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(streams, "_IMAGES_AT_ONCE", 8)
    monkeypatch.setattr(summing, "_SECONDS_WORTH_SAVING", 0)
    passed, pixels_of = [], summing.pixels_of
    monkeypatch.setattr(summing, "pixels_of", lambda d: passed.append(len(d)) or pixels_of(d))

    def learn(name):
        passed.clear()
        tppr.learn(tmp_path / name, digits / "train", settings=tiny | {"method": method})
        return read_card(tmp_path / name).sha256, sum(passed)

    unbroken, images = learn("unbroken")
    with monkeypatch.context() as patch:
        stop_at_write(patch, 3)
        with pytest.raises(KeyboardInterrupt):
            learn("model")
    assert learn("model") == (unbroken, images - 16)
    assert {path.name for path in tmp_path.iterdir()} == {"unbroken", "model"}


def test_a_site_sends_its_task_s_rows_and_a_triangle(backbone, tiny_settings):
    federation = Federation(backbone, tiny_settings, method="totals", clients=1)
    width = federation.learn()[-1][-1].state.statistics.width
    assert +federation.traffic.up == {
        "counts": 6 * 8,
        "class_sums": 6 * width * 8,
        "second_moment": 3 * width * (width + 1) // 2 * 8,
    }
    assert federation.traffic.down.total() == 0


@pytest.mark.parametrize(
    ("poolings", "widths", "expected"),
    [
        (POOLINGS, [768] * 12, "class 12, mean 9, mean 6, mean 3"),
        (POOLINGS, [1536] * 40, "class 40, mean 30"),
        (POOLINGS, [4096] * 2, "class 2"),
        (POOLINGS, [8], "class 1, mean 1"),
        (["mean"], [256, 512, 1024, 2048], "mean 4, mean 3"),
    ],
)
def test_stored_sums_rest_on_this_choice_of_depths(poolings, widths, expected):
    taps = {Tap(kind, depth): width for depth, width in enumerate(widths, 1) for kind in poolings}
    readout = chosen_readout(TotalsOptions(), SimpleNamespace(taps=taps, depth=len(widths)))
    assert ", ".join(map(str, readout)) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ("totals", "facebook/dinov2-base", 224, "int8")),
        ({"preset": " Best"}, ("totals", "facebook/dinov2-base", 224, "int8")),
        ({"preset": "fast", "image_size": 98}, ("totals", "facebook/dinov2-small", 98, "int8")),
        ({"precision": "fp32"}, ("totals", "facebook/dinov2-base", 224, "fp32")),
        ({"method": "frozen"}, ("frozen", "facebook/dinov2-small", 112, "auto")),
        ({"method": "moments"}, ("moments", "facebook/dinov2-small", 112, "auto")),
        ({"rounds": 2}, ("totals", "facebook/dinov2-base", 224, "int8")),
    ],
)
def test_what_a_new_model_gets(hub_is_tiny, flags, expected):
    setup = lesson_config(None, flags)[0].general
    assert (setup.method, setup.backbone, setup.image_size, setup.precision) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"preset": "quick"}, "presets are: best, default, fast"),
        ({"preset": "fast", "method": "lander"}, "'fast' is for totals and tppr"),
        ({"preset": "fast", "method": "tppr", "recipe": "standard"}, "ask for tppr\\."),
        ({"method": "tppr", "recipe": "querys"}, "totals, queries; got 'querys'"),
        ({"method": "moments", "precision": "int8"}, "'moments' trains"),
    ],
)
def test_settings_that_contradict_each_other(hub_is_tiny, flags, message):
    with pytest.raises(TpprError, match=message):
        lesson_config(None, flags)


def test_the_published_recipe_has_the_presets_settings(hub_is_tiny):
    cells = read_grid("presets-cifar100").cells({})
    assert [cell.name for cell in cells] == ["fast", "default", "best"]
    for cell in cells:
        preset = lesson_config(None, {"preset": cell.name})[0]
        assert preset.as_table().items() <= cell.config.as_table().items()


def test_a_preset_may_be_given_again_but_not_changed(tiny, digits, tmp_path, tppr_command):
    model = tmp_path / "model"
    tppr.learn(model, digits / "train", preset="fast", settings=tiny)
    for flags, message in [
        (["--preset", "best"], "not made with the preset 'best'"),
        (["--set", "precision=fp32"], "made with precision = int8"),
        (["--set", "totals.width=64"], "made with totals.width = 2304"),
    ]:
        code, _, err = tppr_command("learn", model, "--site", digits / "new", *flags)
        assert (code, message in err) == (1, True)
    assert tppr_command("learn", model, "--site", digits / "new", "--preset", "fast").code == 0
    assert (read_card(model).preset, len(read_card(model).tasks)) == ("fast", 2)


def test_a_run_s_model_is_calibrated_and_goes_on_in_int8(tiny_settings, digits, tmp_path):
    tppr.run(out=tmp_path, settings=tiny_settings | {"method": "totals", "precision": "int8"})
    assert tppr.info(tmp_path / "model").calibrated
    info = tppr.learn(tmp_path / "model", digits / "train")
    assert (info.int8, len(info.classes)) == (True, 10)


def test_a_class_that_returns_adds_to_its_own_row():
    rows = Statistics.of(torch.eye(2), torch.arange(2), 2).spread((3, 1), 4)
    assert rows.counts.tolist() == [0, 1, 0, 1]
    assert rows.class_sums.tolist() == [[0, 0], [0, 1], [0, 0], [1, 0]]
