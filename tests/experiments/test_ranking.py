"""The table that ranks a comparison's rows, and LaTeX that fits the page."""

from pathlib import Path

import pytest
from helpers import ROOT
from scipy import stats

from tppr.experiments.reports import latex
from tppr.experiments.reports.comparison import Comparison, Run
from tppr.experiments.reports.comparison_figures import ComparisonFigures
from tppr.experiments.reports.ranking import paired_difference, ranking, sends_class_statistics
from tppr.experiments.reports.sheets import as_markdown
from tppr.storage.run_folder import RunFolder

RESULTS = ROOT / "results"
STORED = RunFolder(RESULTS / "baselines/runs/lwf-seed-2023").read_results()


def comparison_of(**accuracies):
    """A method's accuracies are for the seeds 0, 1 and so on."""
    runs = [
        Run(
            method,
            Path(f"{method}-{seed}"),
            {"method": method, "seed": seed, "tasks": 5},
            STORED.model_copy(
                update={"final_accuracy": final, "flops": 2 * 10**12 if seed else None}
            ),
        )
        for method, finals in accuracies.items()
        for seed, final in enumerate(finals)
    ]
    return Comparison.of("", runs)


def test_differences_are_paired_by_seed_and_a_yardstick_is_not_the_best():
    comparison = comparison_of(lwf=[59, 68, 77.5], ewc=[60, 70, 80, 90], joint=[95], hgp=[50])
    places = list(ranking(comparison))
    assert [(row.name, best.name) for row, best in places] == [
        (name, "ewc") for name in ("ewc", "lwf", "hgp", "joint")
    ]
    _, (mean, margin), last, joint = (paired_difference(*place) for place in places)
    assert (joint, last) == ((35, None), (-10, None))
    expected = stats.ttest_rel([59, 68, 77.5], [60, 70, 80]).confidence_interval()
    assert (mean - margin, mean + margin) == pytest.approx(expected)
    assert "| −1.83 ± 1.90 | 16.88 ± 0.00 | 2 TFLOP |".replace(
        "16.88", f"{STORED.forgetting:.2f}"
    ) in as_markdown(comparison)


def test_a_row_without_a_count_is_not_plotted_against_compute():
    figures = ComparisonFigures(comparison_of(lwf=[60, 70], ewc=[80])).draw()
    assert [line.get_xydata().tolist() for line in figures["compute"].axes[0].lines] == [
        [[2e12, 65]]
    ]


@pytest.mark.parametrize(
    ("method", "expected"), [("fedprok", "yes"), ("lwf", "no"), ("fedweit", "no")]
)
def test_class_statistics_show_in_what_was_sent(method, expected):
    results = RunFolder(RESULTS / f"baselines/runs/{method}-seed-2023").read_results()
    assert sends_class_statistics(results) == expected


def test_nothing_is_claimed_of_a_reply_that_we_do_not_know():
    outside = STORED.model_copy(update={"traffic": {"up": {"weights": 8, "tally": 4}}})
    assert sends_class_statistics(outside) == "unknown"


def test_a_large_table_goes_on_in_others_and_loses_no_cell():
    lines = [[f"cell {row}/{column};" for column in range(20)] for row in range(51)]
    tables = list(latex.tables("Caption", lines, left=1))
    assert len(tables) == 6
    assert all(r"\resizebox" in table and "cell 0/0;" in table for table in tables)
    assert all(len(line) < 150 for table in tables for line in table.splitlines())
    assert all("".join(tables).count(cell) == 1 for line in lines[1:] for cell in line[1:])
