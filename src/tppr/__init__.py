"""Federated class-incremental learning with prompts on a frozen vision transformer.

The names below are the whole public interface; the modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tppr.errors import TpprError

if TYPE_CHECKING:
    from tppr.experiment import run
    from tppr.storage.results import Results

__all__ = ["Results", "TpprError", "run"]

# Imported on first use, so that `tppr --help` does not wait for torch.
_HOMES = {"run": "tppr.experiment", "Results": "tppr.storage.results"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tppr' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
