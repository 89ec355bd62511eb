"""One module per method, named after it. A module is a method if it defines `METHOD`."""

import importlib
import pkgutil
from functools import cache

from tppr.errors import TpprError
from tppr.federation.roles import Method


@cache
def all_methods() -> dict[str, Method]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    return {name: module.METHOD for name, module in modules.items() if hasattr(module, "METHOD")}


def find_method(name: str) -> Method:
    methods = all_methods()
    if name not in methods:
        raise TpprError(f"Unknown method '{name}'. The methods are: {', '.join(methods)}.")
    return methods[name]
