"""Change a model's card alone: go back to its previous version, or remove that."""

from collections.abc import Callable
from pathlib import Path

from tppr.core.errors import TpprError
from tppr.model.inference.description import ModelInfo, info_of
from tppr.model.lessons.workspace import workspace
from tppr.storage.files import StrPath
from tppr.storage.model_folder import ModelCard, read_card, replace_card, verify, without_previous


def change_card(model: StrPath, change: Callable[[ModelCard], ModelCard]) -> ModelInfo:
    read_card(folder := Path(model))  # so that no lock is made beside a mistyped path
    with workspace(folder):
        card = change(read_card(folder))
        verify(folder, card)
        replace_card(folder, card)
    return info_of(card)


def restore(model: StrPath) -> ModelInfo:
    """Go back to the version before the last lesson or correction. Restoring again undoes that."""

    def swapped(card: ModelCard) -> ModelCard:
        if card.previous is None:
            raise TpprError(f"'{model}' has no previous version.")
        return card.previous.model_copy(update={"previous": without_previous(card)})

    return change_card(model, swapped)


def purge(model: StrPath) -> ModelInfo:
    """Remove the previous version for good, and with it whatever only that one holds."""
    return change_card(model, without_previous)
