"""`learn --method tppr` beside the default, through real lessons, as rows of docs/results.md.

python benchmarks/queries.py DATA [CASE]... [--preset NAME] [--seed N]... [--validation]

The cases are sets, other-sets, one-lab and lessons. It caches 0.4 to 1.6 MB an image.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import tppr
from tppr.cli.options import given_settings
from tppr.config.lessons import lesson_config
from tppr.core.text import csv_text
from tppr.data.decoding import require_picture, views_of
from tppr.data.sources import open_source
from tppr.model.assembly import Federation
from tppr.model.inference.predictor import Predictor
from tppr.statistics.calibration import calibration_error
from tppr.statistics.familiarity import THRESHOLD

SETS = {
    "`blood-cells`": "suite/blood-cells.zip",
    "`solar-cells`": "suite/solar-cells.zip",
    "The tiles": "magnetic-tile-subset.zip",
    "EuroSAT": "eurosat-subset.zip",
}
OTHER_SETS = {"`coffee-leaves`": "suite/coffee-leaves.zip", "`office`": "suite/office.zip"}
LESSONS, SITES, BETA = 3, 3, 0.5


@dataclass(frozen=True)
class Image:
    file: Path
    label: str
    site: str
    is_test: bool


class Trials:
    def __init__(self, data: Path, work: Path, validation: bool, settings: dict) -> None:
        self._data, self._work, self._validation, self._settings = data, work, validation, settings
        self._files = cache(self._unpacked)

    def _unpacked(self, source: str, classes: int, per_class: int) -> list[Image]:
        folder, images = Path(tempfile.mkdtemp(dir=self._work)), []
        with open_source(str(self._data / source), read={"several_labels": "skip"}) as found:
            for is_test, split in enumerate([found.train, found.test]):
                for label in np.unique(found.train.labels)[:classes]:
                    for entry in split[np.flatnonzero(split.labels == label)[:per_class]]:
                        (file := folder / f"{len(images)}.png").write_bytes(entry.read())
                        site = found.sites[entry.key] if found.sites else ""
                        images.append(Image(file, found.class_names[label], site, bool(is_test)))
        return images

    def split(self, source: str, seed: int, classes=999, per_class=999) -> list[list[Image]]:
        """Training and test images. Without a test split, the seed picks one third of each class.

        Validation images are another third of what remains. Images without a site are dealt out.
        """
        images, draws = self._files(source, classes, per_class), np.random.default_rng(seed)
        if not any(image.is_test for image in images):
            images = with_every_third_held(images, seed)
        if self._validation:
            images = with_every_third_held([image for image in images if not image.is_test], seed)
        shares = {name: draws.dirichlet([BETA] * SITES) for name in labels_of(images)}
        images = [
            replace(image, site=image.site or f"site {draws.choice(SITES, p=shares[image.label])}")
            for image in images
        ]
        return [[image for image in images if image.is_test == held] for held in (False, True)]

    def both(self, lessons: Sequence[Sequence[Image]], seed: int, *tests: Sequence[Image]) -> list:
        """For the default and for `tppr`, and each test: the figures of `scored`."""
        figures = []
        for settings in ({}, {"method": "tppr", **self._settings}):
            with tempfile.TemporaryDirectory(dir=self._work) as folder:
                model, table = Path(folder, "model"), Path(folder, "lesson.csv")
                settings |= {"preset": self._settings["preset"], "seed": seed}
                for lesson in filter(None, lessons):
                    rows = ((str(image.file), image.label, image.site) for image in lesson)
                    table.write_text(csv_text(["path", "label", "site"], rows), "utf-8")
                    tppr.learn(model, table, settings=settings)
                figures.append([scored(Predictor(model, None, "auto"), test) for test in tests])
        return figures


def with_every_third_held(images: Sequence[Image], seed: int) -> list[Image]:
    ordered = sorted(images, key=lambda image: (image.label, image.site))
    return [replace(image, is_test=row % 3 == seed % 3) for row, image in enumerate(ordered)]


def labels_of(images: Sequence[Image]) -> list[str]:
    return sorted({image.label for image in images})


def in_lessons(images: Sequence[Image], seed: int, count: int = LESSONS) -> list[list[Image]]:
    """By class. Where classes are too few, each lesson has its share of all images."""
    draws, labels = np.random.default_rng(seed), labels_of(images)
    if len(labels) < count:
        shares = np.array_split(draws.permutation(len(images)), count)
        return [[images[row] for row in rows] for rows in shares]
    parts = np.array_split(draws.permutation(labels), count)
    return [[image for image in images if image.label in part] for part in parts]


def scored(predictor: Predictor, images: Sequence[Image]) -> list[float]:
    """Balanced accuracy, calibration error, and the share that is `known`."""
    inspector, encoder = predictor.inspector(), predictor.encoder
    Caching(lesson_config(predictor.card, {})[0], encoder)
    framing = predictor.framing(heat_maps=False)
    pictures = (require_picture("", image.file.read_bytes, framing) for image in images)
    views = torch.from_numpy(np.concatenate([views_of(p.pixels, framing.side) for p in pictures]))
    answers = inspector.of_features(inspector.sight.pooled(views, encoder.no_prompts))
    scores, found = answers.probabilities.max(1)
    truth = torch.tensor([predictor.class_names.index(image.label) for image in images])
    right = found == truth
    balanced = np.mean([right[truth == label].double().mean() for label in truth.unique()])
    known = float((answers.familiarity >= THRESHOLD).double().mean())
    return [100 * balanced, calibration_error(scores, right), 100 * known]


def compared(trials: list, figure: int = 0, test: int = 0, digits: int = 1) -> str:
    default, ours = np.mean(trials, axis=0)[:, test, figure]
    return f"{default:.{digits}f} → {ours:.{digits}f}"


def sets(trials: Trials, seeds: list[int], sources: dict[str, str] = SETS) -> Iterator[list[str]]:
    gains = []
    for name, source in sources.items():
        found = []
        for seed in seeds:
            train, test = trials.split(source, seed)
            found.append(trials.both(in_lessons(train, seed), seed, test))
        gains.append([ours[0][0] - default[0][0] for default, ours in found])
        errors = compared(found, figure=1, digits=3)
        yield [name, compared(found), spread(gains[-1]), errors, compared(found, figure=2)]
    yield ["Mean", "", spread(np.mean(gains, axis=0)), "", ""]


def spread(gains: Sequence[float]) -> str:
    return f"{np.mean(gains):+.1f}" + (f" ± {np.std(gains, ddof=1):.1f}" if len(gains) > 1 else "")


def one_lab(trials: Trials, seeds: list[int]) -> Iterator[list[str]]:
    """Each class from each laboratory in turn, and the seeds in turn."""
    found, (everything, _) = [], trials.split(SETS["`blood-cells`"], 0)
    cases = product(labels_of(everything), sorted({image.site for image in everything}))
    for number, (label, site) in enumerate(cases):
        train, test = trials.split(SETS["`blood-cells`"], seed := seeds[number % len(seeds)])
        taught = [image for image in train if image.label != label or image.site == site]
        elsewhere = [image for image in test if image.label == label and image.site != site]
        others = [image for image in test if image.label != label]
        found.append(trials.both(in_lessons(taught, seed), seed, elsewhere, others))
    yield ["`blood-cells`, one class from one laboratory: at the other", compared(found)]
    yield ["The other classes", compared(found, test=1)]


def many_lessons(trials: Trials, seeds: list[int]) -> Iterator[list[str]]:
    found = []
    for seed in seeds:
        train, test = trials.split("cifar100", seed, classes=40, per_class=20)
        lessons = in_lessons(train, seed, 20)
        halves = [labels_of([*chain(*half)]) for half in (lessons[:10], lessons[10:])]
        tests = ([image for image in test if image.label in half] for half in halves)
        found.append(trials.both(lessons, seed, *tests))
    yield ["CIFAR-100 in 20 lessons of 2 × 20 images: the first ten's classes", compared(found)]
    yield ["The last ten's", compared(found, test=1)]


CASES = {
    "sets": sets,
    "other-sets": lambda trials, seeds: sets(trials, seeds, OTHER_SETS),
    "one-lab": one_lab,
    "lessons": many_lessons,
}


class Caching(Federation):
    def __init__(self, *given, **named) -> None:
        super().__init__(*given, **named)
        self.cache_features()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--preset", default="fast")
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--validation", action="store_true", help="never read the test images")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="for tppr alone")
    given = parser.parse_args()
    logging.getLogger("tppr").setLevel(logging.ERROR)
    settings = {"preset": given.preset, **given_settings(given.set)}
    with (
        tempfile.TemporaryDirectory() as work,
        patch("tppr.model.lessons.opening.Federation", Caching),
    ):
        trials = Trials(given.data, Path(work), given.validation, settings)
        for case in given.cases:
            for row in CASES[case](trials, given.seed or [0, 1, 2]):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
