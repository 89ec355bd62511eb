"""A model as it is edited: its statistics, its images' labels and its card change together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tppr.core.errors import TpprError
from tppr.core.label_sets import combination, labels_of
from tppr.data.names import ClassIndex, name_key
from tppr.data.sites import site_number
from tppr.federated.cells import UNKNOWN, UNLABELLED, Cells, rows_of
from tppr.federated.history import History
from tppr.methods import is_correctable
from tppr.statistics.contrasts import Contrasts
from tppr.statistics.sums import Statistics
from tppr.storage.model_folder import ModelCard, TaskCard, check_is_full

Moves = Mapping[str, str | None]
"""For some of a model's classes or labels, a new name, or None to drop it."""


def check_is_correctable(
    card: ModelCard, purpose: str, by_image: bool = False, here: bool = True
) -> None:
    """If not `here`, the card is that of a site's copy."""
    if here:
        check_is_full(card)
    if not is_correctable(card):
        raise TpprError(
            f"A model of {card.method} cannot {purpose}: only totals and frozen keep all that "
            "is needed to do that exactly. Rename its classes, restore it, or teach a new model."
        )
    if not is_correctable(card, by_image):
        raise TpprError(
            f"A model of {card.method} cannot {purpose}: its prompts were trained on them, and no "
            "subtraction undoes that. Restore it, or teach a new model. One of totals can do that."
        )
    if by_image and card.privacy:
        raise TpprError(
            f"A model with a privacy budget cannot {purpose}: its two versions would differ by "
            "just their features, with no noise. Drop a class, or restore the model."
        )


@dataclass(frozen=True)
class Ledger:
    """Its *rows* are the model's classes, then the dropped ones, labelled −1, −2 and so on."""

    card: ModelCard
    statistics: Statistics
    contrasts: Contrasts
    history: History

    def rows_of(self, labels: Tensor) -> Tensor:
        return rows_of(labels, len(self.card.class_names))

    def without(self, part: Statistics, digests: Tensor, cells: Cells) -> Self:
        """`part` has all rows. A class that loses its last image goes too, as does such a site."""
        names, before = self.card.class_names, self.history.cells
        history = replace(self.history.without(digests), cells=before - cells)
        lost = Counter(dict(zip(names, part.counts.long().tolist(), strict=False)))
        tasks = with_fewer_images(self.card.tasks, lost)
        sites = _without_emptied(self.card, before, history.cells)
        card = self.card.model_copy(update={"tasks": tasks, "sites": sites})
        change = history.cells.contrasts_beside(before, len(names), self.contrasts.classes)
        fewer = type(self)(card, self.statistics - part, self.contrasts + change, history)
        return fewer.regrouped({})

    def regrouped(self, moves: Moves) -> Self:
        """Classes that get the same name merge, and those without images go."""
        names = with_moves(self.card, moves)
        filled = self.statistics.counts.nonzero()[:, 0].tolist()
        name_of = {row: name for row in filled if row < len(names) and (name := names[row])}
        card = renamed(self.card, [name_of.get(row) for row in range(len(names))], moves)
        label_of = {name: label for label, name in enumerate(card.class_names)}
        dropped = [row for row in filled if row not in name_of]
        labels = torch.full((self.statistics.classes,), UNKNOWN)
        labels[list(name_of)] = torch.tensor([label_of[name] for name in name_of.values()]).long()
        labels[dropped] = -1 - torch.arange(len(dropped))

        def relabelled(old: Tensor) -> Tensor:
            new, recorded = old.clone(), old > UNLABELLED
            new[recorded] = labels[self.rows_of(old[recorded])]
            return new

        for task in card.tasks:
            task.labels = relabelled(torch.tensor(task.labels).long()).tolist()
        rows = replace(self, card=card).rows_of(labels[filled])
        count, history = len(label_of) + len(dropped), self.history
        cells = history.cells.relabelled(relabelled(history.cells.labels))
        return type(self)(
            card,
            self.statistics.rows(filled).spread(rows, count),
            self.contrasts.rows(filled).spread(rows, count),
            replace(history, labels=relabelled(history.labels), cells=cells),
        )


def _without_emptied(card: ModelCard, before: Cells, after: Cells) -> dict[str, list[str]]:
    gone, labels = before.keys - after.keys, {name: n for n, name in enumerate(card.class_names)}
    left = set(before.sites.tolist()) - set(after.sites.tolist())
    return {
        site: kept
        for site, names in card.sites.items()
        if (kept := [name for name in names if (site_number(site), labels[name]) not in gone])
        or site_number(site) not in left
    }


def with_moves(card: ModelCard, moves: Moves) -> list[str | None]:
    """The name that each of its classes gets. A combination stays, whatever labels it loses."""
    if not card.multi_label:
        return [moves.get(name, name) for name in card.class_names]
    moved = ((moves.get(old, old) for old in labels_of(name)) for name in card.class_names)
    index = ClassIndex(warn=lambda _: None)
    return [index.names[index.add(combination(filter(None, labels)))] for labels in moved]


def renamed(card: ModelCard, names: Sequence[str | None], moves: Moves) -> ModelCard:
    """A class stays in the task of the first that gets its name. Old names lead to the new."""
    new_name, placed, tasks = dict(zip(card.class_names, names, strict=True)), set[str](), []
    for task in card.tasks:
        classes = dict.fromkeys(filter(None, map(new_name.get, task.classes)))
        images = Counter[str]()
        for old, count in task.images.items():
            if name := new_name[old]:
                images[name] += count
        added = [name for name in classes if name not in placed]
        tasks.append(task.model_copy(update={"classes": added, "images": dict(images)}))
        placed.update(added)
    leads_to = {old: moves.get(now, now) for old, now in card.aliases.items()} | dict(moves)
    left = {label for name in placed for label in card.labels_of(name)}
    taken = set(map(name_key, left))
    aliases = {
        old: new for old, new in leads_to.items() if new in left and name_key(old) not in taken
    }
    sites = {
        site: sorted(set(filter(None, map(new_name.get, taught))))
        for site, taught in card.sites.items()
    }
    good = card.good and moves.get(card.good, card.good)
    changes = {"tasks": tasks, "aliases": aliases, "sites": sites, "good": good}
    return card.model_copy(update=changes)


def with_fewer_images(tasks: list[TaskCard], lost: Counter[str]) -> list[TaskCard]:
    """No image's lesson is recorded, so the latest lessons give up their counts first."""
    fewer = []
    for task in reversed(tasks):
        images = Counter(task.images)
        fewer.append(task.model_copy(update={"images": dict(images - lost)}))
        lost = lost - images
    return fewer[::-1]
