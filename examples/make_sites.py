"""Deal a set of class folders out as three uneven sites over three months, for the tutorial.

    python examples/make_sites.py SOURCE OUT

SOURCE is a folder or zip whose images lie directly in class folders. OUT gets `month1/a` to
`month3/c`, and a fifth of each class in `held-out`. A third of the classes arrives each month, and
the very first class brings more images in the second.
"""

import random
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

SITE_SHARES = {"a": 6, "b": 3, "c": 1}


def images_in(folder: Path | zipfile.Path) -> Iterator[Path | zipfile.Path]:
    for child in sorted(folder.iterdir(), key=lambda child: child.name):
        if child.is_dir():
            yield from images_in(child)
        elif child.suffix.lower() in (".jpg", ".jpeg", ".png") and not child.name.startswith("."):
            yield child


def deal(source: Path, out: Path) -> None:
    classes = defaultdict(list)
    for image in images_in(source if source.is_dir() else zipfile.Path(source)):
        classes[image.parent.name].append(image)
    draw = random.Random(0)
    for index, (name, images) in enumerate(classes.items()):
        draw.shuffle(images)
        sites = [site for site in SITE_SHARES if site != "abc"[index % 3] or index % 2]
        shares = [SITE_SHARES[site] for site in sites]
        for place, image in enumerate(images):
            month = 2 if index == 0 and place % 4 == 0 else 1 + 3 * index // len(classes)
            folder = f"month{month}/{draw.choices(sites, shares)[0]}" if place % 5 else "held-out"
            (out / folder / name).mkdir(parents=True, exist_ok=True)
            (out / folder / name / image.name).write_bytes(image.read_bytes())


if __name__ == "__main__":
    if len(sys.argv) != 3 or not Path(sys.argv[1]).exists():
        sys.exit(__doc__)
    deal(Path(sys.argv[1]), Path(sys.argv[2]))
