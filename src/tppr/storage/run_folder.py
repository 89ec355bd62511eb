"""A run folder: `config.toml`, `checkpoint/`, and at the end `model/`, results and a report."""

import json
from pathlib import Path

import safetensors.torch
import tomli_w
import torch
from safetensors import SafetensorError
from torch import Tensor

from tppr.config import Config, RunSettings, defaults_behind, resolve
from tppr.errors import TpprError, first_line, name_some
from tppr.settings import whole_as_int
from tppr.settings_files import Flat, flatten, read_file
from tppr.storage.checkpoint import Checkpoint
from tppr.storage.files import holds_anything, tensor_bytes, write_atomically
from tppr.storage.results import Results

PAGE = "report.html"
"""The report's name, in a run's folder and in any other."""
# These change the result by rounding at most, so a run may go on with other values.
FREE_TO_CHANGE = {"device", "cache"}


def identity(config: Config[RunSettings]) -> str:
    """Equal for settings that may share a run folder. A default of 1 may be read back as 1.0."""
    settings = flatten(config.as_table())
    keys = sorted(settings.keys() - FREE_TO_CHANGE)
    return json.dumps({key: whole_as_int(settings[key]) for key in keys})


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.model = path / "model"
        self.checkpoint = Checkpoint(path / "checkpoint")
        self.page = path / PAGE
        self._results_file = path / "results.json"

    @property
    def finished(self) -> bool:
        return self._results_file.exists()

    def read_config(self) -> Config[RunSettings]:
        stored = read_file(self.config_file)
        return resolve(RunSettings, defaults_behind(stored), stored, flags={})

    def defaults(self) -> Flat:
        return defaults_behind(read_file(self.config_file)) if self.config_file.is_file() else {}

    def check_fits(self, config: Config[RunSettings]) -> None:
        """Refuse a folder that holds anything but a run with these settings."""
        if not holds_anything(self.path):
            return
        if not self.config_file.is_file():
            raise TpprError(
                f"'{self.path}' is not empty and is no run folder. Choose another --out."
            )
        if changes := self.changes(config):
            raise TpprError(
                f"'{self.path}' holds a run with other settings: {name_some(changes, 5)} "
                "Choose another --out."
            )

    def changes(self, config: Config[RunSettings]) -> list[str]:
        old, new = flatten(self.read_config().as_table()), flatten(config.as_table())
        keys = ["method"] if old["method"] != new["method"] else sorted(old.keys() | new.keys())
        return [
            f"{key} is {old.get(key, 'unset')} there and {new.get(key, 'unset')} here"
            for key in keys
            if old.get(key) != new.get(key) and key not in FREE_TO_CHANGE
        ]

    def write_config(self, config: Config[RunSettings]) -> None:
        if not self.config_file.exists():
            write_atomically(self.config_file, tomli_w.dumps(config.as_table()).encode())

    def write_synthetic(self, task: int, images: Tensor, labels: Tensor) -> None:
        """Some images that were replayed in a task, counted from 1."""
        file = self._synthetic_file(task)
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, tensor_bytes({"images": images, "labels": labels}))

    def read_results(self) -> Results | None:
        """None until the run has finished."""
        if not self.finished:
            return None
        return Results.from_json(self._results_file.read_bytes(), self._results_file)

    def write_results(self, results: Results) -> None:
        write_atomically(self._results_file, results.to_json())

    def read_synthetic(self, task: int) -> tuple[Tensor, Tensor] | None:
        """Some images that were replayed in a task, counted from 1, and their labels."""
        file = self._synthetic_file(task)
        if not file.exists():
            return None
        try:
            tensors = safetensors.torch.load(file.read_bytes())
            images, labels = tensors["images"], tensors["labels"]
        except (OSError, KeyError, SafetensorError) as error:
            raise TpprError(f"'{file}' is damaged ({first_line(error)}).") from error
        if images.dtype != torch.uint8 or images.shape[:-2] != (*labels.shape, 3):
            raise TpprError(f"'{file}' does not hold one RGB image for each label.")
        return images, labels

    def _synthetic_file(self, task: int) -> Path:
        return self.path / "synthetic" / f"task-{task}.safetensors"
