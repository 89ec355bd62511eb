"""Seconds to solve the default head, at the width of the preset `default`.

    python benchmarks/solve.py [--images 300 1000 5000] [--classes 100] [--width 3072]

The features are made up, since only their numbers count here. From a third as many images as
features on, more of them cost nothing.
"""

import argparse
import time

import torch
import torch.nn.functional as F

from tppr.core.seeding import torch_stream
from tppr.statistics.solving_time import seconds_to_solve
from tppr.statistics.standardised import Standardised
from tppr.statistics.sums import Statistics
from tppr.statistics.tuned_discriminant import tuned_discriminant

DEPTHS = 4


def made_up(images: int, classes: int, width: int) -> Statistics:
    """Every column tells a little, so the widest candidate wins, which is the slowest case."""
    stream, labels = torch_stream("solve"), torch.arange(images) % classes
    centres = torch.randn(classes, width, generator=stream)
    features = centres[labels] + 3 * torch.randn(images, width, generator=stream)
    return Statistics.of(F.normalize(features), labels, classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[300, 1000, 5000])
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--width", type=int, default=3072)
    given = parser.parse_args()
    candidates = [slice(given.width * (depth + 1) // DEPTHS) for depth in range(DEPTHS)]
    print(f"{torch.get_num_threads()} threads, forecast {seconds_to_solve(given.width):.1f} s")
    for images in given.images:
        statistics = made_up(images, given.classes, given.width)
        clock, processor = time.perf_counter(), time.process_time()
        head = tuned_discriminant(Standardised(statistics), candidates)
        clock, processor = time.perf_counter() - clock, time.process_time() - processor
        print(
            f"{images} images: {clock:.1f} s, {processor:.1f} s of the processor, "
            f"{head.columns.stop} features chosen",
            flush=True,
        )


if __name__ == "__main__":
    main()
