"""A comparison's tables as cells of text, and as Markdown, LaTeX and CSV."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

from rich.filesize import decimal

from tppr.progress import clock
from tppr.reporting.comparison import Comparison, Row, Spread
from tppr.storage.results import Results
from tppr.text import printable, to_cell

MEASURES: dict[str, Callable[[Results], float | None]] = {
    "final_accuracy": lambda results: results.final_accuracy,
    "mean_accuracy": lambda results: results.mean_accuracy,
    "forgetting": lambda results: results.forgetting,
    "bytes_up": lambda results: results.bytes_up,
    "bytes_down": lambda results: results.bytes_down,
    "trainable_parameters": lambda results: results.trainable_parameters["total"],
    "seconds": lambda results: results.seconds,
}

_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    # After a row's end, these two would be read as its options.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Sheet:
    heading: str
    caption: str
    headers: list[str]
    rows: list[list[str]]
    left: int = 1
    """So many columns hold names; the others hold figures."""


def traffic(results: Results) -> float:
    return results.bytes_up + results.bytes_down


def count(number: float) -> str:
    if number >= 1e6:
        return f"{number / 1e6:.2f} M"
    return f"{number / 1e3:.1f} k" if number >= 1e3 else f"{number:.0f}"


def full_sheet(comparison: Comparison) -> Sheet:
    left = 2 if len(comparison.splits) > 1 else 1
    headers = ["Seeds", "Accuracy", "Forgetting", "Traffic", "Trained", "Time"]
    return Sheet(
        "Results",
        "Final accuracy (%) and forgetting (points): mean ± standard deviation over seeds. "
        "Traffic, trained parameters and time: mean of a run.",
        [*["Method", "Split"][:left], *headers],
        [[*[row.name, row.split][:left], *_figures(row)] for row in comparison.rows],
        left,
    )


def sheets(comparison: Comparison) -> list[Sheet]:
    """With several splits, first the papers' layout: a column for each."""
    if not comparison.crossed:
        return [full_sheet(comparison)]
    rows = {(row.name, row.split): row for row in comparison.rows}

    def by_split(heading: str, unit: str, measure: str) -> Sheet:
        def cell(row: Row | None) -> str:
            return _spread(row, row.spread(MEASURES[measure])) if row else ""

        splits = comparison.splits
        lines = [[name, *(cell(rows.get((name, s))) for s in splits)] for name in comparison.names]
        caption = f"{heading} in {unit}, as mean ± standard deviation over seeds."
        return Sheet(f"{heading} by split", caption, ["Method", *splits], lines)

    return [
        by_split("Final accuracy", "percent", "final_accuracy"),
        by_split("Forgetting", "points", "forgetting"),
        full_sheet(comparison),
    ]


def _figures(row: Row) -> list[str]:
    def mean(measure: Callable[[Results], float | None], show: Callable[[float], str]) -> str:
        spread = row.spread(measure)
        return show(spread.mean) if spread else ""

    done, planned = len(row.results), len(row.runs)
    return [
        str(done) if done == planned else f"{done} of {planned}",
        _spread(row, row.final_accuracy),
        _spread(row, row.forgetting) if done else "",
        mean(traffic, lambda size: decimal(round(size))),
        mean(MEASURES["trainable_parameters"], count),
        mean(MEASURES["seconds"], clock),
    ]


def _spread(row: Row, spread: Spread | None) -> str:
    if not row.results:
        return "failed" if any(run.error for run in row.runs) else "to do"
    if spread is None:
        return "n/a"
    return f"{spread.mean:.2f}" + ("" if spread.deviation is None else f" ± {spread.deviation:.2f}")


def as_markdown(comparison: Comparison) -> str:
    def line(cells: list[str]) -> str:
        escaped = (re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    return "\n".join(
        f"{sheet.caption}\n\n"
        + line(sheet.headers)
        + line(["---"] * sheet.left + ["---:"] * (len(sheet.headers) - sheet.left))
        + "".join(map(line, sheet.rows))
        for sheet in sheets(comparison)
    )


def as_latex(comparison: Comparison) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex, cells)) + " \\\\\n"

    return "% Needs \\usepackage{booktabs}.\n" + "\n".join(
        f"\\begin{{table}}\n\\centering\\small\n\\caption{{{_latex(sheet.caption)}}}\n"
        f"\\begin{{tabular}}{{{('l' * sheet.left).ljust(len(sheet.headers), 'r')}}}\n\\toprule\n"
        f"{line(sheet.headers)}\\midrule\n{''.join(map(line, sheet.rows))}\\bottomrule\n"
        "\\end{tabular}\n\\end{table}\n"
        for sheet in sheets(comparison)
    )


def as_csv(comparison: Comparison) -> str:
    """Plain numbers in the units of `results.json`. What was not measured is left empty."""
    out = io.StringIO()
    figures = [name + suffix for name in MEASURES for suffix in ("", "_std")]
    out.write(",".join(["name", "split", "seeds", "unfinished", *figures]) + "\n")
    # Quoted throughout, since some spreadsheets also split at semicolons.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in comparison.rows:
        spreads = [row.spread(measure) or (None, None) for measure in MEASURES.values()]
        numbers = [value and round(value, 4) for spread in spreads for value in spread]
        names, done = (to_cell(_one_line(text)) for text in (row.name, row.split)), len(row.results)
        writer.writerow([*names, done, len(row.runs) - done, *numbers])
    # Excel needs this mark to read UTF-8, but it trips simple scripts: only where it matters.
    return ("" if out.getvalue().isascii() else "\ufeff") + out.getvalue()


WRITERS = {"table.md": as_markdown, "table.csv": as_csv, "table.tex": as_latex}


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _latex(text: str) -> str:
    def spell(sign: str) -> str:
        # pdfLaTeX has no Greek in text, and the papers' symbols are likely in a variant's name.
        if "α" <= sign <= "ω" and sign not in "ος":
            return "$\\" + unicodedata.name(sign).split()[-1].lower().replace("lamd", "lambd") + "$"
        return _LATEX.get(sign, sign)

    return re.sub("-(?=-)", "-{}", "".join(map(spell, _one_line(text))))
