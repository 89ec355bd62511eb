import json
import subprocess
import sys
from importlib import metadata

import huggingface_hub
import numpy as np
import pytest
import tomli_w
import torch

import tppr
from tppr.config.resolving import RunSettings, resolve
from tppr.experiments.presets import preset_names, read_preset
from tppr.methods import all_methods


@pytest.fixture
def config(tiny_settings, tmp_path):
    (tmp_path / "tiny.toml").write_text(tomli_w.dumps(tiny_settings))
    return tmp_path / "tiny.toml"


def test_a_run_prints_its_table_on_standard_output(tppr_command, config, tmp_path):
    code, out, err = tppr_command("run", config, "--out", tmp_path / "run", "--set", "tppr.mix=0.7")
    assert code == 0
    assert all(row in out for row in ("Final accuracy", "Mean accuracy", "Forgetting", "Traffic"))
    assert "Task 3/3" in err
    assert "Task" not in out
    assert "mix = 0.7" in (tmp_path / "run/config.toml").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing", "'missing' does not exist"),
        ("--method tpr", "Unknown method 'tpr'"),
        ("--preset huge", "Unknown preset 'huge'"),
        ("--set train.bach=3", "Did you mean 'train.batch'?"),
        ("--set alpha=0.3", "Did you mean 'tppr.alpha'?"),
        ("--set rounds", "KEY=VALUE"),
        ("--set train.prompt_lr=nan", "'train.prompt_lr': should be a finite number"),
        ("--set synthesis.side=30", "multiple of 4"),
        ("--set tppr.first_block=3", "below the encoder's 3 blocks"),
        ("--set text.encoder=.", "cannot be used as a text encoder"),
        ("--beta 0", "'beta': must be a number above 0"),
        ("--beta -1", "'beta': must be a number above 0"),
        ("--beta 0,5", "such as 0.5"),
        ("--tasks 7", "only 6 classes"),
        ("--classes 7", "has only 6"),
        ("--clients 0", "'clients'"),
        ("--image-size 9", "multiple of 4"),
        ("--device tpu", "'device'"),
        ("--backbone nobody/nothing", "could be downloaded"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    tppr_command, config, tmp_path, monkeypatch, arguments, message
):
    def offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.chdir(tmp_path)
    code, out, err = tppr_command("run", config, "--out", "run", *arguments.split())
    assert (code, out) == (1, "")
    assert message in err
    assert len(err.splitlines()) == 1
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_missing_device_is_named(tppr_command, config, tmp_path):
    assert (
        "'cuda' is not available"
        in tppr_command("run", config, "--out", tmp_path / "r", "--device", "cuda").err
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rounds = ", "not valid TOML"),
        ("# é".encode("cp1252"), "not UTF-8"),
        (b"", "No 'data'"),
    ],
)
def test_bad_settings_files(tppr_command, tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    assert message in tppr_command("run", tmp_path / "bad.toml", "--out", tmp_path / "run").err


@pytest.mark.parametrize("setting", ["lander.map_lr=1e30", "synthesis.generator_lr=1e30"])
def test_a_loss_that_stops_being_finite_ends_the_run(tppr_command, config, tmp_path, setting):
    code, _, err = tppr_command("run", config, "--out", tmp_path / "run", "--set", setting)
    assert code == 1
    assert "stopped being finite" in err
    assert not (tmp_path / "run/results.json").exists()


@pytest.mark.parametrize("preset", preset_names())
@pytest.mark.parametrize("method", all_methods())
def test_every_preset_suits_every_method(preset, method):
    config = resolve(RunSettings, read_preset(preset), flags={"method": method})
    assert isinstance(config.method, all_methods()[method].settings)


def failing_with(error):
    def fail(_):
        raise error

    return fail


@pytest.mark.parametrize(
    "info",
    [
        lambda _: torch.empty(2**60, dtype=torch.uint8),
        lambda _: np.empty(2**60, np.uint8),
        failing_with(torch.OutOfMemoryError("Tried to allocate 2.00 GiB")),
        failing_with(RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be…")),
        failing_with(RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")),
    ],
)
def test_a_failed_allocation_is_called_out_of_memory(tppr_command, monkeypatch, info):
    monkeypatch.setitem(vars(tppr), "info", info)
    code, _, err = tppr_command("info", "model")
    assert (code, len(err.splitlines())) == (1, 1)
    assert err.startswith("Error: Out of memory.")


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: an illegal memory access was encountered",
        "more than one element of the written-to tensor refers to a single memory location",
        "cannot open 'CUDA out of memory.png'",
    ],
)
def test_another_error_that_speaks_of_memory_is_not(tppr_command, monkeypatch, message):
    monkeypatch.setitem(vars(tppr), "info", failing_with(RuntimeError(message)))
    with pytest.raises(RuntimeError, match=message):
        tppr_command("info", "model")


@pytest.fixture
def passed_on(tppr_command, monkeypatch):
    """The keywords with which a command calls the library's function of its name."""

    def call(line):
        name, *arguments = line.split()
        keywords = {}

        def note(*_, progress=None, **given):
            keywords.update(given)
            raise tppr.TpprError("Noted.")

        monkeypatch.setitem(vars(tppr), name, note)
        assert tppr_command(name, *arguments).err == "Error: Noted.\n"
        return keywords

    return call


def test_a_group_holds_the_flags_that_were_given_and_no_others(passed_on):
    assert passed_on("predict model a.png") == {"top": 1, "heat_maps": None}
    given = passed_on("predict model a.png --threshold 0 --device cpu")
    assert given == {"top": 1, "heat_maps": None, "threshold": 0, "device": "cpu"}
    given = passed_on("learn model --site a --seed 0 --set train.batch=2 --max-drop 0 --relabel")
    settings = {"seed": 0, "train.batch": "2"}
    assert given == {"settings": settings, "read": {}, "max_drop": 0, "relabel": True}


@pytest.mark.parametrize("line", ["forget model a", "learn model --site a --relabel"])
def test_images_are_taken_out_inexactly_only_on_request(passed_on, line):
    assert not passed_on(line).get("inexact")
    assert passed_on(f"{line} --inexact")["inexact"] is True


def test_export_writes_a_folder_that_info_calls_predict_only(tppr_command, default_model, tmp_path):
    shipped = tmp_path / "shipped"
    assert tppr_command("export", default_model, "--folder", shipped).out == f"Wrote {shipped}\n"
    for model, expected in ((default_model, False), (shipped, True)):
        described = json.loads(tppr_command("info", model, "--format", "json").out)
        assert described["predict_only"] is expected
        assert ("Predict-only" in tppr_command("info", model).out) is expected


def test_export_must_be_told_what_to_write(tppr_command, default_model):
    code, _, err = tppr_command("export", default_model)
    assert (code, "--onnx FILE, --folder DIR" in err) == (1, True)


def test_the_version_needs_no_command(tppr_command):
    assert tppr_command("--version") == (0, f"tppr {metadata.version('tppr')}\n", "")


def test_help_marks_a_required_flag_in_plain_brackets(tppr_command):
    assert " [required]" in tppr_command("learn", "--help").out
    assert "\\[" not in tppr_command("learn", "--help").out


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "tppr", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--preset" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pydantic"}
