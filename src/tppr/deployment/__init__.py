"""A federation across hosts, on Flower's deployment engine."""

import os
from importlib.util import find_spec

from tppr.errors import TpprError

if not find_spec("flwr"):
    raise TpprError(
        "A federation across hosts needs the flower extra. "
        "In tppr's folder, run: pip install '.[flower]'"
    )

FLOWER_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_TRACING_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
# Flower reads these when it is imported, which only this package does.
os.environ.update(FLOWER_SWITCHES)
# A web proxy must not see what is meant for this host's own Flower process.
_direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
os.environ["no_proxy"] = f"{_direct},127.0.0.1" if _direct else "127.0.0.1"
