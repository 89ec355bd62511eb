"""A grid of runs, from its file to its table."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from tppr.config.resolving import Config, RunSettings
from tppr.core.devices import pick_device
from tppr.core.errors import TpprError
from tppr.core.progress import Listener
from tppr.core.settings_files import flatten
from tppr.experiments.cluster import connected, on_cluster
from tppr.experiments.grid import Cell, read_grid
from tppr.experiments.jobs import Job
from tppr.experiments.local_workers import on_this_computer
from tppr.experiments.reports.comparison import Comparison, qualified, splits_of
from tppr.experiments.reports.writing import add_comparison_page, add_page, runs_of, write_tables
from tppr.experiments.running import chosen_images
from tppr.experiments.stored_runs import place, shared_defaults
from tppr.nn.encoders.loading import load_encoder
from tppr.storage.comparison_folder import ComparisonFolder, Entry, Plan
from tppr.storage.files import StrPath, exclusive
from tppr.storage.run_folder import RunFolder

logger = logging.getLogger(__name__)


def compare(
    grid: StrPath,
    *,
    out: StrPath,
    settings: Mapping[str, Any] | None = None,
    only: str | Sequence[str] = (),
    jobs: int = 1,
    scheduler: str | None = None,
    dry_run: bool = False,
    progress: Listener | None = None,
) -> Comparison:
    """Do those runs of a grid that the folder `out` lacks, and write its tables and report.

    `grid` is a TOML file or a shipped grid's name, and `settings` override its shared settings.
    `only` keeps the variants or methods so named. `jobs` runs go at once, or all go to the Dask
    cluster at the address `scheduler`. A failed run does not raise: see the result's `failures`.
    """
    if jobs < 1:
        raise TpprError(f"jobs must be at least 1; got {jobs}.")
    if scheduler is not None and jobs > 1:
        raise TpprError("Give --jobs or --scheduler, not both: a cluster has its own workers.")
    read = read_grid(os.fspath(grid))
    folder = ComparisonFolder(Path(out))
    only = [only] if isinstance(only, str) else only
    cells = read.cells(flatten(settings or {}), only, shared_defaults(folder))
    folder.check_fits()
    plan = Plan(title=read.title, entries=_entries(cells, folder))

    homes = {entry.folder: cell.config for entry, cell in zip(plan.entries, cells, strict=True)}
    # Seed by seed, so that a whole table exists as early as it can.
    seeds = list(dict.fromkeys(config.general.seed for config in homes.values()))
    to_do = [name for name in homes if not folder.run(name).finished]
    to_do.sort(key=lambda name: seeds.index(homes[name].general.seed))
    logger.info("Runs: %d, of which %d finished.", len(homes), len(homes) - len(to_do))
    if dry_run:
        return Comparison.of(plan.title, runs_of(folder, plan))

    work = [
        Job(folder.run(name).path, homes[name].as_table(), f"Run {number}/{len(to_do)}")
        for number, name in enumerate(to_do, 1)
    ]
    with ExitStack() as held:
        if scheduler is None:
            _check_inputs([homes[name] for name in to_do])
            outcomes = on_this_computer(work, jobs, progress)
        else:  # its workers have files and devices that this computer may lack
            outcomes = on_cluster(held.enter_context(connected(scheduler)), work, progress)
        held.enter_context(exclusive(folder.path))
        folder.write_plan(plan)
        for job, error in held.enter_context(closing(outcomes)):
            if error is not None:
                logger.warning("%s failed: %s", job.folder.name, error)
                for entry in plan.entries:
                    entry.error = error if entry.folder == job.folder.name else entry.error
                folder.write_plan(plan)
        comparison = Comparison.of(plan.title, runs_of(folder, plan))
        write_tables(comparison, folder.path)
        for run in comparison.runs:
            if run.results and not RunFolder(run.folder).page.exists():
                add_page(RunFolder(run.folder))
        add_comparison_page(comparison, folder.path)
    return comparison


def _entries(cells: list[Cell], folder: ComparisonFolder) -> list[Entry]:
    tables = [flatten(cell.config.as_table()) for cell in cells]
    varied = list(dict.fromkeys(key for cell in cells for key in cell.varied))
    names = qualified([cell.name for cell in cells], tables, varied)
    splits = [found[0] if len(found) == 1 else "" for found in splits_of(tables)]
    rows = zip(names, splits, cells, strict=True)
    homes = place(folder, [(f"{name} {split}", cell.config) for name, split, cell in rows])
    return [
        Entry(name=name, folder=home, settings=table)
        for name, home, table in zip(names, homes, tables, strict=True)
    ]


def _check_inputs(configs: list[Config[RunSettings]]) -> None:
    """A slip in the grid's last row should show now, and not after hours."""
    runs = [config.general for config in configs]
    for device in {run.device for run in runs}:
        pick_device(device)
    for config in {(c.general.method, c.recipe, c.general.backbone): c for c in configs}.values():
        config.check_fits(config.general.backbone)
    sources = ((run.data, run.read, run.classes, run.tasks) for run in runs)
    for config in dict(zip(sources, configs, strict=True)).values():
        with chosen_images(config, None):
            pass
    for encoder, side in dict.fromkeys((run.backbone, run.image_size) for run in runs):
        load_encoder(encoder, side, torch.device("cpu"), "fp32")
