"""The sets of the inspection benchmarks, as image files with their labels and split."""

import csv
import zipfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

GOOD = {"solar-cells": "sound", "tiles": "MT_Free"}
MOSAIC = 6, 4


class Row(NamedTuple):
    path: Path
    label: str


class Split(NamedTuple):
    train: list[Row]
    test: list[Row]


def every_third(rows: list[Row]) -> Split:
    """Of each class."""
    split, seen = Split([], []), Counter()
    for row in rows:
        seen[row.label] += 1
        split[seen[row.label] % 3 == 0].append(row)
    return split


def unpacked(data: Path, name: str, work: Path, validation: bool) -> Split:
    """For `validation` no test image is given: the training images are split once more."""
    file = "magnetic-tile-subset.zip" if name == "tiles" else f"suite/{name}.zip"
    with zipfile.ZipFile(data / file) as archive:
        archive.extractall(folder := work / name)
    if name == "tiles":
        split = every_third([Row(path, path.parent.name) for path in sorted(folder.rglob("*.jpg"))])
    else:
        split = Split([], [])
        for row in csv.DictReader((folder / "labels.csv").read_text().splitlines()):
            split[row["split"] == "test"].append(Row(folder / row["path"], row["label"]))
    return every_third(split.train) if validation else split


def mosaics(cells: list[Row], count: int, folder: Path) -> list[Row]:
    """Of sound cells, each a different one. In every other mosaic one of them is defective."""
    stream, made = np.random.default_rng(0), []
    sound, defective = ([c.path for c in cells if c.label == n] for n in ("sound", "defective"))
    folder.mkdir()
    for number in range(count):
        paths = list(stream.choice(sound, np.prod(MOSAIC), replace=False))
        if number % 2:
            paths[stream.integers(len(paths))] = defective[number // 2 % len(defective)]
        grid = np.reshape(
            [Image.open(path).convert("L") for path in paths], (*MOSAIC[::-1], 300, -1)
        )
        Image.fromarray(np.block(list(map(list, grid)))).save(file := folder / f"{number}.png")
        made.append(Row(file, "defective" if number % 2 else "sound"))
    return made
