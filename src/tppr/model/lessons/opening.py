"""Open a model, new or not, for a lesson of its engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tppr.config.lessons import lesson_config
from tppr.core.settings_files import flatten
from tppr.model.assembly import Federation
from tppr.model.lessons.lesson import Lesson
from tppr.model.lessons.query_lesson import QueryLesson
from tppr.model.lessons.statistics_lesson import StatisticsLesson
from tppr.model.lessons.training_lesson import TrainingLesson
from tppr.nn.encoders.files import name_for
from tppr.storage.model_folder import Budget, check_is_full, find_card


def open_lesson(
    folder: Path, settings: Mapping[str, Any], work: Path, budget: Budget | None = None
) -> Lesson:
    """`budget` is for a new model. A stored one keeps its own."""
    card = find_card(folder)
    if card:
        check_is_full(card)
    config, preset = lesson_config(card, flatten(settings), private=bool(budget))
    pinned = name_for(card.backbone, config.general.backbone) if card else None
    privacy = card.privacy if card else budget
    federation = Federation(config, pinned=pinned, private=bool(privacy))
    parts = folder, work, card, federation, preset, privacy
    if (model := federation.statistics_model) is None:
        return TrainingLesson(*parts)
    return (QueryLesson if model.trains else StatisticsLesson)(*parts, model)
