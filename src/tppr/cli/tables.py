"""Results as tables for a terminal."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

import tppr
from tppr.core.errors import name_some
from tppr.core.progress import clock
from tppr.core.text import in_words, printable

if TYPE_CHECKING:
    from tppr.model.inference.figures import DefectDetection, Scores

_SITES_ABREAST, _MOST_UNTESTED = 5, 10

Interval = tuple[float, float]


def _table(headers: list[str], rows: Iterable[Iterable[object]], left: int = 1) -> Table:
    """The first `left` columns hold names, the others figures."""
    table = Table(box=box.SIMPLE_HEAD)
    for column, header in enumerate(headers):
        table.add_column(
            _cell(header), justify="left" if column < left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: object) -> Text:
    if isinstance(value, datetime):
        value = f"{value.astimezone():%Y-%m-%d %H:%M}"
    elif isinstance(value, float):
        value = f"{value:.1f}"
    return Text("n/a" if value is None else printable(str(value)))


def run_summary(results: "tppr.Results") -> Table:
    from tppr.methods.ingredients.recipes import with_recipe

    rows = {
        "Final accuracy (%)": f"{results.final_accuracy:.2f}",
        "Mean accuracy (%)": f"{results.mean_accuracy:.2f}",
        "Forgetting (points)": None if results.forgetting is None else f"{results.forgetting:.2f}",
        "Traffic up": decimal(results.bytes_up),
        "Traffic down": decimal(results.bytes_down),
        "Compute": None if results.flops is None else in_words(results.flops),
        "Time": clock(results.seconds),
    }
    return _table(["Method", with_recipe(results.method, results.recipe)], rows.items())


def comparison_summary(comparison: "tppr.Comparison") -> Table:
    from tppr.experiments.reports.sheets import full_sheet

    sheet = full_sheet(comparison)
    table = _table(sheet.headers, sheet.rows, sheet.left)
    table.collapse_padding, table.pad_edge = True, False  # to fit 80 columns
    for column in table.columns[sheet.left :]:
        column.no_wrap = True
    return table


def model_summary(info: "tppr.ModelInfo") -> Group:
    rows = (
        (c.name, c.images, c.task, c.learned_at or "in a run", name_some(c.sites, 3).rstrip("."))
        for c in info.classes
    )
    preset = f"   Preset: {printable(info.preset)}" if info.preset else ""
    facts = (
        f"Method: {info.method}, on {printable(info.backbone)} at {info.image_size} px"
        f"{' in int8' if info.int8 else ''}{preset}\n"
        f"Classes: {len(info.classes)}   Lessons: {info.tasks}   "
        f"Scores: {'calibrated' if info.calibrated else 'not calibrated'}   "
        f"Previous version: {'kept' if info.can_restore else 'none'}"
    )
    facts += "".join(f"\n{printable(line)}" for line in _on_purpose(info))
    if info.predict_only:
        facts += "\nPredict-only: it holds no statistics, and can neither learn nor be corrected."
    if budget := info.privacy:
        facts += (
            f"\nPrivacy budget: ε = {budget.epsilon:g}, δ = {budget.delta:g} for each image, over "
            "the model's life. The counts have noise."
        )
    shown = None if any(known.sites for known in info.classes) else -1
    headers = ["Class", "Images", "Lesson", "Learned", "Sites"]
    tables: list[RenderableType] = [_table(headers[:shown], (row[:shown] for row in rows))]
    if info.untested:
        tables.append(Text(_on_untested(info.untested)))
    if info.corrections:
        made = ((correction.what, correction.made_at) for correction in info.corrections)
        tables.append(_table(["Correction", "Made"], made))
    return Group(Text(facts), *tables)


def _on_purpose(info: "tppr.ModelInfo") -> Iterator[str]:
    if info.multi_label:
        yield "An image may have several labels, or none."
    if info.tiles:
        yield f"Tiles: {info.tiles} along the longer side"
    if info.good:
        point, origin = info.operating_point, "the default; see tppr threshold"
        if point:
            origin = f"{'outdated; ' * point.outdated}set to miss at most {point.miss_at_most:g} %"
        least = point.threshold if point else 1
        yield f"Good class: {info.good}   Rejects from a defect score of {least:.3f} ({origin})"


def _on_untested(untested: list[dict[str, str]]) -> str:
    by_site: dict[str, list[str]] = {}
    for pair in untested:
        by_site.setdefault(pair["site"], []).append(pair["class"])
    lines = [f"Untested at '{site}': {name_some(names)}" for site, names in sorted(by_site.items())]
    more = [f"And at {len(lines) - _MOST_UNTESTED} more sites."] * (len(lines) > _MOST_UNTESTED)
    advice = (
        "Where a site's images look different, the model may miss those classes there. A few "
        "labelled images of them from that site settle it, and each site's unlabelled images help."
    )
    return "\n".join(map(printable, [*lines[:_MOST_UNTESTED], *more, advice]))


def audit_summary(result: "tppr.Audit") -> Group:
    headline = (
        f"Membership AUC: {result.membership_auc:.3f}, by the test '{result.strongest_test}'\n"
        f"Taught images found while 1 % of the others are accused: "
        f"{100 * result.true_positives_at_1_percent:.1f} %\n"
        f"On {result.taught_images} taught and {result.untaught_images} untaught images, chance "
        f"alone gives an AUC of 0.5 to {result.chance_auc:.3f}."
    )
    tests = result.tests.items()
    rows = ((name, f"{t.auc:.3f}", 100 * t.true_positives_at_1_percent) for name, t in tests)
    return Group(Text(headline), _table(["Test", "AUC", "Found (%)"], rows))


def check_summary(reports: "list[tppr.SourceCheck]") -> Iterator[RenderableType]:
    for report in reports:
        yield report.summary()
        yield _table(["Class", "Training images"], report.classes.items())
        for reason, files in report.skipped.items():
            yield f"Skipped {len(files):,} ({reason}): {name_some(files, 3)}"
        yield from (f"Warning: {warning}" for warning in report.warnings)
        yield from report.advice
        yield "" if report.skipped or report.warnings else "Nothing looks wrong.\n"


def scores_headline(scores: "Scores") -> str:
    lines = [_on_defects(scores.defect_detection)] if scores.defect_detection else []
    if _is_of_good_alone(scores):
        return lines[0]
    right = "Accuracy"
    if scores.mean_average_precision is not None:
        right = "All labels right"
        lines.append(
            f"Mean average precision: {scores.mean_average_precision:.1f} %   "
            f"Macro F1: {scores.macro_f1:.1f} %"
        )
    lines.append(
        f"{right}: {scores.accuracy:.1f} % of {scores.images} images "
        f"({_between(scores.interval)} at 95 %)\n"
        f"Balanced accuracy: {scores.balanced_accuracy:.1f} %"
    )
    return "\n".join(lines)


def _is_of_good_alone(scores: "Scores") -> bool:
    """Its accuracy then says nothing that the false alarms do not."""
    found = scores.defect_detection
    return found is not None and found.good_images == scores.images and not scores.confusions


def _on_defects(found: "DefectDetection") -> str:
    def share(what: str, percent: float | None, interval: Interval | None, of: str) -> str:
        if interval is None:
            return f"{what}: not measured, with {of}"
        return f"{what}: {percent:.1f} % of {of} ({_between(interval)} at 95 %)"

    auroc = "" if found.auroc is None else f"   AUROC: {found.auroc:.1f}"
    good = f"{found.good_images} good images"
    return (
        f"Rejects from a defect score of {found.threshold:.3f}{auroc}\n"
        f"{share('Misses', found.misses, found.misses_interval, f'{found.defects} defects')}\n"
        f"{share('False alarms', found.false_alarms, found.false_alarms_interval, good)}"
    )


def threshold_summary(found: "tppr.Threshold") -> str:
    return (
        f"Set to miss at most {found.miss_at_most:g} % of defects like these, on average.\n"
        f"{_on_defects(found)}"
    )


def scores_tables(scores: "Scores", per_site: Mapping[str, "Scores"]) -> Iterator[Table]:
    yield from _on_defects_by_site(per_site)
    if _is_of_good_alone(scores):
        return
    headers = ["Class", "Images", "Accuracy (%)", "At 95 %", "Precision (%)", "Average precision"]
    by_class = (
        (name, s.images, s.accuracy, _between(s.interval), s.precision, s.average_precision)
        for name, s in scores.per_class.items()
    )
    shown = -1 if scores.mean_average_precision is None else None
    yield _table(headers[:shown], (row[:shown] for row in by_class))
    alone = {name: getattr(site, "accuracy_alone", None) for name, site in per_site.items()}
    has_alone = any(accuracy is not None for accuracy in alone.values())
    if len(per_site) > 1 or has_alone:
        headers = ["Site", "Images", "Accuracy (%)", "At 95 %", "Balanced (%)", "Alone (%)"]
        rows = (
            (name, s.images, s.accuracy, _between(s.interval), s.balanced_accuracy, alone[name])
            for name, s in per_site.items()
        )
        shown = None if has_alone else -1
        yield _table(headers[:shown], (row[:shown] for row in rows))
    sites = list(per_site) if len(per_site) > 1 else []
    for some in (sites[at : at + _SITES_ABREAST] for at in range(0, len(sites), _SITES_ABREAST)):
        cells = (
            [name, *(_of_images(per_site[site], name) for site in some)]
            for name in scores.per_class
        )
        yield _table(["Class", *some], cells)
    if scores.confusions:
        mistakes = ((pair.label, pair.predicted, pair.images) for pair in scores.confusions)
        yield _table(["Class", "Taken for", "Images"], mistakes, left=2)


def _on_defects_by_site(per_site: Mapping[str, "Scores"]) -> Iterator[Table]:
    rows = [
        (name, found.defects, found.misses, found.good_images, found.false_alarms)
        for name, site in per_site.items()
        if (found := site.defect_detection)
    ]
    if len(rows) > 1:
        yield _table(["Site", "Defects", "Misses (%)", "Good images", "False alarms (%)"], rows)


def _between(interval: Interval) -> str:
    return "{:.0f} to {:.0f}".format(*interval)


def _of_images(site: "Scores", name: str) -> str | None:
    found = site.per_class.get(name)
    return f"{found.accuracy:.0f} % of {found.images}" if found else None


def evaluation_summary(result: "tppr.Evaluation") -> Group:
    if _is_of_good_alone(result):
        return Group(Text(scores_headline(result)), *scores_tables(result, result.per_site))
    headline = f"{scores_headline(result)}   Calibration error: {result.calibration_error:.3f}"
    if found := result.unknown_detection:
        headline += (
            f"\nUntaught classes: AUROC {found.auroc:.1f}; {found.untaught_rejected:.1f} % of "
            f"their images are rejected, and {found.taught_known:.1f} % of the rest are known"
        )
    answered = ((f"{a.share:.0f}", f"{a.least_score:.3f}", a.accuracy) for a in result.answered)
    surest = _table(["Surest images (%)", "From the score", "Accuracy (%)"], answered, left=0)
    return Group(Text(headline), *scores_tables(result, result.per_site), surest)
