import csv
import html
import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from browser import FLAGS, as_on_a_phone, chromium, click, overflow, texts
from helpers import FIXTURES, ROOT, files_of, write_classes

import tppr
from tppr import TpprError
from tppr.experiments.reports import pages
from tppr.experiments.reports.classes import class_results, galleries
from tppr.experiments.reports.comparison import Comparison, Run
from tppr.experiments.reports.comparison_figures import ComparisonFigures
from tppr.experiments.reports.run_figures import run_figures
from tppr.experiments.reports.sheets import as_csv, as_latex, as_markdown
from tppr.storage.comparison_folder import ComparisonFolder
from tppr.storage.files import tensor_bytes
from tppr.storage.results import Results, TaskResult

pytestmark = pytest.mark.usefixtures("with_pages")

RELEASED = FIXTURES / "format-1/run"
AWKWARD = ["<img src=x onerror=alert(1)>", r"$\nope{$ & 50%", "=1+1", "猫 {{ 7 }}"]


def made_up(matrix, **changes):
    """Results with two classes in each task."""
    tasks = [
        TaskResult(
            classes=[f"a{index}", f"b{index}"],
            site_images=[[3, 0], [1, 5]],
            accuracy=sum(row) / len(row),
            accuracy_by_task=row,
        )
        for index, row in enumerate(matrix)
    ]
    known = {"tasks": tasks, "accuracy_matrix": matrix, "final_accuracy": tasks[-1].accuracy}
    stored = Results.from_json((RELEASED / "results.json").read_bytes(), RELEASED)
    return stored.model_copy(update=known | {"confusion": []} | changes)


def run_of(name, seed, results, **settings):
    return Run(name, Path(f"{name}-{seed}-{settings}"), {"seed": seed} | settings, results)


