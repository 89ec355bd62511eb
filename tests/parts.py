"""Grey parts with coloured marks, for the tests of inspection."""

import numpy as np
from helpers import COLOURS, same_tensors, statistics_in
from PIL import Image

from tppr.core.text import csv_text

PLACES = {"red": (4, 4), "green": (20, 4), "blue": (4, 20), "yellow": (20, 20)}


def part(seed, *marks, size=(32, 32), at=None, side=8):
    noise = np.random.default_rng([seed, *map(len, marks)]).normal(128, 10, (*size[::-1], 3))
    picture = Image.fromarray(noise.astype(np.uint8))
    for mark in marks:
        left, top = at or PLACES[mark]
        picture.paste(COLOURS[mark], (left, top, left + side, top + side))
    return picture


def write_parts(folder, counts, first=0, **drawing):
    """Class folders. A colour's name gives its images that mark."""
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for seed in range(first, first + count):
            part(seed, *[name] * (name in PLACES), **drawing).save(folder / name / f"{seed}.png")
    return folder


def write_marked(folder, counts, first=0):
    """A table. Each key of `counts` is a cell: marks with semicolons between, or `ok`."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for cell, count in counts.items():
        for seed in range(first, first + count):
            marks = [mark for mark in cell.split(";") if mark in PLACES]
            part(seed + 1000 * (cell == "ok"), *marks).save(folder / f"{cell}-{seed}.png")
            rows.append((f"{cell}-{seed}.png", cell))
    return write_table(folder / "labels.csv", rows)


def write_table(file, rows):
    file.write_text(csv_text(["path", "label"], [(str(path), cell) for path, cell in rows]))
    return file


def assert_same_sums(one, other):
    """To the bit, in any order of the classes."""

    def sums(model):
        found = statistics_in(model)
        return found.rows(found.whole_sums[:, 0].argsort().tolist()).to_tensors()

    assert same_tensors(sums(one), sums(other))
