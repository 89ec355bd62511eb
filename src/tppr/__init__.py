"""Federated class-incremental learning with prompts on a frozen vision transformer.

The names below are the whole public interface; the modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tppr.errors import TpprError

if TYPE_CHECKING:
    from tppr.data.checking import SourceCheck, check
    from tppr.data.preparing import prepare
    from tppr.experiments.comparing import compare
    from tppr.experiments.running import run
    from tppr.inference.auditing import Audit, audit
    from tppr.inference.evaluation import Evaluation, evaluate
    from tppr.inference.inspection import ModelInfo, info
    from tppr.inference.loaded import Model, load
    from tppr.inference.onnx_export import export
    from tppr.inference.prediction import Prediction, predict
    from tppr.inference.reviewing import review
    from tppr.inference.serving import serve
    from tppr.lessons.corrections import drop, forget, merge, rename
    from tppr.lessons.learning import learn
    from tppr.lessons.versions import purge, restore
    from tppr.progress import Status
    from tppr.reporting.comparison import Comparison
    from tppr.reporting.reports import report
    from tppr.storage.results import Results

__all__ = [
    "Audit",
    "Comparison",
    "Evaluation",
    "Model",
    "ModelInfo",
    "Prediction",
    "Results",
    "SourceCheck",
    "Status",
    "TpprError",
    "audit",
    "check",
    "compare",
    "drop",
    "evaluate",
    "export",
    "forget",
    "info",
    "learn",
    "load",
    "merge",
    "predict",
    "prepare",
    "purge",
    "rename",
    "report",
    "restore",
    "review",
    "run",
    "serve",
]

# Imported on first use, so that `tppr --help` does not wait for torch.
_HOMES = {
    "progress": ["Status"],
    "data.checking": ["SourceCheck", "check"],
    "data.preparing": ["prepare"],
    "reporting.comparison": ["Comparison"],
    "storage.results": ["Results"],
    "experiments.comparing": ["compare"],
    "experiments.running": ["run"],
    "inference.auditing": ["Audit", "audit"],
    "inference.evaluation": ["Evaluation", "evaluate"],
    "inference.prediction": ["Prediction", "predict"],
    "inference.inspection": ["ModelInfo", "info"],
    "lessons.learning": ["learn"],
    "lessons.versions": ["purge", "restore"],
    "lessons.corrections": ["drop", "forget", "merge", "rename"],
    "inference.loaded": ["Model", "load"],
    "inference.reviewing": ["review"],
    "inference.serving": ["serve"],
    "inference.onnx_export": ["export"],
    "reporting.reports": ["report"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tppr.{module}"), name)
    raise AttributeError(f"module 'tppr' has no attribute '{name}'")
