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


def find_method(name: str) -> Method:
    methods = all_methods()
    if name not in methods:
        raise TpprError(f"Unknown method '{name}'. The methods are: {', '.join(methods)}.")
    return methods[name]


def is_correctable(name: str) -> bool:
    """Whether its model is solved from statistics alone. The method need not be installed here."""
    return isinstance(all_methods().get(name), StatisticsMethod)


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


def _inspecting() -> list[str]:
    return [
        name
        for name, method in all_methods().items()
        if isinstance(method, StatisticsMethod) and method.model.inspects
    ]


def check_inspects(name: str, private: bool, wanted: str) -> None:
    """Refuse what only some models have: `wanted` names it."""
    if name not in (able := _inspecting()):
        raise TpprError(f"The method '{name}' has no {wanted}. These have: {', '.join(able)}.")
    if private:
        raise TpprError(
            f"A model with a privacy budget (--epsilon) has no {wanted}: that needs more sums than "
            "the budget pays for."
        )


def has_heat_maps(card: ModelCard) -> bool:
    is_able = card.method in _inspecting() and not card.privacy
    return is_able and (len(card.class_names) > 1 or bool(card.good))


def check_fit(name: str, encoder: str, kind: EncoderKind) -> None:
    """Refuse a method whose need the encoder does not meet."""
    if (need := find_method(name).need) not in kind.meets:
        fitting = [other for other, method in all_methods().items() if method.need in kind.meets]
        raise TpprError(
            f"The method '{name}' needs {need.value}, but '{encoder}' is {kind.description}. "
            f"These methods fit it: {', '.join(fitting)}."
        )
