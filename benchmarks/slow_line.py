"""A default lesson between real processes on loopback, with one site on a slow line.

    python benchmarks/slow_line.py [FLAG OF tppr federation learn]...

That site's web proxy passes 1 Mbit/s, and holds every packet for 200 ms, each way.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from deployment import SITES, make_federation, wait_until
from throttle import slow_proxy

from tppr.deployment.flower import hosting
from tppr.deployment.flower.processes import running


def main() -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, tppr = make_federation(root), [sys.executable, "-m", "tppr"]
        slow, up, down = stack.enter_context(slow_proxy(folder.invitation.port))
        start = [*tppr, "federation", "start", str(folder.path)]
        children = [stack.enter_context(running(start, folder.path))]
        for name in SITES:
            join = [*tppr, "site", "join", ".", f"../{name}-images"]
            with patch.dict(os.environ, slow if name == SITES[0] else {}):
                children.append(stack.enter_context(running(join, root / name)))
        wait_until(lambda: {s.status for s in hosting.list_sites(folder)} == {"online"}, *children)
        started, learn = time.monotonic(), [*tppr, "federation", "learn", str(folder.path)]
        subprocess.run([*learn, "--quorum", "3", *sys.argv[1:]], check=True)
        has_model = (root / SITES[0] / "model" / "model.json").exists()
        print(
            f"{time.monotonic() - started:.0f} s. The slow site sent {up.bytes / 1e6:.1f} MB, got "
            f"{down.bytes / 1e6:.1f} MB, and {'has' if has_model else 'LACKS'} the model."
        )


if __name__ == "__main__":
    main()
