"""One simulated federation, from its settings to its run folder."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tppr.config.resolving import Config, RunSettings, resolve
from tppr.core.progress import Listener
from tppr.core.settings_files import flatten, read_file
from tppr.data.catalogue import Catalogue
from tppr.data.dataset import load_dataset, select
from tppr.data.sources import open_source
from tppr.data.splits import task_sizes
from tppr.experiments.forecast import Forecast
from tppr.experiments.presets import read_preset
from tppr.experiments.reports.writing import add_page
from tppr.experiments.simulation import Simulation
from tppr.experiments.stored_runs import check_is_home, defaults_of
from tppr.model.assembly import Federation
from tppr.storage.files import StrPath, exclusive
from tppr.storage.results import Results
from tppr.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def run(
    config: StrPath | None = None,
    *,
    out: StrPath,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: Listener | None = None,
) -> Results:
    """Simulate a federation into the folder `out`, or resume the run that it holds.

    `settings` (nested, or by dotted key) override the TOML file `config`, which overrides the
    preset. A finished run is only read, and given its report if it has none.
    """
    started = time.monotonic()
    folder = RunFolder(Path(out))
    resolved = _resolve(folder, config, preset, settings)
    check_is_home(folder, resolved)
    if results := folder.read_results():
        logger.info("This run has already finished.")
        if not folder.page.exists():
            add_page(folder)
        return results

    general = resolved.general
    with chosen_images(resolved, progress) as catalogue:
        federation = Federation(resolved)
        if (expected := Forecast(federation, catalogue)).is_worth_timing:
            logger.info("%s", expected)
        dataset = load_dataset(catalogue, general.image_size, progress, general.window)
    del catalogue  # the source's listing grows with its images, so it is freed before the training
    as_read = general.model_copy(update={"window": dataset.window})
    federation.config = replace(resolved, general=as_read)
    simulation = Simulation(federation, dataset, folder, started)
    with exclusive(folder.path):
        check_is_home(folder, resolved)  # again: another process may have taken it meanwhile
        folder.write_config(resolved.as_table())
        results = simulation.finish(progress)
        add_page(folder)
    return results


def forecast(
    config: StrPath | None = None,
    *,
    out: StrPath,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Forecast:
    """What `run` would take from its beginning. This writes nothing."""
    resolved = _resolve(RunFolder(Path(out)), config, preset, settings)
    with chosen_images(resolved, None) as catalogue:
        return Forecast(Federation(resolved), catalogue)


@contextmanager
def chosen_images(config: Config[RunSettings], progress: Listener | None) -> Iterator[Catalogue]:
    settings = config.general
    config.check_fits(settings.backbone)  # before any download
    with open_source(settings.data, read=settings.read, listener=progress) as catalogue:
        chosen = select(catalogue, settings, settings.seed)
        task_sizes(len(chosen.class_names), settings.tasks)  # fails before the slow steps do
        yield chosen


def _resolve(
    folder: RunFolder, config: StrPath | None, preset: str | None, given: Mapping[str, Any] | None
) -> Config[RunSettings]:
    flags = flatten(given or {})
    if config is None and preset is None and "data" not in flags and folder.config_file.is_file():
        config = folder.config_file
    file = read_file(Path(config)) if config is not None else {}
    named_in_file = file.pop("preset", None)
    preset = preset or named_in_file
    recipe = read_preset(str(preset)) if preset else {}
    return resolve(RunSettings, defaults_of(folder), recipe, file, flags=flags)
