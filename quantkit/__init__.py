"""Quantize safetensors models to int8 or int4, run them, and measure the accuracy lost.

Names are imported when they are first used, so that the command line starts fast.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from quantkit.base.errors import InputError, QuantkitError, QuantkitWarning
from quantkit.version import __version__

if TYPE_CHECKING:
    from quantkit import nn
    from quantkit.quant import QTensor, Scheme
    from quantkit.report.notebook import Report
    from quantkit.workflows.batch import BatchReport, batch
    from quantkit.workflows.bench import bench
    from quantkit.workflows.compare import Comparison, compare
    from quantkit.workflows.diagnose import Diagnosis, diagnose
    from quantkit.workflows.evaluate import evaluate
    from quantkit.workflows.export import export_model
    from quantkit.workflows.inspect import info, inspect
    from quantkit.workflows.load import load
    from quantkit.workflows.model import Model
    from quantkit.workflows.quantize import quantize
    from quantkit.workflows.run import run
    from quantkit.workflows.search import SearchResult, search

_MODULES = {
    "Diagnosis": "workflows.diagnose",
    "BatchReport": "workflows.batch",
    "Comparison": "workflows.compare",
    "Model": "workflows.model",
    "QTensor": "quant",
    "Report": "report.notebook",
    "Scheme": "quant",
    "SearchResult": "workflows.search",
    "batch": "workflows.batch",
    "bench": "workflows.bench",
    "compare": "workflows.compare",
    "diagnose": "workflows.diagnose",
    "evaluate": "workflows.evaluate",
    "export_model": "workflows.export",
    "info": "workflows.inspect",
    "inspect": "workflows.inspect",
    "load": "workflows.load",
    "quantize": "workflows.quantize",
    "run": "workflows.run",
    "search": "workflows.search",
}

__all__ = [
    "BatchReport",
    "Comparison",
    "Diagnosis",
    "InputError",
    "Model",
    "QTensor",
    "QuantkitError",
    "QuantkitWarning",
    "Report",
    "Scheme",
    "SearchResult",
    "__version__",
    "batch",
    "bench",
    "compare",
    "diagnose",
    "evaluate",
    "export_model",
    "info",
    "inspect",
    "load",
    "nn",
    "quantize",
    "run",
    "search",
]


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("quantkit.nn")
    if name in _MODULES:
        return getattr(importlib.import_module(f"quantkit.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'quantkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
