"""Print each dependency at the lowest version that pyproject.toml allows, for `make test-lowest`.

Packages named as arguments get the version of constraints.txt instead.
"""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = sum(project["optional-dependencies"].values(), project["dependencies"])
    versions = dict(re.findall(r"([\w-]+)>=([\d.]+)", " ".join(declared)))
    tested = dict(re.findall(r"([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text()))
    versions |= {name: tested[name] for name in sys.argv[1:]}
    print("\n".join(f"{name}=={version}" for name, version in versions.items()))
