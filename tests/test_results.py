"""The pages of results, against the result files that they are made from."""

import re
import shlex
from pathlib import Path

import pytest

import tppr
from tppr.experiments.reports.comparison import Comparison
from tppr.experiments.reports.writing import runs_of
from tppr.storage.comparison_folder import ComparisonFolder

ROOT = Path(__file__).parents[1]
PAGES = ("results", "findings")
PAGE = "".join((ROOT / f"docs/{name}.md").read_text("utf-8") for name in PAGES)
COMMANDS = {
    name: shlex.split(command)
    for command, name in re.findall(
        r"^tppr (compare [\w-]+(?: .*)?) --out runs/(\S+)", PAGE.replace("\\\n", ""), re.MULTILINE
    )
}


def stored(name):
    """Its runs, whatever their precision: the page says which ran in bf16."""
    folder = ComparisonFolder(ROOT / "results" / name)
    runs = runs_of(folder, folder.read_plan())
    for run in runs:
        run.settings.pop("precision", None)
        if run.settings.get("window") == "auto":  # their pictures have 8 bits, which both leave
            run.settings["window"] = "fit"
    return Comparison.of(name, runs)


def shown(spread):
    if spread is None:
        return "n/a"
    return f"{spread.mean:.1f}" + ("" if spread.deviation is None else f" ± {spread.deviation:.1f}")


def figures(row):
    return f"| {shown(row.final_accuracy)} / {shown(row.forgetting)} |"


def test_every_stored_table_has_its_command():
    assert COMMANDS.keys() == {folder.name for folder in (ROOT / "results").glob("*/")}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_asks_for_the_runs_that_are_stored(name, tppr_command, monkeypatch, tmp_path):
    """It fails once a default changes, and the table has to be measured again."""
    compare, plans = tppr.compare, []

    def noted(*arguments, **keywords):
        plans.append(compare(*arguments, **keywords))
        return plans[0]

    monkeypatch.setattr(tppr, "compare", noted)
    assert tppr_command(*COMMANDS[name], "--out", tmp_path, "--dry-run").code == 0
    for planned, run in zip(plans[0].runs, stored(name).runs, strict=True):
        assert run.settings.items() <= planned.settings.items()


@pytest.mark.parametrize("name", COMMANDS)
def test_the_page_shows_every_stored_row(name):
    comparison = stored(name)
    assert all(run.results for run in comparison.runs)
    assert not comparison.unequal_splits()
    assert [row.name for row in comparison.rows if figures(row) not in PAGE] == []


def test_the_readme_repeats_the_headline_table():
    readme = (ROOT / "README.md").read_text("utf-8")
    for row in stored("headline").rows:
        assert re.search(rf"\| `{row.name}`[^|]* {re.escape(figures(row))}", readme)
