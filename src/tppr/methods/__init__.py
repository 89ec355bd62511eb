"""One module per method, named after it. A module is a method if it defines `METHOD`.

Other packages add methods through the entry point group "tppr.methods".
"""

import importlib
import logging
import pkgutil
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points

from tppr.core.errors import TpprError, first_line
from tppr.federated.method import Method
from tppr.methods.finetune import AS_PUBLISHED, FinetuneSettings
from tppr.methods.ingredients.summing import StatisticsMethod, StatisticsModel
from tppr.nn.encoders.kinds import EncoderKind
from tppr.storage.model_folder import ModelCard

logger = logging.getLogger(__name__)


@cache
def all_methods() -> dict[str, Method]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    methods = {name: module.METHOD for name, module in modules.items() if hasattr(module, "METHOD")}
    for entry in entry_points(group="tppr.methods"):
        try:
            if entry.name.lower() in methods:
                raise TpprError("that name is taken")
            if not isinstance(method := entry.load(), Method):
                raise TpprError("it is no tppr.extension.Method")
            methods[entry.name.lower()] = _with_finetunes_defaults(method)
        except Exception as error:  # another package's fault must not stop the other methods
            logger.warning("Cannot add '%s' (%s): %s", entry.name, entry.value, first_line(error))
    return methods


def _with_finetunes_defaults(method: Method) -> Method:
    """A package's method that changes nothing is `finetune`, also on a ResNet."""
    if method.on_resnet is None or not issubclass(method.settings, FinetuneSettings):
        return method
    return replace(method, on_resnet={**AS_PUBLISHED, **method.on_resnet})


def find_method(name: str, recipe: object = None) -> Method:
    methods = all_methods()
    if name not in methods:
        raise TpprError(f"Unknown method '{name}'. The methods are: {', '.join(methods)}.")
    return methods[name].in_form(recipe)


def all_forms() -> dict[str, Method]:
    """The methods, and under names such as "tppr (queries)" their other forms."""
    return all_methods() | {
        f"{name} ({recipe})": form
        for name, method in all_methods().items()
        for recipe, form in method.forms.items()
    }


def _statistics_model_of(card: ModelCard) -> type[StatisticsModel] | None:
    """The method need not be installed here."""
    method = all_methods().get(card.method)
    method = method and method.in_form(card.settings.get("recipe"))
    return method.model if isinstance(method, StatisticsMethod) else None


def is_correctable(card: ModelCard, by_image: bool = False) -> bool:
    """Whether its head is solved from statistics; and `by_image`, all of it."""
    model = _statistics_model_of(card)
    return model is not None and not (by_image and model.trains)


def noisy_model_of(name: str) -> type[StatisticsModel]:
    able = {
        other: method.noisy_model
        for other, method in all_methods().items()
        if isinstance(method, StatisticsMethod) and method.noisy_model
    }
    if name not in able:
        raise TpprError(
            f"The method '{name}' has no privacy budget, so it takes no --epsilon. "
            f"These have one: {', '.join(able)}."
        )
    return able[name]


def check_inspects(name: str, recipe: object, private: bool, wanted: str) -> None:
    """Refuse what only some models have: `wanted` names it."""
    able = {
        other: method
        for other, method in all_forms().items()
        if isinstance(method, StatisticsMethod) and method.model.inspects
    }
    if name not in able and f"{name} ({recipe})" not in able:
        raise TpprError(f"The method '{name}' has no {wanted}. These have: {', '.join(able)}.")
    if private:
        raise TpprError(
            f"A model with a privacy budget (--epsilon) has no {wanted}: that needs more sums than "
            "the budget pays for."
        )


def has_heat_maps(card: ModelCard) -> bool:
    model = _statistics_model_of(card)
    is_able = model is not None and model.inspects and not card.privacy
    return is_able and (len(card.class_names) > 1 or bool(card.good))


def check_fit(name: str, recipe: object, encoder: str, kind: EncoderKind) -> None:
    """Refuse a method whose need the encoder does not meet."""
    if (need := find_method(name, recipe).need) not in kind.meets:
        fitting = [other for other, method in all_forms().items() if method.need in kind.meets]
        raise TpprError(
            f"The method '{name}' needs {need.value}, but '{encoder}' is {kind.description}. "
            f"These methods fit it: {', '.join(fitting)}."
        )
