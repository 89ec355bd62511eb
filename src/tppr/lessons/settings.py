"""A lesson's settings: a preset's for a new model and else the model's own, under the flags."""

from dataclasses import replace
from pathlib import Path

from tppr.config import Config, Setup, defaults_behind, resolve
from tppr.encoders.kinds import kind_of
from tppr.encoders.loading import own_image_size
from tppr.errors import TpprError
from tppr.methods import check_fit, find_method
from tppr.settings_files import Flat, Presets, flatten
from tppr.storage.model_folder import (
    ModelCard,
    settings_of,
)

_PRESETS = Presets("tppr.lessons.presets")
# What the stored tensors were made under.
_FIXED_AT_CREATION = (
    "method",
    "image_size",
    "window",
    "seed",
    "model.prompts",
    "model.head",
    "moments.prompts",
    "frozen.random_features",
    "frozen.readout",
    "text.encoder",
    "tppr.inter_replay",
)


def lesson_config(card: ModelCard | None, flags: Flat) -> Config[Setup]:
    if card is None:
        return _for_new_model(flags)
    stored = settings_of(card)
    layers = defaults_behind(stored), stored
    config = resolve(Setup, *layers, flags=flags)
    before, now = flatten(resolve(Setup, *layers, flags={}).as_table()), flatten(config.as_table())
    for key in (*_FIXED_AT_CREATION, *find_method(card.method).fixed):
        if key in before and now.get(key) != before[key] and not _moved(key, before[key]):
            raise TpprError(
                f"This model was made with {key} = {stored.get(key, before[key])}, which cannot "
                f"change to {now.get(key)}. Leave it out, or teach a new model."
            )
    return config


def _for_new_model(flags: Flat) -> Config[Setup]:
    config = resolve(Setup, _PRESETS.read("default"), flags=flags)
    setup = config.general
    check_fit(setup.method, setup.backbone, kind_of(setup.backbone))
    if "image_size" in flags or not (size := own_image_size(setup.backbone)):
        return config
    return replace(config, general=setup.model_copy(update={"image_size": size}))


def _moved(key: str, old: object) -> bool:
    """A text encoder's folder that is gone may be given at its new place."""
    return key == "text.encoder" and Path(str(old)).is_absolute() and not Path(str(old)).exists()
