"""Merge a preset, a file and flags into checked settings."""

import difflib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import AfterValidator, Field, ValidationError, field_validator

from tppr.core.devices import DeviceName, Precision
from tppr.core.errors import TpprError, name_some
from tppr.core.settings import AnyCase, Section
from tppr.core.settings_files import Flat, flatten
from tppr.data.dataset import DataSettings
from tppr.data.decoding import AUTO, FIT, Framing, checked_window
from tppr.data.decoding.framing import MOST_TILES
from tppr.data.formats import digits
from tppr.data.names import tidy
from tppr.federated.method import Method
from tppr.federated.roles import Purpose
from tppr.methods import all_forms, all_methods, check_fit, find_method
from tppr.methods.ingredients.recipes import STANDARD
from tppr.nn.adapters.choice import AdapterSettings
from tppr.nn.encoders import kinds
from tppr.storage import migrations

logger = logging.getLogger(__name__)

_PER_METHOD = "per_method."
_UNLESS_STORED = "unless_stored."
_PATH_KEYS = ("data", "backbone", "text.encoder", "dddr.model")


def _checked_class(name: str) -> str:
    if not tidy(name):
        raise ValueError("must name a class")
    return tidy(name)


class Setup(Section):
    """What every federation needs, simulated or not."""

    method: Annotated[str, AnyCase] = "tppr"
    """The learning method."""
    backbone: str = Field(default="facebook/dinov2-small", min_length=1)
    """An image encoder of transformers, by hub name or folder; or "resnet18", from scratch."""
    image_size: int = Field(default=224, ge=1, le=1024)
    """Side of the encoder's input in pixels: for a ViT, a multiple of its patch size."""
    window: Annotated[str, AnyCase, AfterValidator(checked_window)] = FIT
    """The values that are black and white in a picture of more than 8 bits, as in "0:4095"."""
    seed: int = Field(default=2023, ge=0, lt=2**32)
    """Of all random choices."""
    min_count: int = Field(default=1, ge=1)
    """A site withholds a class of which it has fewer images: a sum of few says much about each."""
    device: Annotated[DeviceName, AnyCase] = "auto"
    """The default takes a GPU if there is one."""
    precision: Annotated[Precision, AnyCase] = "auto"
    """Of the encoder's matrix products. "auto" is bf16 for training on a GPU that has it, else
    fp32. "int8" is for a ViT that is not trained."""
    multi_label: bool | None = None
    """Whether an image may have several labels, or none."""
    good: Annotated[str, AfterValidator(_checked_class)] | None = None
    """The class that is free of defects."""
    tiles: int | None = Field(default=None, ge=2, le=MOST_TILES)
    """Along a picture's longer side. They are read beside the whole picture."""

    @field_validator("good", mode="before")
    @classmethod
    def _number_as_name(cls, value: object) -> object:
        return str(value) if type(value) is int else value

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.window, self.tiles or 0)

    @property
    def purpose(self) -> Purpose:
        return Purpose(bool(self.multi_label), self.good, self.tiles or 0)


class RunSettings(Setup, DataSettings):
    tasks: int = Field(default=5, ge=1)
    """Steps in which the classes arrive."""
    clients: int = Field(default=5, ge=1, le=100_000)
    """Simulated sites."""
    beta: float | Literal["iid"] = 0.5
    """Dirichlet concentration of the label skew between sites (smaller is more), or "iid"."""
    cache: bool = True
    """Keep features without prompts on disk, so that other splits take seconds."""

    @field_validator(*Purpose._fields)
    @classmethod
    def _for_lessons(cls, value: object) -> None:
        if value:
            raise ValueError("is for tppr learn, and no experiment takes it")

    @field_validator("beta", mode="before")
    @classmethod
    def _positive_or_iid(cls, value: object) -> float | str:
        text = str(value).strip().lower()
        try:
            if text == "iid" or 0 < float(text) <= 1e9:
                return text if text == "iid" else float(text)
        except ValueError:
            pass
        raise ValueError("must be a number above 0, such as 0.5, or 'iid' for an even split")


General = TypeVar("General", bound=Setup)


@dataclass(frozen=True)
class Config(Generic[General]):
    general: General
    method: Section
    """The chosen method's own settings."""

    @property
    def recipe(self) -> str | None:
        return getattr(self.method, "recipe", None)

    @property
    def chosen(self) -> Method:
        return find_method(self.general.method, self.recipe)

    def check_fits(self, encoder: str) -> None:
        """`encoder` is the backbone, perhaps at one commit."""
        check_fit(self.general.method, self.recipe, self.general.backbone, kinds.kind_of(encoder))

    def as_table(self) -> dict[str, Any]:
        return self.general.model_dump(exclude_none=True) | self.method.model_dump()


