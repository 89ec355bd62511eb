"""Corrections of held-out images. They are never taught, so the model notes their right labels."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tppr.core.errors import TpprError
from tppr.core.text import count_of
from tppr.data.read_options import read_options
from tppr.data.sources import open_source
from tppr.data.tables.files import is_table
from tppr.model.lessons.statistics_lesson import StatisticsLesson

WAS = "was"
"""The column in which a table of corrections has the label that an image's source gives it."""


def note_held_out(source: str, lesson: StatisticsLesson) -> bool:
    """Returns whether that is all which the source has."""
    if not (Path(source).is_file() and is_table(source)):
        return False
    several = bool(lesson.setup.multi_label)
    before, after = (read_options({"label_column": name}, several) for name in (WAS, "label"))
    with (
        suppress(TpprError),  # it is another kind of table, and the lesson says what is wrong
        open_source(source, True, before, quiet=True) as was,
        open_source(source, True, after, quiet=True) as now,
    ):
        old = {entry.key: was.class_names[entry.label] for entry in was.test}
        stream, mended = lesson.read(source, now.test, None), {}
        for row, digest in zip(stream.rows.tolist(), stream.digests.tolist(), strict=True):
            if (entry := stream.entries[row]).key in old:
                mended[digest] = old[entry.key], now.class_names[entry.label]
        if mended:
            card = lesson.ledger.card
            card = card.model_copy(update={"held_out_labels": card.held_out_labels | mended})
            what = f"Corrected the labels of {count_of(len(mended), 'held-out image')}"
            lesson.correct(replace(lesson.ledger, card=card), what)
        return bool(mended) and not now.train
    return False
