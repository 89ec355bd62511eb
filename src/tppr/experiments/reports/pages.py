"""Fill the HTML templates. A page holds its figures, and runs no script."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath
from urllib.parse import quote

import jinja2
from rich.filesize import decimal

from tppr.core.progress import clock
from tppr.core.settings_files import Flat
from tppr.core.text import count_of, printable, storable
from tppr.experiments.reports.classes import class_results, galleries
from tppr.experiments.reports.comparison import Comparison, Row, Run, as_text, unfixed
from tppr.experiments.reports.comparison_figures import MOST_NAMES, MOST_SPLITS, ComparisonFigures
from tppr.experiments.reports.drawing import figure_files, inline
from tppr.experiments.reports.ranking import accuracy_of, by_accuracy, ranking
from tppr.experiments.reports.run_figures import run_figures
from tppr.experiments.reports.sheets import count, sheets
from tppr.methods.ingredients.recipes import with_recipe
from tppr.storage.comparison_folder import ComparisonFolder
from tppr.storage.results import Results
from tppr.storage.run_folder import PAGE, RunFolder, recipe_of

Page = tuple[str, dict[str, bytes]]
"""The HTML, and its figures' files."""

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("tppr.experiments.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: storable(printable(value)) if type(value) is str else value,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "inline": inline,
    "size": decimal,
    "clock": clock,
    "amount": count,
    "setting": as_text,
    "figure": lambda value: "n/a" if value is None else f"{value:.2f}",
    "of": count_of,
}


def run_page(run: Run, home: Path, formats: Sequence[str]) -> Page:
    results, folder = run.results, RunFolder(run.folder)
    assert results
    figures = figure_files(lambda: run_figures(results, run.settings), formats)
    classes = list(class_results(results))
    confusions = [(scored, *mistake) for scored in classes for mistake in scored.mistakes]
    numbers = range(1, len(results.tasks) + 1)
    samples = {task: sample for task in numbers if (sample := folder.read_synthetic(task))}
    outer = run.folder.resolve().parent.parent
    html = _TEMPLATES.get_template("run.html").render(
        title=run.folder.resolve().name,
        results=results,
        facts=_facts(
            run.settings | {"method": with_recipe(run.name, recipe_of(run.settings))}, [results]
        ),
        settings=_in_effect(run.settings),
        back=_link(outer, home, may_come=True)
        if ComparisonFolder(outer).plan_file.exists()
        else None,
        figures=figures,
        classes=classes,
        confusions=confusions,
        galleries=list(galleries(results, samples)),
    )
    return html, figures


def comparison_page(comparison: Comparison, home: Path, formats: Sequence[str]) -> Page:
    """`home` is the folder that the page goes to, for its links to the runs' own pages."""
    comparison = by_accuracy(comparison)
    plots, runs = ComparisonFigures(comparison), comparison.runs
    figures = figure_files(plots.draw, formats)
    results = [run.results for run in runs if run.results]
    values: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for run in runs:
        for key, value in _in_effect(unfixed(run.settings)).items():
            values[key][as_text(value)] = None
    shared = {
        key: next(iter(texts))
        for key, texts in values.items()
        if len(texts) == 1 and all(key in run.settings for run in runs)
    }
    html = _TEMPLATES.get_template("comparison.html").render(
        title=comparison.title,
        comparison=comparison,
        results=results,
        facts=_facts(shared, results),
        sheets=sheets(comparison),
        figures=figures,
        wide=plots.wide,
        cut=plots.cut and (MOST_NAMES, MOST_SPLITS),
        unequal=comparison.unequal_splits(),
        links={run.folder: _link(run.folder, home) for run in runs},
        settings=shared,
        varied=[(row, _own_settings(row, shared)) for row in comparison.rows],
        best=[(row, accuracy_of(row).mean) for row, best in ranking(comparison) if row is best],
    )
    return html, figures


def _in_effect(settings: Flat) -> Flat:
    """A method's settings also cover encoders and recipes that the run did not use."""
    unused: tuple[str, ...] = () if settings.get("backbone") == "resnet18" else ("resnet.",)
    unused += ("synthesis.",) if settings.get("lander.pool") == "none" else ()
    return {key: value for key, value in settings.items() if not key.startswith(unused)}


def _own_settings(row: Row, shared: Flat) -> Flat:
    own = _in_effect(row.runs[0].settings)
    return {key: value for key, value in own.items() if key not in shared and key != "seed"}


def _facts(settings: Flat, results: list[Results]) -> list[str]:
    """A line for the page's head, of what all the runs have in common."""
    short = {key: PurePath(as_text(value)).name for key, value in settings.items()}
    classes = {len(finished.class_names) for finished in results}
    short["classes"] = str(*classes) if len(classes) == 1 else ""
    if short.get("clients") == "1":
        short.pop("beta", None)
    forms = {
        "method": "{}",
        "data": "{}",
        "backbone": "{}",
        "image_size": "{} px",
        "classes": "{} classes",
        "tasks": "{} tasks",
        "clients": "{} sites",
        "beta": "β {}",
        "seed": "seed {}",
        "evaluate_on": "scored on {} images",
    }
    singular = {"1 classes": "1 class", "1 tasks": "1 task", "1 sites": "1 site", "β iid": "IID"}
    facts = [form.format(short[key]) for key, form in forms.items() if short.get(key)]
    return [singular.get(fact, fact) for fact in facts]


def _link(folder: Path, home: Path, may_come: bool = False) -> str | None:
    """To the folder's page. A comparison's is written after those of its runs."""
    page = (folder / PAGE).resolve()
    if not (may_come or page.exists()) or page.anchor != home.resolve().anchor:
        return None
    return quote(os.fsencode(Path(os.path.relpath(page, home.resolve())).as_posix()))