@pytest.fixture(scope="module")
def awkward_run(tiny_settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    data = write_classes(folder / "data", dict.fromkeys(AWKWARD, 10))
    tppr.run(out=folder / "run", settings=tiny_settings | {"data": data, "tasks": 2})
    (folder / "run/synthetic").mkdir(exist_ok=True)
    sample = {"images": torch.zeros(3, 3, 8, 8).byte(), "labels": torch.tensor([0, 1, 0])}
    (folder / "run/synthetic/task-2.safetensors").write_bytes(tensor_bytes(sample))
    tppr.report(folder / "run")
    return folder / "run"


def test_class_names_stay_text_in_the_figures_for_papers(awkward_run):
    figures = {file.name for file in (awkward_run / "figures").iterdir()}
    names = "accuracy", "matrix", "loss", "traffic", "ranks", "sites"
    assert figures == {f"{name}.{kind}" for name in names for kind in ("svg", "pdf")}
    texts = set(ElementTree.parse(awkward_run / "figures/sites.svg").getroot().itertext())
    assert texts >= set(AWKWARD[1:])
    assert (awkward_run / "figures/sites.pdf").read_bytes().startswith(b"%PDF")


# Runs in a frame around the page, since the page itself allows no script.
INSPECTOR = """<iframe src="report.html" width="1200" height="900" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  all('details').forEach((node) => node.open = true);
  document.body.textContent = JSON.stringify({
    sections: all('section').map((node) => node.id),
    headline: page.querySelector('.headline dd').firstChild.textContent,
    classes: all('#classes td:first-child').map((node) => node.textContent),
    pictures: all('img').map((node) => node.naturalWidth),
    narrowest: Math.min(...all('svg').map((node) => node.getBoundingClientRect().width)),
    overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    outside: all('script, link, [src]:not([src^=data])').length,
  })"></iframe>"""


def test_the_page_in_a_browser(awkward_run, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("chromium is not installed")
    shutil.copy(awkward_run / "report.html", tmp_path)  # alone, as it would be in a mail
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = [*FLAGS, "--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'profile'}"]
    command = [browser, *flags, "--dump-dom", (tmp_path / "inspector.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.DOTALL)[1]))

    results = tppr.run(out=awkward_run)
    assert set(seen["sections"]) >= {"accuracy", "matrix", "loss", "traffic", "sites", "worst"}
    assert set(seen["sections"]) >= {"confusions", "ranks", "synthetic", "settings"}
    assert seen["headline"] == f"{results.final_accuracy:.2f} %"
    assert sorted(seen["classes"]) == sorted(AWKWARD)
    assert seen["pictures"] == [16, 8]
    assert seen["narrowest"] > 400
    assert (seen["overflow"], seen["outside"]) == (False, 0)


def test_the_bars_are_each_tasks_best_and_last_and_ranks_start_at_the_first_block():
    results = made_up([[60], [80, 90], [40, 50, 30]])
    results.tasks[2].log = {"protected_ranks": [[7, 9]]}
    figures = run_figures(results, {"tppr.first_block": 4})
    axes = figures["accuracy"].axes[0]
    assert [list(bars.datavalues) for bars in axes.containers] == [[80, 90, 30], [40, 50, 30]]
    assert list(axes.lines[0].get_ydata()) == [60, 85, 40]
    assert figures["ranks"].axes[0].lines[0].get_xydata().tolist() == [[4, 7], [5, 9]]
    assert "loss" not in figures


def test_classes_are_scored_from_the_confusion_and_students_stand_by_their_teachers():
    confusion = [(0, 0, 1), (0, 1, 1), (0, 3, 2), (1, 1, 4), (3, 2, 1), (3, 3, 4)]
    results = made_up([[70], [20, 10]], confusion=confusion)
    classes = list(class_results(results))
    assert [scored.accuracy for scored in classes] == [25, 100, None, 80]
    assert classes[0].mistakes == [("b1", 2), ("b0", 1)]
    assert [scored.holders for scored in classes[:2]] == [[(1, 3), (2, 1)], [(2, 5)]]
    results.tasks[1].student_accuracy = 33.0
    page = pages.run_page(run_of("run", 0, results), Path(), ["svg"])[0]
    assert "<tr><td>2<td>33.00<td>70.00" in page
    assert re.findall(r'"text">(\w+)<td>\d<td>\d of', page) == ["a0", "b1"]


def test_a_page_holds_a_bounded_number_of_synthetic_images():
    results = made_up([[50] * size for size in range(1, 101)])
    labels = torch.arange(1, 198).repeat(6)
    sample = torch.zeros(len(labels), 3, 4, 4).byte(), labels
    (gallery,) = galleries(results, dict.fromkeys(range(2, 101), sample))
    assert (gallery.task, gallery.missing) == (100, ["a0"])
    assert [pictures for _, pictures, _ in gallery.strips] == [4] * 197


def test_a_comparison_lines_up_runs_of_one_task_and_no_traffic():
    pooled = made_up([[95]], forgetting=None, bytes_up=0, bytes_down=0)
    steps = [made_up([[90], [last, last]], bytes_up=10, bytes_down=30) for last in (40, 60, 80)]
    runs = [*(run_of("_steps", *item) for item in enumerate(steps)), run_of("pooled", 0, pooled)]
    comparison = Comparison.of("", runs)
    assert "| pooled | 1 | 95.00 | n/a | 0 bytes |" in as_markdown(comparison)
    figures = ComparisonFigures(comparison).draw()
    axes = figures["curves"].axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[2, 90], [4, 60]]
    assert {y for x, y in axes.collections[0].get_paths()[0].vertices if x == 4} == {40, 80}
    assert [text.get_text() for text in figures["curves"].legends[0].texts] == ["_steps", "pooled"]
    point, level = figures["traffic"].axes[0].lines
    assert (point.get_xydata().tolist(), level.get_ydata()) == ([[40, 60]], [95, 95])


def test_a_sweep_is_drawn_as_lines_and_other_splits_are_noticed():
    runs = [run_of("one", 0, made_up([[100 - n]]), clients=n) for n in (20, 5, 10)]
    other = run_of("two", 0, made_up([[1]]), clients=5)
    assert Comparison.of("", [*runs, other]).unequal_splits() == []
    other.results.tasks[0].site_images.reverse()
    comparison = Comparison.of("", [*runs, other])
    assert comparison.unequal_splits() == [other]
    line = ComparisonFigures(comparison).draw()["final"].axes[0].lines[0]
    assert line.get_xydata().tolist() == [[5, 95], [10, 90], [20, 80]]


def test_names_stay_text_in_every_table(tmp_path):
    names = ["=2|*b*", r"[a]_1 & 5% \x{#}--λ", "<i>"]
    comparison = Comparison.of("<b>", [run_of(name, 0, made_up([[50]])) for name in names])
    assert r"| =2\|\*b\* |" in as_markdown(comparison)
    assert r"{[}a]\_1 \& 5\% \textbackslash{}x\{\#\}-{}-$\lambda$ & 1 &" in as_latex(comparison)
    rows = csv.DictReader(as_csv(comparison).removeprefix("\ufeff").splitlines())
    assert [row["name"] for row in rows] == ["'=2|*b*", *names[1:]]
    page = pages.comparison_page(comparison, tmp_path, ["svg"])[0]
    assert "&lt;i&gt;" in page
    assert not re.search("<[ib]>", page)


def test_a_released_run_gets_its_page_and_nothing_else_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED.parent, tmp_path / "released"))
    results = tppr.run(out="run")
    after = files_of(Path("run"))
    assert f"{results.final_accuracy:.2f} %" in after.pop(Path("report.html")).decode()
    assert after == files_of(RELEASED)


def test_a_failure_to_draw_loses_nothing(tiny_settings, tmp_path, monkeypatch, caplog):
    (tmp_path / "grid.toml").write_text('method = "frozen"')
    with monkeypatch.context() as patch:
        patch.setattr(pages, "figure_files", lambda *_: 1 / 0)
        done = tppr.compare(tmp_path / "grid.toml", out=tmp_path / "out", settings=tiny_settings)
    assert caplog.text.count("saved, but not their report: division by zero") == 3
    assert done.runs[0].results.final_accuracy > 50
    assert (tmp_path / "out/table.csv").exists()
    tppr.compare(tmp_path / "grid.toml", out=tmp_path / "out", settings=tiny_settings)
    assert (tmp_path / "out/figures/curves.pdf").exists()
    assert 'href="runs/frozen-seed-2023/report.html"' in (tmp_path / "out/report.html").read_text()


def test_runs_made_apart_are_grouped_by_their_settings(tppr_command, tmp_path):
    config = (RELEASED / "config.toml").read_text()
    for name, seed, rounds, final in [("a", 1, 2, 10), ("b", 2, 2, 20), ("c", 1, 5, 70)] * 2:
        folder = tmp_path / "runs" / name
        folder = folder.with_name(f"{name}-again") if folder.exists() else folder
        folder.mkdir(parents=True)
        seeded = re.sub(r"seed = \d+", f"seed = {seed}", config)
        (folder / "config.toml").write_text(
            re.sub(r"rounds = \d+", f"rounds = {rounds}", seeded, count=1)
        )
        (folder / "results.json").write_bytes(made_up([[final]]).to_json())
    code, out, err = tppr_command(
        "report", *sorted(tmp_path.glob("runs/*")), "--out", tmp_path / "all"
    )
    assert (code, out) == (0, f"Wrote {tmp_path / 'all/report.html'}\n")
    assert err.count("repeats another run's settings and seed") == 3
    table = (tmp_path / "all/table.md").read_text("utf-8")
    assert "| tppr, rounds=2 | 2 | 15.00 ± 7.07 |" in table
    assert "| tppr, rounds=5 | 1 | 70.00 |" in table


def test_what_cannot_be_reported_on_is_named(tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    (tmp_path / "table.csv").write_text("my own")
    before = files_of(tmp_path)
    for sources, out, message in [
        ([run, tmp_path / "missing"], None, "does not exist"),
        (run / "results.json", None, "is a file"),
        (run / "model", None, "holds no finished run"),
        (tmp_path, None, "table.csv' is in the way"),
        (run, tmp_path, "table.csv' is in the way"),
        (RELEASED, run, "has a report of its own"),
    ]:
        with pytest.raises(TpprError, match=message):
            tppr.report(sources, out=out)
    assert files_of(tmp_path) == before
    (run / "results.json").write_text("{")
    with pytest.raises(TpprError, match="is damaged"):
        tppr.report(run)
    (run / "results.json").unlink()
    with pytest.raises(TpprError, match="has not finished"):
        tppr.report(run)


def test_a_used_folder_keeps_only_the_new_report(tmp_path):
    tppr.report(FIXTURES / "format-2/comparison", out=tmp_path)
    (tmp_path / "figures/mine.pdf").write_text("The user's own.")
    tppr.report(RELEASED, out=tmp_path)
    tppr.report(RELEASED, out=tmp_path / "new")
    names = {file for file in files_of(tmp_path) if file.parts[0] != "new"}
    assert names == {*files_of(tmp_path / "new"), Path("figures/mine.pdf")}


def test_one_winner_its_settings_a_link_back_and_a_phone(tmp_path):
    folder = shutil.copytree(ROOT / "results/headline", tmp_path / "headline")
    stored = ComparisonFolder(folder)
    for entry in stored.read_plan().entries:
        stored.run(entry.folder).write_config(entry.settings)
    *_, report = tppr.report([folder / "runs/lander-seed-2023", folder])
    with chromium(tmp_path) as page:
        as_on_a_phone(page)
        page.get(report.as_uri())
        best = texts(page, "#best dd")[0].partition("\n")[0]
        assert texts(page, ".stacks tr:nth-child(2) td:first-child")[-2:] == [best] * 2
        assert texts(page, "#settings details[open] summary") == [best]
        assert overflow(page, ".scroll") == 0
        page.get(page.find_element("css selector", "#runs a").get_attribute("href"))
        assert texts(page, "header p")[0].startswith(f"{best} · ")
        assert ("resnet." in texts(page, "#settings")[0], overflow(page, ".scroll")) == (False, 0)
        click(page, "← The comparison")
        assert page.current_url == report.as_uri()
