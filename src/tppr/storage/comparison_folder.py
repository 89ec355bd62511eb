"""A comparison's folder: `comparison.json`, a run folder in `runs/` for each run, and tables."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from tppr.config import Config, RunSettings
from tppr.errors import TpprError, name_some
from tppr.settings_files import Flat
from tppr.storage.documents import Document
from tppr.storage.files import holds_anything, write_atomically
from tppr.storage.run_folder import RunFolder, identity

_LONGEST_NAME = 56  # characters, of up to four bytes each


class Entry(BaseModel):
    name: str
    """Of its row in the table."""
    folder: str = Field(pattern=r"^[^/\\]+$")
    """Within `runs/`. Entries with equal settings share one."""
    error: str | None = None
    """Why its last attempt failed."""
    settings: dict[str, Any]


class Plan(Document):
    """The content of `comparison.json`: the grid as it was last given."""

    title: str
    entries: list[Entry]


class ComparisonFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan_file = path / "comparison.json"
        self._runs = path / "runs"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self._runs / name)

    def check_fits(self) -> None:
        if self.plan_file.exists():
            self.read_plan()  # never overwrite a newer format
        elif holds_anything(self.path, but=re.compile("runs")):
            raise TpprError(
                f"'{self.path}' is not empty and holds no comparison. Choose another --out."
            )

    def defaults(self) -> Flat:
        """Those that its runs began under. Runs that are added later share them."""
        defaults: Flat = {}
        for folder in self._stored_runs():
            with suppress(TpprError):
                defaults |= folder.defaults()
        return defaults

    def read_plan(self) -> Plan:
        return Plan.from_json(self.plan_file.read_bytes(), self.plan_file)

    def write_plan(self, plan: Plan) -> None:
        write_atomically(self.plan_file, plan.to_json())

    def place(self, runs: Sequence[tuple[str, Config[RunSettings]]]) -> list[str]:
        """A folder's name for each (label, settings).

        Runs are found again by their settings, so a grid may grow and its rows be renamed.
        """
        homes: dict[str, str] = {}
        for folder in sorted(self._stored_runs(), key=lambda folder: not folder.finished):
            with suppress(TpprError):  # a folder that cannot be read is left as it is
                homes.setdefault(identity(folder.read_config()), folder.path.name)
        keys = [identity(config) for _, config in runs]
        claimed = {homes[key] for key in keys if key in homes}
        for key, (label, config) in zip(keys, runs, strict=True):
            if key not in homes:
                homes[key] = self._new_name(label, config, claimed)
                claimed.add(homes[key])
        return [homes[key] for key in keys]

    def _stored_runs(self) -> list[RunFolder]:
        return list(map(RunFolder, sorted(self._runs.glob("*/"))))

    def _new_name(self, label: str, config: Config[RunSettings], claimed: set[str]) -> str:
        words = re.findall(r"[^\W_]+(?:\.\d+)?", label.lower()) or [config.general.method]
        stem = f"{'-'.join(words)[:_LONGEST_NAME]}-seed-{config.general.seed}"
        for number in count(1):
            folder = self.run(stem if number == 1 else f"{stem}-{number}")
            if folder.path.name in claimed:
                continue
            if not holds_anything(folder.path):
                break
            # More likely a forgotten flag than a wish to start again. A failed run may be mended.
            if folder.finished:
                raise TpprError(
                    f"'{folder.path}' holds a finished run with other settings: "
                    f"{name_some(folder.changes(config), 5)} Choose another --out, or delete it."
                )
        return folder.path.name
