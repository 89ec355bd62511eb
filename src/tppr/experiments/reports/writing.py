"""Write the pages, figures and tables of runs that are on disk."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from tppr.core.errors import TpprError, first_line
from tppr.core.text import storable
from tppr.experiments.reports.comparison import Comparison, Run
from tppr.experiments.reports.sheets import WRITERS
from tppr.storage.comparison_folder import ComparisonFolder, Plan
from tppr.storage.files import StrPath, as_paths, write_atomically
from tppr.storage.run_folder import PAGE, RunFolder

logger = logging.getLogger(__name__)

_SIGNATURE = b'<meta name="generator" content="tppr">'
_FIGURES = [
    *("accuracy", "matrix", "loss", "sites", "ranks", "traffic"),
    *("curves", "final", "time", "compute"),
]


def report(sources: StrPath | Sequence[StrPath], *, out: StrPath | None = None) -> list[Path]:
    """Write `report.html` and `figures/` into each source, and return the pages' paths.

    A source is a run, a comparison, or a folder of runs. With `out`, one report on all of them goes
    to that folder; if it ends in ".html", just the page is written, under that name.
    """
    paths = list({Path(path).resolve(): Path(path) for path in as_paths(sources)}.values())
    if not paths:
        raise TpprError("Give at least one run or comparison to report on.")
    homes = {path: _read(path) for path in paths}  # all are checked before any is written
    if out is not None:
        out, subject = Path(out), homes[paths[0]]
        if len(homes) > 1:
            parts = ([part] if isinstance(part, Run) else part.runs for part in homes.values())
            subject = _gathered("Comparison", list(chain(*parts)))
        if out.suffix.lower() in (".html", ".htm"):
            _write(subject, out, alone=True)
            return [out]
        if _is_stored_work(out) and [out.resolve()] != [path.resolve() for path in paths]:
            raise TpprError(f"'{out}' has a report of its own. Choose another --out.")
        homes = {out: subject}
    for home in homes:
        _check_free(home)
    if len(homes) > 1:
        logger.info("Each gets its own report. Give --out to compare them in one.")
    for home, subject in homes.items():
        _write(subject, home / PAGE)
        if isinstance(subject, Comparison):
            write_tables(subject, home)
        elif not _is_stored_work(home):  # a comparison's may be left from before
            for name in WRITERS:
                (home / name).unlink(missing_ok=True)
    return [home / PAGE for home in homes]


def add_page(folder: RunFolder) -> None:
    """The page alone: PDF files would double the time, and few runs end up in a paper."""
    with _at_worst_a_warning(folder.path):
        _write(_read_run(folder), folder.page, alone=True)


def add_comparison_page(comparison: Comparison, folder: Path) -> None:
    with _at_worst_a_warning(folder):
        (folder / PAGE).unlink(missing_ok=True)  # an old page would contradict the new tables
        _write(comparison, folder / PAGE)


def write_tables(comparison: Comparison, folder: Path) -> None:
    for name, writer in WRITERS.items():
        write_atomically(folder / name, writer(comparison).encode())


def runs_of(folder: ComparisonFolder, plan: Plan) -> list[Run]:
    runs = []
    for entry in plan.entries:
        home = folder.run(entry.folder)
        try:
            results = home.read_results()
            error = None if results else entry.error
        except TpprError as damage:
            results, error = None, f"{damage} Delete that file to have it written again."
        runs.append(Run(entry.name, home.path, entry.settings, results, error))
    return runs


@contextmanager
def _at_worst_a_warning(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, the results are worth more
        logger.warning(
            "The results in '%s' are saved, but not their report: %s", folder, first_line(error)
        )


def _is_stored_work(path: Path) -> bool:
    return ComparisonFolder(path).plan_file.exists() or RunFolder(path).finished


def _check_free(folder: Path) -> None:
    """Outside a run or a comparison, a file with one of our names may be the user's own."""
    page = folder / PAGE
    if not (_is_stored_work(folder) or (page.is_file() and _SIGNATURE in page.read_bytes())):
        for name in (PAGE, "figures", *WRITERS):
            if (folder / name).exists():
                raise TpprError(f"'{folder / name}' is in the way. Choose another --out.")


def _read(path: Path) -> Run | Comparison:
    if not path.is_dir():
        cause = "is a file. Give the folder of a run" if path.exists() else "does not exist"
        raise TpprError(f"'{path}' {cause}.")
    folder, run = ComparisonFolder(path), RunFolder(path)
    if folder.plan_file.exists():
        plan = folder.read_plan()
        return Comparison.of(plan.title, runs_of(folder, plan))
    if run.finished:
        return _read_run(run)
    if run.config_file.exists():
        raise TpprError(f"The run in '{path}' has not finished. `tppr run` resumes it.")
    files = sorted(path.glob("*/config.toml"), key=_as_numbers_run)
    inner = [RunFolder(file.parent) for file in files]
    if not any(run.finished for run in inner):
        raise TpprError(f"'{path}' is no run or comparison, and holds no finished run.")
    return _gathered(storable(path.resolve().name), list(map(_read_run, inner)))


def _as_numbers_run(path: Path) -> str:
    """Puts clients-5 before clients-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), path.parent.name)


def _read_run(folder: RunFolder) -> Run:
    """The settings stay as stored, so a method that is not installed here can be reported on."""
    settings = folder.read_config()
    return Run(str(settings.get("method", "unknown")), folder.path, settings, folder.read_results())


def _gathered(title: str, runs: list[Run]) -> Comparison:
    comparison = Comparison.of(title, runs)
    counted = {run.folder.resolve() for run in comparison.runs}
    for run in runs:
        if run.results and run.folder.resolve() not in counted:
            logger.warning("'%s' repeats another run's settings and seed; left out.", run.folder)
    return comparison


def _write(subject: Run | Comparison, file: Path, alone: bool = False) -> None:
    """The page, and unless it is to be `alone` its figures beside it."""
    from tppr.experiments.reports import pages  # late: a broken matplotlib must not stop a run

    formats, folder = ["svg"] if alone else ["svg", "pdf"], file.parent
    try:
        if isinstance(subject, Run):
            html, figures = pages.run_page(subject, folder, formats)
        else:
            html, figures = pages.comparison_page(subject, folder, formats)
    except (LookupError, ValueError) as error:  # such as from an edited results.json
        raise TpprError(f"Cannot draw '{file}' from those results: {first_line(error)}") from error
    try:
        (folder if alone else folder / "figures").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TpprError(f"Cannot write to '{folder}': {error.strerror}.") from error
    write_atomically(file, html.encode())
    if not alone:
        for stale in {f"{name}.{kind}" for name in _FIGURES for kind in formats} - figures.keys():
            (folder / "figures" / stale).unlink(missing_ok=True)
        for name, content in figures.items():
            write_atomically(folder / "figures" / name, content)
