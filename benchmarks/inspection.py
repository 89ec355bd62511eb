"""Several labels, a good class, the operating point, heat maps and tiles. Prints one table.

    python benchmarks/inspection.py DATA [--validation] [--preset NAME] [--only WORD]

DATA holds the sets that docs/results.md names. With --validation no test image is read: use that to
choose anything.
"""

import argparse
import csv
import io
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from inspection_sets import GOOD, Row, mosaics, unpacked
from PIL import Image
from sklearn.metrics import roc_auc_score

import tppr
from tppr.core.text import csv_text
from tppr.data.catalogue import Entry
from tppr.model.inference.operating_point import threshold_for
from tppr.model.inference.predictor import Predictor
from tppr.model.inference.tallies import count_defect_scores

Line = tuple[str, str]


def auroc(is_defect: np.ndarray, scores: np.ndarray) -> str:
    return f"{100 * roc_auc_score(is_defect, scores):.1f}"


class Benchmark:
    def __init__(self, data: Path, work: Path, preset: str, validation: bool) -> None:
        self.data, self.work, self.preset, self._numbers = data, work, preset, count()
        self.set = cache(partial(unpacked, data, work=work, validation=validation))
        self.scored = cache(self._scored)

    def table(self, rows: list[Row]) -> Path:
        file = self.work / f"{next(self._numbers)}.csv"
        file.write_text(csv_text(["path", "label"], [(str(path), label) for path, label in rows]))
        return file

    def learn(self, rows: list[Row], **purpose: object) -> Path:
        model = self.work / f"model-{next(self._numbers)}"
        tppr.learn(model, self.table(rows), preset=self.preset, **purpose)
        return model

    def _scored(self, name: str, *taught: str) -> tuple[np.ndarray, np.ndarray, str]:
        """The test images' labels and defect scores under a model of those classes; its cost."""
        (train, test), started = self.set(name), time.monotonic()
        model = self.learn([row for row in train if row.label in taught], good=GOOD[name])
        learned = time.monotonic()
        scores = [found.defect_score for found in tppr.predict(model, [row.path for row in test])]
        size = next(model.glob("classifier-*")).stat().st_size / 1e6
        each = (time.monotonic() - learned) / len(test)
        cost = f"{learned - started:.0f} s / {1000 * each:.0f} ms / {size:.1f} MB"
        return np.array([row.label for row in test]), np.array(scores), cost

    def labels(self) -> Iterator[Line]:
        train, test = self.set("coffee-leaves")
        found = tppr.evaluate(self.learn(train, multi_label=True), self.table(test))
        figures = f"{found.mean_average_precision:.1f} / {found.macro_f1:.1f}"
        yield "`coffee-leaves`: mean average precision / macro F1", figures

    def good(self) -> Iterator[Line]:
        for name, good in GOOD.items():
            labels, scores, cost = self.scored(name, good)
            rejected = (100 * np.mean(scores[(labels == good) == side] >= 1) for side in (1, 0))
            figures = "{} / {:.1f} / {:.1f}".format(auroc(labels != good, scores), *rejected)
            yield f"`{name}`, good only: AUROC / good rejected / defects rejected", figures
            yield "The same: lesson / an answer / size", cost

    def untaught(self) -> Iterator[Line]:
        good, shares = GOOD["tiles"], []
        classes = {row.label for row in self.set("tiles").train}
        for untaught in sorted(classes - {good}):
            labels, scores, _ = self.scored("tiles", *sorted(classes - {untaught}))
            of_good = np.sort(scores[labels == good])
            shares.append(np.mean(scores[labels == untaught] > of_good[-1 - len(of_good) // 10]))
        yield (
            "Tiles, one defect untaught: rejected at 10 % false alarms",
            f"{100 * np.mean(shares):.1f}",
        )

    def promise(self) -> Iterator[Line]:
        """The threshold is set on a random half of the test images, and tried on the other."""
        labels, scores, _ = self.scored("solar-cells", "sound")
        stream, is_defect, trials = np.random.default_rng(0), labels != "sound", []
        for _ in range(2000):
            is_held = stream.random(len(labels)) < 0.5
            counts = count_defect_scores(np.stack([is_defect, scores], 1)[is_held].tolist())
            rejects = scores >= threshold_for(counts, 5)
            trials.append([np.mean(rejects[~is_held & (is_defect == n)] != n) for n in (1, 0)])
        figures = "{:.1f} / {:.1f}".format(*100 * np.mean(trials, axis=0))
        yield "`solar-cells`, `--miss-at-most 5`, 2,000 splits: misses / false alarms", figures

    def heat(self) -> Iterator[Line]:
        (train, test), boxes = self.set("steel"), defaultdict(list)
        for path, _, *box in list(csv.reader((self.data / "suite/steel.boxes.csv").open()))[1:]:
            boxes[Path(path).name].append(list(map(int, box)))
        model, paths, seconds = tppr.load(self.learn(train)), [row.path for row in test], []
        for maps in (self.work / "maps", False, self.work / "maps"):  # the first only warms up
            started, found = time.monotonic(), model.predict(paths, heat_maps=maps)
            seconds.append(time.monotonic() - started)

        def hits(points: list[tuple[int, int]]) -> str:
            inside = [
                any(
                    left <= x <= right and top <= y <= low
                    for left, top, right, low in boxes[p.name]
                )
                for p, (x, y) in zip(paths, points, strict=True)
            ]
            return f"{100 * np.mean(inside):.1f}"

        peaks, centres = [each.peak for each in found], [(100, 100)] * len(paths)
        yield "`steel`, in a marked box: the peak / the centre", f"{hits(peaks)} / {hits(centres)}"
        yield "The same: time with heat maps over that without", f"{seconds[2] / seconds[1]:.2f}"
        anywhere = np.random.default_rng(0).integers(200, size=(len(paths), 2))
        falls = (np.mean([*map(partial(_fall, model), found, at)]) for at in (peaks, anywhere))
        yield (
            "The score's fall if a ninth is blurred: at the peak / anywhere",
            "{:.3f} / {:.3f}".format(*falls),
        )

    def tiles(self) -> Iterator[Line]:
        cells = self.set("solar-cells")
        train, test = (
            mosaics(part, 100, self.work / name) for name, part in cells._asdict().items()
        )
        entries = [Entry("", 0, row.path.read_bytes) for row in test]
        is_defect = [row.label != "sound" for row in test]
        for tiles in (None, 6):
            predictor = Predictor(self.learn(train, good="sound", tiles=tiles), None, "cpu")
            found = [assessed for *_, assessed in predictor.score(entries, [], None)]
            logits = predictor.classifier.logits(torch.stack([each.features for each in found]))
            by_head = -logits.log_softmax(1)[:, predictor.class_names.index("sound")]
            figures = (
                auroc(is_defect, s) for s in ([each.defect_score for each in found], by_head)
            )
            what = f"`--tiles {tiles}`" if tiles else "no tiles"
            yield f"Mosaics, {what}: AUROC with `--good` / without", " / ".join(figures)


def _fall(model: tppr.Model, found: tppr.Prediction, centre: tuple[int, int]) -> float:
    picture = Image.open(found.path)
    left, top = np.clip(np.subtract(centre, 33), 0, 134)
    box = left, top, left + 66, top + 66
    picture.paste(picture.crop(box).resize((2, 2)).resize((66, 66)), box)
    picture.save(file := io.BytesIO(), "PNG")
    scores = {each.label: each.score for each in model.predict(file.getvalue(), top=6)}
    return found.score - scores[found.label]


CASES = "labels", "good", "untaught", "promise", "heat", "tiles"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--preset", default="default")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    given = parser.parse_args()
    logging.getLogger("tppr").setLevel(logging.ERROR)
    print("| Case | Result |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as work:
        benchmark = Benchmark(given.data, Path(work), given.preset, given.validation)
        for case in given.only:
            for line in getattr(benchmark, case)():
                print("| {} | {} |".format(*line), flush=True)


if __name__ == "__main__":
    main()
