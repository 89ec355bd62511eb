"""A lesson's settings: a preset's for a new model and else the model's own, under the flags."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tppr.config.resolving import Config, Setup, defaults_behind, resolve
from tppr.core.errors import TpprError
from tppr.core.settings_files import Flat, Presets, flatten
from tppr.data.decoding import AUTO, FIT
from tppr.data.names import ClassIndex
from tppr.federated.roles import Purpose
from tppr.methods.ingredients.recipes import STANDARD, with_recipe
from tppr.nn.encoders.loading import has_int8, own_image_size
from tppr.storage.model_folder import ModelCard, settings_of

_PRESETS = Presets(Path(__file__).with_name("presets"))
_DEFAULT = "default"
# What the stored tensors were made under.
_FIXED_AT_CREATION = (
    "method",
    "image_size",
    "window",
    "seed",
    "model.prompts",
    "model.head",
    "model.adapter",
    "model.blocks",
    "model.rank",
    "model.components",
    "text.encoder",
    "tppr.inter_replay",
)


def lesson_config(
    card: ModelCard | None, flags: Flat, private: bool = False
) -> tuple[Config[Setup], str | None]:
    """Also the name of the model's preset, which may be among the flags. Not all methods have one.

    A `private` model fits no range to its pictures, since its budget does not pay for that.
    """
    flags = dict(flags)
    if str(flags.get("window", FIT)).strip().lower() in (AUTO, FIT):
        own = card.preprocessing.window if card else AUTO if private else FIT
        flags |= {"window": own} if own.startswith((AUTO, FIT)) else {}
    given = flags.pop("preset", None)
    preset = str(given or _DEFAULT).strip().lower()
    recipe = _PRESETS.read(preset)
    if card is None:
        config = _for_new_model(recipe, flags)
        has_presets = recipe["method"] in (config.general.method, config.chosen.builds_on)
        if preset != _DEFAULT and not has_presets:
            asked = with_recipe(config.general.method, config.recipe)
            raise TpprError(
                f"The preset '{preset}' is for totals and tppr (queries), but these settings ask "
                f"for {asked}. Leave out one or the other."
            )
        return config, preset if has_presets else None
    if given and preset != (card.preset or _DEFAULT):
        raise TpprError(
            f"This model was not made with the preset '{preset}', and a preset cannot change. "
            "Leave it out, or teach a new model."
        )
    return _for_stored_model(card, flags), card.preset


def without_statistics(card: ModelCard | None, flags: Flat, config: Config[Setup]) -> Flat | None:
    """The flags for sites that forbid statistics, if the `config` has them by our own choice."""
    if card or "recipe" in flags or not config.chosen.builds_on:
        return None
    return {key: value for key, value in flags.items() if key != "preset"} | {"recipe": STANDARD}


def _for_stored_model(card: ModelCard, flags: Flat) -> Config[Setup]:
    stored = settings_of(card)
    layers = defaults_behind(stored), stored
    unchanged = resolve(Setup, *layers, flags={})
    before = flatten(unchanged.as_table())

    def check_stay(keys: Iterable[str], now: Flat) -> None:
        for key in keys:
            if key in before and now.get(key) != before[key] and not _moved(key, before[key]):
                raise TpprError(
                    f"This model was made with {key} = {stored.get(key, before[key])}, which "
                    f"cannot change to {now.get(key)}. Leave it out, or teach a new model."
                )

    # First, since the other settings would not fit another method.
    form: Flat = {
        key: str(flags[key]).strip().lower() for key in ("method", "recipe") if key in flags
    }
    check_stay(form, form)
    config = resolve(Setup, *layers, flags=flags)
    check_stay((*_FIXED_AT_CREATION, *unchanged.chosen.fixed), flatten(config.as_table()))
    _check_purpose(card, config.general)
    if (config.general.precision == "int8") != card.backbone.int8:
        raise TpprError(
            f"This model was made {'with' if card.backbone.int8 else 'without'} precision = int8, "
            "which cannot change. Leave the precision out, or teach a new model."
        )
    return replace(config, general=config.general.model_copy(update={"good": card.good}))


def _check_purpose(card: ModelCard, setup: Setup) -> None:
    """The good class may be asked for under a former name."""
    index = ClassIndex(card.labels, aliases=card.aliases)
    is_same = card.good and setup.good and index.find(setup.good) == index.find(card.good)
    asked = setup.purpose._replace(good=card.good) if is_same else setup.purpose
    stored = Purpose(card.multi_label, card.good, card.preprocessing.tiles)
    for name, was, now in zip(Purpose._fields, stored, asked, strict=True):
        if was != now:
            flag = f"--{name.replace('_', '-')}"
            made = f"with {flag} {'' if was is True else was}".strip() if was else f"without {flag}"
            raise TpprError(
                f"This model was made {made}, which cannot change: its statistics rest on that. "
                "Leave it out, or teach a new model."
            )


def _for_new_model(recipe: Flat, flags: Flat) -> Config[Setup]:
    config = resolve(Setup, recipe, flags=flags)
    setup = config.general
    config.check_fits(setup.backbone)
    suited: Flat = {} if has_int8(setup.backbone) else {"precision": "auto"}
    if size := own_image_size(setup.backbone):
        suited["image_size"] = size
    changes = {key: value for key, value in suited.items() if key not in flags}
    return replace(config, general=setup.model_copy(update=changes))


def _moved(key: str, old: object) -> bool:
    """A text encoder's folder that is gone may be given at its new place."""
    return key == "text.encoder" and Path(str(old)).is_absolute() and not Path(str(old)).exists()
