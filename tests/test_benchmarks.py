"""That the benchmarks still run against the library. Their timings are not judged here."""

import ast
import json
import re
import runpy

import pytest
from helpers import ROOT

from benchmarks import speed
from tppr.core.settings_files import Presets

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def benchmark(monkeypatch, capsys):
    """Run one as its command would, but in this process, and return what it printed."""
    monkeypatch.syspath_prepend(BENCHMARKS)

    def run(name, *arguments, settings=None):
        assignments = [f"--set={key}={value}" for key, value in (settings or {}).items()]
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments), *assignments])
        runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def tiny_presets(tiny, monkeypatch):
    """Those of `learn`, on a tiny encoder."""
    read = Presets.read
    tiny = tiny | {f"per_method.totals.{key}": value for key, value in tiny.items()}
    monkeypatch.setattr(Presets, "read", lambda presets, name: read(presets, name) | tiny)


@pytest.mark.parametrize("name", sorted(file.stem for file in BENCHMARKS.glob("*.py")))
def test_the_library_has_all_that_a_benchmark_imports(name):
    """Also for those that are too slow to run here, or start other programs."""
    for node in ast.walk(ast.parse((BENCHMARKS / f"{name}.py").read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "tppr":
            exec(ast.unparse(node), {})


def test_our_round_and_the_literal_one_agree(benchmark, learn_settings):
    flags = "--json", "--clients=2", "--steps=3", "--repeats=1"
    settings = learn_settings | {"method": "tppr", "device": "cpu"}
    figures = json.loads(benchmark("speed", *flags, settings=settings))
    assert figures["images_per_round"] == 2 * 3 * (4 + 4)  # real and replayed ones in each step
    assert figures["relative_prompt_difference"] < 1e-3


def test_the_default_model_s_pass_is_timed_in_its_own_precision(benchmark, tiny):
    printed = benchmark("speed", "--features=9", "--json", settings=tiny | {"device": "cpu"})
    assert json.loads(printed)["precision"] == "int8"


def test_a_median_is_steady_only_after_enough_close_repeats():
    assert not speed.is_steady([2.0] * 3)
    assert not speed.is_steady([2.0, 2.5] * 8)
    assert speed.is_steady([2.0, 2.02] * 8 + [9.0])


def test_the_forecast_of_one_pass_has_the_flops_of_its_run(benchmark, tiny, colour_folder):
    settings = tiny | {"classes": 6, "tasks": 2}
    printed = benchmark("forecast", "frozen", "--data", colour_folder, settings=settings)
    assert re.search(r"^\| `frozen` \|.*\| [+-]0% \|$", printed, re.MULTILINE)


def test_a_second_task_moves_the_first_one_s_features_by_its_step(benchmark, tiny_settings):
    # At the recipe's own rate, so few steps would not show in three decimals.
    settings = tiny_settings | {"classes": 4, "tasks": 2, "rounds": 1, "train.prompt_lr": 0.1}
    rows = "--only=no projection", "--only=no projection, half the step"
    printed = benchmark("drift", *rows, settings=settings)
    whole, half = map(float, re.findall(r"\| no projection.*? \| (\S+) \|", printed))
    assert whole > half > 0


def test_the_student_is_set_beside_each_stored_run(benchmark):
    runs = list(ROOT.glob("results/synthesis/runs/*"))
    assert f"Correlation over {len(runs)} runs" in benchmark("student", ROOT / "results/synthesis")


def test_cross_validation_tells_the_colours_apart(benchmark, tiny_presets, colour_folder):
    printed = benchmark("cross_validation", colour_folder, "--preset=fast", "--folds=2")
    assert float(re.search(r"(\S+) % of 90 images", printed)[1]) > 90


def test_the_head_is_scored_on_whole_and_on_cut_classes(benchmark, tiny_presets, colour_folder):
    printed = benchmark("totals", "--data", colour_folder)
    assert "Accuracy: 100.00 %\n" in printed
    assert "  ours: 100.00 %, 100.00 %\n" in printed


def test_the_sites_benchmark_sets_the_corrected_head_beside_the_plain_one(
    benchmark, tiny, shared_data
):
    printed = benchmark("sites", shared_data, "--validation", "--only", "one_class", settings=tiny)
    figures = re.search(r"`blood-cells`.*\| (\S+) / \S+ → (\S+) / ", printed)
    assert float(figures[2]) > float(figures[1])


def test_the_queries_benchmark_sets_tppr_beside_the_default(benchmark, tiny_presets, shared_data):
    printed = benchmark("queries", shared_data, "one-lab", "--validation", "--set=rounds=1")
    default, ours = re.search(r"The other classes \| (\S+) → (\S+) ", printed).groups()
    assert min(float(default), float(ours)) > 100 / 5  # chance
