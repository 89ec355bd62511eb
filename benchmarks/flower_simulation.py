"""Time a whole TPPR run beside the same run on Flower's simulation engine.

    pip install 'flwr[simulation]==1.42.*'
    python benchmarks/flower_simulation.py [--data CIFAR100] [--clients 5 50] [--sites literal|ours]

On Flower, each site is a ClientApp that runs the literal round (or ours), one to a core. The
server's side, with synthesis, evaluation and checkpoints, is ours in both runs.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.processes import measure_python

SETTINGS = {
    "recipe": "standard",
    "classes": 12,
    "train_per_class": 50,
    "test_per_class": 10,
    "tasks": 3,
    "rounds": 3,
    "device": "cpu",
    "model.probe_images": 128,
    "synthesis.warmup_rounds": 0,
    "synthesis.rounds": 1,
    "synthesis.steps": 4,
}
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}
OURS = (
    "import json, sys, tppr; "
    "tppr.run(out=sys.argv[2], preset='small', settings=json.loads(sys.argv[1]))"
)
FLOWER = "import sys; from benchmarks.flower_app import main; main(*sys.argv[1:])"


def timed(program: str, settings: dict[str, object], *more: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        seconds = measure_python("-c", program, json.dumps(settings), out, *more).seconds
        return seconds, json.loads(Path(out, "results.json").read_text())["final_accuracy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", default="uoft-cs/cifar100")
    parser.add_argument("--clients", type=int, nargs="+", default=[5, 50])
    parser.add_argument("--sites", choices=["literal", "ours"], default="literal")
    options = parser.parse_args()
    os.environ |= QUIET | {"PYTHONPATH": sys.path[0]}
    for clients in options.clients:
        settings = SETTINGS | {"data": options.data, "clients": clients}
        ours, flower = timed(OURS, settings), timed(FLOWER, settings, options.sites)
        print(
            f"{clients} clients: ours {ours[0]:.0f} s ({ours[1]:.1f} %), "
            f"Flower {flower[0]:.0f} s ({flower[1]:.1f} %): {flower[0] / ours[0]:.2f}×",
            flush=True,
        )
