"""The form of a model that only answers: its classifier, without statistics, hashes or sites."""

from pathlib import Path

from tppr.core.errors import TpprError
from tppr.core.records import Tensors, prefixed, under
from tppr.statistics.familiarity import ExactFamiliarity
from tppr.storage.files import holds_anything
from tppr.storage.migrations import FORMAT
from tppr.storage.model_folder import CARD, ModelCard, TaskCard, read_card, read_part, save_model


def predict_only(card: ModelCard, classifier: Tensors) -> tuple[ModelCard, Tensors]:
    """The card, and the tensors of its only part. `save_model` gives it the hash of those."""
    if "axes" in (stored := under("familiarity", classifier)):
        rounded = ExactFamiliarity(**stored).rounded(classifier["weight"], classifier["bias"])
        rest = {name: part for name, part in classifier.items() if "familiarity." not in name}
        classifier = rest | prefixed("familiarity", rounded.to_tensors())
    # The rest of a task's card is for learning, and its `job` is a hash of the lesson's images.
    shown = {"classes", "images", "learned_at"}
    tasks = [TaskCard(**task.model_dump(include=shown)) for task in card.tasks]
    sha256 = {"classifier": card.sha256["classifier"]}
    changes = {"tasks": tasks, "sha256": sha256, "previous": None, "format_version": FORMAT}
    return card.model_copy(update=changes | {"sites": {}, "held_out_labels": {}}), classifier


def write_predict_only(model: Path, folder: Path) -> None:
    card = read_card(model)
    card, classifier = predict_only(card, read_part(model, card, "classifier"))
    try:
        is_replaceable = (folder / CARD).is_file() and read_card(folder).predict_only
        if holds_anything(folder) and not is_replaceable:
            raise TpprError(f"'{folder}' is neither empty nor a predict-only model. Give another.")
        save_model(folder, card, {"classifier": classifier})
    except OSError as error:
        raise TpprError(f"Cannot write to '{folder}': {error.strerror}.") from error
