"""Where a site stands: its model, and which of its images have counted."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch

from tppr.core.progress import Listener, Meter
from tppr.data.read_options import read_options
from tppr.data.scanning import scan
from tppr.data.sources import open_source
from tppr.deployment.protocol.messages import Standing, version_of
from tppr.deployment.site.corrections import Queue
from tppr.deployment.site.folder import SiteFolder
from tppr.deployment.site.options import last_options
from tppr.deployment.site.scoring import HeldOut, last_held_out
from tppr.deployment.site.store import SiteStore
from tppr.model.assembly import framing_of
from tppr.privacy.spending import Spending
from tppr.storage.model_folder import ModelCard, find_card


@dataclass(frozen=True)
class ModelVersion:
    version: str
    """The same at every site that has this model."""
    lessons: int
    classes: int
    learned_at: str | None


@dataclass(frozen=True)
class SiteStatus:
    name: str
    connection: str
    withdraws: bool
    model: ModelVersion | None
    source: str | None
    """That of the last `join`."""
    images_waiting: int
    images_safe_to_delete: int
    """The model has them, or is never to."""
    corrections_waiting: int
    safe_to_delete: list[str]
    held_out: HeldOut | None
    """From the last `federation evaluate`."""
    untested: list[str]
    """The model's classes that this site has not taught. Empty if the model cannot tell."""


def status(folder: SiteFolder, connection: str, listener: Listener | None) -> SiteStatus:
    card, joined, store = (
        find_card(folder.model),
        last_options(folder),
        SiteStore(folder.path / "lessons"),
    )
    waiting, done = 0, list[str]()
    with ExitStack() as resources:
        for source in joined.sources() if joined else []:
            read = read_options(joined.read if joined else None, card is None or card.multi_label)
            entries = resources.enter_context(open_source(source, True, read, quiet=True)).train
            waiting = len(entries)
            if card:
                meter = Meter(waiting, listener, 0, f"Reading {source}")
                found = scan(entries, framing_of(card), meter)
                spent = Spending(folder.path / "budget").marks(card.jobs)[:, 0]
                is_done = np.isin(found.digests, torch.cat([store.taught(card.jobs), spent]))
                waiting = len(np.unique(found.digests[~is_done]))
                done = [entry.name for entry in found.readable[is_done]]
    return SiteStatus(
        name=folder.request.name,
        connection=connection,
        withdraws=folder.withdraws,
        model=_version(card) if card else None,
        source=joined.source if joined else None,
        images_waiting=waiting,
        images_safe_to_delete=len(done),
        corrections_waiting=len(Queue(store).waiting(Standing.of(card)).digests),
        safe_to_delete=done,
        untested=_untested(card, store) if card else [],
        held_out=last_held_out(folder),
    )


def _untested(card: ModelCard, store: SiteStore) -> list[str]:
    if card.privacy or not (standing := Standing.of(card)).labels:
        return []
    taught = store.cells(store.own_part_of(standing))[0].labels.tolist()
    here = {label for row in taught if row >= 0 for label in card.labels_of(card.class_names[row])}
    return [label for label in card.labels if label not in here]


def _version(card: ModelCard) -> ModelVersion:
    when = card.tasks[-1].learned_at
    return ModelVersion(
        version_of(card), len(card.tasks), len(card.labels), when.isoformat() if when else None
    )
