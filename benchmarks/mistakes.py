"""Untaught classes and wrong labels, on the folders that the tutorial's make_sites.py writes.

    python benchmarks/mistakes.py SITES [--preset NAME] [--per-class N]...

Each class is taught its first N images by name. Familiarity is judged on the held-out ones.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from features import Preset
from torch import Tensor

from tppr.core.seeding import torch_stream
from tppr.data.decoding import decode
from tppr.model.inference.figures import unknown_detection
from tppr.model.inference.second_opinion import FOLDS
from tppr.model.inference.verdicts import doubt_of
from tppr.nn.heads.classifier import directions
from tppr.statistics.familiarity import THRESHOLD, Familiarity

CHOICES, UNTAUGHT_SHARE, FLIPPED_SHARE = 20, 0.4, 0.05


def read(preset: Preset, files: list[Path], per_class: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, labels, and each image's place in its class."""
    by_class, side = defaultdict(list), preset.federation.encoder.image_size
    for file in sorted(files, key=lambda file: (file.parent.name, file.name)):
        by_class[file.parent.name].append(file)
    rows = [
        (decode(file.read_bytes(), side), label, place)
        for label, files_of_class in enumerate(by_class.values())
        for place, file in enumerate(files_of_class[:per_class])
    ]
    pixels, labels, places = zip(*rows, strict=True)
    images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2).contiguous()
    return preset.features(images), torch.tensor(labels), torch.tensor(places)


def untaught_classes(
    preset: Preset, train: Tensor, labels: Tensor, test: Tensor, truth: Tensor
) -> str:
    classes, found = int(labels.max()) + 1, []
    for choice in range(CHOICES):
        order = torch.randperm(classes, generator=torch_stream("untaught", choice))
        taught = order[round(UNTAUGHT_SHARE * classes) :]
        rows, is_taught = torch.isin(labels, taught), torch.isin(truth, taught)
        head = preset.fit(train[rows], labels[rows].unique(return_inverse=True)[1])
        scores = Familiarity(**head.familiarity).of(directions(test), head.logits(test))
        found.append(
            unknown_detection(scores[is_taught].tolist(), scores[~is_taught].tolist(), THRESHOLD)
        )
    return ", ".join(
        f"{key} {fmean(vars(detection)[key] for detection in found):.1f}" for key in vars(found[0])
    )


def wrong_labels(preset: Preset, train: Tensor, labels: Tensor) -> str:
    """Ranked as `review` ranks images that the model was taught."""
    classes, stream = int(labels.max()) + 1, torch_stream("flips")
    flipped = torch.randperm(len(labels), generator=stream)[: round(FLIPPED_SHARE * len(labels))]
    given, doubts = labels.clone(), torch.zeros(len(labels))
    given[flipped] += torch.randint(1, classes, flipped.shape, generator=stream)
    given %= classes
    folds = given.argsort(stable=True).argsort() % FOLDS
    for held in (folds == fold for fold in range(FOLDS)):
        logits = preset.fit(train[~held], given[~held]).logits(train[held])
        doubts[held] = torch.tensor(list(map(doubt_of, logits, given[held, None].tolist())))
    found = torch.isin(flipped, doubts.topk(len(labels) // 10).indices)
    return f"{int(found.sum())} of {len(flipped)} flipped labels are in the first tenth"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=Path)
    parser.add_argument("--preset", default="default")
    parser.add_argument("--per-class", type=int, action="append")
    arguments = parser.parse_args()
    preset, sizes = Preset(arguments.preset), arguments.per_class or [25, 60]
    train, labels, places = read(preset, list(arguments.sites.glob("month*/*/*/*")), max(sizes))
    test, truth, _ = read(preset, list(arguments.sites.glob("held-out/*/*")), 10**9)
    for size in sizes:
        rows = places < size
        print(f"{size} a class: {untaught_classes(preset, train[rows], labels[rows], test, truth)}")
    print(wrong_labels(preset, train, labels))


if __name__ == "__main__":
    main()
