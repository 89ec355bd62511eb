"""Federated class-incremental learning with prompts on a frozen vision transformer.

The names below are the whole public interface; the modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tppr.core.errors import TpprError

if TYPE_CHECKING:
    from tppr.apps.reviewing import review
    from tppr.apps.serving import serve
    from tppr.apps.studio.launching import app
    from tppr.core.progress import Status
    from tppr.data.checking import SourceCheck, check
    from tppr.data.preparing import prepare
    from tppr.experiments.comparing import compare
    from tppr.experiments.reports.comparison import Comparison
    from tppr.experiments.reports.writing import report
    from tppr.experiments.running import run
    from tppr.model.inference.auditing import Audit, audit
    from tppr.model.inference.description import ModelInfo, info
    from tppr.model.inference.evaluation import Evaluation, evaluate
    from tppr.model.inference.loaded import Model, load
    from tppr.model.inference.onnx_export import export
    from tppr.model.inference.operating_point import Threshold, threshold
    from tppr.model.inference.prediction import Prediction, predict
    from tppr.model.lessons.corrections import drop, forget, merge, rename
    from tppr.model.lessons.learning import learn
    from tppr.model.lessons.versions import purge, restore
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
    "Threshold",
    "TpprError",
    "app",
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
    "threshold",
]

# Imported on first use, so that `tppr --help` does not wait for torch.
_HOMES = {
    "core.progress": ["Status"],
    "data.checking": ["SourceCheck", "check"],
    "data.preparing": ["prepare"],
    "experiments.reports.comparison": ["Comparison"],
    "storage.results": ["Results"],
    "experiments.comparing": ["compare"],
    "experiments.running": ["run"],
    "model.inference.auditing": ["Audit", "audit"],
    "model.inference.evaluation": ["Evaluation", "evaluate"],
    "model.inference.prediction": ["Prediction", "predict"],
    "model.inference.description": ["ModelInfo", "info"],
    "model.lessons.learning": ["learn"],
    "model.lessons.versions": ["purge", "restore"],
    "model.lessons.corrections": ["drop", "forget", "merge", "rename"],
    "model.inference.loaded": ["Model", "load"],
    "model.inference.operating_point": ["Threshold", "threshold"],
    "apps.studio.launching": ["app"],
    "apps.reviewing": ["review"],
    "apps.serving": ["serve"],
    "model.inference.onnx_export": ["export"],
    "experiments.reports.writing": ["report"],
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"tppr.{module}"), name)
    raise AttributeError(f"module 'tppr' has no attribute '{name}'")