def resolve(kind: type[General], *layers: Flat, flags: Flat) -> Config[General]:
    """Settings have one order: defaults, preset, file, flags. The later override the earlier.

    A layer may carry settings of several methods: those that the chosen method lacks are dropped.
    A table `per_method.NAME` counts only if NAME is chosen, and one of `kinds.CONDITIONS` only on
    an encoder that meets it. A preset's table `unless_stored` yields to the layers before it.
    The method's recipe, wherever it is named, changes only defaults.
    """
    known = {key for method in all_forms().values() for key in keys_of(method.settings)}
    known |= set(keys_of(kind))
    *earlier, flags = map(migrations.without_format, (*layers, flags))
    layers = (*earlier, flags)
    name = str(_merge(layers, known).get("method", kind.model_fields["method"].default))
    name = name.strip().lower()
    form = _merge(layers, known, [name]).get("recipe")
    method = find_method(name, form)
    names = [name, method.builds_on]
    encoder = str(_merge(layers, known, names).get("backbone"))
    if built_in := kinds.built_in_kind(encoder):  # any other is checked when it is loaded
        check_fit(name, form, encoder, built_in)
    conditions = kinds.conditions_met_by(encoder)
    recipe = str(_merge(layers, known, names, conditions).get("recipe")).strip().lower()
    defaults = dict(method.recipes.get(recipe, {})), method.conditional_defaults
    merged = _merge((*defaults, *layers), known, names, conditions)
    recipes = STANDARD, *method.recipes, *method.forms
    if method.forms and "recipe" in merged and recipe not in recipes:
        raise TpprError(f"Bad setting 'recipe': '{name}' has {', '.join(recipes)}; got '{recipe}'.")
    if method.protocol.keys() - set(keys_of(kind)):
        raise TpprError(f"The method '{name}' is only a yardstick for experiments: use tppr run.")
    for key in sorted(flags.keys() & known - {*keys_of(kind), *keys_of(method.settings)}):
        logger.warning("The method '%s' has no setting '%s'; it is ignored.", name, key)
    general = validate(kind, merged).model_copy(update=method.protocol)
    if general.precision == "int8" and method.need is not kinds.Need.PRETRAINED:
        raise TpprError(f"The method '{name}' trains, which precision = int8 does not allow.")
    settings = validate(method.settings, merged)
    _check_adapter(name, method, settings, general.backbone)
    return Config(general, settings)


def as_resolved(table: Mapping[str, Any]) -> Config[Setup]:
    """Read `Config.as_table` back. Nothing is resolved: every key must be there, and no other."""
    flat = flatten(table)
    general = validate(Setup, flat)
    method = find_method(general.method, flat.get("recipe"))
    config = Config(general, validate(method.settings, flat))
    if odd := flat.keys() ^ flatten(config.as_table()).keys():
        raise TpprError(f"The settings do not fit this tppr's: {name_some(sorted(odd))}")
    return config


def _check_adapter(name: str, method: Method, settings: Section, encoder: str) -> None:
    model = getattr(settings, "model", None)
    if not isinstance(model, AdapterSettings) or (model.adapter, model.blocks) == ("prompts", 0):
        return
    if method.needs is kinds.Need.PROMPTS:
        raise TpprError(
            f"The method '{name}' needs prompts in every block: leave model.adapter and "
            "model.blocks as they are."
        )
    if kinds.built_in_kind(encoder):
        raise TpprError(f"'{encoder}' trains whole, so it takes no model.adapter or model.blocks.")


def defaults_behind(stored: Flat) -> Flat:
    """A first layer under which stored work goes on as it began, whatever today's defaults."""
    method = all_methods().get(str(stored.get("method")))
    if method is None or stored.get("recipe") in method.forms:  # no migration is for those
        return {}
    implied, prefix = migrations.implied_by(stored), f"{_PER_METHOD}{stored['method']}."
    # What is a default anyway must not overrule the recipe of a run that joins a comparison.
    today = flatten(method.settings().model_dump()) if method.recipes else {}
    for key in {key for recipe in method.recipes.values() for key in recipe} & implied.keys():
        if implied[key] == today[key]:
            del implied[key]
    # A method that joins a stored comparison must see the same pictures as the others.
    implied |= {"window": AUTO} if stored.get("window") == AUTO else {}
    return {key if key == "window" else prefix + key: value for key, value in implied.items()}


def _merge(
    layers: Sequence[Flat],
    known: set[str],
    methods: Sequence[str | None] = (),
    conditions: Sequence[str] = (),
) -> Flat:
    """Within a layer, a key under a condition overrides one without."""
    merged: Flat = {}
    for layer in layers:
        for key in sorted(layer, key=lambda key: (bool(_condition(key)), _PER_METHOD in key)):
            condition, yields = _condition(key), key.startswith(_UNLESS_STORED)
            plain = key.removeprefix(f"{condition}." if condition else _UNLESS_STORED)
            applies = not condition or condition in conditions
            if plain.startswith(_PER_METHOD):
                only_for, _, plain = plain.removeprefix(_PER_METHOD).partition(".")
                find_method(only_for)
                applies &= only_for in methods
            _check_known(plain, known)
            if applies and not (yields and plain in merged):
                merged[plain] = _stored_form(plain, layer[key])
    return merged


def _condition(key: str) -> str | None:
    return next((name for name in kinds.CONDITIONS if key.startswith(f"{name}.")), None)


def keys_of(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from keys_of(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


Checked = TypeVar("Checked", bound=Section)


def validate(section: type[Checked], flat: Flat) -> Checked:
    """Build `section` from those of the keys that it has."""
    table: dict[str, Any] = {}
    for key in flat.keys() & set(keys_of(section)):
        *parents, leaf = key.split(".")
        inner = table
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[leaf] = flat[key]
    try:
        return section.model_validate(table)
    except ValidationError as error:
        raise TpprError("\n".join(map(_explain, error.errors()))) from error


def _explain(problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"No '{key}' is set. Give --{key}, a settings file or a --preset."
    rule = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"Bad setting '{key}': {rule}; got {problem['input']!r}."


def _check_known(key: str, known: set[str]) -> None:
    if key not in known:
        close = [name for name in sorted(known) if name.endswith(f".{key}")]
        close = close or difflib.get_close_matches(key, sorted(known), n=1)
        hint = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise TpprError(f"Unknown setting '{key}'.{hint}")


def _stored_form(key: str, value: object) -> object:
    """Stored settings must name the same files from any working directory."""
    if key not in _PATH_KEYS or not isinstance(value, str | Path) or value in ("", digits.NAME):
        return value
    if key == "backbone" and (built_in := kinds.usual_spelling(str(value))):
        return built_in
    path = Path(value).expanduser()
    return str(path.resolve()) if path.exists() else str(value)
