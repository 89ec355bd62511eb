"""Write the tables of runs that are on disk."""

from pathlib import Path

from tppr.errors import TpprError
from tppr.reporting.comparison import Comparison, Run
from tppr.reporting.sheets import WRITERS
from tppr.storage.comparison_folder import ComparisonFolder, Plan
from tppr.storage.files import write_atomically


def runs_of(folder: ComparisonFolder, plan: Plan) -> list[Run]:
    runs = []
    for entry in plan.entries:
        own = folder.run(entry.folder)
        try:
            results = own.read_results()
            error = None if results else entry.error
        except TpprError as damage:
            results, error = None, f"{damage} Delete that file to have it written again."
        runs.append(Run(entry.name, own.path, entry.settings, results, error))
    return runs


def write_tables(comparison: Comparison, folder: Path) -> None:
    for name, writer in WRITERS.items():
        write_atomically(folder / name, writer(comparison).encode())
