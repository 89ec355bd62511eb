"""A comparison's rows in order of accuracy, each set against the best of its split."""

from collections.abc import Iterator
from typing import Literal

from tppr.experiments.reports.comparison import Comparison, Row, Spread, unfixed
from tppr.storage.results import Results

CONFIDENCE = 0.95

# The fields of the replies of our methods. Another package's may hold anything.
_OF_CLASSES = {"counts", "class_sums", "sums", "by_class", "held"}
_OF_TRAINING = {"weights", "loss", "share", "grams", "gram"}
_OF_TRAINING |= {"base", "sent", "slots", "knowledge", "gate", "attention"}
_OF_TRAINING |= {"images", "feature_sum", "second_moment", "of_width", "of_length"}


def ranking(comparison: Comparison) -> Iterator[tuple[Row, Row]]:
    """(row, best), for each split that has two finished rows."""
    ranked = by_accuracy(comparison).rows
    for split in comparison.splits:
        rows = [row for row in ranked if row.split == split and row.results]
        if len(rows) > 1:
            yield from ((row, rows[0]) for row in rows)


def by_accuracy(comparison: Comparison) -> Comparison:
    """Within each split. A yardstick does not compete, so it follows those that have finished."""

    def place(row: Row) -> tuple[int, bool, bool, float]:
        loss = -accuracy_of(row).mean if row.results else 0
        return comparison.splits.index(row.split), not row.results, is_yardstick(row), loss

    return Comparison(comparison.title, sorted(comparison.rows, key=place))


def accuracy_of(finished: Row) -> Spread:
    return Spread.of([results.final_accuracy for results in finished.results])


def paired_difference(row: Row, other: Row) -> tuple[float, float | None] | None:
    """In final accuracy, with half the width of Student's interval if there are several pairs.

    A seed deals the same split to both rows, so its luck cancels. None if they share no seed.
    """
    from scipy.special import stdtrit  # here, as a single run's report does not need it

    ours, theirs = (
        {run.seed: run.results.final_accuracy for run in side.runs if run.results}
        for side in (row, other)
    )
    if not (gaps := [ours[seed] - theirs[seed] for seed in ours if seed in theirs]):
        return None
    mean, deviation = Spread.of(gaps)
    quantile = float(stdtrit(len(gaps) - 1, (1 + CONFIDENCE) / 2))
    return mean, deviation and quantile * deviation / len(gaps) ** 0.5


def sends_class_statistics(results: Results) -> Literal["yes", "no", "unknown"]:
    """Whether a count, a mean or another summary of each class left the sites."""
    sent = {field for field, size in results.traffic["up"].items() if size}
    if sent & _OF_CLASSES:
        return "yes"
    return "no" if sent <= _OF_TRAINING else "unknown"


def is_yardstick(row: Row) -> bool:
    """Such as `joint`."""
    return unfixed(row.runs[0].settings) != row.runs[0].settings
