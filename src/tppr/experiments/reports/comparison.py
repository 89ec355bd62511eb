"""Runs gathered into rows: those that differ only in their seed share one."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from statistics import fmean, stdev
from typing import NamedTuple

from tppr.core.settings_files import Flat
from tppr.core.text import storable
from tppr.data.dataset import DataSettings
from tppr.methods import all_methods
from tppr.methods.ingredients.recipes import with_recipe
from tppr.storage.results import Results
from tppr.storage.run_folder import FREE_TO_CHANGE, recipe_of

SPLIT_KEYS = (*DataSettings.model_fields, "beta", "tasks", "clients", "min_count")
"""With the seed, these decide which images a method sees, when and where."""

_MOST_KEYS_IN_A_LABEL = 3


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation over seeds; None for one seed."""

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    settings: Flat
    results: Results | None
    """None until it has finished."""
    error: str | None = None

    @property
    def seed(self) -> int:
        return self.settings.get("seed", 0)


@dataclass(frozen=True)
class Row:
    name: str
    split: str
    """Such as "beta=0.5, tasks=10"; empty if all rows have the same one."""
    runs: list[Run]

    @property
    def recipe(self) -> str:
        return recipe_of(self.runs[0].settings)

    @property
    def label(self) -> str:
        return with_recipe(self.name, self.recipe)

    @property
    def results(self) -> list[Results]:
        return [run.results for run in self.runs if run.results]

    def spread(self, measure: str) -> Spread | None:
        values = [results.number(measure) for results in self.results]
        known = [value for value in values if value is not None]
        return Spread.of(known) if known else None

    @property
    def final_accuracy(self) -> Spread | None:
        return self.spread("final_accuracy")

    @property
    def forgetting(self) -> Spread | None:
        return self.spread("forgetting")


@dataclass(frozen=True)
class Comparison:
    title: str
    rows: list[Row]

    @classmethod
    def of(cls, title: str, runs: Sequence[Run]) -> "Comparison":
        tables = [run.settings for run in runs]
        keys = dict.fromkeys(["method", "backbone", *(key for table in tables for key in table)])
        names = qualified([run.name for run in runs], tables, keys)
        found = defaultdict[str, dict[str, dict[int, Run]]](dict)
        for run, name, splits in zip(runs, names, splits_of(tables), strict=True):
            for split in splits:
                by_seed = found[split].setdefault(name, {})
                # A repeat of a seed would shrink the spread, so it counts once.
                if run.seed not in by_seed or not by_seed[run.seed].results:
                    by_seed[run.seed] = run
        places = [(name, split) for split in found for name in found[split]]
        return cls(title, [Row(name, s, list(found[s][name].values())) for name, s in places])

    @property
    def runs(self) -> list[Run]:
        """Each once, though rows with equal settings share them."""
        return list({run.folder: run for row in self.rows for run in row.runs}.values())

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.runs if run.error is not None]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(row.name for row in self.rows))

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(row.split for row in self.rows))

    @property
    def crossed(self) -> bool:
        """Whether some name was run on several splits, which then make a second dimension."""
        return len(self.rows) > len(self.names)

    def unequal_splits(self) -> list[Run]:
        """Runs whose classes or sites' shares differ from an earlier one's that should be equal."""
        first: dict[object, object] = {}
        odd = []
        for row in self.rows:
            for run in row.runs:
                if run.results:
                    deal = [(task.classes, task.site_images) for task in run.results.tasks]
                    # A method that pools the tasks or the sites has a deal of another shape.
                    shape = len(deal), len(deal[0][1])
                    if first.setdefault((row.split, run.seed, shape), deal) != deal:
                        odd.append(run)
        return odd


def unfixed(settings: Flat) -> Flat:
    """Leave out what the method itself fixes, as `joint` does the tasks and the sites."""
    method = all_methods().get(settings.get("method", ""))
    fixed = method.protocol if method else {}
    return {key: value for key, value in settings.items() if key not in fixed}


def splits_of(tables: Sequence[Flat]) -> list[list[str]]:
    """Name each run's split. One that fixes part of it belongs to all that agree with the rest."""
    wanted = [
        {key: table.get(key, "unset") for key in SPLIT_KEYS if key in free or key not in table}
        for table, free in zip(tables, map(unfixed, tables), strict=True)
    ]
    splits: list[Flat] = []
    for part in sorted(wanted, key=len, reverse=True):
        if not any(part.items() <= split.items() for split in splits):
            splits.append(part)
    named = list(zip(labels(splits, SPLIT_KEYS), splits, strict=True))
    return [[name for name, split in named if part.items() <= split.items()] for part in wanted]


def labels(tables: Sequence[Flat], keys: Iterable[str]) -> list[str]:
    """For each table, "key=value, …" over those of the keys that tell the tables apart."""
    columns = [_shown(key, [table.get(key, "unset") for table in tables]) for key in keys]
    columns = [column for column in columns if len(set(column)) > 1]
    if len(columns) > _MOST_KEYS_IN_A_LABEL:  # drop the last ones first, if they add nothing
        kinds = len(set(zip(*columns, strict=True)))
        for index in reversed(range(len(columns))):
            rest = columns[:index] + columns[index + 1 :]
            if len(set(zip(*rest, strict=True))) == kinds:
                columns = rest
    return [", ".join(column[row] for column in columns) for row in range(len(tables))]


def qualified(names: Sequence[str], tables: Sequence[Flat], keys: Iterable[str]) -> list[str]:
    """Where a name stands for several tables, add the keys in which they differ."""
    keys = [key for key in keys if key not in {*SPLIT_KEYS, *FREE_TO_CHANGE, "seed"}]
    members = defaultdict(list)
    for name, table in zip(names, tables, strict=True):
        members[name].append(table)
    added = {name: iter(labels(namesakes, keys)) for name, namesakes in members.items()}
    return [f"{name}, {label}" if (label := next(added[name])) else name for name in names]


def as_text(value: object) -> str:
    return storable(value) if isinstance(value, str) else json.dumps(value, default=str)


def _shown(key: str, values: list[object]) -> list[str]:
    texts = list(map(as_text, values))
    short = [PurePath(text).name for text in texts]  # paths, where their ends are enough
    return [f"{key}={text}" for text in (short if len(set(short)) == len(set(texts)) else texts)]
