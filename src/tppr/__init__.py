"""Federated class-incremental learning with prompts on a frozen vision transformer.

The names below are the whole public interface; the modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tppr.errors import TpprError

if TYPE_CHECKING:
    from tppr.progress import Status
    from tppr.reporting.comparison import Comparison
    from tppr.storage.results import Results
    from tppr.workflows.comparing import compare
    from tppr.workflows.experiment import run
    from tppr.workflows.inference import Evaluation, Prediction, evaluate, predict
    from tppr.workflows.inspection import ModelInfo, info
    from tppr.workflows.learning import learn, restore
    from tppr.workflows.onnx_export import export
    from tppr.workflows.reports import report

__all__ = [
    "Comparison",
    "Evaluation",
    "ModelInfo",
    "Prediction",
    "Results",
    "Status",
    "TpprError",
    "compare",
    "evaluate",
    "export",
    "info",
    "learn",
    "predict",
    "report",
    "restore",
    "run",
]

# Imported on first use, so that `tppr --help` does not wait for torch.
_HOMES = {
    "progress": ["Status"],
    "reporting.comparison": ["Comparison"],
    "storage.results": ["Results"],
    "workflows.comparing": ["compare"],
    "workflows.experiment": ["run"],
    "workflows.inference": ["Evaluation", "Prediction", "evaluate", "predict"],
    "workflows.inspection": ["ModelInfo", "info"],
    "workflows.learning": ["learn", "restore"],
    "workflows.onnx_export": ["export"],
    "workflows.reports": ["report"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tppr.{module}"), name)
    raise AttributeError(f"module 'tppr' has no attribute '{name}'")
