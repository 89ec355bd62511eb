"""How a whole run's time and memory grow with clients and images, and how fast `--help` is.

python benchmarks/scaling.py [--data CIFAR100]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.processes import Usage, measure_python

# Little but the images' own work, so that fixed costs do not flatter the ratios.
SHORT = (
    "--preset small --classes 4 --tasks 2 --rounds 1 --set model.probe_images=64 "
    "--set synthesis.warmup_rounds=0 --set synthesis.rounds=1 --set synthesis.steps=1"
)
BYTES_PER_IMAGE = 3 * 32 * 32


def run(data: str, per_class: int, clients: int) -> Usage:
    sizes = ["--train-per-class", per_class, "--test-per-class", per_class // 5]
    with tempfile.TemporaryDirectory() as out:
        return measure_python(
            "-m",
            "tppr",
            "run",
            *SHORT.split(),
            *sizes,
            "--clients",
            clients,
            "--data",
            data,
            "--out",
            out,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="uoft-cs/cifar100")
    data = parser.parse_args().data
    print(
        f"--help: {median(measure_python('-m', 'tppr', '--help').seconds for _ in range(5)):.2f} s"
    )
    few, many, crowd = run(data, 50, 5), run(data, 500, 5), run(data, 500, 100)
    pixels = 4 * (600 - 60) * BYTES_PER_IMAGE / 1e6
    print(
        f"Ten times the images: {few.seconds:.0f} s to {many.seconds:.0f} s "
        f"({many.seconds / few.seconds:.1f}×); {few.megabytes:.0f} MB to {many.megabytes:.0f} MB, "
        f"for {pixels:.0f} MB more pixels\n"
        f"5 to 100 clients: {many.megabytes:.0f} MB to {crowd.megabytes:.0f} MB "
        f"({crowd.megabytes / many.megabytes:.2f}×)"
    )
